"""What one search of a sample leaves for the next, on weights that have moved. It only says where to look first.

The callback owns a `Memory`, and lends it to its verifier. That puts each remembered point into the sample's `Question`
as `recalled`, where the stage `Recall` tries it, and notes each `Finding`'s `to_remember` in return. A question with a
point to recall is one that comes at every epoch, so the plan also gives it its cheaper order of stages.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from certlight.certify.devices import upload
from certlight.certify.regions.base import Region

_STORED = torch.float16
_MOST_SAVED = 2**19  # numbers, which are 1 MiB


def positions_of(region: Region, points: Tensor) -> Tensor:
    """How far each coordinate lies from the lower end of its box to the upper. These fit a box of any other size."""
    return ((points - region.lower) / (region.upper - region.lower)).nan_to_num(0.5).to(_STORED)


class Memory:
    """By a sample's index, the `positions_of` the point with the least margin that its latest search met."""

    def __init__(self) -> None:
        self._positions: dict[int, Tensor] = {}

    def note(self, index: int, positions: Tensor) -> None:
        self._positions.pop(index, None)  # the latest come last
        self._positions[index] = positions.flatten()

    def points(self, indices: Sequence[int], region: Region) -> Tensor:
        """One in each sample's box. It is the centre where nothing is remembered that has the right size."""
        size = region.centre[0].numel()
        rows = [row for row, index in enumerate(indices) if len(self._positions.get(index, ())) == size]
        if not rows:
            return region.centre
        device = region.centre.device
        known = upload(rows, device)
        box = region.box.take(known)
        positions = upload(torch.stack([self._positions[indices[row]] for row in rows]), device).to(box.lower.dtype)
        positions = positions.nan_to_num(0.5).clamp(0, 1).view_as(box.lower)
        return region.centre.index_copy(0, known, torch.lerp(box.lower, box.upper, positions))

    def saved(self, indices: Sequence[int] | None = None) -> dict[int, Tensor]:
        """For a checkpoint: the latest entries that fit in it, of all samples or only of these."""
        wanted = set(self._positions if indices is None else indices)
        room = _MOST_SAVED
        kept = []
        for index, positions in reversed(self._positions.items()):
            if index in wanted and len(positions) <= room:
                room -= len(positions)
                kept.append((index, positions))
        return dict(reversed(kept))

    def restore(self, saved: Any) -> None:
        """Take in what `saved` gave. It comes from a file, so anything else is passed over."""
        for index, positions in saved.items() if isinstance(saved, dict) else ():
            if isinstance(index, int) and _is_plain(positions):
                self.note(index, positions.detach().cpu())


def _is_plain(entry: Any) -> bool:
    if not isinstance(entry, Tensor) or entry.layout != torch.strided or entry.is_meta or entry.is_nested:
        return False
    return entry.dtype == _STORED and entry.numel() <= _MOST_SAVED
