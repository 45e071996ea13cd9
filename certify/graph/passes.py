"""Rewrites of a graph that keep its function in real arithmetic, for training, Lipschitz bounds and smoothing.

They round differently, so no bound on a float32 run may come from a rewritten graph alone.
"""

from collections import Counter
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.certify.graph.graph import Graph, Node
from certlight.certify.graph.ops import Affine, Conv, Dense, MaxPool, Op, ReLU, Reshape, Scale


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


def split_affine(graph: Graph) -> tuple[Graph, Graph]:
    """The longest leading chain of affine operations that all later ones depend on alone, and the rest."""
    cut = 0
    for i, (op, inputs) in graph.steps():
        if not op.affine or len(inputs) > 1 or any(min(node.inputs) < i for node in graph.nodes[i + 1 :]):
            break
        cut = i
    return Graph(graph.nodes[: cut + 1]), graph.after(cut)


def linear_part(graph: Graph) -> Graph:
    """An affine graph without its biases. This one changes the function."""
    ops = (replace(op, bias=None) if isinstance(op, Affine) else op for op, _ in graph.nodes)
    return Graph(tuple(Node(op, node.inputs) for op, node in zip(ops, graph.nodes, strict=True)))


@dataclass(frozen=True, eq=False, kw_only=True)
class _InPlaceReLU(ReLU):
    def forward(self, *x: Tensor) -> Tensor:
        return F.leaky_relu_(x[0], self.slope) if self.slope else x[0].relu_()


def _flattens_an_image(op: Op) -> bool:
    return isinstance(op, Reshape) and (len(op.in_shape), len(op.shape)) == (3, 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class _FlattenByPixel(Reshape):
    """Flattens channels-last images in the order of their memory, and so without a copy."""

    def forward(self, *x: Tensor) -> Tensor:
        return x[0].permute(0, 2, 3, 1).flatten(1)


def streamlined(graph: Graph) -> Graph:
    """The same function, for channels-last inputs that it may overwrite."""
    nodes = list(graph.nodes)
    uses = Counter(source for node in nodes for source in node.inputs)
    for i in range(1, len(nodes)):
        (op, inputs), source = nodes[i], nodes[i].inputs[0]
        before, earlier = nodes[source]
        if isinstance(op, Conv):
            nodes[i] = Node(replace(op, weight=op.weight.contiguous(memory_format=torch.channels_last)), inputs)
        elif uses[source] > 1 or not source:
            continue
        elif isinstance(op, MaxPool) and isinstance(before, ReLU):  # they commute, and pooling leaves less to do
            nodes[source] = Node(op, earlier)
            nodes[i] = Node(replace(before, in_shape=op.shape, shape=op.shape), inputs)
        elif isinstance(op, Dense) and _flattens_an_image(before):
            flatten = _FlattenByPixel(in_shape=before.in_shape, shape=before.shape)
            nodes[source] = Node(flatten, earlier)
            nodes[i] = Node(replace(op, weight=flatten.forward(op.weight.reshape(-1, *before.in_shape))), inputs)
    for i, (op, inputs) in enumerate(nodes):
        if not isinstance(op, ReLU) or uses[source := inputs[0]] > 1:
            continue
        if not (source and isinstance(nodes[source].op, Reshape)):  # which may be a view of a tensor needed later
            nodes[i] = Node(_InPlaceReLU(in_shape=op.in_shape, shape=op.shape, slope=op.slope), inputs)
    return Graph(tuple(nodes))
