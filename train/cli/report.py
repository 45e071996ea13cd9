"""`report DIR…`: tables, plots and a page."""

from pathlib import Path

from certlight.train.cli.parsing import Parser


def main(argv: list[str]) -> None:
    parser = Parser(prog="certlight report", description="Print a table, and write a page with plots and tables.")
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="DIR",
        help="runs, result folders, folders that hold them, or CERTIFY logs in the format of Cohen et al.",
    )
    parser.add_argument("--out", default="results/report", metavar="DIR", help="where the page and its files go")
    args = parser.parse_args(argv)

    from certlight.train.cli.display import print_table, say
    from certlight.train.report.page import write_report
    from certlight.train.report.sources import read_sources
    from certlight.train.report.tables import make_tables, narrowed

    sources = read_sources([Path(path).expanduser() for path in args.paths])
    tables = make_tables(sources)
    page = write_report(Path(args.out).expanduser(), sources, tables)
    for result in sources.results:
        say(result.caption)
    for table in map(narrowed, tables):
        say(f"\n{table.title}", style="bold")
        print_table(table.header, table.shown(), text_columns=table.text_columns)
    say(f"\nThe page is {page}")
