"""A user's own data, by the kind of its file."""

from pathlib import Path

from certlight.certify.errors import InputError
from certlight.datamodules import arrays, folders, rows
from certlight.datamodules.reading import PLAINLY, Reading, Split, as_asked


def is_table(path: str | Path) -> bool:
    return Path(path).suffix.lower() in rows.SUFFIXES


def is_file_name(text: str) -> bool:
    return Path(text).suffix.lower() in (".npz", *rows.SUFFIXES, *folders.SUFFIXES)


def read(path: str | Path, reading: Reading = PLAINLY) -> dict[str, Split]:
    """Samples and labels under "train" and "test", or under "all" if the data does not say which is which.

    Images are NCHW, as uint8 or as float32 in [0, 1], unless they are read `raw`. Rows are float32. Labels are int64.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist; give an .npz or .csv file, an image, or a folder of images")
    if reading.label and not is_table(path):
        raise InputError(f"--label names a column of a .csv file, and {path} is none; leave it out")
    if path.is_dir() or path.suffix.lower() in folders.SUFFIXES:
        splits = folders.read_images(path, reading)
    elif is_table(path):
        splits = {"all": rows.read_table(path, reading).split}
    else:
        splits = arrays.read_arrays(path, reading)
    splits = {name: (as_asked(x, reading), y) for name, (x, y) in splits.items()}
    if len(shapes := {tuple(x.shape[1:]) for x, _ in splits.values()}) > 1:
        raise InputError(f"{path}: the training and test samples have different shapes, {shapes}; make them alike")
    return splits


def names(path: str | Path, reading: Reading = PLAINLY) -> tuple[list[str] | None, list[str] | None]:
    """Those of the classes, in the order of their labels, and those of a table's inputs."""
    if not is_table(path):
        return folders.class_names(path) or None, None
    table = rows.read_table(Path(path).expanduser(), reading)
    return table.classes, table.columns
