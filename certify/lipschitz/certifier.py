"""Each sample's ℓ2 radius from one forward pass and the network's Lipschitz bound."""

import math
import time
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, get_args

import torch
from torch import Tensor, nn

from certify.bounds.rounding import Arithmetic
from certify.certifier import Certifier, at_least_float32, check_labels, device_of, evaluating, pixels
from certify.errors import InputError
from certify.graph.graph import Graph
from certify.graph.lowering import lower, replay
from certify.lipschitz.constants import Constants
from certify.records import ONLY_REAL, Record, Verdict

_BATCH = 2**23  # neurons in a batch


class Lipschitz(Certifier):
    """Proves an ℓ2 radius for the network itself: the least (h_y − h_t) / L_yt, where L_yt bounds that margin's slope.

    At every image within the record's radius the label's logit exceeds every other, in the chosen `arithmetic`. It
    assumes that the traced graph is the network, and that LAPACK gets spectral norms right to nine digits. The method
    is incomplete: it finds no counterexamples, and its radii are small unless the network was trained for it. They end
    at the diameter of the set of all images, or at `eps`.

    Args:
        eps: The radius that counts as `certified`, in pixel units; with several, the largest. By default any does.
        arithmetic: `float32` covers every float32 run, with its sums in any order; `real` the network in real numbers.
    """

    method, norm = "lipschitz", "2"

    def __init__(self, eps: float | Sequence[float] | None = None, *, arithmetic: Arithmetic = "float32") -> None:
        if arithmetic not in get_args(Arithmetic):
            raise InputError(f"arithmetic must be one of {', '.join(get_args(Arithmetic))}, not {arithmetic!r}")
        self.arithmetic: Arithmetic = arithmetic
        values: Any = [] if eps is None else [eps] if isinstance(eps, Real) else eps
        if not all(isinstance(value, Real) and 0 <= float(value) < math.inf for value in values):
            raise InputError(f"eps must be an ℓ2 radius in pixel units that is at least 0, such as 1.58; got {eps}")
        self.eps = tuple(sorted({float(value) for value in values}))

    def settings(self) -> dict[str, Any]:
        eps = list(self.eps) if len(self.eps) > 1 else self.eps[0] if self.eps else None
        return {"eps": eps, "arithmetic": self.arithmetic}

    @staticmethod
    def constant(model: nn.Module, x: Tensor) -> float:
        """An upper bound on the ℓ2 Lipschitz constant of `model`'s logits, for images of the shape of `x`'s."""
        model = at_least_float32(model)
        with evaluating(model):
            return Constants(_graph(model, x), device_of(model)).outputs()

    def _check(self, model: nn.Module, x: Tensor) -> None:
        _graph(model, x)

    def _records(self, model: nn.Module, x: Tensor, y: Tensor, indices: Sequence[int]) -> Iterator[Record]:
        began, device, graph = time.perf_counter(), device_of(model), _graph(model, x)
        check_labels(y, graph.nodes[-1].shape[0])
        constants = Constants(graph, device)
        slopes, eps = constants.margins(), max(self.eps, default=0.0)
        ceiling = max(eps, math.sqrt(x[0].numel()))
        setup = (time.perf_counter() - began) / len(x)

        size = max(1, _BATCH // graph.neurons)
        for part in (slice(start, start + size) for start in range(0, len(x), size)):
            began, images = time.perf_counter(), pixels(x[part], device)
            values = graph.propagate(images.double(), lambda node, inputs: node.op.forward(*inputs))
            top = values[-1].argmax(1, keepdim=True)
            leads = (values[-1].gather(1, top) - values[-1]).scatter_(1, top, math.inf)
            slope = slopes[top[:, 0]].scatter_(1, top, 0)
            unrounded = _radii(leads, slope, ceiling)
            reaches = torch.stack([unrounded, torch.full_like(unrounded, eps)])
            at_radius, at_eps = constants.rounding(values, top[:, 0], reaches, self.arithmetic)
            real = radii = _radii(leads - at_radius, slope, ceiling)
            margins = (leads - at_eps - eps * slope).amin(1)
            if ((unrounded >= eps) & ((radii < eps) | (radii == 0))).any():
                real = _radii(leads - constants.rounding(values, top[:, 0], unrounded, "real"), slope, ceiling)
            predictions = top[:, 0].clone()
            if (close := radii == 0).any():  # rounding may decide these, so the model itself is asked
                predictions[close] = replay(model, images[close]).argmax(1)
            columns = [column.tolist() for column in (y[part], predictions, radii, real, margins)]
            seconds = setup + (time.perf_counter() - began) / len(images)
            for index, label, prediction, radius, real_radius, margin in zip(indices[part], *columns, strict=True):
                verdict, reason = _verdict(prediction == label, radius, real_radius, eps)
                proved = prediction == label and radius > 0
                yield Record(
                    index=index,
                    label=label,
                    prediction=prediction,
                    verdict=verdict,
                    radius=radius if proved else None,
                    margin_lower=margin if proved and self.eps else None,
                    decided_by={"certified": self.method, "misclassified": "clean"}.get(verdict),
                    reason=reason,
                    arithmetic=self.arithmetic,
                    seconds=seconds,
                )


def _radii(leads: Tensor, slopes: Tensor, ceiling: float) -> Tensor:
    return torch.where(leads > 0, leads / slopes, 0).amin(1).nan_to_num(0).clamp(max=ceiling)


def _graph(model: nn.Module, x: Tensor) -> Graph:
    return lower(model, pixels(x[:2], device_of(model)), torch.float64)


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
