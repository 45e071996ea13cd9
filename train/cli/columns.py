"""What `--change`, `--whole`, `--limits` and the model's run say about a table's columns."""

from __future__ import annotations

from argparse import ArgumentTypeError
from collections.abc import Iterable
from copy import copy
from functools import cached_property
from math import inf
from typing import Any

import torch
from jsonargparse import Namespace
from torch import Tensor

from certlight.certify.devices import CPU
from certlight.certify.errors import InputError
from certlight.certify.graph.modules import dtype_of
from certlight.certify.moves import Move, any_category, move_of
from certlight.certify.samples import pixels
from certlight.train.cli.inputs import Inputs, load_inputs
from certlight.train.cli.parsing import by_name, number


class Columns:
    """A table's inputs, for the `option` that names some of them.

    Attributes:
        categories: The words of each column that has some.
        whole: The columns that take only whole numbers. Values alone never make a column one of them.
    """

    def __init__(self, option: str, args: Namespace, given: dict[str, Any], inputs: Inputs) -> None:
        if not inputs.data.get("columns"):
            raise InputError(
                f"--{option} names columns, but the data is no table; for other inputs, use Python's verify"
            )
        self._args = args
        self._given = given
        self.names: list[str] = inputs.data["columns"]
        self.categories: dict[str, list[str]] = inputs.data.get("categories", {})
        self.whole = self._whole(inputs)
        self._limits = {name: _ends(text) for name, text in by_name("limits", "LOW:HIGH", args.limits or []).items()}
        self.places("limits", self._limits)
        if words := self._limits.keys() & self.categories.keys():
            raise InputError(f"--limits names {min(words)!r}, which is a category; leave it out")

    def places(self, option: str, names: Iterable[str]) -> list[int]:
        if strange := set(names) - set(self.names):
            raise InputError(f"--{option} names {min(strange)!r}, but the inputs are {', '.join(self.names)[:300]}")
        return [self.names.index(name) for name in names]

    def _whole(self, inputs: Inputs) -> set[str]:
        names = self._args.whole
        if names is None:
            names = inputs.run.trained_on.get("whole", [])
            if names and self._args.require is not None:
                raise InputError(
                    "the model's file lists whole columns, which makes the claim weaker; with --require, say what you "
                    f"mean: --whole {' '.join(names)[:200]}, or --whole alone for none"
                )
        for name, place in zip(names, self.places("whole", names), strict=True):
            if any((block.flatten(1)[:, place] % 1).any() for block in inputs.x.blocks()):
                raise InputError(f"{name} holds a fraction, so it is not whole; list only the others with --whole")
        return {*names, *self.categories}

    def move(self, name: str, text: str) -> Move:
        """From `500`, `5%` or `any`."""
        if text == "any":
            return self.anywhere(name)
        if name in self.categories:
            raise InputError(f"{name} is a category, so it moves by no amount; give {name}=any")
        try:
            if text.startswith("+"):  # it could mean upward only
                raise ArgumentTypeError
            size = {"percent" if text.endswith("%") else "by": number(text.removesuffix("%"))}
        except ArgumentTypeError:
            raise InputError(
                f"--change takes {name}=500, {name}=5% or {name}=any, with no sign; got {text!r}"
            ) from None
        least, most = self.limits(name)
        move = move_of(size)._replace(least=least, most=most, whole=name in self.whole)
        return Move() if move.is_fixed else move

    def limits(self, name: str) -> tuple[float, float]:
        return self._limits.get(name, (-inf, inf))

    def anywhere(self, name: str) -> Move:
        """To any category, or to any value between the column's `ends`."""
        least, most = self.ends(name)
        if least == most:
            raise InputError(
                f"{name} has one value in all test rows, so there is nothing to compare; give more rows, or --limits"
            )
        if name in self.categories:
            return any_category(len(self.categories[name]))
        return Move(any=True, least=least, most=most, whole=name in self.whole)

    def ends(self, name: str) -> tuple[float, float]:
        """Of the column's whole range. An end that has no limit is that of the test rows."""
        if name in self.categories:
            return 0, len(self.categories[name]) - 1
        least, most = self.limits(name)
        if least == -inf:
            least = float(self._test_rows[:, self.names.index(name)].min())
        if most == inf:
            most = float(self._test_rows[:, self.names.index(name)].max())
        if least > most:
            raise InputError(f"all test rows have {name} past its limit; give both ends with --limits")
        return least, most

    @cached_property
    def _test_rows(self) -> Tensor:
        """All of them, whichever are certified."""
        every = copy(self._args)
        every.samples = every.indices = None
        inputs = load_inputs(every, self._given, labelled=False)
        return torch.cat([pixels(block, CPU, dtype_of(inputs.network)).flatten(1) for block in inputs.x.blocks()])


def with_change_by_place(args: Namespace, given: dict[str, Any], inputs: Inputs) -> dict[str, Any]:
    """The options, with an entry of `change` for every column, as a certifier takes it."""
    if "change" not in given:
        return given
    columns = Columns("change", args, given, inputs)
    columns.places("change", given["change"])
    moves = {name: columns.move(name, text) for name, text in given["change"].items()}
    return given | {"change": [moves.get(name, Move()).recorded() for name in columns.names]}


def _ends(text: str) -> tuple[float, float]:
    try:
        low, high = text.split(":")
        ends = float(low or -inf), float(high or inf)
        if ends[0] < ends[1]:
            return ends
    except ValueError:
        pass
    raise InputError(f"--limits takes a low and a higher end, such as age=18:90 or debt=0: with one; got {text!r}")
