"""The stage that hands samples to a solver."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from certlight.certify.graph.graph import Graph
from certlight.certify.search.jobs import Job
from certlight.certify.search.problem import Problem
from certlight.certify.search.stages import Context, Stage, Work


@dataclass
class Solve(Stage):
    """Starts a job of this `kind` for each sample, or `only` for some. It does not wait for them."""

    kind: type[Job]
    only: Callable[[Problem, Context], Tensor] | None = None

    def check(self, graph: Graph) -> None:
        self.kind.check(graph)

    def run(self, problem: Problem, context: Context) -> Work:
        chosen = self.only(problem, context) if self.only else torch.ones_like(problem.seen.falsified)
        order = problem.by_promise()
        context.jobs.final += [context.jobs.start(self.kind, problem.one(i)) for i in order[chosen[order]].tolist()]
        yield from ()
        return problem.take(~chosen) if chosen.any() else problem
