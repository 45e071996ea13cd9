"""A user's own data, by the kind of its file."""

from dataclasses import replace
from pathlib import Path

import torch

from certlight.certify.errors import InputError
from certlight.datamodules import arrays, folders, pixels, rows, trees
from certlight.datamodules.contents import Contents, Split, as_asked, unlabelled
from certlight.datamodules.reading import PLAINLY, UCI_SUFFIXES, Reading


def is_table(path: str | Path) -> bool:
    """UCI's suffixes count only in small letters, since `project.Data` is a class."""
    suffix = Path(path).suffix
    return suffix.lower() in rows.SUFFIXES or suffix in UCI_SUFFIXES


def is_file_name(text: str) -> bool:
    return is_table(text) or Path(text).suffix.lower() in (".npz", *trees.SUFFIXES)


def check_options(source: str | Path, reading: Reading, has_numbers: bool) -> None:
    """Refuse options that would have no effect on the `source`."""
    if not is_table(source):
        for option in ("label", "ignore", "encoding", "header"):
            if getattr(reading, option):
                raise InputError(
                    f"--{option} is for a .csv file, and {source} is none; leave it out, or save your table as .csv"
                )
    if not has_numbers and reading.pixel_max not in (None, 255):
        raise InputError(f"--pixel_max is for an .npz or .csv file, and {source} is none; leave it out")


def open_file(path: str | Path, reading: Reading = PLAINLY) -> Contents:
    """Images are NCHW, as uint8 or as floats in [0, 1], unless they are read `raw`. Labels are int64."""
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist; give an .npz or .csv file, an image, or a folder of images")
    holds_images = path.is_dir() or path.suffix.lower() in trees.SUFFIXES
    check_options(path, reading, has_numbers=not holds_images)
    if holds_images:
        contents = folders.read_images(path, reading)
    elif is_table(path):
        contents = _read_table(path, reading)
    else:
        contents = arrays.read_arrays(path, reading)
    splits = {name: (as_asked(x, reading), y) for name, (x, y) in contents.splits.items()}
    if len(splits) > 1 and len(shapes := {x.shape[1:] for x, _ in splits.values()}) > 1:
        raise InputError(f"{path}: the training and test samples have different shapes, {shapes}; make them alike")
    return contents._replace(splits=splits)


def read(path: str | Path, reading: Reading = PLAINLY) -> dict[str, Split]:
    """The splits alone."""
    return open_file(path, reading).splits


def _read_table(path: Path, reading: Reading) -> Contents:
    table = rows.read_table(path, reading)
    x, stored = pixels.samples(table.x, str(path), replace(reading, raw=not reading.pixel_max))
    split = unlabelled(x) if table.y is None else (x, torch.from_numpy(table.y))
    columns = table.columns if len(x.shape) == 2 else None  # images have none
    sorted_names = None if reading.classes else table.classes
    return Contents({"all": split}, table.classes, columns, sorted_names, stored, table.categories)
