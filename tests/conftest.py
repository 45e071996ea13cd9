import gc
import os
import signal
import sys

import pytest

# Tests run side by side, on tensors too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # tests import ONNX Runtime themselves
# Some tests send Ctrl-C, which a run in the background would ignore.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(100_000)  # with torch and Lightning imported, the default spends long on collections


def pytest_collection_finish():
    gc.freeze()  # all that the test files import stays for good


def pytest_runtest_setup(item):
    import torch

    sys.modules.pop("mine", None)  # several tests write a module of this name
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def unsaved(monkeypatch):
    """A report draws its figures, but Matplotlib makes no files of them, which takes most of a report's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
