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

from certify.errors import InputError, first_line
from certify.results import counterexample_path
from certify.summary import SMOOTHED, STAGES, broken_at, describe, is_curve, norm_of, reported_radii, stages
from train.report.sources import Curve, Result, Run, Sources
from train.report.tables import epoch_curves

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
    exact = [result for result in results if result.method not in SMOOTHED]
    smoothed = [result for result in results if result.method == "smoothing"]
    # A name in a script that the font lacks shows as boxes in a plot; the page has it as text.
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        plots = [*_training(sources.runs), *_costs(sources.runs), *_by_eps(exact), *_by_radius(smoothed)]
        plots += _stages(exact)
        for number, result in enumerate((result for result in exact if result.folder), 1):
            plots += _counterexamples(result, number)
    return plots


def _figure(caption: list[str], height: float, rows: int = 1, columns: int = 1) -> tuple[Figure, Any]:
    lines = [line for text in caption for line in textwrap.wrap(text, 160, subsequent_indent="    ")]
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
    return [
        f"{run.label}, {result.method}: {describe(result.method, result.entry)}; {result.samples} validation samples"
        for run in runs
        for result in run.latest
        if smoothed or result.method not in SMOOTHED
    ]


def _training(runs: list[Run]) -> Iterator[Plot]:
    if not runs:
        return
    caption = [*_run_caption(runs, True), "Clean accuracy is the network's, on the whole validation split."]
    smoothing = any(method in SMOOTHED for run in runs for method in run.certified)
    figure, (panels,) = _figure(caption, 3.6, columns=1 + smoothing)
    for number, run in enumerate(runs):
        curves, dashes, color = epoch_curves(run), cycle(("-", "--", "-.")), f"C{number % 10}"
        who = f"{run.label}: " if len(runs) > 1 else ""
        for (method, name), curve in curves.items():
            if name == "acc":
                _line(panels[0], curve, f"{who}clean", color=color, linestyle=":")
            elif name == "certified_acc":
                _line(panels[0], curve, f"{who}certified ({method})", color=color)
                upper = list(curves[method, "upper_acc"].values())
                band = None if number else _label("unknown, up to the upper bound")
                panels[0].fill_between(list(curve), list(curve.values()), upper, color=color, alpha=0.2, lw=0, label=band)
            elif name == "predict_acc":
                _line(panels[1], curve, f"{who}correct by PREDICT", color=color, linestyle=":")
            elif method == "smoothing":
                radius = f"{norm_of(method, run.certified[method][max(curve)].entry)} radius {name.rpartition('_')[2]}"
                _line(panels[1], curve, f"{who}certified at {radius}", color=color, linestyle=next(dashes))
    for panel, title in zip(panels, ("The network itself, ℓ∞", "The smoothed classifier"), strict=False):
        _shares(panel, title, "epoch")
    yield _done("training", "Certified accuracy over epochs", caption, figure)


def _costs(runs: list[Run]) -> Iterator[Plot]:
    titles = {
        "unstable_relus": "Unstable ReLUs a sample",
        "sparsity": "Share of weights that are zero",
        "solver_seconds": "Seconds on solved or unknown samples",
    }
    curves = [epoch_curves(run) for run in runs]
    if not (names := [name for name in titles if any(name == key for each in curves for _, key in each)]):
        return
    caption = _run_caption(runs, False) or [f"{run.label}: the network itself" for run in runs]
    figure, (panels,) = _figure(caption, 2.8, columns=len(names))
    for panel, name in zip(panels, names, strict=True):
        for number, (run, each) in enumerate(zip(runs, curves, strict=True)):
            for curve in (curve for (_, key), curve in each.items() if key == name):
                _line(panel, curve, run.label, color=f"C{number % 10}")
        panel.set(title=titles[name], xlabel="epoch", ylim=(0, None))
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
        axes.plot(radii, certified, "o", color=color, label=label, markersize=5, alpha=0.85, clip_on=False)
    if result.method not in SMOOTHED:
        wrong = sum(record.verdict == "misclassified" for record in records)
        upper = [1 - (wrong + sum(broken_at(r, eps, settings) for r in records)) / result.samples for eps in radii]
        if curve:
            axes.fill_between(radii, certified, upper, step="pre", color=color, alpha=0.2, lw=0)
        else:
            axes.vlines(radii, certified, upper, color=color, alpha=0.25, lw=5)


