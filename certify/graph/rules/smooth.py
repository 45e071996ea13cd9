"""The rules for smooth functions, normalisation and attention, from torch and from ONNX."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.certify.errors import UnsupportedError
from certlight.certify.graph.builder import Builder, Value
from certlight.certify.graph.encoders import check_no_fused_caller
from certlight.certify.graph.graph import Node
from certlight.certify.graph.ops import Curve, Dense, Op, Scale, Softmax
from certlight.certify.graph.rules import OPERATORS, RULES, Rule, rule
from certlight.certify.graph.rules.functions import add, linear, matmul, mul, neg, power, relu
from certlight.certify.graph.rules.onnx_operators import EPSILON, float32
from certlight.certify.graph.rules.reductions import clamp, mean
from certlight.certify.graph.values import Interval, Shape

_FAR_BEHIND = 2.0**14  # softmax gives no weight to a score that trails another by this much, even in float64


def _curve(name: str) -> Rule:
    return lambda b, size, /, input, inplace=False: b.add(Curve, [input], size, name=name)


def _power(exponent: float) -> Rule:
    return lambda b, size, /, input: power(b, size, input, exponent)


RULES.update({name.lower(): _curve(name) for name in ("Sigmoid", "Tanh", "Erf", "Silu", "Exp", "Log", "Sin", "Cos")})
RULES.update(tan=_curve("Tan"), atan=_curve("Atan"), arctan=_curve("Atan"))
RULES.update(sqrt=_power(0.5), rsqrt=_power(-0.5), square=_power(2), reciprocal=_power(-1))


@rule("gelu")
def gelu(b: Builder, size: Shape, /, input: Value, approximate: str = "none") -> Value:
    return b.add(Curve, [input], size, name="GeluTanh" if approximate == "tanh" else "Gelu")


@rule("elu")
def elu(b: Builder, size: Shape, /, input: Value, alpha: float = 1.0, inplace: bool = False) -> Value:
    """With another α it has a kink, which a ReLU takes."""
    plain = b.add(Curve, [input], size, name="Elu")
    return plain if alpha == 1 else add(b, size, b.scale(plain, alpha), relu(b, size, input), alpha=1 - alpha)


@rule("selu")
def selu(b: Builder, size: Shape, /, input: Value, inplace: bool = False) -> Value:
    return b.scale(elu(b, size, input, 1.6732632423543772), 1.0507009873554805)


@rule("softplus")
def softplus(b: Builder, size: Shape, /, input: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    """Past the threshold torch returns the input, which differs by less than float32 can hold.

    Up to there it takes exp, which overflows at 88.7.
    """
    if not 20 <= threshold <= 80 or beta == 0:
        raise UnsupportedError("with a threshold outside [20, 80], or a beta of 0")
    plain = b.add(Curve, [input if beta == 1 else b.scale(input, beta)], size, name="Softplus")
    return plain if beta == 1 else b.scale(plain, 1 / beta)


@rule("log_sigmoid logsigmoid")
def log_sigmoid(b: Builder, size: Shape, /, input: Value) -> Value:
    return neg(b, size, softplus(b, size, neg(b, size, input)))


@rule("mish")
def mish(b: Builder, size: Shape, /, input: Value, inplace: bool = False) -> Value:
    return mul(b, size, input, b.add(Curve, [softplus(b, size, input)], size, name="Tanh"))


@rule("hardsigmoid")
def hardsigmoid(b: Builder, size: Shape, /, input: Value, inplace: bool = False) -> Value:
    return clamp(b, size, b.scale(input, 1 / 6, 0.5), 0, 1)


@rule("hardswish")
def hardswish(b: Builder, size: Shape, /, input: Value, inplace: bool = False) -> Value:
    return mul(b, size, input, hardsigmoid(b, size, input))


def _unmasked(b: Builder, x: Value, dim: int) -> Value:
    """Finite scores with the same softmax, if a shift has just made some of them −∞.

    Each of those trails a score of its own row. No fixed number would do, since the others may be as low.
    """
    op, inputs = b.nodes[x.node]
    if not isinstance(op, Scale) or op.bias is None or not (infinite := op.bias.isneginf()).any():
        return x
    masked = infinite.expand(op.shape).reshape(x.size).cpu()
    if masked.all(dim).any():
        raise UnsupportedError("with a mask that hides a whole row")
    b.nodes.append(Node(replace(op, bias=op.bias.masked_fill(infinite, 0)), inputs))
    finite = Value(len(b.nodes) - 1, x.size)
    numbers = b.numbers(finite)
    leaders = (numbers * ~masked).amax(dim, keepdim=True)
    return b.scale(b.gather(finite, torch.where(masked, leaders, numbers)), shift=-_FAR_BEHIND * masked)


@rule("softmax _softmax")
def softmax(b: Builder, size: Shape, /, input: Value, dim: int | None = None, *_: Any, **__: Any) -> Value:
    if dim is None:  # torch's own choice
        dim = 0 if len(size) in (0, 1, 3) else 1
    input = _unmasked(b, input, dim)
    last = b.numbers(input).movedim(dim, -1)
    rows = b.gather(input, last.reshape(1, -1, size[dim]))
    result = b.add(Softmax, [rows], rows.size)
    return b.gather(result, b.numbers(result).view(last.shape).movedim(-1, dim))


@rule("log_softmax _log_softmax")
def log_softmax(b: Builder, size: Shape, /, input: Value, dim: int | None = None, *_: Any, **__: Any) -> Value:
    return b.add(Curve, [softmax(b, size, input, dim)], size, name="Log")


@dataclass(frozen=True, eq=False, kw_only=True)
class Moments(Dense):
    """A step of layer norm. A run may find the variance as E[x²] − E[x]², so an input of weight 0 counts in full."""

    matrix_product = False

    @cached_property
    def _magnitudes(self) -> Tensor:
        return torch.where(self.weight == 0, 1, self.weight.abs())

    @property
    def roundoffs(self) -> int:
        return 4 * self.in_shape[-1] + 32

    def float32_error(self, size: Tensor, y: Interval, *x: Interval) -> Tensor:
        return Op.float32_error(self, size, y, *x)


def _normalised(b: Builder, size: Shape, x: Value, square: Value, weight: Any, bias: Any) -> Value:
    """`x`, in rows, over the root of each row's `square`."""
    result = Value(mul(b, x.size, x, power(b, square.size, square, -0.5)).node, size)
    return result if weight is None and bias is None else b.scale(result, 1.0 if weight is None else weight, bias)


