"""The terms in which an operation describes itself to solvers. NumPy only."""

from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

# A sparse matrix with one row a neuron, over a program's columns. The first column is the constant 1.
Expressions: TypeAlias = Any
Terms = list[tuple[int, float]]  # (flat input, factor)

MAX_ENTRIES = 50_000_000
TOO_LARGE = "the network is too large for the solver"


class Relus(Protocol):
    def __call__(self, p: Expressions, lower: np.ndarray, upper: np.ndarray) -> Expressions:
        """ReLU(p), for p between `lower` and `upper`."""


class Spelling(NamedTuple):
    """For exact arithmetic: each output is a constant plus its terms, or a sign times its largest term.

    With neither, it is the sum of the inputs.
    """

    sums: list[tuple[float, Terms]] | None = None
    choices: list[tuple[int, Terms]] | None = None


def matrix(rows: np.ndarray, columns: Any, values: np.ndarray, shape: tuple[int, int]) -> Expressions:
    from scipy import sparse  # it takes a while to import, and bounds often suffice

    return sparse.csr_array((values, (rows, np.broadcast_to(columns, rows.shape))), shape=shape)
