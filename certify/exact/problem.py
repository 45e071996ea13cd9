"""A batch of queries on their way through the cascade, and all that is known about them so far."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from certify.bounds.ball import Ball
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

    def margins(self, outputs: Tensor) -> Tensor:
        return ((self.rows * outputs[:, None, None]).sum(-1) + self.constants).amax(-1)


@dataclass
class Problem:
    """Every tensor has one entry a sample, and is float64 where it bears on a verdict."""

    keys: Tensor  # the caller's names for the samples
    specification: Specification
    bounds: list[Interval]  # one a node, beginning with the allowed box
    ball: Ball | None  # where the allowed set is not the whole box
    scale: Tensor  # (samples, targets): what a relative error of 1 in each sum would do to the margin
    tolerance: Tensor  # (samples, targets): a margin up to here proves nothing
    local_tolerance: Tensor  # (samples, targets): the least that branching has used in any part of the box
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
        return (self.lower > self.tolerance).all(1) & ~self.falsified

    @property
    def open(self) -> Tensor:
        """The targets that are still worth work."""
        unproved = ~(self.lower > self.tolerance) & ~self.falsified[:, None]
        return unproved | (self.lower < self.upper.amin(1, keepdim=True) - GAP) if self.minimise else unproved

    @property
    def goal(self) -> Tensor:
        """The lower bound that would close each target."""
        return self.goal_at(slice(None), self.tolerance)

    def goal_at(self, samples: Tensor | slice, tolerance: Tensor) -> Tensor:
        if not self.minimise:
            return tolerance
        least = self.upper[samples].amin(1, keepdim=True).expand_as(tolerance) - GAP / 2
        return torch.where(self.falsified[samples, None], least, torch.maximum(least, tolerance))

    def by_promise(self) -> Tensor:
        """The samples, likely quick ones first, so that a budget settles as many as it can."""
        return (self.goal - self.lower).clamp(min=0).sum(1).argsort()

    def note_tolerance(self, samples: Tensor, tolerance: Tensor) -> None:
        self.local_tolerance.scatter_reduce_(0, samples[:, None].expand_as(tolerance), tolerance, "amin")

    def conclude(self, lower: Tensor, whole: Tensor) -> None:
        """Take the bounds from branching. Where a target is `whole`, each part of the box passed its own tolerance."""
        self.lower = torch.maximum(self.lower, lower)
        self.tolerance = torch.where(whole, torch.minimum(self.tolerance, self.local_tolerance), self.tolerance)

    def prove(self, samples: Tensor | int, targets: Tensor | int, lower: Tensor) -> None:
        self.lower[samples, targets] = torch.maximum(self.lower[samples, targets], lower.nan_to_num(-inf, -inf, -inf))

    def take(self, samples: Tensor) -> Problem:
        tensors: dict[str, Any] = {
            f.name: value[samples] for f in fields(self) if isinstance(value := getattr(self, f.name), Tensor)
        }
        bounds = [interval.take(samples) for interval in self.bounds]
        ball = self.ball and self.ball.take(samples)
        return replace(self, specification=self.specification.take(samples), bounds=bounds, ball=ball, **tensors)
