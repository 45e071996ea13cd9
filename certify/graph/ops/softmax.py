"""Softmax, as 1 / Σⱼ exp(xⱼ − xᵢ), with lines around the exponentials and the reciprocal (Wei et al. 2023)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from certlight.certify.graph.ops.base import Op, Relaxation, Substitution, Tuning
from certlight.certify.graph.values import Form, Interval

_WILD = 20.0  # an output that another input may lead by more keeps its interval
_LARGEST = 80.0  # in an exponent. What this cuts off is far below the rounding that every output is allowed.


@dataclass(frozen=True, eq=False, kw_only=True)
class Softmax(Op):
    """Along the last of two dimensions."""

    mixes = True

    def forward(self, *x: Tensor) -> Tensor:
        return x[0].softmax(-1)

    def _leads(self, x: Interval) -> tuple[Interval, Tensor]:
        """Bounds on xⱼ − xᵢ at [i, j], and a mask of the others j."""
        leads = (ahead[..., None, :] - behind[..., :, None] for ahead, behind in (x, x[::-1]))
        lower, upper = (lead.clamp(max=_LARGEST) for lead in leads)
        return Interval(lower, upper), 1 - torch.eye(self.shape[-1], dtype=lower.dtype, device=lower.device)

    def interval(self, *x: Interval) -> Interval:
        leads, others = self._leads(x[0])
        upper, lower = (1 / (1 + (lead.exp() * others).sum(-1)) for lead in leads)
        return Interval(lower, upper)

    def size(self, *x: Interval) -> Tensor:
        return torch.ones_like(x[0].lower)

    @property
    def roundoffs(self) -> int:
        return 2 * self.shape[-1] + 64

    def lipschitz(self) -> float:
        return 0.5

    def relax(self, *x: Interval) -> Relaxation:
        """For below and above: a matrix, and an offset for each output."""
        (low, high), others = self._leads(x[0])
        y, tame = self.interval(*x), ((high * others).amax(-1, keepdim=True) < _WILD) * others
        low, high = low.clamp(max=_WILD), high.clamp(max=_WILD)
        width, centre = (high - low).clamp(min=1e-30), (x[0].lower + x[0].upper)[..., None, :] / 2

        # Below: the reciprocal's tangent, of the exponentials' chords. Above: its chord, of their tangents.
        chords, at_centre = high.exp() * -(-width).expm1() / width, 1 + ((low.exp() + high.exp()) / 2 * others).sum(-1)
        tangents, both = ((low + high) / 2).exp() * others, y.lower * y.upper
        below = -chords / at_centre[..., None].square(), 1 / at_centre, y.lower, 1
        above = -tangents * both[..., None], y.lower + y.upper - (1 + tangents.sum(-1)) * both, y.upper, -1
        planes = []
        for slopes, value, level, sign in (below, above):
            slopes = slopes * tame - (slopes * tame).sum(-1).diag_embed()
            offset = torch.where(tame.sum(-1) > 0, value, level) - (slopes * centre).sum(-1)
            rounded = self.own_error * (1 + (slopes.abs() * (_WILD + x[0].magnitude[..., None, :])).sum(-1))
            planes.append((slopes, offset - sign * rounded))
        return planes

    def substitute(self, form: Form, relaxation: Relaxation, tuning: Tuning | None) -> Substitution:
        parts = zip((form.coefficients.clamp(min=0), form.coefficients.clamp(max=0)), relaxation, strict=True)
        (below, low), (above, high) = (
            (torch.einsum("rgi,rgij->rgj", rows, form.select(slopes)), form.dot(rows, offset))
            for rows, (slopes, offset) in parts
        )
        return [form.with_coefficients(below + above)], low + high
