"""A long run of the fuzzers in tests/certify: fuzzer.py draws networks, wrappings.py what lies around them,
questions.py properties, two runs, derivatives and least values, discrete.py whole numbers, categories and tokens, and
quantised.py quantised ONNX files.

python -m benchmarks.fuzz --cases 20000

An image that the model misclassifies, that ran out of time or that was refused does not count as a case. The exit
status is 1 if there is any fault.
"""

import argparse
import os
import sys
import time
import warnings
from collections import Counter
from contextlib import closing
from itertools import count, cycle

import torch

from benchmarks.reference import print_header, print_row
from certlight.certify.solvers.pool import Pool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=1000, help="of the first round")
    kinds = ["networks", "wrappings", "questions", "discrete", "quantised"]
    parser.add_argument("--only", choices=kinds, help="by default they take turns")
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before the fuzzers import ONNX Runtime
    from tests.certify import discrete, fuzzer, quantised, questions, wrappings

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    began, tally, faults = time.perf_counter(), Counter[tuple[str, str]](), Counter[str]()
    with closing(Pool(1)) as pool:
        fuzzers = {
            "networks": lambda seed: fuzzer.fuzz(seed, pool),
            "wrappings": wrappings.fuzz,
            "questions": questions.fuzz,
            "discrete": discrete.fuzz,
            "quantised": quantised.fuzz,
        }
        turns = cycle([fuzzers[args.only]] if args.only else fuzzers.values())
        for rounds, seed in enumerate(count(args.seed), 1):
            found, lines = next(turns)(seed)
            tally += found
            faults.update(line.partition(":")[0] for line in lines)
            cases = sum(
                number for key, number in tally.items() if not {"misclassified", "timeout", "refused"} & set(key)
            )
            for line in [*lines, *([f"{cases} cases in {rounds} rounds"] if rounds % 100 == 0 else [])]:
                print(line, file=sys.stderr, flush=True)
            if cases >= args.cases:
                break
    print_header("Verdict", "Stage or reason", "Images")
    for key, number in sorted(tally.items()):
        print_row([*key, number])
    print(f"{cases} cases in {rounds} rounds and {time.perf_counter() - began:.0f} s; faults: {dict(faults) or 'none'}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
