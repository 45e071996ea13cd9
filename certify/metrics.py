"""The logged metrics: each is the mean of one value of a record."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torchmetrics import MeanMetric

from certify.records import Record


class RecordMean(MeanMetric):
    """The mean of `value(record)` over the records that have one; NaN if none has."""

    def __init__(self, value: Callable[[Record], float | None]) -> None:
        super().__init__(sync_on_compute=False)  # records are gathered, since they are written out too
        self.value = value

    def of(self, records: Iterable[Record]) -> float:
        values = [value for value in map(self.value, records) if value is not None]
        self.reset()
        return float(self(torch.tensor(values, dtype=torch.float32))) if values else math.nan


def exact_metrics() -> dict[str, RecordMean]:
    """The true robust accuracy lies between `certified_acc` and `upper_acc`."""
    return {
        "certified_acc": RecordMean(lambda record: record.verdict == "certified"),
        "upper_acc": RecordMean(lambda record: record.verdict in ("certified", "unknown")),
        "unstable_relus": RecordMean(lambda record: record.unstable_relus),
    }


def smoothing_metrics(radii: Sequence[float]) -> dict[str, RecordMean]:
    """An abstention counts as wrong."""

    def at(radius: float) -> RecordMean:
        return RecordMean(lambda record: record.certified_at(radius))

    return {f"certified_acc_{float(radius)}": at(radius) for radius in radii}


def predict_metrics() -> dict[str, RecordMean]:
    return {
        "predict_acc": RecordMean(lambda record: record.verdict == "correct"),
        "abstain": RecordMean(lambda record: record.verdict == "abstained"),
    }


def lipschitz_metrics() -> dict[str, RecordMean]:
    return {
        "certified_acc": RecordMean(lambda record: record.verdict == "certified"),
        "mean_radius": RecordMean(lambda record: record.radius or 0.0),
    }
