"""The report's tables. A cell is text, a number or None, and text never becomes a formula or markup."""

import csv
import math
import re
from collections.abc import Iterator
from itertools import groupby, zip_longest
from pathlib import Path
from typing import NamedTuple

from certlight.certify.results.metrics import confidence_interval, costs, stages, totals, tracked
from certlight.certify.results.summary import as_text, round_down
from certlight.train.report.sources import Curve, Result, Run, Sources

Cell = str | int | float | None
SHARES = ("clean", "certified", "upper", "low_95", "high_95", "abstained", "unproved")
RADII = ("radius", "mean_radius")


class Table(NamedTuple):
    """The first `text_columns` hold text, and the rest numbers. `SHARES` are fractions."""

    name: str
    title: str
    note: str
    header: tuple[str, ...]
    text_columns: int
    rows: list[tuple[Cell, ...]]

    def shown(self) -> list[list[str]]:
        return [[_show(*pair) for pair in zip(self.header, row, strict=True)] for row in self.rows]

    def write_csv(self, path: Path) -> None:
        # The byte-order mark makes spreadsheets read ℓ and users' names as UTF-8.
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows([self.header, *(map(_inert, row) for row in self.rows)])

    def markdown(self) -> str:
        rule = ["---" if column < self.text_columns else "---:" for column in range(len(self.header))]
        rows = [self.header, rule, *(map(escape_markdown, row) for row in self.shown())]
        return f"## {self.title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{self.note}\n"


def _show(column: str, cell: Cell) -> str:
    if not isinstance(cell, float):
        return "" if cell is None else re.sub(r"[\x00-\x1f\x7f]", " ", str(cell))
    return f"{cell:.2%}" if column in SHARES else round_down(cell) if column in RADII else f"{cell:.2f}"


def _inert(cell: Cell) -> Cell:
    return as_text(cell) if isinstance(cell, str) else cell


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", " ".join(text.splitlines()))


def _accuracy_rows(result: Result) -> Iterator[tuple[Cell, ...]]:
    smoothed, samples = result.kind.smoothed, result.samples
    threat = result.threat if result.kind.proves else None
    start = (result.name, result.key, "smoothed" if smoothed else "network", threat, result.status, samples)
    if not result.records:
        yield (*start, *[None] * 9)
        return
    counts, missing = totals(result.method, result.entry, result.records), samples - len(result.records)
    clean, mean = counts["correct"] / samples, None if missing else counts.get("mean_radius")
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
            values = tracked(result.method, result.records, result.entry["radii"]) | costs(
                result.method, result.records
            )
            for name, value in values.items():
                if not math.isnan(value):
                    curves.setdefault((method, name.removesuffix(".0")), {})[epoch] = value
    return curves


def make_tables(sources: Sources) -> list[Table]:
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
        ("name", "status", "epoch", "clean"),
        2,
        [
            (run.name, run.status, *max(run.logged.get("val/acc", {}).items(), default=(None, None)))
            for run in sources.runs
        ],
    )
    return [table for table in (accuracy, settled, runs) if table.rows]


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
