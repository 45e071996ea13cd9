"""Allowed sets of pictures: patches, and rotations, shifts and scales. They are covered by cells.

Pixels lie along the first axes, and cells along the last.
"""

from typing import Any

import numpy as np

from certlight.certify.proofs import require
from certlight.certify.proofs.bounds import check_fits
from certlight.certify.proofs.regions import Box
from certlight.certify.proofs.values import Array, Interval, Tube, U

NEUTRAL = {"rotate": 0, "shift": 0, "scale": 1, "brightness": 0, "contrast": 1}
NAMES = ("rotate", "shift_x", "shift_y", "scale", "brightness", "contrast")


class Pictures(Box):
    """Of an `image` (channels, height, width). Entry i of the network's input is the pixel `layout[i]`."""

    image: Array
    layout: Array

    def cells(self) -> list[Interval]:
        """Those that cover the set at first, by name. Each is a box of the coordinates that have names."""
        return [Interval(*(end[: len(self.names)] for end in self.box))]

    def enclose(self, cells: Interval, float32: bool) -> tuple[Interval, Tube | None]:
        """Bounds on the network's inputs."""
        raise NotImplementedError


class Patch(Pictures):
    """A point is a square's top row and left column, and then its content."""

    names = ("row", "column")

    def __init__(self, image: Array, layout: Array, side: int, limits: tuple[float, float]) -> None:
        require(type(side) is int and 0 < side <= min(image.shape[1:]), "the patch does not fit the image")
        self.image, self.layout, self.side, self.limits = image, layout, side, limits
        self._last, content = np.array(image.shape[1:]) - side, np.ones(len(image) * side**2)
        super().__init__(np.append([0, 0], limits[0] * content), np.append(self._last, limits[1] * content))

    def holds(self, point: Array) -> bool:
        return super().holds(point) and not (point[:2] % 1).any()

    def input_at(self, point: Array) -> Array:
        (row, column), picture, side = point[:2].astype(int), self.image.copy(), self.side
        picture[:, row : row + side, column : column + side] = point[2:].reshape(-1, side, side)
        return picture.ravel()[self.layout]

    def cells(self) -> list[Interval]:
        return [Interval(*[np.array(corner)[:, None]] * 2) for corner in np.ndindex(*self._last + 1)]

    def enclose(self, cells: Interval, float32: bool) -> tuple[Interval, None]:
        offsets = np.indices(self.image.shape)[1:].reshape(2, -1, 1)[:, self.layout] - cells.lower[:, None]
        inside, pixels = ((offsets >= 0) & (offsets < self.side)).all(0), self.image.reshape(-1, 1)[self.layout]
        return Interval(*(np.where(inside, end, pixels) for end in self.limits)), None


