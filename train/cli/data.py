"""The samples that a command was pointed at, read as its model expects them."""

import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from jsonargparse import Namespace
from torch import Tensor, nn

from certlight.certify.errors import InputError
from certlight.certify.graph.modules import dtype_of
from certlight.certify.samples import has_8_bits, sha256, unnormalised
from certlight.certify.settings import PIXELS, Settings
from certlight.datamodules.classes import positions
from certlight.datamodules.files import is_table
from certlight.datamodules.lazy import Lazy
from certlight.datamodules.reading import NO_LABEL, ChannelOrder, Reading, Transparency, height_and_width
from certlight.train.checkpoints import OWN_DATA, Checkpoint
from certlight.train.cli.layouts import check_layout, declared_shape
from certlight.train.held_out import TestData, count_trained_on, load_test_data, resize_of


class Source(NamedTuple):
    """The data, and the options that bear on how it is read. A result folder records those, for `check --data`.

    Attributes:
        domain: Those of `range`, `mean` and `std` that were given.
        images, float64: What the model declared of its inputs, for a `check` that has no model.
        columns: The table's columns that the model declared as its inputs, in its order, for the same purpose.
        as_released: For a result folder of an earlier release, which recorded none of the newer options.
    """

    data: str | None
    data_dir: str | None
    label: str | None = None
    resize: list[int] | None = None
    regression: bool = False
    domain: dict[str, Any] | None = None
    ignore: list[str] | None = None
    encoding: str | None = None
    header: list[str] | None = None
    classes: list[str] | None = None
    pixel_max: float | None = None
    data_layout: ChannelOrder | None = None
    layout: ChannelOrder | None = None
    transparency: Transparency | None = None
    loader: Literal["normalised", "plain"] | None = None
    images: bool = False
    float64: bool = False
    columns: list[str] | None = None
    as_released: bool = False


@dataclass(frozen=True)
class Chosen:
    """The samples to certify.

    Attributes:
        test: Of the chosen samples alone.
        indices: Their positions in the test split.
        defaults: The settings that the model and the data imply.
        described: What `summary.json` says of them.
        trained_on: How many of them the model was trained or validated on. None if its file does not tell.
    """

    test: TestData
    indices: list[int]
    defaults: dict[str, Any]
    described: dict[str, Any]
    trained_on: int | None = None


def source_of(args: Namespace, regression: bool, domain: dict[str, Any]) -> Source:
    no_options = ("images", "float64", "columns", "as_released")
    given = {name: args.get(name) for name in Source._fields if name not in no_options}
    return Source(**given)._replace(regression=regression, domain=domain)


def load_samples(checkpoint: Checkpoint, source: Source, choose: Callable[[int], list[int]]) -> Chosen:
    """`choose` gives the positions, from the size of the split."""
    reading = _reading(checkpoint, source)
    test = load_test_data(checkpoint, data=source.data, data_dir=source.data_dir, reading=reading)
    name = source.data or (checkpoint.data or {})["data"]
    size = len(test.x)
    if not (indices := choose(size)):
        raise InputError(f"{name} has {'too few' if size else 'no'} test samples; give other --data")
    if not (source.layout or source.as_released or _takes_channels_first(checkpoint)):
        check_layout(checkpoint.network, test.x.first, test.stored)

    defaults = tracked_normalisation(checkpoint)
    is_rows = len(test.x.shape) == 2 or is_table(name)
    if is_rows and not test.from_loader and not source.pixel_max:
        defaults["range"] = "none"
    x = test.x.select(indices).cached()
    if test.from_loader:
        x = _before_normalisation(x, test.x.spread(), checkpoint, source, defaults)
    elif source.loader:
        raise InputError(f"--loader is for a data module, and {name} is none; leave it out")
    elif is_table(name) and reading.images and not (source.pixel_max or reading.raw):
        warnings.warn(
            f"the numbers in {name} are taken as they are; if they are pixels that the network expects in [0, 1], "
            "give --pixel_max 255 or 1",
            stacklevel=2,
        )

    y = test.y[indices]
    sorted_names = test.sorted_names
    if source.regression:
        y = torch.full((len(x),), NO_LABEL)
    elif not test.classes and not (y == NO_LABEL).all():
        if reading.classes:
            y = _by_name(name, y, reading.classes)
        else:
            sorted_names = [str(int(test.y.max()))]  # of labels that are numbers, only the largest needs a check

    # The samples in memory serve, unless the run would have read them otherwise.
    as_trained = test.as_trained.select(indices) if test.as_trained and (source.resize or reading.raw) else x
    trained_on = count_trained_on(checkpoint, as_trained, test.held_out)

    described = {
        "name": name,
        "sha256": sha256(json.dumps(indices), x, y.long()),
        "size": size,
        "samples": len(indices),
    }
    described["classes"] = test.classes
    if test.columns:
        described["columns"] = test.columns
    if test.categories:
        described["categories"] = test.categories
    if resized := reading.resize or resize_of(checkpoint):
        described["resized"] = list(resized)
    if options := _recorded(source._replace(label=source.label or test.label), reading, name, x):
        described["reading"] = options
    chosen = test._replace(x=x, y=y, sorted_names=sorted_names, as_trained=None)
    return Chosen(chosen, indices, defaults, described, trained_on)


