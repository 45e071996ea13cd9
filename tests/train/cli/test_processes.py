"""Several processes, and processes that are killed."""

import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from onnxruntime import InferenceSession

from certlight.train.cli import team
from certlight.train.cli.main import main

SCRIPT = Path(__file__).parents[3] / "train.py"


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)


@pytest.fixture(scope="module")
def undisturbed(hard, rows, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    main([*map(str, hard), "--out", str(out)])
    found = rows(out / "exact.jsonl")
    assert sum(row["decided_by"] == "milp" for row in found) >= 10
    return found


def verdicts(found):
    return [(row["index"], row["prediction"], row["verdict"], row["radius"]) for row in found]


@pytest.fixture
def start(tmp_path):
    started = []

    def run(*argv, program=(sys.executable, SCRIPT), **options):
        command = list(map(str, (*program, *argv)))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, **{"cwd": tmp_path, "start_new_session": True} | pipes | options))
        return started[-1]

    yield run
    for process in started:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            process.kill()
        process.communicate()


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def midway(process, path):
    """Wait for the solver's first verdict. Returns the process's descendants."""
    wait_until(lambda: process.poll() is not None or (path.exists() and b'"milp"' in path.read_bytes()))
    assert process.poll() is None, process.communicate()
    return psutil.Process(process.pid).children(recursive=True)


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.parametrize(("size", "ranks"), [(0, 2), (1, 3), (7, 2), (100, 2), (50_000, 8)])
def test_chunks_cover_each_sample_once(size, ranks):
    parts = team.chunks(list(range(size)), ranks, 4)
    assert [k for part in parts for k in part] == list(range(size))
    assert len(parts) >= min(size, ranks)


@pytest.mark.parametrize(
    ("number", "devices", "status"), [(signal.SIGKILL, 2, -9), (signal.SIGTERM, 1, 143), (signal.SIGINT, 2, 130)]
)
def test_a_killed_run_leaves_no_process_and_is_resumed(cli, start, hard, rows, undisturbed, number, devices, status):
    path = Path("out/exact.jsonl")
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (background jobs ignore it)
    process = start(*hard, "--out", "out", "--devices", devices, preexec_fn=default)
    family = midway(process, path)
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)  # Ctrl-C goes to the whole group
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == status
    assert family
    wait_until(lambda: all(map(gone, family)))
    kept = path.read_text().split("\n")[:-1]
    assert 0 < len(kept) < len(undisturbed)
    assert not json.loads(Path("out/summary.json").read_text())["methods"]["exact"]["complete"]
    cli(*hard, "--out", "out")
    assert verdicts(rows(path)) == verdicts(undisturbed)
    assert set(kept) < set(path.read_text().splitlines())


def test_a_full_disk_gets_one_line_and_is_resumed(cli, start, linear, rows):
    command = [*linear.command, "--eps", 0.04]
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))  # noqa: E731
    process = start(*command, "--out", "out", preexec_fn=limit, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})
    errors = process.communicate()[1]
    assert process.returncode == 1 and "the same command goes on" in errors and "Traceback" not in errors
    assert Path("out/exact.jsonl").stat().st_size == 5000
    cli(*command, "--out", "out")
    cli(*command, "--out", "whole")
    assert verdicts(rows("out/exact.jsonl")) == verdicts(rows("whole/exact.jsonl"))


def test_a_dead_rank_fails_the_command(start, hard, tmp_path):
    process = start(*hard, "--out", "out", "--devices", 2)
    family = midway(process, tmp_path / "out/exact.jsonl")
    listening = [c for c in psutil.Process(process.pid).net_connections() if c.status == psutil.CONN_LISTEN]
    assert [connection.laddr.ip for connection in listening] == ["127.0.0.1"]
    next(child for child in family if "--multiprocessing-fork" in child.cmdline()).kill()
    assert "rank 1 ended" in process.communicate()[1]
    assert process.returncode == 1
    wait_until(lambda: all(map(gone, family)))


def test_two_torchrun_nodes_with_no_shared_folder(start, guide, hard, rows, undisturbed, tmp_path):
    """The guide's command, with a `certlight` that adds the options which keep the solver busy."""
    launcher = tmp_path / "certlight"
    launcher.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{SCRIPT}" "$@" {" ".join(hard[4:])}\n')
    launcher.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    env, nodes = os.environ | {"PATH": path, "HOST": "127.0.0.1", "PORT": str(free_port())}, []
    for node in "01":
        (tmp_path / node).mkdir()
        shutil.copy(hard[1], tmp_path / node / "model.onnx")
        shutil.copy(hard[3], tmp_path / node / "test.npz")
        command = guide("distributed.md", "Many machines")[0]
        nodes.append(start(command, program=("sh", "-c"), cwd=tmp_path / node, env=env | {"NODE": node}))
    outputs = [node.communicate() for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert "certified" in outputs[0][0] and not outputs[1][0]
    assert verdicts(rows(tmp_path / "0/out/exact.jsonl")) == verdicts(undisturbed)
    assert not (tmp_path / "1/out").exists()
    session, found = InferenceSession(hard[1]), [row for row in undisturbed if row["verdict"] == "falsified"]
    assert found
    for row in found:
        with np.load(tmp_path / f"0/out/counterexamples/exact_{row['index']}.npz") as file:
            assert np.abs(file["counterexample"] - file["image"]).max() <= 0.08 + 1e-7
            assert session.run(None, {"x": file["counterexample"][None]})[0].argmax() != row["label"]


@pytest.fixture
def rank_0_of_two(monkeypatch):
    """Makes this process rank 0, with the variables that torchrun would set."""
    variables = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.usefixtures("rank_0_of_two")
def test_a_rank_with_other_settings_is_refused(cli, start, linear):
    other = start(*linear.command, "--eps", 0.02, env=os.environ | {"RANK": "1"})
    assert "rank 1: the settings differ" in cli(*linear.command, "--eps", 0.01, status=2).err
    assert other.wait() == 2
    assert not Path("results").exists()


def test_a_silent_rank_is_given_up(monkeypatch):
    from torch.distributed import HashStore

    monkeypatch.setattr(team, "SILENCE", 0)
    store = HashStore()
    store.add("beat/1", 1)
    with pytest.raises(team.TeamError, match="rank 1 has stopped answering"):
        team._work(team.Ranks(store, 0, 2, 0, 1), lambda ranks: ranks.agree(dict))
