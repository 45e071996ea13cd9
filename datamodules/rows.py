"""Tables with a header, as spreadsheets and pandas save them."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from charset_normalizer import from_bytes

from certlight.certify.errors import InputError, first_line
from certlight.datamodules.lazy import Lazy
from certlight.datamodules.reading import Reading, Split, check_size, unlabelled

SUFFIXES = (".csv", ".tsv")
_LARGEST = float(np.finfo(np.float32).max)


class Table(NamedTuple):
    split: Split
    columns: list[str]
    classes: list[str] | None


class _Sheet(NamedTuple):
    path: Path
    columns: dict[str, list[str]]
    lines: list[int]
    decimal_comma: bool

    def column(self, name: str) -> str:
        """The header's own spelling of `name`."""
        if name in self.columns:
            return name
        alike = [own for own in self.columns if own.lower() == name.strip().lower()]
        if len(alike) != 1:
            raise InputError(f"{self.path} has no column {name!r}; its columns are {', '.join(self.columns)[:300]}")
        return alike[0]

    def number(self, cell: str) -> float:
        """NaN for anything else."""
        if self.decimal_comma and "." in cell:  # it could part thousands
            return math.nan
        cell = {"true": "1", "false": "0"}.get(cell.lower(), cell).replace("−", "-")
        try:
            return float(cell.replace(",", ".") if self.decimal_comma else cell)
        except ValueError:
            return math.nan

    def numbers(self, name: str) -> list[float]:
        values = list(map(self.number, self.columns[name]))
        for line, cell, value in zip(self.lines, self.columns[name], values, strict=True):
            if not abs(value) <= _LARGEST:
                example = "1234,5" if self.decimal_comma else "1234.5"
                raise InputError(
                    f"{self.path}, line {line}: the column {name!r} holds {cell[:40]!r}, which is not a number like "
                    f"{example}; mend it, or drop the column, or if it holds the classes, name it with --label"
                )
        return values


def read_table(path: Path, reading: Reading) -> Table:
    """The rows as float32, with their classes if `reading` names a column for them."""
    sheet = _read_sheet(path)
    label = reading.label and sheet.column(reading.label)
    columns = list(map(sheet.column, reading.columns)) if reading.columns else [c for c in sheet.columns if c != label]
    if not columns:
        raise InputError(f"{path} has no column beside its labels; add the inputs")
    x = Lazy.of(torch.tensor([sheet.numbers(name) for name in columns], dtype=torch.float32).T.contiguous())
    if not (label and reading.labelled):
        return Table(unlabelled(x), columns, reading.classes)
    y, classes = _labels(sheet, label, reading.classes)
    return Table((x, torch.tensor(y)), columns, classes)


def _labels(sheet: _Sheet, column: str, known: list[str] | None) -> tuple[list[int], list[str] | None]:
    """Whole numbers from 0 are class numbers. Other names are numbered in sorted order, unless they are `known`."""

    def spelt(name: str) -> str:
        return str(int(value)) if (value := sheet.number(name)).is_integer() else name

    names = list(map(spelt, sheet.columns[column]))
    if "" in names:
        raise InputError(f"{sheet.path}, line {sheet.lines[names.index('')]}: the label is missing; fill it in")
    if known is None:
        if all(name.isdecimal() for name in names):
            return list(map(int, names)), None
        if any(sheet.number(name) % 1 > 0 for name in names):
            raise InputError(
                f"{sheet.path}: {column!r} holds fractions, not classes; for a regression, give --tolerance"
            )
        _check_spellings(sheet.path, set(names))
        known = sorted(set(names), key=lambda name: (np.nan_to_num(sheet.number(name)), name))
    position = {spelt(name): label for label, name in enumerate(known)}
    if strange := set(names) - position.keys():
        raise InputError(f"{sheet.path}: the model has no class {min(strange)!r}, only {', '.join(known)[:200]}")
    return [position[name] for name in names], known


def _check_spellings(path: Path, names: set[str]) -> None:
    seen: dict[str, str] = {}
    for name in sorted(names):
        if (other := seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)) != name:
            raise InputError(f"{path}: the labels {other!r} and {name!r} may be one class; spell them alike, or apart")


def _read_sheet(path: Path) -> _Sheet:
    check_size(path, 20 * path.stat().st_size)
    decoded = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    text = unicodedata.normalize("NFC", str(decoded or "")).lstrip("\ufeff \r\n")
    text = re.sub(r"\Asep=.", "", text)  # Excel's hint, on a line of its own
    delimiter = max(",;\t", key=lambda mark: len(next(csv.reader(text.lstrip().splitlines()[:1], delimiter=mark), [])))
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if any(map(str.strip, row))]
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as a table ({first_line(error)}); save it as CSV") from None
    if len(rows) < 2 or "\0" in text:
        raise InputError(f"{path} has no rows of text under a header; save it as CSV, with the columns' names first")
    (_, header), *rows = rows
    # pandas writes its index first, under no name, and spreadsheets may add empty columns.
    named = {name: place for place, name in enumerate(header) if name and (place or name != "Unnamed: 0")}
    if twice := [name for name in named if header.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]!r}; its first line must give each a name of its own")
    for line, row in rows:
        too_short = len(row) <= max(named.values(), default=0)
        if too_short or any(cell and not name for cell, name in zip_longest(row[1:], header[1:])):
            raise InputError(
                f"{path}, line {line}: its cells do not match the {len(named)} named columns; "
                "mend it, or remove any lines above the header"
            )
    columns = {name: [row[place] for _, row in rows] for name, place in named.items()}
    cells = [cell for column in columns.values() for cell in column]
    sheet = _Sheet(path, columns, [line for line, _ in rows], delimiter == ";" and _has_decimal_commas(path, cells))
    counted = list(named) == [str(place) for place in range(len(named))]  # pandas' own names
    if not counted and all(math.isfinite(sheet.number(name)) for name in named):
        raise InputError(f"{path} starts with numbers, so it has no header; add a first line that names the columns")
    return sheet


def _has_decimal_commas(path: Path, cells: list[str]) -> bool:
    """For a table with semicolons, as spreadsheets save it where the comma is the decimal mark."""
    if any(re.fullmatch(r"[-−+]?[\d.]*,\d+([eE][-+]?\d+)?", cell) for cell in cells):
        return True
    dotted = [cell for cell in cells if re.fullmatch(r"[-−+]?\d*\.[\d.]+", cell)]
    if dotted and all(re.fullmatch(r"[-−+]?[1-9]\d{0,2}(\.\d{3})+", cell) for cell in dotted):
        raise InputError(
            f"{path}: does the point in {dotted[0]} part thousands? Drop it if so, or else part cells by commas"
        )
    return False


def by_column(factors: Mapping[str, float], columns: list[str] | None) -> list[float]:
    """A factor for each column, which is 1 where none is named."""
    if not columns:
        raise InputError("eps_scale names columns, but the data is no table; give a number for each input")
    if strange := factors.keys() - set(columns):
        raise InputError(f"eps_scale names {min(strange)!r}, but the inputs are {', '.join(columns)[:300]}")
    return [float(factors.get(name, 1)) for name in columns]
