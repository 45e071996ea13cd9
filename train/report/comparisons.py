"""Looks at single samples: accuracy by class, and paired comparisons of results on the same samples."""

from collections.abc import Iterator
from typing import NamedTuple

from scipy.special import bdtr

from certlight.train.report.groups import grouped
from certlight.train.report.results import Result
from certlight.train.report.sources import Sources
from certlight.train.report.tables import Cell, Table


class ClassCounts(NamedTuple):
    samples: int
    clean: int
    certified: int


def has_classes(result: Result) -> bool:
    """A validation subset has too few samples of each class."""
    return result.split != "validation" and result.complete and result.labelled and bool(result.headline_radii)


def by_class(result: Result) -> dict[int, ClassCounts]:
    """At the result's largest headline radius."""
    certified = result.certified(result.headline_radii[-1])
    return {
        label: ClassCounts(
            len(records),
            sum(record.prediction == label for record in records),
            sum(record.index in certified for record in records),
        )
        for label, records in sorted(grouped(result.records, lambda record: record.label or 0).items())
    }


def class_table(sources: Sources) -> Table:
    rows: list[tuple[Cell, ...]] = [
        (result.name, result.key, at, result.class_name(label), samples, clean / samples, certified / samples)
        for result in filter(has_classes, sources.results)
        for at in [result.at(result.headline_radii[-1])]
        for label, (samples, clean, certified) in by_class(result).items()
    ]
    header = ("name", "method", "at", "class", "samples", "clean", "certified")
    return Table("classes", "Accuracy by class", "Each share is of the samples of that class.", header, 4, rows)


def mcnemar(only_a: int, only_b: int) -> float:
    """The exact two-sided p-value, if a sample on which two results differ is as likely to favour either."""
    return min(1.0, 2 * float(bdtr(min(only_a, only_b), only_a + only_b, 0.5)))


def pair_table(sources: Sources) -> Table:
    comparable = [result for result in sources.results if result.complete and result.headline_radii]
    tested = [result for result in comparable if result.split != "validation"]
    same = grouped(tested if len(tested) > 1 else comparable, lambda result: (result.sample_key, result.question))
    return Table(
        "pairs",
        "Paired comparisons",
        "Each result is compared with the first one on the same samples and threat, by McNemar's exact test on the "
        "samples that only one of the two certifies. The p-value speaks of these two models, and not of other seeds. "
        "It is not corrected for the number of comparisons. "
        "Smoothing speaks of another classifier than the other methods.",
        ("a", "b", "at", "samples", "certified_a", "certified_b", "only_a", "only_b", "p_value"),
        3,
        [row for first, *others in same.values() for other in others for row in _compared(first, other)],
    )


def _compared(a: Result, b: Result) -> Iterator[tuple[Cell, ...]]:
    for radius in (radius for radius in a.headline_radii if b.speaks_of(radius)):
        ours, theirs = a.certified(radius), b.certified(radius)
        only_a, only_b = len(ours - theirs), len(theirs - ours)
        shares = len(ours) / a.samples, len(theirs) / b.samples
        yield a.label, b.label, a.at(radius), a.samples, *shares, only_a, only_b, mcnemar(only_a, only_b)
