"""A run's folder: choosing it, holding it against other runs, and its history after a resume."""

import csv
import hashlib
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger
from pytorch_lightning.plugins.environments import SLURMEnvironment

from certlight.certify.errors import InputError
from certlight.certify.results.folder import locked
from certlight.train.keeping import UNLOGGED

_HISTORY = ".metrics.csv.before"


def run_of(checkpoint: Path) -> Path | None:
    """The run folder that a checkpoint still lies in."""
    folder = checkpoint.resolve().parent.parent
    return folder if checkpoint.resolve().parent.name == "checkpoints" and (folder / "config.yaml").is_file() else None


class _NewRun(CSVLogger):
    def reserve(self) -> None:
        """Make the folder. Runs that start at the same moment would otherwise choose the same version."""
        while True:
            try:
                return Path(self.log_dir).mkdir(parents=True)
            except FileExistsError:
                if not Path(self.log_dir).exists():  # a file is in the way, further up
                    raise
                self._version = int(self.version) + 1


def loggers(given: list[Logger], root: str, name: str, checkpoint: Path | None) -> list[Logger]:
    """The first of them names the run's folder, so ours goes before one that has no folder for each run.

    The folder is new, unless the run goes on from its last checkpoint: an earlier one would overwrite what followed.
    """
    if given and isinstance(given[0], CSVLogger | TensorBoardLogger):
        return given
    if checkpoint and checkpoint.name == "last.ckpt" and (folder := run_of(checkpoint)):
        return [CSVLogger(folder.parent, name="", version=folder.name), *given]
    return [_NewRun(root, name=name), *given]


def root_for_job(root: str, settings: dict[str, Any]) -> str:
    """Lightning's `default_root_dir`. Under SLURM it keeps there, and resumes from, what a requeued job had."""
    if not SLURMEnvironment.detect():
        return root
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()[:8]
    return f"{root}/slurm_{os.environ.get('SLURM_JOB_ID')}_{digest}"


@contextmanager
def claimed(logger: Any) -> Iterator[None]:
    """Holds the logger's folder against other runs. If the run is refused, a folder that it made is removed."""
    if logger is None or "://" in logger.log_dir:
        yield
        return
    new_parents = [parent for parent in Path(logger.log_dir).parents if not parent.exists()]
    is_new = not Path(logger.log_dir).exists()
    if isinstance(logger, _NewRun):
        logger.reserve()
    folder = Path(logger.log_dir)
    try:
        with locked(folder, "wait for it, or resume from a copy of the checkpoint"):
            yield
    except InputError:
        if is_new and not any(folder.rglob("*.ckpt")):
            shutil.rmtree(folder, ignore_errors=True)
            for parent in new_parents:
                with suppress(OSError):
                    parent.rmdir()
        raise


def keep_history(logger: CSVLogger, checkpoint: Path, saved: Mapping[str, Any]) -> None:
    """Start the log with what came before the checkpoint. Lightning's logger would delete it."""
    if not (source := run_of(checkpoint)):
        return
    target, metrics = Path(logger.log_dir).resolve(), source / "metrics.csv"
    if target == source:  # it is kept aside until the new one is whole
        if metrics.exists() and not (source / _HISTORY).exists():
            metrics.rename(source / _HISTORY)
        metrics = source / _HISTORY
    with warnings.catch_warnings(action="ignore"):
        writer = logger.experiment
    for row in _rows_before(metrics, saved):
        writer.log_metrics({key: value for key, value in row.items() if value != ""}, int(row["step"]))
    writer.save()
    (target / _HISTORY).unlink(missing_ok=True)
    for file in source.glob("certificates/epoch_*/*.jsonl") if target != source else ():
        if int(file.parent.name.removeprefix("epoch_")) <= saved["epoch"]:
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
            shutil.copyfile(source / "certificates" / f"{file.stem}.json", copy.parent.parent / f"{file.stem}.json")


def _rows_before(metrics: Path, saved: Mapping[str, Any]) -> list[dict[str, Any]]:
    rows = list(csv.DictReader(metrics.read_text("utf-8-sig").splitlines())) if metrics.exists() else []
    whole = [row for row in rows if None not in row.values() and row["step"].isdecimal()]  # not torn by a kill
    before: list[dict[str, Any]] = [row for row in whole if int(row["step"]) < saved["global_step"]]
    last_step = saved["global_step"] - 1
    if UNLOGGED in saved and not any(row.get("train/loss") and int(row["step"]) == last_step for row in before):
        before.append(saved[UNLOGGED] | {"epoch": saved["epoch"], "step": last_step})
    return before
