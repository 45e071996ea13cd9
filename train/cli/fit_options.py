"""The options of `fit` that are certlight's own. They choose the settings on which Lightning's options then go."""

import re
from argparse import ArgumentParser
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import yaml

from certlight.certify.errors import InputError
from certlight.train import classes, recipes
from certlight.train.cli import entries
from certlight.train.cli.entries import Entry
from certlight.train.cli.parsing import number
from certlight.train.trust import TEXT_KEYS

_DATA_KEYS = ("source", "data_dir", "label", "ignore", "encoding", "categories", "whole", "header")


@dataclass
class Options:
    """A command line.

    Attributes:
        data: Arguments of the data module, as they were typed. Lightning's parser would read them as YAML.
        words: All that is left for Lightning's parser.
    """

    command: str
    configs: list[Path]
    ckpt_path: Path | None
    init_from: str | None
    trust: bool
    data_class: str | None
    data: dict[str, Any]
    tolerance: float | None
    change: list[str] | None
    limits: list[str] | None
    entries: list[Entry]
    words: list[str]

    @property
    def resuming(self) -> bool:
        return self.command == "fit" and self.ckpt_path is not None

    def gives(self, option: str) -> bool:
        """Whether this option of Lightning's is given, with a whole value."""
        return any(word.partition("=")[0] == option for word in self.words)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def parse(command: str, words: list[str]) -> Options:
    parser = _Parser(prog=f"certlight {command}", add_help=False, allow_abbrev=False)
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # argparse would take -1e-3 for an option
    parser.add_argument("-c", "--config", action="append", default=[])
    parser.add_argument("--ckpt_path")
    parser.add_argument("--init_from")
    parser.add_argument("--trust", nargs="?", type=str.lower, choices=("true", "false"), const="true")
    parser.add_argument("--data", action="append", default=[])
    parser.add_argument("--data.source", "--data.init_args.source", dest="source")
    parser.add_argument("--label", "--data.label", "--data.init_args.label")
    for option in ("--ignore", "--categories", "--whole", "--header", "--change", "--limits"):
        parser.add_argument(option, nargs="*", action="extend")
    parser.add_argument("--encoding")
    parser.add_argument("--data_dir")
    parser.add_argument("--tolerance", type=number)
    for option in {word.partition("=")[0] for word in words}:
        if found := entries.OPTION.fullmatch(option):
            parser.add_argument(option, dest="entries", action="append", type=partial(Entry, *found.groups()))
    own, rest = parser.parse_known_args(words)

    if own.init_from is not None and (command != "fit" or own.ckpt_path is not None):
        raise InputError("--init_from starts a new run of fit, and --ckpt_path goes on with an old one; give one")
    for name in ("init_from", "ckpt_path"):
        if getattr(own, name) == "":
            raise InputError(f"--{name} is empty; give a file with weights, or leave it out")
    if own.change == [] or (own.limits and not own.change):
        raise InputError("--change needs columns, as in --change income=5% job=any, and --limits goes with it")
    data = {name: getattr(own, name) for name in _DATA_KEYS if getattr(own, name) is not None}
    data_class = None
    for value in own.data:
        if classes.names_class(value):
            data_class = _as_lightning_reads_it(value)
        elif own.source is None:
            data["source"] = value
    return Options(
        command=command,
        configs=[recipes.find(name) for name in own.config],
        ckpt_path=Path(own.ckpt_path).expanduser() if own.ckpt_path else None,
        init_from=own.init_from,
        trust=own.trust == "true",
        data_class=data_class,
        data=data,
        tolerance=own.tolerance,
        change=own.change,
        limits=own.limits,
        entries=getattr(own, "entries", None) or [],
        words=[_spelt(word, before) for before, word in pairwise(["", *rest])],
    )


def _spelt(word: str, before: str) -> str:
    """A word of Lightning's options, with the numbers in it written out."""
    if word.startswith("--"):
        option, equals, value = word.partition("=")
        return f"{option}={_spelt(value, option)}" if equals and not value.startswith("--") else word
    is_text = before.rpartition(".")[2] in TEXT_KEYS or before.endswith(("dir", "path"))
    return word if is_text else _as_lightning_reads_it(word)


def _as_lightning_reads_it(text: str) -> str:
    """Lightning's parser knows no fractions, and reads YAML with no limit on its size."""
    with suppress(yaml.YAMLError):
        value = recipes.parse(text)
        classes.refuse_old_paths(value)
        if recipes.FRACTION.match(text):
            return repr(value)
        if isinstance(value, list | dict) and re.search(r"\d ?/ ?\d", text):
            return recipes.dump(value)
    return text
