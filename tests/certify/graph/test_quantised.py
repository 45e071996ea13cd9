"""Quantised ONNX files, against ONNX Runtime's default session and against the file as written. The attack is off."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static
from torch import nn

import certlight
from certlight import Ball, InputError, Label, SameAs, bounds, load_onnx, verify
from certlight.certify.graph import onnx_quantised
from tests.certify import quantised
from tests.certify.graph.zoo import Call
from tests.certify.quantised import File, runs

pytestmark = pytest.mark.filterwarnings("ignore")
OPTIONS = {"attack": False, "workers": 1, "timeout": 20}
X = torch.rand(200, 1, 4, 4, generator=torch.Generator().manual_seed(0))
UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}


class Samples(CalibrationDataReader):
    def __init__(self):
        self.left = iter(X[:, None].numpy())

    def get_next(self):
        return None if (x := next(self.left, None)) is None else {"x": x}


def exported(model, path):
    torch.onnx.export(model.eval(), X[:1], path, input_names=["x"], dynamo=False)
    return path


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Trained to tell which half of an image is brighter."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 2))
    labels = (X[..., :2].sum((1, 2, 3)) > X[..., 2:].sum((1, 2, 3))).long()
    for _ in range(150):
        gradients = torch.autograd.grad(F.cross_entropy(model(X), labels), list(model.parameters()))
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.data -= 0.5 * gradient
    return exported(model, tmp_path_factory.mktemp("original") / "net.onnx")


def assert_enclosed(path, step):
    low, high = bounds(load_onnx(path), X, X, "ibp", arithmetic="float32")
    found = runs(path, X)
    assert ((low <= found) & (found <= high)).all() and (high - low).median() < step / 100


@pytest.mark.parametrize("options", [{"reduce_range": True, "per_channel": True}, UNSIGNED], ids=["int8", "uint8"])
def test_a_file_from_quantize_static_is_held_to_its_original(original, tmp_path, options):
    quantize_static(original, path := tmp_path / "q.onnx", Samples(), **options)
    assert_enclosed(path, 0.01)
    first, second, around = load_onnx(original), load_onnx(path), Ball(X[:1], 0.01)
    corners = (X[:1] + 0.01 * torch.randn(200, 1, 4, 4).sign()).clamp(0, 1)
    seen = float((runs(path, corners)[0] - runs(original, corners)[0]).abs().max())
    for name, specification, verdict in [
        ("near", SameAs(second, 8 * seen), "certified"),
        ("too near", SameAs(second, seen / 2), "falsified"),
        ("class", SameAs(second), "certified"),
    ]:
        (record,) = verify(first, around, specification, proofs=tmp_path / name, **OPTIONS)
        assert record.verdict == verdict and certlight.check(tmp_path / name).holds
    assert verify(second, around, Label(runs(path, X[:1])[0].argmax(1)), **OPTIONS)[0].verdict == "certified"


def test_a_file_from_torch_with_seven_bits_and_a_bias_of_floats(tmp_path):
    def forward(x, weight, bias):
        scales, zeros = torch.tensor([0.01, 0.02, 0.005]), torch.zeros(3, dtype=torch.int32)
        weight = torch.fake_quantize_per_channel_affine(weight, scales, zeros, 0, -128, 127)
        x = torch.fake_quantize_per_tensor_affine(x, 1 / 127, 0, 0, 127)
        return torch.fake_quantize_per_tensor_affine(F.conv2d(x, weight, bias).relu(), 0.04, 0, 0, 255)

    torch.manual_seed(0)
    assert_enclosed(exported(Call(forward, (3, 1, 3, 3), (3,)), tmp_path / "q.onnx"), 0.04)


@pytest.mark.parametrize(
    ("options", "remedy"), [({}, "reduce_range=True"), ({"quant_format": QuantFormat.QOperator}, "quant_format=QDQ")]
)
def test_other_settings_of_quantize_static_are_refused_with_a_remedy(original, tmp_path, options, remedy):
    quantize_static(original, tmp_path / "q.onnx", Samples(), **options)
    with pytest.raises(InputError, match=remedy):
        bounds(load_onnx(tmp_path / "q.onnx"), X[:1], X[:1])
    with pytest.raises(InputError, match=remedy):
        verify(load_onnx(original), Ball(X[:1], 0.01), SameAs(load_onnx(tmp_path / "q.onnx")))


@pytest.mark.parametrize(("operator", "scale", "result_scale"), [("Mul", 1, 2.9e-5), ("Add", 10, 2.3e-6)])
def test_a_result_that_overflows_in_its_kernel_is_refused(tmp_path, operator, scale, result_scale):
    """Only at the top step, which no probe needs to meet."""
    file = File()
    x = file.quantised("x", scale, 0)
    file.quantised(file.node(operator, x, x), result_scale, 0)
    with pytest.raises(InputError, match="may overflow"):
        bounds(load_onnx(file.save(tmp_path / "q.onnx", (1, 1))), torch.zeros(1, 1), torch.ones(1, 1))


@pytest.mark.parametrize(("pair", "is_safe"), [((64, 64), True), ((127, -127), True), ((64, 65), False)])
def test_weights_are_taken_up_to_the_last_pair_that_cannot_saturate(tmp_path, pair, is_safe):
    file = File()
    file.node("MatMul", file.quantised("x", 1, 0), file.dequantised(np.int8(pair)[:, None], 1))
    x, model = torch.full((1, 2), 255.0), load_onnx(path := file.save(tmp_path / "q.onnx", (1, 2)))
    if is_safe:
        assert runs(path, x).flatten().tolist() == [255 * sum(pair)] * 2
        assert torch.cat(bounds(model, x, x)).flatten().tolist() == pytest.approx([255 * sum(pair)] * 2, abs=0.2)
    else:
        with pytest.raises(InputError, match="saturate"):
            bounds(model, x, x)


def test_a_scale_for_each_channel_of_an_activation(tmp_path):
    file = File(signed=True)
    file.quantised("x", [0.1, 0.02, 0.003, 0.04], [128, 0, 20, 255], axis=-1)
    assert_enclosed(file.save(tmp_path / "q.onnx", (1, 1, 4, 4)), 0.003)


EYE = np.eye(4, dtype=np.int8)
REFUSED = {
    "twice in a row": lambda f, x: f.quantised(f.node("Identity", x), 0.03),
    "quantised Softmax": lambda f, x: f.quantised(f.node("Softmax", x), 1 / 256, 0),
    "float weights": lambda f, x: f.quantised(f.node("Gemm", x, np.float32(EYE)), 0.1),
    "only its weights": lambda f, x: f.node("MatMul", "x", f.dequantised(EYE, 0.1)),
    "int32 bias": lambda f, x: f.node("Gemm", x, f.dequantised(EYE, 0.1), f.dequantised(np.int32([9] * 4), 0.5)),
    "overflow": lambda f, x: f.node("Gemm", x, f.dequantised(EYE, 1e-6), np.float32([900] * 4)),
    "alpha": lambda f, x: f.node("Gemm", x, f.dequantised(EYE, 0.1), alpha=2.0),
    "each output has one scale": lambda f, x: f.node("MatMul", x, f.dequantised(EYE, [1, 2, 3, 4])),
    "two quantised tensors": lambda f, x: f.node("Gemm", x, x, transB=1),
    "another scale": lambda f, x: f.node("DequantizeLinear", "v0", np.float32(3), np.uint8(128)),
    "output is not floats": lambda f, x: f.node("QuantizeLinear", x, np.float32(3)),
    "int8 or uint8": lambda f, x: f.node(
        "DequantizeLinear", f.node("QuantizeLinear", "x", np.float32(1), np.int16(0)), np.float32(1), np.int16(0)
    ),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_the_runtime_would_rewrite_to_another_function_is_refused(tmp_path, words):
    file = File()
    REFUSED[words](file, file.quantised("x", 0.1))
    with pytest.raises(InputError, match=words):
        bounds(load_onnx(file.save(tmp_path / "q.onnx", (1, 4), 21)), X[0, :, 0], X[0, :, 0])


def test_drawn_files_are_enclosed_only_with_the_allowance_for_integer_kernels(monkeypatch):
    seeds = (1, 2, 23, 47, 56)
    assert not any(quantised.fuzz(seed, verifies=False)[1] for seed in seeds)
    monkeypatch.setattr(onnx_quantised, "_within", lambda x, error: x)
    assert any(quantised.fuzz(seed, verifies=False)[1] for seed in seeds[::-1])
