"""What the ranks of a run need to know of each other."""

import socket
from collections.abc import Iterable
from itertools import chain
from typing import TypeVar

import pytorch_lightning as pl
import torch

from certlight.certify.results.records import Record
from certlight.certify.solvers.pool import cores

T = TypeVar("T")


def gathered(trainer: pl.Trainer, value: T) -> list[T]:
    """Every rank's value, on every rank. All of them must ask."""
    values = [value] * trainer.world_size
    if trainer.world_size > 1:
        with torch.inference_mode(False):
            torch.distributed.all_gather_object(values, value)
    return values


def joined(shards: Iterable[list[Record]]) -> list[Record]:
    return sorted(chain.from_iterable(shards), key=lambda record: record.index)


def own_cores(trainer: pl.Trainer) -> int:
    """This rank's share of the cores that it may run on. A cluster may have given each rank cores of its own."""
    machine, mine = socket.gethostname(), cores()
    sharing = sum(there == machine and bool(theirs & mine) for there, theirs in gathered(trainer, (machine, mine)))
    return max(1, len(mine) // sharing)
