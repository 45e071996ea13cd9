"""The values that a quantised tensor of an ONNX file can take, and the rounding of floats to them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx
import torch
from torch import Tensor

from certlight.certify.errors import UnsupportedError
from certlight.certify.graph.onnx_nodes import Named, attributes_of

BYTES = (torch.int8, torch.uint8)
# Neutral values. `saturate` matters only for floats of 8 bits.
_ONLY = {"block_size": (0,), "precision": (0,), "saturate": (0, 1)}
_OUTPUT_TYPES = {0: torch.uint8, onnx.TensorProto.UINT8: torch.uint8, onnx.TensorProto.INT8: torch.int8}


@dataclass(frozen=True, eq=False)
class Grid:
    """The values (q − `zero`) · `scale`, for the integers q of a `dtype` from `low` to `high`.

    The scale and the zero point are single numbers, or have the tensor's rank and run along one of its axes.
    """

    scale: Tensor
    zero: Tensor
    dtype: torch.dtype
    low: int
    high: int

    @classmethod
    def of(cls, node: onnx.NodeProto, operands: Named, dtype: torch.dtype | None = None) -> Grid:
        """Of a QuantizeLinear, or of a DequantizeLinear that reads integers of this `dtype`."""
        x, scale, zero = (operands.get(name) for name in [*node.input, ""][:3])
        attributes = attributes_of(node)
        axis = attributes.pop("axis", 1)
        output_type = attributes.pop("output_dtype", 0)
        for name, value in attributes.items():
            if value not in _ONLY.get(name, ()):
                raise UnsupportedError(f"with {name} = {value!r}")
        if dtype and output_type not in (0, onnx.TensorProto.FLOAT):
            raise UnsupportedError("with a result that is not float32")
        dtype = dtype or (_OUTPUT_TYPES.get(output_type) if zero is None else zero.dtype)
        if x is None or scale is None or scale.dtype != torch.float32 or dtype not in (*BYTES, torch.int32):
            raise UnsupportedError("with these types; quantise float32 to int8 or uint8")
        zero = torch.zeros_like(scale) if zero is None else zero
        along = []
        if scale.numel() > 1 and -x.dim() <= axis < x.dim():
            along = [side if i == axis % x.dim() else 1 for i, side in enumerate(x.shape)]
        if not scale.numel() == zero.numel() == max(along, default=1):
            raise UnsupportedError("with scales or zero points that do not fit the axis")
        limits = torch.iinfo(dtype)
        return cls(scale.reshape(along), zero.int().reshape(along), dtype, limits.min, limits.max)

    @property
    def is_uniform(self) -> bool:
        return self.scale.numel() == 1

    def has_steps_of(self, other: Grid) -> bool:
        return self.dtype == other.dtype and self.scale.equal(other.scale) and self.zero.equal(other.zero)

    def clipped(self, low: Tensor | None, high: Tensor | None) -> Grid:
        least = self.low if low is None else max(self.low, int(low))
        most = self.high if high is None else min(self.high, int(high))
        if not least <= self.zero.min() <= self.zero.max() <= most:
            raise UnsupportedError("on quantised values, with limits that leave out the zero point")
        return replace(self, low=least, high=most)

    def rounded(self, x: Tensor) -> Tensor:
        """To the nearest of its values."""
        if self.is_uniform:
            return torch.fake_quantize_per_tensor_affine(x, float(self.scale), int(self.zero), self.low, self.high)
        axis = self.scale.shape.index(self.scale.numel())
        scale, zero = self.scale.flatten(), self.zero.flatten()
        return torch.fake_quantize_per_channel_affine(x, scale, zero, axis, self.low, self.high)
