"""A run's `certificates` folder."""

import posixpath

import pytorch_lightning as pl
from fsspec.core import url_to_fs


def write(trainer: pl.Trainer, name: str, text: str) -> None:
    if trainer.is_global_zero:
        files, path = url_to_fs(f"{_run_folder(trainer)}/certificates/{name}")  # Lightning allows remote folders
        files.makedirs(posixpath.dirname(path), exist_ok=True)
        files.write_text(f"{path}.part", text)
        files.mv(f"{path}.part", path)  # whole or absent, even after a kill


def _run_folder(trainer: pl.Trainer) -> str:
    """The logger's. MLflow's and W&B's have none for each run, so there it is the one that has the checkpoints."""
    if (logger := trainer.logger) is None:
        return trainer.default_root_dir
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return logger.log_dir or f"{logger.save_dir or trainer.default_root_dir}/{logger.name}/{version}"
