"""What every operation must know, and the two that only move values."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from certify.graph.values import Interval, Shape


@dataclass(frozen=True, eq=False, kw_only=True)
class Op(ABC):
    in_shape: Shape
    shape: Shape

    @abstractmethod
    def forward(self, *x: Any) -> Tensor: ...

    @abstractmethod
    def interval(self, *x: Interval) -> Interval:
        """Bounds on the output."""

    @abstractmethod
    def variance(self, x: list[Interval], variances: list[Tensor]) -> Tensor:
        """The squared error of the output, if every sum is off by as much as the size of its terms."""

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


class Monotone(Op):
    """An operation whose outputs never fall when an input rises."""

    def interval(self, *x: Interval) -> Interval:
        return Interval(self.forward(*(i.lower for i in x)), self.forward(*(i.upper for i in x)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Add(Monotone):
    """The sum of two layers of one shape."""

    def forward(self, *x: Tensor) -> Tensor:
        return x[0] + x[1]

    def variance(self, x: list[Interval], variances: list[Tensor]) -> Tensor:
        return variances[0] + variances[1] + (x[0].magnitude + x[1].magnitude).square()

    def lipschitz(self) -> float:
        return 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Reshape(Monotone):
    def forward(self, *x: Tensor) -> Tensor:
        return x[0].reshape(-1, *self.shape)

    def variance(self, x: list[Interval], variances: list[Tensor]) -> Tensor:
        return self.forward(*variances)

    def lipschitz(self) -> float:
        return 1.0
