"""The report's figures. Each carries its own caption, so that it still says what it shows when it travels alone."""

import io
import textwrap
import warnings
import zipfile
from collections.abc import Iterator
from itertools import cycle
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from certlight.certify.errors import InputError, first_line
from certlight.certify.results.folder import counterexample_path
from certlight.certify.results.metrics import LIGHTING, STAGES, broken_at, is_ball, is_curve, reported_radii, stages
from certlight.certify.results.summary import describe, grounds, round_down
from certlight.train.report.sources import Curve, Result, Run, Sources
from certlight.train.report.tables import epoch_curves

WIDTH, DPI, EXAMPLES = 10, 130, 8
STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 8,
}


class Plot(NamedTuple):
    name: str
    title: str
    caption: list[str]
    png: bytes


def make_plots(sources: Sources) -> list[Plot]:
    results = [result for result in sources.results if result.records]
    network = [result for result in results if not result.kind.smoothed]
    cascades = [result for result in results if result.kind.staged]
    # A name in a script that the font lacks shows as boxes in a plot; the page has it as text.
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        plots = [
            *_training(sources.runs),
            *_costs(sources.runs),
            *_against("eps", "ε", "the network itself", [r for r in network if is_ball(r.threat)]),
            *_against(
                "radius", "radius", "the smoothed classifier", [r for r in results if r.kind.smoothed and r.kind.proves]
            ),
            *_verdicts("lighting", f"a change of {LIGHTING}", [r for r in network if r.threat == LIGHTING]),
            *_verdicts(
                "threats",
                "rotation, shift, scale or a patch",
                [r for r in network if not is_ball(r.threat) and r.threat != LIGHTING],
            ),
            *_stages(cascades),
        ]
        for number, result in enumerate((result for result in cascades if result.folder), 1):
            plots += _counterexamples(result, number)
    return plots


def _figure(caption: list[str], height: float, rows: int = 1, columns: int = 1) -> tuple[Figure, Any]:
    lines = [line for text in caption for line in textwrap.wrap(text, 175, subsequent_indent="    ")]
    footer = 0.15 * len(lines) + 0.1
    figure = Figure((WIDTH, height + footer), layout="constrained")
    share = footer / (height + footer)
    figure.get_layout_engine().set(rect=(0, share, 1, 1 - share))  # type: ignore[union-attr, call-arg]
    figure.text(0.01, 0.06 / (height + footer), "\n".join(lines), size=7.5, color="0.3", va="bottom", linespacing=1.3)
    return figure, figure.subplots(rows, columns, squeeze=False)


def _done(name: str, title: str, caption: list[str], figure: Figure) -> Plot:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=DPI, metadata={"Software": None})
    return Plot(name, title, caption, png.getvalue())


def _legend(axes: Axes, **options: Any) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(**options)


def _label(text: str) -> str:
    """Matplotlib hides a label that starts with an underscore. The caption has a long one in full."""
    return " " + (text if len(text) <= 70 else f"{text[:30]}…{text[-39:]}")


