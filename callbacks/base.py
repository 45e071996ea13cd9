"""What the certification callbacks share: choose samples, shard, call, log."""

import json
import math
import posixpath
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from fsspec.core import url_to_fs
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.trainer.states import RunningStage
from pytorch_lightning.utilities.model_helpers import is_overridden
from pytorch_lightning.utilities.seed import isolate_rng

from callbacks.subset import Subset, validation_subset
from certify.certifier import Certifier, at_least_float32, check_labels, dtype_of, evaluating, pixels
from certify.errors import InputError
from certify.metrics import RecordMean
from certify.records import FORMAT, Record
from certify.smoothing.certifiers import whole


class Certification(pl.Callback):
    """Runs certifiers on the LightningModule's `forward`, on a fixed subset of the validation data.

    `jobs` pairs each certifier with the metrics of its records. The first is the one that checkpoints remember.
    """

    def __init__(
        self,
        prefix: str,
        jobs: Sequence[tuple[Certifier, dict[str, RecordMean]]],
        radii: Sequence[float],
        samples: int,
        every_n_epochs: int,
        seed: int,
    ) -> None:
        self._prefix, self._jobs, self._radii = prefix, jobs, list(radii)
        self._samples, self._seed = whole("samples", samples), whole("seed", seed, 0, 2**64)
        self._period = whole("every_n_epochs", every_n_epochs)
        self._subset: Subset

    def state_dict(self) -> dict[str, Any]:
        certifier = self._jobs[0][0]
        tracked = {"method": certifier.method, "settings": certifier.settings(), "radii": self._radii}
        return {"certlight": tracked, "format": FORMAT}

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.enable_validation:
            raise InputError(
                f"{type(self).__name__} runs during validation, which is off; give a validation loader, a "
                "validation_step and limit_val_batches above 0, or drop the callback"
            )
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, ModelCheckpoint | EarlyStopping):
                self._check_monitor(trainer, callback)
        self._prepare(trainer, pl_module)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._prepare(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Of the hooks at the end of validation, only this one logs in time for the monitors.
        if trainer.sanity_checking or (trainer.state.fn == "fit" and (trainer.current_epoch + 1) % self._period):
            return
        began = time.perf_counter()
        shard = slice(trainer.global_rank, None, trainer.world_size)
        x, y, indices = self._subset
        values: dict[str, float] = {}
        for certifier, metrics in self._jobs:
            with self._isolated():
                records = _gathered(trainer, certifier(pl_module, x[shard], y[shard], indices[shard]))
            lines = "".join(json.dumps(record.to_row()) + "\n" for record in records)
            _write(trainer, f"epoch_{trainer.current_epoch:03d}/{certifier.method}.jsonl", lines)
            _write(trainer, f"{certifier.method}.json", json.dumps(self._describe(certifier), indent=2) + "\n")
            values |= {name: metric.of(records) for name, metric in metrics.items()}
        values["seconds"] = time.perf_counter() - began
        for name, value in values.items():
            # The ranks differ only in their time, so the maximum changes nothing else.
            headline = name.startswith("certified_acc")
            pl_module.log(self._prefix + name, value, prog_bar=headline, sync_dist=True, reduce_fx="max")

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._close()

    def _describe(self, certifier: Certifier) -> dict[str, Any]:
        """What the records speak of, for readers that load no checkpoint."""
        return {
            "format": FORMAT,
            "settings": certifier.settings(),
            "radii": self._radii,
            "norm": str(getattr(certifier, "norm", "inf")),
            "max_radius": getattr(certifier, "max_radius", None),
        }

    def _close(self) -> None:
        for certifier, _ in self._jobs:
            certifier.close()

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """Outside inference mode, and on random streams of its own: a data set or a network may draw from them."""
        with isolate_rng(include_cuda=torch.cuda.is_initialized()), torch.inference_mode(False):
            torch.default_generator.manual_seed(self._seed)
            yield

    def _prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        stage = trainer.state.stage
        trainer.state.stage = RunningStage.VALIDATING  # the user's data hooks ask, to know whether to augment
        try:
            with self._isolated():
                self._subset = trainer.strategy.broadcast(validation_subset(trainer, self._samples, self._seed))
                self._check_model(pl_module)
        finally:
            trainer.state.stage = stage

    def _check_model(self, pl_module: pl.LightningModule) -> None:
        if not is_overridden("forward", pl_module):
            raise InputError(f"{type(pl_module).__name__} needs a forward that turns images in [0, 1] into logits")
        for certifier, _ in self._jobs:
            certifier.check(pl_module, self._subset.x)
        model = at_least_float32(pl_module)
        with evaluating(model):
            logits = model(pixels(self._subset.x[:1], pl_module.device).to(dtype_of(model)))
        check_labels(self._subset.y, logits.numel())

    def _check_monitor(self, trainer: pl.Trainer, watcher: ModelCheckpoint | EarlyStopping) -> None:
        """Refuse a monitor that would read nothing, or the score of an earlier epoch's weights."""
        monitor, who = watcher.monitor, type(watcher).__name__
        if not monitor or not monitor.startswith(self._prefix):
            return
        names = [self._prefix + name for _, metrics in self._jobs for name in metrics]
        if monitor not in (*names, self._prefix + "seconds"):
            raise InputError(f"{who} monitors {monitor!r}, which is not logged; choose from {', '.join(names)}")
        validation = trainer.check_val_every_n_epoch or 1
        fresh = math.lcm(self._period, validation)
        if isinstance(watcher, EarlyStopping):
            reads = 1 if watcher._check_on_train_epoch_end else validation
            remedy = "set the callback's every_n_epochs to 1 and the trainer's check_val_every_n_epoch to the period"
            remedy += ", with check_on_train_epoch_end off"
        else:
            reads = math.lcm(watcher.every_n_epochs or 0, 1 if watcher._save_on_train_epoch_end else validation)
            remedy = f"give {who} every_n_epochs={fresh}, and no interval of steps or time"
        if not reads or reads % fresh:
            raise InputError(
                f"{who} would read stale values of {monitor!r}, which is computed every {fresh} epoch(s); {remedy}"
            )


def _gathered(trainer: pl.Trainer, records: list[Record]) -> list[Record]:
    """Every rank's records, on every rank. A rank with no samples must join in too."""
    if trainer.world_size == 1:
        return records
    shards: list[list[Record]] = [[] for _ in range(trainer.world_size)]
    with torch.inference_mode(False):
        torch.distributed.all_gather_object(shards, records)
    return sorted((record for shard in shards for record in shard), key=lambda record: record.index)


def _write(trainer: pl.Trainer, name: str, text: str) -> None:
    log_dir = trainer.log_dir or trainer.default_root_dir  # a collective, so every rank asks
    if trainer.is_global_zero:
        files, path = url_to_fs(f"{log_dir}/certificates/{name}")  # Lightning allows remote folders
        files.makedirs(posixpath.dirname(path), exist_ok=True)
        files.write_text(f"{path}.part", text)
        files.mv(f"{path}.part", path)  # whole or absent, even after a kill
