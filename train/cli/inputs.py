"""The model and the samples that `certify` was pointed at."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jsonargparse import Namespace

from certlight.certify import earlier_hashes
from certlight.certify.certifier import Certifier, Layout, Samples, Task
from certlight.certify.errors import InputError
from certlight.certify.graph.modules import broken_weights
from certlight.certify.identity import fingerprint
from certlight.certify.results.folder import ResultFolder
from certlight.certify.results.records import NEW_SETTINGS, Record
from certlight.certify.samples import per_input, scaled, sha256
from certlight.certify.settings import Settings
from certlight.certify.specs.label import check_labels
from certlight.datamodules.reading import NO_LABEL
from certlight.datamodules.rows import by_column
from certlight.train.checkpoints import Checkpoint, is_onnx, load_model, read
from certlight.train.classes import resolve
from certlight.train.cli.data import Chosen, check_classes, load_samples, source_of
from certlight.train.cli.layouts import layout_for
from certlight.train.cli.models import result_name, run_name
from certlight.train.cli.parsing import choose_samples

_DOMAIN = ("range", "eps_scale", "mean", "std")
_HASHED = 2**30  # a larger file is read once more, for its hash, only where proofs speak of it


class Inputs:
    """A network, with the chosen samples of a test split.

    Attributes:
        run: What the model's file says of its training.
        x: The samples, in the layout that the network takes.
        y: Their labels, if they have any.
        indices: Their positions in the split, ascending.
        trained_on: How many of them the model was trained or validated on, if its file tells.
        defaults: What the model and the data imply for the settings that all methods share.
        domain: Those of them that were given, in the layout of `x`.
        model, data: What `summary.json` says of them.
    """

    def __init__(self, name: str, run: Checkpoint, chosen: Chosen, domain: dict[str, Any]) -> None:
        self.run = run
        self.network = run.network
        self.model: dict[str, Any] = {"name": name, "sha256": fingerprint(run.network)}
        self.data = chosen.described
        self.indices = chosen.indices
        self.trained_on = chosen.trained_on
        self.defaults = chosen.defaults
        self._sorted_names = chosen.test.sorted_names
        self._rows = {index: row for row, index in enumerate(chosen.indices)}
        self._images = chosen.test.x

        first = self._images.first
        arrange = layout_for(run.network, first, self.data.get("reading", {}).get("layout"))
        self.x = self._images.then(arrange)
        self.y = None if (chosen.test.y == NO_LABEL).all() else chosen.test.y
        places = torch.arange(first.numel()).view(first.shape)
        self.layout = Layout(tuple(first.shape[1:]), arrange(places)[0])
        self.domain = dict(domain)
        if not torch.equal(arrange(places), places):
            for option in domain.keys() - {"range"}:
                self.domain[option] = arrange(per_input(option, domain[option], first).expand_as(places))[0]

    def image(self, index: int) -> np.ndarray:
        """A sample as it was read."""
        return scaled(self._images[[self._rows[index]]])[0].numpy()

    def samples(self, indices: list[int]) -> Samples:
        rows = [self._rows[index] for index in indices]
        return Samples(self.x[rows], None if self.y is None else self.y[rows], indices)

    def in_data_layout(self, record: Record) -> Record:
        if record.counterexample is None:
            return record
        return replace(
            record, counterexample=self.layout.images(torch.from_numpy(record.counterexample)[None])[0].numpy()
        )

    def keep_in(self, folder: ResultFolder, tasks: dict[Certifier, Task]) -> None:
        """Put into the folder what the proofs speak of."""
        from certlight.certify.evidence import keep_samples

        y = torch.full((len(self.x),), NO_LABEL) if self.y is None else self.y
        keep_samples(folder, self.indices, self._images.blocks(), y, self.layout.places)
        for certifier, task in tasks.items():
            folder.keep_network(certifier.method, certifier.network_file(task, self.network))

    def task_for(self, certifier: Certifier, runs_on: torch.device) -> Task:
        """State the claim, and refuse now what the certifier would refuse when it gets there."""
        first = self.x[:16]
        for block in [first] if first.dtype == torch.uint8 else self.x.blocks():
            certifier.check_samples(block)
        labels = None if self.y is None else torch.zeros_like(self.y)  # ours are checked below, with their names
        task = certifier.prepare(self.network, first, labels, layout=self.layout, runs_on=runs_on)
        if self.y is not None and task.classes:
            check_classes(self._sorted_names, task.classes)
            check_labels(self.y, task.classes)
        if first.dtype == torch.uint8:
            task.check_takes_pixels(lambda rows: self.x[rows], self.y)
        return task

    def described(self, proofs: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """`model` and `data`, with the run behind the one, and what `sha256sum` gives for their files."""
        from certlight.certify.proofs.files import sha256_of

        model = dict(self.model)
        data = dict(self.data)
        if self.y is None:
            data["labelled"] = False
        for part in (model, data):
            if (path := Path(part["name"]).expanduser()).is_file() and (proofs or path.stat().st_size <= _HASHED):
                part["file_sha256"] = sha256_of(path)
        if self.run.config:
            settings = json.loads(json.dumps(self.run.config, default=str))
            model["run"] = {"name": run_name(Path(model["name"])), "settings": settings, "epochs": self._epochs()}
        return model, data

    def _epochs(self) -> int | None:
        """How many the run has trained, if its last checkpoint is at hand."""
        with suppress(InputError, KeyError, TypeError):
            file = Path(self.model["name"])
            if file.name == "last.ckpt" or run_name(file):
                return int(read(file.with_name("last.ckpt"), self.run.trust)["epoch"]) + 1
        return None

    @cached_property
    def earlier_hashes(self) -> dict[str, str]:
        """The model's, in folders of formats 1 and 2."""
        if is_onnx(self.model["name"]):
            return {"sha256": self.model["sha256"]}
        built_by = self.run.built_by
        return earlier_hashes.of_network(self.network, built_by, resolve(built_by["class_path"]) if built_by else None)

    def folder_in(self, root: Path, settings: dict[str, dict[str, Any]]) -> Path:
        """The same for the same claims, whatever the time-out, so that a command resumes; another for any others."""
        file = Path(self.model["name"])
        earlier = self._digest(self.earlier_hashes.get("sha256"), settings)
        for name in (file.stem, result_name(file)):  # as formats 1 and 2 named it
            if (root / f"{name}-{earlier}").is_dir():
                return root / f"{name}-{earlier}"
        return root / f"{result_name(file)}-{self._digest(self.model['sha256'], settings)}"

    def _digest(self, model_hash: str | None, settings: dict[str, dict[str, Any]]) -> str:
        lasting = {
            method: {key: value for key, value in values.items() if (key, value) not in NEW_SETTINGS.items()}
            | {"timeout": None}
            for method, values in settings.items()
        }
        hashes = {"weights": model_hash, "samples": self.data["sha256"]}
        return sha256(json.dumps(hashes | {"settings": json.dumps(lasting, sort_keys=True)}))[:8]


