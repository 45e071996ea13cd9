"""What all certifiers share: the call, the checks on the data, and the state that the model is run in."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from certlight.certify.errors import InputError
from certlight.certify.graph.modules import device_of, evaluating, first_run, provable
from certlight.certify.results.records import Record
from certlight.certify.samples import as_tensor, check_not_binary, check_range, per_input, pixels
from certlight.certify.settings import Settings
from certlight.certify.specs.label import check_labels, class_numbers
from certlight.certify.wrappers import prepared


class Samples(NamedTuple):
    """`x` is checked but not yet scaled or moved: pass each chunk through `pixels`."""

    x: Tensor
    y: Tensor | None  # without labels, the model's own answers are certified
    indices: Sequence[int]

    def part(self, rows: slice) -> "Samples":
        return Samples(self.x[rows], None if self.y is None else self.y[rows], self.indices[rows])

    def chunks(self, size: int) -> Iterator["Samples"]:
        return (self.part(slice(start, start + size)) for start in range(0, len(self.x), size))


class Layout(NamedTuple):
    """How samples that were read in this `shape` lie in the network's input: each entry's flat place in a sample."""

    shape: tuple[int, ...]
    places: Tensor

    def images(self, x: Tensor) -> Tensor:
        return x.flatten(1)[:, self.places.flatten().argsort().to(x.device)].view(-1, *self.shape)


class Certifier(Settings, ABC):
    """Turns a model and samples into records. A subclass also inherits from its method's settings."""

    method: Any  # its name
    cores: int | None = None  # its share of the machine, where whoever runs it knows of other processes
    keeps_proofs = False  # whether its records come with their evidence
    layout: Layout | None = None  # if its samples were rearranged for the network
    on_work: Callable[[float], None] | None = None  # may be told of work before its records come, in samples

    def __call__(
        self,
        model: nn.Module,
        x: Any,
        y: Any = None,
        indices: Sequence[int] | None = None,
        *,
        progress: bool = False,
        proofs: str | os.PathLike[str] | None = None,
    ) -> list[Record]:
        """Returns one record for each sample, ordered by index.

        Args:
            model: It may end in a softmax, give a single logit, or hold its logits in a dict or a tuple.
            x: A batch of samples of any shape, within `range`. uint8 stands for pixels in [0, 1].
            y: Their classes, as positions among the logits. Without, the model's own predictions are certified.
            indices: The samples' positions in their data set: 0, 1, … by default.
            progress: Whether to show a bar on standard error.
            proofs: A result folder to write, with all that `check` needs.
        """
        check_not_binary(x := as_tensor("x", x))
        records = self.stream(model, x, y, indices) if proofs is None else self._kept(proofs, model, x, y, indices)
        return in_order(records, len(x), self.method if progress else None)

    def _kept(self, folder: Any, model: nn.Module, x: Tensor, y: Any, indices: Any) -> Iterator[Record]:
        from certlight.certify.evidence import Call, into_folder

        x, y, indices = samples = self._samples(x, y, indices)
        if not len(x):
            raise InputError("there are no samples to write proofs for")
        self.check(model, x, y)
        stored, facts = x if x.dtype == torch.uint8 else x.float(), self.facts() | self.findings_about(model, x[:2])
        call = Call(self.method, self.settings(), facts, model, stored, y, indices, {}, self.classifies)
        self.keeps_proofs = True
        try:
            yield from into_folder(folder, call, self.stream(model, *samples))
        finally:
            self.keeps_proofs = False

    def stream(self, model: nn.Module, x: Any, y: Any = None, indices: Sequence[int] | None = None) -> Iterator[Record]:
        """Like calling the certifier, but yields each record as soon as it is known, in any order."""
        if len((samples := self._samples(x, y, indices)).x):
            model = self._prepared(model, samples.x, samples.y)
            yield from while_evaluating(model, self._records(model, samples))

    def _samples(self, x: Any, y: Any, indices: Sequence[int] | None) -> Samples:
        x, y = as_tensor("x", x), as_tensor("y", y) if y is not None and self.classifies else None
        indices = range(len(x)) if indices is None else [int(index) for index in indices]
        if (y is not None and y.shape != (len(x),)) or len(indices) != len(x):
            labels = "no labels" if y is None else f"labels of shape {tuple(y.shape)}"
            raise InputError(f"got {len(x)} samples, {labels} and {len(indices)} indices")
        if len(set(indices)) < len(x):
            raise InputError("indices name the samples, so each may occur only once")
        return Samples(x, None if y is None else class_numbers(y), indices)

    def check(self, model: nn.Module, x: Tensor, y: Tensor | None = None) -> None:
        """Raise `InputError` now if `model` cannot be certified on samples like `x`, with labels like `y`."""
        model = self._prepared(model, x, class_numbers(y) if y is not None and self.classifies else None)
        with evaluating(model):
            self._check(model, pixels(x[:2], device_of(model)))

    @property
    def classifies(self) -> bool:
        return getattr(self, "tolerance", None) is None

    def facts(self) -> dict[str, Any]:
        """What a reader of its records needs to know beside the settings."""
        return {"norm": str(getattr(self, "norm", self.default_norm)), "max_radius": None}

    def findings_about(self, model: nn.Module, x: Tensor) -> dict[str, Any]:
        """What it finds out about the model as a whole, for a summary."""
        return {}

    def adopt(self, **settings: Any) -> None:
        """Change some settings, and check all again."""
        vars(self).update(settings)
        self.__post_init__()

    def _prepared(self, model: nn.Module, x: Tensor, y: Tensor | None) -> nn.Module:
        if x.dim() < 2:
            raise InputError(f"the samples have shape {tuple(x.shape)}; give a batch, with a row or an image for each")
        check_range(x, self.limits)
        model = provable(model)
        with evaluating(model):
            example = pixels(x[:1], device_of(model))
            self._scale(example)
            model = prepared(model, example, self.mean, self.std, classifies=self.classifies)
            if y is not None:
                check_labels(y, first_run(model, example).numel())
        return model

    def _scale(self, x: Tensor) -> Tensor | None:
        return None if self.eps_scale is None else per_input("eps_scale", self.eps_scale, x)

    @abstractmethod
    def _check(self, model: nn.Module, x: Tensor) -> None: ...

    @abstractmethod
    def _records(self, model: nn.Module, samples: Samples) -> Iterator[Record]: ...

    def close(self) -> None:
        """Release worker processes. The certifier can be used again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def while_evaluating(model: nn.Module, records: Iterator[Record]) -> Iterator[Record]:
    """The caller's own modes hold again whenever it has control."""
    try:
        while True:
            with evaluating(model):
                record = next(records, None)
            if record is None:
                return
            yield record
    finally:
        del records


