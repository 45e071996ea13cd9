"""The rules for layers, arithmetic and rearrangements."""

from math import isfinite, log, prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from certlight.certify.errors import UnsupportedError
from certlight.certify.graph.builder import Builder, Value
from certlight.certify.graph.ops import Add, Conv, Curve, Dense, Gather, MatMul, MaxPool, Product, ReLU, Reshape, Scale
from certlight.certify.graph.rules import RULES, Rule, rule
from certlight.certify.graph.values import Shape


def pair(value: Any) -> Shape:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * 2 if len(values) == 1 else values


def one_image(x: Any) -> Value:
    if not isinstance(x, Value) or len(x.size) != 4 or x.size[0] != 1:
        raise UnsupportedError("on anything but one image for each sample")
    return x


def zero_padded(b: Builder, x: Value, sides: Shape) -> Value:
    return b.gather(x, F.pad(b.numbers(x), sides))


@rule("view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze")
@rule("contiguous clone detach requires_grad_ float double cpu cuda")
def reshape(b: Builder, size: Shape, /, input: Value, *_: Any, **__: Any) -> Value:
    if not isinstance(input, Value) or prod(size) != prod(input.size):
        raise UnsupportedError("used in this way")
    return Value(input.node, size)


@rule("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
def dropout(b: Builder, size: Shape, /, input: Value, p: float = 0.5, training: bool = True, **kw: Any) -> Value:
    if kw.get("train", training) and p:
        raise UnsupportedError("that stays on in eval mode (pass training=self.training)")
    return input


def _rearranging(method: str) -> Rule:
    def rearrange(b: Builder, size: Shape, /, input: Value, *args: Any, **kwargs: Any) -> Value | list[Value]:
        args, kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
        moved = getattr(b.numbers(input), method)
        moved = moved(*args, **kwargs) if callable(moved) else moved
        return b.gather(input, moved) if isinstance(moved, Tensor) else [b.gather(input, part) for part in moved]

    return rearrange


for _names in (
    "permute transpose swapaxes movedim moveaxis t T mT flip roll expand repeat tile",
    "__getitem__ select narrow index_select chunk split split_with_sizes tensor_split unbind",
):
    RULES.update({name: _rearranging(name) for name in _names.split()})


@rule("expand_as")
def expand_as(b: Builder, size: Shape, /, input: Value, other: Any) -> Value:
    return b.broadcast(input, size)


@rule("cat concat concatenate")
def cat(b: Builder, size: Shape, /, tensors: Any, dim: int = 0) -> Value:
    return b.join(tensors, lambda parts: torch.cat(parts, dim))


@rule("run_graph")
def run_graph(b: Builder, size: Shape, /, input: Value, model: Any) -> Value:
    rows = [b.splice(model.graph, b.gather(input, row[None])) for row in b.numbers(input).view(size[0], -1)]
    return rows[0] if len(rows) == 1 else cat(b, size, rows)


@rule("stack")
def stack(b: Builder, size: Shape, /, tensors: Any, dim: int = 0) -> Value:
    return b.join(tensors, lambda parts: torch.stack(parts, dim))


@rule("pad")
def pad(b: Builder, size: Shape, /, input: Value, pad: Shape, mode: str = "constant", value: Any = None) -> Value:
    return b.gather(input, F.pad(b.numbers(input), pad, mode), value or 0.0)


@rule("relu")
def relu(b: Builder, size: Shape, /, input: Value, inplace: bool = False) -> Value:
    return b.add(ReLU, [input], size)


@rule("leaky_relu")
def leaky_relu(b: Builder, size: Shape, /, input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    if not 0 <= negative_slope <= 1:
        raise UnsupportedError("with a slope outside [0, 1]")
    return b.add(ReLU, [input], size, slope=negative_slope)


@rule("prelu")
def prelu(b: Builder, size: Shape, /, input: Value, weight: Any) -> Value:
    """a · x + (1 − a) · ReLU(x), which has one ReLU whatever the slopes a. A run rounds less than these steps do."""
    slopes = b.constant(weight)
    slopes = slopes.view(-1, *[1] * (len(size) - 2)) if slopes.numel() > 1 else slopes.reshape(())
    return b.add(Add, [b.scale(input, slopes), b.scale(relu(b, size, input), 1 - slopes)], size)


@rule("abs absolute __abs__")
def absolute(b: Builder, size: Shape, /, input: Value) -> Value:
    return prelu(b, size, input, -1.0)


@rule("linear")
def linear(b: Builder, size: Shape, /, input: Any, weight: Any, bias: Any = None) -> Value:
    if not isinstance(input, Value) or isinstance(bias, Value) or isinstance(weight, Value):
        product = matmul(
            b, size, input, b.gather(weight, b.numbers(weight).t()) if isinstance(weight, Value) else weight.t()
        )
        return product if bias is None else add(b, size, product, bias)
    weight = b.constant(weight).reshape(-1, weight.shape[-1])
    bias = None if bias is None else b.constant(bias).expand(len(weight))
    return Value(b.add(Dense, [input], (*input.size[:-1], len(weight)), weight=weight, bias=bias).node, size)


def _matmul_of_two(b: Builder, size: Shape, first: Value, second: Value) -> Value:
    left, right = b.numbers(first), b.numbers(second)
    left, right = left[None] if left.dim() == 1 else left, right[:, None] if right.dim() == 1 else right
    stack = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (each.expand(*stack, -1, -1).reshape(1, -1, *each.shape[-2:]) for each in (left, right))
    return Value(
        b.add(MatMul, [b.gather(first, left), b.gather(second, right)], (*left.shape[:3], right.shape[3])).node, size
    )


@rule("matmul mm bmm mv dot __matmul__")
def matmul(b: Builder, size: Shape, /, input: Any, other: Any) -> Value:
    if isinstance(input, Value) and isinstance(other, Value):
        return _matmul_of_two(b, size, input, other)
    matrix = b.constant(other if isinstance(input, Value) else input)
    if matrix.dim() == 1 and isinstance(input, Value):
        return linear(b, size, input, matrix)
    if prod(matrix.shape[:-2]) > 1:
        x = input if isinstance(input, Value) else other
        stack = b.scale(b.gather(x, torch.zeros(matrix.shape, dtype=torch.float64)), shift=matrix)
        return _matmul_of_two(b, size, *((x, stack) if x is input else (stack, x)))
    matrix = matrix.reshape(-1, matrix.shape[-1])
    if isinstance(input, Value):
        return linear(b, size, input, matrix.T)
    if len(other.size) == 1:
        return linear(b, size, other, matrix)
    columns = b.gather(other, b.numbers(other).mT)
    rows = linear(b, (*columns.size[:-1], len(matrix)), columns, matrix)
    return b.gather(rows, b.numbers(rows).mT.reshape(size))


@rule("addmm")
def addmm(b: Builder, size: Shape, /, input: Any, mat1: Any, mat2: Any, *, beta: float = 1, alpha: float = 1) -> Value:
    product = matmul(b, size, mat1, mat2)
    return add(b, size, product if alpha == 1 else b.scale(product, alpha), input, alpha=beta)


@rule("conv2d")
def conv2d(
    b: Builder,
    size: Shape,
    /,
    input: Value,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    if isinstance(bias, Value):
        product = conv2d(b, size, input, weight, None, stride, padding, dilation, groups)
        return add(b, size, product, Value(bias.node, (size[1], 1, 1)))
    weight, x, dilation = b.constant(weight), one_image(input), pair(dilation)
    if isinstance(padding, str):
        height, width = (d * (k - 1) * (padding == "same") for d, k in zip(dilation, weight.shape[2:], strict=True))
        x, padding = zero_padded(b, x, (0, width % 2, 0, height % 2)), (height // 2, width // 2)
    bias = None if bias is None else b.constant(bias).view(-1, 1, 1)
    layout = {"stride": pair(stride), "padding": pair(padding), "dilation": dilation, "groups": groups}
    return b.add(Conv, [x], size, weight=weight, bias=bias, **layout)


@rule("batch_norm")
def batch_norm(
    b: Builder,
    size: Shape,
    /,
    input: Value,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    if training:
        raise UnsupportedError("without running statistics")

    def per_channel(value: Any) -> Tensor:
        return b.constant(value).view(-1, *[1] * (len(size) - 2))

    gain, shift = per_channel(1 if weight is None else weight), None if bias is None else per_channel(bias)
    factor = (per_channel(running_var) + eps).rsqrt()
    # Steps of their own, so that the bound on rounding sees a large mean cancel, and a subnormal gain vanish.
    centred = b.scale(input, shift=-per_channel(running_mean))
    subnormal = (gain != 0) & (gain.abs() < torch.finfo(torch.float32).tiny)
    if b.dtype == torch.float64 and subnormal.any():  # a graph for training proves nothing, and must not wait
        centred, factor = b.scale(centred, torch.where(subnormal, factor, 1)), torch.where(subnormal, 1, factor)
    return b.scale(centred, factor * gain, shift)


@rule("max_pool2d")
def max_pool2d(
    b: Builder,
    size: Shape,
    /,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    layout = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding, "dilation": dilation}
    fields = {name.removesuffix("_size"): pair(value) for name, value in layout.items()}
    before = b.nodes[one_image(input).node]
    if F.max_pool2d(torch.zeros(1, *input.size[2:]), ceil_mode=ceil_mode, **layout).isinf().any():
        raise UnsupportedError("with a window that holds only padding")
    if isinstance(before.op, ReLU):  # the two commute, and this order has fewer ReLUs
        pooled = b.add(MaxPool, [Value(before.inputs[0], input.size)], size, ceil_mode=ceil_mode, **fields)
        return b.add(ReLU, [pooled], size, slope=before.op.slope)
    return b.add(MaxPool, [input], size, ceil_mode=ceil_mode, **fields)


@rule("avg_pool2d")
def avg_pool2d(
    b: Builder,
    size: Shape,
    /,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *args: Any,
    **kw: Any,
) -> Value:
    x, kernel, stride, padding = one_image(input), pair(kernel_size), pair(stride or kernel_size), pair(padding)
    # With ceil_mode the last windows hang over the padding.
    down, right = (max(0, (size[2 + a] - 1) * stride[a] + kernel[a] - x.size[2 + a] - 2 * padding[a]) for a in (0, 1))
    ones, window = torch.ones(1, 1, *x.size[2:], dtype=torch.float64), torch.ones(1, 1, *kernel, dtype=torch.float64)
    counts = F.conv2d(F.pad(ones, (0, right, 0, down)), window, None, stride, padding)
    if counts.shape[2:] != size[2:]:
        raise UnsupportedError("with this padding and ceil_mode")
    share = F.avg_pool2d(ones, kernel, stride, padding, *args, **kw) / counts  # torch's divisor, whatever its options
    x = zero_padded(b, x, (0, right, 0, down))
    return b.scale(conv2d(b, size, x, window.expand(size[1], -1, -1, -1), None, stride, padding, 1, size[1]), share)


def _adaptive(pool: Rule) -> Rule:
    def adaptive(b: Builder, size: Shape, /, input: Value, output_size: Any, return_indices: bool = False) -> Any:
        (height, rest_y), (width, rest_x) = (divmod(one_image(input).size[a], size[a]) for a in (2, 3))
        if rest_y or rest_x:
            raise UnsupportedError("to a size that does not divide its input's")
        return pool(b, size, input, (height, width))

    return adaptive


RULES.update(adaptive_avg_pool2d=_adaptive(avg_pool2d), adaptive_max_pool2d=_adaptive(max_pool2d))


def in_one_dimension(rule_2d: Rule, *names: str) -> Rule:
    """The rule for an image of one row. `names` are those of the function's arguments after the input."""
    across_rows = {"kernel_size": 1, "stride": 1, "dilation": 1, "output_size": 1, "padding": 0, "output_padding": 0}

    def rule_1d(b: Builder, size: Shape, /, input: Value, *args: Any, **kwargs: Any) -> Value:
        named = dict(zip(names, args, strict=False)) | kwargs
        for name, value in named.items():
            if name in across_rows and value and not isinstance(value, str):
                named[name] = across_rows[name], pair(value)[1]
        if "weight" in named:
            named["weight"] = b.constant(named["weight"])[:, :, None]
        row = Value(input.node, (*input.size[:-1], 1, input.size[-1]))
        return Value(rule_2d(b, (*size[:-1], 1, size[-1]), row, **named).node, size)

    return rule_1d


_WINDOW = ("kernel_size", "stride", "padding")
RULES.update(
    conv1d=in_one_dimension(conv2d, "weight", "bias", "stride", "padding", "dilation", "groups"),
    max_pool1d=in_one_dimension(max_pool2d, *_WINDOW, "dilation", "ceil_mode", "return_indices"),
    avg_pool1d=in_one_dimension(avg_pool2d, *_WINDOW, "ceil_mode", "count_include_pad"),
    adaptive_max_pool1d=in_one_dimension(RULES["adaptive_max_pool2d"], "output_size", "return_indices"),
    adaptive_avg_pool1d=in_one_dimension(RULES["adaptive_avg_pool2d"], "output_size"),
)


@rule("add __add__ __radd__ __iadd__")
def add(b: Builder, size: Shape, /, input: Any, other: Any, *, alpha: float = 1) -> Value:
    if not isinstance(other, Value):
        return b.scale(b.broadcast(input, size), shift=b.constant(other) * alpha)
    other = b.broadcast(other, size)
    if not isinstance(input, Value):
        return b.scale(other, alpha, input)
    return b.add(Add, [b.broadcast(input, size), other if alpha == 1 else b.scale(other, alpha)], size)


@rule("sub subtract __sub__ __isub__")
def sub(b: Builder, size: Shape, /, input: Any, other: Any, *, alpha: float = 1) -> Value:
    return add(b, size, input, other, alpha=-alpha)


@rule("rsub __rsub__")
def rsub(b: Builder, size: Shape, /, input: Any, other: Any) -> Value:
    return sub(b, size, other, input)


@rule("mul multiply __mul__ __rmul__ __imul__")
def mul(b: Builder, size: Shape, /, input: Any, other: Any) -> Value:
    x, factor = (input, other) if isinstance(input, Value) else (other, input)
    if not isinstance(factor, Value):
        return b.scale(b.broadcast(x, size), factor)
    return (
        power(b, size, x, 2) if x == factor else b.add(Product, [b.broadcast(x, size), b.broadcast(factor, size)], size)
    )


def _is_a_sum_of_squares(b: Builder, last: int) -> bool:
    """With no negative factor or shift. However a run rounds such a sum, it is never negative."""
    needed = {last}
    for node in range(last, 0, -1):
        op, inputs = b.nodes[node]
        if node not in needed or (isinstance(op, Curve) and op.name == "Pow" and op.exponent == 2):
            continue
        is_a_sum = type(op) in (Add, Reshape, Gather, Scale, Dense)
        if not is_a_sum or not all((constant >= 0).all() for constant in op.tensors().values()):
            return False
        needed.update(inputs)
    return 0 not in needed


@rule("pow __pow__ __ipow__")
def power(b: Builder, size: Shape, /, input: Any, exponent: Any) -> Value:
    if not isinstance(input, Value):
        base = torch.tensor(float(input), dtype=b.running_in).item()  # a large exponent magnifies its rounding
        return b.add(Curve, [b.scale(b.broadcast(exponent, size), log(base))], size, name="Exp")
    if not (isfinite(exponent := float(exponent)) and 0 < abs(exponent) <= 64):
        raise UnsupportedError("with an exponent of 0, or beyond ±64")
    x = b.broadcast(input, size)
    if exponent == 0.5 and _is_a_sum_of_squares(b, x.node):
        x = relu(b, size, x)  # it changes no run, but keeps the allowance for rounding from reaching below 0
    return x if exponent == 1 else b.add(Curve, [x], size, name="Pow", exponent=exponent)


@rule("__rpow__")
def rpow(b: Builder, size: Shape, /, input: Any, other: Any) -> Value:
    return power(b, size, other, input)


@rule("addcmul")
def addcmul(b: Builder, size: Shape, /, input: Any, tensor1: Any, tensor2: Any) -> Value:
    return add(b, size, mul(b, size, tensor1, tensor2), input)


@rule("div divide true_divide __truediv__ __itruediv__")
def div(b: Builder, size: Shape, /, input: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise UnsupportedError("with rounding")
    return mul(b, size, input, power(b, other.size, other, -1) if isinstance(other, Value) else 1 / b.constant(other))


@rule("__rdiv__ __rtruediv__")
def rdiv(b: Builder, size: Shape, /, input: Any, other: Any) -> Value:
    return div(b, size, other, input)


@rule("neg negative __neg__")
def neg(b: Builder, size: Shape, /, input: Value) -> Value:
    return b.scale(input, -1.0)
