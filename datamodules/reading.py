"""What a user, a run or a model declares about how a file is to be read. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Any, Literal, get_args

from certlight.certify.errors import InputError
from certlight.certify.limits import check_sample

MAX_BYTES = 8 * 2**30
NO_LABEL = -1
UCI_SUFFIXES = (".data", ".test")  # tables with no header, in the format of C4.5

ChannelOrder = Literal["channels_first", "channels_last"]
Transparency = Literal["white", "black", "drop"]


@dataclass(frozen=True)
class Reading:
    """How a file is to be read. Where these and the file leave two readings open, the readers refuse.

    Attributes:
        label: A table's column that holds the classes.
        labelled: False where the labels are not needed, and are not read.
        may_lack_label: A table without that column has no labels, and is not refused.
        targets: The labels are a regression's: a row of real numbers for each sample.
        raw: Take numbers as they are, and not as pixels in [0, 1].
        resize: The height and width that images are brought to.
        columns: A table's inputs, in the network's order; by default all but `label` and `ignore`.
        categories: For each of those that holds words, the list whose places the network takes.
        categorical: Where the columns are not known yet: those that hold categories, beside any that clearly hold
            words. None refuses all words.
        classes: The names of the classes, in the network's order; by default sorted.
        ignore: A table's columns that are no inputs.
        encoding: Of a table's text; by default UTF-8.
        header: The names of all columns of a table that has no line for them.
        images: The model takes images, so an array's rows are flattened ones.
        channels: How many the model takes. Grey image files are repeated over three.
        pixel_max: The number that stands for white in an array or a table.
        data_layout: Where an array or a table has its channels.
        transparency: What becomes of the transparent parts of image files.
        float64: Keep numbers that float32 would round.
        as_released: Settle doubts as earlier releases did. Only for stored runs and results, whose hashes confirm it.
    """

    label: str | None = None
    labelled: bool = True
    may_lack_label: bool = False
    targets: bool = False
    raw: bool = False
    resize: tuple[int, int] | None = None
    columns: list[str] | None = None
    categories: dict[str, list[str]] | None = None
    categorical: list[str] | None = None
    classes: list[str] | None = None
    ignore: list[str] | None = None
    encoding: str | None = None
    header: list[str] | None = None
    images: bool = False
    channels: int | None = None
    pixel_max: float | None = None
    data_layout: ChannelOrder | None = None
    transparency: Transparency | None = None
    float64: bool = False
    as_released: bool = False

    def __post_init__(self) -> None:
        for name in ("label", "encoding"):
            if not isinstance(text := getattr(self, name), str | None):
                raise InputError(f"{name} must be text, not {text!r}")
        for name in ("classes", "ignore", "categorical", "header"):
            _check_names(name, getattr(self, name))
        for name, choices in (("data_layout", get_args(ChannelOrder)), ("transparency", get_args(Transparency))):
            if (choice := getattr(self, name)) not in (None, *choices):
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {choice!r}")
        if self.pixel_max is not None and not (isinstance(self.pixel_max, int | float) and 0 < self.pixel_max < inf):
            raise InputError(f"pixel_max must be a positive number, such as 255 or 1, not {self.pixel_max!r}")
        if self.pixel_max and self.raw:
            raise InputError("--pixel_max brings numbers to [0, 1], and another range takes them as they are; give one")

    def remembering(self, state: Mapping[str, Any]) -> "Reading":
        """With the columns, categories, classes and channels that a run's data module recorded in its `state`."""
        classes = self.classes or state.get("classes")
        remembered: dict[str, Any] = {name: state.get(name) for name in ("columns", "categories", "channels")}
        return replace(self, classes=classes, **remembered)


def _check_names(what: str, names: Any) -> None:
    if names is not None and not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise InputError(f"{what} must be a list of names, each as text; got {names!r:.100}")


PLAINLY = Reading()


def height_and_width(resize: int | list[int] | None) -> tuple[int, int] | None:
    if resize is None:
        return None
    sides = resize if isinstance(resize, list | tuple) else [resize]
    if len(sides) not in (1, 2) or not all(isinstance(side, int) and 1 <= side <= 2**14 for side in sides):
        raise InputError(f"resize takes a side, or a height and a width, from 1 to {2**14}; got {resize}")
    check_sample("a resized image", [sides[0], sides[-1]])
    return sides[0], sides[-1]


def check_size(what: Path | str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{what} would take {size / 2**30:.0f} GiB of memory, past the limit of {MAX_BYTES // 2**30} GiB; "
            "save it with numpy.savez, uncompressed and in C order, which is read a part at a time"
        )
