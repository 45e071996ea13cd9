"""Neurons that follow one whole input, such as a category's one-hot columns, as a table of their values.

Relaxed one by one, a category's columns could all be 1 at once. From the table, a bound takes only the worst category.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf, prod

import torch
from torch import Tensor

from certlight.certify.bounds.rounding import rounded_bounds
from certlight.certify.graph.graph import Graph, Node
from certlight.certify.graph.ops import Gather, Op
from certlight.certify.graph.ops.base import Substitution, Tuning
from certlight.certify.graph.values import Form, Interval
from certlight.certify.limits import MAX_CATEGORIES
from certlight.certify.regions.base import Region
from certlight.certify.settings import Arithmetic

_MOST_ENTRIES = 2**20
_MOST_INPUTS = 1024


@dataclass(frozen=True, eq=False, kw_only=True)
class Lookup(Op):
    """Each *slot* is one `value` of one flat `input`. Wherever that input has that value, each neuron that the slot
    `owns` lies within that neuron's `radius` of the slot's `middle`, in any run.

    It holds only for boxes with whole ends along those inputs, and only at their whole numbers.
    """

    input: Tensor
    value: Tensor
    owns: Tensor
    middle: Tensor
    radius: Tensor

    mixes = True  # so that the layer after it is tightened

    @property
    def roundoffs(self) -> int:
        return 0  # the radius covers them

    def relax(self, *x: Interval) -> Tensor:
        """By box, the slots that it holds."""
        lower, upper = (end.flatten(1)[:, self.input] for end in x[0])
        return (lower <= self.value) & (self.value <= upper)

    def forward(self, *x: Tensor) -> Tensor:
        return (x[0].flatten(1)[:, self.input].round() == self.value).to(self.middle.dtype) @ self.middle

    def interval(self, *x: Interval) -> Interval:
        is_out = ~(self.relax(*x)[..., None] & self.owns)
        lower = (self.middle - self.radius).masked_fill(is_out, inf).amin(1)
        return Interval(lower, (self.middle + self.radius).masked_fill(is_out, -inf).amax(1))

    def size(self, *x: Interval) -> Tensor:
        return (self.middle.abs().amax(0) + self.radius).expand(len(x[0].lower), -1)

    def substitute(self, form: Form, relaxation: Tensor, tuning: Tuning | None) -> Substitution:
        least = self._least(form.coefficients @ self.middle.T, form.select(relaxation))
        level = Form(torch.zeros_like(least).view(-1, *self.in_shape), self.in_shape, form.owner)
        return [level], least.sum(1) - form.coefficients.abs() @ self.radius

    def slack(self, form: Form, relaxation: Tensor) -> Tensor:
        """By input, and not by neuron."""
        values = form.coefficients.to(self.middle.dtype) @ self.middle.T
        held = form.select(relaxation)
        return -(self._least(-values, held) + self._least(values, held)) / 2

    def _least(self, values: Tensor, held: Tensor) -> Tensor:
        """By row and flat input, of the slots that are `held`. It is 0 for an input that has no slots."""
        least = values.new_zeros(len(values), prod(self.in_shape))
        inputs = self.input.expand_as(values)
        return least.scatter_reduce_(1, inputs, values.masked_fill(~held, inf), "amin", include_self=False)


def with_lookup(graph: Graph, region: Region, arithmetic: Arithmetic) -> Graph:
    """For bounds on parts of the region's one box. All such neurons share one table, so that two runs can cancel."""
    owners = _owners(graph, region)
    needed = {graph.last}
    for i in range(graph.last, 0, -1):
        if i in needed and i not in owners:
            needed.update(graph.nodes[i].inputs)
    owners = {i: owner for i, owner in owners.items() if i in needed}
    if not owners or not (lookup := _tabulated(graph, region, arithmetic, owners)):
        return graph
    nodes = [graph.nodes[0], Node(lookup, (0,))]
    place = {0: 0}
    start = 0
    for i in sorted(needed - {0}):
        op, inputs = graph.nodes[i]
        place[i] = len(nodes)
        if i in owners:
            index = start + torch.arange(len(owners[i]), device=lookup.input.device).view(op.shape)
            start += len(owners[i])
            part = Gather(in_shape=lookup.shape, shape=op.shape, index=index, weight=lookup.middle.new_ones(()))
            nodes.append(Node(part, (1,)))
        else:
            nodes.append(Node(op, tuple(place[source] for source in inputs)))
    return Graph(tuple(nodes))


def _owners(graph: Graph, region: Region) -> dict[int, Tensor]:
    """By layer of ReLUs, if each of them follows one whole input of few values: which one. This only steers."""
    widths = (region.upper - region.lower).flatten()
    if not region.whole or len(widths) > _MOST_INPUTS:
        return {}
    has_few = torch.zeros_like(widths, dtype=torch.bool)
    has_few[list(region.whole)] = True
    has_few &= widths < MAX_CATEGORIES
    moves = {0: torch.eye(len(widths)).to(widths).view(-1, *graph.nodes[0].shape)}  # a row for each input
    owners = {}
    for i, (op, inputs) in graph.steps():
        if op.encodable and not op.matrix_product and all(source in moves for source in inputs):
            moves[i] = op.spread(*(moves[source] for source in inputs))
            follows = moves[i].flatten(1) != 0
            owner = follows.int().argmax(0)
            if not op.affine and (follows.sum(0) == 1).all() and has_few[owner].all():
                owners[i] = owner
    return owners


def _tabulated(graph: Graph, region: Region, arithmetic: Arithmetic, owners: dict[int, Tensor]) -> Lookup | None:
    """From intervals on boxes that fix one input, and leave the others their whole range."""
    owner = torch.cat(list(owners.values()))
    inputs = owner.unique()
    lower, upper = (end.flatten() for end in region.box)
    counts = (upper - lower + 1)[inputs].long()
    if int(counts.sum()) * len(owner) > _MOST_ENTRIES:
        return None
    slots = inputs.repeat_interleave(counts)
    values = lower[slots] + torch.cat([torch.arange(count) for count in counts.tolist()]).to(lower)
    ends = (end.repeat(len(slots), 1).scatter_(1, slots[:, None], values[:, None]) for end in (lower, upper))
    box = Interval(*(end.view(-1, *graph.nodes[0].shape) for end in ends))
    bounds, rounding = rounded_bounds(graph, box, arithmetic)
    if rounding.overflows().any():
        return None
    low, high = (torch.cat([bounds[i][side].flatten(1) for i in owners], 1) for side in (0, 1))
    owns = slots[:, None] == owner
    radius = (high - low) / 2 + 2.0**-48 * Interval(low, high).magnitude  # also pays for the way back to both ends
    table = {"owns": owns, "middle": (low + high) / 2 * owns, "radius": (radius * owns).amax(0)}
    return Lookup(in_shape=graph.nodes[0].shape, shape=(len(owner),), input=slots, value=values, **table)
