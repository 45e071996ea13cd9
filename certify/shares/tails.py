"""How much of an open cell lies where its linear bounds are positive, and so is proved all the same.

A line that is negative somewhere in a cell of many inputs is mostly so only near one corner. Over the cell's points, it
is its mean m plus a sum S of independent terms, each spread evenly around 0. If m > 0 and S has the variance v, then
S ≤ −m on a share of at most

    1/2, by symmetry;    v / 2m², by symmetry and Chebyshev's inequality;    exp(−m² / 2v), by Chernoff's.

The last holds since no moment generating function of an even spread exceeds a Gaussian's of the same variance.
These are statements about all points of the cell. Nothing is drawn.
"""

import torch
from torch import Tensor

from certlight.certify.shares.cells import Pieces
from certlight.certify.shares.lattice import Lattice

UNITS = 2**16  # of credit, in a cell that is proved throughout
_OWN_ERROR = 2.0**-30  # far more than float64 can lose of the terms of a sum over the inputs


def credit(pieces: Pieces, least: Tensor, slopes: Tensor, lattice: Lattice) -> Tensor:
    """For each piece, the `UNITS` of its cell in which all lines of all the cell's pieces are positive, at least.

    A piece has a line for each clause, with its `least` value there and its `slopes`. A proved clause has ∞.
    """
    steps = lattice.steps(pieces.first, pieces.last).double()
    is_open = least != torch.inf
    slopes = torch.where(is_open[..., None], slopes, 0)
    swings = slopes * (lattice.step * (steps - 1) / 2)[:, None]  # from the cell's middle to its last step
    variances = (steps + 1) / (3 * (steps - 1).clamp(min=1))  # of a swing of 1
    reach = swings.abs().sum(2)
    blur = slopes.abs() @ (lattice.blur * (steps > 1))[..., None]
    means = least + reach - blur[..., 0]
    means = torch.where(is_open, means - _OWN_ERROR * (least.abs() + reach + blur[..., 0]), torch.inf)
    apart = pieces.cell_sum(_tail(means, swings, variances[:, None]).sum(1))

    # Lines that nearly agree are negative at the same points, so one line below them all loses less than their sum.
    common = pieces.cell_sum(swings.sum(1)) / pieces.cell_sum(is_open.sum(1)).clamp(min=1)[:, None]
    means = means - (1 + _OWN_ERROR) * (swings - common[:, None]).abs().sum(2)
    together = _tail(pieces.cell_least(means.nan_to_num(-torch.inf).amin(1)), common, variances)

    proved = 1 - torch.minimum(apart, together)
    return ((UNITS * proved).floor() - 1).clamp(min=0).int()  # one unit pays for the rounding of the tails


def _tail(mean: Tensor, swings: Tensor, variances: Tensor) -> Tensor:
    """The most of a cell on which a line is not positive."""
    squared = mean**2 / ((swings**2 * variances).sum(-1) + 1e-300)
    tail = torch.minimum(0.5 / squared.clamp(min=1), (-squared / 2).exp())
    return torch.where(mean > 0, tail, 1).nan_to_num(1)
