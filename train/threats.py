"""Regions as the objectives train for them: at each step, on one small cell of each image's set."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.certify.bounds.intervals import interval_bounds, interval_margins
from certlight.certify.errors import InputError
from certlight.certify.graph.modules import eval_mode
from certlight.certify.graph.values import Interval
from certlight.certify.methods.exact import ExactSettings
from certlight.certify.regions.geometry import Geometry
from certlight.certify.regions.patch import Patch
from certlight.certify.settings import GEOMETRY, Span, whole
from certlight.train.step import Step, gradient_of


@dataclass(eq=False)
class Threat:
    """The options of `certify` that name a geometry or a patch, and two for training.

    Attributes:
        tries: Random parameters or positions for each image, of which the worst is trained on.
        cell: The share of each range that the bounds cover, about the chosen parameters.
    """

    rotate: Span = None
    shift: Span = None
    scale: Span = None
    brightness: Span = None
    contrast: Span = None
    eps: float | None = None
    patch: int | None = None
    tries: int = 1
    cell: float = 0.01

    @classmethod
    def of(cls, region: Mapping[str, Any]) -> Threat:
        names = [each.name for each in fields(cls)]
        if not isinstance(region, Mapping) or region.keys() - set(names):
            raise InputError(f"region is like {{rotate: [-30, 30]}} or {{patch: 2}}, and takes {', '.join(names)}")
        return cls(**region)

    def __post_init__(self) -> None:
        settings = ExactSettings(**{name: getattr(self, name) for name in (*GEOMETRY, "eps", "patch")})
        if settings.has_radius or not isinstance(self.cell, int | float) or not 0 <= self.cell <= 1:
            raise InputError("region needs rotate, shift, scale, brightness, contrast or patch, and a cell from 0 to 1")
        self.tries = whole("tries", self.tries, most=10_000)
        self._template: Geometry | Patch | None = None

    def attack(self, step: Step, steps: int, size: float) -> Tensor:
        """Pictures at which the loss is high: from the worst of the tries, `steps` by the share `size` of a range."""
        region = self._region(step)

        def losses(points: Tensor) -> Tensor:
            return F.cross_entropy(step.network(_inputs(step, region.render(points))), step.y, reduction="none")

        with eval_mode(step.network):
            points = _worst(self._tries(step, region), losses)
            for _ in range(steps):
                points = region.step(points, -gradient_of(lambda each: losses(each).sum(), points), size)
        step.points[self] = points
        return _inputs(step, region.render(points))

    def bounds(self, step: Step, share: float) -> list[Interval]:
        """Over one cell of each image, grown to this `share` of its size. After an `attack`, that lies at its point."""
        region = self._region(step)

        def box(points: Tensor) -> Interval:
            return Interval(*(_inputs(step, end) for end in self._enclosure(region, points, share)))

        def losses(points: Tensor) -> Tensor:
            margins = interval_margins(step.graph, interval_bounds(step.graph, box(points)), step.y)
            return F.cross_entropy(-margins, step.y, reduction="none")

        tries = [step.points[self]] if self in step.points else self._tries(step, region)
        if self not in step.points and not self.patch:
            step.inputs = _inputs(step, region.render(tries[0]))  # batch norm should see what the bounds do
        graph = step.graph
        with step.float32():
            return interval_bounds(graph, box(_worst(tries, losses)))

    def _region(self, step: Step) -> Geometry | Patch:
        """In float32, and checked only once, since that waits for the device."""
        if self._template is None:
            x, ranges = step.x[:1].cpu(), {name: getattr(self, name) for name in GEOMETRY}
            own = (
                Patch(x, self.patch, range=step.limits)
                if self.patch
                else Geometry(x, **ranges, eps=self.eps or 0, range=step.limits)
            )
            self._template = own.to(torch.float32)
        self._template = self._template.to(step.x.device)
        region = self._template.take(torch.zeros_like(step.y))
        region.images = step.x.float().view_as(region.images)
        return region

    def _tries(self, step: Step, region: Geometry | Patch) -> list[Tensor]:
        points = torch.lerp(*region.box, torch.rand(self.tries, *region.lower.shape, device=step.x.device))
        if isinstance(region, Patch):
            points[..., :2] = _likely_corners(step, region, self.tries)
        return list(points)

    def _enclosure(self, region: Geometry | Patch, points: Tensor, share: float) -> Interval:
        if isinstance(region, Patch):
            box = region.enclose(Interval(points[:, :2], points[:, :2]))
            return Interval(*(torch.lerp(region.images, end, share) for end in box))
        lower, upper = (end[:, :6] for end in region.box)
        radius = share * self.cell * (upper - lower) / 2
        middle = points[:, :6].clamp(lower + radius, upper - radius)
        region.eps = share * (self.eps or 0)
        return region.enclose(Interval(middle - radius, middle + radius), linear=False).box


def _likely_corners(step: Step, region: Patch, count: int) -> Tensor:
    """(count, samples, 2): drawn by how much a patch could raise the loss there, to first order."""
    assert region.limits

    def lead(x: Tensor) -> Tensor:
        logits = step.network(x).float()
        return (
            logits.scatter(1, step.y[:, None], -torch.inf).logsumexp(1) - logits.gather(1, step.y[:, None])[:, 0]
        ).sum()

    with eval_mode(step.network):
        gradient = gradient_of(lead, step.x).float().view_as(region.images)
    rise = torch.maximum(*(gradient * (end - region.images) for end in region.limits)).sum(1, keepdim=True)
    weights = F.avg_pool2d(rise, region.side, 1).flatten(1).nan_to_num(0, 0, 0) + 1e-12
    places = (weights / weights.amax(1, keepdim=True)).square().multinomial(count, replacement=True).T
    return torch.stack([places // region.columns, places % region.columns], 2).float()


def _worst(tries: list[Tensor], losses: Callable[[Tensor], Tensor]) -> Tensor:
    if len(tries) == 1:
        return tries[0]
    with torch.no_grad():
        chosen = torch.stack([losses(points) for points in tries]).argmax(0)
    return torch.stack(tries)[chosen, torch.arange(len(chosen), device=chosen.device)]


def _inputs(step: Step, pictures: Tensor) -> Tensor:
    return pictures.view_as(step.x)
