"""The manual's example runs as written."""

import re
from pathlib import Path

import pytest
from pytorch_lightning.utilities.seed import isolate_rng

GUIDE = Path(__file__).parents[2] / "docs" / "callbacks.md"


@pytest.mark.filterwarnings("ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning")
def test_the_guide_certifies_a_users_own_module(tmp_path, monkeypatch):
    text, script = GUIDE.read_text(encoding="utf-8"), {"__name__": "__main__"}
    monkeypatch.chdir(tmp_path)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # the script sets these, and they must not outlive it
        monkeypatch.setenv(name, "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # several GPUs would make Lightning run pytest again
    with isolate_rng():
        exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], script)
    metrics = script["trainer"].callback_metrics
    assert metrics["val/exact/upper_acc"] >= metrics["val/exact/certified_acc"] > 0.5
    assert metrics["val/smoothing/certified_acc_0.25"] >= metrics["val/smoothing/certified_acc_0.5"] > 0.3
    assert all(re.sub(r"_[\d.]+$", "_<radius>", name) in text for name in metrics)
    assert list(tmp_path.glob("lightning_logs/version_0/certificates/epoch_001/exact.jsonl"))
