"""Exact certificates at every validation epoch."""

from collections.abc import Sequence
from typing import Any

from callbacks.base import Certification
from certify.errors import InputError
from certify.exact.verifier import Verifier
from certify.metrics import exact_metrics

_LONGEST_BUDGET = 1500  # DDP gives up on a rank that is 30 minutes late


class ExactCertification(Certification):
    """Logs how much of a validation subset the network itself provably classifies correctly within `eps`.

    `val/exact/certified_acc` is proved, and `val/exact/upper_acc` adds the unknowns: the truth lies between them.

    Args:
        eps: The radius, in pixel units.
        samples: The size of the subset.
        budget: Seconds for each epoch. What is not decided by then is unknown.
        method: `exact`, `smt`, or only the cheaper stages: `lp`, `crown` or `ibp`.
        norm: Of the distance: `inf`, `1`, or with `crown` and `ibp` also `2`.
        brightness: In place of `eps`, the range of b in x′ = clip(c·x + b).
        contrast: The range of c.
        search: What `exact` does with the samples that bounds leave open; by default the verifier's choice.
        arithmetic: What a certificate covers: every `float32` run, or the network in `real` numbers.
        solver: `cbc` or `highs`; by default the verifier's choice.
        trust_solver: Whether to accept a MILP solver's unconfirmed verdict where the proof is slow.
        attack: Whether to look for counterexamples before solving.
        timeout: Seconds for each sample; by default the verifier's.
        workers: Solver processes for each rank; by default its share of the cores.
        every_n_epochs: Skip the validation epochs between.
        seed: Chooses the subset, and the attack's starting points.
    """

    def __init__(
        self,
        eps: float | None = None,
        *,
        samples: int = 50,
        budget: float = 30.0,
        method: str = "exact",
        norm: str | int = "inf",
        brightness: Sequence[float] | None = None,
        contrast: Sequence[float] | None = None,
        search: str | None = None,
        arithmetic: str = "float32",
        solver: str | None = None,
        trust_solver: bool = False,
        attack: bool = True,
        timeout: float | None = None,
        workers: int | None = None,
        every_n_epochs: int = 1,
        seed: int = 0,
    ) -> None:
        if not 0 < budget <= _LONGEST_BUDGET:
            raise InputError(f"budget is seconds for each epoch, above 0 and at most {_LONGEST_BUDGET}; got {budget}")
        optional: dict[str, Any] = {"method": method, "norm": str(norm), "search": search, "solver": solver}
        optional |= {"timeout": timeout, "workers": workers, "arithmetic": arithmetic, "trust_solver": trust_solver}
        given = {name: value for name, value in optional.items() if value is not None}
        verifier = Verifier(
            eps, brightness=brightness, contrast=contrast, attack=attack, budget=budget, seed=seed, **given
        )
        radii = [] if eps is None else [float(eps)]
        super().__init__("val/exact/", [(verifier, exact_metrics())], radii, samples, every_n_epochs, seed)
