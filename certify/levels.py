"""uint8 samples reach a network as pixels in [0, 1]. One that was made for the levels 0 to 255 is refused."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from certlight.certify.errors import InputError
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.modules import device_of, dtype_of, evaluating, replay
from certlight.certify.graph.passes import input_factor
from certlight.certify.samples import pixels

_LEAST_DIVISOR = 40  # ImageNet's standard deviations are about 58 levels
_PROBES = 16  # of the commonest label, and as many of the others


def check_first_steps(graph: Graph) -> None:
    """Pixels in [0, 1] are never normalised by a large divisor."""
    factor = input_factor(graph)
    if 0 < factor * _LEAST_DIVISOR <= 1:
        raise _refusal(f"itself divides its inputs by {1 / factor:.4g}")


def check_classes(model: nn.Module, take: Callable[[list[int]], Tensor], y: Tensor) -> None:
    """Refuse a classifier that sees no difference between the pixels, but knows the labels from the levels.

    `take` gives the uint8 samples at some places of `y`.
    """
    is_commonest = y == y.mode().values
    count = min(_PROBES, int(is_commonest.sum()), int((~is_commonest).sum()))
    pairs = zip(is_commonest.nonzero()[:count], (~is_commonest).nonzero()[:count], strict=True)
    rows = [int(row) for pair in pairs for row in pair]
    if not rows:
        return
    x = take(rows).to(device_of(model))
    with evaluating(model):
        classes = (_class(model, sample) for sample in pixels(x, x.device, dtype_of(model)))
        first = next(classes)
        if any(other != first for other in classes):
            return
        hits = sum(_class(model, sample) == label for sample, label in zip(x, y[rows].tolist(), strict=True))
    if hits > count + 1.5 * math.sqrt(count):  # guessing gets at most half, give or take
        raise _refusal(f"then gives class {first} to all of {len(rows)}, and gets {hits} right undivided")


def _class(model: nn.Module, sample: Tensor) -> int:
    outputs = replay(model, sample[None])
    return int(outputs.argmax() if torch.is_floating_point(outputs) else outputs)


def _refusal(evidence: str) -> InputError:
    return InputError(
        f"uint8 samples are divided by 255, but the network {evidence}; if it takes 0 to 255, give --std 1/255 "
        "(from Python, std=1 / 255), and else give the samples as floats"
    )
