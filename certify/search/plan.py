"""The cascade as data: its stages in their order, the conditions under which they run, and its constants."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from certlight.certify.bounds.ascent import Effort
from certlight.certify.graph.graph import Graph
from certlight.certify.methods.exact import Method
from certlight.certify.regions.base import Region
from certlight.certify.search.attack import Attack, Pursue, Recall
from certlight.certify.search.costs import Knobs
from certlight.certify.search.cover import Cover
from certlight.certify.search.l2 import SdpCrown
from certlight.certify.search.milp import LpJob, MilpJob
from certlight.certify.search.problem import Problem
from certlight.certify.search.race import Branch
from certlight.certify.search.smt import SmtJob
from certlight.certify.search.solving import Solve
from certlight.certify.search.stages import (
    BatchStage,
    Context,
    DropHopeless,
    ForwardBounds,
    GiveUp,
    Intervals,
    LinearBounds,
    Stage,
)
from certlight.certify.search.tail import TailBounds
from certlight.certify.search.trial import Trial

_LINEAR: tuple[Method, ...] = ("crown", "lp", "exact")
_ALL: tuple[Method, ...] = ("ibp", *_LINEAR, "smt")


def _always(problem: Problem, context: Context) -> bool:
    return True


class Step(NamedTuple):
    """A stage in its place in a plan.

    Attributes:
        name: No two steps of a plan have the same.
        methods: Those that have this step.
        when: The step is skipped unless this holds when its turn comes.
        cost: Training waits for `instant` steps, even if it has a background. Under a budget, `cheap` steps run for
            every sample if they can, and `costly` ones share the time that this leaves.
    """

    name: str
    stage: Stage
    methods: tuple[Method, ...] = _LINEAR
    when: Callable[[Problem, Context], bool] = _always
    cost: Literal["instant", "cheap", "costly"] = "costly"

    def is_quick(self, device: torch.device) -> bool:
        """Whether training should wait for it. The background has only the CPU, so a GPU keeps all batched work."""
        return self.cost == "instant" if device.type == "cpu" else isinstance(self.stage, BatchStage)


@dataclass(frozen=True)
class Plan:
    """A sample goes through its method's `steps`, and then its `last` stages, until one settles it.

    A region that is searched in cells has only the stage `cover`, which puts cells through the others.
    """

    steps: tuple[Step, ...]
    last: Mapping[Method, tuple[Stage, ...]]
    cover: Stage
    knobs: Knobs

    def steps_for(self, method: Method, region: Region) -> list[Step]:
        if region.in_cells:
            return [Step("cover", self.cover)]
        last = [Step(type(stage).__name__, stage) for stage in self.last[method]]
        return [step for step in self.steps if method in step.methods] + last

    def check(self, method: Method, graph: Graph) -> None:
        """Refuse a network that the method's last stages could not take."""
        for stage in self.last[method]:
            stage.check(graph)

    def only(self, *names: str) -> Plan:
        """With no other steps than these before the last stages."""
        by_name = {step.name: step for step in self.steps}
        return replace(self, steps=tuple(by_name[name] for name in names))

    def with_knobs(self, **values: float) -> Plan:
        return replace(self, knobs=replace(self.knobs, **values))  # type: ignore[arg-type]


def _forward_pays(problem: Problem, context: Context) -> bool:
    return problem.region.fills_box and problem.knobs.forward_pays(problem.free_inputs, problem.undecided)


def _splits_inputs(problem: Problem, context: Context) -> bool:
    return context.settings.method == "exact" and context.settings.search != "milp" and problem.region.fills_box


def _splits_beat_hidden_bounds(problem: Problem, context: Context) -> bool:
    return _splits_inputs(problem, context) and not problem.knobs.backward_pays(problem.free_inputs, problem.undecided)


def _splits_beat_tuning(problem: Problem, context: Context) -> bool:
    """Tuned hidden bounds cost as much as some dozens of cells, in which up to six inputs are all halved."""
    return _splits_inputs(problem, context) and problem.free_inputs <= 6


def _tuning_comes_first(problem: Problem, context: Context) -> bool:
    return not _splits_beat_tuning(problem, context)


def _small_trees_come_first(problem: Problem, context: Context) -> bool:
    """On a CPU, many a tree costs less than the restarts and the tuned hidden bounds that would shrink it."""
    if _tracked_search_comes_first(problem, context):
        return False
    branches = context.settings.search != "milp" and not problem.minimise
    return branches and problem.device.type == "cpu" and _tuning_comes_first(problem, context)


def _tracks(problem: Problem, context: Context) -> bool:
    """Whether the samples are asked about at every epoch. Time is then short, and most of what is open is easy."""
    return problem.question.recalled is not None


def _asks_once(problem: Problem, context: Context) -> bool:
    return not _tracks(problem, context)


def _tracks_and_attacks(problem: Problem, context: Context) -> bool:
    return _tracks(problem, context) and context.settings.attack


