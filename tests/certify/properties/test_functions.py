"""Properties as torch functions, against closed forms and the functions themselves. The attack is off."""

import itertools
import json
import random
from math import inf

import pytest
import torch
from torch import nn

import certlight
from certlight import Box, InputError, verify
from certlight.train.cli.main import main
from tests.certify.proofs.folders import cover_tracks, edit_summary, mlp, statuses

SQUARE = Box([[0.0, 0.0]], [[1.0, 1.0]])
OPTIONS = {"attack": False, "workers": 1, "timeout": 20}


def verdict(function, folder=None, region=SQUARE, **options):
    """A counterexample must fail the function itself, and the checker must confirm what there is."""
    (record,) = verify(function, region, proofs=folder, **OPTIONS | options)
    if record.verdict == "falsified":
        point = torch.from_numpy(record.counterexample)[None]
        assert not function(point).all() and (region.lower <= point).all() and (point <= region.upper).all()
    if folder and record.verdict != "unknown":
        assert statuses(folder) == ["holds"]
    return record.verdict


def peak(x):
    return (x[:, 0] + x[:, 1]).relu()


# Each holds exactly if the level is above the number beside it.
LEVELS = {
    "a comparison": (lambda x, level: peak(x) < level, 2),
    "the other way round": (lambda x, level: level > peak(x), 2),
    "a budget on the inputs": (lambda x, level: (x.sum(1) > 1) | (peak(x) < level), 1),
    "a negation": (lambda x, level: ~((x[:, 0] <= 0.25) & (peak(x) >= level)), 1.25),
    "all": (lambda x, level: (x * torch.tensor([1, 3]) <= level).all(1), 3),
    "any": (lambda x, level: torch.any(torch.stack([x[:, 0] < level, 1 - x[:, 0] < level], 1), dim=1), 0.5),
    "a product": (lambda x, level: x[:, 0] * (1 - x[:, 0]) < level, 0.25),
    "a sine": (lambda x, level: torch.logical_or(x[:, 1] > 0.5, (3 * x[:, 0]).sin() + x[:, 1] < level), 1.5),
    "exclusive or": (lambda x, level: (x[:, 0] < level) ^ (x[:, 1] > 2), 1),
    "infinite limits": (lambda x, level: (x < torch.tensor([level, inf])) & (x > -inf), 1),
    "a constant mask": (lambda x, level: (x * torch.tensor([1, 9]) < level) | torch.tensor([False, True]), 1),
    "a class": (lambda x, level: torch.cat([x, 0 * x[:, :1] + level], 1).argmax(1) == 2, 1),
    "the least": (lambda x, level: torch.cat([-x, 0 * x[:, :1] - level], 1).argmin(1) == 2, 1),
}


@pytest.mark.parametrize("name", LEVELS)
@pytest.mark.parametrize(("step", "expected"), [(1e-3, "certified"), (-1e-3, "falsified")])
def test_both_sides_of_a_closed_form(tmp_path, name, step, expected):
    function, level = LEVELS[name]
    assert verdict(lambda x: function(x, level + step), tmp_path) == expected


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x[:, 0] < 1, "falsified"),
        (lambda x: x[:, 0] > 0, "falsified"),
        (lambda x: x[:, 0] != 0, "falsified"),
        (lambda x: peak(x) < peak(x), "falsified"),
        (lambda x: peak(x) <= peak(x), "certified"),
        (lambda x: (x[:, 0] < x[:, 1]) | (x[:, 1] <= x[:, 0]), "certified"),
        (lambda x: (x[:, 0] < x[:, 1]) | (x[:, 1] < x[:, 0]), "falsified"),
        (lambda x: x[:, 0] <= 1, "unknown"),  # true, but with no margin to spare
        (lambda x: (x - 2).log() <= (x - 2).log(), "unknown"),  # NaN
        (lambda x: x / 3 == x * (1 / 3), "not certified"),  # one graph, but two roundings
    ],
)
def test_ties_keep_their_meaning(tmp_path, function, expected):
    found = verdict(function, None if expected == "not certified" else tmp_path, timeout=2)
    assert found != "certified" if expected == "not certified" else found == expected


