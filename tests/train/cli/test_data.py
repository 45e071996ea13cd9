"""Which samples `certify` takes, how they reach the network, and whether the model was trained on them."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from certlight.train.checkpoints import load_model
from certlight.train.cli.data import Source, load_samples

IBP = ("--method", "ibp", "--eps", 0.001, "--attack", "false", "--out", "out")
BRIEF = ("--trainer.max_epochs", 1, "--trainer.callbacks", "[]", "--trainer.enable_progress_bar", "false")
PROJECT = """
import pytorch_lightning as pl
import torch
from torch import nn

def flat():
    return nn.Sequential(nn.Flatten(), nn.Linear(12, 2, bias=False))

def clock():
    return nn.Linear(1, 2).double()

class Grey(pl.LightningDataModule):
    def test_dataloader(self):
        return torch.utils.data.DataLoader([(torch.full((12,), 0.25), 0)])
"""


@pytest.fixture(autouse=True)
def project(cli, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Lightning leaves its seed there
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    Path("mine.py").write_text(PROJECT)


def chosen(checkpoint, data=None, **options):
    return load_samples(checkpoint, Source(data, None, **options), lambda size: list(range(size)))


def found(key):
    values = [json.loads(line)[key] for line in Path("out/ibp.jsonl").read_text().splitlines()]
    shutil.rmtree("out")
    return values


def fit(cli, *options):
    output = cli("fit", *options, *BRIEF)
    return load_model(max(Path("runs").rglob("last.ckpt"), key=lambda path: path.stat().st_mtime_ns)), output


@pytest.mark.usefixtures("unsaved")
def test_a_run_on_a_table_keeps_its_units_and_its_names(cli):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"income": rng.normal(5e4, 1e4, 50), "age": rng.normal(40, 9, 50), "y": ["a", "b"] * 25})
    rows.to_csv("rows.csv", index=False)
    cli("fit", "--data", "rows.csv", "--label", "y", "--trainer.max_epochs", 1)
    run = load_model(checkpoint := next(Path("runs").rglob("last.ckpt")))
    cli("certify", checkpoint, "--method", "smoothing", "--sigma", 1, "--n", 99, "--out", "out")
    settings = json.loads(Path("out/summary.json").read_text())["methods"]["smoothing"]["settings"]
    assert settings["eps_scale"] == pytest.approx(run.trained_on["std"].tolist())
    cli("report", "runs", "--out", "report")
    assert "income ±" in Path("report/report.html").read_text()


def test_a_table_is_known_wherever_its_rows_go(cli):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"income": rng.normal(5e4, 1e4, 70), "age": rng.normal(40, 9, 70), "y": ["a", "b"] * 35})
    rows[:50].to_csv("first.csv", index=False)
    run, output = fit(cli, "--data", "first.csv", "--label", "y")
    assert "standard deviations" in output.err and run.data["init_args"]["eps_scale"] == "std"
    assert run.trained_on["std"].tolist() == pytest.approx(rows[["income", "age"]][:50].std().tolist(), rel=0.2)
    own = chosen(run)
    shutil.copy("first.csv", "copy.csv")
    copy = chosen(run, "copy.csv")
    assert copy.described["sha256"] == own.described["sha256"] and (len(copy.indices), copy.trained_on) == (5, 0)

    rows[::-1][["y", "age", "income"]].to_csv("merged.csv", index=False, sep=";", decimal=",")
    rows[50:].to_csv("new.csv", index=False)
    np.savez("merged.npz", x=rows[["income", "age"]])
    assert [chosen(run, data).trained_on for data in ("merged.csv", "merged.npz", "new.csv")] == [45, 45, 0]

    for key in ("fingerprints", "size"):  # as an earlier release wrote it
        del run.trained_on[key]
    assert [chosen(run, data).trained_on for data in ("copy.csv", "merged.csv")] == [0, 45]
    Path("first.csv").unlink()
    assert [chosen(run, data).trained_on for data in ("copy.csv", "merged.csv")] == [0, None]


def test_a_fine_tuned_run_is_certified_on_rows_that_neither_run_learnt(cli):
    rows = pd.DataFrame({"a": np.random.default_rng(0).normal(size=50), "y": [0, 1] * 25})
    rows.to_csv("rows.csv", index=False)
    first, _ = fit(cli, "--data", "rows.csv", "--label", "y")
    shutil.move("runs", "earlier")
    tuned, output = fit(cli, "--init_from", next(Path("earlier").rglob("last.ckpt")), "--data.seed", 1)
    held_out = [sorted(chosen(run).test.x.load().tolist()) for run in (first, tuned)]
    assert held_out[0] == held_out[1] and chosen(tuned).trained_on == 0 and "whatever the seed" in output.err


def test_held_out_rows_that_equal_training_rows_count_as_held_out_only_in_the_runs_split(cli):
    rows = pd.DataFrame({"a": [0, 1] * 25, "y": [0, 1] * 25})
    rows.to_csv("all.csv", index=False)
    run, _ = fit(cli, "--data", "all.csv", "--label", "y")
    own = chosen(run)
    pd.DataFrame({"a": own.test.x.load()[:, 0].tolist()[::-1]}).to_csv("held_out.csv", index=False)
    pd.concat([rows, rows]).to_csv("twice.csv", index=False)
    assert (own.trained_on, chosen(run, "held_out.csv").trained_on, chosen(run, "twice.csv").trained_on) == (0, 5, 100)


def save_images(root, names, images):
    for row, (name, image) in enumerate(zip(names, images, strict=True)):
        Path(root, name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(root, name, f"{row}.png"))


def test_images_are_known_in_other_folders_and_sizes(cli):
    x = np.random.default_rng(0).integers(0, 256, (30, 4, 4), dtype=np.uint8)
    save_images("pets", "ab" * 10, x[:20])
    run, _ = fit(cli, "--data", "pets", "--model.network", "certlight.MLP")
    own = chosen(run)
    shutil.move("pets", "moved")
    assert chosen(run, "moved").described["sha256"] == own.described["sha256"]
    save_images("more", "b" * 30, x[::-1])
    assert chosen(run, "more").trained_on == chosen(run, "more", resize=[2]).trained_on == 18


def test_a_table_of_whole_numbers_is_never_divided(cli, save_mlp):
    x = np.full((2, 100), 100)
    x[0, 5] = 230
    np.savez("rows.npz", x=x, y=[0, 0])
    command = ["certify", save_mlp("net.onnx", [(np.eye(2, 100, -1), [99.9, 0])], (100,)), "--data", "rows.npz", *IBP]
    assert "--range" in cli(*command, status=2).err
    cli(*command, "--range", "none")
    assert found("prediction") == [1, 1]
    cli(*command, "--pixel_max", 255, "--proofs")
    cli("check", "out", "--data", "rows.npz", "--workers", 1)
    assert found("prediction") == [0, 0]


def test_a_table_of_pixels_reaches_a_network_for_images(cli, save_mlp):
    pd.DataFrame(255 * np.eye(2, 64)).add_prefix("p").to_csv("pixels.csv", index=False)
    model = save_mlp("net.onnx", [(np.eye(2, 64), [0, -2])], (1, 8, 8))
    assert "--pixel_max" in cli("certify", model, "--data", "pixels.csv", *IBP).err
    assert found("prediction") == [0, 1]
    assert "--pixel_max" not in cli("certify", model, "--data", "pixels.csv", "--pixel_max", 255, *IBP).err
    assert found("prediction") == [0, 0]


@pytest.mark.parametrize("kind", ["module", "onnx"])
def test_a_network_that_takes_either_order_of_channels_needs_the_option(cli, save_mlp, kind):
    weight = np.float32(np.eye(12)[[4, 1]])  # each is the first pixel's green, in one of the two orders
    torch.save({"1.weight": torch.tensor(weight)}, "net.pt")
    model = (
        ["net.pt", "--network", "mine.flat"] if kind == "module" else [save_mlp("net.onnx", [(weight, [0, 0])], (12,))]
    )
    x = np.zeros((1, 2, 2, 3), np.uint8)
    x[0, 0, 0, 1] = 255
    np.savez("last.npz", x)
    assert "--layout" in cli("certify", *model, "--data", "last.npz", *IBP, status=2).err
    for prediction, layout in enumerate(("channels_first", "channels_last")):
        cli("certify", *model, "--data", "last.npz", "--layout", layout, *IBP)
        assert found("prediction") == [prediction]
    np.savez("first.npz", np.moveaxis(x, -1, 1))
    if kind == "onnx":  # it may come from a framework that has the channels last
        assert "--layout" in cli("certify", *model, "--data", "first.npz", *IBP, status=2).err
    else:
        cli("certify", *model, "--data", "first.npz", *IBP)
        assert found("prediction") == [0]


def test_folders_are_not_numbered_by_guess(cli, save_mlp):
    images = np.zeros((11, 2, 2), np.uint8)
    save_images("few", "ac", images[:2])
    save_images("many", "abcd", images[:4])
    save_images("numbers", map(str, range(11)), images)
    three, eleven = (save_mlp(f"{n}.onnx", [(np.eye(n, 4), np.arange(n))], (1, 2, 2)) for n in (3, 11))
    assert "2 of the network's 3 classes" in cli("certify", three, "--data", "few", *IBP, status=2).err
    cli("certify", three, "--data", "many", "--indices", "0:3", *IBP, status=2)
    assert "--classes" in cli("certify", eleven, "--data", "numbers", *IBP, status=2).err
    cli("certify", three, "--data", "few", "--classes", "c", "b", "a", *IBP)
    assert found("label") == [2, 0]


def test_whether_a_loader_normalises_is_said(cli):
    torch.save({"1.weight": torch.ones(2, 12)}, "net.pt")
    command = ["certify", "net.pt", "--network", "mine.flat", "--data", "mine.Grey", "--mean", 0.5, "--std", 0.5]
    assert "--loader" in cli(*command, *IBP, status=2).err
    model = load_model("net.pt", network="mine.flat")
    for loader, pixel in (("plain", 0.25), ("normalised", 0.625)):
        samples = chosen(model, "mine.Grey", domain={"mean": [0.5], "std": [0.5]}, loader=loader)
        assert samples.test.x.load().unique().tolist() == [pixel] and samples.trained_on is None


def test_a_float64_model_gets_the_tables_own_numbers():
    torch.save({"weight": torch.ones(2, 1).double(), "bias": torch.zeros(2).double()}, "net.pt")
    Path("times.csv").write_text("id;time\nA7;1700000045\n")
    samples = chosen(load_model("net.pt", network="mine.clock"), "times.csv", ignore=["id"])
    assert samples.test.x.load().tolist() == [[1_700_000_045]]
    assert samples.described["reading"] == {"ignore": ["id"], "float64": True}
