"""ℓ∞, ℓ2 and ℓ1 balls, cut to the range in which inputs lie."""

from __future__ import annotations

from copy import copy
from math import inf
from typing import Any, Self

import torch
from torch import Tensor

from certlight.certify.errors import InputError
from certlight.certify.graph.values import Form, Interval
from certlight.certify.regions.base import Budget, Region, batch_of, is_uint8
from certlight.certify.samples import per_input
from certlight.certify.settings import Settings


class Ball(Region):
    """For each sample x, all inputs x + `eps_scale` · δ with ‖δ‖ ≤ `eps` that lie in `range`.

    Args:
        x: A batch of inputs.
        eps: One radius, or one for each sample.
        norm: `inf`, `2` or `1`.
        range: Where inputs lie, or None for no limit.
        eps_scale: A factor for each input, or for each channel. 0 fixes the input.
    """

    def __init__(
        self,
        x: Any,
        eps: Any,
        norm: str | float = "inf",
        *,
        range: tuple[float, float] | None = (0, 1),
        eps_scale: Any = None,
    ) -> None:
        self.of_uint8 = is_uint8(x)
        x, range = batch_of("x", x), Settings(range=range).limits
        eps = torch.as_tensor(eps, dtype=x.dtype, device=x.device)
        scale = per_input("eps_scale", 1 if eps_scale is None else eps_scale, x)
        self.norm = {"inf": inf, "2": 2, "1": 1}.get(str(norm).removesuffix(".0"), 0)
        if not self.norm or eps.shape not in ((), (len(x),)):
            raise InputError("a ball has the norm inf, 2 or 1, and one eps for each sample; see also eps_scale")
        self.radius = eps.expand(len(x))
        box = Interval.around(x, _each(self.radius, x) * scale, range)
        if not ((box.lower <= x) & (x <= box.upper) & (box.magnitude < inf)).all():
            raise InputError(f"eps and eps_scale must be finite and at least 0, and x must lie in the range {range}")
        super().__init__(*box, x)
        # The box holds a fixed input still, so any factor would do for it.
        self.scale = None if eps_scale is None else torch.where(scale > 0, scale, 1).expand_as(x)
        self._given = {"norm": str(self.norm), "range": range or "none", "eps_scale": scale}
        self.error: Tensor | None = None
        self.fills_box, self.encodable = self.norm == inf, self.norm != 2

    def described(self) -> dict[str, Any]:
        given: dict[str, Any] = self._given
        return super().described() | given | {"eps_scale": given["eps_scale"].tolist(), "eps": self.radius}

    def widened(self, error: Tensor) -> Self:
        if self.fills_box:
            return super().widened(error)
        wider = copy(self)
        wider.error = error
        return wider

    def minimum(self, form: Form) -> Tensor:
        if self.fills_box:
            return super().minimum(form)
        centre, _, fall = self._best_step(form)
        least = (form.coefficients * centre).flatten(1).sum(1) - fall
        return least if self.error is None else least - form.dot(form.coefficients.abs(), self.error)

    def minimiser(self, form: Form) -> Tensor:
        if self.fills_box:
            return super().minimiser(form)
        centre, step, _ = self._best_step(form)
        return centre + step

    def _best_step(self, form: Form) -> tuple[Tensor, Tensor, Tensor]:
        """The centre, the step from it that lowers each row the most, and a bound on the row's fall.

        The bound is the Lagrangian dual's value, which is sound for any multiplier μ ≥ 0 of the ball's constraint.
        """
        centre = form.select(self.centre)
        room = (super().minimiser(form) - centre).detach().flatten(1)
        slope, length, unit = form.coefficients.flatten(1).abs(), room.abs(), room.sign()
        if self.scale is not None:  # from here on, lengths are those of δ
            scale = form.select(self.scale).flatten(1)
            slope, length, unit = slope * scale, length / scale, unit * scale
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
        return centre, (step * unit).view_as(form.coefficients), fall

    def distance(self, points: Tensor) -> Tensor:
        """‖δ‖ for each sample's point."""
        moved = points - self.centre
        return torch.linalg.vector_norm((moved if self.scale is None else moved / self.scale).flatten(1), self.norm, 1)

    def project(self, points: Tensor) -> Tensor:
        """Into the box, and then toward the centre."""
        points = super().project(points)
        if self.fills_box:
            return points
        share = (self.radius * (1 - 1e-12) / self.distance(points)).nan_to_num(0, inf).clamp(max=1)
        exact = torch.lerp(self.centre, points, _each(share, points))
        rounded = exact.float()
        outward = (rounded - self.centre).abs() > (exact - self.centre).abs()
        rounded = torch.where(outward, rounded.nextafter(self.centre.float()), rounded).double().clamp(*self.box)
        return torch.where(_each(self.distance(rounded) <= self.radius, points), rounded, self.centre)

    def step(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        if self.fills_box:
            return super().step(points, gradient, size)
        best = self.minimiser(Form(gradient, tuple(points.shape[1:])))
        return torch.lerp(points, best, min(1.0, 2 * size))  # a Frank–Wolfe step

    def budget(self) -> Budget | None:
        if self.norm != 1:
            return None
        return Budget(self.centre, torch.ones_like(self.centre) if self.scale is None else 1 / self.scale, self.radius)


def _each(values: Tensor, like: Tensor) -> Tensor:
    """One value a sample, shaped to broadcast with `like`."""
    return values.view(-1, *[1] * (like.dim() - 1))
