"""Upper bounds on spectral norms, in float64. Power iteration would not do: it approaches from below."""

import math

import torch
from torch import Tensor

SLACK = 1 + 1e-9  # covers float64's rounding, which is about 1e-16 times a matrix's side


def matrix_norm(matrices: Tensor) -> float:
    """The largest singular value of a matrix, or of a batch of them; infinite if an entry is not finite."""
    matrices = matrices.detach().to(torch.complex128 if matrices.is_complex() else torch.float64)
    size = float(matrices.abs().max())
    if not 0 < size < math.inf:
        return math.inf if size else 0.0
    # The largest eigenvalue of the smaller Gram matrix is as accurate as an SVD's, and several times cheaper.
    wide = (matrices if matrices.shape[-2] <= matrices.shape[-1] else matrices.mH) / size
    return SLACK * size * math.sqrt(float(torch.linalg.eigvalsh(wide @ wide.mH).max()))
