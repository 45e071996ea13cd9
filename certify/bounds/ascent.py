"""The search for good slopes and multipliers."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Ascent:
    """Adam, going uphill from 0 to a ceiling. torch.optim imports the compiler, which takes longer than most proofs.

    `rates` and `ceilings` have an entry for each parameter, which broadcasts to it.
    """

    def __init__(self, parameters: list[Tensor], rates: list[Tensor], ceilings: list[Tensor], decay: float) -> None:
        moments = ([torch.zeros_like(p) for p in parameters], [torch.full_like(p, 1e-20) for p in parameters])
        self._state = list(zip(parameters, rates, ceilings, *moments, strict=True))
        self._decay, self._steps = decay, 0

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor]) -> None:
        self._steps += 1
        size = self._decay**self._steps * (1 - 0.99**self._steps) ** 0.5 / (1 - 0.8**self._steps)
        for (parameter, rate, ceiling, mean, square), gradient in zip(self._state, gradients, strict=True):
            mean.lerp_(gradient, 0.2)
            square.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
            parameter.addcmul_(square.rsqrt().mul_(mean), rate, value=size).relu_()
            torch.minimum(parameter, ceiling, out=parameter)
