"""Networks that take inputs as the data has them, such as pixels in [0, 1], and return logits.

Each takes `shape` (channels, height, width) and `classes`, which `fit` fills in from the data, and `mean` and `std`
for each channel, which make normalisation the first layer.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.certify.errors import InputError, first_line


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        if min(std, default=0) <= 0:
            raise InputError(f"std must be positive, not {list(std)}")
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        shape = (-1, *[1] * (x.dim() - 2))
        return (x - self.mean.view(shape)) / self.std.view(shape)


class PrunableReLU(nn.Module):
    """A ReLU whose units can be fixed: `state` is 1 for the identity, −1 for zero, and 0 where it still bends."""

    state: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("state", torch.zeros(tuple(shape), dtype=torch.int8))
        self._any_on = self._any_fixed = False  # kept on the host, so that a forward pass never waits for the device

    def fix(self, on: Tensor, off: Tensor) -> None:
        self.state.copy_(torch.where(self.state == 0, on.to(torch.int8) - off.to(torch.int8), self.state))
        self._refresh()

    def forward(self, x: Tensor) -> Tensor:
        if not self._any_fixed:
            return x.relu()
        bent = (x * (self.state == 0).to(x.dtype)).relu()
        return bent + x * (self.state > 0).to(x.dtype) if self._any_on else bent

    def _refresh(self) -> None:
        self._any_on, self._any_fixed = bool((self.state > 0).any()), bool(self.state.any())

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._refresh()


class Network(nn.Module):
    """Layers in a row, each sized from the output of those before it.

    Args:
        shape: Of one image; by default the data's, or MNIST's outside `fit`.
        classes: By default the data's, or 10 outside `fit`.
        mean: Subtracted from each channel.
        std: Divides each channel.
    """

    def __init__(
        self,
        shape: list[int] | None = None,
        classes: int | None = None,
        mean: list[float] | None = None,
        std: list[float] | None = None,
    ) -> None:
        super().__init__()
        self.layers, self.classes = nn.Sequential(), classes or 10
        self._shape = self._input_shape = tuple(shape or (1, 28, 28))
        if mean or std:
            if not {len(mean or [0]), len(std or [1])} <= {1, self._width}:
                raise InputError(f"mean and std need one number, or one for each of the {self._width} channel(s)")
            self._add(Normalize(mean or [0.0], std or [1.0]))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)

    @property
    def _width(self) -> int:
        return self._shape[0]

    def _add(self, layer: nn.Module) -> None:
        try:
            with torch.no_grad():
                self._shape = tuple(layer.eval()(torch.zeros(1, *self._shape)).shape[1:])
        except RuntimeError as error:
            raise InputError(
                f"{type(self).__name__} does not fit images of shape {self._input_shape} ({first_line(error)}); "
                "choose another network"
            ) from None
        # Pooling and convolution run up to twice as fast in this layout.
        self.layers.append(layer.train().to(memory_format=torch.channels_last))

    def _add_dense(self, hidden: Sequence[int], batch_norm: bool = False) -> None:
        if min(hidden, default=1) < 1:
            raise InputError(f"each layer needs at least one unit; got {list(hidden)}")
        self._add(nn.Flatten())
        for width in hidden:
            self._add(nn.Linear(self._width, width))
            if batch_norm:
                self._add(nn.BatchNorm1d(width))
            self._add(PrunableReLU(self._shape))
        self._add(nn.Linear(self._width, self.classes))


class MLP(Network):
    """Dense layers.

    Args:
        hidden: The width of each hidden layer.
    """

    def __init__(self, hidden: Sequence[int] = (64, 32), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._add_dense(hidden)


class CNN(Network):
    """Convolutions, then dense layers. By default the small CNN of Wong and Kolter, and of Xiao et al.

    Args:
        channels: Of each convolution.
        kernels: The side of each one's kernel.
        strides: Each one's stride.
        hidden: The width of each hidden dense layer.
        batch_norm: Whether batch norm precedes each ReLU.
    """

    def __init__(
        self,
        channels: Sequence[int] = (16, 32),
        kernels: Sequence[int] = (4, 4),
        strides: Sequence[int] = (2, 2),
        hidden: Sequence[int] = (100,),
        batch_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not len(channels) == len(kernels) == len(strides) or min((*channels, *kernels, *strides), default=1) < 1:
            raise InputError("channels, kernels and strides need one positive number for each convolution")
        for width, kernel, stride in zip(channels, kernels, strides, strict=True):
            self._add(nn.Conv2d(self._width, width, kernel, stride, padding=(kernel - 1) // 2))
            if batch_norm:
                self._add(nn.BatchNorm2d(width))
            self._add(PrunableReLU(self._shape))
        self._add_dense(hidden, batch_norm)


class CNN7(CNN):
    """The 7-layer CNN with batch norm of Shi et al. (2021)."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__((64, 64, 128, 128, 128), (3,) * 5, (1, 1, 2, 1, 1), (512,), True, **kwargs)


