"""Gets a network's votes from its own forward pass, in batches if that is proved to change nothing."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

from certlight.certify.devices import chunk_elements
from certlight.certify.errors import InputError
from certlight.certify.graph.modules import Opaque, dtype_of, is_its_graph, trying
from certlight.certify.methods.smoothing import VoteSettings
from certlight.certify.smoothing import rows

PRECISIONS = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}
VOID = -1  # the vote of an output that holds a NaN
MOST_IMAGES = 500
TRIAL_ROWS = 8

# Numbers in a batch's widest layer: each CPU thread is fastest within its caches.
_THREAD_BATCH = 2**19
_MOST_CLASSES = 2**16
_PLAIN_CNN = {"convolution", "relu", "view", "addmm"}
_DIFFERS = "gives other outputs in a batch than for each row alone"

Network = Callable[[Tensor], Tensor]
Layout = Callable[[Network, Tensor], Tensor]  # calls a network on the same values, laid out in memory in some way


class Voter:
    """Gives the class of each row as `model` gives it for that row alone. Among equal scores, the first wins.

    Args:
        model: Gives a row of scores for each input, or its class.
        noisy: `TRIAL_ROWS` inputs like those to come.

    Attributes:
        classes: Above every class so far. It grows if the model gives only its class.
        batch_size: Noisy inputs in one call.
        images: How many images to poll together: enough to spread the cost of the noise, and few enough that records
            keep coming.
    """

    def __init__(self, model: nn.Module, noisy: Tensor, settings: VoteSettings) -> None:
        self._dtype = dtype_of(model)
        self._precision = PRECISIONS[settings.precision]
        noisy = noisy.to(self._dtype)
        # An ONNX file means what ONNX Runtime computes. Its graph in torch rounds differently.
        needs_torch = settings.compile or self._precision != torch.float32
        in_runtime = is_its_graph(model) and not needs_torch
        network: Network = model.original if in_runtime else model  # type: ignore[assignment]

        with trying(noisy):
            alone = _checked(_singly(network, noisy), len(noisy))
            is_random = _is_random(model, network, noisy)
        self.classes: int = alone.shape[1] if alone.is_floating_point() else 1
        expected = None if is_random else alone

        if in_runtime:  # which gives each row a run of its own
            seen = rows.Watched(None, noisy[0].numel(), set())
        else:
            without_nan = int(alone.reshape(len(alone), -1).isnan().sum(dim=1).argmin())
            seen = rows.watch(network, noisy[without_nan])
        doubt = None if settings.independent_rows and seen.doubt != rows.MIXES else seen.doubt
        if not doubt and not _gives(network, noisy.clone(), expected):
            doubt = _DIFFERS
        if doubt and not any(isinstance(module, Opaque) for module in model.modules()):
            _warn_of_single_rows(doubt)
        self._is_batched = not doubt

        layouts = _faster_layouts(noisy, seen.operators, needs_torch) if self._is_batched else []
        self._layout = next((each for each in layouts if _gives(partial(each, network), noisy, expected)), _as_it_is)
        pools = "max_pool2d_with_indices" in seen.operators
        self._pools_by_slices = self._is_batched and pools and noisy.is_cpu and not settings.compile
        self._network = torch.compile(network, dynamic=True) if settings.compile else network

        # Once glibc has freed a block this large, it stops handing each batch's memory back to the system.
        torch.empty(28 * 2**20, dtype=torch.uint8)
        budget = _THREAD_BATCH * torch.get_num_threads() if noisy.is_cpu else 4 * chunk_elements(noisy.device)
        if noisy.is_cpu and "convolution" in seen.operators:  # whose weights are packed anew at each call
            budget *= 2
        self.batch_size: int = settings.batch_size or max(8, min(budget // seen.width, 2**16))
        self.images = max(1, min(2**21 // (24 * seen.width), 8 if doubt or in_runtime else MOST_IMAGES))

    def __call__(self, x: Tensor) -> Tensor:
        """A class or `VOID` for each row of `x`, which the network may overwrite."""
        outputs = self._outputs(x)
        if not outputs.is_floating_point():
            self._make_room(outputs)
            return outputs
        top, winners = outputs.max(dim=1)  # a NaN anywhere comes out on top
        return winners.masked_fill_(top.isnan(), VOID)

    def own_classes(self, x: Tensor) -> list[int]:
        """The network's answers for samples `x` without noise."""
        outputs = torch.cat([self._outputs(part.clone()) for part in x.split(self.batch_size)])
        return (outputs.argmax(dim=1) if outputs.is_floating_point() else outputs).tolist()

    def _outputs(self, x: Tensor) -> Tensor:
        x = x.to(self._dtype)
        with self._autocast(x), _PoolingBySlices() if self._pools_by_slices else nullcontext():
            return self._layout(self._network, x) if self._is_batched else _singly(self._network, x)

    def _autocast(self, x: Tensor) -> AbstractContextManager[Any]:
        return nullcontext() if self._precision == torch.float32 else torch.autocast(x.device.type, self._precision)

    def _make_room(self, classes: Tensor) -> None:
        least, most = torch.stack(classes.aminmax()).tolist()
        if least < 0 or most >= _MOST_CLASSES:
            raise InputError(
                f"the network gave the class {least if least < 0 else most}; "
                f"number its classes from 0, and below {_MOST_CLASSES}"
            )
        self.classes = max(self.classes, most + 1)


