"""`verify` and `bounds`: any region and any specification, from Python."""

import os
from collections.abc import Iterator
from contextlib import closing
from math import inf
from time import monotonic
from typing import Any, Literal

import torch
from torch import Tensor, nn

from certlight.certify.bounds.crown import Crown
from certlight.certify.bounds.rounding import rounded_bounds
from certlight.certify.certifier import in_order, while_evaluating
from certlight.certify.errors import InputError
from certlight.certify.graph.modules import device_of, evaluating, provable
from certlight.certify.graph.values import Interval
from certlight.certify.methods.exact import SearchSettings
from certlight.certify.regions.base import Region
from certlight.certify.regions.box import Box
from certlight.certify.results.records import Record
from certlight.certify.search.cascade import Cascade
from certlight.certify.search.problem import Network, Question
from certlight.certify.settings import Arithmetic, check_choice
from certlight.certify.solvers.pool import Pool, fair_share
from certlight.certify.specs.base import Specification
from certlight.certify.wrappers import prepared

BoundMethod = Literal["ibp", "crown", "alpha_crown"]


def verify(
    model: nn.Module,
    region: Region,
    specification: Specification,
    *,
    progress: bool = False,
    proofs: str | os.PathLike[str] | None = None,
    **options: Any,
) -> list[Record]:
    """Proves or refutes, for each sample, that `specification` holds everywhere in `region`.

    The verdict is `certified`, `falsified` or `unknown`, with the guarantee and the assumptions of `Verifier`.

    Args:
        model: It takes the region's inputs as they are.
        region: A `Box`, a `Ball`, a `Lighting`, a `Geometry` or a `Patch`.
        specification: A `Label` or a `Within`.
        progress: Whether to show a bar on standard error.
        proofs: A result folder to write, with all that `check` needs.
        options: Those of `SearchSettings`, such as `method`, `arithmetic` and `timeout`.
    """
    settings = SearchSettings(**options)
    if not isinstance(region, Region) or not isinstance(specification, Specification):
        raise InputError(
            "verify takes a model, a region such as Box(lower, upper), and then Label(y) or Within(low, high)"
        )
    if len(region) != len(specification):
        raise InputError(f"the region has {len(region)} samples, but the specification has {len(specification)}")
    if not len(region):
        return []
    model = provable(model)
    records = while_evaluating(model, _records(model, region, specification, settings, proofs is not None))
    if proofs is not None:
        records = _kept(proofs, model, region, specification, settings, records)
    return in_order(records, len(region), settings.method if progress else None)


def _kept(
    folder: Any,
    model: nn.Module,
    region: Region,
    specification: Specification,
    search: SearchSettings,
    records: Iterator[Record],
) -> Iterator[Record]:
    from certlight.certify.evidence import Call, into_folder

    described = {"arithmetic": search.arithmetic} | region.described() | specification.described()
    arrays = {name: value for name, value in described.items() if isinstance(value, Tensor)}
    settings, x = {name: value for name, value in described.items() if name not in arrays}, arrays.pop("x")
    labels, facts = specification.labels, {"norm": settings.get("norm", "inf")}
    call = Call(search.method, settings, facts, model, x, labels, range(len(x)), arrays, labels is not None)
    return into_folder(folder, call, records)


def _records(
    model: nn.Module, region: Region, specification: Specification, settings: SearchSettings, proofs: bool
) -> Iterator[Record]:
    started, device, labels = monotonic(), device_of(model), specification.labels
    network = _network(model, region, classifies=labels is not None)
    deadline, timeout = started + (settings.budget or inf), settings.timeout - (monotonic() - started) / len(region)

    def question(keys: Tensor) -> Question:
        clauses = specification.take(keys).to(device).clauses(network.graph.outputs)
        limit = clauses.constants.new_full((len(keys),), timeout)
        return Question(keys.to(device), region.take(keys).to(device), clauses, limit)

    questions = map(question, torch.arange(len(region)).split(network.batch_size(device)))
    with closing(Pool(settings.workers or fair_share())) as pool:
        for finding in Cascade(network, settings, lambda: pool, deadline, proofs).run(questions):
            label = None if labels is None else int(labels[finding.key])
            yield finding.record(finding.key, label, label if finding.verdict == "certified" else None)


def _network(model: nn.Module, region: Region, classifies: bool) -> Network:
    first = region.take(slice(2)).to(device_of(model))
    example = first.inputs(first.centre).float()
    return Network.of(prepared(model, example, classifies=classifies), example)


def bounds(
    model: nn.Module, lower: Any, upper: Any, method: BoundMethod = "crown", *, arithmetic: Arithmetic = "float32"
) -> tuple[Tensor, Tensor]:
    """Bounds from below and above on every output of `model`, for each box from `lower` to `upper`.

    They hold in the chosen `arithmetic`, under the assumptions of `Verifier`. They are float64, of shape (boxes,
    outputs), infinite where nothing is known, and carry no gradient: to train on bounds, use a loss such as `IBP`.

    Args:
        model: It takes the boxes' inputs as they are.
        lower: A batch of inputs.
        upper: Of the same shape.
        method: Intervals, linear bounds, or linear bounds with optimised slopes. Each is tighter and slower.
        arithmetic: `float32` covers every float32 run, with its sums in any order; `real` the network in real numbers.
    """
    check_choice("method", method, BoundMethod)
    check_choice("arithmetic", arithmetic, Arithmetic)
    boxes, model = Box(lower, upper), provable(model)
    if not len(boxes):
        raise InputError("lower and upper hold no box")
    with evaluating(model):
        network, device = _network(model, boxes, classifies=False), device_of(model)
        batches = torch.arange(len(boxes)).split(network.batch_size(device))
        lows, highs = zip(
            *(_bounds(network, boxes.take(keys).to(device), method, arithmetic) for keys in batches), strict=True
        )
    return torch.cat(lows), torch.cat(highs)


def _bounds(network: Network, boxes: Region, method: BoundMethod, arithmetic: Arithmetic) -> Interval:
    graph = network.graph
    intervals, rounding = rounded_bounds(graph, boxes.box, arithmetic)
    if method != "ibp":
        crown, tuned = Crown(graph, intervals, rounding=rounding), method == "alpha_crown"
        crown.tighten()
        if tuned:
            crown.tighten(steps=10)
        crown.tighten_node(graph.last, steps=20 * tuned)
    (low, high), unknown = intervals[-1], rounding.overflows()[:, None]
    return Interval(low.masked_fill(unknown | low.isnan(), -inf), high.masked_fill(unknown | high.isnan(), inf))
