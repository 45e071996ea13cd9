"""The compact encoding of one sample: variables for inputs and unstable ReLUs, and all else substituted away.

Each node is first written in terms of its own inputs. The rows that a program needs are then substituted backward, as
in CROWN, and like there each neuron's rounding error is charged by its coefficient.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from scipy import sparse

from certify.bounds import TINY
from certify.exact.problem import Problem
from certify.exact.program import TooLargeError
from certify.graph.graph import Graph, Node
from certify.graph.ops import Affine, Conv, Dense, Piecewise
from certify.graph.values import Interval

# One row a neuron, over the columns (1, inputs…, ReLU outputs…) and then those of the nodes' neurons, node by node.
# Every variable is scaled to span [0, 1].
Expressions: TypeAlias = Any

MAX_ENTRIES = 50_000_000
_OUTWARD = 1 + 2.0**-50  # for a difference that float64 may have rounded toward zero


def _one_each(rows: np.ndarray, columns: Any, values: np.ndarray, shape: tuple[int, int]) -> Expressions:
    return sparse.csr_array((values, (rows, np.broadcast_to(columns, rows.shape))), shape=shape)


def _placed(matrix: Expressions, first_column: int, columns: int) -> Expressions:
    return sparse.csr_array((matrix.data, matrix.indices + first_column, matrix.indptr), (matrix.shape[0], columns))


class Unstable(NamedTuple):
    """ReLUs with variables of their own. Each one's input is within its `errors` of its row of `preactivations`."""

    preactivations: Expressions
    errors: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    names: np.ndarray  # of each ReLU: its node, and its flat position there


class Relus:
    """Applies ReLU to expressions, with a new variable for each one that the bounds leave unstable."""

    def __init__(self, first_column: int) -> None:
        self.next_column, self.node = first_column, 0
        self.layers: list[tuple[Expressions, np.ndarray, np.ndarray, np.ndarray]] = []

    def __call__(self, p: Expressions, lower: np.ndarray, upper: np.ndarray) -> Expressions:
        lower, upper = lower * _OUTWARD, upper * _OUTWARD
        (unstable,) = np.nonzero((lower < 0) & (upper > 0))
        columns = self.next_column + np.arange(len(unstable))
        self.next_column += len(unstable)
        names = np.stack([np.full_like(unstable, self.node), unstable], 1)
        self.layers.append((p[unstable], lower[unstable], upper[unstable], names))
        (active,) = np.nonzero((lower >= 0) & (upper > 0))
        through = _one_each(active, active, np.ones(len(active)), (len(lower), len(lower))) @ p
        return through + _one_each(unstable, columns, upper[unstable], p.shape)


class _Definition(NamedTuple):
    """A node's neurons, which have the columns from `first`, are within their `errors` of these `rows`."""

    first: int
    rows: Expressions
    errors: np.ndarray


@dataclass(frozen=True)
class Encoding:
    """A network within one allowed set."""

    widths: np.ndarray  # how far each input variable moves its input
    definitions: list[_Definition]
    relus: Relus

    def input_at(self, variables: np.ndarray) -> np.ndarray:
        """The flat input that these values of the input variables stand for."""
        return self.definitions[0].rows[:, : 1 + len(variables)] @ np.append(1.0, variables)

    def margin(self, rows: np.ndarray, constants: np.ndarray) -> tuple[Expressions, Unstable]:
        """Expressions that are nowhere above `rows @ outputs + constants`, and the ReLUs that they depend on."""
        last = self.definitions[-1]
        terms, errors = self._substituted(_placed(sparse.csr_array(rows), last.first, last.rows.shape[1]))
        terms = terms.toarray()
        terms[:, 0] = np.nextafter(np.nextafter(terms[:, 0] + constants, -np.inf) - errors, -np.inf)
        return _pruned(sparse.csr_array(terms), self._unstable, 1 + len(self.widths))

    @cached_property
    def _unstable(self) -> Unstable:
        none = (self.definitions[0].rows[:0], np.zeros(0), np.zeros(0), np.zeros((0, 2), dtype=int))
        rows, *facts = zip(none, *self.relus.layers, strict=True)
        return Unstable(*self._substituted(sparse.vstack(rows, format="csr")), *map(np.concatenate, facts))

    def _substituted(self, rows: Expressions) -> tuple[Expressions, np.ndarray]:
        """The same over the variables alone, and how far rounding can take each row from its true value."""
        errors = np.full(rows.shape[0], TINY)
        for first, definition, error in reversed(self.definitions):
            coefficients, rows = rows[:, first:], rows[:, :first]
            _check_product(coefficients, definition)
            errors += abs(coefficients) @ error
            rows = rows + coefficients @ _placed(definition, 0, first)
        return rows[:, : self.relus.next_column], errors


