"""ONNX operators as torch calls, which the tracer then lowers.

Each takes the node's attributes, with the number of its `outputs` and the file's `opset` and fixed `batch`, and then
its inputs.
"""

from collections.abc import Callable
from functools import reduce
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.certify.errors import UnsupportedError
from certlight.certify.graph.rules import OPERATORS

Attributes = dict[str, Any]


def float32(default: float) -> float:
    """An attribute is a float32, also when it is left at its default."""
    return float(torch.tensor(default, dtype=torch.float32))


def listed(a: Attributes, name: str, tensor: Tensor | None) -> list[int]:
    """Later opsets pass as an input what earlier ones had as an attribute."""
    return list(a.get(name, []) if tensor is None else tensor.flatten().tolist())


def _windows(a: Attributes, x: Tensor, kernel: list[int]) -> tuple[list[int], list[int], list[int], list[int]]:
    """Strides, dilations, and the padding before and after each spatial axis."""
    if x.dim() != 4:
        raise UnsupportedError("in more than two dimensions")
    strides, dilations, pads = a.get("strides", [1, 1]), a.get("dilations", [1, 1]), a.get("pads", [0] * 4)
    if not (mode := a.get("auto_pad", "")).startswith("SAME"):
        return strides, dilations, pads[:2], pads[2:]
    axes = zip(x.shape[2:], strides, dilations, kernel, strict=True)
    totals = [(-(-n // s) - 1) * s + d * (k - 1) + 1 - n for n, s, d, k in axes]
    if min(totals) < -1 or dilations != [1, 1] or a.get("ceil_mode"):  # ONNX Runtime departs from the standard there
        raise UnsupportedError("with auto_pad, and dilation, ceil_mode or strides far past the kernel; give pads")
    totals = [max(0, total) for total in totals]
    less, more = [t // 2 for t in totals], [t - t // 2 for t in totals]
    return (strides, dilations, less, more) if mode == "SAME_UPPER" else (strides, dilations, more, less)


def _sides(before: list[int], after: list[int]) -> list[int]:
    return [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]


def as_a_row(a: Attributes) -> Attributes:
    """A window in one dimension, as one on an image of a single row."""
    before, after = a.get("pads", [0, 0])
    wide = {name: [1, *a[name]] for name in ("strides", "dilations", "kernel_shape") if name in a}
    return a | wide | {"pads": [0, before, 0, after], "output_padding": [0, *a.get("output_padding", [0])]}


def conv(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.dim() == 3:
        return conv(as_a_row(a), x.unsqueeze(2), weight.unsqueeze(2), bias).squeeze(2)
    strides, dilations, before, after = _windows(a, x, list(weight.shape[2:]))
    if before != after:
        x, before = F.pad(x, _sides(before, after)), [0, 0]
    return F.conv2d(x, weight, bias, strides, before, dilations, a.get("group", 1))


def max_pool(a: Attributes, x: Tensor) -> Tensor:
    if x.dim() == 3:
        return max_pool(as_a_row(a), x.unsqueeze(2)).squeeze(2)
    strides, dilations, before, after = _windows(a, x, a["kernel_shape"])
    if before != after or any(2 * p > k for p, k in zip(before, a["kernel_shape"], strict=True)):
        if dilations != [1, 1] or a.get("ceil_mode"):
            raise UnsupportedError("with uneven padding, and dilation or ceil_mode")
        x, before = F.pad(x, _sides(before, after), "replicate"), [0, 0]  # a copy of the edge changes no maximum
    return F.max_pool2d(x, a["kernel_shape"], strides, before, dilations, bool(a.get("ceil_mode")))


def average_pool(a: Attributes, x: Tensor) -> Tensor:
    if x.dim() == 3:
        return average_pool(as_a_row(a), x.unsqueeze(2)).squeeze(2)
    kernel, ceil, whole = a["kernel_shape"], bool(a.get("ceil_mode")), bool(a.get("count_include_pad"))
    strides, dilations, before, after = _windows(a, x, kernel)
    if dilations != [1, 1]:
        raise UnsupportedError("with dilation")
    if before == after and all(2 * p <= k for p, k in zip(before, kernel, strict=True)):
        return F.avg_pool2d(x, kernel, strides, before, ceil, whole)
    if ceil:
        raise UnsupportedError("with uneven padding and ceil_mode")
    ones = torch.ones(1, 1, *x.shape[2:], dtype=torch.float64)  # in float32, a share of 2/3 would be another function
    mean, share = (F.avg_pool2d(F.pad(t, _sides(before, after)), kernel, strides) for t in (x, ones))
    return mean if whole else (mean / share).to(x.dtype)


def gemm(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x, weight = x.t() if a.get("transA") else x, weight if a.get("transB") else weight.t()
    if a.get("alpha", 1) == a.get("beta", 1) == 1 and (bias is None or bias.numel() == bias.shape[-1:].numel()):
        return F.linear(x, weight, None if bias is None else bias.flatten())
    if bias is None:
        return F.linear(x, weight) * a.get("alpha", 1)
    return torch.addmm(bias, x, weight.t(), beta=a.get("beta", 1), alpha=a.get("alpha", 1))


def pad(a: Attributes, x: Tensor, pads: Tensor | None = None, value: Any = None, axes: Tensor | None = None) -> Tensor:
    amounts, before, after = listed(a, "pads", pads), [0] * x.dim(), [0] * x.dim()
    for i, axis in enumerate(listed(a, "axes", axes) or range(x.dim())):
        before[axis], after[axis] = amounts[i], amounts[i + len(amounts) // 2]
    if (mode := a.get("mode", "constant")) == "constant":
        return F.pad(x, _sides(before, after), value=float(a.get("value", 0) if value is None else value))
    if any(before[:2] + after[:2]):
        raise UnsupportedError(f"in mode {mode} on the first two axes")
    return F.pad(
        x, _sides(before[2:], after[2:]), {"edge": "replicate", "wrap": "circular", "reflect": "reflect"}[mode]
    )


def reshape(a: Attributes, x: Tensor, shape: Tensor | None = None) -> Tensor:
    sizes = [x.shape[i] if n == 0 and not a.get("allowzero") else n for i, n in enumerate(listed(a, "shape", shape))]
    return x.reshape([1, *sizes[1:]] if sizes[:1] == [a["batch"]] else sizes)


def squeeze(a: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return x.squeeze(tuple(listed(a, "axes", axes) or range(x.dim())))


def unsqueeze(a: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    new = listed(a, "axes", axes)
    for axis in sorted(axis % (x.dim() + len(new)) for axis in new):
        x = x.unsqueeze(axis)
    return x


def gather(a: Attributes, x: Tensor, index: Tensor) -> Tensor:
    return x[(slice(None),) * (a.get("axis", 0) % x.dim()) + (index,)]


def slice_(a: Attributes, x: Tensor, *inputs: Tensor | None) -> Tensor:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (listed(a, name, t) for name, t in zip(names, (*inputs, *[None] * 4), strict=False))
    for i, axis in enumerate(axes or range(len(starts))):
        kept = range(x.shape[axis])[starts[i] : ends[i] : steps[i] if steps else 1]
        x = gather({"axis": axis}, x, torch.tensor(kept, dtype=torch.long))
    return x


def _reduction(method: str) -> Callable[..., Tensor]:
    def reduction(a: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
        dims = listed(a, "axes", axes)
        if not dims and a.get("noop_with_empty_axes"):
            return x
        return getattr(x, method)(dims or list(range(x.dim())), bool(a.get("keepdims", 1)))

    return reduction


def split(a: Attributes, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    axis = a.get("axis", 0)
    return x.split(listed(a, "split", sizes) or -(-x.shape[axis] // a["outputs"]), axis)


def top_k(a: Attributes, x: Tensor, k: Tensor | None = None) -> Tensor:
    axis, count = a.get("axis", -1), int(a["k"] if k is None else k)
    if count > 1 and not a.get("sorted", 1):
        raise UnsupportedError("in no fixed order")
    return x.sort(axis, bool(a.get("largest", 1))).values.narrow(axis, 0, count)


def clip(a: Attributes, x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    low, high = (a.get(name) if given is None else given for name, given in (("min", low), ("max", high)))
    # Exporters write the largest float32 for "no limit".
    low, high = (None if limit is None or abs(float(limit)) > 3.4e38 else float(limit) for limit in (low, high))
    return x if low is None and high is None else x.clamp(low, high)


def batch_norm(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    eps = a.get("epsilon", float32(1e-5))
    return F.batch_norm(x, mean, variance, weight, bias, bool(a.get("training_mode")), eps=eps)


def sum_(a: Attributes, *x: Tensor) -> Tensor:
    """More than two terms are one sum, which a runtime may take in any order."""
    if len(x) <= 2:
        return sum(x[1:], x[0])
    shape = torch.broadcast_shapes(*(term.shape for term in x))
    return torch.stack([term.expand(shape) for term in x], -1).sum(-1)


def prelu(a: Attributes, x: Tensor, slope: Tensor) -> Tensor:
    """torch takes a slope for each channel, so every neuron is made a channel."""
    if slope.numel() == 1:
        return F.prelu(x, slope.flatten())
    return F.prelu(x.reshape(1, -1), slope.expand(x.shape).flatten()).reshape(x.shape)


def linear_model(a: Attributes, x: Tensor) -> Tensor:
    if a.get("post_transform", "NONE") != "NONE":
        raise UnsupportedError("with a post_transform")
    weight = torch.tensor(a["coefficients"]).view(-1, x.shape[-1])
    return F.linear(x, weight, torch.tensor(a["intercepts"]) if "intercepts" in a else None)


def dropout(a: Attributes, x: Tensor, ratio: Any = None, training: Any = None) -> Tensor:
    if training:
        raise UnsupportedError("in training mode")
    return x


def cast(a: Attributes, x: Tensor) -> Tensor:
    dtypes = {1: torch.float32, 6: torch.int32, 7: torch.int64, 9: torch.bool, 11: torch.float64}
    if a["to"] not in dtypes:
        raise UnsupportedError("to this type")
    return x.to(dtypes[a["to"]])


OPERATORS |= {
    "Abs": lambda a, x: x.abs(),
    "Add": lambda a, x, y: x + y,
    "AveragePool": average_pool,
    "BatchNormalization": batch_norm,
    "Cast": cast,
    "CastLike": lambda a, x, y: x.to(y.dtype),
    "Clip": clip,
    "Concat": lambda a, *x: torch.cat(x, a["axis"]),
    "Constant": lambda a: torch.as_tensor(next(value for name, value in a.items() if name.startswith("value"))),
    "ConstantOfShape": lambda a, shape: a.get("value", torch.zeros(1)).reshape(()).expand(shape.tolist()),
    "Conv": conv,
    "Div": lambda a, x, y: torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc"),
    "Dropout": dropout,
    "Expand": lambda a, x, shape: x.expand(torch.broadcast_shapes(x.shape, tuple(shape.tolist()))),
    "Flatten": lambda a, x: x.reshape(prod(x.shape[: a.get("axis", 1)]), -1),
    "Gather": gather,
    "Gemm": gemm,
    "GlobalAveragePool": lambda a, x: (
        F.adaptive_avg_pool2d(x, 1) if x.dim() == 4 else x.mean(list(range(2, x.dim())), True)
    ),
    "GlobalMaxPool": lambda a, x: x.amax(list(range(2, x.dim())), True),
    "Identity": lambda a, x: x,
    "LeakyRelu": lambda a, x: F.leaky_relu(x, a.get("alpha", float32(0.01))),
    "LinearClassifier": lambda a, x: (None, linear_model(a, x)),  # its label has no rule
    "LinearRegressor": linear_model,
    "MatMul": lambda a, x, y: x @ y,
    "Max": lambda a, *x: reduce(torch.maximum, x),
    "MaxPool": max_pool,
    "Min": lambda a, *x: reduce(torch.minimum, x),
    "Mul": lambda a, x, y: x * y,
    "Neg": lambda a, x: -x,
    "Pad": pad,
    "ReduceMax": _reduction("amax"),
    "ReduceMean": _reduction("mean"),
    "ReduceMin": _reduction("amin"),
    "ReduceSum": _reduction("sum"),
    "PRelu": prelu,
    "Relu": lambda a, x: x.relu(),
    "Reshape": reshape,
    "Scaler": lambda a, x: (x - torch.tensor(a.get("offset", [0.0]))) * torch.tensor(a.get("scale", [1.0])),
    "Shape": lambda a, x: torch.tensor(x.shape[a.get("start") : a.get("end")], dtype=torch.long),
    "Slice": slice_,
    "Split": split,
    "Squeeze": squeeze,
    "Sub": lambda a, x, y: x - y,
    "Sum": sum_,
    "Tile": lambda a, x, repeats: x.repeat(repeats.tolist()),
    "TopK": top_k,
    "Transpose": lambda a, x: x.permute(a.get("perm", list(range(x.dim()))[::-1])),
    "Unsqueeze": unsqueeze,
}
