"""Replays a proof that covers a set of pictures with cells."""

from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from math import prod

import numpy as np

from certlight.certify.proofs import require
from certlight.certify.proofs.backward import Pass
from certlight.certify.proofs.bounds import Bounds, check_fits, neurons_of
from certlight.certify.proofs.layers import Dense, Layer
from certlight.certify.proofs.pictures import Geometry, Pictures
from certlight.certify.proofs.proof import Claim, Replay, Step, each_term
from certlight.certify.proofs.regions import Box
from certlight.certify.proofs.values import Array, Form, Interval, Tube, dot

_NEURONS = 2**18  # in the cells that are bounded at once


class Cover:
    """The cells that wait, each with its open targets, cover all of the set on which some target is still open."""

    def __init__(self, layers: list[Layer], region: Pictures, claim: Claim, float32: bool) -> None:
        sizes = len(region.layout), claim.width
        require(sizes == (prod(layers[0].shape), prod(layers[-1].shape)), "the claim does not fit the network")
        self.layers, self.region, self.claim, self.float32 = layers, region, claim, float32
        self._waiting = {name: (cell, np.ones(len(claim.rows), dtype=bool)) for name, cell in enumerate(region.cells())}

    def run(self, steps: Iterator[Step]) -> None:
        self._steps = steps
        for step in steps:
            require((name := step.pop("step")) in ("enclose", "halve", "part"), "a step is out of place")
            getattr(self, f"_{name}")(**step)
        left = sum(still_open.any() for _, still_open in self._waiting.values())
        require(not left, f"the proof leaves {left} cells with targets open")

    def _enclosure(self, names: list[int]) -> tuple[Interval, Tube | None]:
        cells = Interval(*(np.hstack([self._waiting[name][0][side] for name in names]) for side in (0, 1)))
        return self.region.enclose(cells, self.float32)

    def _enclose(self, names: Array, linear: bool) -> None:
        size = max(1, _NEURONS // neurons_of(self.layers))
        for some in (names[start : start + size].tolist() for start in range(0, len(names), size)):
            box, tube = self._enclosure(some)
            bounds = Bounds.within(self.layers, box, self.float32)
            still_open = np.stack([self._waiting[name][1] for name in some])
            stops = [bounds.last - isinstance(self.layers[-1], Dense)]
            if linear and tube:
                bounds.carry(tube)
                bounds.least, stops = partial(_over_tube, tube=tube), [*stops, 0]
            for stop in stops:
                cells, targets = np.nonzero(still_open & ~bounds.overflowing[:, None])
                closes = (each_term(self.claim, bounds, cells, targets, targets[:0], stop)[0] > 0).any(1)
                still_open[cells[closes], targets[closes]] = False
            self._waiting |= {name: (self._waiting[name][0], own) for name, own in zip(some, still_open, strict=True)}

    def _halve(self, parents: Array, along: Array, names: Array) -> None:
        require(isinstance(self.region, Geometry), "a patch's position has no halves")
        check_fits((len(self._waiting) + len(parents)) * (64 + len(self.claim.rows)) // 4)
        for parent, axis, own in zip(parents.tolist(), along, names.tolist(), strict=True):
            (lower, upper), still_open = self._waiting.pop(parent)
            below, above = upper.copy(), lower.copy()
            below[axis] = above[axis] = (lower[axis] + upper[axis]) / 2
            for name, cell in zip(own, (Interval(lower, below), Interval(above, upper)), strict=True):
                require(name not in self._waiting, "a cell's name is taken")
                self._waiting[name] = cell, still_open

    def _part(self, cell: int) -> None:
        """The steps up to the next `end` prove the claim on the box around one cell's pictures."""
        own = takewhile(lambda step: step["step"] != "end", self._steps)
        Replay(self.layers, Box(*self._enclosure([cell])[0]), self.claim, self.float32).run(own)
        del self._waiting[cell]


def _over_tube(form: Form, back: Pass, tube: Tube) -> None:
    centre, slopes = back.pick(tube.centre[form.at]), back.pick(tube.slopes[:, form.at])
    back.constant += dot(form.factors, centre)
    back.loss += sum(np.abs(dot(form.factors, slope)) for slope in slopes)
    back.charge(form, tube.error + back.own * (np.abs(tube.centre) + tube.radius))
