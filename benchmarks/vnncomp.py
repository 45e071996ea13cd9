"""VNN-COMP: answers within a time limit, against the published verdicts.

    python benchmarks/vnncomp.py --sets mnistfc --network 256x2 --timeout 30
    python benchmarks/vnncomp.py --sets 2024 2025/acasxu --first 10 --one-core --peer 'NAME=CMD {onnx} {vnnlib}'

Each instance is one process, timed whole; an answer after the limit counts as none. Results are appended to `--out`,
and a second run takes up where the first stopped. The exit status is 1 if certlight gave a wrong answer or failed.
"""

import argparse
import csv
import gzip
import json
import math
import operator
import os
import re
import shlex
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from statistics import median
from time import monotonic
from typing import Any

import numpy as np
import onnxruntime
import sexpdata

VERDICTS = ("sat", "unsat", "unknown", "timeout")
KEY = ("tool", "command", "set", "onnx", "vnnlib", "timeout", "one_core")
OPERATORS: dict[str, Any] = {
    "<=": operator.le,
    "<": operator.lt,
    ">=": operator.ge,
    ">": operator.gt,
    "and": lambda *terms: all(terms),
    "or": lambda *terms: any(terms),
    "+": lambda *terms: sum(terms),
    "-": lambda first, *rest: first - sum(rest) if rest else -first,
    "*": lambda *terms: math.prod(terms),
}
TRAIN = Path(__file__).parents[1] / "train.py"

Row = dict[str, Any]


def find_sets(data: Path) -> dict[str, Path]:
    """Each set's folder, by a name like 2025/acasxu. `data` holds the years' folders, or is one."""
    files = sorted(data.glob("vnncomp*/*/verdicts.csv")) or sorted(data.absolute().glob("*/verdicts.csv"))
    sets = {}
    for file in files:
        year = re.fullmatch(r"vnncomp(\d{4})", file.parents[1].name)
        sets[f"{year[1] if year else 2021}/{file.parent.name}"] = file.parent
    return sets


def full_name(name: str) -> str:
    return name if "/" in name else f"2021/{name}"


def truth(row: Row) -> str | None:
    """The published verdict, unless it is only one tool's word."""
    if "trust" in row:
        trusted = row["trust"] in ("replayed", "agreed")
    else:
        trusted = int(row["n_agree"] or 0) > max(1, int(row["n_disagree"] or 0))
    return row["verdict"] if trusted and row["verdict"] in ("sat", "unsat") else None


def instances(sets: dict[str, Path], args: argparse.Namespace) -> list[Row]:
    chosen = []
    for name, folder in sets.items():
        with (folder / "verdicts.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if args.network in row["onnx"] and args.query in row["vnnlib"]]
        for row in rows[:: args.every][: args.first]:
            chosen.append({"set": name, "onnx": row["onnx"], "vnnlib": row["vnnlib"], "truth": truth(row)})
    return chosen


def read(path: Path) -> bytes:
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def replays(network: Path, query: Path, answer: str) -> bool:
    """Whether the answer's input satisfies the query under ONNX Runtime. This shares no code with the verifier."""
    values = {name: float(value) for name, value in re.findall(r"\((X_\d+) (\S+?)\)", answer)}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(read(network), options)
    (given,) = session.get_inputs()  # without the initializers, even where the graph lists them as inputs
    x = np.array([values[f"X_{i}"] for i in range(len(values))], dtype=np.float32)
    (y,) = session.run(None, {given.name: x.reshape([n if isinstance(n, int) else 1 for n in given.shape])})
    values |= {f"Y_{i}": float(value) for i, value in enumerate(y.flat)}

    def value(term: Any) -> Any:
        if not isinstance(term, list):
            return values.get(str(term), term)
        return OPERATORS[str(term[0])](*map(value, term[1:]))

    return all(value(command[1]) for command in sexpdata.parse(read(query).decode()) if str(command[0]) == "assert")


def run(row: Row, folder: Path) -> Row:
    network, query, own = folder / row["onnx"], folder / row["vnnlib"], row["tool"] == "certlight"
    words = shlex.split(row["command"])
    if own:
        words = [sys.executable, str(TRAIN), "verify", "{onnx}", "{vnnlib}", "--timeout", "{timeout}", *words]
        words += ["--workers", "1"] * row["one_core"]
    command = [word.format(onnx=network, vnnlib=query, timeout=f"{row['timeout']:g}", set=row["set"]) for word in words]
    env, started = os.environ | ({"OMP_NUM_THREADS": "1"} if row["one_core"] else {}), monotonic()
    pipes: Row = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=row["timeout"] + 1)
        except subprocess.TimeoutExpired:
            out, err = "timeout", "killed"
        with suppress(ProcessLookupError):  # also after an answer: workers left behind would slow the next instance
            os.killpg(process.pid, signal.SIGKILL)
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
        network = "all" if row["set"].endswith("/acasxu") else Path(row["onnx"].removesuffix(".gz")).stem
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


