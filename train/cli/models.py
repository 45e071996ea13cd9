"""The model files that `certify` was given, and what their results are called. Imports no torch."""

import os
from pathlib import Path

from certlight.certify.errors import InputError


def model_files(words: list[str]) -> list[Path]:
    """A folder stands for every checkpoint below it."""
    files: dict[Path, Path] = {}
    for word in words:
        path = Path(word).expanduser()
        inside = _checkpoints_in(path) if word else []
        if not (inside or path.is_file()):
            cause = "holds no checkpoint" if word and path.is_dir() else "is not a file"
            raise InputError(f"{word or 'an empty name'} {cause}; give a run, or the path of a .ckpt or an .onnx file")
        if broken := next((file for file in inside if not file.is_file()), None):
            raise InputError(f"{broken} is a link to nothing; mend it, or remove it")
        files |= {file.resolve(): file for file in inside or [path]}
    return list(files.values())


def _checkpoints_in(folder: Path) -> list[Path]:
    found, seen = [], set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in seen:  # links may run in a circle
            subfolders.clear()
            continue
        seen.add(real)
        found += [Path(parent, name) for name in names if name.endswith(".ckpt") and not name.startswith(".")]
    return sorted(found)


def run_name(file: Path) -> str | None:
    """Such as `default/version_0`, if the file still lies in its run."""
    folder = file.resolve().parent
    if folder.name != "checkpoints" or not (folder.parent / "config.yaml").is_file():
        return None
    run = folder.parent
    return f"{run.parent.name}/{run.name}" if run.name.startswith("version_") else run.name


def result_name(file: Path) -> str:
    return "-".join([*(run_name(file) or "").split("/"), file.stem]).lstrip("-")
