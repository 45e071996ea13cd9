"""Batch norm's statistics, with gradients, for the bounds that training uses."""

from typing import Any

import torch
from torch import Tensor, nn


def batch_statistics(x: Tensor, norm: nn.Module) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance. For a synchronised `norm` they are those of all ranks' batches together."""
    if torch.compiler.is_compiling():  # the compiler fuses the gradient's passes by itself
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    else:
        mean, variance = _Moments.apply(x)
    if not (isinstance(norm, nn.SyncBatchNorm) and torch.distributed.is_initialized()):
        return mean, variance

    def mean_over_ranks(values: Tensor) -> Tensor:
        """Weighted by the size of each rank's batch, which travels as a last element."""
        weighted = x[:, 0].numel() * torch.cat([values, values.new_ones(1)])
        totals = _SumOverRanks.apply(weighted, norm.process_group)
        return totals[:-1] / totals[-1]

    common_mean = mean_over_ranks(mean)
    return common_mean, mean_over_ranks(variance + (mean - common_mean).square())


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance, with a gradient that takes one pass and keeps the input's memory layout.

    Autograd's own gradient would take six passes, and leave channels-last.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        count = x[:, 0].numel()
        mean = x.new_zeros(x.shape[1])
        variance = x.new_zeros(x.shape[1])
        # With momentum 1, batch norm writes this batch's statistics into the running ones. Every kind of device has a
        # kernel for that, and on a CPU it is several times faster than `var_mean`.
        torch.native_batch_norm(x, None, None, mean, variance, training=True, momentum=1.0, eps=1e-5)
        ctx.save_for_backward(x, mean)
        if count == 1:
            return mean, torch.zeros_like(mean)
        return mean, variance * ((count - 1) / count)  # a running variance has Bessel's correction

    @staticmethod
    def backward(ctx: Any, mean_gradient: Tensor, variance_gradient: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        count = x[:, 0].numel()
        by_channel = (-1, *[1] * (x.ndim - 2))
        slope = 2 * variance_gradient / count
        offset = mean_gradient / count - slope * mean
        return (x * slope.view(by_channel)).add_(offset.view(by_channel))


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = own.clone()
        torch.distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, ctx.group), None
