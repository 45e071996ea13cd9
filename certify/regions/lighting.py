"""Brightness and contrast. For one image, x′ = clip(c·x + b) is a network with the two inputs b and c."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

import torch
from torch import Tensor

from certlight.certify.errors import InputError
from certlight.certify.graph.builder import Builder, Value
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.ops import Affine, Monotone, ReLU
from certlight.certify.graph.ops.affine import Entries, numbered
from certlight.certify.graph.values import Form
from certlight.certify.regions.base import Region, batch_of, is_uint8
from certlight.certify.settings import around


class Lighting(Region):
    """For each image x, all images clip(c·x + b) in [0, 1].

    Args:
        images: A batch, in [0, 1] or uint8.
        brightness: The range of b, around 0.
        contrast: The range of c, around 1.
    """

    def __init__(
        self, images: Any, brightness: Sequence[float] | None = None, contrast: Sequence[float] | None = None
    ) -> None:
        self.of_uint8 = is_uint8(images)
        self.images = batch_of("images", images)
        if not ((self.images >= 0) & (self.images <= 1)).all():
            raise InputError("brightness and contrast need images in [0, 1]; scale them, or give uint8")
        ends = self.images.new_tensor([around("brightness", brightness, 0), around("contrast", contrast, 1)])
        corners = *ends.T, ends.new_tensor([0, 1])
        super().__init__(*(corner.repeat(len(self.images), 1) for corner in corners))

    def described(self) -> dict[str, Any]:
        brightness, contrast = torch.stack([self.lower[0], self.upper[0]], 1).tolist()
        return super().described() | {"x": self.images, "brightness": brightness, "contrast": contrast}

    def inputs(self, points: Tensor) -> Tensor:
        brightness, contrast = points.T.reshape(2, -1, *[1] * (self.images.dim() - 1))
        return (contrast * self.images + brightness).clamp(0, 1)

    def parameters(self, point: Tensor) -> dict[str, float]:
        return {"brightness": float(point[0]), "contrast": float(point[1])}

    def head(self) -> Graph:
        # Pixels of one grey level share their ReLUs, and an image has at most 256 levels as a rule.
        ordered, order = self.images.flatten(1).sort()
        rank = (ordered.diff(prepend=ordered[:, :1]) > 0).cumsum(1)
        level = torch.empty_like(rank).scatter_(1, order, rank).view(self.images.shape)
        # Where an image has fewer levels than another, the rest get the weights 0.
        weight = ordered.new_zeros(len(self), int(rank.max()) + 1, 2)
        weight.scatter_(1, rank[..., None].expand(-1, -1, 2), torch.stack([torch.ones_like(ordered), ordered], -1))
        builder = Builder((2,), weight.device, torch.float64)
        size = (1, weight.shape[1])
        x = builder.add(_Levels, [Value(0, (1, 2))], size, weight=weight)
        for _ in range(2):  # clip(v) = 1 − ReLU(1 − ReLU(v))
            x = builder.scale(builder.add(ReLU, [x], size), -1.0, 1.0)
        builder.add(_Pixels, [x], (1, *level.shape[1:]), weight=weight.new_ones(()), level=level)
        return Graph(tuple(builder.nodes))


@dataclass(frozen=True, eq=False, kw_only=True)
class _Levels(Affine):
    """b + c · level, with each sample's own levels. The rows of an input go through the samples in turn."""

    mixes = True

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return (x.view(-1, len(weight), 1, 2) * weight).sum(-1).flatten(0, 1)

    def transpose(self, form: Form) -> Form:
        return Form((form.coefficients[..., None] * form.select(self.weight)).sum(1), self.in_shape, form.owner)

    def entries(self) -> Entries:
        return numbered(self.shape, self.weight)[:, None], numbered(self.in_shape, self.weight), self.weight[0]

    @property
    def roundoffs(self) -> int:
        return 6

    def take(self, samples: Tensor | slice) -> Self:
        return replace(self, weight=self.weight[samples])


@dataclass(frozen=True, eq=False, kw_only=True)
class _Pixels(Affine):
    """Each pixel copies the input at its `level`, which is each sample's own."""

    level: Tensor

    interval = Monotone.interval

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x = x.view(-1, len(self.level), x.shape[1])
        return x.gather(2, self.level.flatten(1).expand(len(x), -1, -1)).view(-1, *self.shape) * weight

    def transpose(self, form: Form) -> Form:
        form = form.dense()
        rows = form.coefficients.flatten(1)
        level = form.select(self.level).flatten(1).expand_as(rows)
        return Form(
            rows.new_zeros(len(rows), prod(self.in_shape)).scatter_add(1, level, rows), self.in_shape, form.owner
        )

    def entries(self) -> Entries:
        return numbered(self.shape, self.level), self.level[0], self.weight

    @property
    def roundoffs(self) -> int:
        return 0

    def take(self, samples: Tensor | slice) -> Self:
        return replace(self, level=self.level[samples])
