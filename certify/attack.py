"""Projected gradient descent on margins. What it finds is only a candidate, for the original model to confirm."""

from collections.abc import Callable

import torch
from torch import Tensor

from certify.bounds.ball import Ball
from certify.graph.values import Form, Interval


def descend(
    margin: Callable[[Tensor], Tensor],
    box: Interval,
    start: Tensor,
    steps: int,
    first: float = 0.5,
    ball: Ball | None = None,
) -> Tensor:
    """For each row of `start`, the point of its box with the least `margin` that was met on the way down.

    Steps shrink from the part `first` of the box's width to a hundredth of it. In a `ball` they are Frank–Wolfe steps.
    """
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
        momentum.lerp_(gradient, 0.5)
        size = first * (0.01 / first) ** (step / steps)
        if ball:
            x = torch.lerp(x, ball.minimiser(Form(momentum, tuple(x.shape[1:])), box), min(1.0, 2 * size))
        else:
            x = torch.addcmul(x, momentum.sign(), width, value=-size).clamp_(*box)
    return best.detach()
