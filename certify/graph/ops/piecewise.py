"""Piecewise linear operations: bounds need a relaxation of them, and the MILP needs binaries."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from math import prod, sqrt
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from certify.graph.ops.base import Monotone, Op
from certify.graph.values import Form, Interval, Shape, total

if TYPE_CHECKING:
    from certify.exact.encoding import Expressions, Relus

Relaxation = tuple[Tensor, ...]
Choices = list[tuple[int, list[tuple[int, float]]]]  # for each output: a sign times the largest of (input · factor)


@dataclass
class Tuning:
    """One ReLU layer's free parameters, for one batch of rows. Any values are sound.

    Where `side` is 0, `theta` is the slope α of the lower line. Where it is ±1, the row speaks only of the inputs
    that give the neuron that sign, and `theta` is the constraint's multiplier β (Wang et al. 2021).
    """

    theta: Tensor | None = None
    side: Tensor | None = None
    rows: Tensor | None = None  # the coefficients of the layer's outputs in the latest pass
    lines: dict[torch.dtype, Relaxation] = field(default_factory=dict)  # chord, intercept, unstable, side, fixed slope


@dataclass(frozen=True, eq=False, kw_only=True)
class Piecewise(Op):
    @abstractmethod
    def undecided(self, x: Interval) -> Tensor:
        """Which inputs take part in a choice that the bounds leave open."""

    @abstractmethod
    def relax(self, x: Interval) -> Relaxation:
        """Linear functions below and above this one, in whatever layout `substitute` likes."""

    @abstractmethod
    def substitute(self, form: Form, relaxation: Relaxation, tuning: Tuning | None) -> tuple[Form, Tensor]:
        """A form over the input, and a constant, whose sum is nowhere above `form`.

        An operation that has parameters to optimise puts them in `tuning` on first use.
        """

    @abstractmethod
    def encode(self, x: Expressions, bounds: Interval, relus: Relus) -> Expressions:
        """The exact output for one sample, in terms of the input and of new variables from `relus`."""

    @abstractmethod
    def choices(self) -> Choices:
        """The operation spelt out for exact arithmetic."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ReLU(Piecewise, Monotone):
    """max(x, slope · x), for a slope in [0, 1]."""

    slope: float = 0.0

    def forward(self, *x: Tensor) -> Tensor:
        return F.leaky_relu(x[0], self.slope) if self.slope else x[0].relu()

    def spread(self, *distance: Tensor) -> Tensor:
        return distance[0]

    def size(self, *x: Interval) -> Tensor:
        return self.interval(*x).magnitude if self.slope else x[0].upper.relu()

    @property
    def roundoffs(self) -> int:
        return 2 if self.slope else 0

    def lipschitz(self) -> float:
        return 1.0

    def undecided(self, x: Interval) -> Tensor:
        return (x.lower < 0) & (x.upper > 0)

    def relax(self, x: Interval) -> Relaxation:
        below, above = x.lower.clamp(max=0), x.upper.clamp(min=0)
        width = above - below
        chord = above / (width + (1 - width.detach().sign()))
        return chord.round().detach(), chord, -below * chord  # the lower line that leaves the smaller area

    def substitute(self, form: Form, relaxation: Relaxation, tuning: Tuning | None) -> tuple[Form, Tensor]:
        rows, beta = form.coefficients, None
        if tuning is None:
            alpha, chord, intercept = (form.select(part) for part in relaxation)
        else:
            alpha, chord, intercept, beta = self._tuned(form, relaxation, tuning)
        positive = rows.relu()
        negative = rows - positive
        through, constant = torch.addcmul(positive * alpha, negative, chord), total(negative * intercept)
        if self.slope:
            through, constant = torch.lerp(through, rows, self.slope), (1 - self.slope) * constant
        return form.with_coefficients(through if beta is None else through - beta), constant

    @staticmethod
    def _tuned(form: Form, relaxation: Relaxation, tuning: Tuning) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        rows = tuning.rows = form.coefficients
        if rows.dtype not in tuning.lines:
            chord, intercept = (form.select(part) for part in relaxation[1:])
            side = rows.new_zeros(()) if tuning.side is None else tuning.side.to(rows.dtype)
            if tuning.side is not None:
                unsplit = 1 - side.abs()
                chord, intercept = torch.addcmul(side.relu(), chord, unsplit), intercept * unsplit
            unstable = intercept.sign()
            tuning.lines[rows.dtype] = chord, intercept, unstable, side, chord * (1 - unstable)
        chord, intercept, unstable, side, fixed = tuning.lines[rows.dtype]
        if tuning.theta is None:
            tuning.theta = chord.round().expand_as(rows).clone().requires_grad_()
        alpha = theta = tuning.theta.to(rows.dtype)
        if not torch.is_grad_enabled():  # a search stays within these limits by itself; a proof does not rely on it
            alpha, theta = theta.clamp(0, 1), theta.clamp(min=0)
        return torch.addcmul(fixed, alpha, unstable), chord, intercept, None if tuning.side is None else side * theta

    def encode(self, x: Expressions, bounds: Interval, relus: Relus) -> Expressions:
        z = relus(x, bounds.lower.flatten().numpy(), bounds.upper.flatten().numpy())
        return self.slope * x + (1 - self.slope) * z if self.slope else z

    def choices(self) -> Choices:
        return [(1, [(i, 1.0), (i, self.slope)]) for i in range(prod(self.shape))]


