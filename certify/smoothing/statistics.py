"""What counts of votes prove about probabilities. Each statement is false with probability at most `alpha`."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike
from scipy import special


def lower_bound(hits: ArrayLike, n: int, alpha: float) -> np.ndarray:
    """The one-sided Clopper–Pearson bound, for an `n` that was fixed before drawing."""
    k = np.asarray(hits, dtype=np.float64)
    return np.where(k > 0, special.betaincinv(np.maximum(k, 1), n - k + 1, alpha), 0.0)


def upper_bound(hits: ArrayLike, n: int, alpha: float) -> np.ndarray:
    return 1 - lower_bound(np.subtract(n, hits), n, alpha)


def leads(first: ArrayLike, second: ArrayLike, alpha: float) -> np.ndarray:
    """Whether the two-sided binomial test tells the largest count from the second largest."""
    a, b = np.asarray(first), np.asarray(second)
    return (a > b) & (2 * special.betainc(a, b + 1, 0.5) <= alpha)


def log_wealth(hits: ArrayLike, n: int, p: ArrayLike) -> np.ndarray:
    """The evidence against probability `p`: a mixture of likelihood ratios (Voráček 2024).

    At the true `p` the wealth is a martingale, so it ever reaches 1/α with probability at most α (Ville).
    """
    k = np.asarray(hits, dtype=np.float64)
    mixture = special.betaln(k + 0.5, n - k + 0.5) - math.log(math.pi)
    return mixture - special.xlogy(k, p) - special.xlog1py(n - k, np.negative(p))


def unanimous_sequential_bound(n: int, alpha: float) -> float:
    """The largest probability that `n` unanimous votes prove in the sequential test."""
    return math.exp((math.log(alpha) + float(log_wealth(n, n, 1.0))) / n)


def looks(n: int) -> Iterator[int]:
    """The draw counts at which the sequential test looks. They are fixed, so batching cannot change a verdict."""
    drawn = 0
    while drawn < n:
        drawn = min(n, drawn + 32 * max(1, drawn // 256))
        yield drawn
