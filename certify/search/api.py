"""`verify`: any region and any specification, from Python."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from certlight.certify.certifier import Run, in_order, while_evaluating
from certlight.certify.errors import InputError
from certlight.certify.methods.exact import SearchSettings
from certlight.certify.properties.functions import UserFunction
from certlight.certify.properties.pairs import TwoRuns
from certlight.certify.regions.base import Region
from certlight.certify.regions.tokens import FromPlaces, Tokens
from certlight.certify.results.records import Record
from certlight.certify.search.asking import Asked, about_a_property, about_outputs, about_two_runs, search_settings
from certlight.certify.search.driver import Driver
from certlight.certify.settings import Settings
from certlight.certify.specs.base import Specification

if TYPE_CHECKING:
    from certlight.certify.evidence import Call


def verify(
    model: nn.Module | UserFunction,
    region: Region | Tokens,
    specification: Specification | TwoRuns | None = None,
    *,
    output: str | int | None = None,
    threshold: float | None = None,
    progress: bool = False,
    proofs: str | os.PathLike[str] | None = None,
    **options: Any,
) -> list[Record]:
    """Proves or refutes, for each sample, that `specification` holds everywhere in `region`.

    The verdict is `certified`, `falsified` or `unknown`, with the guarantee and the assumptions of `Verifier`.

    Args:
        model: A model or a torch function, which takes the region's inputs as they are.
        region: A `Box`, a `Ball`, a `Lighting`, a `Geometry`, a `Patch` or `Tokens`.
        specification: A `Label`, a `Within`, a `SameAs`, a `Monotone` or an `Unaffected`. With none, `model` is a
            property: it returns booleans, and all of them must be true.
        output: The name or the position of the output that is meant, for a model that has several.
        threshold: For a class from a model that gives one number: it means class 1 above this.
        progress: Whether to show a bar on standard error.
        proofs: A result folder to write, with all that `check` needs.
        options: Those of `SearchSettings`, such as `method`, `arithmetic` and `timeout`.
    """
    settings = search_settings("verify", options)
    tokens = None
    if isinstance(region, Tokens):
        if not isinstance(model, nn.Module) or not isinstance(specification, Specification):
            raise InputError("with Tokens, verify takes a torch.nn.Module, and Label(y) or Within(low, high)")
        tokens = region
        model = FromPlaces(model, tokens.lists)
        region = tokens.box
    if not isinstance(region, Region) or not isinstance(specification, Specification | TwoRuns | None):
        raise InputError(
            "verify takes a model, a region such as Box(lower, upper), and then Label(y) or Within(low, high)"
        )
    if not len(region) and not (isinstance(specification, Specification) and len(specification)):
        return []
    started = monotonic()
    reading = Settings(output=output, threshold=threshold).settings()
    if isinstance(specification, Specification):
        asked = about_outputs(model, region, specification, reading, settings.arithmetic)
    elif specification:
        asked = about_two_runs(model, region, specification, reading, settings.arithmetic)
    elif output is not None or threshold is not None:
        raise InputError("a property chooses its outputs itself, so it takes no output and no threshold")
    else:
        asked = about_a_property(model, region, settings.arithmetic)
    run = Run(proofs=proofs is not None, setup=monotonic() - started)
    records = records_of(asked, settings, run, range(len(region)))
    if proofs is not None:
        from certlight.certify.evidence import graph_file, into_folder

        call = call_of(asked, reading, settings.method)
        if tokens:
            call.entry["settings"]["tokens"] = tokens.lists
        records = into_folder(proofs, call, graph_file(asked.lowered.network), records)
    if tokens:
        records = (_with_ids(record, tokens) for record in records)
    return in_order(records, len(region), settings.method if progress else None)


def _with_ids(record: Record, tokens: Tokens) -> Record:
    found = record.counterexample
    return record if found is None else replace(record, counterexample=tokens.ids_at(found))


def records_of(asked: Asked, settings: SearchSettings, run: Run, rows: Sequence[int]) -> Iterator[Record]:
    """For these rows of the region, as they come. A record's index is its row."""
    return while_evaluating(asked.lowered.network.model, _records(asked, settings, run, rows))


def _records(asked: Asked, settings: SearchSettings, run: Run, rows: Sequence[int]) -> Iterator[Record]:
    _, lowered, region, specification = asked
    labels = specification.labels
    seconds = dict.fromkeys(rows, settings.timeout - run.setup / len(region))
    with Driver(lowered.network, lowered.arithmetic, settings, run) as driver:
        driver.expect(len(rows))
        for finding in driver.findings(driver.questions(seconds, region.take, specification)):
            label = None if labels is None else int(labels[finding.key])
            yield finding.record(finding.key, label, label if finding.verdict == "certified" else None)


def call_of(asked: Asked, reading: dict[str, Any], method: str) -> "Call":
    """As a result folder stores it."""
    from certlight.certify.evidence import Call  # with the checker and the result folder, it takes a while

    model, lowered, region, specification = asked
    described: dict[str, Any] = reading | {"arithmetic": lowered.arithmetic}
    described |= region.described() | specification.described()
    x = described.pop("x")
    arrays = {name: described.pop(name) for name, value in list(described.items()) if isinstance(value, Tensor)}
    entry = {"settings": described, "function": lowered.function.recorded(), "norm": described.get("norm", "inf")}
    return Call(method, entry, model, x, specification.labels, range(len(x)), arrays)
