"""What all certifiers share: the call, the checks on the data, and the state that the model is run in."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from certlight.certify import levels
from certlight.certify.claim import Claim, Function
from certlight.certify.errors import InputError
from certlight.certify.graph.modules import device_of, dtype_of, evaluating, first_run, provable
from certlight.certify.network import Host, Network
from certlight.certify.results.records import Record
from certlight.certify.samples import as_tensor, check_not_binary, check_range, per_input, pixels
from certlight.certify.settings import Settings
from certlight.certify.specs.label import check_labels, class_numbers
from certlight.certify.wrappers import for_samples, read

FIRST_SAMPLES = 16  # samples on which a lone number may show that it is a logit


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


@dataclass(frozen=True, eq=False)
class Task:
    """A claim, with the model as that claim reads it.

    Attributes:
        model: It takes samples as they are, and gives one tensor. It must be in eval mode while it is used.
        lowered: The model with its graph, for the methods that work on one.
        classes: How many there are; None for a regression, or if the model gives only its class.
        layout: If the samples were rearranged for the model.
    """

    claim: Claim
    model: nn.Module
    lowered: Network | None
    example: Tensor
    classes: int | None
    layout: Layout | None = None

    @property
    def network(self) -> Network:
        assert self.lowered
        return self.lowered

    def inputs(self, x: Tensor) -> Tensor:
        """Samples as the model takes them: on its device, and in its type."""
        return pixels(x, self.example.device, self.example.dtype)

    def check_takes_pixels(self, take: Callable[[list[int]], Tensor], y: Tensor | None) -> None:
        """For uint8 samples, which `take` gives by their places among the labels."""
        labels = None if self.claim.condition.tolerance else y
        levels.check_takes_pixels(self.model, self.example, lambda rows: self.inputs(take(rows)), labels)


class Run(NamedTuple):
    """How one call does its work. None of it bears on what is claimed.

    Attributes:
        proofs: Whether records come with their evidence.
        cores: The call's share of the machine, where whoever runs it knows of other processes.
        on_work: May be told of work before its records come, in samples.
        lane: Another lane is other noise from the same seed. A checkpoint that was chosen for its votes under some
            noise is not independent of that noise, so the callbacks keep off lane 0.
        setup: Seconds that were spent on the task before, of which each sample gets its share.
    """

    proofs: bool = False
    cores: int | None = None
    on_work: Callable[[float], None] | None = None
    lane: int = 0
    setup: float = 0.0


class Certifier(Settings, ABC):
    """Turns a model and samples into records. A subclass also inherits from its method's settings."""

    method: Any  # its name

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
            model: It gives a score for each class, one number, or its class. See `output` and `threshold`.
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

        samples = self._samples(x, y, indices)
        if not len(samples.x):
            raise InputError("there are no samples to write proofs for")
        task = self._task(model, samples)
        stored = samples.x if samples.x.dtype == torch.uint8 or self.smoothed else samples.x.to(task.example.dtype)
        call = Call(self.method, self.entry(task), model, stored, samples.y, samples.indices, {})
        return into_folder(folder, call, self.network_file(task, model), self.records(task, samples, Run(proofs=True)))

    def network_file(self, task: Task, model: nn.Module) -> bytes | None:
        """What proofs speak of: the graph that bounds are worked out on, or for smoothing the user's `model`."""
        from certlight.certify.evidence import graph_file, model_file

        return graph_file(task.lowered) if task.lowered else model_file(model, task.example)

    def stream(self, model: nn.Module, x: Any, y: Any = None, indices: Sequence[int] | None = None) -> Iterator[Record]:
        """Like calling the certifier, but yields each record as soon as it is known, in any order."""
        samples = self._samples(x, y, indices)
        if len(samples.x):
            started = monotonic()
            task = self._task(model, samples)
            yield from self.records(task, samples, Run(setup=monotonic() - started))

    def records(self, task: Task, samples: Samples, run: Run) -> Iterator[Record]:
        """For a task from `prepare`, and any samples like those that it was prepared for."""
        samples = self._samples(*samples)
        self.check_samples(samples.x)
        return while_evaluating(task.model, self._records(task, samples, run))

    def _task(self, model: nn.Module, samples: Samples) -> Task:
        task = self.prepare(model, samples.x, samples.y)
        if samples.x.dtype == torch.uint8:
            task.check_takes_pixels(lambda rows: samples.x[rows], samples.y)
        return task

    def _samples(self, x: Any, y: Any, indices: Sequence[int] | None) -> Samples:
        x, y = as_tensor("x", x), as_tensor("y", y) if y is not None and self.classifies else None
        indices = range(len(x)) if indices is None else [int(index) for index in indices]
        if (y is not None and y.shape != (len(x),)) or len(indices) != len(x):
            labels = "no labels" if y is None else f"labels of shape {tuple(y.shape)}"
            raise InputError(f"got {len(x)} samples, {labels} and {len(indices)} indices")
        if len(set(indices)) < len(x):
            raise InputError("indices name the samples, so each may occur only once")
        return Samples(x, None if y is None else class_numbers(y), indices)

    def prepare(
        self,
        model: nn.Module,
        x: Tensor,
        y: Tensor | None = None,
        *,
        layout: Layout | None = None,
        claim: Claim | None = None,
        runs_on: torch.device | None = None,
    ) -> Task:
        """State the claim about `model` on samples like `x`, with labels like `y`, and lower it; or refuse.

        Args:
            claim: One that was stated before, in another process or for other weights. Nothing is decided again.
            runs_on: The device for which the default arithmetic is chosen, if not the model's own.
        """
        self.check_samples(x)
        y = class_numbers(y) if y is not None and self.classifies else None
        host = Host.of(model, runs_on)
        model = provable(model)
        with evaluating(model):
            model = for_samples(model, x)
            first = pixels(x[:FIRST_SAMPLES], device_of(model), dtype_of(model))
            example = first[:2]
            self._scale(example)
            asked = claim.function if claim else Function.of(self.settings())
            model, function = read(model, first, asked, classifies=self.classifies, as_it_is=self.smoothed)
            outputs = first_run(model, example[:1])
            classes = outputs.numel() if self.classifies and outputs.is_floating_point() else None
            if y is not None and classes:
                check_labels(y, classes)
            lowered = Network.of(model, example, compares=self.classifies) if hasattr(self, "arithmetic") else None
            if not claim:
                settings = self.settings()
                if lowered:
                    settings["arithmetic"] = lowered.arithmetic(settings["arithmetic"], host)
                entry = {"settings": settings, "function": function.recorded(), "norm": self.claimed_norm}
                claim = Claim.of(self.method, entry, {"labelled": y is not None})
            task = Task(claim, self._wrap(model), lowered, example, classes, layout)
            self._check(task)
        return task

    def check_samples(self, x: Tensor) -> None:
        if x.dim() < 2:
            raise InputError(f"the samples have shape {tuple(x.shape)}; give a batch, with a row or an image for each")
        check_range(x, self.limits)

    @property
    def classifies(self) -> bool:
        return getattr(self, "tolerance", None) is None

    @property
    def claimed_norm(self) -> str:
        return str(getattr(self, "norm", self.default_norm))

    def entry(self, task: Task) -> dict[str, Any]:
        """The claim as a result folder stores it, with all else that a reader of the records needs."""
        arithmetic = {"arithmetic": task.claim.arithmetic} if task.claim.arithmetic else {}
        entry = {"settings": self.settings() | arithmetic, "function": task.claim.function.recorded()}
        return entry | {"norm": self.claimed_norm, "max_radius": None} | self._facts(task)

    def _facts(self, task: Task) -> dict[str, Any]:
        """What the method adds to its `entry`."""
        return {}

    def _scale(self, x: Tensor) -> Tensor | None:
        return None if self.eps_scale is None else per_input("eps_scale", self.eps_scale, x)

    def _wrap(self, model: nn.Module) -> nn.Module:
        """The model as it was read, with whatever the method puts around it."""
        return model

    def _check(self, task: Task) -> None:
        """Raise `InputError` now for what the method would refuse later."""

    @abstractmethod
    def _records(self, task: Task, samples: Samples, run: Run) -> Iterator[Record]: ...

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
