"""Draws a second: certlight, the textbook loop and the forward pass alone, in float32 and at the same n.

python -m benchmarks.smoothing_speed [mlp] [cnn] [lenet]
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from certlight import Smoothing

SIGMA, N0, BATCH = 0.5, 100, 1000


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def cnn() -> nn.Module:
    features = nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10))


def lenet() -> nn.Module:
    features = nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10))


NETWORKS = {"mlp": (mlp, 1000), "cnn": (cnn, 25), "lenet": (lenet, 7)}  # and how many images certlight gets


def textbook(network: nn.Module, image: Tensor, n: int) -> None:
    """Cohen et al.'s loop, with its count in Python replaced by a faster one."""
    for draws in (N0, n):
        counts = np.zeros(10, dtype=int)
        for start in range(0, draws, BATCH):
            batch = image.repeat(min(BATCH, draws - start), 1, 1, 1)
            votes = network(batch + torch.randn_like(batch) * SIGMA).argmax(1)
            counts += np.bincount(votes.cpu().numpy(), minlength=10)


def forward_alone(network: nn.Module, batch: Tensor, n: int) -> None:
    for _ in range(n // BATCH):
        logits = network(batch)
    logits.cpu()


def rate(draws: int, work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return draws / (time.perf_counter() - began)


@torch.no_grad()
def row(name: str, n: int, device: str) -> str:
    build, images = NETWORKS[name]
    network = build().to(device).eval()  # weights and pixels do not bear on the time
    x, y = torch.rand(BATCH, 1, 28, 28, device=device), torch.zeros(images, dtype=torch.long)
    textbook(network, x[0], 3 * BATCH)  # warms up the allocator and the kernels
    reference = rate(N0 + n, lambda: textbook(network, x[0], n))
    alone = rate(n // BATCH * BATCH, lambda: forward_alone(network, x, n))
    ours = rate(images * (N0 + n), lambda: Smoothing(SIGMA, n0=N0, n=n)(network, x[:images], y))
    return f"| {name} | {images} | {reference:,.0f} | {alone:,.0f} | {ours:,.0f} | {ours / reference:.1f}× |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS))
    parser.add_argument("--n", type=int, default=100_000)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"n = {args.n}, {args.device}, {torch.get_num_threads()} threads\n")
    print("| Network | Images | Textbook loop | Forward pass alone | certlight | Speed-up |\n" + "|---" * 6 + "|")
    for name in args.networks:
        print(row(name, args.n, args.device), flush=True)
