"""Exact arithmetic beside the exact cascade, on MLPs of 16 hidden units over MNIST at several resolutions.

python -m benchmarks.smt_cost
"""

import argparse
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.datasets import MNIST

from benchmarks.reference import print_header, print_row
from certlight import Verifier


def trained(x: Tensor, y: Tensor) -> nn.Module:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 16), nn.ReLU(), nn.Linear(16, 10))
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(200):
        optimizer.zero_grad()
        F.cross_entropy(network(x), y).backward()
        optimizer.step()
    return network.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data_dir", default="data", help="where MNIST lies, or is downloaded to")
    parser.add_argument("--count", type=int, default=10)
    args = parser.parse_args()
    data = MNIST(args.data_dir, train=False, download=True)
    print_header("Inputs", "Method", "Unknown", "Seconds an image")
    for side in (4, 7, 28):
        x, y = F.adaptive_avg_pool2d(data.data[:, None] / 255, side), data.targets
        network = trained(x[1000:], y[1000:])
        for method in ("exact", "smt"):
            began = time.perf_counter()
            with Verifier(0.003, method=method, timeout=5) as verifier:
                records = verifier(network, x[: args.count], y[: args.count])
            seconds, unknown = time.perf_counter() - began, sum(record.verdict == "unknown" for record in records)
            print_row([side**2, method, unknown, f"{seconds / args.count:.2g}"])


if __name__ == "__main__":
    main()