@dataclass(frozen=True, eq=False, kw_only=True)
class MaxMin(Piecewise, Monotone):
    """Sorts pairs: with a and b the two halves of the first dimension, the halves become max(a, b) and min(a, b).

    Its relaxation and encoding are those of b + ReLU(a − b) and a − ReLU(a − b).
    """

    def forward(self, *x: Tensor) -> Tensor:
        a, b = x[0].chunk(2, 1)
        return torch.cat([torch.maximum(a, b), torch.minimum(a, b)], 1)

    def spread(self, *distance: Tensor) -> Tensor:
        return torch.cat([torch.maximum(*distance[0].chunk(2, 1))] * 2, 1)

    def lipschitz(self) -> float:
        return 1.0

    @cached_property
    def _relu(self) -> ReLU:
        half = (self.shape[0] // 2, *self.shape[1:])
        return ReLU(in_shape=half, shape=half)

    @staticmethod
    def _difference(x: Interval) -> Interval:
        (least_a, least_b), (most_a, most_b) = (bound.chunk(2, 1) for bound in x)
        return Interval(least_a - most_b, most_a - least_b)

    def undecided(self, x: Interval) -> Tensor:
        return torch.cat([self._relu.undecided(self._difference(x))] * 2, 1)

    def relax(self, x: Interval) -> Relaxation:
        return self._relu.relax(self._difference(x))

    def substitute(self, form: Form, relaxation: Relaxation, tuning: Tuning | None) -> tuple[Form, Tensor]:
        form = form.dense()
        high, low = form.coefficients.chunk(2, 1)
        gap, constant = self._relu.substitute(Form(high - low, self._relu.shape, form.owner), relaxation, tuning)
        return form.with_coefficients(torch.cat([low + gap.coefficients, high - gap.coefficients], 1)), constant

    def encode(self, x: Expressions, bounds: Interval, relus: Relus) -> Expressions:
        from scipy.sparse import vstack

        a, b = x[: x.shape[0] // 2], x[x.shape[0] // 2 :]
        z = self._relu.encode(a - b, self._difference(bounds), relus)
        return vstack([b + z, a - z], format="csr")

    def choices(self) -> Choices:
        half = prod(self.shape) // 2
        return [(sign, [(i, sign), (half + i, sign)]) for sign in (1, -1) for i in range(half)]


@dataclass(frozen=True, eq=False, kw_only=True)
class MaxPool(Piecewise, Monotone):
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool

    def forward(self, *x: Tensor) -> Tensor:
        return F.max_pool2d(x[0], self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode)

    def spread(self, *distance: Tensor) -> Tensor:
        return self.forward(*distance)

    def lipschitz(self) -> float:
        readers = self.windows.flatten().bincount(minlength=prod(self.in_shape))[: prod(self.in_shape)]
        return sqrt(int(readers.max()))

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

    def substitute(self, form: Form, relaxation: Relaxation, tuning: Tuning | None) -> tuple[Form, Tensor]:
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

    def choices(self) -> Choices:
        return [(1, [(i, 1.0) for i in window if i < prod(self.in_shape)]) for window in self.windows.tolist()]
