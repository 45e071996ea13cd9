"""Counts the records again, to compare with a method's entry in the summary."""

from collections import Counter
from collections.abc import Iterator
from math import fsum, inf, isclose
from typing import Any

import numpy as np

from certlight.certify.proofs.claims import Record
from certlight.certify.proofs.votes import NOISES


def differences(entry: dict[str, Any], records: list[Record], samples: int) -> Iterator[str]:
    settings, totals = entry["settings"], entry["totals"]
    norm = NOISES.get(settings["noise"], (None,))[0] if "noise" in settings else settings.get("norm")
    if norm is not None and str(entry.get("norm")) != str(norm):
        yield "its norm is not that of its settings"
    if len(records) > samples or ((entry["complete"] or totals) and len(records) < samples):
        yield f"it has {len(records)} records for {samples} samples"
    if not totals:
        return
    correct = [record for record in records if record["prediction"] == record["label"]]
    verdicts = Counter(record["verdict"] for record in records)
    counted = {"samples": len(records), "correct": len(correct), "verdicts": verdicts}
    yield from (f"its total of {name} is not the records'" for name, own in counted.items() if totals[name] != own)
    mean = fsum(record["radius"] or 0 for record in correct) / max(1, len(records))
    if not isclose(totals.get("mean_radius", mean), mean):
        yield "its mean radius is not the records'"
    for row in totals["by_radius"]:
        own = verdicts if row["radius"] is None else _at(row["radius"], correct, np.max(settings.get("eps") or inf))
        if any(row.get(name, own[name]) != own[name] for name in ("certified", "falsified", "unknown")):
            yield f"its totals at the radius {row['radius']} are not the records'"


def _at(radius: float, correct: list[Record], eps: float) -> Counter[str]:
    def verdict(record: Record) -> str:
        if record["radius"] is not None and record["radius"] >= radius:
            return "certified"
        upper = record["radius_upper"]
        broken = (record["verdict"] == "falsified" and radius >= eps) or (upper is not None and upper <= radius)
        return "falsified" if broken else "unknown"

    return Counter(map(verdict, correct))
