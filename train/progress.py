"""What a run shows in the terminal."""

import sys
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import TQDMProgressBar


class Progress(TQDMProgressBar):
    """A line for each epoch, with names short enough to leave room for the bar. A log file gets no bar."""

    def __init__(self) -> None:
        super().__init__(refresh_rate=5 if sys.stderr.isatty() else 0, leave=True)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        if not self.refresh_rate and trainer.is_global_zero:
            shown = ", ".join(f"{name}={value}" for name, value in self.get_metrics(trainer, pl_module).items())
            print(f"Epoch {trainer.current_epoch}: {shown}", file=sys.stderr)

    def on_exception(self, *_: Any) -> None:
        for bar in (self._val_progress_bar, self._train_progress_bar):  # so that the error gets a line of its own
            if bar is not None:
                bar.close()

    def get_metrics(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> dict[str, Any]:
        return {
            name.removeprefix("val/").replace("/certified_acc_", "@").replace("/certified_acc", ""): f"{value:.1%}"
            for name, value in sorted(trainer.progress_bar_metrics.items())
        }

    def init_validation_tqdm(self) -> Any:
        bar = super().init_validation_tqdm()
        bar.close()
        return bar
