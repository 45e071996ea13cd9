"""Interval bound propagation (IBP)."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from certlight.certify.bounds.rounding import Rounding
from certlight.certify.graph import TINY
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.ops import Op
from certlight.certify.graph.ops.affine import margin_rows
from certlight.certify.graph.values import Interval


def precision_for(op: Op, like: Tensor) -> AbstractContextManager[object]:
    """Training may run under autocast, which only affine operations follow. The others' rules need one type."""
    if op.affine or not torch.is_autocast_enabled(like.device.type):
        return nullcontext()
    return torch.autocast(like.device.type, enabled=False)


def interval_of(op: Op, inputs: list[Interval]) -> Interval:
    with precision_for(op, inputs[0].lower):
        return op.interval(*inputs)


def interval_bounds(graph: Graph, box: Interval) -> list[Interval]:
    """Bounds on every node's values for inputs in `box`."""
    return graph.propagate(box, lambda node, inputs: interval_of(node.op, inputs))


def margins_of(logits: Tensor, y: Tensor) -> Tensor:
    """h_y − h_t for each class t."""
    return logits.gather(1, y[:, None]) - logits


def interval_minimum(graph: Graph, bounds: list[Interval], rows: Tensor, rounding: Rounding | None = None) -> Tensor:
    """Lower bounds on `rows` (samples, rows, outputs) times the outputs."""
    op, inputs = graph.nodes[-1]
    least = op.least(rows, [bounds[source] for source in inputs], bounds[-1])
    return least - (rows.abs() @ rounding.errors[-1][..., None])[..., 0] - TINY if rounding else least


def interval_margins(graph: Graph, bounds: list[Interval], y: Tensor) -> Tensor:
    """Lower bounds on h_y − h_t for each class t."""
    op, inputs = graph.nodes[-1]
    lower, upper = bounds[-1]
    if (rows := margin_rows(op, y)) is None:
        return (lower.gather(1, y[:, None]) - upper).scatter(1, y[:, None], 0)
    radius = (bounds[inputs[0]].upper - bounds[inputs[0]].lower) / 2
    return margins_of((lower + upper) / 2, y) - (rows.abs() @ radius[..., None])[..., 0]
