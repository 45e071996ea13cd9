"""The cascade: stages from the cheapest to the dearest, each on what the earlier ones left open."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from time import monotonic
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from certify.bounds.ball import Ball
from certify.bounds.crown import chunk_elements
from certify.bounds.rounding import Arithmetic
from certify.exact.branching import Branching, can_branch
from certify.exact.findings import Ending, Finding, after_second_look
from certify.exact.milp import Engine
from certify.exact.pool import Pool
from certify.exact.problem import Problem, Specification
from certify.exact.solvers import Solvers
from certify.exact.splitting import carries_forward
from certify.exact.stages import Stages
from certify.graph.values import Interval

Method = Literal["exact", "lp", "crown", "ibp", "smt"]
Search = Literal["auto", "milp", "branching"]

# In unstable ReLUs, a dense layer's counted thrice for their long rows. Up to the first, the MILP needs no help from
# branching; past the second it stalls.
MILP_FIRST, MILP_HOPELESS = 60, 350


class Stage(NamedTuple):
    name: str
    run: Callable[[Stages, Problem, float], None]
    methods: tuple[Method, ...] = ("crown", "lp", "exact")
    dear: bool = True  # in a large network with very few inputs, splitting them does better


STAGES = (
    Stage("ibp", Stages.intervals, ("ibp", "crown", "lp", "exact"), dear=False),
    Stage("crown", Stages.crown, dear=False),
    Stage("crown", partial(Stages.crown, tighten=0)),
    Stage("attack", partial(Stages.attack, steps=15), get_args(Method), dear=False),
    Stage("alpha_crown", partial(Stages.crown, steps=10)),
    Stage("attack", partial(Stages.attack, steps=40, restarts=6), get_args(Method)),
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
    arithmetic: Arithmetic = "float32"
    trust_solver: bool = False

    def batch_size(self, device: torch.device) -> int:
        """How many queries to pose at once."""
        return max(1, min(1024, 8 * chunk_elements(device) // self.stages.graph.neurons))

    def run(self, batches: Iterable[Queries], minimise: bool = False) -> Iterator[Finding]:
        """Findings as they come. A sample that float32's rounding may have kept open gets a second look at the end."""
        again: list[tuple[Finding, Queries]] = []
        for ending in self._endings(batches, minimise):
            doubtful = ending.doubtful()
            for row, finding in ending.findings().items():
                if doubtful[row]:
                    again.append((finding, _asked_again(ending.problem, row)))
                else:
                    yield finding
        if again:
            first = {finding.key: finding for finding, _ in again}
            for finding in replace(self, arithmetic="real").run((queries for _, queries in again), minimise):
                yield after_second_look(first[finding.key], finding)

    def _endings(self, batches: Iterable[Queries], minimise: bool) -> Iterator[Ending]:
        """Solvers work on one batch's leftovers while the next is being bounded."""
        engine = Engine(self.solver, relax=self.method == "lp", trust_solver=self.trust_solver)
        solvers = Solvers(self.stages, self.pool, self.method, engine, self.deadline)
        self.stages.attacks = self.attack
        try:
            for queries in batches:
                with solvers.sharing_cores():
                    endings, rest = self._bound(queries, minimise)
                yield from endings
                if self.method in ("ibp", "crown"):
                    last = "ibp" if self.method == "ibp" else "alpha_crown"
                    yield Ending(rest, last, self._timeout(rest), ~rest.falsified)
                    yield Ending(rest, "attack", None, rest.falsified)
                else:
                    if (hopeless := rest.blurred | rest.overflows).any():
                        yield Ending(rest, "attack", None, hopeless)
                        rest = rest.take(~hopeless)
                    if len(rest):
                        yield from self._search(rest, solvers)
                yield from solvers.collect(keep=len(queries.keys) + 64)
            yield from solvers.collect(keep=0)
        finally:
            solvers.cancel()

    def _bound(self, queries: Queries, minimise: bool) -> tuple[list[Ending], Problem]:
        """The samples that the batched stages settle, and what they leave open."""
        started = monotonic()
        problem = self.stages.pose(*queries, minimise, self.arithmetic)
        endings: list[Ending] = []
        stages = [s for s in STAGES if self.method in s.methods and (self.attack or s.name != "attack")]
        if self.method == "exact" and self.search != "milp" and carries_forward(self.stages, problem):
            stages = [stage for stage in stages if not stage.dear]
        for stage in [None, *stages]:
            if stage:
                left = float((problem.limit - problem.seconds).clamp(min=0).sum())
                stage.run(self.stages, problem, min(self.deadline, started + left / 2))  # half is kept for the rest
            settled = ~problem.open.any(1)
            problem.seconds += (monotonic() - started) / len(problem)
            started = monotonic()
            if settled.any():
                endings.append(Ending(problem, stage.name if stage else "clean", None, settled))
                problem = problem.take(~settled)
            if not len(problem):
                break
        if len(problem) and monotonic() < self.deadline:
            self.stages.measure_charge(problem)
            if self.arithmetic == "float32" and self.method not in ("ibp", "crown"):
                self.stages.measure_drift(problem)
        return endings, problem

    def _timeout(self, problem: Problem) -> str | None:
        late = monotonic() > self.deadline or bool(problem.seconds.sum() > problem.limit.sum() / 2)
        return "timeout" if late else None

    def _search(self, problem: Problem, solvers: Solvers) -> Iterator[Ending]:
        """Share the samples between branching, which runs here, and the solvers, whose jobs may outlast it."""
        size, auto = self.stages.unstable(problem.bounds, dense_weight=3), self.search == "auto"
        branch = torch.full_like(problem.falsified, self.method == "exact" and self.search != "milp")
        branch &= can_branch(problem)
        if auto:
            branch &= size > (MILP_HOPELESS if problem.minimise else MILP_FIRST)
        order = problem.by_promise()
        solvers.jobs += [solvers.start(problem.take(sample)) for sample in order[~branch[order]][:, None]]
        if not branch.any():
            return
        hopeful = set(problem.keys[branch & (size <= MILP_HOPELESS) & auto].tolist())
        branching = Branching(self.stages, problem.take(branch), self.deadline)
        while branching.busy:
            # A GPU leaves the cores idle. On a CPU, the MILP joins in only where branching is not quick.
            for tree in branching.trees:
                if tree.key in hopeful and (tree.slow or problem.keys.is_cuda):
                    hopeful.remove(tree.key)
                    solvers.rivals[tree.key] = solvers.start(branching.problem_of(tree))
            with solvers.sharing_cores():
                handovers = branching.step()
            for key, rest, parts, failure in handovers:
                if rival := solvers.rivals.pop(key, None):
                    rival.cancel()
                if rest.open.any() and not rest.blurred and failure != "timeout":
                    solvers.jobs.append(solvers.start(rest, parts))
                else:
                    yield Ending(rest, "branching", failure)
            for ending in solvers.winners():
                branching.drop(int(ending.problem.keys))
                yield ending
            yield from solvers.collect(keep=len(solvers.jobs))


def _asked_again(problem: Problem, row: int) -> Queries:
    """One sample's query, from the best point so far, with the time that it has left."""
    sample = problem.keys.new_tensor([row])
    return Queries(
        problem.keys[sample],
        problem.point[sample],
        problem.box.take(sample),
        problem.specification.take(sample),
        (problem.limit - problem.seconds)[sample],
        problem.ball and problem.ball.take(sample),
    )
