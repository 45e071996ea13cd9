"""What every operation must know, and the two that only move values."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from math import inf
from typing import Any, Self

import torch
from torch import Tensor

from certify.graph.values import Interval, Shape

ROUNDOFF = 2.0**-24  # float32's unit roundoff, u
UNDERFLOW = 2.0**-125  # the most that a product and its addition lose, even if subnormal numbers are flushed to zero


@dataclass(frozen=True, eq=False, kw_only=True)
class Op(ABC):
    in_shape: Shape
    shape: Shape
    joined_terms: int = 0  # the length of a sum that a runtime may do in one go with this operation, as in addmm

    @abstractmethod
    def forward(self, *x: Any) -> Tensor: ...

    @abstractmethod
    def interval(self, *x: Interval) -> Interval:
        """Bounds on the output."""

    @abstractmethod
    def spread(self, *distance: Tensor) -> Tensor:
        """How far each output can move when each input moves by at most its `distance`."""

    def size(self, *x: Interval) -> Tensor:
        """For each output, the most that the magnitudes of its terms add up to. Rounding errors grow with this."""
        return self.spread(*(interval.magnitude for interval in x))

    @property
    def roundoffs(self) -> int:
        """How often a run may round one term. With 0, both `forward` and `interval` are exact in any precision."""
        return 0

    def float32_error(self, size: Tensor, y: Interval, *x: Interval) -> Tensor:
        """How far a float32 run can be from the exact output, which lies in `y`, for inputs in `x`."""
        return gamma(self.roundoffs) * size + self.roundoffs * UNDERFLOW * size.sign()

    @abstractmethod
    def lipschitz(self) -> float:
        """An upper bound on the ℓ2 Lipschitz constant in each input. The weights must be float64."""

    def tensors(self) -> dict[str, Tensor]:
        return {f.name: value for f in fields(self) if isinstance(value := getattr(self, f.name), Tensor)}

    def to(self, device: torch.device | str | None, dtype: torch.dtype | None) -> Self:
        moved: dict[str, Any] = {
            name: t.to(device, dtype if t.is_floating_point() else None) for name, t in self.tensors().items()
        }
        return replace(self, **moved)


def gamma(roundoffs: int) -> float:
    """Higham's γₙ: the relative error that n roundings to float32 can build up."""
    return roundoffs * ROUNDOFF / (1 - roundoffs * ROUNDOFF) if roundoffs * ROUNDOFF < 1 else inf


class Monotone(Op):
    """An operation whose outputs never fall when an input rises."""

    def interval(self, *x: Interval) -> Interval:
        return Interval(self.forward(*(i.lower for i in x)), self.forward(*(i.upper for i in x)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Add(Monotone):
    """The sum of two layers of one shape."""

    def forward(self, *x: Tensor) -> Tensor:
        return x[0] + x[1]

    def spread(self, *distance: Tensor) -> Tensor:
        return self.forward(*distance)

    @property
    def roundoffs(self) -> int:
        return 2 + self.joined_terms

    def lipschitz(self) -> float:
        return 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Reshape(Monotone):
    def forward(self, *x: Tensor) -> Tensor:
        return x[0].reshape(-1, *self.shape)

    def spread(self, *distance: Tensor) -> Tensor:
        return self.forward(*distance)

    def lipschitz(self) -> float:
        return 1.0
