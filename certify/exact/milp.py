"""The solver's stage: one sample's open parts, each as a MILP or an LP in the pool."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from dataclasses import replace
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from certify.exact.pool import Pool
from certify.exact.problem import Problem
from certify.exact.program import L1Ball, Program, Rows, Solution, TooLargeError
from certify.exact.stages import Stages
from certify.graph.values import Interval

if TYPE_CHECKING:
    from certify.exact.encoding import Encoder, Encoding, Expressions

MAX_BINARIES = 5_000
# What a solver's bound is discounted by: its tolerances act on rows of size 1, and CBC's cutoff moves in steps of 1e-5.
SOLVER_RELATIVE, SOLVER_ABSOLUTE = 1e-6, 1.1e-5
MAX_SCALE = 1e7  # past this, those tolerances are larger than any margin of interest


class Part(NamedTuple):
    """A target, where each node's ReLUs have the given `sides`. Outside all of its parts, the margin passes `floor`."""

    target: int
    sides: dict[int, np.ndarray] | None = None
    floor: float = inf


def _rows(matrix: Expressions) -> Rows:
    return Rows(matrix.indptr, matrix.indices, matrix.data)


class Job:
    """Solves `parts` of a problem of one sample. Its clock starts when the pool takes up the first of them."""

    def __init__(self, problem: Problem, parts: list[Part], pool: Pool, deadline: float) -> None:
        self.problem, self._pool, self._deadline = problem, pool, deadline
        self._lock, self._cancelled = threading.Lock(), False
        self._started, self._ended = inf, -inf
        self._box = [bound.flatten().cpu().numpy() for bound in problem.box]
        self._slack = torch.zeros_like(problem.scale[0])
        upper = problem.upper[0].tolist()
        self._parts = sorted(parts, key=lambda part: upper[part.target])
        self.futures: list[Future[Solution]] = []

    def start(self) -> Job:
        self.futures = [self._pool.submit(self._attempt, part) for part in self._parts]
        return self

    @property
    def waiting(self) -> list[Future[Solution]]:
        return [future for future in self.futures if not future.done()]

    def cancel(self) -> None:
        self._cancelled = True

    def _stopped(self) -> bool:
        return self._cancelled or monotonic() > self._deadline

    def _attempt(self, part: Part) -> Solution:
        try:
            with self._lock:
                if self._started == inf:
                    self._started = monotonic()
                    left = float(self.problem.limit - self.problem.seconds)
                    self._deadline = min(self._deadline, self._started + left)
            if self._stopped():
                return Solution(failure="timeout")
            if not self.problem.scale[0, part.target] < MAX_SCALE:
                return Solution(failure="the bounds are so large that rounding could exceed the margin")
            return self._solve(part)
        except TooLargeError as error:
            return Solution(failure=str(error))
        except MemoryError:
            return Solution(failure="the network is too large for the solver")
        finally:
            self._ended = monotonic()

    def _solve(self, part: Part) -> Solution:
        raise NotImplementedError

    def finish(self, stages: Stages) -> str | None:
        """Enter the solutions in the problem. Returns what went wrong, if anything did."""
        problem, failure = self.problem, None
        least: dict[int, float] = {}
        for part, future in zip(self._parts, self.futures, strict=True):
            solution = future.result()
            bound = -inf if np.isnan(solution.bound) else solution.bound - float(self._slack[part.target])
            least[part.target] = min(least.get(part.target, inf), part.floor, bound)
            if solution.point is not None:
                point = torch.from_numpy(solution.point).to(problem.point).view_as(problem.point)
                stages.offer(problem, torch.zeros_like(problem.keys), point)
            failure = failure or solution.failure
        for target, bound in least.items():
            problem.prove(0, target, problem.lower.new_tensor(bound))
        problem.seconds += max(0.0, self._ended - self._started)
        return failure


class MilpJob(Job):
    def __init__(
        self,
        problem: Problem,
        parts: list[Part],
        pool: Pool,
        deadline: float,
        encoder: Encoder,
        solver: str,
        relax: bool,
    ) -> None:
        super().__init__(problem, parts, pool, deadline)
        self._encoder, self._solver, self._relax = encoder, solver, relax
        self._encoding: Encoding | None = None
        self._slack = SOLVER_RELATIVE * problem.scale[0] + SOLVER_ABSOLUTE
        self._least = inf

    def _solve(self, part: Part) -> Solution:
        problem, target, (lower, upper) = self.problem, part.target, self._box
        with self._lock:
            bounds = [Interval(interval.lower.cpu(), interval.upper.cpu()) for interval in problem.bounds]
            encoding = self._encoding = self._encoding or self._encoder(bounds)
        if len(encoding.lower) > MAX_BINARIES:
            raise TooLargeError(f"{len(encoding.lower)} unstable ReLUs are too many for the solver")
        slack, tolerance, goal = (float(v[target]) for v in (self._slack, problem.tolerance[0], problem.goal[0]))
        if problem.minimise:
            goal = min(goal, max(self._least, tolerance))
        free, width, sides, ball = encoding.free, (upper - lower)[encoding.free], part.sides or {}, None
        if problem.ball:
            centre = (problem.ball.centre.flatten().cpu().numpy() - lower)[free] / width
            ball = L1Ball(centre, width, float(problem.ball.radius))
        program = Program(
            inputs=len(free),
            preactivations=_rows(encoding.preactivations),
            lower=encoding.lower,
            upper=encoding.upper,
            side=np.array([sides[node][i] if node in sides else 0 for node, i in encoding.names], dtype=int),
            ball=ball,
            objective=_rows(encoding.objective(*(terms[0, target].cpu().numpy() for terms in problem.specification))),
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
        point = lower.copy()
        point[free] += solution.point * width
        return replace(solution, point=point)
