"""One training step as its loss terms see it, and what they share."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from certlight.certify.bounds.crown import crown_margins
from certlight.certify.bounds.intervals import interval_bounds, interval_margins
from certlight.certify.errors import InputError
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.modules import eval_mode, first_run
from certlight.certify.graph.values import Interval
from certlight.certify.samples import check_range, per_input, scaled
from certlight.certify.settings import PIXELS, Settings
from certlight.train.schedules import Number, Ramp, is_zero
from certlight.train.statistics import batch_statistics
from certlight.train.tracing import TracedNetwork, traced

_WATCHING = -1  # the key of our hook on a layer; torch's own are from 0 up

Around = float | Tensor | tuple[Tensor, Tensor]  # a radius, or the two ends of a box


@dataclass
class _Computed:
    """What a step has computed with batch norm's statistics of one batch of `inputs`, or with the running ones.

    One forward pass fills `norm_inputs`, from which the statistics come. Those give the `graph`, and it the `bounds`.
    """

    inputs: Tensor | None
    norm_inputs: dict[nn.Module, Tensor] = field(default_factory=dict)
    spare_logits: Tensor | None = None  # of a pass that was run for bounds, until a `forward` takes them
    graph: Graph | None = None
    bounds: list[tuple[Around, list[Interval]]] = field(default_factory=list)


class Step:
    """A network and a batch, as the `loss` of an `Objective` or a `Regularizer` gets them.

    Its methods take `eps`, which is an ℓ∞ radius around `x`, or else a box as a pair of tensors shaped like `x`. Bounds
    are differentiable, and are computed once, however many terms ask. They ignore rounding, and are no certificates.

    In the bounds, batch norm goes by the mean and variance of the inputs that are given as `statistics`, by default
    `x`. Those take a forward pass, which is shared with a `forward` of the very same tensor, before or after.

    Args:
        network: It turns `x` into logits.
        x: The inputs.
        y: Their classes.
        epoch: The position in the run, such as 2.5 in the middle of the third epoch. In a compiled step it is a tensor.
        domain: Settings with `range` and `eps_scale`, such as a `Verifier`. By default inputs lie in [0, 1].

    Attributes:
        inputs: What the latest `forward` was given, or `x`.
        limits: The lowest and the highest value of an input, or None.
        scale: The factor on ε and σ for each input, from `eps_scale`.
    """

    def __init__(
        self, network: nn.Module, x: Tensor, y: Tensor, epoch: Number = 0.0, domain: Settings | None = None
    ) -> None:
        self.network = network
        self.x = x
        self.y = y
        self.epoch = epoch
        self.inputs = x
        self.limits = domain.limits if domain else PIXELS
        self.scale: Number = 1.0
        if domain and domain.eps_scale is not None:
            self.scale = per_input("eps_scale", domain.eps_scale, x, torch.float32)
        self.points: dict[object, Tensor] = {}  # for each `Threat`, the parameters at which its attack ended
        self.traced: TracedNetwork | None = None
        self._norms = {
            name: layer for name, layer in network.named_modules() if isinstance(layer, _BatchNorm) and layer.training
        }
        self._has_gradients = torch.is_grad_enabled()
        self._computed = [_Computed(None)]

    def forward(self, inputs: Tensor) -> Tensor:
        """The logits for `inputs`, which become `self.inputs`."""
        self.inputs = inputs
        if not self._norms_train() or torch.is_grad_enabled() != self._has_gradients:
            return self.network(inputs)
        known = self._computed_for(inputs)
        if (logits := known.spare_logits) is not None:
            known.spare_logits = None
            return logits
        return self.network(inputs) if known.norm_inputs else self._run(known)

    def box(self, eps: Around) -> Interval:
        """The `lower` and `upper` ends of the inputs within `eps` of `x`, times any `eps_scale` and inside `range`."""
        if isinstance(eps, tuple):
            return Interval(*eps).to(torch.float32)
        if not isinstance(eps, Tensor):
            if not isinstance(eps, Real):
                raise InputError(f"eps is a number, a tensor or a tuple of two tensors, not a {type(eps).__name__}")
            not_negative("eps", eps)
        elif eps.dim() not in (0, self.x.dim()):
            raise InputError(
                f"eps has the shape {tuple(eps.shape)}, which may be for samples or for inputs; give it all "
                f"{self.x.dim()} axes of x, with sides of 1 where it does not vary"
            )
        return Interval.around(self.x.float(), eps * self.scale, self.limits)

    def attack(
        self,
        eps: Around,
        steps: int = 8,
        step_size: float | None = None,
        *,
        loss: Callable[[Tensor], Tensor] | None = None,
        whole: Tensor | None = None,
    ) -> Tensor:
        """The inputs at which PGD ends, from a random start. The network runs in eval mode, and keeps no trace of it.

        Args:
            eps: A radius or a box.
            steps: The number of steps.
            step_size: The length of a step, as a share of the radius or of half the box; by default 2.5 / steps.
            loss: From the logits to the one number that the attack raises; by default the cross-entropy.
            whole: A mask of the inputs that take only whole numbers.
        """
        at_least("steps", steps, 1)
        if not isinstance(eps, tuple) and is_zero(eps):
            return self.x.detach()  # another tensor, so that the same passes are shared as at any other radius
        lower, upper = (end.detach() for end in self.box(eps))
        radius = (upper - lower) / 2 if isinstance(eps, tuple) else eps * self.scale
        length = radius * (2.5 / steps if step_size is None else step_size)
        shares = torch.rand_like(self.x, dtype=torch.float32)
        x = torch.lerp(lower, upper, shares)
        if whole is not None:
            lower = torch.where(whole, lower.ceil(), lower)
            upper = torch.where(whole, upper.floor(), upper)
            length = torch.where(whole, (x.new_ones(()) * length).ceil(), length)
            x = torch.where(whole, torch.lerp(lower, upper + 1, shares).floor().minimum(upper), x)

        def raised(x: Tensor) -> Tensor:
            logits = self.network(x.to(self.x.dtype))
            return loss(logits) if loss else F.cross_entropy(logits, self.y, reduction="sum")

        with eval_mode(self.network):
            for _ in range(steps):
                x = (x + gradient_of(raised, x).sign().mul_(length)).clamp_(lower, upper)
        return x.detach().to(self.x.dtype)

    def margins(
        self, eps: Around, method: Literal["ibp", "crown"] = "ibp", *, statistics: Tensor | None = None
    ) -> Tensor:
        """Lower bounds on the label's logit minus each class's, which are 0 at the label.

        Negated, they are the worst-case logits. They are tighter than differences of `outputs`.

        Args:
            eps: A radius or a box.
            method: Intervals, or CROWN's linear bounds on the hidden layers' intervals, as in CROWN-IBP.
            statistics: The inputs that batch norm goes by.
        """
        if method not in ("ibp", "crown"):
            raise InputError(f"method is ibp or crown, not {method}")
        margins = interval_margins if method == "ibp" else crown_margins
        bounds = self.bounds(eps, statistics=statistics)
        if bounds[-1].lower.shape[1] < 2:
            raise InputError("margins lie between logits, and the network has only one; use step.outputs")
        return margins(self.graph(statistics), bounds, self.y)

    def outputs(self, eps: Around, *, statistics: Tensor | None = None) -> Interval:
        """Interval bounds on the network's outputs, as `lower` and `upper` of shape (samples, outputs)."""
        return self.bounds(eps, statistics=statistics)[-1]

    def hidden(self, eps: Around, *, statistics: Tensor | None = None) -> list[Interval]:
        """Interval bounds on the inputs of each layer of ReLUs, in the network's order."""
        bounds = self.bounds(eps, statistics=statistics)
        return [bounds[inputs[0]] for op, inputs in self.graph(statistics).nodes if op.splits and op.encodable]

    def layer_inputs(self, eps: Around, *, statistics: Tensor | None = None) -> list[Interval]:
        """Interval bounds on the inputs of each dense layer and convolution. The first follows any normalisation."""
        bounds = self.bounds(eps, statistics=statistics)
        return [bounds[inputs[0]] for op, inputs in self.graph(statistics).nodes if op.matrix_product]

    def bounds(self, eps: Around, *, statistics: Tensor | None = None) -> list[Interval]:
        """Interval bounds after each operation. The first is the box, and the last is `outputs`."""
        graph = self.graph(statistics)
        known = self._under_statistics(statistics).bounds
        for around, bounds in known:
            if _is_same(around, eps):
                return bounds
        bounds = interval_bounds(graph, self.box(eps))
        if torch.is_grad_enabled() == self._has_gradients:
            known.append((eps, bounds))
        return bounds

    def graph(self, statistics: Tensor | None = None) -> Graph:
        """The verifier's graph, in float32 and with the present weights."""
        known = self._under_statistics(statistics)
        if known.graph is None:
            self.traced = self.traced or traced(self.network, self.x)
            with torch.set_grad_enabled(self._has_gradients):
                known.graph = self.traced.graph(self.network, self._moments(known))
        return known.graph

    def at(self, epoch: Number) -> Self:
        """The same batch at another `epoch`, with nothing computed yet."""
        other = copy(self)
        other.epoch = epoch
        other.points = {}
        other._computed = [_Computed(None)]
        return other

    def _norms_train(self) -> bool:
        return any(layer.training for layer in self._norms.values())

    def _under_statistics(self, inputs: Tensor | None) -> _Computed:
        """Without a batch norm that trains, all inputs share one entry."""
        if not self._norms_train():
            return self._computed_for(None)
        return self._computed_for(self.x if inputs is None else inputs)

    def _computed_for(self, inputs: Tensor | None) -> _Computed:
        """Found by the tensor's identity, since comparing values would wait for the device."""
        for known in self._computed:
            if known.inputs is inputs:
                return known
        self._computed.append(_Computed(inputs))
        return self._computed[-1]

    def _run(self, known: _Computed) -> Tensor:
        """Run the network, and keep the input of each batch norm."""
        with watching(list(self._norms.values()), known.norm_inputs.__setitem__):
            return self.network(known.inputs)

    def _moments(self, known: _Computed) -> dict[str, Tensor]:
        """By the names of the buffers that they stand in for."""
        if known.inputs is not None and not known.norm_inputs:
            known.spare_logits = self._run(known)
        moments = {}
        for name, layer in self._norms.items():
            if layer in known.norm_inputs:
                # Gradients must flow through these, or bounds could be shrunk by a scaling that batch norm undoes.
                mean, variance = batch_statistics(known.norm_inputs[layer].float(), layer)
                moments[f"{name}.running_mean"] = mean
                moments[f"{name}.running_var"] = variance
        return moments


