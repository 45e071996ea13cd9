"""What proofs cost: certifying with and without them, and checking them.

    python -m benchmarks.proofs                           # WK17a, through the command line
    python -m benchmarks.proofs --vnncomp --timeout 5     # every set that has a verdicts.csv

Queries are answered and checked in this process, so that start-up hides nothing. One that is refused or runs out of
time has no answer to check. The exit status is 1 if any verdict or answer is not confirmed.
"""

import argparse
import csv
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import monotonic

import certlight
from benchmarks import reference
from certlight.certify.results.answers import AnswerFolder
from certlight.certify.results.folder import proof_path, read_records
from certlight.certify.search.queries import answer_query
from certlight.certify.specs.vnnlib import read_query

TRAIN = Path(__file__).parents[1] / "train.py"
COLUMNS = ("Without proofs, s", "With", "Ratio", "Check, s", "Ratio", "Median proof, kB", "Largest")


def costs(plain: float, proving: float, checking: float, sizes: list[int]) -> list[str]:
    times = f"{plain:.1f}", f"{proving:.1f}", f"{proving / plain:.2f}", f"{checking:.1f}", f"{checking / plain:.2f}"
    return [*times, *(f"{size / 1000:,.1f}" for size in (median(sizes or [0]), max(sizes, default=0)))]


def command(*words: object) -> tuple[float, int]:
    started = monotonic()
    status = subprocess.run([sys.executable, TRAIN, *map(str, words)], stdout=sys.stderr).returncode
    return monotonic() - started, status


def wk17a(args: argparse.Namespace, scratch: Path) -> bool:
    certify = ["certify", args.data / reference.NETWORKS["WK17a"], "--data", "mnist", "--data_dir", args.data_dir]
    certify += ["--eps", 0.1, "--indices", f"0:{args.samples}", "--out"]
    plain, _ = command(*certify, scratch / "plain")
    proving, _ = command(*certify, out := scratch / "out", "--proofs")
    checking, status = command("check", out)
    certified = [record.index for record in read_records(out / "exact.jsonl") if record.verdict == "certified"]
    sizes = [proof_path(out, "exact", index).stat().st_size for index in certified]
    reference.print_header("Samples", "Certified", *COLUMNS)
    reference.print_row([args.samples, len(certified), *costs(plain, proving, checking, sizes)])
    return status == 0


def answered(network: Path, query: Path, timeout: float, out: Path | None) -> tuple[str, float]:
    started = monotonic()
    folder = out and AnswerFolder(out, network, query)
    answer = answer_query(certlight.load_onnx(network), read_query(query), deadline=started + timeout, proofs=folder)
    if folder:
        folder.finish(answer.verdict, answer.x)
    return answer.verdict, monotonic() - started


def one_set(folder: Path, args: argparse.Namespace, out: Path) -> tuple[Counter[str], list[int]]:
    tally, sizes = Counter(), []
    for row in list(csv.DictReader((folder / "verdicts.csv").read_text().splitlines()))[:: args.every]:
        files = folder / row["onnx"], folder / row["vnnlib"]
        try:
            verdict, proving = answered(*files, args.timeout, out)
        except certlight.InputError:
            continue
        tally["instances"] += 1
        if verdict in ("sat", "unsat"):
            started, audit = monotonic(), certlight.check(out)
            seconds = {"checking": monotonic() - started, "proving": proving}
            seconds["plain"] = answered(*files, 2 * args.timeout, None)[1]
            tally.update(seconds | {"answers": 1, "hold": int(audit.holds)})
            sizes += [sum(path.stat().st_size for path in out.glob("proofs/*.gz"))] * (verdict == "unsat")
            print(*files, verdict, seconds, *audit.faults, audit.outcomes[0], file=sys.stderr, flush=True)
    return tally, sizes


def vnncomp(args: argparse.Namespace, scratch: Path) -> bool:
    reference.print_header("Set", "Instances", "Answers", "Confirmed", *COLUMNS)
    total, all_sizes = Counter(), []

    def show(name: str, tally: Counter[str], sizes: list[int]) -> None:
        counts = (tally[key] for key in ("instances", "answers", "hold"))
        reference.print_row([name, *counts, *costs(tally["plain"], tally["proving"], tally["checking"], sizes)])

    for path in sorted(args.data.glob("vnncomp*/*/verdicts.csv")):
        if not args.sets or path.parent.name in args.sets:
            tally, sizes = one_set(path.parent, args, scratch / "out")
            total, all_sizes = total + tally, all_sizes + sizes
            if tally["answers"]:
                show(f"{path.parent.name} {path.parents[1].name.removeprefix('vnncomp')}", tally, sizes)
    show("all", total, all_sizes)
    return total["hold"] == total["answers"]


def main() -> int:
    parser = reference.parser(__doc__)
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--vnncomp", action="store_true")
    parser.add_argument("--sets", nargs="+", help="by default all")
    parser.add_argument("--every", type=int, default=1, help="only every k-th instance of a set")
    parser.add_argument("--timeout", type=float, default=5.0, help="seconds an instance")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        return int(not (vnncomp if args.vnncomp else wk17a)(args, Path(scratch)))


if __name__ == "__main__":
    sys.exit(main())
