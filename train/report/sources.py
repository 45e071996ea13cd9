"""Finds and reads what `report` was pointed at."""

import csv
import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import yaml

from certlight.certify.errors import InputError, first_line
from certlight.certify.results.cohen_log import read_log
from certlight.certify.results.folder import SUMMARY, read_records, read_summary
from certlight.train.report.naming import Origin, name_all
from certlight.train.report.results import Result

Curve = dict[int, float]  # by epoch


@dataclass
class Run:
    """A training run: what its logger wrote, and each method's records by epoch."""

    name: str
    origin: Origin
    logged: dict[str, Curve]
    certified: dict[str, dict[int, Result]]
    planned: int | None

    @property
    def status(self) -> str:
        done = 1 + max(chain(*self.logged.values(), *self.certified.values()), default=-1)
        return f"incomplete: {done} of {self.planned} epochs" if self.planned and done < self.planned else "complete"

    @property
    def title(self) -> str:
        return self.origin.title

    @property
    def label(self) -> str:
        return self.title + ("" if self.status == "complete" else f" ({self.status})")

    @property
    def latest(self) -> list[Result]:
        return [epochs[max(epochs)] for epochs in self.certified.values()]


@dataclass
class Sources:
    """`results` include each run's last epoch."""

    runs: list[Run] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)

    @property
    def all(self) -> list[Run | Result]:
        return [*self.runs, *self.results]


def read_sources(paths: list[Path]) -> Sources:
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist; give a run, a result folder or a CERTIFY log")
        if not (inside := list(_search(path))):
            raise InputError(f"{path} holds no run (metrics.csv or certificates/) and no results ({SUMMARY})")
        found |= {each.resolve(): each for each in inside}
    sources = Sources()
    for path, name in zip(found.values(), _names(list(found)), strict=True):
        try:
            _read(path, name, sources)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, csv.Error, yaml.YAMLError) as error:
            raise InputError(f"{path} is damaged ({first_line(error)}); restore it, or leave it out") from None
    _name_models(sources)
    return sources


def _name_models(sources: Sources) -> None:
    origins = list(dict.fromkeys(each.origin for each in sources.all))
    # A folder's hash says nothing to a reader, so it stays only where it tells two models apart.
    shorter = {origin: re.sub(r"-[0-9a-f]{8}$", "", origin.recipe) for origin in origins}
    for origin, name in shorter.items():
        if all(other.model == origin.model for other in origins if shorter[other] == name):
            origin.recipe = name
    name_all(origins)
    folders: dict[str, set[str]] = {}
    for result in sources.results:
        folders.setdefault(result.label, set()).add(result.name)
    namesakes = {name for names in folders.values() if len(names) > 1 for name in names}
    for result in sources.results:
        result.has_namesake = result.name in namesakes


def _is_run(path: Path) -> bool:
    return (path / "metrics.csv").is_file() or (path / "certificates").is_dir()


def _search(path: Path) -> Iterator[Path]:
    if path.is_file():
        ours = path.name in (SUMMARY, "metrics.csv") or (path.suffix == ".jsonl" and (path.parent / SUMMARY).exists())
        yield path.parent if ours else path
        return
    for folder, subfolders, files in os.walk(path):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if SUMMARY in files or _is_run(Path(folder)):
            yield Path(folder)
        else:
            yield from (Path(folder, name) for name in sorted(files) if name.lower().endswith(".tsv"))


def _names(paths: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart. Lightning's `version_0` alone says nothing."""
    names = []
    for path in paths:
        length = 2 if path.name.startswith("version_") else 1
        while any(other != path and other.parts[-length:] == path.parts[-length:] for other in paths):
            length += 1
        names.append("/".join(path.parts[-length:]))
    return names


def _read(path: Path, name: str, sources: Sources) -> None:
    if path.is_file():
        if not (records := read_log(path)):
            raise InputError(f"{path} has no rows; leave it out")
        sources.results.append(Result(name, Origin(name, name), "smoothing", {}, records, len(records), "logged"))
    if _is_run(path):
        sources.runs.append(run := _read_run(path, name))
        sources.results += run.latest
    if (path / SUMMARY).is_file():
        sources.results += _read_results(path, name)


def _read_run(path: Path, name: str) -> Run:
    config = (yaml.safe_load((path / "config.yaml").read_bytes()) if (path / "config.yaml").exists() else None) or {}
    origin = Origin.of(name, _recipe(name) if "model" in config else name, config)
    epochs = (config.get("trainer") or {}).get("max_epochs")
    planned = epochs if isinstance(epochs, int) else None
    run = Run(name, origin, _logged(path / "metrics.csv"), _certified(path, name, origin), planned)
    for result in run.latest:
        result.unfinished_run = run.status != "complete"
    return run


def _read_results(path: Path, name: str) -> Iterator[Result]:
    summary = read_summary(path)
    model, data = summary["model"], summary["data"]
    run = model.get("run") or {}
    origin = Origin.of(model["sha256"], _recipe(run.get("name") or name), run.get("settings"))
    checkpoint = Path(model["name"]).name if run else ""
    planned = origin.settings.get("max_epochs", "")
    unfinished = planned.isdecimal() and (run.get("epochs") or math.inf) < int(planned)
    for method, entry in summary["methods"].items():
        records = read_records(rows) if (rows := path / f"{method}.jsonl").exists() else []
        yield Result(name, origin, method, entry, records, data["samples"], "test", path, data, checkpoint, unfinished)


def _recipe(run_name: str) -> str:
    return re.sub(r"/version_\d+$", "", run_name)


def _logged(path: Path) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    if path.exists():
        for row in csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()):
            if None in row.values():  # cut off by a kill
                continue
            for key in ("val/acc", "val/sparsity"):
                if row.get(key) and row.get("epoch"):
                    curves.setdefault(key, {})[int(float(row["epoch"]))] = float(row[key])
    return curves


def _certified(path: Path, name: str, origin: Origin) -> dict[str, dict[int, Result]]:
    methods: dict[str, dict[int, Result]] = {}
    for file in sorted(path.glob("certificates/epoch_*/*.jsonl")):
        stem, epoch = file.stem, int(file.parent.name.removeprefix("epoch_"))
        entry = json.loads((path / "certificates" / f"{stem}.json").read_bytes())
        if records := read_records(file):
            method = entry.get("method", stem)
            result = Result(name, origin, method, entry, records, len(records), "validation", stem=stem, epoch=epoch)
            methods.setdefault(stem, {})[epoch] = result
    return {method: dict(sorted(epochs.items())) for method, epochs in methods.items()}
