"""`certify --same_as`, `--protected` and `--monotone`: questions about two runs around each sample."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace
from torch import Tensor

from certlight.certify.certifier import Run
from certlight.certify.claim import Changes
from certlight.certify.devices import CPU, best_device
from certlight.certify.errors import InputError
from certlight.certify.evidence import Call, begin_call, graph_file
from certlight.certify.graph.modules import dtype_of
from certlight.certify.identity import fingerprint
from certlight.certify.properties.monotone import Monotone
from certlight.certify.properties.pairs import SameAs, TwoRuns, Unaffected, check_same_names
from certlight.certify.regions.ball import Ball
from certlight.certify.regions.base import Region
from certlight.certify.regions.box import Box
from certlight.certify.results.folder import ResultFolder
from certlight.certify.results.records import Record
from certlight.certify.samples import per_input, pixels, sha256
from certlight.certify.search.api import call_of, records_of
from certlight.certify.search.asking import Asked, about_two_runs
from certlight.certify.search.verifier import Verifier
from certlight.certify.settings import Settings
from certlight.train.checkpoints import Checkpoint, load_model
from certlight.train.cli import methods
from certlight.train.cli.columns import Columns
from certlight.train.cli.data import tracked_normalisation
from certlight.train.cli.inputs import Inputs, load_inputs
from certlight.train.cli.layouts import layout_for
from certlight.train.cli.tally import Tally

READING = ("output", "threshold", "mean", "std")
_BALL = ("eps", "norm", "range", "eps_scale")
_SEARCH = ("arithmetic", "search", "solver", "trust_solver", "attack", "timeout", "workers", "seed")
OWN = {"same_as": "tolerance", "protected": "tolerance", "monotone": "target"}


def compare(
    option: str, args: Namespace, given: dict[str, Any], several: bool
) -> tuple[Inputs, ResultFolder, list[Record]]:
    """Answers the question that this `option` asks. The records are those that were computed now."""
    if strange := given.keys() - {*READING, *_BALL, *_SEARCH, OWN[option]}:
        raise InputError(f"--{min(strange)} does not go with --{option}; leave it out")
    if option == "same_as" and "eps" not in given:
        raise InputError("--same_as needs --eps, the distance around each sample within which the models must agree")
    inputs = load_inputs(args, given, labelled=False)
    inputs.network.to(best_device())
    verifier = verifier_for(option, args.method or "exact", given, inputs)
    asked, call = _question(option, args, given, inputs, verifier)
    method: str = verifier.method
    data = _data_of(inputs, call)
    samples = call.x.to(dtype_of(inputs.network))
    # The claim's words round the region's ends, so they alone could let another question resume this one.
    settings = {method: call.entry["settings"] | {"timeout": verifier.timeout, "ends": sha256(*call.arrays.values())}}
    out = Path(args.out or "results").expanduser()
    if several or not args.out:
        out = inputs.folder_in(out, {method: settings[method] | {"samples": data["sha256"]}})
    with ResultFolder(out, inputs.model, data, settings) as folder:
        begin_call(folder, call, graph_file(asked.lowered.network) if args.proofs else None, keep=args.proofs)
        kept = folder.records[method] if args.require is None else {}
        rows = [row for row, index in enumerate(inputs.indices) if index not in kept]
        with Tally(method, len(inputs.indices), kept.values()) as tally:
            for record in records_of(asked, verifier, Run(proofs=args.proofs), rows):
                folder.add(method, replace(record, index=inputs.indices[record.index]), samples[record.index].numpy())
                tally.add(record)
        folder.finish(method)
    return inputs, folder, [folder.records[method][inputs.indices[row]] for row in rows]


def verifier_for(option: str, method: str, given: dict[str, Any], inputs: Inputs) -> Verifier:
    """The run says how its model is read and in which units. How far the inputs move is the user's to say."""
    if option != "monotone":
        methods.check_reading(inputs, given)
    if method not in Verifier.names:
        raise InputError(f"--{option} takes the methods {', '.join(Verifier.names)}")
    options = methods.options_for(method, given, inputs)
    kept = {*READING, "range", "eps_scale", *given} - {OWN[option]}
    verifier: Verifier = Verifier.build(method, {"eps": 0.0} | {key: options[key] for key in kept & options.keys()})
    if len(verifier.sizes) > 1:
        raise InputError(f"--{option} takes one --eps")
    return verifier


def reading_of(verifier: Verifier) -> dict[str, Any]:
    return Settings(**{name: getattr(verifier, name) for name in READING}).settings()


def _question(
    option: str, args: Namespace, given: dict[str, Any], inputs: Inputs, verifier: Verifier
) -> tuple[Asked, Call]:
    x = pixels(inputs.x[list(range(len(inputs.x)))], CPU, dtype_of(inputs.network))
    verifier.check_samples(x)
    region: Region = Ball(x, verifier.sizes[0], verifier.norm, range=verifier.limits, eps_scale=verifier.eps_scale)
    region.of_uint8 = inputs.x.first.dtype == torch.uint8
    columns = inputs.data.get("columns")
    ball = Changes(
        norm=str(verifier.norm), eps=tuple(verifier.sizes), eps_scale=verifier.eps_scale, range=verifier.limits
    )
    runs: TwoRuns
    if option == "same_as":
        runs, second = against_other(args, given, inputs, verifier)
        where = f"{ball.sentences(columns)}. {second}"
    else:
        table = Columns(option, args, given, inputs)
        runs = about_columns(option, args[option], given, table)
        region = _widened(region, table, runs.inputs)
        spans = (_span(table, table.names[place]) for place in runs.inputs)
        others = _of_the_others(ball, inputs, runs.inputs, x)
        where = f"for any {' and '.join(spans)}, and otherwise {others}"
        if args.limits:
            where += f". No column moves past the limits {' '.join(args.limits)}"
    reading = reading_of(verifier)
    asked = about_two_runs(inputs.network, region, runs, reading, verifier.arithmetic, columns, where)
    return asked, call_of(asked, reading, verifier.method)._replace(indices=inputs.indices)


