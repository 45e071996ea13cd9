"""Models as people write and export them give the verdicts of the plain model that is inside."""

import gzip
from collections import namedtuple
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper
from torch import nn

import certlight
from certlight import InputError, Lipschitz, Smoothing, Verifier
from certlight.certify.onnx_export import to_onnx
from certlight.certify.search.queries import answer_query
from certlight.certify.specs.vnnlib import parse_query

pytestmark = pytest.mark.filterwarnings("ignore")
node = helper.make_node

# The class is 1 where the second input is the larger. The ℓ∞ distances are 0.35, 0.05 and 0.2.
X, Y = torch.tensor([[0.85, 0.15], [0.55, 0.45], [0.3, 0.7]]), torch.tensor([0, 0, 1])
VERDICTS = ["certified", "falsified", "certified"]


@dataclass
class Output:
    features: torch.Tensor
    logits: torch.Tensor


class Ending(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.end, self.first, self.last = end, nn.Linear(2, 3, bias=False), nn.Linear(3, 2, bias=False)
        self.first.weight.data, self.last.weight.data = torch.eye(3, 2), torch.eye(2, 3)

    def forward(self, x):
        features = self.first(x).relu()
        return self.end(self.last(features), features)


ENDS = {
    "softmax": lambda z, _: z.softmax(-1),
    "log-softmax": lambda z, _: F.log_softmax(z, dim=1).view(-1, 2),
    "softmax in float64": lambda z, _: z.softmax(1, torch.float64),
    "one logit": lambda z, _: z[:, 1:] - z[:, :1],
    "one squeezed logit": lambda z, _: (z[:, 1] - z[:, 0]).squeeze(),
    "sigmoid": lambda z, _: torch.sigmoid(z[:, 1] - z[:, 0]),
    "dict": lambda z, h: {"features": h, "logits": z, "probabilities": z.softmax(1), "class": z.argmax(1)},
    "dict of one": lambda z, _: {"prediction": z},
    "tuple with its class": lambda z, _: (z.max(1).indices, z),
    "tuple with probabilities": lambda z, _: (z, z.softmax(1)),
    "named tuple": lambda z, h: namedtuple("Outputs", "aux logits")(2 * h, z),
    "dataclass": lambda z, h: Output(h, z),
}


def assert_true_results(model, x=X, **options):
    assert [record.verdict for record in Verifier(0.1, attack=False, workers=1, **options)(model, x, Y)] == VERDICTS
    distances = (X.diff().abs().flatten() / 2**0.5).tolist()
    for certifier, share in ((Lipschitz(**options), 0.4), (Smoothing(0.25, n=5000, **options), 0.5)):
        for record, distance in zip(certifier(model, x, Y), distances, strict=True):
            assert share * distance < record.radius <= distance


@pytest.mark.parametrize("end", ENDS)
def test_endings_of_a_module(end):
    assert_true_results(Ending(ENDS[end]))


@pytest.mark.parametrize("end", ["softmax", "one logit", "sigmoid"])
def test_endings_of_an_onnx_file(tmp_path, end):
    (tmp_path / "net.onnx.gz").write_bytes(gzip.compress(to_onnx(Ending(ENDS[end]), X)))
    assert_true_results(certlight.load(tmp_path / "net.onnx.gz"))


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda z, h: (z, h), r"0: \(1, 2\), 1: \(1, 3\).*--output"),
        (lambda z, _: (z, z.amax(1)), "--output"),
        (lambda z, _: z.softmax(1, torch.float16), "Ending uses softmax"),
    ],
)
def test_an_ending_that_may_change_the_class_is_refused(end, message):
    with pytest.raises(InputError, match=message):
        Verifier(0.1)(Ending(end), X, Y)


