"""Whole numbers, categories and tokens, against enumeration by the user's own model."""

import json
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import certlight
from certlight import Box, InputError, Label, Monotone, OneHot, Tokens, Unaffected, Within, verify
from certlight.certify.onnx_export import to_onnx
from certlight.train.cli.main import main
from tests.certify.proofs.folders import cover_tracks, edit_summary, mlp, put_steps, statuses, steps_of


def zigzag(x):
    """0 at the whole numbers from 0 to 3, and 1 half way between them."""
    return sum((1 - 2 * (x[:, :1] - peak).abs()).relu() for peak in (0.5, 1.5, 2.5))


def grid(lower, upper):
    return torch.tensor(list(product(*(range(int(a), int(b) + 1) for a, b in zip(lower, upper, strict=True))))).float()


def verdicts(records):
    return [record.verdict for record in records]


def truth(holds):
    return ["certified" if each else "falsified" for each in holds]


@pytest.mark.parametrize("attack", [True, False])
def test_verdicts_are_those_of_enumeration(attack, tmp_path):
    model = mlp(4, 12, 2, seed=3, lead=0).eval()
    lower = torch.randint(-4, 3, (24, 4)).float()
    upper = lower + torch.randint(0, 4, (24, 4))
    values = [model(grid(*ends)) for ends in zip(lower, upper, strict=True)]
    # Each limit lies just beside the least value, so that one point decides.
    low = torch.stack([each.amin(0) for each in values]) - 0.01
    low[::2, 0] += 0.02
    box = Box(lower - 0.5, upper + 0.5, whole=range(4))
    records = verify(model, box, Within(low, low + torch.inf), attack=attack, proofs=tmp_path)
    assert verdicts(records) == ["falsified", "certified"] * 12 and certlight.check(tmp_path).holds
    for record in records[::2]:
        point = torch.tensor(record.counterexample)
        assert point.equal(point.round()) and model(point)[0] < low[record.index, 0]


def test_whole_and_real_inputs_together(tmp_path):
    box = Box([[0, 0]] * 2, [[3, 1]] * 2, whole=[0])
    limits = Within([[-1]] * 2, [[1.1], [0.9]])
    records = verify(lambda x: zigzag(x) + x[:, 1:], box, limits, attack=False, proofs=tmp_path)
    assert verdicts(records) == ["certified", "falsified"] and certlight.check(tmp_path).holds
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert "Only whole numbers are covered for input 0." in summary["methods"]["exact"]["statement"]


@pytest.mark.parametrize("options", [{"method": "crown"}, {"method": "lp"}, {"search": "milp"}])
def test_no_method_gives_a_point_between_whole_numbers(options):
    assert verdicts(verify(zigzag, Box([[0]], [[3]], [0]), Within([[-1]], [[0.5]]), **options)) == ["unknown"]


def test_the_least_value_is_over_whole_numbers():
    (least,) = certlight.minimize(lambda x: (x - 1.3).abs(), Box([[-5]], [[9]], [0]))
    assert least.point.item() == 1 and 0.299 < least.lower <= 0.3001


@pytest.mark.parametrize("whole", [None, [1], [0.0], [-2], "0"])
def test_a_proof_for_whole_numbers_proves_no_more(whole, tmp_path):
    verify(zigzag, Box([[0, 0]], [[3, 1]], [0]), Within([[-1]], [[0.5]]), proofs=tmp_path)
    assert statuses(tmp_path) == ["holds"]
    edit_summary(tmp_path, lambda summary: summary["methods"]["exact"]["settings"].update(whole=whole or []))
    assert statuses(tmp_path) == ["fails"]


@pytest.mark.parametrize("middle", [1.5, 2, 2.5, 3])
def test_no_cut_loses_a_whole_number(middle, tmp_path):
    """The claim is false at 2 alone."""
    verify(lambda x: (x - 2).abs(), Box([[0]], [[3]], [0]), Within([[-1]], [[9]]), proofs=tmp_path)
    np.save(tmp_path / "proofs/exact.low.npy", [[0.25]])
    edit_summary(tmp_path, lambda summary: summary["methods"]["exact"].pop("extent"))
    cover_tracks(tmp_path)

    def split(*middles):
        count = len(middles)
        return {
            "step": "split",
            **dict.fromkeys(("parents", "along"), np.zeros(count, int)),
            "axes": np.zeros(1, int),
            "hulls": np.array([0.0, 3.0]).reshape(2, 1, 1)[..., :count],
            "middles": np.array(middles, float),
            "names": np.array([[1, 2]])[:count],
        }

    refresh = {"step": "forward", "axes": np.zeros(1, int)}
    first, second = ({"step": "cells", "names": np.array(names)} for names in ([0], [1, 2]))
    put_steps(tmp_path, [first, refresh, split(middle), second, refresh, split()])
    assert "targets open" in certlight.check(tmp_path).outcomes[0].reason


def test_a_witness_must_be_whole(tmp_path):
    verify(zigzag, Box([[0]], [[3]]), Within([[-1]], [[0.5]]), proofs=tmp_path)
    assert statuses(tmp_path) == ["holds"] and steps_of(tmp_path)[0]["point"] % 1
    edit_summary(tmp_path, lambda summary: summary["methods"]["exact"]["settings"].update(whole=[0]))
    assert statuses(tmp_path) == ["fails"]


