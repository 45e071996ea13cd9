"""The commands of the tutorial and of the sweep, as they are written, on less data."""

import csv
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[3]


@pytest.fixture
def run(cli):
    """Runs a command. A `fit` gets a few small images, and only counts as many votes as it must."""
    y = np.arange(80) % 2
    np.savez("few.npz", x=np.random.default_rng(0).uniform(0, 0.5, (80, 4, 4)) + y[:, None, None] / 2, y=y)
    quick = "--data few.npz --data.shift 0 --data.batch_size 8 --trainer.max_epochs 1 --trainer.accelerator cpu "
    quick += "--model.network.channels [2,2] --model.network.hidden [8] --model.optimizer.lr 0.03 "
    quick += "--trainer.callbacks.ExactCertification.method crown"

    def run(words, **options):
        words = [str(found) for word in words for found in (sorted(Path().glob(word)) if "*" in word else [word])]
        return cli(*words, *quick.split() * (words[0] == "fit"), **options)

    return run


def commands(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8").replace("\\\n", "")
    lines = (line for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL) for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("certlight")]


def test_the_tutorial(run, drawn):
    fit, certify, check, report, rotate = commands("tutorial.md")
    for command in (fit, certify, check, report):
        run(command)
    assert "rotation from -5° to 5°" in run(rotate).out and Path("report/report.html").exists()
    rows = [json.loads(line) for line in Path("proved/exact.jsonl").read_text().splitlines()]
    rows[0]["verdict"] = "falsified" if rows[0]["verdict"] == "certified" else "certified"
    Path("proved/exact.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run(check, status=3)


@pytest.mark.skipif(os.name == "nt", reason="needs a POSIX shell")
def test_the_sweep_ends_in_a_table_and_a_figure(run):
    script = (ROOT / "examples/sweep.sh").read_text()
    echoed = subprocess.check_output(["sh", "-c", 'certlight() { echo "$@"; }\n' + script], text=True)
    for line in echoed.splitlines():
        run(line.split())
    rows = list(csv.DictReader(Path("sweep/report/groups.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [row["seeds"] for row in rows] == ["0 1"] * 4
    latex = Path("sweep/report/groups.tex").read_text(encoding="utf-8")
    assert "L1.weight & ReluStability.weight & runs & clean & certified at $\\ell_{\\infty}$ 0.1" in latex
    assert Path("sweep/report/groups.pdf").read_bytes().startswith(b"%PDF")
    assert script.partition("set -e\n\n")[2] in (ROOT / "docs/experiments.md").read_text(encoding="utf-8")


def test_the_other_experiments(run):
    fit, *_, validate, fine_tune = commands("experiments.md")
    run(fit)
    assert "val/exact/certified_acc" in run(validate).out and "runs/fine_tuned/version_0" in run(fine_tune).out


def test_the_gate(cli, guide, linear):
    Path("model.onnx").symlink_to(linear.model)
    Path("test.npz").symlink_to(linear.data)
    assert "FAILED" in cli(*shlex.split(guide("certify.md", "A gate in CI")[0])[1:], status=3).out
