"""What the search knows of a batch of specifications."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import inf
from typing import Any, Self

import torch
from torch import Tensor

from certlight.certify.bounds.intervals import interval_minimum
from certlight.certify.bounds.rounding import Rounding
from certlight.certify.graph import TINY
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.values import Batch, Interval


@dataclass
class Clauses(Batch):
    """What must hold for each sample: every target's margin is positive.

    A target's margin is the largest of its terms, `rows @ outputs + constants`. A class has one term, h_y − h_t.
    """

    rows: Tensor  # (samples, targets, terms, outputs)
    constants: Tensor  # (samples, targets, terms)
    strict: Tensor | bool = False  # whether a term of exactly 0 fails: for each, or for all
    needed: float = TINY  # a proof must show a margin above this. With −∞, only the least margin is asked for.
    gap: float = 1e-6  # a least margin counts as found when its bounds are this close
    lead: float = 0.0  # a counterexample must lie this far under 0, or a final softmax could round it to a tie

    def of(self, samples: Tensor | int, targets: Tensor | int | slice) -> tuple[Tensor, Tensor]:
        """The rows and the constants of these pairs."""
        return self.rows[samples, targets], self.constants[samples, targets]

    def rows_of_target(self, target: Tensor) -> Tensor:
        """For one target of each sample."""
        return self.rows[torch.arange(len(target), device=target.device), target]

    def rows_of_terms(self, samples: Tensor, targets: Tensor, terms: Tensor) -> Tensor:
        return self.rows[samples, targets, terms]

    def values(self, outputs: Tensor) -> Tensor:
        """Of each term."""
        return (self.rows * outputs[:, None, None]).sum(-1) + self.constants

    def margins(self, outputs: Tensor) -> Tensor:
        return self.values(outputs).amax(-1)

    def least_margins(self, graph: Graph, bounds: list[Interval], rounding: Rounding) -> Tensor:
        """Lower bounds from the intervals at the graph's end."""
        terms = interval_minimum(graph, bounds, self.rows.flatten(1, 2), rounding)
        return (terms.view_as(self.constants) + self.constants).amax(-1)

    def outputs_read(self) -> Tensor:
        """For each sample and output, whether any term has it."""
        return (self.rows != 0).flatten(1, 2).any(1)

    def broken_by(self, outputs: Tensor) -> bool:
        """Whether the `outputs` of its one sample are those of a counterexample."""
        terms = self.values(outputs)
        fails = (terms < -self.lead) | ((terms == 0) & (not self.lead) & self.strict)
        return self.needed > -inf and bool(fails.all(-1).any())


class Specification(Batch, ABC):
    """What a user asks of the outputs, for each sample.

    Attributes:
        labels: Each sample's class, if it is about classes. The outputs are then the model's logits.
    """

    labels: Tensor | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    def spread(self, samples: int, outputs: int) -> Self:
        """With its own entry for each sample and output, if it was stated once for all."""
        return self

    def described(self) -> dict[str, Any]:
        """For a checker: its settings beside the labels, as JSON or with a row for each sample."""
        return {"specification": type(self).__name__}

    @abstractmethod
    def clauses(self, outputs: int) -> Clauses:
        """For a network with so many `outputs`, in float64."""
