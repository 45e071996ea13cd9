"""CC-IBP and SABR. Like MTL-IBP, whose arguments they take, they are PGD's loss at α = 0 and IBP's at α = 1."""

from typing import Any

import torch
import torch.nn.functional as F

from certlight.certify.bounds.intervals import margins_of
from certlight.certify.errors import InputError
from certlight.train.objectives import MTLIBP, Robust
from certlight.train.schedules import Number
from certlight.train.step import Step
from certlight.train.threats import Threat


class CCIBP(MTLIBP):
    """Cross-entropy on α · IBP's margins + (1 − α) · those at PGD's attack (De Palma et al. 2024)."""

    name = "cc_ibp"

    def _robust_loss(self, step: Step, share: Number) -> Robust:
        attacked = self.pgd.attack(step)
        logits = step.forward(attacked).float()
        adversarial_margins = margins_of(logits, step.y)
        around, _ = self.reach.around(step, share, attacked)
        margins = torch.lerp(adversarial_margins, step.margins(around, statistics=attacked), self.alpha)
        return Robust(F.cross_entropy(-margins, step.y), around, attacked)


class SABR(MTLIBP):
    """IBP on a small box around PGD's attack, inside the ε-box (Müller et al. 2023).

    `alpha` is the paper's λ, the small box's share of the radius. It takes no `region`.
    """

    name = "sabr"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(self.reach, Threat):
            raise InputError("SABR shrinks an ℓ∞ box, so it takes eps and no region; use MTLIBP or CCIBP")

    def _robust_loss(self, step: Step, share: Number) -> Robust:
        around, _ = self.reach.around(step, share)
        lower, upper = step.box(around)
        radius = self.alpha * (upper - lower) / 2
        centre = self.pgd.attack(step).float().clamp(lower + radius, upper - radius)
        small = centre - radius, centre + radius
        step.inputs = centre.to(step.x.dtype)
        return Robust(F.cross_entropy(-step.margins(small, statistics=step.inputs), step.y), small, step.inputs)
