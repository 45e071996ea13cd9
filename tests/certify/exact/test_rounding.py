"""Networks whose graph, or whose run in float32, is a little off their real arithmetic."""

import pytest
import torch
from torch import nn

from certify import InputError, Smoothing, load_onnx
from certify.graph.onnx_export import to_onnx
from tests.certify.graph.zoo import Call

POOLS = {
    "pool": lambda side: nn.AvgPool2d(side),
    "mean": lambda side: Call(lambda x: x.mean((2, 3))),
    "sum": lambda side: Call(lambda x: x.sum((2, 3)) / side**2),
    "overlapping pool": lambda side: nn.Sequential(nn.AvgPool2d(side, 1), nn.AvgPool2d(1)),
}


def under(threshold, *layers):
    """Class 0 while the one output of `layers` stays under the threshold."""
    head = nn.Linear(1, 2)
    head.weight.data, head.bias.data = torch.tensor([[0.0], [1.0]]), torch.tensor([threshold, 0.0])
    return nn.Sequential(*layers, nn.Flatten(), head)


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize(("side", "grey"), [(28, 129), (32, 131), (64, 216)])
def test_long_sums_over_a_flat_image_may_drift(verify, kind, side, grey):
    corner = torch.full((1, 1, side, side), grey / 255)
    drift = side**2 / 8 * 2.0**-24 * grey / 255  # a sum taken term by term reaches this
    model = under(grey / 255 + drift, POOLS[kind](side))
    assert verify(model, corner - 0.125, 0.125, method="crown").verdict != "certified"
    assert verify(model, corner - 0.126, 0.125, method="crown").verdict == "certified"


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("side", [3, 7])
def test_smt_takes_no_rounded_constant_for_a_margin(verify, kind, side):
    x = torch.full((1, 1, side, side), 0.75)
    assert verify(under(1.0, POOLS[kind](side)), x, 0.25, method="smt").verdict != "certified"


@pytest.mark.parametrize("limit", [100.0, 1e9, 1e30, torch.finfo(torch.float32).max])
@pytest.mark.parametrize("onnx", [False, True])
def test_a_wide_clamp_leaves_values_as_they_are(verify, tmp_path, limit, onnx):
    model, x = under(0.5, Call(lambda x: x.clamp(-limit, limit))), torch.tensor([[0.4]])
    record = verify(model, x, 0.3, objective="margin")
    assert record.verdict == "falsified" and record.margin_lower == pytest.approx(-0.2, abs=1e-4)
    if onnx:
        (tmp_path / "net.onnx").write_bytes(to_onnx(model, x))
        model = load_onnx(tmp_path / "net.onnx")
    near, over = Smoothing(0.1, n=2000)(model, torch.tensor([[0.4], [0.9]]), torch.tensor([0, 0]))
    assert 0.08 < near.radius < 0.1 and over.verdict == "misclassified"


def test_smoothing_refuses_a_file_that_torch_computes_differently(tmp_path, monkeypatch):
    x = torch.tensor([[0.4]])
    (tmp_path / "net.onnx").write_bytes(to_onnx(under(0.5), x))
    model = load_onnx(tmp_path / "net.onnx")
    monkeypatch.setattr(model, "original", lambda x: torch.tensor([[0.5, 9.0]]))
    with pytest.raises(InputError, match="disagree"):
        Smoothing(0.1, n=100)(model, x, torch.tensor([0]))


def test_a_float64_model_is_judged_in_float64(verify):
    model = nn.Linear(1, 2).double()
    model.weight.data, model.bias.data = torch.ones(2, 1).double(), torch.tensor([1e-9, 0.0]).double()
    assert verify(model, [[0.5]], 0.1, method="smt", arithmetic="real").verdict == "certified"
    model.bias.data = model.bias.data.flip(0)
    assert verify(model, [[0.5]], 0.1, method="smt").verdict == "misclassified"
