"""A table, and its forms in CSV, Markdown and LaTeX. Text in a cell never becomes a formula or markup."""

import csv
import io
import re
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from certlight.certify.results.summary import as_text, round_down

SHARES = ("clean", "certified", "upper", "low_95", "high_95", "abstained", "unproved", "certified_a", "certified_b")
RADII = ("radius", "mean_radius")
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "#$%&_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # the end of the row before would take these for its argument
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", '"': r"\texttt{\char34}"}
    | {"ε": r"$\varepsilon$", "σ": r"$\sigma$", "α": r"$\alpha$", "ℓ": r"$\ell$", "∞": r"$\infty$", "′": "$'$"}
    | {"±": r"$\pm$", "×": r"$\times$", "≤": r"$\le$", "°": r"$^\circ$", "·": r"$\cdot$"}
)


class Spread(NamedTuple):
    """One figure of several runs, of which `expected` might have had it. It is a share unless it is a `radius`."""

    values: Sequence[float]
    expected: int
    radius: bool = False

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def std(self) -> float | None:
        return stdev(self.values) if len(self.values) > 1 else None

    def __str__(self) -> str:
        mean, factor, digits = (round_down(self.mean), 1, 3) if self.radius else (f"{100 * self.mean:.2f}", 100, 2)
        spread = "" if self.std is None else f" ± {factor * self.std:.{digits}f}"
        return mean + spread + f" ({len(self.values)} of {self.expected})" * (len(self.values) < self.expected)


Cell = str | int | float | Spread | None


class Table(NamedTuple):
    """The first `text_columns` hold text, and the rest numbers. `SHARES` are fractions."""

    name: str
    title: str
    note: str
    header: tuple[str, ...]
    text_columns: int
    rows: list[tuple[Cell, ...]]

    def shown(self) -> list[list[str]]:
        return [[_show(*pair) for pair in zip(self.header, row, strict=True)] for row in self.rows]

    def csv(self) -> bytes:
        text = io.StringIO()
        csv.writer(text).writerows(map(_inert, row) for row in (self.header, *self.rows))
        return text.getvalue().encode("utf-8-sig")  # the byte-order mark makes spreadsheets read it as UTF-8

    def markdown(self) -> str:
        rule = ["---" if column < self.text_columns else "---:" for column in range(len(self.header))]
        header, *body = (map(escape_markdown, row) for row in (self.header, *self.shown()))
        lines = "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *body))
        return f"## {escape_markdown(self.title)}\n\n{lines}\n{escape_markdown(self.note)}\n"

    def latex(self, titled: bool = False) -> str:
        """A `tabular` for the package booktabs. The title and the note stand above it, as comments."""
        header, *body = (" & ".join(map(escape_latex, row)) + r" \\" for row in (self.header, *self.shown()))
        columns = "l" * self.text_columns + "r" * (len(self.header) - self.text_columns)
        title = [rf"\multicolumn{{{len(columns)}}}{{l}}{{{escape_latex(self.title)}}} \\"] * titled
        comments = (f"% {escape_latex(text)}" for text in (self.title, self.note))
        lines = *comments, rf"\begin{{tabular}}{{{columns}}}", *title, r"\toprule", header, r"\midrule", *body
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", text)


def _show(column: str, cell: Cell) -> str:
    if not isinstance(cell, float):
        return "" if cell is None else one_line(str(cell))
    if column == "p_value":
        return f"{cell:.2g}"
    return f"{cell:.2%}" if column in SHARES else round_down(cell) if column in RADII else f"{cell:.2f}"


def _inert(cell: Cell) -> Cell:
    return as_text(cell) if isinstance(cell, str) else cell


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", " ".join(text.splitlines()))


def escape_latex(text: str) -> str:
    escaped = re.sub("-(?=-)", "-{}", one_line(text).translate(_LATEX))  # or they would merge into a dash
    return re.sub(r"\$\\ell\$(?:\$(\\infty)\$|(\d))", r"$\\ell_{\1\2}$", escaped)
