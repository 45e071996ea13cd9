"""An operation, a region and a method are each one new file. The three beside this one show it."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import certlight
from certlight.certify import methods
from certlight.certify.graph import rules
from tests.certify.graph.zoo import Call
from tests.extensions.shift import Shift
from tests.train.cli.conftest import cli, linear  # noqa: F401


@pytest.fixture
def drop_in(tmp_path, monkeypatch):
    """Puts a file where a package of ours finds it, until the test ends."""
    rules.load_rules()
    kept, added = dict(rules.RULES), []

    def drop(package, name):
        shutil.copy(Path(__file__).with_name(f"{name}.py"), tmp_path)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
        added.append(f"{package.__name__}.{name}")
        for found in (rules.load_rules, methods.methods):
            found.cache_clear()

    yield drop
    rules.RULES.update(kept)
    methods.methods.cache_clear()
    for name in added:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(("high", "verdict"), [(0.251, "certified"), (0.249, "falsified")])
def test_an_operation_of_two_inputs_with_no_exact_encoding(drop_in, high, verdict):
    drop_in(rules, "product")
    model, box = Call(lambda x: x * (1 - x)), certlight.Box([[0.0]], [[0.7]])  # its peak is 1/4
    question = model, box, certlight.Within([[-np.inf]], [[high]])
    (record,) = certlight.verify(*question, attack=False)
    assert (record.verdict, record.decided_by) == (verdict, "branching")
    low, peak = certlight.bounds(model, box.lower, box.upper)
    assert low <= 0 and 0.25 <= peak <= 0.71
    (record,) = certlight.verify(*question, attack=False, search="milp")
    assert "no solver can hold" in record.reason
    assert certlight.Lipschitz(tolerance=1)(model, box.centre)[0].verdict == "unknown"


@pytest.mark.parametrize("search", ["milp", "branching"])
def test_a_region(search):
    model, x = Call(lambda x: x.relu() - torch.tensor([0, 0.5])), torch.tensor([[1.0, 0.0], [0.2, 0.0]])
    region = Shift(x, [-1.0, 1.0], 0.7)  # the margins vanish at 0.75 and at 0.5
    records = certlight.verify(model, region, certlight.Label([0, 0]), search=search, attack=False)
    assert [record.verdict for record in records] == ["certified", "falsified"]
    assert records[1].counterexample.sum() == pytest.approx(0.2)


@pytest.mark.usefixtures("unsaved")
def test_a_method(drop_in, cli, linear):  # noqa: F811
    drop_in(methods, "at_the_sample")
    assert "What the label must win by. [0.0]" in " ".join(cli("certify", "--help").out.split())
    cli(*linear.command, "--method", "at_the_sample", "--lead", 0.2, "--out", "out")
    entry = json.loads(Path("out/summary.json").read_text())["methods"]["at_the_sample"]
    clear = (linear.linf * np.abs(linear.w).sum() > 0.2) & ~linear.wrong
    assert entry["settings"] == {"lead": 0.2} and entry["totals"]["verdicts"]["certified"] == clear.sum()
    assert "at_the_sample" in cli("report", "out").out
    assert "--lead does not apply" in cli(*linear.command, "--eps", 0.1, "--lead", 1, status=2).err
