"""Branching on the parameters of a rotation, a shift or a scale: only the cells that stay open are halved."""

from collections.abc import Callable
from math import inf
from time import monotonic

import torch
from torch import Tensor

from certlight.certify.bounds.crown import Crown
from certlight.certify.bounds.forward import carried_forward
from certlight.certify.bounds.ledger import Ledger, step
from certlight.certify.bounds.rounding import Rounding, coarse_bounds
from certlight.certify.devices import chunk_elements, download, upload
from certlight.certify.graph.ops.base import ROUNDOFF
from certlight.certify.graph.values import Form, Interval, Tube
from certlight.certify.regions.geometry import Geometry
from certlight.certify.regions.interpolation import Enclosure
from certlight.certify.search.problem import Problem
from certlight.certify.search.splits.base import Domains, Expansion, positions
from certlight.certify.search.splits.cells import Cells, CellSplitter, network_of, raised, writer
from certlight.certify.search.stages import Context
from certlight.certify.specs.base import Clauses

# A pixel's source "travels" as the parameters move through a cell. Distances are in pixels.
_WIDEST = 1.5  # a cell with more travel is halved without being bounded; twice that with several parameters
_FINE = 0.05  # a cell with less travel always gets linear bounds
_CELLS = 12  # linear bounds are tried where intervals would need more cells than this
_OWN = 2.0**-50  # a unit of rounding that covers our own float64


