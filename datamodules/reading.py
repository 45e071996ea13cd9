"""What the readers of users' files share."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from certlight.certify.errors import InputError
from certlight.certify.limits import check_sample
from certlight.datamodules.lazy import Lazy

Split = tuple[Lazy, Tensor]  # samples and labels

MAX_BYTES = 8 * 2**30
NO_LABEL = -1


@dataclass(frozen=True)
class Reading:
    """How a file is to be read.

    Attributes:
        label: A table's column that holds the classes.
        labelled: False for a regression, whose targets are not read.
        raw: Take numbers as they are, and not as pixels in [0, 1].
        resize: The height and width that images are brought to.
        columns: A table's inputs, in the network's order; by default all but `label`.
        classes: The names of a table's classes, in the network's order; by default sorted.
    """

    label: str | None = None
    labelled: bool = True
    raw: bool = False
    resize: tuple[int, int] | None = None
    columns: list[str] | None = None
    classes: list[str] | None = None


PLAINLY = Reading()


def unlabelled(x: Lazy) -> Split:
    return x, torch.full((len(x),), NO_LABEL)


def height_and_width(resize: int | list[int] | None) -> tuple[int, int] | None:
    sides = [resize] if isinstance(resize, int) else resize
    if sides is not None and (len(sides) not in (1, 2) or not all(1 <= side <= 2**14 for side in sides)):
        raise InputError(f"resize takes a side, or a height and a width, from 1 to {2**14}; got {resize}")
    check_sample("a resized image", [sides[0], sides[-1]] if sides else [])
    return None if sides is None else (sides[0], sides[-1])


def resized(images: Tensor, size: tuple[int, int] | None) -> Tensor:
    """Bilinear, with antialiasing, as torchvision's `Resize` does it."""
    if size is None or images.shape[2:] == size:
        return images
    if images.dim() != 4:
        raise InputError(f"only images can be resized, and the samples have shape {tuple(images.shape[1:])}")
    from torchvision.transforms.v2.functional import resize

    result = resize(images, list(size)).contiguous()
    ends = images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True)
    return result.clamp_(*ends)  # rounding could leave the range


def as_asked(x: Lazy, reading: Reading) -> Lazy:
    x = x.then(partial(resized, size=reading.resize)) if reading.resize else x
    return x.then(Tensor.float) if reading.raw else x


def check_size(what: Path | str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{what} would take {size / 2**30:.0f} GiB of memory, past the limit of {MAX_BYTES // 2**30} GiB; "
            "save it with numpy.savez, uncompressed and in C order, which is read a part at a time"
        )
