"""What a checkpoint's settings may do without `--trust`: build classes from a short list, and write beside the run."""

import re
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from certlight.certify.errors import InputError

# By the package that offers them. None of these imports, runs or contacts anything that its arguments name.
_ALLOWED = {
    "certlight": "CNN CNN5 CNN7 LeNet LipschitzNet MLP MaxMin OrthogonalNet ResNet ViT CCIBP Consistency CrownIBP "
    "Gaussian IBP MTLIBP Margin PGD SABR SmoothAdv SmoothMix Standard L1 ReluPruning ReluStability WeightPruning "
    "Cosine Milestones Regression ImageData TableData ExactCertification LipschitzCertification SmoothingCertification",
    "torch.nn": "Conv1d Conv2d Flatten Identity LeakyReLU Linear PReLU ReLU",
    "torch.optim": "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax LBFGS Muon NAdam RAdam RMSprop Rprop SGD",
    "pytorch_lightning.callbacks": "DeviceStatsMonitor EMAWeightAveraging EarlyStopping GradientAccumulationScheduler "
    "LearningRateMonitor ModelCheckpoint ModelSummary RichModelSummary RichProgressBar StochasticWeightAveraging "
    "TQDMProgressBar Timer",
    "pytorch_lightning.loggers": "CSVLogger TensorBoardLogger",
}
# Settings whose value is free text, and never a class or a file of further settings.
TEXT_KEYS = {"source", "data_dir", "label", "ignore", "encoding", "class_names", "output", "init_from"}
TEXT_KEYS |= {"categories", "whole", "header"}
TEXT_KEYS |= {"default_root_dir", "save_dir", "dirpath", "monitor", "filename", "name"}
_WORD = re.compile(r"[a-z0-9_-][\w-]{0,98}|\d[\d:. ,adys%]*|")  # such as mean, 16-mixed or 00:01:30:00; never a class


def check_trusted(config: Any) -> None:
    """Refuse a checkpoint's settings if building from them could import anything that is not listed here."""
    for name in _foreign(config, ""):
        raise InputError(
            f"the checkpoint names {name[:200]}, which is not part of certlight; pass --trust if you trust it"
        )


def checked(spec: Any, trust: bool) -> dict[str, Any]:
    if not trust:
        check_trusted(spec)
    return spec


def _foreign(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        if key == "eps_scale" and all(isinstance(factor, int | float) for factor in value.values()):
            return  # by the names of a table's columns
        for name, item in value.items():
            if not re.fullmatch(r"\w+", str(name)):  # the parser reads a key with dots as a path, to a class too
                yield str(name)
            yield from _foreign(item, name)
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _foreign(item, key)
    elif key == "class_path":
        if not _is_allowed(str(value)):
            yield str(value)
    elif isinstance(value, str):
        # The parser also takes a bare string for a class, or for a file of further settings.
        if key not in TEXT_KEYS and (not _WORD.fullmatch(value) or Path(value).is_file()):
            yield value
    elif not isinstance(value, int | float | None):
        yield f"a {type(value).__name__}"


def _is_allowed(path: str) -> bool:
    """The path itself is never imported."""
    module, _, name = path.rpartition(".")
    for package, names in _ALLOWED.items():
        if name in names.split() and f"{module}.".startswith(f"{package}."):
            return module in (package, getattr(import_module(package), name).__module__)
    return False


def check_writes(trainer: Mapping[str, Any], states: Mapping[str, Any], run: Path | None, resuming: bool) -> None:
    """Refuse `trainer` settings, and callbacks' `states`, by which a run would write or delete where the file says.

    They may lead only to where the file lies anyway: into its `run` folder if that goes on, or to a new one beside it.
    """
    for entry in (*entries_of(trainer.get("logger")), *entries_of(trainer.get("callbacks"))):
        if isinstance(entry, Mapping) and (place := _foreign_place(entry, run, resuming)):
            raise InputError(
                f"the checkpoint would have us write to {place[:200]}; give --trainer.logger and --trainer.callbacks "
                "of your own, or pass --trust if you trust it"
            )
    for text in _texts({key: state for key, state in states.items() if "Checkpoint" in key}):
        if _leads_up(text):  # Lightning deletes the checkpoints that a state lists as outdated
            raise InputError(f"the checkpoint would have us replace {text[:200]}; pass --trust if you trust it")


def entries_of(value: Any) -> list[Any]:
    """Lightning takes one callback, logger or plugin, a list of them, or a switch."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if isinstance(value, bool | None) else [value]


def _foreign_place(entry: Mapping[str, Any], run: Path | None, resuming: bool) -> str | None:
    """Where a logger or a callback would write, if it may not."""
    if entry.keys() - {"class_path", "init_args"}:  # the parser has further ways to give arguments
        return "a folder that cannot be told"
    arguments = entry.get("init_args") or {}
    if "Logger" in str(entry.get("class_path")):
        parent = Path(str(arguments.get("save_dir")), str(arguments.get("name", "lightning_logs") or ""))
        version = arguments.get("version")
        if not run or "://" in str(arguments.get("save_dir")) or parent.resolve() != run.parent:
            return str(parent)
        folder = f"version_{version}" if isinstance(version, int) else str(version)
        return None if version is None or (resuming and folder == run.name) else str(parent / folder)
    dirpath = arguments.get("dirpath")
    if dirpath is not None and not (run and resuming and Path(str(dirpath)).resolve() == run / "checkpoints"):
        return str(dirpath)
    filename = str(arguments.get("filename"))
    return filename if _leads_up(filename) or re.match(r"[\\/~]|\w:", filename) else None


def _leads_up(text: str) -> bool:
    return bool(re.search(r"(^|[\\/])\.\.([\\/]|$)|://|::", text))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from _texts([*value.keys(), *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str | Path):
        yield str(value)
