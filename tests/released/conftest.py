"""`format1/` was written by commit 9b7bb07: `fit --config recipe.yaml`, and then `certify` on its `last.ckpt`."""

import shutil
from pathlib import Path

import pytest

from tests.train.commands.conftest import cli, rows  # noqa: F401


@pytest.fixture(autouse=True)
def format1(tmp_path):
    shutil.copytree(Path(__file__).parent / "format1", tmp_path, dirs_exist_ok=True)
