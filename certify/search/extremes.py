"""`minimize` and `bounds`: how low and how high a function's outputs can go."""

import os
from dataclasses import dataclass, replace
from math import inf
from time import monotonic
from typing import Any, Literal

import torch
from torch import Tensor, nn

from certlight.certify.bounds.crown import Crown
from certlight.certify.bounds.intervals import interval_bounds
from certlight.certify.bounds.rounding import rounded_bounds
from certlight.certify.certifier import Run
from certlight.certify.claim import Function
from certlight.certify.errors import InputError
from certlight.certify.graph.modules import device_of, dtype_of, eval_mode, evaluating, replay
from certlight.certify.graph.passes import folded
from certlight.certify.graph.tracer import trace
from certlight.certify.graph.values import Interval
from certlight.certify.methods.exact import SearchSettings
from certlight.certify.network import Network
from certlight.certify.properties.functions import Closure, UserFunction
from certlight.certify.regions.base import Region
from certlight.certify.regions.box import Box
from certlight.certify.results.records import Record
from certlight.certify.search.api import verify
from certlight.certify.search.asking import Lowered, lowered_values, search_settings
from certlight.certify.search.driver import Driver
from certlight.certify.search.findings import Finding
from certlight.certify.settings import Arithmetic, AskedArithmetic, Settings, check_choice
from certlight.certify.specs.base import Clauses, Specification
from certlight.certify.specs.within import Within
from certlight.certify.wrappers import read

BoundMethod = Literal["ibp", "crown", "alpha_crown", "exact"]


@dataclass(frozen=True)
class Minimum:
    """The least value of a function on one sample's region lies between `lower` and `upper`.

    Attributes:
        lower: A proved bound; −∞ if nothing is known.
        upper: The function's value at `point`, in real numbers.
        point: An input of the region.
        reason: Why the two are further apart than was asked, such as `timeout`; or None.
        seconds: The time that the search took.
    """

    lower: float
    upper: float
    point: Tensor
    reason: str | None
    seconds: float


class _Least(Specification):
    """Each sample asks for the least of its one row times the outputs. No value counts as a counterexample."""

    def __init__(self, rows: Tensor, gap: float) -> None:
        self._rows = rows.double()
        self._gap = gap

    def __len__(self) -> int:
        return len(self._rows)

    def clauses(self, outputs: int) -> Clauses:
        rows = self._rows[:, None, None]
        return Clauses(rows, torch.zeros_like(rows[..., 0]), needed=-inf, gap=self._gap)


def minimize(
    cost: nn.Module | UserFunction,
    region: Region,
    *,
    gap: float = 1e-4,
    output: str | int | None = None,
    proofs: str | os.PathLike[str] | None = None,
    **options: Any,
) -> list[Minimum]:
    """Finds, for each sample, the least value of `cost` on `region`: a proved bound, and a point that comes near it.

    If time runs out, it gives the best of both that it has. For a maximum, negate the cost.

    Args:
        cost: A model or a torch function that gives one number for each input.
        region: A `Box`, a `Ball` or a `Lighting`.
        gap: The search ends once the bound is so close to the value at the point. In `float32` and `tf32`, it also
            leaves room for what rounding can take from the bound.
        output: The name or the position of the output that is meant, for a model that has several.
        proofs: A result folder to write, in which `check` confirms each `lower`. That takes a second search.
        options: Those of `SearchSettings`, such as `timeout`. Here `arithmetic` is `real` by default.
    """
    options = {"arithmetic": "real"} | options
    settings = search_settings("minimize", options)
    if not isinstance(region, Region) or region.in_cells:
        raise InputError("minimize takes a function, and then a Box, a Ball or a Lighting")
    _check_gap(gap)
    if not len(region):
        return []
    started = monotonic()
    lowered = lowered_values(cost, region, output, settings.arithmetic)
    if (outputs := lowered.network.graph.outputs) != 1:
        raise InputError(f"the cost gives {outputs} numbers for each input; wrap it in a function that gives one")
    samples = torch.arange(len(region))
    findings = _least(lowered, region, samples, _Least(torch.ones(len(region), 1), gap), settings, started)
    minima = [_minimum(each, region.take(samples[each.key, None])) for each in findings]
    if lowered.network.graph.jumps:  # right at a jump, the graph may take the other side
        minima = [_replayed(each, lowered.network.model, gap) for each in minima]
    if proofs is None:
        return minima
    # A proof needs some room under the bound. The search has aimed at half of the gap, so mostly there is some.
    minima = [replace(each, lower=min(each.lower - gap / 16, each.upper - gap * 0.99)) for each in minima]
    low = torch.tensor([[each.lower] for each in minima], dtype=torch.float64)
    records = verify(cost, region, Within(low, torch.full_like(low, inf)), output=output, proofs=proofs, **options)
    return [_after_proof(*pair) for pair in zip(minima, records, strict=True)]


def _replayed(minimum: Minimum, model: nn.Module, gap: float) -> Minimum:
    with evaluating(model):
        value = float(replay(model, minimum.point[None].to(device_of(model))))
    reason = minimum.reason or ("the point lies at a jump" if value > minimum.upper + gap else None)
    return replace(minimum, upper=max(value, minimum.upper), reason=reason)


def _after_proof(minimum: Minimum, record: Record) -> Minimum:
    reason = minimum.reason if record.verdict == "certified" else f"the folder has no proof: {record.reason}"
    return replace(minimum, reason=reason, seconds=minimum.seconds + record.seconds)


def _check_gap(gap: float) -> None:
    if not 0 < gap < inf:
        raise InputError(f"gap must be a positive number, not {gap}")


