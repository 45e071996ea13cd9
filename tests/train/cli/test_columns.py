"""A table with words, from `fit` to `check`, against enumeration of the rows that can exist."""

import csv
import json
import os
import shutil
from fractions import Fraction
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import certlight
from certlight.certify.results.folder import read_records
from certlight.train.cli.main import main
from tests.certify.proofs.folders import edit_summary, statuses

JOBS, SEXES = ["=clerk", "?", "nurse", "smith"], ["f", "m"]  # in sorted order
HEADER = "age,job,income,sex,answer"


def draw(count, seed):
    rng = np.random.default_rng(seed)
    ends = (20, 60), (0, 4), (100, 900), (0, 2)
    x = np.stack([rng.integers(*each, count) for each in ends], 1) * [1, 1, 10, 1]
    return torch.tensor(x).float(), (x[:, 0] / 20 + x[:, 2] / 2000 + x[:, 1] % 2 + x[:, 3] > 5.4).astype(int)


def write(path, x, y):
    rows = [f"{a},{JOBS[j]},{i},{SEXES[s]},{k}" for (a, j, i, s), k in zip(x.int().tolist(), y, strict=True)]
    path.write_text("\n".join([HEADER, *rows]))


X, Y = draw(30, seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("credit")
    write(root / "train.csv", *draw(400, seed=0))
    write(root / "test.csv", X, Y)
    options = "--label answer --whole age --model.network.hidden [12] --trainer.max_epochs 3 --model.optimizer.lr 0.05"
    tracked = "--trainer.callbacks.ExactCertification.change", '[{by: 1, whole: true}, 0, "5%", 0]'
    tracked += "--trainer.callbacks.ExactCertification.eps", "null"
    with patch.dict(os.environ):  # Lightning leaves its seed there
        main(
            [
                "fit",
                "--data",
                str(root / "train.csv"),
                "--trainer.default_root_dir",
                str(root),
                *options.split(),
                *tracked,
            ]
        )
    return next(root.rglob("last.ckpt")), root / "test.csv"


@pytest.fixture
def certify(run, cli):
    return lambda words, status=0: cli(
        "certify", run[0], "--data", run[1], "--out", "out", *words.split(), status=status
    )


def classes(run, *columns):
    return certlight.load(run[0])(torch.tensor(list(product(*columns))).float()).argmax(1)


def verdicts():
    return [record.verdict for record in read_records(Path("out/exact.jsonl"))]


def changes():
    return list(csv.DictReader(Path("out/counterexamples/exact.csv").read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("attack", ["true", "false"])
def test_changes_against_enumeration(run, certify, cli, attack):
    words = "--change age=2 income=1% job=any --whole age income --limits age=21: --proofs --attack"
    out = " ".join(certify(f"{words} {attack}").out.split())
    expected = []
    for (age, job, income, sex), label in zip(X.int().tolist(), Y, strict=True):
        ages = range(min(age, max(21, age - 2)), age + 3)
        every = classes(run, ages, range(4), range(income - income // 100, income + income // 100 + 1), [sex])
        is_right = classes(run, [age], [job], [income], [sex]) == label
        expected.append("misclassified" if not is_right else "certified" if (every == label).all() else "falsified")
    assert verdicts() == expected and {"certified", "falsified"} <= set(expected)
    assert "age ±2 (in whole numbers, not below 21), job to any of its 4 categories, income ±1% (in whole" in out
    jobs = {change["counterexample"] for change in changes() if change["column"] == "job"}
    assert jobs and jobs <= {"'=clerk", *JOBS[1:]} and "sex" not in {change["column"] for change in changes()}
    cli("check", "out", "--model", run[0], "--data", run[1], "--workers", 1)


def test_a_folder_proves_no_larger_change(run, certify, cli):
    certify("--change age=1 income=5% --proofs")
    certified = [row for row, verdict in enumerate(verdicts()) if verdict == "certified"]
    assert certified and set(statuses("out")) == {"holds"}
    for place, move in ((2, {"percent": 500}), (0, {"by": 500}), (1, {"also": 1})):
        shutil.copytree("out", forged := Path(f"forged{place}"))
        edit_summary(
            forged, lambda own, i=place, move=move: own["methods"]["exact"]["settings"]["change"][i].update(move)
        )
        assert "fails" in [status for row, status in enumerate(statuses(forged)) if row in certified]
    edit_summary(Path("out"), lambda summary: summary["data"]["categories"]["job"].reverse())
    assert "categories" in cli("check", "out", "--model", run[0], "--data", run[1], "--workers", 1, status=3).out


def test_protected_columns_against_enumeration(run, certify):
    assert "Only the listed categories are covered for sex" in " ".join(certify("--protected sex --proofs").out.split())
    alike = [len(classes(run, *row[:3, None].tolist(), range(2)).unique()) == 1 for row in X]
    assert verdicts() == ["certified" if each else "falsified" for each in alike] and len(set(alike)) == 2
    assert {change["counterexample"] for change in changes()} <= set(SEXES) and certlight.check("out").holds


def test_monotone_columns_against_enumeration(run, certify):
    certify("--monotone age=+ --limits age=20:59 --target 1 --indices 0:3 --proofs")
    rows = [torch.tensor([[age, *row[1:]] for age in range(20, 60)]) for row in X[:3].tolist()]
    rises = [certlight.load(run[0])(each).diff(dim=1).diff(dim=0).min() > 0 for each in rows]
    assert verdicts() == ["certified" if each else "falsified" for each in rises] and certlight.check("out").holds


def test_the_runs_own_change_is_the_default(certify):
    assert "age ±1 (in whole numbers), income ±5%, all at once" in " ".join(certify("--indices 0").out.split())


@pytest.mark.parametrize("scale", ["", "--eps_scale none", "--eps_scale income=500"])
def test_no_eps_moves_a_category(certify, scale):
    assert ("standard deviations" in certify(f"--eps 0.5 --indices 0:4 {scale}").out) == (not scale)
    settings = json.loads(Path("out/summary.json").read_text())["methods"]["exact"]["settings"]
    assert [bool(factor) for factor in settings["eps_scale"]] == [True, False, True, False]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--change job=1", "job=any"),
        ("--change age=+1", "no sign"),
        ("--change age", "NAME="),
        ("--change age=1 age=2", "once for each"),
        ("--change height=1", "the inputs are age, job"),
        ("--change age=1 --eps 0.1", "without eps"),
        ("--change age=1 --limits age=9:1", "higher end"),
        ("--change age=1 --method smoothing", "does not apply"),
        ("--change age=1 --require 0.5", "--whole age"),
        ("--eps 0.1 --whole age", "goes with --change"),
        ("--monotone job=+ --target 1", "no order"),
    ],
)
def test_bad_questions_get_one_line(certify, words, message):
    assert message in certify(words, status=2).err and not Path("out").exists()


@pytest.mark.parametrize(("row", "message"), [("30,cook,10,f,1", "knows no job 'cook'"), ("30.5,?,10,f,1", "fraction")])
def test_rows_that_cannot_exist_are_refused(run, cli, row, message):
    Path("new.csv").write_text(f"{HEADER}\n{row}\n")
    assert message in cli("certify", run[0], "--data", "new.csv", "--change", "age=1", status=2).err


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "?", "2"], "--categories"),
        (["$5", "$6"], "not a number"),
        (["5 kg", "6 kg"], "not a number"),
        (["NA", ""], "not a number"),
        (["Male", "male"], "may be one category"),
        ([f"name{number}" for number in range(40)], "may be names"),
    ],
)
def test_only_clear_words_become_categories(tmp_path, cells, message):
    rows = (f"{row % 7},{cells[row % len(cells)]},{row % 2}" for row in range(40))
    (path := tmp_path / "t.csv").write_text("\n".join(["a,b,y", *rows]))
    with pytest.raises(certlight.InputError, match=message):
        certlight.TableData(str(path), "y").state_dict()
    if "one category" not in message:
        state = certlight.TableData(str(path), "y", categories=["b"]).state_dict()
        assert sorted(state["categories"]["b"]) == sorted(cells)


