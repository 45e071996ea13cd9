"""From a category's place in its list to one-hot columns, by operations that the bounds know."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from certlight.certify.errors import InputError
from certlight.certify.limits import MAX_CATEGORIES
from certlight.certify.settings import whole


def is_at(x: Tensor, places: Tensor) -> Tensor:
    """For whole numbers, exactly 1 where they are equal and exactly 0 elsewhere."""
    distance = x - places.to(x.dtype)
    # With `abs` in place of the two ReLUs, intervals would reach past 1, and as far as there are places.
    return (1 - (distance.relu() + (-distance).relu())).relu()


class OneHot(nn.Module):
    """Turns each category of a row, given as its place from 0, into one-hot columns where it stood. Numbers pass.

    Put it in front of a model that takes one-hot columns, and list the categories as `whole` in a `Box`. The model
    then gets exactly the rows that can exist.

    Args:
        sizes: For each input, its number of categories, or 0 if it is a number.
    """

    source: Tensor
    place: Tensor
    order: Tensor

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes = [whole("each of sizes", size, 0, MAX_CATEGORIES) for size in sizes]
        if not 0 < sum(self.sizes) <= 100 * MAX_CATEGORIES:
            raise InputError(f"sizes must add up to between 1 and {100 * MAX_CATEGORIES:,} categories")
        source: list[int] = []
        place: list[int] = []
        order: list[int] = []  # of the outputs, among the inputs followed by the one-hot columns
        for column, size in enumerate(self.sizes):
            first = len(self.sizes) + len(source)
            order += range(first, first + size) if size else [column]
            source += [column] * size
            place += range(size)
        # Integers, so that the model behind it alone decides the inputs' type.
        for name, numbers in (("source", source), ("place", place), ("order", order)):
            self.register_buffer(name, torch.tensor(numbers), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (len(self.sizes),):
            raise InputError(f"OneHot takes rows of {len(self.sizes)} inputs, not of shape {tuple(x.shape[1:])}")
        return torch.cat([x, is_at(x[:, self.source], self.place)], 1)[:, self.order]
