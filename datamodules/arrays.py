"""Arrays in an `.npz` file, under the names that are common."""

import warnings
import zipfile
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from certlight.certify.errors import InputError
from certlight.datamodules.contents import Contents, unlabelled
from certlight.datamodules.members import Member, opening
from certlight.datamodules.pixels import samples
from certlight.datamodules.reading import Reading

_NAMES = [
    ("x", "y"),
    ("images", "labels"),
    ("image", "label"),
    ("data", "labels"),
    ("data", "target"),
    ("arr_0", "arr_1"),
]
_HELD_OUT = ("test", "val", "valid", "validation")

Keys = tuple[str, str | None]  # of the samples, and of their labels


def _find(keys: Collection[str], split: str | None) -> Keys | None:
    for pair in _NAMES:
        for pattern in ("{}_" + split, split + "_{}") if split else ("{}",):
            x, y = map(pattern.format, pair)
            if x in keys and y in keys:
                return x, y
    return None


def _splits(keys: Collection[str], as_released: bool) -> dict[str, Keys]:
    """Beside a held-out split, arrays with no split in their names are the training split."""
    train = _find(keys, "train") or _find(keys, None)
    test = next(filter(None, (_find(keys, word) for word in _HELD_OUT)), None)
    if train and test:
        return {"train": train, "test": test}
    if test:
        return {"all": test}
    has_stray_held_out = any(word in key for key in keys for word in _HELD_OUT)
    words = {word for key in keys for word in (key.partition("_")[2], key.rpartition("_")[0])} - {"", "train"}
    has_unknown_split = not as_released and any(_find(keys, word) for word in words)
    if train and not has_stray_held_out and not has_unknown_split:
        return {"all": train}
    return {"all": (next(iter(keys)), None)} if len(keys) == 1 else {}


def read_arrays(path: Path, reading: Reading) -> Contents:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not an .npz file, or is cut off; save it with numpy.savez(path, x=..., y=...)")
    with opening(path), zipfile.ZipFile(path) as archive:
        infos = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
    by_key = {name.lower(): info for name, info in infos.items()}
    if not (keys := _splits(by_key, reading.as_released)):
        found = ", ".join(infos)[:300] or "nothing"
        raise InputError(f"{path} holds {found}; it needs x and y, or x_train, y_train, x_test and y_test")
    read = [key for pair in keys.values() for key in pair if key]
    if not any("test" in key for key in read) and (stray := [key for key in by_key if "test" in key]):
        warnings.warn(f"{path}: {stray[0]} is left out, since it has no labels that are named like it", stacklevel=2)
    splits = {}
    for split, (x_key, y_key) in keys.items():
        x, stored = samples(Member(path, by_key[x_key]), f"{path}: {x_key}", reading)
        if y_key and reading.labelled:
            checked = _targets if reading.targets else _labels
            splits[split] = x, checked(Member(path, by_key[y_key]).whole, len(x), f"{path}: {y_key}")
        else:
            splits[split] = unlabelled(x)
    return Contents(splits, stored=stored)


def _targets(y: np.ndarray, size: int, name: str) -> Tensor:
    has_rows = y.ndim in (1, 2) and len(y) == size and y.size > 0
    if not has_rows or y.dtype.kind not in "fiu" or not (np.abs(y) < 1e38).all():
        raise InputError(f"{name} must hold a finite number, or a row of them, for each of the {size} samples")
    return torch.from_numpy(y.reshape(size, -1).astype(np.float64))


def _labels(y: np.ndarray, size: int, name: str) -> Tensor:
    numbers = y.dtype.kind in "fiub"
    if y.ndim == 2 and y.shape[1] > 1 and numbers and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)  # one-hot
    if y.shape not in ((size,), (size, 1)):
        raise InputError(f"{name} has shape {y.shape}; give one class number for each of the {size} samples")
    if not numbers or not ((y >= 0) & (y < 2**31) & (y == np.floor(y))).all():
        raise InputError(f"{name} must hold class numbers: whole numbers from 0. For a regression, give --tolerance")
    return torch.from_numpy(y.reshape(size).astype(np.int64))
