"""Writes docs/api.md from the commands' parsers and the public names' docstrings: `python docs/tools/api.py`."""

import inspect
import io
import re
import textwrap
from argparse import SUPPRESS, Action, ArgumentParser
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from inspect import Parameter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jsonargparse
from docstring_parser import google

import certlight
from certlight.train.cli.main import COMMANDS, TRAINER_COMMANDS, main

PAGE = Path(__file__).parents[1] / "api.md"
INTRODUCTION = """\
# API reference

This page lists every name in `certlight`, and then every option of the [command line](#command-line). It is made from
the docstrings and the commands' help by `python docs/tools/api.py`, so edit those and not this file.
[From Python](python.md) shows the names in use. A class's arguments are also its `init_args` in a
[config](training.md#a-config).
"""
COMMAND_LINE = """\
## Command line

`certlight COMMAND --help` prints the same. An option's default stands in brackets after its meaning.
"""
# Each name goes under the first heading that has a prefix of its module.
SECTIONS = {
    "Loading and checking": ("train.checkpoints", "certify.onnx_model", "certify.checking", "certify.errors"),
    "Regions and specifications": ("certify.regions", "certify.specs", "certify.properties"),
    "Certifying": ("certify",),
    "Callbacks": ("callbacks",),
    "Data": ("datamodules",),
    "Training": ("train",),
}
METHODS = ("__call__", "stream", "constant", "predict", "certify", "certified_at", "loss", "initialise")
STEP_METHODS = ("forward", "attack", "margins", "outputs", "hidden", "layer_inputs", "bounds", "box")


def page() -> str:
    parts = [INTRODUCTION]
    remaining = sorted(certlight.__all__, key=str.lower)
    for heading, modules in SECTIONS.items():
        parts.append(f"## {heading}\n")
        prefixes = tuple(f"certlight.{module}" for module in modules)
        for name in list(remaining):
            if getattr(certlight, name).__module__.startswith(prefixes):
                remaining.remove(name)
                parts.extend(_entry(name, getattr(certlight, name)))
    parts.append(COMMAND_LINE)
    for command in COMMANDS:
        parts.extend(_command(command))
    return "\n".join(parts)


def _entry(name: str, thing: Any) -> Iterator[str]:
    """A function, or a class with those of its `METHODS` that certlight defines and documents."""
    yield f"### `{name}`\n"
    yield from _described(name, thing)
    if not inspect.isclass(thing):
        return
    if issubclass(thing, certlight.Objective | certlight.Regularizer) and thing is not certlight.Objective:
        return  # all terms of the loss have the same methods
    for method in STEP_METHODS if thing is certlight.Step else METHODS:
        owner = next((base for base in thing.__mro__ if method in vars(base)), object)
        if owner.__module__.startswith("certlight") and getattr(thing, method).__doc__:
            yield from _described(f"{name}.{method}", getattr(thing, method))


def _described(name: str, thing: Any) -> Iterator[str]:
    """Its signature, its docstring's text, and a table of its arguments."""
    parameters = _parameters(thing)
    yield _code(textwrap.fill(f"{name}({_signature(parameters)})", 100, subsequent_indent="    "))
    docs = google.parse(thing.__doc__)
    yield "\n\n".join(filter(None, [docs.short_description, docs.long_description])) + "\n"
    meanings = _meanings(thing)
    if rows := [(each.name, meanings[each.name]) for each in parameters if each.name in meanings]:
        yield _table("Argument", rows)


