"""Arrays in an `.npz` file, in the layouts that are common."""

import zipfile
from collections.abc import Collection
from functools import partial
from math import isqrt
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from certlight.certify.errors import InputError
from certlight.datamodules.lazy import Lazy
from certlight.datamodules.members import Member, opening
from certlight.datamodules.reading import Reading, Split, unlabelled

CHANNELS = (1, 3)
_NAMES = [
    ("x", "y"),
    ("images", "labels"),
    ("image", "label"),
    ("data", "labels"),
    ("data", "target"),
    ("arr_0", "arr_1"),
]
_SPLITS = {"train": ("train",), "test": ("test", "val", "valid", "validation")}

Keys = tuple[str, str | None]  # of the samples, and of their labels


def _find(keys: Collection[str], split: str | None) -> Keys | None:
    for pair in _NAMES:
        for pattern in ("{}_" + split, split + "_{}") if split else ("{}",):
            x, y = map(pattern.format, pair)
            if x in keys and y in keys:
                return x, y
    return None


def _layout(keys: Collection[str]) -> dict[str, Keys]:
    """Beside a held-out split, arrays with no split in their names are the training split."""
    found = {split: next(filter(None, (_find(keys, word) for word in words)), None) for split, words in _SPLITS.items()}
    train, test = found["train"] or _find(keys, None), found["test"]
    if train and test:
        return {"train": train, "test": test}
    if (only := train or test) and not any(word in key for key in keys for word in _SPLITS["test"] if key not in only):
        return {"all": only}
    return {"all": (next(iter(keys)), None)} if len(keys) == 1 else {"all": test} if test else {}


def read_arrays(path: Path, reading: Reading) -> dict[str, Split]:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not an .npz file, or is cut off; save it with numpy.savez(path, x=..., y=...)")
    with opening(path), zipfile.ZipFile(path) as archive:
        infos = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
    keys = {key.lower(): key for key in infos}
    if not (layout := _layout(keys)):
        found = ", ".join(infos)[:300] or "nothing"
        raise InputError(f"{path} holds {found}; it needs x and y, or x_train, y_train, x_test and y_test")
    arrays = {key: Member(path, infos[keys[key]]) for pair in layout.values() for key in pair if key}
    raw = reading.raw or _are_rows([arrays[x] for x, _ in layout.values()])
    splits = {}
    for split, (x, y) in layout.items():
        samples = _samples(arrays[x], f"{path}: {x}", raw)
        if y and reading.labelled:
            splits[split] = samples, _labels(arrays[y].whole, len(samples), f"{path}: {y}")
        else:
            splits[split] = unlabelled(samples)
    return splits


def _square(size: int) -> tuple[int, int, int] | None:
    """The shape of the image, of at least 8 × 8 pixels, that a flat row of this size could be."""
    shapes = ((channels, isqrt(size // channels), isqrt(size // channels)) for channels in CHANNELS)
    return next((shape for shape in shapes if shape[1] >= 8 and np.prod(shape) == size), None)


def _are_rows(arrays: list[Member]) -> bool:
    """Whether they are a table's rows, and not flattened images."""
    first = arrays[0]
    if not all(x.ndim == 2 and all(x.shape) and x.dtype.kind in "fiub" for x in arrays):
        return False
    if not _square(first.shape[1]):
        return True
    starts = [next(x.blocks()) for x in arrays]
    low, high = min(x.min() for x in starts), max(x.max() for x in starts)
    return not (first.dtype == np.uint8 or (low >= 0 and (high <= 1 or 200 < high <= 255)))


def _samples(x: Member, name: str, raw: bool) -> Lazy:
    if x.ndim < 2 or not all(x.shape):
        raise InputError(f"{name} has shape {x.shape}; give at least one sample: rows, or images as NCHW, NHWC or NHW")
    if x.dtype.kind not in "fiub":
        raise InputError(f"{name} has type {x.dtype}; give numbers, such as uint8 or floats in [0, 1]")
    read = partial(_read_raw, x) if raw else partial(_read_pixels, x, name, _white(x, name))
    return Lazy(read, torch.arange(len(x)), in_order_only=x.in_order_only)


def _read_raw(array: Member, rows: Tensor) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array[rows.numpy()], dtype=np.float32))


def _read_pixels(array: Member, name: str, white: int, rows: Tensor) -> Tensor:
    _check_pixels(x := array[rows.numpy()], name, white)
    if x.ndim == 2 and (shape := _square(x.shape[1])):
        x = x.reshape(-1, *shape)
    elif x.ndim == 3:
        x = x[:, None]
    elif x.ndim == 4 and x.shape[1] not in CHANNELS and (x.shape[3] in CHANNELS or x.shape[3] < min(x.shape[1:3])):
        x = x.transpose(0, 3, 1, 2)
    return torch.from_numpy(np.ascontiguousarray(x, dtype=np.uint8 if white == 255 else np.float32))


def _white(x: Member, name: str) -> int:
    """1 or 255. Whole numbers are read only until one passes 1."""
    white = 255 if x.dtype.kind in "iu" and any(block.max() > 1 for block in x.blocks()) else 1
    if x.dtype == np.uint8 and white == 1 and any(block.any() for block in x.blocks()):
        raise InputError(
            f"{name} is uint8 and holds only 0 and 1, so is 1 white, or one level of 255? "
            "Save it as floats: the same values if it is white, and else divided by 255"
        )
    _check_pixels(next(x.blocks()), name, white)
    return 255 if x.dtype == np.uint8 else white


def _check_pixels(x: np.ndarray, name: str, white: int) -> None:
    if x.dtype != np.uint8 and not 0 <= x.min() <= x.max() <= white:
        raise InputError(
            f"{name} is {x.dtype} and spans [{x.min():g}, {x.max():g}]; give uint8, or floats in [0, 1] with any "
            "normalisation in --mean and --std; or take the numbers as they are, with --range LOW HIGH or --range none"
        )


def _labels(y: np.ndarray, size: int, name: str) -> Tensor:
    numbers = y.dtype.kind in "fiub"
    if y.ndim == 2 and y.shape[1] > 1 and numbers and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)  # one-hot
    if y.shape not in ((size,), (size, 1)):
        raise InputError(f"{name} has shape {y.shape}; give one class number for each of the {size} samples")
    if not numbers or not ((y >= 0) & (y < 2**31) & (y == np.floor(y))).all():
        raise InputError(f"{name} must hold class numbers: whole numbers from 0. For a regression, give --tolerance")
    return torch.from_numpy(y.reshape(size).astype(np.int64))
