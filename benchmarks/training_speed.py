"""Images a second in a whole training step, against auto_LiRPA or against another checkout of certlight.

By default this times IBP and MTL-IBP against auto_LiRPA, which must be importable. Its steps are those of Shi et al.
and De Palma et al.: a pass that gives batch norm its statistics, and then `compute_bounds` with the margins folded into
the last layer. With --beside, it times the step of each recipe that both checkouts have, on random inputs.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import certlight
from benchmarks.reference import print_header, print_row
from certlight.train import classes, recipes
from certlight.train.step import Step

EPS, ALPHA, BATCH = 0.1, 0.1, 128
NETWORKS = {
    "small CNN": lambda: certlight.CNN(),
    "five layers with batch norm": lambda: certlight.CNN([32, 64, 64], [4, 4, 3], [2, 2, 1], [256], batch_norm=True),
}


def ours(network: nn.Module, objective: certlight.Objective, x: Tensor, y: Tensor) -> Callable[[], Tensor]:
    return lambda: objective.loss(Step(network, x, y, epoch=1e9))


def theirs(network: nn.Module, with_attack: bool, x: Tensor, y: Tensor) -> tuple[nn.Module, Callable[[], Tensor]]:
    from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm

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


def against_auto_lirpa(rounds: int) -> None:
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


def recipe_step(name: str, largest_batch: int, compile: bool) -> Callable[[float], None]:
    """One step of a shipped recipe, at a share of its epochs."""
    recipe = recipes.read(recipes.find(name))
    model = recipe["model"]
    shape = [12] if name == "table" else [3, 32, 32] if "cifar" in name else [1, 28, 28]
    torch.manual_seed(0)
    arguments = model["network"].get("init_args", {}) | {"shape": shape}
    network = classes.build(model["network"] | {"init_args": arguments})
    terms = [classes.build(spec) for spec in (model["objective"], *model.get("regularizers", ()))]
    for term in terms:
        term.initialise(network)
    optimizer = torch.optim.Adam(network.parameters(), 1e-5)
    size = min(recipe.get("data", {}).get("batch_size", BATCH), largest_batch)
    x, y = torch.rand(size, *shape), torch.randint(10, (size,))

    def losses(step: Step) -> list[Tensor | None]:
        return [term.loss(step) for term in terms]

    if compile:
        from certlight.train.compiled import CompiledLosses

        losses = CompiledLosses(terms, "default")

    def run(share: float) -> None:
        optimizer.zero_grad()
        each = zip(terms, losses(Step(network, x, y, share * recipe["trainer"]["max_epochs"])), strict=True)
        sum(term.weight * loss for term, loss in each if loss is not None).backward()
        optimizer.step()

    return run


def serve(largest_batch: int, compile: bool) -> None:
    """For each line of a recipe's name and a share of its epochs, print the processor's seconds for one step."""
    steps: dict[str, Callable[[float], None]] = {}
    for line in sys.stdin:
        name, share = line.split()
        if name not in steps:
            steps = {name: recipe_step(name, largest_batch, compile)}
            steps[name](float(share))
        began = time.process_time()
        steps[name](float(share))
        print(time.process_time() - began, flush=True)


def beside(args: argparse.Namespace) -> None:
    """Each checkout runs this file in a process of its own. They take turns, at evenly spread points of a run."""
    checkouts = Path(__file__).parents[1], args.beside
    command = [sys.executable, __file__, "--serve", "--largest_batch", str(args.largest_batch)]
    workers = [
        subprocess.Popen(
            command + ["--compile"] * (args.compile and i == 0),
            env=os.environ | {"PYTHONPATH": str(checkout)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for i, checkout in enumerate(checkouts)
    ]

    def seconds(worker: subprocess.Popen[str], name: str, share: float) -> float:
        print(name, share, file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    shared = set.intersection(*({file.stem for file in (each / "configs").glob("*.yaml")} for each in checkouts))
    print_header("Recipe", "Here, ms", "Beside, ms", "Speed-up")
    for name in args.recipes or sorted(shared):
        turns = [[seconds(each, name, (i + 0.5) / args.rounds) for each in workers] for i in range(args.rounds)]
        here, there = (1000 * statistics.median(own) for own in zip(*turns, strict=True))
        ratio = statistics.median(slow / fast for fast, slow in turns)
        print_row([name, f"{here:.1f}", f"{there:.1f}", f"{ratio:.2f}×"])
    for worker in workers:
        worker.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--beside", type=Path, help="another checkout, or this one")
    parser.add_argument("--recipes", nargs="+", help="with --beside; by default all")
    parser.add_argument("--largest_batch", type=int, default=512, help="with --beside")
    parser.add_argument("--compile", action="store_true", help="with --beside: compile this checkout's step")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(args.largest_batch, args.compile)
    elif args.beside:
        beside(args)
    else:
        against_auto_lirpa(args.rounds)


if __name__ == "__main__":
    main()
