"""What the cascade reports about a query."""

from dataclasses import dataclass
from math import isfinite
from typing import Literal

from torch import Tensor

from certify.bounds.rounding import FLOAT64_ERROR
from certify.exact.problem import Problem


@dataclass(frozen=True)
class Finding:
    """The answer to one query. `point` and `outputs` are those of a counterexample that the model itself gave."""

    key: int
    verdict: Literal["certified", "falsified", "unknown"]
    lower: float | None
    upper: float | None
    decided_by: str | None
    reason: str | None
    unstable: int
    seconds: float
    point: Tensor | None
    outputs: Tensor | None


def findings_of(problem: Problem, stage: str, failure: str | None, which: Tensor | None = None) -> list[Finding]:
    lower, upper = (problem.lower - FLOAT64_ERROR * problem.scale).amin(1), problem.upper.amin(1)
    columns = (problem.keys, problem.certified, problem.falsified, lower, upper, problem.unstable, problem.seconds)
    rows = list(zip(*(column.tolist() for column in columns), strict=True))
    blurred, findings = (problem.tolerance > problem.upper).any(1).tolist(), []
    for i in range(len(problem)) if which is None else which.nonzero().flatten().tolist():
        key, certified, falsified, low, high, unstable, seconds = rows[i]
        loose = "rounding could exceed the margin" if blurred[i] else "the bounds are too loose"
        reason = "rounding could exceed the margin" if low > 0 else failure or loose
        findings.append(
            Finding(
                key=key,
                verdict="falsified" if falsified else "certified" if certified else "unknown",
                lower=low if isfinite(low) else None,
                upper=high if isfinite(high) else None,
                decided_by=stage if certified or falsified else None,
                reason=None if certified or falsified else reason,
                unstable=unstable,
                seconds=seconds,
                point=problem.point[i].to("cpu", copy=True) if falsified else None,
                outputs=problem.outputs[i].to("cpu", copy=True) if falsified else None,
            )
        )
    return findings
