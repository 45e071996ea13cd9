"""`--proofs` and `check`, through the command line."""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import certlight
from certlight.certify.specs import vnnlib
from tests.certify.proofs.folders import edit_records, edit_summary

ROOT = Path(__file__).parents[3]


@pytest.fixture
def check(cli):
    return lambda *words, status=0: cli("check", *words, "--workers", 1, status=status).out


def counts(output, method="exact"):
    """Hold, fail, have no evidence, claim nothing."""
    (line,) = (line.split() for line in output.splitlines() if line.split()[:1] == [method])
    return tuple(map(int, line[1:]))


@pytest.fixture
def other(linear, save_mlp, tmp_path):
    """Another model, and other data."""
    np.savez(tmp_path / "other.npz", x=linear.x, y=1 - linear.y.astype(int))
    return save_mlp(tmp_path / "other.onnx", [([linear.w, 0 * linear.w], [linear.b, 1e-3])], (3, 2, 2)), "other.npz"


def test_the_guide(cli, guide, linear):
    shutil.copy(linear.model, "model.onnx"), shutil.copy(linear.data, "test.npz")
    Path("spec.vnnlib").write_text(vnnlib.robustness_query(torch.tensor(linear.x[1]), int(linear.y[1]), 1e-4, 2))
    for line in guide("proofs.md", "Write and check")[0].splitlines():
        output = cli(*shlex.split(line, comments=True)[1:]).out
        assert ("All that the folder claims holds." in output) == line.startswith("certlight check")
    summary = json.loads(Path("out/summary.json").read_text())
    for part, path in (("model", linear.model), ("data", linear.data)):
        assert summary[part]["file_sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()


def test_other_files_are_not_the_folders_even_if_it_lists_their_hashes(cli, check, linear, other):
    cli(*linear.command, "--eps", 0.03, "--samples", 20, "--proofs", "--out", "out")
    for option, part, path in zip(("--model", "--data"), ("model", "data"), other, strict=True):
        assert "is not the file" in check("out", option, path, status=3)
        digest = hashlib.sha256(Path(path).read_bytes()).hexdigest()
        edit_summary(Path("out"), lambda summary: summary[part].update(file_sha256=digest))  # noqa: B023
        output = check("out", option, path, status=3)
        assert ("lowers to" if part == "model" else "not those of") in output and counts(output) == (20, 0, 0, 0)


def test_a_folder_without_proofs_does_not_pass_and_gets_them_when_resumed(cli, check, linear):
    command = [*linear.command, "--eps", 0.03, "--sigma", 0.1, "--n", 200, "--out", "out"]
    cli(*command)
    output = check("out", "--model", linear.model, "--data", linear.data, status=3)
    assert counts(output) == (0, 0, 40, 0) and counts(output, "smoothing")[1:3] == (0, 0)
    assert "--proofs" in output and output.count("The folder speaks of") == 2
    cli(*command, "--proofs")
    Path("out/proofs/exact_1.gz").unlink()
    assert counts(check("out", status=3)) == (39, 0, 1, 0)
    assert "39 are done already" in cli(*command, "--proofs").err
    cli(*command)
    assert counts(check("out", "--model", linear.model)) == (40, 0, 0, 0)


@pytest.mark.parametrize("forge", ["label", "size", "samples"])
def test_labels_and_sizes_are_the_datas(cli, check, linear, forge):
    cli(*linear.command, "--sigma", 0.01, "--n", 200, "--indices", "0:3", "--out", "out")
    edit_summary(Path("out"), lambda summary: summary["methods"]["smoothing"].update(totals=None))
    check("out", "--data", linear.data)
    if forge == "label":
        edit_records(
            Path("out"), lambda rows: rows[0].update(label=rows[0]["prediction"], verdict="certified"), "smoothing"
        )
    else:
        edit_summary(Path("out"), lambda summary: summary["data"].update({forge: 2}))
    assert "not those of" in check("out", "--data", linear.data, status=3)


def test_a_folder_from_python_is_reported(cli, check, linear, drawn):
    model, x = certlight.load(linear.model), torch.tensor(linear.x)
    certlight.Verifier(0.03)(model, x, proofs="balls")
    certlight.verify(model, certlight.Box(x - 0.01, x), certlight.Label([0] * len(x), against=1), proofs="boxes")
    assert "no labels" in check("balls", "--model", linear.model)
    output = check("boxes", "--model", linear.model)
    assert "own Box" in output and "class 1" in output
    cli("report", "balls", "boxes")


def test_the_claim_is_printed_and_its_extent_is_checked(check):
    box, within = certlight.Box([[-1.0, 0.25]], [[1.0, 0.5]]), certlight.Within([[-7.0]], [[float("inf")]])
    certlight.verify(torch.nn.Linear(2, 1), box, within, method="ibp", proofs="out")
    output = check("out")
    assert "0.25" in output and "-7" in output
    summary = Path("out/summary.json").read_text()
    for forged in ({"lower": [[-9, 0.25]] * 2}, {"high": [[7]] * 2}, {"eps": [[1]] * 2}):
        Path("out/summary.json").write_text(summary)
        edit_summary(Path("out"), lambda summary: summary["methods"]["ibp"]["extent"].update(forged))  # noqa: B023
        assert "the extent of" in check("out", status=3)


def test_samples_in_float64_stay_as_they_are(check):
    """In float32, the two inputs of each sample would be the same."""
    model = torch.nn.Linear(2, 2, bias=False).double()
    model.weight.data = torch.eye(2).double()
    x = 1.7e9 + torch.tensor([[60.0, 50.0], [51.0, 50.0]]).double()
    records = certlight.Verifier(2.0, range="none", arithmetic="real", workers=1)(model, x, [0, 0], proofs="out")
    assert [record.verdict for record in records] == ["certified", "falsified"]
    assert counts(check("out")) == (2, 0, 0, 0)


def test_votes_are_drawn_again(cli, check, linear):
    cli(*linear.command, "--sigma", 0.1, "--n", 300, "--indices", "3:9", "--proofs", "--out", "out")
    assert "come again" in check("out", "--redraw") and "come again" in check(
        "out", "--redraw", "--model", linear.model
    )

    def inflate(rows):
        next(row for row in rows if row["prediction"] is not None and row["votes"][0] < 295)["votes"] = [300, 0, 300]

    edit_records(Path("out"), inflate, "smoothing")
    assert "other votes came for 1 samples" in check("out", "--redraw", status=3)


def test_proofs_come_from_workers_and_are_checked_by_several(cli, hard, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [
        sys.executable,
        ROOT / "train.py",
        *hard,
        "--samples",
        "20",
        "--proofs",
        "--devices",
        "2",
        "--out",
        "out",
    ]
    subprocess.run(command, check=True, capture_output=True)
    assert counts(cli("check", "out", "--workers", 2).out) == (20, 0, 0, 0)


def test_images_in_another_layout_and_a_table(cli, check, linear, save_mlp):
    weights = linear.w.reshape(3, 2, 2).transpose(1, 2, 0).ravel()
    model = save_mlp(Path("last.onnx"), [([weights, 0 * weights], [linear.b, 0])], (2, 2, 3))
    cli("certify", model, "--data", linear.data, "--eps", 0.05, "--eps_scale", 1, 0.5, 0, "--proofs", "--out", "images")
    assert counts(check("images", "--model", model, "--data", linear.data)) == (40, 0, 0, 0)
    header = ",".join(f"x{i}" for i in range(12)) + ",class"
    np.savetxt("rows.csv", np.c_[linear.x.reshape(40, -1), linear.y], "%g", ",", header=header, comments="")
    model = save_mlp(Path("flat.onnx"), [([linear.w, 0 * linear.w], [linear.b, 0])], (12,))
    cli("certify", model, "--data", "rows.csv", "--label", "class", "--eps", 0.05, "--proofs", "--out", "rows")
    assert counts(check("rows", "--model", model, "--data", "rows.csv")) == (40, 0, 0, 0)


def test_an_answer_does_not_outlive_its_query(cli, check, linear, other):
    for name, share in (("unsat", 0.99), ("sat", 1.01)):
        query = vnnlib.robustness_query(torch.tensor(linear.x[1]), int(linear.y[1]), share * linear.linf[1], 2)
        Path(f"{name}.vnnlib").write_text(query)
        cli("verify", linear.model, f"{name}.vnnlib", "--proofs", "out")
        assert f"The answer is {name}, in real arithmetic." in check(
            "out", "--model", linear.model, "--data", f"{name}.vnnlib"
        )
    assert "the query is not" in check("out", "--data", "unsat.vnnlib", status=3)
    assert "is not the file" in check("out", "--model", other[0], status=3)
    cli("verify", linear.model, linear.data, "--proofs", "out", status=2)
    assert counts(check("out")) == (0, 0, 0, 1)
    assert "new folder" in cli("verify", linear.model, "sat.vnnlib", "--proofs", ".", status=2).err
    assert "answer to a query" in cli(*linear.command, "--eps", 0.01, "--out", "out", status=2).err


@pytest.mark.parametrize(("relation", "x", "holds"), [(">=", 0.0, True), (">", 0.0, False), (">=", -1e-320, False)])
def test_a_counterexample_meets_the_ends_of_its_range(cli, check, save_mlp, relation, x, holds):
    model = save_mlp(Path("same.onnx"), [([[1.0]], [0.0])], (1,))
    declared = "(declare-const X_0 Real)(declare-const Y_0 Real)"
    Path("q.vnnlib").write_text(f"{declared}(assert ({relation} X_0 0))(assert (<= X_0 1))(assert (<= Y_0 0.5))")
    assert cli("verify", model, "q.vnnlib", "--proofs", "out", "--workers", 1).out.startswith("sat")
    check("out")
    answer = Path("out/answer.json")
    answer.write_text(json.dumps(json.loads(answer.read_text()) | {"x": [x]}))
    assert ("none of the query's boxes" in check("out", status=0 if holds else 3)) != holds


@pytest.mark.parametrize("name", ["answers/safe", "answers/unsafe", "results/net-6418c106"])
def test_proofs_of_format_1_hold_under_their_own_rule(check, name):
    output = check(ROOT / "tests/released/format2" / name)
    assert ("merges layers" in output) == name.startswith("results")
    assert ("blind to rounding" in output) == ("smoothing" in output)


def swapped_for(name, make):
    def damage(folder):
        (folder / name).unlink()
        make(folder / name)

    return damage


def huge(path):
    with path.open("wb") as file:
        file.truncate(2**33)


DAMAGE = {
    "no result folder": lambda folder: (folder / "summary.json").unlink(),
    "JSONDecodeError": lambda folder: (folder / "summary.json").write_text("{"),
    "RecursionError": lambda folder: (folder / "summary.json").write_text("[" * 10**6),
    "upgrade": lambda folder: edit_summary(folder, lambda summary: summary["proofs"].update(format=99)),
    "no word": lambda folder: edit_summary(folder, lambda s: s["methods"].update({"../x": s["methods"]["exact"]})),
    "../outside is missing": lambda folder: edit_summary(
        folder, lambda s: s["proofs"]["files"].update({"../outside": ""})
    ),
    "no plain file": swapped_for("exact.jsonl", os.mkfifo),
    "larger than": swapped_for("exact.jsonl", huge),
    "damaged": swapped_for("proofs/x.npy", lambda path: np.save(path, np.array([print], dtype=object))),
    "no rearrangement": swapped_for("proofs/layout.npy", lambda path: np.save(path, np.zeros((3, 2, 2), dtype=int))),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_folder_that_cannot_be_read_gets_one_line(cli, linear, cause):
    cli(*linear.command, "--eps", 0.03, "--samples", 2, "--proofs", "--out", "out")
    Path("outside").touch()
    DAMAGE[cause](Path("out"))
    assert cause in cli("check", "out", status=2).err


def test_a_released_folder_has_no_evidence(check):
    folder = next((ROOT / "tests/released/format1").rglob("summary.json")).parent
    output = check(folder, status=3)
    assert counts(output)[:2] == (0, 0) and "fails" not in output


@pytest.mark.parametrize("edit", [{"threshold": -100.0}, {"reading": "scores"}, {"output": "other"}])
def test_a_claim_of_smoothing_names_the_function_that_voted(cli, check, linear, save_mlp, edit):
    model = save_mlp("lone.onnx", [([linear.w], [linear.b])], (3, 2, 2))
    options = ["--threshold", 0.1, "--sigma", 0.05, "--n", 200, "--samples", 4, "--proofs", "--out", "out"]
    cli("certify", model, "--data", linear.data, *options)
    check("out", "--model", model, "--redraw")
    edit_summary(Path("out"), lambda summary: summary["methods"]["smoothing"]["function"].update(edit))
    for words in (["--model", model], ["--redraw"]):
        assert "another output or threshold" in " ".join(check("out", *words, status=3).split())


def test_the_claim_says_how_the_samples_were_made_and_how_the_network_voted(cli, check, linear):
    np.savez("large.npz", x=linear.x.repeat(3, 2).repeat(3, 3), y=linear.y.astype(int))
    options = ["--resize", 2, "--sigma", 0.05, "--n", 200, "--samples", 4, "--proofs", "--out", "out"]
    cli("certify", linear.model, "--data", "large.npz", *options)
    words = " ".join(check("out").split())
    assert "resized to 2 × 2" in words and "votes in full precision" in words


def test_a_refused_verify_keeps_a_table_of_answers_and_a_list_of_words(cli, linear):
    Path("spec.vnnlib").write_text(vnnlib.robustness_query(torch.tensor(linear.x[1]), int(linear.y[1]), 1e-4, 2))
    Path("instances.csv").write_text(f"{linear.model},spec.vnnlib\n")
    for _ in range(2):
        table = cli("verify", "instances.csv", "--out", "answers.csv").out
    cli("verify", "instances.csv", "--out", "answers.csv", "--timeot", 5, status=2)
    assert Path("answers.csv").read_text() == table and "unsat" in table

    Path("labels.txt").write_text("unknown\ncat\ndog\n")
    cli("verify", linear.model, "spec.vnnlib", "--out", "labels.txt", status=2)
    assert Path("labels.txt").read_text() == "unknown\ncat\ndog\n"


@pytest.mark.parametrize("threat", [{"brightness": (-0.4, 0.4)}, {"rotate": (-40, 40)}])
def test_a_changed_image_is_not_rounded_for_a_float64_model(check, threat):
    x = torch.rand(1, 1, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 0.8 + 0.1
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 2)).double().requires_grad_(False)
    model[1].weight.zero_()[0, 0] = 1
    model[1].bias.copy_(torch.tensor([1e-3 - x[0, 0, 0, 0], 0]))
    (record,) = certlight.Verifier(**threat)(model, x, [0], proofs="out")
    assert record.verdict == "falsified" and model(torch.from_numpy(record.counterexample)[None].double()).argmax() == 1
    assert counts(check("out")) == (1, 0, 0, 0)


@pytest.mark.parametrize("order", ["channels_first", "channels_last"])
def test_a_flat_input_does_not_say_where_the_colours_are(cli, linear, save_mlp, rows, order):
    w = linear.w if order == "channels_first" else linear.w.reshape(3, 2, 2).transpose(1, 2, 0).ravel()
    command = ["certify", save_mlp("flat.onnx", [([w, 0 * w], [linear.b, 0])], (12,)), "--data", linear.data]
    assert "--layout" in cli(*command, "--eps", 0.01, status=2).err
    cli(*command, "--eps", 0.01, "--layout", order, "--out", "out")
    assert [row["verdict"] == "misclassified" for row in rows("out/exact.jsonl")] == linear.wrong.tolist()
