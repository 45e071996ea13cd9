"""Tables, as spreadsheets, pandas and UCI save them. Imports no torch, and pandas only to read one."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from certlight.certify.errors import InputError
from certlight.certify.limits import MAX_CLASSES
from certlight.datamodules.classes import MISSING, check_spellings, in_sorted_order, number, positions, spelt
from certlight.datamodules.reading import Reading
from certlight.datamodules.words import find_categories, with_places

if TYPE_CHECKING:
    from certlight.datamodules.sheets import Chunk, Sheet

SUFFIXES = (".csv", ".tsv")
_LARGEST = float(np.finfo(np.float32).max)
_TOTALS = {"total", "totals", "grand total", "sum"}


class Table(NamedTuple):
    x: np.ndarray  # in a temporary file, so that a table may be larger than memory
    y: np.ndarray | None
    columns: list[str]
    classes: list[str] | None
    categories: dict[str, list[str]]


def read_table(path: Path, reading: Reading) -> Table:
    """The inputs as they are, with their classes if `reading` names a column for them."""
    from certlight.datamodules.sheets import Sheet

    sheet = Sheet(path, reading.encoding, reading.header)
    if not reading.header:
        _check_header(sheet)
    label = None
    with suppress(InputError) if reading.may_lack_label else nullcontext():
        label = sheet.column(reading.label) if reading.label else None
    columns = _input_columns(sheet, label, reading)
    is_for_training = reading.categorical is not None
    remedy = "mend it, or leave the column out with --ignore, or if it holds the classes, name it with --label"
    if is_for_training:
        remedy += ", or if it holds categories, with --categories"
    inputs = _Numbers(sheet, columns, remedy)
    categories = reading.categories or {}
    if is_for_training and not reading.columns:
        categories = find_categories(sheet, columns, reading.categorical or ())
    labels: _Labels | _Targets | None = None
    if label and reading.labelled:
        labels = _Targets(inputs.for_column(label)) if reading.targets else _Labels(sheet, label, reading.classes)
    dtype = np.float64 if reading.float64 else np.float32
    with TemporaryFile() as file:
        chunk = None
        for chunk in sheet.chunks():
            file.write(inputs.read(with_places(sheet, chunk, categories)).astype(dtype).tobytes())
            if labels:
                labels.add(chunk)
        if chunk is None:
            raise sheet.no_rows()
        file.flush()
        x = np.memmap(file, dtype, "r").reshape(-1, len(inputs.columns))
    inputs.check_marks()
    _check_no_totals(sheet, chunk, labels.repeated() if labels else set(), reading.classes or [])
    y, classes = labels.numbered() if labels else (None, reading.classes)
    return Table(x, y, columns, classes, {sheet.column(name): words for name, words in categories.items()})


def _check_header(sheet: Sheet) -> None:
    names = list(sheet.places)
    by_pandas = names == [str(place) for place in range(len(names))]
    if not by_pandas and all(math.isfinite(number(name.replace(",", "."))) for name in names):
        raise InputError(f"{sheet.path} starts with numbers, so it has no header; name all its columns with --header")


def _input_columns(sheet: Sheet, label: str | None, reading: Reading) -> list[str]:
    if reading.columns:
        columns = [sheet.column(name) for name in reading.columns]
        if needed := {label, *(reading.ignore or ())} & set(columns):
            raise InputError(f"the model takes the column {needed.pop()!r} as an input; leave it among the inputs")
        return columns
    left_out = {label, *map(sheet.column, reading.ignore or ())}
    columns = [name for name in sheet.places if name not in left_out]
    if not columns:
        raise InputError(f"{sheet.path} has no column beside its labels and those that are ignored; add the inputs")
    return columns


def _check_no_totals(sheet: Sheet, last: Chunk, repeated: set[str], classes: list[str]) -> None:
    """A spreadsheet's last row may sum the others. A word that other rows have too is a class or a category."""
    for column in last.cells.T:
        cell = column[-1].strip()
        if cell.lower().rstrip(":") in _TOTALS and column[-1] not in column[:-1] and cell not in (*repeated, *classes):
            raise InputError(f"{sheet.path}, line {last.lines[-1]}: {cell!r} marks a row of totals; remove that row")


