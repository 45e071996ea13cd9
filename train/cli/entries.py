"""Options that set one entry of a list, such as `--model.regularizers.L1.weight 1e-5`."""

import re
from typing import Any, NamedTuple

import yaml

from certlight.certify.errors import InputError, first_line
from certlight.train import recipes

_OPTION = re.compile(r"--(model\.regularizers|trainer\.callbacks)\.([A-Z]\w*|\d+)(?:\.init_args)?(?:\.(.+))?")


class EntryOption(NamedTuple):
    """`entry` is a class's name, or a position from 0."""

    list_name: str
    entry: str
    key: str | None

    @classmethod
    def of(cls, option: str) -> "EntryOption | None":
        return cls(*found.groups()) if (found := _OPTION.fullmatch(option)) else None

    def apply(self, entries: list[dict[str, Any]], text: str | None) -> None:
        if not self.key or text is None:
            raise InputError(f"--{self.list_name}.{self.entry} needs a setting and its value, as in .weight 0.01")
        try:
            value = recipes.parse(text)
        except yaml.YAMLError as error:
            raise InputError(f"{text!r} is no value for {self.entry}.{self.key} ({first_line(error)})") from None
        *parents, last = ["init_args", *self.key.split(".")]
        settings = entries[self._position(entries)]
        for parent in parents:
            if not isinstance(settings.get(parent), dict):
                settings[parent] = {}
            settings = settings[parent]
        settings[last] = value

    def _position(self, entries: list[dict[str, Any]]) -> int:
        names = [entry["class_path"].rpartition(".")[2] for entry in entries]
        places = [place for place, name in enumerate(names) if self.entry in (name, str(place))]
        if not places:
            raise InputError(
                f"{self.list_name} has no entry {self.entry}, but {', '.join(names) or 'none at all'}; add one with "
                f"--{self.list_name}+ CLASS"
            )
        if len(places) > 1:
            raise InputError(
                f"{self.list_name} has {len(places)} entries {self.entry}; choose one by its position, "
                f"{' or '.join(map(str, places))}, as in --{self.list_name}.{places[0]}.{self.key}"
            )
        return places[0]


def changed_lists(settings: dict[str, Any], options: list[tuple[EntryOption, str | None]]) -> dict[str, list[Any]]:
    """By name, the lists of these `settings` that the `options` change."""
    lists: dict[str, list[Any]] = {}
    for option, text in options:
        part, name = option.list_name.split(".")
        held = settings[part].get(name) or []
        option.apply(lists.setdefault(option.list_name, held if isinstance(held, list) else [held]), text)
    return lists
