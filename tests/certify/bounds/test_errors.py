"""The bound on rounding, against float32 sums in chosen orders and against exact rationals."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn

from certlight.certify.bounds.crown import Crown
from certlight.certify.bounds.drift import at_points, least
from certlight.certify.bounds.intervals import interval_minimum
from certlight.certify.bounds.rounding import rounded_bounds
from certlight.certify.graph.values import Interval
from certlight.certify.lowering import lower
from tests.certify.graph import zoo

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
U = 2.0**-24


def layer(weight, bias=None):
    linear = nn.Linear(len(weight[0]), len(weight), bias is not None)
    linear.weight.data = torch.as_tensor(np.float32(weight))
    if bias is not None:
        linear.bias.data = torch.as_tensor(np.float32(bias))
    return linear


def bounds_at(model, x, arithmetic="float32"):
    graph = lower(model.eval(), x, torch.float64)
    return graph, *rounded_bounds(graph, Interval(x.double(), x.double()), arithmetic)


def in_order(terms):
    return float(np.cumsum(terms, dtype=np.float32)[-1])


@pytest.mark.parametrize("n", [2, 100, 5000])
@pytest.mark.parametrize("cancel", [False, True])
def test_the_worst_order_of_a_sum_is_covered_and_nearly_met(n, cancel):
    terms = np.float32([1.0] + [0.999 * U] * n + [-1.0] * cancel)  # after the 1, each small term is lost whole
    _, bounds, _ = bounds_at(layer([terms]), torch.ones(1, len(terms)))
    lost = float(terms.sum(dtype=np.float64)) - in_order(terms)
    assert bounds[-1].lower <= in_order(terms) and in_order(terms[::-1]) <= bounds[-1].upper
    assert (bounds[-1].upper - bounds[-1].lower) / 2 < 1.01 * lost + 11 * U


@pytest.mark.parametrize("seed", range(10))
def test_sums_in_any_order_with_or_without_subnormal_numbers(seed):
    rng = np.random.default_rng(seed)
    weight = np.float32(rng.normal(size=200) * 10 ** rng.uniform(-44, rng.choice([-36, -20, 3]), 200))
    x = np.float32(rng.random(200) * (rng.random(200) < 0.5) * 10 ** rng.uniform(-42 * (seed % 2), 0, 200))
    _, bounds, _ = bounds_at(layer([weight]), torch.from_numpy(x)[None])

    def flushed(values):
        return np.where(np.abs(values) < 2.0**-126, np.float32(0), values)

    for terms in (weight * x, flushed(flushed(weight) * flushed(x))):
        for order in (np.sort(terms), np.sort(terms)[::-1], terms[np.abs(terms).argsort()], rng.permutation(terms)):
            assert bounds[-1].lower <= in_order(order) <= bounds[-1].upper


@pytest.mark.parametrize("name", [*zoo.LAYERS, *range(10)])
def test_every_layer_stays_within_its_bounds_in_float32(name):
    model, x = zoo.network(name) if name in zoo.LAYERS else zoo.random_network(name), zoo.images()
    graph, bounds, rounding = bounds_at(model, x)
    outputs, signs = model(x).detach().double(), torch.cat([torch.eye(3), -torch.eye(3)]).double()
    assert ((bounds[-1].lower <= outputs) & (outputs <= bounds[-1].upper)).all()
    crown = Crown(graph, bounds, rounding=rounding)
    found = least(crown, signs.repeat(3, 1), torch.arange(3).repeat_interleave(6))
    assert (found <= (outputs @ signs.T).flatten()).all()


def test_batch_norm_around_a_large_mean():
    norm = nn.BatchNorm1d(500)
    norm.running_mean += 3000.7
    norm.running_var.uniform_(1e-4, 1, generator=torch.Generator().manual_seed(0))
    model, x = nn.Sequential(zoo.Call(lambda x: x + 3000), norm), torch.linspace(0, 1, 500)[None]
    _, bounds, _ = bounds_at(model, x)
    assert ((bounds[-1].lower <= model(x)) & (model(x) <= bounds[-1].upper)).all()


def test_a_sum_that_starts_from_a_large_addend_loses_its_terms():
    weight, x = torch.full((300, 1), 0.999 * U), torch.ones(1, 300)
    _, bounds, _ = bounds_at(zoo.Call(lambda x: torch.addmm(x[:, :1], x, weight)), x)
    assert bounds[-1].lower <= in_order(np.float32([1.0] + [0.999 * U] * 300)) == 1


def test_errors_do_not_grow_with_depth_as_the_weights_magnitudes_do():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(12)))
    for linear in model:
        nn.init.orthogonal_(linear.weight)
    x, row = torch.rand(1, 64), torch.eye(64).double()[:1]
    graph, bounds, _ = bounds_at(model, x)
    exact = graph(x.double())[0, 0]
    assert exact - least(at_points(graph, x.double()), row, torch.zeros(1).long()) < 1e-3
    assert exact - bounds[-1].lower[0, 0] > 100


@pytest.mark.parametrize("seed", range(30))
def test_float64s_own_error_is_charged(seed):
    """Where no ReLU is open, a bound is met exactly, so one that ignored rounding would be too high half the time."""
    rng = np.random.default_rng(seed)
    weights = [np.float32(rng.normal(size=shape) * 10.0 ** rng.integers(-6, 7, shape)) for shape in ((9, 7), (1, 9))]
    x = torch.from_numpy(np.float32(rng.random((1, 7))))
    graph, bounds, rounding = bounds_at(nn.Sequential(layer(weights[0]), nn.ReLU(), layer(weights[1])), x, "real")
    first, second, point = (np.vectorize(Fraction)(np.float64(part)) for part in (*weights, x[0]))
    (exact,) = second @ np.maximum(first @ point, 0)
    rows = torch.tensor([[1.0], [-1.0]]).double()
    by_crown = least(Crown(graph, bounds, rounding=rounding), rows, torch.zeros(2).long())
    for low, high in (by_crown.tolist(), interval_minimum(graph, bounds, rows[None], rounding)[0].tolist()):
        assert Fraction(low) <= exact <= -Fraction(high)


@pytest.mark.parametrize("size", [3e38, float("inf"), float("nan")])
def test_an_overflow_is_noticed_behind_a_weight_of_zero(size):
    model = nn.Sequential(layer([[size, size], [1, 1]]), nn.ReLU(), layer([[0, 1]]))
    assert bounds_at(model, torch.ones(1, 2))[2].overflows().all()
