"""Interval bound propagation (IBP)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.certify.bounds.rounding import Rounding
from certlight.certify.graph import TINY
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.values import Interval


def interval_bounds(graph: Graph, box: Interval) -> list[Interval]:
    """Bounds on every node's values for inputs in `box`."""
    return graph.propagate(box, lambda node, inputs: node.op.interval(*inputs))


def margin_matrix(y: Tensor, like: Tensor) -> Tensor:
    """For logits `like`, the rows that give h_y − h_t for each class t."""
    eye = torch.eye(like.shape[-1], device=like.device, dtype=like.dtype)
    return F.embedding(y, eye)[:, None] - eye


def interval_minimum(graph: Graph, bounds: list[Interval], rows: Tensor, rounding: Rounding | None = None) -> Tensor:
    """Lower bounds on `rows` (samples, rows, outputs) times the outputs."""
    op, inputs = graph.nodes[-1]
    least = op.least(rows, [bounds[source] for source in inputs], bounds[-1])
    return least - (rows.abs() @ rounding.errors[-1][..., None])[..., 0] - TINY if rounding else least


def interval_margins(graph: Graph, bounds: list[Interval], y: Tensor) -> Tensor:
    """Lower bounds on h_y − h_t for each class t."""
    return interval_minimum(graph, bounds, margin_matrix(y, bounds[-1].lower))
