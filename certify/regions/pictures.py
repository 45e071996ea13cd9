"""What the regions share whose points stand for pictures that are made from an image."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from certlight.certify.devices import upload
from certlight.certify.errors import InputError
from certlight.certify.graph.graph import Graph, Node, input_node
from certlight.certify.graph.ops import Op, Relaxation, Tuning
from certlight.certify.graph.ops.base import Substitution, huge
from certlight.certify.graph.values import Form, Interval, Shape
from certlight.certify.regions.base import Region, batch_of, is_uint8
from certlight.certify.samples import check_range
from certlight.certify.settings import Settings


class _Layout(NamedTuple):
    """The shape of a network's input, and each entry's flat place in the image unless that is its own."""

    shape: Shape
    places: Tensor | None = None


def _has_channels_first(channels: int, height: int, width: int) -> bool:
    """Beyond doubt. With the wrong sides, a certificate would speak of other pictures than the user's."""
    return channels == 1 or channels <= 4 < width or channels < height == width


class Pictures(Region, ABC):
    """No one relaxation serves for such a set, so the search covers it with cells, and encloses each cell's pictures.

    Attributes:
        images: (samples, channels, height, width).
        limits: Where pixels lie, or None.
    """

    in_cells, encodable = True, False

    def __init__(self, images: Any, range: tuple[float, float] | None) -> None:
        self.of_uint8 = is_uint8(images)
        images, self.limits = batch_of("images", images), Settings(range=range).limits
        check_range(images, self.limits)
        if not (images.dim() == 3 or (images.dim() == 4 and _has_channels_first(*images.shape[1:]))):
            raise InputError(
                f"the samples have shape {tuple(images.shape[1:])}; a rotation, a shift, a scale or a patch needs "
                "images whose sides cannot be mistaken, so give or save them as (channels, height, width), with at "
                "most 4 channels unless they are square"
            )
        self.images, self._layout = images if images.dim() == 4 else images[:, None], _Layout(images.shape[1:])

    def laid_out(self, places: Tensor) -> Self:
        """For a network whose input has the shape of `places`, which hold each entry's flat place in the image."""
        self._layout = _Layout(places.shape, places.flatten())
        return self

    def as_inputs(self, pictures: Tensor) -> Tensor:
        """In the network's layout, with any leading dimensions kept."""
        flat, (shape, places) = pictures.flatten(-3), self._layout
        return (flat if places is None else flat[..., upload(places, flat.device)]).unflatten(-1, shape)

    def as_pictures(self, inputs: Tensor) -> Tensor:
        flat, places = inputs.flatten(1), self._layout.places
        flat = flat if places is None else flat[:, upload(places.argsort(), flat.device)]
        return flat.view(-1, *self.images.shape[1:])

    @abstractmethod
    def render(self, points: Tensor) -> Tensor:
        """Each sample's picture, with a gradient."""

    @abstractmethod
    def nearest(self, cells: Interval, pictures: Tensor) -> Tensor:
        """For each sample, a point of its cell whose picture is about the given one."""

    def inputs(self, points: Tensor) -> Tensor:
        return self.as_inputs(self.render(points))

    def described(self) -> dict[str, Any]:
        return {"region": type(self).__name__, "x": self.as_inputs(self.images), "range": self.limits or "none"}

    def head(self) -> Graph:
        point = self.centre.shape[1:]
        return Graph((input_node(point), Node(_Render(in_shape=point, shape=self._layout.shape, region=self), (0,))))


@dataclass(frozen=True, eq=False, kw_only=True)
class _Render(Op):
    """Lets points be tried and attacked. It gives no bounds."""

    region: Pictures

    roundoffs = 0

    def forward(self, *x: Tensor) -> Tensor:
        return self.region.as_inputs(self.region.render(x[0]))

    def size(self, *x: Interval) -> Tensor:
        return x[0].lower.new_full((len(x[0].lower), *self.shape), huge(x[0].lower))

    def interval(self, *x: Interval) -> Interval:
        return Interval(-self.size(*x), self.size(*x))

    def substitute(self, form: Form, relaxation: Relaxation, tuning: Tuning | None) -> Substitution:
        rows = form.coefficients.new_zeros(len(form.coefficients), *self.in_shape)
        return [Form(rows, self.in_shape, form.owner)], rows.new_full((len(rows),), -torch.inf)

    def take(self, samples: Tensor | slice) -> Self:
        return replace(self, region=self.region.take(samples))

    def to(self, device: torch.device | str | None, dtype: torch.dtype | None) -> Self:
        region = self.region if device is None else self.region.to(torch.device(device))
        return replace(self, region=region if dtype is None else region.to(dtype))
