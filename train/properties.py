"""The loss that trains for a property."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from certlight.certify.bounds.crown import Crown
from certlight.certify.bounds.intervals import interval_bounds
from certlight.certify.errors import InputError
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.modules import device_of, eval_mode, true_float32
from certlight.certify.graph.tracer import trace
from certlight.certify.graph.values import Form, Interval
from certlight.certify.properties.functions import Property
from certlight.certify.regions.base import Region
from certlight.certify.specs.base import Clauses
from certlight.certify.specs.holds import Holds
from certlight.train.regularizers import Regularizer
from certlight.train.step import Step, at_least, not_negative

_CANDIDATES = 16  # random points for each cell


class PropertyLoss(Regularizer):
    """How far CROWN's bounds on small random cells of a region fall short of proving a property there.

    Call it with your LightningModule in a `training_step`, or list it among a `Classifier`'s regularizers. Half of the
    cells lie around the worst of many random points.

    Args:
        claim: Given the module, it returns a function of booleans.
        region: A `Box`, or a `Ball` of the norm inf.
        cells: Their number at each step.
        size: A cell's width, as a share of the region's. With 0, the loss looks only at points.
        margin: By how much a comparison should hold, in the units of its sides.
        weight: Its factor in the loss.
    """

    name = "property"
    compiles = False  # it traces the property at each step

    def __init__(
        self,
        claim: Callable[[Any], Callable[[Tensor], Tensor]],
        region: Region,
        cells: int = 256,
        size: float = 0.01,
        margin: float = 0.0,
        weight: float = 1.0,
    ) -> None:
        super().__init__(weight)
        if not isinstance(region, Region) or not region.fills_box or region.head() or not len(region):
            raise InputError("PropertyLoss needs a Box, or a Ball of the norm inf")
        self.claim = claim
        self.region = region
        self.cells = at_least("cells", cells, 2)
        self.size = not_negative("size", size)
        self.margin = not_negative("margin", margin)
        self._read: tuple[nn.Module, torch.device, Property, Holds] | None = None

    def __call__(self, module: nn.Module) -> Tensor:  # type: ignore[override]
        """The weighted loss, for a training step of your own."""
        return self.weight * self._shortfall(module)

    def loss(self, step: Step) -> Tensor:
        return self._shortfall(step.network)

    def _shortfall(self, module: nn.Module) -> Tensor:
        function, holds = self._property_of(module)
        box = self.region.to(device_of(function)).box.to(torch.float32)
        with eval_mode(function), true_float32(box.lower.device):
            graph = trace(function, box.lower.to(function.input_type), torch.float32)
            clauses = holds.to(box.lower.device).clauses(graph.outputs).to(torch.float32)
            lower = _lower_bounds(graph, self._cells(graph, clauses, box))
        # A clause needs one of its comparisons. The harmonic sum is 0 once any holds, and until then pulls on all.
        rows = clauses.rows[0].flatten(0, 1)
        terms = (lower @ torch.cat([rows.relu(), (-rows).relu()], 1).T).view(-1, *clauses.constants.shape[1:])
        shortfalls = (self.margin - terms - clauses.constants).relu()
        is_open = (shortfalls > 0).all(2)
        return (is_open / (1 / shortfalls.clamp(min=1e-15)).sum(2)).sum(1).mean()

    def _property_of(self, module: nn.Module) -> tuple[Property, Holds]:
        device = device_of(module)
        # A record of derivatives holds the function's Python numbers, which a schedule may have changed since.
        if not self._read or self._read[:2] != (module, device) or self._read[2].takes_derivatives:
            if not callable(claim := self.claim(module)):
                raise InputError(f"PropertyLoss needs a function of booleans, not a {type(claim).__name__}")
            function = Property(claim, self.region.centre[:1].to(device))
            with eval_mode(function), torch.no_grad():
                clauses = function.clauses(self.region.centre[:1].to(function.input_type))
            self._read = module, device, function, Holds(clauses, {}, 1)
        return self._read[2:]

    @torch.no_grad()
    def _cells(self, graph: Graph, clauses: Clauses, box: Interval) -> Interval:
        whole = box.take(torch.randint(len(box.lower), (_CANDIDATES * self.cells,), device=box.lower.device))
        points = torch.lerp(*whole, torch.rand_like(whole.lower))
        margins = clauses.margins(graph(points)).amin(1)
        worst = margins.topk(self.cells // 2, largest=False).indices
        chosen = torch.cat([worst, torch.arange(self.cells - len(worst), device=worst.device)])
        whole = whole.take(chosen)
        radius = self.size * (whole.upper - whole.lower) / 2
        return Interval((points[chosen] - radius).clamp(*whole), (points[chosen] + radius).clamp(*whole))


def _lower_bounds(graph: Graph, cells: Interval) -> Tensor:
    """For each cell: on every output, and then on every negated one."""
    count = len(cells.lower)
    eye = torch.eye(graph.outputs, device=cells.lower.device)
    owner = torch.arange(count, device=eye.device).repeat_interleave(2 * len(eye))
    form = Form(torch.cat([eye, -eye]).repeat(count, 1), graph.nodes[-1].shape, owner)
    return Crown(graph, interval_bounds(graph, cells)).minimum(graph.last, form).view(count, -1)
