"""Picks a seeded subset of whatever validation data a trainer has."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from certlight.callbacks.packages import loaders_of, overrides
from certlight.certify.errors import InputError
from certlight.certify.samples import inputs_and_labels


class Subset(NamedTuple):
    x: Tensor
    y: Tensor
    indices: list[int]


def validation_subset(trainer: pl.Trainer, samples: int, seed: int) -> Subset:
    """Up to `samples` random images of the first validation loader, as `validation_step` gets them, on the CPU."""
    loop = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
    # `trainer.val_dataloaders` would not do: it is set only once validation is due, and is sharded and padded.
    loaders = loaders_of(trainer, loop._data_source.dataloader())
    rng = np.random.default_rng(seed)
    if not loaders:
        rows = []
    elif (positions := _positions(loaders[0])) is None:
        # One pass, holding only the samples with the least random keys.
        rows = heapq.nsmallest(samples, enumerate(_samples(trainer, loaders[0])), key=lambda _: rng.random())
        rows.sort(key=lambda row: row[0])
    else:
        chosen = sorted(rng.permutation(positions)[:samples].tolist())
        loader = DataLoader(loaders[0].dataset, loaders[0].batch_size, sampler=chosen, collate_fn=loaders[0].collate_fn)
        rows = list(zip(chosen, _samples(trainer, loader), strict=False))
    if not rows:
        raise InputError("the validation data is empty, so there is nothing to certify; add some, or drop the callback")
    indices, pairs = zip(*rows, strict=True)
    x, y = (torch.stack(column) for column in zip(*pairs, strict=True))
    return Subset(x, y, list(indices))


def _positions(loader: Any) -> Sequence[int] | None:
    """The data set's positions that belong to the loader, on any rank; None if it can only be iterated over."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    if type(loader.batch_sampler) is not BatchSampler or loader.batch_size is None:
        return None
    if isinstance(loader.sampler, DistributedSampler):
        return range(len(loader.dataset))  # type: ignore[arg-type]
    return sorted({int(position) for position in loader.sampler})  # a sampler may be all that makes the split


def _samples(trainer: pl.Trainer, batches: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    for batch in batches:
        batch = _hook(trainer, "on_before_batch_transfer")(batch, 0)
        batch = _hook(trainer, "transfer_batch_to_device")(batch, trainer.strategy.root_device, 0)
        x, y = _images_and_labels(_hook(trainer, "on_after_batch_transfer")(batch, 0))
        for image, label in zip(x.detach().cpu(), y.cpu(), strict=True):
            yield image.clone(), label.clone()  # a view would keep its whole batch in memory


def _hook(trainer: pl.Trainer, name: str) -> Any:
    datamodule = trainer.datamodule  # type: ignore[attr-defined]
    return getattr(datamodule if overrides(datamodule, name) else trainer.lightning_module, name)


def _images_and_labels(batch: Any) -> tuple[Tensor, Tensor]:
    x, y = inputs_and_labels(batch, "validation")
    if x.ndim < 2 or y.shape[:1] != (len(x),):
        raise InputError(
            f"a validation batch has images of shape {tuple(x.shape)} and labels of shape {tuple(y.shape)}; "
            "certification needs one label for each image"
        )
    return x, y
