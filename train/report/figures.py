"""What the report's figures share: their style, their legends and their files."""

import io
import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from matplotlib.transforms import Bbox
from PIL import Image

from certlight.train.report.groups import grouped

WIDTH, DPI, COLOURS = 10, 130, 10
STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "text.hinting": "none",  # so that text is as wide in the PDF as in the PNG, whose layout it keeps
    "pdf.fonttype": 42,  # publishers refuse type 3
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 9,
}


class Plot(NamedTuple):
    """`png` carries the caption, so that it can travel alone. `bare` is without it, and so is `pdf`."""

    name: str
    title: str
    caption: list[str]
    png: bytes = b""
    bare: bytes = b""
    pdf: bytes = b""


class Canvas:
    """A figure with so many `panels`, each `height` inches high, and at most `columns` in a row."""

    def __init__(self, panels: int, height: float, columns: int = 3) -> None:
        rows = math.ceil(panels / columns)
        columns = math.ceil(panels / rows)
        self.figure = Figure((WIDTH, rows * height), layout="constrained")
        self.panels: list[Axes] = [self.figure.add_subplot(rows, columns, place + 1) for place in range(panels)]

    def add_legend(self) -> None:
        """One for all panels, above them, where it covers nothing."""
        drawn = (zip(*panel.get_legend_handles_labels(), strict=True) for panel in self.panels)
        if entries := {label: handle for each in drawn for handle, label in each}:
            columns = max(1, min(len(entries), 140 // (max(map(len, entries)) + 7)))
            self.figure.legend(entries.values(), entries, loc="outside upper center", ncols=columns)
            self.figure.set_figheight(self.figure.get_figheight() + 0.2 * math.ceil(len(entries) / columns))

    def done(self, name: str, title: str, caption: list[str]) -> Plot:
        figure, height = self.figure, self.figure.get_figheight()
        lines = [line for text in caption for line in textwrap.wrap(text, 170, subsequent_indent="    ")]
        footer = 0.14 * len(lines) + 0.1
        share = footer / (height + footer)
        figure.set_figheight(height + footer)
        figure.get_layout_engine().set(rect=(0, share, 1, 1 - share))  # type: ignore[union-attr, call-arg]
        text = figure.text(0.01, 0.06 / (height + footer), "\n".join(lines), size=7.5, color="0.3", va="bottom")
        png, bare, pdf = io.BytesIO(), io.BytesIO(), io.BytesIO()
        figure.savefig(png, format="png", dpi=DPI, metadata={"Software": None})
        with Image.open(png) as picture:
            picture.crop((0, 0, picture.width, round(height * DPI))).save(bare, "png")
        text.remove()
        figure.set_layout_engine("none")
        above = Bbox([[0, footer], [WIDTH, height + footer]])
        figure.savefig(pdf, format="pdf", bbox_inches=above, metadata={"CreationDate": None, "Creator": None})
        return Plot(name, title, caption, png.getvalue(), bare.getvalue(), pdf.getvalue())


def label(text: str) -> str:
    """Matplotlib hides a label that starts with an underscore. The tables have a long one in full."""
    return " " + (text if len(text) <= 110 else f"{text[:50]}…{text[-59:]}")


def series_styles(labels: Sequence[str], scores: Sequence[float]) -> list[dict[str, Any]]:
    """A colour and a label for each. Where colours run out, the best few have them, and the others are grey."""
    best = list(range(len(labels)))
    if len(labels) > COLOURS:
        best = sorted(best, key=lambda place: -scores[place])[:5]
    others = {"color": "0.78", "label": label(f"{len(labels) - len(best)} others"), "zorder": 1.5}
    return [
        {"color": f"C{best.index(place)}", "label": label(text), "zorder": 2} if place in best else others
        for place, text in enumerate(labels)
    ]


def show_shares(panel: Axes, title: str, xlabel: str) -> None:
    panel.set(title=textwrap.fill(title, 44), xlabel=xlabel, ylim=(0, 1.02))
    panel.yaxis.set_major_formatter(PercentFormatter(1))


def captions(statements: Iterable[tuple[str, str]]) -> list[str]:
    """From pairs of who and what, with each statement made once."""
    lines = []
    for what, pairs in grouped(dict.fromkeys(statements), lambda pair: pair[1]).items():
        lines.append(f"{pairs[0][0] if len(pairs) == 1 else f'{len(pairs)} results'}: {what}")
    return lines[:8] + [f"The report's list of sources has {len(lines) - 8} more."] * (len(lines) > 8)
