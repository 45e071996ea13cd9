"""The callback that tracks a property."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from math import inf, isfinite
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.seed import isolate_rng

from certlight.callbacks.files import write
from certlight.callbacks.packages import Callback, check_strategy
from certlight.callbacks.ranks import gathered, with_saved_buffers
from certlight.certify.errors import InputError
from certlight.certify.properties.pairs import TwoRuns
from certlight.certify.regions.base import Region
from certlight.certify.regions.box import Box
from certlight.certify.results.records import Record
from certlight.certify.search.api import verify
from certlight.certify.search.asking import search_settings
from certlight.certify.settings import AskedArithmetic, whole

_FORMAT = 1  # of property.json, which train/report/properties.py reads


@dataclass(eq=False)
class PropertyCertification(Callback):
    """Tries to prove a property of the LightningModule at the end of each training epoch.

    It logs `certified` and `falsified`, each 0 or 1, the `proved_share` of the region, the `least_margin` that was met
    at any input, and `seconds`, all under `val/property/`.

    Attributes:
        claim: Given the LightningModule, it returns a function of booleans, or a `SameAs`, a `Monotone` or an
            `Unaffected`.
        region: Where the property must hold.
        cells: Each sample of a `Box` is halved until it has at least so many cells, which are verified apart.
        budget: Seconds for all cells of one epoch, on each rank.
        arithmetic: As for `verify`.
        every_n_epochs: Skip the epochs between.
        name: Tells several of these callbacks apart, as in val/property_NAME/certified.
    """

    claim: Callable[[Any], Any]
    region: Region
    _: KW_ONLY
    cells: int = 64
    budget: float = 10.0
    arithmetic: AskedArithmetic = "auto"
    every_n_epochs: int = 1
    name: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.claim) or not isinstance(self.region, Region) or not len(self.region):
            raise InputError("give a function of the LightningModule, and then a region such as Box(lower, upper)")
        if self.name is not None and not str(self.name).isidentifier():
            raise InputError(f"name goes into file names, so use letters, digits and _; got {self.name!r}")
        self.every_n_epochs = whole("every_n_epochs", self.every_n_epochs)
        self._options = {"budget": self.budget, "timeout": self.budget, "arithmetic": self.arithmetic}
        search_settings("PropertyCertification", self._options)
        self.cells = whole("cells", self.cells)
        self._stem = "property" if self.name is None else f"property_{self.name}"

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        check_strategy(trainer)
        callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
        if sum(isinstance(each, PropertyCertification) and each.name == self.name for each in callbacks) > 1:
            raise InputError("two PropertyCertification callbacks would log the same metrics; give each a name")

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if (trainer.current_epoch + 1) % self.every_n_epochs:
            return
        began = time.perf_counter()
        own_draws = isolate_rng(include_cuda=torch.cuda.is_initialized())
        with own_draws, torch.inference_mode(False), with_saved_buffers(trainer, pl_module):
            claim = self.claim(pl_module)
            cells = _halved(self.region, self.cells, uncut=claim.inputs if isinstance(claim, TwoRuns) else ())
            own = torch.arange(len(cells))[trainer.global_rank :: trainer.world_size]
            found = self._verify(pl_module, claim, cells.take(own).to(pl_module.device))
        shards = gathered(trainer, list(zip(own.tolist(), found, strict=True)))
        by_cell = dict(pair for shard in shards for pair in shard)
        records = [by_cell[cell] for cell in range(len(cells))]
        verdicts = [record.verdict for record in records]
        values = {
            "certified": float(set(verdicts) == {"certified"}),
            "falsified": float("falsified" in verdicts),
            "proved_share": verdicts.count("certified") / len(verdicts),
            "least_margin": min((each.margin_upper for each in records if each.margin_upper is not None), default=inf),
            "seconds": time.perf_counter() - began,
        }
        for name, value in values.items():
            # The ranks differ only in their time, so the maximum changes nothing else.
            options: dict[str, Any] = {"prog_bar": name == "proved_share", "sync_dist": True, "reduce_fx": "max"}
            pl_module.log(f"val/{self._stem}/{name}", value, **options)
        described = _described(cells, records, values["least_margin"])
        write(trainer, f"epoch_{trainer.current_epoch:03d}/{self._stem}.json", described)

    def _verify(self, pl_module: pl.LightningModule, claim: Any, cells: Region) -> list[Record]:
        if isinstance(claim, TwoRuns):
            return verify(pl_module, cells, claim, **self._options)  # type: ignore[arg-type]
        return verify(claim, cells, **self._options)  # type: ignore[arg-type]


def _described(cells: Region, records: list[Record], least_margin: float) -> str:
    """Each cell's verdict and counterexample, and its ends if it is a box."""
    rows: list[dict[str, Any]] = []
    for cell, record in enumerate(records):
        found = None if record.counterexample is None else record.counterexample.tolist()
        rows.append({"verdict": record.verdict, "reason": record.reason, "counterexample": found})
        if isinstance(cells, Box):
            rows[-1] |= {"lower": cells.lower[cell].tolist(), "upper": cells.upper[cell].tolist()}
    margin = least_margin if isfinite(least_margin) else None  # JSON has no infinity
    about = {"format": _FORMAT, "arithmetic": records[0].arithmetic, "least_margin": margin, "written": time.time()}
    return json.dumps(about | {"cells": rows}) + "\n"


def _halved(region: Region, cells: int, uncut: Sequence[int]) -> Region:
    """Cells of equal shares, halved in turn along each free input but the `uncut`. Only a `Box` is cut."""
    if not isinstance(region, Box):
        return region
    shape = region.lower.shape[1:]
    box = region.box._replace(lower=region.lower.flatten(1), upper=region.upper.flatten(1))
    may_cut = torch.tensor([i not in uncut for i in range(shape.numel())], device=box.lower.device)
    if not may_cut.any():
        return region
    influence = torch.where(may_cut, 1 / (box.upper - box.lower).clamp(min=1e-300), -1)
    for _ in range((cells - 1).bit_length()):
        box, _ = region.split(box, influence)
        influence = influence.repeat_interleave(2, 0)
    return Box(box.lower.view(-1, *shape), box.upper.view(-1, *shape), region.whole)
