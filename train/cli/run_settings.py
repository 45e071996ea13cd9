"""How a recipe, a checkpoint's settings and the options of `fit` bear on each other."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from certlight.certify.errors import InputError
from certlight.datamodules.files import is_table, read
from certlight.train import checkpoints, classes, runs, trust
from certlight.train.cli.entries import EntryOption

_PARTS = ("seed_everything", "trainer", "model", "data", "init_from")
_PLACEMENT = ("accelerator", "devices", "num_nodes", "strategy")

Options = dict[str, str | None]


def options_in(words: list[str]) -> Iterator[tuple[str, str | None]]:
    """Each option with its value, whether `=` or a space parts them."""
    words = list(words)
    while words:
        option, equals, value = words.pop(0).partition("=")
        option = "--config" if option == "-c" else option
        if equals:
            yield option, value
        elif option.startswith("--") and words and not words[0].startswith("--") and words[0] not in ("-c", "-h"):
            yield option, words.pop(0)
        else:
            yield option, None


def trusts(given: Options) -> bool:
    value = given.get("--trust", "false")
    if value is not None and value.lower() not in ("true", "false"):
        raise InputError(f"--trust takes no value, or true or false; got {value!r}")
    return value is None or value.lower() == "true"


def parts_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in _PARTS if key in settings}


def inherited(saved: Mapping[str, Any], path: Path, given: Options, fitting: bool) -> dict[str, Any]:
    """A checkpoint's settings, less where its run took place: it may have come from another machine."""
    config = parts_of(saved[checkpoints.KEY]["config"])
    left_out = {*_PLACEMENT, *(() if fitting else ["logger"])}
    trainer = {key: value for key, value in config["trainer"].items() if key not in left_out}
    if trusts(given):
        return config | {"trainer": trainer}
    run, root = runs.run_of(path), trainer.get("default_root_dir")
    if not run or Path(str(root)).resolve() != run.parent.parent:
        trainer.pop("default_root_dir", None)
    if "--trainer.logger" in given:
        trainer.pop("logger", None)
    config |= {"trainer": trainer}
    trust.check_trusted(config)
    if fitting:
        trust.check_writes(trainer, saved.get("callbacks", {}), path)
    if config["data"].get("class_path") in checkpoints.OWN_DATA:
        config["data"] = config["data"] | {"init_args": checkpoints.usable_here(config["data"]["init_args"])}
    return config


def holds_rows(given: Options, bases: list[dict[str, Any]]) -> bool:
    """Whether the data that is named, with no class for it, is a table or arrays that are no images."""
    data: dict[str, Any] = {}
    for part in (base["data"] for base in bases if isinstance(base.get("data"), dict)):
        data |= part | (part.get("init_args") or {})
    source = given.get("--data.source") or given.get("--data") or data.get("source")
    if not isinstance(source, str) or "class_path" in data or classes.names_class(source):
        return False
    if is_table(source) or "range" in data or "--data.range" in given:
        return True
    return source.lower().endswith(".npz") and all(len(x.shape) == 2 for x, _ in read(source).values())


def follow_sigma(config: Namespace, bases: list[dict[str, Any]], given: Options) -> None:
    """Where a recipe tracks the σ that it trains with, and only the training's is changed, the callback follows."""
    recipe: dict[str, Any] = next((base for base in reversed(bases) if "callbacks" in base.get("trainer", {})), {})
    was = dict(_leaves(recipe)).get("model.objective.init_args.sigma")
    now = config.get("model.objective.init_args.sigma")
    if not was or not now or now == was or any(map(_sets_smoothing, given)):
        return
    for callback in config.trainer.callbacks if isinstance(config.trainer.callbacks, list) else ():
        if callback.class_path == "certlight.SmoothingCertification" and callback.init_args.sigma == was:
            radii = [float(f"{radius * now / was:.6g}") for radius in callback.init_args.radii or [was]]
            callback.init_args.sigma, callback.init_args.radii = now, radii
            print(f"note: smoothing is tracked at the training's σ = {now:g}, with radii {radii}", file=sys.stderr)


def _sets_smoothing(option: str) -> bool:
    if entry := EntryOption.of(option):
        return entry.list_name == "trainer.callbacks" and entry.key in ("sigma", "radii")
    return option.startswith("--trainer.callbacks")


def check_same_run(before: dict[str, Any], now: dict[str, Any], fitting: bool) -> None:
    """Lightning would let one side win silently."""
    kept = ("seed_everything", "model.", "data.") if fitting else ("model.network.",)
    old, new = dict(_leaves(before)), dict(_leaves(now))
    for key in sorted(old.keys() | new.keys()):
        moved = key.endswith(".source") and (source := Path(old.get(key, ""))).is_absolute() and not source.exists()
        newer = key not in old and new[key] is False  # a switch that the checkpoint's version did not have
        free = moved or newer or key.endswith((".data_dir", ".workers"))
        if key.startswith(kept) and old.get(key) != new.get(key) and not free:
            raise InputError(
                f"{key.replace('.init_args', '')} is {new.get(key)}, but the checkpoint was trained with "
                f"{old.get(key)}; leave it as it was, or start a new run without --ckpt_path"
            )


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value)):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value
