"""What the stored votes of smoothing prove. That they were drawn honestly is not shown here."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from certlight.certify.proofs import NoEvidenceError, require
from certlight.certify.proofs.files import Files

VOTE_SETTINGS = {"sigma", "noise", "n", "n0", "alpha", "radius", "two_sided", "shared_noise", "precision"}
VOTE_SETTINGS |= {"independent_rows", "denoiser", "denoiser_sha256"}

# The law of a noisy input is within this total variation of the exact one. Discrete noise has a bound of its own.
ALLOWANCE = 2.0**-23


class Law(NamedTuple):
    """Of one input's noise, in units of σ.

    Attributes:
        beyond: How far beyond the median it leaves a probability q < 1.
        tail: The inverse of that.
    """

    norm: str
    beyond: Callable[[float], float]
    tail: Callable[[float], float]


_GAUSSIAN = Law("2", lambda q: -NormalDist().inv_cdf(q), lambda t: math.erfc(t / math.sqrt(2)) / 2)
NOISES = {
    "gaussian": _GAUSSIAN,
    "discrete": _GAUSSIAN,
    "laplace": Law(
        "1",
        lambda q: math.copysign(math.log(2 * min(q, 1 - q)), 0.5 - q) / math.sqrt(2),
        lambda t: 0.5 - math.copysign(math.expm1(-math.sqrt(2) * abs(t)), t) / 2,
    ),
    "uniform": Law("1", lambda q: math.sqrt(12) * (0.5 - q), lambda t: min(1, max(0, 0.5 - t / math.sqrt(12)))),
}


def _log_tail(k: int, n: int, q: float) -> float:
    """Of at most k among n, for a q at which the mean is not far under k. Later terms are too small to count."""
    j = np.arange(k, max(0, k - 40 - 40 * math.isqrt(k)), -1)
    ratios = np.cumsum(np.log(j / (n - j + 1) * ((1 - q) / q)))
    ways = math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
    return ways + k * math.log(q) + (n - k) * math.log1p(-q) + float(np.logaddexp.reduce(ratios, initial=0))


def _log_wealth(k: int, n: int, q: float) -> float:
    """The sequential test's evidence against q (Voráček 2024)."""
    mixture = math.lgamma(k + 0.5) + math.lgamma(n - k + 0.5) - math.lgamma(n + 1) - math.log(math.pi)
    return mixture - k * math.log(q) - (n - k) * math.log1p(-q)


@lru_cache(2**16)
def highest_share(k: int, n: int, alpha: float, sequential: bool = False) -> float:
    """The largest probability that k among n do not rule out. Unless `sequential`, this is Clopper and Pearson's."""
    low, high = max(0, k - (0 if sequential else 8 * math.sqrt(k))) / n, 1 - 2.0**-53
    while low < (q := (low + high) / 2) < high:
        unlikely = -_log_wealth(k, n, q) if sequential else _log_tail(k, n, q)
        low, high = (low, q) if unlikely <= math.log(alpha) else (q, high)
    return high


def is_assumed(record: dict[str, Any]) -> bool:
    """Whether the votes are of format 2 or before, and prove a radius only under that format's assumptions."""
    return record.get("format", 1) <= 2 or record.get("arithmetic") == "assumed"


def proved_radius(settings: dict[str, Any], votes: Sequence[int], assumed: bool) -> float:
    """The distance at which the two classes' probabilities could meet, less the allowance here and there."""
    hits, rival, n = votes
    alpha = settings["alpha"]
    law = NOISES[settings["noise"]]
    error = 0.0 if assumed or settings["noise"] == "discrete" else ALLOWANCE
    if settings.get("two_sided"):
        others = highest_share(n - hits, n, alpha / 2)
        runner_up = highest_share(rival, n, alpha / 2)
    else:
        others = runner_up = highest_share(n - hits, n, alpha, bool(settings.get("radius")))
    if max(others, runner_up) + error >= 1:
        return -math.inf
    top = law.beyond(others + error)
    second = -law.beyond(runner_up + error)
    tie = law.tail((top + second) / 2)
    if not error < tie < 1 - error:
        return -math.inf
    radius = min(top - law.beyond(tie - error), law.beyond(tie + error) - second)
    return settings["sigma"] * (radius + 1e-10 + 1e-14 * n)  # the logarithms of large factorials lose that much


def check_votes(files: Files, method: str, record: dict[str, Any]) -> None:
    """For a record with a prediction."""
    entry = files.index["methods"][method]
    settings = entry["settings"]
    if not record.get("votes") or settings["noise"] not in NOISES:
        raise NoEvidenceError("the record holds no votes, or there is no rule for its noise")
    hits, rival, n = map(int, record["votes"])
    alpha = settings["alpha"]
    require(min(hits, rival) >= 0 and 0 < hits + rival <= n <= min(settings["n"], 10**12), "the votes do not add up")
    stops_early = bool(settings.get("radius"))
    require(0 < alpha < 1 and (stops_early or n == settings["n"]), "the votes are not those that the settings ask for")
    if method == "predict":
        clear = hits > rival and _log_tail(rival, hits + rival, 0.5) <= math.log(alpha / 2) + 1e-9
        return require(clear and record["radius"] is None, "the votes do not tell the two classes apart")
    if is_assumed(record) and "allowance" in entry and entry["totals"]:
        require(bool(entry["totals"].get("assumed")), "it is marked as of format 2, but the summary counts none such")
    most = proved_radius(settings, (hits, rival, n), is_assumed(record))
    return require(0 <= record["radius"] <= most, f"the votes prove a radius of only {max(0, most):.6g}")
