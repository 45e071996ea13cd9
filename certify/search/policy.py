"""Which stages a method has, in which order, and which samples go to the MILP and which to branching."""

from typing import NamedTuple

import torch
from torch import Tensor

from certlight.certify.methods.exact import Method, SearchSettings
from certlight.certify.regions.base import Region
from certlight.certify.search.attack import Attack
from certlight.certify.search.costs import backward_pays, forward_pays, milp_seconds
from certlight.certify.search.cover import Cover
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
    Provided,
    Stage,
)

_FIRST_ATTACK = Attack(steps=15)


def _splits_inputs(problem: Problem, context: Context) -> bool:
    settings = context.settings
    return PLANS[settings.method].branches and settings.search != "milp" and problem.region.fills_box


def _forward_pays(problem: Problem, context: Context) -> bool:
    return problem.region.fills_box and forward_pays(problem.free_inputs, problem.undecided)


def _backward_pays(problem: Problem, context: Context) -> bool:
    return not _splits_inputs(problem, context) or backward_pays(problem.free_inputs, problem.undecided)


def _attack_is_cheaper(problem: Problem, context: Context) -> bool:
    """By far, than the hidden bounds. Otherwise it comes after them, and is spared the targets that they close."""
    passes = _FIRST_ATTACK.steps * float(problem.open.sum(1).float().mean())
    return 16 * passes < problem.undecided


def _attack_is_due(problem: Problem, context: Context) -> bool:
    """Unless it has run already, and the bounds at whose corners it starts are the same."""
    return _backward_pays(problem, context) or not _attack_is_cheaper(problem, context)


def _tuning_pays(problem: Problem, context: Context) -> bool:
    """Tuned hidden bounds cost as much as some dozens of cells, in which few inputs are all halved."""
    few_cells = _splits_inputs(problem, context) and problem.free_inputs <= 6
    return _backward_pays(problem, context) and not few_cells


# From the cheapest to the dearest.
STAGES: tuple[BatchStage | Provided, ...] = (
    Intervals(),
    LinearBounds("crown"),
    Provided(ForwardBounds(), _forward_pays),
    Provided(_FIRST_ATTACK, _attack_is_cheaper),
    Provided(LinearBounds("crown", tighten=0, share=0.95), _backward_pays),  # half of it would prove nothing
    Provided(_FIRST_ATTACK, _attack_is_due),
    Provided(LinearBounds("alpha_crown", steps=10), _backward_pays),
    Provided(Attack(steps=40, restarts=6, share=0.1), _backward_pays),
    Provided(LinearBounds("alpha_crown", steps=20, tighten=10, share=0.2), _tuning_pays),
)


def _milp_alone(problem: Problem, context: Context) -> Tensor:
    """Branching is slow to find a least margin to its last digits, so there the MILP gets what it can manage."""
    search, encodable = context.settings.search, problem.graph.encodable and problem.region.encodable
    if search == "auto" and problem.minimise and encodable:
        return 32 * milp_seconds(problem.graph, problem.bounds) < problem.time_left.clamp(max=32)
    return torch.full_like(problem.seen.falsified, search == "milp")


class Plan(NamedTuple):
    """A method: the `bounds` among `STAGES` that it uses, and what comes `last`."""

    bounds: tuple[str, ...]
    last: tuple[Stage, ...]
    branches: bool = False


_ALL = ("ibp", "crown", "alpha_crown")
PLANS: dict[Method, Plan] = {
    "ibp": Plan(("ibp",), (GiveUp(after="ibp"),)),
    "crown": Plan(_ALL, (GiveUp(after="alpha_crown"),)),
    "lp": Plan(_ALL, (DropHopeless(), Solve(LpJob))),
    "exact": Plan(_ALL, (DropHopeless(), Solve(MilpJob, only=_milp_alone), Branch()), branches=True),
    "smt": Plan((), (DropHopeless(), Solve(SmtJob))),
}


def is_quick(stage: Stage, device: torch.device) -> bool:
    """Whether training should wait for it, even if it could run in the background, which has only the CPU."""
    return stage in STAGES[: 2 if device.type == "cpu" else None]


def is_dear(stage: Stage) -> bool:
    """Whether it comes after plain CROWN and the first attack, which settle most of the samples that can be."""
    return stage not in STAGES[:6]


def stages_for(settings: SearchSettings, region: Region) -> list[Stage]:
    if region.in_cells:
        return [Cover()]
    plan = PLANS[settings.method]
    wanted = (*plan.bounds, *["attack"] * settings.attack)
    return [*(stage for stage in STAGES if stage.name in wanted), *plan.last]
