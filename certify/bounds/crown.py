"""CROWN: linear bounds substituted back to the input (Zhang et al. 2018), with optimised slopes (Xu et al. 2021)."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from math import inf

import torch
from torch import Tensor

from certlight.certify.bounds.ascent import Effort, ascend
from certlight.certify.bounds.intervals import margins_of, precision_for
from certlight.certify.bounds.ledger import Choices, Ledger, chosen_values
from certlight.certify.bounds.planes import Planes
from certlight.certify.bounds.rounding import Rounding
from certlight.certify.devices import chunk_elements
from certlight.certify.graph import TINY
from certlight.certify.graph.graph import Graph, Node
from certlight.certify.graph.ops import Op, Relaxation, Tuning
from certlight.certify.graph.ops.affine import margin_rows
from certlight.certify.graph.values import Form, Interval
from certlight.certify.regions.base import Region

Tunings = dict[int, Tuning]  # by node
_NODES_A_CHUNK = 16  # a deeper network gets fewer rows at once, which bounds a pass's time and autograd's memory


class Crown:
    """Lower bounds on linear forms of any node, given valid `bounds` on the nodes before it.

    The input lies in `region`, which is by default the first of the `bounds`. With `rounding`, a bound on a
    float64 form holds despite every error that it lists. Without, as in training, arithmetic is taken to be exact.
    A `ledger` is told how `bounds` are tightened. At the nodes of a `cone`, only its neurons are. The layers of
    ReLUs that have `planes` use those too, in tuned passes whose rows are no windows.

    It sees no clock. A caller that has one overrides `late`, `_ascend` and `_limited_to`.
    """

    def __init__(
        self,
        graph: Graph,
        bounds: list[Interval],
        *,
        region: Region | None = None,
        rounding: Rounding | None = None,
        ledger: Ledger | None = None,
        cone: dict[int, Tensor] | None = None,
    ) -> None:
        self.graph = graph
        self.bounds = bounds
        self.rounding = rounding
        self.ledger = ledger
        self.cone = cone or {}
        self.planes: dict[int, Planes] = {}
        self.choices = Choices()
        self.region = Region(*bounds[0], bounds[0].lower) if region is None else region
        self._regions: dict[torch.dtype, Region] = {}
        self._relaxations: dict[tuple[int, torch.dtype], Relaxation] = {}
        self._widest = 1  # the most coefficients that a row has had at one node
        self._passed = 1  # and their sum over all nodes

    @property
    def late(self) -> bool:
        """Whether to stop. It is asked between chunks of rows and between nodes, and all bounds so far hold."""
        return False

    def _ascend(self, bound: Callable[[], Tensor], tunings: Tunings, steps: int, goal: Tensor | None) -> None:
        ascend(bound, tunings.values, Effort(steps), goal, inf)

    def _limited_to(self, share: float) -> AbstractContextManager[None]:
        """Encloses work that should take only this `share` of the effort that is left."""
        return nullcontext()

    def _relax(self, op: Op, x: list[Interval]) -> Relaxation:
        return op.relax(*x)

    def relaxation(self, node: int, dtype: torch.dtype, op: Op | None = None) -> Relaxation:
        op = op or self.graph.nodes[node].op
        if not op.affine and (node, dtype) not in self._relaxations:
            x = [self.bounds[source].to(dtype) for source in self.graph.nodes[node].inputs]
            self._relaxations[node, dtype] = self._relax(op, x)
        return self._relaxations.get((node, dtype))

    def reuse(self, relaxations: dict[int, Relaxation]) -> None:
        """By node, relaxations on the present bounds, which must not be tightened after."""
        self._relaxations |= {(node, self.bounds[0].lower.dtype): each for node, each in relaxations.items()}

    def substitute(
        self, node: int, form: Form, tunings: Tunings | None = None, met: dict[int, Form] | None = None
    ) -> tuple[Form, Tensor]:
        """A form over the input, and a constant, whose sum is nowhere above `form` at `node`.

        `met` gets the form at each node that is relaxed.
        """
        dtype = form.coefficients.dtype
        graph = self.graph if dtype == self.bounds[0].lower.dtype else self.graph.float32
        forms = {node: form}
        constant = form.coefficients.new_zeros(len(form.coefficients))
        constant = constant - TINY if self.rounding else constant
        for i in range(node, 0, -1):
            if i not in forms:
                continue
            form = forms.pop(i)
            op = graph.nodes[i].op
            if self.rounding and dtype == torch.float64 and i not in self._paid_for:
                # Each neuron's error counts by its coefficient, and so does not grow with depth as it would by |W|.
                constant = constant - form.dot(form.coefficients.abs(), self.rounding.errors[i])
            if met is not None and not op.affine:
                met[i] = form
            over_sources, offset = self._through(i, op, form, tunings)
            constant = constant if offset is None else constant + offset
            if self.rounding and offset is not None and not op.encodable:  # its `size` need not bound its offset
                constant = constant - self.rounding.own * offset.abs()
            for source, form in over_sources:
                width = form.coefficients.shape[1:].numel()
                self._widest = max(self._widest, width)
                self._passed += width
                forms[source] = forms[source] + form if source in forms else form
        return forms[0], constant

    def _through(
        self, node: int, op: Op, form: Form, tunings: Tunings | None
    ) -> tuple[list[tuple[int, Form]], Tensor | None]:
        """One node's step of a pass: forms over earlier nodes, and a constant if there is one."""
        dtype = form.coefficients.dtype
        inputs = self.graph.nodes[node].inputs
        relaxation = self.relaxation(node, dtype, op)
        tuning = None if tunings is None or op.affine else tunings.setdefault(node, Tuning())
        if tunings is None or tuning is None or node not in self.planes or form.windows:
            forms, constant = op.substitute(form, relaxation, tuning)
            return list(zip(inputs, forms, strict=True)), constant
        planes = self.planes[node] if dtype == torch.float64 else self.planes[node].float32
        diverted = planes.divert(form, tunings.setdefault(planes.path[0], Tuning()), tuning.side)
        (rest,), constant = op.substitute(diverted.rest, relaxation, tuning)
        assert constant is not None
        tuning.form = form  # a split would win back the plane's gap too
        over_sources = [(inputs[0], rest + diverted.over_sums), (planes.source, diverted.over_source)]
        return over_sources, constant + diverted.constant

    @cached_property
    def _paid_for(self) -> set[int]:
        """Nodes that need no charge of their own. What float64 loses at an exact ReLU is in proportion to the
        coefficients that it passes on, so the layer before pays for it, unless another reader may cancel those.
        """
        readers = Counter(source for node in self.graph.nodes for source in node.inputs)
        layers = {i for i, (op, _) in self.graph.steps() if op.affine and not op.copies and readers[i] == 1}
        exact_relus = {
            i
            for i, (op, inputs) in self.graph.steps()
            if op.splits and op.encodable and not op.roundoffs and inputs[0] in layers
        }
        return exact_relus | {i for i, (op, _) in self.graph.steps() if op.copies}

    def minimum(self, node: int, form: Form, tunings: Tunings | None = None) -> Tensor:
        form, constant = self.substitute(node, form, tunings)
        return self.input_minimum(form) + constant

    def input_minimum(self, form: Form) -> Tensor:
        if (dtype := form.coefficients.dtype) not in self._regions:
            error = self.rounding.errors[0] if self.rounding and dtype == torch.float64 else None
            self._regions[dtype] = self.region.to(dtype) if error is None else self.region.widened(error)
        return self._regions[dtype].minimum(form)

    def optimise(self, node: int, form: Form, tunings: Tunings, steps: int, goal: Tensor | None) -> None:
        """Leave good slopes for `form` in `tunings`. The search runs in float32, and proves nothing."""
        rounded = form.with_coefficients(form.coefficients.detach().float())
        self._ascend(lambda: self.minimum(node, rounded, tunings), tunings, steps, goal)

    def minima(
        self, node: int, count: int, rows: Callable[[slice], Form], steps: int = 0, goal: Tensor | None = None
    ) -> Tensor:
        """Bounds on `count` rows, a chunk at a time. Rows that are left at a stop get −∞, and so does a NaN.

        With a ledger, `choices` then has the slopes that gave them.
        """
        self.choices = Choices()
        chosen = []
        result = self.bounds[0].lower.new_full((count,), -inf)
        if not count or self.late:
            return result
        form = rows(slice(1))
        self._widest = max(1, form.coefficients.numel() // 8)  # a row may start far wider than any layer below it
        self._passed = 1
        first = self.minimum(node, form)  # measures how wide a row gets, at one node and in all
        if count == 1 and not steps:
            return first.nan_to_num(-inf, -inf, -inf)
        size = max(1, chunk_elements(result.device) // max(self._widest, self._passed // _NODES_A_CHUNK))
        for part in (slice(start, start + size) for start in range(0, count, size)):
            if self.late:
                break
            form = rows(part)
            tunings = Tunings()
            if steps:
                self.optimise(node, form, tunings, steps, None if goal is None else goal[part])
            with torch.set_grad_enabled(torch.is_grad_enabled() and not steps):
                result[part] = self.minimum(node, form, tunings if steps else None)
                if self.ledger and steps:
                    chosen.append(Choices.of(chosen_values(self.graph, tunings), tunings, part.start))
        self.choices = Choices.join(chosen)
        return result.nan_to_num(-inf, -inf, -inf)

    def tighten(
        self, steps: int = 0, *, first_only: bool = False, new_box: bool = False, rows: dict[int, int] | None = None
    ) -> None:
        """Shrink `bounds` in place, layer by layer, spending rows only on neurons whose choice is still open.

        `first_only` leaves all but the first layer to intervals. `new_box` says that the input's bounds have shrunk.
        With `rows`, each node gets exactly so many, and nothing waits for the device to count the open neurons.
        """
        readers = _readers(self.graph)
        depth = self.graph.propagate(0, _mixing_depth)
        changed = new_box
        wanted = [
            i
            for i, (op, _) in self.graph.steps()
            # Over a box, the first layer's intervals are exact.
            if (depth[i] == 1 and not self.region.fills_box if first_only else depth[i] > 1)
            and i in readers
            and op.affine
        ]
        reached = 0
        for i, node in self.graph.steps():
            if self.late and not new_box:  # the later nodes keep bounds and errors that still hold
                break
            if changed:
                inputs = [self.bounds[j] for j in node.inputs]
                fresh = self.rounding.interval(i, node.op, inputs) if self.rounding else node.op.interval(*inputs)
                self.bounds[i] = self.bounds[i].intersect(fresh)
            if i in wanted:
                # Tuning gains a little at each neuron, so a wide layer may not starve the later ones.
                with self._limited_to(1 / (len(wanted) - wanted.index(i) + 1) if steps else 1):
                    self.tighten_node(i, steps, None if first_only else readers[i], rows[i] if rows else None)
                changed = True
            if i in self.planes and changed and self.rounding:
                self.planes[i] = Planes.of(self.graph, i, self.bounds, self.rounding)
            reached = i
        if self.ledger and changed:
            self.ledger.refreshed(reached)

    def open_neurons(self) -> dict[int, Tensor]:
        """For each node that a relaxation reads, the mean count of its neurons whose bounds matter to that."""
        masks = {i: reader.undecided(self.bounds[i]) for i, reader in _readers(self.graph).items()}
        return {i: mask.sum() / len(mask) for i, mask in masks.items()}

    def tighten_node(self, node: int, steps: int, reader: Op | None = None, count: int | None = None) -> None:
        """Shrink the bounds of the neurons that matter to their `reader`, or else of all, or of a `count` of them."""
        lower, upper = (bound.clone(memory_format=torch.contiguous_format) for bound in self.bounds[node])
        self.bounds[node] = Interval(lower, upper)
        # Upper bounds first: most open ReLUs turn out to be off, and then need no lower one.
        for sign, side in ((-1.0, upper.flatten(1)), (1.0, lower.flatten(1))):
            wanted = reader.undecided(self.bounds[node]) if reader else upper > lower
            wanted = wanted & self.cone[node] if node in self.cone else wanted
            pairs = wanted.flatten(1).nonzero() if count is None else _first_pairs(wanted.flatten(1), count)
            owner, neurons = pairs.unbind(1)
            signs = side.new_full((len(owner),), sign)
            order: slice | Tensor = slice(None)
            if wanted.dim() == 4 and not steps:  # the channels at one position share their windows
                order = (owner * side.shape[1] + neurons % wanted.shape[2:].numel()).argsort(stable=True)

            def rows(
                part: slice, neurons: Tensor = neurons[order], signs: Tensor = signs, owner: Tensor = owner[order]
            ) -> Form:
                return Form.of_neurons(neurons[part], signs[part], self.graph.nodes[node].shape, owner[part])

            known = sign * side[owner, neurons]
            found = torch.empty_like(signs)
            found[order] = self.minima(node, len(owner), rows, steps)
            side[owner, neurons] = sign * torch.maximum(known, found)
            if self.ledger:
                self.ledger.tightened(node, sign > 0, pairs, found > known, self.choices)


def _first_pairs(wanted: Tensor, count: int) -> Tensor:
    """Rows of a sample and a neuron. If too few are `wanted`, the last sample's last neuron fills up."""
    places = wanted.flatten().nonzero_static(size=count, fill_value=wanted.numel() - 1)
    return torch.cat([places // wanted.shape[1], places % wanted.shape[1]], 1)


def _readers(graph: Graph) -> dict[int, Op]:
    """By node, the operation that is relaxed on its bounds. A smooth one needs those before a ReLU, too."""
    readers: dict[int, Op] = {}
    for i, (op, inputs) in reversed(list(graph.steps())):
        if not op.affine:
            smooth = op.splits and i in readers and not readers[i].encodable
            readers |= {source: readers[i] if smooth else op.reader_at(place) for place, source in enumerate(inputs)}
    return readers


def _mixing_depth(node: Node, depths: list[int]) -> int:
    return max(depths) + node.op.mixes


class TrainingCrown(Crown):
    """Under autocast, only its products are in 16 bits. A form that stayed so would have the bounds rounded too."""

    def _through(
        self, node: int, op: Op, form: Form, tunings: Tunings | None
    ) -> tuple[list[tuple[int, Form]], Tensor | None]:
        with precision_for(op, form.coefficients):
            over_sources, constant = super()._through(node, op, form, tunings)
        return [(source, each.to(form.coefficients.dtype)) for source, each in over_sources], constant


def crown_margins(graph: Graph, bounds: list[Interval], y: Tensor) -> Tensor:
    """CROWN's lower bounds on h_y − h_t for each class t, differentiably. With interval `bounds` this is CROWN-IBP."""
    op, inputs = graph.nodes[-1]
    like = bounds[-1].lower
    if (rows := margin_rows(op, y)) is None:
        node = graph.last
        eye = torch.eye(like.shape[1], device=like.device, dtype=like.dtype)
        rows = eye[y][:, None] - eye
        biases = like.new_zeros(())
    else:
        node = inputs[0]
        biases = margins_of(op.forward(like.new_zeros(1, *op.in_shape)).to(like.dtype).expand_as(like), y)
    owner = torch.arange(len(y), device=y.device).repeat_interleave(like.shape[1])
    form = Form(rows.flatten(0, 1), graph.nodes[node].shape, owner)
    return TrainingCrown(graph, bounds).minimum(node, form).view(len(y), -1) + biases