class LeNet(Network):
    """The LeNet that Jeong and Shin (2020) smooth."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for width in (20, 50):
            self._add(nn.Conv2d(self._width, width, 5))
            self._add(nn.MaxPool2d(2))  # it commutes with the ReLU, which then has a quarter of the work
            self._add(PrunableReLU(self._shape))
        self._add_dense([500])


class _Block(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(*_normed(before, width, 3, stride), nn.ReLU(), *_normed(width, width, 3, 1))
        self.shortcut = nn.Sequential(*(_normed(before, width, 1, stride) if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.branch(x) + self.shortcut(x))


def _normed(before: int, width: int, kernel: int, stride: int) -> tuple[nn.Module, nn.Module]:
    conv = nn.Conv2d(before, width, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv, nn.BatchNorm2d(width)


class ResNet(Network):
    """The CIFAR ResNet of He et al. (2016).

    Args:
        depth: 6n + 2, such as 20 or 110.
    """

    def __init__(self, depth: int = 20, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if depth < 8 or depth % 6 != 2:
            raise InputError(f"a ResNet's depth is 6n + 2, such as 20 or 110; got {depth}")
        self._add(nn.Sequential(*_normed(self._width, 16, 3, 1), nn.ReLU()))
        for width in (16, 32, 64):
            for _ in range(depth // 6):
                self._add(_Block(self._width, width, 1 if width == self._width else 2))
        self._add(nn.AdaptiveAvgPool2d(1))
        self._add_dense([])


class _Patches(nn.Module):
    def __init__(self, shape: Sequence[int], patch: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(shape[0], width, patch, patch)
        self.position = nn.Parameter(0.1 * torch.randn((shape[1] // patch) * (shape[2] // patch), width))

    def forward(self, x: Tensor) -> Tensor:
        return self.embed(x).flatten(2).transpose(1, 2) + self.position


class _Encoder(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, layer_norm: bool) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) if layer_norm else nn.Identity() for _ in range(2))
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norms[0](x)
        x = x + self.attention(tokens, tokens, tokens, need_weights=False)[0]
        return x + self.mlp(self.norms[1](x))


class ViT(Network):
    """A small vision transformer (Dosovitskiy et al. 2021), whose head reads every token.

    Args:
        patch: The side of a patch, which must divide the image's.
        width: Of a token.
        depth: The number of encoder blocks.
        heads: Of each block's attention. They must divide `width`.
        hidden: The width of each block's MLP.
        head: The widths of the dense layers before the logits.
        layer_norm: Before attention and before each MLP. Intervals through it are very loose.
    """

    def __init__(
        self,
        patch: int = 7,
        width: int = 32,
        depth: int = 1,
        heads: int = 2,
        hidden: int = 64,
        head: Sequence[int] = (),
        layer_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        sides = self._shape[1:]
        if min(patch, width, heads, hidden) < 1 or width % heads or len(sides) != 2 or any(n % patch for n in sides):
            raise InputError(
                f"patch must divide the sides of an image of shape {self._shape}, and heads must divide width"
            )
        self._add(_Patches(self._shape, patch, width))
        for _ in range(depth):
            self._add(_Encoder(width, heads, hidden, layer_norm))
        self._add_dense(head)
