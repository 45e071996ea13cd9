"""Objectives: what the network should classify correctly. ε and σ are in the inputs' units."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.certify.bounds.crown import crown_margins
from certlight.certify.bounds.intervals import interval_margins
from certlight.certify.errors import InputError
from certlight.certify.graph.modules import eval_mode
from certlight.certify.graph.values import Interval
from certlight.certify.smoothing.noise import make_noise
from certlight.train.schedules import Ramp
from certlight.train.step import Epsilon, Step, Term, at_least, gradient_of, not_negative
from certlight.train.threats import Threat
from certlight.train.warmup import keep_widths, warmup_penalty


class Objective(Term):
    """A loss on the labels."""


class Standard(Objective):
    """Cross-entropy on the clean images."""

    def loss(self, step: Step) -> Tensor:
        return F.cross_entropy(step.forward(step.x), step.y)


class Gaussian(Objective):
    """Cross-entropy under noise that is fresh at every step and on every rank (Cohen et al. 2019).

    Args:
        sigma: The noise's standard deviation.
        noise: gaussian, or another of the smoothing certificate's: laplace, uniform or discrete.
        weight: Its factor in the loss.
    """

    def __init__(self, sigma: float, noise: str = "gaussian", weight: float = 1.0) -> None:
        super().__init__(weight)
        self.noise = make_noise(noise, sigma)

    def loss(self, step: Step) -> Tensor:
        return F.cross_entropy(step.forward(self._noisy(step, step.x, 1)), step.y)

    def _noisy(self, step: Step, x: Tensor, m: int) -> Tensor:
        """`m` noisy copies of the batch, one after another."""
        copies = torch.cat([x] * m)
        if isinstance(step.scale, Tensor):
            return (copies + step.scale * self.noise.perturb(torch.zeros_like(copies))).to(x.dtype)
        return self.noise.perturb(copies).to(x.dtype)


class Consistency(Gaussian):
    """Adds λ · mean KL(p̄ ‖ pᵢ) + η · H(p̄) over noisy copies, whose mean prediction is p̄ (Jeong and Shin 2020).

    Args:
        sigma: The noise's standard deviation.
        lam: λ, the weight of the copies' disagreement.
        eta: η, the weight of the entropy.
        m: Copies of each image.
        noise: As for `Gaussian`.
        weight: Its factor in the loss.
    """

    def __init__(
        self, sigma: float, lam: float = 5.0, eta: float = 0.5, m: int = 2, noise: str = "gaussian", weight: float = 1.0
    ) -> None:
        super().__init__(sigma, noise, weight)
        self.lam, self.eta, self.m = not_negative("lam", lam), not_negative("eta", eta), at_least("m", m, 2)

    def loss(self, step: Step) -> Tensor:
        logits = step.forward(self._noisy(step, step.x, self.m)).float()
        log_mean = log_mean_softmax(logits, self.m)
        each = logits.log_softmax(1).unflatten(0, (self.m, -1))
        kl = (log_mean.exp() * (log_mean - each)).sum(2).mean()
        entropy = -(log_mean.exp() * log_mean).sum(1).mean()
        return F.cross_entropy(logits, step.y.repeat(self.m)) + self.lam * kl + self.eta * entropy


class SmoothAdv(Gaussian):
    """Cross-entropy under noise, at an ℓ2 attack on the noise-averaged prediction (Salman et al. 2019).

    Args:
        sigma: The noise's standard deviation.
        eps: The attack's ℓ2 radius.
        ramp: The epochs between which the radius rises from 0.
        steps: Of the attack.
        m: Noisy copies of each image. The attack and the loss use the same ones.
        weight: Its factor in the loss.
    """

    def __init__(
        self, sigma: float, eps: float, ramp: Sequence[float] = (0, 0), steps: int = 2, m: int = 2, weight: float = 1.0
    ) -> None:
        super().__init__(sigma, "gaussian", weight)
        self.radius, self.ramp = not_negative("eps", eps), Ramp(ramp)
        self.steps, self.m = at_least("steps", steps, 1), at_least("m", m, 1)

    def loss(self, step: Step) -> Tensor:
        radius, x = self.radius * self.ramp(step.epoch), step.x
        noise = self._noisy(step, torch.zeros_like(x), self.m)
        with eval_mode(step.network):
            divisor = torch.as_tensor(step.scale).clamp(min=1e-30)
            for _ in range(self.steps if radius else 0):
                direction = smoothed_ascent(step, x, noise)
                delta = (x - step.x) / divisor + 2 * radius / self.steps * direction
                x = (step.x + step.scale * delta.renorm(2, 0, radius)).to(step.x.dtype)
                x = x.clamp(*step.limits) if step.limits else x
        return F.cross_entropy(step.forward(torch.cat([x] * self.m) + noise), step.y.repeat(self.m))


class PGD(Objective):
    """Cross-entropy at an ℓ∞ attack from a random start (Madry et al. 2018).

    Args:
        eps: The attack's radius.
        ramp: The epochs between which the radius rises from 0.
        steps: Of the attack.
        step_size: As a share of the radius; by default 2.5 / steps.
        weight: Its factor in the loss.
        region: In place of `eps`, a rotation, a shift, a scale or a patch, such as {rotate: [-30, 30]}.
    """

    def __init__(
        self,
        eps: float | None = None,
        ramp: Sequence[float] = (0, 0),
        steps: int = 8,
        step_size: float | None = None,
        weight: float = 1.0,
        region: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(weight)
        (self.eps, self.threat), self.steps = _threat(eps, ramp, region), at_least("steps", steps, 1)
        self.step_size = 2.5 / steps if step_size is None else not_negative("step_size", step_size)

    def loss(self, step: Step) -> Tensor:
        return F.cross_entropy(step.forward(self.attack(step)), step.y)

    def attack(self, step: Step) -> Tensor:
        if self.threat:
            return self.threat.attack(step, self.steps, self.step_size / 2)
        assert self.eps
        if not (eps := self.eps(step.epoch)):
            return step.x
        box = step.box(eps).to(step.x.dtype)
        x = torch.lerp(*box, torch.rand_like(step.x))
        with eval_mode(step.network):
            for _ in range(self.steps):
                gradient = gradient_of(lambda x: F.cross_entropy(step.network(x), step.y, reduction="sum"), x)
                x = x.add(gradient.sign().mul_(step.scale), alpha=self.step_size * eps).clamp_(*box)
        return x


class IBP(Objective):
    """Cross-entropy on interval bounds of the margins, with the initialisation and warm-up of Shi et al. (2021).

    Args:
        eps: The radius.
        ramp: The epochs between which the radius rises from 0. One that is too short makes the network collapse.
        warmup: The weight of the penalties on growing bounds and on unbalanced ReLUs. It fades as the radius rises.
        init: Whether to start from weights with standard deviation √(2π) / fan-in, which keep the bounds' width.
        weight: Its factor in the loss.
        region: In place of `eps`, a rotation, a shift, a scale or a patch. Its cells grow along the ramp.
        norm_samples: Take batch norm's statistics from so many images of each device's batch, which saves up to a
            third of a step. By default they come from all.
    """

    def __init__(
        self,
        eps: float | None = None,
        ramp: Sequence[float] = (1, 21),
        warmup: float = 0.5,
        init: bool = True,
        weight: float = 1.0,
        region: dict[str, Any] | None = None,
        norm_samples: int | None = None,
    ) -> None:
        super().__init__(weight)
        self.norm_samples = None if norm_samples is None else at_least("norm_samples", norm_samples, 2)
        (self.eps, self.threat), self.ramp = _threat(eps, ramp, region), Ramp(ramp)
        self.warmup, self.init = not_negative("warmup", warmup), init

    def initialise(self, network: nn.Module) -> None:
        if self.init:
            keep_widths(network)

    def loss(self, step: Step) -> Tensor:
        fade = self.warmup * (1 - self.ramp(step.epoch))
        share = max(self.ramp(step.epoch), 1e-3 * bool(fade))  # the penalties compare widths, so a box must have one
        if self.norm_samples:
            step.estimate_statistics(self.norm_samples)
        loss, bounds = self._robust_loss(step, share)
        return loss + fade * warmup_penalty(step, bounds[0]) if fade else loss

    def _robust_loss(self, step: Step, share: float) -> tuple[Tensor, list[Interval]]:
        """With the bounds that gave it, for this `share` of the radius or of a cell."""
        bounds = self._bounds(step, share)
        with step.float32():
            return F.cross_entropy(-self._margins(step, bounds), step.y), bounds

    def _bounds(self, step: Step, share: float) -> list[Interval]:
        return self.threat.bounds(step, share) if self.threat else step.bounds(share * cast(Epsilon, self.eps).full)

    def _margins(self, step: Step, bounds: list[Interval]) -> Tensor:
        return interval_margins(step.graph, bounds, step.y)


class CrownIBP(IBP):
    """IBP whose margins are CROWN's at the start of the ramp, and pass over to intervals (Zhang et al. 2020)."""

    def _margins(self, step: Step, bounds: list[Interval]) -> Tensor:
        margins, share = super()._margins(step, bounds), self.ramp(step.epoch)
        return torch.lerp(crown_margins(step.graph, bounds, step.y), margins, share) if 0 < share < 1 else margins