class WarpSplitter(CellSplitter):
    """With a ball on top, a cell that is narrow beside that ball goes through the whole cascade."""

    region: Geometry

    def __init__(self, problem: Problem, context: Context) -> None:
        fitting = chunk_elements(problem.device) / network_of(problem).neurons
        super().__init__(problem, context, max(2, min(8192, int(6 * fitting))))
        assert isinstance(problem.region, Geometry)
        self.region = problem.region
        self._influence = problem.region.influence()
        self._arithmetic = problem.rounding.arithmetic
        self._unit = _OWN + ROUNDOFF * (self._arithmetic != "real")
        self._linear = context.settings.method != "ibp"

    def roots(self, sample: int) -> Domains:
        return self._whole(sample, 6)

    def expand(self, domains: Domains, ledger: Ledger | None) -> Expansion:
        closed, children, stuck = self._expand(self._fetched(domains), ledger)
        return Expansion(closed.cpu(), self._stored(children), self._stored(stuck))

    def _expand(self, domains: Cells, ledger: Ledger | None) -> tuple[Tensor, Cells, Cells]:
        cells = domains.ends
        influence = self._influence[domains.owner]
        lower = domains.lower.clone()
        spread = ((cells.upper - cells.lower) * influence).sum(1)  # about how far a mean pixel varies in the cell
        travel, light, spread = download(self.region.travel(cells), (cells.upper - cells.lower)[:, 4:].sum(1), spread)
        narrow = travel <= _WIDEST * min(2, len(self.region.axes))
        if len(rows := positions(narrow)):
            lower[upload(rows, lower.device)] = self._bound(domains.take(rows), travel[rows] < _FINE, ledger, rows)
        # Halving gains nothing once rounding moves a pixel as much as the parameters do.
        hopeless = travel + light < 32 * self._unit * max(self.region.images.shape[2:])
        (least,) = download(lower.amin(1))
        if len(rows := positions(narrow & (spread < self.region.eps) & ~(least > self.problem.clauses.needed))):
            asked = domains._replace(lower=lower).take(rows)
            tiny = spread[rows] < self.region.eps / 16
            lower[upload(rows, lower.device)], given_up = self._by_the_cascade(asked, tiny, writer(ledger, rows))
            hopeless[rows] |= given_up
            (least,) = download(lower.amin(1))

        closed, lower = self._settled(lower)
        left = positions(~(least > self.problem.clauses.needed))
        left = left[least[left].argsort(descending=True)]  # the worst go on top of the stack
        domains = domains._replace(lower=lower)
        stuck = left[hopeless[left]]
        for sample in set(domains.sample[stuck].tolist()) - self.reasons.keys():
            self._give_up(sample, None)
        return closed, self._halves(domains, left[~hopeless[left]], influence, ledger), domains.take(stuck)

    def _enclose(self, domains: Cells, linear: bool) -> Enclosure:
        return self.region.take(domains.owner).enclose(domains.ends, self._unit, linear)

    def _bound(self, domains: Cells, fine: Tensor, ledger: Ledger | None, places: Tensor) -> Tensor:
        """By intervals, and then by lines where halving alone would take many cells. `places` are in the ledger."""
        clauses = self.problem.clauses.take(domains.owner)
        box = self._enclose(domains, linear=False).box
        bounds, rounding = coarse_bounds(self.graph, Interval(*map(self.region.as_inputs, box)), self._arithmetic)
        lower = self._by_intervals(bounds, rounding, clauses, domains.lower)
        estimates = _in_the_middle(bounds, clauses)
        _note_enclosed(ledger, places, domains.name, linear=False)

        # The shortfall shrinks as a cell's width does, so it tells how many cells intervals would need.
        shortfall = ((estimates - lower) / estimates.clamp(min=1e-300)).nan_to_num(inf)
        still_open = ~(lower > clauses.needed)
        needs_many = shortfall ** len(self.region.axes) > _CELLS
        far, unsettled = download((still_open & needs_many).any(1), still_open.any(1))
        if len(rows := positions(unsettled & (far | fine) & self._linear)) and monotonic() < self.deadline:
            there = upload(rows, lower.device)
            lower[there], estimates[there] = self._by_lines(domains._replace(lower=lower).take(rows))
            _note_enclosed(ledger, places[rows], domains.name[rows], linear=True)
        self._try_middles(domains, lower, estimates)
        return lower

    def _by_intervals(self, bounds: list[Interval], rounding: Rounding, clauses: Clauses, known: Tensor) -> Tensor:
        lower = clauses.least_margins(self.graph, bounds, rounding).nan_to_num(-inf, -inf, -inf)
        return torch.maximum(known, lower.masked_fill(rounding.overflows()[:, None], -inf))

    def _by_lines(self, domains: Cells) -> tuple[Tensor, Tensor]:
        """Tubes forward, and then a pass backward for each target that they leave open. Also the estimated margins."""
        graph = self.graph
        clauses = self.problem.clauses.take(domains.owner)
        box, tube = self._enclose(domains, linear=True)
        assert tube
        tube = Tube(*map(self.region.as_inputs, tube.or_level(box)))
        box = Interval(*map(self.region.as_inputs, box))
        bounds, rounding = carried_forward(graph, box, tube, self._arithmetic)
        lower = self._by_intervals(bounds, rounding, clauses, domains.lower)
        pairs = (~(lower > clauses.needed) & ~rounding.overflows()[:, None]).nonzero()
        crown = Crown(graph, bounds, rounding=rounding)
        tube = tube.widened(rounding.errors[0], rounding.own)
        for cell, target in (some.T for some in pairs.split(1 + self.size // 4)) if len(pairs) else ():
            rows, constants = clauses.of(cell, target)
            form = Form(rows.flatten(0, 1), graph.nodes[-1].shape, cell.repeat_interleave(rows.shape[1]))
            form, constant = crown.substitute(graph.last, form)
            found = ((_least_in(tube, form) + constant).view_as(constants) + constants).amax(1)
            lower[cell, target] = torch.maximum(lower[cell, target], found.nan_to_num(-inf, -inf, -inf))
            if monotonic() > self.deadline:
                break
        return lower, _in_the_middle(bounds, clauses)

    def _try_middles(self, domains: Cells, lower: Tensor, estimates: Tensor) -> None:
        """For each sample, the middle of the open cell in which the margin looks the least."""
        estimates = estimates.nan_to_num(0).masked_fill(lower > self.problem.clauses.needed, inf)
        least, targets = download(*estimates.min(1))
        order = least.argsort()[: int((least < inf).sum())]
        if best := dict(zip(domains.sample[order].flip(0).tolist(), order.flip(0).tolist(), strict=True)):
            rows = torch.tensor(list(best.values()))
            worst = domains.take(rows)
            points = torch.cat([(worst.ends.lower + worst.ends.upper) / 2, self.region.centre[worst.owner, 6:]], 1)
            if self.region.eps or len(self.region.axes) > 1:
                self._offer(self._tried(worst.owner, upload(targets[rows], lower.device), points))
            else:  # on a line, the middles soon lie densely
                self._offer(self.problem.tried(worst.owner, points))

    def _by_the_cascade(
        self, domains: Cells, tiny: Tensor, note: Callable[[int, bytes], None]
    ) -> tuple[Tensor, Tensor]:
        """The bounds, and the `tiny` cells that stay unknown. A counterexample may owe itself to the box alone."""
        findings = self._ask(domains, self._enclose(domains, linear=False).box, note)
        given_up = tiny & torch.tensor([each.verdict == "unknown" and each.reason != "timeout" for each in findings])
        for row in positions(given_up).tolist():
            self._give_up(int(domains.sample[row]), findings[row].reason)
        return raised(domains.lower, findings), given_up

    def _halves(self, domains: Cells, parents: Tensor, influence: Tensor, ledger: Ledger | None) -> Cells:
        there = upload(parents, influence.device)
        halves, _ = self.region.split(domains.ends.take(there), influence[there])
        children = domains.take(parents.repeat_interleave(2))
        children = children._replace(depth=children.depth + 1, name=self._names(len(parents)), ends=halves)
        if ledger:
            order = parents.argsort()
            along = (halves.lower[1::2] > halves.lower[::2]).byte().argmax(1).cpu()
            names = children.name.view(-1, 2)
            for steps, _, own in ledger.by_sample(parents[order].numpy()):
                rows = order[own]
                steps.append(step("halve", parents=domains.name[parents[rows]], along=along[rows], names=names[rows]))
        return children


def _in_the_middle(bounds: list[Interval], clauses: Clauses) -> Tensor:
    return clauses.margins((bounds[-1].lower + bounds[-1].upper) / 2)


def _note_enclosed(ledger: Ledger | None, places: Tensor, names: Tensor, linear: bool) -> None:
    for steps, _, own in ledger.by_sample(places.numpy()) if ledger else ():
        steps.append(step("enclose", names=names[own], linear=linear))


def _least_in(tube: Tube, form: Form) -> Tensor:
    rows = form.coefficients
    along_slopes = sum(form.dot(rows, slope).abs() for slope in tube.slopes)
    return form.dot(rows, tube.centre) - along_slopes - form.dot(rows.abs(), tube.error)
