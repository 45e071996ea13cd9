"""`format1/` holds what commit 9b7bb07 wrote for `fit --config recipe.yaml`, `certify` and `program.py`."""

import shutil
from pathlib import Path

import pytest

from tests.train.cli.conftest import cli, rows  # noqa: F401


@pytest.fixture(autouse=True)
def format1(tmp_path):
    shutil.copytree(Path(__file__).parent / "format1", tmp_path, dirs_exist_ok=True)
