"""How far a float32 run can drift from real arithmetic, at given inputs."""

import torch.nn.functional as F
from torch import Tensor

from certlight.certify.bounds.crown import Crown
from certlight.certify.bounds.rounding import Rounding, rounded_bounds
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.values import Form, Interval


def at_points(graph: Graph, x: Tensor) -> Crown:
    """Bounds at the inputs `x` that are right to first order: they take no ReLU to be switched by rounding."""
    values = graph.propagate(x, lambda node, inputs: node.op.forward(*inputs))
    bounds = [Interval(value, value) for value in values]
    rounding = Rounding.of(graph, bounds[0], "float32")
    for i, (op, inputs) in graph.steps():
        rounding.interval(i, op, [bounds[j] for j in inputs])
    return Crown(graph, bounds, rounding=rounding)


def least(crown: Crown, rows: Tensor, owner: Tensor) -> Tensor:
    """A lower bound on each of `rows` times the outputs of its `owner`."""
    last, shape = crown.graph.last, crown.graph.nodes[-1].shape
    return crown.minima(last, len(rows), lambda part: Form(rows[part], shape, owner[part]))


def beyond_rounding(graph: Graph, x: Tensor, outputs: Tensor) -> float | None:
    """The largest distance of `outputs` from the graph's at `x`, among those that no float32 run could give.

    The proved bound is dear, so it is asked only about outputs that two smaller allowances leave unexplained.
    """
    first_order = at_points(graph, x)
    assert first_order.rounding
    difference = first_order.bounds[-1].lower - outputs
    # An overflow explains any output, and forbids every certificate by itself.
    explained = (difference.abs() <= first_order.rounding.errors[-1]) | first_order.rounding.overflows()[:, None]
    owner, output = (~explained).nonzero().unbind(1)
    rows = F.one_hot(output, outputs.shape[1]) * difference[owner, output, None].sign()
    seen = (rows * outputs[owner]).sum(1)
    doubtful = ~(seen >= least(first_order, rows, owner))
    for sample in owner[doubtful].unique()[:, None]:
        bounds, rounding = rounded_bounds(graph, Interval(x[sample], x[sample]), "float32")
        proved, own = Crown(graph, bounds, rounding=rounding), doubtful & (owner == sample)
        proved.tighten()
        if (wrong := ~(seen[own] >= least(proved, rows[own], owner[own] - sample))).any():
            return float(difference[sample, output[own][wrong]].abs().max())
    return None
