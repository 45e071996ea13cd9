"""One training step as its loss terms see it, and what they share."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm

from certify.bounds.intervals import interval_bounds
from certify.errors import InputError
from certify.graph.graph import Graph, Node
from certify.graph.lowering import trace
from certify.graph.ops import Conv, Dense, ReLU, Scale
from certify.graph.values import Interval
from train.schedules import Ramp


class Step:
    """A network and a batch, with pixels `x` in [0, 1]. Bounds are computed once, however many terms ask.

    Attributes:
        epoch: The position in the run, such as 2.5 in the middle of the third epoch.
        inputs: What the objective trained on: `x`, or its noisy or adversarial copies.
    """

    def __init__(self, network: nn.Module, x: Tensor, y: Tensor, epoch: float = 0.0) -> None:
        self.network, self.x, self.y, self.epoch, self.inputs = network, x, y, epoch, x
        self._bounds: dict[tuple[float, int | None], list[Interval]] = {}
        self._norms: dict[nn.Module, str] = {
            m: name for name, m in network.named_modules() if isinstance(m, _BatchNorm) and m.training
        }
        self._normed: dict[nn.Module, Tensor] = {}

    def forward(self, inputs: Tensor) -> Tensor:
        """The logits for `inputs`, which become the step's."""
        self.inputs = inputs
        with watching(list(self._norms), self._normed.__setitem__):
            return self.network(inputs)

    @cached_property
    def graph(self) -> Graph:
        """The verifier's graph, in float32 and differentiable. Batch norm uses the statistics of `inputs`."""
        if self._norms and not self._normed:
            self.forward(self.inputs)
        statistics = {}
        for module, x in self._normed.items():
            # Gradients must flow through these, or bounds could be shrunk by a scaling that batch norm undoes.
            axes = [0, *range(2, x.ndim)]
            mean = x.float().mean(axes, keepdim=True)
            statistics[f"{self._norms[module]}.running_mean"] = mean.flatten()
            statistics[f"{self._norms[module]}.running_var"] = (x - mean).square().mean(axes)
        with eval_mode(self.network):
            return _folded(trace(lambda x: functional_call(self.network, statistics, x), self.x, torch.float32))

    def bounds(self, eps: float, samples: int | None = None) -> list[Interval]:
        """Interval bounds on each node of `graph`, for pixels within `eps` of the first `samples` of `x`."""
        if (eps, samples) not in self._bounds:
            graph = self.graph
            with self.float32():
                self._bounds[eps, samples] = interval_bounds(graph, Interval.around(self.x[:samples].float(), eps))
        return self._bounds[eps, samples]

    def relu_inputs(self) -> list[int]:
        return [node.inputs[0] for node in self.graph.nodes if isinstance(node.op, ReLU)]

    def float32(self) -> torch.autocast:
        """A bound is a small difference of large numbers, which 16 bits would lose."""
        return torch.autocast(self.x.device.type, enabled=False)


class Term:
    """A part of the loss. Subclass `Objective` or `Regularizer`, and write `loss`.

    Args:
        weight: Its factor in the loss. 0 switches it off.
    """

    def __init__(self, weight: float = 1.0) -> None:
        self.weight = not_negative("weight", weight)

    @property
    def name(self) -> str:
        """Its loss is logged as `train/<name>`."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    def initialise(self, network: nn.Module) -> None:
        """Set the weights that training starts from."""

    def loss(self, step: Step) -> Tensor | None:
        """The unweighted loss, averaged over the batch, if there is one."""
        raise NotImplementedError

    def finish(self, network: nn.Module, total: Callable[[Tensor], Tensor]) -> None:
        """Change the network before it is validated and saved. `total` sums a tensor over the ranks."""


class Epsilon:
    """An ℓ∞ radius that ramps up."""

    def __init__(self, eps: float, ramp: Sequence[float]) -> None:
        if not 0 <= eps <= 1:
            raise InputError(f"eps is in pixel units, from 0 to 1, such as 0.1 or 2/255; got {eps}")
        self.full, self.ramp = eps, Ramp(ramp)

    def __call__(self, epoch: float) -> float:
        return self.full * self.ramp(epoch)


def not_negative(name: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise InputError(f"{name} must be a number from 0 up, not {value}")
    return value


@contextmanager
def eval_mode(network: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in network.modules()]
    try:
        network.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def watching(layers: Sequence[nn.Module], note: Callable[[nn.Module, Tensor], None]) -> Iterator[None]:
    """Show `note` each input of these layers."""
    hooks = [layer.register_forward_pre_hook(lambda module, inputs: note(module, inputs[0])) for layer in layers]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _folded(graph: Graph) -> Graph:
    """Per-channel scaling, such as batch norm, merged into the layer before: the same bounds for far less work."""
    readers = Counter(source for node in graph.nodes for source in node.inputs)
    nodes, place = [graph.nodes[0]], {0: 0}
    for i, (op, inputs) in graph.steps():
        before = nodes[place[inputs[0]]]
        layer, channels = before.op, (op.shape[0], *[1] * (len(op.shape) - 1))
        if (
            isinstance(op, Scale)
            and (isinstance(layer, Conv) or (isinstance(layer, Dense) and len(op.shape) == 1))
            and readers[inputs[0]] == 1
            and all(t.numel() == 1 or t.shape == channels for t in op.tensors().values())
        ):
            weight = layer.weight * op.weight.view(-1, *[1] * (layer.weight.ndim - 1))
            bias = op.forward(weight.new_zeros(channels) if layer.bias is None else layer.bias)
            place[i] = place[inputs[0]]
            nodes[place[i]] = Node(replace(layer, weight=weight, bias=bias), before.inputs)
        else:
            place[i] = len(nodes)
            nodes.append(Node(op, tuple(place[source] for source in inputs)))
    return Graph(tuple(nodes))
