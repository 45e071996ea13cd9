"""Exact certificates at every validation epoch."""

import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import rank_zero_only

from certlight.callbacks.backlog import Backlog, Validation
from certlight.callbacks.base import Certification
from certlight.callbacks.ranks import gathered
from certlight.certify.certifier import Certifier, Run, Samples, Task
from certlight.certify.errors import InputError
from certlight.certify.methods.exact import ExactSettings, Objective
from certlight.certify.results.records import SOLVER_DIED, Record
from certlight.certify.search.deferring import Answers, DeferringVerifier
from certlight.certify.search.memory import Memory
from certlight.certify.search.verifier import Verifier
from certlight.certify.settings import GEOMETRY, PIXELS

_LONGEST_BUDGET = 1500  # DDP gives up on a rank that is 30 minutes late


@dataclass(kw_only=True, eq=False)
class ExactCertification(ExactSettings, Certification):
    """Logs how much of a validation subset the network itself provably classifies correctly within `eps`.

    `val/exact/certified_acc` is proved, and `val/exact/upper_acc` adds the unknowns: the truth lies between them.

    Attributes:
        budget: Seconds for each epoch, at most 1500. What is not decided by then is unknown.
        background: Log what the quick stages prove, and settle the rest in another process while training goes on.
    """

    samples: int = 50
    budget: float = 30.0
    background: bool = False
    objective: Objective = field(default="decide", init=False)
    target: None = field(default=None, init=False)

    group = "exact"

    def __post_init__(self) -> None:
        if not 0 < self.budget <= _LONGEST_BUDGET:
            raise InputError(
                f"budget is seconds for each epoch, above 0 and at most {_LONGEST_BUDGET}; got {self.budget}"
            )
        self._memory = Memory()
        # Whether eps fits the range can be told only once the data module has said what that is.
        is_ball = all(getattr(self, name) is None for name in (*GEOMETRY, "patch"))
        self.start_tracking({"range": None} if is_ball and self.range == PIXELS else {})
        # Each is called with a validation's global step and its final metrics, once the background has settled it.
        self.when_final: list[Callable[[pl.Trainer, int, dict[str, float]], None]] = []
        self._backlog: Backlog | None = None
        self._answers: Answers | None = None
        self._last_metrics: dict[str, float] = {}

    def certifiers_for(self, domain: dict[str, Any]) -> tuple[list[Certifier], Sequence[float]]:
        kind = DeferringVerifier if self.background else Verifier
        if self.change is not None:  # which is in the inputs' own units
            domain = {name: value for name, value in domain.items() if name != "eps_scale"}
        verifier = kind(**self.arguments(ExactSettings, **domain))._remembering(self._memory)
        return [verifier], verifier.sizes if verifier.has_radius else []

    def state_dict(self) -> dict[str, Any]:
        saved = self._memory.saved()
        return super().state_dict() | ({"memory": saved} if saved else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._memory.restore(state_dict.get("memory"))

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._backlog = Backlog(trainer, partial(self._record_verdicts, trainer)) if self.background else None

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_validation_epoch_end(trainer, pl_module)
        if self._backlog and self.is_due(trainer):
            with self._isolated():
                self._backlog.add(self._answers)
            self._answers = None
        if trainer.world_size > 1 and self.is_due(trainer):
            self._share_memory(trainer)

    def _share_memory(self, trainer: pl.Trainer) -> None:
        """The first rank writes the checkpoints, so it needs what the others remember of their own samples."""
        own = self._subset.indices[trainer.global_rank :: trainer.world_size]
        for saved in gathered(trainer, self._memory.saved(own)):
            self._memory.restore(saved)

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._backlog and self._backlog.is_due(batch_idx):
            with self._isolated():
                self._backlog.poll()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._backlog:
            if self._backlog.validations and trainer.progress_bar_callback:
                rank_zero_only(print)("waiting for the certificates in the background", file=sys.stderr)
            with self._isolated():
                self._backlog.finish()
            trainer.callback_metrics.update({name: torch.tensor(value) for name, value in self._last_metrics.items()})

    def _records(self, certifier: Certifier, task: Task, shard: Samples, run: Run) -> list[Record]:
        if not (self._backlog and isinstance(certifier, DeferringVerifier)):
            return super()._records(certifier, task, shard, run)
        self._answers = certifier.begin(task, shard, run)
        return self._answers.records()

    def _record_verdicts(self, trainer: pl.Trainer, validation: Validation) -> None:
        """Save the verdicts that the background has sent, and log their figures once they are final."""
        assert self._backlog
        later = [each for each in self._backlog.validations if each is not validation]
        if all(each.epoch != validation.epoch for each in later):  # an epoch's file holds its last validation
            self._keep(trainer, validation.epoch, self.certifiers[0], validation.records)
        if validation.final:
            self._log_final(trainer, validation)

    def _log_final(self, trainer: pl.Trainer, validation: Validation) -> None:
        if lost := sum((record.reason or "").startswith(SOLVER_DIED) for record in validation.records):
            warnings.warn(f"{lost} samples of epoch {validation.epoch} stay unknown, since {SOLVER_DIED}", stacklevel=1)
        metrics = self.metrics(self.certifiers[0], validation.records)
        self._last_metrics = metrics
        for logger in trainer.loggers:
            logger.log_metrics(metrics | {"epoch": validation.epoch}, validation.logged_step)
            logger.save()
        for listener in self.when_final:
            listener(trainer, validation.step, metrics)

    def _close(self) -> None:
        super()._close()
        self._backlog = None
        self._answers = None
