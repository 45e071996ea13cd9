"""`certify --devices 2` against one process with one solver worker, on a set that keeps the MILP busy.

python -m benchmarks.devices
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from certlight.certify.results.folder import read_records

SCRIPT = Path(__file__).parents[1] / "train.py"
WIDTHS = (16, 24, 24, 3)


def make_inputs(folder: Path, samples: int) -> None:
    """A seeded random ReLU network, and random images labelled by it."""
    rng = np.random.default_rng(0)
    layers = [(rng.normal(size=(n, m)) / m**0.5, rng.normal(size=n) / 10) for m, n in pairwise(WIDTHS)]
    layers[0] = (layers[0][0], -0.5 * layers[0][0].sum(1))  # centred, so that many ReLUs are unstable
    x = rng.uniform(0, 1, (samples, 4, 4)).astype(np.float32)
    z, nodes, weights = x.reshape(samples, -1), [], []
    for k, (weight, bias) in enumerate(layers):
        logits = z @ weight.T + bias
        z = logits.clip(0)
        weights += [numpy_helper.from_array(np.float32(a), f"{n}{k}") for n, a in (("w", weight), ("b", bias))]
        nodes.append(helper.make_node("Gemm", [f"z{k}", f"w{k}", f"b{k}"], [f"p{k}"], transB=1))
        nodes.append(helper.make_node("Relu", [f"p{k}"], [f"z{k + 1}"]))
    first = helper.make_tensor_value_info("z0", onnx.TensorProto.FLOAT, [1, WIDTHS[0]])
    last = helper.make_tensor_value_info(nodes[-2].output[0], onnx.TensorProto.FLOAT, [1, WIDTHS[-1]])
    graph = helper.make_graph(nodes[:-1], "mlp", [first], [last], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "net.onnx")
    np.savez(folder / "data.npz", x=x, y=logits.argmax(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--samples", type=int, default=1200)
    parser.add_argument("--eps", default="0.1")
    args = parser.parse_args()
    command = [sys.executable, SCRIPT, "certify", "net.onnx", "--data", "data.npz", "--eps", args.eps]
    command += ["--attack", "false", "--search", "milp", "--workers", "1"]
    on_the_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    seconds, verdicts = [], []
    print("| Processes | Samples | Settled by the MILP | Seconds, whole command | Speed-up |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as name:
        make_inputs(folder := Path(name), args.samples)
        for run, devices in enumerate((1, args.devices)):
            began = time.perf_counter()
            options = ["--devices", str(devices), "--out", str(run)]
            subprocess.run([*command, *options], cwd=folder, env=on_the_cpu, stdout=subprocess.DEVNULL, check=True)
            seconds.append(time.perf_counter() - began)
            records = read_records(folder / str(run) / "exact.jsonl")
            verdicts.append([record.verdict for record in records])
            solved = sum(record.decided_by == "milp" for record in records)
            print(f"| {devices} | {len(records)} | {solved} | {seconds[-1]:.1f} | {seconds[0] / seconds[-1]:.2f}× |")
    if verdicts[0] != verdicts[1]:
        sys.exit("the verdicts differ")


if __name__ == "__main__":
    main()
