"""Specifications that compare two runs. Each turns a model and a region into a property and its region."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import inf, prod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from certlight.certify.errors import InputError
from certlight.certify.graph.graph import Graph
from certlight.certify.regions.base import Region
from certlight.certify.regions.box import Box
from certlight.certify.settings import whole


class Reader(Protocol):
    def read(self, model: nn.Module, classifies: bool) -> nn.Module:
        """The model as the claim reads it: for its class, or else for its values."""

    def lower(self, model: nn.Module) -> Graph:
        """Of a model that was read."""

    def name(self, place: int) -> str:
        """Of an input."""


class Posed(NamedTuple):
    function: Callable[[Tensor], Tensor]
    region: Region
    words: str


class TwoRuns(ABC):
    """Without a `tolerance`, it is about the class."""

    inputs: Sequence[int] = ()  # where the two runs may differ; a cut there would keep some pairs from being compared
    only_real = False  # whether it can hold only in real numbers

    def __init__(self, tolerance: float | None) -> None:
        if tolerance is not None and not 0 <= tolerance < inf:
            raise InputError(f"tolerance must be a number from 0 up, not {tolerance}")
        self.tolerance = tolerance

    @abstractmethod
    def posed(self, model: nn.Module, region: Region, reader: Reader) -> Posed: ...

    def _agree(self, first: Tensor, second: Tensor) -> Tensor:
        first, second = first.reshape(len(first), -1), second.reshape(len(second), -1)
        if first.shape != second.shape:
            raise InputError(f"one model has {first.shape[1]} outputs, and the other {second.shape[1]}")
        if self.tolerance is None:
            return first.argmax(1) == second.argmax(1)
        if self.tolerance == 0:
            return first == second
        gap = second - first
        return (gap <= self.tolerance) & (gap >= -self.tolerance)

    @property
    def _agreement(self) -> str:
        return "the same class" if self.tolerance is None else f"outputs within {float(self.tolerance)} of each other"


class SameAs(TwoRuns):
    """A second model gives the same class at every input of the region, or outputs within a tolerance.

    Args:
        other: It takes the same inputs.
        tolerance: The most by which any output may differ. Without it, the classes are compared.
    """

    def __init__(self, other: nn.Module, tolerance: float | None = None) -> None:
        super().__init__(tolerance)
        self.other = other

    def posed(self, model: nn.Module, region: Region, reader: Reader) -> Posed:
        for what, attribute in (("classes", "class_names"), ("columns", "column_names")):
            check_same_names(what, *(getattr(each, attribute, None) for each in (model, self.other)))
        listed = [getattr(each, "category_names", None) for each in (model, self.other)]
        if all(listed) and listed[0] != listed[1]:
            raise InputError("the two models list other categories; give models that were trained on the same ones")
        first, second = (reader.read(each, self.tolerance is None) for each in (model, self.other))
        words = f"two models give {self._agreement}"
        return Posed(lambda x: self._agree(first(x.clone()), second(x.clone())), region, words)


class Unaffected(TwoRuns):
    """The class stays the same whatever some inputs are within the region, if all else is equal.

    A counterexample is a flat input, followed by other values for those inputs.

    Args:
        inputs: Their places in a flattened sample.
        tolerance: The most by which any output may change. Without it, the classes are compared.
    """

    def __init__(self, inputs: Sequence[int], tolerance: float | None = None) -> None:
        super().__init__(tolerance)
        self.inputs = checked_places(inputs)

    def posed(self, model: nn.Module, region: Region, reader: Reader) -> Posed:
        network = reader.read(model, self.tolerance is None)
        doubled = with_second_values(region, self.inputs)
        run = run_with(region, self.inputs)
        words = f"two inputs that differ only in {' and '.join(map(reader.name, self.inputs))} give {self._agreement}"
        return Posed(lambda x: self._agree(network(run(x, [])), network(run(x, self.inputs))), doubled, words)


def check_same_names(what: str, first: Sequence[str] | None, second: Sequence[str] | None) -> None:
    """Two models' inputs and outputs are matched by position, which their names must not contradict."""
    if first and second and list(first) != list(second):
        lists = " and ".join(f"[{', '.join(names)[:100]}]" for names in (first, second))
        raise InputError(f"the two models list the {what} {lists}; give models that have them in one order")


def checked_places(inputs: Sequence[int]) -> list[int]:
    places = [whole("each of inputs", each, 0) for each in inputs]
    if not places or len(set(places)) < len(places):
        raise InputError(f"inputs must list at least one place, and none twice; got {places}")
    return places


def with_second_values(region: Region, places: Sequence[int]) -> Box:
    """The box of flat inputs that are followed by second values for these places."""
    if not region.fills_box or region.head():
        raise InputError("this specification needs a Box, or a Ball of the norm inf")
    if max(places) >= (size := region.lower[0].numel()):
        raise InputError(f"there is no input {max(places)}: a sample has {size}, counted from 0")
    lower, upper, centre = (torch.cat([x.flatten(1), x.flatten(1)[:, places]], 1) for x in (*region.box, region.centre))
    if fixed := [place for place in places if torch.equal(lower[:, place], upper[:, place])]:
        raise InputError(f"the region fixes input {fixed[0]}, so there is nothing to compare; give it its whole range")
    seconds = [size + number for number, place in enumerate(places) if place in region.whole]
    doubled = Box(lower, upper, [*region.whole, *seconds])
    doubled.centre = centre
    return doubled


def run_with(region: Region, places: Sequence[int]) -> Callable[[Tensor, Sequence[int]], Tensor]:
    """From points of that box to the model's inputs, in which some of the places have their second values."""
    shape = region.lower.shape[1:]
    size = prod(shape)

    def inputs(x: Tensor, changed: Sequence[int]) -> Tensor:
        return x[:, [size + places.index(i) if i in changed else i for i in range(size)]].reshape(-1, *shape)

    return inputs
