"""The graph's operations. Each class holds all that is known about one: forward, interval, CROWN and MILP rules.

Tensors have a leading batch dimension, and shapes leave it out.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from certify.graph.values import Form, Interval, Patch, Shape, total

if TYPE_CHECKING:
    from certify.exact.encoding import Expressions, Relus

Entries = tuple[Tensor, Tensor, Tensor]  # a sparse matrix: rows, columns, values
Relaxation = tuple[Tensor, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Op(ABC):
    in_shape: Shape
    shape: Shape

    @abstractmethod
    def forward(self, *x: Any) -> Tensor: ...

    def interval(self, *x: Interval) -> Interval:
        """Bounds on the output. This default is right for any function that never decreases."""
        return Interval(self.forward(*(i.lower for i in x)), self.forward(*(i.upper for i in x)))

    @abstractmethod
    def variance(self, x: list[Interval], variances: list[Tensor]) -> Tensor:
        """The squared error of the output, if every sum is off by as much as the size of its terms."""

    def tensors(self) -> dict[str, Tensor]:
        return {f.name: value for f in fields(self) if isinstance(value := getattr(self, f.name), Tensor)}

    def to(self, device: torch.device | str | None, dtype: torch.dtype | None) -> Self:
        moved: dict[str, Any] = {
            name: t.to(device, dtype if t.is_floating_point() else None) for name, t in self.tensors().items()
        }
        return replace(self, **moved)


@dataclass(frozen=True, eq=False, kw_only=True)
class Add(Op):
    """The sum of two layers of one shape."""

    def forward(self, *x: Tensor) -> Tensor:
        return x[0] + x[1]

    def variance(self, x: list[Interval], variances: list[Tensor]) -> Tensor:
        return variances[0] + variances[1] + (x[0].magnitude + x[1].magnitude).square()


@dataclass(frozen=True, eq=False, kw_only=True)
class Reshape(Op):
    def forward(self, *x: Tensor) -> Tensor:
        return x[0].reshape(-1, *self.shape)

    def variance(self, x: list[Interval], variances: list[Tensor]) -> Tensor:
        return self.forward(*variances)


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

    def variance(self, x: list[Interval], variances: list[Tensor]) -> Tensor:
        size = self.apply(x[0].magnitude, self.weight.abs(), None if self.bias is None else self.bias.abs())
        size += 1e-30  # float32 loses all of a number much smaller than this
        return self.apply(variances[0], self.weight.square()).addcmul_(size, size)


def _numbered(shape: Shape, like: Tensor) -> Tensor:
    return torch.arange(prod(shape), device=like.device).view(shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class Dense(Affine):
    """A matrix applied along the last dimension."""

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def transpose(self, form: Form) -> Form:
        return Form(form.dense().coefficients @ self.weight, self.in_shape, form.owner)

    def entries(self) -> Entries:
        rows, columns = _numbered(self.shape, self.weight), _numbered(self.in_shape, self.weight)
        return rows[..., :, None], columns[..., None, :], self.weight


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Affine):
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
        size = [
            (form.coefficients.shape[2 + a] - 1) * self.stride[a] + self.dilation[a] * (kernel[a] - 1) + 1
            for a in (0, 1)
        ]
        if form.patch and prod(size) < prod(self.in_shape[1:]):
            position, stride, padding = form.patch
            patch = Patch(
                position,
                tuple(stride[a] * self.stride[a] for a in (0, 1)),
                tuple(padding[a] * self.stride[a] + self.padding[a] for a in (0, 1)),
            )
            window = Form(self._spread(form.coefficients, size, (0, 0)), self.in_shape, form.owner, patch)
            return window.cropped() if any(self.padding) else window
        rows = self._spread(form.dense().coefficients, self.in_shape[1:], self.padding)
        return Form(rows, self.in_shape, form.owner)

    def _spread(self, rows: Tensor, size: Shape | list[int], padding: Shape) -> Tensor:
        if rows.shape[2:] == (1, 1) and self.groups == 1 and self.weight.shape[2:] == tuple(size) and not any(padding):
            return (rows.flatten(1) @ self.weight.flatten(1)).view(-1, *self.weight.shape[1:])
        shape = (len(rows), self.in_shape[0], *size)
        return torch.nn.grad.conv2d_input(shape, self.weight, rows, self.stride, padding, self.dilation, self.groups)

    def entries(self) -> Entries:
        # Inputs are numbered from 1, so that padding shows as 0.
        numbers = _numbered(self.in_shape, self.weight).double() + 1
        taps = F.unfold(numbers[None], self.weight.shape[2:], self.dilation, self.padding, self.stride).long()
        taps = taps.view(self.groups, 1, -1, taps.shape[-1])
        rows = _numbered(self.shape, self.weight).view(self.groups, -1, 1, taps.shape[-1])
        return rows, (taps - 1).clamp(min=0), self.weight.reshape(self.groups, -1, taps.shape[2], 1) * (taps > 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Scale(Affine):
    """An elementwise factor and shift."""

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return x * weight if bias is None else torch.addcmul(bias, x, weight)

    def transpose(self, form: Form) -> Form:
        return form.with_coefficients(form.coefficients * form.select_constant(self.weight))

    def entries(self) -> Entries:
        numbers = _numbered(self.shape, self.weight)
        return numbers, numbers, self.weight


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Affine):
    """Each output copies the input at its flat `index`; where `weight` is 0 it is padding, with the value `bias`."""

    index: Tensor

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        copies = x.flatten(1)[:, self.index] * weight
        return copies if bias is None else copies + bias

    def transpose(self, form: Form) -> Form:
        rows = (form.dense().coefficients * self.weight).flatten(1)
        rows = rows.new_zeros(len(rows), prod(self.in_shape)).index_add(1, self.index.flatten(), rows)
        return Form(rows.view(-1, *self.in_shape), self.in_shape, form.owner)

    def entries(self) -> Entries:
        return _numbered(self.shape, self.weight), self.index, self.weight


@dataclass(frozen=True, eq=False, kw_only=True)
class Piecewise(Op):
    """A piecewise linear function: bounds need a relaxation of it, and the MILP needs binaries."""

    @abstractmethod
    def undecided(self, x: Interval) -> Tensor:
        """Which inputs take part in a choice that the bounds leave open."""

    @abstractmethod
    def relax(self, x: Interval) -> Relaxation:
        """Linear functions below and above this one, in whatever layout `substitute` likes."""

    @abstractmethod
    def substitute(self, form: Form, relaxation: Relaxation, free: dict[Op, Tensor] | None) -> tuple[Form, Tensor]:
        """A form over the input, and a constant, whose sum is nowhere above `form`.

        `free`, if given, holds parameters in [0, 1] to optimise; an operation adds its own on first use.
        """

    @abstractmethod
    def encode(self, x: Expressions, bounds: Interval, relus: Relus) -> Expressions:
        """The exact output for one sample, in terms of the input and of new variables from `relus`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ReLU(Piecewise):
    """max(x, slope · x), for a slope in [0, 1]."""

    slope: float = 0.0

    def forward(self, *x: Tensor) -> Tensor:
        return F.leaky_relu(x[0], self.slope) if self.slope else x[0].relu()

    def variance(self, x: list[Interval], variances: list[Tensor]) -> Tensor:
        # A unit that is off by far more than any rounding error passes none on.
        off = (x[0].upper < 0) & (x[0].upper.square() > 1e-8 * variances[0])
        return torch.where(off, variances[0] * self.slope**2, variances[0])

    def undecided(self, x: Interval) -> Tensor:
        return (x.lower < 0) & (x.upper > 0)

    def relax(self, x: Interval) -> Relaxation:
        below, above = x.lower.clamp(max=0), x.upper.clamp(min=0)
        width = above - below
        chord = above / torch.where(width > 0, width, 1)
        return chord.round().detach(), chord, -below * chord  # the lower line that leaves the smaller area

    def substitute(self, form: Form, relaxation: Relaxation, free: dict[Op, Tensor] | None) -> tuple[Form, Tensor]:
        alpha, chord, intercept = (form.select(part) for part in relaxation)
        rows = form.coefficients
        if free is not None:
            if self not in free:
                free[self] = alpha.expand_as(rows).clone().requires_grad_()
            alpha = torch.where(intercept > 0, free[self].to(rows.dtype), alpha)
        through, constant = rows * torch.where(rows < 0, chord, alpha), total(rows.clamp(max=0) * intercept)
        if self.slope:
            through, constant = torch.lerp(through, rows, self.slope), (1 - self.slope) * constant
        return form.with_coefficients(through), constant

    def encode(self, x: Expressions, bounds: Interval, relus: Relus) -> Expressions:
        z = relus(x, bounds.lower.flatten().numpy(), bounds.upper.flatten().numpy())
        return self.slope * x + (1 - self.slope) * z if self.slope else z


