"""From what `verify`, `minimize` and `bounds` are given, to a network and the arithmetic that covers it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from certlight.certify import levels
from certlight.certify.claim import Claim, Function
from certlight.certify.errors import InputError, UnsupportedError
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.modules import Opaque, device_of, dtype_of, evaluating, provable
from certlight.certify.graph.tracer import Refusal
from certlight.certify.graph.twins import with_twins
from certlight.certify.limits import check_comparisons
from certlight.certify.methods.exact import SearchSettings
from certlight.certify.network import Host, Network
from certlight.certify.properties.functions import Closure, Property, UserFunction, described
from certlight.certify.properties.pairs import TwoRuns
from certlight.certify.regions.base import Region
from certlight.certify.settings import Arithmetic, AskedArithmetic, Settings
from certlight.certify.specs.base import Specification
from certlight.certify.specs.holds import Holds
from certlight.certify.wrappers import lead_of, read, with_lead


class Lowered(NamedTuple):
    """The parts of a claim that the model decides."""

    network: Network
    function: Function
    arithmetic: Arithmetic


class Asked(NamedTuple):
    """A question as the search takes it. `model` is the one that a result folder names."""

    model: nn.Module
    lowered: Lowered
    region: Region
    specification: Specification


def search_settings(caller: str, options: dict[str, Any]) -> SearchSettings:
    known = [each.name for each in fields(SearchSettings)]
    if unknown := options.keys() - set(known):
        raise InputError(f"{caller} has no option {min(unknown)}; it takes {', '.join(known)}")
    return SearchSettings(**options)


def lowered_values(
    model: nn.Module | UserFunction,
    region: Region,
    output: str | int | None,
    arithmetic: AskedArithmetic,
    compares: bool = True,
) -> Lowered:
    reading = Settings(output=output).settings()
    lowered = _lower(_as_module(model, region), region, reading, arithmetic, classifies=False, compares=compares)
    _check_takes_pixels(lowered.network.model, region)
    return lowered


def about_outputs(
    model: nn.Module | UserFunction,
    region: Region,
    specification: Specification,
    reading: dict[str, Any],
    arithmetic: AskedArithmetic,
) -> Asked:
    if len(region) != len(specification.spread(len(region), 1)):
        raise InputError(f"the region has {len(region)} samples, but the specification has {len(specification)}")
    module = _as_module(model, region)
    classifies = specification.labels is not None
    lowered = _lower(module, region, reading, arithmetic, classifies, compares=classifies)
    _check_takes_pixels(lowered.network.model, region, specification.labels)
    return Asked(module, lowered, region, specification.spread(len(region), lowered.network.graph.outputs))


def about_a_property(function: UserFunction, region: Region, arithmetic: AskedArithmetic) -> Asked:
    asked = _property(function, region, {"property": described(function)}, 0.0, arithmetic)
    _check_takes_pixels(asked.model, region)
    return asked


def about_two_runs(
    model: nn.Module | UserFunction,
    region: Region,
    runs: TwoRuns,
    reading: dict[str, Any],
    arithmetic: AskedArithmetic,
    columns: Sequence[str] | None = None,
    where: str | None = None,
) -> Asked:
    """The claim names the inputs by their `columns`, and describes the region by `where`, if there are such words."""
    if runs.only_real and arithmetic not in ("auto", "real"):
        raise InputError(f"rounding can break {type(runs).__name__} in any model, so it takes only the arithmetic real")
    reader = _Reader(region, Function.of(reading), columns)
    function, doubled, words = runs.posed(_as_module(model, region), region, reader)
    about = {"property": f"{words}, {where or _in_words(region)}", "two_runs": list(runs.inputs)}
    lead, arithmetic = (0.0, "real") if runs.only_real else (reader.lead, arithmetic)
    asked = _property(function, doubled, about, lead, arithmetic)
    return asked._replace(lowered=asked.lowered._replace(function=reader.functions[0]))


def _in_words(region: Region) -> str:
    from certlight.certify.evidence import extent_of  # which brings the checker and the result folder with it

    settings = region.described()
    arrays = {name: value for name, value in settings.items() if isinstance(value, Tensor) and name != "x"}
    entry = {"settings": {name: value for name, value in settings.items() if not isinstance(value, Tensor)}}
    changes = Claim.of("exact", entry | {"extent": {name: extent_of(each) for name, each in arrays.items()}}).region
    return changes.sentences(None)


@dataclass
class _Reader:
    region: Region
    function: Function
    columns: Sequence[str] | None
    lead: float = 0.0  # the largest that any of its models needs
    functions: list[Function] = field(default_factory=list)  # how each was read

    def read(self, model: nn.Module, classifies: bool) -> nn.Module:
        model = _as_module(model, self.region)
        with evaluating(model):
            model, function = read(model, _example(model, self.region), self.function, classifies=classifies)
        for part in model.modules():
            if isinstance(part, Opaque):
                raise UnsupportedError(part.refusal)
        _check_takes_pixels(model, self.region)
        self.functions.append(function)
        self.lead = max(self.lead, lead_of(model))
        return model

    def name(self, place: int) -> str:
        return self.columns[place] if self.columns else f"input {place}"

    def lower(self, model: nn.Module) -> Graph:
        with evaluating(model):
            return Network.of(model, _example(model, self.region)).graph


def _property(
    function: UserFunction, region: Region, about: dict[str, Any], lead: float, arithmetic: AskedArithmetic
) -> Asked:
    module = Property(function, _first_input(region))
    host = Host.of(module)
    with evaluating(module):
        example = _example(module, region)
        clauses = module.clauses(torch.cat([example, _corners(region).to(example)]))
        try:
            network = _network(with_lead(module, lead), example, region, compares=False)
        except Refusal as refusal:  # whose advice to use smoothing is for classifiers
            where = " for a value or its derivative" if module.takes_derivatives else ""
            raise UnsupportedError(
                f"{refusal.place} uses {refusal.what}{where}, which the bounds do not support"
            ) from None
    check_comparisons(network.graph.outputs)
    lowered = Lowered(network, Function(reading="values"), network.arithmetic(arithmetic, host))
    return Asked(module, lowered, region, Holds(clauses, about, len(region)))


def _lower(
    model: nn.Module,
    region: Region,
    reading: dict[str, Any],
    arithmetic: AskedArithmetic,
    classifies: bool,
    compares: bool = True,
) -> Lowered:
    host = Host.of(model)
    model = provable(model)
    with evaluating(model):
        example = _example(model, region)
        model, function = read(model, example, Function.of(reading), classifies=classifies)
        network = _network(model, example, region, compares)
    return Lowered(network, function, network.arithmetic(arithmetic, host))


def _network(model: nn.Module, example: Tensor, region: Region, compares: bool = True) -> Network:
    network = Network.of(model, example, compares=compares)
    return network._replace(graph=with_twins(network.graph)) if region.fills_box else network


def _check_takes_pixels(model: nn.Module, region: Region, labels: Tensor | None = None) -> None:
    if region.of_uint8:
        example = _example(model, region)
        levels.check_takes_pixels(model, example, lambda rows: region.inputs(region.centre)[rows].to(example), labels)


def _as_module(model: nn.Module | UserFunction, region: Region) -> nn.Module:
    return model if isinstance(model, nn.Module) else Closure(model, _first_input(region))


def _first_input(region: Region) -> Tensor:
    first = region.take(slice(1))
    return first.inputs(first.centre)


def _example(model: nn.Module, region: Region) -> Tensor:
    first = region.take(slice(2)).to(device_of(model))
    return first.inputs(first.centre).to(dtype_of(model))


def _corners(region: Region) -> Tensor:
    """Two inputs of the first sample's set that lie far apart."""
    first = region.take(slice(1))
    return torch.cat([first.inputs(first.project(end)) for end in first.box])
