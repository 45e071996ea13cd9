"""What may not change when a checkpoint is resumed or evaluated. Lightning would let one side win silently."""

import inspect
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from certlight.callbacks.base import Certification
from certlight.certify.errors import InputError
from certlight.train.classes import arguments_of, resolve
from certlight.train.trust import entries_of

# These bear on how a callback or a data module works, and not on what its figures mean.
_EFFORT = {"samples", "every_n_epochs", "budget", "timeout", "workers", "background", "batch_size", "compile"}
_HOW_DATA_IS_READ = {"data_dir", "workers", "encoding"}


class Change(NamedTuple):
    key: str
    old: Any
    new: Any


def check_same_network(before: dict[str, Any], now: dict[str, Any]) -> None:
    _refuse(_changes("model.network", before["model"]["network"], now["model"]["network"]))


def check_same_run(before: dict[str, Any], now: dict[str, Any], logged: Collection[str]) -> None:
    """`logged` names the metrics in the run's history."""
    _refuse(_changes("seed_everything", before.get("seed_everything"), now["seed_everything"]))
    _refuse(_changes("model", before["model"], now["model"], {"compile"}))
    free = set(_HOW_DATA_IS_READ)
    source = Path(str(arguments_of(before["data"]).get("source", "")))
    if source.is_absolute() and not source.exists():  # it has moved, and its samples are compared later
        free.add("source")
    _refuse(_changes("data", before["data"], now["data"], free))
    _check_same_claims(before, now, logged)


def _check_same_claims(before: dict[str, Any], now: dict[str, Any], logged: Collection[str]) -> None:
    """A certification callback's curve, its records and `best.ckpt` must speak of one claim."""
    earlier = _callbacks(before)
    for (class_path, name, number), spec in _callbacks(now).items():
        kind = resolve(class_path)
        if not (isinstance(kind, type) and issubclass(kind, Certification)):
            continue
        if old := earlier.get((class_path, name, number)):
            _refuse(_changes(f"trainer.callbacks.{kind.__name__}", old, spec, _EFFORT))
            continue
        group = "_".join(str(part) for part in (kind.group, name, number if number > 1 else None) if part is not None)
        if any(metric.startswith(f"val/{group}/") for metric in logged):
            raise InputError(
                f"the run has tracked val/{group} before, with settings that the checkpoint does not hold; give the "
                f"new {kind.__name__} a name of its own"
            )


def _callbacks(settings: dict[str, Any]) -> dict[tuple[str, str | None, int], dict[str, Any]]:
    """By class, name and number from 1, which is how their metrics are told apart."""
    found = {}
    counts: Counter[tuple[str, str | None]] = Counter()
    for spec in entries_of(settings.get("trainer", {}).get("callbacks")):
        key = spec["class_path"], arguments_of(spec).get("name")
        counts[key] += 1
        found[*key, counts[key]] = spec
    return found


def _refuse(changes: Iterator[Change]) -> None:
    for key, old, new in changes:
        raise InputError(
            f"{key} is {str(new)[:150]}, but the checkpoint's run had {str(old)[:150]}; leave it as it was, or start "
            "a new run with --init_from in place of --ckpt_path"
        )


def _changes(key: str, old: Any, new: Any, free: Collection[str] = ()) -> Iterator[Change]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for position, pair in enumerate(zip(old, new, strict=True)):
            yield from _changes(f"{key}.{position}", *pair)
    elif not isinstance(old, dict) or not isinstance(new, dict):
        if old != new:
            yield Change(key, old, new)
    elif old.get("class_path") != new.get("class_path"):
        yield Change(key, old.get("class_path"), new.get("class_path"))
    else:
        if class_path := new.get("class_path"):
            new = arguments_of(new)
            # An argument that the class has gained since then had its default.
            old = {name: _default(class_path, name) for name in new.keys() - arguments_of(old)} | arguments_of(old)
        for name in sorted((old.keys() | new.keys()) - set(free), key=str):
            yield from _changes(f"{key}.{name}", old.get(name), new.get(name))


def _default(class_path: str, name: str) -> Any:
    builder = resolve(class_path)
    for kind in getattr(builder, "__mro__", [builder, object])[:-1]:  # **kwargs go on to the base classes
        if parameter := inspect.signature(kind).parameters.get(name):
            return list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
    return None
