"""The answer: results in tables of their kind, with a row for each group of runs that differ only in seed."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from certlight.certify.results.metrics import is_ball, totals
from certlight.certify.results.summary import describe, grounds
from certlight.train.report.naming import OFF, Flat, differing_keys, flat
from certlight.train.report.results import NO_LABELS, Result
from certlight.train.report.sources import Sources
from certlight.train.report.tables import Cell, Spread, Table

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

MEAN_RADIUS = "mean radius"
_SAMPLE_SET = "sample hash"


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def measures(result: Result, radii: Iterable[float | None]) -> dict[str, float]:
    """A result's headline figures, by their columns. Shares are of all the samples that were asked for."""
    records, samples = result.records, result.samples
    counts = totals(result.method, result.entry, records)
    found = {"clean": counts["correct"] / samples} if result.labelled else {}
    found |= {
        result.column(radius): len(result.certified(radius)) / samples for radius in filter(result.speaks_of, radii)
    }
    if result.kind.staged and counts["by_radius"] and "mean_radius" not in counts:
        found["unknown"] = (counts["by_radius"][-1]["unknown"] + samples - len(records)) / samples
    if not result.kind.proves:
        found["abstained"] = counts["verdicts"].get("abstained", 0) / samples
    if unproved := sum(record.caveat is not None for record in records):
        found["unproved"] = unproved / samples
    if "mean_radius" in counts and result.complete and not result.entry.get("radii"):
        found[MEAN_RADIUS] = counts["mean_radius"]
    return found


@dataclass(eq=False)
class Row:
    """The results of one group under the same conditions.

    Attributes:
        conditions: Those that tell it from other rows of its table.
        radii: Those of the table's columns.
    """

    results: list[Result]
    conditions: Flat
    radii: list[float | None]

    @property
    def first(self) -> Result:
        return self.results[0]

    @property
    def label(self) -> str:
        return ", ".join([self.first.origin.group, *(f"{key}={value}" for key, value in self.conditions.items())])

    @property
    def models(self) -> list[list[Result]]:
        """Each model's results. It has several if they were made for other radii."""
        return list(grouped(self.results, lambda result: result.origin.model).values())

    @cached_property
    def figures(self) -> dict[str, Spread]:
        models = [
            {name: value for result in each for name, value in measures(result, self.radii).items()}
            for each in self.models
        ]
        if any("unproved" in each for each in models):
            models = [{"unproved": 0.0} | each for each in models]
        names = dict.fromkeys(name for each in models for name in each)
        return {
            name: Spread([each[name] for each in models if name in each], len(models), name == MEAN_RADIUS)
            for name in names
        }

    @property
    def score(self) -> float:
        """The certified share at the largest radius."""
        radii = self.first.headline_radii
        return self.figures[self.first.column(radii[-1])].mean if radii else 0.0


@dataclass(eq=False)
class Answer:
    """The rows for one method, threat and split."""

    rows: list[Row]

    @classmethod
    def of(cls, results: list[Result]) -> "Answer":
        # The samples must be the same, unless the data's seed has chosen them.
        by_samples = len({result.origin.data_seed for result in results}) == 1
        same = grouped(results, lambda r: (r.origin.group, *sorted(_conditions(r, by_samples).items())))
        alike = sorted(map(_each_seed_once, same.values()), key=lambda each: each[0].origin.order)
        firsts = [each[0] for each in alike]
        conditions = [_conditions(result, by_samples) for result in firsts]
        keys = _needed_conditions(firsts, conditions)
        radii = sorted({radius for result in results for radius in result.headline_radii}, key=lambda r: r or 0)
        shown = ({key: each.get(key, OFF) for key in keys} for each in conditions)
        return cls([Row(members, own, radii) for members, own in zip(alike, shown, strict=True)])

    @property
    def first(self) -> Result:
        return self.rows[0].first

    @property
    def results(self) -> list[Result]:
        return [result for row in self.rows for result in row.results]

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.first.key, self.first.split, self.first.checkpoint]))

    @property
    def title(self) -> str:
        first, counts = self.first, {result.samples for result in self.results}
        who = "the smoothed classifier" if first.kind.smoothed else "the network"
        number = f"{first.samples:,} " * (len(counts) == 1)
        samples = f"{number}{first.split} {'rows' if first.columns else 'samples'}"
        samples += f" of {first.data}" if first.data else ""
        when = "last epoch" if first.split == "validation" else first.checkpoint
        return f"{first.key}: {who} on {samples}" + f" ({when})" * bool(when)

    @property
    def columns(self) -> list[str]:
        radii = {result.column(radius): radius or 0 for result in self.results for radius in result.headline_radii}
        order = ["clean", *sorted(radii, key=radii.__getitem__), "unknown", "abstained", "unproved", MEAN_RADIUS]
        return [name for name in order if any(name in row.figures for row in self.rows)]

    @property
    def note(self) -> str:
        records = [record for result in self.results for record in result.records]
        statements = dict.fromkeys(describe(result.method, result.entry) for result in self.results)
        one_arithmetic = len({result.settings.get("arithmetic") for result in self.results}) == 1
        proved = grounds(self.first.entry if one_arithmetic else {}, records)
        sentences = [f"This speaks of {'; '.join([*statements, *proved])}."]
        several = any(len(row.models) > 1 for row in self.rows)
        sentences.append("Shares are in percent" + ", as mean ± standard deviation over the runs" * several + ".")
        if not all(result.labelled or result.regression for result in self.results):
            sentences.append(f"Where clean is not given, {NO_LABELS}.")
        if not all(map(_is_whole, self.results)):
            sentences.append(
                "Some of it is incomplete: a run ended early, or samples are missing and count as unknown."
            )
        return " ".join(sentences)

    def table(self) -> Table:
        by_settings = all(row.first.origin.named_by for row in self.rows)
        names = [row.first.origin.named_by if by_settings else {"model": row.first.origin.group} for row in self.rows]
        text = (*names[0], *self.rows[0].conditions)
        rows: list[tuple[Cell, ...]] = [
            (*name.values(), *row.conditions.values(), len(row.models), *map(row.figures.get, self.columns))
            for name, row in zip(names, self.rows, strict=True)
        ]
        return Table("groups", self.title, self.note, (*text, "runs", *self.columns), len(text), rows)


