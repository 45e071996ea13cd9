"""Upper bounds on spectral norms, in float64. Power iteration would not do: it approaches from below."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from certify.graph.ops import Conv

SLACK = 1 + 1e-9  # covers float64's rounding, which is about 1e-16 times a matrix's side
_SMALL_SIDE, _SMALL_MATRIX = 1024, 2**22  # up to here, a convolution is written out as its matrix


def matrix_norm(matrices: Tensor) -> float:
    """The largest singular value of a matrix, or of a batch of them; infinite if an entry is not finite."""
    matrices = matrices.detach().to(torch.complex128 if matrices.is_complex() else torch.float64)
    size = float(matrices.abs().max())
    if not 0 < size < math.inf:
        return math.inf if size else 0.0
    # The largest eigenvalue of the smaller Gram matrix is as accurate as an SVD's, and several times cheaper.
    wide = (matrices if matrices.shape[-2] <= matrices.shape[-1] else matrices.mH) / size
    return SLACK * size * math.sqrt(float(torch.linalg.eigvalsh(wide @ wide.mH).max()))


def conv_norm(op: Conv) -> float:
    """A convolution's norm on inputs of its own shape: exact if its matrix is small, and else `circular_norm`."""
    outputs, inputs = math.prod(op.shape), math.prod(op.in_shape)
    if min(outputs, inputs) > _SMALL_SIDE or outputs * inputs > _SMALL_MATRIX:
        return circular_norm(op)
    rows, columns, values = torch.broadcast_tensors(*op.entries())
    matrix = values.new_zeros(outputs, inputs, dtype=torch.float64)
    return matrix_norm(matrix.index_put_((rows, columns), values.detach().double(), accumulate=True))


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
