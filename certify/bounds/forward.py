"""Bounds that are carried forward as linear functions of a few free inputs, at about one forward pass for each."""

import torch

from certlight.certify.bounds.rounding import Rounding
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.values import Interval, Tube


def tighten_forward(graph: Graph, bounds: list[Interval], rounding: Rounding) -> None:
    """Shrink `bounds` in place, to what the first of them, the input's box, allows."""
    lower, upper = bounds[0]
    radius = ((upper - lower) / 2).flatten(1)
    widths, free = radius.topk(max(1, int((radius > 0).sum(1).max())))
    slopes = radius.new_zeros(free.shape[1], *radius.shape).scatter_(2, free.T[..., None], widths.T[..., None])
    box = Tube((lower + upper) / 2, slopes.view(-1, *lower.shape), torch.zeros_like(lower))
    tubes = {0: box.widened(rounding.errors[0], rounding.own)}
    for i, (op, inputs) in graph.steps():
        before = [bounds[j] for j in inputs]
        bounds[i] = bounds[i].intersect(rounding.interval(i, op, before))
        tube = op.tube([tubes[j] for j in inputs], before, bounds[i]).widened(rounding.errors[i], rounding.own)
        bounds[i] = bounds[i].intersect(tube.interval())
        tubes = {j: each for j, each in tubes.items() if graph.last_use[j] > i} | {i: tube}