def _parameters(thing: Any) -> list[Parameter]:
    """Where a class passes `*args` or `**kwargs` on to its base, the base's parameters stand in their place."""
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return []
    declared = [each for each in inspect.signature(thing).parameters.values() if each.name != "self"]
    named = [each for each in declared if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    if not inspect.isclass(thing) or named == declared:
        return declared
    if not thing.__bases__[0].__module__.startswith("certlight"):  # such as nn.Module, which takes no arguments
        return declared if "__init__" in vars(thing) else []
    # jsonargparse follows the call to the base, and leaves out what the class fixes itself, such as CNN7's channels.
    accepted = jsonargparse.ArgumentParser().add_class_arguments(thing, fail_untyped=False)
    free = set(accepted) - {each.name for each in named}
    passed_on = [each for each in _parameters(thing.__bases__[0]) if each.name in free]
    if any(each.kind == each.VAR_POSITIONAL for each in declared):
        return named + passed_on
    return named + [each.replace(kind=each.KEYWORD_ONLY) for each in passed_on]


def _signature(parameters: list[Parameter]) -> str:
    """Without annotations, and with a class or a function as a default shown by its name."""
    words = []
    for each in parameters:
        if each.kind == each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        if each.default is each.empty:
            words.append(str(each.replace(annotation=each.empty)))
        else:
            words.append(f"{each.name}={getattr(each.default, '__name__', repr(each.default))}")
    return ", ".join(words)


def _meanings(thing: Any) -> dict[str, str]:
    """What the docstrings say of each argument. A class's own words win over those of its bases."""
    meanings = {}
    for owner in reversed(thing.__mro__) if inspect.isclass(thing) else [thing]:
        if owner.__module__.startswith("certlight"):
            for entry in google.parse(owner.__doc__).params:
                for name in entry.arg_name.split(","):
                    meanings[name.strip()] = entry.description or ""
    return meanings


def _command(command: str) -> Iterator[str]:
    yield f"### `certlight {command}`\n"
    if command in TRAINER_COMMANDS:  # most of their options are the arguments of Lightning's Trainer and of classes
        with redirect_stdout(io.StringIO()) as printed:
            main([command, "--help"])
        yield _code(printed.getvalue().rstrip())
        return
    parser = _parser_of(command)
    yield _plain(parser.description or COMMANDS[command]) + "\n"
    for group in parser._action_groups:
        actions = [action for action in group._group_actions if action.dest != "help" and action.help != SUPPRESS]
        if not actions:
            continue
        if group not in (parser._positionals, parser._optionals):
            title = str(group.title).rstrip(":")
            yield f"**{_plain(title[0].upper() + title[1:])}**\n"
        rows = [(_usage(action), _plain(_help(parser, action))) for action in actions]
        yield _table("Argument" if group is parser._positionals else "Option", rows)
    if parser.epilog:
        yield _plain(parser.epilog) + "\n"


def _parser_of(command: str) -> ArgumentParser:
    """The parser whose help `certlight COMMAND --help` would print."""
    with patch.object(ArgumentParser, "print_help", autospec=True) as print_help, suppress(SystemExit):
        main([command, "--help"])
    return print_help.call_args.args[0]


def _usage(action: Action) -> str:
    """Such as `--eps R …`. argparse's own way to write it differs between versions of Python."""
    words = list(action.option_strings[-1:])
    value = action.metavar or action.dest.upper()
    if action.choices and not action.metavar:
        value = "{" + ", ".join(map(str, action.choices)) + "}"
    if isinstance(value, tuple):
        words.extend(value)
    elif isinstance(action.nargs, int):
        words.extend([value] * action.nargs)
    else:
        words.append(f"{value} …" if action.nargs in ("+", "*") else value)
    return " ".join(words)


def _help(parser: ArgumentParser, action: Action) -> str:
    """The option's line in `--help`, with its default."""
    formatter = parser.formatter_class(prog=parser.prog)
    return str(formatter._get_help_string(action)) % vars(action)


def _plain(text: str) -> str:
    """Help is not Markdown, so escape what Markdown would read, outside backticks."""
    return re.sub(r"(`[^`]*`)|[<*]", lambda found: found[1] or {"<": "&lt;", "*": r"\*"}[found[0]], text)


def _table(heading: str, rows: list[tuple[str, str]]) -> str:
    lines = [f"| {heading} | Meaning |", "|---|---|"]
    for name, meaning in rows:
        # GitHub needs a | in a code span escaped, and MkDocs would show the backslash.
        cells = [f"`{name.replace('|', ' or ')}`", " ".join(meaning.split()).replace("|", r"\|")]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _code(text: str) -> str:
    return f"```text\n{text}\n```\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
