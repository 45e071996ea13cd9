"""Boxes."""

from typing import Any

from certlight.certify.errors import InputError
from certlight.certify.regions.base import Region, batch_of


class Box(Region):
    """For each sample, all inputs between `lower` and `upper`, ends included.

    Args:
        lower: A batch of inputs, in the network's own units.
        upper: Of the same shape. An input whose ends are equal is fixed.
    """

    def __init__(self, lower: Any, upper: Any) -> None:
        lower, upper = batch_of("lower", lower), batch_of("upper", upper)
        if lower.shape != upper.shape:
            raise InputError(f"lower has shape {tuple(lower.shape)} and upper {tuple(upper.shape)}; make them alike")
        if (crossed := (lower > upper).flatten(1).any(1)).any():
            raise InputError(f"lower exceeds upper in sample {int(crossed.nonzero()[0])}, so its box is empty")
        super().__init__(lower, upper, (lower + upper) / 2)

    def described(self) -> dict[str, Any]:
        return super().described() | {"lower": self.lower, "upper": self.upper}
