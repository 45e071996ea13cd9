"""Small files that stand for huge things are refused at once, and large data costs only what is used of it."""

import gzip
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from PIL import Image

from certlight.datamodules import lazy

CAPPED = """
import contextlib, io, json, resource, sys
import psutil
import certlight.train.cli.fit, certlight.train.cli.inputs, certlight.certify.onnx_model
from certlight.train.cli.main import main

resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**29,) * 2)
results = {}
for name, argv in json.loads(sys.argv[1]).items():
    with contextlib.redirect_stderr(io.StringIO()) as errors, contextlib.redirect_stdout(io.StringIO()):
        try:
            status = main(argv) or 0
        except SystemExit as stop:
            status = stop.code
    results[name] = status, errors.getvalue()
print(json.dumps(results))
"""


def save_onnx(path, shape, nodes, constants=()):
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in (("x", shape), ("y", None)))
    graph = helper.make_graph(nodes, "net", [x], [y], [numpy_helper.from_array(a, name) for name, a in constants])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def save_blank_images(path, count, compression):
    """Without ever holding them."""
    with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
        with archive.open("x.npy", "w", force_zip64=True) as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (count, 1, 128, 128)}
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(count // 1000):
                file.write(bytes(1000 * 128 * 128))
        with archive.open("y.npy", "w") as file:
            np.save(file, np.zeros(count, dtype=int))


def certify(model, data, *options):
    return ["certify", model, "--data", data, "--eps", "0.01", *options]


REFUSED = {
    "a stray label": (["fit", "--data", "stray.npz"], "20231226"),
    "a huge input": (certify("wide.onnx", "stray.npz"), "limit"),
    "a huge constant": (certify("constant.onnx", "stray.npz"), "limit"),
    "a huge expansion": (certify("expand.onnx", "stray.npz"), "limit"),
    "a query that unpacks without end": (["verify", "small.onnx", "bomb.vnnlib.gz"], "limit"),
    "nested aliases": (["fit", "--config", "aliases.yaml"], "aliases"),
    "deep YAML": (["fit", "--config", "deep.yaml"], "nested too deeply"),
    "deep YAML in an option": (["fit", "--trainer.callbacks", "[" * 5000 + "]" * 5000], "nested too deeply"),
    "an empty source": (["fit", "--config", "empty.yaml"], "source"),
    "aliases in a checkpoint": (["test", "--ckpt_path", "aliases.ckpt"], "aliases"),
}
TAKEN = {"ten of many samples": certify("pooled.onnx", "large.npz", "--samples", "10")}


@pytest.fixture(scope="module")
def under_a_cap(tmp_path_factory):
    """Each command's status and messages, with half a gigabyte on top of what the imports take."""
    folder, node = tmp_path_factory.mktemp("limits"), helper.make_node
    np.savez(folder / "stray.npz", x=np.zeros((40, 2, 2), np.uint8), y=[0, 1] * 19 + [1, 20231226])
    save_blank_images(folder / "large.npz", 40_000, zipfile.ZIP_DEFLATED)
    huge = [("size", np.array([1, 100_000, 100_000]))]
    save_onnx(folder / "small.onnx", [1, 4], [node("Relu", ["x"], ["y"])])
    save_onnx(folder / "wide.onnx", [1, 3, 20000, 20000], [node("Relu", ["x"], ["y"])])
    save_onnx(
        folder / "constant.onnx",
        [1, 1],
        [node("ConstantOfShape", ["size"], ["c"]), node("Add", ["x", "c"], ["y"])],
        huge,
    )
    save_onnx(folder / "expand.onnx", [1, 1], [node("Expand", ["x", "size"], ["y"])], huge)
    pool = node("AveragePool", ["x"], ["p"], kernel_shape=[64, 64], strides=[64, 64])
    save_onnx(folder / "pooled.onnx", [1, 1, 128, 128], [pool, node("Flatten", ["p"], ["y"])])
    (folder / "bomb.vnnlib.gz").write_bytes(gzip.compress(b" " * 2**24) * 640)
    levels = "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
    (folder / "aliases.yaml").write_text(f"a0: &a0 [1]\n{levels}")
    (folder / "deep.yaml").write_text("model: " + "[" * 5000 + "]" * 5000)
    (folder / "empty.yaml").write_text("data:\n  source:\n")
    nested = [1]
    for _ in range(12):
        nested = [nested] * 9
    torch.save({"certlight": {"format": 1, "config": {"model": nested}}}, folder / "aliases.ckpt")
    commands = json.dumps({name: argv for name, (argv, _) in REFUSED.items()} | TAKEN)
    env = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[3]),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, commands], cwd=folder, env=env, capture_output=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_what_is_past_a_limit_gets_one_line_and_large_data_is_taken(under_a_cap):
    for name, (_, cause) in REFUSED.items():
        status, errors = under_a_cap[name]
        assert (status, errors.count("\n"), cause in errors) == (2, 1, True), (name, errors)
    for name in TAKEN:
        assert under_a_cap[name][0] == 0, under_a_cap[name]


