"""Lightning comes as `pytorch_lightning` and as `lightning.pytorch`, each with its own copy of every class."""

from contextlib import suppress
from importlib import import_module
from typing import Any

import pytorch_lightning as pl

from certlight.certify.errors import InputError

_Twin: Any = object
with suppress(ImportError):
    _Twin = import_module("lightning.pytorch").Callback


class Callback(pl.Callback, _Twin):
    """One that both packages take for their own."""


def part_of(instance: Any, module: str) -> Any:
    """The module of this name in the package that a trainer or a data module comes from."""
    unified = any(kind.__module__.startswith("lightning.") for kind in type(instance).__mro__)
    return import_module(f"{'lightning.pytorch' if unified else 'pytorch_lightning'}.{module}")


def overrides(instance: Any, hook: str) -> bool:
    return instance is not None and part_of(instance, "utilities.model_helpers").is_overridden(hook, instance)


def loaders_of(owner: Any, loaders: Any) -> list[Any]:
    """Whatever a hook returned, as a flat list."""
    combined = part_of(owner, "utilities").CombinedLoader
    return (loaders if isinstance(loaders, combined) else combined(loaders)).flattened


def check_strategy(trainer: Any) -> None:
    """Bounds need the whole network on one device."""
    strategies = part_of(trainer, "strategies")
    sharding = (strategies.FSDPStrategy, strategies.ModelParallelStrategy, strategies.DeepSpeedStrategy)
    if isinstance(trainer.strategy, (*sharding, strategies.XLAStrategy)):
        raise InputError(
            f"{type(trainer.strategy).__name__} is not supported, since bounds need the whole network on one CPU or "
            "GPU; use the strategy ddp"
        )
