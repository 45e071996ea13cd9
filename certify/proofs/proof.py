"""Replays a proof. No step is believed: each only says which bounds to work out, and any choice of those is sound."""

import json
from collections.abc import Iterator
from math import prod
from typing import IO, Any, NamedTuple

import numpy as np

from certlight.certify.proofs import NoEvidenceError, require
from certlight.certify.proofs.backward import Choices
from certlight.certify.proofs.balls import balls_of, with_balls
from certlight.certify.proofs.bounds import Bounds, check_fits
from certlight.certify.proofs.layers import Dense, Layer
from certlight.certify.proofs.regions import Box
from certlight.certify.proofs.values import Array, Form, Interval

MAX_STEP = 2**26  # numbers
Step = dict[str, Any]

# Each step's fields: a JSON type, or an array's kind and its sides. A letter stands for one length throughout a step.
_CHOICES = {"places": "u 3 v", "values": "f v"}
_FIELDS: dict[str, dict[str, type | str]] = {
    "limits": {"low": "f n", "high": "f n"},
    "witness": {"point": "f n"},
    "refresh": {"through": int},
    "tighten": {"node": int, "lower": bool, "width": int, "chosen": "b n", **_CHOICES},
    "scores": {},
    "intervals": {},
    "leaves": {"targets": "u r", "weights": "f r t", "splits": "u 3 s", "on": "b s", "duals": bool, **_CHOICES},
    "balls": {"targets": "u r", "weights": "f r t", "slopes": "f r n", "multipliers": "f r m"},
    "cells": {"names": "u n"},
    "forward": {"axes": "u a"},
    "means": {"cells": "u r", "targets": "u r", "weights": "f r t", **_CHOICES},
    "split": {"axes": "u a", "parents": "u p", "hulls": "f 2 a p", "along": "u p", "middles": "f p", "names": "u p 2"},
    "enclose": {"names": "u n", "linear": bool},
    "halve": {"parents": "u p", "along": "u p", "names": "u p 2"},
    "part": {"cell": int},
    "end": {},
}
_KINDS = {"u1": ("b", np.uint8), "u4": ("u", np.int64), "f4": ("f", np.float64), "f8": ("f", np.float64)}


def read_steps(file: IO[bytes]) -> Iterator[Step]:
    """Each is a line of JSON, followed by the bytes of the arrays that it lists. Only well-formed ones come out."""
    while line := file.readline(4096):
        step, room, lengths = json.loads(line), MAX_STEP, {"2": 2, "3": 3}
        if (fields := _FIELDS.get(step["step"])) is None:
            raise NoEvidenceError(f"there is no rule for the step {str(step['step'])[:40]!r}")
        arrays = step.pop("arrays")
        require(all(fields.get(name, str) is type(value) for name, value in step.items()), "a step is malformed")
        for name, (stored, shape) in arrays.items():
            (kind, dtype), (wanted, *sides) = _KINDS[stored], str(fields[name]).split()
            fits = all(
                type(n) is int and 0 <= n == lengths.setdefault(side, n) for side, n in zip(sides, shape, strict=True)
            )
            require(kind == wanted and fits, "a step is malformed")
            require((room := room - prod(shape)) >= 0, f"a step holds more than {MAX_STEP:,} numbers")
            step[name] = (
                np.frombuffer(file.read(prod(shape) * int(stored[1])), f"<{stored}").reshape(shape).astype(dtype)
            )
            require(np.isfinite(step[name]).all(), "a number is not finite")
        yield step


