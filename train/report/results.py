"""One method's records for one model, and the words for what they speak of."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from certlight.certify.methods import kind_of
from certlight.certify.results.metrics import is_ball, is_curve, listed, reported_radii, threat_of
from certlight.certify.results.records import Record
from certlight.certify.results.summary import changes_in, describe, grounds, round_down
from certlight.certify.settings import Settings
from certlight.train.report.naming import Origin

NO_LABELS = "there are no labels, so the model's own predictions are certified"
_MOST_RADII = 4  # in the headline, of a curve for which none were named
_CHOOSE_SAMPLES = ("data", "data.source", "data.val_size", "data.resize")


@dataclass(eq=False)
class Result:
    """What a report knows of them.

    Attributes:
        name: Of its folder.
        entry: The method's settings, as `certify.results.summary` takes them.
        samples: How many were asked for. Shares are of this number, since the easy samples tend to end first.
        split: test, validation, or for a published log, logged.
        described: What a result folder's summary says of the data.
        checkpoint: The name of the file, if `fit` wrote it.
        stem: Of its files, where several callbacks ran one method.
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
    stem: str | None = None
    epoch: int | None = None
    has_namesake: bool = False  # whether only its folder tells it from another result

    @property
    def kind(self) -> type[Settings]:
        return kind_of(self.method)

    @property
    def settings(self) -> dict[str, Any]:
        return self.entry.get("settings", {})

    @property
    def key(self) -> str:
        return self.stem or self.method

    @property
    def data(self) -> str:
        return Path(self.described.get("name", "")).name

    @property
    def columns(self) -> list[str] | None:
        return self.described.get("columns")

    @property
    def regression(self) -> bool:
        return bool(self.records) and self.records[0].label is None

    @property
    def labelled(self) -> bool:
        """If not, it has no clean accuracy."""
        return not self.regression and self.described.get("labelled", True)

    @property
    def complete(self) -> bool:
        return len(self.records) >= self.samples

    @property
    def status(self) -> str:
        return "complete" if self.complete else f"incomplete: {len(self.records)} of {self.samples}"

    @property
    def title(self) -> str:
        title = self.origin.title + f", {self.checkpoint or self.split}" * bool(self.origin.settings)
        return title + f" ({self.name})" * (self.has_namesake and title != self.name)

    @property
    def label(self) -> str:
        return f"{self.title}, {self.key}" + f" ({self.status})" * (not self.complete)

    @property
    def threat(self) -> str:
        return threat_of(self.method, self.entry)

    @property
    def statement(self) -> str:
        sample = f"{self.samples} {self.split} samples" + f" at epoch {self.epoch}" * (self.epoch is not None)
        if self.described:
            sample = f"{self.samples} of the {self.described['size']} test samples of {self.described['name']}"
        sample += "" if self.labelled or self.regression else f"; {NO_LABELS}"
        return "; ".join([describe(self.method, self.entry), sample, *grounds(self.entry, self.records)])

    @property
    def caption(self) -> str:
        return f"{self.label}: {self.statement}"

    @property
    def sample_key(self) -> Hashable:
        """The same for results on the same samples."""
        data = tuple(value for key, value in self.origin.settings.items() if key in _CHOOSE_SAMPLES)
        return self.described.get("sha256") or (self.split, data, tuple((r.index, r.label) for r in self.records))

    @property
    def question(self) -> Hashable:
        """The same for results whose radii mean the same."""
        units = (repr(self.settings.get(key)) for key in ("tolerance", "eps_scale", "range", "region"))
        return self.threat if is_ball(self.threat) else self.at(None), *units

    @cached_property
    def headline_radii(self) -> list[float | None]:
        """Those that were asked for, or else a few along the curve. None stands for a threat that has no radius."""
        if not self.kind.proves:
            return []
        if not is_ball(self.threat) or "region" in self.settings:
            return [None]
        radii = reported_radii(self.method, self.entry, self.records)
        if not is_curve(self.method, self.entry):
            return [*radii] or [None]
        asked = listed(self.settings.get("eps")) if not self.kind.staged else []
        named = [radius for radius in asked or self.entry.get("radii", []) if self.speaks_of(radius)]
        step = 1 + (len(radii) - 2) // _MOST_RADII if len(radii) > 1 else 1
        return [*(named or radii[step::step] or radii)]

    def speaks_of(self, radius: float | None) -> bool:
        if radius is not None and is_curve(self.method, self.entry):
            return radius < (self.entry.get("max_radius") or np.inf)
        return radius in self.headline_radii

    def certified(self, radius: float | None) -> set[int]:
        """The samples' indices."""
        return {
            r.index for r in self.records if (r.verdict == "certified" if radius is None else r.certified_at(radius))
        }

    def share_certified(self, radius: float) -> float:
        return float(len(self._proved) - np.searchsorted(self._proved, radius)) / self.samples

    @cached_property
    def _proved(self) -> np.ndarray:
        return np.sort([r.radius for r in self.records if r.certified_at(0) and r.radius is not None])

    def at(self, radius: float | None) -> str:
        """The threat in its own terms."""
        if radius is not None:
            return f"{self.threat} {round_down(radius)}"
        on_top = [f"ℓ∞ {round_down(eps)}" for eps in listed(self.settings.get("eps"))]
        return ", ".join(changes_in(self.settings) + on_top) or "each sample's own region"

    def column(self, radius: float | None) -> str:
        held = "within limits" if self.regression else "certified"
        return f"{held} {'under' if radius is None else 'at'} {self.at(radius)}"

    def class_name(self, label: int | None) -> str:
        classes = self.described.get("classes")
        return classes[label] if classes and label is not None and label < len(classes) else str(label)
