"""Pipelines from scikit-learn, through skl2onnx. scikit-learn itself is the judge."""

import json
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from onnx import helper
from skl2onnx import to_onnx
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.ensemble import VotingClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
    OneHotEncoder,
    OrdinalEncoder,
    PolynomialFeatures,
    RobustScaler,
    StandardScaler,
)

import certlight

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.random.default_rng(0).normal([3, 0, 0], size=(60, 3)).astype(np.float32)
Y = (X @ [1, 2, -1] > 3).astype(int)
FRAME = pd.DataFrame(X, columns=["net income", "2nd loan", "age"])
NAMES = np.array(["no", "yes"])[Y]


def mlp():
    return MLPClassifier((5,), learning_rate_init=0.05, max_iter=30, random_state=0)


def exported(pipeline, x, y, path="net.onnx"):
    onnx.save(to_onnx(pipeline.fit(x, y), x[:1]), path)
    return path


def by_columns(first, second):
    filled = make_pipeline(SimpleImputer(), StandardScaler())
    return ColumnTransformer([("a", filled, first), ("b", MinMaxScaler(clip=True), second)], remainder="passthrough")


PIPELINES = {
    "columns": (make_pipeline(by_columns([2], [0]), mlp()), Y),
    "polynomial": (make_pipeline(PolynomialFeatures(2), SelectKBest(k=5), RobustScaler(), LogisticRegression()), Y),
    "three classes": (make_pipeline(Normalizer(), PCA(2), MaxAbsScaler(), LogisticRegression()), Y + (X[:, 2] > 0)),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_probabilities_and_classes(name, tmp_path):
    pipeline, y = PIPELINES[name]
    model = certlight.load(exported(pipeline, X, y, tmp_path / "net.onnx"))
    x = torch.tensor(X[:6])
    np.testing.assert_allclose(model(x), pipeline.predict_proba(X[:6]), atol=1e-5)

    lower, upper = certlight.bounds(model, x - 0.01, x + 0.01)
    for corner in 0.0099 * np.random.default_rng(0).choice([-1, 1], (8, 3)):
        found = torch.tensor(pipeline.predict_proba(X[:6] + corner))
        assert ((lower <= found) & (found <= upper)).all()
    assert (upper - lower).max() < 0.3

    verifier = certlight.Verifier(0.5, range=None, attack=False, workers=1)
    records = verifier(model, x, torch.tensor(pipeline.predict(X[:6])), proofs=tmp_path / "proofs")
    assert {record.verdict for record in records} == {"certified", "falsified"}
    assert all(pipeline.predict([each.counterexample]) != each.label for each in records if each.verdict == "falsified")
    assert certlight.check(tmp_path / "proofs").holds


@pytest.mark.parametrize("classifier", [LogisticRegression(), mlp(), RidgeClassifier()], ids=lambda each: type(each))
def test_a_threshold_on_the_second_class(classifier, tmp_path):
    model = certlight.load(exported(classifier, X, NAMES, tmp_path / "net.onnx"))
    is_score = isinstance(classifier, RidgeClassifier)

    def decided(x):
        return (classifier.decision_function(x) if is_score else classifier.predict_proba(x)[:, 1]) > 0.9

    labels = decided(X[:16])
    assert (labels != (classifier.predict(X[:16]) == "yes")).any()
    verifier = certlight.Verifier(0.2, range=None, threshold=0.9, attack=False, workers=1)
    records = verifier(model, torch.tensor(X[:16]), torch.tensor(labels).long(), proofs=tmp_path / "proofs")
    assert {record.verdict for record in records} == {"certified", "falsified"}
    for record, row in zip(records, X, strict=False):
        near = row + np.random.default_rng(0).choice([-0.2, 0.2], (40, 3))
        points = near if record.verdict == "certified" else [record.counterexample]
        assert ((decided(points) == record.label) == (record.verdict == "certified")).all()
    assert certlight.check(tmp_path / "proofs").holds


def test_an_argmax_of_probabilities_keeps_their_ties(tmp_path):
    """Both round to 1, so the class is 0, although the second score is the larger."""
    options = {"coefficients": [1.0, 1.0], "intercepts": [40.0, 50.0], "classlabels_ints": [0, 1]}
    nodes = [
        helper.make_node(
            "LinearClassifier", ["x"], ["c", "p"], domain="ai.onnx.ml", post_transform="LOGISTIC", **options
        ),
        helper.make_node("ArgMax", ["p"], ["y"], axis=1),
    ]
    x, y = helper.make_tensor_value_info("x", 1, (1, 1)), helper.make_tensor_value_info("y", 7, (1, 1))
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("ai.onnx.ml", 1)]
    proto = helper.make_model(helper.make_graph(nodes, "net", [x], [y]), opset_imports=opsets, ir_version=8)
    onnx.save(proto, tmp_path / "net.onnx")
    verifier = certlight.Verifier(0.1, method="crown", workers=1)
    assert (
        verifier(certlight.load(tmp_path / "net.onnx"), torch.zeros(1, 1), torch.tensor([1]))[0].verdict != "certified"
    )


