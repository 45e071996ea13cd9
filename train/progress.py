"""What a run shows in the terminal."""

import math
import sys
import textwrap
from shutil import get_terminal_size
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ProgressBar

from certlight.callbacks.base import Certification
from certlight.train.bars import Bars


class Progress(ProgressBar):
    """A bar for the epoch that runs, and a line of accuracies for each that has ended. A log file gets no bar."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bars: Bars | None = None  # while one is shown
        self._validated_epoch: int | None = None

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def show_work(self, what: str) -> None:
        """The certification callbacks say here what they are doing."""
        if self._bars:
            self._bars.update(self._bars.task_ids[0], note=what, refresh=True)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.on_train_epoch_start(trainer, pl_module)  # a run that resumes within an epoch skips that hook

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        caption = f"Epoch {trainer.current_epoch}"
        if trainer.max_epochs and trainer.max_epochs > 0:
            caption += f"/{trainer.max_epochs - 1}"
        self._start(caption, self.total_train_batches)

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._show_count(batch_idx + 1, note="")

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._start("Validation", sum(trainer.num_val_batches))
        self._validated_epoch = None if trainer.sanity_checking else trainer.current_epoch
        self.show_work("validating")

    def on_validation_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if self._bars and trainer.state.fn != "fit":  # during `fit` the bar counts training batches
            self._show_count(int(self._bars.tasks[0].completed) + 1)

    def on_test_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._start("Test", sum(trainer.num_test_batches))

    on_test_batch_end = on_validation_batch_end

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._stop()
        figures = ", ".join(f"{name}={value}" for name, value in self.get_metrics(trainer, pl_module).items())
        if self._enabled:
            width = get_terminal_size().columns if sys.stderr.isatty() else sys.maxsize
            line = f"Epoch {trainer.current_epoch}: {figures or 'done'}"
            print(textwrap.fill(line, width, subsequent_indent="    "), file=sys.stderr)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._stop()

    def on_exception(self, *_: Any) -> None:
        self._stop()

    def get_metrics(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> dict[str, Any]:
        """This epoch's accuracies. Lightning keeps a figure until it is logged again, so older ones are left out."""
        callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
        stale = [each.prefix for each in callbacks if isinstance(each, Certification) and not each.is_due(trainer)]
        if self._validated_epoch != trainer.current_epoch:
            stale.append("val/")
        return {
            _short_name(name): f"{value:.4g}" if name.endswith("/rmse") else f"{value:.1%}"
            for name, value in sorted(trainer.progress_bar_metrics.items())
            if not name.startswith(tuple(stale))
        }

    def _start(self, caption: str, batches: float) -> None:
        self._stop()
        if self._enabled:
            self._bars = Bars()
            self._bars.add_task(caption, total=batches if math.isfinite(batches) else None, count="")
            self._show_count(0)
            self._bars.start()

    def _show_count(self, done: int, **fields: Any) -> None:
        if self._bars:
            (task,) = self._bars.tasks
            self._bars.update(task.id, completed=done, count=f"{done}/{task.total or '?'}", **fields)

    def _stop(self) -> None:
        if self._bars:
            self._bars.stop()
            self._bars = None


def _short_name(metric: str) -> str:
    """Such as smoothing@0.25 for val/smoothing/certified_acc_0.25."""
    return metric.removeprefix("val/").replace("/certified_acc_", "@").replace("/certified_acc", "")
