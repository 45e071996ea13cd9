"""For `check --redraw`: draws the votes of stored records again, and holds the records to what those prove."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from certlight.certify.proofs.files import Files
from certlight.certify.proofs.votes import is_assumed, proved_radius
from certlight.certify.results.records import Record
from certlight.certify.smoothing.certifiers import Predict, Smoothing
from certlight.certify.smoothing.inputs import InFloat32, NoisyInputs

# Another runtime rounds differently, which turns a vote now and then.
_MOST_TURNED = 1e-4  # as a share of the votes
MOST_SHORTFALL = 0.001  # of a radius, in units of σ


class Redrawn(NamedTuple):
    """What the new votes showed.

    Attributes:
        failed: The samples whose votes, class or radius they do not confirm.
        shortfall: By how much, at most, they prove less than the radii of the others. Whoever accepts those says so.
    """

    failed: list[int]
    shortfall: float


def redraw(
    files: Files, method: str, model: nn.Module, on_record: Callable[[Record], None] = lambda record: None
) -> Redrawn:
    """`method` is smoothing or predict, and `model` is the user's, on the device that is to run it."""
    settings = files.index["methods"][method]["settings"]
    records = {record["index"]: record for record in files.records(method)}
    failed = []
    shortfall = 0.0
    for assumed in (False, True):
        indices = [index for index, record in records.items() if is_assumed(record) == assumed]
        for again in _drawn(files, method, model, indices, assumed):
            on_record(again)
            lacking = _lacking(records[again.index], again, settings)
            if lacking is None or not lacking <= MOST_SHORTFALL * settings["sigma"]:
                failed.append(again.index)
            else:
                shortfall = max(shortfall, lacking)
    return Redrawn(sorted(failed), shortfall)


def _lacking(record: dict[str, Any], again: Record, settings: dict[str, Any]) -> float | None:
    """How much of a record's radius the new votes leave unproved. None if they are others, or for another class."""
    if record["prediction"] is None:  # an abstention claims nothing
        return 0.0
    if record["prediction"] != again.prediction:
        return None
    assert again.votes
    turned = max(abs(old - new) for old, new in zip(record["votes"], again.votes, strict=True))
    if turned > 1 + _MOST_TURNED * again.votes[2]:
        return None
    if record["radius"] is None:
        return 0.0
    # The sequential test's votes would prove a little more than the radius that it tested.
    proved = again.radius if settings.get("radius") else proved_radius(settings, again.votes, is_assumed(record))
    return max(0.0, record["radius"] - (proved or 0.0))


class _AsInFormat2:
    """Format 2 added its noise in float32."""

    def _inputs(self: Any, example: Tensor) -> NoisyInputs:
        return InFloat32(self.distribution, example, self._scale(example))


def _drawn(files: Files, method: str, model: nn.Module, indices: list[int], assumed: bool) -> Iterator[Record]:
    kind: Any = Smoothing if method == "smoothing" else Predict
    if assumed:
        kind = type(kind.__name__, (_AsInFormat2, kind), {})
    entry = files.index["methods"][method]
    names = {each.name for each in fields(kind)}
    certifier = kind(**{name: value for name, value in entry["settings"].items() if name in names})
    rows, x, _, layout = files.samples
    size = max(1, 2**23 // x[0].size)
    for start in range(0, len(indices), size):
        part = indices[start : start + size]
        flat = x[[rows[index] for index in part]].reshape(len(part), -1)
        yield from certifier.stream(model, torch.tensor(flat[:, layout]).contiguous(), None, part)
