"""VNN-COMP 2021: answers within a time limit, against the published verdicts.

    python benchmarks/vnncomp.py --sets mnistfc --network 256x2 --timeout 30

Each instance is one process, timed whole; an answer after the limit counts as none. Results are appended to `--out`,
and a second run takes up where the first stopped. The exit status is 1 if certlight gave a wrong answer or failed.
"""

import argparse
import csv
import gzip
import json
import operator
import os
import re
import shlex
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import onnxruntime
import sexpdata

SETS = ("acasxu", "cifar10_resnet", "mnistfc", "oval21", "verivital")
VERDICTS = ("sat", "unsat", "unknown", "timeout")
KEY = ("tool", "command", "set", "onnx", "vnnlib", "timeout", "one_core")
COMPARISONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt}
TRAIN = Path(__file__).parents[1] / "train.py"

Row = dict[str, Any]


def instances(args: argparse.Namespace) -> list[Row]:
    chosen = []
    for name in args.sets:
        with (args.data / name / "verdicts.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if args.network in row["onnx"] and args.query in row["vnnlib"]]
        for row in rows[:: args.every]:
            agree, disagree = int(row["n_agree"] or 0), int(row["n_disagree"] or 0)
            truth = row["verdict"] if row["verdict"] in ("sat", "unsat") and agree >= 2 and agree > disagree else None
            chosen.append({"set": name, "onnx": row["onnx"], "vnnlib": row["vnnlib"], "truth": truth})
    return chosen


def replays(network: Path, query: Path, answer: str) -> bool:
    """Whether the answer's input satisfies the query under ONNX Runtime. This shares no code with the verifier."""
    values = {name: float(value) for name, value in re.findall(r"\((X_\d+) (\S+?)\)", answer)}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(network, options)
    (given,) = session.get_inputs()
    x = np.array([values[f"X_{i}"] for i in range(len(values))], dtype=np.float32)
    (y,) = session.run(None, {given.name: x.reshape([n if isinstance(n, int) else 1 for n in given.shape])})
    values |= {f"Y_{i}": float(value) for i, value in enumerate(y.flat)}

    def value(term: Any) -> Any:
        if not isinstance(term, list):
            return values.get(str(term), term)
        name, operands = str(term[0]), [value(operand) for operand in term[1:]]
        return all(operands) if name == "and" else any(operands) if name == "or" else COMPARISONS[name](*operands)

    with (gzip.open if query.suffix == ".gz" else open)(query, "rt") as file:
        return all(value(command[1]) for command in sexpdata.parse(file.read()) if str(command[0]) == "assert")


def run(row: Row, data: Path) -> Row:
    network, query, own = data / row["set"] / row["onnx"], data / row["set"] / row["vnnlib"], row["tool"] == "certlight"
    words = shlex.split(row["command"])
    if own:
        words = [sys.executable, str(TRAIN), "verify", "{onnx}", "{vnnlib}", "--timeout", "{timeout}", *words]
        words += ["--workers", "1"] * row["one_core"]
    command = [word.format(onnx=network, vnnlib=query, timeout=f"{row['timeout']:g}") for word in words]
    env, started = os.environ | ({"OMP_NUM_THREADS": "1"} if row["one_core"] else {}), monotonic()
    pipes: Row = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=row["timeout"] + 5)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            out, err = "timeout", "killed"
    seconds = monotonic() - started
    verdict = (out.strip().splitlines() or [""])[0 if own else -1].strip()
    result = {"verdict": verdict if verdict in VERDICTS else "error", "seconds": round(seconds, 2)}
    if own and verdict == "sat":
        result["replays"] = replays(network, query, out)
    if result["verdict"] in ("unknown", "error") or err == "killed":
        result["note"] = (err.strip().splitlines() or [""])[-1]
    return {"format": 1} | row | result


def outcome(row: Row) -> str:
    verdict = row["verdict"]
    if verdict not in ("sat", "unsat"):
        return verdict
    # A counterexample that replays beats any vote.
    if not row.get("replays", row["truth"] in (None, verdict)):
        return "wrong"
    return verdict if row["seconds"] <= row["timeout"] else "timeout"


def print_counts(rows: list[Row]) -> None:
    columns = ("unsat", "sat", "timeout", "unknown", "error", "wrong")
    groups: dict[tuple[str, str, str], list[Row]] = {}
    for row in rows:
        network = "all" if row["set"] == "acasxu" else Path(row["onnx"]).stem
        for name in dict.fromkeys((network, "all")):
            groups.setdefault((row["set"], name, row["tool"]), []).append(row)
    print("| Set | Network | Tool | Instances | Answered |", " | ".join(columns), "| Seconds |")
    print("|---" * (len(columns) + 6) + "|")
    for key, group in sorted(groups.items()):
        counts = Counter(map(outcome, group))
        cells = (*key, len(group), counts["sat"] + counts["unsat"], *(counts[column] for column in columns))
        print("|", " | ".join(map(str, cells)), f"| {sum(row['seconds'] for row in group):.0f} |")
    for row in rows:
        if outcome(row) in ("wrong", "error") or (row.get("replays") and row["truth"] == "unsat"):
            print(f"{outcome(row)}: {json.dumps(row)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("CERTLIGHT_DATA"), help="holds vnncomp2021/, or is it"
    )
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--network", default="", help="only networks with this in their name")
    parser.add_argument("--query", default="", help="only queries with this in their name")
    parser.add_argument("--every", type=int, default=1, help="only every k-th instance of a set")
    parser.add_argument("--timeout", type=float, default=30.0, help="seconds an instance")
    parser.add_argument("--jobs", type=int, default=1, help="instances at a time; above 1, each gets one core")
    parser.add_argument("--options", default="", help="passed on to verify: --options='--solver highs'")
    parser.add_argument(
        "--peer", help="another verifier, that prints its verdict last: 'CMD {onnx} {vnnlib} {timeout}'"
    )
    parser.add_argument("--retry", action="store_true", help="run again what has no answer in the results so far")
    parser.add_argument("--out", type=Path, default=Path("results/vnncomp.jsonl"))
    args = parser.parse_args()
    if args.data and (args.data / "vnncomp2021").is_dir():
        args.data /= "vnncomp2021"
    if not args.data or not all((args.data / name / "verdicts.csv").is_file() for name in args.sets):
        parser.error("give --data or CERTLIGHT_DATA: a folder with vnncomp2021/SET/verdicts.csv")

    key = operator.itemgetter(*KEY)
    tools = {"certlight": args.options} | ({"peer": args.peer} if args.peer else {})
    settings = {"timeout": args.timeout, "one_core": args.jobs > 1}
    wanted = [{"tool": t, "command": c} | row | settings for row in instances(args) for t, c in tools.items()]
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("a+", buffering=1) as file, ThreadPoolExecutor(args.jobs) as pool:
        file.seek(0)
        done = {key(row): row for row in map(json.loads, file)}
        kept = {k for k, row in done.items() if not args.retry or outcome(row) in ("sat", "unsat")}
        try:
            for future in as_completed([pool.submit(run, row, args.data) for row in wanted if key(row) not in kept]):
                row = future.result()
                done[key(row)] = row
                print(json.dumps(row), file=file)
                print(row["tool"], row["onnx"], row["vnnlib"], outcome(row), row["seconds"], file=sys.stderr)
        finally:
            pool.shutdown(cancel_futures=True)
    rows = [done[key(row)] for row in wanted]
    print_counts(rows)
    return int(any(outcome(row) in ("wrong", "error") for row in rows if row["tool"] == "certlight"))


if __name__ == "__main__":
    sys.exit(main())
