"""The cascade: stages from the cheapest to the most costly, each on what the earlier ones left open."""

from collections.abc import Callable, Generator, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from math import inf
from time import monotonic
from typing import NamedTuple

import torch
from torch import Tensor

from certlight.certify.devices import halve_chunks
from certlight.certify.graph import TINY
from certlight.certify.graph.modules import device_of
from certlight.certify.methods.exact import SearchSettings
from certlight.certify.network import Network
from certlight.certify.results.records import PENDING
from certlight.certify.search.findings import Ending, Finding, after_second_look
from certlight.certify.search.jobs import Jobs
from certlight.certify.search.plan import Plan, Step
from certlight.certify.search.problem import Problem, Question
from certlight.certify.search.stages import Context, ended
from certlight.certify.settings import Arithmetic
from certlight.certify.solvers.pool import Pool
from certlight.certify.wrappers import lead_of


class Paused(NamedTuple):
    """A problem, and the steps that it has yet to go through."""

    problem: Problem
    steps: list[Step]


class Unposed(NamedTuple):
    """Stands for the questions about these samples, when it is too late even to pose them."""

    keys: Tensor


@dataclass
class Cascade:
    """Answers questions about one network, until `deadline` on the monotonic clock. `Driver` sets it up."""

    network: Network
    arithmetic: Arithmetic
    settings: SearchSettings
    plan: Plan
    pool: Pool
    deadline: float
    proofs: bool  # whether findings come with their evidence
    to_come: int = 0  # the samples that are yet to be posed, if that is known

    def __post_init__(self) -> None:
        self._last_call = max(self.deadline, monotonic()) + self.plan.knobs.last_call

    @property
    def is_over(self) -> bool:
        """From now on, a question gets no work at all."""
        return monotonic() > self._last_call

    def run(
        self,
        questions: Iterable[Question | Paused | Unposed],
        minimise: bool = False,
        arithmetic: Arithmetic | None = None,
        pause: Callable[[Paused], None] | None = None,
    ) -> Generator[Finding, None, None]:
        """Findings as they come. A sample that float32's rounding may have kept open gets a second look at the end.

        `pause` takes over the problems that the quick stages leave open. Their findings here are unknown.
        """
        arithmetic = arithmetic or self.arithmetic
        unasked: list[int] = []
        first_looks: dict[int, Finding] = {}
        second_looks: list[Question] = []
        for ending in self._endings(self._in_time(questions, unasked), minimise, arithmetic, pause):
            looks_again = ending.needs_second_look()
            for row, finding in ending.findings().items():
                if looks_again[row]:
                    problem = ending.problem.one(row)
                    first_looks[finding.key] = finding
                    question = replace(problem.question, limit=problem.time_left, start=problem.seen.point)
                    second_looks.append(question.on(device_of(self.network.model)))
                else:
                    yield finding
        yield from (Finding(key, "unknown", arithmetic, reason="timeout") for key in unasked)
        if second_looks:
            for finding in self.run(second_looks, minimise, "real"):
                yield after_second_look(first_looks[finding.key], finding)

    def _in_time(
        self, questions: Iterable[Question | Paused | Unposed], unasked: list[int]
    ) -> Iterator[Question | Paused]:
        """The questions that come before the last call. The keys of the others go to `unasked`."""
        for question in questions:
            if isinstance(question, Unposed) or (isinstance(question, Question) and self.is_over):
                unasked += question.keys.tolist()
            else:
                yield question

    def _endings(
        self,
        questions: Iterable[Question | Paused],
        minimise: bool,
        arithmetic: Arithmetic,
        pause: Callable[[Paused], None] | None,
    ) -> Iterator[Ending]:
        """Solvers work on one batch's leftovers while the next is being bounded."""
        jobs = Jobs(lambda: self.pool, self.settings, self.deadline)
        context = Context(self.settings, self.deadline, jobs, self._ask)
        try:
            for question in questions:
                for problem, steps in self._posed(question, minimise, arithmetic, jobs):
                    size = len(problem)
                    yield from self._through(steps, problem, context, pause)
                    yield from jobs.collect(keep=size + self.plan.knobs.jobs_ahead)
            yield from jobs.collect(keep=0)
        finally:
            jobs.cancel()

    def _through(
        self, steps: list[Step], problem: Problem, context: Context, pause: Callable[[Paused], None] | None
    ) -> Iterator[Ending]:
        batch = len(problem)
        self.to_come = max(0, self.to_come - batch)
        posing = float(problem.seconds.mean())
        began = monotonic() - posing * batch
        has_share = False
        problem = yield from ended(problem, "clean", ~problem.open.any(1))
        for position, step in enumerate(steps):
            if not (size := len(problem)):
                return
            if not step.when(problem, context):
                continue
            if pause and not step.is_quick(problem.device):
                yield Ending(problem, "background", PENDING)
                pause(Paused(replace(problem, model=torch.nn.Module()), steps[position:]))
                return
            if step.cost == "costly" and not has_share:
                context = context._replace(deadline=min(context.deadline, self._share(batch, began)))
                has_share = True
            problem = yield from step.stage.run(problem, context)
            if step.name == "intervals" and len(problem) < size:
                # Intervals settle samples here, so the other steps leave time for those of the later batches.
                reserved = self.plan.knobs.posing_reserve * self.to_come * posing
                context = context._replace(deadline=self.deadline - reserved)

    def _share(self, batch: int, began: float) -> float:
        """The deadline for a batch's costly steps. It leaves later batches their cheap steps, and time to search."""
        now = monotonic()
        spare = max(0.0, self.deadline - now - self.to_come * (now - began) / batch)
        return now + spare * min(1.0, self.plan.knobs.batch_share * batch / (batch + self.to_come))

    def _ask(self, network: Network, question: Question, arithmetic: Arithmetic, deadline: float) -> Iterator[Finding]:
        """Put the cells of a geometry or a patch through a cascade of their own."""
        settings = copy(self.settings)
        settings.attack &= settings.method == "exact"  # in the other methods it would take nearly all the time
        cascade = replace(self, network=network, settings=settings, deadline=deadline, to_come=0)
        return cascade.run([question], arithmetic=arithmetic)

    def _posed(
        self, question: Question | Paused, minimise: bool, arithmetic: Arithmetic, jobs: Jobs
    ) -> Iterator[Paused]:
        """The question as one problem, or as several if memory runs out."""
        if isinstance(question, Paused):
            yield question
            return
        lead = max(question.clauses.lead, lead_of(self.network.model))
        needed = question.clauses.needed
        if needed > -inf:
            needed = TINY if arithmetic == "real" else max(needed, lead)
        waiting = [replace(question, clauses=replace(question.clauses, needed=needed, lead=lead))]
        while waiting:
            question = waiting.pop()
            started = monotonic()
            try:
                with jobs.sharing_cores():
                    problem = Problem.pose(self.network, question, arithmetic, minimise, self.proofs, self.plan.knobs)
            except torch.OutOfMemoryError:
                if not (half := len(question.keys) // 2):
                    raise
                halve_chunks(question.keys.device)
                waiting += [question.take(slice(half, None)), question.take(slice(half))]
                continue
            problem.seconds += (monotonic() - started) / len(problem)
            yield Paused(problem, self.plan.steps_for(self.settings.method, problem.region))
