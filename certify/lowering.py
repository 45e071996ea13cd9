"""Lowers a module to the graph: traces it on one input, and compares the result with the module on others."""

import torch
from torch import Tensor, nn

from certlight.certify.bounds.drift import beyond_rounding
from certlight.certify.errors import UnsupportedError
from certlight.certify.graph.encoders import check_parts
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.modules import Opaque, dtype_of, first_run, is_its_graph, replay
from certlight.certify.graph.tracer import trace


def lower(model: nn.Module, x: Tensor, dtype: torch.dtype | None = None) -> Graph:
    """The graph of `model`, which must be in eval mode, checked against it on `x` and on random inputs."""
    for module in model.modules():
        if isinstance(module, Opaque):
            raise UnsupportedError(module.refusal)
        if isinstance(module, torch.jit.ScriptModule):
            raise UnsupportedError("TorchScript hides a network's operations; pass the Python module, or an ONNX file")
        check_parts(module)
    with torch.no_grad(), torch.random.fork_rng([x.device] if x.is_cuda else []):
        noise = torch.rand((4, *x.shape[1:]), generator=torch.Generator().manual_seed(0)).to(x)
        # The last two lie far outside [0, 1], to wake the units that images leave off.
        probes = torch.cat([x[:2], noise[:2], 4 * noise[2:3] - 2, 32 * noise[3:] - 16]).to(dtype_of(model))
        first = first_run(model, probes[:1])
        graph = model.graph.to(x.device) if is_its_graph(model) else trace(model, probes, torch.float64, guarded=True)
        if probes.dtype == torch.float64 and not any(op.roundoffs for op, _ in graph.nodes):
            # A cast to float32 has no node. Any step that rounds pays for it, so there must be one.
            graph = graph.then(trace(lambda y: y * 1.0, graph(probes[:1]), torch.float64))
        outputs = replay(model, probes)
        if not torch.allclose(outputs[:1], first, rtol=0, atol=0, equal_nan=True):
            raise UnsupportedError("the network gives different outputs for one input; certify it by smoothing")
        _compare(graph, probes, outputs)
        return graph.to(dtype=dtype or x.dtype)


def compare_at(model: nn.Module, graph: Graph, points: Tensor) -> None:
    """Raise `UnsupportedError` if `model`, in eval mode, and its `graph` differ at `points` by more than rounding."""
    points = points.detach().to(dtype_of(model))  # so that both see the same numbers
    with torch.no_grad():
        _compare(graph.to(points.device, torch.float64), points, replay(model, points))


def _compare(graph: Graph, points: Tensor, outputs: Tensor) -> None:
    if outputs.shape[1:] != graph.nodes[-1].shape:
        raise UnsupportedError("the network's outputs differ in number from those of its traced operations")
    if (difference := beyond_rounding(graph, points.double(), outputs.double())) is not None:
        raise UnsupportedError(
            f"the network's outputs differ by {difference:.2g} from those of its traced operations, which is more than "
            "float32 can round; it computes something outside torch, keeps state, or runs in reduced precision"
        )
