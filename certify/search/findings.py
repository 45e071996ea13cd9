"""What the cascade reports about each sample of a question."""

from dataclasses import dataclass, replace
from math import isfinite
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from certlight.certify.bounds.ledger import step
from certlight.certify.devices import download
from certlight.certify.graph import TINY
from certlight.certify.graph.modules import dtype_of
from certlight.certify.results.records import ONLY_REAL, PENDING, Record
from certlight.certify.search.memory import positions_of
from certlight.certify.search.problem import Problem
from certlight.certify.settings import Arithmetic

UNFINISHED = "the least margin was not found"


@dataclass(frozen=True)
class Finding:
    """The answer for one sample. The user's model itself gave the `outputs` for the `counterexample`."""

    key: int
    verdict: Literal["certified", "falsified", "unknown"]
    arithmetic: Arithmetic
    lower: float | None = None
    upper: float | None = None
    decided_by: str | None = None
    reason: str | None = None
    unstable: int | None = None
    seconds: float = 0.0
    counterexample: Tensor | None = None
    outputs: Tensor | None = None
    parameters: dict[str, float] | None = None
    best_point: Tensor | None = None  # in a search for the least margin, the point at which `upper` was met
    to_remember: Tensor | None = None  # for a caller that keeps a `Memory`, unless the best point is the centre
    trusted: bool = False
    proof: bytes | None = None

    def record(self, index: int, label: int | None, prediction: int | None) -> Record:
        return Record(
            index=index,
            label=label,
            prediction=prediction,
            verdict=self.verdict,
            margin_lower=self.lower,
            margin_upper=self.upper,
            decided_by=self.decided_by,
            reason=self.reason,
            arithmetic=self.arithmetic,
            trusted=self.trusted,
            unstable_relus=self.unstable,
            seconds=self.seconds,
            counterexample=None if self.counterexample is None else _narrowed(self.counterexample).numpy(),
            counterexample_class=None if self.outputs is None or label is None else int(self.outputs.argmax()),
            counterexample_parameters=self.parameters,
            proof=self.proof,
        )


def _narrowed(point: Tensor) -> Tensor:
    """As float32, unless that would make it another point."""
    return point.float() if torch.equal(point.float().to(point.dtype), point) else point


class _Values(NamedTuple):
    """What a finding needs to know of one sample."""

    ended: bool
    key: int
    certified: bool
    falsified: bool
    is_open: bool
    overflows: bool
    nearly_proved: bool
    trusted: bool
    lower: float
    upper: float
    unstable: int
    seconds: float


