"""What all certifiers share: the call, the checks on the data, and the state that the model is run in."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from certify.errors import InputError
from certify.records import Record


class Certifier(ABC):
    """Turns a model and labelled images into records."""

    method: str

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor, indices: Sequence[int] | None = None) -> list[Record]:
        """Certify images `x`, in [0, 1] or uint8, with labels `y`. Returns one record each, ordered by index.

        `indices` are the samples' positions in their data set: 0, 1, … by default.
        """
        return sorted(self.stream(model, x, y, indices), key=lambda record: record.index)

    def stream(self, model: nn.Module, x: Tensor, y: Tensor, indices: Sequence[int] | None = None) -> Iterator[Record]:
        """Like calling the certifier, but yields each record as soon as it is known, in any order."""
        x, y = torch.as_tensor(x), torch.as_tensor(y)
        indices = range(len(x)) if indices is None else [int(index) for index in indices]
        if y.shape != (len(x),) or len(indices) != len(x):
            raise InputError(f"got {len(x)} images, labels of shape {tuple(y.shape)} and {len(indices)} indices")
        if len(set(indices)) < len(x):
            raise InputError("indices name the samples, so each may occur only once")
        if not len(x):
            return
        check_pixels(x)
        if y.is_floating_point() or y.long().min() < 0:
            raise InputError("labels must be class numbers: integers from 0")
        model = at_least_float32(model)
        records = self._records(model, x, y.long(), indices)
        try:
            while True:
                # The caller's own modes hold again whenever it has control.
                with evaluating(model):
                    record = next(records, None)
                if record is None:
                    return
                yield record
        finally:
            del records

    def check(self, model: nn.Module, x: Tensor) -> None:
        """Raise `InputError` now if `model` cannot be certified on images like `x`."""
        check_pixels(x)
        model = at_least_float32(model)
        with evaluating(model):
            self._check(model, pixels(x[:2], device_of(model)))

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments that bear on the results, as plain JSON values."""

    @abstractmethod
    def _check(self, model: nn.Module, x: Tensor) -> None: ...

    @abstractmethod
    def _records(self, model: nn.Module, x: Tensor, y: Tensor, indices: Sequence[int]) -> Iterator[Record]:
        """`x` is checked but not yet scaled or moved: pass each chunk through `pixels`."""

    def close(self) -> None:  # noqa: B027 (most certifiers hold nothing)
        """Release worker processes. The certifier can be used again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def check_pixels(x: Tensor) -> None:
    """Refuse images that are neither uint8 nor within [0, 1]: ε, σ and radii are in those units."""
    if x.dtype == torch.uint8:
        return
    low, high = float(x.min()), float(x.max())
    if not 0 <= low <= high <= 1:
        raise InputError(
            f"pixels span [{low:g}, {high:g}], but must lie in [0, 1] or be uint8; "
            "scale the images, and normalise inside the network"
        )


def check_labels(y: Tensor, classes: int) -> None:
    if classes < 2 or int(y.max()) >= classes:
        raise InputError(
            f"the labels go up to {int(y.max())}, but the network has {classes} outputs; "
            "it needs one for each class, and at least 2"
        )


def pixels(x: Tensor, device: torch.device) -> Tensor:
    """Images as float32 in [0, 1] on `device`."""
    x = x.detach().to(device)
    return x / 255 if x.dtype == torch.uint8 else x.float()


def _weights(model: nn.Module) -> Iterator[Tensor]:
    return (t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point())


def device_of(model: nn.Module) -> torch.device:
    return next((t.device for t in _weights(model)), torch.device("cpu"))


def dtype_of(model: nn.Module) -> torch.dtype:
    return next((t.dtype for t in _weights(model)), torch.float32)


def at_least_float32(model: nn.Module) -> nn.Module:
    """The model itself or, if its weights have 16 bits, a float32 copy: certificates speak of that copy."""
    if all(t.element_size() >= 4 for t in _weights(model)):
        return model
    with torch.inference_mode(False):
        return copy.deepcopy(model).float()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode and true float32, outside inference mode and without gradients. Everything is restored after."""
    modes = [(module, module.training) for module in model.modules()]
    backends = torch.backends
    kernels = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)  # type: ignore[attr-defined]
    precisions = [(kernel, kernel.fp32_precision) for kernel in kernels]
    try:
        model.eval()
        for kernel in kernels:
            kernel.fp32_precision = "ieee"
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device_of(model).type, enabled=False):
            yield
    finally:
        for module, training in modes:
            module.training = training
        for kernel, precision in precisions:
            kernel.fp32_precision = precision
