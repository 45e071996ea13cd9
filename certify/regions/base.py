"""What the search knows of a batch of allowed sets."""

from __future__ import annotations

from copy import copy
from math import inf
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from certlight.certify.errors import InputError
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.values import Batch, Form, Interval
from certlight.certify.samples import as_tensor, scaled


class Budget(NamedTuple):
    """For a program: the steps from `centre`, each times its `price`, add up to at most `total`."""

    centre: Tensor
    price: Tensor
    total: Tensor


class Region(Batch):
    """One set of points for each sample, within the box from `lower` to `upper`. `centre` is one of the points.

    This class is the whole box. A subclass can cut a part out of it, or can make its points stand for something other
    than the network's inputs, by a `head`.

    Attributes:
        fills_box: Branching can split it, since any part of its box belongs to it.
        encodable: A program can hold it exactly, through its box and its `budget`.
        in_cells: It has no bounds as a whole, and the search covers it with cells.
        whole: The flat places at which its points have only whole numbers. Bounds cover what lies between them too.
        of_uint8: Its samples were given as uint8, and divided by 255.
    """

    fills_box, encodable, in_cells = True, True, False
    whole: tuple[int, ...] = ()
    of_uint8 = False

    def __init__(self, lower: Tensor, upper: Tensor, centre: Tensor) -> None:
        self.lower, self.upper, self.centre = lower, upper, centre

    def __len__(self) -> int:
        return len(self.lower)

    @property
    def box(self) -> Interval:
        return Interval(self.lower, self.upper)

    def described(self) -> dict[str, Any]:
        """For a checker: its kind as `region`, the samples as `x`, and its settings, as JSON or with a row a sample."""
        return {"region": type(self).__name__, "x": self.inputs(self.centre)}

    def head(self) -> Graph | None:
        """The graph from a point to the network's input, if they are not the same."""
        return None

    def inputs(self, points: Tensor) -> Tensor:
        """What the user's model is given for each sample's point."""
        return points

    def parameters(self, point: Tensor) -> dict[str, float] | None:
        """What a user can read off one point, if that is not the input itself."""
        return None

    def widened(self, error: Tensor) -> Self:
        """With room for an `error` on each coordinate. This is only for `minimum`."""
        wider = copy(self)
        wider.lower, wider.upper = self.lower - error, self.upper + error
        return wider

    def minimum(self, form: Form) -> Tensor:
        """A lower bound on each row over its sample's set."""
        positive = form.coefficients.relu()
        return form.dot(positive, self.lower) + form.dot(form.coefficients - positive, self.upper)

    def minimiser(self, form: Form) -> Tensor:
        """The point at which each row is least, or nearly so."""
        return torch.where(form.coefficients > 0, form.select(self.lower), form.select(self.upper))

    def project(self, points: Tensor) -> Tensor:
        """Near points of the sets, on float32's grid wherever a set holds such a number."""
        lower, upper = self.box.to(torch.float32)
        lower = torch.where(lower < self.lower, lower.nextafter(lower.new_full((), inf)), lower)
        upper = torch.where(upper > self.upper, upper.nextafter(upper.new_full((), -inf)), upper)
        on_grid = points.float().nan_to_num().clamp(lower, upper).double()
        return torch.where(lower <= upper, on_grid, points.nan_to_num()).clamp(*self.box)

    def step(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """One step of an attack, downhill by the share `size` of the sets' width."""
        return torch.addcmul(points, gradient.sign(), self.upper - self.lower, value=-size).clamp_(*self.box)

    def split(self, cells: Interval, influence: Tensor) -> tuple[Interval, Tensor]:
        """The two halves of each flat cell, along the axis whose width has the most `influence`, and if they differ.

        The halves of cell i are the rows 2i and 2i + 1.
        """
        low, high = cells
        axis = ((high - low) * influence).argmax(1, keepdim=True)
        start, stop = low.gather(1, axis), high.gather(1, axis)
        middle = (start + stop) / 2
        lows = torch.stack([low, low.scatter(1, axis, middle)], 1)
        highs = torch.stack([high.scatter(1, axis, middle), high], 1)
        return Interval(lows.flatten(0, 1), highs.flatten(0, 1)), middle[:, 0] > start[:, 0]

    def budget(self) -> Budget | None:
        """The linear constraint that cuts it out of its box, if there is one."""
        return None


def batch_of(name: str, values: Any) -> Tensor:
    """A user's numbers, unchanged, as float64. Only uint8 is scaled, to [0, 1]."""
    x = as_tensor(name, values)
    if x.dim() < 2:
        raise InputError(f"{name} has shape {tuple(x.shape)}; give a batch, with one row or image for each sample")
    if not (x.double().abs() <= torch.finfo(torch.float32).max).all():
        raise InputError(f"{name} must hold finite numbers that fit in float32")
    return scaled(x).double()


def is_uint8(values: Any) -> bool:
    return str(getattr(values, "dtype", "")).endswith("uint8")  # torch's or NumPy's