def _least(
    lowered: Lowered, region: Region, samples: Tensor, rows: _Least, settings: SearchSettings, started: float
) -> list[Finding]:
    """One for each of the `rows`, in their order. Each is about the region of its entry in `samples`."""
    run = Run(setup=monotonic() - started)
    seconds = dict.fromkeys(range(len(rows)), settings.timeout - run.setup / len(rows))
    with evaluating(lowered.network.model), Driver(lowered.network, lowered.arithmetic, settings, run) as driver:
        driver.expect(len(rows))
        questions = driver.questions(seconds, lambda keys: region.take(samples[keys]), rows)
        return sorted(driver.findings(questions, minimise=True), key=lambda finding: finding.key)


def _minimum(finding: Finding, region: Region) -> Minimum:
    point = region.centre if finding.best_point is None else finding.best_point[None].to(region.centre)
    lower = -inf if finding.lower is None else finding.lower
    upper = inf if finding.upper is None else finding.upper
    return Minimum(lower, upper, region.inputs(point)[0], finding.reason, finding.seconds)


def bounds(
    model: nn.Module | UserFunction,
    lower: Any,
    upper: Any,
    method: BoundMethod = "crown",
    *,
    arithmetic: AskedArithmetic = "auto",
    output: str | int | None = None,
    gap: float = 1e-4,
    timeout: float = SearchSettings.timeout,
    differentiable: bool = False,
) -> tuple[Tensor, Tensor]:
    """Bounds from below and above on every output of `model`, for each box from `lower` to `upper`.

    They hold in the chosen `arithmetic`, under the assumptions of `Verifier`. They are float64, of shape (boxes,
    outputs), infinite where nothing is known, and carry no gradient unless they are `differentiable`.

    Args:
        model: A model or a torch function, which takes the boxes' inputs as they are.
        lower: A batch of inputs.
        upper: Of the same shape.
        method: Intervals, linear bounds, linear bounds with optimised slopes, or a search for the true extremes. Each
            is tighter and slower.
        arithmetic: `float32` covers every float32 run, with its sums in any order; `tf32` also TF32; `real` only the
            network in real numbers. `auto` is `tf32` where the device and torch's flags allow that, and else `float32`.
        output: The name or the position of the output that is meant, for a model that has several.
        gap: For `exact`, how close to the true extreme a bound must come, as for `minimize`.
        timeout: For `exact`, the seconds for each end of each output. A bound that runs out of them still holds.
        differentiable: For training, with `ibp` or `crown`: float32 bounds with gradients for the weights and for the
            boxes' ends. They ignore all rounding, their own too, and so are no certificate.
    """
    check_choice("method", method, BoundMethod)
    check_choice("arithmetic", arithmetic, AskedArithmetic)
    boxes = Box(lower, upper)
    if not len(boxes):
        raise InputError("lower and upper hold no box")
    _check_gap(gap)
    if differentiable:
        if method not in ("ibp", "crown") or arithmetic != "auto":
            raise InputError("differentiable bounds take the method ibp or crown, and cover no arithmetic")
        given = Interval(_with_gradient(lower, boxes.lower), _with_gradient(upper, boxes.upper))
        return _differentiable(model, boxes, given, method, output)
    started = monotonic()
    lowered = lowered_values(model, boxes, output, arithmetic, compares=method == "exact")
    network = lowered.network
    device = device_of(network.model)
    if method == "exact":
        eye = torch.eye(network.graph.outputs)
        ends = _Least(torch.cat([eye, -eye]).repeat(len(boxes), 1), gap)
        samples = torch.arange(len(boxes)).repeat_interleave(2 * len(eye))
        findings = _least(lowered, boxes, samples, ends, SearchSettings(timeout=timeout), started)
        least = torch.tensor([-inf if each.lower is None else each.lower for each in findings], dtype=torch.float64)
        low, negated = least.to(device).view(len(boxes), 2, -1).unbind(1)
        return low, -negated
    with evaluating(network.model):
        batches = torch.arange(len(boxes)).split(network.batch_size(device))
        found = [_bounds(network, boxes.take(keys).to(device), method, lowered.arithmetic) for keys in batches]
    return torch.cat([each.lower for each in found]), torch.cat([each.upper for each in found])


def _with_gradient(given: Any, copy: Tensor) -> Tensor:
    """A `Box` holds a copy of each end, which has lost its gradient."""
    return given if isinstance(given, Tensor) and given.requires_grad else copy


def _differentiable(
    model: nn.Module | UserFunction, boxes: Box, ends: Interval, method: BoundMethod, output: str | int | None
) -> Interval:
    module = model if isinstance(model, nn.Module) else Closure(model, boxes.centre[:1])
    example = boxes.centre[:1].to(device_of(module), dtype_of(module))
    with evaluating(module):
        module, _ = read(module, example, Function.of(Settings(output=output).settings()), classifies=False)
    with eval_mode(module):
        graph = folded(trace(module, example, torch.float32))
    intervals = interval_bounds(graph, ends.to(torch.float32).to(example.device))
    if method == "crown":
        crown = Crown(graph, intervals)
        crown.tighten()
        crown.tighten_node(graph.last, steps=0)
    return intervals[-1]


def _bounds(network: Network, boxes: Region, method: BoundMethod, arithmetic: Arithmetic) -> Interval:
    network.compare_in(boxes)
    graph = network.graph
    intervals, rounding = rounded_bounds(graph, boxes.box, arithmetic)
    if method != "ibp":
        crown = Crown(graph, intervals, rounding=rounding)
        crown.tighten()
        if method == "alpha_crown":
            crown.tighten(steps=10)
        crown.tighten_node(graph.last, steps=20 if method == "alpha_crown" else 0)
    low, high = intervals[-1]
    unknown = rounding.overflows()[:, None]
    return Interval(low.masked_fill(unknown | low.isnan(), -inf), high.masked_fill(unknown | high.isnan(), inf))
