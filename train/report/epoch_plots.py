"""The figures of training runs, over their epochs."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from certlight.certify.results.summary import describe, grounds
from certlight.train.report.details import epoch_curves
from certlight.train.report.figures import Canvas, Plot, captions, label, series_styles, show_shares
from certlight.train.report.groups import grouped
from certlight.train.report.results import Result
from certlight.train.report.sources import Curve, Run

Curves = dict[str, Curve]  # by the title of their panel

CLEAN = "clean, on the whole validation split"
_COSTS = {
    "unstable_relus": "Unstable ReLUs a sample",
    "sparsity": "Share of weights that are zero",
    "solver_seconds": "Seconds of search",
}


def epoch_plots(runs: list[Run]) -> Iterator[Plot]:
    proving = [epochs for run in runs for epochs in run.certified.values() if epochs[max(epochs)].kind.proves]
    title, caption = "Certified accuracy over epochs", _caption(runs)
    if len(runs) == 1 and proving:
        yield _one_run(proving).done("training", title, caption)
    elif canvas := _compared(runs, [_accuracies(run) for run in runs]):
        for panel in canvas.panels:
            show_shares(panel, panel.get_title(), "epoch")
            panel.set_ylim(max(0, panel.dataLim.y0 - 0.03), min(1.01, panel.dataLim.y1 + 0.03))
        yield canvas.done("training", title, caption)
    if canvas := _compared(runs, [_costs(run) for run in runs]):
        for panel in canvas.panels:
            panel.set(xlabel="epoch", ylim=(0, 1.08 * panel.dataLim.y1))
        yield canvas.done("costs", "What makes the network easy to verify", caption)


def _caption(runs: list[Run]) -> list[str]:
    statements = []
    for run in runs:
        for result in (result for result in run.latest if result.kind.proves):
            records = [record for epoch in run.certified[result.key].values() for record in epoch.records]
            parts = describe(result.method, result.entry), f"{result.samples} validation samples"
            statements.append((f"{run.label}, {result.key}", "; ".join([*parts, *grounds(result.entry, records)])))
    seeds = len({run.origin.group for run in runs}) < len(runs)
    return captions(statements) + ["A line is a group's mean, and its shade spans the group's runs."] * seeds


def _line(panel: Axes, curve: Curve, **style: Any) -> None:
    panel.plot(*zip(*sorted(curve.items()), strict=True), marker="." if len(curve) < 30 else "", markersize=4, **style)
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def _certified(epochs: dict[int, Result], radius: float | None) -> Curve:
    return {epoch: len(result.certified(radius)) / result.samples for epoch, result in epochs.items()}


def _one_run(methods: list[dict[int, Result]]) -> Canvas:
    """A panel for each method. Every line in it speaks of the same samples, so none can pass the clean one."""
    canvas, colours = Canvas(len(methods), 3.4), (f"C{k}" for k in range(1000))
    for panel, epochs in zip(canvas.panels, methods, strict=True):
        last = epochs[max(epochs)]
        if not last.regression:
            clean = {epoch: fmean(r.prediction == r.label for r in each.records) for epoch, each in epochs.items()}
            _line(panel, clean, color="0.35", linestyle=":", label=label("correct, on the same samples"))
        for radius in last.headline_radii:
            curve, colour = _certified(epochs, radius), next(colours)
            _line(panel, curve, color=colour, label=label(f"{last.column(radius)} ({last.key})"))
            unknown = [fmean(r.verdict == "unknown" for r in each.records) for each in epochs.values()]
            if last.kind.staged and radius == last.headline_radii[-1] and any(unknown):
                upper = [share + more for share, more in zip(curve.values(), unknown, strict=True)]
                band: dict[str, Any] = {"color": colour, "alpha": 0.2, "lw": 0, "label": label("unknown")}
                panel.fill_between(list(curve), list(curve.values()), upper, **band)
        show_shares(panel, "The smoothed classifier" if last.kind.smoothed else "The network itself", "epoch")
    canvas.add_legend()
    return canvas


def _accuracies(run: Run) -> Curves:
    curves = {CLEAN: run.logged["val/acc"]} if "val/acc" in run.logged else {}
    for last in run.latest:
        for radius in last.headline_radii:
            title = f"{last.key}: {last.column(radius)}"
            curves[title] = _certified(run.certified[last.key], radius)
    return curves


def _costs(run: Run) -> Curves:
    curves = {_COSTS[name]: curve for (_, name), curve in reversed(epoch_curves(run).items()) if name in _COSTS}
    return {title: curves[title] for title in _COSTS.values() if title in curves}


def _compared(runs: list[Run], curves: list[Curves]) -> Canvas | None:
    """A panel for each quantity that is not always 0, with a line for each group."""
    titles = list(dict.fromkeys(title for each in curves for title, curve in each.items() if any(curve.values())))
    if not titles:
        return None
    groups = grouped(zip(runs, curves, strict=True), lambda pair: pair[0].origin.group)
    scores = [fmean(_score(run) for run, _ in members) for members in groups.values()]
    canvas = Canvas(len(titles), 3.0, columns=2 if len(titles) == 4 else 3)
    for members, style in zip(groups.values(), series_styles(list(groups), scores), strict=True):
        for panel, title in zip(canvas.panels, titles, strict=True):
            panel.set_title(title)
            points = (point for _, each in members for point in each.get(title, {}).items())
            by_epoch = grouped(sorted(points), lambda point: point[0])
            if epochs := {epoch: [value for _, value in each] for epoch, each in by_epoch.items()}:
                _line(panel, {epoch: fmean(values) for epoch, values in epochs.items()}, **style)
                low, high = ([pick(values) for values in epochs.values()] for pick in (min, max))
                panel.fill_between(
                    list(epochs), low, high, color=style["color"], alpha=0.15 * (style["zorder"] >= 2), lw=0
                )
    if len(groups) > 1:
        canvas.add_legend()
    return canvas


def _score(run: Run) -> float:
    """The last certified accuracy of the run's first method."""
    last = next((result for result in run.latest if result.headline_radii), None)
    return len(last.certified(last.headline_radii[-1])) / last.samples if last else 0.0
