"""A user's own weights, tables and images, from the command line."""

import argparse
import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import certlight
from certlight.certify.results.cohen_log import read_log

NETWORKS = """
from torch import nn

def rows(outputs=2):
    return nn.Linear(3, outputs)

def flat():
    return nn.Linear(12, 2)
"""
WEIGHTS = {"weight": torch.tensor([[2.0, -1.0, 0.5], [0.0, 0.0, 0.0]]), "bias": torch.zeros(2)}
TABLE = "age,=debt,income,risk\n3,-2,40,0\n-5,1,10,1\n1,1,0,0\n"  # the leads are 28, 6 and 1


@pytest.fixture(autouse=True)
def project(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "factories", raising=False)
    Path("factories.py").write_text(NETWORKS)
    Path("rows.csv").write_text(TABLE)
    torch.save(WEIGHTS, "weights.pt")


ROWS = ("certify", "weights.pt", "--network", "factories.rows", "--data", "rows.csv", "--out", "out")


def verdicts(rows, method="exact"):
    return [row["verdict"] for row in rows(f"out/{method}.jsonl")]


@pytest.mark.parametrize(
    "around",
    [
        lambda state: {"net": state, "epoch": 3},
        lambda state: {"model_state": state, "optimizer": {"state": {}, "param_groups": []}, "loss": torch.ones(())},
        lambda state: {"state_dict": state, "accuracy": np.float64(0.9), "curve": np.arange(3), "n": np.int64(1)},
        lambda state: {"model": state, "args": argparse.Namespace(lr=0.1)},
    ],
)
def test_weights_among_other_things(around):
    torch.save(around(WEIGHTS), "saved.pt")
    assert torch.equal(certlight.load("saved.pt", network="factories.rows").weight, WEIGHTS["weight"])


def test_safetensors_and_several_sets_of_weights():
    save_file(WEIGHTS, "model.safetensors")
    assert torch.equal(certlight.load("model.safetensors", network=nn.Linear(3, 2)).weight, WEIGHTS["weight"])
    torch.save({"net": WEIGHTS, "ema": {name: 2 * value for name, value in WEIGHTS.items()}}, "saved.pt")
    with pytest.raises(certlight.InputError, match=r"several sets of weights \(net, ema\)"):
        certlight.load("saved.pt", network="factories.rows")


@pytest.mark.parametrize(
    ("factory", "arguments"),
    [("torchvision.models.resnet18", {"num_classes": 3}), ("timm.create_model", {"model_name": "test_resnet"})],
)
def test_a_factory_builds_the_network(cli, factory, arguments):
    spec = json.dumps({"class_path": factory, "init_args": arguments})
    module, _, name = factory.rpartition(".")
    torch.save(getattr(pytest.importorskip(module), name)(**arguments).state_dict(), "weights.pt")
    Image.new("RGB", (50, 40), (200, 30, 90)).save("photo.JPG")
    options = [
        "--data",
        "photo.JPG",
        "--resize",
        32,
        "--mean",
        0.5,
        0.4,
        0.4,
        "--std",
        0.2,
        "--sigma",
        0.01,
        "--n",
        20,
        "--n0",
        4,
    ]
    assert "own predictions" in cli("certify", "weights.pt", "--network", spec, *options, "--out", "out").out
    assert len(read_log("out/smoothing.tsv")) == 1


def test_a_checkpoint_that_fit_wrote_with_a_factory(cli, linear):
    network = "{class_path: torchvision.models.resnet18, init_args: {num_classes: 2}}"
    Path("r.yaml").write_text(f"model: {{network: {network}}}\ntrainer: {{max_epochs: 1, limit_train_batches: 1}}")
    cli("fit", "--config", "r.yaml", "--data", linear.data)
    command = ["certify", "runs/r/version_0/checkpoints/last.ckpt", "--sigma", 0.1, "--n", 20, "--n0", 4]
    assert "--trust" in cli(*command, status=2).err
    assert "smoothed classifier" in cli(*command, "--network", "torchvision.models.resnet18").out