def _is_same(a: Around, b: Around) -> bool:
    """Tensors are not compared by value, which would wait for the device."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return a[0] is b[0] and a[1] is b[1]
    if isinstance(a, Tensor | tuple) or isinstance(b, Tensor | tuple):
        return a is b
    return a == b


class Term:
    """A part of the loss. Subclass `Objective` or `Regularizer`, and write `loss`.

    Args:
        weight: Its factor in the loss. 0 switches it off.
    """

    compiles = True  # false keeps it out of a compiled step, where no shape or branch may depend on a value
    weight = 1.0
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
        if unknown := domain.keys() - {"range", "eps_scale"}:
            raise InputError(f"a loss takes range and eps_scale, but not {min(unknown)}; normalise inside the network")
        settings = Settings(**domain)
        x = scaled(x)
        if not self._checked:  # only once, since it waits for the device
            check_range(x, settings.limits)
            with torch.no_grad(), torch.autocast(x.device.type, enabled=False), eval_mode(network):
                self.check_labels(y, first_run(network, x[:1]).numel())
            self._checked = True
        loss = self.loss(Step(network, x, y, epoch, settings))
        return x.new_zeros((), dtype=torch.float32) if loss is None else self.weight * loss

    def check_labels(self, y: Tensor, outputs: int) -> None:
        """Refuse labels that the loss cannot use with a network of so many outputs."""

    def initialise(self, network: nn.Module) -> None:
        """Set the weights that training starts from."""

    def loss(self, step: Step) -> Tensor | None:
        """The unweighted loss, averaged over the batch, or None for a term that only watches or prunes."""
        raise NotImplementedError

    def finish(self, network: nn.Module, total: Callable[[Tensor], Tensor]) -> None:
        """Change the network before it is validated and saved. `total` sums a tensor over the ranks."""


class Epsilon:
    """The schedule of an ℓ∞ radius: called with an epoch, it rises along `ramp` from 0 to `full`."""

    def __init__(self, eps: float, ramp: Sequence[float]) -> None:
        self.full = not_negative("eps", eps)
        self.ramp = Ramp(ramp)

    def __call__(self, epoch: Number) -> Number:
        return self.full * self.ramp(epoch)


def gradient_of(loss: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The gradient of `loss` at `x`. The weights' `grad` is left alone."""
    if torch.compiler.is_compiling():  # `autograd.grad` would break the graph
        return torch.func.grad(loss)(x).detach()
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
def watching(layers: Sequence[nn.Module], on_input: Callable[[nn.Module, Tensor], None]) -> Iterator[None]:
    """While this is entered, call `on_input` with each of these layers and its input whenever it runs."""
    # torch can compile neither `register_forward_pre_hook` nor a change within a layer's table of hooks.
    tables = [layer._forward_pre_hooks for layer in layers]
    for layer, table in zip(layers, tables, strict=True):
        layer._forward_pre_hooks = {**table, _WATCHING: lambda module, inputs: on_input(module, inputs[0])}
    try:
        yield
    finally:
        for layer, table in zip(layers, tables, strict=True):
            layer._forward_pre_hooks = table
