"""The rules for functions that jump: rounding, signs, comparisons, choices, argmax and quantisation.

A boolean is a number, 0 or 1. At a jump, a rule may take the other side than torch does, if a step that rounds comes
before it. The bounds on that step are widened, and so cover both sides.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from certlight.certify.errors import UnsupportedError
from certlight.certify.graph.builder import Builder, Value
from certlight.certify.graph.ops import Curve, Floor, Gate, Scale
from certlight.certify.graph.rules import GIVE_WHOLE_NUMBERS, ONLY_ON_THE_INPUT, Rule, rule
from certlight.certify.graph.rules.functions import add, cat, neg, relu, reshape, sub
from certlight.certify.graph.rules.onnx_operators import Flag, add_folded
from certlight.certify.graph.rules.reductions import clamp, groups, sum_
from certlight.certify.graph.values import Shape


def _whole_rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        GIVE_WHOLE_NUMBERS.add(function)
        return rule(names)(function)

    return register


def _rounded(b: Builder, x: Value) -> Value:
    """`x`, from a step that is charged for rounding. A cast to float32 or a flush to zero could move it over a jump."""
    node = x.node
    while node and (op := b.nodes[node].op).affine and not op.roundoffs:
        (node,) = b.nodes[node].inputs
    return x if b.nodes[node].op.roundoffs else b.scale(x)


@rule("floor")
def floor(b: Builder, size: Shape, /, input: Value) -> Value:
    return b.add(Floor, [_rounded(b, input)], size)


@rule("ceil")
def ceil(b: Builder, size: Shape, /, input: Value) -> Value:
    return neg(b, size, floor(b, size, neg(b, size, input)))


@rule("round")
def round_(b: Builder, size: Shape, /, input: Value) -> Value:
    return floor(b, size, b.add(Scale, [input], size, weight=b.constant(1.0), bias=b.constant(0.5)))


@rule("trunc fix")
def trunc(b: Builder, size: Shape, /, input: Value) -> Value:
    above, below = (floor(b, size, relu(b, size, each)) for each in (input, neg(b, size, input)))
    return sub(b, size, above, below)


def gate(b: Builder, size: Shape, switch: Value, value: Any) -> Value:
    """`value` where `switch` is positive, and else 0."""
    switch = b.broadcast(_rounded(b, switch), size)
    value = b.broadcast(value, size) if isinstance(value, Value) else b.scale(switch, 0.0, value)
    return b.add(Gate, [switch, value], size)


@rule("sign sgn")
def sign(b: Builder, size: Shape, /, input: Value) -> Value:
    return add(b, size, gate(b, size, input, 1.0), gate(b, size, neg(b, size, input), -1.0))


def _is_whole(operand: Any) -> bool:
    if isinstance(operand, Value):
        return operand.whole is not None
    return isinstance(operand, int) or (isinstance(operand, Tensor) and not operand.is_floating_point())


def _finite(b: Builder, operand: Any) -> Any:
    if not isinstance(operand, Value) and not b.constant(operand).isfinite().all():
        raise UnsupportedError("with a constant that is not finite")
    return operand


def _check_type_holds(b: Builder, x: Any, other: Any) -> None:
    """torch may bring an integer to the type of the one that it is compared with, and wrap it around."""
    if not isinstance(x, Value) or x.whole in (None, torch.bool) or not _is_whole(other):
        return
    limits = torch.iinfo(x.whole)
    if isinstance(other, Value):
        fits = other.whole in (x.whole, torch.bool)
    else:
        fits = limits.min <= float(b.constant(other).min()) and float(b.constant(other).max()) <= limits.max
    if not fits:
        raise UnsupportedError(f"on an integer that {x.whole} may not hold")


def _not(b: Builder, truth: Value) -> Value:
    return b.scale(truth, -1.0, 1.0)


@_whole_rule("gt greater __gt__")
def greater(b: Builder, size: Shape, /, input: Any, other: Any) -> Value:
    if any(
        isinstance(each, Tensor) and each.is_floating_point() and each.element_size() < 4 for each in (input, other)
    ):
        raise UnsupportedError("with a constant of 16 bits, to which torch may round the other side")
    _check_type_holds(b, input, other)
    _check_type_holds(b, other, input)
    is_zero = isinstance(other, int | float) and other == 0
    lead = input if is_zero else sub(b, size, _finite(b, input), _finite(b, other))
    # Whole numbers are often equal, and then the bounds need room.
    return gate(b, size, b.scale(lead, shift=-0.5) if _is_whole(input) and _is_whole(other) else lead, 1.0)


@_whole_rule("lt less __lt__")
def less(b: Builder, size: Shape, /, input: Any, other: Any) -> Value:
    return greater(b, size, other, input)


@_whole_rule("ge greater_equal __ge__")
def at_least(b: Builder, size: Shape, /, input: Any, other: Any) -> Value:
    return _not(b, less(b, size, input, other))


@_whole_rule("le less_equal __le__")
def at_most(b: Builder, size: Shape, /, input: Any, other: Any) -> Value:
    return _not(b, greater(b, size, input, other))


@_whole_rule("ne not_equal __ne__")
def unequal(b: Builder, size: Shape, /, input: Any, other: Any) -> Value:
    return add(b, size, greater(b, size, input, other), less(b, size, input, other))


@_whole_rule("eq __eq__")
def equal(b: Builder, size: Shape, /, input: Any, other: Any) -> Value:
    return _not(b, unequal(b, size, input, other))


def _booleans(*operands: Any) -> None:
    types = (each.whole if isinstance(each, Value) else torch.as_tensor(each).dtype for each in operands)
    if any(each != torch.bool for each in types):
        raise UnsupportedError("on anything but booleans")


@_whole_rule("logical_not bitwise_not __invert__")
def logical_not(b: Builder, size: Shape, /, input: Value) -> Value:
    _booleans(input)
    return _not(b, input)


@_whole_rule("logical_and bitwise_and __and__ __rand__")
def logical_and(b: Builder, size: Shape, /, input: Any, other: Any) -> Value:
    _booleans(input, other)
    return gate(b, size, b.scale(add(b, size, input, other), shift=-1.5), 1.0)


@_whole_rule("logical_or bitwise_or __or__ __ror__")
def logical_or(b: Builder, size: Shape, /, input: Any, other: Any) -> Value:
    _booleans(input, other)
    return gate(b, size, b.scale(add(b, size, input, other), shift=-0.5), 1.0)


@rule("where")
def where(b: Builder, size: Shape, /, condition: Value, input: Any, other: Any) -> Value:
    _booleans(condition)
    switch = b.scale(condition, shift=-0.5)
    if_true = gate(b, size, switch, _finite(b, input))
    if_false = gate(b, size, neg(b, switch.size, switch), _finite(b, other))
    return add(b, size, if_true, if_false)


@_whole_rule("to type type_as long int short char byte bool")
def cast(b: Builder, size: Shape, /, input: Value, *_: Any, **__: Any) -> Value:
    x, dtype = reshape(b, size, input), b.running_in
    if dtype.is_floating_point or input.whole in (dtype, torch.bool):
        return x
    if dtype == torch.bool:
        return unequal(b, size, input, 0)
    is_whole = input.whole or isinstance(b.nodes[input.node].op, Floor)
    return _within(b, size, x if is_whole else trunc(b, size, x), torch.iinfo(dtype))


def _within(b: Builder, size: Shape, x: Value, limits: torch.iinfo) -> Value:
    """`x`, plus 0 times logarithms that have no bounds where the type cannot hold it. A cast is undefined there."""
    for room in (b.scale(x, 1.0, 0.5 - limits.min), b.scale(x, -1.0, limits.max + 0.5)):
        x = add(b, size, x, b.add(Curve, [room], size, name="Log"), alpha=0)
    return x


def _running_maxima(b: Builder, rows: Value) -> Value:
    """Of each entry and those before it. Each round doubles the entries that a maximum covers."""
    reach = 1
    while reach < rows.size[-1]:
        numbers = b.numbers(rows)
        larger, _ = b.sort(b.gather(rows, numbers[..., reach:]), b.gather(rows, numbers[..., :-reach]))
        rows = cat(b, rows.size, [b.gather(rows, numbers[..., :reach]), larger], -1)
        reach *= 2
    return rows


@_whole_rule("argmax")
def argmax(b: Builder, size: Shape, /, input: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """It counts the cuts of a row that have a larger value after them than before. So the first of equals wins."""
    numbers = groups(b, size, input, dim)
    if numbers.shape[-1] == 1:
        return b.gather(input, torch.zeros(size, dtype=torch.float64))
    before = _running_maxima(b, b.gather(input, numbers[..., :-1]))
    after = _running_maxima(b, b.gather(input, numbers[..., 1:].flip(-1)))
    lead = sub(b, before.size, b.gather(after, b.numbers(after).flip(-1)), before)
    cuts = gate(b, lead.size, b.scale(lead, shift=-0.5) if input.whole else lead, 1.0)
    return sum_(b, size, cuts, -1)


@_whole_rule("argmin")
def argmin(b: Builder, size: Shape, /, input: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return argmax(b, size, replace(neg(b, input.size, input), whole=input.whole), dim)


def _onnx_place(method: str) -> Rule:
    def place(x: Tensor, /, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0) -> Tensor:
        if not select_last_index:
            return getattr(x, method)(axis, bool(keepdims))
        from_the_end = getattr(x.flip(axis), method)(axis, bool(keepdims))
        return (x.shape[axis] - 0.5 - from_the_end.double()).floor().long()  # integers have no arithmetic

    return place


@rule("fake_quantize_per_tensor_affine")
def fake_quantize(
    b: Builder, size: Shape, /, input: Value, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Value:
    """Clipping comes first, where it gives the same. Its lower ReLU can then be a twin of the original network's."""
    scale, zero_point = b.constant(scale), b.constant(zero_point)
    if not (zero_point == zero_point.round()).all():
        raise UnsupportedError("with a zero point that is no whole number")
    if not (scale > 0).all():
        raise UnsupportedError("with a scale that is not positive")
    clipped = clamp(b, size, input, (quant_min - zero_point) * scale, (quant_max - zero_point) * scale)
    return b.scale(floor(b, size, b.scale(clipped, 1 / scale, 0.5)), scale)


