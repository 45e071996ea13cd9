"""Makes a user's model into the function that a claim speaks of."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from math import log1p, prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.certify.claim import Function
from certlight.certify.errors import InputError, UnsupportedError
from certlight.certify.graph.modules import GraphModule, dtype_of, first_run, is_its_graph, trying
from certlight.certify.graph.tracer import trace
from certlight.certify.module_outputs import Watch, outputs_of, parts
from certlight.certify.outputs import SQUASHES, DeclaresOutputs, Output, choose, function_of
from certlight.certify.samples import per_input, sha256

Step = Callable[[Tensor], Tensor]

_SQUASH_ERROR = 2.0**-20  # of a float32 probability


class Read(NamedTuple):
    """`model` takes samples as they are, and gives one tensor as `function` reads it.

    For a classifier, that is a score for each class, or for smoothing also the class itself.
    """

    model: nn.Module
    function: Function


def read(model: nn.Module, x: Tensor, asked: Function, *, classifies: bool, as_it_is: bool = False) -> Read:
    """Settles what `asked` leaves open, or refuses. `model` must be in eval mode, and `x` are a few samples."""
    x = x.to(dtype_of(model), copy=True)
    normalise = _normalisation(asked, x)
    inputs = normalise(x) if normalise else x
    outputs, part = _outputs(model, inputs[:1])
    output = choose(outputs, asked, classifies)
    asked = replace(asked, output=output.key if len(outputs) > 1 else None)
    if not classifies:
        if asked.threshold is not None:
            raise InputError("--threshold makes a class of a number, so it does not go with limits on the outputs")
        return Read(_wrapped(part(output, False), x, normalise), replace(asked, reading="values"))

    function = function_of(output, asked, as_it_is, lambda: _changes_sign(part(output, False), inputs))
    model = part(output, bool(function.before))
    if function.reading == "class" and not function.before:
        if not as_it_is:
            raise UnsupportedError(
                "the network gives its class, and not by a plain argmax, so there are no scores to bound; "
                "choose them with --output, or certify by smoothing"
            )
        return Read(_wrapped(model, x, normalise, _class_numbers), function)
    if function.reading == "threshold" or "sigmoid" in function.before:
        level, lead = _level_and_lead(function)
        return Read(_wrapped(model, x, normalise, partial(_after_level, level=level), lead), function)
    # A softmax that was left out must not round the scores to a tie.
    lead = 4 * _SQUASH_ERROR if set(function.before) & set(SQUASHES) else 0.0
    needs_rows = as_it_is and (output.is_whole or output.shape != (1, prod(output.shape)))
    after = partial(_rows, width=prod(output.shape)) if needs_rows else None
    return Read(_wrapped(model, x, normalise, after, lead), function)


def lead_of(model: nn.Module) -> float:
    """By how much a score must lead, for the final steps that `read` left out to keep it in front."""
    return model.lead if isinstance(model, _Wrapped | _WrappedGraph) else 0.0


def with_lead(model: nn.Module, lead: float) -> nn.Module:
    return _Wrapped(model, None, None, lead) if lead else model


def _level_and_lead(function: Function) -> tuple[float, float]:
    """The score of class 0, with which the one number competes."""
    threshold = 0.5 if function.threshold is None else function.threshold
    if "sigmoid" not in function.before:
        return threshold, 0.0
    below, level, above = (_logit(threshold + error) for error in (-_SQUASH_ERROR, 0, _SQUASH_ERROR))
    return level, max(level - below, above - level)


def _logit(p: float) -> float:
    return log1p((2 * p - 1) / (1 - p))


def _outputs(model: nn.Module, x: Tensor) -> tuple[list[Output], Callable[[Output, bool], nn.Module]]:
    """A model's outputs, and the way to a module that gives only one, or what it is before its final steps."""
    is_changed = isinstance(model, GraphModule) and not is_its_graph(model)
    if isinstance(model, DeclaresOutputs) and not is_changed:
        return model.declared_outputs(), model.part
    with trying(x), Watch(with_versions=True) as watch:
        result = model(x.clone())
    outputs, first_calls = outputs_of(result, watch.calls)

    def part(output: Output, before_steps: bool) -> nn.Module:
        if before_steps:
            return _BeforeCall(model, first_calls[output.key])
        return model if isinstance(result, Tensor) else _Part(model, output.key)

    return outputs, part


