"""The search for good slopes and multipliers."""

from collections.abc import Callable, Iterable
from math import inf
from time import monotonic

import torch
from torch import Tensor

from certlight.certify.graph.ops import Tuning


class _Layer:
    def __init__(self, tuning: Tuning) -> None:
        assert tuning.parameters is not None
        self.tuning, self.values, self.best = tuning, tuning.parameters, tuning.parameters.detach().clone()
        self.mean, self.square = torch.zeros_like(self.best), torch.full_like(self.best, 1e-20)
        self.rate = self.best.new_full((), 0.3)
        self.floor = self.best.new_zeros(())
        self.ceiling = self.best.new_ones(())
        if tuning.side is not None:
            # α lies in [0, 1], but β has the scale of its layer's coefficients.
            rows, split = tuning.rows.detach().abs(), (tuning.side != 0).float()
            typical = rows.square().mean(tuple(range(1, rows.dim())), keepdim=True).sqrt()
            self.rate = torch.lerp(self.rate, (0.05 if tuning.signed else 0.4) * (rows + typical), split)
            self.ceiling = 1 + 1e30 * split
            self.floor = -1e30 * split if tuning.signed else self.floor


class Ascent:
    """Adam, going uphill on each row's bound. torch.optim imports the compiler, which takes longer than most proofs."""

    def __init__(self, tunings: Iterable[Tuning]) -> None:
        self._layers, self._steps = [_Layer(tuning) for tuning in tunings if tuning.parameters is not None], 0
        self.highest = torch.full((len(self._layers[0].best),), -inf, device=self._layers[0].best.device)

    def note(self, bound: Tensor) -> None:
        better, self.highest = (bound > self.highest).float(), torch.fmax(self.highest, bound)
        for layer in self._layers:
            layer.best.lerp_(layer.values, better.view(-1, *[1] * (layer.values.dim() - 1)))

    def step(self, total: Tensor) -> None:
        self._steps += 1
        size = 0.92**self._steps * (1 - 0.99**self._steps) ** 0.5 / (1 - 0.8**self._steps)
        gradients = torch.autograd.grad(total, [layer.values for layer in self._layers])
        for layer, gradient in zip(self._layers, gradients, strict=True):
            layer.mean.lerp_(gradient, 0.2)
            layer.square.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
            layer.values.addcmul_(layer.square.rsqrt().mul_(layer.mean), layer.rate, value=size)
            layer.values.clamp_(layer.floor, layer.ceiling)

    def finish(self) -> None:
        for layer in self._layers:
            layer.tuning.parameters = layer.best


@torch.no_grad()
def ascend(
    bound: Callable[[], Tensor],
    tunings: Callable[[], Iterable[Tuning]],
    steps: int,
    goal: Tensor | None,
    deadline: float,
) -> None:
    """Leave in the `tunings`, which `bound` may make on first use, the best parameters that each row met."""
    ascent = None
    for tuning in tunings():
        if tuning.parameters is not None:
            tuning.parameters.requires_grad_()
    for step in range(steps):
        with torch.enable_grad():
            total = (bounds := bound()).sum()
        if all(tuning.parameters is None for tuning in tunings()):
            return
        ascent = ascent or Ascent(tunings())
        ascent.note(bounds)
        # On a GPU, asking whether the goal is reached would cost more than it saves.
        reached = goal is not None and not bounds.is_cuda and bool((ascent.highest > goal).all())
        if reached or step == steps - 1 or monotonic() > deadline:
            break
        ascent.step(total)
    if ascent:
        ascent.finish()
