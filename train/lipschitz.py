"""A network that is 1-Lipschitz in ℓ2 up to its last layer, and the loss that widens its margins.

Neither is trusted: the certificate comes from `certify.Lipschitz`'s own bound on the final weights.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from deel.torchlip import SpectralConv2d, SpectralLinear
from torch import Tensor, nn

from certlight.certify.errors import InputError
from certlight.train.networks import Network
from certlight.train.objectives import Objective
from certlight.train.schedules import Ramp, no_less_than
from certlight.train.step import Step, not_negative


class MaxMin(nn.Module):
    """Sorts each channel of the first half with its partner in the second. Unlike ReLU, it keeps a gradient's norm."""

    def forward(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, 1)
        if self.training:  # the same up to rounding, with a far cheaper gradient
            excess = (a - b).relu()
            return torch.cat([b + excess, a - excess], 1)
        return torch.cat([torch.maximum(a, b), torch.minimum(a, b)], 1)


class Bounded(Network):
    """The base of the networks that are built to be 1-Lipschitz between their normalisation and their last layer.

    `widths` are those of the layers that MaxMin follows.
    """

    def __init__(self, widths: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if any(width < 2 or width % 2 for width in widths):
            raise InputError(f"MaxMin sorts pairs, so channels and hidden must be even; got {list(widths)}")
        self._std = kwargs.get("std") or [1.0]

    def margin_constants(self, y: Tensor, scale: Tensor | float = 1.0) -> Tensor:
        """At [i, t], the Lipschitz constant that logit y[i] minus logit t has by construction.

        Distances between inputs are in units of `scale`, which has a factor for each input or each channel.
        """
        rows = self.layers[-1].get_parameter("weight").float()
        if len(y) < len(rows):
            return self._input_gain(scale) * _distances(rows[y], rows)
        return self._input_gain(scale) * _distances(rows, rows)[y]

    def _input_gain(self, scale: Tensor | float) -> Tensor | float:
        """The most that a distance grows from those units to the normalised input."""
        if not isinstance(scale, Tensor):
            return scale / min(self._std)
        by_channel = (-1, *[1] * (len(self._input_shape) - 1))
        return (scale / scale.new_tensor(self._std).view(by_channel)).max()


def _distances(a: Tensor, b: Tensor) -> Tensor:
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")


class LipschitzNet(Bounded):
    """Convolutions and dense layers of norm at most 1, each followed by MaxMin, and then a free dense layer.

    Args:
        hidden: The width of each hidden dense layer, which must be even. Their weights are orthogonal.
        channels: The number of output channels of each convolution, which must be even.
        kernels: The kernel size of each convolution. A kernel that exceeds its stride is scaled down for the overlap.
        strides: The stride of each convolution.
    """

    def __init__(
        self,
        hidden: Sequence[int] = (256, 256, 256, 256),
        channels: Sequence[int] = (),
        kernels: Sequence[int] = (),
        strides: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__([*channels, *hidden], **kwargs)
        if not len(channels) == len(kernels) == len(strides) or min((*kernels, *strides), default=1) < 1:
            raise InputError("channels, kernels and strides need one positive number for each convolution")
        for width, kernel, stride in zip(channels, kernels, strides, strict=True):
            self._add(SpectralConv2d(self._width, width, kernel, stride, padding=(kernel - 1) // 2))
            self._add(MaxMin())
        self._add(nn.Flatten())
        for width in hidden:
            self._add(SpectralLinear(self._width, width))
            self._add(MaxMin())
        self._add(nn.Linear(self._width, self.classes))


class Margin(Objective):
    """A smooth hinge on how far the certified ℓ2 radius falls short of `eps`, for a Lipschitz network.

    With rₜ the radius against class t, the loss is T · ln(1 + Σ exp((eps − rₜ) / T)).

    Args:
        eps: The ℓ2 radius to train for, in the inputs' units, times any `eps_scale`.
        temperature: T, the width of the hinge's bend, in the same units.
        weight: Its factor in the loss.
        cap: The most that one sample adds, in the same units. The loss L becomes cap · (1 − exp(−L / cap)), so that
            samples which are far from a certificate stop pulling at the others.
        ramp: The epochs between which the cap sets in. A cap from the first step on would give up whole classes.
    """

    def __init__(
        self,
        eps: float,
        temperature: float = 0.1,
        weight: float = 1.0,
        cap: float | None = None,
        ramp: Sequence[float] = (1, 5),
    ) -> None:
        super().__init__(weight)
        if not 0 < temperature < math.inf:
            raise InputError(f"temperature must be a positive number, such as 0.1; got {temperature}")
        if cap is not None and not 0 < cap < math.inf:
            raise InputError(f"cap must be a positive number, such as 0.5; got {cap}")
        self.eps = not_negative("eps", eps)
        self.temperature = temperature
        self.cap = cap
        self.ramp = Ramp(ramp)

    def initialise(self, network: nn.Module) -> None:
        if not isinstance(network, Bounded):
            raise InputError(
                f"Margin needs a network with a known Lipschitz constant, which {type(network).__name__} lacks; "
                "use certlight.LipschitzNet or certlight.OrthogonalNet"
            )

    def loss(self, step: Step) -> Tensor:
        self.initialise(step.network)  # a training loop of the user's own may not have called it
        assert isinstance(step.network, Bounded)
        logits = step.forward(step.x).float()
        label = step.y[:, None]
        margins = logits.gather(1, label) - logits
        radii = margins / step.network.margin_constants(step.y, step.scale).clamp(min=1e-12)
        shortfall = (self.eps - radii).scatter(1, label, 0)
        # With 0 at the label, the cross-entropy is ln(1 + Σ exp(shortfall / T)).
        losses = self.temperature * F.cross_entropy(shortfall / self.temperature, step.y, reduction="none")
        if self.cap is None:
            return losses.mean()
        inverse_cap = no_less_than(self.ramp(step.epoch) / self.cap, 1e-12)  # which is as good as no cap
        return (-torch.expm1(-inverse_cap * losses) / inverse_cap).mean()
