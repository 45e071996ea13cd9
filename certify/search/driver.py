"""The one way into the cascade. `Verifier`, `verify`, queries and the background all take it."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from math import inf
from time import monotonic
from typing import Self

import torch
from torch import Tensor

from certlight.certify.certifier import Run
from certlight.certify.graph.modules import device_of
from certlight.certify.methods.exact import SearchSettings
from certlight.certify.network import Network
from certlight.certify.regions.base import Region
from certlight.certify.search.cascade import Cascade, Paused, Unposed
from certlight.certify.search.findings import Finding
from certlight.certify.search.plan import DEFAULT, Plan
from certlight.certify.search.problem import Question
from certlight.certify.settings import Arithmetic
from certlight.certify.solvers.pool import Pool, fair_share
from certlight.certify.specs.base import Specification


def solver_pool(settings: SearchSettings, run: Run) -> Pool:
    """Its processes start only when a program needs one."""
    return Pool(settings.workers or run.cores or fair_share())


class Driver:
    """One call's search: questions about a network go in, and findings come out.

    The call began `run.setup` seconds ago. It ends when the settings' budget is spent, or at `deadline` on the
    monotonic clock. Without a `pool` it has one of its own, which leaving its block closes.
    """

    def __init__(
        self,
        network: Network,
        arithmetic: Arithmetic,
        settings: SearchSettings,
        run: Run,
        *,
        deadline: float = inf,
        plan: Plan = DEFAULT,
        pool: Pool | None = None,
    ) -> None:
        plan.check(settings.method, network.graph)
        self.network = network
        self.arithmetic = arithmetic
        self.deadline = min(deadline, monotonic() - run.setup + (settings.budget or inf))
        self._owns_pool = pool is None
        pool = pool or solver_pool(settings, run)
        self._cascade = Cascade(network, arithmetic, settings, plan, pool, self.deadline, run.proofs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._owns_pool:
            self._cascade.pool.close()

    def expect(self, samples: int) -> None:
        """Say how many samples will be asked about, so that the first batches leave the others some of the budget."""
        self._cascade.to_come = samples

    def questions(
        self, seconds: dict[int, float], region_of: Callable[[Tensor], Region], specification: Specification
    ) -> Iterator[Question | Unposed]:
        """In batches, for the samples whose keys have a time limit in `seconds`. A key is a row of `specification`."""
        device = device_of(self.network.model)
        size = self.network.batch_size(device)
        asked = list(seconds)
        for start in range(0, len(asked), size):
            if self._cascade.is_over:
                yield Unposed(torch.tensor(asked[start:]))
                return
            keys = torch.tensor(asked[start : start + size])
            clauses = specification.take(keys).to(device).clauses(self.network.graph.outputs)
            limit = clauses.constants.new_tensor([seconds[key] for key in keys.tolist()])
            yield Question(keys.to(device), region_of(keys).to(device), clauses, limit)

    def findings(
        self,
        questions: Iterable[Question | Unposed],
        *,
        minimise: bool = False,
        arithmetic: Arithmetic | None = None,
        pause: Callable[[Paused], None] | None = None,
    ) -> Generator[Finding, None, None]:
        """One for each sample, in any order. See `Cascade.run`."""
        compared = (self._compared(each) if isinstance(each, Question) else each for each in questions)
        return self._cascade.run(compared, minimise, arithmetic, pause)

    def resume(self, problems: Iterable[Paused]) -> Iterator[Finding]:
        """Take paused problems through their remaining steps."""
        return self._cascade.run(problems)

    def _compared(self, question: Question) -> Question:
        """Compare the model with its graph at points of the allowed sets. The samples pay for the time."""
        started = monotonic()
        self.network.compare_in(question.region)
        return replace(question, limit=question.limit - (monotonic() - started) / len(question.keys))
