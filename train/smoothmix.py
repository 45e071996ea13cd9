"""SmoothMix, which makes a smoothed classifier less sure of itself on the way to another class."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.certify.graph.modules import eval_mode
from certlight.train.objectives import Gaussian, log_mean_softmax, smoothed_ascent
from certlight.train.schedules import Ramp
from certlight.train.step import Step, at_least, not_negative


class SmoothMix(Gaussian):
    """Cross-entropy under noise, plus η · KL on mixtures of each image with an unbounded attack (Jeong et al. 2021).

    A mixture with a share λ ≤ ½ of the attack should get the image's own mean prediction, mixed with λ of uniform.

    Args:
        sigma: The noise's standard deviation.
        eta: η, the weight of the mixtures' loss.
        ramp: The epochs between which η rises from 0.
        steps: Of the attack.
        step_size: The ℓ2 length of each.
        m: Noisy copies of each image. The attack and both losses use the same noise.
        weight: Its factor in the loss.
    """

    def __init__(
        self,
        sigma: float,
        eta: float = 5.0,
        ramp: Sequence[float] = (0, 1),
        steps: int = 4,
        step_size: float = 2.0,
        m: int = 2,
        weight: float = 1.0,
    ) -> None:
        super().__init__(sigma, "gaussian", weight)
        self.eta, self.ramp, self.step_size = not_negative("eta", eta), Ramp(ramp), not_negative("step_size", step_size)
        self.steps, self.m = at_least("steps", steps, 1), at_least("m", m, 1)

    def loss(self, step: Step) -> Tensor:
        noise = self._noisy(step, torch.zeros_like(step.x), self.m)
        logits = step.forward(torch.cat([step.x] * self.m) + noise).float()
        natural = F.cross_entropy(logits, step.y.repeat(self.m))
        prediction = log_mean_softmax(logits.detach(), self.m).exp()

        lam = torch.rand(len(step.x), 1, device=step.x.device) / 2
        mixture = torch.lerp(step.x.flatten(1), self._attack(step, noise).flatten(1), lam.to(step.x.dtype))
        target = (1 - lam) * prediction + lam / prediction.shape[1]
        mixed = step.network(torch.cat([mixture.view(step.x.shape)] * self.m) + noise).float().log_softmax(1)
        kl = F.kl_div(mixed, target.repeat(self.m, 1), reduction="none").sum(1)
        correct = (prediction.argmax(1) == step.y).repeat(self.m)  # a wrong prediction is no target
        return natural + self.eta * self.ramp(step.epoch) * (correct * kl).mean()

    def _attack(self, step: Step, noise: Tensor) -> Tensor:
        x = step.x
        with eval_mode(step.network):
            for _ in range(self.steps):
                x = (x + self.step_size * step.scale * smoothed_ascent(step, x, noise)).to(step.x.dtype)
                x = x.clamp(*step.limits) if step.limits else x
        return x
