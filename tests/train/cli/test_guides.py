"""The guides of the docs, run as they are written, and what `certify` takes from a checkpoint."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from certlight import ExactCertification
from certlight.train.cli.main import main

SMALL = """
model:
  network: {class_path: certlight.MLP, init_args: {hidden: [4]}}
  objective: {class_path: certlight.Gaussian, init_args: {sigma: 0.1}}
  optimizer: {class_path: torch.optim.Adam, init_args: {lr: 0.1}}
trainer:
  max_epochs: 2
  accelerator: cpu
  callbacks:
    - {class_path: certlight.ExactCertification, init_args: {eps: 0.02, solver: highs, search: milp}}
    - {class_path: certlight.SmoothingCertification, init_args: {sigma: 0.1, radii: [0.07], n: 200}}
"""
BEST = "runs/default/version_0/checkpoints/best.ckpt"


def commands(blocks):
    lines = [shlex.split(line) for block in blocks for line in block.splitlines()]
    assert {line[0] for line in lines} == {"certlight"}
    return [line[1:] for line in lines]


def methods(folder="out"):
    return json.loads(Path(folder, "summary.json").read_text())["methods"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, guide):
    """The first guide's `fit`, on a recipe that is small enough for a test."""
    folder, rng = tmp_path_factory.mktemp("trained"), np.random.default_rng(0)
    y = np.arange(200) % 2
    np.savez(folder / "data.npz", x=rng.uniform(0, 0.5, (200, 2, 2)) + y[:, None, None] / 2, y=y)
    (folder / "default.yaml").write_text(SMALL)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        fit = commands(guide("certify.md", "Checkpoint, then certify"))[0]
        main([*fit, "--config", "default.yaml", "--data", "data.npz"])
    return folder


@pytest.fixture
def run(cli, trained):
    Path("runs").symlink_to(trained / "runs")


@pytest.fixture
def own_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("my_network", "my_module"):
        sys.modules.pop(name, None)


@pytest.mark.usefixtures("run")
@pytest.mark.usefixtures("unsaved")
def test_checkpoint_then_certify(cli, guide):
    bare, *others, report = commands(guide("certify.md", "Checkpoint, then certify"))[1:]
    assert "on 20 of 20 samples" in cli(*bare).out
    (folder,) = Path("results").iterdir()
    exact, smoothing = methods(folder).values()
    assert exact["settings"].items() >= {"eps": 0.02, "solver": "highs"}.items()
    assert smoothing["settings"].items() >= {"sigma": 0.1, "n": 200}.items()
    assert 0.07 in [row["radius"] for row in smoothing["totals"]["by_radius"]]
    for command in others:
        cli(*command)
    assert methods()["exact"]["settings"]["eps"] == [2 / 255, 0.05, 0.1]
    assert methods()["smoothing"]["settings"].items() >= {"sigma": 0.1, "n": 100_000}.items()
    assert "exact: the network on 20 validation samples (last epoch)" in cli(*report).out
    made = {path.name for path in Path("results/report").iterdir()}
    assert made >= {"report.html", "training.png", "costs.png", "eps.png", "radius.png", "stages.png", "epochs.csv"}


