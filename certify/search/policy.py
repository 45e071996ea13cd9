"""Which stages a method has, in which order, and which samples go to the MILP and which to branching."""

from typing import NamedTuple

import torch
from torch import Tensor

from certlight.certify.methods.exact import Method, SearchSettings
from certlight.certify.search.attack import Attack
from certlight.certify.search.branching import Branch, can_branch
from certlight.certify.search.input_splits import carries_forward
from certlight.certify.search.milp import LpJob, MilpJob
from certlight.certify.search.problem import Problem, open_choices
from certlight.certify.search.smt import SmtJob
from certlight.certify.search.solving import Solve
from certlight.certify.search.stages import BatchStage, Context, DropHopeless, GiveUp, Intervals, LinearBounds, Stage

# In unstable ReLUs, a dense layer's counted thrice for their long rows. Up to the first, the MILP needs no help from
# branching; past the second it stalls.
MILP_FIRST, MILP_HOPELESS = 60, 350

# From the cheapest to the dearest, and whether splitting very few inputs would do better in a large network.
STAGES: tuple[tuple[BatchStage, bool], ...] = (
    (Intervals(), False),
    (LinearBounds("crown"), False),
    (LinearBounds("crown", tighten=0), True),
    (Attack(steps=15), False),
    (LinearBounds("alpha_crown", steps=10), True),
    (Attack(steps=40, restarts=6), True),
    (LinearBounds("alpha_crown", steps=20, tighten=10), True),
)


def _suits_the_milp(problem: Problem, context: Context, most: int) -> Tensor:
    possible = context.settings.search == "auto" and problem.graph.encodable and problem.region.encodable
    return (open_choices(problem.graph, problem.bounds, dense_weight=3) <= most) & possible


def _milp_alone(problem: Problem, context: Context) -> Tensor:
    if context.settings.search == "milp" or not can_branch(problem):
        return torch.ones_like(problem.seen.falsified)
    return _suits_the_milp(problem, context, MILP_HOPELESS if problem.minimise else MILP_FIRST)


def _milp_as_a_rival(problem: Problem, context: Context) -> Tensor:
    return _suits_the_milp(problem, context, MILP_HOPELESS)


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
    "exact": Plan(_ALL, (DropHopeless(), Solve(MilpJob, only=_milp_alone), Branch(_milp_as_a_rival)), branches=True),
    "smt": Plan((), (DropHopeless(), Solve(SmtJob))),
}


def is_quick(stage: Stage, device: torch.device) -> bool:
    """Whether training should wait for it, even if it could run in the background, which has only the CPU."""
    return stage in [each for each, _ in STAGES[: 2 if device.type == "cpu" else None]]


def stages_for(problem: Problem, settings: SearchSettings) -> list[Stage]:
    plan = PLANS[settings.method]
    wanted = (*plan.bounds, *["attack"] * settings.attack)
    splits_soon = plan.branches and settings.search != "milp" and carries_forward(problem)
    return [*(stage for stage, dear in STAGES if stage.name in wanted and not (dear and splits_soon)), *plan.last]