def _of_the_others(ball: Changes, inputs: Inputs, named: Sequence[int], x: Tensor) -> str:
    """In words, what the columns may do that are not `named`."""
    columns = inputs.data["columns"]
    others = [place for place in range(len(columns)) if place not in named]
    if not others or not ball.eps[0]:
        return "at the sample"
    factors = per_input("eps_scale", 1 if ball.eps_scale is None else ball.eps_scale, x).expand_as(x[:1]).flatten()
    return replace(ball, eps_scale=factors[others].tolist()).sentences([columns[place] for place in others])


def against_other(args: Namespace, given: dict[str, Any], inputs: Inputs, verifier: Verifier) -> tuple[SameAs, str]:
    """With the words that name the second model. Both get the very same tensor, so they must expect the same."""
    other = load_model(Path(args.same_as).expanduser(), trust=args.trust)
    applied = {name: value for name in ("mean", "std") if (value := getattr(verifier, name)) is not None}
    if not given.keys() & {"mean", "std"} and Settings(**tracked_normalisation(other)).settings() != applied:
        raise InputError(f"{args.same_as} records another normalisation; give the --mean and --std that both expect")
    for what, attribute in (("classes", "class_names"), ("columns", "column_names")):
        theirs = other.trained_on.get(what) or getattr(other.network, attribute, None)
        ours = inputs.run.trained_on.get(what) or getattr(inputs.network, attribute, None) or inputs.data.get(what)
        check_same_names(what, ours, theirs)
    listed = [_categories_of(run) for run in (inputs.run, other)]
    if (other.trained_on or listed[1]) and listed[0] != listed[1]:
        raise InputError(f"{args.same_as} lists other categories; give models that were trained on the same ones")
    first = inputs.x[[0]]
    if layout_for(other.network, first)(first).shape != first.shape:
        raise InputError(f"{args.same_as} takes its inputs in another shape than {tuple(first.shape[1:])}")
    words = f"The second model is {Path(args.same_as).name}, with the hash {fingerprint(other.network)[:16]}"
    return SameAs(other.network.to(best_device()), given.get("tolerance")), words


def _categories_of(run: Checkpoint) -> dict[str, list[str]] | None:
    return run.trained_on.get("categories") or getattr(run.network, "category_names", None)


def about_columns(option: str, words: list[str], given: dict[str, Any], table: Columns) -> TwoRuns:
    signs = dict(word.rpartition("=")[::2] for word in words) if option == "monotone" else dict.fromkeys(words, "+")
    if "" in signs or set(signs.values()) - {"+", "-"}:
        raise InputError("--monotone takes NAME=+ for a column that may only raise the output, or NAME=-")
    if len(signs) < len(words):
        raise InputError(f"--{option} names a column twice")
    places = table.places(option, signs)
    if option == "protected":
        return Unaffected(places, given.get("tolerance"))
    if unordered := signs.keys() & table.categories.keys():
        raise InputError(f"{min(unordered)} is a category, which has no order; ask about it with --protected")
    return Monotone(places, [sign == "+" for sign in signs.values()], given.get("target"))


def _widened(ball: Region, table: Columns, places: Sequence[int]) -> Box:
    """With the columns at these `places` anywhere, and with every column within its limits and of its kind."""
    if not ball.fills_box:
        raise InputError("--protected and --monotone take only the norm inf")
    lower, upper, centre = (each.flatten(1).clone() for each in (*ball.box, ball.centre))
    for place, name in enumerate(table.names):
        least, most = table.limits(name)
        if place in places:
            move = table.anywhere(name)
            lower[:, place] = least = move.least
            upper[:, place] = most = move.most
        lower[:, place] = lower[:, place].clamp(min=least).minimum(centre[:, place])
        upper[:, place] = upper[:, place].clamp(max=most).maximum(centre[:, place])
    varies = (lower < upper).any(0)
    whole = [place for place, name in enumerate(table.names) if name in table.whole and varies[place]]
    box = Box(lower.view_as(ball.lower), upper.view_as(ball.upper), whole)
    box.centre = ball.centre
    return box


def _span(table: Columns, name: str) -> str:
    if name in table.categories:
        return f"of the {len(table.categories[name])} categories of {name}"
    move = table.anywhere(name)
    return f"{name} from {move.least:.9g} to {move.most:.9g}"


def _data_of(inputs: Inputs, call: Call) -> dict[str, Any]:
    """The samples of a call are followed by the second run's own values."""
    data = {name: inputs.data[name] for name in ("name", "size", "samples", "classes")}
    data |= {"sha256": sha256(json.dumps(inputs.indices), call.x, call.labels), "labelled": False}
    if columns := inputs.data.get("columns"):
        seconds = {
            columns[place]: f"{columns[place]} in the second run" for place in call.entry["settings"]["two_runs"]
        }
        data["columns"] = [*columns, *seconds.values()]
        if words := inputs.data.get("categories"):
            data["categories"] = words | {second: words[name] for name, second in seconds.items() if name in words}
    return data
