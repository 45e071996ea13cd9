"""Options that are made from the fields of the methods' settings, with their docstrings as help. Imports no torch."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable
from dataclasses import MISSING, Field
from functools import cache
from typing import Any, Literal, get_args, get_origin, get_type_hints

from docstring_parser import Docstring, google
from jsonargparse import Namespace

from certlight.certify.errors import InputError
from certlight.certify.methods import methods
from certlight.train.cli.data_options import add_data_options
from certlight.train.cli.parsing import Parser, by_name, count, number, numbers, span


def _range(words: list[str]) -> Any:
    if [word.lower() for word in words] == ["none"]:
        return "none"
    return [end for word in words for end in ([math.inf] if word.lower() == "inf" else _values([word]))]


def _values(words: list[str]) -> list[float]:
    """In their order: `0.5 0.4`, `0.5,0.4` or `[0.5, 0.4]`."""
    numbers([word.replace("-", "") for word in words if "e" not in word] or ["0"])  # refuses a decimal comma
    return list(span(" ".join(words).strip("[]()").replace(",", " ").split()))


def _factors(words: list[str]) -> Any:
    """A file of NumPy's, factors by name, a list of them, or one of the words none and run."""
    if words in (["none"], ["run"]):
        return words[0]
    if len(words) == 1 and words[0].lower().endswith(".npy"):
        import numpy as np

        try:
            return np.load(words[0], allow_pickle=False)
        except (ValueError, EOFError):
            raise InputError(f"{words[0]} is not an array of numbers; save it with numpy.save") from None
    if not any("=" in word for word in words):
        return _values(words)
    pairs = [word.rpartition("=") for word in words]
    try:
        factors = {name.strip(): number(factor) for name, _, factor in pairs}
    except ArgumentTypeError as error:
        raise InputError(f"--eps_scale takes NAME=FACTOR for each column, and {error}") from None
    if len(factors) < len(pairs):
        raise InputError("--eps_scale names a column twice; give each one factor")
    return factors


# By a field's metadata `words`: how many words it takes, their name in the help, and what reads them.
_WORDS: dict[str, tuple[Any, str, Callable[[list[str]], Any]]] = {
    "radii": ("+", "R", numbers),
    "span": (2, "END", span),
    "range": ("+", "END", _range),
    "values": ("+", "VALUE", _values),
    "factors": ("+", "FILE.npy|NAME=FACTOR|none|run", _factors),
    "moves": ("+", "NAME=5%|NAME=500|NAME=any", lambda words: by_name("change", "MOVE", words)),
    "signed": (1, "NUMBER", lambda words: span(words)[0]),
}


def all_fields() -> dict[str, tuple[type, Field[Any]]]:
    """Each option, with the first class that declares it."""
    found: dict[str, tuple[type, Field[Any]]] = {}
    for kind in methods().values():
        for each in kind.options_of():
            owner = next(base for base in reversed(kind.__mro__) if each.name in vars(base).get("__annotations__", ()))
            found.setdefault(each.name, (owner, each))
    return found


def add_options(parser: Parser, names: Iterable[str] | None = None) -> None:
    """Their defaults are None, so that one can tell what was given."""
    groups: dict[type, Any] = {}
    for name, (owner, each) in all_fields().items():
        if names is None or name in names:
            docs, hints = _described(owner)
            groups[owner] = groups.get(owner) or parser.add_argument_group(docs.short_description)
            text = next((entry.description or "" for entry in docs.params if entry.arg_name == name), "")
            text = re.sub(r"\s+", " ", text).replace("%", "%%") + _shown(each.default)
            groups[owner].add_argument(f"--{name}", help=text, **_reading(each, hints[name]))


@cache
def _described(owner: type) -> tuple[Docstring, dict[str, Any]]:
    return google.parse(owner.__doc__), get_type_hints(owner)


def _shown(default: Any) -> str:
    return "" if default in (None, MISSING) or isinstance(default, tuple) else f" [{str(default).lower()}]"


def _reading(each: Field[Any], hint: Any) -> dict[str, Any]:
    if (words := each.metadata.get("words")) in _WORDS:
        return {"nargs": _WORDS[words][0], "metavar": _WORDS[words][1]}
    if choices := get_args(hint) if get_origin(hint) is Literal else each.metadata.get("choices"):
        return {"choices": list(choices)}
    plain = next(iter(get_args(hint)), hint)
    return {"type": int if words == "index" else {int: count, float: number}.get(plain, plain)}


def given_options(args: Namespace) -> dict[str, Any]:
    given = {}
    for name, (_, each) in sorted(all_fields().items()):
        if (value := args.get(name)) is not None:
            given[name] = _WORDS[words][2](value) if (words := each.metadata.get("words")) in _WORDS else value
    return given


def add_model_and_data(parser: Parser) -> None:
    add = parser.add_argument
    add("--network", metavar="CLASS", help="the class, or the function, that builds the network of a state dict")
    add("--trust", action="store_true", help="let the checkpoint import and run code that is not certlight's")
    add_data_options(parser)