@rule("fake_quantize_per_channel_affine")
def fake_quantize_channels(
    b: Builder, size: Shape, /, input: Value, scale: Any, zero_point: Any, axis: int, quant_min: int, quant_max: int
) -> Value:
    along = (-1, *[1] * (len(size) - 1 - axis % len(size)))
    return fake_quantize(b, size, input, scale.view(along), zero_point.view(along), quant_min, quant_max)


# A constant often lies right on a jump, where bounds would take both sides.
ONLY_ON_THE_INPUT.update((floor, ceil, round_, trunc, sign, where, fake_quantize, fake_quantize_channels))
ONLY_ON_THE_INPUT.update(GIVE_WHOLE_NUMBERS - {cast})

add_folded(
    And=lambda x, y, /: x & y,
    ArgMax=_onnx_place("argmax"),
    ArgMin=_onnx_place("argmin"),
    Ceil=lambda x, /: x.ceil(),
    Equal=lambda x, y, /: x == y,
    Floor=lambda x, /: x.floor(),
    Greater=lambda x, y, /: x > y,
    GreaterOrEqual=lambda x, y, /: x >= y,
    Less=lambda x, y, /: x < y,
    LessOrEqual=lambda x, y, /: x <= y,
    Not=lambda x, /: ~x,
    Or=lambda x, y, /: x | y,
    Round=lambda x, /: x.round(),
    Sign=lambda x, /: x.sign(),
    Where=lambda condition, x, y, /: torch.where(condition, x, y),
)
