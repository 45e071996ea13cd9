"""The cells of a table's file, as text, a chunk of rows at a time. pandas parses them."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd

from certlight.certify.errors import InputError, first_line
from certlight.datamodules.reading import UCI_SUFFIXES

CHUNK_CELLS = 2**18
_LEAST_ROWS = 32  # pandas has a cost for each column of a chunk, which would make fewer rows quadratic in columns
_SEPARATORS = "\t;,"  # the earlier ones are the less likely to stand inside a cell
_QUOTED = re.compile(r'(?<![^\t;, ])"[^"]*"')


class Chunk(NamedTuple):
    cells: np.ndarray  # strings, in rows and columns
    lines: np.ndarray  # each row's line in the file


def tidy(text: str) -> str:
    """Without spaces around it, and with accents composed, which macOS stores apart."""
    return unicodedata.normalize("NFC", text.strip())


class Sheet:
    """A table whose first line that is not blank names the columns, unless a `header` does.

    In UCI's files, a line that starts with | is a comment, and a row may end in a full stop.

    Attributes:
        places: The position of each named column.
    """

    def __init__(self, path: Path, encoding: str | None, header: list[str] | None = None) -> None:
        self.path = path
        self._encoding = encoding or "utf-8"
        self._is_uci = path.suffix in UCI_SUFFIXES
        self._header_lines = 0 if header else 1
        if self._is_uci and not header:
            raise InputError(
                f"a {path.suffix} file has no header, so name all columns of {path} with --header; if its first line "
                "does name them, rename it to .csv"
            )
        with self._opened() as file:
            self._skipped, self.separator = self._start(file, len(header or ()))
        with self._opened(self._skipped) as file:
            first = [tidy(cell) for cell in self._parsed(file, nrows=1).to_numpy()[0]]
        if header:
            header = [tidy(name) for name in header]
            self._check_is_a_row(first, header)
        else:
            # pandas' index, after it was read and saved again
            header = ["", *first[1:]] if first[0] == "Unnamed: 0" else first
        self._width = len(header)
        self.places = {name: place for place, name in enumerate(header) if name}
        if twice := [name for name, count in Counter(header).items() if name and count > 1]:
            raise InputError(f"{path} has two columns named {twice[0]!r}; its header must give each its own name")

    def _check_is_a_row(self, first: list[str], header: list[str]) -> None:
        if len(first) < len(header) or any(first[len(header) :]) or len(first) > len(header) + 1:
            raise InputError(
                f"{self.path}, line {self._skipped + 1}: it has {len(first)} cells, and --header has {len(header)} "
                "names; name every column, the labels' too, and remove any lines above the first row"
            )
        if {name.casefold() for name in header} <= {cell.casefold() for cell in first}:
            raise InputError(f"{self.path} has a header of its own; save it as .csv, and leave out --header")

    def column(self, name: str) -> str:
        """The header's own spelling of `name`."""
        if name in self.places:
            return name
        alike = self._in_any_case.get(tidy(name).casefold(), [])
        if len(alike) != 1:
            raise InputError(
                f"{self.path} has no column {name!r}; its columns are {', '.join(self.places)[:300]}. "
                "If that line is a title, remove the lines above the header"
            )
        return alike[0]

    def chunks(self) -> Iterator[Chunk]:
        """The rows under the header, without the blank ones."""
        # pandas cuts off a row that is too long if it starts a chunk, so one spare column shows such rows.
        columns = range(self._width + 1)
        named = set(self.places.values())
        unnamed = [place for place in columns[1:] if place not in named]  # an unnamed first column is an index
        size = max(_LEAST_ROWS, CHUNK_CELLS // self._width)
        with self._opened(self._skipped) as file:
            for frame in self._parsed(file, names=columns, chunksize=size):
                cells = frame.to_numpy()
                rows = frame.index.to_numpy()
                if self._is_uci:
                    cells = _without_uci_marks(cells, self._width)
                kept = (rows >= self._header_lines) & ~_are_blank(cells)
                chunk = Chunk(cells[kept], rows[kept] + self._skipped + 1)
                too_long = ~_are_blank(chunk.cells[:, unnamed])
                if too_long.any():
                    raise self._mismatch(chunk.lines[too_long][0])
                if "" in chunk.cells[:, max(named)] and self._first_short_line:
                    raise self._mismatch(self._first_short_line)
                if kept.any():
                    yield chunk

    @cached_property
    def _first_short_line(self) -> int | None:
        """pandas fills a short row with empty cells at its end, though the cell that it lacks may be any."""
        width = max(self.places.values()) + 1
        with self._opened(self._skipped) as file:
            rows = enumerate(csv.reader(file, delimiter=self.separator, skipinitialspace=True), self._skipped + 1)
            return next((line for line, row in rows if len(row) < width and self._is_filled("".join(row))), None)

    def _is_filled(self, line: str) -> bool:
        return bool(line.strip(_SEPARATORS + " \n")) and not (self._is_uci and line.startswith("|"))

    @cached_property
    def _in_any_case(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.places:
            names.setdefault(name.casefold(), []).append(name)
        return names

    def _start(self, file: IO[str], named: int) -> tuple[int, str]:
        """The number of lines above the table, and the mark between cells. With no header, so many are `named`."""
        lines = ((number, line.lstrip("\ufeff")) for number, line in enumerate(file))
        filled = list(islice(((number, line) for number, line in lines if self._is_filled(line)), 3))
        hint = re.fullmatch(r'"?sep=(.)"?\s*', filled[0][1]) if filled else None  # Excel's, on a line of its own
        if hint:
            filled.pop(0)
        if len(filled) <= self._header_lines:
            raise self.no_rows()
        above, header = filled[0]
        if "\0" in header:
            raise self._wrong_encoding()
        if hint:
            return above, hint[1]
        if named:
            return above, _mark_in(header, named)
        header = _QUOTED.sub("", header)
        row = _QUOTED.sub("", filled[1][1])
        present = [mark for mark in _SEPARATORS if mark in header]
        matching = [mark for mark in present if row.count(mark) == header.count(mark)]
        if matching:
            return above, matching[0]
        # The first row is faulty, and will be refused; or there is only one column, and any mark serves.
        return above, max(",;\t", key=(header + row).count) if present else ","

    def _parsed(self, file: IO[str], **options: Any) -> Any:
        as_text = {"dtype": object, "na_filter": False, "skipinitialspace": True, "skip_blank_lines": False}
        return pd.read_csv(file, sep=self.separator, header=None, low_memory=False, **as_text, **options)

    @contextmanager
    def _opened(self, skipped: int = 0) -> Iterator[IO[str]]:
        try:
            file = self.path.open(encoding=self._encoding)
        except LookupError:
            raise InputError(f"--encoding {self._encoding} is not known; give one such as cp1252 or utf-16") from None
        try:
            with file:
                for _ in range(skipped):
                    file.readline()
                yield file
        except UnicodeError:
            raise self._wrong_encoding() from None
        except (pd.errors.ParserError, pd.errors.EmptyDataError, csv.Error) as error:
            if line := re.search(r"fields in line (\d+)", str(error)):
                raise self._mismatch(int(line[1]) + skipped) from None
            raise InputError(f"{self.path} cannot be read as a table ({first_line(error)}); save it as CSV") from None

    def no_rows(self) -> InputError:
        if not self._header_lines:
            return InputError(f"{self.path} has no rows; give a table with one line for each")
        return InputError(f"{self.path} has no rows under a header; save it as CSV, with the columns' names first")

    def _wrong_encoding(self) -> InputError:
        return InputError(
            f"{self.path} is not text in {self._encoding}; save it as CSV UTF-8, or give --encoding, such as cp1252 "
            "for Excel in Western languages, gbk, shift_jis or utf-16"
        )

    def _mismatch(self, line: int) -> InputError:
        return InputError(
            f"{self.path}, line {line}: its cells do not match the {len(self.places)} named columns; "
            "mend it, or remove any lines above the header"
        )


def _mark_in(row: str, columns: int) -> str:
    """The one that parts it into so many cells. Only such a table may have spaces between them."""
    bare = _QUOTED.sub("_", row).strip(" \n")
    counts = {mark: bare.count(mark) for mark in _SEPARATORS}
    if not re.search(r"[\t;]|,(?!\d)", bare):  # or else its spaces are part of its cells
        counts[" "] = len(re.findall(" +", bare))
    matching = (mark for mark, count in counts.items() if count == columns - 1)
    return next(matching, max(counts, key=counts.__getitem__))


def _without_uci_marks(cells: np.ndarray, width: int) -> np.ndarray:
    cells = cells.copy()
    cells[[cell.startswith("|") for cell in cells[:, 0]]] = ""
    cells[:, width - 1] = [cell.strip().removesuffix(".") or cell for cell in cells[:, width - 1]]
    return cells


def _are_blank(cells: np.ndarray) -> np.ndarray:
    """For each row, whether it holds only spaces. Most rows are settled by their first cell."""
    blank = np.ones(len(cells), dtype=bool)
    for column in cells.T:
        blank[blank] = [not cell.strip() for cell in column[blank]]
        if not blank.any():
            break
    return blank
