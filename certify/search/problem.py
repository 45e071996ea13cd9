"""A batch of questions on their way through the cascade, and all that is known about them so far."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from certlight.certify.bounds.crown import Crown
from certlight.certify.bounds.ledger import Ledger
from certlight.certify.bounds.rounding import Rounding, rounded_bounds
from certlight.certify.devices import CPU, download, upload
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.modules import device_of, replay
from certlight.certify.graph.values import Batch, Interval
from certlight.certify.network import Network
from certlight.certify.regions.base import Region
from certlight.certify.search.costs import Knobs
from certlight.certify.search.timed import TimedCrown
from certlight.certify.settings import Arithmetic
from certlight.certify.specs.base import Clauses


@dataclass
class Question(Batch):
    """For each sample: do its `clauses` hold everywhere in its `region`?"""

    keys: Tensor  # the caller's names for the samples
    region: Region
    clauses: Clauses
    limit: Tensor  # seconds allowed
    start: Tensor | None = None  # the first point to try; by default the region's centre
    recalled: Tensor | None = None  # where the last search's margin was least, if the caller keeps a `Memory`


@dataclass
class Proved(Batch):
    lower: Tensor  # (samples, targets): bounds on the least margins
    overflows: Tensor  # no bound counts while this holds
    trusted: Tensor  # some of `lower` is a solver's word
    rounding_cost: Tensor  # roughly what rounding takes from a bound; 0 until it is measured
    cell_lost_to_rounding: Tensor  # a cell of a geometry or a patch was given up, with only rounding in the way
    unstable: Tensor  # the choices that the hidden bounds leave open


@dataclass
class Seen(Batch):
    upper: Tensor  # (samples, targets): the least margins at any point that was tried
    point: Tensor  # the one with the least margin, or the counterexample
    outputs: Tensor  # the user's model's, at the counterexample
    falsified: Tensor
    drift: Tensor  # what float32 can take from the margin at `point`; 0 until it is measured
    broken_by_rounding: Tensor  # a solver has found an input, and rounding errors, that together undo the margin


class Tried(NamedTuple):
    """Points of some samples' regions, and the graph's margins there."""

    samples: Tensor
    points: Tensor
    margins: Tensor


@dataclass
class Problem(Batch):
    """Every tensor has one entry a sample, and is float64 where it bears on a verdict."""

    question: Question
    minimise: bool  # find the least margin, and not only its sign
    model: nn.Module
    graph: Graph  # from a point of the region to the outputs
    bounds: list[Interval]  # one a node
    rounding: Rounding  # the errors that all bounds allow for
    proved: Proved
    seen: Seen
    seconds: Tensor  # spent
    knobs: Knobs
    ledger: Ledger | None = None  # if proofs are kept

    @classmethod
    def pose(
        cls, network: Network, question: Question, arithmetic: Arithmetic, minimise: bool, proofs: bool, knobs: Knobs
    ) -> Problem:
        """With its interval bounds, and with its first point tried."""
        region = question.region
        keys = question.keys
        head = region.head()
        graph = head.then(network.graph) if head else network.graph
        bounds, rounding = rounded_bounds(graph, region.box, arithmetic)
        ledger = Ledger.of([1] * len(keys)) if proofs else None
        if not region.fills_box:
            Crown(graph, bounds, region=region, rounding=rounding, ledger=ledger).tighten(first_only=True)
        unknown = torch.full_like(question.clauses.constants[..., 0], inf)
        no = torch.zeros_like(keys, dtype=torch.bool)
        zero = torch.zeros_like(question.limit)
        start = region.centre if question.start is None else question.start
        proved = Proved(
            lower=-unknown,
            overflows=rounding.overflows(),
            trusted=no.clone(),
            rounding_cost=zero.clone(),
            cell_lost_to_rounding=no.clone(),
            unstable=open_choices(graph, bounds),
        )
        seen = Seen(
            upper=unknown,
            point=start.clone(),
            outputs=torch.zeros_like(bounds[-1].lower),
            falsified=no.clone(),
            drift=zero.clone(),
            broken_by_rounding=no.clone(),
        )
        problem = cls(question, minimise, network.model, graph, bounds, rounding, proved, seen, zero, knobs, ledger)
        problem.offer(torch.arange(len(keys), device=keys.device), start)
        return problem

    def __len__(self) -> int:
        return len(self.seconds)

    def one(self, sample: int) -> Problem:
        """A copy for one sample. Hidden bounds never change in place, so those of a lone, huge sample are shared."""
        row = upload([sample], self.device)
        if len(self) > 1:
            return self.take(row)
        own = {"proved": self.proved.take(row), "seen": self.seen.take(row), "seconds": self.seconds[row]}
        return replace(self.take(slice(None)), **own)  # type: ignore[arg-type]

    def on_the_host(self) -> Problem:
        """Itself, or a copy in which what is found can be noted without a wait for the device."""
        return self if self.device == CPU else self.on(CPU)

    def update(self, sample: int, one: Problem) -> None:
        """Take over what a search has found out on a copy for `one` sample, whose hidden bounds are still these."""
        for own, found in ((self.proved, one.proved), (self.seen, one.seen)):
            for name, values in vars(found).items():
                getattr(own, name)[sample] = upload(values[0], self.device)
        self.seconds[sample] = upload(one.seconds[0], self.device)
        if self.ledger and one.ledger:
            self.ledger.steps[sample] = one.ledger.steps[0]

    @property
    def device(self) -> torch.device:
        return self.seconds.device

    @property
    def region(self) -> Region:
        return self.question.region

    @property
    def clauses(self) -> Clauses:
        return self.question.clauses

    @property
    def time_left(self) -> Tensor:
        return self.question.limit - self.seconds

    @property
    def free_inputs(self) -> int:
        """The most coordinates that can vary in any sample."""
        return int((self.region.upper > self.region.lower).flatten(1).sum(1).max())

    @property
    def undecided(self) -> float:
        """The mean count of choices that the hidden bounds leave open."""
        return float(self.proved.unstable.float().mean())

    @property
    def certified(self) -> Tensor:
        """The samples whose targets are all proved. No verdict `certified` comes from anywhere else."""
        return (self.proved.lower > self.clauses.needed).all(1) & ~self.seen.falsified & ~self.proved.overflows

    @property
    def unprovable(self) -> Tensor:
        """The samples with an input at which float32's rounding may undo the margin, so that no proof can come."""
        unsettled = ~self.seen.falsified & ~self.certified & (self.rounding.arithmetic != "real")
        within_drift = (self.seen.drift > 0) & (self.seen.upper.amin(1) < self.seen.drift + self.clauses.needed)
        return unsettled & (within_drift | self.seen.broken_by_rounding)

    @property
    def open(self) -> Tensor:
        """The targets that are still worth work."""
        unproved = ~(self.proved.lower > self.clauses.needed) | self.proved.overflows[:, None]
        undecided = unproved & ~self.seen.falsified[:, None]
        if not self.minimise:
            return undecided
        return undecided | (self.proved.lower < self.seen.upper.amin(1, keepdim=True) - self.gap)

    @property
    def gap(self) -> Tensor:
        """How close the bounds on each sample's least margin must come. No search can win back what rounding takes."""
        return self.clauses.gap + 4 * self.proved.rounding_cost[:, None]

    @property
    def goal(self) -> Tensor:
        """A lower bound above this closes its target."""
        if not self.minimise:
            return torch.full_like(self.proved.lower, self.clauses.needed)
        least = self.seen.upper.amin(1, keepdim=True).expand_as(self.proved.lower) - self.gap / 2
        return torch.where(self.seen.falsified[:, None], least, least.clamp(min=self.clauses.needed))

    def by_promise(self) -> Tensor:
        """The samples in the order of how far their bounds fall short, so that a budget settles as many as it can."""
        return (self.goal - self.proved.lower).clamp(min=0).sum(1).argsort()

    def axes(self) -> list[np.ndarray]:
        """Each sample's free inputs."""
        return [np.flatnonzero(free) for free in (self.region.upper > self.region.lower).cpu().numpy()]

    def cone(self) -> dict[int, Tensor]:
        """The neurons that bear on the targets, at the nodes where not all do."""
        wanted = self.clauses.outputs_read()
        return self.graph.cone(wanted.view_as(self.bounds[-1].lower), self.bounds)

    def crown(self, deadline: float = inf) -> TimedCrown:
        return TimedCrown(
            self.graph, self.bounds, deadline, region=self.region, rounding=self.rounding, ledger=self.ledger
        )

    def prove(self, samples: Tensor | slice | int, targets: Tensor | slice | int, lower: Tensor) -> None:
        known = self.proved.lower
        known[samples, targets] = torch.maximum(known[samples, targets], lower.nan_to_num(-inf, -inf, -inf))

    def offer(self, samples: Tensor, points: Tensor) -> None:
        """Take note of candidate counterexamples."""
        self.note(self.tried(samples, points))

    def tried(self, samples: Tensor, points: Tensor) -> Tried:
        """At the nearest points that the regions hold. This changes nothing, and does not wait for the device."""
        points = self.region.take(samples).project(points)
        margins = self.clauses.take(samples).margins(self.graph.take(samples)(points)).nan_to_num(inf, inf, inf)
        return Tried(samples, points, margins)

    def note(self, tried: Tried) -> None:
        """Keep the best points, and run the user's model on those that look fatal. Nothing else sets `falsified`."""
        seen = self.seen
        samples, points, margins = tried
        least = margins.amin(1)
        before = seen.upper.amin(1)
        seen.upper.scatter_reduce_(0, samples[:, None].expand_as(margins), margins, "amin")
        best = (least == seen.upper.amin(1)[samples]) & (least < before[samples])
        fatal = best & (least <= min(0, self.clauses.needed))
        unsettled, promising, samples_on_host = download(best & ~seen.falsified[samples], fatal, samples)
        if len(rows := upload(unsettled.nonzero().flatten(), self.device)):
            seen.point[samples[rows]] = points[rows]
        for row in upload(_first_of_each(samples_on_host, promising), self.device)[:, None]:
            sample = samples[row]
            inputs = upload(self.region.take(sample).inputs(points[row]), device_of(self.model))
            outputs = replay(self.model, inputs).double().to(self.device)
            if self.clauses.take(sample).broken_by(outputs):
                seen.point[sample] = points[row]
                seen.outputs[sample] = outputs
                seen.falsified.index_fill_(0, sample, True)


def _first_of_each(samples: Tensor, wanted: Tensor) -> Tensor:
    """Among the `wanted` rows, the first of each sample."""
    rows = wanted.nonzero().flatten()
    return rows[np.unique(samples[rows].numpy(), return_index=True)[1]]


def open_choices(graph: Graph, bounds: list[Interval], dense_weight: int = 1) -> Tensor:
    """Each sample's count of ReLUs and other pairwise choices that the bounds leave open."""
    count = bounds[0].lower.new_zeros(len(bounds[0].lower), dtype=torch.long)
    for op, inputs in graph.nodes:
        if not op.affine:
            count += op.open_choices(bounds[inputs[0]]) * (dense_weight if len(op.shape) == 1 else 1)
    return count