class _Numbers:
    """Reads columns of numbers. Unless commas part the cells, the decimal mark may be a comma."""

    def __init__(self, sheet: Sheet, columns: list[str], remedy: str) -> None:
        self.columns = columns
        self._remedy = remedy  # for a cell that is no number
        self._sheet = sheet
        self._places = [sheet.places[name] for name in columns]
        self._examples: dict[str, str] = {}  # for each mark, a cell that has it
        self._decimal: set[str] = set()  # the marks that stood where they cannot part thousands

    def for_column(self, column: str) -> _Numbers:
        """A reader of another column, whose decimal marks are checked together with these."""
        other = _Numbers(self._sheet, [column], "mend it, or remove the row")
        other._examples = self._examples
        other._decimal = self._decimal
        return other

    def read(self, chunk: Chunk) -> np.ndarray:
        cells = chunk.cells[:, self._places]
        if self._sheet.separator != ",":
            self._note_marks(cells)
        values = np.stack([self._column(column) for column in cells.T], axis=1)
        unread = np.argwhere(~(np.abs(values) <= _LARGEST))
        if len(unread):
            row, column = unread[0]
            example = "1234,5" if "," in self._examples else "1234.5"
            raise InputError(
                f"{self._sheet.path}, line {chunk.lines[row]}: the column {self.columns[column]!r} holds "
                f"{cells[row, column].strip()[:40]!r}, which is not a number like {example}; {self._remedy}"
            )
        return values

    def _column(self, cells: np.ndarray) -> np.ndarray:
        with suppress(ValueError):
            return cells.astype(np.float64)
        if self._sheet.separator == ",":
            return np.array([number(cell) for cell in cells])
        return np.array([number(cell.replace(",", ".")) for cell in cells])

    def _note_marks(self, cells: np.ndarray) -> None:
        text = "\n".join(cells.ravel())
        for mark in {".", ","} - self._decimal:
            if mark not in text:
                continue
            for cell in (cell.strip() for cell in cells.ravel() if mark in cell):
                self._examples.setdefault(mark, cell)
                if not re.fullmatch(r"[-−+]?[1-9]\d{0,2}[.,]\d{3}", cell):
                    self._decimal.add(mark)
                    break

    def check_marks(self) -> None:
        """Refuse a table in which a point or a comma could part thousands."""
        path = self._sheet.path
        if len(self._examples) == 2:
            raise InputError(
                f"{path} holds both {self._examples['.']} and {self._examples[',']}; write all numbers with one "
                "decimal mark, and with no mark between thousands"
            )
        # Spreadsheets part cells by semicolons where the decimal mark is a comma.
        unusual = "." if self._sheet.separator == ";" else ","
        if unusual in self._examples and unusual not in self._decimal:
            raise InputError(
                f"{path}: does the mark in {self._examples[unusual]} part thousands? Drop it if so, or else save the "
                "table with decimal points, and commas between its cells"
            )


class _Targets:
    """Collects a regression's column."""

    def __init__(self, numbers: _Numbers) -> None:
        self._numbers = numbers
        self._rows: list[np.ndarray] = []

    def add(self, chunk: Chunk) -> None:
        self._rows.append(self._numbers.read(chunk))

    def repeated(self) -> set[str]:
        return set()

    def numbered(self) -> tuple[np.ndarray, None]:
        return np.concatenate(self._rows), None


class _Labels:
    """Collects a column of labels, and numbers them once all are known."""

    def __init__(self, sheet: Sheet, column: str, classes: list[str] | None) -> None:
        self._sheet = sheet
        self._column = column
        self._classes = classes
        self._codes: dict[str, int] = {}  # each name's number, in the order in which they came
        self._first_lines: dict[str, int] = {}
        self._rows: list[np.ndarray] = []

    def add(self, chunk: Chunk) -> None:
        import pandas as pd

        rows, cells = pd.factorize(chunk.cells[:, self._sheet.places[self._column]])
        first_rows = np.unique(rows, return_index=True)[1]
        codes = [self._code(cell.strip(), line) for cell, line in zip(cells, chunk.lines[first_rows], strict=True)]
        self._rows.append(np.array(codes, dtype=np.int32)[rows])

    def _code(self, cell: str, line: int) -> int:
        value = number(cell if self._sheet.separator == "," else cell.replace(",", "."))
        name = unicodedata.normalize("NFC", str(int(value)) if value.is_integer() and "," in cell else cell)
        if name not in self._codes:
            if self._classes is None and (value % 1 > 0 or len(self._codes) == MAX_CLASSES):
                what = "fractions" if value % 1 > 0 else f"over {MAX_CLASSES:,} different values"
                remedy = "for a regression, give --tolerance"
                raise InputError(f"{self._sheet.path}: {self._column!r} holds {what}, not classes; {remedy}")
            self._codes[name] = len(self._codes)
            self._first_lines[name] = line
        return self._codes[name]

    def repeated(self) -> set[str]:
        """The names that stand in a row before the last."""
        last = self._rows[-1][-1]
        is_alone = sum(int((rows == last).sum()) for rows in self._rows) == 1
        return {name for name, code in self._codes.items() if code != last or not is_alone}

    def numbered(self) -> tuple[np.ndarray, list[str] | None]:
        """Unless the model lists its classes, whole numbers from 0 are class numbers, and other names are sorted."""
        names = list(self._codes)
        classes = self._classes
        self._check_none_missing([name for name in names if name not in (classes or ())])
        if not any(math.isnan(number(name)) for name in names):  # beside a word, `008` and `True` are words too
            names = [spelt(name) for name in names]
        if classes is None and all(name.isdecimal() and int(name) < 2**31 for name in names):
            numbers = [int(name) for name in names]
        else:
            if classes is None:
                check_spellings(self._sheet.path, names)
                classes = in_sorted_order(set(names))
            numbers = positions(self._sheet.path, names, classes)
        return np.array(numbers, dtype=np.int64)[np.concatenate(self._rows)], classes

    def _check_none_missing(self, names: list[str]) -> None:
        words = [name for name in names if math.isnan(number(name))]
        for name in words:
            # Among words, these are ordinary names of classes.
            among_numbers = name.lower() in ("none", "-", ".") and len(words) == 1 < len(names)
            if name.lower() in MISSING or among_numbers:
                remedy = "fill it in, or remove the row"
                if name:
                    remedy += f"; if {name!r} is a class, list all with --classes (for fit, --data.class_names)"
                raise InputError(f"{self._sheet.path}, line {self._first_lines[name]}: the label is missing; {remedy}")


def by_column(factors: Mapping[str, float], columns: list[str] | None) -> list[float]:
    """A factor for each column, which is 1 where none is named."""
    if not columns:
        raise InputError("eps_scale names columns, but the data is no table; give a number for each input")
    if strange := factors.keys() - set(columns):
        raise InputError(f"eps_scale names {min(map(str, strange))!r}, but the inputs are {', '.join(columns)[:300]}")
    return [factors.get(name, 1.0) for name in columns]