@pytest.fixture
def pictures(tmp_path):
    for number in range(60):
        (folder := tmp_path / "pictures" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((4, 4), 200 * (number % 2) + number // 2, np.uint8)).save(folder / f"{number}.png")
    return "pictures"


def test_only_the_chosen_images_are_decoded(cli, pictures, hard, monkeypatch):
    from certlight.datamodules import folders

    decoded, decode = set(), folders._read_image
    monkeypatch.setattr(folders, "_read_image", lambda file, alpha: decoded.add(file) or decode(file, alpha))
    cli(*certify(hard[1], pictures, "--classes", *"abc", "--samples", 3, "--method", "ibp"))
    assert 3 <= len(decoded) <= 4  # and the first, for its size


def test_data_that_does_not_fit_in_memory_gives_the_same_weights_and_rows(cli, pictures, rows, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Lightning leaves its seed there
    for name in ("kept", "streamed"):
        options = ["--trainer.max_epochs", 2, "--trainer.callbacks", "[]", "--trainer.default_root_dir", name]
        cli("fit", "--data", pictures, "--data.batch_size", 8, "--model.network", "certlight.MLP", *options)
        cli("certify", f"{name}/default/version_0/checkpoints/last.ckpt", "--eps", 0.01, "--out", f"{name}/out")
        monkeypatch.setattr(lazy, "IN_MEMORY", 0)
        monkeypatch.setattr(lazy, "BLOCK", 64)
    summaries = [json.loads(Path(name, "out/summary.json").read_text()) for name in ("kept", "streamed")]
    for part in ("model", "data"):
        assert summaries[0][part]["sha256"] == summaries[1][part]["sha256"]
    kept, streamed = ([row["verdict"] for row in rows(f"{name}/out/exact.jsonl")] for name in ("kept", "streamed"))
    assert kept == streamed != []


def test_a_sample_whose_solver_died_is_tried_again_by_the_same_command(cli, hard, rows, monkeypatch):
    from certlight.certify.results.records import SOLVER_DIED
    from certlight.certify.solvers.pool import Pool
    from certlight.certify.solvers.program import Solution

    with monkeypatch.context() as patch:
        patch.setattr(Pool, "solve", lambda *_: Solution(failure=SOLVER_DIED))
        assert SOLVER_DIED in cli(*hard, "--samples", 8, "--out", "out").out
    cli(*hard, "--samples", 8, "--out", "out")
    assert "unknown" not in {row["verdict"] for row in rows("out/exact.jsonl")}


def test_verify_keeps_no_earlier_answer_after_an_error(cli, linear):
    Path("answer").write_text("unsat\n")
    Path("broken.vnnlib").write_text("(assert")
    cli("verify", linear.model, "broken.vnnlib", "--out", "answer", status=2)
    assert not Path("answer").exists() or "unsat" not in Path("answer").read_text()
