"""A checkpoint among a user's own files, and with data that its run has not seen."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import certlight

BRIEF = ("--trainer.max_epochs", 1, "--trainer.callbacks", "[]")
IBP = ("--method", "ibp", "--eps", 0.001, "--attack", "false")
OF_IMAGES = "runs/small/version_0/checkpoints/last.ckpt"
OF_TABLE = "runs/table/version_0/checkpoints/last.ckpt"


def table(name, rows, seed):
    x = np.random.default_rng(seed).uniform(0, 10, (rows, 2)).astype(np.float32)
    pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "risk": np.where(x[:, 0] > x[:, 1], "low", "high")}).to_csv(
        name, index=False
    )
    return torch.from_numpy(x), torch.from_numpy(x[:, 0] > x[:, 1]).long()


@pytest.mark.parametrize("metrics", [None, "step,mine\n1000,1\n", "name,score\na,1\n"])
@pytest.mark.parametrize("header", ["", "# pytorch_lightning==2.5.0\n"])
def test_a_project_that_is_laid_out_like_a_run_keeps_its_files(trained, cli, header, metrics):
    Path("checkpoints").mkdir()
    shutil.copy(trained / "checkpoints/last.ckpt", "checkpoints")
    own = {"config.yaml": header + "trainer: {max_epochs: 7}  # mine\n"} | ({"metrics.csv": metrics} if metrics else {})
    for name, text in own.items():
        Path(name).write_text(text)
    cli("fit", "--ckpt_path", "checkpoints/last.ckpt", "--trainer.max_epochs", 5)
    assert {name: Path(name).read_text() for name in own} == own


def test_a_run_without_a_logger_keeps_the_config_that_it_came_from(recipe, cli):
    shutil.copy(recipe, "config.yaml")
    cli("fit", "--config", "config.yaml", *BRIEF, "--trainer.logger", "false", "--trainer.default_root_dir", ".")
    assert Path("config.yaml").read_text() == recipe.read_text()
    assert "max_epochs: 1\n" in Path("config-v1.yaml").read_text()


def test_a_resume_rewrites_the_runs_own_config(trained, cli):
    shutil.copytree(trained, "run")
    cli("fit", "--ckpt_path", "run/checkpoints/last.ckpt", "--trainer.max_epochs", 5)
    (config,) = Path("run").glob("config*.yaml")
    assert "max_epochs: 5\n" in config.read_text()


def test_a_new_table_is_taken_whole_with_the_runs_label_column(cli):
    table("old.csv", 200, 0)
    x, y = table("new.csv", 40, 1)
    cli("fit", "--data", "old.csv", "--label", "risk", *BRIEF)
    classes = certlight.load(OF_TABLE)(x).argmax(1)
    new = ("--ckpt_path", OF_TABLE, "--data", "new.csv", "--label", "risk")
    assert cli("predict", *new).out.split() == [str(each) for each in classes.tolist()]
    shown = dict(line.split() for line in cli("test", *new).out.splitlines())
    assert float(shown["test/acc"]) == pytest.approx(float((classes == y).float().mean()))

    cli("certify", OF_TABLE, "--data", "new.csv", *IBP, "--proofs", "--out", "out")
    assert [json.loads(line)["label"] for line in Path("out/ibp.jsonl").read_text().splitlines()] == y.tolist()
    cli("check", "out", "--data", "new.csv", "--model", OF_TABLE, "--workers", 1)
    assert "as an input" in cli("certify", OF_TABLE, "--ignore", "a", *IBP, status=2).err


def test_the_gate_does_not_take_a_range_from_the_model(cli):
    table("rows.csv", 100, 0)
    cli("fit", "--data", "rows.csv", "--label", "risk", "--data.range", "[0, 10]", "--trainer.max_epochs", 1)
    gate = ("certify", OF_TABLE, "--method", "exact", "--eps", 0.01, "--eps_scale", "none", "--require", 0)
    assert "--range 0 10, or --range none" in cli(*gate, status=2).err
    assert "Inputs have no limits" in " ".join(cli(*gate, "--range", "none").out.split())


def test_the_gate_knows_training_images_that_the_test_split_copies(recipe, data, cli):
    x, y = np.load(data).values()
    np.savez("leak.npz", x_train=x, y_train=y, x_test=x[::5], y_test=y[::5])
    np.savez("rescaled.npz", x=x.astype(np.float32) * np.float32(1 / 255), y=y)
    cli("fit", "--config", recipe, "--data", "leak.npz", *BRIEF)
    for other, count in (((), "30 of these 30"), (("--data", "rescaled.npz"), "150 of these 150")):
        assert count in cli("certify", OF_IMAGES, *other, *IBP, "--require", 0, status=2).err
