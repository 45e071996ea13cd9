"""The jobs that one run of the cascade has given to the pool."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from certify.exact.findings import Ending
from certify.exact.milp import Engine, Job, MilpJob, Part
from certify.exact.pool import Pool
from certify.exact.problem import Problem
from certify.exact.program import Layer
from certify.exact.smt import SmtJob, layers_of
from certify.exact.stages import Stages

if TYPE_CHECKING:
    from certify.exact.encoding import Encoder


@dataclass
class Solvers:
    """`jobs` have the last word on their samples. `rivals`, by key, only count if they beat branching to a verdict."""

    stages: Stages
    pool: Callable[[], Pool]
    method: str
    engine: Engine
    deadline: float
    jobs: list[Job] = field(default_factory=list)
    rivals: dict[int, Job] = field(default_factory=dict)

    @cached_property
    def _encoder(self) -> Encoder:
        from certify.exact.encoding import Encoder  # SciPy takes a while to import, and bounds often suffice

        return Encoder(self.stages.graph)

    @cached_property
    def _layers(self) -> list[Layer]:
        return layers_of(self.stages.graph)

    def start(self, problem: Problem, parts: list[Part] | None = None) -> Job:
        """Work on `parts` of a problem of one sample; by default on all of its open targets."""
        parts = parts or [Part(target) for target in problem.open[0].nonzero().flatten().tolist()]
        common = problem, parts, self.pool(), self.deadline
        if self.method == "smt":
            return SmtJob(*common, self.stages.graph, self._layers).start()
        return MilpJob(*common, self._encoder, self.engine).start()

    def _finish(self, job: Job) -> Ending:
        failure = job.finish(self.stages)
        if self.method == "exact":
            failure = failure or "the least margin is so close to zero that rounding could exceed it"
        return Ending(job.problem, "milp" if self.method == "exact" else self.method, failure)

    def collect(self, keep: int) -> Iterator[Ending]:
        """The endings of finished jobs, waiting until at most `keep` are left."""
        while True:
            waiting = {job: job.waiting for job in self.jobs}
            for job in [job for job, futures in waiting.items() if not futures]:
                self.jobs.remove(job)
                yield self._finish(job)
            if len(self.jobs) <= keep:
                return
            wait([future for futures in waiting.values() for future in futures], return_when=FIRST_COMPLETED)

    def winners(self) -> list[Ending]:
        finished = [self.rivals.pop(key) for key, rival in list(self.rivals.items()) if not rival.waiting]
        endings = [self._finish(rival) for rival in finished]
        return [end for end in endings if end.problem.certified | end.problem.falsified | end.problem.blurred]

    @contextmanager
    def sharing_cores(self) -> Iterator[None]:
        """Leave busy solvers their cores: torch's threads wait for each other, so one that is held up stalls all."""
        threads, busy = torch.get_num_threads(), sum(len(job.waiting) for job in (*self.jobs, *self.rivals.values()))
        fewer = max(1, threads - min(busy, self.pool().size)) if busy else threads
        try:
            if fewer < threads:
                torch.set_num_threads(fewer)
            yield
        finally:
            if fewer < threads:
                torch.set_num_threads(threads)

    def cancel(self) -> None:
        for job in (*self.jobs, *self.rivals.values()):
            job.cancel()
