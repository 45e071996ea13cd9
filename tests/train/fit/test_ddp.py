"""`fit` in several real processes, which meet on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from certlight.certify.solvers.pool import cores

SCRIPT = Path(__file__).parents[3] / "train.py"
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
SPY = """
import types
import torch
from certlight.callbacks.ranks import own_cores
from certlight.train.objectives import Gaussian
from certlight.train.statistics import batch_statistics


class Spy(Gaussian):
    def loss(self, step):
        loss = super().loss(step)
        seen = {"noise": step.inputs - step.x, "state": step.network.state_dict()}
        rank = torch.distributed.get_rank()
        x = torch.tensor([[1.0], [2.0], [6.0]])[[0, 1] if rank else [2]]
        seen["statistics"] = [float(value) for value in batch_statistics(x, torch.nn.SyncBatchNorm(1))]
        seen["cores"] = own_cores(types.SimpleNamespace(world_size=2))
        torch.save(seen, f"rank{rank}.pt")
        return loss
"""


def finish(folder, *commands):
    options = {"cwd": folder, "env": os.environ | ENVIRONMENT, "text": True}
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
        )
        for command in commands
    ]
    try:
        for process in processes:
            output = process.communicate(timeout=300)[0]
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.terminate()


def subsets(run):
    files = sorted(run.glob("certificates/*/*.jsonl"))
    return [[json.loads(line)["index"] for line in file.read_text().splitlines()] for file in files]


def test_two_processes_share_all_but_their_noise(recipe, trained, logged, tmp_path):
    (tmp_path / "spy.py").write_text(SPY)
    spy = ["--model.objective", "spy.Spy", "--model.objective.sigma", 0.25]
    finish(tmp_path, [SCRIPT, "fit", "--config", recipe, "--trainer.devices", 2, *spy])
    (run,) = tmp_path.glob("runs/small/*")
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert (first["noise"] - second["noise"]).std() == pytest.approx(0.25 * 2**0.5, rel=0.1)
    torch.testing.assert_close(first["state"], second["state"], rtol=0, atol=0)
    for seen in (first, second):
        assert seen["statistics"] == pytest.approx([3, 14 / 3]) and seen["cores"] == max(1, len(cores()) // 2)
    for name in ("step", "train/lr", "train/relu_stability_eps"):
        assert logged(run)[name] == pytest.approx(logged(trained)[name])
    assert subsets(run) == subsets(trained) and logged(run)["val/exact/certified_acc"][-1] == 1


def test_two_torchrun_nodes_resume_a_run_of_one_process(recipe, trained, cli, logged, tmp_path):
    cli("fit", "--config", recipe, "--trainer.max_epochs", 2)
    run = tmp_path / "runs/small/version_0"
    before = logged(run)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    fit = [
        SCRIPT,
        "fit",
        "--ckpt_path",
        run / "checkpoints/last.ckpt",
        "--trainer.max_epochs",
        4,
        "--trainer.num_nodes",
        2,
    ]
    finish(tmp_path, *([*launch, "--node-rank", rank, *fit] for rank in (0, 1)))
    assert logged(run)["train/loss"][:2] == before["train/loss"] and subsets(run) == subsets(trained)
    for name in ("step", "train/relu_stability_eps"):
        assert logged(run)[name] == pytest.approx(logged(trained)[name])
