"""What a checkpoint's settings may do without `--trust`: build classes from a short list, and write beside the run."""

import re
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from certlight.certify.errors import InputError

# By the package that offers them. None of these imports, runs or contacts anything that its arguments name.
_ALLOWED = {
    "certlight": "CNN CNN7 LeNet LipschitzNet MLP MaxMin OrthogonalNet ResNet ViT CCIBP Consistency CrownIBP Gaussian "
    "IBP MTLIBP Margin PGD SABR SmoothAdv SmoothMix Standard L1 ReluPruning ReluStability WeightPruning Cosine "
    "Milestones ImageData TableData ExactCertification LipschitzCertification SmoothingCertification",
    "torch.nn": "Conv1d Conv2d Flatten Identity LeakyReLU Linear PReLU ReLU",
    "torch.optim": "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax LBFGS Muon NAdam RAdam RMSprop Rprop SGD",
    "pytorch_lightning.callbacks": "DeviceStatsMonitor EMAWeightAveraging EarlyStopping GradientAccumulationScheduler "
    "LearningRateMonitor ModelCheckpoint ModelSummary RichModelSummary RichProgressBar StochasticWeightAveraging "
    "TQDMProgressBar Timer",
    "pytorch_lightning.loggers": "CSVLogger TensorBoardLogger",
}
TEXT_KEYS = {"source", "data_dir", "default_root_dir", "save_dir", "dirpath", "monitor", "filename", "label", "name"}
TEXT_KEYS |= {"init_from"}
_FOLDER_KEYS, _NAME_KEYS = ("save_dir", "dirpath"), ("filename", "name")
_WORD = re.compile(r"[a-z0-9_-][\w-]{0,98}|\d[\d:. ,adys]*|")  # such as mean, 16-mixed or 00:01:30:00; never a class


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


def check_writes(trainer: Any, states: Any, checkpoint: Path) -> None:
    """Refuse `trainer` settings, and callbacks' `states`, by which a run would write or delete away from its folder."""
    nearby = checkpoint.resolve().parents[:4]  # up to ROOT in ROOT/NAME/VERSION/checkpoints
    for key, text in _texts(trainer):
        elsewhere = key in _FOLDER_KEYS and Path(text).resolve() not in nearby
        if elsewhere or (key in _NAME_KEYS and _leads_away(text, relative=True)):
            raise InputError(f"the checkpoint would have us write to {text[:200]}; pass --trust if you trust it")
    for _, text in _texts({key: state for key, state in states.items() if "Checkpoint" in key}):
        if _leads_away(text, relative=False):  # Lightning deletes the checkpoints that a state lists as outdated
            raise InputError(f"the checkpoint would have us replace {text[:200]}; pass --trust if you trust it")


def _leads_away(text: str, relative: bool) -> bool:
    return bool(re.search(r"(^|[\\/])\.\.([\\/]|$)|://|::", text) or (relative and re.match(r"[\\/~]|\w:", text)))


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _texts(name)
            yield from _texts(item, name)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item, key)
    elif isinstance(value, str | Path):
        yield key, str(value)
