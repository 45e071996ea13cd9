"""The stage that asks z3, which computes in exact rationals, about one sample's targets."""

from math import inf, prod

import numpy as np
import torch

from certify.bounds.rounding import FLOAT64_ERROR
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


class SmtJob(Job):
    """Asks only for the margin's sign, in real arithmetic. Its one tolerance is for constants such as 1/9."""

    def __init__(self, problem: Problem, parts: list[Part], pool: Pool, deadline: float, layers: list[Layer]) -> None:
        super().__init__(problem, parts, pool, deadline)
        self._layers, self._room = layers, (4 * FLOAT64_ERROR * problem.scale[0] + 1e-300).tolist()

    def _solve(self, part: Part) -> Solution:
        rows, constants = (terms[0, part.target].tolist() for terms in self.problem.specification)
        room = self._room[part.target]
        terms = [(constant - room, list(enumerate(row))) for row, constant in zip(rows, constants, strict=True)]
        # x ± ε was rounded to the nearest float64, which may lie inside. The ends 0 and 1 are exact.
        lower, upper = self._box
        lower = np.where((lower == 0) | (lower == upper), lower, np.nextafter(lower, -inf))
        upper = np.where((upper == 1) | (lower == upper), upper, np.nextafter(upper, inf))
        return self._pool.solve(Formula(lower.tolist(), upper.tolist(), self._layers, terms), self._stopped)

    def finish(self, stages: Stages) -> str | None:
        failure = super().finish(stages)
        for part, future in zip(self._parts, self.futures, strict=True):
            if future.result().bound == 0:  # which here means: greater than the room
                self.problem.prove(0, part.target, self.problem.lower.new_tensor(self._room[part.target]))
                self.problem.tolerance[0, part.target] = self._room[part.target] / 2
        return failure or "the margin reaches zero in exact arithmetic, but the model itself keeps its label there"
