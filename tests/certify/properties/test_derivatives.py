"""Derivatives inside a function, against autograd itself and closed forms."""

import pytest
import torch
from torch import nn

from certlight import Box, InputError, bounds, verify
from tests.certify.proofs.folders import statuses


def by_autograd(f, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(f(x).sum(), x, create_graph=True)[0]


WAYS = {
    "autograd": by_autograd,
    "func.grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "vmap": lambda f, x: torch.func.vmap(torch.func.grad(lambda row: f(row).sum()))(x),
    "vjp": lambda f, x: torch.func.vjp(lambda x: f(x).sum(1), x)[1](torch.ones(len(x)))[0],
}


@pytest.mark.parametrize("activation", [nn.Tanh, nn.Sigmoid, nn.Softplus])
@pytest.mark.parametrize("way", WAYS)
def test_bounds_hold_the_gradient_and_meet_at_a_point(way, activation):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), activation(), nn.Linear(5, 4), activation(), nn.Linear(4, 1))
    points = torch.rand(200, 3)
    gradients = by_autograd(model, points)
    ends = torch.stack([torch.zeros(3), points[0]]), torch.stack([torch.ones(3), points[0]])
    lower, upper = bounds(lambda x: WAYS[way](model, x), *ends)
    assert (lower[0] <= gradients).all() and (gradients <= upper[0]).all()
    assert (lower[1] <= gradients[0]).all() and (gradients[0] <= upper[1]).all() and (upper - lower)[1].max() < 1e-4


@pytest.mark.parametrize(("step", "expected"), [(-1e-3, "certified"), (1e-3, "falsified")])
def test_a_lie_derivative_on_both_sides_of_its_closed_form(tmp_path, step, expected):
    """Along ẋ = −x + x³, V = x² falls where 0 < V < 1."""

    def falls(x):
        v = x[:, 0] ** 2
        rate = (by_autograd(lambda x: x[:, :1] ** 2, x) * (x**3 - x)).sum(1)
        return (v < 0.01) | (v > 1 + step) | (rate < 0)

    (record,) = verify(falls, Box([[-2.0]], [[2.0]]), attack=False, workers=1, proofs=tmp_path)
    assert (record.verdict, statuses(tmp_path)) == (expected, ["holds"])


def test_a_detached_factor_has_no_derivative():
    lower, upper = bounds(lambda x: by_autograd(lambda x: x * x.detach(), x), [[1.0]], [[2.0]])
    assert (float(lower), float(upper)) == pytest.approx((1, 2), abs=1e-4)


@pytest.mark.parametrize(("lower", "upper", "ends"), [(-1, 1, (0, 1)), (-2, -1, (0, 0)), (1, 2, (1, 1))])
@pytest.mark.parametrize("slope", [0, 0.25])
def test_the_slope_of_a_relu_is_a_step(slope, lower, upper, ends):
    activation = nn.LeakyReLU(slope) if slope else nn.ReLU()
    found = bounds(lambda x: by_autograd(activation, x), [[float(lower)]], [[float(upper)]])
    assert [float(end) for end in found] == pytest.approx([max(slope, end) for end in ends], abs=1e-5)


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_jacobian_through_relus(outputs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, outputs)).requires_grad_(False)

    def jacobian(x):
        return torch.func.vmap(torch.func.vjp(model, x)[1])(torch.eye(outputs)[:, None])[0].reshape(1, -1)

    point = torch.tensor([[0.3, -0.8]])
    assert all(torch.allclose(end.float(), jacobian(point), atol=1e-4) for end in bounds(jacobian, point, point))


def test_a_refusal_says_that_it_may_lie_in_a_derivative():
    with pytest.raises(InputError, match="the derivative of a call"):
        verify(lambda x: by_autograd(lambda x: x.clamp(0, 1.5), x) < 2, Box([[0.0]], [[1.0]]))
