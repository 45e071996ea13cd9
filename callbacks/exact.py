"""Exact ℓ∞ certificates at every validation epoch."""

from typing import Any

from callbacks.base import Certification
from certify.errors import InputError
from certify.exact.verifier import Verifier
from certify.metrics import exact_metrics

_LONGEST_BUDGET = 1500  # DDP gives up on a rank that is 30 minutes late


class ExactCertification(Certification):
    """Logs how much of a validation subset the network itself provably classifies correctly within ℓ∞ `eps`.

    `val/exact/certified_acc` is proved, and `val/exact/upper_acc` adds the unknowns: the truth lies between them.

    Args:
        eps: The radius, in pixel units.
        samples: The size of the subset.
        budget: Seconds for each epoch. What is not decided by then is unknown.
        method: `exact`, or only the cheaper stages: `lp`, `crown` or `ibp`.
        solver: `cbc` or `highs`; by default the verifier's choice.
        attack: Whether to look for counterexamples before solving.
        timeout: Seconds for each sample; by default the verifier's.
        workers: Solver processes for each rank; by default its share of the cores.
        every_n_epochs: Skip the validation epochs between.
        seed: Chooses the subset, and the attack's starting points.
    """

    def __init__(
        self,
        eps: float,
        *,
        samples: int = 50,
        budget: float = 30.0,
        method: str = "exact",
        solver: str | None = None,
        attack: bool = True,
        timeout: float | None = None,
        workers: int | None = None,
        every_n_epochs: int = 1,
        seed: int = 0,
    ) -> None:
        if not 0 < budget <= _LONGEST_BUDGET:
            raise InputError(f"budget is seconds for each epoch, above 0 and at most {_LONGEST_BUDGET}; got {budget}")
        optional = {"solver": solver, "timeout": timeout, "workers": workers}
        given: dict[str, Any] = {name: value for name, value in optional.items() if value is not None}
        verifier = Verifier(eps, method=method, attack=attack, budget=budget, seed=seed, **given)
        super().__init__("val/exact/", [(verifier, exact_metrics())], [float(eps)], samples, every_n_epochs, seed)
