"""Shares of a whole domain, against enumeration and against areas that are known."""

from copy import deepcopy
from fractions import Fraction
from itertools import islice
from math import inf, pi

import pytest
import torch
from torch import nn

import certlight
from certlight.certify.search.asking import about_a_property, about_two_runs
from certlight.certify.shares import waiting
from certlight.certify.shares.counting import Count

LOWER, UPPER = [0, -3, 100, 0, 0, 7], [2, 2, 103, 1, 3, 7]
DOMAIN = certlight.Box([LOWER], [UPPER], whole=range(6))
SIDES = [high - low + 1 for low, high in zip(LOWER, UPPER, strict=True)]
GRID = torch.cartesian_prod(*(torch.arange(low, high + 1.0) for low, high in zip(LOWER, UPPER, strict=True)))


def network(outputs, seed):
    """Its inputs are far from centred, and its first is a category."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = nn.Sequential(certlight.OneHot([3, 0, 0, 0, 0, 0]), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, outputs))
        model[1].bias -= model[:2](GRID).mean(0)
        model[3].weight *= 30
        model[3].bias -= model(GRID).mean(0)
    return model.requires_grad_(False)


def on_the_grid(model):
    return model(GRID).view(*SIDES, -1)


def share_of(holds):
    return Fraction(int(holds.sum()), holds.numel())


def unaffected(places, tolerance=None):
    model = network(3, seed=0)
    values = on_the_grid(model) if tolerance else on_the_grid(model).argmax(-1, keepdim=True)
    spread = values.amax(places) - values.amin(places)
    return model, certlight.Unaffected(places, tolerance), (spread <= (tolerance or 0)).all(-1)


def same_as(tolerance=None):
    model = network(2, seed=1)
    other = deepcopy(model)
    other[1].weight[:, 3] *= 1.3
    first, second = on_the_grid(model), on_the_grid(other)
    holds = ((first - second).abs() <= tolerance).all(-1) if tolerance else first.argmax(-1) == second.argmax(-1)
    return model, certlight.SameAs(other, tolerance), holds


def monotone():
    model = network(1, seed=3)
    return model, certlight.Monotone(4, rising=False), (on_the_grid(model).diff(dim=4) <= 0).all(4)


CASES = {
    "two values": lambda: unaffected([3]),
    "a category and another": lambda: unaffected([0, 3]),
    "many values": lambda: unaffected([4]),
    "within a tolerance": lambda: unaffected([0], 4.0),
    "the same class": same_as,
    "the same outputs": lambda: same_as(1.0),
    "monotone": monotone,
}


@pytest.mark.parametrize("case", CASES)
def test_no_share_ever_exceeds_that_of_enumeration_and_they_end_there(case):
    model, runs, holds = CASES[case]()
    truth = share_of(holds)
    assert 0.02 < truth < 0.98
    with torch.no_grad():
        count = Count(about_two_runs(model.eval(), DOMAIN, runs, {}, "auto"), runs, seed=0)
        for _ in count.rounds(inf):
            assert count.proved <= truth and count.refuted <= 1 - truth
    assert (count.proved, count.refuted) == (truth, 1 - truth)


@pytest.mark.parametrize("level", [-9.5, -3.5, -0.5, 0.5])
@pytest.mark.parametrize("weights", [[1, 1, 1, 1, 1, 1, 1, 1], [7, -1, 1, -1, 1, 0, 0, 0]])
def test_the_part_of_an_open_cell_that_counts_is_no_more_than_holds(weights, level):
    """The bounds of a linear function are exact, so only the tails keep the shares of the first rounds sound."""
    first = torch.tensor(weights).float()

    def above(x):
        return (x @ first > level) & (x @ first.roll(1) > level - 2)

    truth = share_of(above(torch.cartesian_prod(*[torch.tensor([-1.0, 0, 1])] * 8)))
    asked = about_a_property(above, certlight.Box([[-1] * 8], [[1] * 8], whole=range(8)), "auto")
    count = Count(asked, None, seed=0)
    proved = [count.proved for _ in islice(count.rounds(inf), 4)]
    assert max(proved) <= truth and (proved[0] > 0.3 or level > -6)


@pytest.mark.parametrize(("level", "holds"), [(3.5, True), (2.5, False)])
def test_only_one_category_of_a_column_applies_at_once(level, holds):
    """Each of three columns adds 1, but for its first category."""
    front = certlight.OneHot([20] * 3)
    weights = (torch.arange(60) % 20 > 0).float()
    domain = certlight.Box([[0] * 3], [[19] * 3], whole=range(3))
    count = Count(about_a_property(lambda x: front(x) @ weights < level, domain, "auto"), None, seed=0)
    next(count.rounds(inf))
    assert (count.proved, count.refuted) == (holds, 0)


def test_counterexamples_are_points_of_the_domain_on_which_the_model_differs():
    model, runs, holds = unaffected([0, 3])
    shares = certlight.everywhere(model, DOMAIN, runs)
    assert (shares.proved, shares.open, shares.points) == (share_of(holds), 0, 96)
    assert "each of its 96 points" in shares.claim and "float32" in shares.claim
    assert shares.counterexamples
    for found in map(torch.tensor, shares.counterexamples):
        rows = torch.stack([found[:6], found[[6, 1, 2, 7, 4, 5]]]).float()
        assert (rows[:, None] == GRID).all(2).any(1).all() and len(model(rows).argmax(1).unique()) == 2


def test_a_disc_with_little_memory(monkeypatch):
    monkeypatch.setattr(waiting, "_MOST_STORED", 200)
    square = certlight.Box([[-1, 0.125]], [[1, 2.125]])
    asked = about_a_property(lambda x: x[:, 0] ** 2 + (x[:, 1] - 1.125) ** 2 < 1, square, "auto")
    count = Count(asked, None, seed=0)
    for _ in islice(count.rounds(inf), 20):
        assert count.proved < pi / 4 and count.refuted < 1 - pi / 4
    assert count.open < 0.1


def test_a_protected_number_that_takes_any_value():
    """The class changes with input 1 exactly where input 0 lies between −1 and 0, which is a quarter of its range."""
    domain = certlight.Box([[-2, 0]], [[2, 1]])
    shares = certlight.everywhere(lambda x: x.sum(1), domain, certlight.Unaffected([1]), threshold=0)
    assert 0.7499 < shares.proved < 0.75 and 0.2499 < shares.refuted < 0.25
    assert str(shares) == "proved 74.99%, refuted 24.99%, open 0.02%"
    assert shares.points is None and "volume" in shares.claim


def test_what_rounding_can_change_is_left_open():
    """In float32, the sum is 2²⁴ for an input of 1."""
    domain = certlight.Box([[1]], [[64]], whole=[0])
    in_float32 = certlight.everywhere(lambda x: x + 2.0**24 - 2.0**24 > 0.5, domain)
    assert 0 < in_float32.proved < 1 and in_float32.refuted == 0
    assert certlight.everywhere(lambda x: x + 2.0**24 - 2.0**24 > 0.5, domain, arithmetic="real").proved == 1


def test_no_time_proves_nothing_and_bad_input_is_refused():
    model, runs, _ = unaffected([3])
    assert certlight.everywhere(model, DOMAIN, runs, timeout=1e-9).open == 1
    for domain, question in [(certlight.Box([LOWER] * 2, [UPPER] * 2), runs), (DOMAIN, certlight.Label([0]))]:
        with pytest.raises(certlight.InputError, match="a Box of one sample"):
            certlight.everywhere(model, domain, question)
