"""Networks that take inputs as the data has them, such as pixels in [0, 1], and return logits.

Each takes `shape` (channels, height, width) and `classes`, which `fit` fills in from the data, and `mean` and `std`
for each channel, which make normalisation the first layer.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.certify.categories import OneHot
from certlight.certify.errors import InputError, first_line


class Normalize(nn.Module):
    """(x − mean) / std for each channel. As a network's first layer, it leaves ε in the data's units."""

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


class _InTargetUnits(Normalize):
    def forward(self, x: Tensor) -> Tensor:
        return x * self.std.flatten() + self.mean.flatten()


class PrunableReLU(nn.Module):
    """A ReLU whose units can be pruned. A unit's `state` is 0 for a ReLU, 1 for the identity and −1 for zero."""

    state: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("state", torch.zeros(tuple(shape), dtype=torch.int8))
        # These summarise `state` on the host, so that a forward pass never waits for the device.
        self._any_on = False
        self._any_fixed = False

    def fix(self, on: Tensor, off: Tensor) -> None:
        """Make the units in the mask `on` the identity, and those in `off` zero. Earlier pruning stays."""
        new_state = on.to(torch.int8) - off.to(torch.int8)
        self.state.copy_(torch.where(self.state == 0, new_state, self.state))
        self._refresh()

    def forward(self, x: Tensor) -> Tensor:
        if not self._any_fixed:
            return x.relu()
        rectified = (x * (self.state == 0).to(x.dtype)).relu()
        if not self._any_on:
            return rectified
        return rectified + x * (self.state > 0).to(x.dtype)

    def _refresh(self) -> None:
        self._any_on = bool((self.state > 0).any())
        self._any_fixed = bool(self.state.any())

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._refresh()


