"""What the first release wrote still opens and resumes, and its certificates never pass for proofs."""

import csv
import json
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
import yaml

import certlight
from certlight.certify import migrations

FOLDER = "format1"
RUN = Path("runs/recipe/version_0")
RESULTS = Path("results/last-37c4aa00")
CERTIFY = ("certify", RUN / "checkpoints/last.ckpt", "--data", "data.npz")
OLD = "of format 1, which estimated rounding and believed solvers"


def column(records, name):
    return [record[name] for record in records]


def table(name):
    return list(csv.DictReader(Path(f"report/{name}.csv").read_text(encoding="utf-8-sig").splitlines()))


def exact_totals(folder):
    (totals,) = json.loads(Path(folder, "summary.json").read_text())["methods"]["exact"]["totals"]["by_radius"]
    return totals


def test_the_checkpoint_gets_the_verdicts_that_it_had_now_with_proof(cli, rows):
    out = cli(*CERTIFY, "--out", "new").out
    for method in ("exact", "lipschitz", "smoothing"):
        old, new = rows(RESULTS / f"{method}.jsonl"), rows(f"new/{method}.jsonl")
        assert column(new, "verdict") == column(old, "verdict")
        if method != "smoothing":  # whose seed gives other draws today
            assert column(new, "radius") == pytest.approx(column(old, "radius"), abs=1e-4)
    assert "Not proved" not in out and "unproved" not in exact_totals("new")


def test_a_complete_folder_opens_whole_under_its_default_name(cli, rows):
    before = {path: rows(path) for path in RESULTS.glob("*.jsonl")}
    out = cli(*CERTIFY).out
    assert f"Results are in {RESULTS}" in out and f"Not proved: 7 certificates {OLD}" in out
    assert "float32" not in out
    for path, old in before.items():
        for was, now in zip(old, rows(path), strict=True):
            assert now == now | was | {"format": 3}
    assert len(list(RESULTS.glob("counterexamples/*"))) == 5
    assert out == cli(*CERTIFY).out  # written again in format 2, they are as unproved as before


@pytest.mark.parametrize("arithmetic", ["float32", "real"])
def test_a_cut_off_folder_resumes_and_counts_its_old_certificates_apart(cli, rows, arithmetic):
    path = RESULTS / "exact.jsonl"
    old = rows(path)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:5]))
    cli(*CERTIFY, "--method", "exact", "--arithmetic", arithmetic, "--out", RESULTS)
    assert column(rows(path), "verdict") == column(old, "verdict")
    assert column(rows(path), "arithmetic") == ["estimated"] * 5 + [arithmetic] * 7
    totals = exact_totals(RESULTS)
    assert (totals["certified"], totals["unproved"]) == (7, column(old[:5], "verdict").count("certified"))


@pytest.mark.usefixtures("unsaved")
def test_the_report_marks_old_certificates_in_runs_and_results(cli):
    assert OLD in cli("report", "runs", "results", "--out", "report").out
    deterministic = [row for row in table("accuracy") if row["classifier"] == "network"]
    assert deterministic and all(row["unproved"] == row["certified"] for row in deterministic)
    by_epoch = {
        name: {
            row["epoch"]: row["value"] for row in table("epochs") if (row["method"], row["metric"]) == ("exact", name)
        }
        for name in ("certified_acc", "unproved")
    }
    assert by_epoch["unproved"] == {epoch: share for epoch, share in by_epoch["certified_acc"].items() if float(share)}
    assert OLD in Path("report/report.html").read_text(encoding="utf-8")


@pytest.mark.usefixtures("unsaved")
def test_the_run_trains_on_and_only_its_old_epochs_are_unproved(cli, rows):
    cli("fit", "--ckpt_path", RUN / "checkpoints/last.ckpt", "--data.source", "data.npz", "--trainer.max_epochs", 3)
    assert set(column(rows(RUN / "certificates/epoch_002/exact.jsonl"), "arithmetic")) == {"float32"}
    cli("report", "runs", "--out", "report")
    epochs = {row["epoch"] for row in table("epochs") if (row["method"], row["metric"]) == ("lipschitz", "unproved")}
    assert epochs == {"0", "1"}


def test_the_runs_config_repeats_it_but_a_typed_old_path_is_told_the_new_one(cli):
    settings = yaml.safe_load(cli("fit", "--config", RUN / "config.yaml", "--data", "data.npz", "--print_config").out)
    assert settings["model"]["network"]["class_path"] == "certlight.MLP"
    assert settings["trainer"]["callbacks"][0]["init_args"].items() >= {"eps": 0.18, "search": "milp"}.items()
    for words in (
        ["fit", "--config", "recipe.yaml"],
        ["fit", "--model.network", "train.networks.MLP"],
        ["fit", "--model.network", "{class_path: train.networks.MLP}"],
        [*CERTIFY, "--network", "train.networks.MLP"],
    ):
        assert "train.networks.MLP is now certlight.MLP" in cli(*words, status=2).err


def test_a_pickled_network_loads_as_todays_classes(cli):
    pickled = certlight.load("pickled.pt", trust=True)
    x = torch.rand(5, 1, 4, 4)
    assert type(pickled) is certlight.MLP and torch.equal(pickled(x), certlight.load(CERTIFY[1])(x))


def test_every_old_path_leads_to_a_class_of_that_name():
    assert all(resolve_name(new).__name__ == old.rpartition(".")[2] for old, new in migrations.NEW_PATHS.items())


def test_in_a_later_file_an_old_path_is_the_users_own_class():
    stored = {"model": {"network": {"class_path": "train.networks.CNN"}}, "init_from": None}
    assert migrations.current_config(stored) == stored


def test_certifying_an_old_checkpoint_needs_no_lightning(tmp_path):
    code = "import sys, certlight; certlight.load(sys.argv[1]); assert 'pytorch_lightning' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, CERTIFY[1]], check=True, cwd=tmp_path)
