"""The cascade: stages from the cheapest to the dearest, each on what the earlier ones left open."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass
from functools import cached_property, partial
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor

from certify.bounds.ball import Ball
from certify.bounds.crown import chunk_elements
from certify.exact.branching import Branching, Tree, can_branch, has_few_inputs
from certify.exact.findings import Finding, findings_of
from certify.exact.milp import Job, MilpJob, Part
from certify.exact.pool import Pool
from certify.exact.problem import Problem, Specification
from certify.exact.program import Layer
from certify.exact.smt import SmtJob, layers_of
from certify.exact.stages import Stages
from certify.graph.values import Interval

if TYPE_CHECKING:
    from certify.exact.encoding import Encoder

Method = Literal["exact", "lp", "crown", "ibp", "smt"]
Search = Literal["auto", "milp", "branching"]

# In unstable ReLUs: up to here the MILP is the faster, and past here it stalls.
MILP_FIRST, MILP_HOPELESS = 60, 250


class Stage(NamedTuple):
    name: str
    run: Callable[[Stages, Problem, float], None]
    methods: tuple[Method, ...] = ("crown", "lp", "exact")


_ALL: tuple[Method, ...] = ("ibp", "crown", "lp", "exact", "smt")
STAGES = (
    Stage("ibp", Stages.intervals, ("ibp", "crown", "lp", "exact")),
    Stage("crown", Stages.crown),
    Stage("crown", partial(Stages.crown, tighten=0)),
    Stage("attack", partial(Stages.attack, steps=15), _ALL),
    Stage("alpha_crown", partial(Stages.crown, steps=10)),
    Stage("attack", partial(Stages.attack, steps=40, restarts=6), _ALL),
    Stage("alpha_crown", partial(Stages.crown, steps=20, tighten=10)),
)


class Queries(NamedTuple):
    """A batch of questions: does `specification` hold in `box`, or its part within `ball`? `x` is a point of it."""

    keys: Tensor
    x: Tensor
    box: Interval
    specification: Specification
    limit: Tensor  # seconds for each
    ball: Ball | None = None


@dataclass
class Cascade:
    stages: Stages
    pool: Callable[[], Pool]
    method: Method
    solver: str
    attack: bool
    deadline: float = inf
    search: Search = "auto"

    @cached_property
    def _encoder(self) -> Encoder:
        from certify.exact.encoding import Encoder  # SciPy takes a while to import, and bounds often suffice

        return Encoder(self.stages.graph)

    @cached_property
    def _layers(self) -> list[Layer]:
        return layers_of(self.stages.graph)

    def batch_size(self, device: torch.device) -> int:
        """How many queries to pose at once."""
        return max(1, min(1024, 4 * chunk_elements(device) // self.stages.graph.neurons))

    def run(self, batches: Iterable[Queries], minimise: bool = False) -> Iterator[Finding]:
        """Findings as they come. Solvers work on one batch's leftovers while the next is being bounded."""
        jobs: list[Job] = []
        self.stages.attacks = self.attack
        try:
            for queries in batches:
                findings, rest = self._bound(queries, minimise)
                yield from findings
                if self.method in ("ibp", "crown"):
                    yield from findings_of(rest, None, self._timeout(rest))
                elif len(rest):
                    yield from self._search(rest, jobs)
                yield from self._collect(jobs, keep=len(queries.keys) + 64)
            yield from self._collect(jobs, keep=0)
        finally:
            for job in jobs:
                job.cancel()

    def _bound(self, queries: Queries, minimise: bool) -> tuple[list[Finding], Problem]:
        """The findings of the batched stages, and what they leave open."""
        started = monotonic()
        problem = self.stages.pose(*queries, minimise)
        if self.method == "smt":
            problem.scale, problem.tolerance = self.stages.errors(problem.bounds, problem.specification)
        findings: list[Finding] = []
        stages = [s for s in STAGES if self.method in s.methods and (self.attack or s.name != "attack")]
        for stage in [None, *stages]:
            if stage:
                left = float((problem.limit - problem.seconds).clamp(min=0).sum())
                stage.run(self.stages, problem, min(self.deadline, started + left / 2))  # half is kept for the rest
            settled = ~problem.open.any(1)
            problem.seconds += (monotonic() - started) / len(problem)
            started = monotonic()
            if settled.any():
                findings += findings_of(problem, stage.name if stage else "clean", None, settled)
                problem = problem.take(~settled)
            if not len(problem):
                break
        return findings, problem

    def _timeout(self, problem: Problem) -> str | None:
        late = monotonic() > self.deadline or bool(problem.seconds.sum() > problem.limit.sum() / 2)
        return "timeout" if late else None

    def _search(self, problem: Problem, jobs: list[Job]) -> Iterator[Finding]:
        """Share the samples between branching, which runs here, and the solvers, whose `jobs` may outlast it."""
        unstable = self.stages.unstable(problem.bounds)
        branch = torch.full_like(problem.falsified, self.method == "exact" and self.search != "milp")
        branch &= can_branch(problem)
        if self.search == "auto":
            branch &= (unstable > MILP_FIRST) & (not problem.minimise)
        promising = (unstable <= MILP_HOPELESS) & (self.search == "auto")
        # A GPU leaves the cores idle, so there both work on a sample, and the first answer counts.
        race = branch & promising & self._races(problem.keys.device)
        order = problem.by_promise()
        for sample in order[(~branch | race)[order]].split(1) if (~branch | race).any() else ():
            jobs.append(self._start(problem.take(sample)))
        if not branch.any():
            return
        rivals = {key: job for job in jobs if (key := int(job.problem.keys)) in problem.keys[race].tolist()}
        jobs[:] = [job for job in jobs if job not in rivals.values()]
        movable = ((promising & ~race)[branch] & (not has_few_inputs(problem))).tolist()
        branching = Branching(
            self.stages, problem.take(branch), self.deadline, lambda tree: movable[tree.sample] and _stalled(tree)
        )
        try:
            while branching.busy:
                for handover in branching.step():
                    rival = rivals.pop(int(handover.problem.keys), None)
                    unsettled = bool(handover.problem.open.any())
                    if unsettled and rival:
                        jobs.append(rival)
                    elif unsettled and handover.failure != "timeout":
                        jobs.append(self._start(handover.problem, handover.parts))
                    else:
                        if rival:
                            rival.cancel()
                        yield from findings_of(handover.problem, "branching", handover.failure)
                for key, rival in list(rivals.items()):
                    if all(future.done() for future in rival.futures):
                        for finding in self._finish(rivals.pop(key)):
                            if finding.verdict != "unknown":
                                branching.drop(key)
                                yield finding
                yield from self._collect(jobs, keep=len(jobs))
        finally:
            jobs += rivals.values()

    @staticmethod
    def _races(device: torch.device) -> bool:
        return device.type != "cpu"

    def _start(self, problem: Problem, parts: list[Part] | None = None) -> Job:
        parts = parts or [Part(target) for target in problem.open[0].nonzero().flatten().tolist()]
        common = problem, parts, self.pool(), self.deadline
        if self.method == "smt":
            return SmtJob(*common, self._layers).start()
        return MilpJob(*common, self._encoder, self.solver, relax=self.method == "lp").start()

    def _finish(self, job: Job) -> list[Finding]:
        failure = job.finish(self.stages)
        if self.method == "exact":
            failure = failure or "the least margin is within the tolerance of zero"
        return findings_of(job.problem, "milp" if self.method == "exact" else self.method, failure)

    def _collect(self, jobs: list[Job], keep: int) -> Iterator[Finding]:
        """Findings of finished jobs, waiting until at most `keep` are left."""
        while True:
            waiting = {job: [future for future in job.futures if not future.done()] for job in jobs}
            for job in [job for job, futures in waiting.items() if not futures]:
                jobs.remove(job)
                yield from self._finish(job)
            if len(jobs) <= keep:
                return
            wait([future for futures in waiting.values() for future in futures], return_when=FIRST_COMPLETED)


def _stalled(tree: Tree) -> bool:
    """Whether, at its pace so far, a search will not end in time."""
    return tree.seconds > 0.2 * tree.limit and tree.closed < tree.seconds / tree.limit
