"""One training step as its loss terms see it, and what they share."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm

from certlight.certify.bounds.intervals import interval_bounds
from certlight.certify.errors import InputError
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.modules import eval_mode, first_run, true_float32
from certlight.certify.graph.passes import folded
from certlight.certify.graph.tracer import trace
from certlight.certify.graph.values import Interval
from certlight.certify.samples import check_range, per_input, scaled
from certlight.certify.settings import PIXELS, Settings
from certlight.certify.specs.label import check_labels, class_numbers
from certlight.train.schedules import Ramp
from certlight.train.statistics import batch_statistics


class Step:
    """A network and a batch, with inputs `x`. Bounds are computed once, however many terms ask.

    Attributes:
        epoch: The position in the run, such as 2.5 in the middle of the third epoch.
        inputs: What the objective trained on: `x`, or its noisy or adversarial copies.
        limits: Where inputs lie, or None.
        scale: The factor on ε and σ for each input.
        points: By threat, those at which its attack ended.
    """

    def __init__(
        self, network: nn.Module, x: Tensor, y: Tensor, epoch: float = 0.0, domain: Settings | None = None
    ) -> None:
        self.limits = domain.limits if domain else PIXELS
        self.scale: Tensor | float = 1.0
        if domain and domain.eps_scale is not None:
            self.scale = per_input("eps_scale", domain.eps_scale, x, torch.float32)
        self.network, self.x, self.y, self.epoch, self.inputs = network, x, y, epoch, x
        self.points: dict[object, Tensor] = {}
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

    def estimate_statistics(self, samples: int) -> None:
        """Let batch norm go by the first `samples` of `x`, unless a forward pass has given it statistics already."""
        if self._norms and not self._normed:
            with watching(list(self._norms), self._normed.__setitem__):
                self.network(self.x[:samples])

    @cached_property
    def graph(self) -> Graph:
        """The verifier's graph, in float32 and differentiable. Batch norm uses the statistics of `inputs`."""
        if self._norms and not self._normed:
            self.forward(self.inputs)
        statistics: dict[str, Tensor] = {}
        for module, x in self._normed.items():
            # Gradients must flow through these, or bounds could be shrunk by a scaling that batch norm undoes.
            mean, variance = batch_statistics(x.float(), module)
            statistics |= {f"{self._norms[module]}.running_mean": mean, f"{self._norms[module]}.running_var": variance}
        with eval_mode(self.network):
            return folded(trace(lambda x: functional_call(self.network, statistics, x), self.x, torch.float32))

    def box(self, eps: float, samples: int | None = None) -> Interval:
        """The inputs within `eps` of the first `samples` of `x`."""
        return Interval.around(self.x[:samples].float(), eps * self.scale, self.limits)

    def bounds(self, eps: float, samples: int | None = None) -> list[Interval]:
        """Interval bounds on each node of `graph`, for the inputs in that `box`."""
        if (eps, samples) not in self._bounds:
            graph = self.graph
            with self.float32():
                self._bounds[eps, samples] = interval_bounds(graph, self.box(eps, samples))
        return self._bounds[eps, samples]

    def relu_inputs(self) -> list[int]:
        return [node.inputs[0] for node in self.graph.nodes if node.op.splits and node.op.encodable]

    def float32(self) -> AbstractContextManager[None]:
        """A bound is a small difference of large numbers, which 16 bits or TF32 would lose."""
        return true_float32(self.x.device)


class Term:
    """A part of the loss. Subclass `Objective` or `Regularizer`, and write `loss`.

    Args:
        weight: Its factor in the loss. 0 switches it off.
    """

    _checked = False

    def __init__(self, weight: float = 1.0) -> None:
        self.weight = not_negative("weight", weight)

    @property
    def name(self) -> str:
        """Its loss is logged as `train/<name>`."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    def __call__(self, network: nn.Module, x: Tensor, y: Tensor, epoch: float = 1e9, **domain: Any) -> Tensor:
        """The weighted loss on a batch, for a training loop of your own.

        Args:
            network: It turns `x` into logits.
            x: Inputs in [0, 1], unless `range` says otherwise.
            y: Their classes.
            epoch: The position in the run, such as 2.5, which moves ε along its ramp. By default ε has its full size.
            domain: `range` and `eps_scale`, as for the certifiers.
        """
        if strange := domain.keys() - {"range", "eps_scale"}:
            raise InputError(f"a loss takes range and eps_scale, but not {min(strange)}; normalise inside the network")
        settings = Settings(**domain)
        x = scaled(x)
        if not self._checked:  # only once, since it waits for the device
            check_range(x, settings.limits)
            with torch.no_grad(), torch.autocast(x.device.type, enabled=False), eval_mode(network):
                check_labels(class_numbers(y), first_run(network, x[:1]).numel())
            self._checked = True
        loss = self.loss(Step(network, x, y, epoch, settings))
        return x.new_zeros((), dtype=torch.float32) if loss is None else self.weight * loss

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
        self.full, self.ramp = not_negative("eps", eps), Ramp(ramp)

    def __call__(self, epoch: float) -> float:
        return self.full * self.ramp(epoch)


def gradient_of(loss: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(loss(x), x)[0]


def not_negative(name: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise InputError(f"{name} must be a number from 0 up, not {value}")
    return value


def at_least(name: str, value: int, least: int) -> int:
    if value < least:
        raise InputError(f"{name} must be at least {least}, not {value}")
    return value


@contextmanager
def watching(layers: Sequence[nn.Module], note: Callable[[nn.Module, Tensor], None]) -> Iterator[None]:
    """Show `note` each input of these layers."""
    hooks = [layer.register_forward_pre_hook(lambda module, inputs: note(module, inputs[0])) for layer in layers]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
