"""The two ways to branch: on a ReLU's sign, or on an input's range. Each bounds and splits a batch of subproblems."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import cycle
from math import inf, prod
from typing import NamedTuple

import torch
from torch import Tensor

from certify.bounds.crown import Crown, Tunings, chunk_elements
from certify.bounds.forward import tighten_forward
from certify.bounds.rounding import Rounding
from certify.exact.problem import Problem
from certify.exact.stages import Stages
from certify.graph.ops import ReLU, Tuning
from certify.graph.values import Form, Interval

MANY_NEURONS = 2000  # past this, a backward pass for each neuron costs more than it saves in input splits
FORWARD_INPUTS = 3  # with more, the looser forward bounds need too many splits


def carries_forward(stages: Stages, problem: Problem) -> bool:
    """Whether input splits with forward bounds beat any backward pass to the hidden neurons."""
    return stages.graph.neurons > MANY_NEURONS and problem.ball is None and problem.free_inputs <= FORWARD_INPUTS


class Domains(NamedTuple):
    """A batch of subproblems, each of them a part of one sample's allowed set."""

    sample: Tensor
    lower: Tensor  # (domains, targets); ∞ for a target that is closed here, or left to other domains
    depth: Tensor
    state: tuple[Tensor, ...]  # the splitter's own

    def take(self, rows: Tensor | slice) -> Domains:
        return Domains(self.sample[rows], self.lower[rows], self.depth[rows], tuple(t[rows] for t in self.state))

    @property
    def size(self) -> int:
        return len(self.sample)

    @property
    def bytes(self) -> int:
        return sum(t.nbytes for t in (self.lower, *self.state))

    @staticmethod
    def join(parts: list[Domains]) -> Domains:
        if len(parts) == 1:
            return parts[0]
        sample, lower, depth, state = zip(*parts, strict=True)
        columns = zip(*state, strict=True)
        return Domains(torch.cat(sample), torch.cat(lower), torch.cat(depth), tuple(map(torch.cat, columns)))


class Outcome(NamedTuple):
    """What became of a batch. Together, the three cover it."""

    closed: Tensor  # (domains, targets): the proved bound where a target was closed, in all or part of it, or else ∞
    children: Domains
    stuck: Domains  # open, with nothing left to split


def _descents() -> Iterator[int]:
    """Steps of descent from each round's candidates. Every fourth round can afford some."""
    return cycle((0, 0, 0, 10))