CERTIFY = "certify", "net.onnx", "--data", "rows.csv", "--label", "risk", "--eps", 0.3, "--workers", 1, "--out", "out"


def test_columns_are_matched_by_name(cli, rows):
    pipeline = make_pipeline(by_columns(["age"], ["net income"]), LogisticRegression())
    exported(pipeline, FRAME, Y + 1)
    table = FRAME.assign(risk=pipeline.predict(FRAME), id=7)[:8]
    table[["age", "id", "risk", "net income", "2nd loan"]].to_csv("rows.csv", index=False)
    cli(*CERTIFY, "--attack", "false", "--proofs")
    assert {row["verdict"] for row in rows("out/exact.jsonl")} == {"certified", "falsified"}
    cli("check", "out", "--data", "rows.csv", "--workers", 1)
    cli("check", "out", "--data", "rows.csv", "--model", "net.onnx", "--workers", 1)

    table.drop(columns="age").to_csv("rows.csv", index=False)
    assert "takes the column 'age'" in cli(*CERTIFY, status=2).err
    table.assign(net_income=1).to_csv("rows.csv", index=False)
    assert "could be 'net income' or 'net_income'" in cli(*CERTIFY, status=2).err
    np.savez("rows.npz", x=X, y=Y)
    assert "takes columns by name" in cli("certify", "net.onnx", "--data", "rows.npz", "--eps", 1, status=2).err


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_regression_on_a_frame_from_python(dtype, tmp_path):
    pipeline = make_pipeline(ColumnTransformer([("a", StandardScaler(), [2, 0])]), Ridge())
    frame = FRAME.astype(dtype)
    model = certlight.load(exported(pipeline, frame, X[:, 0], tmp_path / "net.onnx"))
    assert model.column_names == ["net_income", "_2nd_loan", "age"]
    x = torch.tensor(frame.to_numpy())
    for end in certlight.bounds(model, x, x):
        np.testing.assert_allclose(end.flatten(), pipeline.predict(frame), atol=1e-4)


def test_a_column_of_integers_is_refused(tmp_path):
    pipeline = make_pipeline(ColumnTransformer([("a", OneHotEncoder(), ["extra"])]), LogisticRegression())
    with pytest.raises(certlight.InputError, match="'extra' is int64, but all numbers must be floats"):
        certlight.load(exported(pipeline, FRAME.assign(extra=[1, 2] * 30), Y, tmp_path / "net.onnx"))


JOBS, SEXES = ["?", "clerk", "nurse", "smith"], [" f", " m"]  # pandas keeps the space after a comma
PEOPLE = pd.DataFrame({"own job": np.resize(JOBS, 60), "age": X[:, 1], "sex": np.repeat(SEXES, 30), "note": "none"})
RISKS = np.where(X[:, 1] + (PEOPLE["own job"] == "smith") + (PEOPLE["sex"] == " m") > 0.7, "high", "low")
ENCODERS = {
    "one-hot": make_pipeline(SimpleImputer(missing_values="?", strategy="most_frequent"), OneHotEncoder(drop="first")),
    "ordinal": make_pipeline(OrdinalEncoder(), StandardScaler()),
}


def on_words(encoder, people=PEOPLE, path="net.onnx"):
    steps = ColumnTransformer([("a", clone(encoder), ["sex", "own job"]), ("b", StandardScaler(), ["age"])])
    exported(pipeline := make_pipeline(steps, mlp()), people, RISKS, path)
    return pipeline


