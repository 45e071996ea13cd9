"""`fit`, `validate`, `test` and `predict` through the command line."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from certlight.datamodules.sources import load_splits
from certlight.train import recipes
from certlight.train.checkpoints import load_checkpoint
from certlight.train.module import Classifier
from certlight.train.regularizers import sparsity

RUN = Path("runs/small/version_0")
BRIEF = ("--trainer.max_epochs", 1, "--trainer.callbacks", "[]")


def weights(folder):
    return torch.load(folder / "checkpoints" / "last.ckpt")["state_dict"]


def certificates(folder):
    files = sorted(folder.glob("certificates/*/*.jsonl"))
    lines = ((file, line) for file in files for line in file.read_text().splitlines())
    return [(file.relative_to(folder), json.loads(line) | {"seconds": 0}) for file, line in lines]


def test_a_run_logs_every_term_and_saves_the_sparse_network_that_it_certified(trained, logged):
    log = logged(trained)
    terms = [np.array(log[f"train/{name}"]) for name in ("gaussian", "l1", "relu_stability")]
    assert log["train/loss"] == pytest.approx(terms[0] + 1e-3 * (terms[1] + terms[2]), abs=1e-6)
    for name in ("acc", "exact/certified_acc", "smoothing/certified_acc_0.25", "smoothing/predict_acc"):
        assert len(log[f"val/{name}"]) == 4 and log[f"val/{name}"][-1] == 1
    assert log["train/relu_stability_eps"][0] < log["train/relu_stability_eps"][-1] == pytest.approx(20 / 255)
    last = load_checkpoint(trained / "checkpoints" / "last.ckpt")
    assert sparsity(last.network) == pytest.approx(log["val/sparsity"][-1]) and log["val/sparsity"][-1] > 0.1
    assert torch.load(trained / "checkpoints" / "best.ckpt")["epoch"] == 3  # the latest of those that tie


def test_certify_needs_only_the_checkpoint_and_uses_the_held_out_split(trained, data, cli):
    shutil.copy(trained / "checkpoints" / "best.ckpt", "alone.ckpt")
    cli("certify", "alone.ckpt", "--out", "out")
    for method in ("crown", "smoothing"):
        rows = [json.loads(line) for line in Path(f"out/{method}.jsonl").read_text().splitlines()]
        assert [row["label"] for row in rows] == load_splits(data)["test"][1].tolist()
        assert {row["verdict"] for row in rows} == {"certified"}


def test_validate_test_and_predict_need_only_the_checkpoint(trained, data, cli):
    path = trained / "checkpoints" / "last.ckpt"
    shown = dict(line.split() for line in cli("validate", "--ckpt_path", path).out.splitlines())
    assert shown["val/exact/certified_acc"] == shown["val/acc"] == "1"
    assert cli("test", "--ckpt_path", path).out.split() == ["test/acc", "1"]
    assert cli("predict", "--ckpt_path", path).out.split() == [str(int(y)) for y in load_splits(data)["test"][1]]


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_stopped_run_resumes_to_the_undisturbed_result(trained, recipe, cli, logged, monkeypatch, stop, status):
    def stop_midway(self, *_):
        if self.global_step == 12:
            signal.raise_signal(stop)

    handler = signal.getsignal(signal.SIGINT)
    with monkeypatch.context() as patch:
        patch.setattr(Classifier, "on_train_batch_end", stop_midway)
        cli("fit", "--config", recipe, status=status)
    assert signal.getsignal(signal.SIGINT) == handler
    with (RUN / "metrics.csv").open("a") as file:
        file.write("2,1")  # a line that a kill tore
    cli("fit", "--ckpt_path", RUN / "checkpoints" / "last.ckpt")
    torch.testing.assert_close(weights(RUN), weights(trained), rtol=0, atol=0)
    assert logged(RUN) == logged(trained) and certificates(RUN) == certificates(trained)


def test_going_on_from_the_best_checkpoint_copies_the_history_and_leaves_the_run(trained, cli, logged):
    before = logged(trained)
    best = trained / "checkpoints" / "best.ckpt"
    cli("fit", "--ckpt_path", best, "--trainer.max_epochs", 5, "--trainer.default_root_dir", "new")
    (folder,) = Path("new").glob("*/version_0")
    assert logged(trained) == before and logged(folder)["train/loss"][:-1] == before["train/loss"]
    assert certificates(folder)[: len(certificates(trained))] == certificates(trained)


def test_a_resume_with_other_settings_is_refused(trained, cli):
    path = trained / "checkpoints" / "last.ckpt"
    error = cli("fit", "--ckpt_path", path, "--model.objective.sigma", 0.5, status=2).err
    assert "model.objective.sigma is 0.5" in error and "0.25" in error


@pytest.mark.parametrize("config", sorted(recipes.SHIPPED.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_shipped_config_runs(config, cli, logged):
    settings = recipes.read(config)
    large = settings["model"]["network"]["class_path"].endswith(("CNN7", "ResNet"))
    channels, side = (3, 32) if "cifar" in config.stem else (1, 28)
    shape = (channels, *[8 if large else side] * 2)
    np.savez("data.npz", x=np.random.default_rng(0).random((8, *shape), np.float32), y=np.arange(8))
    for callback in settings["trainer"]["callbacks"]:
        options = callback["init_args"]
        options |= {"samples": 1, "every_n_epochs": 1} | ({"budget": 0.01} if "budget" in options else {})
        options |= {"radii": [0.01], "n": 20, "n0": 2, "predict_n": 20} if "radii" in options else {}
    options = ["--data", "data.npz", "--data.batch_size", 3, "--data.val_size", 1, "--trainer.max_epochs", 1]
    options += ["--trainer.callbacks", json.dumps(settings["trainer"]["callbacks"]), "--trainer.accelerator", "cpu"]
    options += ["--tolerance", 1] if config.stem == "regression" else []
    cli("fit", *(() if config.stem == "default" else ("--config", f"configs/{config.name}")), *options)
    log = logged(f"runs/{config.stem}/version_0")
    assert np.isfinite(log["train/loss"]).all() and any("certified_acc" in name for name in log)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_people_save_them(recipe, tmp_path, encoding):
    (tmp_path / "typed.yaml").write_bytes(("# ε\n" + recipe.read_text()).replace("\n", "\r\n").encode(encoding))
    config = recipes.read(tmp_path / "typed.yaml")
    assert config == recipes.read(recipe)
    assert config["model"]["regularizers"][1]["init_args"] == {"weight": 0.001, "eps": 20 / 255, "ramp": [0, 3]}


def test_an_image_folder_a_fraction_and_mixed_precision(recipe, data, cli, logged):
    with np.load(data) as arrays:
        for i, (image, label) in enumerate(zip(arrays["x"], arrays["y"], strict=True)):
            Path(f"images/{'rgb'[label]}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(f"images/{'rgb'[label]}/{i}.{'PNG' if i % 2 else 'bmp'}")
    options = ["--model.objective.sigma", "51/255", "--trainer.precision", "bf16-mixed"]
    cli("fit", "-c", recipe, "--data", "images", *options)
    assert yaml.safe_load((RUN / "config.yaml").read_text())["model"]["objective"]["init_args"]["sigma"] == 0.2
    assert logged(RUN)["val/exact/certified_acc"][-1] == 1


@pytest.mark.filterwarnings("default")
def test_a_collapse_is_reported_once_with_its_likely_cause(recipe, cli):
    heavy = [
        {"class_path": "L1", "init_args": {"weight": 9}},
        {"class_path": "WeightPruning", "init_args": {"threshold": 9}},
    ]
    error = cli("fit", "-c", recipe, *BRIEF, "--trainer.max_epochs", 2, "--model.regularizers", json.dumps(heavy)).err
    assert error.count("collapsed") == 1 and "the weight of L1, 9, is too high" in error


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(("epochs", "warnings"), [(2, 1), (3, 0)])
def test_a_run_that_ends_within_a_ramp_is_reported(recipe, cli, epochs, warnings):
    error = cli("fit", "-c", recipe, *BRIEF, "--trainer.max_epochs", epochs).err
    assert error.count("its ramp ends at epoch 3") == warnings


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--trainer.max_epoch 3", "max_epoch"),
        ("--model.objective.sigm 0.5", "sigm"),
        ("--model.objective PGD --model.objective.eps -0.1", "-0.1"),
        ("--model.network nowhere.Net", "nowhere"),
        ("--model.network LeNet", "does not fit images of shape (3, 6, 6)"),
        ("--data missing.npz", "missing.npz does not exist"),
        ("--data bytes.npz", "255"),
        ("--config mnist_stabel.yaml", "mnist_stable"),
        ("--config twice.yaml", "line 2: trainer is given twice"),
        ("--config tabs.yaml", "not with tabs"),
        ("--config pasted.yaml", "no-break spaces"),
        ("--ckpt_path twice.yaml", "not a checkpoint"),
    ],
)
def test_bad_input_gets_one_line_and_starts_no_run(recipe, cli, words, cause):
    np.savez("bytes.npz", x=np.full((30, 6, 6), 255.0), y=np.zeros(30))
    Path("twice.yaml").write_text("trainer: {}\ntrainer: {}")
    Path("tabs.yaml").write_text("trainer:\n\tmax_epochs: 1")
    Path("pasted.yaml").write_text("seed_everything:\xa01\ntrainer:\n  max_epochs: 1", encoding="utf-8")
    out, error = cli("fit", "--config", recipe, *words.split(), status=2)
    assert cause in error and error.count("\n") == 1 and len(error) < 400 and not out and not Path("runs").exists()


@pytest.mark.gpu
def test_on_a_gpu(recipe, cli, logged):
    cli("fit", "--config", recipe, "--trainer.accelerator", "cuda", "--trainer.devices", 1)
    assert logged(RUN)["val/exact/certified_acc"][-1] == 1
