"""The CUDA tests, and then benchmarks of the GPU against this machine's CPU, within ten minutes. Needs no data.

python -m benchmarks.gpu

Each part runs in a process of its own, with a time limit, so that one that fails or hangs costs no other.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch

import certlight
from benchmarks.reference import print_header, print_row

# Seconds, and the arguments of python. The seconds add up to under ten minutes.
PARTS = {
    "tests": (240, "-m pytest -q -m gpu"),
    "speed": (170, "-m benchmarks.gpu --speed --device {device}"),
    "smoothing": (100, "-m benchmarks.smoothing_speed --n 10000 --device {device}"),
    "limits": (70, "-m benchmarks.limits cnn7-budget resnet110-timeout resnet20-224 --device {device}"),
}


def train(network: torch.nn.Module, x: torch.Tensor) -> str:
    loss, optimizer = certlight.IBP(eps=0.1), torch.optim.Adam(network.train().parameters())
    for _ in range(5):
        optimizer.zero_grad()
        (value := loss(network, x, torch.arange(len(x), device=x.device) % 10)).backward()
        optimizer.step()
    return f"loss {float(value.detach()):.3g}"


def verify(network: torch.nn.Module, x: torch.Tensor, **options: object) -> str:
    with certlight.Verifier(attack=False, **options) as verifier:
        return f"{sum(record.verdict == 'certified' for record in verifier(network, x))} certified"


JOBS = {
    "5 steps of IBP on CNN7": ("CNN7", 128, train),
    "CROWN on the small CNN": ("CNN", 256, lambda *given: verify(*given, eps=0.002, method="crown")),
    "Branching on the small CNN": ("CNN", 16, lambda *given: verify(*given, eps=0.01, search="branching", timeout=1)),
}


def speed(device: str) -> None:
    print_header("Job", "CPU (s)", f"{device} (s)", "Speed-up", "CPU's result", f"{device}'s result")
    for name, (kind, samples, job) in JOBS.items():
        seconds, results = [], []
        for place in ("cpu", device):
            for count in (2, samples):  # the first warms up
                torch.manual_seed(0)
                network = getattr(certlight, kind)(shape=[1, 28, 28], classes=10).to(place)
                x, began = torch.rand(count, 1, 28, 28).to(place), time.perf_counter()
                result = job(network, x)
            seconds.append(time.perf_counter() - began)
            results.append(result)
        print_row([name, *(f"{each:.2f}" for each in seconds), f"{seconds[0] / seconds[1]:.1f}×", *results])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", help="cpu tries the command itself out")
    parser.add_argument("--speed", action="store_true", help="only the comparison with the CPU")
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        sys.exit("there is no GPU that torch can use")
    if args.speed:
        return speed(args.device)
    print("On", "the CPU" if args.device == "cpu" else torch.cuda.get_device_name(), "with torch", torch.__version__)
    failed = []
    for name, (seconds, arguments) in PARTS.items():
        print(f"\n## {name}\n", flush=True)
        command = [sys.executable, *arguments.format(device=args.device).split()]
        try:
            subprocess.run(command, cwd=Path(__file__).parents[1], timeout=seconds, check=True)
        except subprocess.SubprocessError as error:
            failed.append(f"{name}: {error}")
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
