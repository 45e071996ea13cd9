"""Lowers a module to the graph, by running it on one input and watching which torch functions it calls.

Watching the calls, and not the modules, sees through hooks, pruning, parametrisations and subclasses.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from certify.bounds.intervals import interval_bounds
from certify.bounds.rounding import FLOAT32_ERROR, error_scale
from certify.errors import InputError, UnsupportedError, first_line
from certify.graph.builder import Builder, Value
from certify.graph.functions import RULES
from certify.graph.graph import Graph
from certify.graph.values import Interval

# What a network may ask of a tensor without learning anything about its values.
_METADATA = {"shape", "size", "dim", "ndim", "ndimension", "numel", "__len__", "device", "dtype", "is_cuda"}
_METADATA |= {"is_contiguous", "is_floating_point", "requires_grad", "is_nested", "layout", "stride"}
_TORCH_MODULES = (None, "torch", "torch._C", "torch._C._nn", "torch._tensor", "torch.nn.functional")


class GraphModule(nn.Module):
    """A module that is defined by a graph in float64, and so needs no tracing."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self._copies: dict[tuple[torch.device, torch.dtype], Graph] = {}
        for i, node in graph.to(dtype=torch.float32).steps():  # these tell its device, and identify its weights
            for name, tensor in node.op.tensors().items():
                self.register_buffer(f"{name}_{i}", tensor)

    def forward(self, x: Tensor) -> Tensor:
        if (key := (x.device, x.dtype)) not in self._copies:
            self._copies[key] = self.graph.to(*key)
        return self._copies[key](x)

    def original(self, x: Tensor) -> Tensor:
        """The outputs, for one input, of what the graph was made from."""
        raise NotImplementedError


def _name(function: Any) -> str:
    name = getattr(function, "__name__", repr(function))
    return str(function.__self__.__name__ if name == "__get__" else name)


def _place() -> str:
    """The innermost module that is running, and its name in the outermost."""
    selves = (info.frame.f_locals.get("self") for info in inspect.stack(0) if info.function == "forward")
    modules = [module for module in selves if isinstance(module, nn.Module)]
    if not modules:
        return "the network"
    name = next((name for name, module in modules[-1].named_modules() if module is modules[0]), "")
    return f"layer {name!r} ({type(modules[0]).__name__})" if name else type(modules[0]).__name__


class _Tracer(TorchFunctionMode):
    def __init__(self, x: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.builder = Builder(tuple(x.shape[1:]), x.device, dtype)
        self.traced: dict[int, tuple[Tensor, int, Value]] = {}  # holding a tensor keeps its id from being reused
        self.refusal: UnsupportedError | None = None
        self.track(x, Value(0, tuple(x.shape)))

    def track(self, tensor: Tensor, value: Value) -> None:
        self.traced[id(tensor)] = (tensor, tensor._version, value)

    def value(self, argument: Any) -> Any:
        if id(argument) not in self.traced:
            return argument
        tensor, version, value = self.traced[id(argument)]
        if tensor._version != version:
            raise UnsupportedError("on a tensor that was changed in place through a view")
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(func)
        if name in _METADATA or not any(id(leaf) in self.traced for leaf in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        try:
            return self._record(name, func, args, kwargs)
        except UnsupportedError as error:
            hint = "return the logits" if "softmax" in name else "replace it, or certify by smoothing"
            what = f"{name} {error}".strip()
            self.refusal = UnsupportedError(f"{_place()} uses {what}, for which there are no exact bounds; {hint}")
            raise self.refusal from None

    def _record(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor:
        rule = RULES.get(name) or RULES.get(name.removesuffix("_"))
        if rule is None or getattr(func, "__module__", None) not in _TORCH_MODULES:
            raise UnsupportedError
        values, named = [self.value(a) for a in args], {key: self.value(a) for key, a in kwargs.items()}
        if any(id(leaf) in self.traced for a in (*values, *named.values()) for leaf in tree_leaves(a)):
            raise UnsupportedError("with an index that depends on the input")
        try:
            inspect.signature(rule).bind(None, None, *values, **named)
        except TypeError:
            raise UnsupportedError("with these arguments") from None
        with torch.no_grad():
            result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or result.dtype not in (torch.float32, torch.float64):
            raise UnsupportedError("with a result that is not one float32 or float64 tensor")
        if args and result is args[0] and id(result) not in self.traced:
            raise UnsupportedError("in place on a constant")
        self.track(result, rule(self.builder, tuple(result.shape), *values, **named))
        return result


def trace(forward: Callable[[Tensor], Tensor], x: Tensor, dtype: torch.dtype | None = None) -> Graph:
    """The graph of `forward` on inputs like `x`, unchecked. Gradients flow from it to the live parameters."""
    example = x[:1].detach().clone()
    tracer = _Tracer(example, dtype or x.dtype)
    with torch.autocast(x.device.type, enabled=False), tracer:
        output = forward(example)
    if tracer.refusal:  # the network caught it, and went on
        raise tracer.refusal
    if id(output) not in tracer.traced:
        raise UnsupportedError(
            "the network must return one tensor of logits, computed from its input by torch functions"
        )
    try:
        return tracer.builder.finish(tracer.value(output))
    except UnsupportedError as error:
        raise UnsupportedError(f"the network's output rests {error}; avoid that in-place operation") from None


def replay(model: nn.Module, x: Tensor) -> Tensor:
    """The original model's outputs, one input at a time, which is also how it was traced."""
    run = model.original if isinstance(model, GraphModule) else model
    dtype = next((p.dtype for p in model.parameters()), torch.float32)
    return torch.stack([run(sample[None].to(dtype, copy=True)).flatten() for sample in x])


def lower(model: nn.Module, x: Tensor, dtype: torch.dtype | None = None) -> Graph:
    """The graph of `model`, which must be in eval mode, checked against it on `x` and on random inputs."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise UnsupportedError("TorchScript hides a network's operations; pass the Python module, or an ONNX file")
    with torch.no_grad(), torch.random.fork_rng([x.device] if x.is_cuda else []):
        noise = torch.rand((2, *x.shape[1:]), generator=torch.Generator().manual_seed(0))
        probes = torch.cat([x[:2], noise.to(x)])
        try:
            expected, again = replay(model, probes), replay(model, probes[:1])
        except (RuntimeError, ValueError, IndexError, AttributeError) as error:
            raise InputError(
                f"the network does not turn inputs of shape {tuple(x.shape[1:])} into logits: {first_line(error)}"
            ) from error
        if isinstance(model, GraphModule):
            graph = model.graph.to(x.device)
        else:
            example = probes.to(next((p.dtype for p in model.parameters()), torch.float32))
            graph = trace(model, example, torch.float64)
        _compare(graph, probes.double(), expected.double(), again.double())
        return graph.to(dtype=dtype or x.dtype)


def _compare(graph: Graph, probes: Tensor, expected: Tensor, again: Tensor) -> None:
    if not expected.isfinite().all():
        return  # nothing can be proved about such a network, and the estimate of its rounding errors says so
    if not torch.equal(expected[:1], again):
        raise UnsupportedError("the network gives different outputs for one input; certify it by smoothing")
    bounds = interval_bounds(graph, Interval(probes, probes))
    difference = (bounds[-1].lower - expected).abs()
    if (difference > FLOAT32_ERROR * error_scale(graph, bounds) + 1e-7).any():
        raise UnsupportedError(
            f"the network's outputs differ by {float(difference.max()):.2g} from those of its traced operations; "
            "it computes something outside torch, keeps state, or runs in reduced precision"
        )
