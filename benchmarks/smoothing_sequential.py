"""The sequential test against CERTIFY with n = 100,000, on MNIST. Trains an MLP under noise first.

python -m benchmarks.smoothing_sequential --data_dir data
"""

import argparse

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.datasets import MNIST

from benchmarks.smoothing_speed import mlp
from certlight import Smoothing
from certlight.certify.smoothing.noise import make_noise


def trained(x: Tensor, y: Tensor, sigma: float, epochs: int = 10) -> nn.Module:
    network, noise = mlp(), make_noise("gaussian", sigma)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(256):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(noise.perturb(x[batch] / 255)), y[batch]).backward()
            optimizer.step()
        schedule.step()
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", default="data")
    parser.add_argument("--sigma", type=float, default=0.25)
    parser.add_argument("--samples", type=int, default=3000)
    args = parser.parse_args()
    torch.manual_seed(0)
    train, test = (MNIST(args.data_dir, train=split, download=True) for split in (True, False))
    network = trained(train.data[:, None], train.targets, args.sigma)
    chosen = torch.randperm(len(test))[: args.samples]
    x, y = test.data[chosen, None], test.targets[chosen]

    fixed = Smoothing(args.sigma)(network, x, y)
    print(f"σ = {args.sigma}, {len(x)} test images\n")
    print("| Radius | Certified, n = 100,000 | Certified, sequential | Mean draws | Fewer draws |\n" + "|---" * 5 + "|")
    for multiple in (1, 2):
        radius = multiple * args.sigma
        sequential = Smoothing(args.sigma, radius=radius)(network, x, y)
        before, after = (np.mean([r.certified_at(radius) for r in records]) for records in (fixed, sequential))
        draws = np.mean([record.draws for record in sequential])  # with the selection's
        print(f"| {multiple}σ | {before:.2%} | {after:.2%} | {draws:,.0f} | {100_000 / draws:.0f}× |")


if __name__ == "__main__":
    main()
