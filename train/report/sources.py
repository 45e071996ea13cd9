"""Finds and reads what `report` was pointed at."""

import csv
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from certlight.certify.errors import InputError, first_line
from certlight.certify.methods import kind_of
from certlight.certify.results.cohen_log import read_log
from certlight.certify.results.folder import SUMMARY, read_records, read_summary
from certlight.certify.results.metrics import threat_of
from certlight.certify.results.records import Record
from certlight.certify.results.summary import describe, grounds
from certlight.certify.settings import Settings

Curve = dict[int, float]  # by epoch


@dataclass
class Result:
    """One method's records for one model.

    Attributes:
        entry: The method's settings, as `certify.results.summary` takes them.
        samples: How many were asked for. Shares are of this number, since the easy samples tend to end first.
        sample: Which samples they are, in words.
    """

    name: str
    method: str
    entry: dict[str, Any]
    records: list[Record]
    samples: int
    sample: str
    folder: Path | None = None
    classes: list[str] | None = None
    stem: str | None = None  # of its files, where several callbacks ran one method

    @property
    def kind(self) -> type[Settings]:
        return kind_of(self.method)

    @property
    def key(self) -> str:
        return self.stem or self.method

    @property
    def status(self) -> str:
        return "complete" if len(self.records) >= self.samples else f"incomplete: {len(self.records)} of {self.samples}"

    @property
    def label(self) -> str:
        return f"{self.name}, {self.key}" + ("" if self.status == "complete" else f" ({self.status})")

    @property
    def threat(self) -> str:
        return threat_of(self.method, self.entry)

    @property
    def caption(self) -> str:
        parts = describe(self.method, self.entry), self.sample, *grounds(self.entry, self.records)
        return f"{self.label}: " + "; ".join(parts)

    def class_name(self, label: int | None) -> str:
        return self.classes[label] if self.classes and label is not None and label < len(self.classes) else str(label)


@dataclass
class Run:
    """A training run: what its logger wrote, and each method's records by epoch."""

    name: str
    logged: dict[str, Curve]
    certified: dict[str, dict[int, Result]]
    planned: int | None

    @property
    def status(self) -> str:
        done = 1 + max(chain(*self.logged.values(), *self.certified.values()), default=-1)
        return f"incomplete: {done} of {self.planned} epochs" if self.planned and done < self.planned else "complete"

    @property
    def label(self) -> str:
        return self.name + ("" if self.status == "complete" else f" ({self.status})")

    @property
    def latest(self) -> list[Result]:
        return [epochs[max(epochs)] for epochs in self.certified.values()]


@dataclass
class Sources:
    """`results` include each run's last epoch."""

    runs: list[Run] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)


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
    return sources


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
        sources.results.append(Result(name, "smoothing", {}, records, len(records), f"{len(records)} logged samples"))
    if _is_run(path):
        sources.runs.append(Run(name, _logged(path / "metrics.csv"), _certified(path, name), _planned(path)))
        sources.results += sources.runs[-1].latest
    if (path / SUMMARY).is_file():
        summary = read_summary(path)
        data = summary["data"]
        sample = f"{data['samples']} of the {data['size']} test samples of {data['name']}"
        for method, entry in summary["methods"].items():
            rows = path / f"{method}.jsonl"
            records = read_records(rows) if rows.exists() else []
            sources.results.append(Result(name, method, entry, records, data["samples"], sample, path, data["classes"]))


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


def _certified(path: Path, name: str) -> dict[str, dict[int, Result]]:
    methods: dict[str, dict[int, Result]] = {}
    for file in sorted(path.glob("certificates/epoch_*/*.jsonl")):
        stem, epoch = file.stem, int(file.parent.name.removeprefix("epoch_"))
        entry = json.loads((path / "certificates" / f"{stem}.json").read_bytes())
        if records := read_records(file):
            sample = f"{len(records)} validation samples at epoch {epoch}"
            result = Result(name, entry.get("method", stem), entry, records, len(records), sample, stem=stem)
            methods.setdefault(stem, {})[epoch] = result
    return {method: dict(sorted(epochs.items())) for method, epochs in methods.items()}


def _planned(path: Path) -> int | None:
    config = yaml.safe_load((path / "config.yaml").read_bytes()) if (path / "config.yaml").exists() else {}
    epochs = ((config or {}).get("trainer") or {}).get("max_epochs")
    return epochs if isinstance(epochs, int) else None
