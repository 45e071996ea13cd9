"""What a solver worker is asked, and what it answers. NumPy only."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import numpy as np


class Rows(NamedTuple):
    """A sparse matrix in compressed rows, over the columns (1, inputs…, ReLU outputs…)."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray


@dataclass(frozen=True)
class Program:
    """Minimise the largest of the affine `objective` rows over a network of unstable ReLUs.

    Every variable spans [0, 1]. ReLU j has the pre-activation `preactivations[j]`, which lies in
    [lower[j], upper[j]] with lower[j] < 0 < upper[j]; its variable is its output divided by upper[j].
    """

    inputs: int
    preactivations: Rows
    lower: np.ndarray
    upper: np.ndarray
    objective: Rows
    cutoff: float  # values from here up are of no interest
    enough: float  # a value below this ends the search
    relax: bool
    solver: str


@dataclass(frozen=True)
class Solution:
    """`bound` is at most the minimum, up to the solver's tolerances. `point` holds inputs at which `value` was met."""

    bound: float = -inf
    value: float = inf
    point: np.ndarray | None = None
    failure: str | None = None