@pytest.mark.parametrize(
    ("end", "verdict"),
    [
        (lambda z, _: z.softmax(0), "unknown"),  # all are 1
        (lambda z, _: -z.softmax(1), "misclassified"),
        (lambda z, _: z.softmax(1).neg_(), "misclassified"),
        (lambda z, _: (z + 40).sigmoid(), "unknown"),  # in float32 both are 1
        (lambda z, _: z.sigmoid(), "certified"),
    ],
)
def test_any_other_squash_is_bounded_with_the_rest(end, verdict):
    assert Verifier(0.1, timeout=0.5)(Ending(end), X[:1], Y[:1])[0].verdict == verdict


@pytest.mark.parametrize(
    "squash", [lambda z: z.sigmoid().clamp(1e-6, 1 - 1e-6), torch.special.expit, F.logsigmoid, lambda z: z.clamp(0, 1)]
)
@pytest.mark.parametrize("certifier", [Verifier, Smoothing])
def test_a_probability_is_not_taken_for_a_logit(certifier, squash):
    with pytest.raises(InputError, match="--threshold"):
        certifier(0.1)(Ending(lambda z, _: squash(z[:, 1:] - z[:, :1])), X)


@pytest.mark.parametrize("certifier", [Verifier, Lipschitz])
def test_logits_that_a_softmax_rounds_to_a_tie_are_not_certified(certifier):
    model = Ending(lambda z, _: (1e-9 * z).softmax(1))
    assert model(X[2:]).argmax() == 0 and certifier(0.1)(model, X[2:], Y[2:])[0].verdict == "unknown"
    assert certifier(0.1, arithmetic="real")(model, X[2:], Y[2:])[0].verdict == "certified"


def test_a_specification_of_outputs_keeps_the_softmax():
    lower, upper = certlight.bounds(model := Ending(ENDS["softmax"]), X, X)
    assert (lower <= model(X)).all() and (model(X) <= upper).all() and (upper - lower).max() < 1e-4


@pytest.mark.parametrize("as_onnx", [False, True])
def test_mean_and_std_leave_distances_in_the_units_of_the_samples(tmp_path, as_onnx):
    mean, std, model = torch.tensor([0.3, 0.6]), torch.tensor([0.2, 0.5]), nn.Linear(2, 2)
    model.weight.data, model.bias.data = std.diag(), mean.clone()  # it undoes the normalisation
    if as_onnx:
        (tmp_path / "net.onnx").write_bytes(to_onnx(model, X))
        model = certlight.load(tmp_path / "net.onnx")
    assert_true_results(model, mean=mean, std=std.tolist())


def save(path, nodes, shape, outputs=("y",), **constants):
    def value(name, size):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, size)

    weights = [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "net", [value("x", shape)], [value(name, None) for name in outputs], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path / "net.onnx")
    return certlight.load(path / "net.onnx")


EYE = np.eye(2, dtype=np.float32)


def test_a_fixed_batch(tmp_path):
    nodes = [node("Reshape", ["x", "rows"], ["a"]), node("MatMul", ["a", "w"], ["y"])]
    model = save(tmp_path, nodes, (10, 1, 2), w=EYE, rows=[10, -1])
    assert_true_results(model, model.fit_images(X))


@pytest.mark.parametrize(("operator", "w"), [("MatMul", [[1, 2], [1, -1]]), ("Mul", 3)])
def test_a_column_with_no_batch_axis(tmp_path, operator, w):
    nodes = [node(operator, ["w", "x"], ["a"]), node("Relu", ["a"], ["y"])]
    model = save(tmp_path, nodes, (2, 1), w=np.float32(w))
    head = "".join(f"(declare-const {v}_{i} Real)" for v in "XY" for i in (0, 1))
    head += "".join(f"(assert (>= X_{i} -1))(assert (<= X_{i} 1))" for i in (0, 1))
    answers = [answer_query(model, parse_query(f"{head}(assert (>= Y_0 {low}))")).verdict for low in (2.9, 3.1)]
    assert answers == ["sat", "unsat"]