class Ending(NamedTuple):
    """The work on `which` of a problem's samples, by default all, has ended at `stage`."""

    problem: Problem
    stage: str
    failure: str | None
    which: Tensor | None = None

    def needs_second_look(self) -> list[bool]:
        """For each sample, whether it might have been settled, were it not for float32's rounding."""
        problem = self.problem
        if problem.rounding.arithmetic == "real" or self.failure in ("timeout", PENDING):
            return [False] * len(problem)
        unsettled = ~problem.certified & ~problem.seen.falsified
        return (unsettled & (problem.unprovable | problem.proved.overflows | _nearly_proved(problem))).tolist()

    def findings(self) -> dict[int, Finding]:
        """By the samples' rows in the problem."""
        problem = self.problem
        rows = {row: values for row, values in enumerate(self._on_the_host()) if values.ended}
        points = inputs = outputs = problem.seen.point
        if problem.minimise or any(values.falsified for values in rows.values()):
            inputs = problem.region.inputs(points)
            if inputs is not points:  # they were worked out, and the model got them in its own type
                inputs = inputs.to(dtype_of(problem.model))
            points, inputs, outputs = download(points, inputs, problem.seen.outputs)
        to_remember = self._to_remember()
        findings = {}
        for row, values in rows.items():
            finding = Finding(
                key=values.key,
                verdict="falsified" if values.falsified else "certified" if values.certified else "unknown",
                arithmetic=problem.rounding.arithmetic,
                lower=_reported(values.lower),
                upper=values.upper if isfinite(values.upper) else None,
                reason=self._reason(values),
                unstable=None if problem.region.in_cells else values.unstable,
                seconds=values.seconds,
                best_point=points[row].clone() if problem.minimise else None,
                to_remember=to_remember[row].clone() if row in to_remember else None,
                trusted=values.trusted,
            )
            if finding.verdict != "unknown":
                finding = replace(finding, decided_by=self.stage, proof=_proof(problem, row, values.falsified))
            if values.falsified:
                finding = replace(
                    finding,
                    counterexample=inputs[row].clone(),
                    outputs=outputs[row].clone(),
                    parameters=problem.region.parameters(points[row]),
                )
            findings[row] = finding
        return findings

    def _to_remember(self) -> dict[int, Tensor]:
        """By row. A problem that goes to the background has not been searched yet."""
        problem = self.problem
        if problem.question.recalled is None or self.failure == PENDING:
            return {}
        points = problem.seen.point
        has_moved = (points != problem.region.centre).flatten(1).any(1)
        positions, has_moved = download(positions_of(problem.region, points), has_moved)
        return {row: positions[row] for row in has_moved.nonzero().flatten().tolist()}

    def _on_the_host(self) -> list[_Values]:
        """Each sample's values, with one wait for the device."""
        problem = self.problem
        proved = problem.proved
        columns = {
            "ended": torch.ones_like(problem.seen.falsified) if self.which is None else self.which,
            "key": problem.question.keys,
            "certified": problem.certified,
            "falsified": problem.seen.falsified,
            "is_open": problem.open.any(1),
            "overflows": proved.overflows,
            "nearly_proved": _nearly_proved(problem),
            "trusted": proved.trusted,
            "lower": torch.where(proved.overflows, torch.nan, proved.lower.amin(1)),
            "upper": problem.seen.upper.amin(1),
            "unstable": proved.unstable,
            "seconds": problem.seconds,
        }
        on_host = download(*(columns[name] for name in _Values._fields))
        return [_Values(*row) for row in zip(*(column.tolist() for column in on_host), strict=True)]

    def _reason(self, values: _Values) -> str | None:
        """Why there is no verdict, or why the search for the least margin stopped short beside one."""
        if values.certified or values.falsified:
            return f"{UNFINISHED}: {self.failure}" if values.is_open and self.failure else None
        if self.failure:
            return self.failure
        if values.overflows:
            return "the bounds are so loose or large that rounding could overflow"
        return "rounding could exceed the margin" if values.nearly_proved else "the bounds are too loose"


def _reported(bound: float) -> float | None:
    """Where only the sign was proved, the bound is the least number that counts as positive. That reads as 0."""
    if not isfinite(bound):
        return None
    return 0.0 if 0 < bound <= 4 * TINY else bound


def _proof(problem: Problem, sample: int, falsified: bool) -> bytes | None:
    if not problem.ledger:
        return None
    point = problem.seen.point[sample].flatten()
    return step("witness", point=point) if falsified else b"".join(problem.ledger.steps[sample])


def _nearly_proved(problem: Problem) -> Tensor:
    """Whether a bound misses by about what rounding took from it. Intervals lose more than CROWN was seen to."""
    proved = problem.proved
    return (proved.lower.amin(1) >= -4 * proved.rounding_cost) | proved.cell_lost_to_rounding


def after_second_look(first: Finding, real: Finding) -> Finding:
    """What holds in float32, given the `first` finding there and another in real arithmetic."""
    known = replace(
        first, seconds=first.seconds + real.seconds, upper=first.upper if real.upper is None else real.upper
    )
    if real.verdict == "falsified":  # the model itself gave the counterexample
        return replace(
            real, lower=known.lower, seconds=known.seconds, arithmetic=known.arithmetic, trusted=known.trusted
        )
    if real.verdict == "certified":
        return replace(known, reason=ONLY_REAL, trusted=first.trusted or real.trusted)
    return replace(known, reason=real.reason)
