"""When ONNX Runtime's integer kernel for a quantised layer computes that layer, but for float32's rounding.

Such a kernel sums products of integers, and scales the sum. docs/soundness.md has the reasons for each check.
"""

from typing import NamedTuple

import onnx
import torch
from torch import Tensor

from certlight.certify.errors import UnsupportedError
from certlight.certify.graph.onnx_grids import BYTES, Grid
from certlight.certify.graph.onnx_nodes import attributes_of
from certlight.certify.graph.onnx_runtime import default_kernels

LAYERS = ("Conv", "Gemm", "MatMul")
WEIGHTS_ONLY = "ONNX Runtime may round its inputs to 8 bits; quantise them too, or store the weights as floats"

_WEIGHT_SCALES = (2.0**-60, 2.0**20)  # within these, no product or quotient of scales leaves float32's range
_SUMS = 2**31 - 2**12  # what 32 bits hold, less what float32 loses of a bias


class Sums(NamedTuple):
    """A kernel's integer sums, with an entry for each of its outputs' channels, shaped to broadcast."""

    unit: Tensor  # what 1 stands for
    largest: Tensor  # magnitude, without a bias


def sums_of(node: onnx.NodeProto, inputs: Grid, weight: Tensor, grid: Grid) -> Sums:
    """For a layer whose `weight` lies on a `grid`, and whose inputs on another."""
    attributes = attributes_of(node)
    if attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1:
        raise UnsupportedError("on quantised values with an alpha or a beta; fold those into the weights first")
    is_by_rows = node.op_type == "Conv" or attributes.get("transB")
    if not inputs.is_uniform or grid.dtype not in BYTES or not (is_by_rows or weight.dim() == 2):
        raise UnsupportedError("on quantised values, unless its input has one scale and its matrix has 8 bits")

    def rows(values: Tensor) -> Tensor:
        return values.expand(weight.shape).flatten(1) if is_by_rows else values.expand(weight.shape).T

    scales, zeros = rows(grid.scale), rows(grid.zero)
    if not ((scales == scales[:, :1]) & (_WEIGHT_SCALES[0] <= scales) & (scales <= _WEIGHT_SCALES[1])).all():
        raise UnsupportedError("on quantised weights, unless each output has one scale, from 2⁻⁶⁰ to 2²⁰")
    levels = (rows(weight) / scales).round().double()
    if grid.dtype == torch.int8:
        _check_pairs(inputs, levels + zeros)
    channels = (-1, *[1] * (weight.dim() - 2))
    return Sums((inputs.scale * scales[:, 0]).view(channels), 255 * levels.abs().sum(1).view(channels))


def _check_pairs(inputs: Grid, integers: Tensor) -> None:
    """Without VNNI, x86 adds two products of an unsigned input and a signed weight in 16 bits, and saturates.

    Which two those are depends on the kernel, so any two of an output's weights count.
    """
    largest_input = inputs.high if inputs.dtype == torch.uint8 else 128 + max(inputs.high, 0)
    count = min(2, integers.shape[1])
    largest_pair = max(each.relu().topk(count).values.sum(1).max() for each in (integers, -integers))
    if largest_input * largest_pair >= 2**15:
        raise UnsupportedError(
            "with int8 weights so large that ONNX Runtime's sums may saturate on AVX2; "
            "quantise them to 7 bits (reduce_range=True in quantize_static), or to uint8"
        )


def bias_error(sums: Sums, bias: Tensor | None, grid: Grid | None) -> float:
    """How far a kernel's bias may be from this one. It counts in the sums' unit, whatever its own scale."""
    unit = sums.unit.flatten()
    counted = 0 if bias is None else bias.abs().max() / unit.min().double()
    if bias is not None and bias.numel() == len(unit):
        counted = bias.abs().flatten() / unit.double()
    if not (sums.largest.flatten() + counted < _SUMS).all():
        raise UnsupportedError("on quantised values whose sums may overflow 32 bits; leave this layer in floats")
    if bias is None:
        return 0.0
    if grid is None or grid.dtype != torch.int32:
        return float(unit.max()) / 2
    scale = grid.scale.flatten()
    if grid.zero.any() or len(scale) not in (1, len(unit)) or not (scale == unit).all():
        raise UnsupportedError("with an int32 bias, unless its scale is the input's times the weights' and its zero 0")
    return 0.0


def check_default_session(proto: onnx.ModelProto) -> None:
    """The runtime makes some kernels of dequantised weights alone, and those quantise their inputs as they run."""
    nodes = (node for graph in (proto.graph, *proto.functions) for node in graph.node)
    if all(node.op_type != "DequantizeLinear" for node in nodes):
        return
    for kernel in default_kernels(proto.SerializeToString()):
        if "NBits" in kernel or kernel.startswith("DynamicQuantize"):
            raise UnsupportedError(
                f"ONNX Runtime runs a layer as {kernel}, which rounds its inputs anew; "
                "quantise each layer's input right before it, or store the weights as floats"
            )
