"""Lowers a module to the graph: traces it on one input, and compares the result with the module on others."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from certify.bounds.drift import beyond_rounding
from certify.certifier import dtype_of
from certify.errors import InputError, UnsupportedError, first_line
from certify.graph.graph import Graph
from certify.graph.tracer import trace

__all__ = ["GraphModule", "first_run", "lower", "replay", "trace"]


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
            with torch.inference_mode(False):
                self._copies[key] = self.graph.to(*key)
        return self._copies[key](x)

    def original(self, x: Tensor) -> Tensor:
        """The outputs, for one input, of what the graph was made from."""
        raise NotImplementedError


def _is_its_graph(model: nn.Module) -> bool:
    """False also when a hook, a subclass or a patch may change what a `GraphModule` computes."""
    everyone = torch.nn.modules.module
    hooks = (
        model._forward_hooks,
        model._forward_pre_hooks,
        everyone._global_forward_hooks,
        everyone._global_forward_pre_hooks,
    )
    return getattr(model.forward, "__func__", None) is GraphModule.forward and not any(hooks)


def replay(model: nn.Module, x: Tensor) -> Tensor:
    """The original model's outputs, one input at a time, which is also how it was traced."""
    if isinstance(model, GraphModule) and _is_its_graph(model):
        return torch.stack([model.original(sample[None]).flatten() for sample in x])
    dtype = dtype_of(model)
    outputs = [model(sample[None].to(dtype, copy=True)) for sample in x]
    if not isinstance(outputs[0], Tensor):
        raise UnsupportedError(f"the network returns a {type(outputs[0]).__name__}; wrap it to return only its logits")
    return torch.stack([output.flatten() for output in outputs])


def first_run(model: nn.Module, x: Tensor) -> Tensor:
    """`replay`, for a model that may not fit the inputs."""
    try:
        return replay(model, x)
    except InputError:
        raise
    except (RuntimeError, ValueError, IndexError, AttributeError, TypeError) as error:
        raise InputError(
            f"the network does not turn inputs of shape {tuple(x.shape[1:])} into logits: {first_line(error)}"
        ) from error


def lower(model: nn.Module, x: Tensor, dtype: torch.dtype | None = None) -> Graph:
    """The graph of `model`, which must be in eval mode, checked against it on `x` and on random inputs."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise UnsupportedError("TorchScript hides a network's operations; pass the Python module, or an ONNX file")
    with torch.no_grad(), torch.random.fork_rng([x.device] if x.is_cuda else []):
        noise = torch.rand((4, *x.shape[1:]), generator=torch.Generator().manual_seed(0)).to(x)
        # The last two lie far outside [0, 1], to wake the units that images leave off.
        probes = torch.cat([x[:2], noise[:2], 4 * noise[2:3] - 2, 32 * noise[3:] - 16]).float()
        first = first_run(model, probes[:1])
        if isinstance(model, GraphModule) and _is_its_graph(model):
            graph = model.graph.to(x.device)
        else:
            graph = trace(model, probes.to(dtype_of(model)), torch.float64, guarded=True)
        _compare(graph, probes.double(), replay(model, probes).double(), first.double())
        return graph.to(dtype=dtype or x.dtype)


def _compare(graph: Graph, probes: Tensor, expected: Tensor, first: Tensor) -> None:
    if not torch.allclose(expected[:1], first, rtol=0, atol=0, equal_nan=True):
        raise UnsupportedError("the network gives different outputs for one input; certify it by smoothing")
    if expected.shape[1:] != graph.nodes[-1].shape:
        raise UnsupportedError("the network's outputs differ in number from those of its traced operations")
    if (difference := beyond_rounding(graph, probes, expected)) is not None:
        raise UnsupportedError(
            f"the network's outputs differ by {difference:.2g} from those of its traced operations, which is more than "
            "float32 can round; it computes something outside torch, keeps state, or runs in reduced precision"
        )