def in_order(records: Iterable[Record], total: int, progress: str | None) -> list[Record]:
    """`progress` is the caption of a bar, if one is wanted."""
    if progress:
        from rich.console import Console
        from rich.progress import track

        records = track(records, progress, total, console=Console(stderr=True))
    return sorted(records, key=lambda record: record.index)


class Sizes(tuple[float, ...]):
    """The distinct radii in a user's `eps`, ascending."""

    _doubtful: int | None  # their number, if they may be meant for so many inputs

    def __new__(cls, eps: Any, most: float, example: str) -> Self:
        given = np.array([] if eps is None else eps.tolist() if isinstance(eps, Tensor) else eps)
        if given.dtype.kind not in "fiu" or not ((given >= 0) & (given <= most)).all():
            raise InputError(
                f"eps is in the inputs' units, and for their range from 0 to {most:g}, such as {example}; got {eps}"
            )
        sizes = super().__new__(cls, sorted({float(value) for value in given.ravel()}))
        as_radii_are_listed = (
            isinstance(eps, Sequence) and list(eps) in (list(sizes), list(sizes)[::-1]) and 0 not in eps
        )
        sizes._doubtful = None if given.size < 2 or as_radii_are_listed else given.size
        return sizes

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple.__new__, (Sizes, tuple(self)), vars(self)

    def check(self, x: Tensor) -> None:
        if self._doubtful in (x[0].numel(), x.shape[1]):
            raise InputError(
                "eps has one value for each input, but would be read as several radii for all of them; give one eps, "
                "with a factor for each input in eps_scale, or list the radii in rising order, without 0"
            )

    def recorded(self) -> float | list[float] | None:
        return list(self) if len(self) > 1 else self[0] if self else None
