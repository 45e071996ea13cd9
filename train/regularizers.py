"""Regularizers that make a network easy to verify, after Xiao et al. (2019)."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from certlight.certify.bounds.crown import TrainingCrown
from certlight.certify.bounds.intervals import interval_of
from certlight.certify.errors import InputError
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.modules import eval_mode
from certlight.certify.graph.ops import Op, Relaxation
from certlight.certify.graph.ops.relu import Lines
from certlight.certify.graph.values import Form, Interval
from certlight.train.networks import PrunableReLU
from certlight.train.reach import Reaching
from certlight.train.step import Step, Term, at_least, not_negative, watching


class Regularizer(Term):
    """A term of the loss that needs no labels. Subclass it and write `loss`."""


def weighted_layers(network: nn.Module) -> list[nn.Linear | nn.Conv2d]:
    return [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]


def sparsity(network: nn.Module) -> float:
    """The share of the dense and convolution weights that are exactly 0."""
    weights = [layer.weight for layer in weighted_layers(network)]
    zeros = sum((weight == 0).sum() for weight in weights)
    total = sum(weight.numel() for weight in weights)
    return float(zeros) / max(total, 1)


class L1(Regularizer):
    """The sum of the weights' magnitudes.

    Args:
        weight: Its factor in the loss.
        per_position: Count a convolution's weights once for each output position, as they appear in the MILP.
        last_layer: Count the last layer too, as De Palma et al. (2024) do. Xiao et al. leave it out.
    """

    def __init__(self, weight: float, per_position: bool = True, last_layer: bool = False) -> None:
        super().__init__(weight)
        self.per_position = per_position
        self.last_layer = last_layer
        self._positions: dict[nn.Module, int] = {}  # of each layer's output, counted at the first step

    def loss(self, step: Step) -> Tensor:
        layers = weighted_layers(step.network)
        if not self.last_layer:
            layers = layers[:-1]
        if self.per_position and not self._positions:
            with torch.no_grad(), eval_mode(step.network), watching(layers, self._count_positions):
                step.network(step.x[:1])
        sums = (self._positions.get(layer, 1) * layer.weight.abs().sum() for layer in layers)
        return sum(sums, step.x.new_zeros(()))

    def _count_positions(self, layer: nn.Module, x: Tensor) -> None:
        # Calling the layer itself, and not its `forward`, would run this hook again.
        self._positions[layer] = prod(layer.forward(x).shape[2:]) if isinstance(layer, nn.Conv2d) else 1


class ReluStability(Reaching, Regularizer):
    """Xiao et al.'s RS loss: −Σ tanh(1 + l·u) over the ReLUs, whose inputs lie in [l, u].

    A stable ReLU needs no binary variable in the MILP.

    Args:
        weight: Its factor in the loss.
        eps: The ℓ∞ radius of the bounds.
        ramp: The epochs between which the radius rises from 0.
        tight: Use Xiao et al.'s improved interval arithmetic, which multiplies through the ReLUs that are surely on.
            This costs many times more than plain intervals.
        samples: Bound only so many images of each device's batch.
        change: In place of `eps`, how each input of a table's row may move, as for `Verifier`.
    """

    def __init__(
        self,
        weight: float,
        eps: float | None = None,
        ramp: Sequence[float] = (0, 0),
        tight: bool = False,
        samples: int | None = None,
        change: list[Any] | None = None,
    ) -> None:
        super().__init__(weight)
        if (eps is None) == (change is None):
            raise InputError("ReluStability takes either eps or, for a table, change")
        self._set_reach(eps, None, change, ramp)
        self.tight = tight
        self.compiles = not tight  # its rows are as many as the unstable ReLUs
        self.samples = None if samples is None else at_least("samples", samples, 1)

    def loss(self, step: Step) -> Tensor:
        around, _ = self.reach.around(step, self.ramp(step.epoch))
        if self.samples:
            around = step.box(around).take(slice(self.samples))
        if self.tight:
            bounds = tight_bounds(step.graph(), step.box(around))
            layers = [bounds[inputs[0]] for op, inputs in step.graph().nodes if op.splits and op.encodable]
        else:
            layers = step.hidden(around)
        means = (torch.tanh(1 + lower * upper).sum() / len(lower) for lower, upper in layers)
        return -sum(means, step.x.new_zeros((), dtype=torch.float32))


class _ThroughActive(TrainingCrown):
    """Substitutes back through the ReLUs that are surely on, and takes the interval of every other."""

    def _relax(self, op: Op, x: list[Interval]) -> Relaxation:
        if not (op.splits and op.encodable):
            return op.relax(*x)
        on = (x[0].lower >= 0).to(x[0].lower.dtype)
        return Lines(on, on, (1 - on) * x[0].upper.relu())


def tight_bounds(graph: Graph, box: Interval) -> list[Interval]:
    """Xiao et al.'s improved interval arithmetic, spent on the ReLUs that plain intervals leave unstable."""
    bounds = [box]
    relu_inputs = [node.inputs[0] for node in graph.nodes if node.op.splits and node.op.encodable]
    for node, (op, inputs) in graph.steps():
        lower, upper = interval_of(op, [bounds[source] for source in inputs])
        if node in relu_inputs[1:]:  # no ReLU lies before the first, so there is nothing to multiply through
            unstable = (lower < 0) & (upper > 0)
            if unstable.any():
                # Two linear forms for each unstable neuron z: its bounds are the minimum of z and minus that of −z.
                samples, neurons = unstable.flatten(1).nonzero().repeat(2, 1).unbind(1)
                signs = lower.new_tensor([1, -1]).repeat_interleave(len(samples) // 2)
                forms = Form.of_neurons(neurons, signs, op.shape, samples)
                least, least_negated = _ThroughActive(graph, bounds).minimum(node, forms).chunk(2)
                lower = lower.masked_scatter(unstable, least)
                upper = upper.masked_scatter(unstable, -least_negated)
        bounds.append(Interval(lower, upper))
    return bounds


class WeightPruning(Regularizer):
    """Zeroes small weights before each validation and checkpoint, so that the certified network is the saved one.

    Args:
        threshold: Weights of a smaller magnitude become 0. Training may grow them again.
    """

    def __init__(self, threshold: float = 1e-3) -> None:
        super().__init__()
        self.threshold = not_negative("threshold", threshold)

    def loss(self, step: Step) -> None:
        return None

    @torch.no_grad()
    def finish(self, network: nn.Module, total: Callable[[Tensor], Tensor]) -> None:
        for layer in weighted_layers(network):
            layer.weight.masked_fill_(layer.weight.abs() < self.threshold, 0)


class ReluPruning(Regularizer):
    """Replaces each ReLU that is nearly always on by the identity, and each that is nearly always off by zero.

    They are watched on the inputs that the objective trains on, such as PGD's.

    Args:
        epoch: The epoch, counted from 0, in which the ReLUs are watched, and at whose end they are replaced. Later
            epochs adapt the weights to the change.
        share: The share of the inputs on which a ReLU must be on, or off.
    """

    compiles = False

    def __init__(self, epoch: int, share: float = 0.9) -> None:
        super().__init__()
        if not 0.5 < share <= 1:
            raise InputError(f"share must be above 0.5 and at most 1, not {share}")
        self.epoch = not_negative("epoch", epoch)
        self.share = share
        self._times_on: dict[nn.Module, Tensor] = {}  # for each unit of a layer, among the inputs seen
        self._seen = 0

    def initialise(self, network: nn.Module) -> None:
        if not _prunable(network):
            raise InputError(
                f"ReluPruning needs layers of certlight.train.networks.PrunableReLU; {type(network).__name__} has none"
            )

    @torch.no_grad()
    def loss(self, step: Step) -> None:
        if int(step.epoch) == self.epoch:
            with eval_mode(step.network), watching(_prunable(step.network), self._count):
                step.network(step.inputs)
            self._seen += len(step.inputs)

    def finish(self, network: nn.Module, total: Callable[[Tensor], Tensor]) -> None:
        for layer in _prunable(network):
            if layer in self._times_on:
                times_on = total(self._times_on.pop(layer))
                seen = total(times_on.new_tensor(self._seen))
                needed = self.share * seen
                layer.fix(on=times_on >= needed, off=seen - times_on >= needed)
        self._seen = 0

    def _count(self, layer: nn.Module, x: Tensor) -> None:
        self._times_on[layer] = (x > 0).sum(0) + self._times_on.get(layer, 0)


def _prunable(network: nn.Module) -> list[PrunableReLU]:
    return [layer for layer in network.modules() if isinstance(layer, PrunableReLU)]
