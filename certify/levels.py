"""uint8 samples reach a network as pixels in [0, 1]. One that shows that it takes the levels 0 to 255 is refused."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from certlight.certify.errors import InputError
from certlight.certify.first_product import first_product
from certlight.certify.graph.modules import evaluating, replay

_LEAST_CONTRAST = 1 / 40  # a network for levels divides by 255, or by ImageNet's deviations of about 58
_PROBES = 16  # of the commonest label, and as many of the others


def check_takes_pixels(
    model: nn.Module, example: Tensor, take: Callable[[list[int]], Tensor], y: Tensor | None
) -> None:
    """`take` gives the samples at some places of their labels `y`, as pixels like those of `example`."""
    with evaluating(model):
        _check_contrast(model, example[:1])
        if y is not None:
            _check_classes(model, take, y.cpu())


def _check_contrast(model: nn.Module, example: Tensor) -> None:
    """The first layer of weights must see a difference between a picture and its negative."""
    speckled = torch.randint(2, example.shape, generator=torch.Generator().manual_seed(0)).to(example)
    contrasts = []
    for picture in (torch.zeros_like(example), speckled):  # some models standardise each picture, and some pool it
        positive, negative = first_product(model, picture), first_product(model, 1 - picture)
        if not positive or not negative or positive.input.shape != negative.input.shape:
            return
        size = positive.input.abs().max().clamp(min=1)  # a mean of 120 that is taken off leaves as little
        contrasts.append(float((positive.input - negative.input).abs().max() / size))
    if 0 < max(contrasts) <= _LEAST_CONTRAST:
        raise _refusal(f"black and white then differ by only {max(contrasts):.2%} at the network's first layer")


def _check_classes(model: nn.Module, take: Callable[[list[int]], Tensor], y: Tensor) -> None:
    """Refuse a classifier that gives one class to all the pixels, but knows the labels from the levels."""
    is_commonest = y == y.mode().values
    count = min(_PROBES, int(is_commonest.sum()), int((~is_commonest).sum()))
    chance = count + 1.5 * math.sqrt(count)  # one class is right on at most half, and a guess on a few more
    if chance >= 2 * count:  # too few to tell
        return
    pairs = zip(is_commonest.nonzero()[:count], (~is_commonest).nonzero()[:count], strict=True)
    rows = [int(row) for pair in pairs for row in pair]
    x = take(rows)
    classes = (_class(model, sample) for sample in x)
    first = next(classes)
    if any(other != first for other in classes):
        return
    hits = sum(_class(model, 255 * sample) == label for sample, label in zip(x, y[rows].tolist(), strict=True))
    if hits > chance:
        raise _refusal(
            f"the network then gives class {first} to all {len(rows)} that were tried, and without the division it "
            f"classifies {hits} of them correctly"
        )


def _class(model: nn.Module, sample: Tensor) -> int:
    outputs = replay(model, sample[None])
    return int(outputs.argmax() if torch.is_floating_point(outputs) else outputs)


def _refusal(evidence: str) -> InputError:
    return InputError(
        f"uint8 samples are divided by 255, but {evidence}; if it takes 0 to 255, give --std 1/255 (std=1 / 255), or "
        "for `verify` let it multiply by 255 first; if not, give the samples as floats"
    )
