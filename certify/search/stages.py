"""What a stage is, and the stages that bound a whole batch at once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from certlight.certify.bounds.crown import Crown
from certlight.certify.bounds.drift import at_points, least
from certlight.certify.bounds.forward import tighten_forward
from certlight.certify.bounds.ledger import Choices, leaves, step
from certlight.certify.devices import in_smaller_chunks
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.values import Form
from certlight.certify.methods.exact import SearchSettings
from certlight.certify.network import Network
from certlight.certify.search.findings import Ending, Finding
from certlight.certify.search.jobs import Jobs
from certlight.certify.search.problem import Problem, Question, open_choices
from certlight.certify.search.promising import promising_planes
from certlight.certify.settings import Arithmetic

Work = Generator[Ending, None, Problem]  # yields the samples that end, and returns those that go on


class Context(NamedTuple):
    """What the stages of one run share."""

    settings: SearchSettings
    deadline: float
    jobs: Jobs
    ask: Callable[[Network, Question, Arithmetic, float], Iterator[Finding]]  # a cascade of its own, with a deadline


class Stage(ABC):
    def check(self, graph: Graph) -> None:  # noqa: B027 (most stages take any graph)
        """Refuse a network before any work is done on it."""

    @abstractmethod
    def run(self, problem: Problem, context: Context) -> Work: ...


class BatchStage(Stage):
    """Raises lower bounds, or finds counterexamples, for the targets still open. `name` goes into `decided_by`."""

    name: str
    share = 0.5  # of the time that is left, the most that it may take

    @abstractmethod
    def improve(self, problem: Problem, context: Context, deadline: float) -> None: ...

    def run(self, problem: Problem, context: Context) -> Work:
        started = monotonic()
        left = float(problem.time_left.clamp(min=0).sum())
        with context.jobs.sharing_cores():
            deadline = min(context.deadline, started + self.share * left)
            with suppress(torch.OutOfMemoryError):  # whatever it has proved by then holds
                in_smaller_chunks(problem.device, lambda: self.improve(problem, context, deadline))
        problem.seconds += (monotonic() - started) / len(problem)
        return (yield from ended(problem, self.name, ~problem.open.any(1)))


def ended(problem: Problem, stage: str, which: Tensor) -> Work:
    """End `which` of the samples at `stage`, and return the others."""
    if not which.any():
        return problem
    yield Ending(problem, stage, None, which)
    return problem.take(~which)


class Intervals(BatchStage):
    name = "ibp"

    def improve(self, problem: Problem, context: Context, deadline: float) -> None:
        lower = problem.clauses.least_margins(problem.graph, problem.bounds, problem.rounding)
        if problem.ledger:
            note = step("intervals")
            closes = _closes(problem, problem.proved.lower, lower)
            for steps, _, _ in problem.ledger.by_sample(np.flatnonzero(closes.any(1))):
                steps.append(note)
        problem.prove(slice(None), slice(None), lower)


def _closes(problem: Problem, known: Tensor, found: Tensor) -> np.ndarray:
    return ((found > problem.clauses.needed) & ~(known > problem.clauses.needed)).cpu().numpy()


@dataclass
class LinearBounds(BatchStage):
    """Bounds the open margins with `steps` of slope tuning, after tightening hidden bounds with `tighten` steps."""

    name: str
    steps: int = 0
    tighten: int | None = None
    share: float = 0.5
    planes: bool = False

    def improve(self, problem: Problem, context: Context, deadline: float) -> None:
        graph = problem.graph
        crown = problem.crown(deadline)
        if self.planes:
            crown.planes = promising_planes(problem)
        if self.tighten is not None:
            crown.cone = problem.cone()
            with crown._limited_to(0.9):  # only a pass over the margins turns hidden bounds into a verdict
                crown.tighten(self.tighten)
            problem.proved.overflows = problem.rounding.overflows()
            problem.proved.unstable = open_choices(graph, problem.bounds)
            Intervals().improve(problem, context, deadline)
        bound_margins(problem, crown, self.steps)


def bound_margins(problem: Problem, crown: Crown, steps: int = 0) -> None:
    """Prove what `crown` gives for the open targets, with `steps` of slope tuning."""
    graph = crown.graph
    samples, targets = problem.open.nonzero().unbind(1)
    constants = problem.clauses.constants[samples, targets]
    goal = (problem.goal[samples, targets, None] - constants).flatten()
    pair_of_row = torch.arange(len(goal), device=goal.device) // constants.shape[1]
    term_of_row = torch.arange(len(goal), device=goal.device) % constants.shape[1]

    def part_of_rows(part: slice) -> Form:
        owner, target = samples[pair_of_row[part]], targets[pair_of_row[part]]
        rows = problem.clauses.rows_of_terms(owner, target, term_of_row[part])
        return Form(rows, graph.nodes[-1].shape, owner)

    terms = crown.minima(graph.last, len(goal), part_of_rows, steps, goal).view_as(constants) + constants
    if problem.ledger:
        _note_leaves(problem, samples, targets, terms, crown.choices)
    problem.prove(samples, targets, terms.amax(-1))


class ForwardBounds(BatchStage):
    """With few free inputs, one pass forward settles most of the ReLUs that would each need a pass backward."""

    name = "crown"

    def improve(self, problem: Problem, context: Context, deadline: float) -> None:
        if monotonic() > deadline:
            return
        tighten_forward(problem.graph, problem.bounds, problem.rounding, problem.free_inputs)
        if problem.ledger:
            problem.ledger.carried_forward(problem.axes())
        problem.proved.overflows = problem.rounding.overflows()
        problem.proved.unstable = open_choices(problem.graph, problem.bounds)
        LinearBounds(self.name).improve(problem, context, deadline)


def _note_leaves(problem: Problem, samples: Tensor, targets: Tensor, terms: Tensor, choices: Choices) -> None:
    """Write a step of the proof for each pair of a sample and a target that the best of its `terms` now closes."""
    assert problem.ledger
    lower, best = terms.max(-1)
    (closed,) = _closes(problem, problem.proved.lower[samples, targets], lower).nonzero()
    sample, target, term = (each.cpu().numpy()[closed] for each in (samples, targets, best))
    rows = closed * terms.shape[1] + term
    weights = np.float32(1) * (term[:, None] == np.arange(terms.shape[1]))
    for steps, _, own in problem.ledger.by_sample(sample):
        steps.append(leaves(target[own], weights[own], (), choices.of_rows(rows[own]), duals=False))


@dataclass
class GiveUp(Stage):
    """Ends the samples of a method that has only bounds. `after` names the last stage of those."""

    after: str

    def run(self, problem: Problem, context: Context) -> Work:
        if _has_time(problem, context):
            _measure_rounding_cost(problem)
        late = monotonic() > context.deadline or bool(problem.seconds.sum() > problem.time_left.sum())
        yield Ending(problem, self.after, "timeout" if late else None, ~problem.seen.falsified)
        yield Ending(problem, "attack", None, problem.seen.falsified)
        return problem.take(slice(0))


class DropHopeless(Stage):
    """Ends the samples for which rounding rules out a proof, so that no search is spent on them."""

    def run(self, problem: Problem, context: Context) -> Work:
        started = monotonic()
        if _has_time(problem, context):
            _measure_rounding_cost(problem)
            if problem.rounding.arithmetic != "real":
                rows = problem.clauses.rows_of_target(problem.seen.upper.argmin(1))
                at_worst = at_points(problem.graph, problem.seen.point, problem.rounding.arithmetic)
                problem.seen.drift = _cost(at_worst, rows)
        problem.seconds += (monotonic() - started) / len(problem)
        return (yield from ended(problem, "attack", problem.unprovable | problem.proved.overflows))


def _has_time(problem: Problem, context: Context) -> bool:
    return monotonic() < context.deadline and bool((problem.time_left > 0).any())


def _measure_rounding_cost(problem: Problem) -> None:
    """Find what rounding takes from each sample's weakest bound. This proves nothing."""
    charged = Crown(problem.graph, problem.bounds, rounding=problem.rounding)
    problem.proved.rounding_cost = _cost(charged, problem.clauses.rows_of_target(problem.proved.lower.argmin(1)))


def _cost(crown: Crown, rows: Tensor) -> Tensor:
    """The most that `crown`'s rounding errors take from any of a sample's `rows`."""
    owner = torch.arange(len(rows), device=rows.device).repeat_interleave(rows.shape[1])
    exact, rounded = (least(each, rows.flatten(0, 1), owner) for each in (Crown(crown.graph, crown.bounds), crown))
    return (exact - rounded).view(len(rows), -1).amax(1).nan_to_num(0, torch.inf)