class Encoder:
    """Encodes samples of one graph. It keeps the layers' matrices, which are sparse for convolutions."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph.to("cpu")
        sizes = [prod(node.shape) for node in graph.nodes]
        variables = 1 + 2 * sizes[0] + sum(map(_most_relus, graph.nodes))
        *self._firsts, self._columns = np.cumsum([variables, *sizes]).tolist()
        self._linear: dict[int, Expressions] = {}

    def __call__(self, problem: Problem) -> Encoding:
        """For a problem of one sample."""
        bounds = [Interval(interval.lower.cpu(), interval.upper.cpu()) for interval in problem.bounds]
        inputs, widths = self._inputs(bounds[0], problem.ball.centre.cpu() if problem.ball else bounds[0].lower)
        relus, rows = Relus(1 + len(widths)), [inputs]
        for node, (op, sources) in self.graph.steps():
            relus.node = node
            if isinstance(op, Piecewise):
                rows.append(op.encode(self._neurons(sources[0]), bounds[sources[0]], relus))
            else:
                rows.append(self._linear_rows(node))
        errors = [error.flatten().cpu().numpy() for error in problem.rounding.errors]
        return Encoding(widths, [_Definition(*each) for each in zip(self._firsts, rows, errors, strict=True)], relus)

    def _inputs(self, box: Interval, origin: torch.Tensor) -> tuple[Expressions, np.ndarray]:
        """Each input as its `origin` plus a step up and a step down, where the box has room for them."""
        steps = torch.cat([(box.upper - origin).flatten(), (box.lower - origin).flatten()]).numpy() * _OUTWARD
        (free,), shape = np.nonzero(steps), (origin.numel(), self._columns)
        constants = _one_each(np.arange(shape[0]), 0, origin.flatten().numpy(), shape)
        return constants + _one_each(free % shape[0], 1 + np.arange(len(free)), steps[free], shape), abs(steps[free])

    def _neurons(self, node: int) -> Expressions:
        identity = sparse.eye_array(prod(self.graph.nodes[node].shape), format="csr")
        return _placed(identity, self._firsts[node], self._columns)

    def _linear_rows(self, node: int) -> Expressions:
        if node not in self._linear:
            op, sources = self.graph.nodes[node]
            # If it is not affine, it is a sum or a reshape.
            x = sum((self._neurons(source) for source in sources[1:]), self._neurons(sources[0]))
            self._linear[node] = _affine(op, x) if isinstance(op, Affine) else x
        return self._linear[node]


def _check_product(left: Expressions, right: Expressions) -> None:
    products = np.diff(right.indptr)[left.indices].sum()
    if products > MAX_ENTRIES and left.shape[0] * np.count_nonzero(np.bincount(right.indices)) > MAX_ENTRIES:
        raise TooLargeError("the network is too large for the solver")


def _most_relus(node: Node) -> int:
    return prod(node.shape) * prod(getattr(node.op, "kernel", ())) if isinstance(node.op, Piecewise) else 0


def _affine(op: Affine, x: Expressions) -> Expressions:
    if isinstance(op, Dense | Conv) and prod(op.shape) * op.weight[0].numel() > MAX_ENTRIES:
        raise TooLargeError("the network is too large for the solver")
    rows, columns, values = (part.flatten().numpy() for part in torch.broadcast_tensors(*op.entries()))
    product = sparse.csr_array((values, (rows, columns)), shape=(prod(op.shape), prod(op.in_shape))) @ x
    if op.bias is None:
        return product
    bias = op.bias.expand(op.shape).flatten().numpy()
    return product + _one_each(np.arange(len(bias)), 0, bias, product.shape)


def _pruned(objective: Expressions, relus: Unstable, first: int) -> tuple[Expressions, Unstable]:
    """Without the ReLUs, whose columns begin at `first`, on which the objective does not depend."""
    rows = relus.preactivations
    needed = np.zeros(rows.shape[1], dtype=bool)
    needed[:first] = needed[objective.indices] = True
    for j in reversed(range(rows.shape[0])):
        if needed[first + j]:
            needed[rows.indices[rows.indptr[j] : rows.indptr[j + 1]]] = True
    kept, columns = np.flatnonzero(needed[first:]), np.flatnonzero(needed)
    return objective[:, columns], Unstable(rows[kept][:, columns], *(facts[kept] for facts in relus[1:]))