def _shares(axes: Axes, title: str, xlabel: str) -> None:
    axes.set(title=title, xlabel=xlabel, ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(axes)


def _line(axes: Axes, curve: Curve, label: str, **style: Any) -> None:
    axes.plot(*zip(*sorted(curve.items()), strict=True), marker=".", markersize=4, label=_label(label), **style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _run_caption(runs: list[Run], smoothed: bool) -> list[str]:
    lines = []
    for run in runs:
        for result in (result for result in run.latest if smoothed or not result.kind.smoothed):
            records = [record for epoch in run.certified[result.key].values() for record in epoch.records]
            parts = describe(result.method, result.entry), f"{result.samples} validation samples"
            lines.append(f"{run.label}, {result.key}: " + "; ".join([*parts, *grounds(result.entry, records)]))
    return lines


def _training(runs: list[Run]) -> Iterator[Plot]:
    if not runs:
        return
    caption = [*_run_caption(runs, True), "Clean accuracy is the network's, on the whole validation split."]
    smoothing = any(result.kind.smoothed for run in runs for result in run.latest)
    figure, (panels,) = _figure(caption, 3.6, columns=1 + smoothing)
    # With one run, colours tell the quantities apart. With several they tell the runs apart, and dashes the rest.
    for number, run in enumerate(runs):
        curves, who = epoch_curves(run), f"{run.name}: " if len(runs) > 1 else ""
        latest = {result.key: result for result in run.latest}
        styles = [
            cycle({"color": f"C{number % 10}", "linestyle": dashes} for dashes in ("-", "--", "-."))
            if who
            else cycle({"color": f"C{k}"} for k in range(10))
            for _ in panels
        ]
        dotted = {"color": f"C{number % 10}" if who else "0.35", "linestyle": ":"}
        for (method, name), curve in curves.items():
            side = int(method in latest and latest[method].kind.smoothed)
            if name in ("acc", "predict_acc"):
                _line(panels[side], curve, who + ("correct by PREDICT" if method else "clean"), **dotted)
            elif name.startswith("certified_acc"):
                result, style = latest[method], next(styles[side])
                size = name.removeprefix("certified_acc").lstrip("_") or max(result.entry["radii"], default=0)
                threat = f"{result.threat} {round_down(float(size))}" if is_ball(result.threat) else result.threat
                _line(panels[side], curve, f"{who}certified at {threat} ({method})", **style)
                if upper := curves.get((method, "upper_acc")):
                    band = {
                        "color": style["color"],
                        "label": None if panels[0].collections else _label("unknown, up to the upper bound"),
                    }
                    panels[0].fill_between(
                        list(curve), list(curve.values()), list(upper.values()), alpha=0.2, lw=0, **band
                    )
    for panel, title in zip(panels, ("The network itself", "The smoothed classifier"), strict=False):
        _shares(panel, title, "epoch")
    yield _done("training", "Certified accuracy over epochs", caption, figure)


def _costs(runs: list[Run]) -> Iterator[Plot]:
    titles = {
        "unstable_relus": "Unstable ReLUs a sample",
        "sparsity": "Share of weights that are zero",
        "solver_seconds": "Solver time (s)",
    }
    curves = [epoch_curves(run) for run in runs]
    if not (names := [name for name in titles if any(name == key for each in curves for _, key in each)]):
        return
    caption = _run_caption(runs, False) or [f"{run.label}: the network itself" for run in runs]
    figure, (panels,) = _figure(caption, 2.8, columns=len(names))
    for panel, name in zip(panels, names, strict=True):
        for number, (run, each) in enumerate(zip(runs, curves, strict=True)):
            for curve in (curve for (_, key), curve in each.items() if key == name):
                _line(panel, curve, run.name, color=f"C{number % 10}")
        panel.set(title=titles[name], xlabel="epoch", ylim=(0, 1.08 * panel.get_ylim()[1]))
    if len(runs) > 1:
        _legend(panels[0])
    yield _done("costs", "What makes the network easy to verify", caption, figure)


def _accuracy(axes: Axes, result: Result, color: str) -> None:
    """A step curve if the records speak of every radius, and otherwise only the points that were tested."""
    records, label, settings = result.records, _label(result.label), result.entry.get("settings", {})
    proved = np.sort([r.radius for r in records if r.certified_at(0) and r.radius is not None])
    curve = is_curve(result.method, result.entry)
    if curve:
        radii = np.linspace(0, 1.03 * proved.max(initial=1e-3), 400)
    else:
        radii = np.array(reported_radii(result.method, result.entry, records))
    certified = (len(proved) - np.searchsorted(proved, radii)) / result.samples
    if curve:
        axes.step(radii, certified, where="pre", color=color, label=label)  # between grid points, the lower value
    else:
        axes.plot(radii, certified, "o:", color=color, label=label, markersize=5, lw=1, alpha=0.85, clip_on=False)
    if result.kind.staged:
        wrong = sum(record.verdict == "misclassified" for record in records)
        upper = [1 - (wrong + sum(broken_at(r, eps, settings) for r in records)) / result.samples for eps in radii]
        if curve:
            axes.fill_between(radii, certified, upper, step="pre", color=color, alpha=0.2, lw=0)
        else:
            axes.vlines(radii, certified, upper, color=color, alpha=0.25, lw=5)


def _against(name: str, size: str, classifier: str, results: list[Result]) -> Iterator[Plot]:
    """A panel for each norm, since their radii do not compare."""
    if not results:
        return
    caption, norms = [result.caption for result in results], sorted({result.threat for result in results})
    if any(result.kind.staged for result in results):
        caption.append("Shading reaches up to the upper bound. Dotted lines only join the points that were tested.")
    figure, (panels,) = _figure(caption, 3.6, columns=len(norms))
    for number, result in enumerate(results):
        _accuracy(panels[norms.index(result.threat)], result, f"C{number % 10}")
    for panel, norm in zip(panels, norms, strict=True):
        panel.set_xlim(0, 1.03 * panel.get_xlim()[1])
        _shares(panel, f"Certified accuracy of {classifier}", f"{norm} {size}")
    yield _done(name, f"Certified accuracy against {size}", caption, figure)


def _bars(results: list[Result], colors: dict[str, str], panels: dict[str, list[dict[str, float]]]) -> Figure:
    """A stacked bar for each result. `panels` has, under each axis's name, each result's amounts by kind."""
    figure, (row,) = _figure([result.caption for result in results], 1.3 + 0.35 * len(results), columns=len(panels))
    for axes, (quantity, amounts) in zip(row, panels.items(), strict=True):
        left = np.zeros(len(results))
        for kind in (kind for kind in colors if any(kind in each for each in amounts)):
            widths = np.array([each.get(kind, 0) for each in amounts])
            axes.barh(range(len(results)), widths, 0.7, left, color=colors[kind], label=kind)
            left = left + widths
        axes.set(xlabel=quantity, yticks=[], ylim=(len(results) - 0.5, -0.5))
    row[0].set_yticks(range(len(results)), [textwrap.fill(_label(result.label), 40) for result in results])
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(colors))
    return figure


def _verdicts(name: str, threat: str, results: list[Result]) -> Iterator[Plot]:
    if results:
        colors = {"certified": "C2", "unknown": "0.8", "falsified": "C3", "misclassified": "0.35"}
        shares = [
            {kind: 100 * sum(record.verdict == kind for record in result.records) / result.samples for kind in colors}
            for result in results
        ]
        figure = _bars(results, colors, {"% of the samples": shares})
        yield _done(name, f"Verdicts under {threat}", [r.caption for r in results], figure)


def _stages(results: list[Result]) -> Iterator[Plot]:
    if results:
        counts = [stages(result.records) for result in results]
        names = dict.fromkeys([*STAGES, *(stage for each in counts for stage in each)])
        palette = cycle(f"C{k}" for k in range(10) if k != 7)  # grey is for the unsettled
        colors = dict(zip(names, palette, strict=False)) | {"unsettled": "0.8"}
        panels = {
            key: [{stage: row[key] for stage, row in each.items()} for each in counts] for key in ("samples", "seconds")
        }
        title = "Which stage settled how many samples, and in what time"
        yield _done("stages", title, [result.caption for result in results], _bars(results, colors, panels))


def _counterexamples(result: Result, number: int) -> Iterator[Plot]:
    examples, broken = [], [record for record in result.records if record.counterexample_class is not None]
    few = min(len(broken), EXAMPLES)
    for record in (broken[k * len(broken) // few] for k in range(few)):  # spread, as data may be sorted by class
        if result.folder and (path := counterexample_path(result.folder, result.method, record.index)).exists():
            try:
                with np.load(path) as file:
                    image, found = file["image"], file["counterexample"]
            except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
                raise InputError(f"{path} is damaged ({first_line(error)}); restore or delete it") from None
            if image.ndim == 3 and image.shape == found.shape and (image != found).any():
                examples.append((record, image, found))
    if not examples:
        return
    caption = [result.caption, "The perturbation is stretched to full contrast: mid-grey is no change."]
    figure, panels = _figure(caption, 4.6, 3, EXAMPLES)
    for panel in panels.flat:
        panel.axis("off")
    for column, (record, image, found) in zip(panels.T, examples, strict=False):
        change, norm = (found - image).astype(float), result.threat if is_ball(result.threat) else "ℓ∞"
        size = np.linalg.norm(change.ravel(), float(norm[1:].replace("∞", "inf")))
        made_by = "\n".join(f"{name} {value:.4g}" for name, value in (record.counterexample_parameters or {}).items())
        pictures = (
            (image, f"sample {record.index}\nlabel {result.class_name(record.label)[:16]}"),
            (0.5 + change / (2 * np.abs(change).max()), made_by or f"{norm} {size:.4g}"),
            (found, f"taken for {result.class_name(record.counterexample_class)[:16]}"),
        )
        for panel, (picture, title) in zip(column, pictures, strict=True):
            shown = picture.transpose(1, 2, 0) if len(picture) == 3 else picture[0]
            panel.imshow(shown.clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            panel.set_title(title, size=8)
    caption += [
        f"Sample {r.index}: {result.class_name(r.label)}, taken for {result.class_name(r.counterexample_class)}."
        for r, _, _ in examples
    ]
    yield _done(f"counterexamples_{number}", f"Counterexamples: {result.label}", caption, figure)