def _is_whole(result: Result) -> bool:
    return result.complete and not result.unfinished_run


def _each_seed_once(results: list[Result]) -> list[Result]:
    """A run that repeats a seed is no second sample of its group."""
    last = {result.origin.seed: result.origin.model for result in results}
    return [result for result in results if result.origin.model == last[result.origin.seed]]


def _conditions(result: Result, by_samples: bool) -> Flat:
    """What must be the same for results to be averaged. The radii of balls have columns of their own."""
    apart = ("seed", *(("eps", "radius") if is_ball(result.threat) else ()))
    conditions = dict(pair for key, value in result.settings.items() if key not in apart for pair in flat(key, value))
    conditions |= {"data": result.described.get("name", ""), "samples": str(result.samples)}
    conditions |= {_SAMPLE_SET: result.described.get("sha256", "")[:8] if by_samples else ""}
    return conditions | {"status": "complete" if _is_whole(result) else "incomplete"}


def _needed_conditions(firsts: list[Result], conditions: list[Flat]) -> list[str]:
    """Those that differ between rows, but not one that only repeats a setting in the name, as σ may."""
    named = [[result.origin.named_by.get(key) for result in firsts] for key in firsts[0].origin.named_by]
    keys = [key for key in differing_keys(conditions) if [each.get(key) for each in conditions] not in named]
    sets = grouped(conditions, lambda each: (each["data"], each["samples"])).values()
    explained = all(len({each[_SAMPLE_SET] for each in alike}) == 1 for alike in sets)
    return [key for key in keys if key != _SAMPLE_SET or not explained]


def answers(sources: Sources) -> list[Answer]:
    """Those on test samples come first."""
    results = [r for r in sources.results if r.records and (r.kind.proves or r.split != "validation")]
    results.sort(key=lambda result: result.split == "validation")
    kinds = grouped(results, lambda r: (r.split, r.checkpoint, r.key, r.threat, r.regression, r.data))
    return [Answer.of(each) for each in kinds.values()]


def group_table(sources: Sources, found: list[Answer]) -> Table:
    """One row for each group, with every setting in which groups differ, and all of its figures."""
    origins = [each.origin for each in sources.all]
    groups = grouped(sorted(origins, key=lambda origin: origin.order), lambda origin: origin.group)
    keys = differing_keys([origin.settings for origin in origins if origin.settings])
    figures: dict[str, dict[str, Cell]] = {group: {} for group in groups}
    for answer in found:
        for row in answer.rows:
            figures[row.first.origin.group] |= dict(_columns(answer, row, ambiguous=_has_namesake(answer, found)))
    names = list(dict.fromkeys(name for each in figures.values() for name in each))
    rows: list[tuple[Cell, ...]] = []
    for group, members in groups.items():
        seeds = sorted({origin.seed for origin in members})
        settings = (members[0].settings.get(key) for key in keys)
        rows.append((group, *settings, " ".join(seeds), len(seeds), *map(figures[group].get, names)))
    return Table("groups", "Groups", "", ("group", *keys, "seeds", "runs", *names), 2 + len(keys), rows)


def _has_namesake(answer: Answer, found: list[Answer]) -> bool:
    return sum(other.name == answer.name for other in found) > 1


def _columns(answer: Answer, row: Row, ambiguous: bool) -> Iterator[tuple[str, Cell]]:
    parts = [answer.name, *[answer.first.data, answer.first.threat] * ambiguous]
    parts += [f"{key}={value}" for key, value in row.conditions.items() if (key, value) != ("status", "complete")]
    for name, spread in row.figures.items():
        yield f"{', '.join(parts)}: {name} mean", spread.mean
        yield f"{', '.join(parts)}: {name} std", spread.std
