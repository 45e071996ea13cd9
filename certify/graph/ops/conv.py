"""Convolutions, which never become dense matrices in a bound."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input

from certlight.certify.graph.norms import matrix_norm
from certlight.certify.graph.ops.affine import Entries, WeightedSum, numbered
from certlight.certify.graph.values import Form, Shape

_SMALL_SIDE, _SMALL_MATRIX = 1024, 2**22  # up to here, a convolution's norm is that of its written-out matrix
_UNFOLDED = 2**25  # numbers in the windows of the samples that are unfolded at once


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(WeightedSum):
    """A 2-D convolution with zero padding. `bias` has the shape (channels, 1, 1)."""

    stride: Shape
    padding: Shape
    dilation: Shape = (1, 1)
    groups: int = 1

    convolves = True

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if _needs_plain_sums(x):
            sums = torch.cat([self._by_unfolding(some, weight) for some in x.split(self._unfolded_at_once(self.shape))])
            return sums if bias is None else sums + bias
        bias = None if bias is None else bias.flatten()
        return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def _unfolded_at_once(self, outputs: Shape) -> int:
        return max(1, _UNFOLDED // (self.groups * self.weight[0].numel() * prod(outputs[1:])))

    def _by_unfolding(self, x: Tensor, weight: Tensor) -> Tensor:
        windows = F.unfold(x, weight.shape[2:], self.dilation, self.padding, self.stride)
        sums = weight.flatten(1).unflatten(0, (self.groups, -1)) @ windows.unflatten(1, (self.groups, -1))
        return sums.reshape(len(x), *self.shape)

    def _by_folding(self, rows: Tensor, size: Shape, padding: Shape) -> Tensor:
        """The transpose of that, for a few rows."""
        weight = self.weight.flatten(1).unflatten(0, (self.groups, -1))
        windows = weight.mT @ rows.flatten(2).unflatten(1, (self.groups, -1))
        return F.fold(windows.flatten(1, 2), size, self.weight.shape[2:], self.dilation, padding, self.stride)

    def transpose(self, form: Form) -> Form:
        size = self._reach(form.coefficients, 0), self._reach(form.coefficients, 1)
        if form.windows and prod(size) < prod(self.in_shape[1:]):
            windows = form.windows._replace(
                stride=tuple(form.windows.stride[a] * self.stride[a] for a in (0, 1)),
                padding=tuple(form.windows.padding[a] * self.stride[a] + self.padding[a] for a in (0, 1)),
            )
            window = Form(self._spread(form.coefficients, size, (0, 0)), self.in_shape, form.owner, windows)
            return window.cropped() if any(self.padding) else window
        rows = self._spread(form.dense().coefficients, self.in_shape[1:], self.padding)
        return Form(rows, self.in_shape, form.owner)

    def _reach(self, rows: Tensor, axis: int) -> int:
        """How many inputs a row's window reads, along one axis."""
        return (
            (rows.shape[2 + axis] - 1) * self.stride[axis] + self.dilation[axis] * (self.weight.shape[2 + axis] - 1) + 1
        )

    def _spread(self, rows: Tensor, size: Shape, padding: Shape) -> Tensor:
        window, shape = rows.shape[1:], (self.in_shape[0], *size)

        def spread(rows: Tensor) -> Tensor:
            if _needs_plain_sums(rows):
                parts = rows.split(self._unfolded_at_once(window))
                return torch.cat([self._by_folding(some, size, padding) for some in parts])
            if rows.dtype == torch.float64:
                return conv2d_input(
                    (len(rows), *shape), self.weight, rows, self.stride, padding, self.dilation, self.groups
                )
            # The same, with a far cheaper gradient.
            rest = [size[a] + 2 * padding[a] - self._reach(rows, a) for a in (0, 1)]
            return F.conv_transpose2d(rows, self.weight, None, self.stride, padding, rest, self.groups, self.dilation)

        if self.weight.requires_grad or torch.compiler.is_compiling():
            return spread(rows)
        if prod(window) * max(prod(window), prod(shape)) > 2**16:
            many_small = len(rows) >= 16 and prod(window[1:]) <= 64 and self.groups == 1
            by_taps = many_small and rows.is_cpu and rows.dtype == torch.float64
            return self._spread_by_taps(rows, size, padding) if by_taps else spread(rows)
        # Between small windows, one matrix product is several times faster than many tiny convolutions.
        if (key := (window, shape, padding)) not in self._window_matrices:
            eye = torch.eye(prod(window), dtype=rows.dtype, device=rows.device)
            self._window_matrices[key] = spread(eye.view(-1, *window)).flatten(1)
        return (rows.flatten(1) @ self._window_matrices[key]).view(-1, *shape)

    def _spread_by_taps(self, rows: Tensor, size: Shape, padding: Shape) -> Tensor:
        """In float64 torch takes the rows one by one. With the rows innermost, each tap is one large product."""
        columns, (channels, *kernel) = rows.permute(1, 2, 3, 0).contiguous(), self.weight.shape[1:]
        spread = rows.new_zeros(channels, *(side + 2 * pad for side, pad in zip(size, padding, strict=True)), len(rows))
        for tap in product(*map(range, kernel)):
            ys, xs = (
                slice(k * gap, k * gap + (count - 1) * stride + 1, stride)
                for k, gap, count, stride in zip(tap, self.dilation, rows.shape[2:], self.stride, strict=True)
            )
            spread[:, ys, xs] += torch.tensordot(self.weight[..., tap[0], tap[1]], columns, ([0], [0]))
        inside = spread[:, padding[0] : padding[0] + size[0], padding[1] : padding[1] + size[1]]
        return inside.permute(3, 0, 1, 2).contiguous()

    @cached_property
    def _window_matrices(self) -> dict[tuple[Shape, ...], Tensor]:
        return {}

    def entries(self) -> Entries:
        # Inputs are numbered from 1, so that padding shows as 0.
        numbers = numbered(self.in_shape, self.weight).double() + 1
        taps = F.unfold(numbers[None], self.weight.shape[2:], self.dilation, self.padding, self.stride).long()
        taps = taps.view(self.groups, 1, -1, taps.shape[-1])
        rows = numbered(self.shape, self.weight).view(self.groups, -1, 1, taps.shape[-1])
        return rows, (taps - 1).clamp(min=0), self.weight.reshape(self.groups, -1, taps.shape[2], 1) * (taps > 0)

    def lipschitz(self) -> float:
        """Its norm on inputs of its own shape: exact if its matrix is small, and else `circular_norm`."""
        outputs, inputs = prod(self.shape), prod(self.in_shape)
        if min(outputs, inputs) > _SMALL_SIDE or outputs * inputs > _SMALL_MATRIX:
            return circular_norm(self)
        rows, columns, values = torch.broadcast_tensors(*self.entries())
        matrix = values.new_zeros(outputs, inputs, dtype=torch.float64)
        return matrix_norm(matrix.index_put_((rows, columns), values.detach().double(), accumulate=True))


