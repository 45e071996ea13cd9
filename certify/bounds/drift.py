"""How far a float32 run can drift from real arithmetic, at given inputs."""

from collections.abc import Iterable

import torch.nn.functional as F
from torch import Tensor

from certlight.certify.bounds.crown import Crown
from certlight.certify.bounds.rounding import Rounding, rounded_bounds
from certlight.certify.devices import chunk_elements
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.values import Form, Interval


def at_points(graph: Graph, x: Tensor) -> Crown:
    """Bounds at the inputs `x` that are right to first order: they take no ReLU to be switched by rounding."""
    return _with_errors(graph, _values(graph, x), range(1, len(graph.nodes)))


def _values(graph: Graph, x: Tensor) -> list[Interval]:
    return [Interval(value, value) for value in graph.propagate(x, lambda node, inputs: node.op.forward(*inputs))]


def _with_errors(graph: Graph, values: list[Interval], nodes: Iterable[int]) -> Crown:
    rounding = Rounding.of(graph, values[0], "float32")
    for i in nodes:
        op, inputs = graph.nodes[i]
        rounding.renew(i, op, [values[j] for j in inputs], values[i])
    return Crown(graph, values, rounding=rounding)


def least(crown: Crown, rows: Tensor, owner: Tensor) -> Tensor:
    """A lower bound on each of `rows` times the outputs of its `owner`."""
    last, shape = crown.graph.last, crown.graph.nodes[-1].shape
    return crown.minima(last, len(rows), lambda part: Form(rows[part], shape, owner[part]))


def beyond_rounding(graph: Graph, x: Tensor, outputs: Tensor) -> float | None:
    """The largest distance of `outputs` from the graph's at `x`, among those that no float32 run could give.

    The proved bound is dear, so it is asked only about outputs that two smaller allowances leave unexplained.
    """
    size = max(1, 8 * chunk_elements(x.device) // graph.neurons)
    distances = (_beyond_rounding(graph, *some) for some in zip(x.split(size), outputs.split(size), strict=True))
    return next((distance for distance in distances if distance is not None), None)


def _beyond_rounding(graph: Graph, x: Tensor, outputs: Tensor) -> float | None:
    values = _values(graph, x)
    difference, computed = values[-1].lower - outputs, range(1, len(graph.nodes))
    last_layer = _with_errors(graph, values, computed[-1:])
    assert last_layer.rounding
    if (difference.abs() <= last_layer.rounding.errors[-1]).all():
        return None
    first_order = _with_errors(graph, values, computed)
    assert first_order.rounding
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
