"""CROWN: linear bounds substituted back to the input (Zhang et al. 2018), with optimised slopes (Xu et al. 2021)."""

from collections.abc import Callable
from functools import cached_property
from math import inf
from time import monotonic

import torch
from torch import Tensor

from certify.bounds.intervals import margin_matrix
from certify.graph.graph import Graph, Node
from certify.graph.ops import Add, Affine, Conv, Dense, Op, Piecewise, Relaxation, Reshape
from certify.graph.values import Form, Interval


def chunk_elements(device: torch.device) -> int:
    """How many numbers one tensor of a batch should hold: a CPU is fastest within its caches."""
    return 2**19 if device.type == "cpu" else 2**25


class Ascent:
    """Adam, going uphill within bounds. torch.optim would import the compiler, which takes longer than most proofs."""

    def __init__(self, rate: float, ceiling: float = inf) -> None:
        self.rate, self.ceiling, self.steps = rate, ceiling, 0
        self.moments: dict[int, tuple[Tensor, Tensor]] = {}

    @torch.no_grad()
    def step(self, parameters: list[Tensor], gradients: tuple[Tensor, ...]) -> None:
        self.steps += 1
        size = self.rate * 0.97**self.steps * (1 - 0.99**self.steps) ** 0.5 / (1 - 0.8**self.steps)
        for i, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
            if i not in self.moments:
                self.moments[i] = torch.zeros_like(parameter), torch.zeros_like(parameter)
            mean, square = self.moments[i]
            mean.lerp_(gradient, 0.2)
            square.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
            parameter.addcdiv_(mean, square.sqrt().add_(1e-12), value=size).clamp_(0, self.ceiling)


