"""`certify --everywhere`: a question about two runs, on the whole ranges of a table's columns."""

from __future__ import annotations

import json
from fractions import Fraction
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import torch
from jsonargparse import Namespace

from certlight.certify.devices import best_device
from certlight.certify.errors import InputError
from certlight.certify.files import inside, write_file
from certlight.certify.graph.modules import dtype_of
from certlight.certify.phrases import cell
from certlight.certify.properties.pairs import TwoRuns
from certlight.certify.regions.box import Box
from certlight.certify.samples import sha256
from certlight.certify.search.asking import about_two_runs
from certlight.certify.shares.api import Shares, shares_of
from certlight.train.cli import two_runs
from certlight.train.cli.columns import Columns
from certlight.train.cli.display import print_table, say
from certlight.train.cli.inputs import Inputs, load_inputs
from certlight.train.cli.models import result_name

FILE = "shares.json"
_FORMAT = 1
_SEARCH = ("arithmetic", "timeout", "seed")
_MOST_LISTED = 8  # of a column's categories, in the claim
_SHOWN = 3  # counterexamples


def answer(option: str, file: Path, args: Namespace, given: dict[str, Any], several: bool) -> bool:
    """Prints and keeps the shares for this `option`'s question. Returns whether they pass `--require`."""
    _check_options(option, args, given)
    args.model = str(file)
    inputs = load_inputs(args, given, labelled=False)
    inputs.network.to(best_device())
    verifier = two_runs.verifier_for(option, "exact", given, inputs)
    table = Columns("everywhere", args, given, inputs)
    domain = _domain(table, inputs)
    runs: TwoRuns
    if option == "same_as":
        runs, second = two_runs.against_other(args, given, inputs, verifier)
        where = f"{_where(table, domain, runs)}. {second}"
    else:
        runs = two_runs.about_columns(option, args[option], given, table)
        for place in runs.inputs:
            table.anywhere(table.names[place])  # refuses a column of one value
        where = _where(table, domain, runs)
    started = monotonic()
    reading = two_runs.reading_of(verifier)
    asked = about_two_runs(inputs.network, domain, runs, reading, verifier.arithmetic, table.names, where)

    question = {
        "model": inputs.model["sha256"],
        "property": asked.specification.described()["property"],
        "function": reading | asked.lowered.function.recorded(),
        "arithmetic": asked.lowered.arithmetic,
        "columns": _columns(table, domain),
    }
    path = _result_file(file, args, json.loads(json.dumps(question)), several)
    shares = shares_of(asked, runs, verifier, started, progress=True)
    dtype = np.float64 if dtype_of(inputs.network) == torch.float64 else np.float32
    pairs = [_rows(found.ravel().astype(dtype), table, runs) for found in shares.counterexamples]
    kept = {"format": _FORMAT, "model": str(file), "question": question} | _recorded(shares)
    write_file(path, (json.dumps(kept | {"counterexamples": pairs}, indent=2) + "\n").encode())
    _print(file, shares, pairs, verifier.timeout)
    say(f"\nResults are in {path}")
    return args.require is None or _passes(shares, args.require)


def _check_options(option: str, args: Namespace, given: dict[str, Any]) -> None:
    strange = given.keys() - {*two_runs.READING, *_SEARCH, two_runs.OWN[option]}
    strange |= {name for name in ("samples", "indices", "proofs") if args[name]}
    strange |= set() if args.method in (None, "exact") else {"method"}
    if strange:
        raise InputError(f"--{min(strange)} does not go with --everywhere; leave it out")


def _domain(table: Columns, inputs: Inputs) -> Box:
    ends = torch.tensor([table.ends(name) for name in table.names], dtype=torch.float64)
    whole = [place for place, name in enumerate(table.names) if name in table.whole]
    lower, upper = (end.reshape(inputs.x[[0]].shape) for end in ends.T)
    return Box(lower, upper, whole)


