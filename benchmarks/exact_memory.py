"""Peak memory of `certify --method crown` on resnet_4b, for some seeded random images and for ten times as many.

python -m benchmarks.exact_memory
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.exact_speed import SCRIPT
from benchmarks.reference import parser, print_header, print_row
from certlight import load_onnx


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--samples", type=int, default=10)
    options.add_argument("--eps", default="0.003")
    args = options.parse_args()
    onnx = args.data / "vnncomp2021/cifar10_resnet/onnx/resnet_4b.onnx"
    x = torch.rand(10 * args.samples, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    print_header("Samples", "Peak memory (MB)")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(data := Path(folder) / "data.npz", x=x, y=load_onnx(onnx)(x).argmax(1))
        for count in (args.samples, len(x)):
            command = [sys.executable, SCRIPT, "certify", onnx, "--data", data, "--method", "crown", "--eps", args.eps]
            command += ["--indices", f"0:{count}", "--out", f"{folder}/{count}"]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
            if status:
                sys.exit("certify failed")
            print_row([count, usage.ru_maxrss // 1024])  # Linux counts in KiB


if __name__ == "__main__":
    main()
