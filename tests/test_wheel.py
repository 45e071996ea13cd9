"""The wheel, installed beside a project that has a `train`, `certify`, `callbacks` and `datamodules` of its own."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]
PROJECT = {
    "train.py": """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 3))
""",
    "certify.py": "MINE = True",
    "callbacks.py": "import pytorch_lightning as pl\nclass Mine(pl.Callback): pass",
    "datamodules/loaders.py": "MINE = True",  # with no __init__.py
    "mine.yaml": """
data: {source: data.npz}
model: {network: {class_path: train.Net}, objective: {class_path: train.objectives.PGD, init_args: {eps: 0.01}}}
trainer:
  max_epochs: 1
  callbacks: [callbacks.Mine, {class_path: callbacks.ExactCertification, init_args: {eps: 0.01, samples: 3}}]
""",
}
SESSION = """
import certify, datamodules.loaders, sys
assert certify.MINE and datamodules.loaders.MINE and "certlight" not in sys.modules
import callbacks, certlight, train
from certlight.train.cli.main import main
assert "site-packages" in certlight.__file__ and train.Net and callbacks.Mine
main(["fit", "--config", "mine.yaml"])
main(["certify", "runs/mine/version_0/checkpoints/last.ckpt", "--network", "train.Net", "--out", "own"])
main(["certify", "runs/recipe/version_0/checkpoints/last.ckpt", "--data", "data.npz", "--out", "released"])
main("fit --data data.npz --trainer.max_steps 1 --trainer.callbacks [] --model.network.kernels [2,2]".split())
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """One that has the wheel, and this environment's other packages without their `.pth` files."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", vars={"base": folder, "platbase": folder})
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        tops = {name.partition("/")[0] for name in archive.namelist() if ".dist-info" not in name}
        assert (
            tops == {"certlight", "certlight.pth", "_certlight_aliases.py"}
            and "certlight/py.typed" in archive.namelist()
        )
        archive.extractall(paths["purelib"])
    Path(paths["purelib"], "others.pth").write_text("\n".join(site.getsitepackages()))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(folder, *words):
        command = [Path(paths["scripts"], Path(sys.executable).name), *words]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def project(tmp_path):
    shutil.copytree(ROOT / "tests/released/format1", tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_a_project_keeps_its_own_modules_and_can_use_all_of_certlight(python, project):
    for name, text in PROJECT.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)
    python(project, "-c", SESSION)
    for folder, samples in (("own", 12), ("released", 12)):
        assert (
            json.loads((project / folder / "summary.json").read_text())["methods"]["exact"]["totals"]["samples"]
            == samples
        )


def test_the_released_program_runs_on_it_even_beside_a_folder_of_training_images(python, project):
    (project / "train/cat").mkdir(parents=True)
    assert json.loads(python(project, "program.py").splitlines()[-1]) == json.loads(
        (project / "program.json").read_text()
    )
