"""Each sample's ℓ2 radius from one forward pass and the network's Lipschitz bound."""

import math
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from certlight.certify.certifier import Certifier, Samples, Sizes
from certlight.certify.devices import in_batches
from certlight.certify.graph import passes
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.modules import device_of, evaluating, provable, replay
from certlight.certify.limits import check_outputs
from certlight.certify.lipschitz.constants import Constants
from certlight.certify.lowering import lower
from certlight.certify.methods.lipschitz import LipschitzSettings
from certlight.certify.results.records import ONLY_REAL, Record, Verdict
from certlight.certify.samples import pixels
from certlight.certify.wrappers import prepared, resolution, with_zero, wrapped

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

    def findings_about(self, model: nn.Module, x: Tensor) -> dict[str, Any]:
        return {"lipschitz_bound": _constant(self._prepared(model, x, None), x, self._scale(x))}

    @staticmethod
    def constant(model: nn.Module, x: Tensor) -> float:
        """An upper bound on the ℓ2 Lipschitz constant of `model`'s outputs, for inputs of the shape of `x`'s."""
        model = provable(model)
        with evaluating(model):
            return _constant(prepared(model, pixels(x[:1], device_of(model)), classifies=False), x, None)

    def _check(self, model: nn.Module, x: Tensor) -> None:
        self.sizes.check(x)
        _graph(model, x, None)

    def _records(self, model: nn.Module, samples: Samples) -> Iterator[Record]:
        began, device, scale = time.perf_counter(), device_of(model), self._scale(samples.x)
        self.sizes.check(samples.x)
        if self.tolerance:  # an output's slope is that of its margin against a constant
            model = wrapped(model, pixels(samples.x[:1], device), after=with_zero)
        graph = _graph(model, samples.x, scale)
        constants = Constants(graph, device)
        setup = (time.perf_counter() - began) / len(samples.x)

        def certify(rows: slice) -> list[Record]:
            chunk = samples.part(rows)
            began, x = time.perf_counter(), pixels(chunk.x, device)
            predictions, *proofs = self._prove(model, constants, x, _values(graph, x.double(), scale is not None))
            labels = predictions if chunk.y is None else chunk.y.tolist()
            seconds = setup + (time.perf_counter() - began) / len(x)
            return [
                self._record(*row, seconds) for row in zip(chunk.indices, labels, predictions, *proofs, strict=True)
            ]

        for records in in_batches(len(samples.x), max(1, _BATCH // graph.neurons), certify):
            yield from records

    def _prove(self, model: nn.Module, constants: Constants, x: Tensor, values: list[Tensor]) -> list[list[Any]]:
        """Each sample's prediction, its radius, its radius in real arithmetic, and its least margin within `eps`."""
        eps, outputs = max(self.sizes, default=0.0), values[-1]
        if self.tolerance:
            top = outputs.new_zeros(len(x), dtype=torch.long)
            leads = self.tolerance - (outputs - replay(model, x)).abs()
        else:
            top = outputs.argmax(1)
            leads = outputs.gather(1, top[:, None]) - outputs
        leads, slopes = leads.scatter(1, top[:, None], math.inf), constants.margins[top].scatter_(1, top[:, None], 0)
        width = self.limits[1] - self.limits[0] if self.limits and self.eps_scale is None else _FARTHEST
        ceiling = max(eps, width * math.sqrt(x[0].numel()))
        unrounded = _radii(leads, slopes, ceiling)
        reaches = torch.stack([unrounded, torch.full_like(unrounded, eps)])
        at_radius, at_eps = constants.rounding(values, top, reaches, self.arithmetic)
        real = radii = _radii(leads - at_radius - resolution(model, self.arithmetic), slopes, ceiling)
        if ((unrounded >= eps) & ((radii < eps) | (radii == 0))).any():
            real = _radii(leads - constants.rounding(values, top, unrounded, "real"), slopes, ceiling)
        if (close := radii == 0).any():  # rounding may decide these, so the model itself is asked
            top[close] = replay(model, x[close]).argmax(1)
        proofs = [column.tolist() for column in (radii, real, (leads - at_eps - eps * slopes).amin(1))]
        return [top.tolist() if self.classifies else [None] * len(x), *proofs]

    def _record(self, *row: Any) -> Record:
        index, label, prediction, radius, real_radius, margin, seconds = row
        verdict, reason = _verdict(prediction == label, radius, real_radius, max(self.sizes, default=0.0))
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
            arithmetic=self.arithmetic,
            seconds=seconds,
        )


def _graph(model: nn.Module, x: Tensor, scale: Tensor | None) -> Graph:
    """With a `scale`, its input is δ, and its first step gives x + `scale` · δ but for the constant."""
    graph = lower(model, pixels(x[:2], device_of(model)), torch.float64)
    check_outputs(graph.outputs)
    return graph if scale is None else passes.after_factor(graph, scale.to(device_of(model)))


def _values(graph: Graph, x: Tensor, scaled: bool) -> list[Tensor]:
    """Those of every node at the samples."""
    values = [torch.zeros_like(x), x] if scaled else [x]
    for op, inputs in graph.nodes[len(values) :]:
        values.append(op.forward(*(values[source] for source in inputs)))
    return values


def _constant(model: nn.Module, x: Tensor, scale: Tensor | None) -> float:
    with evaluating(model):
        return Constants(_graph(model, x, scale), device_of(model)).outputs()


def _radii(leads: Tensor, slopes: Tensor, ceiling: float) -> Tensor:
    return torch.where(leads > 0, leads / slopes, 0).amin(1).nan_to_num(0).clamp(max=ceiling)


def _verdict(correct: bool, radius: float, real_radius: float, eps: float) -> tuple[Verdict, str | None]:
    if not correct:
        return "misclassified", None
    if radius > 0 and radius >= eps:
        return "certified", None
    if real_radius > 0 and real_radius >= eps:
        return "unknown", ONLY_REAL
    return (
        "unknown",
        "the Lipschitz bound proves a smaller radius" if real_radius else "the margin is within rounding error",
    )
