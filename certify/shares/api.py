"""`everywhere`: on how much of a whole domain a property holds."""

from dataclasses import dataclass
from fractions import Fraction
from math import floor
from time import monotonic

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from torch import nn

from certlight.certify.errors import InputError
from certlight.certify.graph.modules import evaluating
from certlight.certify.methods.exact import SearchSettings
from certlight.certify.properties.functions import UserFunction
from certlight.certify.properties.pairs import TwoRuns
from certlight.certify.regions.box import Box
from certlight.certify.search.asking import Asked, about_a_property, about_two_runs
from certlight.certify.settings import AskedArithmetic, Settings
from certlight.certify.shares.counting import Count


@dataclass(frozen=True)
class Shares:
    """Exact fractions of a domain, which add up to 1.

    Attributes:
        proved: The property holds at every point of this share.
        refuted: It fails at every point of this one.
        open: Nothing is claimed of the rest.
        points: How many points the domain has, or None if the shares are of its volume.
        claim: The property, the domain, the measure and the arithmetic, in words.
        counterexamples: Up to ten inputs on which the model itself breaks the property, as `verify` gives them.
        seconds: The time that it took.
    """

    proved: Fraction
    refuted: Fraction
    open: Fraction
    points: int | None
    claim: str
    counterexamples: list[np.ndarray]
    seconds: float

    def __str__(self) -> str:
        return _percentages(self)


def everywhere(
    model: nn.Module | UserFunction,
    domain: Box,
    specification: TwoRuns | None = None,
    *,
    output: str | int | None = None,
    threshold: float | None = None,
    arithmetic: AskedArithmetic = "auto",
    timeout: float = 60.0,
    seed: int = 0,
    progress: bool = False,
) -> Shares:
    """Finds the shares of a domain on which a property is proved, refuted and open.

    Whole inputs are counted, and the others are measured by length. `Unaffected` and `Monotone` measure only the inputs
    that they do not name: a point of those is proved if no values of the named ones break the property.

    Args:
        model: A model or a torch function, which takes the domain's inputs as they are.
        domain: A `Box` of one sample.
        specification: An `Unaffected`, a `Monotone` or a `SameAs`. With none, `model` is a property: it returns
            booleans, and all of them must be true.
        output: The name or the position of the output that is meant, for a model that has several.
        threshold: For a class from a model that gives one number: it means class 1 above this.
        arithmetic: What the shares cover, as in `verify`.
        timeout: Seconds, after which the rest is left open.
        seed: For the points that are tried as counterexamples.
        progress: Whether to show a bar on standard error.
    """
    started = monotonic()
    settings = SearchSettings(arithmetic=arithmetic, timeout=timeout, seed=seed)
    if not isinstance(domain, Box) or len(domain) != 1 or not isinstance(specification, TwoRuns | None):
        raise InputError("everywhere takes a model, a Box of one sample, and then Unaffected, Monotone or SameAs")
    if specification:
        reading = Settings(output=output, threshold=threshold).settings()
        asked = about_two_runs(model, domain, specification, reading, arithmetic, where=_at(specification))
    elif output is not None or threshold is not None:
        raise InputError("a property chooses its outputs itself, so it takes no output and no threshold")
    else:
        asked = about_a_property(model, domain, arithmetic)
    return shares_of(asked, specification, settings, started, progress)


def _at(runs: TwoRuns) -> str:
    return "for any such values in the box, and otherwise at the point" if runs.inputs else "at the point"


def shares_of(asked: Asked, runs: TwoRuns | None, settings: SearchSettings, started: float, progress: bool) -> Shares:
    """The time limit runs from `started`, on the monotonic clock."""
    columns = BarColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    console = Console(stderr=True)
    bar = Progress(*columns, console=console, transient=True, disable=not (progress and console.is_terminal))
    with evaluating(asked.lowered.network.model), bar:
        task = bar.add_task("", total=1)
        count = Count(asked, runs, settings.seed)
        for _ in count.rounds(started + settings.timeout):
            bar.update(task, completed=float(1 - count.open), description=_percentages(count))
    points = None if count.lattice.has_volume else count.lattice.size
    found = [x.cpu().numpy() for x in count.counterexamples.values()]
    claim = _claim(asked, bool(runs), points)
    return Shares(count.proved, count.refuted, count.open, points, claim, found, monotonic() - started)


def _claim(asked: Asked, is_two_runs: bool, points: int | None) -> str:
    words = asked.specification.described()["property"]
    measure = f"They count each of its {points:,} points alike" if points else "They are of its volume"
    if not points and asked.region.whole:
        measure += ", in which each whole number and each category counts alike"
    sentences = [
        f"Proved means that {words}." if is_two_runs else f"Proved means that this is true: {words}.",
        "Refuted means that this is proved to be false.",
        f"The shares are of the domain, and not of any data. {measure}.",
        *asked.lowered.function.words(None),
        f"This holds in {asked.lowered.arithmetic} arithmetic.",
    ]
    return " ".join(sentences)


def _percentages(shares: Shares | Count) -> str:
    """What is settled is rounded down, so the open share is rounded up."""
    proved, refuted = (floor(10_000 * share) for share in (shares.proved, shares.refuted))
    return f"proved {proved / 100:.2f}%, refuted {refuted / 100:.2f}%, open {(10_000 - proved - refuted) / 100:.2f}%"