@dataclass(frozen=True, eq=False, kw_only=True)
class MaxPool(Piecewise):
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool

    def forward(self, *x: Tensor) -> Tensor:
        return F.max_pool2d(x[0], self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode)

    def variance(self, x: list[Interval], variances: list[Tensor]) -> Tensor:
        return self.forward(*variances)

    @cached_property
    def windows(self) -> Tensor:
        """The flat inputs of each flat output. Padding has the number after the last input."""
        channels, height, width = self.in_shape
        ys, xs = (
            torch.arange(self.shape[1 + a])[:, None] * self.stride[a]
            + (torch.arange(self.kernel[a]) * self.dilation[a] - self.padding[a])
            for a in (0, 1)
        )
        ys, xs = ys[:, None, :, None], xs[None, :, None, :]
        inside = (ys >= 0) & (ys < height) & (xs >= 0) & (xs < width)
        numbers = torch.arange(channels).view(-1, 1, 1, 1, 1) * (height * width) + ys * width + xs
        return torch.where(inside, numbers, prod(self.in_shape)).view(prod(self.shape), -1)

    def _candidates(self, x: Interval) -> tuple[Tensor, Tensor, Tensor]:
        """Inputs and their bounds for each window: first the greatest lower bound, then the rest by upper bound."""
        windows = self.windows.to(x.lower.device)
        lower, upper = (F.pad(bound.flatten(1), (0, 1), value=-torch.inf)[:, windows] for bound in x)
        order = upper.detach().scatter(-1, lower.argmax(-1, keepdim=True), torch.inf).argsort(-1, descending=True)
        return windows.expand_as(order).gather(-1, order), lower.gather(-1, order), upper.gather(-1, order)

    def undecided(self, x: Interval) -> Tensor:
        inputs, lower, upper = self._candidates(x)
        rivals = upper > lower[..., :1]
        rivals[..., 0] = rivals[..., 1:].any(-1)
        counts = inputs.new_zeros(len(inputs), prod(self.in_shape) + 1)
        return counts.scatter_add(1, inputs.flatten(1), rivals.flatten(1).long())[:, :-1].view_as(x.lower) > 0

    def relax(self, x: Interval) -> Relaxation:
        # Below: any one input. Above: max ≤ t + ReLU(top − t) for a t that no other input passes, and then its chord.
        inputs, lower, upper = self._candidates(x)
        highest, top = upper.max(-1, keepdim=True)
        t = torch.maximum(lower[..., :1], upper.scatter(-1, top, -torch.inf).amax(-1, keepdim=True))
        least = lower.gather(-1, top)
        chord = (highest - t) / torch.where(highest > least, highest - least, 1)
        central = (lower + upper).argmax(-1, keepdim=True)
        parts = inputs.gather(-1, central), inputs.gather(-1, top), chord, t - chord * least
        return tuple(part.view(-1, *self.shape) for part in parts)

    def substitute(self, form: Form, relaxation: Relaxation, free: dict[Op, Tensor] | None) -> tuple[Form, Tensor]:
        form = form.dense()
        central, top, chord, intercept = (form.select(part).flatten(1) for part in relaxation)
        rows = form.coefficients.flatten(1)
        through = rows.new_zeros(len(rows), prod(self.in_shape))
        through = through.scatter_add(1, torch.where(rows < 0, top, central), torch.where(rows < 0, rows * chord, rows))
        return Form(through.view(-1, *self.in_shape), self.in_shape, form.owner), total(rows.clamp(max=0) * intercept)

    def encode(self, x: Expressions, bounds: Interval, relus: Relus) -> Expressions:
        # max(a, b) = a + ReLU(b − a). A candidate that cannot pass the first one's lower bound gets no variable.
        inputs, lower, upper = (part[0] for part in self._candidates(bounds))
        best, floor, ceiling = x[inputs[:, 0].numpy()], lower[:, 0], upper[:, 0]
        for k in range(1, int((upper[:, 1:] > floor[:, None]).sum(1).max()) + 1):
            rival = x[inputs[:, k].clamp(max=x.shape[0] - 1).numpy()]
            best = best + relus(rival - best, (lower[:, k] - ceiling).numpy(), (upper[:, k] - floor).numpy())
            ceiling = torch.maximum(ceiling, upper[:, k])
        return best
