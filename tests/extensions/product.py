"""An operation of two inputs that no solver can hold: the product of two layers, bounded by McCormick's planes."""

from dataclasses import dataclass

import torch

from certlight.certify.graph.builder import Value
from certlight.certify.graph.ops import Op
from certlight.certify.graph.rules import rule
from certlight.certify.graph.rules.functions import mul
from certlight.certify.graph.values import Interval, total


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Op):
    roundoffs = 1

    def forward(self, x, y):
        return x * y

    def interval(self, x, y):
        return Interval(*torch.stack([a * b for a in x for b in y]).aminmax(dim=0))

    def size(self, x, y):
        return 3 * x.magnitude * y.magnitude  # a plane has three terms

    def relax(self, x, y):
        return x.lower, y.lower, y.upper

    def substitute(self, form, relaxation, tuning):
        """xy ≥ x·y₋ + x₋·y − x₋y₋, and xy ≤ x·y₊ + x₋·y − x₋y₊."""
        x_low, y_low, y_high = map(form.select, relaxation)
        on_x = form.coefficients * torch.where(form.coefficients > 0, y_low, y_high)
        return [form.with_coefficients(on_x), form.with_coefficients(form.coefficients * x_low)], -total(on_x * x_low)


@rule("mul __mul__")
def product(b, size, /, input, other):
    if isinstance(input, Value) and isinstance(other, Value):
        return b.add(Product, [b.broadcast(input, size), b.broadcast(other, size)], size)
    return mul(b, size, input, other)
