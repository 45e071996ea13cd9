"""The cells that wait to be cut, in the order of what that promises."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from certlight.certify.shares.cells import Pieces

_MOST_STORED = 2**25  # steps of either end, which take 256 MB together


class Open(NamedTuple):
    """The unproved pieces of whole cells."""

    begins: Tensor
    first: Tensor
    last: Tensor
    axes: Tensor  # along which to cut
    credit: Tensor  # the part of the cell that counts as proved already

    @property
    def pieces(self) -> Pieces:
        return Pieces(self.begins, self.first, self.last)

    def take(self, rows: Tensor | slice) -> "Open":
        return Open._make(part[rows] for part in self)


class Waiting:
    """Gives the cells of the highest rank first. When it is full, those of the lowest are never cut again."""

    def __init__(self) -> None:
        self._by_rank: dict[float, list[Open]] = defaultdict(list)
        self._stored = 0

    def __bool__(self) -> bool:
        return bool(self._by_rank)

    def put(self, cells: Open, ranks: Tensor) -> None:
        """A cell has the rank of its first piece."""
        ranks = ranks[cells.begins][cells.pieces.cell]
        for rank in ranks.unique().tolist():
            self._push(rank, cells.take(ranks == rank))
        while self._stored > _MOST_STORED:
            self._pop(min(self._by_rank))

    def take(self, size: int) -> Open:
        """About so many pieces."""
        taken = []
        while self and size > 0:
            rank = max(self._by_rank)
            cells = self._pop(rank)
            if len(later := cells.begins[size:].nonzero()):
                end = size + int(later[0])
                self._push(rank, cells.take(slice(end, None)))
                cells = cells.take(slice(end))
            taken.append(cells)
            size -= len(cells.begins)
        return Open._make(map(torch.cat, zip(*taken, strict=True)))

    def _push(self, rank: float, cells: Open) -> None:
        self._by_rank[rank].append(cells)
        self._stored += cells.first.numel()

    def _pop(self, rank: float) -> Open:
        cells = self._by_rank[rank].pop()
        if not self._by_rank[rank]:
            del self._by_rank[rank]
        self._stored -= cells.first.numel()
        return cells
