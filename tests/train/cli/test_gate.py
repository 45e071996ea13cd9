"""`certify --require`."""

from pathlib import Path

import numpy as np
import pytest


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
