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
        out.mkdir(parents=True, exist_ok=True)
        for plot in (*plots, *examples):
            (out / f"{plot.name}.png").write_bytes(plot.png)
            (out / f"{plot.name}.pdf").write_bytes(plot.pdf)
        others = [table for table in (self.pairs, self._changes, *self.details) if table.rows]
        for table in (*others, group_table(self.sources, self._answers), epoch_table(self.sources)):
            if table.rows:
                table.write_csv(out / f"{table.name}.csv")
        others = [self.titled(table) for table in others]
        latex = {table.name: table.latex() for table in others}
        latex["groups"] = "\n\\medskip\n\n".join(table.latex(len(self.headline) > 1) for table in self.headline)
        for name in filter(latex.get, latex):
            (out / f"{name}.tex").write_text(latex[name], encoding="utf-8")
        listed = "".join(f"- {escape_markdown(line)}\n" for line in self._listed())
        parts = "# certlight report\n", *(table.markdown() for table in (*self.headline, *others)), "## Sources\n"
        (out / "report.md").write_text("\n".join([*parts, listed]), encoding="utf-8")
        (out / "report.html").write_text(self._page(plots, examples, others), encoding="utf-8")
        return out / "report.html"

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
