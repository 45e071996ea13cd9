"""The guide to a loss of one's own, run as it is written."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import certlight

PAGE = "losses.md"


@pytest.fixture
def written(guide):
    """The classes that the page defines."""
    names = {}
    exec("\n".join(guide(PAGE, "Write it", "python") + guide(PAGE, "What a step gives", "python")), names)
    return names


def test_losses_written_from_the_guide_are_the_shipped_ones(written):
    torch.manual_seed(0)
    network = certlight.CNN([2], [3], [1], [4], batch_norm=True, shape=[1, 4, 4], classes=3)
    x, y = torch.rand(8, 1, 4, 4), torch.arange(8) % 3
    pairs = [(written["MyIBP"](), certlight.IBP(0.1))]
    pairs += [(written["ExpIBP"](0.1, alpha), certlight.MTLIBP(0.1, alpha)) for alpha in (0, 1)]
    for pair in pairs:
        found = []
        for objective in pair:
            torch.manual_seed(1)
            network.apply(lambda layer: getattr(layer, "reset_running_stats", int)())
            loss = objective(network, x, y)
            found.append((loss, torch.autograd.grad(loss, list(network.parameters()))))
        torch.testing.assert_close(*found)


@pytest.mark.skipif(sys.platform == "win32", reason="the guide's loop is a shell's")
def test_the_comparison_over_seeds(guide, cli, drawn, monkeypatch):
    (code,) = guide(PAGE, "Write it", "python")
    assert len(code.splitlines()) <= 20
    Path("exp_ibp.py").write_text(code)
    Path("exp_ibp.yaml").write_text(*guide(PAGE, "Write it", "yaml"))
    y = np.arange(40) % 2
    np.savez("data.npz", x=np.random.default_rng(0).uniform(0, 0.5, (40, 4, 4)) + y[:, None, None] / 2, y=y)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that it is restored

    (script,) = guide(PAGE, "Compare it over seeds")
    echoing = 'set -f; certlight() { echo "$@"; }\n' + script.replace("0 1 2", "0 1")
    lines = subprocess.run(["sh", "-c", echoing], capture_output=True, text=True, check=True).stdout.splitlines()
    *fits, certify, report = map(shlex.split, lines)
    for fit in fits:
        cli(*fit, "--data", "data.npz", "--trainer.max_epochs", 2, "--trainer.accelerator", "cpu")
    cli("certify", *sorted(Path().glob(certify[1])), *certify[2:], "--method", "ibp")
    rows = [line.split()[:2] for line in cli(*report).out.splitlines()]
    assert ["objective.alpha", "runs"] in rows and ["0.3", "2"] in rows and ["1", "2"] in rows
