"""Totals over records, and the sentence that says what they speak of. Imports no torch.

An `entry` is a method's part of `summary.json`: its `settings`, its `norm`, the `radii` to report and, for smoothing,
its `max_radius`. A published log has none of these.
"""

import math
from collections import Counter
from collections.abc import Sequence
from decimal import ROUND_FLOOR, Context, Decimal
from typing import Any

from certify.records import Record

SMOOTHED = ("smoothing", "predict")
STAGES = ("clean", "ibp", "crown", "attack", "alpha_crown", "branching", "lp", "milp", "smt")
LIGHTING = "brightness and contrast"
GAP = 1e-4  # bounds this close count as one value
CAVEATS = {
    "trusted": "on a solver's unconfirmed word",
    "estimated": "of format 1, which estimated rounding and believed solvers",
}


def round_down(radius: float, digits: int = 4) -> str:
    """A radius in few digits, never larger than it is."""
    return f"{Decimal(repr(float(radius))).normalize(Context(digits, ROUND_FLOOR)):f}"


def confidence_interval(hits: int, samples: int) -> list[float]:
    """Clopper and Pearson's two-sided 95% interval for a share."""
    from scipy.special import betaincinv

    return [
        float(betaincinv(hits, samples - hits + 1, 0.025)) if hits else 0.0,
        float(betaincinv(hits + 1, samples - hits, 0.975)) if hits < samples else 1.0,
    ]


def _listed(value: float | Sequence[float] | None) -> list[float]:
    return [] if value is None else sorted(value) if isinstance(value, Sequence) else [value]


def is_curve(method: str, entry: dict[str, Any]) -> bool:
    """Whether the records speak of every radius, and not only of those that were tested."""
    settings = entry.get("settings", {})
    if method == "smoothing":
        return not settings.get("radius")
    return method == "lipschitz" or settings.get("objective") == "radius"


def has_stages(method: str) -> bool:
    return method not in (*SMOOTHED, "lipschitz")


def threat_of(method: str, entry: dict[str, Any]) -> str:
    """The norm's name, or `LIGHTING`."""
    settings = entry.get("settings", {})
    if settings.get("brightness") or settings.get("contrast"):
        return LIGHTING
    norm = entry.get("norm") or ("inf" if has_stages(method) else "2")
    return f"ℓ{norm}".replace("inf", "∞")


def reported_radii(method: str, entry: dict[str, Any], records: Sequence[Record]) -> list[float]:
    settings = entry.get("settings", {})
    if method == "predict":
        return []
    if not is_curve(method, entry):
        return _listed(settings.get("radius") or settings.get("eps"))
    top = entry.get("max_radius") or max((r.radius or 0 for r in records), default=0)
    grid = [0.0]
    if 0 < top < math.inf:
        scale = 10 ** math.floor(math.log10(top / 8))
        step = next(scale * multiple for multiple in (1, 2.5, 5, 10) if top / (scale * multiple) <= 8)
        grid = [round(step * k, 12) for k in range(math.ceil(top / step))]
    if method == "lipschitz":
        grid += _listed(settings.get("eps"))
    return sorted({*grid, *(radius for radius in entry.get("radii", []) if radius < top)})


def broken_at(record: Record, eps: float, settings: dict[str, Any]) -> bool:
    """Whether the sample is correct, but has a counterexample within `eps`."""
    if record.verdict == "misclassified" or record.certified_at(eps):
        return False
    if record.verdict == "falsified" and eps >= max(_listed(settings.get("eps")), default=math.inf):
        return True
    return record.radius_upper is not None and record.radius_upper <= eps


def left_open(record: Record, settings: dict[str, Any]) -> bool:
    """Whether more time might tell more: about the verdict, one of several ε, a least margin or a least distortion."""
    if record.verdict in ("unknown", "misclassified"):
        return record.verdict == "unknown"
    if settings.get("objective") == "radius":
        proved = record.radius_real or record.radius or 0
        return record.radius_upper is not None and record.radius_upper - proved > GAP
    if settings.get("objective") == "margin" and settings.get("target") != record.label:
        lower, upper = record.margin_lower, record.margin_upper
        return lower is None or upper is None or upper - lower > GAP
    return not all(record.certified_at(eps) or broken_at(record, eps, settings) for eps in _listed(settings.get("eps")))