class MTLIBP(IBP):
    """α · IBP's loss + (1 − α) · PGD's (De Palma et al. 2024).

    Args:
        eps: The radius.
        alpha: The share of IBP. Less gives more accuracy, and leaves more work to the verifier.
        ramp: The epochs between which the radius rises from 0.
        steps: Of the attack.
        step_size: As a share of the attack's radius; by default 2.5 / steps.
        attack_eps: The attack's radius, if it is not `eps`.
        warmup: As for `IBP`.
        init: As for `IBP`.
        weight: Its factor in the loss.
        region: As for `IBP`. The bounds then cover the cell at which the attack ended.
    """

    name = "mtl_ibp"

    def __init__(
        self,
        eps: float | None = None,
        alpha: float | None = None,
        ramp: Sequence[float] = (1, 21),
        steps: int = 1,
        step_size: float | None = None,
        attack_eps: float | None = None,
        warmup: float = 0.5,
        init: bool = True,
        weight: float = 1.0,
        region: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(eps, ramp, warmup, init, weight, region)
        if alpha is None or not 0 <= alpha <= 1:
            raise InputError(f"alpha is the share of the IBP loss, from 0 to 1; got {alpha}")
        self.alpha = alpha
        self.pgd = PGD(eps if attack_eps is None else attack_eps, ramp, steps, step_size, region=region)
        self.pgd.threat = self.threat

    def _robust_loss(self, step: Step, share: float) -> tuple[Tensor, list[Interval]]:
        adversarial = self.pgd.loss(step)  # first, so that the bounds use its batch statistics
        verified, bounds = super()._robust_loss(step, share)
        return (1 - self.alpha) * adversarial + self.alpha * verified, bounds


def _threat(
    eps: float | None, ramp: Sequence[float], region: dict[str, Any] | None
) -> tuple[Epsilon | None, Threat | None]:
    if (eps is None) == (region is None):
        raise InputError(
            "give either eps or a region, such as {rotate: [-30, 30]}; a region may have an eps of its own"
        )
    return None if eps is None else Epsilon(eps, ramp), None if region is None else Threat.of(region)


def smoothed_ascent(step: Step, x: Tensor, noise: Tensor) -> Tensor:
    """The unit directions in which the loss of the prediction, averaged over copies with this `noise`, rises most."""
    m = len(noise) // len(x)

    def smoothed_loss(x: Tensor) -> Tensor:
        return F.nll_loss(log_mean_softmax(step.network(torch.cat([x] * m) + noise), m), step.y)

    gradient = step.scale * gradient_of(smoothed_loss, x)
    return F.normalize(gradient.flatten(1), eps=1e-30).view(x.shape)


def log_mean_softmax(logits: Tensor, m: int) -> Tensor:
    return logits.log_softmax(1).unflatten(0, (m, -1)).logsumexp(0) - math.log(m)
