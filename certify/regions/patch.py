"""A square at any position, with any content (Chiang et al. 2020)."""

from typing import Any

import torch
from torch import Tensor

from certlight.certify.errors import InputError
from certlight.certify.graph.values import Interval
from certlight.certify.regions.pictures import Pictures
from certlight.certify.settings import PIXELS, whole


class Patch(Pictures):
    """For each image, all that differ from it only within one square, where they take any values in `range`.

    A point is the square's top row and left column, and then its content. A cell is one position.

    Args:
        images: A batch of shape (samples, channels, height, width), or without the channels.
        patch: The square's side, in pixels.
        range: Where pixels lie.
    """

    def __init__(self, images: Any, patch: int, *, range: tuple[float, float] | None = PIXELS) -> None:
        super().__init__(images, range)
        if not self.limits or max(map(abs, self.limits)) > 1e30:
            raise InputError("a patch takes any values in the range, so that needs two ends, such as 0 1")
        self.side = whole("patch", patch, most=min(self.images.shape[2:]))
        self.rows, self.columns = (length - self.side + 1 for length in self.images.shape[2:])
        corner, (low, high) = self.images.new_zeros(len(self.images), 2), self.limits
        content = self.images[..., : self.side, : self.side].flatten(1)
        last = corner + corner.new_tensor([self.rows - 1, self.columns - 1])
        lower, upper = (torch.cat([at, torch.full_like(content, end)], 1) for at, end in ((corner, low), (last, high)))
        self.lower, self.upper, self.centre = lower, upper, torch.cat([corner, content], 1)

    def described(self) -> dict[str, Any]:
        return super().described() | {"patch": self.side}

    def parameters(self, point: Tensor) -> dict[str, float]:
        return {"row": int(point[0]), "column": int(point[1])}

    def project(self, points: Tensor) -> Tensor:
        return super().project(torch.cat([points[:, :2].round(), points[:, 2:]], 1))

    def render(self, points: Tensor) -> Tensor:
        return self.images.flatten(1).scatter(1, self._places(points[:, :2]), points[:, 2:]).view_as(self.images)

    def nearest(self, cells: Interval, pictures: Tensor) -> Tensor:
        return torch.cat([cells.lower, pictures.flatten(1).gather(1, self._places(cells.lower))], 1)

    def enclose(self, cells: Interval) -> Interval:
        """Each sample's pictures with the square at its cell's position. They fill this box."""
        return Interval(*(self.render(torch.cat([cells.lower, end[:, 2:]], 1)) for end in self.box))

    def _places(self, corners: Tensor) -> Tensor:
        """The flat places of the pixels in each sample's square."""
        (row, column), shape = corners.detach().round().long().T, self.images.shape[1:]
        first = torch.arange(shape.numel(), device=corners.device).view(shape)[:, : self.side, : self.side]
        return (row * shape[2] + column)[:, None] + first.flatten()
