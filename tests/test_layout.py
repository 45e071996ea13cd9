"""Imports run one way, operations keep their rules to themselves, and the public surface is what it was."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import pytest

import certlight

ROOT = Path(__file__).parents[1]
FOLDERS = ("train", "callbacks", "datamodules", "certify")
FORBIDDEN = {
    "callbacks": {"certlight.train", "certlight.datamodules"},
    "datamodules": {"certlight.train", "certlight.callbacks"},
    "certify": {"certlight.train", "certlight.callbacks", "certlight.datamodules", "lightning", "pytorch_lightning"},
}
# The parts of `certify`. Each imports only from those before it.
LAYERS = [
    *("proofs", "errors", "files", "processes", "migrations", "checking", "limits", "devices", "captured", "settings"),
    *(
        "moves",
        "methods",
        "phrases",
        "claim",
        "results",
        "graph",
        "arithmetic",
        "samples",
        "outputs",
        "identity",
        "earlier_hashes",
    ),
    *("module_outputs", "wrappers", "categories", "regions", "properties", "bounds", "specs", "lowering"),
    *(
        "onnx_outputs",
        "onnx_words",
        "onnx_model",
        "onnx_joining",
        "onnx_queried",
        "onnx_export",
        "network",
        "evidence",
        "first_product",
        "levels",
        "certifier",
    ),
    *("solvers", "search", "shares", "smoothing", "lipschitz"),
]


def modules(folder):
    for path in (ROOT / folder).rglob("*.py"):
        name = ".".join(("certlight", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__")
        yield name, ast.parse(path.read_text(encoding="utf-8"))


def imports(folder):
    """(importer, imported) for every import statement, also those inside functions and those for type checkers."""
    for name, tree in modules(folder):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((name, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_run_one_way(folder):
    found, forbidden = list(imports(folder)), tuple(f"{name}." for name in FORBIDDEN[folder])
    assert found and not [pair for pair in found if f"{pair[1]}.".startswith(forbidden)]


def test_they_do_inside_certify_too():
    ours = [pair for pair in imports("certify") if all(name.startswith("certlight.certify.") for name in pair)]
    assert ours and not [(a, b) for a, b in ours if LAYERS.index(a.split(".")[2]) < LAYERS.index(b.split(".")[2])]


def test_the_checker_imports_only_numpy_onnx_and_the_standard_library():
    own = "certlight.certify.proofs"
    found = {
        name.partition(".")[0] for by, name in imports("certify") if by.startswith(own) and not name.startswith(own)
    }
    assert found - sys.stdlib_module_names == {"numpy", "onnx"}
    code = "import sys, certlight; certlight.check; assert not {'torch', 'scipy', 'mip'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_there_is_no_circle_of_modules():
    names, order = {name for folder in FOLDERS for name, _ in modules(folder)}, TopologicalSorter()
    for importer, imported in (pair for folder in FOLDERS for pair in imports(folder)):
        order.add(importer, imported if imported in names else imported.rpartition(".")[0])
    assert names & set(order.static_order())


def test_no_module_uses_the_names_that_a_project_may_have_for_itself():
    assert not [pair for folder in FOLDERS for pair in imports(folder) if pair[1].partition(".")[0] in FOLDERS]


def test_data_modules_take_only_errors_and_limits_from_certify():
    taken = {name.rpartition(".")[0] for _, name in imports("datamodules") if name.startswith("certlight.certify")}
    assert taken == {"certlight.certify.errors", "certlight.certify.limits"}


def test_only_the_graph_asks_what_kind_an_operation_is():
    kinds = {name for name, kind in vars(import_module("certlight.certify.graph.ops")).items() if name[0].isupper()}
    for name, tree in (module for folder in FOLDERS for module in modules(folder)):
        if ".graph." in name or ".proofs." in name:  # the checker has operations of its own
            continue
        calls = (
            node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance"
        )
        assert not kinds & {node.id for call in calls for node in ast.walk(call) if isinstance(node, ast.Name)}, name


def test_every_public_name_is_there_and_says_what_it_is():
    assert {"load", "bounds", "verify", "Box", "Label", "Within", "IBP"} < set(certlight.__all__)
    assert all(getattr(certlight, name).__doc__ for name in certlight.__all__)


def test_the_launcher_imports_only_when_it_is_run():
    assert not [node for node in ast.parse((ROOT / "train.py").read_text()).body if "Import" in type(node).__name__]


def test_help_reports_and_solver_workers_need_no_torch():
    names = ["certify.solvers.worker", "train.cli.main", "train.cli.verify", "train.cli.export", "train.report.page"]
    code = "import sys, " + ", ".join(f"certlight.{name}" for name in names)
    code += "; from certlight.train.cli.certify import parser; parser(); assert not {'torch', 'mip'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
