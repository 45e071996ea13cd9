"""Rotations and patches from the command line, in any layout of the network, and in training."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import certlight
from certlight.certify.onnx_export import to_onnx


@pytest.mark.parametrize("threat", [("--rotate", -90, 0, "--shift", 0, 0.1), ("--patch", 2)], ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 6), (5, 6, 3), (90,)], ids=str)
@pytest.mark.usefixtures("unsaved")
def test_the_image_is_changed_whatever_the_networks_layout(cli, rows, threat, shape):
    """The network adds up three green pixels of the middle row. In the second image only that row is green."""
    x, weight = np.ones((2, 3, 5, 6), np.float32), torch.zeros(3, 5, 6)
    x[1, 1], weight[1, 2, 1:4] = 0, 1
    x[1, 1, 2] = 0.4
    model = nn.Sequential(nn.Flatten(), nn.Linear(90, 2)).requires_grad_(False)
    weight = weight.permute(1, 2, 0) if shape == (5, 6, 3) else weight
    model[1].weight.copy_(torch.stack([weight, 0 * weight]).flatten(1)), model[1].bias.copy_(torch.tensor([0, 0.9]))
    Path("net.onnx").write_bytes(to_onnx(model, torch.ones(1, *shape)))
    np.savez("data.npz", x=x, y=[0, 0])
    order = ["--layout", "channels_first"] if len(shape) == 1 else []
    out = cli("certify", "net.onnx", "--data", "data.npz", *order, *threat, "--proofs", "--out", "out").out
    assert ("rotation from -90° to 0°" in out) != ("any patch of 2 × 2" in out)
    assert [row["verdict"] for row in rows("out/exact.jsonl")] == ["certified", "falsified"]
    assert (
        json.loads(Path("out/summary.json").read_text())["methods"]["exact"]["totals"]["by_radius"][0]["certified"] == 1
    )
    assert np.load("out/counterexamples/exact_1.npz")["counterexample"][1, 2, 1:4].sum() < 0.9
    cli("check", "out", "--model", "net.onnx", "--data", "data.npz")
    if len(shape) == 1:
        cli("report", "out", "--out", "report")
        assert {"threats.png", "counterexamples_1.png"} <= {path.name for path in Path("report").rglob("*.png")}


@pytest.mark.parametrize("region", [{"rotate": [-20, 20], "contrast": [0.9, 1.1], "eps": 0.01}, {"patch": 2}], ids=str)
def test_the_objectives_take_a_region(region):
    torch.manual_seed(0)
    network = certlight.CNN([2], [3], [2], [8], batch_norm=True, shape=[1, 8, 8], classes=3).eval()
    x = F.interpolate(torch.rand(16, 1, 3, 3), 8, mode="bilinear")
    y, options = network(x).argmax(1), {"region": region | {"tries": 8, "cell": 0.2}}
    attacked = certlight.PGD(**options)(network, x, y)
    assert F.cross_entropy(network(x), y) < attacked < certlight.IBP(**options)(network, x, y)
    for term in (certlight.CrownIBP(**options), certlight.MTLIBP(alpha=0.5, **options)):
        network.train().zero_grad()
        term(network, x, y, epoch=10).backward()
        assert all(weight.grad.isfinite().all() for weight in network.parameters())


@pytest.mark.parametrize(
    "options",
    [{}, {"eps": 0.1, "region": {"patch": 2}}, {"region": {"rotation": [-1, 1]}}, {"region": {"eps": 0.1}}],
    ids=str,
)
def test_an_objective_needs_one_threat(options):
    with pytest.raises(certlight.InputError, match="region"):
        certlight.IBP(**options)
