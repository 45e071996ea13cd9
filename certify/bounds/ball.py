"""ℓ1 and ℓ2 balls. The allowed set is a ball's part within a box."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from certify.graph.values import Form, Interval


class Ball(NamedTuple):
    centre: Tensor  # lies in the box
    radius: Tensor  # one a sample
    norm: int

    def take(self, samples: Tensor) -> Ball:
        return Ball(self.centre[samples], self.radius[samples], self.norm)

    def to(self, dtype: torch.dtype) -> Ball:
        return Ball(self.centre.to(dtype), self.radius.to(dtype), self.norm)

    def _best_step(self, form: Form, box: Interval) -> tuple[Tensor, Tensor, Tensor]:
        """The centre, the step from it that lowers each row the most, and a bound on the row's fall.

        The bound is the Lagrangian dual's value, which is sound for any multiplier μ ≥ 0 of the ball's constraint.
        """
        centre = form.select(self.centre)
        room = (form.minimiser(box) - centre).detach().flatten(1)
        slope, length = form.coefficients.flatten(1).abs(), room.abs()
        radius = (self.radius if form.owner is None else self.radius[form.owner])[:, None]
        steep = slope.detach() * length.sign()
        if self.norm == 1:
            # The budget goes to the steepest inputs, and μ is the slope at which it runs out.
            steep, order = steep.sort(descending=True)
            ordered = length.gather(1, order)
            spent = ordered.cumsum(1)
            mu = (steep * (spent >= radius)).amax(1, keepdim=True)
            step = torch.empty_like(room).scatter_(1, order, torch.minimum((radius - spent + ordered).relu(), ordered))
            fall = (length * (slope - mu).relu()).sum(1) + (mu * radius)[:, 0]
        else:
            tiny = 1e-18
            mu = steep.norm(dim=1, keepdim=True) / (radius + tiny) + tiny
            for _ in range(4):  # where the box cuts the step short, the other inputs can go further
                step = torch.minimum(steep / mu, length)
                mu = mu * step.norm(dim=1, keepdim=True) / (radius + tiny) + tiny
            step = torch.minimum(steep / mu, length)
            fall = (step * (slope - mu * step / 2)).sum(1) + (mu * radius.square())[:, 0] / 2
        return centre, (step * room.sign()).view_as(form.coefficients), fall

    def minimum(self, form: Form, box: Interval) -> Tensor:
        """A lower bound on each row over its sample's set."""
        centre, _, fall = self._best_step(form, box)
        return (form.coefficients * centre).flatten(1).sum(1) - fall

    def minimiser(self, form: Form, box: Interval) -> Tensor:
        centre, step, _ = self._best_step(form, box)
        return centre + step

    def distance(self, points: Tensor) -> Tensor:
        return torch.linalg.vector_norm((points - self.centre).flatten(1), self.norm, dim=1)

    def pull_in(self, points: Tensor) -> Tensor:
        """Points moved toward the centre until they lie in the ball, and on float32's grid if the centre does."""
        shape = (-1, *[1] * (points.dim() - 1))
        share = (self.radius * (1 - 1e-12) / self.distance(points)).nan_to_num(0, inf).clamp(max=1)
        exact = torch.lerp(self.centre, points, share.view(shape))
        rounded = exact.float()
        outward = (rounded - self.centre).abs() > (exact - self.centre).abs()
        rounded = torch.where(outward, rounded.nextafter(self.centre.float()), rounded).to(points.dtype)
        return torch.where((self.distance(rounded) <= self.radius).view(shape), rounded, self.centre)
