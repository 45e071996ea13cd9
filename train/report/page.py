"""Puts the report together, and writes its folder."""

import base64
import warnings
from importlib.resources import files
from pathlib import Path

import jinja2
import matplotlib

from certlight.train.report.comparisons import class_table, pair_table
from certlight.train.report.details import detail_tables, epoch_table
from certlight.train.report.epoch_plots import epoch_plots
from certlight.train.report.examples import example_plots, example_table
from certlight.train.report.figures import STYLE, Plot
from certlight.train.report.groups import answers, group_table
from certlight.train.report.result_plots import result_plots
from certlight.train.report.sources import Sources
from certlight.train.report.tables import Table, escape_markdown

_PAGE_ROWS = 1000  # of a table; its CSV file has all


class Report:
    """What there is to say of some sources.

    Attributes:
        headline: The answer's tables.
        details: The others. Their first column has the names of the sources' folders.
    """

    def __init__(self, sources: Sources) -> None:
        self.sources, self._answers = sources, answers(sources)
        self.headline = [answer.table() for answer in self._answers]
        self.pairs, self._changes = pair_table(sources), example_table(sources)
        self.details = [table for table in (*detail_tables(sources), class_table(sources)) if table.rows]

    def write(self, out: Path) -> Path:
        """Returns the page, which needs none of the files beside it."""
        plots, examples = self._plots()
        others = [table for table in (self.pairs, self._changes, *self.details) if table.rows]
        sheets = (*others, group_table(self.sources, self._answers), epoch_table(self.sources))
        contents = {f"{table.name}.csv": table.csv() for table in sheets if table.rows}
        for plot in (*plots, *examples):
            contents |= {f"{plot.name}.png": plot.png, f"{plot.name}.pdf": plot.pdf}
        others = [self.titled(table) for table in others]
        texts = {f"{table.name}.tex": table.latex() for table in others}
        texts["groups.tex"] = "\n\\medskip\n\n".join(table.latex(len(self.headline) > 1) for table in self.headline)
        texts |= {"report.md": self._markdown(others), "report.html": self._page(plots, examples, others)}
        _replace_files(out, contents | {name: text.encode() for name, text in texts.items() if text})
        return out / "report.html"

    def _markdown(self, others: list[Table]) -> str:
        tables = (table.markdown() for table in (*self.headline, *others))
        listed = "".join(f"- {escape_markdown(line)}\n" for line in self._listed())
        return "\n".join(["# certlight report\n", *tables, "## Sources\n", listed])

    def _plots(self) -> tuple[list[Plot], list[Plot]]:
        # A name in a script that the font lacks shows as boxes in a plot; the page has it as text.
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            results = list(result_plots(self._answers))
            first = sum(plot.name == "groups" for plot in results)
            plots = [*results[:first], *epoch_plots(self.sources.runs), *results[first:]]
            return plots, list(example_plots(self.sources))

    def titled(self, table: Table) -> Table:
        """For people, with what each source is in place of where it lies."""
        if table.header[0] != "name" or table.name == "runs":
            return table
        titles: dict[object, str] = {result.name: result.title for result in self.sources.results}
        return table._replace(rows=[(titles[name], *rest) for name, *rest in table.rows])

    def _listed(self) -> list[str]:
        return [
            result.caption + f" (in {result.name})" * (result.name != result.title) for result in self.sources.results
        ]

    def _page(self, plots: list[Plot], examples: list[Plot], others: list[Table]) -> str:
        environment = jinja2.Environment(autoescape=True, trim_blocks=True)
        environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
        template = files("certlight.train.report").joinpath("page.html").read_text(encoding="utf-8")
        return environment.from_string(template).render(
            incomplete=[each.label for each in self.sources.all if each.status != "complete"],
            headline=self.headline,
            plots=plots,
            examples=examples,
            others=others,
            sources=self._listed(),
            most_rows=_PAGE_ROWS,
        )


def _replace_files(out: Path, contents: dict[str, bytes]) -> None:
    """An earlier report's other files are removed, or a paper could mix the two. No file of the user's is."""
    out.mkdir(parents=True, exist_ok=True)
    listing = out / ".report_files"
    earlier = listing.read_text(encoding="utf-8").split() if listing.exists() else []
    for path in out.iterdir():
        if path.name in earlier and path.name not in contents:
            path.unlink()
    listing.write_text("\n".join(contents), encoding="utf-8")
    for name, content in contents.items():
        (out / name).write_bytes(content)
