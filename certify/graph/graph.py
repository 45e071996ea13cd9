"""A network as a list of operations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from certify.graph.ops import Add, Affine, Op, Piecewise, Reshape
from certify.graph.values import Shape

T = TypeVar("T")


class Node(NamedTuple):
    op: Op
    inputs: tuple[int, ...]

    @property
    def shape(self) -> Shape:
        return self.op.shape


def input_node(shape: Shape) -> Node:
    return Node(Reshape(in_shape=shape, shape=shape), ())


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order of evaluation. The first stands for the input, and the last is the output."""

    nodes: tuple[Node, ...]

    def __post_init__(self) -> None:
        # Bounds and encodings tell these kinds apart, and would take any other for one of them.
        for op, inputs in self.nodes[1:]:
            if not (isinstance(op, Add) or (isinstance(op, Affine | Piecewise | Reshape) and len(inputs) == 1)):
                raise TypeError(f"{type(op).__name__} must be Affine or Piecewise, with one input")

    def __call__(self, x: Tensor) -> Tensor:
        last_use = {source: i for i, node in self.steps() for source in node.inputs}
        values = {0: x}
        for i, node in self.steps():
            values[i] = node.op.forward(*(values[source] for source in node.inputs))
            values = {source: value for source, value in values.items() if last_use.get(source) != i}
        return values[len(self.nodes) - 1]

    def steps(self) -> Iterator[tuple[int, Node]]:
        """The nodes after the input, with their numbers."""
        return enumerate(self.nodes[1:], start=1)

    def propagate(self, first: T, rule: Callable[[Node, list[T]], T]) -> list[T]:
        """A value for each node, from the values of its inputs."""
        values = [first]
        for node in self.nodes[1:]:
            values.append(rule(node, [values[source] for source in node.inputs]))
        return values

    @property
    def neurons(self) -> int:
        return sum(prod(node.shape) for node in self.nodes)

    def to(self, device: torch.device | str | None = None, dtype: torch.dtype | None = None) -> Graph:
        return Graph(tuple(Node(node.op.to(device, dtype), node.inputs) for node in self.nodes))

    def split_affine(self) -> tuple[Graph, Graph]:
        """The longest leading chain of affine operations that all later ones depend on alone, and the rest."""
        cut = 0
        for i, node in self.steps():
            if not isinstance(node.op, Affine | Reshape) or any(min(n.inputs) < i for n in self.nodes[i + 1 :]):
                break
            cut = i
        rest = (Node(node.op, tuple(source - cut for source in node.inputs)) for node in self.nodes[cut + 1 :])
        return Graph(self.nodes[: cut + 1]), Graph((input_node(self.nodes[cut].shape), *rest))