class Geometry(Pictures):
    """A point is the six parameters, and then δ if ε > 0. It stands for clip(clip(c · warp(image) + b) + δ)."""

    names = NAMES

    def __init__(self, image: Array, layout: Array, settings: dict[str, Any], limits: tuple[float, float]) -> None:
        keys = [name.partition("_")[0] for name in NAMES]
        lower, upper = np.array([settings.get(key, [NEUTRAL[key]] * 2) for key in keys], dtype=np.float64).T
        self.image, self.layout, self.limits, self.eps = image, layout, limits, float(settings.get("eps") or 0)
        require(lower[3] > 0 and self.eps >= 0, "the scale is not positive, or eps is negative")
        self._relights = not (lower[4:].tolist() == upper[4:].tolist() == [0, 1])
        noise = np.full(image.size * (self.eps > 0), self.eps)
        super().__init__(np.append(lower, -noise), np.append(upper, noise))

    def input_at(self, point: Array) -> Array:
        source = self._sources(point[:6, None], np.zeros((6, 1)), 0).centre
        picture = self._interpolated(source.real, source.imag).ravel()
        picture = (point[5] * picture + point[4]).clip(0, 1) if self._relights else picture
        return ((picture + point[6:]).clip(*self.limits) if self.eps else picture)[self.layout]

    def enclose(self, cells: Interval, float32: bool) -> tuple[Interval, Tube]:
        centre, radius, unit = (cells.lower + cells.upper) / 2, (cells.upper - cells.lower) / 2, 2.0**-52 + U * float32
        box, tube = self._warped(self._sources(centre, radius, 32 * unit))
        slack, size = 32 * (unit + max(self.image.shape[1:]) * 2.0**-52), np.abs(self.image).max()
        if self._relights:
            (b, c), (b_radius, c_radius), (b_size, c_size) = centre[4:], radius[4:], cells.magnitude[4:]
            products = [factor * end for factor in (cells.lower[5], cells.upper[5]) for end in box]
            box = Interval(np.min(products, 0) + cells.lower[4], np.max(products, 0) + cells.upper[4])
            slopes = np.stack([*c * tube.slopes, b_radius + 0 * tube.centre, c_radius * tube.centre])
            tube = Tube(c * tube.centre + b, slopes, np.abs(c) * tube.error + c_radius * tube.radius)
            (box, tube), size = _clipped(*_widened(box, tube, slack * (b_size + c_size * size)), 0, 1), 1
        box, tube = _widened(box, tube, self.eps + slack * (size + self.eps))
        box, tube = _clipped(box, tube, *self.limits) if self.eps else (box, tube)
        (centre, slopes, error), layout = tube.or_level(box), self.layout
        return Interval(box.lower[layout], box.upper[layout]), Tube(centre[layout], slopes[:, layout], error[layout])

    def _sources(self, centre: Array, radius: Array, slack: float) -> Tube:
        """Where each pixel comes from, as column + i · row: about the centre m · (z − t), with m = eⁱᵃ / scale."""
        (rows, columns), (height, width) = np.indices(self.image.shape[1:]).reshape(2, -1, 1), self.image.shape[1:]
        angle, turn, stretch = np.deg2rad(centre[0]), np.deg2rad(radius[0]), radius[3] / centre[3]
        middle, t, m = complex(width - 1, height - 1) / 2, centre[1] + 1j * centre[2], np.exp(1j * angle) / centre[3]
        z, moved = columns + 1j * rows - middle - t, np.hypot(radius[1], radius[2])
        slopes = m * np.stack(np.broadcast_arrays(1j * z * turn, -radius[1], -1j * radius[2], -z * stretch))
        growth = (1 + turn + turn**2 / 2) / (1 - stretch)  # the most that |m / m₀ − 1| + 1 can be
        rest = ((growth - 1 - turn - stretch) * np.abs(z) + (growth - 1) * moved) / centre[3]
        terms = growth * (1 + np.abs(angle) + turn) / centre[3] * (np.abs(z) + moved + 2 * np.abs(t))
        return Tube(m * z + middle, slopes, rest + slack * (terms + max(height, width)))

    def _warped(self, source: Tube) -> tuple[Interval, Tube]:
        """Interpolation less a plane is extreme, on a rectangle, at its corners or where pixels' lines cross it."""
        sides = [Tube(part(source.centre), part(source.slopes), source.error) for part in (np.real, np.imag)]
        spans = [Interval(side.centre - side.radius, side.centre + side.radius) for side in sides]
        count = 1 + max((np.ceil(upper) - np.floor(lower)).max() for lower, upper in spans)
        require(np.isfinite(count), "a cell has no bounds")
        check_fits(8 * int(count) ** 2 * len(self.image) * source.centre.size)
        columns, rows = ((np.floor(span.lower) + np.arange(count)[:, None, None]).clip(*span) for span in spans)
        values = np.moveaxis(self._interpolated(columns[None], rows[:, None]), 0, 2)  # (rows, columns, channels, …)
        rises = (values[:, -1] - values[:, 0]).mean(0), (values[-1] - values[0]).mean(0)
        across, down = (rise / (upper - lower) for rise, (lower, upper) in zip(rises, spans, strict=True))
        rest = values - across * (columns - sides[0].centre)[:, None] - down * (rows - sides[1].centre)[:, None, None]
        least, most = rest.min((0, 1)), rest.max((0, 1))
        error = (most - least) / 2 + (np.abs(across) + np.abs(down)) * source.error
        slopes = across * sides[0].slopes[:, None] + down * sides[1].slopes[:, None]
        flat = (self.image.size, -1)
        box = Interval(values.min((0, 1)).reshape(flat), values.max((0, 1)).reshape(flat))
        return box, Tube(((least + most) / 2).reshape(flat), slopes.reshape(4, *flat), error.reshape(flat))

    def _interpolated(self, columns: Array, rows: Array) -> Array:
        """Bilinearly, with zeros outside. The channels come first."""
        padded, (height, width) = np.pad(self.image, ((0, 0), (1, 2), (1, 2))), self.image.shape[1:]
        (top, down), (left, across) = np.divmod(rows.clip(-1, height), 1), np.divmod(columns.clip(-1, width), 1)
        top, left = top.astype(int) + 1, left.astype(int) + 1
        above, below = (
            (1 - across) * padded[:, row, left] + across * padded[:, row, left + 1] for row in (top, top + 1)
        )
        return (1 - down) * above + down * below


def _widened(box: Interval, tube: Tube, error: Array) -> tuple[Interval, Tube]:
    return Interval(box.lower - error, box.upper + error), tube._replace(error=tube.error + error)


def _clipped(box: Interval, tube: Tube, low: float, high: float) -> tuple[Interval, Tube]:
    """The tube lies between two parallels to the chord."""
    clipped = Interval(box.lower.clip(low, high), box.upper.clip(low, high))
    slope = (clipped.upper - clipped.lower) / (box.upper - box.lower + 1e-300)
    bends = np.stack([*box, *(end.clip(*box) for end in clipped)])
    offsets = bends.clip(low, high) - slope * bends
    centre, error = (offsets.max(0) + offsets.min(0)) / 2, (offsets.max(0) - offsets.min(0)) / 2
    return clipped, Tube(slope * tube.centre + centre, slope * tube.slopes, slope * tube.error + error)
