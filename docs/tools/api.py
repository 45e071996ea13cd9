"""Writes docs/api.md from the docstrings of the public names: `python docs/tools/api.py`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docstring_parser import google

import certlight

PAGE = Path(__file__).parents[1] / "api.md"
INTRODUCTION = """\
# API reference

This page lists every name in `certlight`. It is made from the docstrings by `python docs/tools/api.py`, so edit those
and not this file. [From Python](python.md) shows the names in use. A class's arguments are also its `init_args` in a
[config](training.md#a-config).
"""
# Each name goes under the first heading that has a prefix of its module.
SECTIONS = {
    "Loading and checking": ("train.checkpoints", "certify.onnx_model", "certify.checking", "certify.errors"),
    "Regions and specifications": ("certify.regions", "certify.specs"),
    "Certifying": ("certify",),
    "Callbacks": ("callbacks",),
    "Data": ("datamodules",),
    "Training": ("train",),
}
METHODS = ("__call__", "stream", "constant", "predict", "certify", "certified_at", "loss", "initialise")


def page() -> str:
    parts, names = [INTRODUCTION], sorted(certlight.__all__, key=str.lower)
    for heading, modules in SECTIONS.items():
        prefixes = tuple(f"certlight.{module}" for module in modules)
        own = [name for name in names if getattr(certlight, name).__module__.startswith(prefixes)]
        names = [name for name in names if name not in own]
        parts += [f"## {heading}\n", *(part for name in own for part in _entry(name, getattr(certlight, name)))]
    return "\n".join(parts)


def _entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### `{name}`\n"
    yield from _described(name, thing)
    for method in METHODS if inspect.isclass(thing) else ():
        owner = next((base for base in thing.__mro__ if method in vars(base)), object)
        inherited_term = issubclass(thing, certlight.Objective | certlight.Regularizer) and name != "Objective"
        if owner.__module__.startswith("certlight") and not inherited_term and getattr(thing, method).__doc__:
            yield from _described(f"{name}.{method}", getattr(thing, method))


def _described(name: str, thing: Any) -> Iterator[str]:
    docs, parameters = google.parse(thing.__doc__), _parameters(thing)
    by_position = [_written(each) for each in parameters if each.kind != each.KEYWORD_ONLY]
    by_name = [_written(each) for each in parameters if each.kind == each.KEYWORD_ONLY]
    shown = ", ".join(by_position + ["*"] * bool(by_name) + by_name)
    yield "```text\n" + textwrap.fill(f"{name}({shown})", 100, subsequent_indent="    ") + "\n```\n"
    yield "\n\n".join(filter(None, [docs.short_description, docs.long_description])) + "\n"
    meanings = _meanings(thing)
    rows = [f"| `{each.name}` | {meanings[each.name]} |" for each in parameters if each.name in meanings]
    if rows:
        yield "\n".join(["| Argument | Meaning |", "|---|---|", *rows, ""])


def _parameters(thing: Any) -> list[inspect.Parameter]:
    """With those of the base class, where a class passes the rest on to it."""
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return []
    found = [each for each in inspect.signature(thing).parameters.values() if each.name != "self"]
    own = [each for each in found if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    if not inspect.isclass(thing) or own == found:
        return found
    passed_on = [each for each in _parameters(thing.__bases__[0]) if each.name not in {p.name for p in own}]
    if any(each.kind == each.VAR_POSITIONAL for each in found):
        return own + passed_on
    return own + [each.replace(kind=each.KEYWORD_ONLY) for each in passed_on if each.default is not each.empty]


def _written(parameter: inspect.Parameter) -> str:
    if parameter.default is parameter.empty:
        return str(parameter.replace(annotation=parameter.empty))
    return f"{parameter.name}={getattr(parameter.default, '__name__', None) or repr(parameter.default)}"


def _meanings(thing: Any) -> dict[str, str]:
    """A class's own words win over those of its bases."""
    owners = thing.__mro__[::-1] if inspect.isclass(thing) else [thing]
    entries = (
        entry
        for owner in owners
        if owner.__module__.startswith("certlight")
        for entry in google.parse(owner.__doc__).params
    )
    return {
        name.strip(): re.sub(r"\s+", " ", entry.description or "").replace("|", r"\|")
        for entry in entries
        for name in entry.arg_name.split(",")
    }


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
