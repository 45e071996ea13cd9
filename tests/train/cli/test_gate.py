"""`certify --require`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from certlight.certify.onnx_export import to_onnx
from tests.certify.graph.zoo import Call


@pytest.mark.parametrize("method", ["--eps 0.01 0.03", "--method lipschitz --eps 0.1"])
def test_the_gate_counts_the_true_share(cli, linear, method):
    command = [*linear.command, *method.split()]
    hits = ((linear.l2 > 0.1 if "lipschitz" in method else linear.linf > 0.03) & ~linear.wrong).sum()
    assert f"certifies {hits} of 40" in cli(*command, "--require", f"{hits * 2.5}%").out
    assert "FAILED" in cli(*command, "--require", f"{hits + 0.01}/40", status=3).out


def test_one_model_that_falls_short_fails_the_gate_after_all_are_done(cli, linear, save_mlp):
    wrong = save_mlp("wrong.onnx", [([-linear.w, 0 * linear.w], [-linear.b, 0])], (3, 2, 2))
    out = cli("certify", wrong, linear.model, "--data", linear.data, "--eps", 1e-4, "--require", 0.5, status=3).out
    assert out.index("FAILED") < out.index("passed")


def test_smoothing_is_judged_at_its_largest_radius(cli, linear):
    command = [*linear.command, "--sigma", 0.1, "--n", 1000, "--radius", 0.001, 0.2, "--require", 0.6]
    assert "at radius 0.2," in cli(*command, status=3).out


def test_nothing_slips_through_the_gate(cli, linear):
    np.savez("bare.npz", x=linear.x)
    gate = ["--eps", 0.1, "--require", 0]
    assert "needs labels" in cli("certify", linear.model, "--data", "bare.npz", *gate, status=2).err
    Path("elsewhere").mkdir(), Path("runs").mkdir()
    Path("elsewhere/a.ckpt").symlink_to("gone")
    Path("runs/linked").symlink_to("../elsewhere"), Path("runs/circle").symlink_to(".")
    assert "linked/a.ckpt is a link to nothing" in cli("certify", "runs", *gate, status=2).err
    assert "an empty name" in cli("certify", "", *gate, status=2).err


def test_proofs_are_not_promised_where_there_are_none(cli, linear):
    out, error = cli(*linear.command, "--method", "lipschitz", "--proofs")
    assert "confirms" not in out and "lipschitz have no proofs" in error


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--eps 0.1 --require 90", "0.9 or 90%"),
        ("--eps 0.1 --require 0,9", "not a number"),
        ("--sigma 0.1 --require 0.5", "give --radius"),
        ("--method lipschitz --require 0.5", "give --eps"),
        ("--method predict --sigma 0.1 --require 0.5", "gives none"),
    ],
)
def test_a_gate_that_would_say_nothing_is_refused(cli, linear, words, cause):
    assert cause in cli(*linear.command, *words.split(), status=2).err


@pytest.mark.parametrize("proofs", [[], ["--proofs"]])
def test_edited_records_do_not_pass(cli, linear, rows, proofs):
    command = [*linear.command, "--eps", 0.05, "--require", "80%", "--out", "out", *proofs]
    honest = cli(*command, status=3).out.splitlines()[-1]
    records = rows("out/exact.jsonl")
    forged = (
        row | {"verdict": "certified", "radius": 0.05, "prediction": row["label"], "seconds": 0} for row in records
    )
    Path("out/exact.jsonl").write_text("".join(json.dumps(row) + "\n" for row in forged))
    assert cli(*command, status=3).out.splitlines()[-1] == honest
    assert rows("out/exact.jsonl") == records


NETWORK = """
import torch
import steps

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x):
        return super().forward(steps.first(x))
