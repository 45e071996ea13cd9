"""The compact encoding of one sample: variables for inputs and unstable ReLUs, and all else substituted away."""

from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy import sparse

from certify.exact.program import TooLargeError
from certify.graph.graph import Graph, Node
from certify.graph.ops import Affine, Conv, Dense, Piecewise
from certify.graph.values import Interval

# One row a neuron, over the columns (1, inputs…, ReLU outputs…). Every variable is scaled to span [0, 1].
Expressions: TypeAlias = Any

MAX_ENTRIES = 50_000_000


def _one_each(rows: np.ndarray, columns: Any, values: np.ndarray, shape: tuple[int, int]) -> Expressions:
    return sparse.csr_array((values, (rows, np.broadcast_to(columns, rows.shape))), shape=shape)


class Relus:
    """Applies ReLU to expressions, with a new variable for each one that the bounds leave unstable."""

    def __init__(self, first_column: int) -> None:
        self.next_column, self.node = first_column, 0
        self.layers: list[tuple[Expressions, np.ndarray, np.ndarray, np.ndarray]] = []

    def __call__(self, p: Expressions, lower: np.ndarray, upper: np.ndarray) -> Expressions:
        (unstable,) = np.nonzero((lower < 0) & (upper > 0))
        columns = self.next_column + np.arange(len(unstable))
        self.next_column += len(unstable)
        names = np.stack([np.full_like(unstable, self.node), unstable], 1)
        self.layers.append((p[unstable], lower[unstable], upper[unstable], names))
        (active,) = np.nonzero((lower >= 0) & (upper > 0))
        through = _one_each(active, active, np.ones(len(active)), (len(lower), len(lower))) @ p
        return through + _one_each(unstable, columns, upper[unstable], p.shape)


@dataclass(frozen=True)
class Encoding:
    """A network within one box, as its unstable ReLUs' `preactivations`, their bounds, and its `outputs`."""

    free: np.ndarray  # the flat inputs that are not fixed by the box
    preactivations: Expressions
    lower: np.ndarray
    upper: np.ndarray
    names: np.ndarray  # of each ReLU: its node, and its flat position there
    outputs: Expressions

    def objective(self, rows: np.ndarray, constants: np.ndarray) -> Expressions:
        objective = rows @ self.outputs
        objective[:, 0] += constants
        return sparse.csr_array(objective)


class Encoder:
    """Encodes samples of one graph. It keeps the layers' matrices, which are sparse for convolutions."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph.to("cpu")
        self._matrices: dict[Affine, Any] = {}

    def _matrix(self, op: Affine) -> Any:
        if op not in self._matrices:
            if isinstance(op, Dense | Conv) and prod(op.shape) * op.weight[0].numel() > MAX_ENTRIES:
                raise TooLargeError("the network is too large for the solver")
            rows, columns, values = (part.flatten().numpy() for part in torch.broadcast_tensors(*op.entries()))
            matrix = sparse.csr_array((values, (rows, columns)), shape=(prod(op.shape), prod(op.in_shape)))
            matrix.eliminate_zeros()
            self._matrices[op] = matrix
        return self._matrices[op]

    def __call__(self, bounds: list[Interval]) -> Encoding:
        """`bounds` are one sample's, on the CPU."""
        lower, upper = (bound.flatten().numpy() for bound in bounds[0])
        (free,) = np.nonzero(upper > lower)
        room = sum(self._room(node) for node in self.graph.nodes)
        shape = (len(lower), 1 + len(free) + room)
        values = [
            _one_each(np.arange(len(lower)), 0, lower, shape)
            + _one_each(free, 1 + np.arange(len(free)), (upper - lower)[free], shape)
        ]
        relus = Relus(1 + len(free))
        for node, (op, inputs) in self.graph.steps():
            x, relus.node = values[inputs[0]], node
            if isinstance(op, Piecewise):
                values.append(op.encode(x, bounds[inputs[0]], relus))
            elif isinstance(op, Affine):
                values.append(self._affine(op, x, relus.next_column))
            else:  # a sum, or a reshape of one input
                values.append(sum((values[i] for i in inputs[1:]), x))
        empty = (values[0][:0], lower[:0], upper[:0], np.zeros((0, 2), dtype=int))
        rows, *facts = zip(empty, *relus.layers, strict=True)
        used = slice(relus.next_column)
        preactivations = sparse.vstack(rows, format="csr")[:, used]
        lowers, uppers, names = map(np.concatenate, facts)
        return _pruned(Encoding(free, preactivations, lowers, uppers, names, values[-1][:, used]))

    @staticmethod
    def _room(node: Node) -> int:
        return prod(node.shape) * prod(getattr(node.op, "kernel", ())) if isinstance(node.op, Piecewise) else 0

    def _affine(self, op: Affine, x: Expressions, columns: int) -> Expressions:
        matrix = self._matrix(op)
        if min(matrix.nnz * int(np.diff(x.indptr).max()), matrix.shape[0] * columns) > MAX_ENTRIES:
            raise TooLargeError("the network is too large for the solver")
        if op.bias is None:
            return matrix @ x
        bias = op.bias.expand(op.shape).flatten().numpy()
        return matrix @ x + _one_each(np.arange(len(bias)), 0, bias, (len(bias), x.shape[1]))


def _pruned(encoding: Encoding) -> Encoding:
    """Without the ReLUs that no output depends on."""
    first, rows = 1 + len(encoding.free), encoding.preactivations
    needed = np.zeros(rows.shape[1], dtype=bool)
    needed[:first] = needed[encoding.outputs.indices] = True
    for j in reversed(range(rows.shape[0])):
        if needed[first + j]:
            needed[rows.indices[rows.indptr[j] : rows.indptr[j + 1]]] = True
    kept, columns = np.flatnonzero(needed[first:]), np.flatnonzero(needed)
    lower, upper, names = encoding.lower[kept], encoding.upper[kept], encoding.names[kept]
    return Encoding(encoding.free, rows[kept][:, columns], lower, upper, names, encoding.outputs[:, columns])
