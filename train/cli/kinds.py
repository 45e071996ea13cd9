"""The kinds and limits of a table's columns, and the moves that `--change` gives them."""

from abc import ABC, abstractmethod
from argparse import ArgumentTypeError
from collections.abc import Iterable, Mapping
from math import inf
from typing import Any

from torch import Tensor

from certlight.certify.errors import InputError
from certlight.certify.moves import Move, any_category, move_of
from certlight.train.cli.parsing import by_name, number


class Kinds(ABC):
    """A table's inputs.

    Attributes:
        categories: The words of each column that has some.
        whole: The columns that take only whole numbers. Values alone never make a column one of them.
    """

    whole: set[str]

    def __init__(self, names: list[str], categories: dict[str, list[str]], limits: list[str] | None) -> None:
        self.names = names
        self.categories = categories
        self._limits = {name: _ends(text) for name, text in by_name("limits", "LOW:HIGH", limits or []).items()}
        self.places("limits", self._limits)
        if words := self._limits.keys() & self.categories.keys():
            raise InputError(f"--limits names {min(words)!r}, which is a category; leave it out")

    def places(self, option: str, names: Iterable[str]) -> list[int]:
        if strange := set(names) - set(self.names):
            raise InputError(f"--{option} names {min(strange)!r}, but the inputs are {', '.join(self.names)[:300]}")
        return [self.names.index(name) for name in names]

    @property
    @abstractmethod
    def _rows(self) -> Tensor:
        """Those that give a column its ends, where it has no limits."""

    def change(self, by_column: Mapping[str, str]) -> list[dict[str, Any]]:
        """An entry for every column, as the certifiers and the losses take it."""
        self.places("change", by_column)
        moves = {name: self.move(name, text) for name, text in by_column.items()}
        return [moves.get(name, Move()).recorded() for name in self.names]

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
                f"{name} has one value in all rows, so there is nothing to compare; give more rows, or --limits"
            )
        if name in self.categories:
            return any_category(len(self.categories[name]))
        return Move(any=True, least=least, most=most, whole=name in self.whole)

    def ends(self, name: str) -> tuple[float, float]:
        """Of the column's whole range. An end that has no limit is that of the rows."""
        if name in self.categories:
            return 0, len(self.categories[name]) - 1
        least, most = self.limits(name)
        if least == -inf:
            least = float(self._rows[:, self.names.index(name)].min())
        if most == inf:
            most = float(self._rows[:, self.names.index(name)].max())
        if least > most:
            raise InputError(f"all rows have {name} past its limit; give both ends with --limits")
        return least, most


def _ends(text: str) -> tuple[float, float]:
    try:
        low, high = text.split(":")
        ends = float(low or -inf), float(high or inf)
        if ends[0] < ends[1]:
            return ends
    except ValueError:
        pass
    raise InputError(f"--limits takes a low and a higher end, such as age=18:90 or debt=0: with one; got {text!r}")
