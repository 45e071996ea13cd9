"""What a robust loss guards against: an ℓ∞ radius, the moves of a table's row, or a region of pictures."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from certlight.certify.errors import InputError
from certlight.certify.graph.values import Interval
from certlight.certify.moves import moves_of
from certlight.train.schedules import Number, Ramp, is_zero
from certlight.train.step import Around, Epsilon, Step, not_negative
from certlight.train.threats import Threat


class Reach(Protocol):
    """`share` is the part of its full size that the ramp has reached."""

    compiles: bool

    def attack(self, step: Step, share: Number, steps: int, size: float) -> Tensor:
        """Adversarial inputs, after so many `steps`, each of this `size` as a share of the radius."""

    def around(self, step: Step, share: Number, statistics: Tensor | None = None) -> tuple[Around, Tensor | None]:
        """What to bound, and the inputs from which batch norm takes its `statistics`, which are those given if any."""


class Reaching:
    """For a term of the loss that guards against a `reach`, which grows with its `ramp`."""

    def _set_reach(
        self, eps: float | None, region: dict[str, Any] | None, change: Sequence[Any] | None, ramp: Sequence[float]
    ) -> None:
        self.reach = _reach_of(eps, region, change)
        self.compiles = self.reach.compiles
        self.ramp = Ramp(ramp)
        self.eps = None if eps is None else Epsilon(eps, ramp)


def _reach_of(eps: float | None, region: dict[str, Any] | None, change: Sequence[Any] | None) -> Reach:
    if eps is not None and region is None and change is None:
        return Radius(eps)
    if eps is None and region is not None and change is None:
        return Threat.of(region)
    if eps is None and region is None and change is not None:
        return Changes(change)
    raise InputError(
        "give either eps or a region, such as {rotate: [-30, 30]}, or for a table change; a region may have an eps of "
        "its own"
    )


class Radius:
    """The ℓ∞ ball."""

    compiles = True

    def __init__(self, eps: float) -> None:
        self.eps = not_negative("eps", eps)

    def attack(self, step: Step, share: Number, steps: int, size: float) -> Tensor:
        return step.attack(share * self.eps, steps, size)

    def around(self, step: Step, share: Number, statistics: Tensor | None = None) -> tuple[Around, Tensor | None]:
        return share * self.eps, statistics


class Changes:
    """The moves that `change` lists, in the inputs' own units. Any `eps_scale` does not apply to them."""

    compiles = True

    def __init__(self, change: Sequence[Any]) -> None:
        moves = moves_of(change)
        self._has_whole = any(move.whole for move in moves)
        self._table = torch.tensor(moves, dtype=torch.float32).T  # a row for each field of a move

    def attack(self, step: Step, share: Number, steps: int, size: float) -> Tensor:
        if is_zero(share):
            return step.attack(0.0)
        box = self._box(step, share)
        whole = self._fields(step.x)[-1] > 0 if self._has_whole else None
        return step.attack(box, steps, size, whole=whole)

    def around(self, step: Step, share: Number, statistics: Tensor | None = None) -> tuple[Around, Tensor | None]:
        return self._box(step, share), statistics

    def _box(self, step: Step, share: Number) -> Interval:
        """The verifier's box, shrunk towards the rows. This makes no check that would wait for the device."""
        x = step.x.float()
        by, percent, is_any, least, most, whole = self._fields(x)
        distance = torch.where(is_any > 0, torch.inf, by + percent * x.abs() / 100)
        lower = torch.maximum(x - distance, least)
        upper = torch.minimum(x + distance, most)
        if step.limits:
            lower = lower.clamp(min=step.limits[0])
            upper = upper.clamp(max=step.limits[1])
        # A row may always keep its value, even outside the limits.
        lower = torch.where(whole > 0, lower.ceil(), lower).minimum(x)
        upper = torch.where(whole > 0, upper.floor(), upper).maximum(x)
        return Interval(torch.lerp(x, lower, share), torch.lerp(x, upper, share))

    def _fields(self, x: Tensor) -> Tensor:
        if (entries := self._table.shape[1]) != (size := x.shape[1:].numel()):
            raise InputError(f"change has {entries} entries, but a sample has {size} inputs; give one for each")
        if self._table.device != x.device:
            self._table = self._table.to(x.device)
        return self._table.reshape(-1, *x.shape[1:])
