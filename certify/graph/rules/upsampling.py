"""Transposed convolutions and interpolation, from torch and from ONNX."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.certify.errors import UnsupportedError
from certlight.certify.graph.builder import Builder, Value
from certlight.certify.graph.ops import Dense, Op
from certlight.certify.graph.rules import OPERATORS, RULES, rule
from certlight.certify.graph.rules.functions import conv2d, in_one_dimension, one_image, pair
from certlight.certify.graph.rules.onnx_operators import Attributes, as_a_row
from certlight.certify.graph.values import Interval, Shape


@rule("conv_transpose2d")
def conv_transpose2d(
    b: Builder,
    size: Shape,
    /,
    input: Value,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    """A convolution with the mirrored kernel, on the input with zeros between its pixels and around them."""
    numbers, weight = b.numbers(one_image(input)), b.constant(weight)
    stride, padding, extra, dilation = map(pair, (stride, padding, output_padding, dilation))
    spaced = numbers.new_zeros(*numbers.shape[:2], *((numbers.shape[2 + a] - 1) * stride[a] + 1 for a in (0, 1)))
    spaced[..., :: stride[0], :: stride[1]] = numbers
    top, left = (dilation[a] * (weight.shape[2 + a] - 1) - padding[a] for a in (0, 1))
    x = b.gather(input, F.pad(spaced, (left, left + extra[1], top, top + extra[0])))
    mirrored = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
    return conv2d(b, size, x, mirrored, bias, 1, 0, dilation, groups)


RULES["conv_transpose1d"] = in_one_dimension(
    conv_transpose2d, "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation"
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Interpolation(Dense):
    """Linear interpolation along the last dimension.

    A run works out its positions in float32, so each weight may be off by some roundoffs of the length, and may fall
    on the next input. The inputs around an output therefore count in full among its terms.
    """

    @cached_property
    def _magnitudes(self) -> Tensor:
        return F.max_pool1d((self.weight != 0).to(self.weight.dtype), 3, 1, 1)

    @property
    def roundoffs(self) -> int:
        return 8 * self.in_shape[-1] + 16

    def float32_error(self, size: Tensor, y: Interval, *x: Interval) -> Tensor:
        return Op.float32_error(self, size, y, *x)


@rule("interpolate")
def interpolate(b: Builder, result: Shape, /, input: Value, *args: Any, **kwargs: Any) -> Value:
    names = ("size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias")
    options = {"mode": "nearest"} | dict(zip(names, args, strict=False)) | kwargs
    if options["mode"] in ("nearest", "nearest-exact"):
        return b.gather(input, _nearest(b.numbers(input), options))
    if options["mode"] not in ("linear", "bilinear") or options.get("antialias"):
        raise UnsupportedError(f"in mode {options['mode']}" + " with antialias" * bool(options.get("antialias")))
    x = input
    for axis in range(2, len(result)):
        along: dict[str, Any] = options | {"mode": "linear"}
        along |= {key: along[key][axis - 2] for key in names[:2] if isinstance(along.get(key), list | tuple)}
        weight = F.interpolate(torch.eye(x.size[axis], dtype=torch.float64)[None], **along)[0].T
        x = b.gather(x, b.numbers(x).transpose(axis, -1))
        x = b.add(Interpolation, [x], (*x.size[:-1], result[axis]), weight=b.constant(weight))
        x = b.gather(x, b.numbers(x).transpose(axis, -1))
    return x


def _nearest(numbers: Tensor, options: dict[str, Any]) -> Tensor:
    """torch's kernels for float32 and for float64 must take the same pixels."""
    taken = F.interpolate(numbers, **options)
    if not torch.equal(F.interpolate(numbers.float(), **options), taken.float()):
        raise UnsupportedError("to a size at which rounding chooses the pixels")
    return taken


def conv_transpose(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if "output_shape" in a or a.get("auto_pad", "").startswith("SAME") or x.dim() > 4:
        raise UnsupportedError("with output_shape or auto_pad, or in more than two dimensions")
    if x.dim() == 3:
        return conv_transpose(as_a_row(a), x.unsqueeze(2), weight.unsqueeze(2), bias).squeeze(2)
    layout = a.get("strides", 1), 0, a.get("output_padding", 0), a.get("group", 1), a.get("dilations", 1)
    top, left, bottom, right = a.get("pads", [0] * 4)
    return F.pad(F.conv_transpose2d(x, weight, bias, *layout), (-left, -right, -top, -bottom))


def resize(a: Attributes, x: Tensor, *inputs: Tensor | None) -> Tensor:
    """The forms that torch's `interpolate` has too, by whole factors unless it is linear."""
    # The operator Upsample and opset 10 have only scales. Later there are a region, scales and sizes.
    old = len(inputs) < 2
    scales, sizes = (inputs[0] if inputs else torch.tensor(a["scales"]), None) if old else (*inputs, None)[1:3]
    if sizes is None or not sizes.numel():
        assert scales is not None
        sizes = torch.tensor(x.shape[-len(scales) :]) * scales.double()
    positions = a.get("coordinate_transformation_mode", "asymmetric" if old else "half_pixel")
    plain = not a.get("antialias") and "axes" not in a and a.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if plain and torch.equal(sizes, sizes.round()) and sizes[:2].tolist() == list(x.shape[:2]):
        size = [int(n) for n in sizes[2:]]
        whole = all(new % n == 0 for new, n in zip(size, x.shape[2:], strict=True))
        down = a.get("nearest_mode", "floor" if old else "round_prefer_floor") == "floor"
        if a.get("mode", "nearest") == "nearest":
            if whole and positions in (("asymmetric",) if down else ("half_pixel", "pytorch_half_pixel")):
                return F.interpolate(x, size)
        elif a["mode"] == "linear" and positions in ("half_pixel", "pytorch_half_pixel", "align_corners"):
            mode = "linear" if x.dim() == 3 else "bilinear"
            return F.interpolate(x, size, mode=mode, align_corners=positions == "align_corners")
    raise UnsupportedError("in this form; it takes nearest by whole factors, and linear on pixel centres or corners")


OPERATORS |= {"ConvTranspose": conv_transpose, "Resize": resize, "Upsample": resize}
