"""What the bounds say of boxes: that a property holds throughout, that it fails throughout, or where to cut."""

from dataclasses import replace
from math import inf
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.certify.bounds.rounding import rounded_bounds
from certlight.certify.graph import TINY
from certlight.certify.graph.modules import replay
from certlight.certify.graph.values import Form, Interval
from certlight.certify.network import Network
from certlight.certify.regions.base import Region
from certlight.certify.search.splits.axes import blame
from certlight.certify.search.timed import TimedCrown
from certlight.certify.settings import Arithmetic
from certlight.certify.shares.lookup import with_lookup
from certlight.certify.specs.base import Clauses
from certlight.certify.wrappers import lead_of


class Judgement(NamedTuple):
    """Of each box. Each clause holds wherever one line is positive, which has a `least` value and flat `slopes`."""

    holds: Tensor
    fails: Tensor
    influence: Tensor  # by flat input: how much its width keeps the box open
    shortfall: Tensor  # the worst line's distance below 0, as a share of how much it varies
    least: Tensor  # ∞ for a clause that holds throughout
    slopes: Tensor


class Judge:
    """For a property's `clauses`. Each of their terms is a *side*: an output, its negative, or the constant ±1.

    Sides are numbered in pairs of opposites, with the constants last.
    """

    def __init__(self, network: Network, arithmetic: Arithmetic, clauses: Clauses, domain: Region) -> None:
        self._model = network.model
        self._values = network.graph
        self._graph = with_lookup(network.graph, domain, arithmetic)
        self._arithmetic = arithmetic
        self._free_inputs = max(1, int((domain.upper > domain.lower).sum()))
        self._clauses = replace(clauses, lead=lead_of(self._model))
        self._needed = max(TINY, self._clauses.lead)  # or a final softmax could round a lead away
        factors = torch.cat([clauses.rows[0], clauses.constants[0, ..., None]], 2)
        assert ((factors != 0).sum(2) <= 1).all()
        self._terms = 2 * factors.abs().argmax(2) + (factors.sum(2) < 0)  # each one's side, by clause

    def of(self, box: Interval, deadline: float) -> Judgement:
        shaped = Interval(*(end.view(-1, *self._graph.nodes[0].shape) for end in box))
        bounds, rounding = rounded_bounds(self._graph, shaped, self._arithmetic)
        crown = TimedCrown(self._graph, bounds, deadline, rounding=rounding)
        crown.tighten()
        met: dict[int, Form] = {}
        by_lines, slopes = self._lines(crown, met)
        by_intervals = torch.stack([bounds[-1].lower.flatten(1), -bounds[-1].upper.flatten(1)], 2).flatten(1)
        is_sound = ~rounding.overflows()[:, None]
        by_lines = torch.where(is_sound, _with_constants(by_lines) - self._needed, -inf)
        is_positive = is_sound & ((by_lines > 0) | (_with_constants(by_intervals) > self._needed))
        slopes = F.pad(slopes, (0, 0, 0, 2))

        is_proved = is_positive[:, self._terms].any(2)
        is_broken = is_positive[:, self._terms ^ 1]
        # Of a clause's lines, the one that is the nearest to positive, for how much it varies.
        spans = slopes.abs() * (box.upper - box.lower)[:, None]
        nearness = (by_lines / spans.sum(2)).nan_to_num(-inf)
        clauses = torch.arange(len(self._terms), device=spans.device)
        best = self._terms[clauses, nearness[:, self._terms].argmax(2)]
        boxes = torch.arange(len(best), device=spans.device)[:, None]

        undecided = (~is_broken & ~is_proved[..., None]).flatten(1).double()
        matters = torch.zeros_like(by_lines).index_add_(1, self._terms.flatten(), undecided) > 0
        by_slope = (_relative(spans) * matters[..., None]).sum(1)
        by_slack = blame(crown, met, matters[:, :-2].flatten(), self._free_inputs)
        return Judgement(
            holds=is_proved.all(1),
            fails=is_broken.all(2).any(1),
            influence=_relative(by_slope) + _relative(by_slack),
            shortfall=-nearness[boxes, best].masked_fill(is_proved, 0).amin(1),
            least=by_lines[boxes, best].masked_fill(is_proved, inf),
            slopes=slopes[boxes, best],
        )

    def _lines(self, crown: TimedCrown, met: dict[int, Form]) -> tuple[Tensor, Tensor]:
        """By box and side of an output: the least value of a line below it, and that line's flat slopes."""
        box = crown.bounds[0].lower
        sides = 2 * self._graph.outputs
        rows = torch.arange(len(box) * sides, device=box.device)
        signs = 1 - 2 * (rows % 2).double()
        form = Form.of_neurons(rows % sides // 2, signs, self._graph.nodes[-1].shape, rows // sides)
        least, slopes = crown.lines(form, met)
        return least.nan_to_num(-inf, -inf, -inf).view(-1, sides), slopes.view(len(box), sides, -1)

    def counterexamples(self, points: Tensor, most: int) -> list[Tensor]:
        """Up to so many of the points, at which the user's model itself breaks the property."""
        suspects = points[self._clauses.margins(self._values(points)).amin(1) < 0][:most]
        return [x for x in suspects if self._clauses.broken_by(replay(self._model, x[None]).double())]


def _with_constants(sides: Tensor) -> Tensor:
    return F.pad(F.pad(sides, (0, 1), value=1), (0, 1), value=-1)


def _relative(scores: Tensor) -> Tensor:
    return (scores / scores.amax(-1, keepdim=True)).nan_to_num(0, 0, 0)
