"""What a solver worker is asked, and what it answers. NumPy only."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import numpy as np

from certlight.certify.graph.programs import Spelling, Terms


class Rows(NamedTuple):
    """A sparse matrix in compressed rows, over the columns (1, inputs…, ReLU outputs…)."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray

    @property
    def height(self) -> int:
        return len(self.indptr) - 1

    def row_of_entries(self) -> np.ndarray:
        return np.repeat(np.arange(self.height), np.diff(self.indptr))


class L1Ball(NamedTuple):
    """The inputs, each times its `width`, add up to at most `radius`."""

    width: np.ndarray
    radius: float


@dataclass(frozen=True)
class Program:
    """Minimise the largest of the affine `objective` rows over a network of unstable ReLUs.

    Every variable spans [0, 1]. ReLU j has a pre-activation within `errors[j]` of `preactivations[j]`, which lies in
    [lower[j], upper[j]] with lower[j] < 0 < upper[j]; its variable is its output divided by upper[j].
    """

    inputs: int
    preactivations: Rows
    errors: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    side: np.ndarray  # the sign that each pre-activation must have, or 0
    ball: L1Ball | None
    objective: Rows
    cutoff: float  # values above this are of no interest
    enough: float  # a value below this ends the search
    gap: float  # a minimum counts as found when it is known this well
    seconds: float
    solver: str
    patience: float = inf  # seconds after which it gives up, if at its pace it would not end in time
    relax: bool = False
    trust_solver: bool = False
    keep_above: float = inf  # the solution lists the nodes whose bounds are the first to pass this


class Leaf(NamedTuple):
    """What proves a node's bound: a factor for each ReLU's pre-activation, and a weight for each objective row."""

    path: tuple[tuple[int, bool], ...]  # the ReLUs that were split, and if each is on
    factors: np.ndarray
    weights: np.ndarray


class Layer(NamedTuple):
    inputs: tuple[int, ...]
    spelling: Spelling


@dataclass(frozen=True)
class Formula:
    """Is there an input between `lower` and `upper` at which none of the sums `terms` of the outputs is positive?"""

    lower: list[float]
    upper: list[float]
    layers: list[Layer]
    terms: list[tuple[float, Terms]]


@dataclass(frozen=True)
class Solution:
    """`bound` is proved to be at most the minimum, unless it is `trusted`: then it is the solver's word.

    `value` is the least that was met, at the inputs `point` or close to them. Neither is vouched for.
    """

    bound: float = -inf
    value: float = inf
    point: np.ndarray | None = None
    failure: str | None = None
    trusted: bool = False
    leaves: tuple[Leaf, ...] = ()
    proof: bytes = b""  # the same as steps, in the graph's terms
