"""Assembles a graph from traced values."""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from certify.errors import UnsupportedError
from certify.graph.graph import Graph, Node, input_node
from certify.graph.ops import Gather, Op, Reshape, Scale
from certify.graph.values import Shape


class Value(NamedTuple):
    """A tensor that depends on the input: its node, and its shape in a run on one sample."""

    node: int
    size: Shape

    @property
    def shape(self) -> Shape:
        return sample_shape(self.size)


def sample_shape(size: Shape) -> Shape:
    """A traced tensor's shape without the batch dimension of 1, if it has kept one."""
    return (tuple(size[1:]) if len(size) > 1 and size[0] == 1 else tuple(size)) or (1,)


class Builder:
    def __init__(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        self.nodes = [input_node(shape)]
        self.device, self.dtype = device, dtype

    def constant(self, value: Any) -> Tensor:
        if isinstance(value, Value):
            raise UnsupportedError("with an operand that depends on the input, where a constant is needed")
        if isinstance(value, Tensor):
            return value.to(self.device, self.dtype, copy=True)  # the model may overwrite its own later
        return torch.tensor(value, device=self.device, dtype=self.dtype)

    def add(self, kind: type[Op], inputs: list[Value], size: Shape, **fields: Any) -> Value:
        """Append an operation. Its inputs are reshaped only now, so that a chain of views costs one node."""
        op = kind(in_shape=inputs[0].shape, shape=sample_shape(size), **fields)
        self.nodes.append(Node(op, tuple([self._shaped(value.node, op.in_shape) for value in inputs])))
        return Value(len(self.nodes) - 1, tuple(size))

    def _shaped(self, node: int, shape: Shape) -> int:
        if self.nodes[node].shape == shape:
            return node
        self.nodes.append(Node(Reshape(in_shape=self.nodes[node].shape, shape=shape), (node,)))
        return len(self.nodes) - 1

    def scale(self, x: Value, factor: Any = 1.0, shift: Any = None) -> Value:
        def aligned(value: Any) -> Tensor:
            constant = self.constant(value)
            return constant.reshape(constant.shape[-len(x.shape) :])

        return self.add(Scale, [x], x.size, weight=aligned(factor), bias=None if shift is None else aligned(shift))

    def numbers(self, x: Value) -> Tensor:
        """Positions counted from 1. Rearranging these shows where a function takes each output from."""
        return torch.arange(1, prod(x.size) + 1, dtype=torch.float64).view(x.size)

    def gather(self, x: Value, numbers: Tensor, fill: float = 0.0) -> Value:
        """Rearrange `x` as its `numbers` were; a 0 among them stands for `fill`."""
        size = tuple(numbers.shape)
        if torch.equal(numbers.flatten(), self.numbers(x).flatten()):
            return Value(x.node, size)
        index = numbers.reshape(sample_shape(size)).long().to(self.device) - 1
        weight = self.constant(index >= 0)
        bias = (1 - weight) * fill if fill else None
        return self.add(Gather, [x], size, index=index.clamp(min=0), weight=weight, bias=bias)

    def broadcast(self, x: Value, size: Shape) -> Value:
        return x if x.size == size else self.gather(x, self.numbers(x).expand(size))

    def finish(self, output: Value) -> Graph:
        """The graph of the flattened `output`, without the nodes that it does not depend on."""
        last = self._shaped(output.node, (prod(output.size),))
        used = {0, last}
        for i in range(last, 0, -1):
            if i in used:
                used.update(self.nodes[i].inputs)
        number = {old: new for new, old in enumerate(sorted(used))}
        return Graph(tuple(Node(self.nodes[i].op, tuple(number[j] for j in self.nodes[i].inputs)) for i in number))
