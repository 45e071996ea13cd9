"""Affine operations, which bounds and the MILP pass through exactly."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import nan, prod, sqrt

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.certify.errors import NoProgramError
from certlight.certify.graph import programs
from certlight.certify.graph.norms import matrix_norm
from certlight.certify.graph.ops.base import ROUNDOFF, UNDERFLOW, Monotone, Op, Relaxation, Substitution, Tuning
from certlight.certify.graph.programs import Expressions, Relus, Spelling, Terms
from certlight.certify.graph.values import Form, Interval, Shape, Tube

Entries = tuple[Tensor, Tensor, Tensor]  # a sparse matrix: rows, columns, values


@dataclass(frozen=True, eq=False, kw_only=True)
class Affine(Op):
    """A linear map whose matrix consists of the entries of `weight`, plus a `bias` that broadcasts to the output."""

    weight: Tensor
    bias: Tensor | None = None

    affine = encodable = True

    @abstractmethod
    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def transpose(self, form: Form) -> Form:
        """Rewrite a form over the output as one over the input, less the bias."""

    @abstractmethod
    def entries(self) -> Entries:
        """The matrix, from flat input to flat output. The three tensors broadcast together."""

    def forward(self, *x: Tensor) -> Tensor:
        return self.apply(x[0], self.weight, self.bias)

    def interval(self, *x: Interval) -> Interval:
        lower, upper = x[0]
        radius = (upper - lower) / 2
        centre = self.forward(lower + radius)
        radius = self.apply(radius, self.weight.abs())
        if centre.dtype != lower.dtype:  # under autocast; 16 bits would lose the distance between the two ends
            centre = centre.to(lower.dtype)
        return Interval(centre - radius, centre + radius)

    def substitute(self, form: Form, relaxation: Relaxation, tuning: Tuning | None) -> Substitution:
        return [self.transpose(form)], None if self.bias is None else form.dot_constant(self.bias)

    def tube(self, tubes: Sequence[Tube], relaxation: Relaxation, y: Interval) -> Tube:
        ((centre, slopes, error),) = tubes
        slopes = self.apply(slopes.flatten(0, 1), self.weight).unflatten(0, slopes.shape[:2])
        return Tube(self.forward(centre), slopes, self.spread(error))

    def reads(self, wanted: Tensor, *x: Interval) -> list[Tensor]:
        return [self.links.transpose(Form(wanted.float(), self.shape)).coefficients > 0]

    @cached_property
    def links(self) -> "Affine":
        return replace(self, weight=(self.weight != 0).float(), bias=None)

    def spread(self, *distance: Tensor) -> Tensor:
        return self.apply(distance[0], self._magnitudes)

    def size(self, *x: Interval) -> Tensor:
        bias = None if self.bias is None else _lifted(self.bias.abs())
        return self.apply(_lifted(x[0].magnitude), self._magnitudes, bias)

    @cached_property
    def _magnitudes(self) -> Tensor:
        return _lifted(self.weight.detach().abs())

    def size_growth(self) -> float:
        """Schur's bound on the norm of |W|."""
        row_sums = self.spread(self.weight.new_ones(1, *self.in_shape))
        ones = Form(self.weight.new_ones(1, *self.shape), self.shape)
        column_sums = replace(self, weight=self._magnitudes).transpose(ones).coefficients
        return sqrt(float(row_sums.max() * column_sums.max()))

    def encode(self, x: Sequence[Expressions], bounds: Sequence[Interval], relus: Relus) -> Expressions:
        if self.products > programs.MAX_ENTRIES:
            raise NoProgramError(programs.TOO_LARGE)
        rows, columns, values = (part.flatten().numpy() for part in torch.broadcast_tensors(*self.entries()))
        product = programs.matrix(rows, columns, values, (prod(self.shape), prod(self.in_shape))) @ x[0]
        if self.bias is None:
            return product
        bias = self.bias.expand(self.shape).flatten().numpy()
        return product + programs.matrix(np.arange(len(bias)), 0, bias, product.shape)

    def spelling(self) -> Spelling:
        bias = [0.0] * prod(self.shape) if self.bias is None else self.bias.expand(self.shape).flatten().tolist()
        sums: list[tuple[float, Terms]] = [(constant, []) for constant in bias]
        entries = (part.flatten().tolist() for part in torch.broadcast_tensors(*self.entries()))
        for row, column, value in zip(*entries, strict=True):
            sums[row][1].append((column, value))
        return Spelling(sums=sums)


def _lifted(magnitude: Tensor) -> Tensor:
    """Raised so that one roundoff of it covers the loss of a subnormal number. Zero stays zero."""
    return magnitude.add(magnitude.sign(), alpha=2 * UNDERFLOW / ROUNDOFF)