@pytest.mark.parametrize("encoder", ENCODERS)
def test_columns_of_words_against_predict(encoder, cli, rows):
    pipeline = on_words(ENCODERS[encoder])
    people = PEOPLE[::5].reset_index(drop=True)
    labels = pipeline.predict(people)
    people.assign(risk=labels).to_csv("rows.csv", index=False)
    certify = "certify", "net.onnx", "--data", "rows.csv", "--label", "risk", "--attack", "false", "--workers", 1
    questions = {"own job": (JOBS, "--change", "own job=any"), "sex": (SEXES, "--protected", "sex")}
    for column, (words, *question) in questions.items():
        cli(*certify, *question, "--out", column, "--proofs")
        stays = np.all([pipeline.predict(people.assign(**{column: word})) == labels for word in words], 0)
        assert 0 < stays.sum() < len(stays)
        verdicts = [row["verdict"] for row in rows(f"{column}/exact.jsonl")]
        assert verdicts == np.where(stays, "certified", "falsified").tolist()
    for index, column, _, word in pd.read_csv("own job/counterexamples/exact.csv").itertuples(index=False):
        assert pipeline.predict(people[index : index + 1].assign(**{column: word})) != labels[index]
    cli("check", "own job", "--data", "rows.csv", "--model", "net.onnx", "--workers", 1)


def test_words_stay_put_under_eps_and_must_be_known(cli):
    on_words(OneHotEncoder())
    on_words(OneHotEncoder(), PEOPLE.replace("clerk", "tailor"), "other.onnx")
    PEOPLE[:2].assign(risk="low").to_csv("rows.csv", index=False)
    cli(*CERTIFY)
    assert json.loads(Path("out/summary.json").read_text())["methods"]["exact"]["settings"]["eps_scale"] == [0, 1, 0]
    assert "lists other categories" in cli(*CERTIFY, "--same_as", "other.onnx", status=2).err
    with pytest.raises(certlight.InputError, match="list other categories"):
        same = certlight.SameAs(certlight.load("other.onnx"))
        certlight.verify(certlight.load("net.onnx"), certlight.Box([[0, 0, 0]], [[0, 1, 0]]), same)
    PEOPLE[:2].assign(risk="low", sex="x").to_csv("rows.csv", index=False)
    assert "knows no sex 'x'" in cli(*CERTIFY, status=2).err


def test_a_number_that_depends_on_two_columns_of_words_is_refused(tmp_path):
    ml = {"domain": "ai.onnx.ml", "keys_strings": ["a", "b"]}
    nodes = [
        helper.make_node("LabelEncoder", ["p"], ["code"], values_int64s=[0, 1], **ml),
        helper.make_node("Cast", ["code"], ["is b"], to=onnx.TensorProto.BOOL),
        helper.make_node("Where", ["is b", "q", "p"], ["word"]),
        helper.make_node("LabelEncoder", ["word"], ["y"], values_floats=[0.0, 1.0], **ml),
    ]
    inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.STRING, (None, 1)) for name in "pq"]
    graph = helper.make_graph(nodes, "net", inputs, [helper.make_tensor_value_info("y", 1, (None, 1))])
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("ai.onnx.ml", 2)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), tmp_path / "net.onnx")
    with pytest.raises(certlight.InputError, match="several columns of words at once"):
        certlight.load(tmp_path / "net.onnx")


def test_a_classifier_in_float64(tmp_path):
    """With a ZipMap, skl2onnx writes a file that ONNX Runtime refuses."""
    x = X.astype(np.float64)
    with pytest.raises(certlight.InputError, match="ZipMap"):
        certlight.load(exported(classifier := LogisticRegression(), x, Y, path := tmp_path / "net.onnx"))
    onnx.save(to_onnx(classifier, x[:1], options={"zipmap": False}), path)
    records = certlight.Verifier(0.01, range=None, workers=1)(certlight.load(path), x[:3], classifier.predict(x[:3]))
    assert [record.verdict for record in records] == ["certified"] * 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("kind", ["one vs rest", "voting"])
def test_an_ensembles_classes_are_not_its_members(tmp_path, kind, zipmap):
    x = np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
    members = [(name, LogisticRegression()) for name in "ab"]
    voting = VotingClassifier(members, voting="soft", flatten_transform=False)
    model = (voting if kind == "voting" else OneVsRestClassifier(LogisticRegression())).fit(x, 1 + (x[:, 0] > 0))
    (tmp_path / "m.onnx").write_bytes(
        to_onnx(model, x[:1], options={id(model): {"zipmap": zipmap}}).SerializeToString()
    )
    assert certlight.load(tmp_path / "m.onnx").class_names == ["1", "2"]
