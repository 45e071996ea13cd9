"""ℓ2 certificates from the Lipschitz bound at every validation epoch."""

from callbacks.base import Certification
from certify.bounds.rounding import Arithmetic
from certify.lipschitz.certifier import Lipschitz
from certify.metrics import lipschitz_metrics
from certify.smoothing.certifiers import sorted_radii


class LipschitzCertification(Certification):
    """Logs how much of a validation subset the network's Lipschitz bound certifies within ℓ2 `eps`.

    The metrics are `val/lipschitz/certified_acc` and `val/lipschitz/mean_radius`, in which a wrong answer counts as 0.

    Args:
        eps: The radius, in pixel units.
        samples: The size of the subset. Each image costs one forward pass.
        arithmetic: What a certificate covers: every `float32` run, or the network in `real` numbers.
        every_n_epochs: Skip the validation epochs between.
        seed: Chooses the subset.
    """

    def __init__(
        self,
        eps: float,
        *,
        samples: int = 1000,
        arithmetic: Arithmetic = "float32",
        every_n_epochs: int = 1,
        seed: int = 0,
    ) -> None:
        jobs = [(Lipschitz(eps, arithmetic=arithmetic), lipschitz_metrics())]
        super().__init__("val/lipschitz/", jobs, sorted_radii(eps), samples, every_n_epochs, seed)
