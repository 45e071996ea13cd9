"""The figures of results: by group, against the radius, by class, by verdict and by stage."""

import textwrap
from collections.abc import Iterator
from itertools import cycle
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from certlight.certify.results.metrics import LIGHTING, STAGES, broken_at, is_ball, is_curve, reported_radii, stages
from certlight.train.report.comparisons import by_class, has_classes
from certlight.train.report.figures import COLOURS, Canvas, Plot, captions, label, series_styles, show_shares
from certlight.train.report.groups import MEAN_RADIUS, Answer, Row, grouped
from certlight.train.report.results import Result

MOST_CLASSES = 25
_VERDICTS = {"certified": "C2", "unknown": "0.8", "falsified": "C3", "misclassified": "0.35"}


class Series(NamedTuple):
    """A row of an answer, with a label that tells it from the others in its figure."""

    label: str
    row: Row


def result_plots(answers: list[Answer]) -> Iterator[Plot]:
    def those(*, smoothed: bool = False, staged: bool = False, ball: bool | None = None) -> list[Answer]:
        chosen = (each for each in answers if each.first.kind.proves and each.first.kind.smoothed == smoothed)
        return [a for a in chosen if a.first.kind.staged >= staged and ball in (None, is_ball(a.first.threat))]

    for number, answer in enumerate((answer for answer in answers if len(answer.rows) > 1), 1):
        yield _groups(answer, "groups" if number == 1 else f"groups_{number}")
    yield from _against("eps", "ε", "The network itself", _series(those(ball=True)))
    yield from _against("radius", "radius", "The smoothed classifier", _series(those(smoothed=True)))
    lighting = [answer for answer in those(ball=False) if answer.first.threat == LIGHTING]
    yield from _verdicts("lighting", _series(lighting))
    yield from _verdicts("threats", _series([answer for answer in those(ball=False) if answer not in lighting]))
    series = _series([answer for answer in answers if any(map(has_classes, answer.results))])
    yield from _classes([each for each in series if all(map(has_classes, each.row.results))])
    yield from _stages(_series(those(staged=True)))


def _series(answers: list[Answer]) -> list[Series]:
    """Where there would be too many, those on test samples are enough."""
    if sum(len(answer.rows) for answer in answers) > COLOURS // 2:
        answers = [answer for answer in answers if answer.first.split != "validation"] or answers
    parts = [(answer.first.key, answer.first.split, answer.first.checkpoint, answer.first.data) for answer in answers]
    differing = [place for place in range(4) if len({each[place] for each in parts}) > 1]
    return [
        Series(", ".join(filter(None, [row.label, *(own[place] for place in differing)])), row)
        for answer, own in zip(answers, parts, strict=True)
        for row in answer.rows
    ]


def _caption(series: list[Series]) -> list[str]:
    results = [result for each in series for result in each.row.results]
    means = ["Figures are means over each group's runs."] * any(len(each.row.models) > 1 for each in series)
    return captions((result.label, result.statement) for result in results) + means


def _name_rows(panel: Axes, labels: list[str]) -> None:
    panel.set_yticks(range(len(labels)), [textwrap.fill(label(text), 56) for text in labels], size=9)
    panel.set_ylim(len(labels) - 0.5, -0.5)


def _height(labels: list[str]) -> float:
    return 0.9 + len(labels) * (0.22 if max(map(len, labels)) < 56 else 0.36)


def _groups(answer: Answer, name: str) -> Plot:
    rows = answer.rows if len(answer.rows) <= COLOURS else sorted(answer.rows, key=lambda row: -row.score)
    labels = [row.label for row in rows]
    canvas = Canvas(1, 0.3 + _height(labels))
    (panel,) = canvas.panels
    columns = [column for column in answer.columns if column not in ("unknown", "unproved", MEAN_RADIUS)]
    colours = ["0.35" if column == "clean" else f"C{k - ('clean' in columns)}" for k, column in enumerate(columns)]
    offsets = np.linspace(-0.4, 0.4, len(columns) + 2)[1:-1]  # so that error bars do not cover each other
    for column, colour, offset, marker in zip(columns, colours, offsets, cycle("osD^v"), strict=False):
        known = [(place, row.figures[column]) for place, row in enumerate(rows) if column in row.figures]
        places, means, spreads = zip(
            *((place + offset, each.mean, each.std or 0) for place, each in known), strict=True
        )
        panel.errorbar(means, places, xerr=spreads, fmt=marker, color=colour, capsize=3, label=label(column))
    _name_rows(panel, labels)
    panel.set_xlabel("share of the samples")
    panel.xaxis.set_major_formatter(PercentFormatter(1))
    canvas.add_legend()
    return canvas.done(name, answer.title, [f"{answer.title}. {answer.note}"])


