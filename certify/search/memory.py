"""What one search of a sample leaves for the next, on weights that have moved. It only says where to look first."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from certlight.certify.devices import upload
from certlight.certify.regions.base import Region

_STORED = torch.float16
_MOST_SAVED = 2**19  # numbers, which are 1 MiB


def shares_of(region: Region, points: Tensor) -> Tensor:
    """How far each coordinate lies from the lower end of its box to the upper. These fit a box of any other size."""
    return ((points - region.lower) / (region.upper - region.lower)).nan_to_num(0.5).to(_STORED)


class Memory:
    """By a sample's index, the `shares_of` the point with the least margin that its latest search met."""

    def __init__(self) -> None:
        self._shares: dict[int, Tensor] = {}

    def note(self, index: int, shares: Tensor) -> None:
        self._shares.pop(index, None)  # the latest come last
        self._shares[index] = shares.flatten()

    def points(self, indices: Sequence[int], region: Region) -> Tensor:
        """One in each sample's box. It is the centre where nothing is remembered that has the right size."""
        size = region.centre[0].numel()
        rows = [row for row, index in enumerate(indices) if len(self._shares.get(index, ())) == size]
        if not rows:
            return region.centre
        device = region.centre.device
        known = upload(rows, device)
        box = region.box.take(known)
        shares = upload(torch.stack([self._shares[indices[row]] for row in rows]), device).to(box.lower.dtype)
        shares = shares.nan_to_num(0.5).clamp(0, 1).view_as(box.lower)
        return region.centre.index_copy(0, known, torch.lerp(box.lower, box.upper, shares))

    def saved(self, indices: Sequence[int] | None = None) -> dict[int, Tensor]:
        """For a checkpoint: the latest entries that fit in it, of all samples or only of these."""
        wanted = set(self._shares if indices is None else indices)
        room = _MOST_SAVED
        kept = []
        for index, shares in reversed(self._shares.items()):
            if index in wanted and len(shares) <= room:
                room -= len(shares)
                kept.append((index, shares))
        return dict(reversed(kept))

    def restore(self, saved: Any) -> None:
        """Take in what `saved` gave. It comes from a file, so anything else is passed over."""
        for index, shares in saved.items() if isinstance(saved, dict) else ():
            if isinstance(index, int) and _is_plain(shares):
                self.note(index, shares.detach().cpu())


def _is_plain(shares: Any) -> bool:
    if not isinstance(shares, Tensor) or shares.layout != torch.strided or shares.is_meta or shares.is_nested:
        return False
    return shares.dtype == _STORED and shares.numel() <= _MOST_SAVED
