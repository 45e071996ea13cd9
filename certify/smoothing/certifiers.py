"""CERTIFY and PREDICT (Cohen, Rosenfeld and Kolter 2019), and the sequential test at given radii."""

import bisect
import math
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn

from certify.certifier import Certifier, check_labels, device_of, pixels
from certify.errors import InputError
from certify.records import Record, Verdict
from certify.smoothing import statistics
from certify.smoothing.forward import MOST_IMAGES, PRECISIONS, Forward
from certify.smoothing.noise import make_noise
from certify.smoothing.sampling import NoiseStream, Poll

MAX_DRAWS = 10**12


class Outcome(NamedTuple):
    """What the votes on one image showed. `prediction` is None on abstention."""

    prediction: int | None
    radius: float | None
    draws: int


class _Voting(Certifier):
    """What CERTIFY and PREDICT share: the options, the noise streams, and the walk over the images."""

    _success: ClassVar[Verdict]
    _key: ClassVar[int]

    # Another lane is other noise from the same seed. A checkpoint that was chosen for its votes under some noise is
    # not independent of that noise, so the callbacks keep off lane 0.
    lane = 0

    def __init__(
        self,
        sigma: float,
        noise: str,
        n: int,
        alpha: float,
        shared_noise: bool,
        batch_size: int | None,
        precision: str,
        compile: bool,
        seed: int,
    ) -> None:
        self.noise = make_noise(noise, sigma)
        self.sigma, self.norm = self.noise.sigma, self.noise.norm
        if not 0 < alpha < 1:
            raise InputError(f"alpha is a probability of failure, such as 0.001, and must lie in (0, 1); got {alpha}")
        if str(precision) not in PRECISIONS:
            raise InputError(f"unknown precision {precision!r}; choose from {', '.join(PRECISIONS)}")
        self.n, self.alpha, self.seed = whole("n", n), float(alpha), whole("seed", seed, 0, 2**64)
        self.batch_size = None if batch_size is None else whole("batch_size", batch_size)
        self.shared_noise, self.precision, self.compile = shared_noise, str(precision), compile

    def settings(self) -> dict[str, Any]:
        names = ("n", "alpha", "shared_noise", "precision", "seed")
        return {"sigma": self.sigma, "noise": self.noise.name} | {name: getattr(self, name) for name in names}

    def check(self, model: nn.Module, x: Tensor) -> None:
        super().check(model, x)
        self.noise.check(x)

    def _check(self, model: nn.Module, x: Tensor) -> None:
        Forward(model, x, self.noise, self.batch_size, self.precision)

    def _records(self, model: nn.Module, x: Tensor, y: Tensor, indices: Sequence[int]) -> Iterator[Record]:
        self.noise.check(x)
        device = device_of(model)
        forward = Forward(model, pixels(x[:2], device), self.noise, self.batch_size, self.precision, self.compile)
        check_labels(y, forward.classes)

        def stream(*key: int) -> NoiseStream:
            return NoiseStream(self.noise, x.shape[1:], device, self.seed, (self._key, self.lane, *key))

        together = max(forward.images, min(forward.batch_size // self.n, MOST_IMAGES))
        for start in range(0, len(x), together):
            began, part = time.perf_counter(), slice(start, start + together)
            streams = [stream()] if self.shared_noise else [stream(index) for index in indices[part]]
            outcomes = self._decide(Poll(forward, pixels(x[part], device), streams))
            seconds = (time.perf_counter() - began) / len(outcomes)
            for index, label, (prediction, radius, draws) in zip(
                indices[part], y[part].tolist(), outcomes, strict=True
            ):
                wrong: Verdict = "abstained" if prediction is None else "misclassified"
                yield Record(
                    index=index,
                    label=label,
                    prediction=prediction,
                    verdict=self._success if prediction == label else wrong,
                    radius=radius,
                    decided_by=self.method,
                    draws=draws,
                    seconds=seconds,
                )

    @abstractmethod
    def _decide(self, poll: Poll) -> list[Outcome]: ...


class Smoothing(_Voting):
    """CERTIFY for the smoothed classifier g(x), the most likely class of `model`(x + noise).

    For each image, with probability at least 1 − `alpha` over the noise, it abstains or else g gives the record's
    prediction at every input within the record's radius (open ball, ℓ`norm`). That says nothing about `model`
    itself. The model must treat the images of a batch independently. Except with `noise="discrete"`, the proof
    takes x + noise to be exact, and the model to be blind to its rounding.

    Args:
        sigma: The noise's standard deviation on each pixel.
        noise: `gaussian` or `discrete` for ℓ2; `laplace` or `uniform` for ℓ1.
        n0: The draws that choose the class. They are never counted.
        n: The draws that are counted; with `radius`, at most so many.
        radius: Test only these radii, and stop drawing once each is decided. The record holds the largest that was
            proved, and is an abstention if none was.
        two_sided: Bound the runner-up too, with `alpha`/2 for each bound. Choose this before seeing any result.
        shared_noise: All images get the same draws. That is faster, but their failures are no longer independent.
        batch_size: Noisy inputs in a forward pass; by default chosen for the network and the device.
        precision: `32`, `bf16` or `16`, for the network. The noise is always float32.
        compile: Run the network through `torch.compile`.
    """

    method = "smoothing"
    _success, _key = "certified", 0

    def __init__(
        self,
        sigma: float,
        *,
        noise: str = "gaussian",
        n0: int = 100,
        n: int = 100_000,
        alpha: float = 0.001,
        radius: float | Sequence[float] | None = None,
        two_sided: bool = False,
        shared_noise: bool = True,
        batch_size: int | None = None,
        precision: str = "32",
        compile: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(sigma, noise, n, alpha, shared_noise, batch_size, precision, compile, seed)
        self.n0, self.two_sided = whole("n0", n0), two_sided
        self.radii = None if radius is None else sorted_radii(radius)
        if two_sided and self.radii:
            raise InputError("the sequential test at a given radius is one-sided; drop either radius or two_sided")
        self.check_reachable(self.radii[-1] if self.radii else 0)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"n0": self.n0, "radius": self.radii, "two_sided": self.two_sided}

    @property
    def max_radius(self) -> float:
        """What `n` unanimous votes prove."""
        return self._unanimous_radius(self.n)

    def check_reachable(self, radius: float) -> None:
        """Raise `InputError` if no sample could be certified at `radius`."""
        if self.max_radius <= radius:
            raise InputError(
                f"no sample can be certified at radius {radius:g} with n = {self.n}, sigma = {self.sigma:g} and "
                f"alpha = {self.alpha:g}, where radii end at {max(0, math.floor(self.max_radius * 1e3) / 1e3):g}; "
                + _enough_draws(lambda n: self._unanimous_radius(n) > radius)
            )

    def _unanimous_radius(self, n: int) -> float:
        if self.radii:
            p = statistics.unanimous_sequential_bound(n, self.alpha)
            return float(self.noise.radius(p, 1 - p))
        return float(self._radius(np.array(n), np.array(0), n, pixels=1))

    def _radius(self, hits: np.ndarray, rival: np.ndarray, n: int, pixels: int) -> np.ndarray:
        if self.two_sided:
            half = self.alpha / 2
            p_a, p_b = statistics.lower_bound(hits, n, half), statistics.upper_bound(rival, n, half)
            return self.noise.radius(p_a, p_b, pixels)
        p = statistics.lower_bound(hits, n, self.alpha)
        return self.noise.radius(p, 1 - p, pixels)

    def _decide(self, poll: Poll) -> list[Outcome]:
        chosen = poll.count(self.n0)[:, :-1].argmax(axis=1)
        if self.radii:
            return self._test(poll, chosen, np.array(self.radii))
        radii = self._radius(*_with_rival(poll.count(self.n), chosen), self.n, poll.pixels)
        draws = self.n0 + self.n
        return [
            Outcome(int(c), float(r), draws) if r > 0 else Outcome(None, None, draws)
            for c, r in zip(chosen, radii, strict=True)
        ]

    def _test(self, poll: Poll, chosen: np.ndarray, radii: np.ndarray) -> list[Outcome]:
        """The sequential test. Any false pass needs the wealth at the true p to reach 1/α, so all radii share α."""
        needed, enough = self.noise.threshold(radii, poll.pixels), -math.log(self.alpha)
        hits, draws = np.zeros((2, len(poll)), dtype=np.int64)
        passed, decided = np.zeros((2, len(poll), len(radii)), dtype=bool)
        active, drawn = np.arange(len(poll)), 0
        for look in statistics.looks(self.n):
            hits[active] += _with_rival(poll.count(look - drawn), chosen[active])[0]
            draws[active] = drawn = look
            k = hits[active, None]
            known = statistics.log_wealth(k, drawn, np.minimum(needed, 1)) >= enough
            passed[active] |= known & (k > needed * drawn)
            decided[active] |= known
            going = np.logical_not(decided[active].all(axis=1))
            if not going.any():
                break
            active = active[going]
            poll.keep(going)
        return [
            Outcome(int(c), float(radii[row].max()), int(d)) if row.any() else Outcome(None, None, int(d))
            for c, row, d in zip(chosen, passed, self.n0 + draws, strict=True)
        ]


class Predict(_Voting):
    """PREDICT: for each image, with probability at least 1 − `alpha`, it abstains or gives the smoothed class.

    It proves no radius. The arguments and assumptions are those of `Smoothing`; the draws are its own.
    """

    method = "predict"
    _success, _key = "correct", 1

    def __init__(
        self,
        sigma: float,
        *,
        noise: str = "gaussian",
        n: int = 1000,
        alpha: float = 0.001,
        shared_noise: bool = True,
        batch_size: int | None = None,
        precision: str = "32",
        compile: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(sigma, noise, n, alpha, shared_noise, batch_size, precision, compile, seed)
        if not statistics.leads(self.n, 0, alpha):
            raise InputError(
                f"no sample can pass PREDICT with n = {self.n} and alpha = {alpha:g}, even with unanimous votes; "
                + _enough_draws(lambda n: bool(statistics.leads(n, 0, alpha)))
            )

    def _decide(self, poll: Poll) -> list[Outcome]:
        counts = poll.count(self.n)
        chosen = counts[:, :-1].argmax(axis=1)
        clear = statistics.leads(*_with_rival(counts, chosen), self.alpha)
        return [Outcome(int(c) if ok else None, None, self.n) for c, ok in zip(chosen, clear, strict=True)]


def whole(name: str, value: float, least: int = 1, most: int = MAX_DRAWS) -> int:
    if not (least <= value <= most and value == int(value)):
        raise InputError(f"{name} must be a whole number from {least} to {most:.3g}; got {value}")
    return int(value)


def sorted_radii(radius: float | Sequence[float]) -> list[float]:
    radii = sorted({float(r) for r in np.ravel(radius)})
    if not radii or not all(0 <= r < math.inf for r in radii):
        raise InputError(f"give one or more radii, each a number that is at least 0; got {radius}")
    return radii


def _with_rival(counts: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The votes for each chosen class, and the most for any other. NaN outputs count as one more rival."""
    mine = np.arange(counts.shape[1]) == chosen[:, None]
    return counts[mine], np.where(mine, 0, counts).max(axis=1)


def _enough_draws(suffices: Callable[[int], bool]) -> str:
    n = 1 + bisect.bisect_left(range(1, MAX_DRAWS + 1), True, key=suffices)
    return f"use n = {n} or more" if n <= MAX_DRAWS else "no n would do: use a smaller radius or a larger sigma"