class Network(nn.Module):
    """Layers in a row, each sized from the output of those before it.

    Args:
        shape: The shape of one input; by default the data's, or MNIST's outside `fit`.
        classes: The number of logits; by default the data's, or 10 outside `fit`.
        mean: Subtracted from each channel.
        std: Divides each channel.
        categories: For each column of a table, its number of categories, or 0. A category becomes one-hot.
        target_mean: For a regression, added to each output, so that the last layer works with numbers near 0.
        target_std: Multiplies each output before that.
    """

    def __init__(
        self,
        shape: list[int] | None = None,
        classes: int | None = None,
        mean: list[float] | None = None,
        std: list[float] | None = None,
        categories: list[int] | None = None,
        target_mean: list[float] | None = None,
        target_std: list[float] | None = None,
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        self.classes = classes or 10
        self._input_shape = tuple(shape or (1, 28, 28))
        self._shape = self._input_shape  # of the output of the layers added so far
        if categories and self._shape != (len(categories),):
            raise InputError(f"categories needs one number for each input of a row, which has the shape {self._shape}")
        if mean or std:
            mean = mean or [0.0]
            std = std or [1.0]
            if len(mean) not in (1, self._width) or len(std) not in (1, self._width):
                raise InputError(f"mean and std need one number, or one for each of the {self._width} channel(s)")
            if categories:
                mean = [0.0 if size else mean[place % len(mean)] for place, size in enumerate(categories)]
                std = [1.0 if size else std[place % len(std)] for place, size in enumerate(categories)]
            self._add(Normalize(mean, std))
        if categories and any(categories):
            self._add(OneHot(categories))
        if target_mean or target_std:
            self.targets = _InTargetUnits(target_mean or [0.0], target_std or [1.0])

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.layers(x)
        return self.targets(outputs) if hasattr(self, "targets") else outputs

    @property
    def _width(self) -> int:
        """The number of channels, or of units, that the next layer gets."""
        return self._shape[0]

    def _add(self, layer: nn.Module) -> None:
        """Append a layer, and run it once to learn its output's shape."""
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
        """Append the head: hidden dense layers with ReLUs, and then the logits."""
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
    """A multilayer perceptron with ReLUs.

    Args:
        hidden: The width of each hidden layer.
    """

    def __init__(self, hidden: Sequence[int] = (64, 32), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._add_dense(hidden)


class CNN(Network):
    """Convolutions, then dense layers. By default the small CNN of Wong and Kolter, and of Xiao et al.

    Args:
        channels: The number of output channels of each convolution.
        kernels: The kernel size of each convolution.
        strides: The stride of each convolution.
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


class CNN5(CNN):
    """The 5-layer CNN with batch norm that CTRAIN trains, for about a fifth of `CNN7`'s work."""

    def __init__(self, **kwargs: Any) -> None:
        channels = (64, 64, 128)
        kernels = (3, 4, 4)
        strides = (1, 2, 2)
        super().__init__(channels, kernels, strides, hidden=(512,), batch_norm=True, **kwargs)


class CNN7(CNN):
    """The 7-layer CNN with batch norm of Shi et al. (2021)."""

    def __init__(self, **kwargs: Any) -> None:
        channels = (64, 64, 128, 128, 128)
        kernels = (3, 3, 3, 3, 3)
        strides = (1, 1, 2, 1, 1)
        super().__init__(channels, kernels, strides, hidden=(512,), batch_norm=True, **kwargs)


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
    """A ResNet's basic block."""

    def __init__(self, in_channels: int, channels: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_conv_and_norm(in_channels, channels, kernel=3, stride=stride),
            nn.ReLU(),
            *_conv_and_norm(channels, channels, kernel=3, stride=1),
        )
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.extend(_conv_and_norm(in_channels, channels, kernel=1, stride=stride))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.branch(x) + self.shortcut(x))


def _conv_and_norm(in_channels: int, channels: int, kernel: int, stride: int) -> tuple[nn.Module, nn.Module]:
    conv = nn.Conv2d(in_channels, channels, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv, nn.BatchNorm2d(channels)


class ResNet(Network):
    """The CIFAR ResNet of He et al. (2016).

    Args:
        depth: The number of layers, which is 6n + 2, such as 20 or 110.
    """

    def __init__(self, depth: int = 20, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if depth < 8 or depth % 6 != 2:
            raise InputError(f"a ResNet's depth is 6n + 2, such as 20 or 110; got {depth}")
        self._add(nn.Sequential(*_conv_and_norm(self._width, 16, kernel=3, stride=1), nn.ReLU()))
        for width in (16, 32, 64):
            for _ in range(depth // 6):
                stride = 1 if width == self._width else 2
                self._add(_Block(self._width, width, stride))
        self._add(nn.AdaptiveAvgPool2d(1))
        self._add_dense([])


class _Patches(nn.Module):
    """Patch embedding: one token for each patch, plus a learnt position."""

    def __init__(self, shape: Sequence[int], patch: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(shape[0], width, patch, patch)
        tokens = (shape[1] // patch) * (shape[2] // patch)
        self.position = nn.Parameter(0.1 * torch.randn(tokens, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.embed(x).flatten(2).transpose(1, 2) + self.position


class _Encoder(nn.Module):
    """A pre-norm transformer block."""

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
        width: The size of a token's embedding.
        depth: The number of encoder blocks.
        heads: The number of attention heads, which must divide `width`.
        hidden: The width of each block's MLP.
        head: The widths of the dense layers before the logits.
        layer_norm: Whether layer norm precedes each attention and each MLP. Intervals through it are very loose.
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
        positive = min(patch, width, heads, hidden) >= 1
        if not positive or width % heads or len(sides) != 2 or any(side % patch for side in sides):
            raise InputError(
                f"patch must divide the sides of an image of shape {self._shape}, and heads must divide width"
            )
        self._add(_Patches(self._shape, patch, width))
        for _ in range(depth):
            self._add(_Encoder(width, heads, hidden, layer_norm))
        self._add_dense(head)
