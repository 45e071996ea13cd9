"""Files in unusual forms, function bodies and composite operators: the bounds enclose ONNX Runtime's own kernels."""

import gzip

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from torch import nn

import certlight
from certlight.certify.bounds.rounding import rounded_bounds
from certlight.certify.errors import InputError, UnsupportedError
from certlight.certify.graph import onnx_functions
from certlight.certify.graph.modules import replay
from certlight.certify.graph.values import Interval
from certlight.certify.onnx_export import to_onnx
from tests.certify.graph.test_onnx import assert_as_the_runtime, lowered, node, normal

pytestmark = pytest.mark.filterwarnings("ignore")
ML = {"domain": "ai.onnx.ml"}
IMAGE = (1, 4, 2, 4)


def extended(path, *functions):
    """With the opsets of scikit-learn and of these functions."""
    model = onnx.load(path)
    model.functions.extend(functions)
    domains = {"ai.onnx.ml", *(function.domain for function in functions)}
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in domains)
    onnx.save(model, path)
    return path


def assert_enclosed(path):
    """Also where a large mean cancels, and where squares underflow."""
    model = assert_as_the_runtime(path)
    noise = torch.randn(8, *model.input_shape, generator=torch.Generator().manual_seed(1))
    x = torch.cat([noise, 30 + noise, 1000 + noise, noise * (-60 * noise.flip(0).abs()).exp2()]).double()
    least, most = rounded_bounds(model.graph, Interval(x, x), "float32")[0][-1]
    found = replay(model, x)
    assert not ((found < least) | (found > most)).any()
    assert ((most - least)[:8] < 2e-3 * (1 + found[:8].abs())).all()


def einsum(equation, *inputs):
    return node("Einsum", inputs, ["y"], equation=equation)


def resize(scales="wider", **attributes):
    return node("Resize", ["x", "none", scales], ["y"], **attributes)


CONSTANTS = {
    "two": np.int64(2),
    "last": [-1],
    "pair": [2],
    "crop": [1, 4, 3, 2],
    "none": np.float32([]),
    "wider": np.float32([1, 1, 2, 1.5]),
    "channels last": np.float32([1, 2, 3, 1]),
    "gain": normal(4),
    "shift": normal(4)[::-1],
    "of groups": normal(2),
    "matrix": normal(4, 3),
    "stack": normal(4, 4, 3),
    "mask": normal(2, 4) > 0,
    "fill": np.float32(-7),
}
ASYMMETRIC = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
COVERED = [
    (18, node("Celu", ["x"], ["y"], alpha=0.3)),
    (18, node("Celu", ["x"], ["y"])),
    (18, node("CenterCropPad", ["x", "crop"], ["y"])),
    (23, node("RMSNormalization", ["x", "gain"], ["y"])),
    (13, node("Softsign", ["x"], ["y"])),
    (24, node("Swish", ["x"], ["y"], alpha=1.5)),
    (13, node("ReduceL1", ["x"], ["y"], axes=[1, 3], keepdims=0)),
    (13, node("ReduceL2", ["x"], ["y"], axes=[1])),
    (18, node("ReduceSumSquare", ["x"], ["y"])),
    (18, node("ReduceLogSumExp", ["x", "last"], ["y"])),
    (18, node("ReduceProd", ["x", "pair"], ["y"])),
    (18, node("CumSum", ["x", "two"], ["y"], exclusive=1, reverse=1)),
    (18, node("InstanceNormalization", ["x", "gain", "shift"], ["y"])),
    (18, node("GroupNormalization", ["x", "of groups", "of groups"], ["y"], num_groups=2)),
    (21, node("GroupNormalization", ["x", "gain", "shift"], ["y"], num_groups=2)),
    (13, node("DepthToSpace", ["x"], ["y"], blocksize=2)),
    (13, node("DepthToSpace", ["x"], ["y"], blocksize=2, mode="CRD")),
    (13, node("SpaceToDepth", ["x"], ["y"], blocksize=2)),
    (18, node("Where", ["mask", "fill", "x"], ["y"])),
    (18, einsum("...i,ij", "x", "matrix")),
    (18, einsum("bcij, cjk -> bkic", "x", "stack")),
    (18, einsum("bcid,bcjd->bcij", "x", "x")),
    (18, einsum("c,bcij->bjic", "gain", "x")),
    (18, einsum("bcij->bjc", "x")),
    (11, resize(nearest_mode="floor", coordinate_transformation_mode="tf_half_pixel_for_nn")),
    (11, resize(**ASYMMETRIC)),
    (13, resize("channels last")),
    (13, resize("channels last", **ASYMMETRIC)),
    (9, node("Upsample", ["x", "wider"], ["y"], mode="linear")),
    (10, node("Resize", ["x", "wider"], ["y"], mode="linear")),
]


@pytest.mark.parametrize(("opset", "operator"), COVERED, ids=lambda each: getattr(each, "op_type", each))
def test_the_runtimes_kernel_is_enclosed(opset, operator, save):
    assert_enclosed(save([operator], IMAGE, opset, **CONSTANTS))


