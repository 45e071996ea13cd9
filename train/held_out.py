"""The test split that a model is certified on, and which of its samples the model was trained on."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from certlight.certify.errors import InputError
from certlight.datamodules.contents import Contents, Split, as_asked
from certlight.datamodules.files import check_options
from certlight.datamodules.fingerprints import Seen, fingerprints
from certlight.datamodules.lazy import Lazy
from certlight.datamodules.reading import PLAINLY, UCI_SUFFIXES, ChannelOrder, Reading, height_and_width
from certlight.datamodules.sources import DATA_DIR, NAMES, canonical, lies_in, open_source, open_test
from certlight.datamodules.splits import draw_splits, has_same_test_split, has_same_training_split, record_of
from certlight.train.checkpoints import OWN_DATA, Checkpoint, usable_here
from certlight.train.classes import names_class
from certlight.train.loaders import from_datamodule


class TestData(NamedTuple):
    """Samples and labels, with the names and the layout that `Contents` gives.

    Attributes:
        from_loader: Whether a user's data module made it, which may normalise.
        held_out: Whether it is the very test split of the checkpoint's run.
        as_trained: The same samples as that run would have read them, if `x` is not.
        label: The column that gave the labels, if the run named it for another table.
    """

    x: Lazy
    y: Tensor
    classes: list[str] | None = None
    columns: list[str] | None = None
    from_loader: bool = False
    sorted_names: list[str] | None = None
    stored: ChannelOrder | None = None
    held_out: bool = False
    as_trained: Lazy | None = None
    label: str | None = None
    categories: dict[str, list[str]] | None = None


def load_test_data(
    checkpoint: Checkpoint, *, data: str | None = None, data_dir: str | None = None, reading: Reading = PLAINLY
) -> TestData:
    """The test split of `data`, which may be a data module's class path; by default the one that the run held out.

    A copy of the run's data, wherever it lies, gives that split too.
    """
    run = _Run.of(checkpoint.data, checkpoint.trained_on)
    reading = replace(reading, resize=reading.resize or resize_of(checkpoint))
    is_datamodule = names_class(data) if data else not run
    if is_datamodule:
        check_options("a data module", reading, has_numbers=False)
        x, y = from_datamodule(checkpoint, data, data_dir)
        return TestData(as_asked(x, Reading(resize=reading.resize)), y, from_loader=True)
    if run:
        return _for_run(run, canonical(data or run.source), data_dir, reading)
    assert data
    contents = open_test(data, data_dir, reading)
    return _test_data(contents, contents.test)


def resize_of(checkpoint: Checkpoint) -> tuple[int, int] | None:
    """The size that the model's run brought its images to."""
    run = _Run.of(checkpoint.data, checkpoint.trained_on)
    return run.reading.resize if run else None


def count_trained_on(checkpoint: Checkpoint, x: Lazy, held_out: bool) -> int | None:
    """How many of these samples the model was trained or validated on. None if its file does not tell."""
    if held_out and "fingerprints" not in checkpoint.trained_on:
        return 0
    seen = Seen.in_state(recalled(checkpoint.trained_on, checkpoint.data))
    if seen is None:
        return None
    prints = fingerprints(x.blocks())
    # Rows may be equal by chance, unlike images. But only in the run's own split is it known which were held out.
    is_own_table = held_out and (checkpoint.data or {}).get("class_path") == "certlight.TableData"
    return int((~seen.may_test(prints) if is_own_table else seen.has(prints)).sum())


def recalled(state: Mapping[str, Any], data: Mapping[str, Any] | None, copy: str | None = None) -> dict[str, Any]:
    """Our data module's `state`, with the fingerprints that earlier releases did not keep, if its data is at hand.

    Args:
        state: From a checkpoint.
        data: The class path and the arguments of that run's data module.
        copy: Another place where the run's data may lie.
    """
    run = _Run.of(data, state)
    if not run or not state or "fingerprints" in state:
        return dict(state)
    for source in dict.fromkeys([run.source, canonical(copy or run.source)]):
        if lies_in(source, run.data_dir or DATA_DIR):  # nothing is downloaded for this
            with suppress(InputError, OSError), warnings.catch_warnings(action="ignore"):
                splits = run.draw(source, open_source(source, run.data_dir, run.reading))
                if has_same_training_split(splits, state):
                    return {**state, "fingerprints": record_of(splits)["fingerprints"]}
    return dict(state)


