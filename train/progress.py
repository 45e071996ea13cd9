"""What a run shows in the terminal."""

import math
import sys
import textwrap
from contextlib import ExitStack
from shutil import get_terminal_size
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ProgressBar

from certlight.callbacks.base import Certification
from certlight.train.gauge import Gauge


class Progress(ProgressBar):
    """A bar for the epoch that runs, and a line of accuracies for each that has ended. A log file gets no bar."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled, self._shown = True, ExitStack()
        self._gauge = Gauge("", None, logs=False)
        self._validated = -1  # the latest epoch that was

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def show_work(self, what: str) -> None:
        """The certification callbacks say here what they are doing."""
        self._gauge.note, self._gauge.waiting = what, True

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.on_train_epoch_start(trainer, pl_module)  # a run that resumes within an epoch skips that hook

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        last = f"/{trainer.max_epochs - 1}" if (trainer.max_epochs or 0) > 0 else ""  # type: ignore[operator]
        self._start(f"Epoch {trainer.current_epoch}{last}", self.total_train_batches)

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._gauge.note, self._gauge.waiting = "", False
        self._gauge.update(batch_idx + 1)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._start("Validation", sum(trainer.num_val_batches))
        self._validated = -1 if trainer.sanity_checking else trainer.current_epoch
        self.show_work("validating")

    def on_validation_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if trainer.state.fn != "fit":
            self._gauge.update(self._gauge.done + 1)

    def on_test_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._start("Test", sum(trainer.num_test_batches))

    on_test_batch_end = on_validation_batch_end

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._shown.close()
        shown = ", ".join(f"{name}={value}" for name, value in self.get_metrics(trainer, pl_module).items())
        if self._enabled:
            width = get_terminal_size().columns if sys.stderr.isatty() else sys.maxsize
            line = f"Epoch {trainer.current_epoch}: {shown or 'done'}"
            print(textwrap.fill(line, width, subsequent_indent="    "), file=sys.stderr)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._shown.close()

    def on_exception(self, *_: Any) -> None:
        self._shown.close()

    def get_metrics(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> dict[str, Any]:
        """Lightning keeps a figure until it is logged again, so those of earlier epochs are left out here."""
        callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
        stale = [each.prefix for each in callbacks if isinstance(each, Certification) and not each.is_due(trainer)]
        stale += ["val/"] * (self._validated != trainer.current_epoch)
        return {
            name.removeprefix("val/").replace("/certified_acc_", "@").replace("/certified_acc", ""): f"{value:.1%}"
            for name, value in sorted(trainer.progress_bar_metrics.items())
            if not name.startswith(tuple(stale))
        }

    def _start(self, caption: str, batches: float) -> None:
        self._shown.close()
        self._gauge = Gauge(caption, int(batches) if math.isfinite(batches) else None, logs=False)
        if self._enabled:
            self._shown.enter_context(self._gauge)
