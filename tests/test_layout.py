"""Imports run one way, and the public surface is what it was."""

import ast
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FORBIDDEN = {
    "train": {"lightning"},  # the same classes as pytorch_lightning's, but not to isinstance
    "callbacks": {"train", "datamodules", "lightning"},
    "datamodules": {"train", "callbacks", "lightning"},
    "certify": {"train", "callbacks", "datamodules", "lightning", "pytorch_lightning"},
}
# Names may be added here, but never removed.
PUBLIC = {
    "train": [],
    "callbacks": ["ExactCertification", "LipschitzCertification", "SmoothingCertification"],
    "datamodules": ["ImageData"],
    "certify": [
        "InputError",
        "Lipschitz",
        "Predict",
        "Record",
        "SmoothedClassifier",
        "Smoothing",
        "Verifier",
        "load_onnx",
    ],
}


def imports(package):
    """(file, module) for every import, also those inside functions and those by `import_module`."""
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield path, node.module
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
                yield path, ast.unparse(node.args[0]).removeprefix("f").strip("'")


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_run_one_way(package):
    found = list(imports(package))
    assert found
    assert not [(path, module) for path, module in found if module.partition(".")[0] in FORBIDDEN[package]]


def test_data_modules_take_only_the_error_class_from_certify():
    assert {module for _, module in imports("datamodules") if module.startswith("certify")} <= {"certify.errors"}


@pytest.mark.parametrize("package", PUBLIC)
def test_the_public_surface(package):
    module = import_module(package)
    assert sorted(module.__all__) == PUBLIC[package]
    assert all(getattr(module, name).__doc__ for name in module.__all__)


def test_the_launcher_imports_only_when_it_is_run():
    assert not [node for node in ast.parse((ROOT / "train.py").read_text()).body if "Import" in type(node).__name__]


def test_help_and_solver_workers_need_no_torch():
    code = "import sys, certify.exact.worker, train.main, train.commands.verify, train.commands.export; "
    subprocess.run(
        [sys.executable, "-c", code + "assert not {'torch', 'mip'} & set(sys.modules)"], check=True, cwd=ROOT
    )
