"""Boxes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from certlight.certify import settings
from certlight.certify.errors import InputError
from certlight.certify.graph.values import Interval
from certlight.certify.regions.base import Region, batch_of, is_uint8

_LARGEST_WHOLE = 2**24  # past this, float32 skips whole numbers


class Box(Region):
    """For each sample, all inputs between `lower` and `upper`, ends included.

    Args:
        lower: A batch of inputs, in the network's own units.
        upper: Of the same shape. An input whose ends are equal is fixed.
        whole: The inputs that take only whole numbers, by their places in a flattened sample.
    """

    def __init__(self, lower: Any, upper: Any, whole: Iterable[int] = ()) -> None:
        if is_uint8(lower) or is_uint8(upper):
            raise InputError("a box's ends are uint8, which may be meant as they are or divided by 255; give floats")
        lower, upper = batch_of("lower", lower), batch_of("upper", upper)
        if lower.shape != upper.shape:
            raise InputError(f"lower has shape {tuple(lower.shape)} and upper {tuple(upper.shape)}; make them alike")
        if (crossed := (lower > upper).flatten(1).any(1)).any():
            raise InputError(f"lower exceeds upper in sample {int(crossed.nonzero()[0])}, so its box is empty")
        super().__init__(lower, upper, (lower + upper) / 2)
        if places := _places(whole, lower.shape[1:].numel()):
            self._keep_whole(places)

    def _keep_whole(self, places: tuple[int, ...]) -> None:
        is_whole = self.lower.new_zeros(self.lower.shape, dtype=torch.bool)
        is_whole.flatten(1)[:, places] = True
        lower = torch.where(is_whole, self.lower.ceil(), self.lower) + 0.0  # which turns −0 into 0
        upper = torch.where(is_whole, self.upper.floor(), self.upper)
        if len(empty := (lower > upper).flatten(1).nonzero()):
            sample, place = empty[0].tolist()
            raise InputError(f"input {place} of sample {sample} has no whole number between its ends; widen them")
        if (Interval(lower, upper).magnitude[is_whole] > _LARGEST_WHOLE).any():
            raise InputError(f"float32 skips whole numbers past {_LARGEST_WHOLE:,}; do not list such an input as whole")
        self.whole = places
        self._is_whole = is_whole  # a mask, since a list of places would be copied to the device at every use
        self.lower = lower
        self.upper = upper
        self.centre = torch.where(is_whole, ((lower + upper) / 2).floor(), self.centre)
        # A solver's point between two whole numbers would end the search with no verdict.
        self.encodable = not (is_whole & (lower < upper)).any()

    def described(self) -> dict[str, Any]:
        ends = {"lower": self.lower, "upper": self.upper}
        return super().described() | ends | ({"whole": list(self.whole)} if self.whole else {})

    def project(self, points: Tensor) -> Tensor:
        if self.whole:
            points = torch.where(self._is_whole > 0, points.round() + 0.0, points)
        return super().project(points)

    def split(self, cells: Interval, influence: Tensor) -> tuple[Interval, Tensor]:
        """A whole input keeps whole ends, and what lies between its two halves is left out."""
        if not self.whole:
            return super().split(cells, influence)
        is_whole = self._is_whole[:1].flatten(1) > 0
        # Outward, since the checker clips a cell with other rounding errors, and must not need more of it.
        low = torch.where(is_whole, cells.lower.floor(), cells.lower)
        high = torch.where(is_whole, cells.upper.ceil(), cells.upper)
        (lows, highs), differ = super().split(Interval(low, high), influence)
        # A cut at a whole number would leave that number in both halves.
        above = torch.where(is_whole, lows[1::2].ceil(), lows[1::2])
        below = torch.where(is_whole & (above > low), above - 1, highs[::2])
        lows = torch.stack([low, above], 1).flatten(0, 1)
        highs = torch.stack([below, high], 1).flatten(0, 1)
        return Interval(lows, highs), differ


def _places(whole: Iterable[int], size: int) -> tuple[int, ...]:
    if not isinstance(whole, Iterable):
        raise InputError(f"whole must list the places of inputs, such as [0, 3]; got {whole!r}")
    return tuple(sorted({settings.whole("each place in whole", place, 0, size - 1) for place in whole}))
