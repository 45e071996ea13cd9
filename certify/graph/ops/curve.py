"""Any smooth function of one variable, bounded by lines (Shi et al. 2024).

A line's slope is a guess from a few points. Its offset is then proved, for whatever slope that was.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from math import pi
from typing import Any, NamedTuple

import torch
from torch import Tensor

from certlight.certify.graph.functions import FUNCTIONS, Function, power
from certlight.certify.graph.ops.base import Op, Substitution, Tuning, huge
from certlight.certify.graph.values import Form, Interval, Tube, total

_CELLS = 9  # of the grid on an input's range
_LEFT, _MIDDLE, _RIGHT = 1, 4, 7  # the cells at which lines touch


@dataclass(frozen=True, eq=False, kw_only=True)
class Curve(Op):
    """One of `FUNCTIONS`, or with the `name` Pow the input to the power `exponent`.

    Where an input may leave the function's domain, the output's bounds are `huge`, which forbids a certificate.
    """

    name: str
    exponent: float = 1.0

    splits = tunes = True

    @property
    def function(self) -> Function:
        return power(self.exponent) if self.name == "Pow" else FUNCTIONS[self.name]

    def forward(self, *x: Tensor) -> Tensor:
        return self.function.value(x[0])

    def interval(self, *x: Interval) -> Interval:
        function, most = self.function, huge(x[0].lower)
        defined = function.defined(x[0])
        safe = Interval(*(torch.where(defined, end, 1) for end in x[0]))
        values = function.value(torch.stack([*safe, *function.within(safe, function.turns)]))
        lower, upper = values.amin(0), values.amax(0)
        known = defined & (lower > -most) & (upper < most)
        return Interval(torch.where(known, lower, -most), torch.where(known, upper, most))

    def size(self, *x: Interval) -> Tensor:
        return self.interval(*x).magnitude + self.function.absolute + self.function.by_input * x[0].magnitude

    @property
    def roundoffs(self) -> int:
        """What a library's function is assumed to lose. A power may be worked out by products, or by a logarithm."""
        return 32 + (0 if self.name != "Pow" else int(abs(self.exponent)) if 2 * self.exponent % 1 == 0 else 128)

    def lipschitz(self) -> float:
        return self.function.steepest

    def size_growth(self) -> float:
        return self.function.steepest + self.function.by_input

    def relax(self, *x: Interval) -> Envelope:
        return Envelope(self, x[0])

    def substitute(self, form: Form, relaxation: Envelope, tuning: Tuning | None) -> Substitution:
        """An α of ½ takes the middle line, and 0 and 1 the outer ones.

        A split neuron has the middle line's factor less β, with the best constant for that on its part of the range.
        """
        rows, below = form.coefficients, form.coefficients > 0

        def facing(lines: Tensor) -> Tensor:
            (slope, offset), (upper_slope, upper_offset) = (map(form.select, each) for each in lines)
            return torch.stack([torch.where(below, slope, upper_slope), torch.where(below, offset, upper_offset)])

        line = facing(relaxation.middle)
        if tuning is None:
            return [form.with_coefficients(rows * line[0])], total(rows * line[1])
        tuning.signed = True
        alpha, beta = tuning.started_at(0.5, form)
        toward = torch.where(alpha < 0.5, line - facing(relaxation.left), facing(relaxation.right) - line)
        through, constant = rows * torch.addcmul(line, 2 * alpha - 1, toward)
        if tuning.side is not None:
            if rows.dtype not in tuning.lines:
                tuning.lines[rows.dtype] = _Parts.of(form, tuning.side, relaxation)
            split, part, _ = tuning.lines[rows.dtype]
            nu = rows[split] * line[0][split] - beta[split]
            through, constant = through.index_put(split, nu), constant.index_put(split, part.least(rows[split], nu))
            tuning.next_beta = (rows * line[0] - through).detach()
        return [form.with_coefficients(through)], total(constant)

    def tube(self, tubes: Sequence[Tube], envelope: Envelope, y: Interval) -> Tube:
        """Between two parallels, with the mean slope of the middle lines."""
        centre, slopes, error = tubes[0]
        slope, one = envelope.middle[:, 0].mean(0), centre.new_ones(())
        low, high = envelope.least(one, slope), -envelope.least(-one, -slope)
        tube = Tube(slope * centre + (low + high) / 2, slope * slopes, slope.abs() * error + (high - low) / 2)
        return tube.or_level(y)

    def reads(self, wanted: Tensor, *x: Interval) -> list[Tensor]:
        return [wanted]

    def slack(self, form: Form, relaxation: Envelope) -> Tensor:
        return form.coefficients.abs() * form.select(relaxation.gap)

    def gaps(self, tuning: Tuning) -> Tensor:
        assert tuning.form and tuning.side is not None
        split, part, whole = tuning.lines[torch.float32]
        divisible = tuning.side[split].abs() < 64  # or int8 could not name its halves
        gaps = tuning.form.select(whole.gap).expand_as(tuning.rows)
        return tuning.rows.abs() * gaps.index_put(split, part.gap * divisible)

    def chosen(self, tuning: Tuning) -> Tensor:
        return tuning.other_than(0.5)


