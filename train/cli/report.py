"""`report DIR…`: tables, plots and a page."""

from pathlib import Path

from certlight.train.cli.parsing import Parser

FEW = 4  # up to so many results, the terminal shows their details too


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
    from certlight.train.report.details import narrowed
    from certlight.train.report.page import Report
    from certlight.train.report.sources import read_sources

    report = Report(read_sources([Path(path).expanduser() for path in args.paths]))
    page = report.write(Path(args.out).expanduser())
    tables = list(report.headline)
    if len(report.sources.results) <= FEW or not tables:
        tables += [
            narrowed(report.titled(table))._replace(note="")
            for table in report.details
            if table.name in ("accuracy", "runs")
        ]

    for table in tables:
        say(table.title, style="bold")
        print_table(table.header, table.shown(), text_columns=table.text_columns)
        say(table.note + "\n" * bool(table.note))
    if 0 < len(report.pairs.rows) <= FEW:
        say(report.pairs.title, style="bold")
        for a, b, at, _, share_a, share_b, only_a, only_b, p in report.pairs.shown():
            say(f"At {at}, with p = {p} by McNemar's exact test:")
            say(f"  {share_a}, {only_a} of its own: {a}\n  {share_b}, {only_b} of its own: {b}\n")
    say(f"The page is {page}, with its tables and figures beside it.")
