"""What a verdict rests on, from the options to the records and the tables."""

import csv
import json
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from certlight.certify.results.records import ONLY_REAL


@pytest.fixture
def blurred(save_mlp, tmp_path):
    """The margin is 0.5 − x, between logits of about 4096, whose last bit is worth 5e-4."""
    np.savez(tmp_path / "data.npz", x=np.float32([[[0.25]]]), y=[0])
    model = save_mlp(tmp_path / "net.onnx", [([[0.0], [1.0]], [4096.5, 4096])], (1, 1, 1))
    return ["certify", model, "--data", "data.npz"]


@pytest.mark.parametrize("method", ["exact", "ibp", "lipschitz"])
def test_the_reason_names_the_arithmetic_that_certifies(cli, rows, blurred, method):
    command = [*blurred, "--eps", 0.2499, "--method", method]
    assert "in float32 arithmetic" in cli(*command, "--out", "out").out
    (row,) = rows(f"out/{method}.jsonl")
    assert (row["verdict"], row["arithmetic"], row["reason"]) == ("unknown", "float32", ONLY_REAL)
    assert "arithmetic = float32, not real" in cli(*command, "--arithmetic", "real", "--out", "out", status=2).err
    assert "in real arithmetic" in cli(*command, "--arithmetic", "real", "--out", "real").out
    (row,) = rows(f"real/{method}.jsonl")
    assert (row["verdict"], row["arithmetic"], row["trusted"]) == ("certified", "real", False)


def test_a_radius_is_shown_in_both_arithmetics(cli, rows, blurred):
    out = cli(*blurred, "--objective", "radius", "--out", "out").out
    (row,) = rows("out/exact.jsonl")
    assert row["radius"] < 0.2496 and row["radius_real"] == pytest.approx(0.25, abs=2e-5)
    assert "in real arithmetic it is 0.2499" in out


def test_options_of_proofs_are_refused_where_they_do_nothing(cli, linear):
    assert "--arithmetic" in cli(*linear.command, "--sigma", 0.25, "--arithmetic", "real", status=2).err
    assert "--trust_solver" in cli(*linear.command, "--method", "lipschitz", "--trust_solver", "true", status=2).err


@pytest.mark.usefixtures("unsaved")
def test_verdicts_on_a_solvers_word_are_marked_everywhere(cli, rows, save_mlp):
    """The network needs more nodes than a trusted solver waits for."""
    rng = np.random.default_rng(0)
    layers = [(rng.normal(size=(n, m)) / m**0.5, np.zeros(n)) for m, n in pairwise((16, 24, 24, 2))]
    layers[0], layers[-1] = (layers[0][0], -0.5 * layers[0][0].sum(1)), (layers[-1][0], np.array([0.3, 0]))
    np.savez("data.npz", x=np.full((1, 4, 4), 0.5, np.float32), y=[0])
    command = [
        "certify",
        save_mlp("net.onnx", layers, (1, 4, 4)),
        "--data",
        "data.npz",
        "--eps",
        0.1,
        "--search",
        "milp",
    ]
    assert "unproved" not in cli(*command, "--out", "proved").out
    out = cli(*command, "--trust_solver", "true", "--out", "trusted").out
    assert "Not proved: 1 certificate on a solver's unconfirmed word" in out and "unproved" in out
    for folder in ("proved", "trusted"):
        (row,) = rows(f"{folder}/exact.jsonl")
        assert (row["verdict"], row["decided_by"], row["trusted"]) == ("certified", "milp", folder == "trusted")
    assert json.loads(Path("trusted/summary.json").read_text())["methods"]["exact"]["settings"]["trust_solver"]
    cli("report", "proved", "trusted", "--out", "report")
    table = csv.DictReader(Path("report/accuracy.csv").read_text(encoding="utf-8-sig").splitlines())
    assert {row["name"]: float(row["unproved"]) for row in table} == {"proved": 0, "trusted": 1}


NETWORK = """
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self, count_pad=True, act="relu", shift=0.0):
        super().__init__()
        self.pool, self.head = nn.AvgPool2d(3, 1, 1, count_include_pad=count_pad), nn.Linear(12, 2)
        self.act, self.shifted = getattr(F, act), lambda x: x + shift

    def forward(self, x):
        return self.head(self.act(self.shifted(self.pool(x))).flatten(1))
"""


@pytest.mark.parametrize("option", ["count_pad: false", "act: leaky_relu", "shift: 0.5"])
def test_a_network_with_other_options_does_not_inherit_certificates(cli, linear, monkeypatch, option):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "optional", raising=False)
    Path("optional.py").write_text(NETWORK)
    torch.save({"head.weight": torch.ones(2, 12), "head.bias": torch.tensor([1.0, 0.0])}, "weights.pt")
    command = ["certify", "weights.pt", "--data", linear.data, "--eps", 0.1, "--network"]
    cli(*command, "optional.Net")
    assert "done already" in cli(*command, "optional.Net").err
    (folder,) = Path("results").iterdir()
    other = f"{{class_path: optional.Net, init_args: {{{option}}}}}"
    assert "done already" not in cli(*command, other).err
    assert "other weights" in cli(*command, other, "--out", folder, status=2).err