def random_formula(draw, depth):
    if not depth:
        a, b, c = (draw.randint(-2, 2) for _ in range(3))
        compare = draw.choice([torch.lt, torch.le, torch.gt, torch.ge])
        return lambda x: compare(a * x[:, 0] + b * (x[:, 1] - 0.5).relu(), c / 2 + 0.1)
    left, right = (random_formula(draw, draw.randrange(depth)) for _ in range(2))
    join = draw.choice([lambda p, q: p & q, lambda p, q: p | q, lambda p, q: ~p | q, lambda p, q: p | ~q])
    return lambda x: join(left(x), right(x))


@pytest.mark.parametrize("seed", range(12))
def test_random_formulas_agree_with_a_grid(tmp_path, seed):
    function = random_formula(random.Random(seed), 3)
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 402)] * 2)
    found = verdict(function, tmp_path, timeout=3)
    assert found == "falsified" if not function(grid).all() else found != "falsified"


def test_models_are_found_and_left_as_they_were():
    first = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Dropout(), nn.Linear(3, 1)).double()
    second = mlp(2, 4, 1, 0, 0).double()
    (record,) = verify(lambda x: first(x) < second(x).abs().sum(1) + 50, SQUARE, **OPTIONS)
    assert record.verdict == "certified"
    assert all(each.training for each in first.modules()) and first[1].num_batches_tracked == 0


def test_each_sample_has_its_own_region_and_any_region_will_do():
    records = verify(lambda x: peak(x) < 1, certlight.Ball([[0.2, 0.2], [0.4, 0.4]], 0.3, norm="1"), **OPTIONS)
    assert [record.verdict for record in records] == ["certified", "falsified"]


def changed_through_a_view(x):
    fine = torch.ones(len(x), 2, dtype=torch.bool)
    first = fine[:, 0]
    fine &= x < 0.5
    return first


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.sum(1), "must return booleans"),
        (lambda x: x[:, 0] > 0 and x[:, 1] > 0, "in an if, and, or or not"),
        (lambda x: (x > 0).sum(1) > 0, "sum on booleans"),
        (lambda x: torch.where(x > 0, x, -x) > -1, "where on booleans"),
        (lambda x: x[x > 0.1] > 0, "as an index"),
        (lambda x: x.argmax(1) > 0, "on an argmax"),
        (lambda x: x.asinh() < 5, "asinh"),
        (lambda x: x < torch.nan, "NaN"),
        (changed_through_a_view, "through a view"),
        (lambda x: ((x.repeat(1, 8) > 0.1) & (x.repeat(1, 8) < 0.9)).any(1), "10,000 clauses"),
    ],
)
def test_what_cannot_be_read_gets_one_line(function, words):
    with pytest.raises(InputError, match=words) as refusal:
        verify(function, SQUARE, **OPTIONS)
    assert "\n" not in str(refusal.value)


def test_a_function_with_state_is_refused():
    calls = itertools.count()
    with pytest.raises(InputError):
        verify(lambda x: x < 2 + next(calls), SQUARE, **OPTIONS)


def within_budget(x):
    return (x.sum(1) > 1) | (peak(x) <= 1.5)


def test_check_says_the_claim_and_holds_the_folder_to_it(tmp_path, capsys):
    assert verdict(within_budget, tmp_path) == "certified"
    main(["check", str(tmp_path), "--workers", "1"])
    printed = " ".join(capsys.readouterr().out.split())
    assert "m0 > 0 or m1 ≤ 0" in printed and "def within_budget(x)" in printed
    assert json.loads((tmp_path / "summary.json").read_text())["methods"]["exact"]["settings"]["clauses"]

    edit_summary(tmp_path, lambda summary: summary["methods"]["exact"]["settings"]["clauses"][0].pop(0))
    cover_tracks(tmp_path)
    assert not certlight.check(tmp_path).holds


@pytest.mark.parametrize(("limit", "expected"), [(2.01, "certified"), (1.99, "falsified")])
def test_constants_in_float64(limit, expected):
    matrix = torch.eye(2, dtype=torch.float64)
    (record,) = verify(lambda x: ((x @ matrix) * x).sum(1) < limit, Box([[-1.0, -1]], [[1.0, 1]]))
    assert record.verdict == expected


def test_too_many_comparisons_are_called_that():
    wide = nn.Linear(2, 4100)
    with pytest.raises(InputError, match="4,100 comparisons"):
        verify(lambda x: wide(x) < 9, SQUARE)
