"""Objectives: what the network should classify correctly. ε and σ are in the inputs' units, times any `eps_scale`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.certify.errors import InputError
from certlight.certify.graph.modules import eval_mode
from certlight.certify.smoothing.noise import make_noise
from certlight.certify.specs.label import check_labels, class_numbers
from certlight.train.reach import Reaching
from certlight.train.schedules import Number, Ramp, is_zero, no_less_than
from certlight.train.step import Around, Step, Term, at_least, gradient_of, not_negative
from certlight.train.warmup import ibp_initialise, warmup_penalty


class Objective(Term):
    """A term of the loss that uses the labels. Subclass it and write `loss`."""

    classifies = True  # or else the labels are a regression's targets

    def check_labels(self, y: Tensor, outputs: int) -> None:
        check_labels(class_numbers(y), outputs)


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
        m: The number of noisy copies of each image.
        noise: As for `Gaussian`.
        weight: Its factor in the loss.
    """

    def __init__(
        self, sigma: float, lam: float = 5.0, eta: float = 0.5, m: int = 2, noise: str = "gaussian", weight: float = 1.0
    ) -> None:
        super().__init__(sigma, noise, weight)
        self.lam = not_negative("lam", lam)
        self.eta = not_negative("eta", eta)
        self.m = at_least("m", m, 2)

    def loss(self, step: Step) -> Tensor:
        logits = step.forward(self._noisy(step, step.x, self.m)).float()
        log_mean = log_mean_softmax(logits, self.m)
        log_copies = logits.log_softmax(1).unflatten(0, (self.m, -1))
        kl = (log_mean.exp() * (log_mean - log_copies)).sum(2).mean()
        entropy = -(log_mean.exp() * log_mean).sum(1).mean()
        return F.cross_entropy(logits, step.y.repeat(self.m)) + self.lam * kl + self.eta * entropy


class SmoothAdv(Gaussian):
    """Cross-entropy under noise, at an ℓ2 attack on the noise-averaged prediction (Salman et al. 2019).

    Args:
        sigma: The noise's standard deviation.
        eps: The attack's ℓ2 radius.
        ramp: The epochs between which the radius rises from 0.
        steps: The number of the attack's steps.
        m: The number of noisy copies of each image. The attack and the loss use the same ones.
        weight: Its factor in the loss.
    """

    def __init__(
        self, sigma: float, eps: float, ramp: Sequence[float] = (0, 0), steps: int = 2, m: int = 2, weight: float = 1.0
    ) -> None:
        super().__init__(sigma, "gaussian", weight)
        self.radius = not_negative("eps", eps)
        self.ramp = Ramp(ramp)
        self.steps = at_least("steps", steps, 1)
        self.m = at_least("m", m, 1)

    def loss(self, step: Step) -> Tensor:
        noise = self._noisy(step, torch.zeros_like(step.x), self.m)
        adversarial = self._attack(step, noise)
        return F.cross_entropy(step.forward(torch.cat([adversarial] * self.m) + noise), step.y.repeat(self.m))

    def _attack(self, step: Step, noise: Tensor) -> Tensor:
        """PGD in the ℓ2 ball. `delta` is in units of `step.scale`, in which the ball is round."""
        radius = self.radius * self.ramp(step.epoch)
        x = step.x
        if is_zero(radius):
            return x
        divisor = no_less_than(step.scale, 1e-30)  # a scale of 0 fixes an input
        with eval_mode(step.network):
            for _ in range(self.steps):
                direction = smoothed_ascent(step, x, noise)
                delta = (x - step.x) / divisor + 2 * radius / self.steps * direction
                length = delta.flatten(1).norm(dim=1).view(-1, *[1] * (x.dim() - 1))
                x = (step.x + step.scale * delta * (radius / (length + 1e-7)).clamp(max=1)).to(step.x.dtype)
                if step.limits:
                    x = x.clamp(*step.limits)
        return x


class PGD(Reaching, Objective):
    """Cross-entropy at an ℓ∞ attack from a random start (Madry et al. 2018).

    Args:
        eps: The attack's ℓ∞ radius.
        ramp: The epochs between which the radius rises from 0.
        steps: The number of the attack's steps.
        step_size: The length of a step, as a share of the radius; by default 2.5 / steps.
        weight: Its factor in the loss.
        region: In place of `eps`, a rotation, a shift, a scale or a patch, such as {rotate: [-30, 30]}.
        change: In place of `eps`, how each input of a table's row may move, as for `Verifier`. All else is fixed.
    """

    def __init__(
        self,
        eps: float | None = None,
        ramp: Sequence[float] = (0, 0),
        steps: int = 8,
        step_size: float | None = None,
        weight: float = 1.0,
        region: dict[str, Any] | None = None,
        change: list[Any] | None = None,
    ) -> None:
        super().__init__(weight)
        self._set_reach(eps, region, change, ramp)
        self.steps = at_least("steps", steps, 1)
        self.step_size = 2.5 / steps if step_size is None else not_negative("step_size", step_size)

    def loss(self, step: Step) -> Tensor:
        return F.cross_entropy(step.forward(self.attack(step)), step.y)

    def attack(self, step: Step) -> Tensor:
        return self.reach.attack(step, self.ramp(step.epoch), self.steps, self.step_size)


class Robust(NamedTuple):
    """A loss on bounds, the radius or box that they cover, and the inputs that batch norm went by."""

    loss: Tensor
    around: Around
    statistics: Tensor | None