class _Parts(NamedTuple):
    """The split neurons of a batch of rows, and lines on the parts of their inputs' ranges that are left.

    The whole range has the number 1, and the halves of part m are 2m and 2m + 1. A `side` of ±m is a half of part m.
    """

    split: Any  # their indices
    envelope: Envelope
    whole: Envelope

    @classmethod
    def of(cls, form: Form, side: Tensor, whole: Envelope) -> _Parts:
        split: Any = side.nonzero(as_tuple=True)
        lower, upper = (form.select(end).expand_as(side)[split] for end in whole.x)
        number = (2 * side[split].long().abs() + (side[split] > 0)).to(lower.dtype)
        parts = (number + 0.5).log2().floor().exp2()
        ends = (torch.lerp(lower, upper, (number + k - parts) / parts).clamp(lower, upper) for k in (0, 1))
        return cls(split, Envelope(whole.curve, Interval(*ends)), whole)


class Envelope:
    """Lines around a curve, for inputs in `x`. Each set has the shape (below or above, slope or offset, samples, …)."""

    def __init__(self, curve: Curve, x: Interval) -> None:
        self.curve, self.x, self._y, function = curve, x, curve.interval(x), curve.function
        self.rounded = curve.own_error * x.magnitude
        # Elsewhere the lines are level, at the ends of the output's interval.
        self._sloped = (self._y.magnitude < huge(x.lower)) & (x.lower > function.smooth_above)
        self._sloped = self._sloped & (x.upper - x.lower < 3 * pi) if function.periodic else self._sloped

        safe = Interval(*(torch.where(self._sloped, end, 1) for end in x))
        self._steps = torch.arange(_CELLS + 1, dtype=x.lower.dtype, device=x.lower.device).view(
            -1, *[1] * x.lower.dim()
        )
        starts = safe.lower + (safe.upper - safe.lower) * (self._steps[:-1] / _CELLS)
        grid = torch.cat([starts.clamp(*safe), safe.upper[None]])
        self._on_grid, self._cell = function.value(grid).detach(), ((safe.upper - safe.lower) / _CELLS).detach()
        self._points = reduce(_inserted, function.within(safe, function.bends), grid)
        self._widths = self._points.diff(dim=0)
        self._values, self._slopes = function.value(self._points), function.slope(self._points)
        self._possible = Interval(self._slopes.detach().amin(0), self._slopes.detach().amax(0))
        self._steepness = self._possible.magnitude + function.absolute + function.by_input

    middle = cached_property(lambda self: self._lines(_MIDDLE))
    left = cached_property(lambda self: self._lines(_LEFT))
    right = cached_property(lambda self: self._lines(_RIGHT))

    @cached_property
    def gap(self) -> Tensor:
        """Between the middle lines, at the centre. Too little to be worth a split counts as none."""
        slope, offset = self.middle[1] - self.middle[0]
        gap = (slope * (self.x.lower + self.x.upper) / 2 + offset).nan_to_num()
        return gap * (gap > 1e-5 * (self._y.magnitude + self.curve.function.absolute).clamp(max=1))

    def _lines(self, cell: int) -> Tensor:
        """With the slopes that the grid's lower and upper hulls have in this `cell`."""
        rise = self._on_grid[None, cell + 1 :] - self._on_grid[: cell + 1, None]
        chords = (rise / ((self._steps[None, cell + 1 :] - self._steps[: cell + 1, None]) * self._cell)).nan_to_num()
        lines = []
        for sign, slope, end in (
            (1, chords.amin(1).amax(0), self._y.lower),
            (-1, chords.amax(1).amin(0), self._y.upper),
        ):
            slope = slope.clamp(*self._possible)  # on a narrow range, chords are mostly noise
            line = torch.stack([slope, sign * self._least(slope.new_full((), sign), sign * slope)])
            lines.append(torch.where(self._sloped, line, torch.stack([torch.zeros_like(end), end])))
        return torch.stack(lines)

    def least(self, factor: Tensor, nu: Tensor) -> Tensor:
        """A lower bound on factor · f(x) − ν · x."""
        by_intervals = torch.minimum(*(factor * end for end in self._y)) - torch.maximum(*(nu * end for end in self.x))
        return torch.where(self._sloped, self._least(factor, nu), by_intervals - nu.abs() * self.rounded)

    def _least(self, factor: Tensor, nu: Tensor) -> Tensor:
        """Between two points, g(x) = factor · f(x) − ν · x is convex or concave. So it is least at one of them, unless
        it falls at the first and rises at the second. Then it lies above the place where their tangents cross.
        """
        g, rate = torch.addcmul(factor * self._values, -nu, self._points), torch.addcmul(-nu, factor, self._slopes)
        dips = (rate[:-1] < 0) & (rate[1:] > 0)
        span = torch.where(dips, rate[1:] - rate[:-1], 1)
        crossing = (rate[1:] * g[:-1] - rate[:-1] * torch.addcmul(g[1:], rate[1:], self._widths, value=-1)) / span
        least = torch.minimum(g.amin(0), torch.where(dips, crossing, g[1:]).amin(0))
        sizes = least.abs() + factor.abs() * (self._y.magnitude + self.curve.function.absolute)
        return least - self.curve.own_error * sizes - (factor.abs() * self._steepness + nu.abs()) * self.rounded


def _inserted(points: Tensor, new: Tensor) -> Tensor:
    """Rising `points` with one more that lies among them. A sort would take longer than all the rest."""
    return torch.cat([points[:1], new.clamp(points[:-1], points[1:]), points[-1:]])