class Claim(NamedTuple):
    """Each target has a term, rows @ outputs + constants, that exceeds `lead`."""

    rows: Array  # (targets, terms, outputs)
    constants: Array  # (targets, terms)
    lead: float = 0.0
    strict: Array | bool = False  # whether a term of exactly 0 fails, for a counterexample
    outputs: Array | None = None  # if each target has one term on one output: which. `rows` then holds only its factor.

    @classmethod
    def within(cls, low: Array, high: Array) -> "Claim":
        """Each output's distance from its lower limit, and then from its upper one. An infinite one always holds."""
        signs, constants = np.repeat([1.0, -1.0], len(low))[:, None], np.concatenate([-low, high])[:, None]
        limited = constants != np.inf
        return cls((signs * limited)[:, None], np.where(limited, constants, 1), outputs=np.tile(np.arange(len(low)), 2))

    @property
    def width(self) -> int:
        """How many outputs it is about."""
        return self.rows.shape[2] if self.outputs is None else int(self.outputs.max()) + 1

    def values(self, outputs: Array) -> Array:
        """Of each target's terms."""
        if self.outputs is None:
            return self.rows @ outputs + self.constants
        return self.rows[..., 0] * outputs[self.outputs, None] + self.constants

    def rows_of(self, targets: Array) -> tuple[Array, Array]:
        """Outputs that include all those which these targets read, and the targets' rows over them."""
        if self.outputs is None:
            return np.arange(self.width), self.rows[targets]
        at = np.unique(self.outputs[targets])
        return at, self.rows[targets] * (self.outputs[targets, None, None] == at)


class _Cell(NamedTuple):
    box: Interval
    hidden: Interval  # its parent's bounds on every node
    open: Array  # by target


