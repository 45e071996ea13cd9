"""A program's LP relaxation, and the bound that any multipliers of its rows prove. NumPy only."""

from math import inf, nextafter
from typing import NamedTuple

import numpy as np

from certlight.certify.graph import TINY
from certlight.certify.solvers.program import Program, Rows


class _Block(NamedTuple):
    """Entries of the matrix. The three broadcast together."""

    rows: np.ndarray | int
    columns: np.ndarray | int
    values: np.ndarray | float


def _split(matrix: Rows) -> tuple[_Block, np.ndarray]:
    """The entries over the variables, and each row's constant."""
    rows, free = matrix.row_of_entries(), matrix.indices > 0
    constants = np.bincount(rows[~free], matrix.data[~free], matrix.height)
    return _Block(rows[free], matrix.indices[free] - 1, matrix.data[free]), constants


class Relaxation:
    """Minimise the last variable, within `lower` and `upper`, with the matrix's rows ≥ `rhs`; its first m are equal.

    This is the big-M encoding with one long row for each of the m ReLUs: p + e = u·z + l·s, z ≤ a, s ≤ 1 − a, where e
    is the rounding error. With the binary a relaxed, the last two come to z + s ≤ 1. Rows are scaled to be of size 1.
    """

    def __init__(self, program: Program) -> None:
        self.program, n, m = program, program.inputs, len(program.lower)
        relus, width = np.arange(m), program.upper - program.lower
        self.z, self.s, e, margin = n + relus, n + m + relus, n + 2 * m + relus, n + 3 * m
        self._p, self._p_constants = p, p_constants = _split(program.preactivations)
        self._terms, self._constants = terms, constants = _split(program.objective)
        self.shift, self.scale = float(constants.max()), float(np.abs(terms.values).max(initial=TINY))
        blocks = [
            _Block(p.rows, p.columns, p.values / width[p.rows]),
            _Block(relus, self.z, -program.upper / width),
            _Block(relus, self.s, -program.lower / width),
            _Block(relus, e, 1.0),
            _Block(m + relus, self.z, -1.0),
            _Block(m + relus, self.s, -1.0),
            _Block(2 * m + terms.rows, terms.columns, -terms.values / self.scale),
            _Block(2 * m + np.arange(len(constants)), margin, 1.0),
        ]
        reach = float(np.abs(terms.values).sum()) / self.scale + 1
        # A term that lies further down than this can never be the largest.
        rhs = [-p_constants / width, -np.ones(m), np.maximum((constants - self.shift) / self.scale, -3 * reach)]
        if program.ball and n:
            widest = program.ball.width.max()
            blocks.append(_Block(2 * m + len(constants), np.arange(n), -program.ball.width / widest))
            rhs.append(np.array([-program.ball.radius / widest]))
        entries = zip(*(np.broadcast_arrays(*block) for block in blocks), strict=True)
        self.rows, self.columns, self.values = (np.concatenate(part) for part in entries)
        self.rhs, self.equalities = np.concatenate(rhs), m
        self.lower = np.concatenate([np.zeros(n + 2 * m), -program.errors / width, [-reach]])
        self.upper = np.concatenate([np.ones(n + 2 * m), program.errors / width, [reach]])
        # No number below goes through more roundings than there are rows and columns, the scaling above included.
        self._gamma = 4 * (len(self.rhs) + len(self.upper) + 8) * 2.0**-53
        entry_sizes = np.abs(self.values) * self.upper[self.columns]
        self._sizes = np.abs(self.rhs) + np.bincount(self.rows, entry_sizes, len(self.rhs))

    def upper_at(self, side: np.ndarray) -> np.ndarray:
        """The variables' upper bounds where each ReLU has the sign `side`, or either if that is 0."""
        upper = self.upper.copy()
        upper[self.z[side < 0]] = upper[self.s[side > 0]] = 0
        return upper

    def bound(self, duals: np.ndarray, upper: np.ndarray) -> float:
        """A lower bound on the program's objective within `upper`, whatever the `duals` (Neumaier, Shcherbina 2004).

        It uses the whole matrix, so entries that a solver was not given are paid for, as is float64's error.
        """
        with np.errstate(all="ignore"):
            y, reduced = self._reduced(duals)
            least = y @ self.rhs + np.minimum(reduced * self.lower, reduced * upper).sum()
            error = self._gamma * (np.abs(y) @ self._sizes + self.upper[-1])
            bound = self.shift + nextafter(self.scale * float(least - error), -inf)
        return nextafter(bound, -inf) if abs(bound) < inf else -inf

    def _reduced(self, duals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The duals with their signs mended, and the variables' reduced costs."""
        y = np.concatenate([duals[: self.equalities], np.maximum(duals[self.equalities :], 0)])
        reduced = -np.bincount(self.columns, self.values * y[self.rows], len(self.upper))
        reduced[-1] += 1
        return y, reduced

    def worth_of_splits(self, duals: np.ndarray, side: np.ndarray) -> np.ndarray:
        """About how much of `bound` is owed to each ReLU's `side`."""
        with np.errstate(all="ignore"):
            reduced = self._reduced(duals)[1]
            return self.scale * np.maximum(-reduced[np.where(side < 0, self.z, self.s)], 0) * (side != 0)

    def entanglement(self, side: np.ndarray, variables: np.ndarray) -> np.ndarray:
        """For each unsplit ReLU: about how many others read the same variables, and could still take either sign.

        What a split ReLU reads is taken to stay at `variables`. An even ReLU counts for more than a lopsided one.
        """
        (rows, columns, values), program = map(np.asarray, self._p), self.program

        def by_relu(entries: np.ndarray) -> np.ndarray:
            return np.bincount(rows, entries, len(side))

        free = np.bincount(columns, side[rows] != 0, len(variables))[columns] == 0
        held, width = self._p_constants + by_relu(values * variables[columns] * ~free), program.upper - program.lower
        lower, upper = (held + by_relu(part(values, 0) * free) for part in (np.minimum, np.maximum))
        undecided = np.minimum(-lower, upper) > 1e-6 * width
        readers = np.bincount(columns, undecided[rows] & free, len(variables))
        evenness = undecided * (side == 0) * -lower * upper / width**2
        return evenness * by_relu(readers[columns] * free) / np.maximum(by_relu(free), 1)

    def multipliers(self, duals: np.ndarray, upper: np.ndarray, above: float) -> tuple[np.ndarray, np.ndarray]:
        """The ReLUs' and the terms' `duals`, unscaled. The first are cut to float32 if the bound stays `above`."""
        m, unit = self.equalities, -self.scale / (self.program.upper - self.program.lower)
        with np.errstate(all="ignore"):
            short = (factors := duals[:m] * unit).astype(np.float32)
            enough = self.bound(np.concatenate([short / unit, duals[m:]]), upper) > above
        return short if enough else factors, np.maximum(duals[2 * m : 2 * m + len(self._constants)], 0)

    def claimed(self, variables: np.ndarray) -> float:
        """The objective, by the word of whoever gave these `variables`."""
        return self.shift + self.scale * float(variables[-1])

    def run(self, inputs: np.ndarray) -> float:
        """The objective of the network itself at `inputs`."""
        program, p, terms = self.program, self._p, self._terms
        variables = np.concatenate([inputs, np.zeros(len(self.z))])
        while True:  # each pass gets one more layer right
            before = np.bincount(p.rows, p.values * variables[p.columns], len(self.z)) + self._p_constants
            after = np.maximum(before, 0) / program.upper
            if np.array_equal(after, variables[self.z], equal_nan=True):
                break
            variables[self.z] = after
        values = np.bincount(terms.rows, terms.values * variables[terms.columns], len(self._constants))
        return float((values + self._constants).max())
