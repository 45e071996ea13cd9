"""Reports on many runs: their names, their groups, and comparisons."""

import csv
import json
import re
import shutil
import subprocess
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from certlight.train.report.comparisons import mcnemar
from certlight.train.report.naming import Origin, name_all
from certlight.train.report.tables import Table


def table(name):
    return list(csv.DictReader(Path(f"report/{name}.csv").read_text(encoding="utf-8-sig").splitlines()))


def config(l1=1e-5, eps=0.1, seed=0, objective="PGD", **others):
    terms = [{"class_path": "certlight.L1", "init_args": {"weight": l1}}] if l1 else None
    model = {"objective": {"class_path": f"certlight.{objective}", "init_args": {"eps": eps, **others}}}
    return {"seed_everything": seed, "model": model | {"regularizers": terms}, "trainer": {"devices": seed + 1}}


def table_config(seed):
    network = {"class_path": "certlight.MLP", "init_args": {"mean": [seed / 3]}}
    return {"model": {"network": network}, "data": {"class_path": "certlight.TableData", "init_args": {"seed": seed}}}


def certified(number, of=10):
    return [["certified"] * number + ["falsified"] * (of - number)]


@pytest.mark.parametrize(
    ("configs", "titles"),
    [
        ([config()], ["a"]),
        ([config(), config(seed=1)], ["a, seed 0", "a, seed 1"]),
        ([config(), config(eps=2 / 255)], ["objective.eps=0.1", "objective.eps=2/255"]),
        ([config(1.0000001), config(1.0000002)], ["L1.weight=1.0000001", "L1.weight=1.0000002"]),
        ([config(), config(None)], ["L1=on, L1.weight=1e-05", "L1=off, L1.weight=off"]),
        ([config(), config(newer=False, other=None)], ["a", "a"]),
        ([config(), config(None, 0.3, objective="IBP", warmup=1)], ["a", "b"]),
        ([config(), {}], ["a", "b"]),
        ([table_config(0), table_config(1)], ["a, seed 0", "a, seed 0 (data 1)"]),
    ],
)
def test_runs_are_named_by_what_differs(configs, titles):
    origins = [Origin.of(name, name, each) for name, each in zip("ab", configs, strict=False)]
    name_all(origins)
    assert [origin.title for origin in origins] == titles


def test_groups_have_the_mean_and_spread_of_their_seeds(cli, write_run, drawn):
    counts = {}
    for number, (l1, eps, seed) in enumerate(product((1e-5, 1e-4), (0.1, 0.2), (0, 1, 2))):
        counts.setdefault((f"{l1:g}", str(eps)), []).append(hits := number**2 % 11)
        write_run(Path(f"runs/sweep/version_{number}"), certified(hits), **config(l1, eps, seed))
    out = cli("report", "runs", "--out", "report").out
    rows = table("groups")
    assert len(rows) == 4 and "version_" not in out
    latex, page = (Path("report", name).read_text(encoding="utf-8") for name in ("groups.tex", "report.html"))
    for row in rows:
        shares, column = (
            np.array(counts[row["L1.weight"], row["objective.eps"]]) / 10,
            "exact, validation: certified at ℓ∞ 0.1",
        )
        assert (row["seeds"], row["runs"]) == ("0 1 2", "3")
        assert [float(row[f"{column} {kind}"]) for kind in ("mean", "std")] == pytest.approx(
            [shares.mean(), shares.std(ddof=1)]
        )
        cell = f"{100 * shares.mean():.2f} ± {100 * shares.std(ddof=1):.2f}"
        assert cell in out and cell.replace("±", "$\\pm$") in latex and page.index(cell) < page.index("<img")
    assert len(drawn["groups"].panels[0].get_yticks()) == 4


def test_an_unfinished_run_is_not_averaged_with_the_finished(cli, write_run, drawn):
    planned = {"trainer": {"max_epochs": 2}}
    write_run(Path("runs/a"), certified(8) * 2, **config() | planned)
    write_run(Path("runs/b"), certified(2), **config(seed=1) | planned)
    out = cli("report", "runs").out
    assert re.search(r" complete +1 +100.00 +80.00", out) and re.search(r"incomplete +1 +100.00 +20.00", out)


def test_of_many_groups_the_best_are_named(cli, write_run, drawn):
    for number in range(25):
        write_run(Path(f"runs/version_{number}"), certified(number, of=25), **config(l1=number + 1))
    cli("report", "runs")
    labels = {text.get_text().strip() for text in drawn["training"].figure.legends[0].get_texts()}
    assert labels == {"20 others", *(f"L1.weight={weight}" for weight in range(21, 26))}


@pytest.mark.parametrize("counts", [(0, 0), (0, 7), (3, 3), (12, 5), (400, 460)])
def test_the_paired_test_is_the_exact_binomial_one(counts):
    assert mcnemar(*counts) == pytest.approx(binomtest(counts[0], sum(counts)).pvalue if any(counts) else 1)


