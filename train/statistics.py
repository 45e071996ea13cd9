"""Batch norm's statistics, with gradients, for the bounds that training uses."""

from typing import Any

import torch
from torch import Tensor, nn


def batch_statistics(x: Tensor, norm: nn.Module) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance. For a synchronised `norm` they are those of all ranks' batches together."""
    mean, variance = _Moments.apply(x)
    if not (isinstance(norm, nn.SyncBatchNorm) and torch.distributed.is_initialized()):
        return mean, variance

    def over_ranks(values: Tensor) -> Tensor:
        own = x[:, 0].numel() * torch.cat([values, values.new_ones(1)])
        totals = _SumOverRanks.apply(own, norm.process_group)
        return totals[:-1] / totals[-1]

    common_mean = over_ranks(mean)
    return common_mean, over_ranks(variance + (mean - common_mean).square())


class _Moments(torch.autograd.Function):
    """The gradient takes one pass here, in the input's layout. Autograd's takes six, and leaves channels-last."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(x, None, None, 0)
        ctx.save_for_backward(x, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        count, by_channel = x[:, 0].numel(), (-1, *[1] * (x.ndim - 2))
        slope = 2 * of_variance / count
        return (x * slope.view(by_channel)).add_((of_mean / count - slope * mean).view(by_channel))


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, own.clone()
        torch.distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, ctx.group), None