@pytest.mark.parametrize("shape", [(None, 2), (1, 2), (7, 2), (None, None)])
def test_smoothing_takes_what_only_onnx_runtime_can_run(tmp_path, shape):
    nodes = [node("Asinh", ["x"], ["a"]), node("MatMul", ["a", "w"], ["b"]), node("Softmax", ["b"], ["y"])]
    model = save(tmp_path, nodes if shape[1] else nodes[:1], shape, ["y" if shape[1] else "a"], w=EYE)
    (record,) = Smoothing(0.25, n=1000)(model, X[:1], Y[:1])
    assert 0.35 < record.radius < 0.7 / 2**0.5
    with pytest.raises(InputError, match="smoothing"):
        Verifier(0.1)(model, X, Y)


@pytest.mark.parametrize("cast", [False, True])
def test_an_ending_that_can_round_to_a_tie_is_not_left_out(tmp_path, cast):
    last = [node("Softmax", ["z"], ["p"]), node("Cast", ["p"], ["h"], to=10), node("Cast", ["h"], ["y"], to=1)]
    nodes = [node("Add", ["x", "b"], ["z"]), *(last if cast else [node("Sigmoid", ["z"], ["y"])])]
    model = save(tmp_path, nodes, (1, 2), b=np.float32([40, 40]))
    with pytest.raises(InputError, match="not supported") if cast else nullcontext():
        assert Verifier(0.1, timeout=0.5)(model, X[:1], Y[:1])[0].verdict == "unknown"


def test_several_outputs(tmp_path):
    nodes = [node("Neg", ["x"], ["other"]), node("Relu", ["x"], ["logits"]), node("Relu", ["x"], ["y"])]
    assert_true_results(save(tmp_path, nodes, (1, 2), ["other", "logits"]))
    for certifier in (Verifier(0.1), Smoothing(0.1)):
        with pytest.raises(InputError, match=r"2 outputs \(other: .*, y: .*--output"):
            certifier(save(tmp_path, nodes, (1, 2), ["other", "y"]), X, Y)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("zipmap", [False, True])
@pytest.mark.parametrize("kind", ["mlp", "logistic"])
def test_a_pipeline_from_scikit_learn(tmp_path, kind, classes, zipmap):
    from skl2onnx import to_onnx as convert
    from sklearn.linear_model import LogisticRegression
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    y = np.arange(60) % classes
    x = (100 + 10 * np.eye(3)[y] + 2 * np.random.default_rng(0).normal(size=(60, 3))).astype(np.float32)
    last = (
        MLPClassifier((6,), learning_rate_init=0.05, max_iter=40, random_state=0)
        if kind == "mlp"
        else LogisticRegression()
    )
    pipeline = make_pipeline(StandardScaler(), last).fit(x, y)
    onnx.save(convert(pipeline, x[:1], options={id(last): {"zipmap": zipmap}}), tmp_path / "net.onnx")
    records = Verifier(3.0, range=None, workers=1)(certlight.load(tmp_path / "net.onnx"), x, y)
    assert [record.prediction for record in records] == pipeline.predict(x).tolist()
    broken = [record for record in records if record.verdict == "falsified"]
    assert broken and any(record.verdict == "certified" for record in records)
    assert all(pipeline.predict([record.counterexample]) != record.label for record in broken)


@pytest.mark.parametrize("kind", ["MLPClassifier", "RidgeClassifier", "RandomForestClassifier", "SVC"])
def test_smoothing_takes_any_classifier_from_scikit_learn(tmp_path, kind):
    from skl2onnx import to_onnx as convert
    from sklearn.utils import all_estimators

    names = np.array(["no", "yes"])[np.arange(60) % 2]
    x = (4 * np.eye(2)[np.arange(60) % 2] + np.random.default_rng(0).normal(size=(60, 2)) / 2).astype(np.float32)
    estimator = dict(all_estimators("classifier"))[kind](random_state=0).fit(x, names)
    onnx.save(convert(estimator, x[:1]), tmp_path / "net.onnx")
    model = certlight.load(tmp_path / "net.onnx")
    records = Smoothing(0.1, n=100, range=None)(model, x[:6])
    assert [model.class_names[record.prediction] for record in records] == names[:6].tolist()
