"""What the ranks of a run need to know of each other."""

import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TypeVar

import pytorch_lightning as pl
import torch

from certlight.certify.results.records import Record
from certlight.certify.solvers.pool import cores

T = TypeVar("T")


def gathered(trainer: pl.Trainer, value: T) -> list[T]:
    """Every rank's value, in the order of the ranks. Every rank must call this."""
    values = [value] * trainer.world_size
    if trainer.world_size > 1:
        with torch.inference_mode(False):
            torch.distributed.all_gather_object(values, value)
    return values


def joined(shards: Iterable[list[Record]]) -> list[Record]:
    """The ranks' records in one list, ordered by sample."""
    return sorted(chain.from_iterable(shards), key=lambda record: record.index)


def own_cores(trainer: pl.Trainer) -> int:
    """This rank's share of the cores that it may run on. A cluster may have given each rank cores of its own."""
    my_host = socket.gethostname()
    my_cores = cores()
    ranks = gathered(trainer, (my_host, my_cores))
    sharing = [host for host, their_cores in ranks if host == my_host and their_cores & my_cores]
    return max(1, len(my_cores) // len(sharing))


@contextmanager
def with_saved_buffers(trainer: pl.Trainer, module: torch.nn.Module) -> Iterator[None]:
    """Lends the module the first rank's buffers, which are those that checkpoints hold. Every rank must enter this.

    DDP keeps only the parameters equal at all times. It copies the buffers only before some forward passes.
    """
    own = [(layer, name, buffer) for layer in module.modules() for name, buffer in layer.named_buffers(recurse=False)]
    if trainer.world_size == 1 or not own:
        yield
        return
    saved = trainer.strategy.broadcast([buffer.cpu() for _, _, buffer in own])
    try:
        if not trainer.is_global_zero:
            for (layer, name, buffer), theirs in zip(own, saved, strict=True):
                setattr(layer, name, theirs.to(buffer.device))
        yield
    finally:
        for layer, name, buffer in own:
            setattr(layer, name, buffer)