def totals(method: str, entry: dict[str, Any], records: Sequence[Record]) -> dict[str, Any]:
    """Counts over at least one record."""
    samples = len(records)
    result: dict[str, Any] = {
        "samples": samples,
        "correct": sum(record.prediction == record.label for record in records),
        "verdicts": dict(sorted(Counter(record.verdict for record in records).items())),
        "seconds": math.fsum(record.seconds for record in records),
        "by_radius": [],
    }
    for radius in reported_radii(method, entry, records):
        certified = sum(record.certified_at(radius) for record in records)
        row: dict[str, Any] = {"radius": radius, "certified": certified}
        if method in SMOOTHED:
            row["interval"] = confidence_interval(certified, samples)
        else:
            row["falsified"] = sum(broken_at(record, radius, entry.get("settings", {})) for record in records)
            row["unknown"] = result["correct"] - certified - row["falsified"]
            row |= _unproved([record for record in records if record.certified_at(radius)])
        result["by_radius"].append(row)
    if threat_of(method, entry) == LIGHTING:
        counts = {verdict: result["verdicts"].get(verdict, 0) for verdict in ("certified", "falsified", "unknown")}
        result["by_radius"] = [{"radius": None, **counts, **_unproved(records)}]
    if is_curve(method, entry):
        result["mean_radius"] = math.fsum(r.radius or 0 for r in records if r.prediction == r.label) / samples
    if any(record.radius_real not in (None, record.radius) for record in records):
        result["mean_radius_real"] = math.fsum(record.radius_real or 0 for record in records) / samples
    if has_stages(method):
        result["stages"] = stages(records)
    elif all(record.draws is not None for record in records):
        result["draws"] = sum(record.draws or 0 for record in records)
    return result


def _unproved(certified: Sequence[Record]) -> dict[str, int]:
    number = sum(record.caveat is not None for record in certified)
    return {"unproved": number} if number else {}


def stages(records: Sequence[Record]) -> dict[str, dict[str, float]]:
    """How many samples each stage settled, and all the time that those samples took. The rest are `unsettled`."""
    groups: dict[str, list[float]] = {stage: [] for stage in STAGES}
    for record in sorted(records, key=lambda record: record.verdict == "unknown"):
        stage = record.decided_by if record.verdict != "unknown" and record.decided_by else "unsettled"
        groups.setdefault(stage, []).append(record.seconds)
    return {stage: {"samples": len(times), "seconds": math.fsum(times)} for stage, times in groups.items() if times}


def grounds(entry: dict[str, Any], records: Sequence[Record]) -> list[str]:
    """In which arithmetic a deterministic method's certificates are proved, and how many of them are not."""
    arithmetic, caveats = entry.get("settings", {}).get("arithmetic"), Counter(record.caveat for record in records)
    all_old = records and all(record.arithmetic == "estimated" for record in records)
    parts = [f"in {arithmetic} arithmetic"] if arithmetic and not all_old else []
    for caveat, words in CAVEATS.items():
        if number := caveats[caveat]:
            parts.append(f"not proved: {number} certificate{'s' * (number > 1)} {words}")
    return parts


def describe(method: str, entry: dict[str, Any]) -> str:
    """Which classifier and which threat a method's results speak of."""
    settings, norm = entry.get("settings", {}), threat_of(method, entry)
    if method not in SMOOTHED:
        parts = ["the network itself", "x′ = clip(c·x + b)" if norm == LIGHTING else norm]
        for name, symbol in (("brightness", "b"), ("contrast", "c")):
            if settings.get(name):
                parts.append("{} {} from {:g} to {:g}".format(name, symbol, *settings[name]))
        if eps := _listed(settings.get("eps")):
            relation = "≤" if settings.get("objective") == "radius" else "="
            parts.append(f"ε {relation} {', '.join(map(round_down, eps))}")
        if "lipschitz_bound" in entry:
            parts.append(f"Lipschitz bound of about {entry['lipschitz_bound']:.4g}")
        if settings.get("target") is not None:
            parts.append(f"margins against class {settings['target']}")
        return ", ".join(parts)
    if not settings:
        return f"the smoothed classifier, {norm} assumed; the log does not record σ, n or α"
    parts = ["the smoothed classifier", *([norm] if method == "smoothing" else [])]
    parts.append("{noise} noise, σ = {sigma:g}, n = {n}, α = {alpha:g}".format(**settings))
    if settings.get("two_sided"):
        parts.append("two-sided")
    if settings.get("radius"):
        parts.append("sequential test at the listed radii only")
    if entry.get("max_radius"):
        parts.append(f"largest radius that n allows {round_down(entry['max_radius'])}")
    return ", ".join(parts)