class Replay:
    """A target is closed by one bound, by leaves that cover both signs of each gate, or by cells that cover all."""

    def __init__(self, layers: list[Layer], region: Box, claim: Claim, float32: bool) -> None:
        sizes = len(region.box.lower), claim.width
        require(sizes == (prod(layers[0].shape), prod(layers[-1].shape)), "the claim does not fit the network")
        self.claim, self.root = claim, Bounds.within(layers, region.box, float32, region.least)
        self._region = region
        self.open = np.ones(len(claim.rows), dtype=bool)
        self._covered: set[tuple[Any, ...]] = set()  # each a target, and the path to a part where it is closed
        self._waiting: dict[int, _Cell] = {}
        self._open_cells = np.zeros(len(claim.rows), dtype=np.int64)  # by target
        self._batch: tuple[Bounds, Array] | None = None  # the cells that are being bounded, and their open targets

    def run(self, steps: Iterator[Step]) -> None:
        for step in steps:
            getattr(self, f"_{step.pop('step')}")(**step)
        require(not self.root.overflowing.any(), "a run could overflow")
        require(not self.open.any(), f"the proof leaves {self.open.sum()} of {len(self.open)} targets open")

    def _current(self, node: int) -> Bounds:
        require(0 < node <= self.root.last, "a step names no node of the network")
        if self._batch:
            return self._batch[0]
        self._covered.clear()  # the gates of a max pool and of a curve depend on the bounds
        return self.root

    def _refresh(self, through: int) -> None:
        self._current(through).refresh(through)

    def _forward(self, axes: Array) -> None:
        self._current(self.root.last).carry_forward(axes)

    def _tighten(self, node: int, lower: bool, width: int, chosen: Array, **choices: Array) -> None:
        require(width > 0, "a step is malformed")
        check_fits(32 * chosen.size)
        cells, neurons = np.divmod(np.flatnonzero(np.unpackbits(chosen)), width)
        self._current(node).tighten(node, 1 if lower else -1, cells, neurons, Choices(**choices))  # type: ignore[arg-type]

    def _intervals(self) -> None:
        """From the outputs' intervals, or from those before the last layer if that is dense."""
        targets, root = np.flatnonzero(self.open), self.root
        stop = root.last - isinstance(root.layers[-1], Dense)
        excess, _ = each_term(self.claim, root, np.zeros_like(targets), targets, targets[:0], stop)
        self.open[targets[(excess > 0).any(1)]] = False

    def _leaves(self, targets: Array, weights: Array, splits: Array, on: Array, duals: bool, **rest: Array) -> None:
        require(weights.shape[1] == self.claim.rows.shape[1] and (weights >= 0).all(), "a step is malformed")
        check_fits(32 * (len(on) + len(targets)))
        choices = Choices(rest["places"], rest["values"], splits, on > 0, duals)
        paths: list[list[Any]] = [[target] for target in targets.tolist()]
        for (leaf, node, gate), is_on in zip(splits.T.tolist(), choices.on.tolist(), strict=True):
            paths[leaf].append((node, gate, is_on))
        for rows in self.root.chunks(np.flatnonzero(self.open[targets])):
            own = choices.of_rows(rows, len(targets))
            excess, _ = _excess(self.claim, self.root, targets[rows], weights[rows], np.zeros_like(rows), own)
            for leaf in rows[excess > 0]:
                self._cover(*paths[leaf])

    def _balls(self, targets: Array, weights: Array, slopes: Array, multipliers: Array) -> None:
        """Close targets by passes in which each layer of ReLUs has its inputs in an ℓ2 ball."""
        require(weights.shape[1] == self.claim.rows.shape[1] and (weights >= 0).all(), "a step is malformed")
        balls = balls_of(self.root, self._region)
        for rows in self.root.chunks(np.arange(len(targets))):
            bounds = with_balls(self.root, balls, slopes[rows], multipliers[rows])
            excess, _ = _excess(self.claim, bounds, targets[rows], weights[rows], np.zeros_like(rows), Choices())
            self.open[targets[rows][excess > 0]] = False

    def _cover(self, target: int, *path: tuple[int, int, bool]) -> None:
        """Two paths that differ only in the sign of their last gate cover the path before that gate."""
        while path and (sibling := (target, *path[:-1], (*path[-1][:2], not path[-1][2]))) in self._covered:
            self._covered.remove(sibling)
            path = path[:-1]
        check_fits(len(self._covered) * (16 + 4 * len(path)))
        self._covered.add((target, *path))
        self.open[target] &= bool(path)

    def _cells(self, names: Array) -> None:
        """The steps up to the next `split` are about these cells. The name 0 starts anew, from the whole box."""
        root = self.root
        if names.tolist() == [0]:
            self._waiting, self._open_cells = {0: _Cell(root.of[0], root.every, self.open.copy())}, 1 * self.open
        check_fits(len(names) * (64 + len(root.every.lower)))
        cells = [self._waiting.pop(name) for name in names.tolist()]
        every = Interval(*(np.hstack([cell.hidden[side] for cell in cells]) for side in (0, 1)))
        bounds = Bounds(root.layers, every, root.float32)
        for side in (0, 1):
            bounds.of[0][side][:] = np.hstack([cell.box[side] for cell in cells])
        self._batch = bounds, np.stack([cell.open for cell in cells])

    def _means(self, cells: Array, targets: Array, weights: Array, **choices: Array) -> None:
        """Close targets in some of the current cells, each by a weighted sum of its terms."""
        assert self._batch
        require(weights.shape[1] == self.claim.rows.shape[1] and (weights >= 0).all(), "a step is malformed")
        bounds, still_open = self._batch
        before = still_open.sum(0)
        for rows in bounds.chunks(np.arange(len(cells))):
            own = Choices(**choices).of_rows(rows, len(cells))  # type: ignore[arg-type]
            excess, _ = _excess(self.claim, bounds, targets[rows], weights[rows], cells[rows], own)
            still_open[cells[rows][excess > 0], targets[rows][excess > 0]] = False
        self._open_cells -= before - still_open.sum(0)

    def _split(self, axes: Array, parents: Array, hulls: Array, along: Array, middles: Array, names: Array) -> None:
        """Bound the cells' open targets. Each of the `parents` then hands those that stay open to its two halves."""
        assert self._batch
        check_fits(8 * len(axes) * self._batch[1].size)
        require(len(np.unique(parents)) == len(parents) and names.all(), "a cell is split twice, or its name is taken")
        (bounds, was_open), self._batch = self._batch, None
        cells, targets = np.nonzero(was_open)
        excess, slopes = each_term(self.claim, bounds, cells, targets, axes)
        left = _not_exceeding(Interval(*(end[axes][:, cells] for end in bounds.of[0])), excess, slopes)
        closed = (excess > 0).any(1) | (left.lower > left.upper).any(0)
        np.subtract.at(self._open_cells, targets[closed], 1)
        self.open &= self._open_cells > 0
        still_open = was_open.copy()
        still_open[cells[closed], targets[closed]] = False

        lower, upper = (end[:, parents] for end in bounds.of[0])
        needed_lower, needed_upper = (np.full((len(axes), len(was_open)), end) for end in (np.inf, -np.inf))
        np.minimum.at(needed_lower.T, cells[~closed], left.lower.T[~closed])
        np.maximum.at(needed_upper.T, cells[~closed], left.upper.T[~closed])
        lower[axes] = np.maximum(lower[axes], np.minimum(hulls[0], needed_lower[:, parents]))
        upper[axes] = np.minimum(upper[axes], np.maximum(hulls[1], needed_upper[:, parents]))

        check_fits((len(self._waiting) + 2 * len(parents)) * (len(bounds.every.lower) + 64) // 4)
        self._open_cells += still_open[parents].sum(0)
        for i, (parent, axis, middle) in enumerate(zip(parents, along, middles, strict=True)):
            low, high = lower[:, [i]], upper[:, [i]]
            below, above = high.copy(), low.copy()
            end, start = (np.ceil(middle) - 1, np.ceil(middle)) if axis in self._region.whole else (middle, middle)
            below[axis], above[axis] = np.minimum(high[axis], end), np.maximum(low[axis], start)
            hidden = Interval(*(end[:, [parent]] for end in bounds.every))
            for name, box in zip(names[i].tolist(), (Interval(low, below), Interval(above, high)), strict=True):
                self._waiting[name] = _Cell(box, hidden, still_open[parent])


def _excess(
    claim: Claim, bounds: Bounds, targets: Array, weights: Array, cells: Array, choices: Choices, stop: int = 0
) -> tuple[Array, Form]:
    """By how much each target's terms, mixed by `weights`, exceed the lead at least."""
    (at, rows), constants = claim.rows_of(targets), claim.constants[targets] - claim.lead
    mixed, sizes = (np.einsum("ik,iko->oi", weights, each) for each in (rows, np.abs(rows)))
    bound, at_input = bounds.minimum(bounds.last, Form(at, mixed), cells, choices, stop)
    outputs = Interval(*(end[at] for end in bounds.of[-1])).magnitude[:, cells]
    rounded = (sizes * outputs).sum(0) + (weights * (np.abs(constants) + claim.lead)).sum(1)
    excess = bound + (weights * constants).sum(1) - (weights.shape[1] + 4) * 2.0**-52 * rounded
    return np.where(np.isfinite(excess), excess, -np.inf), at_input


def each_term(
    claim: Claim, bounds: Bounds, cells: Array, targets: Array, axes: Array, stop: int = 0
) -> tuple[Array, Array]:
    """For these pairs of a cell and a target: each term's excess, and its slopes along the inputs `axes`."""
    terms = claim.rows.shape[1]
    check_fits(len(cells) * terms * (1 + len(axes)))
    excess, slopes = np.zeros(len(cells) * terms), np.zeros((len(axes), len(cells) * terms))
    for rows in bounds.chunks(np.arange(len(excess))):
        pair, term = np.divmod(rows, terms)
        alone = 1.0 * (term[:, None] == np.arange(terms))
        excess[rows], form = _excess(claim, bounds, targets[pair], alone, cells[pair], Choices(), stop)
        if len(axes):
            slopes[:, rows] = form.dense(len(bounds.of[0].lower))[axes]
    return excess.reshape(len(cells), terms), slopes.reshape(len(axes), len(cells), terms)


def _not_exceeding(box: Interval, excess: Array, slopes: Array) -> Interval:
    """The part of each box in which every term's linear bound, whose least value is its `excess`, is at most 0."""
    reach = np.nan_to_num(-excess / np.abs(slopes) * (1 + 2.0**-50), nan=np.inf, posinf=np.inf)
    upper = np.where(slopes > 0, box.lower[..., None] + reach, np.inf).min(2)
    lower = np.where(slopes < 0, box.upper[..., None] - reach, -np.inf).max(2)
    return Interval(
        np.maximum(box.lower, np.nextafter(lower, -np.inf)), np.minimum(box.upper, np.nextafter(upper, np.inf))
    )
