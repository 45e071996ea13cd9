"""How a user's module is run, and the two kinds of module that are not traced."""

import copy
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from itertools import chain, compress
from types import MethodType
from typing import TypeGuard
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack, handle_torch_function

from certlight.certify.errors import InputError, UnsupportedError, first_line
from certlight.certify.graph.graph import Graph

_KERNELS = ("matmul", "conv", "rnn")
# By backend and kernel. Through the public names, mkldnn's own flag cannot be set.
_precision = torch._C._get_fp32_precision_getter
_set_precision = torch._C._set_fp32_precision_setter

_is_replaying = ContextVar("is_replaying", default=False)  # a `GraphModule` within a model then runs its original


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
        if any(hasattr(mode, "takes_graphs") for mode in _get_current_function_mode_stack()):
            return handle_torch_function(run_graph, (x,), x, self)
        if _is_replaying.get():
            return self.original(x).to(x)
        if (key := (x.device, x.dtype)) not in self._copies:
            with torch.inference_mode(False):
                self._copies[key] = self.graph.to(*key)
        return self._copies[key](x)

    @property
    def identity(self) -> Hashable:
        """Two modules that have the same give the same numbers, rounding included."""
        return id(self)

    def original(self, x: Tensor) -> Tensor:
        """The outputs of what the graph was made from, for each input alone."""
        raise NotImplementedError


def run_graph(x: Tensor, model: GraphModule) -> Tensor:
    """A mode that `takes_graphs` sees this one call. The calls of a run would show neither float64 weights nor all that
    the original may round.
    """
    return GraphModule.forward(model, x)


class Opaque(nn.Module):
    """A module that can be run but not lowered, for the reason in `refusal`."""

    refusal: str


def is_its_graph(model: nn.Module) -> TypeGuard[GraphModule]:
    """Whether this is a `GraphModule`, and no hook, subclass or patch may change what it computes."""
    everyone = torch.nn.modules.module
    hooks = (
        model._forward_hooks,
        model._forward_pre_hooks,
        everyone._global_forward_hooks,
        everyone._global_forward_pre_hooks,
    )
    return isinstance(model, GraphModule) and model.forward == MethodType(GraphModule.forward, model) and not any(hooks)


def is_replaying() -> bool:
    return _is_replaying.get()


def replay(model: nn.Module, x: Tensor) -> Tensor:
    """The original model's outputs, one input at a time, which is also how it was traced."""
    if is_its_graph(model):
        return torch.stack([model.original(sample[None]).flatten() for sample in x])
    dtype = dtype_of(model)
    token = _is_replaying.set(True)
    try:
        outputs = [model(sample[None].to(dtype, copy=True)) for sample in x]
    finally:
        _is_replaying.reset(token)
    if not isinstance(outputs[0], Tensor):
        raise UnsupportedError(f"the network returns a {type(outputs[0]).__name__}; wrap it to return only its logits")
    return torch.stack([output.flatten() for output in outputs])


@contextmanager
def trying(x: Tensor) -> Iterator[None]:
    """For a model's first run on the samples `x`, which it may not fit."""
    try:
        yield
    except InputError:
        raise
    except (RuntimeError, ValueError, IndexError, AttributeError, TypeError) as error:
        raise InputError(
            f"the network does not turn inputs of shape {tuple(x.shape[1:])} into outputs: {first_line(error)}"
            + "; if it is made for another size, resize the images (--resize)" * (x.dim() == 4)
        ) from error


def first_run(model: nn.Module, x: Tensor) -> Tensor:
    with trying(x):
        return replay(model, x)


def _weights(model: nn.Module) -> Iterator[Tensor]:
    return (t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point())


def device_of(model: nn.Module) -> torch.device:
    return next((t.device for t in _weights(model)), torch.device("cpu"))


def dtype_of(model: nn.Module) -> torch.dtype:
    return next((t.dtype for t in _weights(model)), torch.float32)


def broken_weights(model: nn.Module) -> str | None:
    """The name of a parameter that is not finite, or of a buffer with a NaN: a mask may hold infinities."""
    flags = {name: ~tensor.isfinite().all() for name, tensor in model.named_parameters()}
    flags |= {name: tensor.isnan().any() for name, tensor in model.named_buffers() if tensor.layout == torch.strided}
    broken = torch.stack([flag.to(device_of(model)) for flag in flags.values()]).tolist() if flags else []
    return next(compress(flags, broken), None)


def provable(model: nn.Module) -> nn.Module:
    """The model itself, or the copy that certificates speak of: in float32 if it has 16 bits, and not on MPS.

    Proofs need float64, which Apple's GPUs lack.
    """
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("the network has a lazy layer with no weights yet; run it on a batch first")
    narrow, on_mps = any(t.element_size() < 4 for t in _weights(model)), device_of(model).type == "mps"
    if not narrow and not on_mps:
        return model
    # Pruning and weight norm leave computed weights in a layer, which `deepcopy` refuses.
    held = [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
    with torch.inference_mode(False):
        memo = {id(tensor): tensor.detach().to("cpu" if on_mps else tensor.device, copy=True) for tensor in held}
        twin = copy.deepcopy(model, memo)
        twin = twin.float() if narrow else twin
        return twin.cpu() if on_mps else twin


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """With no autocast and no TF32."""
    backend = "cuda" if device.type == "cuda" else "mkldnn"
    reduced = any(_precision(backend, kernel) in ("tf32", "bf16") for kernel in _KERNELS)
    with _full_precision(backend) if reduced else nullcontext(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def _full_precision(backend: str) -> Iterator[None]:
    """Reading a flag does not tell whether it is inherited. So parents are set first, and only what differs is set."""
    with ExitStack() as stack:
        for flag in (("generic", "all"), (backend, "all"), *((backend, kernel) for kernel in _KERNELS)):
            if (before := _precision(*flag)) != "ieee":
                _set_precision(*flag, "ieee")
                stack.callback(_set_precision, *flag, before)
        # A forward may enter `cudnn.flags`, which fails while the old flag and the new differ, and turns TF32 on.
        # So until the end, these three do nothing.
        for name in ("_get_cudnn_allow_tf32", "_set_cudnn_allow_tf32", "_set_fp32_precision_setter"):
            stack.enter_context(patch.object(torch._C, name, lambda *_: False))
        yield


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Each module's mode is restored after. A model that is in eval mode already costs next to nothing."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        if any(training for _, training in modes):
            with suppress(NotImplementedError):  # a program from torch.export has its mode built in
                model.eval()
        yield
    finally:
        for module, training in modes:
            if module.training != training:  # setting a module's attribute is slow
                module.training = training


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode and true float32, outside inference mode and without gradients. Everything is restored after."""
    with eval_mode(model), torch.inference_mode(False), torch.no_grad(), true_float32(device_of(model)):
        yield
