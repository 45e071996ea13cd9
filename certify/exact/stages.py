"""The cascade's batched stages. Each one raises lower bounds, or finds counterexamples, for the targets still open."""

from math import inf, prod
from time import monotonic

import torch
from torch import Tensor, nn

from certify.attack import descend
from certify.bounds.ball import Ball
from certify.bounds.crown import Crown, chunk_elements
from certify.bounds.drift import at_points, least
from certify.bounds.intervals import interval_minimum
from certify.bounds.rounding import Arithmetic, rounded_bounds
from certify.exact.problem import FEW_INPUTS, Problem, Specification
from certify.graph.lowering import lower, replay
from certify.graph.ops import Piecewise, ReLU
from certify.graph.values import Form, Interval


class Stages:
    """Works on problems about one model, which must stay in eval mode.

    With `strict`, only a negative margin is a counterexample: a classifier may keep its label in a tie.
    """

    def __init__(self, model: nn.Module, example: Tensor, *, strict: bool, seed: int) -> None:
        self.model, self.strict, self.seed, self.attacks = model, strict, seed, True
        self.graph = lower(model, example, torch.float64)
        self.graph32 = self.graph.to(dtype=torch.float32)

    def pose(
        self,
        keys: Tensor,
        x: Tensor,
        box: Interval,
        specification: Specification,
        limit: Tensor,
        ball: Ball | None,
        minimise: bool,
        arithmetic: Arithmetic,
    ) -> Problem:
        """A problem with its interval bounds, and with `x` as the first point tried."""
        bounds, rounding = rounded_bounds(self.graph, box, arithmetic)
        if ball:
            Crown(self.graph, bounds, ball=ball, rounding=rounding).tighten(first_only=True)
        unknown = torch.full_like(specification.constants[..., 0], inf)
        problem = Problem(
            keys=keys,
            specification=specification,
            bounds=bounds,
            rounding=rounding,
            ball=ball,
            overflows=rounding.overflows(),
            charge=torch.zeros_like(limit),
            drift=torch.zeros_like(limit),
            trusted=torch.zeros_like(keys, dtype=torch.bool),
            lower=-unknown,
            upper=unknown.clone(),
            point=x.clone(),
            outputs=torch.zeros_like(bounds[-1].lower),
            falsified=torch.zeros_like(keys, dtype=torch.bool),
            unstable=self.unstable(bounds),
            seconds=torch.zeros_like(limit),
            limit=limit,
            minimise=minimise,
        )
        self.offer(problem, torch.arange(len(keys), device=keys.device), x)
        return problem

    def unstable(self, bounds: list[Interval], dense_weight: int = 1) -> Tensor:
        """Each sample's count of ReLUs and other pairwise choices that the bounds leave open."""
        count = bounds[0].lower.new_zeros(len(bounds[0].lower), dtype=torch.long)
        for op, inputs in self.graph.nodes:
            if isinstance(op, Piecewise):
                undecided = op.undecided(bounds[inputs[0]]).flatten(1).sum(1)
                count += undecided // (1 if isinstance(op, ReLU) else 2) * (dense_weight if len(op.shape) == 1 else 1)
        return count

    def offer(self, problem: Problem, samples: Tensor, points: Tensor) -> None:
        """Take note of candidate counterexamples. This is the only way to `falsified`."""
        points = _inside(points, problem.box.take(samples))
        if problem.ball:
            points = problem.ball.take(samples).pull_in(points)
        margins = problem.specification.take(samples).margins(self.graph(points)).nan_to_num(inf, inf, inf)
        least, before = margins.amin(1), problem.upper.amin(1)
        problem.upper.scatter_reduce_(0, samples[:, None].expand_as(margins), margins, "amin")
        best = (least == problem.upper.amin(1)[samples]) & (least < before[samples])
        unsettled = best & ~problem.falsified[samples]
        problem.point[samples[unsettled]] = points[unsettled]
        for row in (best & (least <= 0)).nonzero().flatten().tolist():
            sample, outputs = samples[row : row + 1], replay(self.model, points[row : row + 1]).double()
            margin = float(problem.specification.take(sample).margins(outputs).min())
            if margin < 0 or (margin == 0 and not self.strict):
                problem.point[sample], problem.outputs[sample], problem.falsified[sample] = points[row], outputs, True

    def measure_charge(self, problem: Problem) -> None:
        """Find what rounding takes from each sample's weakest bound. Like `measure_drift`, this proves nothing."""
        charged = Crown(self.graph, problem.bounds, rounding=problem.rounding)
        problem.charge = _cost(charged, problem.specification.of_target(problem.lower.argmin(1)))

    def measure_drift(self, problem: Problem) -> None:
        """Find what float32 can take from each sample's margin at its best point so far."""
        rows = problem.specification.of_target(problem.upper.argmin(1))
        problem.drift = _cost(at_points(self.graph, problem.point), rows)

    def intervals(self, problem: Problem, deadline: float) -> None:
        rows, constants = problem.specification
        lower = interval_minimum(self.graph, problem.bounds, rows.flatten(1, 2), problem.rounding)
        lower = (lower.view_as(constants) + constants).amax(-1)
        problem.lower = torch.maximum(problem.lower, lower.nan_to_num(-inf, -inf, -inf))

    def crown(self, problem: Problem, deadline: float, *, steps: int = 0, tighten: int | None = None) -> None:
        """Bound the open margins with `steps` of slope tuning, after tightening hidden bounds with `tighten` steps."""
        crown = Crown(self.graph, problem.bounds, deadline, problem.ball, problem.rounding)
        if tighten is not None:
            crown.tighten(tighten)
            problem.overflows, problem.unstable = problem.rounding.overflows(), self.unstable(problem.bounds)
            self.intervals(problem, deadline)
        samples, targets = problem.open.nonzero().unbind(1)
        rows, constants = (part[samples, targets] for part in problem.specification)
        owner, rows = samples.repeat_interleave(rows.shape[1]), rows.flatten(0, 1)
        lower = crown.minima(
            len(self.graph.nodes) - 1,
            len(rows),
            lambda part: Form(rows[part], self.graph.nodes[-1].shape, owner[part]),
            steps,
            (problem.goal[samples, targets, None] - constants).flatten(),
        )
        problem.prove(samples, targets, (lower.view_as(constants) + constants).amax(-1))

    def attack(self, problem: Problem, deadline: float, *, steps: int, restarts: int = 0) -> None:
        """Descend on each open margin: from the corner where CROWN's bound is met, or else from random corners."""
        device, shape = problem.keys.device, self.graph.nodes[0].shape
        restarts *= 64 if prod(shape) <= FEW_INPUTS else 1  # a gradient says little in so small a space
        # All samples get the same draws, so that no result depends on who else is in the batch.
        draws = torch.rand(restarts, *shape, generator=torch.Generator().manual_seed(self.seed)).to(device)
        draws[:6:2] = draws[:6:2].round()
        order = problem.lower.argsort(1)  # the likeliest targets first: once one falls, the others need no attack
        pairs = problem.open.gather(1, order).T.nonzero().repeat_interleave(max(1, restarts), 0)
        queue = torch.stack([pairs[:, 1], order[pairs[:, 1], pairs[:, 0]], torch.arange(len(pairs), device=device)], 1)
        crown = Crown(self.graph, problem.bounds, ball=problem.ball)
        size = max(1, 4 * chunk_elements(device) // self.graph.neurons)
        while len(queue) and monotonic() < deadline:
            (samples, targets, turn), queue = queue[:size].unbind(1), queue[size:]
            if restarts:
                start = torch.lerp(*problem.box.take(samples).to(torch.float32), draws[turn % restarts])
            else:
                rows = problem.specification.rows[samples, targets].float()
                form = Form(rows.sum(1), self.graph.nodes[-1].shape, samples)
                start = crown.input_minimiser(crown.substitute(len(self.graph.nodes) - 1, form)[0])
            self._descend(problem, samples, targets, start, steps)
            queue = queue[problem.open[queue[:, 0], queue[:, 1]]]

    def candidates(self, problem: Problem, samples: Tensor, targets: Tensor, points: Tensor, steps: int) -> None:
        """Try points at which a relaxation is least, after `steps` of descent if attacks are on."""
        if steps and self.attacks:
            self._descend(problem, samples, targets, points, steps, first=0.1)
        else:
            self.offer(problem, samples, points)

    def _descend(
        self, problem: Problem, samples: Tensor, targets: Tensor, start: Tensor, steps: int, first: float = 0.5
    ) -> None:
        rows, constants = (part[samples, targets].float() for part in problem.specification)
        box, ball = problem.box.take(samples).to(torch.float32), problem.ball and problem.ball.take(samples)

        def margin(x: Tensor) -> Tensor:
            return ((rows * self.graph32(x)[:, None]).sum(-1) + constants).amax(-1)

        start = (ball.pull_in(start.double()) if ball else start).float()
        self.offer(problem, samples, descend(margin, box, start, steps, first, ball and ball.to(torch.float32)))


def _cost(crown: Crown, rows: Tensor) -> Tensor:
    """The most that `crown`'s rounding errors take from any of a sample's `rows`."""
    owner = torch.arange(len(rows), device=rows.device).repeat_interleave(rows.shape[1])
    exact, rounded = (least(each, rows.flatten(0, 1), owner) for each in (Crown(crown.graph, crown.bounds), crown))
    return (exact - rounded).view(len(rows), -1).amax(1).nan_to_num(0, inf)


def _inside(points: Tensor, box: Interval) -> Tensor:
    """The nearest points of the box, on float32's grid wherever the box holds such a number."""
    lower, upper = box.to(torch.float32)
    lower = torch.where(lower < box.lower, lower.nextafter(lower.new_tensor(inf)), lower)
    upper = torch.where(upper > box.upper, upper.nextafter(upper.new_tensor(-inf)), upper)
    return points.float().nan_to_num().clamp(lower, upper).double().clamp(*box)
