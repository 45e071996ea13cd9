"""An ONNX file's graph computes what ONNX Runtime does, or the file is refused by name."""

import copy
import os
import pickle
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

import certlight
from certlight.certify.errors import InputError, UnsupportedError
from certlight.certify.graph.modules import replay
from certlight.certify.graph.ops import MaxMin
from certlight.certify.lowering import lower
from certlight.certify.onnx_export import to_onnx
from tests.certify.graph import zoo

pytestmark = pytest.mark.filterwarnings("ignore")
node = helper.make_node


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def lowered(path):
    """Loading alone refuses nothing that smoothing could take."""
    model = certlight.load_onnx(path)
    lower(model, torch.zeros(1, *(side or 1 for side in model.input_shape)))
    return model


def assert_as_the_runtime(path):
    model = lowered(path)
    x = 3 * torch.randn(6, *model.input_shape, generator=torch.Generator().manual_seed(0))
    expected = replay(model, x).float()
    torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=2e-5 * float(expected.abs().max()))
    return model


@pytest.mark.parametrize("name", [name for name in zoo.LAYERS if name not in ("average pool divisor", "rms norm")])
def test_every_layer_from_the_older_exporter(name, tmp_path):
    model = zoo.network(name)
    expected = model(zoo.wide())
    (tmp_path / "net.onnx").write_bytes(to_onnx(model, zoo.images()))
    loaded = certlight.load_onnx(tmp_path / "net.onnx")
    torch.testing.assert_close(loaded(zoo.wide()), expected, rtol=1e-4, atol=1e-4)
    if name in zoo.MAXMIN:
        assert sum(isinstance(node.op, MaxMin) for node in loaded.graph.nodes) == 1


def test_an_export_that_changes_the_network_is_refused():
    for model in (zoo.Call(lambda x: x * x.mean().item()), zoo.network("average pool divisor")):
        with pytest.raises(InputError, match="other outputs"):
            to_onnx(model, zoo.images())


def mixture(without=None):
    torch.manual_seed(0)
    names = ["normalisation", "conv reflect", "batch norm", "dropout", "residual", "maxmin of halves", "groupsort"]
    names += ["pruned", "conv same", "leaky relu", "max pool overlapping", "average pool padded", "permute", "mean"]
    flat = zoo.Call(lambda x: x.view(x.size(0), -1))
    return nn.Sequential(*(zoo.LAYERS[name]() for name in names if name != without), flat, nn.Linear(2, 3)).eval()


@pytest.mark.parametrize("opset", [11, 17, 20])
def test_a_free_batch_size_from_the_older_exporter(opset, tmp_path):
    model, path = mixture(), tmp_path / "net.onnx"
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "do_constant_folding": opset != 17}
    torch.onnx.export(model, (zoo.images(),), path, dynamo=False, opset_version=opset, **options)
    torch.testing.assert_close(assert_as_the_runtime(path)(zoo.wide()), model(zoo.wide()), rtol=1e-4, atol=1e-5)


def test_the_newer_exporter(tmp_path):
    """That of torch 2.11 fails on a pruned layer."""
    pytest.importorskip("onnxscript")
    model, path = mixture(without="pruned" if torch.__version__ < "2.14" else None), tmp_path / "net.onnx"
    torch.onnx.export(model, (zoo.images(),), path, dynamo=True, dynamic_shapes=({0: "batch"},), verbose=False)
    torch.testing.assert_close(assert_as_the_runtime(path)(zoo.wide()), model(zoo.wide()), rtol=1e-4, atol=1e-5)
    path.with_suffix(".onnx.data").unlink()  # it keeps the weights apart, and people copy only the one file
    with pytest.raises(InputError, match=r"net\.onnx\.data"):
        certlight.load_onnx(path)