def _tracked_search_comes_first(problem: Problem, context: Context) -> bool:
    """In a shallow network, tuned hidden bounds cost several times what the search that they would shorten does."""
    is_shallow = sum(not node.op.affine for node in problem.graph.nodes) <= 3
    on_a_cpu = problem.device.type == "cpu"
    return _tracks(problem, context) and is_shallow and on_a_cpu and _tuning_comes_first(problem, context)


def _attacks(problem: Problem, context: Context) -> bool:
    return context.settings.attack


def _attacks_early(problem: Problem, context: Context) -> bool:
    """Whether to attack before the hidden bounds: if that is far cheaper than they are, or if splits come first."""
    if not context.settings.attack:
        return False
    passes = _SHORT_ATTACK.steps * float(problem.open.sum(1).float().mean())
    return 16 * passes < problem.undecided or _splits_beat_hidden_bounds(problem, context)


def _milp_alone(problem: Problem, context: Context) -> Tensor:
    """The samples that skip branching. It is slow to find a least margin's last digits, so cheap programs do too."""
    search = context.settings.search
    if search == "auto" and problem.minimise and problem.graph.encodable and problem.region.encodable:
        first_lp = problem.knobs.milp_seconds(problem.graph, problem.bounds)
        return 32 * first_lp < problem.time_left.clamp(max=32)
    return torch.full_like(problem.seen.falsified, search == "milp")


_SHORT_ATTACK = Attack(steps=15)
_TUNING = LinearBounds("alpha_crown", steps=20, tighten=10, share=0.2, planes=True)
_SEARCH = (DropHopeless(), Solve(MilpJob, only=_milp_alone), Branch())

# `exact` has every bound that `crown` has. Where a search is likely to be quicker, it only gets a trial first.
DEFAULT = Plan(
    steps=(
        Step("intervals", Intervals(), ("ibp", *_LINEAR), cost="instant"),
        Step("crown on the last layers", TailBounds(), when=_tracks, cost="instant"),
        Step("crown on intervals", LinearBounds("crown"), cost="instant"),
        Step("remembered points", Recall(), _ALL, _tracks, cost="instant"),
        Step("pursuit", Pursue(steps=6), _ALL, _tracks_and_attacks, cost="cheap"),
        Step("forward bounds", ForwardBounds(), when=_forward_pays, cost="cheap"),
        Step("early attack", _SHORT_ATTACK, _ALL, _attacks_early, cost="cheap"),
        Step(
            "splits before hidden bounds",
            Trial(_SEARCH, patience=2, reserve=1.5, most_reserved=0.75),
            ("exact",),
            _splits_beat_hidden_bounds,
        ),
        # Half of this step would prove nothing, so it may take nearly all the time.
        Step("hidden bounds", LinearBounds("crown", tighten=0, share=0.95), cost="cheap"),
        Step("attack", _SHORT_ATTACK, _ALL, _attacks, cost="cheap"),
        Step("tuned margins", LinearBounds("alpha_crown", steps=10), when=_asks_once),
        Step("margins with planes", LinearBounds("alpha_crown", steps=10, planes=True), when=_tracks),
        Step("sdp-crown", SdpCrown()),
        Step(
            "short search",
            Trial((DropHopeless(), Branch()), patience=12, reserve=50, most_reserved=0.9, least_seconds=0),
            ("exact",),
            _small_trees_come_first,
        ),
        Step(
            "tracked search",
            Trial(_SEARCH, patience=100, reserve=0, most_reserved=0, least_seconds=0),
            ("exact",),
            _tracked_search_comes_first,
        ),
        Step("attack with restarts", Attack(steps=40, restarts=6, share=0.1), _ALL, _attacks),
        Step(
            "splits before tuning",
            Trial(_SEARCH, patience=inf, reserve=15, most_reserved=0.2),
            ("exact",),
            _splits_beat_tuning,
        ),
        Step("tuning in reserved time", replace(_TUNING, share=0.95), ("exact",), _splits_beat_tuning),
        Step("tuned hidden bounds", _TUNING, when=_tuning_comes_first),
    ),
    last={
        "ibp": (GiveUp(after="ibp"),),
        "crown": (GiveUp(after="alpha_crown"),),
        "lp": (DropHopeless(), Solve(LpJob)),
        "exact": _SEARCH,
        "smt": (DropHopeless(), Solve(SmtJob)),
    },
    cover=Cover(),
    knobs=Knobs(
        few_inputs=16,
        most_axes=64,
        forward_saving=24,
        seconds_a_stage=0.02,
        seconds_a_node=2e-5,
        seconds_a_product=6e-11,
        seconds_an_entry=2e-6,
        seconds_an_entry_and_binary=1e-8,
        seconds_an_entry_and_node=2e-8,
        seconds_a_neuron=4e-7,
        most_entries_a_product=4,
        root_effort=Effort(steps=24, step_size=1.3),
        child_effort=Effort(steps=8, step_size=0.5),
        cell_effort=Effort(steps=6),
        least_promise=0.02,
        few_rows=1 / 8,
        most_parts=32,
        pool_share=1 / 8,
        most_binaries=5_000,
        solver_grace=0.25,
        jobs_ahead=64,
        last_call=0.5,
        posing_reserve=1.5,
        batch_share=2,
    ),
)
