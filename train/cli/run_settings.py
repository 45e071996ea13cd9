"""The settings that a command starts from: recipes, config files, or those that a checkpoint remembers."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from certlight.certify.errors import InputError
from certlight.datamodules.files import is_table, read
from certlight.datamodules.reading import Reading
from certlight.train import checkpoints, classes, recipes, runs, trust
from certlight.train.cli.fit_options import Options

_PARTS = ("seed_everything", "trainer", "model", "data", "init_from")
_PLACEMENT = ("accelerator", "devices", "num_nodes", "strategy")


@dataclass
class Start:
    """What the options go on top of.

    Attributes:
        layers: Settings, of which the later override the earlier.
        name: The folder that the run's own folder goes into.
        inherited: Whether the first layer comes from the checkpoint.
    """

    layers: list[dict[str, Any]]
    name: str
    is_table: bool = False
    inherited: bool = False


def start(options: Options, path: Path | None, saved: Mapping[str, Any]) -> Start:
    """Configs that name no network go on the settings of the checkpoint at `path`, or else on the default recipe."""
    configs = [_read_config(file) for file in options.configs]
    name = options.configs[0].stem if configs else None
    if name and any("network" in config.get("model", {}) for config in configs):
        return Start(configs, name, is_table=_holds_rows(options, configs))
    if path and stored_settings(saved):
        name = (name or "fine_tuned") if options.init_from else "resumed"
        return Start([_inherited(options, path, saved), *configs], name, inherited=True)
    table = _holds_rows(options, configs)
    recipe = "table" if table else "default"
    if options.tolerance is not None:
        if not table:
            raise InputError("--tolerance trains a regression on rows; give a .csv or .npz file of them as --data")
        recipe = "regression"
    return Start([recipes.read(recipes.SHIPPED / f"{recipe}.yaml"), *configs], name or recipe, is_table=table)


def stored_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Empty unless the command line wrote the checkpoint."""
    return parts_of(saved.get(checkpoints.KEY, {}).get("config") or {})


def parts_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in _PARTS if key in settings}


def _read_config(file: Path) -> dict[str, Any]:
    config = recipes.read(file)
    classes.refuse_old_paths(config)
    for key in config.keys() & {"ckpt_path", "trust"}:
        raise InputError(f"{key} does not belong in a config file, such as {file}; give it on the command line")
    data = config.get("data")
    if isinstance(data, str) and not classes.names_class(data):
        config["data"] = {"source": data}
    return config


def _inherited(options: Options, path: Path, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's settings, less where its run took place: it may have come from another machine."""
    config = stored_settings(saved)
    left_out = set(_PLACEMENT)
    if options.command != "fit" or options.gives("--trainer.logger"):
        left_out.add("logger")
    if options.gives("--trainer.callbacks") and not options.trust:
        left_out.add("callbacks")
    trainer = {key: value for key, value in config.get("trainer", {}).items() if key not in left_out}
    config["trainer"] = trainer
    if options.trust:
        return config
    run = runs.run_of(path)
    _drop_foreign_root(trainer, run, options.resuming)
    trust.check_trusted(config)
    if options.command == "fit":
        trust.check_writes(trainer, saved.get("callbacks", {}), run, options.resuming)
    data = config.get("data", {})
    if data.get("class_path") in checkpoints.OWN_DATA:
        config["data"] = data | {"init_args": checkpoints.usable_here(data["init_args"])}
    return config


def _drop_foreign_root(trainer: dict[str, Any], run: Path | None, resuming: bool) -> None:
    """The stored root counts only if the checkpoint still lies in it."""
    trainer.pop("model_registry", None)  # which would upload the checkpoints
    root = Path(str(trainer.get("default_root_dir") or "runs")).resolve()
    if trainer.get("logger") is False:  # then a run writes straight into the root, and makes no folder of its own
        if resuming and root == run:
            return
        del trainer["logger"]
    if not run or root != run.parent.parent:
        trainer.pop("default_root_dir", None)


def _holds_rows(options: Options, configs: list[dict[str, Any]]) -> bool:
    """Whether the data that is named is a table, or arrays that are no images."""
    data: dict[str, Any] = {}
    for config in configs:
        if isinstance(part := config.get("data"), dict):
            data |= part | (part.get("init_args") or {})
    source = (data | options.data).get("source")
    if "class_path" in data:
        return data["class_path"] == "certlight.TableData"
    if not isinstance(source, str) or options.data_class:
        return False
    if is_table(source) or "range" in data or options.gives("--data.range"):
        return True
    if "pixel_max" in data or options.gives("--data.pixel_max"):
        return False
    if not source.lower().endswith(".npz"):
        return False
    return all(len(x.shape) == 2 for x, _ in read(source, Reading(labelled=False)).values())


def follow_sigma(config: Namespace, layers: list[dict[str, Any]], options: Options) -> None:
    """Where a recipe tracks the σ that it trains with, and only the training's is changed, the callback follows."""
    recipe: dict[str, Any] = next((layer for layer in reversed(layers) if "callbacks" in layer.get("trainer", {})), {})
    objective = recipe.get("model", {}).get("objective")
    before = classes.arguments_of(objective).get("sigma") if isinstance(objective, dict) else None
    now = config.get("model.objective.init_args.sigma")
    if not before or not now or now == before or _sets_smoothing(options):
        return
    for callback in trust.entries_of(config.trainer.callbacks):
        if callback.class_path == "certlight.SmoothingCertification" and callback.init_args.sigma == before:
            radii = [float(f"{radius * now / before:.6g}") for radius in callback.init_args.radii or [before]]
            callback.init_args.sigma = now
            callback.init_args.radii = radii
            print(f"note: smoothing is tracked at the training's σ = {now:g}, with radii {radii}", file=sys.stderr)


def _sets_smoothing(options: Options) -> bool:
    if any(entry.list_name == "trainer.callbacks" and entry.key in ("sigma", "radii") for entry in options.entries):
        return True
    return any(word.startswith("--trainer.callbacks") for word in options.words)