def test_every_definition_that_is_followed_is_tested():
    assert {operator.op_type for _, operator in COVERED} >= onnx_functions.DEFINED


@pytest.mark.parametrize("norm", ["L1", "L2", "MAX"])
def test_normalizers(norm, save):
    assert_enclosed(extended(save([node("Normalizer", ["x"], ["y"], norm=norm, **ML)], (1, 5))))


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (node("MeanVarianceNormalization", ["x"], ["y"]), "by the bounds"),
        (node("Celu", ["x"], ["y"], alpha=-1e9), "alpha"),
        (node("ReduceProd", ["x", "last"], ["y"]), "more than three"),
        (einsum("bcij,jk->bi", "x", "matrix"), "only one of two"),
        (einsum("bcic->bi", "x"), "diagonal"),
        (node("Imputer", ["x"], ["y"], imputed_value_floats=[1.0], **ML), "number 0 for a missing value"),
    ],
)
def test_what_is_not_covered_is_refused(operator, message, save):
    with pytest.raises(UnsupportedError, match=f"{operator.op_type} is not supported .*{message}"):
        lowered(extended(save([operator], IMAGE, **CONSTANTS)))


def test_on_constants_any_form_is_left_to_the_runtime(save):
    nodes = [node("ReduceProd", ["gain"], ["c"]), node("Add", ["x", "c"], ["y"])]
    assert_as_the_runtime(save(nodes, IMAGE, **CONSTANTS))


@pytest.mark.parametrize(
    ("kind", "gates", "attributes"),
    [
        ("RNN", 1, {"activations": ["Relu", "Tanh"], "direction": "bidirectional"}),
        ("GRU", 3, {"direction": "reverse"}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {"direction": "bidirectional"}),
    ],
)
def test_recurrent_layers(kind, gates, attributes, save):
    ways = 2 if attributes.get("direction") == "bidirectional" else 1
    weights = {"w": normal(ways, 2 * gates, 3), "r": normal(ways, 2 * gates, 2), "b": normal(ways, 4 * gates)}
    nodes = [
        node("Transpose", ["x"], ["steps"], perm=[1, 0, 2]),
        node(kind, ["steps", "w", "r", "b", "", "h"], ["y"], hidden_size=2, **attributes),
    ]
    assert_enclosed(save(nodes, (1, 3, 3), h=normal(ways, 1, 2), **weights))


@pytest.mark.parametrize("gate", range(4))
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_the_recurrent_kernels_curves_are_within_half_of_their_allowance(kind, gate, save):
    """One gate follows the input. The others are 0 or 1, so that the output is that gate's curve alone."""
    sigmoid, tanh = (lambda x: 1 / (1 + np.exp(-x))), np.tanh
    biases, start, output, curve = {
        "GRU": [([0, 0, 0], 1, 0, sigmoid), ([-99, 0, 0], 0, 0, tanh)] * 2,
        "LSTM": [
            ([0, 99, -99, 99], 0, 2, sigmoid),
            ([-99, 0, 99, 0], 99, 0, sigmoid),
            ([-99, 99, 0, 0], 1, 2, sigmoid),
            ([99, 99, -99, 0], 0, 2, tanh),
        ],
    }[kind][gate]
    place = gate if kind == "LSTM" else 2 * (gate % 2)
    x = np.linspace(-25, 25, 20_001, dtype=np.float32)
    weights = np.eye(len(biases), dtype=np.float32)[place].reshape(1, -1, 1)
    inputs = ["x", "w", "r", "b", "", *(["", "start"] if kind == "LSTM" else ["start"])]
    layer = node(kind, inputs, [*("a", "h")[:output], "y"], hidden_size=1)
    constants = {"b": np.float32([biases + [0] * len(biases)]), "start": np.full((1, len(x), 1), start, np.float32)}
    path = save([layer], (1, len(x), 1), w=weights, r=0 * weights, **constants)
    found = onnxruntime.InferenceSession(path).run(None, {"x": x.reshape(1, -1, 1)})[0].ravel()
    assert np.abs(found - curve(x.astype(float))).max() < 16 * 2.0**-24


class Reader(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.recurrent = kind(2, 3, batch_first=True)
        self.last = nn.Linear(3, 2)

    def forward(self, x):
        return self.last(nn.functional.normalize(self.recurrent(x)[0][:, -1]))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_an_exported_recurrent_network_gets_proofs(kind, tmp_path):
    torch.manual_seed(0)
    network = Reader(kind)
    x = torch.rand(2, 3, 2)
    (tmp_path / "net.onnx").write_bytes(to_onnx(network, x))
    verifier = certlight.Verifier(0.002, attack=False, workers=1)
    records = verifier(certlight.load(tmp_path / "net.onnx"), x, network(x).argmax(1), proofs=tmp_path / "proofs")
    assert [record.verdict for record in records] == ["certified"] * 2
    assert certlight.check(tmp_path / "proofs").holds


def functions(domain="mine"):
    """`Block` has an optional input, an attribute with a default, a constant output, and a call of its own."""
    leaky = node("LeakyRelu", ["a"], ["b"])
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    leaky.attribute[0].ref_attr_name = "slope"
    body = [node("Gemm", ["x", "w", "bias"], ["a"]), leaky, node("Twice", ["b"], ["y"], domain=domain)]
    body.append(node("Shape", ["y"], ["sides"]))
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(domain, 1)]
    default = [helper.make_attribute("slope", 0.25)]
    block = helper.make_function(domain, "Block", ["x", "w", "bias"], ["y", "sides"], body, opsets, [], default)
    return block, helper.make_function(domain, "Twice", ["a"], ["b"], [node("Add", ["a", "a"], ["b"])], opsets)


