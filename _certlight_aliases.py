"""The first release's names `certify`, `train`, `callbacks` and `datamodules`, where a project has none of its own.

Python runs this at every start, through `certlight.pth`. So it imports next to nothing, and not `certlight` itself.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

FOLDERS = ("certify", "train", "callbacks", "datamodules")
_MOVED = {
    "certify.exact.pool": "certify.solvers.pool",
    "certify.exact": "certify.search",
    "certify.graph.lowering": "certify.lowering",
    "certify.graph.onnx_model": "certify.onnx_model",
    "certify.records": "certify.results.records",
    "certify.results": "certify.results.folder",
    "certify.smoothing.cohen_log": "certify.results.cohen_log",
    "certify.summary": "certify.results.summary",
    "train.commands": "train.cli",
    "train.fit": "train.cli.fit",
    "train.main": "train.cli.main",
}


def new_name(name: str) -> str:
    """Where a released module, or something in it, is now."""
    for old, new in _MOVED.items():
        if f"{name}.".startswith(f"{old}."):
            return f"certlight.{new}{name.removeprefix(old)}"
    return f"certlight.{name}"


def _is_our_checkout(folder: str) -> bool:
    return all(os.path.isfile(os.path.join(folder, file)) for file in ("train.py", "_certlight_aliases.py"))


def users_own(name: str) -> "ModuleSpec | None":
    """What `import name` would find if certlight were not there. A folder with no code in it does not count."""
    from importlib.machinery import PathFinder
    from pathlib import Path

    search = [folder for folder in sys.path if not _is_our_checkout(folder)]
    for finder in (finder for finder in sys.meta_path if not isinstance(finder, Aliases)):
        if spec := finder.find_spec(name, search if finder is PathFinder else None):
            folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
            if spec.origin or any(any(f.glob("*.py")) or any(f.glob("*/__init__.py")) for f in folders):
                return spec
    return None


class Aliases:
    """Gives an old name the very module that the new name has, so that classes are the same and not copies."""

    def find_spec(self, name: str, path: "Sequence[str] | None", target: object = None) -> "ModuleSpec | None":
        top = name.partition(".")[0]
        if top not in FOLDERS:
            return None
        from importlib.util import find_spec, spec_from_loader

        if name == top and (theirs := users_own(name)):
            return theirs
        if name != top and getattr(sys.modules.get(top), "__name__", None) != new_name(top):
            return None
        return find_spec(new_name(name)) and spec_from_loader(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        from importlib import import_module

        sys.modules[module.__name__] = import_module(new_name(module.__name__))


# In front, since the usual search would make second copies, and would prefer a checkout to a user's plain folder.
sys.meta_path.insert(0, Aliases())