@dataclass(frozen=True)
class _Run:
    """A run of `fit` on one of our data modules: that module's arguments, and its state."""

    options: Mapping[str, Any]
    state: Mapping[str, Any]
    is_table: bool

    @staticmethod
    def of(data: Mapping[str, Any] | None, state: Mapping[str, Any]) -> "_Run | None":
        if not data or data["class_path"] not in OWN_DATA:
            return None
        return _Run(data["init_args"], state, data["class_path"] == "certlight.TableData")

    @property
    def source(self) -> str:
        return self.options["source"]

    @property
    def data_dir(self) -> str | None:
        return usable_here(dict(self.options)).get("data_dir")

    @cached_property
    def reading(self) -> Reading:
        """How it read its data."""
        declared: dict[str, Any] = {
            name: self.options.get(name)
            for name in ("label", "encoding", "header", "pixel_max", "data_layout", "transparency")
        }
        is_released = self.state.get("as_released", "size" not in self.state)
        reading = Reading(
            raw=self.is_table,
            targets=bool(self.options.get("regression")),
            images=not self.is_table,
            resize=height_and_width(self.options.get("resize")),
            as_released=is_released and not self.is_table,
            **declared,
        )
        return reading.remembering(self.state)

    def draw(self, source: str, contents: Contents) -> dict[str, Split]:
        earlier = Seen.in_state(self.state) if self.state.get("kept_apart") else None
        return draw_splits(source, contents, self.options["val_size"], self.options["seed"], earlier)

    def test_split_in(self, source: str, contents: Contents) -> Split | None:
        """The split that it held out, if `contents` are its data."""
        size = sum(len(y) for _, y in contents.splits.values())
        draws_test = "test" not in contents.splits
        if draws_test and size != self.state.get("size", size):
            return None
        try:
            splits = self.draw(source, contents)
        except InputError:  # too few samples
            return None
        if has_same_test_split(splits, self.state):
            return splits["test"]
        # Reading the whole training split is slow, and is of use only where the test split's hash can be outdated.
        may_be_same = draws_test and (source == self.source or "held_out" not in self.state)
        return splits["test"] if may_be_same and has_same_training_split(splits, self.state) else None


def _for_run(run: _Run, source: str, data_dir: str | None, asked: Reading) -> TestData:
    is_own = source == run.source
    if not asked.header and (is_own or Path(source).suffix in UCI_SUFFIXES):  # it names no columns itself
        asked = replace(asked, header=run.reading.header)
    about_the_file = "encoding", "ignore", "pixel_max", "data_layout"
    overrides = {name: value for name in about_the_file if (value := getattr(asked, name))}
    run_reading = replace(run.reading, float64=asked.float64, header=asked.header, **overrides)
    contents = None
    if is_own:
        if source not in NAMES and not Path(source).exists():
            raise InputError(f"the run's data is no longer at {source}; give its new place with --data")
        data_dir = data_dir or run.data_dir
        contents = open_source(source, data_dir, run_reading)
    elif source not in NAMES:
        with suppress(InputError):  # then it is no copy
            contents = open_source(source, reading=run_reading)

    if contents and (split := run.test_split_in(source, contents)):
        _check_same_labels(run_reading, asked)
        x, y = split
        return _test_data(contents, (as_asked(x, Reading(resize=asked.resize)), y))._replace(
            held_out=True, as_trained=x
        )
    if is_own and contents and "test" not in contents.splits:
        raise InputError(
            f"{source} has changed since the run, so its test split would hold training samples; "
            "restore it, or give other --data"
        )

    if contents and run.is_table and asked.labelled and not (is_own or asked.label or asked.as_released):
        asked = replace(asked, label=run.reading.label)  # this table has that column too
    reading = run_reading if is_own else _for_other_data(run, asked)
    if contents and reading == run_reading:
        x, y = contents.test
        test = _test_data(contents, (as_asked(x, Reading(resize=asked.resize)), y))
        return test._replace(as_trained=x, label=asked.label)
    other = open_test(source, data_dir, reading)
    test = _test_data(other, other.test)._replace(label=asked.label)
    if contents and len(contents.test[1]) == len(test.y) and not run.is_table:
        return test._replace(as_trained=contents.test[0])
    return test


def _for_other_data(run: _Run, asked: Reading) -> Reading:
    """What the run knows of the model holds for any data. What it was told of its own file does not."""
    reading = replace(
        asked.remembering(run.state),
        images=not run.is_table,
        transparency=asked.transparency or run.reading.transparency,
    )
    return replace(reading, raw=True) if run.is_table and not asked.pixel_max else reading


def _check_same_labels(run: Reading, asked: Reading) -> None:
    if asked.label and asked.labelled and asked.label.strip().lower() != (run.label or "").strip().lower():
        raise InputError(
            f"the run took its labels from {run.label or 'no column'}, not {asked.label}; leave out --label"
        )
    if asked.classes and run.classes and asked.classes != run.classes:
        raise InputError(f"the run's classes in this data are {', '.join(run.classes)[:200]}; leave out --classes")


def _test_data(contents: Contents, split: Split) -> TestData:
    x, y = split
    test = TestData(x, y, contents.classes, contents.columns, categories=contents.categories)
    return test._replace(sorted_names=contents.sorted_names, stored=contents.stored)
