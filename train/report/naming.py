"""Names runs by the settings in which they differ."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from pathlib import PureWindowsPath
from typing import Any

import pandas as pd

from certlight.certify.errors import InputError
from certlight.train.recipes import fraction

Flat = dict[str, str]  # settings as people would write them, such as {"L1.weight": "2e-05"}

MOST_KEYS = 4  # with more differences than this, a name has only those that it needs
OFF = "off"
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?(/255)?")
# These say where or how quickly a run took place, and not what it was.
_INCIDENTAL = {
    *("accelerator", "strategy", "devices", "num_nodes", "logger", "default_root_dir", "plugins", "profiler"),
    *("enable_progress_bar", "enable_model_summary", "log_every_n_steps", "data_dir", "workers", "dirpath"),
}
_FROM_THE_SPLIT = {"network.mean", "network.std", "network.target_mean", "network.target_std", "objective.target_std"}


@dataclass(eq=False)
class Origin:
    """The model behind a run or a result.

    Attributes:
        model: The same wherever the same model is met.
        recipe: What to call it where settings do not help.
        version: The number of its run's folder, such as 10 for `version_10`.
        settings: Those of its training, without the seeds. They are empty if `fit` did not train it.
        group: The name that it shares with the models that differ from it only in seed.
        named_by: The settings in that name. One that the model's classes do not have is an empty text.
        title: A name of its own.
    """

    model: str
    recipe: str
    version: int = 0
    settings: Flat = field(default_factory=dict)
    seed: str = ""
    data_seed: str = "0"
    group: str = ""
    named_by: Flat = field(default_factory=dict)
    title: str = ""

    @classmethod
    def of(cls, model: str, name: str, config: Mapping[str, Any], parent: "Origin | None" = None) -> "Origin":
        """`name` is that of its run or folder. `parent` is the run whose weights it was fine-tuned from."""
        if "model" not in config:
            return cls(model, name)
        settings = dict(_flat_config(config))
        if settings.get("data") == "TableData":  # `fit` works these out from the split, so they follow its seed
            settings = {key: value for key, value in settings.items() if key not in _FROM_THE_SPLIT}
        seed = settings.pop("seed_everything", "0")
        data_seed = settings.pop("data.seed", "0")
        if data_seed != "0":
            seed += f" (data {data_seed})"
        if parent:  # its settings take the place of its path, so that parents that differ only in seed are one
            settings["init_from"] = PureWindowsPath(settings["init_from"]).name
            settings |= {f"init_from.{key}": value for key, value in parent.settings.items()}
            if parent.seed != seed:
                seed += f" (from seed {parent.seed})"
        if numbered := re.fullmatch(r"(.*)/version_(\d+)", name):
            return cls(model, numbered[1], int(numbered[2]), settings, seed, data_seed)
        return cls(model, name, 0, settings, seed, data_seed)

    @property
    def order(self) -> list[tuple[float, str]]:
        """Sorts by the settings in the name, and numbers by their size."""
        values = self.named_by.values()
        return [(fraction(value), "") if _NUMBER.fullmatch(value) else (-inf, value) for value in values]


def newest_models(origins: Sequence[Origin]) -> set[str]:
    """A run that repeats a seed is no second sample of its group, so only the last version or recipe counts."""
    recipes = [origin.recipe for origin in origins]
    by_age = sorted(origins, key=lambda origin: (recipes.index(origin.recipe), origin.version))
    return set({(origin.group, origin.seed): origin.model for origin in by_age}.values())


def count_as_seed(origins: Sequence[Origin], setting: str) -> None:
    """Runs that differ only in `setting`, or in the settings under it, then form one group."""
    differing = differing_keys([origin.settings for origin in origins if origin.settings])
    keys = [key for key in differing if f"{key}.".startswith(f"{setting}.")]
    if not keys:
        raise InputError(f"the runs do not differ in {setting!r}; they differ in {', '.join(differing) or 'nothing'}")
    for origin in origins:
        for key in keys:
            if key in origin.settings:
                origin.seed += f" ({key}={origin.settings.pop(key)})"


def name_all(origins: Sequence[Origin]) -> None:
    """Fill in each `group`, `named_by` and `title`."""
    trained = [origin for origin in origins if origin.settings]
    recipes: dict[frozenset[tuple[str, str]], str] = {}  # a group goes by the recipe of its first run
    rows = []
    for origin in trained:
        recipe = recipes.setdefault(frozenset(origin.settings.items()), origin.recipe)
        rows.append({"recipe": recipe} | origin.settings)
    keys = _telling_keys(rows)
    for origin, row in zip(trained, rows, strict=True):
        origin.named_by = {key: _value_in_name(key, row, rows) for key in keys}
        words = [value if key == "recipe" else f"{key}={value}" for key, value in origin.named_by.items() if value]
        origin.group = ", ".join(words) or row["recipe"]
    for origin in origins:
        origin.group = origin.group or origin.recipe
    for origin in origins:
        seeds = {other.seed for other in origins if other.group == origin.group}
        origin.title = f"{origin.group}, seed {origin.seed}" if len(seeds) > 1 else origin.group


def differing_keys(rows: Sequence[Flat]) -> list[str]:
    return [str(key) for key, values in pd.DataFrame(rows).items() if values.nunique(dropna=False) > 1]


def _value_in_name(key: str, row: Flat, rows: Sequence[Flat]) -> str:
    """A missing setting is off only if its class could have it: `Standard` has no ramp to switch off."""
    if key in row:
        return row[key]
    owners = [key[: dot.start()] for dot in re.finditer(r"\.", key)]
    classes_with_it = [[other.get(owner) for owner in owners] for other in rows if key in other]
    return OFF if [row.get(owner) for owner in owners] in classes_with_it else ""


def _telling_keys(rows: Sequence[Flat]) -> list[str]:
    """The settings that go into names."""

    def groups_by(keys: Sequence[str]) -> int:
        return len({tuple(row.get(key) for key in keys) for row in rows})

    differing = [key for key in differing_keys(rows) if key != "recipe"]
    # The settings of a callback, and of the run that was fine-tuned, often just follow the training's.
    training = [key for key in differing if "Certification" not in key and not key.startswith("init_from.")]
    keys = training if groups_by(training) == groups_by(differing) else differing
    if len(keys) <= MOST_KEYS:
        return keys
    needed: list[str] = []
    for key in ["recipe", *keys]:
        if groups_by([*needed, key]) > groups_by(needed):
            needed.append(key)
    return needed


def _flat_config(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    settings = dict(config["model"] or {})
    settings["data"] = config.get("data")
    settings |= config.get("trainer") or {}
    settings |= {name: config.get(name) for name in ("init_from", "seed_everything")}
    for name, value in settings.items():
        yield from flat(name, value)


def flat(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """An entry of a list goes by its class. What is unset or false is left out, as older versions may lack it."""
    if value is None or value is False or key.rpartition(".")[2] in _INCIDENTAL:
        return
    if isinstance(value, Mapping) and "class_path" in value:
        yield key, _class_name(value)
        yield from flat(key, value.get("init_args"))
        yield from flat(key, value.get("dict_kwargs"))
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from flat(f"{key}.{name}", item)
    elif isinstance(value, list) and all(isinstance(item, Mapping) and "class_path" in item for item in value):
        names = [_class_name(item) for item in value]
        for place, (name, item) in enumerate(zip(names, value, strict=True)):
            earlier = names[:place].count(name)
            yield from flat(f"{name}_{earlier + 1}" if earlier else name, {**item, "class_path": "on"})
    else:
        yield key, _written(value)


def _class_name(entry: Mapping[str, Any]) -> str:
    return str(entry["class_path"]).rpartition(".")[2]


def _written(value: Any) -> str:
    """As short as it can be written without loss."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_written, value))}]"
    if not isinstance(value, float):
        return "on" if value is True else str(value)
    if float(f"{value:g}") == value:
        return f"{value:g}"
    if float(f"{value * 255:g}") / 255 == value:
        return f"{value * 255:g}/255"
    return repr(value)
