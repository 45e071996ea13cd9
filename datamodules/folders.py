"""Image files: one, a folder of them, or a folder with one subfolder for each class."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from certlight.certify.errors import InputError, first_line
from certlight.certify.limits import check_sample
from certlight.datamodules.lazy import Lazy
from certlight.datamodules.reading import NO_LABEL, Reading, Split, resized

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm", ".avif"}
UNREADABLE_SUFFIXES = {".heic", ".heif", ".svg", ".dcm"}
_GREY = ("1", "L", "LA")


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


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _subfolders(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.is_dir() and not _hidden(path.name))


def _roots(path: Path) -> dict[str, Path]:
    """The folders that hold the class folders. Without `test`, `val` is the held-out split."""
    folders = {folder.name.lower(): folder for folder in _subfolders(path)}
    held_out = next((folders[name] for name in ("test", "val", "valid", "validation") if name in folders), None)
    # A class may be called "train" too: a split holds folders.
    named = {"train": folders.get("train"), "test": held_out}
    roots = {name: root for name, root in named.items() if root and _subfolders(root)}
    return roots if len(roots) == 2 else {"all": next(iter(roots.values()), path)}


def _image_files(folder: Path) -> list[str]:
    """As strings: a million `Path`s take seconds, and half a gigabyte."""
    files = []
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not _hidden(name)]
        for name in names:
            suffix = "" if _hidden(name) else name[name.rfind(".") :].lower()
            if suffix in UNREADABLE_SUFFIXES:
                raise InputError(f"{Path(parent, name)} is in a format that cannot be read; convert it to PNG")
            if suffix in SUFFIXES:
                files.append(f"{parent}{os.sep}{name}")
    return sorted(files, key=lambda file: os.path.normcase(file).split(os.sep))  # noqa: PTH206


def _listed(path: Path) -> dict[str, list[tuple[str, int]]]:
    """Each split's files, with their labels."""
    if not path.is_dir():
        return {"all": [(str(path), NO_LABEL)]}
    if not _subfolders(path) and (files := _image_files(path)):
        return {"all": [(file, NO_LABEL) for file in files]}
    labels = {name: label for label, name in enumerate(class_names(path) or [])}
    listed = {}
    for split, root in _roots(path).items():
        listed[split] = [(file, labels[folder.name]) for folder in _subfolders(root) for file in _image_files(folder)]
        if not listed[split]:
            raise InputError(f"{root} has no images in class folders; lay them out like {root / 'cat' / '1.png'}")
    return listed


def read_images(path: Path, reading: Reading) -> dict[str, Split]:
    listed = _listed(path)
    files = [file for pairs in listed.values() for file, _ in pairs]
    sides = reading.resize or _read_image(files[0]).shape[1:]
    check_sample(files[0], shape := (3 if any(map(_has_colour, files)) else 1, *sides))
    read = partial(_read_images, files, shape, reading.resize)
    parts = torch.arange(len(files)).split([len(pairs) for pairs in listed.values()])
    return {
        split: (Lazy(read, part), torch.tensor([label for _, label in pairs]))
        for (split, pairs), part in zip(listed.items(), parts, strict=True)
    }


def _read_images(files: list[str], shape: tuple[int, ...], resize: tuple[int, int] | None, rows: Tensor) -> Tensor:
    x = torch.empty(len(rows), *shape, dtype=torch.uint8)
    for place, file in enumerate(files[row] for row in rows.tolist()):
        image = resized(torch.tensor(_read_image(file))[None], resize)[0]
        if image.shape[1:] != shape[1:]:
            raise InputError(
                f"{file} is {image.shape[2]}×{image.shape[1]}, but {files[0]} is {shape[2]}×{shape[1]}; "
                "bring them to one size with --resize"
            )
        x[place] = image
    return x


@contextmanager
def _opened(file: str) -> Iterator[Any]:
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} cannot be read as an image ({first_line(error)}); mend or remove it") from None


def _has_colour(file: str) -> bool:
    """From its header alone."""
    with _opened(file) as image:
        return image.mode not in _GREY


def _read_image(file: str) -> np.ndarray:
    """CHW uint8, upright, with one channel if the file is grey and three otherwise. Alpha is dropped."""
    from PIL import ImageOps

    with _opened(file) as opened:
        image = ImageOps.exif_transpose(opened)
        deep, grey = image.mode.startswith(("I", "F")), image.mode in _GREY
        pixels = np.asarray(image.convert("L" if grey else "RGB"))
    if deep:
        raise InputError(f"{file} has more than 8 bits a channel; convert it, or give floats in [0, 1] in an .npz")
    return pixels[None] if grey else pixels.transpose(2, 0, 1)
