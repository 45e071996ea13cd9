"""The parts of a domain, and how they are cut."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

_MOST_PIECES = 2**13  # a cell that has so many gets no more


class Pieces(NamedTuple):
    """Boxes of a lattice's steps. Those of one *cell* are adjacent rows, and differ only in the compared inputs.

    A cell is proved once all of its pieces are, and refuted once any one is.
    """

    begins: Tensor  # whether it is the first of its cell
    first: Tensor
    last: Tensor

    @classmethod
    def of(cls, cell: Tensor, first: Tensor, last: Tensor) -> Pieces:
        return cls(cell.diff(prepend=cell[:1] - 1) != 0, first, last)

    @property
    def size(self) -> int:
        return len(self.begins)

    @property
    def cell(self) -> Tensor:
        """Each one's cell, counted from 0."""
        return self.begins.cumsum(0) - 1

    def take(self, rows: Tensor) -> Pieces:
        return Pieces.of(self.cell[rows], self.first[rows], self.last[rows])

    def cell_sum(self, values: Tensor) -> Tensor:
        """For each piece, the sum of the `values` of all pieces of its cell."""
        cell = self.cell
        values = values.double()
        return torch.zeros_like(values).index_add_(0, cell, values)[cell]

    def cell_least(self, values: Tensor) -> Tensor:
        cell = self.cell
        return values.scatter_reduce(0, cell, values, "amin", include_self=False)[cell]

    @property
    def siblings(self) -> Tensor:
        """For each piece, how many its cell has."""
        return self.cell_sum(torch.ones_like(self.begins))


def best_axes(pieces: Pieces, influence: Tensor, compared: Tensor) -> tuple[Tensor, Tensor]:
    """For each piece, the input along which to cut it, and whether its cell can be cut at all.

    Either the cell is halved, and all its pieces with it, or each piece is halved along a compared input of its own.
    """
    influence = influence.clamp(min=1e-20) * (pieces.last > pieces.first)
    own_gain, own_axis = torch.where(compared, influence, -1).max(1)
    own_gain = pieces.cell_sum(own_gain.clamp(min=0)) * (pieces.siblings < _MOST_PIECES)
    shared_gain, shared_axis = pieces.cell_sum(influence * ~compared).max(1)
    return torch.where(own_gain > shared_gain, own_axis, shared_axis), own_gain + shared_gain > 0


def halved(pieces: Pieces, axes: Tensor, compared: Tensor) -> Pieces:
    """Along the `best_axes`. A piece that has one step there stays as it is."""
    _, first, last = pieces
    axis = axes[:, None]
    start = first.gather(1, axis)
    middle = start + (last.gather(1, axis) - start) // 2
    cell = torch.cat([2 * pieces.cell, 2 * pieces.cell + ~compared[axes]])
    first = torch.cat([first, first.scatter(1, axis, middle + 1)])
    last = torch.cat([last.scatter(1, axis, middle), last])
    rows = (first <= last).all(1).nonzero().flatten()
    rows = rows[cell[rows].argsort(stable=True)]
    return Pieces.of(cell[rows], first[rows], last[rows])