"""


def test_results_are_not_kept_when_imported_code_changes(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("own_net.py").write_text(NETWORK)
    torch.save({"weight": torch.eye(2), "bias": torch.zeros(2)}, "weights.pt")
    Path("rows.csv").write_text("a,b,y\n1.5,0,0\n0,1.5,1\n")
    command = ["certify", "weights.pt", "--network", "own_net.Net", "--data", "rows.csv", "--label", "y", "--eps", 0.1]

    def with_sign(sign, *more, status=0):
        Path("steps.py").write_text(f"SIGN = {sign}\ndef first(x): return SIGN * x\n")
        try:
            return cli(*command, *more, status=status)
        finally:
            del sys.modules["own_net"], sys.modules["steps"]

    assert "certifies 2 of 2" in with_sign(1, "--require", 1).out
    assert "certifies 0 of 2" in with_sign(-1, "--require", 1, status=3).out
    with_sign(1, "--out", "out")
    assert "other options or code" in with_sign(-1, "--out", "out", status=2).err


@pytest.mark.parametrize(
    ("tracked", "own", "certified"),
    [
        ({"eps_scale": [0.001, 0.001]}, "--eps_scale none", 0),
        ({"eps_scale": [0.001, 0.001]}, "--eps_scale run", 2),
        ({"norm": "1"}, "--norm inf", 0),
        ({"arithmetic": "real"}, "--arithmetic auto", 0),
    ],
)
def test_a_checkpoint_cannot_shrink_the_gates_claim(cli, tracked, own, certified):
    settings = {"eps": 0.1, "range": "none"} | tracked
    state = {"certlight": {"method": "exact", "settings": settings, "radii": [0.1]}}
    torch.save({"state_dict": {"weight": torch.eye(2), "bias": torch.zeros(2)}, "callbacks": {"a": state}}, "net.ckpt")
    Path("rows.csv").write_text("a,b,y\n1.5,0,0\n0,1.5,1\n")
    network = "{class_path: torch.nn.Linear, init_args: {in_features: 2, out_features: 2}}"
    command = ["certify", "net.ckpt", "--network", network, "--data", "rows.csv", "--label", "y"]
    command += ["--eps", 1, "--require", 1]
    assert own.split()[0] in cli(*command, status=2).err
    assert f"certifies {certified} of 2" in cli(*command, *own.split(), status=0 if certified else 3).out


def test_the_gate_counts_no_sample_that_the_model_was_trained_on(cli):
    rng = np.random.default_rng(0)
    lines = [f"{a:.4f},{b:.4f},{rng.integers(2)}\n" for a, b in rng.normal(size=(60, 2))]
    Path("rows.csv").write_text("".join(["a,b,y\n", *lines]))
    cli("fit", "--data", "rows.csv", "--label", "y", "--trainer.max_epochs", 1, "--trainer.enable_progress_bar", False)
    certify = ["certify", "runs/table/version_0/checkpoints/last.ckpt", "--label", "y", "--method", "ibp"]
    own = cli(*certify, "--require", 0).out
    assert "ε is in standard deviations" in own
    Path("rows.csv").rename("moved.csv")
    assert cli(*certify, "--data", "moved.csv", "--require", 0).out.splitlines()[-1] == own.splitlines()[-1]
    Path("merged.csv").write_text("".join(["a,b,y\n", "9,9,1\n", *lines[::-1]]))
    assert "was trained or validated on" in cli(*certify, "--data", "merged.csv", "--require", 0, status=2).err
    assert "too good" in cli(*certify, "--data", "merged.csv").out


def test_a_network_for_levels_does_not_pass_by_seeing_only_black(cli, save_mlp):
    levels = np.array([10] * 40 + [120] * 8 + [135] * 8, np.uint8)
    np.savez("levels.npz", x=levels.reshape(-1, 1, 1, 1), y=(levels > 127).astype(int))
    model = save_mlp(Path("levels.onnx"), [([[0.0], [1 / 255]], [0.5, 0])], (1, 1, 1))
    gate = ["certify", model, "--data", "levels.npz", "--eps", 0.1, "--require", "80%"]
    assert "--std 1/255" in cli(*gate, status=2).err
    assert "certifies 40 of 56" in cli(*gate, "--std", "1/255", status=3).out
    divides = nn.Sequential(Call(lambda x: x / 255), nn.Flatten(), nn.Linear(1, 2))
    model.write_bytes(to_onnx(divides, torch.zeros(1, 1, 1, 1)))
    assert "black and white" in cli(*gate, "--same_as", model, status=2).err
