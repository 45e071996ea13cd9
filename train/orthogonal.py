"""A 1-Lipschitz network whose layers are orthogonal by construction, and cheap to train."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from certlight.certify.errors import InputError
from certlight.certify.graph.modules import true_float32
from certlight.train.lipschitz import Bounded, MaxMin

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


class _Orthonormal(nn.Module):
    """Turns a weight A into L⁻¹A, where L is the Cholesky factor of AAᵀ (Hu et al. 2024).

    The result has orthonormal rows. A matrix with more rows than columns is transposed, and gets orthonormal columns.
    """

    def forward(self, weight: Tensor) -> Tensor:
        tall = len(weight) > weight[0].numel()
        # A compiled step cannot switch TF32 off for a part of itself.
        is_compiling = torch.compiler.is_compiling()
        with torch.autocast(weight.device.type, enabled=False) if is_compiling else true_float32(weight.device):
            a = weight.flatten(1).T if tall else weight.flatten(1)
            factor = torch.linalg.cholesky_ex(a @ a.T).L  # unchecked, since a check would wait for the device
            q = torch.linalg.solve_triangular(factor, a, upper=False)
        return (q.T if tall else q).reshape(weight.shape)


def _orthogonal(layer: Layer, residual: bool = False) -> Layer:
    """Keep a layer's weight orthogonal. A `residual` one starts near the identity, so that depth does no harm."""
    with torch.no_grad():
        nn.init.orthogonal_(layer.weight, gain=0.1 if residual else 1)
        if residual:
            layer.weight += torch.eye(len(layer.weight)).view_as(layer.weight)
        layer.get_parameter("bias").zero_()
    return register_parametrization(layer, "weight", _Orthonormal())  # type: ignore[return-value]


class _Shift(nn.Module):
    """Moves an eighth of the channels by one position in each direction, so that a 1 × 1 layer sees its neighbours."""

    kernel: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        up, left, stay, right, down = 1, 3, 4, 5, 7  # positions in a flattened 3 × 3 kernel
        taps = torch.tensor([up, stay, left, stay, right, stay, down, stay]).repeat(channels)[:channels]
        self.register_buffer("kernel", F.one_hot(taps, 9).float().view(-1, 1, 3, 3), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.kernel, padding=1, groups=len(self.kernel))


class OrthogonalNet(Bounded):
    """Stages of orthogonal convolutions, then orthogonal dense layers, each followed by MaxMin, and a free last layer.

    A stage merges patches, and goes on with blocks of a shift and a residual 1 × 1 convolution.

    Args:
        hidden: The width of each hidden dense layer, which must be even. One as wide as the one before is residual.
        channels: The number of channels of each stage, which must be even.
        patches: The side of the patches that each stage merges. It must divide the sides of its input.
        blocks: How many blocks each stage has.
    """

    def __init__(
        self,
        hidden: Sequence[int] = (256, 256, 256, 256),
        channels: Sequence[int] = (),
        patches: Sequence[int] = (),
        blocks: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__([*channels, *hidden], **kwargs)
        if not len(channels) == len(patches) == len(blocks) or min(blocks, default=0) < 0:
            raise InputError("channels, patches and blocks need one number for each stage")
        for width, patch, count in zip(channels, patches, blocks, strict=True):
            self._add_stage(width, patch, count)
        self._add(nn.Flatten())
        for i, width in enumerate(hidden):
            residual = i > 0 and width == self._width
            self._add(_orthogonal(nn.Linear(self._width, width), residual))
            self._add(MaxMin())
        self._add(nn.Linear(self._width, self.classes))

    def _add_stage(self, width: int, patch: int, blocks: int) -> None:
        if patch < 1 or any(side % patch for side in self._shape[1:]):
            raise InputError(f"patches of side {patch} do not tile a layer of shape {self._shape}; choose a divisor")
        self._add(_orthogonal(nn.Conv2d(self._width, width, patch, patch)))
        self._add(MaxMin())
        for _ in range(blocks):
            self._add(_Shift(width))
            self._add(_orthogonal(nn.Conv2d(width, width, 1), residual=True))
            self._add(MaxMin())