def test_a_share_reaches_its_last_whole_number():
    model = torch.nn.Linear(1, 2)
    model.load_state_dict({"weight": torch.tensor([[0.0], [1.0]]), "bias": torch.tensor([1006.5, 0])})
    for percent, verdict in ((0.7, "falsified"), (0.69, "certified")):
        verifier = certlight.Verifier(change=[{"percent": percent, "whole": True}], range=None)
        assert verifier(model, [[1000.0]], [0])[0].verdict == verdict


@pytest.mark.parametrize("change", ["5%", [1], [1, -1], [1, "any"], [1, {"any": True}], [1, {"whole": True}]])
def test_bad_changes_from_python(change):
    with pytest.raises(certlight.InputError):
        certlight.Verifier(change=change)(torch.nn.Linear(2, 2), [[0.5, 0.5]])


EVERYWHERE = "--everywhere --whole age income --limits age=30:45 income=5000:5004"


def shares():
    return json.loads(Path("out/shares.json").read_text())


def test_everywhere_against_enumeration(run, certify):
    every = classes(run, range(30, 46), range(4), range(5000, 5005), range(2)).view(-1, 2)
    fair = Fraction(int((every[:, 0] == every[:, 1]).sum()), len(every))
    assert 0 < fair < 1
    out = " ".join(certify(f"--protected sex {EVERYWHERE} --require 1", status=3).out.split())
    kept = shares()
    assert [Fraction(kept[name]) for name in ("proved", "refuted", "open")] == [fair, 1 - fair, 0]
    assert "any whole age from 30 to 45, any of the 4 categories of job" in out and "each of its 320 points" in out
    assert kept["summary"] in out and "FAILED" in out and "→" in out and kept["counterexamples"]
    for row, changed in map(dict.values, kept["counterexamples"]):
        sexes = [SEXES.index(row["sex"]), SEXES.index(changed["sex"])]
        assert len(classes(run, [int(row["age"])], [JOBS.index(row["job"])], [int(row["income"])], sexes).unique()) == 2
    assert "passed" in certify(f"--protected sex {EVERYWHERE} --require 1%").out
    assert "another model, question or domain" in certify(f"--protected job {EVERYWHERE}", status=2).err
    assert shares()["proved"] == kept["proved"]


def test_everywhere_for_a_second_model_and_for_a_monotone_column(run, certify):
    certify(f"--same_as {run[0]} {EVERYWHERE}")
    assert Fraction(shares()["refuted"]) == 0 and Fraction(shares()["proved"]) == 1
    shutil.rmtree("out")
    certify(f"--monotone age=+ --target 1 {EVERYWHERE}")
    rows = torch.tensor(list(product(range(30, 46), range(4), range(5000, 5005), range(2)))).float()
    rises = (certlight.load(run[0])(rows).diff().view(16, -1).diff(dim=0) >= 0).all(0)
    assert Fraction(shares()["proved"]) == Fraction(int(rises.sum()), 40)


@pytest.mark.parametrize("option", ["--eps 0.1", "--proofs", "--samples 3", "--method crown", "--change age=1"])
def test_what_does_not_go_with_everywhere(certify, option):
    refusal = certify(f"--protected sex --everywhere {option}", status=2).err
    assert f"{option.split()[0]} does not go with --everywhere" in refusal
    assert "needs a question" in certify("--everywhere", status=2).err
