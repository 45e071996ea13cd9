"""Projected gradient descent on margins. What it finds is only a candidate, for the original model to confirm."""

from collections.abc import Callable

import torch
from torch import Tensor

from certify.graph.values import Interval


def descend(margin: Callable[[Tensor], Tensor], box: Interval, start: Tensor, steps: int) -> Tensor:
    """For each row of `start`, the point of its box with the least `margin` that was met on the way down."""
    x, width = start, box.upper - box.lower
    best, least = start, start.new_full((len(start),), torch.inf)
    momentum = torch.zeros_like(start)
    for step in range(steps + 1):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            value = margin(x)
            (gradient,) = torch.autograd.grad(value.sum(), x)
        better = value < least
        best, least = torch.where(better.view(-1, *[1] * (x.dim() - 1)), x, best), torch.where(better, value, least)
        # Steps shrink from half of the box to a hundredth of it.
        momentum.lerp_(gradient, 0.5)
        x = torch.addcmul(x, momentum.sign(), width, value=-0.5 * 0.02 ** (step / steps)).clamp_(*box)
    return best.detach()