def _needs_plain_sums(x: Tensor) -> bool:
    """Float64 proves, and its error bound is that of a sum. cuDNN may use an FFT or Winograd's algorithm instead."""
    return x.dtype == torch.float64 and not x.is_cpu


def circular_norm(op: Conv) -> float:
    """The norm of the same convolution on a torus, which has the zero-padded one as a submatrix.

    Splitting the input into its phases modulo the stride leaves a convolution of stride 1. The Fourier transform
    turns that into one small matrix for each frequency and group.
    """
    weight = op.weight.detach().to(torch.complex128).unflatten(0, (op.groups, -1))
    down, across = _fourier(op, 0), _fourier(op, 1)
    half = down[: len(down) // 2 + 1]  # a real kernel gives opposite frequencies the same singular values
    return max(
        matrix_norm(torch.einsum("goipx,fqx->fgoipq", torch.einsum("goiyx,py->goipx", weight, row), across).flatten(3))
        for row in half
    )


def _fourier(op: Conv, axis: int) -> Tensor:
    """For each frequency and phase, the factor of each of the kernel's taps along one axis."""
    stride, device = op.stride[axis], op.weight.device
    # Long enough that what wraps around is padding, and that no two outputs coincide.
    period = max(math.ceil((op.in_shape[1 + axis] + op.padding[axis]) / stride), op.shape[1 + axis])
    taps = torch.arange(op.weight.shape[2 + axis], device=device) * op.dilation[axis]
    turns = (torch.arange(period, device=device)[:, None, None] * (taps // stride) % period).double() / period
    phases = taps % stride
    return torch.exp(2j * math.pi * turns) * (phases.unique()[:, None] == phases)
