"""Images a second in a whole training step with IBP and MTL-IBP, against auto_LiRPA on the same network.

auto_LiRPA must be importable. Its steps are those of Shi et al. and De Palma et al.: a pass that gives batch norm its
statistics, and then `compute_bounds` with the margins folded into the last layer.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from copy import deepcopy

import torch
import torch.nn.functional as F
from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm
from torch import Tensor, nn

import certlight
from benchmarks.reference import print_header, print_row
from certlight.train.step import Step

EPS, ALPHA, BATCH = 0.1, 0.1, 128
NETWORKS = {
    "small CNN": lambda: certlight.CNN(),
    "five layers with batch norm": lambda: certlight.CNN([32, 64, 64], [4, 4, 3], [2, 2, 1], [256], batch_norm=True),
}


def ours(network: nn.Module, objective: certlight.Objective, x: Tensor, y: Tensor) -> Callable[[], Tensor]:
    return lambda: objective.loss(Step(network, x, y, epoch=1e9))


def theirs(network: nn.Module, with_attack: bool, x: Tensor, y: Tensor) -> tuple[nn.Module, Callable[[], Tensor]]:
    model = BoundedModule(deepcopy(network).to(memory_format=torch.contiguous_format), x)
    model.train()
    has_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules())
    lower, upper, eye = (x - EPS).clamp(min=0), (x + EPS).clamp(max=1), torch.eye(10)
    rows = (eye[y][:, None] - eye)[eye[y] == 0].view(len(y), 9, 10)

    def attack() -> Tensor:
        start = torch.lerp(lower, upper, torch.rand_like(x)).requires_grad_()
        model.eval()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(start), y), start)
        model.train()
        return (start.detach() + 2.5 * EPS * gradient.sign()).clamp(lower, upper)

    def loss() -> Tensor:
        box = BoundedTensor(attack() if with_attack else x, PerturbationLpNorm(eps=EPS, x_L=lower, x_U=upper))
        logits = model(box) if with_attack or has_norm else None
        margins, _ = model.compute_bounds((box,) if logits is None else None, C=rows, method="IBP", bound_upper=False)
        verified = F.cross_entropy(F.pad(-margins, (1, 0)), torch.zeros_like(y))
        return torch.lerp(F.cross_entropy(logits, y), verified, ALPHA) if with_attack else verified

    return model, loss


def rates(steps: list[tuple[nn.Module, Callable[[], Tensor]]], rounds: int) -> list[float]:
    """They take turns, so that a change in the machine's load falls on all."""
    optimizers = [torch.optim.Adam(model.parameters(), 1e-5) for model, _ in steps]
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds):
        for (_, loss), optimizer, own in zip(steps, optimizers, times, strict=True):
            began = time.perf_counter()
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            own.append(time.perf_counter() - began)
    return [BATCH / statistics.median(own[2:]) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)
    x, y = torch.rand(BATCH, 1, 28, 28), torch.randint(10, (BATCH,))
    print_header("Network", "Loss", "certlight", "auto_LiRPA", "Ratio")
    for name, build in NETWORKS.items():
        objectives = {"IBP": certlight.IBP(EPS), "MTL-IBP": certlight.MTLIBP(EPS, ALPHA)}
        if "norm" in name:
            objectives["IBP, `norm_samples: 48`"] = certlight.IBP(EPS, norm_samples=48)
        for loss_name, objective in objectives.items():
            objective.initialise(network := build())
            own, peer = (network, ours(network, objective, x, y)), theirs(network, loss_name == "MTL-IBP", x, y)
            if loss_name == "IBP":
                torch.testing.assert_close(own[1](), peer[1](), rtol=1e-3, atol=0)
            fast, slow = rates([own, peer], rounds)
            print_row([name, loss_name, f"{fast:,.0f}", f"{slow:,.0f}", f"{fast / slow:.2f}×"])


if __name__ == "__main__":
    main()
