"""A user's own images: an `.npz` file, or a folder with one subfolder for each class."""

import warnings
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from certify.errors import InputError, first_line

Split = tuple[Tensor, Tensor]

CHANNELS = (1, 3)
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm", ".avif"}
UNREADABLE_SUFFIXES = {".heic", ".heif", ".svg", ".dcm"}
MAX_BYTES = 8 * 2**30


def read(path: str | Path) -> dict[str, Split]:
    """Images and labels under "train" and "test", or under "all" if the data does not say which is which.

    Images are NCHW, as uint8 or as float32 in [0, 1]. Labels are int64.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist; give an .npz file or a folder of images")
    splits = _read_folder(path) if path.is_dir() else _read_npz(path)
    if len(shapes := {tuple(x.shape[1:]) for x, _ in splits.values()}) > 1:
        raise InputError(f"{path}: the training and test images have different shapes, {shapes}; make them alike")
    return splits


def class_names(path: str | Path) -> list[str] | None:
    """An image folder's classes, in the order of their labels. None for anything else."""
    path = Path(path).expanduser()
    if not path.is_dir():
        return None
    names = sorted({folder.name for root in _roots(path).values() for folder in _subfolders(root)})
    # Folders named by number keep that number as their label, so 10 comes after 9 and a gap stays a gap.
    if names and all(name.isdecimal() and int(name) < 100_000 for name in names):
        by_number = {int(name): name for name in names}
        if len(by_number) == len(names):
            return [by_number.get(label, str(label)) for label in range(max(by_number) + 1)]
    return names


def _read_npz(path: Path) -> dict[str, Split]:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not an .npz file, or is cut off; save it with numpy.savez(path, x=..., y=...)")
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as file:
            keys = {key.lower(): key for key in file}
            layout = {name: (f"x_{name}", f"y_{name}") for name in ("train", "test")}
            if not all(key in keys for pair in layout.values() for key in pair):
                layout = {"all": ("x", "y") if "x" in keys else layout["test"]}
            if not all(key in keys for pair in layout.values() for key in pair):
                found = ", ".join(file) or "nothing"
                raise InputError(f"{path} holds {found}; it needs x and y, or x_train, y_train, x_test and y_test")
            arrays = {name: (file[keys[x]], file[keys[y]]) for name, (x, y) in layout.items()}
    except InputError:
        raise
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({first_line(error)}); save arrays of numbers in it again") from None
    splits = {}
    for name, (x, y) in arrays.items():
        images = _images(x, f"{path}: {layout[name][0]}")
        splits[name] = images, _labels(y, len(images), f"{path}: {layout[name][1]}")
    return splits


def _images(x: np.ndarray, name: str) -> Tensor:
    if x.ndim not in (3, 4) or not x.size:
        raise InputError(f"{name} has shape {x.shape}; give at least one image, as NCHW, NHWC or NHW")
    if x.ndim == 3:
        x = x[:, None]
    elif x.shape[1] not in CHANNELS and (x.shape[3] in CHANNELS or x.shape[3] < min(x.shape[1:3])):
        x = x.transpose(0, 3, 1, 2)
    if x.dtype.kind not in "fiub":
        raise InputError(f"{name} has type {x.dtype}; give uint8, or floats in [0, 1]")
    if x.dtype != np.uint8 and not 0 <= x.min() <= x.max() <= 1:
        raise InputError(
            f"{name} is {x.dtype} and spans [{x.min():g}, {x.max():g}]; give uint8, or floats in [0, 1], "
            "and normalise inside the network"
        )
    return torch.from_numpy(np.ascontiguousarray(x, dtype=np.uint8 if x.dtype == np.uint8 else np.float32))


def _labels(y: np.ndarray, size: int, name: str) -> Tensor:
    if y.shape not in ((size,), (size, 1)):
        raise InputError(f"{name} has shape {y.shape}; give one class number for each of the {size} images")
    if y.dtype.kind not in "fiub" or not ((y >= 0) & (y < 2**31) & (y == np.floor(y))).all():
        raise InputError(f"{name} must hold class numbers: whole numbers from 0")
    return torch.from_numpy(y.reshape(size).astype(np.int64))


def _hidden(path: Path) -> bool:
    return any(part.startswith(".") or part in ("__MACOSX", "__pycache__", "@eaDir") for part in path.parts)


def _subfolders(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.is_dir() and not _hidden(Path(path.name)))


def _roots(path: Path) -> dict[str, Path]:
    """The folders that hold the class folders. Without `test`, `val` is the held-out split."""
    folders = {folder.name.lower(): folder for folder in _subfolders(path)}
    held_out = next((folders[name] for name in ("test", "val", "valid", "validation") if name in folders), None)
    # A class may be called "train" too: a split holds folders.
    named = {"train": folders.get("train"), "test": held_out}
    roots = {name: root for name, root in named.items() if root and _subfolders(root)}
    return roots if len(roots) == 2 else {"all": next(iter(roots.values()), path)}


def _image_files(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.rglob("*") if not path.is_dir() and not _hidden(path.relative_to(folder)))
    for file in files:
        if file.suffix.lower() in UNREADABLE_SUFFIXES:
            raise InputError(f"{file} is in a format that cannot be read; convert it to PNG")
    return [file for file in files if file.suffix.lower() in SUFFIXES]


def _read_folder(path: Path) -> dict[str, Split]:
    labels = {name: label for label, name in enumerate(class_names(path) or [])}
    listed = {}
    for split, root in _roots(path).items():
        listed[split] = [(file, labels[folder.name]) for folder in _subfolders(root) for file in _image_files(folder)]
        if not listed[split]:
            raise InputError(f"{root} has no images in class folders; lay them out like {root / 'cat' / '1.png'}")
    files = [file for pairs in listed.values() for file, _ in pairs]
    _, height, width = _read_image(files[0]).shape
    _check_size(path, len(files) * 3 * height * width)
    x = np.empty((len(files), 1, height, width), np.uint8)
    for position, file in enumerate(files):
        image = _read_image(file)
        if image.shape[1:] != (height, width):
            raise InputError(
                f"{file} is {image.shape[2]}×{image.shape[1]}, but {files[0]} is {width}×{height}; "
                "resize the images to one size"
            )
        if len(image) > x.shape[1]:
            x = x.repeat(3, axis=1)
        x[position] = image
    parts = torch.from_numpy(x).split([len(pairs) for pairs in listed.values()])
    return {
        split: (part, torch.tensor([label for _, label in pairs]))
        for (split, pairs), part in zip(listed.items(), parts, strict=True)
    }


def _read_image(file: Path) -> np.ndarray:
    """CHW uint8, upright, with one channel if the file is grey and three otherwise. Alpha is dropped."""
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
            deep = image.mode.startswith(("I", "F"))
            grey = image.mode in ("1", "L", "LA")
            pixels = np.asarray(image.convert("L" if grey else "RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} cannot be read as an image ({first_line(error)}); mend or remove it") from None
    if deep:
        raise InputError(f"{file} has more than 8 bits a channel; convert it, or give floats in [0, 1] in an .npz")
    return pixels[None] if grey else pixels.transpose(2, 0, 1)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{path} would take {size / 2**30:.0f} GiB of memory, past the limit of {MAX_BYTES // 2**30} GiB; "
            "use fewer or smaller images, or a LightningDataModule"
        )
