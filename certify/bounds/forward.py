"""Bounds that are carried forward as linear functions of a few free inputs, at about one forward pass for each."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from certify.bounds.rounding import Rounding
from certify.graph.graph import Graph
from certify.graph.ops import Affine, MaxPool, Op, Piecewise, ReLU
from certify.graph.values import Interval


class _Tube(NamedTuple):
    """Values within `error` of centre + Σ slopes[k] · ξₖ, where each free input ξₖ spans [−1, 1]."""

    centre: Tensor
    slopes: Tensor  # (free inputs, samples, …)
    error: Tensor

    def interval(self) -> Interval:
        radius = self.slopes.abs().sum(0) + self.error
        return Interval(self.centre - radius, self.centre + radius)

    def widened(self, error: Tensor, own: float) -> "_Tube":
        """By a node's `error`, and by what float64 may lose of the tube's own numbers, here and in the next node."""
        size = self.centre.abs() + self.slopes.abs().sum(0) + self.error
        return self._replace(error=self.error + error + own * size)


def tighten_forward(graph: Graph, bounds: list[Interval], rounding: Rounding) -> None:
    """Shrink `bounds` in place, to what the first of them, the input's box, allows."""
    lower, upper = bounds[0]
    radius = ((upper - lower) / 2).flatten(1)
    widths, free = radius.topk(max(1, int((radius > 0).sum(1).max())))
    slopes = radius.new_zeros(free.shape[1], *radius.shape).scatter_(2, free.T[..., None], widths.T[..., None])
    box = _Tube((lower + upper) / 2, slopes.view(-1, *lower.shape), torch.zeros_like(lower))
    tubes = [box.widened(rounding.errors[0], rounding.own)]
    for i, (op, inputs) in graph.steps():
        bounds[i] = bounds[i].intersect(rounding.interval(i, op, [bounds[j] for j in inputs]))
        tube = _through(op, [tubes[j] for j in inputs], bounds[inputs[0]], bounds[i])
        tubes.append(tube.widened(rounding.errors[i], rounding.own))
        bounds[i] = bounds[i].intersect(tubes[i].interval())


def _through(op: Op, tubes: list[_Tube], before: Interval, after: Interval) -> _Tube:
    centre, slopes, error = tubes[0]
    if isinstance(op, Affine):
        slopes = op.apply(slopes.flatten(0, 1), op.weight).unflatten(0, slopes.shape[:2])
        return _Tube(op.forward(centre), slopes, op.spread(error))
    if isinstance(op, ReLU):  # it lies between its chord and the parallel through 0
        _, chord, intercept = op.relax(before)
        factor, gap = op.slope + (1 - op.slope) * chord, (1 - op.slope) * intercept / 2
        return _Tube(factor * centre + gap, factor * slopes, factor * error + gap)
    if isinstance(op, MaxPool):
        return _pooled(op, tubes[0])
    if isinstance(op, Piecewise):
        flat = slopes.new_zeros(len(slopes), *after.lower.shape)
        return _Tube((after.lower + after.upper) / 2, flat, (after.upper - after.lower) / 2)
    centres, each, errors = zip(*tubes, strict=True)  # a sum, or a reshape
    slopes = op.forward(*(part.flatten(0, 1) for part in each)).unflatten(0, slopes.shape[:2])
    return _Tube(op.forward(*centres), slopes, op.forward(*errors))


def _pooled(op: MaxPool, tube: _Tube) -> _Tube:
    """A window's maximum is the input with the largest centre, plus the most by which another can pass that one."""
    windows = op.windows.to(tube.centre.device)
    centre, slopes, error = (
        F.pad(part.flatten(-3), (0, 1), value=value)[..., windows]
        for part, value in zip(tube, (-torch.inf, 0.0, 0.0), strict=True)
    )
    first = centre.argmax(-1, keepdim=True)
    lead = _Tube(*(part.gather(-1, first.expand(*part.shape[:-1], 1)) for part in (centre, slopes, error)))
    ahead = _Tube(centre - lead.centre, slopes - lead.slopes, error + lead.error).interval().upper
    gap = ahead.scatter(-1, first, 0).amax(-1, keepdim=True) / 2
    parts = lead.centre + gap, lead.slopes, lead.error + gap
    return _Tube(*(part[..., 0].unflatten(-1, op.shape) for part in parts))