def print_comparison(rows: list[Row]) -> None:
    """The tools side by side. A tool that has run fewer instances than another is shown as 'answers of instances'."""
    tools = list(dict.fromkeys(row["tool"] for row in rows))
    instance = operator.itemgetter("set", "onnx", "vnnlib")

    def line(*cells: object) -> None:
        print("|", " | ".join(map(str, cells)), "|")

    def by_tool(group: list[Row]) -> list[list[Row]]:
        return [[row for row in group if row["tool"] == tool] for tool in tools]

    def answers(group: list[Row], size: int) -> str:
        counts = Counter(map(outcome, group))
        if counts["error"] == len(group):
            return "could not run" if group else "not run"
        return str(counts["sat"] + counts["unsat"]) + (f" of {len(group)}" if len(group) < size else "")

    line("Set", "Instances", *tools)
    print("|---" * (len(tools) + 2) + "|")
    for name in (*sorted({row["set"] for row in rows}), "Total"):
        group = [row for row in rows if name in (row["set"], "Total")]
        size = max(len(set(map(instance, group))), *map(len, by_tool(group)))
        line(name, size, *(answers(own, size) for own in by_tool(group)))
    line("Wrong answers", "", *(sum(outcome(row) == "wrong" for row in own) for own in by_tool(rows)))
    answered = [{instance(row) for row in own if outcome(row) in ("sat", "unsat")} for own in by_tool(rows)]
    if common := set.intersection(*answered):
        seconds = [[row["seconds"] for row in own if instance(row) in common] for own in by_tool(rows)]
        line("Total seconds, where all answer", len(common), *(f"{sum(own):.0f}" for own in seconds))
        line("Median seconds, where all answer", len(common), *(f"{median(own):.1f}" for own in seconds))


def arguments() -> argparse.Namespace:
    """The command line, with `sets` as folders by name and `tools` as commands by name."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("CERTLIGHT_DATA"), help="holds vnncompYEAR/ folders, or is one"
    )
    parser.add_argument("--sets", nargs="+", help="2025/acasxu, 2025 for all of a year, acasxu for 2021's; default all")
    parser.add_argument("--network", default="", help="only networks with this in their name")
    parser.add_argument("--query", default="", help="only queries with this in their name")
    parser.add_argument("--every", type=int, default=1, help="only every k-th instance of a set")
    parser.add_argument("--first", type=int, help="only so many instances of a set")
    parser.add_argument("--timeout", type=float, default=30.0, help="seconds an instance")
    parser.add_argument("--jobs", type=int, default=1, help="instances at a time; above 1, each gets one core")
    parser.add_argument("--one-core", action="store_true", help="one core an instance, even with --jobs 1")
    parser.add_argument("--options", default="", help="passed on to verify: --options='--solver highs'")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        help="another verifier, that prints its verdict last: '[NAME=]CMD {onnx} {vnnlib} {timeout} {set}'; repeatable",
    )
    parser.add_argument("--only", nargs="*", metavar="NAME", help="run only these tools; show the others from --out")
    parser.add_argument("--retry", action="store_true", help="run again what has no answer in the results so far")
    parser.add_argument("--out", type=Path, default=Path("results/vnncomp.jsonl"))
    args = parser.parse_args()
    found = find_sets(args.data) if args.data else {}
    if not found:
        parser.error("give --data or CERTLIGHT_DATA: a folder with vnncompYEAR/SET/verdicts.csv")
    words, args.sets = args.sets or found, {}
    for word in words:
        chosen = {name: path for name, path in found.items() if name == full_name(word) or name.startswith(f"{word}/")}
        if not chosen:
            parser.error(f"no set {word}; there are {', '.join(found)}")
        args.sets |= chosen
    args.tools = {"certlight": args.options}
    for peer in args.peer:
        named = re.fullmatch(r"([^\s=/]+)=(.+)", peer)
        name, command = named.groups() if named else ("peer", peer)
        if name in args.tools:
            parser.error(f"two tools are named {name}: write --peer 'NAME=CMD'")
        args.tools[name] = command
    if unknown := set(args.only or ()) - set(args.tools):
        parser.error(f"--only: no tool {', '.join(sorted(unknown))}; there are {', '.join(args.tools)}")
    return args


def main() -> int:
    args, key = arguments(), operator.itemgetter(*KEY)
    settings = {"timeout": args.timeout, "one_core": args.one_core or args.jobs > 1}
    running = args.tools if args.only is None else args.only
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("a+", buffering=1) as file, ThreadPoolExecutor(args.jobs) as pool:
        file.seek(0)
        earlier = [row | {"set": full_name(row["set"])} for row in map(json.loads, file)]
        others = {row["tool"]: row["command"] for row in earlier if row["tool"] not in args.tools}
        tools = args.tools if args.only is None else args.tools | others
        chosen = instances(args.sets, args)
        wanted = [{"tool": t, "command": c} | row | settings for row in chosen for t, c in tools.items()]
        done = {key(row): row for row in earlier}
        kept = {k for k, row in done.items() if not args.retry or outcome(row) in ("sat", "unsat")}
        missing = [row for row in wanted if row["tool"] in running and key(row) not in kept]
        try:
            for future in as_completed([pool.submit(run, row, args.sets[row["set"]]) for row in missing]):
                row = future.result()
                done[key(row)] = row
                print(json.dumps(row), file=file)
                print(row["tool"], row["onnx"], row["vnnlib"], outcome(row), row["seconds"], file=sys.stderr)
        finally:
            pool.shutdown(cancel_futures=True)
    rows = [done[key(row)] for row in wanted if key(row) in done]
    print_counts(rows)
    if rows:
        print()
        print_comparison(rows)
    return int(any(outcome(row) in ("wrong", "error") for row in rows if row["tool"] == "certlight"))


if __name__ == "__main__":
    sys.exit(main())