def _against(name: str, size: str, classifier: str, series: list[Series]) -> Iterator[Plot]:
    """A panel for each norm, since their radii do not compare. Groups at one radius have a better figure."""
    panels = grouped(series, lambda each: each.row.first.question)
    panels = {key: each for key, each in panels.items() if len(each) == 1 or _has_extent(each)}
    if not (series := [each for members in panels.values() for each in members]):
        return
    canvas = Canvas(len(panels), 3.4)
    styles = iter(series_styles([each.label for each in series], [each.row.score for each in series]))
    for panel, members in zip(canvas.panels, panels.values(), strict=True):
        first = members[0].row.first
        for each in members:
            _draw_accuracy(panel, each.row, next(styles), shaded=len(members) <= 3)
        panel.set_xlim(0, 1.03 * panel.get_xlim()[1])
        title = "Samples that stay within their limits" if first.regression else classifier
        show_shares(panel, title, f"{first.threat} {size}")
    canvas.add_legend()
    caption = _caption(series)
    if any(each.row.first.kind.staged for each in series):
        caption.append("Shading reaches up to the upper bound. Dotted lines only join the points that were tested.")
    yield canvas.done(name, f"Certified accuracy against {size}", caption)


def _has_extent(series: list[Series]) -> bool:
    results = [result for each in series for result in each.row.results]
    curves = any(is_curve(result.method, result.entry) for result in results)
    return curves or len({radius for result in results for radius in result.headline_radii}) > 1


def _draw_accuracy(panel: Axes, row: Row, style: dict[str, Any], shaded: bool) -> None:
    """A step curve if the records speak of every radius, and otherwise only the points that were tested."""
    if curve := is_curve(row.first.method, row.first.entry):
        largest = max((record.radius or 0 for result in row.results for record in result.records), default=0)
        radii = np.linspace(0, 1.03 * max(largest, 1e-3), 400).tolist()
    else:
        radii = sorted({radius for r in row.results for radius in reported_radii(r.method, r.entry, r.records)})
    speaking = [[result for result in row.results if curve or result.speaks_of(radius)] for radius in radii]
    certified = [fmean(r.share_certified(radius) for r in each) for radius, each in zip(radii, speaking, strict=True)]
    if curve:
        panel.step(radii, certified, where="pre", **style)  # between grid points, the lower value
    else:
        panel.plot(radii, certified, "o:", markersize=5, lw=1, alpha=0.85, clip_on=False, **style)
    if shaded and row.first.kind.staged:
        upper = [fmean(_upper(r, radius) for r in each) for radius, each in zip(radii, speaking, strict=True)]
        if curve:
            panel.fill_between(radii, certified, upper, step="pre", color=style["color"], alpha=0.2, lw=0)
        else:
            panel.vlines(radii, certified, upper, color=style["color"], alpha=0.25, lw=5)


def _upper(result: Result, eps: float) -> float:
    lost = sum(r.verdict == "misclassified" or broken_at(r, eps, result.settings) for r in result.records)
    return 1 - lost / result.samples


def _bars(series: list[Series], colours: dict[str, str], quantities: dict[str, list[dict[str, float]]]) -> Canvas:
    """A stacked bar for each series. `quantities` has, under each axis's name, each series's amounts by kind."""
    labels = [each.label for each in series]
    canvas = Canvas(len(quantities), _height(labels))
    for panel, (quantity, amounts) in zip(canvas.panels, quantities.items(), strict=True):
        left = np.zeros(len(series))
        for kind in (kind for kind in colours if any(each.get(kind) for each in amounts)):
            widths = np.array([each.get(kind, 0) for each in amounts])
            panel.barh(range(len(series)), widths, 0.7, left, color=colours[kind], label=kind)
            left = left + widths
        panel.set(xlabel=quantity, yticks=[], ylim=(len(series) - 0.5, -0.5))
    _name_rows(canvas.panels[0], labels)
    canvas.add_legend()
    return canvas


