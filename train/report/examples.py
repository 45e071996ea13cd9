"""Counterexamples: pictures for images, and the changed columns for rows."""

import textwrap
import zipfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from certlight.certify.errors import InputError, first_line
from certlight.certify.results.folder import counterexample_path
from certlight.certify.results.metrics import is_ball
from certlight.certify.results.records import Record
from certlight.train.report.figures import Canvas, Plot
from certlight.train.report.results import Result
from certlight.train.report.sources import Sources
from certlight.train.report.tables import Cell, Table

EXAMPLES, COLUMNS = 8, 5
_LINE = 1.35  # the height of a row of pictures with their titles, in pictures


class Example(NamedTuple):
    record: Record
    sample: np.ndarray
    found: np.ndarray


def example_plots(sources: Sources) -> Iterator[Plot]:
    for number, result in enumerate(_searched(sources), 1):
        if examples := [example for example in _examples(result) if example.sample.ndim == 3]:
            yield _pictures(result, examples, f"counterexamples_{number}")


def example_table(sources: Sources) -> Table:
    rows: list[tuple[Cell, ...]] = []
    for result in _searched(sources):
        for record, sample, found in (example for example in _examples(result) if example.sample.ndim == 1):
            names = result.columns or [f"input {k}" for k in range(len(sample))]
            moved = [k for k in np.argsort(-abs(found - sample), kind="stable")[:COLUMNS] if found[k] != sample[k]]
            changes = "; ".join(f"{names[k]}: {sample[k]!s} → {found[k]!s}" for k in sorted(moved))
            rest = int((found != sample).sum()) - len(moved)
            rows.append((result.name, _outcome(result, record), changes + f"; {rest} more" * bool(rest), record.index))
    note = f"Up to {EXAMPLES} rows of each result, with their {COLUMNS} largest changes. The result folder has all."
    return Table("counterexamples", "Counterexamples", note, ("name", "outcome", "changes", "row"), 3, rows)


def _searched(sources: Sources) -> list[Result]:
    return [result for result in sources.results if result.records and result.kind.staged and result.folder]


def _examples(result: Result) -> Iterator[Example]:
    assert result.folder
    broken = [r for r in result.records if r.counterexample_class is not None or r.verdict == "falsified"]
    few = min(len(broken), EXAMPLES)
    for record in (broken[k * len(broken) // few] for k in range(few)):  # spread, as data may be sorted by class
        if (path := counterexample_path(result.folder, result.method, record.index)).exists():
            try:
                with np.load(path) as file:
                    sample, found = file["image"], file["counterexample"]
            except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
                raise InputError(f"{path} is damaged ({first_line(error)}); restore or delete it") from None
            if sample.shape == found.shape and (sample != found).any():
                yield Example(record, sample, found)


def _outcome(result: Result, record: Record) -> str:
    if result.regression:
        return "an output leaves its limits"
    return f"{result.class_name(record.label)}, taken for {result.class_name(record.counterexample_class)}"


def _pictures(result: Result, examples: list[Example], name: str) -> Plot:
    canvas = Canvas(1, 4.9)
    (panel,) = canvas.panels  # one for all pictures, since laying out many takes seconds
    for place, (record, image, found) in enumerate(examples):
        change, norm = (found - image).astype(float), result.threat if is_ball(result.threat) else "ℓ∞"
        size = np.linalg.norm(change.ravel(), float(norm[1:].replace("∞", "inf")))
        made_by = ", ".join(f"{key} {value:.3g}" for key, value in (record.counterexample_parameters or {}).items())
        was = "" if result.regression else f"\nlabel {result.class_name(record.label)[:16]}"
        now = (
            "out of limits" if result.regression else f"taken for {result.class_name(record.counterexample_class)[:16]}"
        )
        pictures = (
            (image, f"sample {record.index}{was}"),
            (0.5 + change / (2 * np.abs(change).max()), textwrap.fill(made_by, 22) or f"{norm} {size:.4g}"),
            (found, now),
        )
        width, height = (0.94 * side / max(image.shape[1:]) for side in image.shape[:0:-1])
        for line, (picture, title) in enumerate(pictures):
            shown, top = picture.transpose(1, 2, 0) if len(picture) == 3 else picture[0], _LINE * line
            extent = (place - width / 2, place + width / 2, top + height, top)
            panel.imshow(shown.clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest", extent=extent)
            panel.text(place, top - 0.03, title, size=8, ha="center", va="bottom")
    middle = (len(examples) - 1) / 2
    panel.set(xlim=(middle - EXAMPLES / 2, middle + EXAMPLES / 2), ylim=(2 * _LINE + 1, -0.3))
    panel.axis("off")
    outcomes = " ".join(f"Sample {record.index}: {_outcome(result, record)}." for record, _, _ in examples)
    caption = [result.caption, "The middle row is the change, at full contrast: mid-grey is none.", outcomes]
    return canvas.done(name, f"Counterexamples: {result.label}", caption)
