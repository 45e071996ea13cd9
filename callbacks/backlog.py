"""The validations whose verdicts are still being worked on in the background."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import pytorch_lightning as pl

from certlight.callbacks.ranks import gathered, joined
from certlight.certify.results.records import Record
from certlight.certify.search.deferring import Answers

LONGEST = 8  # each holds a copy of the weights, so past this training waits for the oldest
_SECONDS_BETWEEN, _BATCHES_BETWEEN = 0.5, 50  # looks for news. Ranks must look together, so they go by batches.


@dataclass(eq=False)
class Validation:
    """`answers` are this rank's, if it has samples. `records` are all ranks', and `final` once none can change."""

    epoch: int
    step: int
    answers: Answers | None
    records: list[Record]
    final: bool = False


class Backlog:
    """Every rank has the same validations, and must make the same calls. `changed` is told of each with news."""

    def __init__(self, trainer: pl.Trainer, changed: Callable[[Validation], None]) -> None:
        self.validations: list[Validation] = []
        self._trainer, self._changed, self._looked = trainer, changed, time.monotonic()

    def add(self, answers: Answers | None) -> None:
        self._shorten_to(LONGEST - 1)
        self.validations.append(Validation(self._trainer.current_epoch, self._trainer.global_step, answers, []))

    def is_due(self, batch: int) -> bool:
        if self._trainer.world_size > 1:
            return bool(self.validations) and batch % _BATCHES_BETWEEN == 0
        return bool(self.validations) and time.monotonic() > self._looked + _SECONDS_BETWEEN

    def finish(self) -> None:
        self._shorten_to(0)

    def _shorten_to(self, length: int) -> None:
        while len(self.validations) > length:
            time.sleep(0.05)
            self.look()

    def look(self) -> None:
        for validation in list(self.validations):
            if answers := validation.answers:
                answers.update()
            shards = gathered(self._trainer, (answers.records(), answers.final) if answers else ([], True))
            records, validation.final = joined(shard for shard, _ in shards), all(final for _, final in shards)
            if validation.final:
                self.validations.remove(validation)
            if validation.final or records != validation.records:
                validation.records = records
                self._changed(validation)
            if not validation.final:  # they are worked on in turn
                break
        self._looked = time.monotonic()
