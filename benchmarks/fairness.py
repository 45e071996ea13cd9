"""The shares of a domain on which a protected input leaves the class alone, beside FairQuant (Kim et al. 2025).

python -m benchmarks.fairness --files FairQuant-Artifact --peer FairQuant-Artifact/FairQuant

The peer's folder holds its program `network_test`, built with its TIMEOUT set to that of this benchmark. The exit
status is 1 if the two contradict each other, or if random points of the domain contradict certlight.
"""

import argparse
import re
import subprocess
import sys
from math import sqrt
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

import certlight
from benchmarks.equivalence import network_of, rows_of
from benchmarks.reference import print_header, print_row

# By the networks' prefix: their folder, and the input that FairQuant's paper protects. It has two values.
FAMILIES = {"AC": ("adult", 8), "BM": ("bank", 0), "GC": ("german", 11)}
POINTS = 200_000
PRINTED = 0.00005  # what the peer's two decimals of a percentage may have rounded


def theirs(peer: Path, file: Path, protected: int) -> tuple[float, float, float]:
    """Its proved share, its refuted share, and its seconds."""
    with TemporaryDirectory() as scratch:
        Path(scratch, "res").mkdir()  # where it writes
        command = [(peer / "network_test").resolve(), file.resolve(), str(protected)]
        text = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=True).stdout
    seconds, proved, refuted = re.findall(r"([\d.]+) sec.*cer_rate: ([\d.]+)%, fal_rate: ([\d.]+)%", text, re.S)[0]
    return float(proved) / 100, float(refuted) / 100, float(seconds)


def sampled(model: nn.Module, domain: certlight.Box, protected: int) -> float:
    """The share of random points at which both values give one class."""
    draws = torch.rand(POINTS, domain.lower.shape[1], dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x = (domain.lower + draws * (domain.upper - domain.lower + 1)).floor().float()
    first, second = (
        model(x.index_fill(1, torch.tensor(protected), float(end[0, protected]))) > 0 for end in domain.box
    )
    return float((first == second).double().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=Path, required=True, help="a copy of briankim113/FairQuant-Artifact")
    parser.add_argument("--peer", type=Path, metavar="FOLDER")
    parser.add_argument("--networks", nargs="+", metavar="NAME", help="such as AC-1 [all of Adult, Bank and German]")
    parser.add_argument("--timeout", type=float, default=60.0)
    args = parser.parse_args()
    files = {file.stem: file for name, _ in FAMILIES.values() for file in args.files.glob(f"models/{name}/*.nnet")}
    contradicted = False
    print_header("Network", "Proved", "Refuted", "Open", "Seconds", "Fair at random points", "Peer's open", "Seconds")
    for name in args.networks or sorted(files):
        model, (lower, upper) = network_of(files[name]), rows_of(files[name])[3:5]
        protected = FAMILIES[name[:2]][1]
        domain = certlight.Box(lower[None], upper[None], whole=range(len(lower)))
        ours = certlight.everywhere(model, domain, certlight.Unaffected([protected]), threshold=0, timeout=args.timeout)
        fair = sampled(model, domain, protected)
        chance = 5 * sqrt((fair * (1 - fair) + 5 / POINTS) / POINTS)  # five standard deviations
        contradicted |= ours.proved > fair + chance or ours.refuted > 1 - fair + chance
        cells = [name, *re.findall(r"[\d.]+%", str(ours)), f"{ours.seconds:.0f}", f"{fair:.2%}"]
        if args.peer:
            proved, refuted, seconds = theirs(args.peer, files[name], protected)
            contradicted |= max(ours.proved + refuted, ours.refuted + proved) > 1 + PRINTED
            cells += [f"{1 - proved - refuted:.2%}", f"{seconds:.0f}"]
        print_row(cells)
    sys.exit("the shares contradict each other" if contradicted else None)


if __name__ == "__main__":
    main()