def test_a_files_own_functions(save):
    nodes = [
        node("Block", ["x", "w"], ["b", "shape"], domain="mine"),
        node("Reshape", ["b", "shape"], ["a"]),
        node("Block", ["a", "w", "c"], ["y", "unused"], domain="mine", slope=0.5),
    ]
    assert_enclosed(extended(save(nodes, (1, 3), w=normal(3, 3), c=normal(3)), *functions()))


def test_a_function_that_the_runtime_may_have_a_kernel_for_is_refused(save):
    path = extended(save([node("Twice", ["x"], ["y"], domain="com.microsoft")], (1, 3)), *functions("com.microsoft"))
    with pytest.raises(UnsupportedError, match="Twice is not supported"):
        lowered(path)


def test_a_function_of_another_opset_is_refused_also_on_constants(save):
    """In opset 11 a softmax spans the last two axes, and in 18 only the last."""
    body, opsets = [node("Softmax", ["a"], ["b"])], [helper.make_opsetid("", 11)]
    nodes = [node("Old", ["c"], ["gain"], domain="mine"), node("Mul", ["x", "gain"], ["y"])]
    path = save(nodes, (1, 2, 3), c=normal(1, 2, 3))
    with pytest.raises(UnsupportedError, match="Softmax of another opset"):
        lowered(extended(path, helper.make_function("mine", "Old", ["a"], ["b"], body, opsets)))


def test_a_misread_body_is_found_behind_a_dead_relu(save, monkeypatch):
    nodes = [node("Swish", ["x"], ["a"], alpha=0.5), node("Sub", ["a", "level"], ["b"]), node("Relu", ["b"], ["y"])]
    bound = onnx_functions._bound
    wrong = {"alpha": helper.make_attribute("alpha", 0.51)}
    monkeypatch.setattr(onnx_functions, "_bound", lambda inner, _, left_out: bound(inner, wrong, left_out))
    with pytest.raises(UnsupportedError, match=r"Swish is not supported.*differs"):
        lowered(save(nodes, (1, 3), 24, level=np.float32(1e4)))


def test_nodes_in_any_order(save):
    nodes = [node("Add", ["a", "c"], ["y"]), node("Relu", ["x"], ["a"]), node("Constant", [], ["c"], value_float=2.0)]
    assert_as_the_runtime(save(nodes, (1, 3)))
    with pytest.raises(InputError):
        lowered(save([node("Add", ["x", "a"], ["y"]), node("Neg", ["y"], ["a"])], (1, 3)))


def test_a_batch_of_minus_one_and_weights_in_bfloat16(save):
    nodes = [node("Cast", ["narrow"], ["w"], to=1), node("MatMul", ["x", "w"], ["y"])]
    assert_as_the_runtime(save(nodes, (-1, 4), narrow=normal(4, 3).astype(ml_dtypes.bfloat16)))


def test_weights_of_four_bits_can_be_run_but_not_bounded(save):
    """ONNX Runtime rounds the other factor to 8 bits."""
    nodes = [node("DequantizeLinear", ["q", "step"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    path = save(nodes, (1, 2), 21, q=np.eye(2).astype(ml_dtypes.int4), step=np.float32(0.5))
    assert certlight.load(path)(torch.tensor([[1.0, 2.0]])).tolist() == [pytest.approx([0.5, 1.0], abs=0.01)]
    with pytest.raises(UnsupportedError, match="reads 'q'"):
        lowered(path)


def test_a_gzipped_file_with_its_weights_beside_it(save):
    path = save([node("MatMul", ["x", "w"], ["y"])], (1, 5), w=normal(5, 3))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=0)
    packed = path.with_suffix(".onnx.gz")
    packed.write_bytes(gzip.compress(path.read_bytes()))
    assert_as_the_runtime(packed)


def test_a_probability_that_is_cut_to_a_whole_number_is_no_class(save):
    """The file gives 0, where the logit would say 1."""
    model = onnx.load(path := save([node("Sigmoid", ["x"], ["p"]), node("Cast", ["p"], ["y"], to=7)], (1, 1)))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    onnx.save(model, path)
    with pytest.raises(UnsupportedError, match="not by a plain argmax"):
        certlight.Verifier(0.1)(certlight.load(path), torch.ones(1, 1), torch.tensor([1]))
