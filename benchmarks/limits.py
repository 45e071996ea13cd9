"""How long `Verifier` really takes on large networks, against its limit, and how much memory it adds.

python -m benchmarks.limits [NAME ...]

The weights are random, so at 2/255 no bound settles a sample, and each takes all the time that it is given.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import certlight
from benchmarks.reference import print_header, print_row

# A network's class and arguments, the samples, and the verifier's options.
CASES = {
    "cnn7-budget": ("CNN7", {"shape": [3, 32, 32]}, 100, {"budget": 2}),
    "cnn7-timeout": ("CNN7", {"shape": [3, 32, 32]}, 1, {"timeout": 2}),
    "cnn7-long": ("CNN7", {"shape": [3, 32, 32]}, 1, {"timeout": 20, "attack": False}),
    "resnet110-budget": ("ResNet", {"shape": [3, 32, 32], "depth": 110}, 100, {"budget": 2}),
    "resnet110-timeout": ("ResNet", {"shape": [3, 32, 32], "depth": 110}, 1, {"timeout": 2}),
    "resnet110-long": ("ResNet", {"shape": [3, 32, 32], "depth": 110}, 1, {"timeout": 20, "attack": False}),
    "resnet20-224": ("ResNet", {"shape": [3, 224, 224]}, 1, {"timeout": 2}),
    "resnet20-224-long": ("ResNet", {"shape": [3, 224, 224]}, 1, {"timeout": 20, "attack": False}),
}


def peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024  # Linux counts in KiB


def measure(name: str, device: str) -> list[object]:
    kind, arguments, samples, options = CASES[name]
    torch.manual_seed(0)
    network = getattr(certlight, kind)(classes=10, **arguments).eval().to(device)
    x = torch.rand(samples, *arguments["shape"])
    with certlight.Verifier(arithmetic="real", eps=2 / 255, **options) as verifier:
        network(x[:1].to(device))
        before, began = peak_megabytes(), time.perf_counter()
        records = verifier(network, x)
        seconds = time.perf_counter() - began
    limit = options.get("budget") or samples * options["timeout"]
    unknown = sum(record.verdict == "unknown" for record in records)
    return [
        name,
        samples,
        unknown,
        limit,
        f"{seconds:.1f}",
        f"{seconds / (1.2 * limit + 1):.2f}",
        peak_megabytes() - before,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print_header("Case", "Samples", "Unknown", "Limit (s)", "Taken (s)", "Of 1.2 × limit + 1 s", "Added memory (MB)")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for name in args.cases:
            print_row(fresh.submit(measure, name, args.device).result())


if __name__ == "__main__":
    main()
