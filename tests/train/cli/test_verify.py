import re
import signal
import time

import numpy as np
import pytest
import torch

from certlight.certify.specs import vnnlib


@pytest.fixture
def query(linear, tmp_path):
    """A query about one correctly classified sample, at a multiple of its known distance from the boundary."""

    def write(share):
        path = tmp_path / f"{share}.vnnlib"
        path.write_text(vnnlib.robustness_query(torch.tensor(linear.x[1]), int(linear.y[1]), share * linear.linf[1], 2))
        return path

    return write


def test_unsat(cli, linear, query):
    assert cli("verify", linear.model, query(0.99)).out == "unsat\n"


def test_a_counterexample_as_vnncomp_writes_it(cli, linear, query, tmp_path):
    out = cli("verify", linear.model, query(1.01), "--out", "answers/one.txt").out
    assert out == (tmp_path / "answers/one.txt").read_text()
    assert re.fullmatch(r"sat\n\(\(X_0 [\d.]+\)(\n \([XY]_\d+ -?[\d.]+\))+\)\n", out)
    names, values = zip(*re.findall(r"(\w+) ([-\d.]+)", out), strict=True)
    assert list(names) == [f"X_{i}" for i in range(12)] + ["Y_0", "Y_1"]
    x, y = np.split(np.array(values, dtype=float), [12])
    assert np.abs(x - linear.x[1].ravel()).max() <= 1.01 * linear.linf[1]
    assert y == pytest.approx([x @ linear.w + linear.b, 0], abs=1e-6)
    assert y.argmax() != linear.y[1]


def test_the_time_limit_counts_from_the_start(cli, linear, query):
    assert cli("verify", linear.model, query(0.99), "--timeout", "1e-9").out == "timeout\n"


def test_the_time_limit_ends_work_that_does_not_watch_the_clock(cli, linear, query, monkeypatch):
    def read_slowly(path):
        for _ in range(6000):
            time.sleep(0.01)
        raise AssertionError("nothing interrupted the reading")

    monkeypatch.setattr(vnnlib, "read_query", read_slowly)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # as in a background job
    assert cli("verify", linear.model, query(0.99), "--timeout", "0.01").out == "timeout\n"


def test_bad_input(cli, linear, query):
    good = query(0.5)
    text = good.read_text()
    assert "missing.vnnlib is not a file" in cli("verify", linear.model, "missing.vnnlib", status=2).err
    assert "ONNX" in cli("verify", good, linear.model, status=2).err
    assert "not text" in cli("verify", linear.model, linear.model, status=2).err
    assert "positive" in cli("verify", linear.model, good, "--timeout", "0", status=2).err
    assert "overwrite" in cli("verify", linear.model, good, "--out", good, status=2).err
    assert good.read_text() == text
