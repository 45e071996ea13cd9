"""Image files: one, a folder of them, or a folder with one subfolder for each class."""

import warnings
from pathlib import Path

import numpy as np
import torch

from certlight.certify.errors import InputError, first_line
from certlight.datamodules.reading import NO_LABEL, Reading, Split, check_size, resized

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm", ".avif"}
UNREADABLE_SUFFIXES = {".heic", ".heif", ".svg", ".dcm"}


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


def _listed(path: Path) -> dict[str, list[tuple[Path, int]]]:
    """Each split's files, with their labels."""
    if not path.is_dir():
        return {"all": [(path, NO_LABEL)]}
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
    height, width = reading.resize or _read_image(files[0]).shape[1:]
    check_size(path, len(files) * 3 * height * width)
    x = np.empty((len(files), 1, height, width), np.uint8)
    for position, file in enumerate(files):
        image = resized(torch.tensor(_read_image(file))[None], reading.resize)[0].numpy()
        if image.shape[1:] != (height, width):
            raise InputError(
                f"{file} is {image.shape[2]}×{image.shape[1]}, but {files[0]} is {width}×{height}; "
                "bring them to one size with --resize"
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
