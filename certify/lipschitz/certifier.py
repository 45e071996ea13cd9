"""Each sample's ℓ2 radius from one forward pass and the network's Lipschitz bound."""

import math
import time
from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.certify.certifier import Certifier, Run, Samples, Sizes, Task
from certlight.certify.claim import Function
from certlight.certify.devices import in_batches
from certlight.certify.graph import passes
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.modules import device_of, evaluating, provable, replay
from certlight.certify.graph.tracer import trace
from certlight.certify.lipschitz.constants import Constants
from certlight.certify.lowering import compare_at
from certlight.certify.methods.lipschitz import LipschitzSettings
from certlight.certify.network import Network
from certlight.certify.results.records import ONLY_REAL, Record, Verdict
from certlight.certify.samples import pixels
from certlight.certify.settings import Arithmetic
from certlight.certify.wrappers import lead_of, read

_BATCH = 2**23  # neurons in a batch
_FARTHEST = 1e30


class Lipschitz(LipschitzSettings, Certifier):
    """Proves an ℓ2 radius for the network itself: the least (h_y − h_t) / L_yt, where L_yt bounds that margin's slope.

    At every input within the record's radius the label's logit exceeds every other, or every output stays within
    `tolerance`, in the chosen `arithmetic`. It assumes that the traced graph is the network, and that LAPACK gets
    spectral norms right to nine digits. The method is incomplete: it finds no counterexamples, and its radii are small
    unless the network was trained for it. They end at the diameter of `range`, or at `eps`.

    The arguments are described in `LipschitzSettings` and its base.
    """

    method = "lipschitz"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.eps = self.sizes = Sizes(self.eps, _FARTHEST, "1.58")

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"eps": self.sizes.recorded()}

    def _facts(self, task: Task) -> dict[str, Any]:
        graph = _scaled(task.network.graph, self._scale(task.example))
        with evaluating(task.model):
            return {"lipschitz_bound": Constants(graph, task.example.device).outputs()}

    @staticmethod
    def constant(model: nn.Module, x: Tensor) -> float:
        """An upper bound on the ℓ2 Lipschitz constant of `model`'s outputs, for inputs of the shape of `x`'s."""
        model = provable(model)
        with evaluating(model):
            example = pixels(x[:2], device_of(model))
            network = Network.of(read(model, example, Function(), classifies=False).model, example)
            return Constants(network.graph, example.device).outputs()

    def _check(self, task: Task) -> None:
        self.sizes.check(task.example)

    def _records(self, task: Task, samples: Samples, run: Run) -> Iterator[Record]:
        began = time.perf_counter()
        scale = self._scale(task.example)
        graph = task.network.graph
        compare_at(task.model, graph, task.inputs(samples.x[[0, -1]]))
        if self.tolerance:  # an output's slope is that of its margin against a constant
            graph = graph.then(trace(_after_zero, graph(task.example[:1].double())))
        graph = _scaled(graph, scale)
        constants = Constants(graph, task.example.device)
        is_bounded = math.isfinite(constants.outputs())
        setup = (run.setup + time.perf_counter() - began) / len(samples.x)

        def certify(rows: slice) -> list[Record]:
            chunk = samples.part(rows)
            began, x = time.perf_counter(), task.inputs(chunk.x)
            predictions, *proofs = self._prove(task, constants, x, _values(graph, x.double(), scale is not None))
            labels = predictions if chunk.y is None else chunk.y.tolist()
            seconds = setup + (time.perf_counter() - began) / len(x)
            rows_found = zip(chunk.indices, labels, predictions, *proofs, strict=True)
            return [self._record(*row, seconds, task.claim.arithmetic, is_bounded) for row in rows_found]

        for records in in_batches(len(samples.x), max(1, _BATCH // graph.neurons), certify):
            yield from records

    def _prove(self, task: Task, constants: Constants, x: Tensor, values: list[Tensor]) -> list[list[Any]]:
        """Each sample's prediction, its radius, its radius in real arithmetic, and its least margin within `eps`."""
        model = task.model
        arithmetic = cast(Arithmetic, task.claim.arithmetic)
        lead = 0.0 if arithmetic == "real" else lead_of(model)
        eps, outputs = max(self.sizes, default=0.0), values[-1]
        if self.tolerance:
            top = outputs.new_zeros(len(x), dtype=torch.long)
            leads = self.tolerance - (outputs - _after_zero(replay(model, x))).abs()
        else:
            top = outputs.argmax(1)
            leads = outputs.gather(1, top[:, None]) - outputs
        leads, slopes = leads.scatter(1, top[:, None], math.inf), constants.margins[top].scatter_(1, top[:, None], 0)
        width = self.limits[1] - self.limits[0] if self.limits and self.eps_scale is None else _FARTHEST
        ceiling = max(eps, width * math.sqrt(x[0].numel()))
        unrounded = _radii(leads, slopes, ceiling)
        reaches = torch.stack([unrounded, torch.full_like(unrounded, eps)])
        at_radius, at_eps = constants.rounding(values, top, reaches, arithmetic)
        real = radii = _radii(leads - at_radius - lead, slopes, ceiling)
        if ((unrounded >= eps) & ((radii < eps) | (radii == 0))).any():
            real = _radii(leads - constants.rounding(values, top, unrounded, "real"), slopes, ceiling)
        if (close := radii == 0).any():  # rounding may decide these, so the model itself is asked
            top[close] = replay(model, x[close]).argmax(1)
        proofs = [column.tolist() for column in (radii, real, (leads - at_eps - eps * slopes).amin(1))]
        return [top.tolist() if self.classifies else [None] * len(x), *proofs]

    def _record(self, *row: Any) -> Record:
        index, label, prediction, radius, real_radius, margin, seconds, arithmetic, is_bounded = row
        verdict, reason = _verdict(prediction == label, radius, real_radius, max(self.sizes, default=0.0), is_bounded)
        proved = prediction == label and radius > 0
        return Record(
            index=index,
            label=label,
            prediction=prediction,
            verdict=verdict,
            radius=radius if proved else None,
            margin_lower=margin if proved and self.sizes else None,
            decided_by={"certified": self.method, "misclassified": "clean"}.get(verdict),
            reason=reason,
            arithmetic=arithmetic,
            seconds=seconds,
        )


def _after_zero(outputs: Tensor) -> Tensor:
    return F.pad(outputs, (1, 0))


def _scaled(graph: Graph, scale: Tensor | None) -> Graph:
    """With a `scale`, its input is δ, and its first step gives x + `scale` · δ but for the constant."""
    return graph if scale is None else passes.after_factor(graph, scale)


def _values(graph: Graph, x: Tensor, scaled: bool) -> list[Tensor]:
    """Those of every node at the samples."""
    values = [torch.zeros_like(x), x] if scaled else [x]
    for op, inputs in graph.nodes[len(values) :]:
        values.append(op.forward(*(values[source] for source in inputs)))
    return values


def _radii(leads: Tensor, slopes: Tensor, ceiling: float) -> Tensor:
    return torch.where(leads > 0, leads / slopes, 0).amin(1).nan_to_num(0).clamp(max=ceiling)


def _verdict(
    correct: bool, radius: float, real_radius: float, eps: float, is_bounded: bool
) -> tuple[Verdict, str | None]:
    if not correct:
        return "misclassified", None
    if radius > 0 and radius >= eps:
        return "certified", None
    if real_radius > 0 and real_radius >= eps:
        return "unknown", ONLY_REAL
    if real_radius:
        return "unknown", "the Lipschitz bound proves a smaller radius"
    return "unknown", "the margin is within rounding error" if is_bounded else "the Lipschitz bound is infinite"
