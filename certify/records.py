"""The one record that every method yields for a sample."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import numpy as np

FORMAT = 1

Verdict = Literal["certified", "falsified", "misclassified", "abstained", "unknown", "correct"]


@dataclass(frozen=True, kw_only=True)
class Record:
    """What one method found out about one sample. A field that does not apply is None.

    Attributes:
        index: The sample's position in its data set.
        prediction: None when a smoothed classifier abstains.
        radius: The prediction is proved not to change within this distance, in pixel units.
        radius_upper: The distance of the nearest known counterexample.
        margin_lower: A lower bound on the label's least lead over any other class, within the allowed set.
        margin_upper: The least such lead that was seen at an actual input.
        decided_by: The stage that gave the verdict.
        reason: Why the verdict is `unknown`.
        draws: The noisy inputs that were classified.
        unstable_relus: The ReLUs whose sign the bounds left open.
        seconds: Time spent; a batch's time is split evenly among its samples.
        counterexample: An allowed input that the model, run again, gave `counterexample_class`.
    """

    index: int
    label: int
    prediction: int | None
    verdict: Verdict
    radius: float | None = None
    radius_upper: float | None = None
    margin_lower: float | None = None
    margin_upper: float | None = None
    decided_by: str | None = None
    reason: str | None = None
    draws: int | None = None
    unstable_relus: int | None = None
    seconds: float = 0.0
    counterexample_class: int | None = None
    counterexample: np.ndarray | None = field(default=None, repr=False, compare=False)

    def certified_at(self, radius: float) -> bool:
        """Whether the sample is classified correctly, and provably so within `radius`."""
        return self.prediction == self.label and self.radius is not None and self.radius >= radius

    def to_row(self) -> dict[str, Any]:
        """The record as a line of a result file. The counterexample is stored apart."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "counterexample"} | {"format": FORMAT}

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> Record:
        return cls(**{key: value for key, value in row.items() if key != "format"})