class IBP(Reaching, Objective):
    """Cross-entropy on interval bounds of the margins, with the initialisation and warm-up of Shi et al. (2021).

    Args:
        eps: The ℓ∞ radius.
        ramp: The epochs between which the radius rises from 0. One that is too short makes the network collapse.
        warmup: The weight of the penalties on growing bounds and on unbalanced ReLUs. It fades as the radius rises.
        init: Whether to start from weights with standard deviation √(2π) / fan-in, which keep the bounds' width.
        weight: Its factor in the loss.
        region: In place of `eps`, a rotation, a shift, a scale or a patch. Its cells grow along the ramp.
        norm_samples: Take batch norm's statistics from so many images of each device's batch, which saves up to a
            third of a step. By default they come from all.
        change: In place of `eps`, how each input of a table's row may move, as for `Verifier`. The moves grow along
            the ramp.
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
        change: list[Any] | None = None,
    ) -> None:
        super().__init__(weight)
        self.norm_samples = None if norm_samples is None else at_least("norm_samples", norm_samples, 2)
        self._set_reach(eps, region, change, ramp)
        self.warmup = not_negative("warmup", warmup)
        self.init = init

    def initialise(self, network: nn.Module) -> None:
        if self.init:
            ibp_initialise(network)

    def loss(self, step: Step) -> Tensor:
        share = self.ramp(step.epoch)
        warmup_weight = self.warmup * (1 - share)
        if self.warmup:
            share = no_less_than(share, 1e-3)  # the penalties compare widths, so the box must have one
        loss, around, statistics = self._robust_loss(step, share)
        if not self.warmup or is_zero(warmup_weight):
            return loss
        return loss + warmup_weight * warmup_penalty(step, around, statistics)

    def _robust_loss(self, step: Step, share: Number) -> Robust:
        """The loss at this `share` of the full size."""
        around, statistics = self.reach.around(step, share, step.x[: self.norm_samples] if self.norm_samples else None)
        return Robust(F.cross_entropy(-self._margins(step, around, statistics), step.y), around, statistics)

    def _margins(self, step: Step, around: Around, statistics: Tensor | None) -> Tensor:
        return step.margins(around, statistics=statistics)


class CrownIBP(IBP):
    """CROWN-IBP: a mixture of CROWN's and IBP's margins, which moves to IBP's along the ramp (Zhang et al. 2020)."""

    def _margins(self, step: Step, around: Around, statistics: Tensor | None) -> Tensor:
        margins = step.margins(around, statistics=statistics)
        share = self.ramp(step.epoch)
        crown_share = (share > 0) * (1 - share)  # before the ramp, the box is too small for CROWN to matter
        if is_zero(crown_share):
            return margins
        return torch.lerp(margins, step.margins(around, "crown", statistics=statistics), crown_share)


class MTLIBP(IBP):
    """α · IBP's loss + (1 − α) · PGD's (De Palma et al. 2024).

    Args:
        eps: The ℓ∞ radius.
        alpha: The share of IBP. Less gives more accuracy, and leaves more work to the verifier.
        ramp: The epochs between which the radius rises from 0.
        steps: The number of the attack's steps.
        step_size: The length of a step, as a share of the attack's radius; by default 2.5 / steps.
        attack_eps: The attack's radius, if it is not `eps`.
        warmup: As for `IBP`.
        init: As for `IBP`.
        weight: Its factor in the loss.
        region: As for `IBP`. The bounds then cover the cell at which the attack ended.
        change: As for `IBP`.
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
        change: list[Any] | None = None,
    ) -> None:
        super().__init__(eps, ramp, warmup, init, weight, region, change=change)
        if alpha is None or not 0 <= alpha <= 1:
            raise InputError(f"alpha is the share of the IBP loss, from 0 to 1; got {alpha}")
        self.alpha = alpha
        self.pgd = PGD(eps if attack_eps is None else attack_eps, ramp, steps, step_size, region=region, change=change)
        if attack_eps is None:
            self.pgd.reach = self.reach  # the same object, so that a region's bounds find where the attack ended

    def _robust_loss(self, step: Step, share: Number) -> Robust:
        attacked = self.pgd.attack(step)
        adversarial = F.cross_entropy(step.forward(attacked), step.y)
        around, _ = self.reach.around(step, share, attacked)
        verified = F.cross_entropy(-step.margins(around, statistics=attacked), step.y)
        return Robust((1 - self.alpha) * adversarial + self.alpha * verified, around, attacked)


def smoothed_ascent(step: Step, x: Tensor, noise: Tensor) -> Tensor:
    """The gradient at `x` of the smoothed classifier's loss, estimated with this `noise`, at ℓ2 length 1 per sample."""
    m = len(noise) // len(x)

    def smoothed_loss(x: Tensor) -> Tensor:
        logits = step.network(torch.cat([x] * m) + noise)
        return F.nll_loss(log_mean_softmax(logits, m), step.y)

    gradient = step.scale * gradient_of(smoothed_loss, x)
    return F.normalize(gradient.flatten(1), eps=1e-30).view(x.shape)


def log_mean_softmax(logits: Tensor, m: int) -> Tensor:
    """The logarithm of each sample's mean probabilities, from the logits of `m` copies of a batch."""
    return logits.log_softmax(1).unflatten(0, (m, -1)).logsumexp(0) - math.log(m)