def _by_eps(results: list[Result]) -> Iterator[Plot]:
    if results:
        caption = [*(result.caption for result in results), "Shading reaches up to the upper bound."]
        figure, ((axes,),) = _figure(caption, 3.6)
        for number, result in enumerate(results):
            _accuracy(axes, result, f"C{number % 10}")
        axes.set_xlim(0, 1.03 * axes.get_xlim()[1])
        _shares(axes, "Certified accuracy of the network itself", "ℓ∞ radius ε")
        yield _done("eps", "Certified accuracy against ε", caption, figure)


def _by_radius(results: list[Result]) -> Iterator[Plot]:
    if results:
        caption = [result.caption for result in results]
        norms = sorted({norm_of(result.method, result.entry) for result in results})
        figure, (panels,) = _figure(caption, 3.6, columns=len(norms))
        for number, result in enumerate(results):
            _accuracy(panels[norms.index(norm_of(result.method, result.entry))], result, f"C{number % 10}")
        for panel, norm in zip(panels, norms, strict=True):
            panel.set_xlim(left=0)
            _shares(panel, "Certified accuracy of the smoothed classifier", f"{norm} radius")
        yield _done("radius", "Certified accuracy against radius", caption, figure)


def _stages(results: list[Result]) -> Iterator[Plot]:
    if not results:
        return
    caption, counts = [result.caption for result in results], [stages(result.records) for result in results]
    figure, (panels,) = _figure(caption, 1.3 + 0.35 * len(results), columns=2)
    names = list(dict.fromkeys([*STAGES, *(stage for each in counts for stage in each)]))
    for panel, key in zip(panels, ("samples", "seconds"), strict=True):
        left = np.zeros(len(results))
        for number, stage in enumerate(names):
            if any(stage in each for each in counts):
                widths = np.array([each.get(stage, {}).get(key, 0) for each in counts])
                color = "0.8" if stage == "unsettled" else f"C{number % 10}"
                panel.barh(range(len(results)), widths, 0.7, left, color=color, label=stage)
                left = left + widths
        panel.set(xlabel=key, yticks=[], ylim=(len(results) - 0.5, -0.5))
    panels[0].set_yticks(range(len(results)), [textwrap.fill(_label(result.label), 40) for result in results])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(names))
    yield _done("stages", "Which stage settled how many samples, and in what time", caption, figure)


def _counterexamples(result: Result, number: int) -> Iterator[Plot]:
    examples = []
    for record in result.records:
        if record.counterexample_class is None or not result.folder or len(examples) == EXAMPLES:
            continue
        if (path := counterexample_path(result.folder, result.method, record.index)).exists():
            try:
                with np.load(path) as file:
                    image, found = file["image"], file["counterexample"]
            except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
                raise InputError(f"{path} is damaged ({first_line(error)}); restore or delete it") from None
            if image.ndim == 3 and (image != found).any():
                examples.append((record, image, found))
    if not examples:
        return
    caption = [result.caption, "The perturbation is stretched to full contrast: mid-grey is no change."]
    figure, panels = _figure(caption, 4.6, 3, EXAMPLES)
    for panel in panels.flat:
        panel.axis("off")
    for column, (record, image, found) in zip(panels.T, examples, strict=False):
        size = float(np.abs(found - image).max())
        pictures = (
            (image, f"sample {record.index}\nlabel {result.class_name(record.label)[:16]}"),
            (0.5 + (found - image) / (2 * size), f"ℓ∞ {size:.4g}"),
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
