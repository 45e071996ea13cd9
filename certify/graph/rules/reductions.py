"""The rules for sums, extremes and sorting."""

from math import prod
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from certlight.certify.errors import UnsupportedError
from certlight.certify.graph.builder import Builder, Value
from certlight.certify.graph.rules import rule
from certlight.certify.graph.rules.functions import add, linear, max_pool2d, neg, relu, sub
from certlight.certify.graph.values import Shape


def groups(b: Builder, size: Shape, x: Value, dim: Any) -> Tensor:
    """The numbers of `x`, with one row for each output of a reduction over `dim`."""
    dims = (int(dim),) if isinstance(dim, Integral) else tuple(dim or range(len(x.size)))
    return b.numbers(x).movedim(dims, tuple(range(-len(dims), 0))).reshape(1, prod(size), -1)


@rule("sum")
def sum_(b: Builder, size: Shape, /, input: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    rows = groups(b, size, input, dim)
    return linear(b, size, b.gather(input, rows), rows.new_ones(1, rows.shape[-1]))


@rule("mean")
def mean(b: Builder, size: Shape, /, input: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    rows = groups(b, size, input, dim)
    return linear(b, size, b.gather(input, rows), rows.new_full((1, rows.shape[-1]), 1 / rows.shape[-1]))


def _pairwise(b: Builder, size: Shape, x: Any, other: Any, largest: bool) -> Value:
    x, other = (x, other) if isinstance(x, Value) else (other, x)
    if isinstance(other, Value):
        return b.sort(b.broadcast(x, size), b.broadcast(other, size))[0 if largest else 1]
    x, limit = b.broadcast(x, size), b.constant(other)
    if ((-limit if largest else limit) >= torch.finfo(torch.float32).max).all():
        return x
    if (limit.abs() > 16).any():  # adding so large a limit and taking it off again would round x away
        excess = relu(b, size, sub(b, size, limit, x) if largest else sub(b, size, x, limit))
        return add(b, size, x, excess, alpha=1 if largest else -1)
    if not largest:
        return sub(b, size, limit, relu(b, size, sub(b, size, limit, x)))
    return add(b, size, relu(b, size, sub(b, size, x, limit)), limit) if limit.any() else relu(b, size, x)


def _extreme(b: Builder, size: Shape, x: Value, dim: Any, largest: bool) -> Value:
    rows = groups(b, size, x, dim)
    if rows.shape[-1] == 2:
        first, second = (b.gather(x, part.reshape(size)) for part in rows.unbind(-1))
        return _pairwise(b, size, first, second, largest)
    image = b.gather(x, rows[:, :, None])
    image = image if largest else neg(b, image.size, image)
    pooled = Value(max_pool2d(b, (1, prod(size), 1, 1), image, (1, rows.shape[-1])).node, size)
    return pooled if largest else neg(b, size, pooled)


@rule("max maximum amax")
def maximum(b: Builder, size: Shape, /, input: Any, dim: Any = None, keepdim: bool = False, other: Any = None) -> Value:
    other = dim if isinstance(dim, Value | Tensor) else other  # max takes either in second place
    return _extreme(b, size, input, dim, True) if other is None else _pairwise(b, size, input, _operand(other), True)


@rule("min minimum amin")
def minimum(b: Builder, size: Shape, /, input: Any, dim: Any = None, keepdim: bool = False, other: Any = None) -> Value:
    other = dim if isinstance(dim, Value | Tensor) else other
    return _extreme(b, size, input, dim, False) if other is None else _pairwise(b, size, input, _operand(other), False)


def _operand(other: Value | Tensor) -> Value | Tensor:
    if isinstance(other, Tensor) and not other.is_floating_point():
        raise UnsupportedError("with an integer tensor, which could be a dimension or an operand")
    return other


@rule("clamp clip clamp_min")
def clamp(b: Builder, size: Shape, /, input: Any, min: Any = None, max: Any = None) -> Value:
    input = input if min is None else _pairwise(b, size, input, min, True)
    return input if max is None else _pairwise(b, size, input, max, False)


@rule("clamp_max")
def clamp_max(b: Builder, size: Shape, /, input: Any, max: Any) -> Value:
    return clamp(b, size, input, None, max)


@rule("hardtanh")
def hardtanh(
    b: Builder, size: Shape, /, input: Value, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Value:
    return clamp(b, size, input, min_val, max_val)


@rule("relu6")
def relu6(b: Builder, size: Shape, /, input: Value, inplace: bool = False) -> Value:
    return clamp(b, size, input, 0, 6)


@rule("sort")
def sort(
    b: Builder, size: Shape, /, input: Value, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Value:
    if size[dim] != 2:
        raise UnsupportedError("of more than two values at a time")
    high, low = b.sort(*(b.gather(input, part) for part in b.numbers(input).unbind(dim)))
    return b.join([high, low] if descending else [low, high], lambda parts: torch.stack(parts, dim))
