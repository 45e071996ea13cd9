"""Cuts a domain into cells, and adds up what the bounds settle of them."""

from collections.abc import Iterator
from fractions import Fraction
from math import prod
from time import monotonic

import torch
from torch import Tensor

from certlight.certify.devices import chunk_elements
from certlight.certify.graph.modules import device_of, dtype_of
from certlight.certify.network import Network
from certlight.certify.properties.pairs import TwoRuns, Unaffected
from certlight.certify.search.asking import Asked
from certlight.certify.shares.cells import Pieces, best_axes, halved
from certlight.certify.shares.judge import Judge, Judgement
from certlight.certify.shares.lattice import Lattice
from certlight.certify.shares.tails import UNITS, credit
from certlight.certify.shares.waiting import Open, Waiting

_COUNTEREXAMPLES = 10
_NEGLIGIBLE = Fraction(1, 10**6)  # of a volume, whose last open part would never end
_SHORTFALL_WEIGHT = 3
_WIDTH_WEIGHT = 0.01  # in the choice of a cut, so that no input stays wide for ever


class Count:
    """For a question about one box. That of two `runs` ends in the second values of the inputs that they name.

    Its shares hold at any time.
    """

    def __init__(self, asked: Asked, runs: TwoRuns | None, seed: int) -> None:
        network = asked.lowered.network
        device = device_of(network.model)
        self._region = region = asked.region.to(device)
        if runs and runs.tolerance is None and not runs.only_real:
            # Each run's class is bounded alone, so pairing their layers would only cost time.
            network = Network.of(network.model, region.centre.to(dtype_of(network.model)))
        network.compare_in(region)
        clauses = asked.specification.to(device).clauses(network.graph.outputs)
        self._judge = Judge(network, asked.lowered.arithmetic, clauses, region)
        widest = max(network.graph.neurons * network.graph.outputs, clauses.constants.numel())
        self._batch = max(2, min(8192, 4 * chunk_elements(device) // widest))
        self._generator = torch.Generator().manual_seed(seed)

        inputs = region.lower.numel()
        self._firsts = list(runs.inputs) if runs else []
        self._seconds = list(range(inputs - len(self._firsts), inputs))
        self._is_symmetric = isinstance(runs, Unaffected)
        self.lattice = Lattice(region, self._firsts + self._seconds)
        self._waiting = Waiting()
        self.proved = Fraction(0)
        self.refuted = Fraction(0)
        self.counterexamples: dict[tuple[float, ...], Tensor] = {}

    @property
    def open(self) -> Fraction:
        return 1 - self.proved - self.refuted

    def rounds(self, deadline: float) -> Iterator[None]:
        """Yields after each, until all is settled or the monotonic clock is past the `deadline`."""
        pieces = self._whole_domain()
        counted = Fraction(0)  # what the cells that these were cut from have added to `proved`
        while judgement := self._judged(pieces, deadline):
            self.proved -= counted
            self._add(pieces, judgement)
            yield
            if not self._waiting or (self.lattice.has_volume and self.open < _NEGLIGIBLE):
                return
            cells = self._waiting.take(self._batch // 2)
            counted = self._share(cells.pieces, cells.credit)
            pieces = self._without_mirrored(halved(cells.pieces, cells.axes, self.lattice.compared))

    def _whole_domain(self) -> Pieces:
        last = self.lattice.last[None].clone()
        first = torch.zeros_like(last)
        if self._is_symmetric and len(self._firsts) == 1 and self._firsts[0] in self._region.whole:
            last[0, self._firsts] -= 1  # the first run has the smaller value
            first[0, self._seconds] += 1
        return Pieces.of(last.new_zeros(1), first, last)

    def _without_mirrored(self, pieces: Pieces) -> Pieces:
        """Equal inputs agree, and of two pairs that mirror each other one is enough: that in dictionary order."""
        if not self._is_symmetric:
            return pieces
        lower, upper = self.lattice.box(pieces.first, pieces.last)
        gaps = upper[:, self._seconds] - lower[:, self._firsts]
        deciding = (gaps != 0).int().argmax(1, keepdim=True)
        return pieces.take(gaps.gather(1, deciding)[:, 0] > 0)

    def _judged(self, pieces: Pieces, deadline: float) -> Judgement | None:
        """None if time ran out, which leaves bounds that may be weaker than those that are counted."""
        parts = []
        for rows in torch.arange(pieces.size, device=pieces.first.device).split(2 * self._batch):
            parts.append(self._judge.of(self.lattice.box(pieces.first[rows], pieces.last[rows]), deadline))
            if monotonic() > deadline:
                return None
        return Judgement._make(map(torch.cat, zip(*parts, strict=True)))

    def _add(self, pieces: Pieces, judgement: Judgement) -> None:
        """Counts what is settled of these cells, and lets the others wait."""
        is_refuted = pieces.cell_sum(judgement.fails) > 0
        is_proved = pieces.cell_sum(~judgement.holds) == 0
        units = credit(pieces, judgement.least, judgement.slopes, self.lattice)
        units = units.masked_fill(is_proved, UNITS).masked_fill(is_refuted, 0)
        self.proved += self._share(pieces, units)
        self.refuted += self._share(pieces, UNITS * is_refuted)
        self._look_for_counterexamples(pieces.take(~judgement.holds))

        left = ~judgement.holds & ~is_refuted
        pieces = pieces.take(left)
        widths = (pieces.last - pieces.first) / (self.lattice.last + 1)
        axes, can_be_cut = best_axes(pieces, judgement.influence[left] + _WIDTH_WEIGHT * widths, self.lattice.compared)
        # The rank is the logarithm of what is open of a cell, for each piece that a cut would bound.
        ranks = self.lattice.steps(pieces.first, pieces.last).log2().sum(1)
        ranks += ((UNITS - units[left]) / pieces.siblings).log2()
        # A line that is negative even in the middle needs several cuts before it proves anything.
        ranks -= _SHORTFALL_WEIGHT * (2 * -pieces.cell_least(-judgement.shortfall[left])).clamp(1, 1024).log2()
        self._waiting.put(Open(*pieces, axes, units[left]).take(can_be_cut), ranks[can_be_cut].round())

    def _share(self, pieces: Pieces, units: Tensor) -> Fraction:
        """Of the domain, for so many `units` of each cell. Python's integers never round."""
        rows = pieces.begins & (units > 0)
        sizes = map(prod, self.lattice.steps(pieces.first[rows], pieces.last[rows]).tolist())
        points = sum(size * part // UNITS for size, part in zip(sizes, units[rows].tolist(), strict=True))
        return Fraction(points, self.lattice.size)

    def _look_for_counterexamples(self, pieces: Pieces) -> None:
        """At one random point of each piece."""
        if pieces.size and (wanted := _COUNTEREXAMPLES - len(self.counterexamples)):
            lower, upper = self.lattice.box(pieces.first[: self._batch], pieces.last[: self._batch])
            shares = torch.rand(lower.shape, generator=self._generator, dtype=lower.dtype).to(lower.device)
            points = self._region.project(lower.lerp(upper, shares).view(-1, *self._region.lower.shape[1:]))
            self.counterexamples |= {
                tuple(x.flatten().tolist()): x for x in self._judge.counterexamples(points, wanted)
            }