def _changes_sign(model: nn.Module, x: Tensor) -> bool:
    """Clearly, at the samples or far from them. A probability never does, nor does its logarithm."""
    noise = torch.randn((12, *x.shape[1:]), generator=torch.Generator().manual_seed(0)).to(x)
    sizes = x.new_tensor([0.3, 3, 100]).repeat(4).view(-1, *[1] * (x.dim() - 1))
    steps = noise * (1 + x[:1].abs()) * sizes
    outputs = first_run(model, torch.cat([x, x[:1] + steps, x[:1] - steps]))
    return bool((outputs < -0.01).any() and (outputs > 0.01).any())


def _normalisation(function: Function, x: Tensor) -> Step | None:
    if function.mean is None and function.std is None:
        return None
    mean = per_input("mean", function.mean or 0, x).to(x.dtype)
    std = per_input("std", function.std or 1, x).to(x.dtype)
    return partial(_normalise, mean=mean, std=std)


def _normalise(x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    return (x - mean) / std


def _rows(outputs: Tensor, width: int) -> Tensor:
    return (outputs if outputs.is_floating_point() else outputs.double()).reshape(-1, width)


def _after_level(outputs: Tensor, level: float) -> Tensor:
    """Each sample's one number as the score of class 1, and `level` as that of class 0."""
    return F.pad(_rows(outputs, 1), (1, 0), value=level)


def _class_numbers(outputs: Tensor) -> Tensor:
    return outputs.reshape(-1).long()


def _wrapped(
    model: nn.Module, x: Tensor, before: Step | None, after: Step | None = None, lead: float = 0.0
) -> nn.Module:
    if not (before or after or lead):
        return model
    if is_its_graph(model):
        return _WrappedGraph(model, x[:1], before, after, lead)
    return _Wrapped(model, before, after, lead)


class _Around(nn.Module):
    unnamed = True  # messages name the user's layers, and not this

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = False


class _Part(_Around):
    def __init__(self, model: nn.Module, key: str | int) -> None:
        super().__init__(model)
        self._key = key

    def forward(self, x: Tensor) -> Tensor:
        return parts(self.model(x))[self._key]


class _BeforeCall(_Around):
    """Runs the whole model as it is, and gives the input of one watched call."""

    def __init__(self, model: nn.Module, number: int) -> None:
        super().__init__(model)
        self._number = number

    def forward(self, x: Tensor) -> Tensor:
        with Watch() as watch:
            self.model(x)
        return watch.calls[self._number].input


class _Wrapped(_Around):
    def __init__(self, model: nn.Module, before: Step | None, after: Step | None, lead: float) -> None:
        super().__init__(model)
        self._before = before
        self._after = after
        self.lead = lead

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.model(self._before(x) if self._before else x)
        return self._after(outputs) if self._after else outputs


class _WrappedGraph(GraphModule):
    """The same without tracing the model again, so that what it was made from stays the judge."""

    def __init__(
        self, model: GraphModule, example: Tensor, before: Step | None, after: Step | None, lead: float
    ) -> None:
        graph = model.graph.to(example.device)
        if before:
            graph = trace(before, example, torch.float64).then(graph)
        if after:
            graph = graph.then(trace(after, model(example), torch.float64))
        super().__init__(graph)
        declare_input_type(self, example.dtype)
        self.training = False
        self._original = model.original
        self._inner = model.identity
        self._before = before
        self._after = after
        self.lead = lead

    def original(self, x: Tensor) -> Tensor:
        outputs = self._original(self._before(x) if self._before else x)
        return self._after(outputs.reshape(len(x), -1)) if self._after else outputs

    @cached_property
    def identity(self) -> Hashable:
        """The steps around a model are told apart by their constants."""
        return self._inner, sha256(*(tensor for _, node in self.graph.steps() for tensor in node.op.tensors().values()))


def declare_input_type(model: nn.Module, dtype: torch.dtype) -> None:
    """For a module of ours, so that `dtype_of` tells in which type it takes its samples."""
    if dtype == torch.float64:
        model.register_buffer("input_type", torch.empty(0))
        model.double()


def for_samples(model: nn.Module, x: Tensor) -> nn.Module:
    """A model's weights declare the type of its inputs. One that has none takes float64 samples as they are."""
    has_weights = any(tensor.is_floating_point() for tensor in (*model.parameters(), *model.buffers()))
    if x.dtype == torch.float64 and not has_weights:
        in_float64 = _Wrapped(model, None, None, 0.0)
        declare_input_type(in_float64, torch.float64)
        with suppress(RuntimeError):  # its constants may be float32
            in_float64(x[:1].to("cpu", copy=True))
            return in_float64
    return model
