"""Compares what the callbacks feed the module with what its own `validation_step` runs it on."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from certlight.certify.errors import InputError
from certlight.certify.first_product import Product, Products, first_product
from certlight.certify.graph.modules import dtype_of

_ROWS = 16
_LEAST_ROWS = 4  # a line fits fewer by chance
_LEAST_NUMBERS = 16
_STEEP = 1.5  # normalising pixels stretches them by 2 or more
_ROUNDING = 0.02  # as a share, with room for 16 bits


class StepWatch:
    """Watches all that runs from its making until `check` or `close`, which should be one validation step.

    A step may add noise or attack. But if it rescales, then the certificates would be about other inputs.

    Args:
        module: The LightningModule.
        feeds: The step's batch, in each form in which a callback would give it to `forward`.
    """

    def __init__(self, module: nn.Module, feeds: Sequence[Tensor]) -> None:
        with ExitStack() as watching:
            watching.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code hides its calls
            products = (first_product(module, x[:_ROWS].to(dtype_of(module))) for x in feeds)
            self._ours = [product for product in products if product]
            self._theirs: list[Tensor] = []
            watching.enter_context(Products(self._note))
            self._watching = watching.pop_all()

    def _note(self, product: Product) -> None:
        if any(product.name == name and product.input.shape[1:] == x.shape[1:] for name, x in self._ours):
            self._theirs.append(product.input[:_ROWS].float().clone())

    def close(self) -> None:
        self._watching.close()

    def check(self) -> None:
        self.close()
        for _, ours in self._ours:
            pairs = [(ours[: len(x)], x[: len(ours)]) for x in self._theirs if x.shape[1:] == ours.shape[1:]]
            if not pairs or any(_is_same(*pair) for pair in pairs):
                continue
            if _is_stretched(*pairs[0]) or any(_is_rescaled(*pair) for pair in pairs):
                raise InputError(
                    "the callbacks certify forward on the loader's batch (uint8 is divided by 255, unless you give "
                    "std=1 / 255), but validation_step runs the network on inputs of another scale; move that scaling "
                    "into forward, or if it is meant as a disturbance, run the plain batch too"
                )


def _is_same(ours: Tensor, theirs: Tensor) -> bool:
    return bool((theirs - ours).abs().max() <= _ROUNDING * ours.abs().max())


def _is_rescaled(ours: Tensor, theirs: Tensor) -> bool:
    """Whether a factor and a shift for each input explain their difference."""
    if len(ours) < _LEAST_ROWS:
        return False
    x, y = ours - ours.mean(0), theirs - theirs.mean(0)
    slopes = ((x * y).sum(0) / (x * x).sum(0)).nan_to_num(0)
    # A hidden layer's input may be nearly the same for all rows, and that is no image of ours.
    return bool((y - slopes * x).abs().max() < _ROUNDING * y.abs().max())


def _is_stretched(ours: Tensor, theirs: Tensor) -> bool:
    """Whether a line through all pairs of numbers is clearly steep. Noise, flips and crops do not make it so."""
    x, y = (ours - ours.mean()).flatten(), (theirs - theirs.mean()).flatten()
    slope = x @ y / (x @ x)
    standard_error = (y - slope * x).norm() / x.norm() / math.sqrt(len(x))
    return len(x) >= _LEAST_NUMBERS and bool(slope - 4 * standard_error > _STEEP)
