"""The cascade: stages from the cheapest to the dearest, each on what the earlier ones left open."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass
from functools import cached_property, partial
from math import inf, isfinite
from time import monotonic
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor

from certify.bounds.crown import chunk_elements
from certify.exact.pool import Pool
from certify.exact.problem import Problem, Specification
from certify.exact.stages import Stages
from certify.graph.values import Interval

if TYPE_CHECKING:
    from certify.exact.encoding import Encoder
    from certify.exact.milp import Job

Method = Literal["exact", "lp", "crown", "ibp"]


class Stage(NamedTuple):
    name: str
    run: Callable[[Stages, Problem, float], None]
    methods: tuple[Method, ...] = ("crown", "lp", "exact")


STAGES = (
    Stage("ibp", Stages.intervals, ("ibp", "crown", "lp", "exact")),
    Stage("crown", Stages.crown),
    Stage("crown", partial(Stages.crown, tighten=0)),
    Stage("attack", partial(Stages.attack, steps=15), ("ibp", "crown", "lp", "exact")),
    Stage("alpha_crown", partial(Stages.crown, steps=10)),
    Stage("attack", partial(Stages.attack, steps=40, restarts=6), ("ibp", "crown", "lp", "exact")),
    Stage("alpha_crown", partial(Stages.crown, steps=20, tighten=10)),
)


class Queries(NamedTuple):
    """A batch of questions: does `specification` hold in `box`? `x` is a point of the box."""

    keys: Tensor
    x: Tensor
    box: Interval
    specification: Specification
    limit: Tensor  # seconds for each


@dataclass(frozen=True)
class Finding:
    """The answer to one query. `point` and `outputs` are those of a counterexample that the original model confirmed."""

    key: int
    verdict: Literal["certified", "falsified", "unknown"]
    lower: float | None
    upper: float | None
    decided_by: str | None
    reason: str | None
    unstable: int
    seconds: float
    point: Tensor | None
    outputs: Tensor | None


@dataclass
class Cascade:
    stages: Stages
    pool: Callable[[], Pool]
    method: Method
    solver: str
    attack: bool
    deadline: float = inf

    @cached_property
    def _encoder(self) -> Encoder:
        from certify.exact.encoding import Encoder  # SciPy takes a while to import, and bounds often suffice

        return Encoder(self.stages.graph)

    def batch_size(self, device: torch.device) -> int:
        """How many queries to pose at once."""
        return max(1, min(1024, 4 * chunk_elements(device) // self.stages.graph.neurons))

    def run(self, batches: Iterable[Queries], minimise: bool = False) -> Iterator[Finding]:
        """Findings as they come. Solvers work on one batch's leftovers while the next is being bounded."""
        jobs: list[Job] = []
        try:
            for queries in batches:
                findings, rest = self._bound(queries, minimise)
                if self.method in ("lp", "exact"):
                    jobs += self._submit(rest)
                else:
                    findings += _findings(rest, None, self._timeout(rest))
                yield from findings
                yield from self._collect(jobs, keep=len(queries.keys) + 64)
            yield from self._collect(jobs, keep=0)
        finally:
            for job in jobs:
                job.cancel()

    def _bound(self, queries: Queries, minimise: bool) -> tuple[list[Finding], Problem]:
        """The findings of the batched stages, and what they leave open."""
        started = monotonic()
        problem = self.stages.pose(*queries, minimise)
        findings: list[Finding] = []
        stages = [s for s in STAGES if self.method in s.methods and (self.attack or s.name != "attack")]
        for stage in [None, *stages]:
            if stage:
                left = float((problem.limit - problem.seconds).clamp(min=0).sum())
                stage.run(self.stages, problem, min(self.deadline, started + left))
            settled = ~problem.open.any(1)
            problem.seconds += (monotonic() - started) / len(problem)
            started = monotonic()
            if settled.any():
                findings += _findings(problem, stage.name if stage else "clean", None, settled)
                problem = problem.take(~settled)
            if not len(problem):
                break
        return findings, problem

    def _timeout(self, problem: Problem) -> str | None:
        late = monotonic() > self.deadline or bool(problem.seconds.sum() > problem.limit.sum())
        return "timeout" if late else None

    def _submit(self, problem: Problem) -> list[Job]:
        if not len(problem):
            return []
        from certify.exact.milp import Job

        # Likely quick ones first, so that a budget settles as many as it can.
        order = (problem.goal - problem.lower).clamp(min=0).sum(1).argsort()
        job = partial(Job, solver=self.solver, relax=self.method == "lp", deadline=self.deadline)
        return [job(problem.take(sample), self._encoder, self.pool()) for sample in order.split(1)]

    def _collect(self, jobs: list[Job], keep: int) -> Iterator[Finding]:
        """Findings of finished jobs, waiting until at most `keep` are left."""
        while True:
            waiting = {job: [future for future in job.futures.values() if not future.done()] for job in jobs}
            for job in [job for job, futures in waiting.items() if not futures]:
                jobs.remove(job)
                failure = job.finish(self.stages)
                if self.method == "exact":
                    failure = failure or "the least margin is within the tolerance of zero"
                yield from _findings(job.problem, "lp" if self.method == "lp" else "milp", failure)
            if len(jobs) <= keep:
                return
            wait([future for futures in waiting.values() for future in futures], return_when=FIRST_COMPLETED)


def _findings(problem: Problem, stage: str | None, failure: str | None, which: Tensor | None = None) -> list[Finding]:
    lower, upper = problem.lower.amin(1), problem.upper.amin(1)
    columns = (problem.keys, problem.certified, problem.falsified, lower, upper, problem.unstable, problem.seconds)
    rows = list(zip(*(column.tolist() for column in columns), strict=True))
    findings = []
    for i in range(len(problem)) if which is None else which.nonzero().flatten().tolist():
        key, certified, falsified, low, high, unstable, seconds = rows[i]
        reason = "rounding could exceed the margin" if low > 0 else failure or "the bounds are too loose"
        findings.append(
            Finding(
                key=key,
                verdict="falsified" if falsified else "certified" if certified else "unknown",
                lower=low if isfinite(low) else None,
                upper=high if isfinite(high) else None,
                decided_by=(stage or "attack") if certified or falsified else None,
                reason=None if certified or falsified else reason,
                unstable=unstable,
                seconds=seconds,
                point=problem.point[i].to("cpu", copy=True) if falsified else None,
                outputs=problem.outputs[i].to("cpu", copy=True) if falsified else None,
            )
        )
    return findings
