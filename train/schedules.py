"""Schedules. Each is a function of the position in the run, in epochs and their fractions, and moves at every step.

They hold no state, so they survive a resume, and they mean the same on any number of devices.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from certlight.certify.errors import InputError

Number = float | Tensor  # what moves with the run is a tensor in a compiled step, so that its value is not built in


def is_zero(value: Number) -> bool:
    """Whether work that this is a factor on can be skipped. A tensor is not asked, since that waits for the device."""
    return not isinstance(value, Tensor) and value == 0


def no_less_than(value: Number, least: float) -> Number:
    return value.clamp(min=least) if isinstance(value, Tensor) else max(value, least)


class Ramp:
    """Rises from 0 to 1 between two epochs: as a fourth power for the first quarter, then linearly (Xu et al. 2020).

    Args:
        epochs: The epochs, counted from 0, at whose starts it leaves 0 and reaches 1.
    """

    def __init__(self, epochs: Sequence[float]) -> None:
        if len(epochs) != 2 or not 0 <= epochs[0] <= epochs[1]:
            raise InputError(f"a ramp is [first epoch, last epoch], such as [1, 10]; got {list(epochs)}")
        self.start, self.end = epochs

    def __call__(self, epoch: Number) -> Number:
        """Its value at `epoch`, such as `step.epoch`. A number gives a number, and a tensor a tensor."""
        if self.start == self.end:
            return 1.0 * (epoch >= self.end)
        left = no_less_than(self.end - epoch, 0) / (self.end - self.start)
        done = no_less_than(1 - left, 0)
        knee = 0.25  # where the two pieces meet
        height = knee / (4 - 3 * knee)  # at which they have the same slope there
        curve = height * (done / knee) ** 4
        line = 1 - (1 - height) * left / (1 - knee)
        return (done < knee) * curve + (done >= knee) * line


class Decay(ABC):
    """A schedule for the learning rate, as a factor on the optimizer's own."""

    @abstractmethod
    def __call__(self, epoch: float, done: float) -> float:
        """The factor at `epoch`, when the share `done` of the run has passed."""


class Cosine(Decay):
    """Rises linearly, stays, and falls along half a cosine to 0 at the end of the run.

    Args:
        warmup: The share of the run over which it rises.
        hold: The share of the run after which it starts to fall.
    """

    def __init__(self, warmup: float = 0.03, hold: float = 0.0) -> None:
        if not (0 <= warmup < 1 and 0 <= hold < 1):
            raise InputError(f"warmup and hold are shares of the run, from 0 to under 1; got {warmup} and {hold}")
        self.warmup = warmup
        self.hold = max(hold, warmup)

    def __call__(self, epoch: float, done: float) -> float:
        if done < self.warmup:
            return 0.1 + 0.9 * done / self.warmup
        return (1 + math.cos(math.pi * max(done - self.hold, 0) / (1 - self.hold))) / 2


class Milestones(Decay):
    """Keeps the learning rate constant between given epochs, and drops it at each.

    Args:
        epochs: At the start of each of these, the rate is multiplied by `factor`.
        factor: The size of a drop.
    """

    def __init__(self, epochs: Sequence[int] = (), factor: float = 0.1) -> None:
        if factor <= 0:
            raise InputError(f"factor must be positive, not {factor}")
        self.epochs = epochs
        self.factor = factor

    def __call__(self, epoch: float, done: float) -> float:
        return self.factor ** sum(epoch >= milestone for milestone in self.epochs)
