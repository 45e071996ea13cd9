"""Runs a network on noisy images, as fast as its structure allows."""

from collections.abc import Callable
from contextlib import suppress
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from certlight.certify.devices import chunk_elements
from certlight.certify.errors import InputError
from certlight.certify.graph import passes
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.modules import GraphModule, dtype_of, replay, trying
from certlight.certify.lowering import lower
from certlight.certify.smoothing.noise import Noise

PRECISIONS = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}

# Numbers in a batch's widest layer: each CPU thread is fastest within its caches.
_THREAD_BATCH = 2**19
MOST_IMAGES = 500


class Forward:
    """The logits of `model` on each image plus each draw: `forward(forward.centres(x), forward.offsets(noise))`.

    A leading affine layer is applied to images and to noise apart, since W(x + δ) + b = (Wx + b) + Wδ. So noise that
    is shared passes through it once. Such rewrites round differently, so the network runs its own forward under
    discrete noise, whose guarantee covers rounding. So does one that is not piecewise linear.

    Attributes:
        batch_size: Noisy inputs in one pass.
        images: How many images to poll together: enough to spread the cost of the noise, and few enough that records
            keep coming.
    """

    def __init__(
        self, model: nn.Module, x: Tensor, noise: Noise, batch_size: int | None, precision: str, compile: bool = False
    ) -> None:
        self._model, self._dtype, self._compile = model, dtype_of(model), compile
        self._noise, self._precision, self._asked_size = noise, PRECISIONS[precision], batch_size
        self._delta = noise.draw((1, *x.shape[1:]), x.device, torch.Generator(x.device).manual_seed(0))
        expected, self._module_width = _probe(model, noisy := noise.add(x, self._delta).to(self._dtype))
        self.classes = expected.shape[1]
        if isinstance(model, GraphModule) and not _close(expected, replay(model, noisy), 1e-3):
            raise InputError("the network is so sensitive to rounding that torch and ONNX Runtime disagree on it")

        self._use_module(x)
        if noise.additive and self._dtype == torch.float32 and (graph := _piecewise_linear(model, x)):
            try:
                self._use_graph(graph, x)
                self.confirm(x)
            except InputError:
                self._use_module(x)

    def confirm(self, x: Tensor) -> None:
        """Go back to the network's own forward if, under one draw, the rewrites change its logits on images `x`."""
        if self._rewritten:
            actual = self._rewritten(self._inputs(self.centres(x), self.offsets(self._delta)[None]))
            if not _close(actual, self._model(self._noise.add(x, self._delta)), 1e-4):
                self._use_module(x)

    def _use_module(self, x: Tensor) -> None:
        self._head: Graph | None = None
        self._rewritten: Graph | None = None
        self._shape, self._channels_last, self._buffer = tuple(x.shape[1:]), False, x.new_empty(0)
        self._run(self._model, self._module_width, x)

    def _use_graph(self, graph: Graph, x: Tensor) -> None:
        self._head, graph = passes.split_affine(passes.folded(graph))
        self._linear_head = passes.linear_part(self._head)
        self._shape = tuple(graph.nodes[0].shape)
        self._channels_last = len(self._shape) == 3
        self._rewritten = passes.streamlined(graph)
        self._run(self._rewritten, max(prod(node.shape) for node in graph.nodes), x)

    def _run(self, tail: Callable[[Tensor], Tensor], width: int, x: Tensor) -> None:
        """Pass each noisy input through `tail`, in batches that suit `width`, the size of its widest layer."""
        self._tail = torch.compile(tail, dynamic=True) if self._compile else tail
        budget = _THREAD_BATCH * torch.get_num_threads() if x.device.type == "cpu" else 4 * chunk_elements(x.device)
        fitting = budget // max(width, x[0].numel() // 4)  # the noise is read once, so it may outgrow the cache
        self.batch_size: int = self._asked_size or max(8, min(fitting, 2**16))
        self.images = max(1, min(2**21 // (24 * width), MOST_IMAGES))

    def centres(self, x: Tensor) -> Tensor:
        return self._rows(self._head(x) if self._head else x)

    def offsets(self, noise: Tensor) -> Tensor:
        return self._rows(self._linear_head(noise) if self._head else noise)

    def __call__(self, centres: Tensor, offsets: Tensor) -> Tensor:
        """(images, width) and (images, draws, width) give logits of shape (images · draws, classes)."""
        x = self._inputs(centres, offsets)
        if self._precision == torch.float32:
            return self._tail(x)
        with torch.autocast(x.device.type, self._precision):
            return self._tail(x)

    def halve_batch(self) -> None:
        self.batch_size = max(1, self.batch_size // 2)
        self._buffer = self._buffer.new_empty(0)

    def _rows(self, x: Tensor) -> Tensor:
        return (x.permute(0, 2, 3, 1) if self._channels_last else x).reshape(len(x), -1).contiguous()

    def _inputs(self, centres: Tensor, offsets: Tensor) -> Tensor:
        size = len(centres) * offsets[0].numel()
        if len(self._buffer) < size:
            self._buffer = centres.new_empty(size)
        x = self._noise.add(centres[:, None], offsets, out=self._buffer[:size].view(len(centres), *offsets.shape[1:]))
        if self._channels_last:
            return x.view(-1, *self._shape[1:], self._shape[0]).permute(0, 3, 1, 2)
        return x.view(-1, *self._shape).to(self._dtype)


def _close(logits: Tensor, expected: Tensor, share: float) -> bool:
    """To a `share` of the leading logits, so that a class masked by a huge negative one hides no change."""
    leading = expected.topk(2).values.abs().max()
    return bool(((logits - expected).abs() <= share * expected.abs().maximum(leading)).all())


def _piecewise_linear(model: nn.Module, x: Tensor) -> Graph | None:
    """The graph has attention and layer norm in parts, which are slower than torch's own."""
    with suppress(InputError):
        graph = lower(model, x)
        return graph if graph.encodable else None
    return None


def _probe(model: nn.Module, x: Tensor) -> tuple[Tensor, int]:
    """The model's logits, and the size of its widest layer."""
    widths = [x[0].numel()]

    def measure(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            widths.append(output.numel() // len(x))

    layers = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
    hooks = [layer.register_forward_hook(measure) for layer in layers]
    try:
        with trying(x):
            logits = model(x)
    finally:
        for hook in hooks:
            hook.remove()
    if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(x) or logits.shape[1] < 2:
        got = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise InputError(f"the network must return one row of 2 or more logits for each of {len(x)} images, not {got}")
    return logits, max(widths)
