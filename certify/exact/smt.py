"""The stage that asks z3, which computes in exact rationals, about one sample's targets."""

from dataclasses import replace
from math import inf, prod

import torch
from torch import Tensor

from certify.bounds import TINY
from certify.errors import UnsupportedError
from certify.exact.milp import Job, Part
from certify.exact.pool import Pool
from certify.exact.problem import Problem
from certify.exact.program import Formula, Layer, Solution
from certify.exact.stages import Stages
from certify.graph.graph import Graph, Node
from certify.graph.ops import Affine, Conv, Dense, Piecewise

MAX_PRODUCTS = 100_000


def check_size(graph: Graph) -> None:
    products = sum(
        prod(op.shape) * (op.weight[0].numel() if isinstance(op, Dense | Conv) else 1) for op, _ in graph.nodes
    )
    if products > MAX_PRODUCTS:
        raise UnsupportedError(
            f"a forward pass takes {products:,} products, but smt takes at most {MAX_PRODUCTS:,}; use the method exact"
        )


def _layer(node: Node) -> Layer:
    op, size = node.op, prod(node.shape)
    if isinstance(op, Piecewise):
        return Layer(node.inputs, choices=op.choices())
    if not isinstance(op, Affine):
        return Layer(node.inputs)
    bias = [0.0] * size if op.bias is None else op.bias.expand(op.shape).flatten().tolist()
    sums: list[tuple[float, list[tuple[int, float]]]] = [(constant, []) for constant in bias]
    for row, column, value in zip(*(t.flatten().tolist() for t in torch.broadcast_tensors(*op.entries())), strict=True):
        sums[row][1].append((column, value))
    return Layer(node.inputs, sums=sums)


def layers_of(graph: Graph) -> list[Layer]:
    return [_layer(node) for node in graph.nodes[1:]]


def _room(graph: Graph, problem: Problem) -> Tensor:
    """How far rounding can move each term of each target. The networks are small, so errors go through |W|."""
    drifts = problem.rounding.errors[:1]
    for i, (op, inputs) in graph.steps():
        lower, upper = problem.bounds[i]
        drift = op.spread(*(drifts[j] for j in inputs))
        drifts.append(torch.minimum(drift, upper - lower) * (1 + problem.rounding.own) + problem.rounding.errors[i])
    return problem.specification.rows[0].abs() @ drifts[-1][0] + 4 * TINY


class SmtJob(Job):
    """Asks in exact rationals whether the margin can fall to the room that the problem's rounding errors need."""

    def __init__(
        self, problem: Problem, parts: list[Part], pool: Pool, deadline: float, graph: Graph, layers: list[Layer]
    ) -> None:
        super().__init__(problem, parts, pool, deadline)
        self._layers, self._room = layers, _room(graph, problem)

    def _solve(self, part: Part) -> Solution:
        rows, constants = (terms[0, part.target] for terms in self.problem.specification)
        constants = (constants - self._room[part.target]).nextafter(constants.new_tensor(-inf))
        terms = [
            (constant, list(enumerate(row))) for row, constant in zip(rows.tolist(), constants.tolist(), strict=True)
        ]
        lower, upper = (bound.flatten().tolist() for bound in self.problem.box)
        solution = self._pool.solve(Formula(lower, upper, self._layers, terms), self._overdue)
        return replace(solution, bound=2 * TINY) if solution.bound == 0 else solution  # the room holds that much more

    def finish(self, stages: Stages) -> str | None:
        failure = super().finish(stages)
        return failure or "the margin comes within rounding of zero, but the model itself keeps its label there"