def import_loader(path: Path) -> None:
    if is_onnx(path):
        import_module("certlight.certify.onnx_model")


def load_inputs(args: Namespace, given: dict[str, Any], labelled: bool = True) -> Inputs:
    """`given` are the methods' options, some of which bear on how the data is read."""
    if is_onnx(args.model) and not args.data and not args.network:
        raise InputError(f"{args.model} does not say what to certify it on; give --data NAME, FILE or FOLDER")
    checkpoint = load_model(args.model, trust=args.trust, network=args.network)
    if broken := broken_weights(checkpoint.network):
        raise InputError(
            f"{args.model} holds weights that are not finite, in {broken}; give one from before they diverged"
        )
    domain = {key: value for key, value in given.items() if key in _DOMAIN and not _is_word(key, value)}
    units = Settings(**{key: value for key, value in domain.items() if key != "eps_scale"}).settings()
    source = source_of(args, not labelled or _is_regression(args, given, checkpoint), units)
    choose = partial(choose_samples, samples=args.samples, indices=args.indices, seed=args.seed or 0)
    chosen = load_samples(checkpoint, source, choose)
    if isinstance(domain.get("eps_scale"), dict):
        domain["eps_scale"] = by_column(domain["eps_scale"], chosen.test.columns)
    return Inputs(args.model, checkpoint, chosen, domain)


def _is_word(option: str, value: Any) -> bool:
    """`--eps_scale none` and `--eps_scale run` give no factors of their own."""
    return option == "eps_scale" and isinstance(value, str)


def _is_regression(args: Namespace, given: dict[str, Any], checkpoint: Checkpoint) -> bool:
    """Whether no method that will run needs labels."""
    first = {entry["method"]: entry["settings"] for entry in checkpoint.tracked[::-1]}
    chosen = [first[args.method]] if args.get("method") in first else first.values()
    if "tolerance" in given or checkpoint.is_regression:
        return True
    return bool(chosen) and all("tolerance" in settings for settings in chosen)
