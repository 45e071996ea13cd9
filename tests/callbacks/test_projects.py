"""The callbacks under either of Lightning's packages, several at once, and behind a loader that normalises."""

import json
import re
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from certlight import ExactCertification, InputError, LipschitzCertification, SmoothingCertification
from tests.train.cli.conftest import cli  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")

# The class is 1 where the first pixel is above 0.5. The distances are 0.5, 0.3, 0.1, 0.1, 0.3 and 0.5.
PROJECT = """
import {package} as L
import torch
from torch.utils.data import DataLoader, TensorDataset

X = torch.linspace(0, 1, 6).view(-1, 1, 1, 1).repeat(1, 1, 2, 2)

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1, bias=False)
        self.net.weight.data = torch.eye(1, 4)
    def forward(self, x):
        return self.net(x.flatten(1))
    def training_step(self, batch):
        return self(batch[0]).sum()
    def validation_step(self, batch):
        pass
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)

class Data(L.LightningDataModule):
    def loader(self):
        return DataLoader(TensorDataset((X - 0.5) / 0.25, torch.arange(6) // 3), 3)
    train_dataloader = val_dataloader = test_dataloader = loader

class Pixels(L.LightningDataModule):
    def test_dataloader(self):
        return DataLoader(TensorDataset(X, torch.arange(6) // 3), 3)
"""
NORMALISED = {"mean": (0.5,), "std": (0.25,)}


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def fit(request, cli, monkeypatch):  # noqa: F811
    Path("project.py").write_text(PROJECT.format(package=request.param))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "project", raising=False)
    project = import_module("project")

    def run(*callbacks, monitor="val/exact/certified_acc"):
        keep = project.L.callbacks.ModelCheckpoint(".", "best", monitor=monitor, mode="max")
        options = {"max_epochs": 1, "accelerator": "cpu", "logger": False, "enable_progress_bar": False}
        trainer = project.L.Trainer(default_root_dir="run", callbacks=[*callbacks, keep], **options)
        trainer.fit(project.Model(), datamodule=project.Data())
        return {name: float(value) for name, value in trainer.callback_metrics.items()}

    return run


@pytest.mark.usefixtures("unsaved")
def test_several_callbacks_of_each_class_with_eps_in_pixels(fit, cli):  # noqa: F811
    metrics = fit(
        ExactCertification(0.2, **NORMALISED),
        ExactCertification(0.4, **NORMALISED),
        ExactCertification(0.05, name="near", **NORMALISED),
        LipschitzCertification(0.2, **NORMALISED),
        SmoothingCertification(0.25, radii=[0.2], **NORMALISED),
    )
    groups = ("exact", "exact_2", "exact_near", "lipschitz")
    assert [6 * metrics[f"val/{group}/certified_acc"] for group in groups] == pytest.approx([4, 2, 6, 4])
    assert 6 * metrics["val/smoothing/certified_acc_0.2"] == pytest.approx(4)
    assert re.search(r"exact_2: the network on .*\n.*certified at ℓ∞ 0\.4", cli("report", "run").out)

    cli(
        "certify",
        "best.ckpt",
        "--network",
        "project.Model",
        "--data",
        "project.Data",
        "--method",
        "exact",
        "--out",
        "out",
    )
    totals = json.loads(Path("out/summary.json").read_text())["methods"]["exact"]["totals"]["by_radius"]
    assert {row["radius"]: row["certified"] for row in totals} == {0.05: 6, 0.2: 4, 0.4: 2}


def test_normalised_images_get_a_message_that_names_mean_and_std(fit):
    with pytest.raises(InputError, match="give mean and std"):
        fit(ExactCertification(0.1))


def test_a_monitor_is_checked(fit):
    with pytest.raises(InputError, match="which is not logged"):
        fit(ExactCertification(0.1, **NORMALISED), monitor="val/exact/certified")


def test_the_subset_has_the_very_pixels_that_the_loader_normalised(fit):
    fit(callback := ExactCertification(0.1, **NORMALISED))
    assert torch.equal(callback._subset.x[:, 0, 0, 0], torch.arange(0, 256, 51) / 255)


@pytest.mark.parametrize("data", ["project.Data", "project.Pixels --loader plain"])
def test_certify_keeps_each_callbacks_settings_together(fit, cli, data):  # noqa: F811
    others = [{"eps": 0.4, "eps_scale": [0, 1, 1, 1]}, {"eps": 0.4, "tolerance": 9}, {"brightness": (-0.1, 0.1)}]
    smoothing = SmoothingCertification(0.25, eps_scale=[0, 1, 1, 1], range=None, **NORMALISED)
    fit(*(ExactCertification(**options, **NORMALISED) for options in ({"eps": 0.2}, *others)), smoothing)
    cli("certify", "best.ckpt", "--network", "project.Model", "--data", *data.split(), "--out", "out")
    methods = json.loads(Path("out/summary.json").read_text())["methods"]
    assert [(row["radius"], row["certified"]) for row in methods["exact"]["totals"]["by_radius"]] == [(0.2, 4)]
    assert (
        not methods["exact"]["settings"].keys() & {"eps_scale", "range"}
        and methods["smoothing"]["settings"]["eps_scale"]
    )
