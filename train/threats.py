"""Training against rotations, shifts, scales, lighting and patches.

A *point* holds one image's parameters, such as an angle, or a patch's position and content. A *cell* is a small box of
parameters. Bounds over a whole region would be far too loose, so a step trains on one point or cell for each image.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.certify.errors import InputError
from certlight.certify.graph.modules import eval_mode
from certlight.certify.graph.values import Interval
from certlight.certify.methods.exact import ExactSettings
from certlight.certify.regions.geometry import Geometry
from certlight.certify.regions.patch import Patch
from certlight.certify.settings import GEOMETRY, Span, whole
from certlight.train.schedules import Number
from certlight.train.step import Step, gradient_of

# The leading columns of a point. The others hold a patch's content, or the change within a geometry's eps.
_CORNER = slice(2)  # a patch's top row and left column
_WARP = slice(6)  # the angle, two shifts, the scale, the brightness and the contrast


@dataclass(eq=False)
class Threat:
    """An objective's `region`: the options of `certify` that name a geometry or a patch, and two for training.

    Attributes:
        tries: How many random points are drawn for each image. The one with the highest loss is trained on.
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
        self.compiles = bool(self.patch)  # a warped pixel's bounds take as many knots as the batch needs
        self._template: Geometry | Patch | None = None

    def attack(self, step: Step, share: Number, steps: int, size: float) -> Tensor:
        """Adversarial images, by PGD on the parameters from the worst random try. Their ranges follow no ramp."""
        region = self._region(step)

        def losses(points: Tensor) -> Tensor:
            images = region.render(points).view_as(step.x)
            return F.cross_entropy(step.network(images), step.y, reduction="none")

        with eval_mode(step.network):
            points = _worst(self._random_tries(step, region), losses)
            for _ in range(steps):
                gradient = gradient_of(lambda each: losses(each).sum(), points)
                points = region.step(points, -gradient, size / 2)  # a region steps downhill
        step.points[self] = points
        return region.render(points).view_as(step.x)

    def around(self, step: Step, share: Number, statistics: Tensor | None = None) -> tuple[Interval, Tensor | None]:
        """The box of one cell for each image, at this `share` of the cell's full size.

        The cell lies where this step's attack ended or, if none has run, at the worst random try.
        """
        region = self._region(step)

        def box(points: Tensor) -> Interval:
            lower, upper = self._pixel_bounds(region, points, share)
            return Interval(lower.view_as(step.x), upper.view_as(step.x))

        def losses(points: Tensor) -> Tensor:
            margins = step.margins(box(points), statistics=statistics)
            return F.cross_entropy(-margins, step.y, reduction="none")

        if self in step.points:
            tries = [step.points[self]]
        else:
            tries = self._random_tries(step, region)
            if statistics is None and not self.patch:  # batch norm should go by warped images, as the bounds see them
                statistics = step.inputs = region.render(tries[0]).view_as(step.x)
        return box(_worst(tries, losses)), statistics

    def _region(self, step: Step) -> Geometry | Patch:
        """The region around this batch. It is copied from a template, since building one waits for the device."""
        if self._template is None:
            self._template = self._build(step.x[:1].cpu(), step.limits).to(torch.float32)
        self._template = self._template.to(step.x.device)
        region = self._template.take(torch.zeros_like(step.y))  # its one row, once for each sample
        region.images = step.x.float().view_as(region.images)
        return region

    def _build(self, x: Tensor, limits: tuple[float, float] | None) -> Geometry | Patch:
        if self.patch:
            return Patch(x, self.patch, range=limits)
        ranges = {name: getattr(self, name) for name in GEOMETRY}
        return Geometry(x, **ranges, eps=self.eps or 0, range=limits)

    def _random_tries(self, step: Step, region: Geometry | Patch) -> list[Tensor]:
        """Each try holds one point for each image."""
        points = torch.lerp(*region.box, torch.rand(self.tries, *region.lower.shape, device=step.x.device))
        if isinstance(region, Patch):
            points[..., _CORNER] = _likely_corners(step, region, self.tries)
        return list(points)

    def _pixel_bounds(self, region: Geometry | Patch, points: Tensor, share: Number) -> Interval:
        """An interval for each pixel, over the cells at `points`, at this `share` of their full size."""
        if isinstance(region, Patch):
            corners = points[:, _CORNER]
            lower, upper = region.enclose(Interval(corners, corners))
            return Interval(torch.lerp(region.images, lower, share), torch.lerp(region.images, upper, share))
        lower, upper = (end[:, _WARP] for end in region.box)
        radius = share * self.cell * (upper - lower) / 2
        middle = points[:, _WARP].clamp(lower + radius, upper - radius)
        region.eps = share * (self.eps or 0)  # type: ignore[assignment]
        return region.enclose(Interval(middle - radius, middle + radius), linear=False).box


def _likely_corners(step: Step, region: Patch, count: int) -> Tensor:
    """Random positions for a patch, of shape (count, samples, 2).

    A position is the likelier, the more a patch there could raise the loss, to first order.
    """
    assert region.limits
    label = step.y[:, None]

    def wrong_log_odds(x: Tensor) -> Tensor:
        logits = step.network(x).float()
        wrong_classes = logits.scatter(1, label, -torch.inf).logsumexp(1)
        return (wrong_classes - logits.gather(1, label)[:, 0]).sum()

    with eval_mode(step.network):
        gradient = gradient_of(wrong_log_odds, step.x).float().view_as(region.images)
    low, high = region.limits
    pixel_gain = torch.maximum(gradient * (low - region.images), gradient * (high - region.images))
    patch_gain = F.avg_pool2d(pixel_gain.sum(1, keepdim=True), region.side, stride=1).flatten(1)
    patch_gain = patch_gain.nan_to_num(0, 0, 0) + 1e-12
    weights = (patch_gain / patch_gain.amax(1, keepdim=True)).square()
    places = weights.multinomial(count, replacement=True).T
    return torch.stack([places // region.columns, places % region.columns], 2).float()


def _worst(tries: list[Tensor], losses: Callable[[Tensor], Tensor]) -> Tensor:
    """For each image, its point with the highest loss among the tries."""
    if len(tries) == 1:
        return tries[0]
    with torch.no_grad():
        chosen = torch.stack([losses(points) for points in tries]).argmax(0)
    return torch.stack(tries)[chosen, torch.arange(len(chosen), device=chosen.device)]
