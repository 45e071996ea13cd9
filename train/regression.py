"""Training a network that estimates numbers, so that they provably move little with its inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from certlight.certify.errors import InputError
from certlight.train.objectives import Objective
from certlight.train.reach import Reaching
from certlight.train.step import Step, not_negative


class Regression(Reaching, Objective):
    """The squared error, plus α times how far interval bounds let each output move past the `tolerance`.

    Args:
        eps: The ℓ∞ radius.
        tolerance: How far an output may move from its value at the sample, in the targets' units.
        alpha: The weight of the bounds beside the error. 0 leaves the plain squared error.
        ramp: The epochs between which the radius rises from 0.
        target_std: The unit in which the errors and the moves of each output count. `fit` takes it from the data.
        weight: Its factor in the loss.
        change: In place of `eps`, how each input of a table's row may move, as for `Verifier`.
    """

    classifies = False

    def __init__(
        self,
        eps: float | None = None,
        tolerance: float = 0.0,
        alpha: float = 0.5,
        ramp: Sequence[float] = (0, 0),
        target_std: list[float] | None = None,
        weight: float = 1.0,
        change: list[Any] | None = None,
    ) -> None:
        super().__init__(weight)
        self._set_reach(eps, None, change, ramp)
        self.tolerance = not_negative("tolerance", tolerance)
        self.alpha = not_negative("alpha", alpha)
        self._unit = torch.tensor(target_std or [1.0])
        if not (self._unit > 0).all():
            raise InputError(f"target_std must be positive, not {target_std}")

    def check_labels(self, y: Tensor, outputs: int) -> None:
        if not y.is_floating_point() or y.numel() != len(y) * outputs:
            raise InputError(
                f"the network has {outputs} output(s), but a batch has {y.dtype} targets of shape {tuple(y.shape)}; "
                "give a float for each output"
            )

    def loss(self, step: Step) -> Tensor:
        outputs = step.forward(step.x).flatten(1).float()
        if self._unit.device != outputs.device:
            self._unit = self._unit.to(outputs.device)
        error = ((outputs - step.y.reshape_as(outputs)) / self._unit).square().mean()
        if not self.alpha:
            return error
        around, _ = self.reach.around(step, self.ramp(step.epoch))
        lower, upper = step.outputs(around)
        move = torch.maximum(upper - outputs, outputs - lower)
        return error + self.alpha * ((move - self.tolerance).relu() / self._unit).mean()