@pytest.mark.parametrize("kind", ["Conv", "MaxPool", "AveragePool"])
def test_random_windows(kind, save):
    """A rule must be right or refuse by itself: in a deep network, later layers can hide it from the comparison."""
    rng, agreed = random.Random(0), 0
    for _ in range(150):
        kernel = [rng.randint(1, 4), rng.randint(1, 4)]
        pads = [rng.randrange(k) for k in kernel * 2]
        attributes = {"kernel_shape": kernel, "strides": [rng.randint(1, 4), rng.randint(1, 3)]}
        automatic = [{"auto_pad": mode} for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")]
        attributes |= rng.choice([{}, {"pads": pads}, {"pads": pads[:2] * 2}, *automatic])
        attributes |= {"group": 2} if kind == "Conv" else {"ceil_mode": int(rng.random() < 0.3)}
        option = int(rng.random() < 0.3)
        attributes |= {"count_include_pad": option} if kind == "AveragePool" else {"dilations": [1 + option, 1]}
        nodes = [node(kind, ["x", "w"] if kind == "Conv" else ["x"], ["y"], **attributes)]
        path = save(nodes, (1, 2, rng.randint(7, 10), 9), rng.choice([11, 19]), w=normal(4, 1, *kernel))
        try:
            assert_as_the_runtime(path)
            agreed += 1
        except InputError as error:
            assert f"operator {kind} is not supported" in str(error) or "ONNXRuntimeError" in str(error), attributes
    assert agreed > 75


OPERATORS = {
    "gemm": ([node("Gemm", ["x", "w", "b"], ["y"], alpha=0.5, beta=-2.0)], {"w": normal(5, 3), "b": normal(1, 3)}),
    "gemm from the left": ([node("Gemm", ["w", "x"], ["y"], transA=1, transB=1)], {"w": normal(5, 3)}),
    "gemm with a scalar": ([node("Gemm", ["x", "w", "b"], ["y"])], {"w": normal(5, 3), "b": np.float32(2)}),
    "constant first": ([node("Sub", ["c", "x"], ["a"]), node("Sum", ["a", "c", "x", "x"], ["y"])], {"c": normal(5)}),
    "slice backwards": (
        [node("Slice", ["x", "from", "to", "axes", "steps"], ["y"])],
        {"from": [-1], "to": [-(2**63)], "axes": [-1], "steps": [-2]},
    ),
    "pad by axes": (
        [node("Pad", ["x", "pads", "c", "axes"], ["y"])],
        {"pads": [1, -1], "c": np.float32(3), "axes": [1]},
    ),
    "uneven split": ([node("Split", ["x"], ["a", "y"], axis=1, num_outputs=2)], {}),
    "max of three": ([node("Neg", ["x"], ["a"]), node("Max", ["x", "a", "c"], ["y"])], {"c": normal(5)}),
    "clip above": ([node("Clip", ["x", "", "c"], ["y"])], {"c": np.float32(0.5)}),
    "no axes": ([node("ReduceSum", ["x"], ["y"], noop_with_empty_axes=1)], {}),
    "arithmetic on constants": ([node("Exp", ["c"], ["e"]), node("Div", ["x", "e"], ["y"])], {"c": normal(5)}),
    "an unused node": ([node("Sigmoid", ["x"], ["s"]), node("Dropout", ["x"], ["y", "mask"])], {}),
    "top one": (
        [node("Split", ["x", "sizes"], ["a", "b"], axis=1), node("TopK", ["a", "k"], ["y", "i"], largest=0)],
        {"sizes": [2, 3], "k": [1]},
    ),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators(name, save):
    nodes, constants = OPERATORS[name]
    assert_as_the_runtime(save(nodes, (1, 5), **constants))


def test_attributes_of_old_opsets(save):
    nodes = [
        node("Pad", ["x"], ["a"], pads=[0, 0, 1, 0, 0, 0, 0, 2], value=0.5),
        node("Slice", ["a"], ["b"], starts=[1], ends=[3], axes=[1]),
        node("Unsqueeze", ["b"], ["c"], axes=[0, 3]),
        node("Clip", ["c"], ["d"], min=-1.0),
        node("ReduceMean", ["d"], ["y"], axes=[2], keepdims=0),
    ]
    assert_as_the_runtime(save(nodes, opset=9))


def test_channels_last(save):
    """As tf2onnx writes it."""
    nodes = [
        node("Transpose", ["x"], ["a"], perm=[0, 3, 1, 2]),
        node("Conv", ["a", "w"], ["b"], auto_pad="SAME_UPPER", strides=[2, 2]),
        node("Relu", ["b"], ["c"]),
        node("Transpose", ["c"], ["d"], perm=[0, 2, 3, 1]),
        node("Reshape", ["d", "flat"], ["e"]),
        node("MatMul", ["e", "m"], ["y"]),
    ]
    model = assert_as_the_runtime(save(nodes, ("n", 7, 6, 4), w=normal(2, 4, 3, 3), flat=[-1, 24], m=normal(24, 3)))
    assert torch.equal(model.fit_images(zoo.images()), zoo.images().permute(0, 2, 3, 1))
    with pytest.raises(InputError, match=r"\(7, 6, 4\).*\(4, 6, 7\)"):
        model.fit_images(zoo.images().mT)


@pytest.mark.parametrize("shape", [(1, 168, 1), (1, 168), (168,), (1, 1, 1, 168), ("n", 168)], ids=str)
def test_flat_inputs(shape, save):
    nodes = [node("Reshape", ["x", "row"], ["a"]), node("MatMul", ["a", "w"], ["y"])]
    model = assert_as_the_runtime(save(nodes, shape, row=[1, 168], w=normal(168, 3)))
    expected = zoo.images().flatten(1) @ torch.from_numpy(normal(168, 3))
    torch.testing.assert_close(model(model.fit_images(zoo.images())), expected)


def test_float64_files_are_replayed_in_float64(save):
    model = certlight.load_onnx(save([node("Neg", ["x"], ["y"])], (1, 2), kind=onnx.TensorProto.DOUBLE))
    assert replay(model, torch.tensor([[0.1, 0.2]], dtype=torch.float64)).tolist() == [[-0.1, -0.2]]


def branch():
    output = helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, None)
    return helper.make_graph([node("Sigmoid", ["x"], ["z"])], "branch", [], [output])


REFUSED = {
    r"Asinh \(node 'gate'\)": [node("Asinh", ["x"], ["y"], name="gate")],
    "Hardmax": [node("Hardmax", ["x"], ["y"])],
    "Pow.*with these arguments": [node("Pow", ["x", "x"], ["y"])],
    "LeakyRelu.*slope": [node("LeakyRelu", ["x"], ["y"], alpha=2.0)],
    "Relu is not": [node("Relu", ["x"], ["y"], domain="mine")],
    "RandomNormal": [node("RandomNormal", [], ["r"], shape=[6], scale=1e-9), node("Add", ["x", "r"], ["y"])],
    "If": [node("If", ["yes"], ["y"], then_branch=branch(), else_branch=branch())],
    "Dropout.* in training mode": [node("Dropout", ["x", "", "yes"], ["y"])],
    "Add.*not a float32": [
        node("Cast", ["x"], ["i"], to=7),
        node("Add", ["i", "i"], ["j"]),
        node("Cast", ["j"], ["y"], to=1),
    ],
    "reads 'mask'": [node("Dropout", ["x"], ["a", "mask"]), node("Cast", ["mask"], ["y"], to=1)],
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_operator(message, save):
    with pytest.raises(UnsupportedError, match=rf"net\.onnx: .*{message}"):
        lowered(save(REFUSED[message], yes=True))


def test_an_input_of_any_width_is_refused_with_its_shape(save):
    with pytest.raises(UnsupportedError, match=r"fixed sides.*\(1, 'any'\); export it so"):
        lowered(save([node("Relu", ["x"], ["y"])], (1, "width")))


def test_a_fixed_batch_whose_rows_are_mixed_is_one_sample(save):
    nodes = [node("ReduceSum", ["x", "axes"], ["total"]), node("Add", ["x", "total"], ["y"])]
    assert assert_as_the_runtime(save(nodes, (8, 5), axes=[0])).input_shape == (8, 5)
    assert assert_as_the_runtime(save([node("Relu", ["x"], ["y"])], (8, 5))).input_shape == (5,)


def test_damaged_files(save):
    path = save([node("MatMul", ["x", "w"], ["y"])], (1, 5), w=normal(5, 3))
    whole = path.read_bytes()
    for data in (b"", whole[: len(whole) // 2], b"version https://git-lfs.github.com/spec/v1\n"):
        path.write_bytes(data)
        with pytest.raises(InputError, match=r"net\.onnx"):
            certlight.load_onnx(path)


@pytest.fixture
def loaded(tmp_path):
    layers = [zoo.LAYERS[name]() for name in ("normalisation", "constant padding", "maxmin of halves", "max pool")]
    torch.manual_seed(0)
    (tmp_path / "net.onnx").write_bytes(to_onnx(nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 3)), zoo.images()))
    return certlight.load_onnx(tmp_path / "net.onnx")


def test_a_loaded_file_is_a_module_like_any_other(loaded):
    x = zoo.images()
    wrapped = nn.Sequential(zoo.Call(lambda x: 1 - x), loaded)
    torch.testing.assert_close(lower(wrapped, x)(x), loaded(1 - x))
    for twin in (copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        assert torch.equal(replay(twin, x), replay(loaded, x))
    expected = -loaded(x)
    loaded.register_forward_hook(lambda _, inputs, output: -output)
    torch.testing.assert_close(lower(loaded, x)(x), expected)
    torch.testing.assert_close(replay(loaded, x), expected)


def test_a_loaded_file_whose_forward_is_anothers_means_that_one(loaded, tmp_path):
    x, other = zoo.images(), zoo.Call(lambda x: -x.flatten(1))
    (tmp_path / "other.onnx").write_bytes(to_onnx(other, x))
    loaded.forward = certlight.load_onnx(tmp_path / "other.onnx").forward
    torch.testing.assert_close(lower(loaded, x)(x), other(x))


def test_smoothing_runs_on_a_loaded_file(loaded):
    x = zoo.images()
    records = certlight.Smoothing(sigma=1e-4, n=100)(loaded, x, loaded(x).argmax(1))
    assert [record.verdict for record in records] == ["certified"] * 3


@pytest.mark.skipif("CERTLIGHT_DATA" not in os.environ, reason="needs the reference data")
def test_every_reference_file():
    paths = sorted(Path(os.environ["CERTLIGHT_DATA"]).rglob("*.onnx"))
    assert paths
    for path in paths:
        assert_as_the_runtime(path)


ONES = torch.ones(1, 1, 4, 4, dtype=torch.float64)
UNEVEN = {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_UPPER"}


@pytest.mark.parametrize(
    ("operator", "x", "expected"),
    [
        (node("AveragePool", ["x"], ["y"], **UNEVEN), ONES, 1.0),
        (node("LeakyRelu", ["x"], ["y"]), -ONES, -float(np.float32(0.01))),
        (
            node("BatchNormalization", ["x", "one", "zero", "zero", "zero"], ["y"]),
            ONES,
            float(np.float32(1e-5)) ** -0.5,
        ),
    ],
)
def test_constants_that_a_file_implies_are_right_in_real_arithmetic(save, operator, x, expected):
    model = certlight.load_onnx(save([operator], (1, 1, 4, 4), one=np.float32([1]), zero=np.float32([0])))
    assert model.graph(x).flatten().tolist() == pytest.approx([expected] * model.graph(x).numel(), rel=1e-14, abs=0)


@pytest.mark.parametrize("certifier", [certlight.Verifier(0.1, method="crown"), certlight.Lipschitz()])
def test_a_sum_of_many_inputs_may_be_taken_in_any_order(save, certifier):
    """Between a large number and its negative, all the small terms would be lost."""
    nodes = [node("Add", ["x", "large"], ["a"]), node("Neg", ["a"], ["b"]), node("Sum", ["a", "b", *"x" * 100], ["s"])]
    nodes.append(node("Gemm", ["s", "w", "c"], ["y"]))
    constants = {"large": np.float32([2**24]), "w": np.float32([[1, 0]]), "c": np.float32([0, 10])}
    model = certlight.load_onnx(save(nodes, (1, 1), **constants))
    assert certifier(model, torch.tensor([[0.9]]), torch.tensor([0]))[0].verdict != "certified"
