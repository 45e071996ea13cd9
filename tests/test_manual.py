"""The pages that are made from the code, or point into it."""

import re
import runpy
from pathlib import Path

import certlight

DOCS = Path(__file__).parents[1] / "docs"


def test_the_api_reference_is_that_of_todays_docstrings():
    page = runpy.run_path(str(DOCS / "tools/api.py"))["page"]()
    assert all(f"### `{name}`" in page for name in certlight.__all__)
    assert (DOCS / "api.md").read_text(encoding="utf-8") == page, "run python docs/tools/api.py"


def test_each_symbols_names_are_in_its_file():
    rows = re.findall(r"\| ([^|]+) \| \[`\S+`\]\((\S+)\) \|", (DOCS / "symbols.md").read_text(encoding="utf-8"))
    assert len(rows) > 30
    for names, file in rows:
        words = set(re.findall(r"\w+", (DOCS / file).read_text(encoding="utf-8")))
        assert set(re.findall(r"`(\w+)`", names)) <= words, file