def test_two_runs_keep_whole_numbers(tmp_path):
    box = Box([[0, 0]], [[3, 1]], [0])
    records = verify(lambda x: zigzag(x) + x[:, 1:], box, Unaffected([0], tolerance=0.1), proofs=tmp_path)
    assert verdicts(records) == ["certified"] and certlight.check(tmp_path).holds
    assert verdicts(verify(lambda x: x.sum(1, keepdim=True) + 3 * zigzag(x), box, Monotone(0))) == ["certified"]


def test_rising_slopes_at_whole_numbers_do_not_make_a_model_monotone():
    def drops(x):
        return x - 20 * ((x - 1.4).relu() - (x - 1.6).relu())

    (record,) = verify(drops, Box([[0]], [[3]], [0]), Monotone(0), attack=False)
    assert record.counterexample.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("lower", "upper", "whole", "message"),
    [(0.2, 0.8, [0], "no whole number"), (0, 1, [1], "place"), (0, 1, 0, "list"), (0, 2**25, [0], "skips")],
)
def test_bad_boxes(lower, upper, whole, message):
    with pytest.raises(InputError, match=message):
        Box([[lower]], [[upper]], whole)


def test_categories_reach_the_model_as_one_hot_rows(tmp_path):
    model = mlp(8, 12, 2, seed=1, lead=0).eval()
    numbers = torch.randn(30, 1)
    lower, upper = (F.pad(F.pad(numbers, (1, 0), value=a), (0, 1), value=b) for a, b in ((0, 0), (2, 3)))
    front = OneHot([3, 0, 4])
    places = grid([0, 0], [2, 3]).long()
    rows = [torch.cat([F.one_hot(places[:, 0]), each.expand(12, 1), F.one_hot(places[:, 1])], 1) for each in numbers]
    assert front(torch.cat([places[:, :1], numbers[0].expand(12, 1), places[:, 1:]], 1)).equal(rows[0])
    high = torch.stack([model(each).amax(0) for each in rows]) + torch.tensor([0.01, -0.01] * 15)[:, None]
    box = Box(lower, upper, whole=[0, 2])
    records = verify(nn.Sequential(front, model), box, Within(high - torch.inf, high), attack=False, proofs=tmp_path)
    assert verdicts(records) == ["certified", "falsified"] * 15 and certlight.check(tmp_path).holds


class Reader(nn.Module):
    def __init__(self, use=lambda ids: ids, **options):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(30, 6, **options), nn.Embedding(5, 6)
        self.hidden, self.last = nn.Linear(6, 10), nn.Linear(10, 2)
        self.use = use

    def forward(self, ids):
        x = self.words(self.use(ids.long())) + self.places(torch.arange(ids.size(1), device=ids.device))
        return self.last((self.hidden(x).relu() * (ids != 0).float()[..., None]).sum(1)).softmax(1)


@pytest.mark.parametrize(("attack", "least"), [(True, 1), (False, 0)])
def test_tokens_against_enumeration(attack, least, tmp_path):
    """Where `least` is 0, a choice can turn a position into padding."""
    model = Reader().eval()
    rng = np.random.default_rng(0)
    choices = [[*(rng.integers(least, 12, rng.integers(1, 4)) for _ in range(4)), [0]] for _ in range(10)]
    every = [torch.tensor(list(product(*sets))) for sets in choices]
    with torch.no_grad():
        model.last.bias[0] -= model(torch.cat(every))[:, 0].logit().quantile(0.2)
    classes = [model(each).argmax(1) for each in every]
    labels = [int(each[0]) for each in classes]
    records = verify(model, Tokens(choices), Label(labels), attack=attack, proofs=tmp_path)
    assert verdicts(records) == truth(len(each.unique()) == 1 for each in classes)
    assert len(set(verdicts(records))) == 2 and certlight.check(tmp_path).holds
    for record, sentences in zip(records, every, strict=True):
        if record.verdict == "falsified":
            assert record.counterexample.tolist() in sentences.tolist()
            assert model(torch.tensor(record.counterexample)[None]).argmax() != record.label


def test_check_refuses_to_compare_a_model_with_a_folder_of_tokens(tmp_path, capsys):
    verify(Reader().eval(), Tokens([[[1, 2], 3]]), Label([0]), proofs=tmp_path / "out")
    (tmp_path / "net.onnx").write_bytes(to_onnx(nn.Linear(2, 2), torch.zeros(1, 2)))
    with pytest.raises(SystemExit, match="2"):
        main(["check", str(tmp_path / "out"), "--model", str(tmp_path / "net.onnx"), "--workers", "1"])
    assert "tokens; leave it out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "choices", "message"),
    [
        (Reader(lambda ids: ids % 3), [[[1, 2], 3]], "on its ids"),
        (Reader(lambda ids: torch.tensor(ids.tolist())), [[[1, 2], 3]], "tolist on its ids"),
        (Reader(lambda ids: ids.eq_(1)), [[[1, 2], 3]], "eq_ on its ids"),
        (Reader(max_norm=1.0), [[[1, 2], 3]], "max_norm"),
        (Reader(), [[[1, 30], 3]], "no token 30"),
        (Reader(), [[[1.5], 3]], "integers"),
        (Reader(), [[[], 3]], "one or more"),
        (Reader(), [[1, 2], [3]], "one length"),
        (Reader(), [1, 2], "a batch"),
    ],
)
def test_what_tokens_refuse(model, choices, message):
    with pytest.raises(InputError, match=message):
        verify(model, Tokens(choices), Label([0]))
