"""One method's records for one model, their figures, and the words for what they speak of."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf, nan
from pathlib import Path
from typing import Any, TypeVar

from certlight.certify.claim import Claim
from certlight.certify.methods import kind_of
from certlight.certify.phrases import round_down
from certlight.certify.results import metrics
from certlight.certify.results.intervals import confidence_interval
from certlight.certify.results.records import Record
from certlight.certify.results.summary import statement
from certlight.certify.settings import Settings
from certlight.train.report.naming import Origin

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Radius = float | None  # None stands for a threat that has no radius

_MOST_RADII = 4  # in the headline, of a curve for which none were named
_CHOOSE_SAMPLES = ("data", "data.source", "data.val_size", "data.resize")


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


@dataclass(eq=False)
class Result:
    """One method's records for one model.

    Attributes:
        name: Of its folder.
        entry: The method's part of the summary, with its settings.
        samples: How many were asked for. Shares are of this number, since the easy samples tend to end first.
        split: test, validation, or for a published log, logged.
        described: What a result folder's summary says of the data.
        checkpoint: The name of the file, if `fit` wrote it.
        array_hashes: Of the boxes and limits that came with each sample, from Python.
        stem: Of its files, where several callbacks ran one method.
        has_namesake: Whether only its folder tells it from another result.
    """

    name: str
    origin: Origin
    method: str
    entry: dict[str, Any]
    records: list[Record]
    samples: int
    split: str
    folder: Path | None = None
    described: dict[str, Any] = field(default_factory=dict)
    checkpoint: str = ""
    unfinished_run: bool = False
    array_hashes: list[str] = field(default_factory=list)
    stem: str | None = None
    epoch: int | None = None
    has_namesake: bool = False

    def __post_init__(self) -> None:
        """Works out now what a damaged file would break later, when its path is no longer known."""
        if not isinstance(self.samples, int) or self.samples < max(1, len(self.records)):
            raise ValueError(f"it has {len(self.records)} records of {self.samples!r} samples")
        for record in self.records:
            classes = (record.label, record.prediction, record.counterexample_class)
            if not all(isinstance(each, int | None) for each in classes) or not isinstance(
                record.decided_by, str | None
            ):
                raise ValueError(f"record {record.index} names no class or no stage")
        self.kind: type[Settings] = kind_of(self.method)
        self.settings: dict[str, Any] = self.entry.get("settings", {})
        self.key = self.stem or self.method
        self.data = Path(self.described.get("name", "")).name
        self.data_hash = str(self.described.get("sha256", ""))
        self.class_names = dict(enumerate(self.described.get("classes") or ()))
        self.threat = metrics.threat_of(self.method, self.entry)
        self.is_curve = metrics.is_curve(self.method, self.entry)
        self.totals = metrics.totals(self.method, self.entry, self.records) if self.records else {}
        data = self.described or self.entry  # a run has no summary, and keeps the names of its columns there
        self.claim = Claim.of(self.method, self.entry, data)
        if self.records and all(record.arithmetic == "estimated" for record in self.records):
            self.claim = replace(self.claim, arithmetic=None)  # format 1 proved none
        self.has_radius = (
            metrics.is_ball(self.threat) and not self.claim.region.own and bool(self.is_curve or self.claim.region.eps)
        )
        samples = f"{self.samples} {self.split} samples"
        if self.described:
            samples = f"{self.samples} of the {self.described['size']} test samples of {self.described['name']}"
        self.statement = f"{samples}. {statement(self.method, self.entry, data, self.records)}"

    @property
    def regression(self) -> bool:
        return bool(self.records) and self.records[0].label is None

    @property
    def labelled(self) -> bool:
        return not self.regression and self.claim.condition.labelled

    @property
    def complete(self) -> bool:
        return len(self.records) == self.samples

    @property
    def status(self) -> str:
        return "complete" if self.complete else f"incomplete: {len(self.records)} of {self.samples}"

    @property
    def title(self) -> str:
        title = self.origin.title
        if self.origin.settings and self.checkpoint:
            title += f", {self.checkpoint}"
        if self.has_namesake and title != self.name:
            title += f" ({self.name})"
        return title

    @property
    def label(self) -> str:
        label = f"{self.title}, {self.key}"
        return label if self.complete else f"{label} ({self.status})"

    @cached_property
    def sample_key(self) -> Hashable:
        """The same for results on the same samples."""
        data = tuple(value for key, value in self.origin.settings.items() if key in _CHOOSE_SAMPLES)
        labels = tuple((record.index, record.label) for record in self.records)
        return self.data_hash or (self.split, data, self.origin.data_seed, labels)

    @cached_property
    def question(self) -> Hashable:
        """The same for results whose certificates at one radius can be compared."""
        region = replace(self.claim.region, eps=(), is_ceiling=False) if self.has_radius else self.claim.region
        return region, self.claim.condition, *self.array_hashes

    @cached_property
    def radii(self) -> list[Radius]:
        """Those that were tested, or a grid along the curve."""
        if not (self.kind.proves or self.kind.refutes):
            return []
        return (
            [*map(float, metrics.reported_radii(self.method, self.entry, self.records))] if self.has_radius else [None]
        )

    @cached_property
    def headline_radii(self) -> list[Radius]:
        """Those that were asked for, or else a few along the curve."""
        if not self.is_curve or not self.has_radius:
            return self.radii
        asked = [] if self.kind.staged else metrics.listed(self.settings.get("eps"))
        named = [radius for radius in asked or self.entry.get("radii", []) if self.speaks_of(radius)]
        step = 1 + max(0, len(self.radii) - 2) // _MOST_RADII
        return [*(named or self.radii[step::step] or self.radii)]

    def speaks_of(self, radius: Radius) -> bool:
        if radius is not None and self.is_curve and self.has_radius:
            return radius < (self.entry.get("max_radius") or inf)
        return radius in self.radii

    def certified(self, radius: Radius) -> set[int]:
        """The samples' indices."""
        if radius is None:
            return {record.index for record in self.records if record.verdict == "certified"}
        return {record.index for record in self.records if record.certified_at(radius)}

    def certified_share(self, radius: Radius) -> float:
        return len(self.certified(radius)) / self.samples

    def upper_share(self, radius: Radius) -> float:
        """The share of samples that are neither misclassified nor have a known counterexample."""

        def is_lost(record: Record) -> bool:
            if radius is None or record.verdict == "misclassified":
                return record.verdict in ("falsified", "misclassified")
            return metrics.broken_at(record, radius, self.settings)

        return (self.samples - sum(map(is_lost, self.records))) / self.samples

    def unproved_share(self, radius: Radius) -> float:
        unproved = {record.index for record in self.records if record.caveat}
        return len(unproved & self.certified(radius)) / self.samples

    def interval(self, radius: Radius) -> list[float]:
        """The 95% interval of the certified share. Smoothing has its own, since its samples may share their noise."""
        if self.kind.smoothed:
            return next(row["interval"] for row in self.totals["by_radius"] if row["radius"] == radius)
        return confidence_interval(len(self.certified(radius)), self.samples)

    @property
    def clean_share(self) -> float:
        """NaN without labels, and for regions that came from Python, where no sample is classified on its own."""
        if not self.records or not self.labelled or self.claim.region.own:
            return nan
        return self.totals["correct"] / self.samples

    @property
    def abstained_share(self) -> float:
        if not self.records or not self.kind.smoothed:
            return nan
        return self.totals["verdicts"].get("abstained", 0) / self.samples

    @property
    def mean_radius(self) -> float:
        return self.totals.get("mean_radius", nan) if self.complete else nan

    def stages(self) -> dict[str, dict[str, float]]:
        """Records call the first stage clean. In a report that word means correct, so it goes by its verdict."""
        return metrics.stages(
            [replace(r, decided_by=r.verdict) if r.decided_by == "clean" else r for r in self.records]
        )

    def at(self, radius: Radius) -> str:
        """The threat in its own terms."""
        if radius is not None:
            return f"{self.threat} {round_down(radius)}"
        on_top = [f"ℓ∞ {round_down(eps)}" for eps in self.claim.region.eps]
        return ", ".join(self.claim.region.besides_a_ball(self.claim.columns) + on_top) or "each sample's own region"

    def column(self, radius: Radius) -> str:
        held = "within limits" if self.regression else "certified"
        return f"{held} {'under' if radius is None else 'at'} {self.at(radius)}"

    def upper_column(self, radius: Radius) -> str:
        return "upper" if radius is None else f"upper at {self.at(radius)}"

    def class_name(self, label: int | None) -> str:
        return str(label if label is None else self.class_names.get(label, label))
