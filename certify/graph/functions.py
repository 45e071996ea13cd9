"""The smooth functions of one variable. Each is its value, its slope, and the places where those turn."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.certify.graph.values import Interval


@dataclass(frozen=True)
class Function:
    """What lines around a function, and a bound on its rounding, need to know of it.

    Attributes:
        turns: Where the slope may be 0. Between them the function is monotone.
        bends: Where the curvature may be 0. Between them it is convex or concave.
        periodic: Its one turn and its one bend recur at every multiple of π.
        steepest: A bound on the slope's magnitude.
        defined: Whether it has a value on all of an interval.
        smooth_above: At or below this, its slope may be infinite.
        absolute: A library's error is in proportion to |f(x)| + `absolute` + `by_input` · |x|.
    """

    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]
    turns: tuple[float, ...] = ()
    bends: tuple[float, ...] = ()
    periodic: bool = False
    steepest: float = math.inf
    defined: Callable[[Interval], Tensor] = lambda x: x.magnitude < math.inf
    absolute: float = 1.0
    by_input: float = 0.0
    smooth_above: float = -math.inf

    def within(self, x: Interval, places: tuple[float, ...]) -> list[Tensor]:
        """The `turns` or the `bends`, each moved into `x`. Of periodic ones, the first three."""
        if self.periodic:
            first = ((x.lower.detach() - places[0]) / math.pi).ceil() * math.pi + places[0]
            return [(first + k * math.pi).clamp(*x) for k in range(3)]
        return [torch.full_like(x.lower, place).clamp(*x) for place in places]


def _bell(x: Tensor) -> Tensor:
    return (-x.square()).exp() * (2 / math.sqrt(math.pi))


def _gelu_slope(x: Tensor) -> Tensor:
    return (1 + (x / math.sqrt(2)).erf()) / 2 + x * _bell(x / math.sqrt(2)) / math.sqrt(8)


def _gelu_tanh_slope(x: Tensor) -> Tensor:
    k = math.sqrt(2 / math.pi)
    t = (k * (x + 0.044715 * x**3)).tanh()
    return (1 + t) / 2 + x * (1 - t.square()) * k * (1 + 3 * 0.044715 * x.square()) / 2


def _silu_slope(x: Tensor) -> Tensor:
    return x.sigmoid() * (1 + x * (-x).sigmoid())


def _gated(value: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor], turn: float, bend: float) -> Function:
    """x times a function that rises from 0 to 1."""
    return Function(value, slope, (turn,), (-bend, bend), steepest=1.129, absolute=0.0, by_input=1.0)


def _wave(value: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor], turn: float, bend: float) -> Function:
    """Far out, float64 could not say where it turns."""
    return Function(value, slope, (turn,), (bend,), periodic=True, steepest=1, defined=lambda x: x.magnitude < 1e6)


def _between_poles(x: Interval) -> Tensor:
    """The cosine changes its sign at each pole of tan, and two poles are π apart."""
    lower, upper = x.lower.cos(), x.upper.cos()
    is_clear = torch.minimum(lower.abs(), upper.abs()) > 2.0**-10
    return is_clear & (lower * upper > 0) & (x.upper - x.lower < math.pi) & (x.magnitude < 100)


FUNCTIONS = {
    "Sigmoid": Function(torch.sigmoid, lambda x: x.sigmoid() * (-x).sigmoid(), bends=(0,), steepest=0.25),
    "Tanh": Function(torch.tanh, lambda x: 1 - x.tanh().square(), bends=(0,), steepest=1),
    "Erf": Function(torch.erf, _bell, bends=(0,), steepest=1.129),
    "Gelu": _gated(F.gelu, _gelu_slope, -0.7517915246935645, math.sqrt(2)),
    "GeluTanh": _gated(
        lambda x: F.gelu(x, approximate="tanh"), _gelu_tanh_slope, -0.7524614220710163, 1.4185040087908283
    ),
    "Silu": _gated(F.silu, _silu_slope, -1.2784645427610737, 2.3993572805154675),
    "Elu": Function(F.elu, lambda x: x.clamp(max=0).exp(), steepest=1),
    "Softplus": Function(lambda x: -F.logsigmoid(-x), torch.sigmoid, steepest=1),
    "Exp": Function(torch.exp, torch.exp, absolute=2.0**-100),
    "Log": Function(torch.log, torch.reciprocal, defined=lambda x: x.lower > 2.0**-100),
    "Sin": _wave(torch.sin, torch.cos, math.pi / 2, 0),
    "Cos": _wave(torch.cos, lambda x: -x.sin(), 0, math.pi / 2),
    "Tan": Function(torch.tan, lambda x: 1 + x.tan().square(), (0,), (0,), periodic=True, defined=_between_poles),
    "Atan": Function(torch.atan, lambda x: 1 / (1 + x.square()), bends=(0,), steepest=1),
}


def _root(x: Tensor) -> Tensor:
    """Its gradient at 0 is 0, as a norm's is in torch."""
    return x.masked_fill(x == 0, 1).sqrt() * (x != 0)


@cache
def power(exponent: float) -> Function:
    def defined(x: Interval) -> Tensor:
        if exponent != int(exponent):
            return x.lower > 2.0**-100
        return x.magnitude < math.inf if exponent > 0 else (x.lower > 2.0**-100) | (x.upper < -(2.0**-100))

    def slope(x: Tensor) -> Tensor:
        return exponent * x ** (exponent - 1)

    if exponent == 0.5:  # its allowance also pays for the root of a subnormal number that is flushed to zero
        return Function(_root, slope, defined=lambda x: x.lower >= 0, absolute=2.0**-40, smooth_above=2.0**-100)
    return Function(lambda x: x**exponent, slope, (0,), (0,), defined=defined, absolute=2.0**-100)
