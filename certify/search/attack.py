"""Projected gradient descent on margins. What it finds is only a candidate, for the user's model to confirm."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf, prod
from time import monotonic

import torch
from torch import Tensor

from certlight.certify.devices import chunk_elements
from certlight.certify.graph.values import Form
from certlight.certify.regions.base import Region
from certlight.certify.search.problem import Problem
from certlight.certify.search.stages import BatchStage, Context


@dataclass
class Attack(BatchStage):
    """Descends on each open margin: from the corner where CROWN's bound is met, or else from random starts.

    A gradient says little in a small space, so a network with few inputs gets `small_space` times the `restarts`.
    """

    steps: int
    restarts: int = 0
    share: float = 0.5
    small_space: int = 64

    name = "attack"

    def improve(self, problem: Problem, context: Context, deadline: float) -> None:
        graph = problem.graph
        draws = self._draws(problem, context.settings.seed)
        queue = _attempts(problem, max(1, len(draws)))
        size = max(1, 4 * chunk_elements(problem.device) // graph.neurons)
        crown = problem.crown()
        while len(queue) and monotonic() < deadline:
            samples, targets, turn = queue[:size].unbind(1)
            if self.restarts:
                start = torch.lerp(*problem.region.box.take(samples).to(torch.float32), draws[turn % len(draws)])
            else:
                form = Form(problem.clauses.rows[samples, targets].float().sum(1), graph.nodes[-1].shape, samples)
                start = problem.region.minimiser(crown.substitute(graph.last, form)[0])
            problem.offer(samples, descend(problem, samples, targets, start, self.steps, deadline=deadline))
            queue = queue[size:]
            queue = queue[problem.open[queue[:, 0], queue[:, 1]]]

    def _draws(self, problem: Problem, seed: int) -> Tensor:
        """Points of the unit box. All samples get the same, so that no result depends on who else is in the batch."""
        shape = problem.graph.nodes[0].shape
        restarts = self.restarts * (self.small_space if prod(shape) <= problem.knobs.few_inputs else 1)
        draws = torch.rand(restarts, *shape, generator=torch.Generator().manual_seed(seed)).to(problem.device)
        draws[:6:2] = draws[:6:2].round()  # a few corners
        return draws


class Recall(BatchStage):
    """Tries the point at which each sample's last search found its least margin."""

    name = "attack"

    def improve(self, problem: Problem, context: Context, deadline: float) -> None:
        recalled = problem.question.recalled
        assert recalled is not None
        if len(samples := (recalled != problem.region.centre).flatten(1).any(1).nonzero().flatten()):
            problem.offer(samples, recalled[samples])


@dataclass
class Pursue(BatchStage):
    """Descends from each sample's best point so far, on the open margin that is least there: one row for a sample."""

    steps: int

    name = "attack"

    def improve(self, problem: Problem, context: Context, deadline: float) -> None:
        targets = problem.seen.upper.masked_fill(~problem.open, inf).argmin(1)
        size = max(1, 4 * chunk_elements(problem.device) // problem.graph.neurons)
        for samples in torch.arange(len(problem), device=problem.device).split(size):
            if monotonic() < deadline:
                start = problem.seen.point[samples]
                problem.offer(samples, descend(problem, samples, targets[samples], start, self.steps, 0.5, deadline))


def _attempts(problem: Problem, repeats: int) -> Tensor:
    """Rows of a sample, an open target and a running number. Likely targets go first, since one success is enough."""
    order = problem.proved.lower.argsort(1)
    ranks, samples = problem.open.gather(1, order).T.nonzero().repeat_interleave(repeats, 0).unbind(1)
    return torch.stack([samples, order[samples, ranks], torch.arange(len(samples), device=problem.device)], 1)


def descend(
    problem: Problem,
    samples: Tensor,
    targets: Tensor,
    start: Tensor,
    steps: int,
    first: float = 0.5,
    deadline: float = inf,
) -> Tensor:
    """`downhill` on the graph in float32, for these pairs of a sample and a target."""
    rows, constants = (part.float() for part in problem.clauses.of(samples, targets))
    graph = problem.graph.take(samples).float32
    region = problem.region.take(samples)
    start = (start if region.fills_box else region.project(start)).float()

    def margin(x: Tensor) -> Tensor:
        return ((rows * graph(x)[:, None]).sum(-1) + constants).amax(-1)

    return downhill(margin, region.to(torch.float32), start, steps, first, deadline)


def downhill(
    margin_at: Callable[[Tensor], Tensor],
    region: Region,
    start: Tensor,
    steps: int,
    first: float = 0.5,
    deadline: float = inf,
) -> Tensor:
    """For each row of `start`, the point of its region with the least margin that was met on the way down.

    Steps shrink from the share `first` of the region's width to a hundredth of it.
    """
    x = best = start
    least = x.new_full((len(x),), torch.inf)
    momentum = torch.zeros_like(x)
    for step in range(steps + 1):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            margin = margin_at(x)
            (gradient,) = torch.autograd.grad(margin.sum(), x)
        better = margin < least
        best = torch.where(better.view(-1, *[1] * (x.dim() - 1)), x, best)
        least = torch.where(better, margin, least)
        if monotonic() > deadline:
            break
        x = region.step(x, momentum.lerp_(gradient, 0.5), first * (0.01 / first) ** (step / steps))
    return best.detach()
