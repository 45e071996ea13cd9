"""Rotation, shift and scale, with lighting and an ℓ∞ ball on top."""

from collections.abc import Sequence
from math import hypot, radians
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.certify.errors import InputError
from certlight.certify.graph.values import Interval, Tube
from certlight.certify.regions.interpolation import Enclosure, interpolated, per_image, sources
from certlight.certify.regions.pictures import Pictures
from certlight.certify.settings import GEOMETRY, PIXELS, geometric_ranges

NAMES = ("rotate", "shift_x", "shift_y", "scale", "brightness", "contrast")
_ROUNDINGS = 32  # at least twice what a coordinate or a pixel goes through in a run


class Geometry(Pictures):
    """For each image x, all clip(clip(c · warp(x) + b) + δ), for any real parameters in these ranges.

    The warp turns and scales about the centre, and then shifts. It interpolates as `grid_sample` does: bilinearly, with
    zeros outside. A point is the six parameters of `NAMES`, and then δ if there is one. A cell is a box of the six.

    Args:
        images: A batch of shape (samples, channels, height, width), or without the channels.
        rotate: The range of the angle, in degrees anticlockwise.
        shift: The range of the move to the right, and of the one down, in pixels.
        scale: The range of the factor, around 1.
        brightness: The range of b.
        contrast: The range of c.
        eps: The most that δ adds to or takes from a pixel.
        range: Where pixels lie.
    """

    def __init__(
        self,
        images: Any,
        rotate: Sequence[float] | None = None,
        shift: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        *,
        brightness: Sequence[float] | None = None,
        contrast: Sequence[float] | None = None,
        eps: float = 0.0,
        range: tuple[float, float] | None = PIXELS,
    ) -> None:
        super().__init__(images, range)
        self.ranges = geometric_ranges(rotate, shift, scale, brightness, contrast, self.limits)
        if not isinstance(eps, int | float) or not 0 <= eps < 1e30:
            raise InputError(f"eps on top of a rotation, a shift or a scale is one number from 0 up, not {eps}")
        self.eps, keys = float(eps), [name.partition("_")[0] for name in NAMES]
        ends = [self.ranges[key] for key in keys]
        self.axes = tuple(axis for axis, (low, high) in enumerate(ends) if low < high) or (0,)
        self._relights = self.axes[-1] >= 4
        noise = self.images.new_full((self.images.shape[1:].numel() * bool(eps),), self.eps)
        corners = *noise.new_tensor(ends).T, noise.new_tensor([GEOMETRY[key] for key in keys])
        self.lower, self.upper, self.centre = (
            torch.cat([corner, sign * noise]).expand(len(self.images), -1)
            for corner, sign in zip(corners, (-1, 1, 0), strict=True)
        )

    def described(self) -> dict[str, Any]:
        return super().described() | {name: list(ends) for name, ends in self.ranges.items()} | {"eps": self.eps}

    def parameters(self, point: Tensor) -> dict[str, float]:
        return {NAMES[axis]: float(point[axis]) for axis in self.axes}

    def render(self, points: Tensor) -> Tensor:
        degrees, right, down, scale, brightness, contrast = points[:, :6].T
        cos, sin, (height, width) = degrees.deg2rad().cos() / scale, degrees.deg2rad().sin() / scale, self._sides
        # From a pixel to its source, in coordinates that span −1 to 1 along each side.
        across = cos, -sin * height / width, 2 * (sin * down - cos * right) / width
        along = sin * width / height, cos, -2 * (sin * right + cos * down) / height
        theta = torch.stack([*across, *along], 1).view(-1, 2, 3)
        grid = F.affine_grid(theta, list(self.images.shape), align_corners=False)
        pictures = F.grid_sample(self.images, grid, align_corners=False)
        if self._relights:
            pictures = (per_image(contrast) * pictures + per_image(brightness)).clamp(0, 1)
        if self.eps:
            pictures = pictures + points[:, 6:].view_as(pictures)
        return pictures.clamp(*self.limits) if self.eps and self.limits else pictures

    def nearest(self, cells: Interval, pictures: Tensor) -> Tensor:
        middle = torch.cat([(cells.lower + cells.upper) / 2, self.centre[:, 6:]], 1)
        return torch.cat([middle[:, :6], (pictures - self.render(middle)).flatten(1)], 1) if self.eps else middle

    def enclose(self, cells: Interval, unit: float = 0.0, linear: bool = True) -> Enclosure:
        """Bounds on each sample's pictures in its cell, also if a run rounds each step by the share `unit`.

        They are a box and, if `linear`, a tube in the parameters `axes`.
        """
        centre, radius = (cells.lower + cells.upper) / 2, (cells.upper - cells.lower) / 2
        source = sources(centre, radius, self._sides, self.axes, _ROUNDINGS * unit)
        pictures, size = interpolated(self.images, source, linear), per_image(self.images.abs().flatten(1).amax(1))
        slack = _ROUNDINGS * (unit + max(self._sides) * 2.0**-50)
        if self._relights:
            brightness, contrast = (per_image(cells.magnitude[:, axis]) for axis in (4, 5))
            pictures = self._relit(pictures, centre, radius).widened(slack * (brightness + contrast * size))
            pictures, size = pictures.clipped(0, 1), torch.ones_like(size)
        pictures = pictures.widened(self.eps + slack * (size + self.eps))
        return pictures.clipped(*self.limits) if self.eps and self.limits else pictures

    def _relit(self, pictures: Enclosure, centre: Tensor, radius: Tensor) -> Enclosure:
        (b, c), (b_radius, c_radius) = (map(per_image, each[:, 4:].T) for each in (centre, radius))
        products = torch.stack([(c + sign * c_radius) * end for sign in (-1, 1) for end in pictures.box])
        box = Interval(products.amin(0) + b - b_radius, products.amax(0) + b + b_radius)
        if not (tube := pictures.tube):
            return Enclosure(box, None)
        own = {4: b_radius, 5: c_radius * tube.centre}
        slopes = torch.stack([c * slope + own.get(axis, 0) for axis, slope in zip(self.axes, tube.slopes, strict=True)])
        error = c.abs() * tube.error + c_radius * (tube.slopes.abs().sum(0) + tube.error)
        return Enclosure(box, Tube(c * tube.centre + b, slopes, error))

    def travel(self, cells: Interval) -> Tensor:
        """About how far apart, in pixels, a corner's sources lie within each cell."""
        degrees, right, down, scale = (cells.upper - cells.lower)[:, :4].T
        arm = hypot(*self._sides) / 2 + cells.magnitude[:, 1:3].sum(1)
        return (arm * (degrees.deg2rad() + scale / cells.lower[:, 3]) + right.hypot(down)) / cells.lower[:, 3]

    def influence(self) -> Tensor:
        """For each sample, about how much a unit of each parameter changes a mean pixel."""
        x, arm = F.pad(self.images, (1, 1, 1, 1)), hypot(*self._sides) / 6
        across, along = (x.diff(dim=side).abs().flatten(1).mean(1) + 1e-6 for side in (3, 2))
        steep, light = (across + along) / 2, torch.full_like(across, 0.25)  # lines follow lighting well
        return torch.stack([steep * radians(arm), across, along, steep * arm, light, light * x.flatten(1).mean(1)], 1)

    @property
    def _sides(self) -> tuple[int, int]:
        return self.images.shape[2], self.images.shape[3]
