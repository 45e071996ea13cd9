"""Exact certificates at every validation epoch."""

from dataclasses import dataclass, field

from certlight.callbacks.base import Certification
from certlight.certify.errors import InputError
from certlight.certify.methods.exact import ExactSettings, Objective, Search, Solver
from certlight.certify.search.verifier import Verifier

_LONGEST_BUDGET = 1500  # DDP gives up on a rank that is 30 minutes late


@dataclass(kw_only=True, eq=False)
class ExactCertification(ExactSettings, Certification):
    """Logs how much of a validation subset the network itself provably classifies correctly within `eps`.

    `val/exact/certified_acc` is proved, and `val/exact/upper_acc` adds the unknowns: the truth lies between them.

    Attributes:
        budget: Seconds for each epoch. What is not decided by then is unknown.
    """

    samples: int = 50
    budget: float = 30.0
    objective: Objective = field(default="decide", init=False)
    target: None = field(default=None, init=False)
    # Released configs hold null for these, which stands for the verifier's default.
    search: Search | None = None  # type: ignore[assignment]
    solver: Solver | None = None  # type: ignore[assignment]
    timeout: float | None = None  # type: ignore[assignment]

    group = "exact"

    def __post_init__(self) -> None:
        if not 0 < self.budget <= _LONGEST_BUDGET:
            raise InputError(
                f"budget is seconds for each epoch, above 0 and at most {_LONGEST_BUDGET}; got {self.budget}"
            )
        given = self.arguments(ExactSettings)
        verifier = Verifier(**{name: value for name, value in given.items() if value is not None or name == "range"})
        self.track([verifier], [] if verifier.relights else verifier.sizes)
