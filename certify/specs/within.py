"""Outputs must stay in ranges."""

from dataclasses import dataclass
from typing import Any, Self, cast

import torch
from torch import Tensor

from certlight.certify.bounds.rounding import Rounding
from certlight.certify.errors import InputError
from certlight.certify.graph import TINY
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.values import Batch, Interval
from certlight.certify.samples import as_tensor
from certlight.certify.specs.base import Clauses, Specification

_MOST_ENTRIES = 2**26  # of the rows that are made at once


class Within(Specification):
    """Each sample's outputs stay between `low` and `high`. To touch an end is no certificate, and no counterexample.

    Args:
        low: One row for each sample, with an entry for each output; with one output, one number. −∞ is no limit.
        high: Likewise, or anything that broadcasts with `low`. ∞ is no limit. If both are plain numbers, they hold for
            all samples and outputs.
    """

    def __init__(self, low: Any, high: Any) -> None:
        low, high = as_tensor("low", low), as_tensor("high", high)
        self._is_for_all = low.dim() == high.dim() == 0
        if self._is_for_all:
            low = low[None]
        try:
            ends = torch.broadcast_tensors(low.double(), high.double().to(low.device))
            self.low, self.high = (end.reshape(len(end), -1) for end in ends)
        except (RuntimeError, TypeError):
            shapes = f"{tuple(low.shape)} and {tuple(high.shape)}"
            raise InputError(f"low and high have the shapes {shapes}; give one row for each sample") from None
        if not ((self.low <= self.high) & (self.low < torch.inf) & (self.high > -torch.inf)).all():
            raise InputError("no number lies between low and high for some output; look for a swap or a NaN")

    def __len__(self) -> int:
        return 0 if self._is_for_all else len(self.low)  # until it is spread, it names no sample

    def spread(self, samples: int, outputs: int) -> Self:
        if not self._is_for_all:
            return self
        return type(self)(self.low.repeat(samples, outputs), self.high.repeat(samples, outputs))

    def described(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high}

    def clauses(self, outputs: int) -> Clauses:
        if self.low.shape[1] != outputs:
            raise InputError(f"low and high limit {self.low.shape[1]} outputs, but the network has {outputs}")
        constants = torch.cat([-self.low, self.high], 1)
        limited = constants < torch.inf  # the others get a margin that always holds, and is never the least
        signs = torch.cat([torch.ones_like(self.low), -torch.ones_like(self.high)], 1) * limited
        return _Limits(cast(Tensor, _Rows(signs)), torch.where(limited, constants, 2.0**120)[..., None])


@dataclass
class _Rows(Batch):
    """Stands for the rows of all limits, which would take the square of the outputs. Indexing makes some of them."""

    signs: Tensor  # (samples, targets): the factor of each target's one output. The lower limits come first.

    @property
    def shape(self) -> tuple[int, int, int, int]:
        samples, targets = self.signs.shape
        return samples, targets, 1, targets // 2

    def __getitem__(self, samples_and_targets: Any) -> Tensor:
        _, targets, _, outputs = self.shape
        signs = self.signs[samples_and_targets][..., None, None]
        if signs.numel() * outputs > _MOST_ENTRIES:  # a search then takes fewer at a time, or gives up
            raise torch.OutOfMemoryError(f"{signs.numel():,} limits on {outputs:,} outputs are too many at once")
        places = (torch.arange(targets, device=signs.device) % outputs).expand_as(self.signs)[samples_and_targets]
        return signs.new_zeros(*places.shape, 1, outputs).scatter_(-1, places[..., None, None], signs)


class _Limits(Clauses):
    """It does without the rows wherever all of them would be needed."""

    @property
    def _signs(self) -> Tensor:
        return cast(_Rows, self.rows).signs

    def rows_of_terms(self, samples: Tensor, targets: Tensor, terms: Tensor) -> Tensor:
        return self.rows[samples, targets][:, 0]

    def values(self, outputs: Tensor) -> Tensor:
        """An output that is not finite spoils all terms, as it does through a dense row."""
        spoilt = (0 * outputs).sum(1, keepdim=True)
        return (self._signs * outputs.repeat(1, 2) + spoilt)[..., None] + self.constants

    def least_margins(self, graph: Graph, bounds: list[Interval], rounding: Rounding) -> Tensor:
        op, inputs = graph.nodes[-1]
        lower, upper = op.interval(*(bounds[source] for source in inputs)) if inputs else bounds[-1]
        ends = torch.cat([lower - rounding.errors[-1], -upper - rounding.errors[-1]], 1)
        return self._signs.abs() * ends - TINY + self.constants[..., 0]

    def outputs_read(self) -> Tensor:
        return (self._signs != 0).unflatten(1, (2, -1)).any(1)
