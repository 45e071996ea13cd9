"""A network's graph for training. It is traced once, and takes the present weights at each step."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from certlight.certify.graph.graph import Graph, Node
from certlight.certify.graph.modules import eval_mode
from certlight.certify.graph.ops import Op
from certlight.certify.graph.passes import folded
from certlight.certify.graph.tracer import trace
from certlight.train.tape import Tape

_SETTINGS = (int, float, str, NoneType, np.generic, FunctionType, BuiltinFunctionType)
_TRACED: WeakKeyDictionary[nn.Module, TracedNetwork] = WeakKeyDictionary()


def traced(network: nn.Module, x: Tensor) -> TracedNetwork:
    """The network's trace for inputs like `x`, which is made anew only if the last one no longer fits."""
    if network not in _TRACED or not _TRACED[network].fits(network, x):
        _TRACED[network] = TracedNetwork(network, x)
    return _TRACED[network]


class TracedNetwork:
    """The operations of a network, and the steps that lead from its weights to their tensors.

    Attributes:
        is_reusable: Whether those steps can be repeated. If not, as when Python reads a weight, each `graph` is a new
            trace.
    """

    def __init__(self, network: nn.Module, x: Tensor) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            weights = {
                name: each.detach().float().requires_grad_(each.requires_grad) for name, each in _weights(network)
            }
            self._example = x[:1].detach().float().clone()
            tape = Tape(weights)
            with tape:
                graph = self._trace(network, weights, tape)
        self._op_tensors = tape.function([node.op.tensors() for node in graph.nodes])
        self.is_reusable = self._op_tensors is not None
        self._nodes = [Node(_detached(op), inputs) for op, inputs in graph.nodes]
        self._names = list(weights)
        self._constants = [_Constant(each) for each in tape.constants]
        self._layout = _layout(network, x)

    def graph(self, network: nn.Module, statistics: Mapping[str, Tensor]) -> Graph:
        """In float32 and differentiable. `statistics` take the place of the buffers of those names."""
        weights = {name: statistics[name] if name in statistics else _find(network, name) for name in self._names}
        weights = {name: each.float() for name, each in weights.items()}
        if self._op_tensors is None:
            return self._trace(network, weights)
        with torch.autocast(self._example.device.type, enabled=False):
            fresh = self._op_tensors(*weights.values())
        pairs = zip(self._nodes, fresh, strict=True)
        return Graph(tuple(Node(replace(op, **tensors) if tensors else op, inputs) for (op, inputs), tensors in pairs))

    def fits(self, network: nn.Module, x: Tensor) -> bool:
        return self._layout == _layout(network, x) and all(each.is_unchanged() for each in self._constants)

    def _trace(self, network: nn.Module, weights: dict[str, Tensor], tape: Tape | None = None) -> Graph:
        def forward(x: Tensor) -> Tensor:
            if tape:
                tape.ignore(x)
            return functional_call(network, weights, x)

        with eval_mode(network), torch.autocast(self._example.device.type, enabled=False):
            return folded(trace(forward, self._example, torch.float32))


class _Constant:
    """A tensor whose values are built into a trace, such as a buffer of indices."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._version = tensor._version
        self._values = tensor.detach().clone()

    def is_unchanged(self) -> bool:
        if self._tensor.is_cpu and not self._tensor.is_floating_point():  # a write through `data` leaves the version
            return torch.equal(self._tensor, self._values)
        # DDP writes the same values into every buffer at each step, so a write alone does not tell.
        if self._tensor._version != self._version and torch.equal(self._tensor, self._values):
            self._version = self._tensor._version
        return self._tensor._version == self._version


def _detached(op: Op) -> Op:
    tensors: dict[str, Any] = {name: tensor.detach() for name, tensor in op.tensors().items()}
    return replace(op, **tensors)


def _weights(network: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and other tensors of real numbers that the layers hold."""
    held = {**dict(network.named_parameters()), **dict(network.named_buffers())}
    known = set(map(id, held.values()))
    for prefix, layer in network.named_modules():
        for name, value in vars(layer).items():
            if isinstance(value, Tensor) and id(value) not in known:
                held[f"{prefix}.{name}".removeprefix(".")] = value
    return ((name, tensor) for name, tensor in held.items() if tensor.is_floating_point())


def _find(network: nn.Module, name: str) -> Tensor:
    found: Any = network
    for part in name.split("."):
        found = getattr(found, part)
    return found


def _layout(network: nn.Module, x: Tensor) -> list[Hashable]:
    """What a trace depends on, other than the values in tensors: the layers, their hooks, settings and shapes."""
    layout: list[Hashable] = [x.shape[1:], x.device]
    for layer in network.modules():
        layout += [id(layer), type(layer), *layer._forward_pre_hooks, *layer._forward_hooks]
        layout += [
            (id(each), each.shape, each.requires_grad) for each in layer._parameters.values() if each is not None
        ]
        for name, value in (*vars(layer).items(), *layer._buffers.items()):
            if isinstance(value, Tensor):  # real numbers are put into the trace at each step
                layout.append(value.shape if value.is_floating_point() else id(value))
            elif isinstance(value, _SETTINGS) and name != "training":
                layout.append(value)
    return layout
