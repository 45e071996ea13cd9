"""A run's folder and display: its logger, checkpoints, progress bar, and history after a resume."""

import csv
import math
import shutil
import sys
import warnings
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ModelCheckpoint, TQDMProgressBar
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities import rank_zero_only
from torch import Tensor

from certlight.callbacks.base import Certification


class _Kept(ModelCheckpoint):
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Lightning forgets the best score if the folder has moved, or is only spelt another way."""
        here = str(Path(self.dirpath or "", Path(state_dict["best_model_path"]).name))
        if Path(here).is_file():
            scores = dict.fromkeys([here] if self.monitor else [], state_dict["best_model_score"])
            paths = {"dirpath": self.dirpath, "best_model_path": here, "kth_best_model_path": here}
            super().load_state_dict(state_dict | paths | {"best_k_models": scores})


class BestCheckpoint(_Kept):
    """On a small subset scores often tie, and then the later weights are the better trained."""

    def check_monitor_top_k(self, trainer: pl.Trainer, current: Tensor | None = None) -> bool:
        tie = current is not None and self.best_model_score is not None and bool(current == self.best_model_score)
        return super().check_monitor_top_k(trainer, current) or tie


class LastCheckpoint(_Kept):
    """Apart from the best one, since `save_last` moves only when that does."""


def checkpoints(callbacks: list[pl.Callback], validation_period: int, shared_folder: bool) -> list[pl.Callback]:
    """`last.ckpt` and, unless the user monitors something, `best.ckpt` by certified accuracy, exact before any other.

    In a `shared_folder` the names are numbered, so that an earlier run's files stay.
    """
    kept: list[pl.Callback] = []
    certifying = [callback for callback in callbacks if isinstance(callback, Certification)]
    if certifying and not any(isinstance(callback, ModelCheckpoint) and callback.monitor for callback in callbacks):
        first = min(certifying, key=lambda callback: callback.group != "exact")
        monitor = [name for name in first.metrics(first.certifiers[0]) if "/certified_acc" in name][-1]
        period = math.lcm(first.every_n_epochs, validation_period)
        kept.append(
            BestCheckpoint(
                filename="best",
                monitor=monitor,
                mode="max",
                every_n_epochs=period,
                enable_version_counter=shared_folder,
            )
        )
    return [*kept, LastCheckpoint(filename="last", save_on_train_epoch_end=True, enable_version_counter=shared_folder)]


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


def run_of(checkpoint: Path) -> Path | None:
    """The run folder that a checkpoint still lies in."""
    folder = checkpoint.resolve().parent.parent
    return folder if checkpoint.resolve().parent.name == "checkpoints" and (folder / "config.yaml").is_file() else None


def csv_logger(root: str, name: str, checkpoint: Path | None) -> CSVLogger:
    """A new folder, unless the run goes on from its last checkpoint: an earlier one would overwrite what followed."""
    if checkpoint and checkpoint.name == "last.ckpt" and (folder := run_of(checkpoint)):
        return CSVLogger(folder.parent, name="", version=folder.name)
    return CSVLogger(root, name=name)


@rank_zero_only
def keep_history(logger: CSVLogger, checkpoint: Path, epoch: int, step: int) -> None:
    """Start the log with what came before the checkpoint. Lightning's logger would delete it."""
    if not (source := run_of(checkpoint)):
        return
    metrics = source / "metrics.csv"
    rows = list(csv.DictReader(metrics.read_text("utf-8-sig").splitlines())) if metrics.exists() else []
    with warnings.catch_warnings(action="ignore"):
        writer = logger.experiment
    for row in rows:
        if None not in row.values() and row["step"].isdecimal() and int(row["step"]) < step:  # not torn by a kill
            writer.log_metrics({key: value for key, value in row.items() if value}, int(row["step"]))
    writer.save()
    target = Path(logger.log_dir).resolve()
    for file in source.glob("certificates/epoch_*/*.jsonl") if target != source else ():
        if int(file.parent.name.removeprefix("epoch_")) <= epoch:
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
            shutil.copyfile(source / "certificates" / f"{file.stem}.json", copy.parent.parent / f"{file.stem}.json")
