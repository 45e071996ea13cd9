"""Names runs by the settings in which they differ."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any

from certlight.train.recipes import fraction

Flat = dict[str, str]  # settings as people would write them, such as {"L1.weight": "2e-05"}

MOST_KEYS = 4  # with more differences than this, a name has only those that it needs
OFF = "off"
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?(/255)?")
_SEEDS = ("seed_everything", "data.seed")
# These say where or how quickly a run took place, and not what it was.
_INCIDENTAL = {
    *("accelerator", "strategy", "devices", "num_nodes", "logger", "default_root_dir", "plugins", "profiler"),
    *("enable_progress_bar", "enable_model_summary", "log_every_n_steps", "data_dir", "workers", "dirpath"),
}


@dataclass(eq=False)
class Origin:
    """The model behind a run or a result.

    Attributes:
        model: The same wherever the same model is met.
        recipe: What to call it where settings do not help.
        settings: Those of its training, without the seeds. They are empty if `fit` did not train it.
        group: The name that it shares with the models that differ from it only in seed.
        named_by: The settings in that name.
        title: A name of its own.
    """

    model: str
    recipe: str
    settings: Flat = field(default_factory=dict)
    seed: str = ""
    data_seed: str = "0"
    group: str = ""
    named_by: Flat = field(default_factory=dict)
    title: str = ""

    @property
    def order(self) -> list[tuple[float, str]]:
        """Sorts by the settings in the name, and numbers by their size."""
        return [
            (fraction(value), "") if _NUMBER.fullmatch(value) else (-inf, value) for value in self.named_by.values()
        ]

    @classmethod
    def of(cls, model: str, recipe: str, config: Mapping[str, Any] | None) -> "Origin":
        settings = dict(_flat_config(config)) if config and "model" in config else {}
        if settings.get("data") == "TableData":  # `fit` works these out from the split, so they follow its seed
            settings = {key: value for key, value in settings.items() if key not in ("network.mean", "network.std")}
        run_seed, data_seed = (settings.pop(key, "0") for key in _SEEDS)
        seed = run_seed if data_seed == "0" else f"{run_seed} (data {data_seed})"
        return cls(model, recipe, settings, seed if settings else "", data_seed)


def name_all(origins: Sequence[Origin]) -> None:
    """Fill in each `group`, `named_by` and `title`."""
    trained = [origin for origin in origins if origin.settings]
    recipes = {_frozen(origin.settings): origin.recipe for origin in reversed(trained)}  # each group's first
    rows = [{"recipe": recipes[_frozen(origin.settings)]} | origin.settings for origin in trained]
    keys = _telling_keys(rows)
    for origin, row in zip(trained, rows, strict=True):
        origin.named_by = {key: row.get(key, OFF) for key in keys}
        words = (value if key == "recipe" else f"{key}={value}" for key, value in origin.named_by.items())
        origin.group = ", ".join(words) or row["recipe"]
    for origin in origins:
        origin.group = origin.group or origin.recipe
    for origin in origins:
        seeds = {other.seed for other in origins if other.group == origin.group}
        origin.title = origin.group + f", seed {origin.seed}" * (len(seeds) > 1)


def differing_keys(rows: Sequence[Flat]) -> list[str]:
    keys = dict.fromkeys(key for row in rows for key in row)
    return [key for key in keys if len({row.get(key) for row in rows}) > 1]


def _telling_keys(rows: Sequence[Flat]) -> list[str]:
    def kinds(keys: Sequence[str]) -> int:
        return len({tuple(row.get(key) for key in keys) for row in rows})

    differing = [key for key in differing_keys(rows) if key != "recipe"]
    # A callback's settings often just follow the training's.
    training = [key for key in differing if "Certification" not in key]
    keys = training if kinds(training) == kinds(differing) else differing
    if len(keys) <= MOST_KEYS:
        return keys
    needed: list[str] = []
    for key in ["recipe", *keys]:
        if kinds([*needed, key]) > max(1, kinds(needed)):
            needed.append(key)
    return needed


def _frozen(settings: Flat) -> frozenset[tuple[str, str]]:
    return frozenset(settings.items())


def _flat_config(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in (*(config.get("model") or {}).items(), ("data", config.get("data"))):
        yield from flat(name, value)
    for name, value in (config.get("trainer") or {}).items():
        yield from flat(name, value)
    for name in ("init_from", "seed_everything"):
        yield from flat(name, config.get(name))


def flat(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """An entry of a list goes by its class. What is unset or false is left out, as older versions may lack it."""
    if value is None or value is False or key.rpartition(".")[2] in _INCIDENTAL:
        return
    if isinstance(value, Mapping) and "class_path" in value:
        yield key, _class_name(value)
        yield from flat(key, {**(value.get("init_args") or {}), **(value.get("dict_kwargs") or {})})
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
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_written, value))}]"
    if not isinstance(value, float):
        return "on" if value is True else str(value)
    if float(short := f"{value:g}") == value:
        return short
    return f"{value * 255:g}/255" if float(f"{value * 255:g}") / 255 == value else repr(value)
