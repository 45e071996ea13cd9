"""Each way to install gives the one name `certlight`, and leaves a project's own `train` and `callbacks` alone."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]
NAMES = ("train", "callbacks", "certify", "datamodules", "configs")
PROJECT = {
    "train.py": """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 3))
""",
    "certify.py": "MINE = True",
    "callbacks.py": "import pytorch_lightning as pl\nclass ExactCertification(pl.Callback): pass",
    "datamodules/loaders.py": "MINE = True",  # with no __init__.py
    "mine.yaml": """
data: {source: data.npz}
model: {network: {class_path: train.Net}, objective: {class_path: certlight.PGD, init_args: {eps: 0.01}}}
trainer:
  max_epochs: 1
  callbacks:
    - callbacks.ExactCertification
    - {class_path: certlight.ExactCertification, init_args: {eps: 0.01, samples: 3}}
""",
}
SESSION = """
import callbacks, certlight, train
from certlight.train.cli.main import main
main(["fit", "--config", "mine.yaml"])
main(["certify", "runs/mine/version_0/checkpoints/last.ckpt", "--network", "train.Net", "--out", "own"])
main(["certify", "runs/recipe/version_0/checkpoints/last.ckpt", "--data", "data.npz", "--out", "released"])
"""
BESIDE_A_PROJECT = """
import certify, datamodules.loaders, certlight, certlight.callbacks, importlib.util, os
from certlight.train.recipes import find
assert certify.MINE and datamodules.loaders.MINE and find("default").is_file()
for name in ("train", "callbacks"):
    assert os.path.samefile(importlib.util.find_spec(name).origin, name + ".py")
print(certlight.__file__)
"""


def run(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def source_of(way, folder):
    """What pip is given. The wheel is made from the source archive, as for a release."""
    if way == "editable":
        return ["--editable", ROOT]
    (archive,) = SdistBuilder(str(ROOT)).build(directory=str(folder))
    shutil.unpack_archive(archive, folder / "unpacked")
    (tree,) = (folder / "unpacked").iterdir()
    if way == "wheel":
        return list(WheelBuilder(str(tree)).build(directory=str(folder), versions=["standard"]))
    for name in ("train", "callbacks", "datamodules", "certify"):  # a clone has the links that the archive leaves out
        shutil.copy(ROOT / "certlight" / name, tree / "certlight" / name, follow_symlinks=False)
    for words in ("init", "add .", "-c user.name=a -c user.email=a@example.org -c commit.gpgsign=false commit -m all"):
        run("git", *words.split(), cwd=tree)
    return [f"git+{tree.as_uri()}"]


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """Gives a Python that has certlight installed in that way, and this one's packages without their `.pth` files."""
    made = {}

    def python_with(way):
        if way not in made:
            folder = tmp_path_factory.mktemp(way)
            venv.create(folder, symlinks=os.name != "nt")
            paths = sysconfig.get_paths("venv", vars={"base": folder, "platbase": folder})
            Path(paths["purelib"], "others.pth").write_text("\n".join(site.getsitepackages()))
            made[way] = Path(paths["scripts"], Path(sys.executable).name)
            offline = "--no-deps --no-index --no-build-isolation --no-compile --no-cache-dir --ignore-installed"
            run(made[way], "-m", "pip", "install", *offline.split(), *source_of(way, folder))
        return made[way]

    return python_with


@pytest.fixture
def project(tmp_path):
    folder = shutil.copytree(ROOT / "tests/released/format1", tmp_path / "project")
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("way", ["wheel", "editable", "git"])
def test_an_install_brings_no_other_name(install, project, tmp_path, way):
    if way == "git" and not shutil.which("git"):
        pytest.skip("needs git")
    python = install(way)
    package = Path(run(python, "-c", BESIDE_A_PROJECT, cwd=project).strip()).parent
    assert package.is_relative_to(ROOT if way == "editable" else python.parents[1])
    assert (package / "py.typed").is_file()
    assert "usage: certlight fit" in run(python.with_name("certlight"), "fit", "--help", cwd=project)

    # A stranger's folder with no __init__.py loses to any package of its name, anywhere on the path.
    (tmp_path / "stranger/train/vision").mkdir(parents=True)
    (tmp_path / "stranger/train/vision/loop.py").touch()
    code = f"import train.vision.loop, importlib.util as u; print(*filter(u.find_spec, {NAMES}))"
    assert run(python, "-c", code, cwd=tmp_path / "stranger").split() == ["train"]


def test_a_project_trains_and_certifies_its_own_classes_and_an_old_checkpoint(install, project):
    run(install("wheel"), "-c", SESSION, cwd=project)
    assert "class_path: callbacks.ExactCertification" in (project / "runs/mine/version_0/config.yaml").read_text()
    for folder in ("own", "released"):
        summary = json.loads((project / folder / "summary.json").read_text())
        assert summary["methods"]["exact"]["totals"]["samples"] == 12
