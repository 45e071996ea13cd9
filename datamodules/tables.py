"""Tables, and arrays whose numbers are no pixels."""

import math
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from certlight.certify.errors import InputError
from certlight.datamodules import lazy
from certlight.datamodules.classes import number
from certlight.datamodules.contents import Contents
from certlight.datamodules.images import ImageData
from certlight.datamodules.lazy import Lazy
from certlight.datamodules.reading import Reading
from certlight.datamodules.rows import by_column
from certlight.datamodules.sources import DATA_DIR, open_source

_ID_NAME = re.compile(r"(?i:(.*[\W_])?id|index|row[\W_]?(id|no|num|number)?|unnamed: \d+)|.*[a-z]I[dD]")
_MOST_PLAIN_CLASSES = 20  # more different numbers may well be amounts
_FEWEST_IDS = 10  # fewer different numbers prove nothing


class TableData(ImageData):
    """A table, or arrays of any shape, in seeded train, validation and test splits, with their numbers as they are.

    The losses and the callbacks take `range` and `eps_scale` from here. A column of words becomes one input, the
    place of the word in the column's sorted list, which no ε moves.

    Args:
        source: A .csv file, a .data or .test file as UCI has them, or an .npz file.
        label: The table's column that holds the classes.
        range: Where the inputs lie; by default anywhere.
        eps_scale: A factor on ε and σ for each input: a list, or factors by the names of columns, or std for each
            column's standard deviation. It is 1 where it is not given, and 0 fixes an input.
        batch_size: Rows in one step, over all devices together.
        val_size: Training rows to hold out for validation; by default a tenth, and at most 5,000.
        seed: Chooses the splits.
        ignore: Columns that are no inputs, such as an id. An empty list keeps a column that looks like one.
        encoding: Of the table's text, such as cp1252 or utf-16; by default UTF-8.
        class_names: The table's classes, in the order of the outputs; by default a checkpoint's, or else sorted.
        categories: Columns that hold categories, beside those that clearly hold nothing but words.
        whole: Columns that take only whole numbers. The checkpoint records them for `certify`.
        header: The names of all columns, for a table that has no line for them.
        regression: Whether the labels are numbers to estimate, and not classes. It must be said if a table's labels are
            more than 20 different whole numbers.
    """

    def __init__(
        self,
        source: str,
        label: str | None = None,
        range: list[float] | None = None,
        eps_scale: Literal["std"] | list[float] | dict[str, float] | None = None,
        batch_size: int = 64,
        val_size: int | None = None,
        seed: int = 0,
        ignore: list[str] | None = None,
        encoding: str | None = None,
        class_names: list[str] | None = None,
        categories: list[str] | None = None,
        whole: list[str] | None = None,
        header: list[str] | None = None,
        regression: bool | None = None,
    ) -> None:
        super().__init__(source, DATA_DIR, batch_size, val_size, seed=seed)
        if isinstance(eps_scale, str) and eps_scale != "std":
            raise InputError(f"eps_scale must be std, a list of factors, or factors by column; got {eps_scale!r}")
        self.reading = Reading(
            label,
            raw=True,
            ignore=ignore,
            encoding=encoding,
            classes=class_names,
            categorical=categories or [],
            header=header,
        )
        if regression and class_names:
            raise InputError("a regression has no classes; leave out class_names")
        self.reading = replace(self.reading, targets=bool(regression))
        self._regression = regression
        self._whole = list(whole or ())
        self._range = range
        self._eps_scale = eps_scale

    @property
    def _in_deviations(self) -> bool:
        return isinstance(self._eps_scale, str)

    @cached_property
    def certlight_domain(self) -> dict[str, Any]:
        scale: Any = self._eps_scale
        if isinstance(scale, Mapping):
            scale = by_column(scale, self._contents.columns)
        elif self._in_deviations:
            # With a checkpoint, ε keeps the size that it had in that run.
            remembered = self._earlier.get("std")
            scale = (self.typical.std(0).nan_to_num() if remembered is None else remembered).tolist()
        if any(sizes := self._category_sizes):
            factors = [1.0] * len(sizes) if scale is None else scale
            if len(factors) != len(sizes):
                raise InputError(f"eps_scale has {len(factors)} factors for {len(sizes)} columns; give one for each")
            scale = [0.0 if size else factor for size, factor in zip(sizes, factors, strict=True)]
        return {"range": self._range, "eps_scale": scale}

    @property
    def _category_sizes(self) -> list[int]:
        """For each column, its number of categories, or 0."""
        categories = self._contents.categories or {}
        return [len(categories.get(name, ())) for name in self._contents.columns or ()]

    @property
    def certlight_names(self) -> dict[str, Any]:
        """Those of the inputs and of their categories, by which the callbacks state their claims."""
        names = {"columns": self._contents.columns, "categories": self._contents.categories}
        return {kind: given for kind, given in names.items() if given}

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self._in_deviations and stage != "predict":
            self._note("any ε is in standard deviations of each column, but a change is in the column's own units")
        if (count := self._numbers_taken_for_classes(self._contents)) > 2:
            self._note(f"the labels are taken as {count} classes; for a regression, give --tolerance")
        if names := ", ".join(self._contents.categories or ()):
            self._note(f"these columns are categories, each given to the network as its place in a list: {names}")

    def state_dict(self) -> dict[str, Any]:
        kinds = {"categories": self._contents.categories, "whole": self._whole}
        state = self._state | {kind: columns for kind, columns in kinds.items() if columns}
        if not self._in_deviations:
            return state
        return state | {"std": torch.tensor(self.certlight_domain["eps_scale"])}

    @cached_property
    def _contents(self) -> Contents:
        # The numbers stay in float64 until a batch is made, since the trainer's precision is not known yet.
        reading = replace(self.reading.remembering(self._earlier), float64=True)
        contents = open_source(self.source, reading=reading)
        if contents.columns and not reading.columns and self.reading.ignore != []:
            self._check_no_ids(contents.test[0], contents.columns, contents.categories or ())
        self._check_kinds(contents)
        if contents.columns and (count := self._numbers_taken_for_classes(contents)) > _MOST_PLAIN_CLASSES:
            raise InputError(
                f"{self.source}: the labels are {count} different numbers, which may be classes or amounts; for a "
                "regression give --tolerance, and for classes --data.regression false"
            )
        return contents

    def _numbers_taken_for_classes(self, contents: Contents) -> int:
        """How many there are, if neither the user nor an earlier run has said that they are classes."""
        is_said = self._regression is not None or self.reading.classes or self._earlier
        if is_said or any(math.isnan(number(name)) for name in contents.classes or ()):
            return 0
        return len(contents.test[1].unique())

    def _check_kinds(self, contents: Contents) -> None:
        columns = contents.columns or []
        for option, names in (("whole", self._whole), ("categories", self.reading.categorical or [])):
            if strange := set(names) - set(columns):
                raise InputError(f"--{option} names {min(strange)!r}, but the inputs are {', '.join(columns)[:300]}")
        if numbers := set(self.reading.categorical or ()) - set(contents.categories or ()):
            raise InputError(f"the checkpoint takes {min(numbers)} as a number; leave it out of --categories")
        for name in self._whole:
            if any((block[:, columns.index(name)] % 1).any() for block in contents.test[0].blocks()):
                raise InputError(f"{self.source}: the column {name!r} holds a fraction; leave it out of --whole")

    def _kept(self, x: Lazy) -> Tensor | Lazy:
        in_float64 = self.trainer is not None and str(self.trainer.precision).startswith("64")
        return super()._kept(x if in_float64 else x.then(Tensor.float))

    def _check_no_ids(self, x: Lazy, columns: list[str], categories: Collection[str]) -> None:
        """A table that is sorted by class would be learnt from its ids."""
        start = next(x.blocks())
        if len(start) < _FEWEST_IDS:
            return
        counts_rows = (start.diff(dim=0) == 1).all(0).tolist()
        for name, values, is_counter in zip(columns, start.T, counts_rows, strict=True):
            if name in categories:
                continue
            if is_counter or (_ID_NAME.fullmatch(name) and len(values.unique()) == len(values)):
                doubt = f"{self.source}: the column {name!r} looks like an id, and not like an input"
                if self.reading.ignore is None:
                    raise InputError(f"{doubt}; leave it out with --ignore, or keep it with --data.ignore '[]'")
                warnings.warn(f"{doubt}; if it is one, add it to --ignore", stacklevel=2)

    @property
    def typical(self) -> Tensor:
        """The training samples, or evenly spaced ones if they are too many for the memory."""
        x = self.opened["train"][0].then(Tensor.float)
        return x.load() if x.nbytes <= lazy.IN_MEMORY else x.spread()

    def network_arguments(self) -> dict[str, Any]:
        """The shipped networks standardise each column, or each channel, and make each category one-hot."""
        mean, std = _moments(self.typical.transpose(0, 1).flatten(1))
        arguments = super().network_arguments() | {"mean": mean, "std": std}
        if self._regression:
            arguments["target_mean"], arguments["target_std"] = _moments(self.opened["train"][1].T)
        return arguments | ({"categories": self._category_sizes} if self._contents.categories else {})


def _moments(rows: Tensor) -> tuple[list[float], list[float]]:
    """Each row's mean, and a standard deviation that can be divided by."""
    std = rows.std(1).nan_to_num()
    std[std == 0] = 1
    return rows.mean(1).tolist(), std.tolist()
