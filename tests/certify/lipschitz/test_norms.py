"""Spectral norms against the SVD of the matrix that torch itself applies."""

import math
import random

import pytest
import torch
from torch import nn

from certlight.certify.graph.norms import matrix_norm
from certlight.certify.graph.ops.conv import Conv, circular_norm
from certlight.certify.lowering import lower


def lowered(conv, shape):
    return lower(conv.eval(), torch.rand(1, *shape), torch.float64).nodes[1].op


def true_norm(conv, shape):
    with torch.no_grad():
        basis = torch.eye(math.prod(shape), dtype=torch.float64).view(-1, *shape)
        return float(torch.linalg.svdvals(conv.double()(basis).flatten(1))[0])


@pytest.mark.parametrize("seed", range(4))
def test_convolutions_of_any_layout(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(25):
        kernel, stride, dilation, padding = ([rng.randint(low, 3) for _ in "yx"] for low in (1, 1, 1, 0))
        groups = rng.randint(1, 2)
        channels = groups * rng.randint(1, 2), groups * rng.randint(1, 3)
        least = [max(1, d * (k - 1) + 1 - 2 * p) for k, d, p in zip(kernel, dilation, padding, strict=True)]
        shape = (channels[0], *(side + rng.randint(0, 4) for side in least))
        conv = nn.Conv2d(*channels, kernel, stride, padding, dilation, groups, bias=False)
        op, truth = lowered(conv, shape), true_norm(conv, shape)
        assert truth <= Conv.lipschitz(op) <= truth * (1 + 1e-8)
        assert truth <= circular_norm(op), conv


@pytest.mark.parametrize("layout", [(3, 1, 1), (4, 2, 1), (3, 2, 2, 2), (3, 1, 1, 1, 2), (2, 2), (1, 3)])
def test_the_fourier_bound_is_tight(layout):
    torch.manual_seed(0)
    conv = nn.Conv2d(2, 4, *layout, bias=False)
    op, truth = lowered(conv, (2, 16, 16)), true_norm(conv, (2, 16, 16))
    assert truth <= circular_norm(op) <= 1.1 * truth  # the gap comes from the edges of so small an image


@pytest.mark.parametrize("sign", [1, -1])
def test_a_large_image_reaches_the_kernels_peak_frequency(sign):
    conv = nn.Conv2d(1, 1, 3, padding=1, bias=False)
    taps = torch.tensor([1.0, 2 * sign, 1.0])
    conv.weight.data[0, 0] = taps.outer(taps)
    truth = (2 + 2 * math.cos(math.pi / 41)) ** 2  # the eigenvalues of a tridiagonal Toeplitz matrix
    assert truth <= Conv.lipschitz(lowered(conv, (1, 40, 40))) <= 16 + 1e-6


def test_matrices_of_any_size():
    assert 5e-200 <= matrix_norm(torch.tensor([[3e-200, 4e-200]], dtype=torch.float64)) <= 5.00001e-200
    assert matrix_norm(torch.zeros(2, 3)) == 0
    assert matrix_norm(torch.tensor([[1.0, math.nan]])) == matrix_norm(torch.tensor([[math.inf]])) == math.inf
