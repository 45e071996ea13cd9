"""The cascade's last stage: one sample's open targets, each as a MILP or an LP in the pool."""

import threading
from concurrent.futures import Future
from dataclasses import replace
from math import inf
from time import monotonic

import numpy as np
import torch

from certify.exact.encoding import Encoder, Encoding, Expressions, TooLargeError
from certify.exact.pool import Pool
from certify.exact.problem import Problem
from certify.exact.program import Program, Rows, Solution
from certify.exact.stages import Stages
from certify.graph.values import Interval

MAX_BINARIES = 5_000
# What a solver's bound is discounted by: its tolerances act on rows of size 1, and CBC's cutoff moves in steps of 1e-5.
SOLVER_RELATIVE, SOLVER_ABSOLUTE = 1e-6, 1.1e-5
MAX_SCALE = 1e7  # past this, those tolerances are larger than any margin of interest


def _rows(matrix: Expressions) -> Rows:
    return Rows(matrix.indptr, matrix.indices, matrix.data)


class Job:
    """Solves a problem of one sample. Its clock starts when the pool takes up the first of its targets."""

    def __init__(
        self, problem: Problem, encoder: Encoder, pool: Pool, *, solver: str, relax: bool, deadline: float
    ) -> None:
        self.problem, self._pool, self._encoder = problem, pool, encoder
        self._solver, self._relax, self._deadline = solver, relax, deadline
        self._lock, self._cancelled = threading.Lock(), False
        self._started, self._ended = inf, -inf
        self._encoding: Encoding | None = None
        self._bounds = [Interval(lower.cpu(), upper.cpu()) for lower, upper in problem.bounds]
        self._slack = SOLVER_RELATIVE * problem.scale[0] + SOLVER_ABSOLUTE
        self._least = inf
        targets = [t for t in problem.upper[0].argsort().tolist() if problem.open[0, t]]
        self.futures: dict[int, Future[Solution]] = {t: pool.submit(self._solve, t) for t in targets}

    def cancel(self) -> None:
        self._cancelled = True

    def _stopped(self) -> bool:
        return self._cancelled or monotonic() > self._deadline

    def _solve(self, target: int) -> Solution:
        try:
            with self._lock:
                if self._started == inf:
                    self._started = monotonic()
                    left = float(self.problem.limit - self.problem.seconds)
                    self._deadline = min(self._deadline, self._started + left)
                if self._stopped():
                    return Solution(failure="timeout")
                if not self.problem.scale[0, target] < MAX_SCALE:
                    return Solution(failure="the bounds are so large that rounding could exceed the margin")
                self._encoding = self._encoding or self._encoder(self._bounds)
            return self._solve_encoded(self._encoding, target)
        except (TooLargeError, MemoryError):
            return Solution(failure="the network is too large for the solver")
        finally:
            self._ended = monotonic()

    def _solve_encoded(self, encoding: Encoding, target: int) -> Solution:
        if len(encoding.lower) > MAX_BINARIES:
            return Solution(failure=f"{len(encoding.lower)} unstable ReLUs are too many for the solver")
        problem, slack = self.problem, float(self._slack[target])
        tolerance, goal = float(problem.tolerance[0, target]), float(problem.goal[0, target])
        if problem.minimise:
            goal = min(goal, max(self._least, tolerance))
        program = Program(
            inputs=len(encoding.free),
            preactivations=_rows(encoding.preactivations),
            lower=encoding.lower,
            upper=encoding.upper,
            objective=_rows(encoding.objective(*(part[0, target].cpu().numpy() for part in problem.specification))),
            cutoff=goal + 1.1 * slack,
            enough=-inf if problem.minimise else -tolerance - slack,
            relax=self._relax,
            solver=self._solver,
        )
        solution = self._pool.solve(program, self._stopped)
        if not self._relax:
            self._least = min(self._least, solution.value)
            if solution.value < program.enough:
                self.cancel()
        if solution.point is None:
            return solution
        lower, upper = (bound.flatten().numpy() for bound in self._bounds[0])
        share = np.zeros(len(lower))
        share[encoding.free] = solution.point
        return replace(solution, point=lower + share * (upper - lower))

    def finish(self, stages: Stages) -> str | None:
        """Enter the solutions in the problem. Returns what went wrong, if anything did."""
        problem, failure = self.problem, None
        for target, future in self.futures.items():
            solution = future.result()
            problem.prove(0, target, solution.bound - self._slack[target])
            if solution.point is not None:
                point = torch.from_numpy(solution.point).to(problem.point).view_as(problem.point)
                stages.offer(problem, torch.zeros_like(problem.keys), point)
            failure = failure or solution.failure
        problem.seconds += self._ended - self._started
        return failure
