"""What a sweep needs: one entry of a list, fine-tuning, many checkpoints, and a gate."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import certlight


def settings(cli, *words):
    return yaml.safe_load(cli("fit", *words, "--print_config").out)


def test_one_entry_of_a_list_is_set_by_its_class_or_position(cli, recipe):
    words = "--model.regularizers.ReluStability.weight 1e-2 --model.regularizers.ReluStability.init_args.ramp=[0,1] "
    words += "--trainer.callbacks.0.eps 4/255 --trainer.callbacks+ EarlyStopping --trainer.callbacks.2.monitor val/acc "
    words += "--trainer.callbacks.EarlyStopping.patience 7"
    found, expected = settings(cli, "--config", recipe, *words.split()), settings(cli, "--config", recipe)
    assert found["trainer"]["callbacks"].pop()["init_args"].items() >= {"patience": 7, "monitor": "val/acc"}.items()
    expected["model"]["regularizers"][1]["init_args"] |= {"weight": 0.01, "ramp": [0, 1]}
    expected["trainer"]["callbacks"][0]["init_args"]["eps"] = 4 / 255
    assert found == expected


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--model.regularizers.L2.weight 1", "no entry L2, but L1, ReluStability"),
        ("--model.regularizers.L1.wieght 1", "wieght"),
        ("--trainer.max_epochs many", '"trainer.max_epochs"'),
        ("--model.regularizers.L1.weight 0,1", "0,1"),
        ("--model.regularizers.L1.weight -1", "from 0 up"),
        ("--model.regularizers.L1.weight [", "no value"),
        ("--model.regularizers.L1 0.1", "needs a setting"),
        ("--model.regularizers+ certlight.WeightPruning --model.regularizers.WeightPruning.threshold 0", "2 or 4"),
        ("--trainer.callbacks.0.sampels 5", "sampels"),
        ("--init_from=", "empty"),
        ("--init_from missing.ckpt", "not a file"),
        ("--init_from a.ckpt --ckpt_path a.ckpt", "give one"),
    ],
)
def test_a_bad_setting_gets_one_line(cli, recipe, words, cause):
    error = cli("fit", "--config", recipe, *words.split(), status=2).err
    assert cause in error and error.count("\n") == 1 and len(error) < 350 and not Path("runs").exists()


def test_fine_tuning_starts_a_new_run_from_the_weights(cli, trained, logged):
    shutil.copy(trained / "checkpoints/last.ckpt", "start.ckpt")
    quick = ["--trainer.max_epochs", 1, "--trainer.callbacks", "[]", "--model.regularizers", "[]"]
    cli("fit", "--init_from", "start.ckpt", "--model.optimizer.lr", 1e-6, *quick)
    run, start = Path("runs/fine_tuned/version_0"), certlight.load("start.ckpt").state_dict()
    tuned = certlight.load(run / "checkpoints/last.ckpt").state_dict()
    torch.testing.assert_close(tuned, start, atol=1e-4, rtol=0)
    assert logged(run)["epoch"][0] == 0 and not all(torch.equal(tuned[name], start[name]) for name in start)
    error = cli("fit", "--init_from", "start.ckpt", "--model.network.hidden", "[5]", status=2).err
    assert "does not fit" in error and "--model.network" in error
    Path("start.ckpt").unlink()  # a resumed run has its own weights
    cli("fit", "--ckpt_path", run / "checkpoints/last.ckpt", "--trainer.max_epochs", 2)
    assert yaml.safe_load((run / "config.yaml").read_text())["init_from"] == "start.ckpt"


@pytest.mark.parametrize("devices", [1, 2])
def test_a_run_stands_for_its_checkpoints_and_names_their_results(cli, trained, devices):
    cli("certify", trained, "--method", "crown", "--devices", devices)
    folders = sorted(Path("results").iterdir())
    assert [folder.name[:-9] for folder in folders] == ["small-version_0-best", "small-version_0-last"]
    for folder, name in zip(folders, ("best", "last"), strict=True):
        model, file = json.loads((folder / "summary.json").read_text())["model"], trained / f"checkpoints/{name}.ckpt"
        assert model["file_sha256"] == hashlib.sha256(file.read_bytes()).hexdigest()
        assert model["run"]["name"] == "small/version_0"
    out = cli("certify", trained / "checkpoints/best.ckpt", "--method", "crown").out
    assert "Nothing was computed" in out and str(folders[0]) in out


def test_an_epochs_line_has_no_figure_of_an_earlier_epoch(cli, recipe):
    options = "--trainer.max_epochs 5 --trainer.check_val_every_n_epoch 2 --trainer.callbacks.1.every_n_epochs 4"
    lines = cli("fit", "--config", recipe, *options.split()).err.splitlines()
    counts = [line.count("=") for line in lines if line.startswith("Epoch")]
    assert counts == [0, 2, 0, 3, 0]


@pytest.mark.usefixtures("unsaved")
def test_the_results_of_a_run_that_ended_early_are_marked(cli, recipe):
    cli("fit", "--config", recipe, "--trainer.max_steps", 5)
    cli("certify", "runs", "--method", "ibp")
    assert cli("report", "results").out.count("a run ended early") == 2


def test_every_public_class_has_a_short_name():
    words = [
        "fit",
        "--model.objective",
        "SmoothMix",
        "--model.objective.sigma",
        "1",
        "--model.network",
        "OrthogonalNet",
    ]
    out = subprocess.check_output(
        [sys.executable, Path(__file__).parents[3] / "train.py", *words, "--print_config"], text=True
    )
    assert "SmoothMix" in out and "OrthogonalNet" in out


def test_a_callback_that_is_added_takes_a_tables_range(cli):
    Path("rows.csv").write_text("a,b,y\n" + "".join(f"{k / 2},{-k},{k % 2}\n" for k in range(40)))
    options = "--data rows.csv --label y --trainer.max_epochs 1 --trainer.callbacks [] "
    options += "--trainer.callbacks+ LipschitzCertification --trainer.callbacks.0.eps 0.1"
    assert "val/lipschitz/certified_acc" in cli("fit", *options.split()).out


def test_a_class_shows_its_arguments(cli):
    assert "step_size" in cli("fit", "--data", "digits", "--model.objective.help", "PGD").out
