"""Peak memory of `certify --samples 10`, on some data and on ten times as much.

python -m benchmarks.data_memory
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.reference import print_header, print_row

SCRIPT = Path(__file__).parents[1] / "train.py"
SIDE = 224
NETWORK = f"""
from torch import nn

def net():
    return nn.Sequential(nn.AvgPool2d(16), nn.Flatten(), nn.Linear(3 * {SIDE // 16}**2, 2))
"""


def write_array(path: Path, count: int) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("x.npy", "w", force_zip64=True) as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (count, 3, SIDE, SIDE)}
            np.lib.format.write_array_header_1_0(file, header)
            for i in range(count):
                file.write(bytes([i % 256]) * 3 * SIDE**2)
        with archive.open("y.npy", "w") as file:
            np.save(file, np.arange(count) % 2)


def write_folder(path: Path, count: int) -> None:
    for i in range(count):
        (path / str(i % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (SIDE, SIDE), (i % 256, 0, 255)).save(path / f"{i % 2}/{i}.png")


def certify(folder: Path, data: Path) -> tuple[float, float]:
    """Its seconds, and its peak memory in MB."""
    command = [sys.executable, SCRIPT, "certify", "weights.pt", "--network", "tiny.net", "--data", data]
    command += ["--samples", "10", "--eps", "0.001", "--method", "ibp"]
    began, process = time.perf_counter(), subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("certify failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1024  # Linux counts in KiB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=700)
    args = parser.parse_args()
    print_header("Data", "Images", "Seconds", "Peak memory (MB)", "Against the smaller")
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("tiny.py").write_text(NETWORK)
        torch.save(
            {"2.weight": torch.ones(2, 3 * (SIDE // 16) ** 2), "2.bias": torch.arange(2.0)}, folder / "weights.pt"
        )
        for kind, suffix, write in (("`.npz`", ".npz", write_array), ("Image folder", "", write_folder)):
            peaks = []
            for count in (args.images, 10 * args.images):
                write(data := folder / f"data{count}{suffix}", count)
                seconds, peak = certify(folder, data)
                peaks.append(peak)
                print_row([kind, count, f"{seconds:.1f}", f"{peak:.0f}", f"{peak / peaks[0]:.2f}×"])


if __name__ == "__main__":
    main()
