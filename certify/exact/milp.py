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

from certify.bounds import TINY
from certify.exact.pool import Pool
from certify.exact.problem import GAP, Problem
from certify.exact.program import L1Ball, Program, Rows, Solution, TooLargeError
from certify.exact.stages import Stages

if TYPE_CHECKING:
    from certify.exact.encoding import Encoder, Encoding, Expressions

MAX_BINARIES = 5_000
_CLEARLY = 1e-6  # of the objective's terms: a margin this far under zero stays negative in float32, as a rule
GRACE = 0.25  # seconds in which a worker may notice its deadline by itself, and answer with what it has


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

    def _overdue(self) -> bool:
        return self._cancelled or monotonic() > self._deadline + GRACE

    def _attempt(self, part: Part) -> Solution:
        try:
            with self._lock:
                if self._started == inf:
                    self._started = monotonic()
                    left = float(self.problem.limit - self.problem.seconds)
                    self._deadline = min(self._deadline, self._started + left)
            if self._cancelled or monotonic() > self._deadline:
                return Solution(failure="timeout")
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
            bound = -inf if np.isnan(solution.bound) else solution.bound
            least[part.target] = min(least.get(part.target, inf), part.floor, bound)
            if solution.point is not None:
                point = torch.from_numpy(solution.point).to(problem.point).view_as(problem.point)
                stages.offer(problem, torch.zeros_like(problem.keys), point)
            if solution.value <= 0:  # if the model does not fail there, rounding errors are what made the program fail
                problem.drift.fill_(inf)
            problem.trusted |= solution.trusted
            failure = failure or solution.failure
        for target, bound in least.items():
            problem.prove(0, target, problem.lower.new_tensor(bound))
        problem.seconds += max(0.0, self._ended - self._started)
        return None if self._cancelled else failure  # parts that were called off did not run out of time


class Engine(NamedTuple):
    """How programs are solved."""

    solver: str
    relax: bool
    trust_solver: bool


class MilpJob(Job):
    def __init__(
        self, problem: Problem, parts: list[Part], pool: Pool, deadline: float, encoder: Encoder, engine: Engine
    ) -> None:
        super().__init__(problem, parts, pool, deadline)
        self._encoder, self._engine = encoder, engine
        self._encoding: Encoding | None = None
        self._least = inf  # the least value that any part has met

    def _solve(self, part: Part) -> Solution:
        with self._lock:
            self._encoding = self._encoding or self._encoder(self.problem)
        program = self._program(self._encoding, part)
        solution = self._pool.solve(program, self._overdue)
        self._least = min(self._least, solution.value)
        if solution.value < program.enough and not self._engine.relax:
            self.cancel()
        return solution if solution.point is None else replace(solution, point=self._encoding.input_at(solution.point))

    def _program(self, encoding: Encoding, part: Part) -> Program:
        problem, sides = self.problem, part.sides or {}
        rows, constants = (terms[0, part.target].cpu().numpy() for terms in problem.specification)
        objective, relus = encoding.margin(rows, constants)
        if len(relus.lower) > MAX_BINARIES:
            raise TooLargeError(f"{len(relus.lower)} unstable ReLUs are too many for the solver")
        reach = float(abs(objective).sum())
        cutoff = float(problem.goal[0, part.target])
        if problem.minimise:
            cutoff = min(cutoff, max(self._least, TINY))
        return Program(
            inputs=len(encoding.widths),
            preactivations=_rows(relus.preactivations),
            errors=relus.errors,
            lower=relus.lower,
            upper=relus.upper,
            side=np.array([sides[node][i] if node in sides else 0 for node, i in relus.names], dtype=int),
            ball=problem.ball and L1Ball(encoding.widths, float(problem.ball.radius)),
            objective=_rows(objective),
            cutoff=cutoff,
            enough=-inf if problem.minimise else -_CLEARLY * reach,
            gap=min(GAP / 2, _CLEARLY * reach / 100),
            seconds=self._deadline - monotonic(),
            **self._engine._asdict(),
        )
