"""A box in whole steps, so that its parts can be counted exactly."""

from math import inf, prod

import torch
from torch import Tensor

from certlight.certify.graph.values import Interval
from certlight.certify.regions.base import Region

_STEPS = 2**30  # of an input that takes any number


class Lattice:
    """Each flat input has steps from 0 to `last`. A step is one whole number, or else an equal part of the range.

    Attributes:
        compared: The inputs in which two runs differ. Shares are measured along all the others.
        step: The length of a step, by input.
        blur: By input, how far a number may end up from its step, once it is rounded to float32.
        has_volume: Whether an input that is measured takes any number, so that its points cannot be counted.
        size: The number of combinations of the measured inputs' steps.
    """

    def __init__(self, region: Region, compared: list[int]) -> None:
        self._ends = Interval(*(end.flatten() for end in region.box))
        width = self._ends.upper - self._ends.lower
        self._is_real = width > 0
        self._is_real[list(region.whole)] = False
        self.last = torch.where(self._is_real, _STEPS - 1, width).int()
        self.compared = torch.zeros_like(self._is_real)
        self.compared[compared] = True
        self.step = torch.where(self._is_real, width / _STEPS, 1.0)
        self.blur = (2.0**-22 * self._ends.magnitude + 2.0**-126) * self._is_real
        self.has_volume = bool((self._is_real & ~self.compared).any())
        self.size = prod((self.last[~self.compared] + 1).tolist())

    def box(self, first: Tensor, last: Tensor) -> Interval:
        """It holds these steps, and also every float32 to which one of their numbers could be rounded."""
        lower = self._ends.lower + first * self.step
        upper = self._ends.lower + (last + self._is_real) * self.step
        error = 2.0**-50 * self._ends.magnitude  # of those two lines
        below = _float32_below(torch.maximum(lower - error, self._ends.lower))
        above = -_float32_below(-torch.minimum(upper + error, self._ends.upper))
        return Interval(torch.where(self._is_real, below, lower), torch.where(self._is_real, above, upper))

    def steps(self, first: Tensor, last: Tensor) -> Tensor:
        """How many each cell has along each input. A compared input counts as one."""
        return torch.where(self.compared, 1, last - first + 1)


def _float32_below(x: Tensor) -> Tensor:
    near = x.float()
    return torch.where(near > x, near.nextafter(near.new_full((), -inf)), near).double()
