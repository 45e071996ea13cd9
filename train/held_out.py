"""The test split that a model is certified on."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from certlight.certify.errors import InputError
from certlight.certify.samples import inputs_and_labels
from certlight.datamodules.files import is_table, names
from certlight.datamodules.folders import class_names
from certlight.datamodules.lazy import Lazy
from certlight.datamodules.reading import PLAINLY, Reading, Split, as_asked, height_and_width
from certlight.datamodules.sources import NAMES, canonical, open_split, open_splits
from certlight.train.checkpoints import OWN_DATA, Checkpoint, usable_here
from certlight.train.classes import build, named_spec, names_class
from certlight.train.trust import checked


class TestData(NamedTuple):
    x: Lazy
    y: Tensor
    classes: list[str] | None = None
    columns: list[str] | None = None
    from_loader: bool = False  # whether a user's data module made it, which may normalise


def load_test_data(
    checkpoint: Checkpoint, *, data: str | None = None, data_dir: str | None = None, reading: Reading = PLAINLY
) -> TestData:
    """The test split of `data`, which may be a data module's class path; by default the one that the run held out."""
    run, seen = checkpoint.data, checkpoint.trained_on
    own_run = run if run and run["class_path"] in OWN_DATA else None
    if own_run:
        reading = _as_the_run_read(reading, own_run, seen, data)
    if own_run and (not data or canonical(data) == own_run["data"]):
        data, options = own_run["data"], own_run["init_args"]
        data_dir = data_dir or usable_here(options).get("data_dir")
        same = {"val_size": options["val_size"], "seed": options["seed"], "seen": seen}
        as_trained = _as_the_run_read(PLAINLY, own_run, seen, None)
        x, y = open_splits(own_run["data"], data_dir=data_dir, reading=as_trained, **same)["test"]
        split = as_asked(x, Reading(resize=reading.resize)), y
    elif data and not names_class(data):
        split = open_split(data, "test", data_dir=data_dir, reading=reading)
    else:
        x, y = _from_datamodule(checkpoint, data, data_dir)
        return TestData(as_asked(x, Reading(resize=reading.resize)), y, from_loader=True)
    assert data
    classes, columns = (None, None) if canonical(data) in NAMES else names(data, reading)
    return TestData(*_as_trained(split, data, seen), classes and (seen.get("classes") or classes), columns)


def _as_the_run_read(reading: Reading, run: dict[str, Any], seen: dict[str, Any], data: str | None) -> Reading:
    options = run["init_args"]
    reading = replace(reading, resize=reading.resize or height_and_width(options.get("resize")))
    if run["class_path"] != "certlight.TableData":
        return reading
    # Another table's label column is read only if it is named, since that table may have none.
    label = reading.label or (options["label"] if not data or canonical(data) == run["data"] else None)
    by_name = {"columns": seen.get("columns"), "classes": seen.get("classes")} if is_table(data or run["data"]) else {}
    return replace(reading, label=label, raw=True, **by_name)  # type: ignore[arg-type]


def _from_datamodule(checkpoint: Checkpoint, data: str | None, data_dir: str | None) -> Split:
    run = checkpoint.data
    if data:
        spec = named_spec(data, run, checkpoint.trust)
    elif run:
        spec = checked({key: run[key] for key in run.keys() - {"data"}}, checkpoint.trust)
    else:
        raise InputError("the checkpoint does not say what to certify it on; give --data NAME, FILE or FOLDER")
    if data_dir:
        spec = spec | {"init_args": spec.get("init_args", {}) | {"data_dir": data_dir}}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's, about its own code
        return _test_split(build(spec))


def _as_trained(split: Split, source: str, seen: dict[str, Any]) -> Split:
    """An image folder with the run's labels and channels, though it may lack a class, or hold only grey images."""
    (x, y), known = split, seen.get("classes")
    if canonical(source) in NAMES or Path(source).suffix.lower() == ".npz" or is_table(source):
        return split
    if known and (own := class_names(source)):
        if strange := [own[label] for label in y.unique().tolist() if own[label] not in known]:
            raise InputError(f"the run had no class {strange[0]!r}, only {', '.join(known)[:200]}; rename or remove it")
        y = torch.tensor([known.index(name) if name in known else -1 for name in own])[y]
    return x.then(lambda grey: grey.repeat(1, 3, 1, 1)) if (x.shape[1], seen.get("channels")) == (1, 3) else x, y


def _test_split(datamodule: Any) -> Split:
    from certlight.callbacks.packages import loaders_of, overrides, part_of

    is_datamodule = isinstance(datamodule, part_of(datamodule, "core").LightningDataModule)
    if not is_datamodule or not overrides(datamodule, "test_dataloader"):
        raise InputError(
            f"{type(datamodule).__name__} is no LightningDataModule with a test_dataloader; give other --data"
        )
    with torch.random.fork_rng([]):  # the same samples in the same order, even if it splits or shuffles at random
        torch.default_generator.manual_seed(0)
        datamodule.prepare_data()
        datamodule.setup("test")
        split = _spooled(_batches(datamodule, loaders_of(datamodule, datamodule.test_dataloader())[0]))
    datamodule.teardown("test")
    if split is None:
        raise InputError(f"{type(datamodule).__name__} has no test samples; give other --data")
    return split


def _batches(datamodule: Any, loader: Any) -> Iterator[tuple[Tensor, Tensor]]:
    for batch in loader:
        transferred = datamodule.on_after_batch_transfer(datamodule.on_before_batch_transfer(batch, 0), 0)
        x, y = inputs_and_labels(transferred, "test")
        yield x.detach().cpu(), y.cpu()


def _spooled(batches: Iterator[tuple[Tensor, Tensor]]) -> Split | None:
    """A loader may give other samples when it is asked again, so they are kept, in a temporary file."""
    labels, kinds = [], set()
    with TemporaryFile() as file:
        for x, y in batches:
            file.write(x.contiguous().view(-1).view(torch.uint8).numpy().data)
            labels.append(y.clone())
            kinds.add((x.dtype, x.shape[1:]))
        if len(kinds) > 1:
            raise InputError("the test batches differ in the shape or the type of their samples; make them alike")
        if not file.tell():
            return None
        file.flush()
        (dtype, shape), y = kinds.pop(), torch.cat(labels)
        stored = np.memmap(file, mode="r").reshape(len(y), -1)

    def read(rows: Tensor) -> Tensor:
        return torch.from_numpy(stored[rows.numpy()]).view(dtype).view(-1, *shape)

    return Lazy(read, torch.arange(len(y))), y
