"""Smooth functions of one variable. A line's slope is a guess, and its offset is then proved for that slope."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from certlight.certify.proofs.backward import Pass
from certlight.certify.proofs.layers import Layer
from certlight.certify.proofs.values import HUGE, Array, Form, Interval, Tube

_NEAR_ZERO = 2.0**-100
_CELLS = 9  # of the grid on an input's range


class Function(NamedTuple):
    """It is monotone between its `turns`, and convex or concave between its `bends`. Periodic ones recur after π."""

    value: Callable[[Array], Array]
    slope: Callable[[Array], Array]
    turns: tuple[float, ...] = ()
    bends: tuple[float, ...] = ()
    absolute: float = 1.0  # a library's error is in proportion to |f(x)| + absolute + by_input · |x|
    by_input: float = 0.0
    periodic: bool = False
    defined: Callable[[Interval], Array] = lambda x: x.magnitude < np.inf
    smooth_above: float = -np.inf  # at or below this, its slope may be infinite

    def within(self, x: Interval, places: tuple[float, ...]) -> list[Array]:
        if self.periodic:
            return [((np.ceil((x.lower - places[0]) / math.pi) + k) * math.pi + places[0]).clip(*x) for k in range(3)]
        return [np.clip(place, *x) for place in places]


def _sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def _gated(gate: Callable[[Array], Array], rate: Callable[[Array], Array], turn: float, bend: float) -> Function:
    """x times a `gate`, whose own slope is `rate`."""
    return Function(lambda x: x * gate(x), lambda x: gate(x) + x * rate(x), (turn,), (-bend, bend), 0.0, 1.0)


def _logistic(x: Array) -> Array:
    return _sigmoid(x) * _sigmoid(-x)


def _between_poles(x: Interval) -> Array:
    """Of tan. The cosine changes its sign at each, and two are π apart."""
    ends = np.cos(np.stack(x))
    on_one_side = (ends > 2.0**-10).all(0) | (ends < -(2.0**-10)).all(0)
    return on_one_side & (x.upper - x.lower < math.pi) & (x.magnitude < 100)


_erf, _K, _C = np.vectorize(math.erf, [float]), math.sqrt(8 / math.pi), 0.044715
FUNCTIONS = {
    "Sigmoid": Function(_sigmoid, _logistic, bends=(0,)),
    "Tanh": Function(np.tanh, lambda x: 4 * _logistic(2 * x), bends=(0,)),
    "Erf": Function(_erf, lambda x: np.exp(-x * x) * 2 / math.sqrt(math.pi), bends=(0,)),
    "Silu": _gated(_sigmoid, _logistic, -1.2784645427610737, 2.3993572805154675),
    "Gelu": _gated(
        lambda x: (1 + _erf(x / math.sqrt(2))) / 2,
        lambda x: np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
        -0.7517915246935645,
        math.sqrt(2),
    ),
    "GeluTanh": _gated(
        lambda x: _sigmoid(_K * (x + _C * x**3)),
        lambda x: _logistic(_K * (x + _C * x**3)) * _K * (1 + 3 * _C * x * x),
        -0.7524614220710163,
        1.4185040087908283,
    ),
    "Elu": Function(lambda x: x.clip(0) + np.expm1(x.clip(None, 0)), lambda x: np.exp(x.clip(None, 0))),
    "Softplus": Function(lambda x: np.logaddexp(0, x), _sigmoid),
    "Exp": Function(np.exp, np.exp, absolute=_NEAR_ZERO),
    "Log": Function(np.log, np.reciprocal, defined=lambda x: x.lower > _NEAR_ZERO),
    "Sin": Function(np.sin, np.cos, (math.pi / 2,), (0,), periodic=True, defined=lambda x: x.magnitude < 1e6),
    "Cos": Function(
        np.cos, lambda x: -np.sin(x), (0,), (math.pi / 2,), periodic=True, defined=lambda x: x.magnitude < 1e6
    ),
    "Tan": Function(np.tan, lambda x: np.cos(x) ** -2, (0,), (0,), periodic=True, defined=_between_poles),
    "Atan": Function(np.arctan, lambda x: 1 / (1 + x * x), bends=(0,)),
}


def power(p: float) -> Function:
    def defined(x: Interval) -> Array:
        return (x.lower > _NEAR_ZERO) | ((p == int(p)) & ((p > 0) | (x.upper < -_NEAR_ZERO)))

    if p == 0.5:
        root = Function(np.sqrt, lambda x: 0.5 / np.sqrt(x), absolute=2.0**-40, defined=lambda x: x.lower >= 0)
        return root._replace(smooth_above=_NEAR_ZERO)
    return Function(lambda x: x**p, lambda x: p * x ** (p - 1), (0,), (0,), _NEAR_ZERO, defined=defined)


class Curve(Layer):
    """Each neuron is a gate, which is on in the upper half of what earlier splits have left of its input's interval."""

    def __init__(self, shape: tuple[int, ...], function: Function, roundings: int) -> None:
        self.shape, self.function, self.roundings = shape, function, roundings

    def forward(self, *x: Array) -> Array:
        return self.function.value(x[0])

    def interval(self, *x: Interval) -> Interval:
        values = self.forward(np.stack([*x[0], *self.function.within(x[0], self.function.turns)]))
        known = self.function.defined(x[0]) & (np.abs(values) < HUGE).all(0)
        return Interval(np.where(known, values.min(0), -HUGE), np.where(known, values.max(0), HUGE))

    def size(self, *x: Interval) -> Array:
        return self.interval(*x).magnitude + self.function.absolute + self.function.by_input * x[0].magnitude

    def backward(self, form: Form, back: Pass, *x: Interval) -> list[Form]:
        def facing(cell: int) -> Array:
            lines = back.pick(back.once(f"lines {cell}", lambda: self._lines(x[0], cell))[:, :, form.at])
            return np.where(form.factors > 0, lines[0], lines[1])

        line = middle = facing(4)
        if back.has_choices:
            alpha = back.values(form.at, 0.5).clip(0, 1)
            line = middle + np.abs(2 * alpha - 1) * (np.where(alpha < 0.5, facing(1), facing(7)) - middle)
        nu, constant = form.factors * line
        if parts := back.parts(form.at):
            split, shares = tuple(np.array(list(parts)).T), np.array(list(parts.values())).T
            lower, upper = (end[form.at[split[0]], back.cells[split[1]]] for end in x[0])
            part = np.where(shares < 1, (lower + shares * (upper - lower)).clip(lower, upper), upper)
            nu[split] = (form.factors * middle[0] - back.values(form.at, 0.0))[split]
            constant[split] = self._least(Interval(*part), form.factors[split], nu[split])
        back.add(constant.sum(0))
        return [Form(form.at, nu)]

    def tube(self, y: Interval, tubes: list[Tube], *x: Interval) -> Tube:
        """Between two parallels, with the mean slope of the middle lines."""
        (centre, slopes, error), slope = tubes[0], self._lines(x[0], 4)[:, 0].mean(0)
        low, high = (sign * self._least(x[0], np.array(sign), sign * slope) for sign in (1, -1))
        tube = Tube(slope * centre + (low + high) / 2, slope * slopes, np.abs(slope) * error + (high - low) / 2)
        return tube.or_level(y)

    def _is_tame(self, x: Interval) -> Array:
        is_smooth = (self.interval(x).magnitude < HUGE) & (x.lower > self.function.smooth_above)
        return is_smooth & ((x.upper - x.lower < 3 * math.pi) | (not self.function.periodic))

    def _lines(self, x: Interval, cell: int) -> Array:
        """Below and above, a slope and an offset. The slopes are those of the grid's hulls in this `cell`."""
        values, slopes = self.forward(_grid(x)), self.function.slope(self._points(x))
        steps = np.arange(_CELLS + 1.0)[:, None, None]
        rise, run = (each[None, cell + 1 :] - each[: cell + 1, None] for each in (values, steps))
        chords, lines = np.nan_to_num(rise / (run * ((x.upper - x.lower) / _CELLS))), []
        for sign, slope in ((1, chords.min(1).max(0)), (-1, chords.max(1).min(0))):
            slope = np.where(self._is_tame(x), slope.clip(slopes.min(0), slopes.max(0)), 0)
            lines.append([slope, sign * self._least(x, np.array(sign), sign * slope)])
        return np.array(lines)

    def _points(self, x: Interval) -> Array:
        return np.sort([*_grid(x), *self.function.within(x, self.function.bends)], axis=0)

    def _least(self, x: Interval, factor: Array, nu: Array) -> Array:
        """A lower bound on g(x) = factor · f(x) − ν · x, which is convex or concave between each two points.

        It is least at a point, unless it falls at one and rises at the next. Then it is above their tangents.
        """
        points, y = self._points(x), self.interval(x)
        slopes = self.function.slope(points)
        g, rate = factor * self.forward(points) - nu * points, factor * slopes - nu
        steepness = np.abs(slopes).max(0) + self.function.absolute + self.function.by_input
        widths, span = np.diff(points, axis=0), np.diff(rate, axis=0)
        crossing = (rate[1:] * g[:-1] - rate[:-1] * (g[1:] - rate[1:] * widths)) / span
        least = np.minimum(g.min(0), np.where((rate[:-1] >= 0) | (rate[1:] <= 0), np.inf, crossing).min(0))
        by_intervals = np.minimum(factor * y.lower, factor * y.upper) - np.maximum(nu * x.lower, nu * x.upper)
        least = np.where(self._is_tame(x), least - self.own * np.abs(factor) * steepness * x.magnitude, by_intervals)
        sizes = np.abs(least) + np.abs(factor) * (y.magnitude + self.function.absolute) + np.abs(nu) * x.magnitude
        return least - self.own * sizes


def _grid(x: Interval) -> Array:
    return np.array([*((x.lower + (x.upper - x.lower) * k / _CELLS).clip(*x) for k in range(_CELLS)), x.upper])
