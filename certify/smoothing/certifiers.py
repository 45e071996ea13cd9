"""The certifiers of the smoothed classifier: their options, their walk over the images, and their records."""

import bisect
import math
import time
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from certlight.certify.certifier import Certifier, Run, Samples, Task
from certlight.certify.errors import InputError
from certlight.certify.methods.smoothing import PredictSettings, SmoothingSettings, VoteSettings
from certlight.certify.proofs.votes import ALLOWANCE
from certlight.certify.results.records import Record, Verdict
from certlight.certify.samples import scaled
from certlight.certify.settings import PIXELS, whole
from certlight.certify.smoothing import denoised, procedures, statistics
from certlight.certify.smoothing.forward import MOST_IMAGES, PRECISIONS, TRIAL_ROWS, Voter
from certlight.certify.smoothing.inputs import InFloat32, NoisyInputs, OnGrid
from certlight.certify.smoothing.noise import make_noise
from certlight.certify.smoothing.procedures import Decision
from certlight.certify.smoothing.sampling import NoiseStream, Poll

MAX_DRAWS = 10**12


class _Voting(VoteSettings, Certifier):
    """What CERTIFY and PREDICT share."""

    _success: ClassVar[Verdict]
    _success_without_label: ClassVar[Verdict]
    _key: ClassVar[int]  # of its noise

    def __post_init__(self) -> None:
        super().__post_init__()
        self.distribution = make_noise(self.noise, self.sigma)
        self.sigma = self.distribution.sigma
        self.norm = self.distribution.norm
        self.precision = str(self.precision)
        if not 0 < self.alpha < 1:
            raise InputError(
                f"alpha is a probability of failure, such as 0.001, and must lie in (0, 1); got {self.alpha}"
            )
        if self.precision not in PRECISIONS:
            raise InputError(f"unknown precision {self.precision!r}; choose from {', '.join(PRECISIONS)}")
        if self.noise == "discrete" and (self.limits != PIXELS or self.eps_scale is not None):
            raise InputError("discrete noise is for images in the range 0 1, without eps_scale; use gaussian")
        if self.denoiser == "none":
            self.denoiser = None
        if self.denoiser is not None:
            if self.limits != PIXELS or self.eps_scale is not None:
                raise InputError("a denoiser is for images in the range 0 1, without eps_scale; leave those out")
            self.denoiser = denoised.canonical(self.denoiser)
        self.alpha = float(self.alpha)
        self.n = whole("n", self.n)
        self.seed = whole("seed", self.seed, 0, 2**64)
        self.batch_size = None if self.batch_size is None else whole("batch_size", self.batch_size)

    def check_samples(self, x: Tensor) -> None:
        super().check_samples(x)
        self.distribution.check(x)

    def settings(self) -> dict[str, Any]:
        return super().settings() | ({} if self.denoiser is None else {"denoiser_sha256": self._denoiser_sha256})

    @cached_property
    def _denoiser_sha256(self) -> str:
        return denoised.digest(str(self.denoiser))

    def _wrap(self, model: nn.Module) -> nn.Module:
        for inner in (each for each in model.modules() if isinstance(each, denoised.Denoiser)):
            if self.mean is not None or self.std is not None or self.denoiser is not None:
                raise InputError("Denoised takes plain pixels; give mean and std to it, and no second denoiser")
            if inner.sigma != self.sigma:
                warnings.warn(f"the denoiser is set for σ = {inner.sigma:g}, not {self.sigma:g}", stacklevel=1)
        if self.denoiser is None:
            return model
        # The hash may be from an earlier call, or from another machine.
        denoised.check_unchanged(self.denoiser, self._denoiser_sha256, download=True)
        return denoised.Denoised(model, self.denoiser, self.sigma)  # `model` applies any mean and std itself

    def _check(self, task: Task) -> None:
        self._voter(task.model, task.example)

    def _records(self, task: Task, samples: Samples, run: Run) -> Iterator[Record]:
        example = _unrounded(samples.x[:2], task)
        voter = self._voter(task.model, example)
        inputs = self._inputs(example)

        def stream(*index: int) -> NoiseStream:
            return NoiseStream(inputs, example, self.seed, (self._key, run.lane, *index))

        def tell_of(votes: int) -> None:
            if run.on_work:
                run.on_work(votes / (self.n + getattr(self, "n0", 0)))

        for chunk in samples.chunks(max(voter.images, min(voter.batch_size // self.n, MOST_IMAGES))):
            began = time.perf_counter()
            x = _unrounded(chunk.x, task)
            streams = [stream()] if self.shared_noise else [stream(index) for index in chunk.indices]
            decisions = self._decide(Poll(voter, inputs, x, streams, tell_of))
            seconds = (time.perf_counter() - began) / len(decisions)
            classes = voter.own_classes(x) if chunk.y is None else chunk.y.tolist()
            for index, decision, given in zip(chunk.indices, decisions, classes, strict=True):
                yield self._record(index, decision, given, chunk.y is not None, seconds)

    def _inputs(self, example: Tensor) -> NoisyInputs:
        kind = InFloat32 if self.noise == "discrete" else OnGrid
        return kind(self.distribution, example, self._scale(example))

    def _voter(self, model: nn.Module, example: Tensor) -> Voter:
        inputs = self._inputs(example)
        draws = inputs.draw(TRIAL_ROWS, torch.Generator(example.device).manual_seed(0))
        x = torch.cat([example] * TRIAL_ROWS)[:TRIAL_ROWS]
        return Voter(model, inputs.add(inputs.centres(x), draws), self)

    def _record(self, index: int, decision: Decision, given: int, is_label: bool, seconds: float) -> Record:
        """`given` is the sample's label, or else the network's own class."""
        verdict: Verdict
        label = given
        if decision.prediction is None:
            verdict = "abstained"
        elif is_label:
            verdict = self._success if decision.prediction == given else "misclassified"
        else:
            verdict = self._success_without_label
            label = decision.prediction
        return Record(
            index=index,
            label=label,
            verdict=verdict,
            network_prediction=None if is_label else given,
            decided_by=self.method,
            seconds=seconds,
            **decision._asdict(),
        )

    @abstractmethod
    def _decide(self, poll: Poll) -> list[Decision]: ...


def _unrounded(x: Tensor, task: Task) -> Tensor:
    """Samples in a type that holds them, and the model's inputs. They are rounded only once the noise is on them."""
    x = scaled(x.to(task.example.device))
    return x.to(torch.promote_types(x.dtype, task.example.dtype) if x.is_floating_point() else torch.float64)


class Smoothing(SmoothingSettings, _Voting):
    """CERTIFY for the smoothed classifier g(x), the most likely class of `model`(x + noise).

    For each image, with probability at least 1 − `alpha` over the noise, it abstains or else g gives the record's
    prediction at every input within the record's radius (open ball, ℓ`norm`). That says nothing about `model`
    itself. The noisy input is rounded to a fine grid, so that this holds even for a model that reads rounding.

    With `eps_scale`, the noise on each input is times its factor, and the radius is that of δ in x + `eps_scale` · δ.
    With `radius`, a record holds the largest that was proved, and is an abstention if none was. The arguments are
    described in `SmoothingSettings` and its bases.
    """

    method = "smoothing"
    _success = _success_without_label = "certified"
    _key = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n0 = whole("n0", self.n0)
        self.radius = self.radii = None if self.radius is None else sorted_radii(self.radius)
        if self.two_sided and self.radii:
            raise InputError("the sequential test at a given radius is one-sided; drop either radius or two_sided")
        self.check_reachable(self.radii[-1] if self.radii else 0)

    def _facts(self, task: Task) -> dict[str, Any]:
        return {"max_radius": self.max_radius, "allowance": ALLOWANCE}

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
            return float(self.distribution.radius(p, 1 - p))
        return float(self.distribution.radius(*procedures.probability_bounds(n, 0, n, self.alpha, self.two_sided)))

    def _decide(self, poll: Poll) -> list[Decision]:
        if self.radii:
            return procedures.certify_radii(poll, self.distribution, self.n0, self.n, self.alpha, np.array(self.radii))
        return procedures.certify(poll, self.distribution, self.n0, self.n, self.alpha, self.two_sided)


class Predict(PredictSettings, _Voting):
    """PREDICT: for each image, with probability at least 1 − `alpha`, it abstains or gives the smoothed class.

    It proves no radius. The arguments and the smoothed classifier are those of `Smoothing`; the draws are its own.
    """

    method = "predict"
    _success = "correct"
    _success_without_label = "predicted"
    _key = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        alpha = self.alpha
        if not statistics.leads(self.n, 0, alpha):
            raise InputError(
                f"no sample can pass PREDICT with n = {self.n} and alpha = {alpha:g}, even with unanimous votes; "
                + _enough_draws(lambda n: bool(statistics.leads(n, 0, alpha)))
            )

    def _decide(self, poll: Poll) -> list[Decision]:
        return procedures.predict(poll, self.n, self.alpha)


def sorted_radii(radius: float | Sequence[float]) -> list[float]:
    radii = sorted({float(r) for r in np.ravel(radius)})
    if not radii or not all(0 <= r < math.inf for r in radii):
        raise InputError(f"give one or more radii, each a number that is at least 0; got {radius}")
    return radii


def _enough_draws(suffices: Callable[[int], bool]) -> str:
    n = 1 + bisect.bisect_left(range(1, MAX_DRAWS + 1), True, key=suffices)
    return f"use n = {n} or more" if n <= MAX_DRAWS else "no n would do: use a smaller radius or a larger sigma"