class ReluSplitter:
    """β-CROWN (Wang et al. 2021), for targets of one term. A domain has one target, and a sign for some ReLUs."""

    def __init__(self, stages: Stages, problem: Problem) -> None:
        self.stages, self.problem, graph = stages, problem, stages.graph
        self.crown = Crown(graph, problem.bounds, ball=problem.ball, rounding=problem.rounding)
        self.shapes = {i: node.shape for i, node in graph.steps() if isinstance(node.op, ReLU)}
        self.size = max(8, min(8192, 3 * chunk_elements(problem.keys.device) // graph.neurons))
        self._descents = _descents()

    def roots(self, sample: int) -> Domains:
        (targets,) = self.problem.open[sample].nonzero().unbind(1)
        lower = self.problem.lower[sample].expand(len(targets), -1)
        lower = torch.where(torch.arange(lower.shape[1], device=lower.device) == targets[:, None], lower, inf)
        side = targets.new_zeros(len(targets), sum(map(prod, self.shapes.values())), dtype=torch.int8)
        theta = torch.full_like(side, 0.5, dtype=torch.float16)
        return Domains(torch.full_like(targets, sample), lower, torch.zeros_like(targets), (side, theta))

    def layers(self, flat: Tensor) -> dict[int, Tensor]:
        parts = flat.split([prod(shape) for shape in self.shapes.values()], 1)
        return {i: part.reshape(-1, *shape) for (i, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def _tunings(self, side: Tensor, theta: Tensor) -> Tunings:
        sides, thetas = self.layers(side), self.layers(theta)
        return {i: Tuning(thetas[i].to(torch.float32, copy=True), sides[i]) for i in self.shapes}

    def _flat(self, layers: list[Tensor], like: Tensor) -> Tensor:
        return torch.cat([like.new_zeros(len(like), 0), *(layer.flatten(1) for layer in layers)], 1)

    def _bound(self, form: Form, tunings: Tunings) -> Tensor:
        return self.crown.minimum(len(self.stages.graph.nodes) - 1, form, tunings)

    def expand(self, domains: Domains) -> Outcome:
        problem, sample, (side, theta) = self.problem, domains.sample, domains.state
        before, target = domains.lower.min(1)
        rows, constants = (part[sample, target, 0] for part in problem.specification)
        goal, last = problem.goal[sample, target], len(self.stages.graph.nodes) - 1
        form, tunings = Form(rows.float(), (rows.shape[1],), sample), self._tunings(side, theta)
        steps = 8 if domains.depth.all() else 24  # all but the roots start from their parents' parameters
        # The search leaves rounding errors out, so it aims past the goal.
        self.crown.optimise(last, form, tunings, steps, goal - constants + 2 * problem.charge[sample])
        at_input, constant = self.crown.substitute(last, form, tunings)
        rough = (self.crown.input_minimum(at_input) + constant + constants).nan_to_num(-inf, -inf, -inf)
        theta = self._flat([t.theta for i in self.shapes if (t := tunings[i]).theta is not None], rough.float())

        # Float32 only steers the search. A domain is closed by float64.
        lower = before.clone()
        if len(hopeful := (rough > goal).nonzero().flatten()):
            exact = Form(rows[hopeful], form.shape, sample[hopeful])
            proved = self._bound(exact, self._tunings(side[hopeful], theta[hopeful])) + constants[hopeful]
            lower[hopeful] = torch.maximum(before[hopeful], proved.nan_to_num(-inf, -inf, -inf))
        closed = torch.where((domains.lower < inf) & (lower > goal)[:, None], lower[:, None], inf)

        left = (lower <= goal).nonzero().flatten()
        left = left[rough[left].argsort(descending=True)]  # the worst go on top of the stack
        worst = left[-max(4, len(left) // 16) :]
        if len(worst):
            corners = Form(at_input.coefficients[worst], at_input.shape, sample[worst])
            points = self.crown.input_minimiser(corners)
            self.stages.candidates(problem, sample[worst], target[worst], points, next(self._descents))
        rest = Domains(sample, domains.lower, domains.depth, (side, theta)).take(left)
        gaps = self._flat([_gaps(tunings[i]) for i in self.shapes], rough.float())[left]
        stuck = ~(gaps > 0).any(1)
        parents = rest.take(~stuck)
        if not parents.size:
            return Outcome(closed, parents, rest)
        parent_form = Form(rows[left][~stuck].float(), form.shape, parents.sample)
        neuron = self._choose(parent_form, parents, gaps[~stuck])
        side, theta = _split(parents, neuron)
        children = parents._replace(state=()).take(torch.arange(parents.size, device=side.device).repeat_interleave(2))
        return Outcome(
            closed, children._replace(depth=children.depth + 1, state=(side, theta.half())), rest.take(stuck)
        )

    def _choose(self, form: Form, parents: Domains, gaps: Tensor) -> Tensor:
        """Filtered smart branching (De Palma et al. 2021): try the ReLUs whose chords cost the most."""
        sizes, neurons = gaps.topk(min(4, gaps.shape[1]))
        if neurons.shape[1] == 1:
            return neurons[:, 0]
        twice = Form(form.coefficients.repeat_interleave(2, 0), form.shape, parents.sample.repeat_interleave(2))
        tried = [self._bound(twice, self._tunings(*_split(parents, neuron))) for neuron in neurons.T]
        gains = torch.stack(tried).view(len(tried), -1, 2).sum(2).T
        scores = torch.where(sizes > 0, gains.nan_to_num(-1e30, 1e30, -1e30), -inf)
        return neurons.gather(1, scores.argmax(1, keepdim=True))[:, 0]


def _gaps(tuning: Tuning) -> Tensor:
    """How much of the bound each unstable ReLU's chord gives away. One under its lower line comes last."""
    assert tuning.rows is not None
    intercept = tuning.lines[torch.float32][1]
    return intercept * ((-tuning.rows).relu() + 0.005 * tuning.rows.abs())


def _split(parents: Domains, neuron: Tensor) -> tuple[Tensor, Tensor]:
    """Each row twice: with its `neuron` off, and on."""
    (side, theta), index = parents.state, neuron.repeat_interleave(2)[:, None]
    signs = side.new_tensor([-1, 1]).repeat(len(neuron))[:, None]
    return side.repeat_interleave(2, 0).scatter_(1, index, signs), theta.repeat_interleave(2, 0).scatter_(1, index, 0)


class InputSplitter:
    """Halves the input box, and bounds every layer anew in each half. A domain carries its parent's bounds."""

    def __init__(self, stages: Stages, problem: Problem) -> None:
        self.stages, self.problem = stages, problem
        self.size = max(4, min(8192, chunk_elements(problem.keys.device) // stages.graph.neurons // 2))
        self._forward = carries_forward(stages, problem)
        self._descents = _descents()

    def roots(self, sample: int) -> Domains:
        problem, index = self.problem, self.problem.keys.new_tensor([sample])
        lower = torch.where(problem.open[index], problem.lower[index], inf)
        state = tuple(bound[index] for interval in problem.bounds for bound in interval)
        return Domains(index, lower, torch.zeros_like(index), state)

    def expand(self, domains: Domains) -> Outcome:
        problem, graph, sample = self.problem, self.stages.graph, domains.sample
        bounds = [Interval(*pair) for pair in zip(domains.state[::2], domains.state[1::2], strict=True)]
        rounding = Rounding.of(graph, bounds[0], problem.rounding.arithmetic)  # a small box has smaller errors
        crown = Crown(graph, bounds, rounding=rounding)
        if self._forward:
            tighten_forward(graph, bounds, rounding)
        else:
            crown.tighten(new_box=True)
        specification, goal = problem.specification.take(sample), problem.goal[sample]

        owner, target = (domains.lower < inf).nonzero().unbind(1)
        rows, constants = (part[owner, target] for part in specification)
        form = Form(rows.flatten(0, 1), graph.nodes[-1].shape, owner.repeat_interleave(rows.shape[1]))
        form, constant = crown.substitute(len(graph.nodes) - 1, form)
        terms = ((crown.input_minimum(form) + constant).view_as(constants) + constants).nan_to_num(-inf, -inf, -inf)
        slopes = form.coefficients.reshape(*terms.shape, -1).nan_to_num(0, 0, 0)
        bound, term = terms.max(1)
        bound, aim = torch.maximum(bound, domains.lower[owner, target]), goal[owner, target]

        # Clip (Zhou et al. 2025): a counterexample lies where every term's linear bound is still under the goal.
        box = Interval(bounds[0].lower.flatten(1)[owner], bounds[0].upper.flatten(1)[owner])
        level = aim.nextafter(aim.new_tensor(inf))
        clipped = _clip(box, slopes, level[:, None] - terms)
        done = (bound > aim) | (clipped.lower > clipped.upper).any(1)
        cut = (clipped.lower > box.lower).any(1) | (clipped.upper < box.upper).any(1)
        proved = torch.where(bound > aim, bound, torch.where(cut, level, inf))
        closed = torch.full_like(domains.lower, inf).index_put_((owner, target), proved)
        lower = torch.full_like(domains.lower, inf).index_put_((owner, target), torch.where(done, inf, bound))

        owner, target, clipped, leading = owner[~done], target[~done], clipped.take(~done), term[~done]
        slopes = slopes[~done]
        slope = slopes[torch.arange(len(slopes), device=slopes.device), leading]
        index, whole = owner[:, None].expand_as(slope), bounds[0].lower.flatten(1)
        low = torch.full_like(whole, inf).scatter_reduce_(0, index, clipped.lower, "amin")
        high = torch.full_like(whole, -inf).scatter_reduce_(0, index, clipped.upper, "amax")
        if len(owner):
            worst = bound[~done].argsort()[: max(4, len(owner) // 8)]
            points = torch.where(slope > 0, *clipped)[worst].view(-1, *graph.nodes[0].shape)
            self.stages.candidates(problem, sample[owner[worst]], target[worst], points, next(self._descents))

        left = (lower < inf).any(1).nonzero().flatten()
        left = left[lower[left].amin(1).argsort(descending=True)]
        # The input that moves the bounds the most is split. The constant keeps any other from staying wide for good.
        influence = torch.zeros_like(whole).index_add_(0, owner, slopes.abs().sum(1))
        influence = influence / (influence.amax(1, keepdim=True) + 1e-300) + 0.15
        axis = ((high - low) * influence)[left].argmax(1, keepdim=True)
        low, high = low[left], high[left]
        start, stop = low.gather(1, axis), high.gather(1, axis)
        middle = (start + stop) / 2
        state = tuple(bound for interval in bounds[1:] for bound in interval)
        rest = Domains(sample, lower, domains.depth, state).take(left)
        stuck = (rest.depth > 200) | ~(middle[:, 0] > start[:, 0])
        pairs = (~stuck).nonzero().flatten().repeat_interleave(2)
        children = rest.take(pairs)
        lows = torch.stack([low, low.scatter(1, axis, middle)], 1)[~stuck].view(-1, *graph.nodes[0].shape)
        highs = torch.stack([high.scatter(1, axis, middle), high], 1)[~stuck].view(-1, *graph.nodes[0].shape)
        children = children._replace(depth=children.depth + 1, state=(lows, highs, *children.state))
        return Outcome(closed, children, rest.take(stuck))


def _clip(box: Interval, slopes: Tensor, allowance: Tensor) -> Interval:
    """The part of each box in which no term, of these `slopes`, rises by more than its `allowance` from its least."""
    reach = (allowance[..., None] / slopes.abs() * (1 + 2.0**-50)).nan_to_num(inf, inf, -inf)
    upper = torch.where(slopes > 0, box.lower[:, None] + reach, inf).amin(1)
    lower = torch.where(slopes < 0, box.upper[:, None] - reach, -inf).amax(1)
    lower, upper = lower.nextafter(lower.new_tensor(-inf)), upper.nextafter(upper.new_tensor(inf))
    return Interval(torch.maximum(box.lower, lower), torch.minimum(box.upper, upper))  # crossed, if there is none
