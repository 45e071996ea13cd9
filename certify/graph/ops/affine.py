"""Affine operations, which bounds and the MILP pass through exactly."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input

from certify.graph.ops.base import ROUNDOFF, UNDERFLOW, Monotone, Op
from certify.graph.values import Form, Interval, Shape

Entries = tuple[Tensor, Tensor, Tensor]  # a sparse matrix: rows, columns, values


@dataclass(frozen=True, eq=False, kw_only=True)
class Affine(Op):
    """A linear map whose matrix consists of the entries of `weight`, plus a `bias` that broadcasts to the output."""

    weight: Tensor
    bias: Tensor | None = None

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
        centre, radius = self.forward(lower + radius), self.apply(radius, self.weight.abs())
        return Interval(centre - radius, centre + radius)

    def spread(self, *distance: Tensor) -> Tensor:
        return self.apply(distance[0], self._magnitudes)

    def size(self, *x: Interval) -> Tensor:
        bias = None if self.bias is None else _lifted(self.bias.abs())
        return self.apply(_lifted(x[0].magnitude), self._magnitudes, bias)

    @cached_property
    def _magnitudes(self) -> Tensor:
        return _lifted(self.weight.detach().abs())


def _lifted(magnitude: Tensor) -> Tensor:
    """Raised so that one roundoff of it covers the loss of a subnormal number. Zero stays zero."""
    return magnitude.add(magnitude.sign(), alpha=2 * UNDERFLOW / ROUNDOFF)


class WeightedSum(Affine):
    """An affine operation whose outputs are long sums, which a run may add up in any order."""

    # Apart from the additions: the weight, the product, and for a mean a reciprocal and a product with it.
    _PER_TERM = 4

    @property
    def roundoffs(self) -> int:
        return self.weight[0].numel() + self._PER_TERM

    def float32_error(self, size: Tensor, y: Interval, *x: Interval) -> Tensor:
        # Adding a zero is exact, and most ReLUs are off.
        additions = self.apply((x[0].magnitude > 0).float(), self._nonzero).to(size.dtype)
        # No partial sum passes the total of the positive terms, or that of the negative ones.
        partial_sum = (size + y.magnitude) / 2
        first_order = ROUNDOFF * (additions * partial_sum + self._PER_TERM * size)
        underflow = (additions + size.sign()) * UNDERFLOW
        return (first_order + underflow) / max(0.0, 1 - self.roundoffs * ROUNDOFF)

    @cached_property
    def _nonzero(self) -> Tensor:
        return (self.weight != 0).float()


def _numbered(shape: Shape, like: Tensor) -> Tensor:
    return torch.arange(prod(shape), device=like.device).view(shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class Dense(WeightedSum):
    """A matrix applied along the last dimension."""

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def transpose(self, form: Form) -> Form:
        return Form(form.dense().coefficients @ self.weight, self.in_shape, form.owner)

    def entries(self) -> Entries:
        rows, columns = _numbered(self.shape, self.weight), _numbered(self.in_shape, self.weight)
        return rows[..., :, None], columns[..., None, :], self.weight

    def lipschitz(self) -> float:
        return float(torch.linalg.matrix_norm(self.weight, 2)) if self.weight.isfinite().all() else inf


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(WeightedSum):
    """A 2-D convolution with zero padding. `bias` has the shape (channels, 1, 1)."""

    stride: Shape
    padding: Shape
    dilation: Shape = (1, 1)
    groups: int = 1

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        bias = None if bias is None else bias.flatten()
        return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def transpose(self, form: Form) -> Form:
        kernel = self.weight.shape[2:]
        size = tuple(
            (form.coefficients.shape[2 + a] - 1) * self.stride[a] + self.dilation[a] * (kernel[a] - 1) + 1
            for a in (0, 1)
        )
        if form.patch and prod(size) < prod(self.in_shape[1:]):
            patch = form.patch._replace(
                stride=tuple(form.patch.stride[a] * self.stride[a] for a in (0, 1)),
                padding=tuple(form.patch.padding[a] * self.stride[a] + self.padding[a] for a in (0, 1)),
            )
            window = Form(self._spread(form.coefficients, size, (0, 0)), self.in_shape, form.owner, patch)
            return window.cropped() if any(self.padding) else window
        rows = self._spread(form.dense().coefficients, self.in_shape[1:], self.padding)
        return Form(rows, self.in_shape, form.owner)

    def _spread(self, rows: Tensor, size: Shape, padding: Shape) -> Tensor:
        window, shape = rows.shape[1:], (self.in_shape[0], *size)

        def spread(rows: Tensor) -> Tensor:
            options = self.stride, padding, self.dilation, self.groups
            return conv2d_input((len(rows), *shape), self.weight, rows, *options)

        if prod(window) * max(prod(window), prod(shape)) > 2**16 or self.weight.requires_grad:
            return spread(rows)
        # Between small windows, one matrix product is several times faster than many tiny convolutions.
        if (key := (window, shape, padding)) not in self._window_matrices:
            eye = torch.eye(prod(window), dtype=rows.dtype, device=rows.device)
            self._window_matrices[key] = spread(eye.view(-1, *window)).flatten(1)
        return (rows.flatten(1) @ self._window_matrices[key]).view(-1, *shape)

    @cached_property
    def _window_matrices(self) -> dict[tuple[Shape, ...], Tensor]:
        return {}

    def entries(self) -> Entries:
        # Inputs are numbered from 1, so that padding shows as 0.
        numbers = _numbered(self.in_shape, self.weight).double() + 1
        taps = F.unfold(numbers[None], self.weight.shape[2:], self.dilation, self.padding, self.stride).long()
        taps = taps.view(self.groups, 1, -1, taps.shape[-1])
        rows = _numbered(self.shape, self.weight).view(self.groups, -1, 1, taps.shape[-1])
        return rows, (taps - 1).clamp(min=0), self.weight.reshape(self.groups, -1, taps.shape[2], 1) * (taps > 0)

    def lipschitz(self) -> float:
        from certify.lipschitz.norms import conv_norm

        return conv_norm(self)


@dataclass(frozen=True, eq=False, kw_only=True)
class Scale(Affine):
    """An elementwise factor and shift."""

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return x * weight if bias is None else torch.addcmul(bias, x, weight)

    @property
    def roundoffs(self) -> int:
        return 12 + self.joined_terms  # enough for batch norm, whose run works out its factor and shift in float32

    def transpose(self, form: Form) -> Form:
        return form.with_coefficients(form.coefficients * form.select_constant(self.weight))

    def entries(self) -> Entries:
        numbers = _numbered(self.shape, self.weight)
        return numbers, numbers, self.weight

    def lipschitz(self) -> float:
        return float(self.weight.abs().max())


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Monotone, Affine):
    """Each output copies the input at its flat `index`; where `weight` is 0 it is padding, with the value `bias`."""

    index: Tensor

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        copies = x.flatten(1)[:, self.index] * weight
        return copies if bias is None else copies + bias

    @property
    def roundoffs(self) -> int:
        return 0 if self.bias is None else 1  # float32 may not hold the padding's value

    def transpose(self, form: Form) -> Form:
        rows = (form.dense().coefficients * self.weight).flatten(1)
        rows = rows.new_zeros(len(rows), prod(self.in_shape)).index_add(1, self.index.flatten(), rows)
        return Form(rows.view(-1, *self.in_shape), self.in_shape, form.owner)

    def entries(self) -> Entries:
        return _numbered(self.shape, self.weight), self.index, self.weight

    def lipschitz(self) -> float:
        squares = self.weight.expand(self.shape).flatten().square()
        return float(squares.new_zeros(prod(self.in_shape)).index_add(0, self.index.flatten(), squares).max().sqrt())
