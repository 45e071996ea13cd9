"""Upper bounds on the ℓ2 Lipschitz constants of a graph's nodes, outputs and margins."""

import math
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from certify.bounds.rounding import FLOAT32_ERROR, error_scale
from certify.graph.graph import Graph, Node
from certify.graph.ops import Add, Affine, Conv, Dense, Reshape, Scale
from certify.graph.values import Form, Interval
from certify.lipschitz.norms import SLACK, matrix_norm


class Constants:
    """The bounds for one graph, which must be in float64 and on `device`."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._graph = graph
        self._identity = torch.eye(graph.nodes[-1].shape[0], dtype=torch.float64, device=device)
        self._nodes = _node_constants(graph)

    def outputs(self) -> float:
        """The constant of all logits together."""
        return _or_infinite(sum(matrix_norm(rows) * constant for rows, constant in self._terms))

    def margins(self) -> Tensor:
        """The constant of h_y − h_t, at [y, t]."""
        total = torch.zeros_like(self._identity)
        for rows, constant in self._terms:
            total += SLACK * constant * torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist")
        return total.nan_to_num(math.inf, math.inf)

    def rounding(self) -> Tensor:
        """An estimate of how far float32 can move each logit, at any image with pixels in [0, 1]."""
        centre = self._identity.new_full((1, *self._graph.nodes[0].shape), 0.5)
        reach = math.sqrt(centre.numel()) / 2
        values = self._graph.propagate(centre, lambda node, inputs: node.op.forward(*inputs))
        bounds = [Interval(centre - 0.5, centre + 0.5)]
        for i, node in self._graph.steps():
            # Intervals alone grow exponentially with depth, even through orthogonal layers.
            ball = Interval(values[i] - self._nodes[i] * reach, values[i] + self._nodes[i] * reach)
            bounds.append(node.op.interval(*(bounds[j] for j in node.inputs)).intersect(ball))
        return (FLOAT32_ERROR * error_scale(self._graph, bounds)[0]).nan_to_num(math.inf, math.inf)

    @cached_property
    def _terms(self) -> list[tuple[Tensor, float]]:
        """The logits as a sum of matrices, each applied to the input or to a nonlinear node, with its constant.

        All the affine layers at the end are multiplied out, so the bounds of a linear model are exact.
        """
        nodes, terms = self._graph.nodes, []
        pending = {len(nodes) - 1: self._identity}
        while pending:
            i = max(pending)
            rows, (op, inputs) = pending.pop(i), nodes[i]
            if not inputs or not isinstance(op, Affine | Reshape | Add):
                terms.append((rows, self._nodes[i]))
                continue
            if isinstance(op, Affine):
                rows = op.transpose(Form(rows.reshape(-1, *op.shape), op.shape)).dense().coefficients.flatten(1)
            for source in inputs:
                pending[source] = pending[source] + rows if source in pending else rows
        return terms


def _node_constants(graph: Graph) -> list[float]:
    """Each node's constant as a function of the input: the product along each path, summed over the paths."""
    nodes, constants = list(graph.nodes), [1.0]
    for i, node in graph.steps():
        source = node.inputs[0]
        if isinstance(node.op, Scale) and (merged := _merged(nodes[source], node.op)):
            nodes[i] = merged
            if bool((node.op.weight == 1).all()):  # a mere shift
                constants.append(constants[source])
                continue
        op, inputs = nodes[i]
        constants.append(_or_infinite(SLACK * op.lipschitz() * sum(constants[j] for j in inputs)))
    return constants


def _merged(layer: Node, scale: Scale) -> Node | None:
    """`layer` with its rows times `scale`, if one layer can hold that. Batch norm's ‖DW‖ is far below ‖D‖‖W‖."""
    op, factor = layer.op, scale.weight.expand(scale.shape)
    if isinstance(op, Dense) and factor.dim() == 1:
        return Node(replace(op, weight=op.weight * factor[:, None]), layer.inputs)
    if isinstance(op, Conv) and bool((factor == factor[:, :1, :1]).all()):
        return Node(replace(op, weight=op.weight * factor[:, None, :1, :1]), layer.inputs)
    return None


def _or_infinite(value: float) -> float:
    return math.inf if math.isnan(value) else value
