"""The cascade: stages from the cheapest to the dearest, each on what the earlier ones left open."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from math import inf
from time import monotonic

from certlight.certify.graph import TINY
from certlight.certify.methods.exact import SearchSettings
from certlight.certify.search import policy
from certlight.certify.search.findings import Ending, Finding, after_second_look
from certlight.certify.search.jobs import Jobs
from certlight.certify.search.problem import Network, Problem, Question
from certlight.certify.search.stages import Context, ended
from certlight.certify.settings import Arithmetic
from certlight.certify.solvers.pool import Pool
from certlight.certify.wrappers import resolution


@dataclass
class Cascade:
    """Answers questions about one network, until `deadline` on the monotonic clock."""

    network: Network
    settings: SearchSettings
    pool: Callable[[], Pool]
    deadline: float = inf

    def __post_init__(self) -> None:
        for stage in policy.PLANS[self.settings.method].last:
            stage.check(self.network.graph)

    def run(
        self, questions: Iterable[Question], minimise: bool = False, arithmetic: Arithmetic | None = None
    ) -> Iterator[Finding]:
        """Findings as they come. A sample that float32's rounding may have kept open gets a second look at the end."""
        again: list[tuple[Finding, Question]] = []
        for ending in self._endings(questions, minimise, arithmetic or self.settings.arithmetic):
            doubtful = ending.doubtful()
            for row, finding in ending.findings().items():
                if doubtful[row]:
                    problem = ending.problem.one(row)
                    again.append(
                        (finding, replace(problem.question, limit=problem.time_left, start=problem.seen.point))
                    )
                else:
                    yield finding
        if again:
            first = {finding.key: finding for finding, _ in again}
            for finding in self.run((question for _, question in again), minimise, "real"):
                yield after_second_look(first[finding.key], finding)

    def _endings(self, questions: Iterable[Question], minimise: bool, arithmetic: Arithmetic) -> Iterator[Ending]:
        """Solvers work on one batch's leftovers while the next is being bounded."""
        context = Context(self.settings, self.deadline, Jobs(self.pool, self.settings, self.deadline))
        needed = max(TINY, resolution(self.network.model, arithmetic))
        try:
            for question in questions:
                started, question = monotonic(), replace(question, clauses=replace(question.clauses, needed=needed))
                with context.jobs.sharing_cores():
                    problem = Problem.pose(self.network, question, arithmetic, minimise)
                problem.seconds += (monotonic() - started) / len(problem)
                problem = yield from ended(problem, "clean", ~problem.open.any(1))
                for stage in policy.stages_for(problem, self.settings) if len(problem) else ():
                    problem = yield from stage.run(problem, context)
                    if not len(problem):
                        break
                yield from context.jobs.collect(keep=len(question.keys) + 64)
            yield from context.jobs.collect(keep=0)
        finally:
            context.jobs.cancel()