class Crown:
    """Lower bounds on linear forms of any node, given valid `bounds` on the nodes before it."""

    def __init__(self, graph: Graph, bounds: list[Interval], deadline: float = inf) -> None:
        self.graph, self.bounds, self.deadline = graph, bounds, deadline
        self._relaxations: dict[tuple[int, torch.dtype], Relaxation] = {}
        self._widest = 1

    @cached_property
    def _graph32(self) -> Graph:
        return self.graph.to(dtype=torch.float32)

    def _relaxation(self, node: int, op: Piecewise, dtype: torch.dtype) -> Relaxation:
        if (node, dtype) not in self._relaxations:
            self._relaxations[node, dtype] = op.relax(self.bounds[self.graph.nodes[node].inputs[0]].to(dtype))
        return self._relaxations[node, dtype]

    def substitute(self, node: int, form: Form, free: dict[Op, Tensor] | None = None) -> tuple[Form, Tensor]:
        """A form over the input, and a constant, whose sum is nowhere above `form` at `node`."""
        dtype = form.coefficients.dtype
        weights = self.graph if dtype == self.bounds[0].lower.dtype else self._graph32
        forms, constant = {node: form}, form.coefficients.new_zeros(len(form.coefficients))
        for i in range(node, 0, -1):
            if i not in forms:
                continue
            form, (op, inputs) = forms.pop(i), self.graph.nodes[i]
            if isinstance(op, Piecewise):
                form, gap = op.substitute(form, self._relaxation(i, op, dtype), free)
                constant = constant + gap
            elif isinstance(affine := weights.nodes[i].op, Affine):
                if affine.bias is not None:
                    constant = constant + form.dot_constant(affine.bias)
                form = affine.transpose(form)
            elif isinstance(op, Reshape):
                form = Form(form.dense().coefficients.reshape(-1, *op.in_shape), op.in_shape, form.owner)
            else:
                assert isinstance(op, Add)
            self._widest = max(self._widest, form.coefficients.shape[1:].numel())
            for source in inputs:
                forms[source] = forms[source] + form if source in forms else form
        return forms[0], constant

    def minimum(self, node: int, form: Form, free: dict[Op, Tensor] | None = None) -> Tensor:
        form, constant = self.substitute(node, form, free)
        return form.minimum(self.bounds[0].to(constant.dtype)) + constant

    def optimised_minimum(self, node: int, form: Form, steps: int, goal: Tensor | None) -> Tensor:
        """The bound after tuning each row's slopes. The search runs in float32; any slopes in [0, 1] are sound."""
        free: dict[Op, Tensor] = {}
        ascent, rough = Ascent(0.4, ceiling=1), form.to(torch.float32)
        for _ in range(steps):
            with torch.enable_grad():
                bound = self.minimum(node, rough, free)
                if not free or monotonic() > self.deadline or (goal is not None and bool((bound > goal).all())):
                    break
                ascent.step(list(free.values()), torch.autograd.grad(bound.sum(), list(free.values())))
        return self.minimum(node, form, free)

    def minima(
        self, node: int, count: int, rows: Callable[[slice], Form], steps: int = 0, goal: Tensor | None = None
    ) -> Tensor:
        """Bounds on `count` rows, a chunk at a time. Rows that the deadline cuts off get −∞, and so does a NaN."""
        result = self.bounds[0].lower.new_full((count,), -inf)
        if count:
            self._widest = 1
            self.substitute(node, rows(slice(1)))  # measures how wide a row gets
        size = max(1, chunk_elements(result.device) // self._widest)
        for part in (slice(start, start + size) for start in range(0, count, size)):
            if monotonic() > self.deadline:
                break
            result[part] = (
                self.optimised_minimum(node, rows(part), steps, None if goal is None else goal[part])
                if steps
                else self.minimum(node, rows(part))
            )
        return result.nan_to_num(-inf, -inf, -inf)

    def tighten(self, steps: int = 0) -> None:
        """Shrink `bounds` in place, layer by layer, spending rows only on neurons whose choice is still open."""
        readers = {node.inputs[0]: node.op for node in self.graph.nodes if isinstance(node.op, Piecewise)}
        depth = self.graph.propagate(0, _mixing_depth)
        changed = False
        for i, node in self.graph.steps():
            if changed:
                self.bounds[i] = self.bounds[i].intersect(node.op.interval(*(self.bounds[j] for j in node.inputs)))
            if i in readers and depth[i] > 1 and not isinstance(node.op, Piecewise):  # one layer's intervals are exact
                self._tighten_node(i, readers[i], steps)
                changed = True

    def _tighten_node(self, node: int, reader: Piecewise, steps: int) -> None:
        lower, upper = (bound.clone(memory_format=torch.contiguous_format) for bound in self.bounds[node])
        self.bounds[node] = Interval(lower, upper)
        # Upper bounds first: most open ReLUs turn out to be off, and then need no lower one.
        for sign, side in ((-1.0, upper.flatten(1)), (1.0, lower.flatten(1))):
            owner, neurons = reader.undecided(self.bounds[node]).flatten(1).nonzero().unbind(1)
            signs = side.new_full((len(owner),), sign)

            def rows(part: slice, neurons: Tensor = neurons, signs: Tensor = signs, owner: Tensor = owner) -> Form:
                return Form.of_neurons(neurons[part], signs[part], self.graph.nodes[node].shape, owner[part])

            found = self.minima(node, len(owner), rows, steps)
            side[owner, neurons] = sign * torch.maximum(sign * side[owner, neurons], found)


def _mixing_depth(node: Node, depths: list[int]) -> int:
    return max(depths) + isinstance(node.op, Dense | Conv | Add)


def crown_margins(graph: Graph, bounds: list[Interval], y: Tensor) -> Tensor:
    """CROWN's lower bounds on h_y − h_t for each class t, differentiably. With interval `bounds` this is CROWN-IBP."""
    rows = margin_matrix(y, bounds[-1].lower)
    owner = torch.arange(len(y), device=y.device).repeat_interleave(rows.shape[1])
    form = Form(rows.flatten(0, 1), graph.nodes[-1].shape, owner)
    return Crown(graph, bounds).minimum(len(graph.nodes) - 1, form).view(len(y), -1)