def _singly(network: Network, x: Tensor) -> Tensor:
    # Each row is a tensor of its own, so the network cannot reach the others through its memory.
    return torch.cat([network(row.clone()) for row in x.split(1)])


def _faster_layouts(x: Tensor, operators: set[str], must_be_dense: bool) -> list[Layout]:
    """Those in which torch's convolutions are faster, the best first."""
    if x.dim() != 4 or "convolution" not in operators:
        return []
    suits_onednn = x.is_cpu and x.dtype == torch.float32 and operators <= _PLAIN_CNN and not must_be_dense
    return [_blocked, _channels_last] if suits_onednn else [_channels_last]


def _as_it_is(network: Network, x: Tensor) -> Tensor:
    return network(x)


def _channels_last(network: Network, x: Tensor) -> Tensor:
    return network(torch.empty_like(x, memory_format=torch.channels_last).copy_(x))


def _blocked(network: Network, x: Tensor) -> Tensor:
    """oneDNN's own layout, which its kernels otherwise convert to and from at each layer."""
    return network(x.to_mkldnn()).to_dense()


def _checked(outputs: Tensor, count: int) -> Tensor:
    are_scores = outputs.is_floating_point() and outputs.dim() == 2 and outputs.shape[1] > 1
    are_classes = outputs.dtype == torch.int64 and outputs.dim() == 1
    if not (are_scores or are_classes) or len(outputs) != count:
        raise InputError(
            f"the network must return a row of 2 or more logits, or a class, for each of {count} inputs, "
            f"not {outputs.dtype} of shape {tuple(outputs.shape)}"
        )
    return outputs


def _is_random(model: nn.Module, network: Network, x: Tensor) -> bool:
    """A network that draws from torch's generator can be smoothed. One that remembers its inputs is refused."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers() if buffer.layout == torch.strided}
    with torch.random.fork_rng([x.device] if x.is_cuda else []):
        first = _singly(network, x[:2])
        second = _singly(network, x[:2])
    with torch.random.fork_rng([x.device] if x.is_cuda else []):
        again = _singly(network, x[:2])
    changed = [name for name, old in buffers.items() if not _equal(old, model.get_buffer(name))]
    if changed or not _close(again, first):
        what = f"changes its buffer {changed[0]!r} as it runs" if changed else "gives different outputs for one input"
        raise InputError(
            f"the network {what}, so it is no fixed function; "
            "export or freeze it in eval mode, and draw any random numbers with torch"
        )
    return not _close(second, first)


def _gives(network: Network, batch: Tensor, expected: Tensor | None) -> bool:
    """Whether the network takes `batch`, and gives what is `expected`, if anything is."""
    try:
        outputs = network(batch)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # whatever the network raises
        return False
    return len(outputs) == len(batch) if expected is None else _close(outputs, expected)


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _close(outputs: Tensor, expected: Tensor) -> bool:
    """Beside the leading scores, so that a class masked by a huge negative one hides no change."""
    if outputs.shape != expected.shape or not expected.is_floating_point():
        return _equal(outputs, expected)
    leading = float(expected.nan_to_num(0, 0, 0).topk(2).values.abs().max())
    return torch.allclose(outputs, expected, rtol=1e-4, atol=1e-4 * leading, equal_nan=True)


def _warn_of_single_rows(doubt: str) -> None:
    can_be_stated = doubt not in (rows.MIXES, _DIFFERS)
    remedy = ". If it treats the rows of a batch independently, say so with independent_rows" if can_be_stated else ""
    warnings.warn(f"the network {doubt}, so it votes on one input at a time, which is slow{remedy}", stacklevel=1)


class _PoolingBySlices(TorchFunctionMode):
    """The same maxima, which do not round. Torch's kernel for the CPU also finds their positions, and is far slower."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_max_pool2d if func is F.max_pool2d else func)(*args, **(kwargs or {}))


def _max_pool2d(
    x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **more: Any
) -> Any:
    sizes = _pair(kernel_size)
    steps = _pair(stride or kernel_size)
    is_plain = _pair(padding) == (0, 0) and _pair(dilation) == (1, 1) and not any(more.values())
    if not is_plain or sizes not in ((2, 2), (3, 3)) or len(steps) != 2:
        return F.max_pool2d(x, kernel_size, stride, padding, dilation, **more)
    for axis, size, step in zip((-2, -1), sizes, steps, strict=True):
        x = reduce(torch.maximum, x.unfold(axis, size, step).unbind(-1))
    return x