def test_two_results_are_compared_on_the_same_samples_and_by_class(cli, linear, save_mlp, drawn):
    shifted = save_mlp("shifted.onnx", [([linear.w, 0 * linear.w], [linear.b + 0.2, 0])], (3, 2, 2))
    cli("certify", linear.model, shifted, "--data", linear.data, "--eps", 0.02)
    cli(*linear.command, "--eps", 0.02, "--samples", 20, "--out", "results/other_samples")
    assert "Paired comparisons" in cli("report", "results", "--out", "report").out
    lead = linear.x.reshape(40, -1) @ linear.w + linear.b
    a, b = ((1 - 2 * linear.y) * (lead + shift) > 0.02 * np.abs(linear.w).sum() for shift in (0, 0.2))
    (pair,) = table("pairs")
    assert (pair["a"], pair["b"]) == ("linear, exact", "shifted, exact")
    assert [int(pair["only_a"]), int(pair["only_b"])] == [(a & ~b).sum(), (b & ~a).sum()] and (a != b).any()
    found = {row["class"]: float(row["certified"]) for row in table("classes") if row["name"].startswith("shifted")}
    assert found == {str(label): b[linear.y == label].mean() for label in (0, 1)}


def test_results_under_other_conditions_get_rows_of_their_own(cli, linear, drawn):
    cli(*linear.command, "--eps", 0.02)
    cli(*linear.command, "--eps", 0.02, "--arithmetic", "real")
    cli(*linear.command, "--eps", 0.03)
    cli("report", "results", "--out", "report")
    answer = Path("report/report.md").read_text(encoding="utf-8").split("\n## ")[1]
    at = [f"{100 * (linear.linf[~linear.wrong] > eps).sum() / 40:.2f}" for eps in (0.02, 0.03)]
    assert (
        f"| float32 | 1 | 90.00 | {at[0]} | {at[1]} | 0.00 |" in answer
        and f"| real | 1 | 90.00 | {at[0]} |  |" in answer
    )


def test_results_on_other_samples_are_never_merged(cli, linear, drawn):
    for name, rows in (("a", slice(20)), ("b", slice(20, 40))):
        Path(name).mkdir()
        np.savez(f"{name}/test.npz", x=linear.x[rows], y=linear.y[rows])
        cli(
            "certify",
            linear.model,
            "--data",
            f"{name}/test.npz",
            "--eps",
            0.03,
            "--out",
            f"files/{name}/linear-0000000{name}",
        )
        cli(
            *linear.command,
            "--indices",
            f"{rows.start or 0}:{rows.stop}",
            "--eps",
            0.03,
            "--out",
            f"shards/linear-0000000{name}",
        )
    shares = [f" {5 * half.sum():.2f} " for half in np.split((linear.linf > 0.03) & ~linear.wrong, 2)]
    for folder, column in (("files", "data"), ("shards", "sample hash")):
        header, _, first, second = cli("report", folder).out.splitlines()[1:5]
        assert f" {column} " in header and shares[0] in first and shares[1] in second


def test_a_repeated_seed_counts_once(cli, write_run, drawn):
    for name, seed, hits in (("a", 0, 2), ("b", 0, 2), ("c", 1, 8)):
        write_run(Path("runs", name), certified(hits), **config(seed=seed))
    assert re.search(r" 2 +100.00 ± 0.00 +50.00 ± 42.43", cli("report", "runs").out)


def test_without_labels_there_is_no_clean_accuracy(cli, linear, drawn):
    np.savez("bare.npz", x=linear.x)
    cli("certify", linear.model, "--data", "bare.npz", "--eps", 0.03)
    out = cli("report", "results", "--out", "report").out
    assert "no labels" in out and "100.00" not in out and not table("accuracy")[0]["clean"]


def test_curves_are_compared_at_the_same_radii(cli, linear, drawn):
    for sigma in (0.02, 0.03):
        cli(*linear.command, "--sigma", sigma, "--n", 200)
    cli("report", "results", "--out", "report")
    (row,) = table("groups")
    assert all(row[f"smoothing, test, sigma={sigma}: certified at ℓ2 0.02 mean"] for sigma in (0.02, 0.03))
    assert all(pair["a"] != pair["b"] for pair in table("pairs"))


def test_a_report_takes_the_place_of_the_one_before(cli, write_run, drawn):
    for name, l1 in (("a", 1), ("b", 2)):
        write_run(Path("runs", name), certified(l1), **config(l1))
    cli("report", "runs", "--out", "report")
    Path("report/groups_2.pdf").write_text("the user's own")
    cli("report", "runs/a", "--out", "report")
    assert [path.name for path in Path("report").glob("groups*.pdf")] == ["groups_2.pdf"]


def test_a_result_of_a_damaged_run_is_refused_in_one_line(cli, linear):
    cli(*linear.command, "--eps", 0.02, "--out", "out")
    summary = json.loads(Path("out/summary.json").read_text())
    Path("out/summary.json").write_text(json.dumps(summary | {"model": summary["model"] | {"run": "text"}}))
    assert "damaged" in cli("report", "out", status=2).err


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and Poppler")
def test_latex_typesets_names_as_they_are(tmp_path):
    names = [r"\input{/x} 50% & #1 $a$", "[2pt]", "*b", "a--b <|>"]
    body = Table("t", "two\nlines", "ℓ∞ ε", ("name", "ℓ2 ± σ"), 1, [(name, 1) for name in names]).latex(titled=True)
    start = "\\documentclass{article}\\usepackage{booktabs}\\begin{document}\n"
    (tmp_path / "t.tex").write_text(start + body + "\\end{document}", encoding="utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, check=True, capture_output=True)
    text = subprocess.run(["pdftotext", "t.pdf", "-"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert all(name in text for name in names)
