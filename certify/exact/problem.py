"""A batch of queries on their way through the cascade, and all that is known about them so far."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from certify.bounds import TINY
from certify.bounds.ball import Ball
from certify.bounds.rounding import Rounding
from certify.graph.values import Interval

FEW_INPUTS = 16  # up to here, splitting the box beats splitting ReLUs
GAP = 1e-6  # a least margin counts as found when its bounds are this close


class Specification(NamedTuple):
    """What must hold for each sample: every target's margin is positive.

    A target's margin is the largest of its terms, `rows @ outputs + constants`. A class has one term, h_y − h_t.
    """

    rows: Tensor  # (samples, targets, terms, outputs)
    constants: Tensor  # (samples, targets, terms)

    def take(self, samples: Tensor) -> Specification:
        return Specification(self.rows[samples], self.constants[samples])

    def of_target(self, target: Tensor) -> Tensor:
        """The rows of one target for each sample."""
        return self.rows[torch.arange(len(target), device=target.device), target]

    def margins(self, outputs: Tensor) -> Tensor:
        return ((self.rows * outputs[:, None, None]).sum(-1) + self.constants).amax(-1)


@dataclass
class Problem:
    """Every tensor has one entry a sample, and is float64 where it bears on a verdict."""

    keys: Tensor  # the caller's names for the samples
    specification: Specification
    bounds: list[Interval]  # one a node, beginning with the allowed box
    rounding: Rounding  # the errors that all bounds allow for
    ball: Ball | None  # where the allowed set is not the whole box
    overflows: Tensor  # no bound counts while this holds
    charge: Tensor  # roughly what rounding takes from a bound; 0 until it is measured
    drift: Tensor  # and what float32 can take from the least margin that was seen
    trusted: Tensor  # some of `lower` is a solver's word
    lower: Tensor  # (samples, targets): proved
    upper: Tensor  # (samples, targets): seen at some input
    point: Tensor  # the input with the least margin so far, or the witness
    outputs: Tensor  # the original model's, at the witness
    falsified: Tensor
    unstable: Tensor
    seconds: Tensor  # spent
    limit: Tensor  # seconds allowed
    minimise: bool  # find the least margin, and not only its sign

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def free_inputs(self) -> int:
        """The most inputs that can vary in any sample."""
        return int((self.box.upper > self.box.lower).flatten(1).sum(1).max())

    @property
    def box(self) -> Interval:
        return self.bounds[0]

    @property
    def certified(self) -> Tensor:
        return (self.lower > TINY).all(1) & ~self.falsified & ~self.overflows

    @property
    def blurred(self) -> Tensor:
        """The samples with an input at which float32's rounding may undo the margin, so that no proof can come."""
        unsettled = ~self.falsified & ~self.certified & (self.rounding.arithmetic == "float32")
        return unsettled & (self.drift > 0) & (self.upper.amin(1) < self.drift)

    @property
    def open(self) -> Tensor:
        """The targets that are still worth work."""
        unproved = (~(self.lower > TINY) | self.overflows[:, None]) & ~self.falsified[:, None]
        return unproved | (self.lower < self.upper.amin(1, keepdim=True) - GAP) if self.minimise else unproved

    @property
    def goal(self) -> Tensor:
        """A lower bound above this closes its target."""
        if not self.minimise:
            return torch.full_like(self.lower, TINY)
        least = self.upper.amin(1, keepdim=True).expand_as(self.lower) - GAP / 2
        return torch.where(self.falsified[:, None], least, least.clamp(min=TINY))

    def by_promise(self) -> Tensor:
        """The samples, likely quick ones first, so that a budget settles as many as it can."""
        return (self.goal - self.lower).clamp(min=0).sum(1).argsort()

    def prove(self, samples: Tensor | int, targets: Tensor | int, lower: Tensor) -> None:
        self.lower[samples, targets] = torch.maximum(self.lower[samples, targets], lower.nan_to_num(-inf, -inf, -inf))

    def take(self, samples: Tensor) -> Problem:
        tensors: dict[str, Any] = {
            f.name: value[samples] for f in fields(self) if isinstance(value := getattr(self, f.name), Tensor)
        }
        bounds = [interval.take(samples) for interval in self.bounds]
        ball = self.ball and self.ball.take(samples)
        specification, rounding = self.specification.take(samples), self.rounding.take(samples)
        return replace(self, specification=specification, bounds=bounds, rounding=rounding, ball=ball, **tensors)
