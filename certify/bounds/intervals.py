"""Interval bound propagation (IBP)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from certify.bounds import TINY
from certify.bounds.rounding import Rounding
from certify.graph.graph import Graph
from certify.graph.ops import Dense
from certify.graph.values import Interval


def interval_bounds(graph: Graph, box: Interval) -> list[Interval]:
    """Bounds on every node's values for inputs in `box`."""
    return graph.propagate(box, lambda node, inputs: node.op.interval(*inputs))


def margin_matrix(y: Tensor, like: Tensor) -> Tensor:
    """For logits `like`, the rows that give h_y − h_t for each class t."""
    eye = torch.eye(like.shape[-1], device=like.device, dtype=like.dtype)
    return F.embedding(y, eye)[:, None] - eye


def interval_minimum(graph: Graph, bounds: list[Interval], rows: Tensor, rounding: Rounding | None = None) -> Tensor:
    """Lower bounds on `rows` (samples, rows, outputs) times the outputs. A last dense layer is folded in first."""
    last, box, constant = graph.nodes[-1], bounds[-1], rows.new_zeros(())
    if rounding:
        error = rounding.errors[-1] if isinstance(last.op, Dense) else rounding.own * box.magnitude
        constant = -(rows.abs() @ error[..., None])[..., 0] - TINY
    if isinstance(last.op, Dense):
        if last.op.bias is not None:
            constant = constant + rows @ last.op.bias
        rows, box = rows @ last.op.weight, bounds[last.inputs[0]]
    return (rows.clamp(min=0) @ box.lower[..., None] + rows.clamp(max=0) @ box.upper[..., None])[..., 0] + constant


def interval_margins(graph: Graph, bounds: list[Interval], y: Tensor) -> Tensor:
    """Lower bounds on h_y − h_t for each class t."""
    return interval_minimum(graph, bounds, margin_matrix(y, bounds[-1].lower))
