"""Projected gradient descent on margins. What it finds is only a candidate, for the user's model to confirm."""

from dataclasses import dataclass
from math import inf, prod
from time import monotonic

import torch
from torch import Tensor

from certlight.certify.devices import chunk_elements
from certlight.certify.graph.values import Form
from certlight.certify.search.problem import FEW_INPUTS, Problem
from certlight.certify.search.stages import BatchStage, Context


@dataclass
class Attack(BatchStage):
    """Descends on each open margin: from the corner where CROWN's bound is met, or else from random starts."""

    steps: int
    restarts: int = 0
    share: float = 0.5

    name = "attack"

    def improve(self, problem: Problem, context: Context, deadline: float) -> None:
        graph, device, shape = problem.graph, problem.device, problem.graph.nodes[0].shape
        restarts = self.restarts * (64 if prod(shape) <= FEW_INPUTS else 1)  # a gradient says little in a small space
        # All samples get the same draws, so that no result depends on who else is in the batch.
        draws = torch.rand(restarts, *shape, generator=torch.Generator().manual_seed(context.settings.seed)).to(device)
        draws[:6:2] = draws[:6:2].round()
        order = problem.proved.lower.argsort(1)  # the likeliest targets first: once one falls, the others need none
        pairs = problem.open.gather(1, order).T.nonzero().repeat_interleave(max(1, restarts), 0)
        queue = torch.stack([pairs[:, 1], order[pairs[:, 1], pairs[:, 0]], torch.arange(len(pairs), device=device)], 1)
        crown, size = problem.crown(), max(1, 4 * chunk_elements(device) // graph.neurons)
        while len(queue) and monotonic() < deadline:
            (samples, targets, turn), queue = queue[:size].unbind(1), queue[size:]
            if restarts:
                start = torch.lerp(*problem.region.box.take(samples).to(torch.float32), draws[turn % restarts])
            else:
                form = Form(problem.clauses.rows[samples, targets].float().sum(1), graph.nodes[-1].shape, samples)
                start = problem.region.minimiser(crown.substitute(graph.last, form)[0])
            problem.offer(samples, descend(problem, samples, targets, start, self.steps, deadline=deadline))
            queue = queue[problem.open[queue[:, 0], queue[:, 1]]]


def descend(
    problem: Problem,
    samples: Tensor,
    targets: Tensor,
    start: Tensor,
    steps: int,
    first: float = 0.5,
    deadline: float = inf,
) -> Tensor:
    """For each row of `start`, the point of its region with the least margin that was met on the way down.

    Steps shrink from the share `first` of the region's width to a hundredth of it.
    """
    rows, constants = (part.float() for part in problem.clauses.of(samples, targets))
    graph, region = problem.graph.take(samples).float32, problem.region.take(samples)
    x = best = (start if region.fills_box else region.project(start)).float()
    region, least, momentum = region.to(torch.float32), x.new_full((len(x),), torch.inf), torch.zeros_like(x)
    for step in range(steps + 1):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            margin = ((rows * graph(x)[:, None]).sum(-1) + constants).amax(-1)
            (gradient,) = torch.autograd.grad(margin.sum(), x)
        better = margin < least
        best, least = torch.where(better.view(-1, *[1] * (x.dim() - 1)), x, best), torch.where(better, margin, least)
        if monotonic() > deadline:
            break
        x = region.step(x, momentum.lerp_(gradient, 0.5), first * (0.01 / first) ** (step / steps))
    return best.detach()
