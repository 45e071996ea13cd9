"""The `instances.csv` of a VNN-COMP benchmark: a network, a query and a time limit on each line."""

import csv
from argparse import ArgumentTypeError
from pathlib import Path
from typing import NamedTuple

from certlight.certify.errors import InputError
from certlight.train.cli.parsing import number


class Instance(NamedTuple):
    names: tuple[str, str]  # as the line has them
    paths: tuple[Path, Path]
    timeout: float | None


def read_instances(path: Path) -> list[Instance]:
    """Paths are relative to the file. A first line that names neither kind of file is a header."""
    lines = csv.reader(path.read_text(encoding="utf-8-sig", errors="replace").splitlines())
    try:
        rows = [(line, [cell.strip() for cell in row]) for line, row in enumerate(lines, 1) if "".join(row).strip()]
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file ({error})") from None
    if rows and not any(kind in cell.lower() for cell in rows[0][1] for kind in (".onnx", ".vnnlib")):
        del rows[0]
    if not rows:
        raise InputError(f"{path} lists no instance; write a network, a query and seconds on each line")
    return [_instance(row, path.parent, f"{path}, line {line}") for line, row in rows]


def _instance(row: list[str], folder: Path, where: str) -> Instance:
    if len(row) < 2 or any(row[3:]):
        raise InputError(f"{where}, is not a network, a query and seconds; put commas between them, and save as UTF-8")
    try:
        timeout = number(row[2]) if any(row[2:]) else None
    except ArgumentTypeError as error:
        raise InputError(f"{where}: {error}") from None
    return Instance((row[0], row[1]), (_found(folder / row[0], where), _found(folder / row[1], where)), timeout)


def _found(path: Path, where: str) -> Path:
    """The competition lists its files without the .gz that they are stored with."""
    if not (found := [each for each in (path, Path(f"{path}.gz")) if each.is_file()]):
        raise InputError(f"{where}: {path} is not a file")
    return found[0]
