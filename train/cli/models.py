"""The model files that `certify` was given, and what their results are called. Imports no torch."""

from pathlib import Path

from certlight.certify.errors import InputError


def model_files(words: list[str]) -> list[Path]:
    """A folder stands for every checkpoint below it."""
    files: dict[Path, Path] = {}
    for path in (Path(word).expanduser() for word in words):
        inside = sorted(file for file in path.rglob("[!.]*.ckpt") if file.is_file())
        if not (inside or path.is_file()):
            cause = "holds no checkpoint" if path.is_dir() else "is not a file"
            raise InputError(f"{path} {cause}; give a run, or the path of a .ckpt or an .onnx file")
        files |= {file.resolve(): file for file in inside or [path]}
    return list(files.values())


def run_name(file: Path) -> str | None:
    """Such as `default/version_0`, if the file still lies in its run."""
    folder = file.resolve().parent
    if folder.name != "checkpoints" or not (folder.parent / "config.yaml").is_file():
        return None
    run = folder.parent
    return f"{run.parent.name}/{run.name}" if run.name.startswith("version_") else run.name


def result_name(file: Path) -> str:
    return "-".join([*(run_name(file) or "").split("/"), file.stem]).lstrip("-")
