"""What the certification callbacks share: choose samples, shard, call, log."""

import hashlib
import json
import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import rank_zero_warn
from pytorch_lightning.utilities.seed import isolate_rng

from certlight.callbacks.feeding import StepWatch
from certlight.callbacks.files import write
from certlight.callbacks.packages import Callback, check_strategy, overrides, part_of
from certlight.callbacks.ranks import gathered, joined, own_cores, with_saved_buffers
from certlight.callbacks.subset import Subset, validation_subset
from certlight.certify.certifier import Certifier, Run, Samples, Task
from certlight.certify.claim import Claim
from certlight.certify.errors import InputError
from certlight.certify.graph.modules import provable
from certlight.certify.results.metrics import tracked
from certlight.certify.results.records import FORMAT, Record
from certlight.certify.samples import inputs_and_labels, scaled, unnormalised
from certlight.certify.settings import PIXELS, Settings, whole
from certlight.certify.solvers.pool import fair_share


@dataclass(kw_only=True, eq=False)
class Certification(Callback):
    """Runs certifiers on the LightningModule's `forward`, on a fixed subset of the validation data.

    A subclass also inherits from its method's settings. There, `mean` and `std` say how the loader normalises.

    Attributes:
        samples: The size of the subset.
        every_n_epochs: Skip the validation epochs between.
        seed: Chooses the subset, and all that the certifier draws. They are the same at every epoch.
        name: Tells several callbacks of one class apart in metrics and files, as in val/exact_NAME/certified_acc. By
            default the first has none, and the others are numbered from 2.
    """

    samples: int = 100
    every_n_epochs: int = 1
    seed: int = 0
    name: str | None = None

    group: ClassVar[str]  # of its metrics

    def certifiers_for(self, domain: dict[str, Any]) -> tuple[list[Certifier], Sequence[float]]:
        """The certifiers with this `range` and `eps_scale`, if given, and the radii to track.

        The first certifier is the one that checkpoints remember.
        """
        raise NotImplementedError

    def start_tracking(self, domain: dict[str, Any] | None = None) -> None:
        """For `__post_init__`."""
        self._build(domain or {})
        self.samples = whole("samples", self.samples)
        self.seed = whole("seed", self.seed, 0, 2**64)
        self.every_n_epochs = whole("every_n_epochs", self.every_n_epochs)
        if self.name is not None and not re.fullmatch(r"[\w.-]+", str(self.name)):
            raise InputError(f"name goes into file names, so use letters, digits, _, . and -; got {self.name!r}")
        self._suffix = "" if self.name is None else f"_{self.name}"
        self._key = hashlib.sha256(repr((self.state_dict(), self.samples, self.name)).encode()).hexdigest()[:8]
        self._subset: Subset
        self._claims: dict[str, Claim] = {}
        self._entries: dict[str, dict[str, Any]] = {}
        self._cores: int | None = None
        self._found: tuple[list[list[Record]], float] | None = None
        self._watch: StepWatch | None = None
        self._to_watch_for: list[Certification] = []  # the first callback watches one step for all

    def _build(self, domain: dict[str, Any]) -> None:
        self.certifiers, radii = self.certifiers_for(domain)
        self._radii = list(radii)

    def arguments(self, kind: type[Settings], **others: Any) -> dict[str, Any]:
        """Its own values for the fields of `kind`, but for those in `others`."""
        return {each.name: getattr(self, each.name) for each in fields(kind)} | others

    @property
    def _loader_normalises(self) -> bool:
        return self.certifiers[0].mean is not None or self.certifiers[0].std is not None

    @property
    def prefix(self) -> str:
        return f"val/{self.group}{self._suffix}/"

    def metrics(self, certifier: Certifier, records: Sequence[Record] = ()) -> dict[str, float]:
        return {self.prefix + name: value for name, value in tracked(certifier.method, records, self._radii).items()}

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}[{self._key}]"

    def state_dict(self) -> dict[str, Any]:
        certifier = self.certifiers[0]
        remembered = {"method": certifier.method, "settings": certifier.settings(), "radii": self._radii}
        return {"certlight": remembered, "format": FORMAT}

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        check_strategy(trainer)
        callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
        ours = [each for each in callbacks if isinstance(each, Certification)]
        self._to_watch_for = ours if ours[0] is self else []
        namesakes = [each for each in ours if (each.group, each.name) == (self.group, self.name)]
        if number := namesakes.index(self):
            self._suffix = f"_{self.name}_{number + 1}" if self.name else f"_{number + 1}"

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.enable_validation:
            raise InputError(
                f"{type(self).__name__} runs during validation, which is off; give a validation loader, a "
                "validation_step and limit_val_batches above 0, or drop the callback"
            )
        watchers = part_of(trainer, "callbacks")
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, watchers.ModelCheckpoint | watchers.EarlyStopping):
                self._check_monitor(trainer, callback)
        self._prepare(trainer, pl_module)
        if 0 < (trainer.max_epochs or 0) < self.every_n_epochs:
            rank_zero_warn(
                f"{type(self).__name__} will certify nothing, since every_n_epochs is {self.every_n_epochs} and "
                f"max_epochs is {trainer.max_epochs}"
            )

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._prepare(trainer, pl_module)

    def on_validation_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._to_watch_for and dataloader_idx == 0:
            x, _ = inputs_and_labels(batch, "validation")
            ways = {each._loader_normalises for each in self._to_watch_for}
            self._to_watch_for = []
            with isolate_rng(include_cuda=torch.cuda.is_initialized()):
                self._watch = StepWatch(pl_module, [x if as_it_is else scaled(x) for as_it_is in ways])

    def on_validation_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any, **__: Any) -> None:
        if watch := self._watch:
            self._watch = None
            watch.check()
        # Now the module has the weights that are validated, even if a callback swaps in averaged ones for that time.
        if self._found is None and self.is_due(trainer):
            self._found = self._certify_shard(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Of the hooks at the end of validation, only this one logs in time for the monitors.
        if not self.is_due(trainer):
            return
        shards, seconds = self._found or self._certify_shard(trainer, pl_module)
        self._found = None
        values = {self.prefix + "seconds": seconds}
        for certifier, shard in zip(self.certifiers, shards, strict=True):
            records = joined(gathered(trainer, shard))
            self._keep(trainer, trainer.current_epoch, certifier, records)
            values |= self.metrics(certifier, records)
        for name, value in values.items():
            # The ranks differ only in their time, so the maximum changes nothing else.
            pl_module.log(name, value, prog_bar="/certified_acc" in name, sync_dist=True, reduce_fx="max")

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._close()

    def is_due(self, trainer: pl.Trainer) -> bool:
        skipped = trainer.state.fn == "fit" and (trainer.current_epoch + 1) % self.every_n_epochs
        return not trainer.sanity_checking and not skipped

    def _certify_shard(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> tuple[list[list[Record]], float]:
        """Each certifier's records for this rank's samples, and the seconds that they took."""
        began = time.perf_counter()
        rows = slice(trainer.global_rank, None, trainer.world_size)
        x, y, indices = self._subset
        shards = []
        for certifier in self.certifiers:
            if show := getattr(trainer.progress_bar_callback, "show_work", None):
                show(f"certifying {len(indices)} samples: {certifier.method}{self._suffix}")
            with self._isolated(), with_saved_buffers(trainer, pl_module):
                shards.append(self._certify(certifier, pl_module, Samples(x[rows], y[rows], indices[rows])))
        return shards, time.perf_counter() - began

    def _certify(self, certifier: Certifier, pl_module: pl.LightningModule, shard: Samples) -> list[Record]:
        """The claim stays the one that was stated at the start. Only the weights are new."""
        if not shard.indices:
            return []
        began = time.perf_counter()
        task = certifier.prepare(pl_module, shard.x, shard.y, claim=self._claims[certifier.method])
        run = Run(cores=self._cores, lane=1, setup=time.perf_counter() - began)
        return self._records(certifier, task, shard, run)

    def _records(self, certifier: Certifier, task: Task, shard: Samples, run: Run) -> list[Record]:
        return list(certifier.records(task, shard, run))

    def _keep(self, trainer: pl.Trainer, epoch: int, certifier: Certifier, records: list[Record]) -> None:
        stem = certifier.method + self._suffix
        lines = "".join(json.dumps(record.to_row()) + "\n" for record in records)
        write(trainer, f"epoch_{epoch:03d}/{stem}.jsonl", lines)
        write(trainer, f"{stem}.json", json.dumps(self._describe(certifier), indent=2) + "\n")

    def _describe(self, certifier: Certifier) -> dict[str, Any]:
        """What the records speak of, for readers that load no checkpoint."""
        about = {"format": FORMAT, "method": certifier.method, "radii": self._radii}
        return about | self._entries[certifier.method]

    def _close(self) -> None:
        self._found = None
        if self._watch:
            self._watch.close()
            self._watch = None
        for certifier in self.certifiers:
            certifier.close()

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """Outside inference mode, and on random streams of its own: a data set or a network may draw from them."""
        with isolate_rng(include_cuda=torch.cuda.is_initialized()), torch.inference_mode(False):
            torch.default_generator.manual_seed(self.seed)
            yield

    def _prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        stage = trainer.state.stage
        self._cores = min(own_cores(trainer), fair_share())
        # The user's data hooks ask, to know whether to augment.
        trainer.state.stage = part_of(trainer, "trainer.states").RunningStage.VALIDATING
        try:
            with self._isolated():
                datamodule = getattr(trainer, "datamodule", None)
                self._build(self._domain_of(datamodule))
                x, y, indices = trainer.strategy.broadcast(validation_subset(trainer, self.samples, self.seed))
                if self._loader_normalises:
                    first = self.certifiers[0]
                    _check_is_normalised(x, first.mean)
                    x = unnormalised(x, first.mean, first.std, first.limits)
                self._subset = Subset(x, y, indices)
                self._state_claims(pl_module, getattr(datamodule, "certlight_names", {}))
        finally:
            trainer.state.stage = stage

    def _domain_of(self, datamodule: Any) -> dict[str, Any]:
        """A data module's `certlight_domain` gives `range` and `eps_scale`, where the callback does not."""
        own = Settings(**self.arguments(Settings))
        is_default = {"range": own.limits in (PIXELS, None), "eps_scale": own.eps_scale is None}
        domain = getattr(datamodule, "certlight_domain", {})
        return {name: value for name, value in domain.items() if is_default.get(name)}

    def _state_claims(self, pl_module: pl.LightningModule, names: dict[str, Any]) -> None:
        if not overrides(pl_module, "forward"):
            raise InputError(f"{type(pl_module).__name__} needs a forward that turns a batch of inputs into logits")
        for certifier in self.certifiers:
            # Training in 16 bits gives a checkpoint that is loaded in float32, and that is what is tracked.
            task = certifier.prepare(provable(pl_module), self._subset.x, self._subset.y, runs_on=pl_module.device)
            if self._subset.x.dtype == torch.uint8:  # an untrained network's answers show nothing, so without labels
                task.check_takes_pixels(lambda rows: self._subset.x[rows], None)
            self._claims[certifier.method] = task.claim
            self._entries[certifier.method] = certifier.entry(task) | names

    def _check_monitor(self, trainer: pl.Trainer, watcher: Any) -> None:
        """Refuse a monitor that would read nothing, or the score of an earlier epoch's weights."""
        monitor = watcher.monitor
        who = type(watcher).__name__
        if not monitor or not monitor.startswith(self.prefix):
            return
        names = [name for certifier in self.certifiers for name in self.metrics(certifier)]
        if monitor not in (*names, self.prefix + "seconds"):
            raise InputError(f"{who} monitors {monitor!r}, which is not logged; choose from {', '.join(names)}")
        validation = trainer.check_val_every_n_epoch or 1
        fresh = math.lcm(self.every_n_epochs, validation)
        if isinstance(watcher, part_of(trainer, "callbacks").EarlyStopping):
            reads = 1 if watcher._check_on_train_epoch_end else validation
            remedy = "set the callback's every_n_epochs to 1 and the trainer's check_val_every_n_epoch to the period"
            remedy += ", with check_on_train_epoch_end off"
        else:
            if trainer.max_steps != -1:  # the last epoch may end without validation, and so without a score
                watcher._save_on_train_epoch_end = False
            reads = math.lcm(watcher.every_n_epochs or 0, 1 if watcher._save_on_train_epoch_end else validation)
            remedy = f"give {who} every_n_epochs={fresh}, and no interval of steps or time"
        if not reads or reads % fresh:
            raise InputError(
                f"{who} would read stale values of {monitor!r}, which is computed every {fresh} epoch(s); {remedy}"
            )


def _check_is_normalised(x: torch.Tensor, mean: Any) -> None:
    if x.dtype == torch.uint8 and mean is not None and torch.as_tensor(mean).any():
        raise InputError("a callback's mean and std say how the loader normalises, but this one gives uint8; drop them")