def check_classes(names: list[str] | None, outputs: int) -> None:
    """Refuse labels that were numbered from the data's `sorted_names` alone, if the network's classes may differ."""
    if not names:
        return
    listed = ", ".join(names)[:200]
    remedy = "list the classes in the order of its outputs with --classes"
    if not all(name.isdecimal() for name in names):
        if len(names) < outputs:
            raise InputError(
                f"the data has {len(names)} of the network's {outputs} classes ({listed}), so it is not clear which "
                f"they are; {remedy}"
            )
        if len(names) > outputs:
            raise InputError(
                f"the data has {len(names)} classes ({listed}), but the network {outputs}; remove the others"
            )
        return
    numbers = [int(name) for name in names]
    if max(numbers) >= outputs:
        raise InputError(
            f"the data has the label {max(numbers)}, but the network's classes are 0 to {outputs - 1}; {remedy}"
        )
    if len(numbers) == outputs and numbers != sorted(numbers):
        raise InputError(
            f"the class folders are named by number, and torchvision would sort them as text ({listed}); {remedy}"
        )


def _reading(checkpoint: Checkpoint, source: Source) -> Reading:
    network = checkpoint.network
    shape = declared_shape(network) or ()
    has_float64 = (network.file.dtype if shape else dtype_of(network)) == torch.float64
    columns = _columns(network, source)
    return Reading(
        label=source.label,
        labelled=not source.regression,
        raw=Settings(range=(source.domain or {}).get("range", PIXELS)).limits != PIXELS,
        resize=height_and_width(source.resize),
        classes=source.classes or getattr(network, "class_names", None),
        columns=columns,
        categories=_categories(network, columns) if shape else None,
        ignore=source.ignore,
        encoding=source.encoding,
        header=source.header,
        images=source.images or (len(shape) == 3 and sum(side != 1 for side in shape) > 1 and not source.as_released),
        pixel_max=source.pixel_max,
        data_layout=source.data_layout,
        transparency=source.transparency,
        float64=source.float64 or (has_float64 and not source.as_released),
        as_released=source.as_released,
    )


def _columns(network: nn.Module, source: Source) -> list[str] | None:
    """Those of the table that an ONNX file names as its inputs."""
    if not declared_shape(network) or not (names := getattr(network, "column_names", None)):
        return source.columns
    from certlight.certify.graph.onnx_columns import in_header
    from certlight.datamodules.sheets import Sheet

    path = Path(source.data or "").expanduser()
    if not is_table(str(path)) or not path.is_file():
        raise InputError(
            f"the model takes columns by name ({', '.join(names)[:200]}), and {source.data} is no table's file; "
            "give a CSV file with those columns as --data"
        )
    return in_header(names, list(Sheet(path, source.encoding, source.header).places), str(source.data))


def _categories(network: Any, columns: list[str] | None) -> dict[str, list[str]] | None:
    """Those that an ONNX file lists, by the table's own names for its `columns`."""
    if not (listed := network.category_names):
        return None
    names = zip(network.column_names, columns or (), strict=True)
    return {column: listed[name] for name, column in names if name in listed}


def _takes_channels_first(checkpoint: Checkpoint) -> bool:
    """The shipped networks do, and so does any that was trained on our data modules."""
    is_shipped = type(checkpoint.network).__module__.startswith("certlight.train.")
    return is_shipped or (checkpoint.data or {}).get("class_path") in OWN_DATA


def _recorded(source: Source, reading: Reading, name: str, x: Lazy) -> dict[str, Any]:
    """What `check --data` needs to read the same samples."""
    declared = source._replace(
        images=reading.images and name.lower().endswith(".npz"),
        float64=reading.float64 and x.first.dtype == torch.float64,
        columns=reading.columns,
        classes=reading.classes,
    )
    return {key: value for key, value in declared._asdict().items() if value and key not in ("data", "data_dir")}


def tracked_normalisation(checkpoint: Checkpoint) -> dict[str, Any]:
    """A normalisation belongs to the model, so it holds for every method. A run's range and scale do not."""
    for entry in checkpoint.tracked:
        if found := {key: value for key, value in entry["settings"].items() if key in ("mean", "std")}:
            return found
    return {}


def _before_normalisation(x: Lazy, spread: Tensor, checkpoint: Checkpoint, source: Source, defaults: dict) -> Lazy:
    """A loader's samples `x`, with `mean` and `std` undone if it has applied them. `spread` are some of all."""
    settings = Settings(**defaults | (source.domain or {}))
    if settings.mean is None and settings.std is None:
        if source.loader == "normalised":
            raise InputError("--loader normalised needs the normalisation to undo; give --mean and --std")
        return x
    undo = partial(unnormalised, mean=settings.mean, std=settings.std, limits=settings.limits)
    limits = settings.limits
    # A callback's mean and std are those of its run's loader.
    is_tracked_loader = bool(tracked_normalisation(checkpoint)) and source.data in (
        None,
        (checkpoint.data or {}).get("data"),
    )
    if source.loader:
        is_normalised = source.loader == "normalised"
    elif spread.dtype == torch.uint8:
        is_normalised = False
    elif limits and not limits[0] <= spread.min() <= spread.max() <= limits[1]:
        is_normalised = True  # as they are, the samples would be refused
    elif source.as_released:
        is_normalised = has_8_bits(undo(spread)) and not has_8_bits(spread)
    elif is_tracked_loader:
        is_normalised = True
    else:
        raise InputError(
            "it is not clear whether the data module has applied --mean and --std already; "
            "give --loader normalised if it has, and else --loader plain"
        )
    return x.then(undo).cached() if is_normalised else x


def _by_name(source: str, y: Tensor, classes: list[str]) -> Tensor:
    """Numbers in the data are the names of classes, if the model lists numbers as its names."""
    if not all(name.lstrip("-").isdecimal() for name in classes):
        return y
    present, rows = y.unique(return_inverse=True)
    return torch.tensor(positions(source, [str(label) for label in present.tolist()], classes))[rows]
