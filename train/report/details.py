"""The tables with a row for each result or run."""

import math
from collections.abc import Iterator
from itertools import groupby, zip_longest

from certlight.certify.results.metrics import confidence_interval, costs, stages, totals, tracked
from certlight.train.report.results import Result
from certlight.train.report.sources import Curve, Run, Sources
from certlight.train.report.tables import Cell, Table


def _accuracy_rows(result: Result) -> Iterator[tuple[Cell, ...]]:
    smoothed, samples = result.kind.smoothed, result.samples
    threat = result.threat if result.kind.proves else None
    start = (result.name, result.key, "smoothed" if smoothed else "network", threat, result.status, samples)
    if not result.records:
        yield (*start, *[None] * 9)
        return
    counts, missing = totals(result.method, result.entry, result.records), samples - len(result.records)
    clean = counts["correct"] / samples if result.labelled else None
    mean = None if missing else counts.get("mean_radius")
    abstained = counts["verdicts"].get("abstained", 0) / samples if smoothed else None
    for row in counts["by_radius"]:
        upper = None if smoothed else (row["certified"] + row["unknown"] + missing) / samples
        interval = (None, None) if missing else confidence_interval(row["certified"], samples)
        radius = None if row["radius"] is None else float(row["radius"])
        unproved = None if smoothed else row.get("unproved", 0) / samples
        yield (*start, clean, radius, row["certified"] / samples, upper, *interval, mean, abstained, unproved)
    if not counts["by_radius"]:
        yield (*start, clean, *[None] * 6, abstained, None)


def epoch_curves(run: Run) -> dict[tuple[str, str], Curve]:
    """Each tracked quantity by epoch, under its method ("" for the logger's) and name."""
    curves = {("", name.removeprefix("val/")): curve for name, curve in run.logged.items()}
    for method, epochs in run.certified.items():
        for epoch, result in epochs.items():
            values = tracked(result.method, result.records, result.entry["radii"])
            values |= costs(result.method, result.records)
            for name, value in values.items():
                if not math.isnan(value):
                    curves.setdefault((method, name.removesuffix(".0")), {})[epoch] = value
    return curves


def detail_tables(sources: Sources) -> list[Table]:
    accuracy = Table(
        "accuracy",
        "Certified accuracy",
        "The network and the smoothed classifier are two classifiers: a certificate holds only for its own. "
        "Upper adds the unknowns to the certified. The 95% interval is Clopper and Pearson's, over the choice of "
        "samples. In an incomplete result, a missing sample counts as unknown, and not as clean. Unproved is the "
        "part of the certified that rests on a trusted solver, or comes from format 1, which only estimated rounding.",
        (
            *("name", "method", "classifier", "threat", "status", "samples", "clean", "radius", "certified", "upper"),
            *("low_95", "high_95", "mean_radius", "abstained", "unproved"),
        ),
        5,
        [row for result in sources.results for row in _accuracy_rows(result)],
    )
    settled = Table(
        "stages",
        "Which stage settled how many samples",
        "Seconds are all the time spent on those samples, in earlier stages too, summed over processes.",
        ("name", "method", "status", "stage", "samples", "seconds"),
        4,
        [
            (result.name, result.key, result.status, stage, row["samples"], row["seconds"])
            for result in sources.results
            if result.kind.staged
            for stage, row in stages(result.records).items()
        ],
    )
    runs = Table(
        "runs",
        "Runs",
        "Clean is the network's accuracy on the whole validation split, at the last epoch.",
        ("name", "status", "epoch", "clean", "group", "seed"),
        2,
        [
            (run.name, run.status, *last, run.origin.group, run.origin.seed)
            for run in sources.runs
            for last in [max(run.logged.get("val/acc", {}).items(), default=(None, None))]
        ],
    )
    return [accuracy, settled, runs]


def narrowed(table: Table) -> Table:
    """For a terminal: in the accuracy table, what a result's rows share is listed down the first column."""
    if table.name != "accuracy":
        return table
    rows: list[tuple[Cell, ...]] = []
    named = (dict(zip(table.header, row, strict=True)) for row in table.shown())
    for (name, method), (first, *rest) in groupby(named, lambda row: (row["name"], row["method"])):
        facts = [name, method if first["status"] == "complete" else f"{method}, {first['status']}"]
        facts += [
            f"{key.replace('_', ' ')} {first[key]}" for key in ("clean", "abstained", "mean_radius") if first[key]
        ]
        facts += [f"unproved {first['unproved']}"] if first["unproved"] not in ("", "0.00%") else []
        figures = [
            (
                f"{row['threat']} {row['radius']}",
                row["certified"],
                row["upper"],
                row["low_95"] and f"{row['low_95']} to {row['high_95']}",
            )
            for row in (first, *rest)
        ]
        rows += [(fact, *(cells or [None] * 4)) for fact, cells in zip_longest(facts, figures)]
        rows.append((None,) * 5)
    return table._replace(header=("result", "at", "certified", "upper", "95% interval"), text_columns=2, rows=rows[:-1])


def epoch_table(sources: Sources) -> Table:
    """The numbers behind the training plots. It is too long to show, so it is only written as CSV."""
    rows: list[tuple[Cell, ...]] = [
        (run.name, method or None, metric, epoch, value)
        for run in sources.runs
        for (method, metric), curve in epoch_curves(run).items()
        for epoch, value in curve.items()
    ]
    return Table("epochs", "Epochs", "", ("name", "method", "metric", "epoch", "value"), 3, rows)
