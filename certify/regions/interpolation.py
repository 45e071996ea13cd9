"""Bounds on the pixels of a warped image, over a cell of the warp's parameters. docs/threats.md derives them."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.certify.graph.values import Interval, Tube


class Enclosure(NamedTuple):
    """Pixels that lie in a `box`, and in a `tube` if there is one."""

    box: Interval
    tube: Tube | None

    def widened(self, error: Tensor) -> Enclosure:
        box = Interval(self.box.lower - error, self.box.upper + error)
        return Enclosure(box, self.tube and self.tube._replace(error=self.tube.error + error))

    def clipped(self, low: float, high: float) -> Enclosure:
        """The tube lies between two parallels to the chord."""
        (lower, upper), tube = self.box, self.tube
        box = Interval(lower.clamp(low, high), upper.clamp(low, high))
        if not tube:
            return Enclosure(box, None)
        slope = (box.upper - box.lower) / (upper - lower + 1e-300)
        bends = torch.stack([lower, upper, *(end.clamp(lower, upper) for end in box)])
        least, most = (bends.clamp(low, high) - slope * bends).aminmax(dim=0)
        centre, error = slope * tube.centre + (least + most) / 2, slope * tube.error + (most - least) / 2
        return Enclosure(box, Tube(centre, slope * tube.slopes, error))


def sources(centre: Tensor, radius: Tensor, sides: tuple[int, int], axes: tuple[int, ...], slack: float) -> Tube:
    """For each cell and pixel, the column and the row that it comes from: (cells, height, width, 2).

    As a complex number about the centre, the source of z is m · (z − t), with m = exp(i · angle) / scale. This is its
    tangent at the cell's centre, with a bound on the rest. `slack` is the share of its terms that rounding may add.
    """
    (angle, scale), (turn, stretch) = ((each[:, 0].deg2rad(), each[:, 3]) for each in (centre, radius))
    stretch, shift = stretch / scale, radius[:, 1:3]
    rows, columns = (torch.arange(side, dtype=centre.dtype, device=centre.device) - (side - 1) / 2 for side in sides)
    z = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1) - centre[:, None, None, 1:3]
    m = (torch.stack([angle.cos(), angle.sin()], 1) / scale[:, None])[:, None, None]
    source = m[..., :1] * z + m[..., 1:] * _turned(z)

    slopes = {0: (_turned(source), turn), 1: (m, -shift[:, 0]), 2: (_turned(m), -shift[:, 1]), 3: (source, -stretch)}
    none = source, torch.zeros_like(turn)
    tangents = [(along * per_image(by)).expand_as(source) for along, by in (slopes.get(axis, none) for axis in axes)]

    growth = (1 + turn + turn**2 / 2) / (1 - stretch)  # the most that |m / m₀ − 1| + 1 can be
    arm, moved = z.norm(dim=-1, keepdim=True), per_image(shift.norm(dim=1))
    rest = (per_image(growth - 1 - turn - stretch) * arm + per_image(growth - 1) * moved) / per_image(scale)
    shifted = per_image(centre[:, 1:3].norm(dim=1))
    terms = per_image(growth * (1 + angle.abs() + turn) / scale) * (arm + moved + 2 * shifted)
    error = (rest + slack * (terms + max(sides))).expand_as(source)
    return Tube(source - torch.stack([columns[0], rows[0]]), torch.stack(tangents), error)


def interpolated(images: Tensor, source: Tube, linear: bool) -> Enclosure:
    """Interpolation less a plane is extreme, on a rectangle, at its corners or where pixels' lines cross it."""
    (lower, upper), (height, width) = source.interval(), images.shape[2:]
    count = int((upper.ceil() - lower.floor()).max()) + 1
    steps = torch.arange(count, dtype=lower.dtype, device=lower.device).view(-1, 1, 1, 1)
    knots = (lower.floor()[:, None] + steps).clamp(lower[:, None], upper[:, None])
    columns, rows = knots[:, None, ..., 0], knots[:, :, None, ..., 1]
    grid = torch.stack(torch.broadcast_tensors((2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1), -1)
    values = F.grid_sample(images, grid.flatten(1, 3), align_corners=False).unflatten(2, (count, count, height))
    box = Interval(values.amin((2, 3)), values.amax((2, 3)))
    if not linear:
        return Enclosure(box, None)

    rises = (values[:, :, :, -1] - values[:, :, :, 0]).mean(2), (values[:, :, -1] - values[:, :, 0]).mean(2)
    gradient = torch.stack(rises, -1) / (upper - lower + 1e-300)[:, None]
    planes = gradient[:, :, None] * (knots - source.centre[:, None])[:, None]
    rest = values - planes[:, :, None, ..., 0] - planes[:, :, :, None, ..., 1]
    least, most = rest.amin((2, 3)), rest.amax((2, 3))
    error = (most - least) / 2 + (gradient.abs() * source.error[:, None]).sum(-1)
    return Enclosure(box, Tube((least + most) / 2, (gradient * source.slopes[:, :, None]).sum(-1), error))


def _turned(z: Tensor) -> Tensor:
    """Times i."""
    return torch.stack([-z[..., 1], z[..., 0]], -1)


def per_image(values: Tensor) -> Tensor:
    """One value a sample, shaped to broadcast with images."""
    return values.view(-1, 1, 1, 1)