@pytest.mark.usefixtures("run")
def test_many_gpus(cli, guide, rows, monkeypatch):
    """On two CPU processes. The guide's `fit` is tested with training."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    cli(*commands(guide("distributed.md", "GPUs and Macs"))[1], "--out", "two")
    cli("certify", BEST, "--out", "one")
    assert rows("two/smoothing.jsonl") == rows("one/smoothing.jsonl")
    assert [row["verdict"] for row in rows("two/exact.jsonl")] == [row["verdict"] for row in rows("one/exact.jsonl")]


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--method crown", {"eps": 0.02, "norm": "inf"}),
        ("--method crown --norm 2 --eps 0.3", {"eps": 0.3, "norm": "2"}),
        ("--method exact", {"eps": 0.02, "search": "milp"}),
        ("--method exact --norm 2 --eps 0.3", {"eps": 0.3, "norm": "2", "search": "auto"}),
        ("--method lipschitz", {"eps": None}),
        ("--method exact --objective radius", {"eps": 1}),
        ("--method exact --brightness -0.1 0.1", {"eps": None, "brightness": [-0.1, 0.1]}),
        ("--method predict", {"sigma": 0.1, "n": 200}),
    ],
)
def test_a_runs_threat_is_taken_over_only_where_it_means_the_same(cli, options, expected):
    assert "warning" not in cli("certify", BEST, *options.split(), "--indices", 0, "--out", "out").err
    (entry,) = methods().values()
    assert entry["settings"].items() >= expected.items()


@pytest.mark.usefixtures("run")
def test_another_norm_needs_its_eps_and_another_sigma_gets_a_warning(cli):
    assert "needs --eps" in cli("certify", BEST, "--method", "crown", "--norm", 2, status=2).err
    warning = cli("certify", BEST, "--method", "smoothing", "--sigma", 0.5).err
    assert "σ = 0.1" in warning and "σ = 0.5" in warning


@pytest.mark.usefixtures("own_modules")
def test_certify_a_model_trained_elsewhere(cli, guide, save_mlp, rows):
    heading = ("certify.md", "Certify a model trained elsewhere")
    (source,) = guide(*heading, "python")
    Path("my_network.py").write_text(source)
    exec(source, scope := {})
    torch.manual_seed(0)
    network, x = scope["Net"](), torch.randint(256, (12, 28, 28), dtype=torch.uint8)
    torch.save(network.state_dict(), "weights.pt")
    save_mlp("model.onnx", [(network[k].weight.data.numpy(), network[k].bias.data.numpy()) for k in (1, 3)], (28, 28))
    np.savez("test.npz", x=x.numpy(), y=network(x / 255).argmax(1).numpy())
    for command in commands(guide(*heading)):
        cli(*command)
    onnx, state = (rows(path) for path in sorted(Path("results").glob("*/exact.jsonl")))
    assert [row["verdict"] for row in onnx] == [row["verdict"] for row in state]
    assert {row["verdict"] for row in state} == {"certified", "falsified"}


OWN = """
import numpy as np, pytorch_lightning as pl, torch
from torch.utils.data import DataLoader, TensorDataset

class Own(pl.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.linear = torch.nn.Linear(width, 2)

    def forward(self, x):
        return self.linear(x.flatten(1))

    def validation_step(self, batch):
        pass

class Data(pl.LightningDataModule):
    def val_dataloader(self):
        with np.load({path!r}) as file:
            return DataLoader(TensorDataset(torch.tensor(file["x"]), torch.tensor(file["y"])), 16)

    test_dataloader = val_dataloader
"""


@pytest.mark.usefixtures("own_modules")
@pytest.mark.filterwarnings("ignore:.*does not have many workers")
def test_a_users_own_module_and_data_module(cli, linear, rows):
    Path("my_module.py").write_text(source := OWN.format(path=str(linear.data)))
    exec(source, scope := {"__name__": __name__})
    module = scope["Own"](12)
    weights = {"weight": torch.tensor(np.stack([linear.w, 0 * linear.w])), "bias": torch.tensor([linear.b, 0])}
    module.linear.load_state_dict(weights)
    trainer = pl.Trainer(accelerator="cpu", logger=False, callbacks=[ExactCertification(0.04)])
    trainer.validate(module, scope["Data"]())
    trainer.save_checkpoint("own.ckpt")
    assert "--network" in cli("certify", "own.ckpt", "--data", linear.data, status=2).err
    cli("certify", "own.ckpt", "--network", "my_module.Own", "--data", "my_module.Data", "--out", "out")
    certified = [row["verdict"] == "certified" for row in rows("out/exact.jsonl")]
    assert certified == ((linear.linf > 0.04) & ~linear.wrong).tolist()
