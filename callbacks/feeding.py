"""Holds what a callback feeds the module to what its own `validation_step` does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from certlight.certify.errors import InputError
from certlight.certify.graph.modules import dtype_of

_ROWS = 16
_LEAST_ROWS = 4  # a line fits fewer by chance


class Feeding:
    """Compares the inputs of the module's first weighted layer: in `forward` on a batch, and in the step on that batch.

    A step may add noise or attack. But if it only rescales, then the certificates would be about other inputs.
    """

    def __init__(self, module: nn.Module, x: Tensor) -> None:
        with _weighted_calls(module) as calls:
            module(x.to(dtype_of(module), copy=True))
        self._ours = calls[:1]
        self._watch = ExitStack()
        self._theirs = self._watch.enter_context(_weighted_calls(module))

    def close(self) -> None:
        self._watch.close()

    def check(self, who: str) -> None:
        """Once the step has run."""
        self.close()
        for layer, ours in self._ours:
            theirs = [x for other, x in self._theirs if other is layer and x.shape == ours.shape]
            if theirs and len(ours) >= _LEAST_ROWS and all(_is_rescaled(ours, x) for x in theirs):
                raise InputError(
                    f"{who} certifies forward on the loader's batch, with uint8 divided by 255, but validation_step "
                    "runs the network on inputs of another scale; scale them in the loader (give mean and std if it "
                    "normalises), or let the loader give floats in [0, 1] and do the rest in forward"
                )


@contextmanager
def _weighted_calls(module: nn.Module) -> Iterator[list[tuple[nn.Module, Tensor]]]:
    """Each call of a layer that has weights, with the first rows of its input."""
    calls: list[tuple[nn.Module, Tensor]] = []

    def note(layer: nn.Module, args: tuple[Any, ...]) -> None:
        is_first_layer = not calls or calls[0][0] is layer
        if is_first_layer and args and isinstance(args[0], Tensor) and args[0].dim():
            calls.append((layer, args[0][:_ROWS].detach().float().clone()))

    # A compiled module would keep the hooks for good.
    with torch.compiler.set_stance("force_eager"), ExitStack() as hooks:
        for layer in module.modules():
            has_weights = next(layer.parameters(recurse=False), None) is not None
            if has_weights and layer is not module and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        yield calls


def _is_rescaled(ours: Tensor, theirs: Tensor) -> bool:
    """Whether they differ, and by nothing but a factor and a shift for each input."""
    gap = (theirs - ours).abs().max()
    if gap <= 0.02 * ours.abs().max():  # as by rounding to 16 bits
        return False
    x, y = ours - ours.mean(0), theirs - theirs.mean(0)
    slopes = ((x * y).sum(0) / (x * x).sum(0)).nan_to_num(0)
    return bool((y - slopes * x).abs().max() <= 0.02 * gap)