@pytest.mark.usefixtures("unsaved")
def test_a_table_with_a_factor_for_some_columns(cli, rows):
    out = cli(*ROWS, "--label", "risk", "--eps", 1, "--eps_scale", "age=0", "income=12").out  # the reach is 7
    assert verdicts(rows) == ["certified", "falsified", "falsified"] and "Inputs have no limits" in out
    assert "1 income 10.0 22.0" in " ".join(out.split())
    changes = list(csv.DictReader(Path("out/counterexamples/exact.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert {change["column"] for change in changes} == {"'=debt", "income"}
    assert "eps_scale = " in cli(*ROWS, "--label", "risk", "--eps", 1, "--eps_scale", "age=1", status=2).err
    assert (
        "range = none"
        in cli(
            *ROWS, "--label", "risk", "--eps", 1, "--eps_scale", "age=0", "income=12", "--range", -50, 50, status=2
        ).err
    )
    assert (
        "'height', but the inputs are age"
        in cli(*ROWS, "--label", "risk", "--eps", 1, "--eps_scale", "height=2", status=2).err
    )
    assert "Counterexamples" not in cli("report", "out").out


@pytest.mark.parametrize("method", ["exact", "lipschitz"])
@pytest.mark.usefixtures("unsaved")
def test_a_regression(cli, rows, method):
    torch.save({name: value[:1] for name, value in WEIGHTS.items()}, "weights.pt")
    Path("rows.csv").write_text("a,b,c,price\n3,-2,40,1.5\n")
    network = ["--network", "{class_path: factories.rows, init_args: {outputs: 1}}"]
    out = cli(*ROWS, *network, "--label", "price", "--method", method, "--tolerance", 1, "--eps", 0.25, 0.5).out
    assert "every output within 1 of its value" in out
    assert 0.25 <= rows(f"out/{method}.jsonl")[0]["radius"] < 0.5 and verdicts(rows, method) != ["certified"]
    assert "100.00%" in cli("report", "out").out


def test_a_mask_in_another_range_for_a_network_that_takes_flat_images(cli, rows, linear):
    np.savez("bright.npz", x=255 * linear.x, y=linear.y)
    np.save("mask.npy", np.arange(12).reshape(3, 2, 2) < 5)
    weight = torch.tensor(np.stack([linear.w, 0 * linear.w]) / 255).float()
    torch.save({"weight": weight, "bias": torch.tensor([linear.b, 0]).float()}, "weights.pt")
    command = ["certify", "weights.pt", "--network", "factories.flat", "--data", "bright.npz", "--eps", 25.5]
    assert "--range" in cli(*command, status=2).err
    cli(*command, "--range", 0, 255, "--eps_scale", "mask.npy", "--out", "out")
    distances = linear.linf * np.abs(linear.w).sum() / np.abs(linear.w[:5]).sum()
    truth = np.where(linear.wrong, "misclassified", np.where(distances > 0.1, "certified", "falsified"))
    assert verdicts(rows) == truth.tolist() and len(set(truth)) == 3


def test_mean_and_std_follow_an_onnx_files_layout(cli, rows, linear, save_mlp):
    mean, std = np.array([0.2, 0.5, 0.7])[:, None, None], np.array([0.5, 2, 0.1])[:, None, None]
    w = linear.w.reshape(3, 2, 2)
    save_mlp(
        "net.onnx",
        [([(w * std).transpose(1, 2, 0).ravel(), np.zeros(12)], [linear.b + (w * mean).sum(), 0])],
        (2, 2, 3),
    )
    cli(
        "certify",
        "net.onnx",
        "--data",
        linear.data,
        "--eps",
        0.04,
        "--mean",
        *mean.flat,
        "--std",
        *std.flat,
        "--out",
        "out",
    )
    truth = np.where(linear.wrong, "misclassified", np.where(linear.linf > 0.04, "certified", "falsified"))
    assert verdicts(rows) == truth.tolist()


def test_fit_on_a_table_and_certify_another_by_the_names_of_its_columns(cli, rows):
    rng, kinds = np.random.default_rng(0), ["bee", "cat"] * 100
    table = [(5000 + 3000 * (kind == "cat") + 300 * rng.normal(), rng.normal(), kind) for kind in kinds]
    Path("pets.csv").write_text("weight,noise,kind\n" + "".join(f"{a},{b},{kind}\n" for a, b, kind in table))
    out = cli(
        "fit", "--data", "pets.csv", "--label", "kind", "--data.eps_scale", "{weight: 1000}", "--trainer.max_epochs", 6
    ).out
    assert "val/exact/certified_acc 1 " in " ".join(out.split())
    checkpoint = "runs/table/version_0/checkpoints/last.ckpt"
    assert "20 (100.00%) 20 (100.00%)" in " ".join(cli("certify", checkpoint).out.split())
    Path("more.csv").write_text("id,kind,noise,weight\nA7,cat,0,8000\nB2,cat,0,5000\n")
    cli("certify", checkpoint, "--data", "more.csv", "--label", "kind", "--out", "out")
    assert verdicts(rows) == ["certified", "misclassified"]
    assert (
        "falsified" in cli("certify", checkpoint, "--eps", 2, "--out", "far").out
        and rows("far/exact.jsonl")[0]["verdict"] == "falsified"
    )
    cli("fit", "--ckpt_path", checkpoint, "--trainer.max_epochs", 7)
    assert "--label" in cli("fit", "--data", "rows.csv", status=2).err


def test_fit_on_arrays_of_any_range(cli):
    y = np.arange(60) % 2
    np.savez("signals.npz", x=10 * y[:, None, None] - 20 + np.random.default_rng(0).normal(size=(60, 2, 5)), y=y)
    cli("fit", "--data", "signals.npz", "--data.range", "null", "--trainer.max_epochs", 3)
    assert "Inputs have no limits" in cli("certify", "runs/table/version_0/checkpoints/last.ckpt").out


def test_a_log_with_a_padded_header_and_a_line_of_spaces():
    Path("log.tsv").write_text("Idx \t Label\tPREDICT\tradius\tcorrect\ttime\n0\t1\t1\t0.9\t1\t0.1\n   \n")
    assert [(record.index, record.radius) for record in read_log("log.tsv")] == [(0, 0.9)]


def test_a_table_that_lacks_a_class_is_not_numbered_by_guess(cli):
    Path("rows.csv").write_text("a,b,c,risk\n-5,1,10,yes\n")
    assert "1 of the network's 2 classes (yes)" in cli(*ROWS, "--label", "risk", "--eps", 0.1, status=2).err


def test_numbers_are_the_names_of_the_classes_that_a_model_lists(cli, rows):
    import onnx
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression

    x, y = 5 * np.eye(3, dtype=np.float32), np.array([1, 2, 7])
    onnx.save(to_onnx(LogisticRegression().fit(x, y), x[:1]), "net.onnx")
    np.savez("data.npz", x=x, y=[1, 7, 7])
    cli("certify", "net.onnx", "--data", "data.npz", "--eps", 0.1, "--range", 0, "inf", "--out", "out")
    assert verdicts(rows) == ["certified", "misclassified", "certified"]


def test_an_edited_factory_does_not_inherit_certificates(cli):
    cli(*ROWS, "--label", "risk", "--eps", 0.1)
    hooked = "def rows():\n    net = nn.Linear(3, 2)\n    net.register_forward_hook(lambda _, x, y: -y)\n    return net"
    Path("factories.py").write_text(f"{NETWORKS}\n{hooked}\n")
    del sys.modules["factories"]
    assert "other options or code" in cli(*ROWS, "--label", "risk", "--eps", 0.1, status=2).err


def test_arrays_of_another_range_keep_their_layout(cli, rows, linear):
    np.savez("last.npz", x=10 * linear.x.reshape(-1, 2, 2, 3), y=linear.y)
    weight = torch.tensor(np.stack([linear.w, 0 * linear.w]) / 10).float()
    torch.save({"weight": weight, "bias": torch.tensor([linear.b, 0]).float()}, "weights.pt")
    cli(
        "certify",
        "weights.pt",
        "--network",
        "factories.flat",
        "--data",
        "last.npz",
        "--eps",
        0,
        "--range",
        "none",
        "--out",
        "out",
    )
    assert verdicts(rows) == np.where(linear.wrong, "misclassified", "certified").tolist()
