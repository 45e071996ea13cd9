"""`certify --require SHARE`: a gate for continuous integration. Imports no torch."""

import re
from argparse import ArgumentTypeError
from collections.abc import Collection
from typing import Any

from certlight.certify.errors import InputError
from certlight.certify.methods import kind_of
from certlight.certify.results.metrics import listed
from certlight.certify.results.records import Record
from certlight.certify.results.summary import round_down
from certlight.train.cli.parsing import number

MISSED = 3  # the exit status


def share(text: str | float) -> float:
    """`0.9`, `90%` or `9/10`."""
    text = str(text).strip()
    percent = re.fullmatch(r"([\d.]+) ?%", text)
    value = number(f"{percent[1]}e-2" if percent else text)
    if value > 1:
        raise ArgumentTypeError(f"{text} is not a share; write it like 0.9 or 90%")
    return value


def gated_radii(entries: dict[str, dict[str, Any]], labelled: bool) -> dict[str, float | None]:
    """For each method that proves, the radius that counts: its largest. None leaves it to the verdict."""
    if not labelled:
        raise InputError("--require needs labels, or a network that always gives one class would pass; add them")
    radii: dict[str, float | None] = {}
    for method, entry in entries.items():
        kind, settings = kind_of(method), entry["settings"]
        asked = listed(settings.get("radius") or settings.get("eps")) or entry["radii"]
        if kind.staged:
            radii[method] = None
        elif kind.proves and asked:
            radii[method] = max(asked)
        elif kind.proves:
            raise InputError(f"--require needs a radius for {method}; give --{'radius' if kind.smoothed else 'eps'}")
    if not radii:
        raise InputError("--require counts certificates, and predict gives none; use --method smoothing")
    return radii


def judge(required: float, method: str, radius: float | None, records: Collection[Record]) -> tuple[bool, str]:
    """Whether enough are certified, and a sentence that says so. A certificate of format 1 is no proof."""
    proved = (record for record in records if record.caveat != "estimated")
    hits = sum(r.verdict == "certified" if radius is None else r.certified_at(radius) for r in proved)
    met, at = hits / len(records) >= required, "" if radius is None else f" at radius {round_down(radius)}"
    sentence = (
        f"{'passed' if met else 'FAILED'}: {method} certifies {hits} of {len(records)} ({hits / len(records):.2%})"
        f"{at}, and {100 * required:g}% are required"
    )
    return met, sentence