def _columns(table: Columns, domain: Box) -> dict[str, dict[str, Any]]:
    ends = zip(table.names, domain.lower.flatten().tolist(), domain.upper.flatten().tolist(), strict=True)
    ranges = {name: {"least": least, "most": most, "whole": name in table.whole} for name, least, most in ends}
    return ranges | {name: {"categories": words} for name, words in table.categories.items()}


def _where(table: Columns, domain: Box, runs: TwoRuns) -> str:
    spans = [_span(name, column) for name, column in _columns(table, domain).items()]
    others = ", ".join(span for place, span in enumerate(spans) if place not in runs.inputs) or "no other column"
    named = " and ".join(spans[place] for place in runs.inputs)
    at = f"for {named}, and otherwise at the point" if named else "at the point"
    return f"{at}. The domain has {others}"


def _span(name: str, column: dict[str, Any]) -> str:
    if "categories" in column:
        words = column["categories"]
        listed = f" ({', '.join(words)})" if len(words) <= _MOST_LISTED else ""
        return f"any of the {len(words)} categories of {name}{listed}"
    if column["least"] == column["most"]:
        return f"{name} at {column['least']:.9g}"
    kind = "whole " if column["whole"] else ""
    return f"any {kind}{name} from {column['least']:.9g} to {column['most']:.9g}"


def _result_file(model: Path, args: Namespace, question: dict[str, Any], several: bool) -> Path:
    """Refuses, before any work, a folder that holds the answer to another question."""
    out = Path(args.out or "results").expanduser()
    if several or not args.out:
        out /= f"{result_name(model)}-{sha256(json.dumps(question))[:8]}"
    path = inside(out, FILE)
    if path.exists() and _question_in(path) != question:
        raise InputError(f"{path} is about another model, question or domain; give another --out")
    out.mkdir(parents=True, exist_ok=True)
    return path


def _question_in(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())["question"]
    except (ValueError, KeyError, TypeError):
        return None


def _recorded(shares: Shares) -> dict[str, Any]:
    """A JSON number would be rounded, so the shares are fractions in text."""
    exact = {name: str(getattr(shares, name)) for name in ("proved", "refuted", "open")}
    points = shares.points and str(shares.points)
    return {"claim": shares.claim, "summary": str(shares), **exact, "points": points, "seconds": shares.seconds}


def _rows(found: np.ndarray, table: Columns, runs: TwoRuns) -> dict[str, dict[str, str]]:
    """A counterexample in the table's words: its row, and the values that a second run has in their place."""

    def text(name: str, value: np.floating) -> str:
        return cell(int(value) if name in table.whole else value, table.categories.get(name))

    first, seconds = found[: len(table.names)], found[len(table.names) :]
    changes = {table.names[place]: new for place, new in zip(runs.inputs, seconds, strict=True) if new != first[place]}
    return {
        "row": {name: text(name, value) for name, value in zip(table.names, first, strict=True)},
        "changed": {name: text(name, value) for name, value in changes.items()},
    }


def _print(model: Path, shares: Shares, pairs: list[dict[str, dict[str, str]]], timeout: float) -> None:
    say(f"{model} on the whole ranges of its columns\n")
    say(shares.claim, style="bold")
    say(f"\n{shares}, in {shares.seconds:.1f} s")
    if shares.open and shares.seconds >= timeout:
        say("A longer --timeout, or narrower --limits, leaves less open.")
    if shown := pairs[:_SHOWN]:
        say("\nCounterexamples (more are in the result file)" if len(pairs) > _SHOWN else "\nCounterexamples")
        cells = [pair["row"] | {n: f"{pair['row'][n]} → {new}" for n, new in pair["changed"].items()} for pair in shown]
        header = ["column", *(str(number + 1) for number in range(len(shown)))]
        print_table(header, [[name, *(each[name] for each in cells)] for name in cells[0]])


def _passes(shares: Shares, required: float) -> bool:
    met = shares.proved >= Fraction(str(required))
    say(f"{'passed' if met else 'FAILED'}: {shares}, and {100 * required:g}% must be proved", style="bold")
    return met
