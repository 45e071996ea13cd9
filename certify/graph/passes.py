"""Rewrites of a graph that keep its function in real arithmetic, for training and Lipschitz bounds.

They round differently, so no bound on a float32 run may come from a rewritten graph alone.
"""

from collections import Counter
from dataclasses import replace

from torch import Tensor

from certlight.certify.graph.graph import Graph, Node
from certlight.certify.graph.ops import Conv, Dense, Op, Scale


def fused(layer: Op, then: Op) -> Op | None:
    """One operation for `layer` and `then` a factor and shift, such as batch norm, if one can hold both."""
    if not isinstance(then, Scale) or not isinstance(layer, Conv | Dense | Scale):
        return None
    if isinstance(layer, Scale):
        weight, no_bias = layer.weight * then.weight, layer.weight.new_zeros(())
    else:
        channels = (then.shape[0], *[1] * (len(then.shape) - 1))
        by_channel = all(t.numel() == 1 or t.shape == channels for t in then.tensors().values())
        if not by_channel or (isinstance(layer, Dense) and len(then.shape) > 1):
            return None
        weight = layer.weight * then.weight.view(-1, *[1] * (layer.weight.ndim - 1))
        no_bias = weight.new_zeros(channels)
    return replace(layer, weight=weight, bias=then.forward(no_bias if layer.bias is None else layer.bias))


def folded(graph: Graph) -> Graph:
    """Every factor and shift `fused` with the layer before, where it can be: the same bounds for far less work."""
    readers = Counter(source for node in graph.nodes for source in node.inputs)
    nodes, place = [graph.nodes[0]], {0: 0}
    for i, (op, inputs) in graph.steps():
        before = nodes[place[inputs[0]]]
        if readers[inputs[0]] == 1 and (both := fused(before.op, op)):
            place[i] = place[inputs[0]]
            nodes[place[i]] = Node(both, before.inputs)
        else:
            place[i] = len(nodes)
            nodes.append(Node(op, tuple(place[source] for source in inputs)))
    return Graph(tuple(nodes))


def after_factor(graph: Graph, factor: Tensor) -> Graph:
    """The graph of `factor` times the input."""
    shape = graph.nodes[0].shape
    rest = (Node(op, tuple(source + 1 for source in inputs)) for op, inputs in graph.nodes[1:])
    return Graph((graph.nodes[0], Node(Scale(in_shape=shape, shape=shape, weight=factor), (0,)), *rest))