class WeightedSum(Affine):
    """An affine operation whose outputs are long sums, which a run may add up in any order."""

    # Apart from the additions: the weight, the product, and for a mean a reciprocal and a product with it.
    _PER_TERM = 4
    mixes = matrix_product = True

    @property
    def products(self) -> int:
        return prod(self.shape) * self.weight[0].numel()

    @property
    def roundoffs(self) -> int:
        return self.weight[0].numel() + self._PER_TERM

    def chosen(self, tuning: Tuning) -> Tensor:
        """The parameters of the planes above the ReLUs that follow it."""
        return tuning.other_than(nan)

    def widened_interval(self, x: Sequence[Interval], share: float) -> Interval:
        (lower, upper), underflow = x[0], 2.0**-90
        centre = torch.lerp(lower, upper, 0.5)
        radius = (upper - lower).mul_((1 + share) / 2).add_(centre.abs(), alpha=share).add_(underflow)
        bias = None if self.bias is None else share * self.bias.abs() + underflow
        centre, radius = self.forward(centre), self.apply(radius, self._magnitudes, bias).add_(underflow)
        return Interval(centre - radius, centre + radius)

    def float32_error(self, size: Tensor, y: Interval, *x: Interval) -> Tensor:
        # Adding a zero is exact, and most ReLUs are off.
        additions = self.links.forward((x[0].magnitude > 0).float()).to(size.dtype)
        # No partial sum passes the total of the positive terms, or that of the negative ones.
        partial_sum = (size + y.magnitude) / 2
        first_order = ROUNDOFF * (additions * partial_sum + self._PER_TERM * size)
        underflow = (additions + size.sign()) * UNDERFLOW
        return (first_order + underflow) / max(0.0, 1 - self.roundoffs * ROUNDOFF)


def numbered(shape: Shape, like: Tensor) -> Tensor:
    return torch.arange(prod(shape), device=like.device).view(shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class Dense(WeightedSum):
    """A matrix applied along the last dimension."""

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def transpose(self, form: Form) -> Form:
        return Form(form.dense().coefficients @ self.weight, self.in_shape, form.owner)

    def least(self, rows: Tensor, x: Sequence[Interval], y: Interval) -> Tensor:
        """The rows are folded into the matrix first, which is tighter than using `y`."""
        folded = super().least(rows @ self.weight, x, x[0])
        return folded if self.bias is None else folded + rows @ self.bias

    def entries(self) -> Entries:
        rows, columns = numbered(self.shape, self.weight), numbered(self.in_shape, self.weight)
        return rows[..., :, None], columns[..., None, :], self.weight

    def lipschitz(self) -> float:
        return matrix_norm(self.weight)


def margin_rows(last: Op, y: Tensor) -> Tensor | None:
    """If a network's `last` operation is dense, the rows (samples, classes, inputs) of h_y − h_t over its input.

    Picking rows takes time linear in the classes, where a product with a matrix of differences would be quadratic.
    """
    return F.embedding(y, last.weight)[:, None] - last.weight if isinstance(last, Dense) else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Scale(Affine):
    """An elementwise factor and shift."""

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return x * weight if bias is None else torch.addcmul(bias, x, weight)

    @property
    def roundoffs(self) -> int:
        return 12  # enough for batch norm, whose run works out its factor and shift in float32

    def addend(self, place: int, *x: Interval) -> Tensor:
        return self.weight.new_zeros(()) if self.bias is None else self.bias.abs()

    def transpose(self, form: Form) -> Form:
        return form.with_coefficients(form.coefficients * form.select_constant(self.weight))

    def entries(self) -> Entries:
        numbers = numbered(self.shape, self.weight)
        return numbers, numbers, self.weight

    def lipschitz(self) -> float:
        return float(self.weight.abs().max())


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Affine):
    """Each output copies the input at its flat `index`; where `weight` is 0 it is padding, with the value `bias`."""

    index: Tensor

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        copies = x.flatten(1)[:, self.index] * weight
        return copies if bias is None else copies + bias

    interval = Monotone.interval

    @property
    def roundoffs(self) -> int:
        return 0 if self.bias is None else 1  # float32 may not hold the padding's value

    def transpose(self, form: Form) -> Form:
        rows = (form.dense().coefficients * self.weight).flatten(1)
        rows = rows.new_zeros(len(rows), prod(self.in_shape)).index_add(1, self.index.flatten(), rows)
        return Form(rows.view(-1, *self.in_shape), self.in_shape, form.owner)

    def entries(self) -> Entries:
        return numbered(self.shape, self.weight), self.index, self.weight

    def lipschitz(self) -> float:
        squares = self.weight.expand(self.shape).flatten().square()
        return float(squares.new_zeros(prod(self.in_shape)).index_add(0, self.index.flatten(), squares).max().sqrt())