def _verdicts(name: str, series: list[Series]) -> Iterator[Plot]:
    def percent(result: Result, verdict: str) -> float:
        return 100 * sum(record.verdict == verdict for record in result.records) / result.samples

    if series:
        shares = [{kind: fmean(percent(r, kind) for r in each.row.results) for kind in _VERDICTS} for each in series]
        threats = list(dict.fromkeys(each.row.first.at(None) for each in series))
        if len(threats) > 1:
            series = [each._replace(label=f"{each.label}: {each.row.first.at(None)}") for each in series]
        title = f"Verdicts under {threats[0] if len(threats) == 1 else 'each change'}"
        yield _bars(series, _VERDICTS, {"% of the samples": shares}).done(name, title, _caption(series))


def _stages(series: list[Series]) -> Iterator[Plot]:
    if not series:
        return
    counts = [[stages(result.records) for result in each.row.results] for each in series]
    names = dict.fromkeys([*STAGES, *(stage for results in counts for each in results for stage in each)])
    palette = cycle(f"C{k}" for k in range(10) if k != 7)  # grey is for the unsettled
    colours = dict(zip(names, palette, strict=False)) | {"unsettled": "0.8"}
    quantities = {
        key: [{name: fmean(each.get(name, {}).get(key, 0) for each in results) for name in names} for results in counts]
        for key in ("samples", "seconds")
    }
    quantities = {key: amounts for key, amounts in quantities.items() if any(any(each.values()) for each in amounts)}
    title = "Which stage settled how many samples, and in what time"
    yield _bars(series, colours, quantities).done("stages", title, _caption(series))


def _classes(series: list[Series]) -> Iterator[Plot]:
    """For the first series's data set. Of many classes, the least certified are shown."""
    series = [each for each in series if each.row.first.data == series[0].row.first.data]
    lines: dict[str, dict[int, float]] = {}
    for each in series:
        first = each.row.first
        alike = (result for result in each.row.results if result.headline_radii[-1] == first.headline_radii[-1])
        counts = grouped((pair for result in alike for pair in by_class(result).items()), lambda pair: pair[0])
        kinds = {"clean": "clean"} if len(series) <= 3 else {}
        for kind, words in (kinds | {"certified": first.column(first.headline_radii[-1])}).items():
            shares = {c: fmean(getattr(n, kind) / n.samples for _, n in pairs) for c, pairs in counts.items()}
            lines[words if len(series) == 1 else f"{each.label}: {words}" if kinds else each.label] = shares
    classes = {number for shares in lines.values() for number in shares}
    if len(classes) < 2:
        return
    hardest = sorted(classes, key=lambda c: fmean(shares[c] for shares in lines.values() if c in shares))
    shown = sorted(hardest[:MOST_CLASSES])
    title = "Accuracy by class, in percent" if len(series) <= 3 else "Certified accuracy by class, in percent"
    canvas = _heat_map(lines, {number: series[0].row.first.class_name(number)[:16] for number in shown}, title)
    cut = [f"These are the {len(shown)} least certified of {len(classes)} classes."] * (len(shown) < len(classes))
    yield canvas.done("classes", title, _caption(series) + cut)


def _heat_map(lines: dict[str, dict[int, float]], names: dict[int, str], title: str) -> Canvas:
    values = np.array([[shares.get(number, np.nan) for number in names] for shares in lines.values()])
    long_names = max(map(len, names.values())) * len(names) > 60
    canvas = Canvas(1, _height(list(lines)) + 0.2 + 0.6 * long_names)
    (panel,) = canvas.panels
    panel.imshow(values, cmap="Blues", vmin=0, vmax=1.6, aspect="auto", interpolation="nearest")
    for (line, column), value in np.ndenumerate(values):
        panel.text(column, line, "" if np.isnan(value) else f"{100 * value:.0f}", ha="center", va="center", size=8)
    panel.set_xticks(
        range(len(names)), names.values(), rotation=45 * long_names, ha="right" if long_names else "center"
    )
    panel.set_xlabel("class")
    panel.set_title(title)
    panel.grid(False)
    _name_rows(panel, list(lines))
    return canvas