@rule("layer_norm")
def layer_norm(
    b: Builder,
    size: Shape,
    /,
    input: Value,
    normalized_shape: Shape,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Value:
    n = math.prod(normalized_shape)
    rows, share = math.prod(size) // n, torch.full((1, n), 1 / n, dtype=torch.float64)
    centring = b.constant(torch.cat([torch.eye(n) - share, share]))  # the last output is the mean
    centred = b.add(Moments, [Value(input.node, (1, rows, n))], (1, rows, n + 1), weight=centring)
    squares, averaging = power(b, centred.size, centred, 2), b.constant(F.pad(share, (0, 1)))
    variance = b.add(Moments, [squares], (1, rows, 1), weight=averaging, bias=b.constant([eps]))
    return _normalised(b, size, b.gather(centred, b.numbers(centred)[..., :n]), variance, weight, bias)


@rule("rms_norm")
def rms_norm(
    b: Builder, size: Shape, /, input: Value, normalized_shape: Shape, weight: Any = None, eps: float | None = None
) -> Value:
    x = Value(input.node, (1, math.prod(size) // math.prod(normalized_shape), math.prod(normalized_shape)))
    square = mean(b, (*x.size[:2], 1), power(b, x.size, x, 2), -1)
    eps = torch.finfo(b.running_in).eps if eps is None else eps
    return _normalised(b, size, x, b.scale(square, shift=eps), weight, None)


def _to_add(hidden: Tensor) -> Tensor:
    return torch.where(hidden, -math.inf, 0.0)


def _causal_mask(queries: int, keys: int) -> Tensor:
    return _to_add(torch.ones(queries, keys, dtype=torch.bool).triu(1))


@rule("scaled_dot_product_attention")
def attention(
    b: Builder,
    size: Shape,
    /,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout_p or enable_gqa or (is_causal and attn_mask is not None):
        raise UnsupportedError("with dropout, grouped queries, or both a mask and is_causal")
    pairs = (*size[:-1], key.size[-2])
    if is_causal:
        attn_mask = _causal_mask(*pairs[-2:])
    elif attn_mask is not None and not attn_mask.is_floating_point():
        attn_mask = _to_add(~attn_mask)
    scores = matmul(b, pairs, query, b.gather(key, b.numbers(key).mT))
    scores = b.scale(scores, query.size[-1] ** -0.5 if scale is None else scale)
    scores = scores if attn_mask is None else add(b, pairs, scores, attn_mask)
    return matmul(b, size, softmax(b, pairs, scores, -1), value)


@rule("multi_head_attention_forward")
def multi_head_attention(b: Builder, size: Shape, /, *args: Any, **named: Any) -> Value:
    """As `nn.MultiheadAttention` calls it: on (length, 1, width), or without the batch dimension."""
    *sequences, _, heads, weights, biases, bias_k, _, zeros, dropout, out_weight, out_bias = args
    extras = (bias_k, *(named.get(name) for name in ("key_padding_mask", "static_k", "static_v")))
    if zeros or any(extra is not None for extra in extras) or size[1:-1] not in ((), (1,)):
        raise UnsupportedError("with a padding mask, added keys, or more than one sequence in a sample")
    if (mask := named.get("attn_mask")) is not None:
        mask = mask if mask.is_floating_point() else _to_add(mask)
        if not ((mask == 0) | mask.isneginf()).all():
            check_no_fused_caller()
        # Some of torch's paths follow the hint, and others the mask.
        if named.get("is_causal") and not (mask.cpu() == _causal_mask(*mask.shape[-2:])).all():
            raise UnsupportedError("with is_causal and a mask that is not causal")
    weights = [named[f"{name}_proj_weight"] for name in "qkv"] if weights is None else weights.chunk(3)
    projected = []
    for x, weight, bias in zip(sequences, weights, [None] * 3 if biases is None else biases.chunk(3), strict=True):
        x = linear(b, (x.size[0], size[-1]), x, weight, bias)
        projected.append(b.gather(x, b.numbers(x).view(1, x.size[0], heads, -1).transpose(1, 2)))
    options = mask, dropout * named.get("training", True)
    mixed = attention(b, projected[0].size, *projected, *options)
    return linear(b, size, b.gather(mixed, b.numbers(mixed).transpose(1, 2).reshape(size)), out_weight, out_bias)


def _onnx_softmax(function: Callable[[Tensor, int], Tensor]) -> Rule:
    def operator(x: Tensor, /, *, opset: int, axis: int | None = None) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        rows = math.prod(x.shape[: 1 if axis is None else axis])
        return function(x.reshape(rows, -1), 1).reshape(x.shape)

    return operator


def _onnx_layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    stash_type: Literal[1, 11] = 1,  # float32 or float64
) -> Tensor:
    shape = x.shape[axis:]
    bias = None if bias is None else bias.expand(shape)
    return F.layer_norm(x, shape, weight.expand(shape), bias, epsilon)


def _onnx_gelu(x: Tensor, /, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


def _plain(function: Callable[[Tensor], Tensor]) -> Rule:
    return lambda x, /: function(x)


_SAME = ("Sigmoid", "Tanh", "Erf", "Exp", "Log", "Sin", "Cos", "Tan", "Atan", "Sqrt", "Reciprocal")
_HARD_SLOPE = float32(0.2)
_SELU_ALPHA = float32(1.6732632)
_SELU_GAMMA = float32(1.050701)
OPERATORS |= {name: _plain(getattr(torch, name.lower())) for name in _SAME} | {
    "Elu": lambda x, /, *, alpha=1.0: F.elu(x, alpha),
    "Gelu": _onnx_gelu,
    "HardSigmoid": lambda x, /, *, alpha=_HARD_SLOPE, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "HardSwish": _plain(F.hardswish),
    "LayerNormalization": _onnx_layer_norm,
    "LogSoftmax": _onnx_softmax(torch.log_softmax),
    "Mish": _plain(F.mish),
    "Pow": lambda x, y, /: (x**y).to(x.dtype),
    "Selu": lambda x, /, *, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: F.elu(x, alpha) * gamma,
    "Softmax": _onnx_softmax(torch.softmax),
    "Softplus": _plain(F.softplus),
}
