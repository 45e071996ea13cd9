"""A table's columns of words. Each word is read as its place in the column's list of categories. Imports no torch."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from certlight.certify.errors import InputError
from certlight.certify.limits import MAX_CATEGORIES
from certlight.datamodules.classes import MISSING, check_spellings, in_sorted_order, number

if TYPE_CHECKING:
    from certlight.datamodules.sheets import Chunk, Sheet

_MOST_UNASKED = 100  # a column of more words may be names or free text


def find_categories(sheet: Sheet, columns: list[str], named: Collection[str]) -> dict[str, list[str]]:
    """Those of the `named` columns, and of each column that clearly holds nothing but words."""
    from certlight.datamodules.sheets import tidy

    named = {sheet.column(name) for name in named}
    if strange := named - set(columns):
        raise InputError(f"--categories names {min(strange)!r}, which is no input; leave it out")
    seen: dict[str, set[str]] = {name: set() for name in columns}
    rows = 0
    for chunk in sheet.chunks():
        rows += len(chunk.cells)
        for name in list(seen):
            cells = chunk.cells[:, sheet.places[name]]
            if name not in named and any(_is_like_a_number(cell) for cell in cells):
                del seen[name]
            elif len(seen[name]) <= MAX_CATEGORIES:
                seen[name].update(map(tidy, cells))
        if not seen:
            break
    found = {name: words for name, words in seen.items() if name in named or _are_words(words)}
    for name, words in found.items():
        what = f"{sheet.path}: the column {name!r} holds"
        if len(words) > MAX_CATEGORIES:
            raise InputError(f"{what} over {MAX_CATEGORIES:,} different words; leave it out with --ignore")
        if name not in named and len(words) > min(_MOST_UNASKED, rows / 2):
            raise InputError(
                f"{what} {len(words)} different words in {rows} rows, so they may be names; leave it out with "
                "--ignore, or if they are categories, say so with --categories"
            )
        check_spellings(sheet.path, words, f"values of {name!r}", "category")
    return {name: in_sorted_order(sorted(words)) for name, words in found.items()}


def _is_like_a_number(cell: str) -> bool:
    """Also an amount, a share or a date that cannot be read as one, such as $5 or 1,000."""
    has_only_digits = any(map(str.isdigit, cell)) and not any(map(str.isalpha, cell))
    return has_only_digits or not math.isnan(number(cell))


def _are_words(cells: set[str]) -> bool:
    """Not if all are missing, or start like numbers with a unit."""
    return any(cell.lower() not in MISSING and not cell.lstrip("+-−$€£¥. ")[:1].isdigit() for cell in cells)


def with_places(sheet: Sheet, chunk: Chunk, categories: dict[str, list[str]]) -> Chunk:
    """With each word of these columns replaced by the text of its place."""
    from certlight.datamodules.sheets import tidy

    cells = chunk.cells.copy() if categories else chunk.cells
    for name, words in categories.items():
        column = cells[:, sheet.places[sheet.column(name)]]
        places = {tidy(word): str(place) for place, word in enumerate(words)}
        if len(places) < len(words):
            raise InputError(
                f"two of the model's words for {name} differ only in spaces or accents; train it on tidy ones"
            )
        found = {cell: places.get(tidy(cell)) for cell in set(column)}
        if None in found.values():
            row = next(row for row, cell in enumerate(column) if found[cell] is None)
            raise InputError(
                f"{sheet.path}, line {chunk.lines[row]}: the model knows no {name} {column[row].strip()[:40]!r}, only "
                f"{', '.join(words)[:200]}; mend it, or remove the row"
            )
        column[:] = np.array([found[cell] for cell in column], dtype=object)
    return chunk._replace(cells=cells)
