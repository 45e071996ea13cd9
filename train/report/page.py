"""Writes the report's folder."""

import base64
from importlib.resources import files
from pathlib import Path

import jinja2

from certlight.train.report.plots import make_plots
from certlight.train.report.sources import Sources
from certlight.train.report.tables import Table, epoch_table, escape_markdown


def write_report(out: Path, sources: Sources, tables: list[Table]) -> Path:
    """Returns the page, which needs none of the files beside it."""
    plots, captions = make_plots(sources), [result.caption for result in sources.results]
    out.mkdir(parents=True, exist_ok=True)
    for plot in plots:
        (out / f"{plot.name}.png").write_bytes(plot.png)
    for table in (*tables, epoch_table(sources)):
        if table.rows:
            table.write_csv(out / f"{table.name}.csv")
    listed = "".join(f"- {escape_markdown(caption)}\n" for caption in captions)
    markdown = "\n".join(["# certlight report\n", listed, *(table.markdown() for table in tables)])
    (out / "report.md").write_text(markdown, encoding="utf-8")
    template = files("certlight.train.report").joinpath("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        incomplete=[run.label for run in sources.runs if run.status != "complete"]
        + [result.label for result in sources.results if result.status != "complete"],
        captions=captions,
        plots=[(plot, base64.b64encode(plot.png).decode()) for plot in plots],
        tables=tables,
    )
    (out / "report.html").write_text(page, encoding="utf-8")
    return out / "report.html"
