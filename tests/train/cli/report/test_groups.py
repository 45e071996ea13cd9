"""Reports on many runs: their names, their groups, and comparisons."""

import json
import re
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest, t

from certlight.train.report.comparisons import mcnemar
from certlight.train.report.sources import read_sources


def config(l1=1e-5, eps=0.1, seed=0, objective="PGD", **others):
    terms = [{"class_path": "certlight.L1", "init_args": {"weight": l1}}] if l1 else None
    model = {"objective": {"class_path": f"certlight.{objective}", "init_args": {"eps": eps, **others}}}
    return {"seed_everything": seed, "model": model | {"regularizers": terms}, "trainer": {"devices": seed + 1}}


def table_config(seed):
    network = {"class_path": "certlight.MLP", "init_args": {"mean": [seed / 3], "target_std": [seed + 1]}}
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
        ([config(), config(None)], ["L1=on, L1.weight=1e-05", "L1=off"]),
        ([config(objective="IBP", ramp=[0, 2]), config()], ["objective=IBP, objective.ramp=[0, 2]", "objective=PGD"]),
        ([config(cap=2), config(cap=None)], ["objective.cap=2", "objective.cap=off"]),
        ([config(), config(newer=False, other=None)], ["a", "a"]),
        ([config(), config(None, 0.3, objective="IBP", warmup=1)], ["a", "b"]),
        ([config(), {}], ["a", "b"]),
        ([table_config(0), table_config(1)], ["a, seed 0", "a, seed 0 (data 1)"]),
    ],
)
def test_runs_are_named_by_what_differs(tmp_path, write_run, configs, titles):
    for name, each in zip("ab", configs, strict=False):
        write_run(tmp_path / name, certified(1), **each)
    assert [run.origin.title for run in read_sources([tmp_path]).runs] == titles


def test_groups_have_the_mean_and_spread_of_their_seeds(cli, write_run, drawn, table, text):
    counts = {}
    for number, (l1, eps, seed) in enumerate(product((1e-5, 1e-4), (0.1, 0.2), (0, 1, 2))):
        counts.setdefault((f"{l1:g}", str(eps)), []).append(hits := number**2 % 11)
        write_run(Path(f"runs/sweep/version_{number}"), certified(hits), **config(l1, eps, seed))
    out = cli("report", "runs", "--out", "report").out
    rows = table("groups")
    assert len(rows) == 4 and "version_" not in out
    latex, page = text("groups.tex"), text("report.html")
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
    assert len(drawn("groups").panels[0].get_yticks()) == 4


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
    labels = {text.get_text().strip() for text in drawn("training").figure.legends[0].get_texts()}
    assert labels == {"20 others", *(f"L1.weight={weight}" for weight in range(21, 26))}


@pytest.mark.parametrize("counts", [(0, 0), (0, 7), (3, 3), (12, 5), (400, 460)])
def test_the_paired_test_is_the_exact_binomial_one(counts):
    assert mcnemar(*counts) == pytest.approx(binomtest(counts[0], sum(counts)).pvalue if any(counts) else 1)


def test_two_results_are_compared_on_the_same_samples_and_by_class(cli, linear, save_mlp, drawn, table):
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


def test_results_under_other_conditions_get_rows_of_their_own(cli, linear, drawn, text):
    cli(*linear.command, "--eps", 0.02)
    cli(*linear.command, "--eps", 0.02, "--arithmetic", "real")
    cli(*linear.command, "--eps", 0.03)
    cli("report", "results", "--out", "report")
    answer = text("report.md").split("\n### ")[1]
    at = [f"{100 * (linear.linf[~linear.wrong] > eps).sum() / 40:.2f}" for eps in (0.02, 0.03)]
    assert f"| float32 | 1 | 90.00 | {at[0]} | {at[0]} | {at[1]} | {at[1]} | 0.00 |" in answer
    assert f"| real | 1 | 90.00 | {at[0]} | {at[0]} |  |  | 0.00 |" in answer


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


@pytest.mark.parametrize("paths", [["runs"], ["runs/version_10", "runs/version_11", "runs/version_9"]])
def test_of_a_repeated_seed_only_the_newest_run_counts(cli, write_run, drawn, paths, table):
    for version, seed, hits in ((9, 0, 5), (10, 0, 2), (11, 1, 8)):
        write_run(f"runs/version_{version}", certified(hits), **config(seed=seed))
    out = cli("report", *paths, "--out", "report").out
    assert re.search(r" 2 +100.00 ± 0.00 +50.00 ± 42.43", out) and "same seed: runs/version_9." in out
    assert drawn("training").lines("exact: certified at ℓ∞ 0.1") == {"runs": [0.5]}
    assert len(table("pairs")) == 3  # with no other group, its runs are compared with each other


def test_without_labels_there_is_no_clean_accuracy(cli, linear, drawn, table, text):
    np.savez("bare.npz", x=linear.x)
    cli("certify", linear.model, "--data", "bare.npz", "--eps", 0.03, "--sigma", 0.1, "--n", 50)
    out = cli("report", "results", "--out", "report").out
    assert "no labels" in out and not any(row["clean"] for row in table("accuracy"))
    assert not re.search(r"correct|\| clean \|", text("report.md"))


def test_curves_are_compared_at_the_same_radii(cli, linear, drawn, table):
    for sigma in (0.02, 0.03):
        cli(*linear.command, "--sigma", sigma, "--n", 200)
    cli("report", "results", "--out", "report")
    (row,) = table("groups")
    assert all(row[f"smoothing, test, sigma={sigma}: certified at ℓ2 0.02 mean"] for sigma in (0.02, 0.03))
    assert all(pair["a"] != pair["b"] for pair in table("pairs"))


def test_the_best_of_a_column_is_bold_and_upper_adds_the_unknown(cli, write_run, drawn, text):
    write_run("runs/a", [["certified", "unknown", "unknown", "falsified"]], **config(1))
    write_run("runs/b", [["certified", "certified", "falsified", "falsified"]], **config(2))
    write_run("runs/c", [["certified"] * 4], **config(3) | {"trainer": {"max_epochs": 2}})
    cli("report", "runs", "--out", "report")
    assert "| runs | clean | certified at ℓ∞ 0.1 | upper at ℓ∞ 0.1 | unknown |" in text("report.md")
    assert "| 100.00 | 25.00 | **75.00** | 50.00 |" in text("report.md")
    assert "| 100.00 | **50.00** | 50.00 | 0.00 |" in text("report.md")
    assert re.findall("<b>(.*?)</b>", text("report.html")) == ["75.00", "50.00"]  # not the unfinished run's
    assert re.findall(r"textbf{(.*?)}", text("groups.tex")) == ["75.00", "50.00"]


@pytest.mark.parametrize("seeds", [(0, 1, 2), (3, 4, 5)])
def test_groups_are_compared_over_all_their_seeds(cli, write_run, drawn, seeds, table):
    hits = {1: np.array([9, 6, 7]), 2: np.array([4, 4, 3]), 3: np.array([8, 5, 6])}
    for weight, counts in hits.items():
        for seed, count in zip(seeds if weight == 2 else range(3), counts, strict=True):
            write_run(f"runs/{weight}_{seed}", certified(count), **config(weight, seed=seed))
    cli("report", "runs", "--out", "report")
    first, constant, last = table("differences")
    assert [(row["a"][10], row["b"][10]) for row in (first, constant, last)] == [("1", "2"), ("1", "3"), ("2", "3")]
    assert constant["p_value"] == ""  # every seed differs by one sample
    pairs = [row for row in table("pairs") if row["a"][10] + row["b"][10] == "12"]
    if seeds[0] == 0:
        assert [int(row["only_a"]) for row in pairs] == [5, 2, 4]
        variance, freedom = np.var(hits[1] - hits[2], ddof=1) / 3, 2
    else:
        assert len(pairs) == 9
        parts = np.var([hits[1], hits[2]], axis=1, ddof=1) / 3
        variance, freedom = parts.sum(), 2 * parts.sum() ** 2 / (parts**2).sum()
    lead = np.mean(hits[1] - hits[2])
    assert float(first["p_value"]) == pytest.approx(2 * t.sf(lead / variance**0.5, freedom))
    assert float(first["low_95"]) == pytest.approx((lead - t.ppf(0.975, freedom) * variance**0.5) / 10)


@pytest.mark.parametrize("root", ["runs", "/moved/away/runs"])
def test_fine_tuned_runs_group_if_their_parents_differ_only_in_seed(cli, write_run, drawn, root, table):
    for version, (l1, seed) in enumerate(product((1, 2), (0, 1))):
        write_run(f"runs/first/version_{version}", certified(1), **config(l1, seed=seed))
        parent = f"{root}/first/version_{version}/checkpoints/last.ckpt"
        write_run(f"runs/tuned/version_{version}", certified(version), **config(), init_from=parent)
    cli("report", "runs/tuned", "--out", "report")
    column = "exact, validation: certified at ℓ∞ 0.1 mean"
    found = {row["group"]: (row["runs"], float(row[column])) for row in table("groups")}
    assert found == {"init_from.L1.weight=1": ("2", 0.05), "init_from.L1.weight=2": ("2", 0.25)}


def test_runs_from_files_of_unknown_origin_group_only_when_told_to(cli, write_run, drawn, table):
    for name in "ab":
        write_run(f"runs/{name}", certified(1), **config(), init_from=f"{name}.pt")
    assert "--average_over init_from" in cli("report", "runs", "--out", "report").out
    assert [row["runs"] for row in table("groups")] == ["1", "1"]
    cli("report", "runs", "--out", "report", "--average_over", "init_from")
    assert [row["runs"] for row in table("groups")] == ["2"]
    assert "they differ in init_from" in cli("report", "runs", "--average_over", "lr", status=2).err


@pytest.mark.parametrize(
    ("part", "key", "values"),
    [
        ("function", "output", ["main", "side"]),
        ("function", "threshold", [0.5, 0.7]),
        ("settings", "arithmetic", ["float32", "tf32"]),
        ("settings", "eps_scale", [[1] * 12, [1] * 11 + [2]]),
    ],
)
def test_seeds_whose_claims_differ_are_neither_averaged_nor_ranked(
    cli, certified_folder, drawn, text, part, key, values
):
    for seed, value in enumerate(values):
        path = Path(shutil.copytree(certified_folder, f"results/{seed}"), "summary.json")
        summary = json.loads(path.read_text())
        summary["model"] |= {"sha256": str(seed), "run": {"name": "run", "settings": config(seed=seed)}}
        summary["methods"]["ibp"]["function"] = {"reading": "threshold", "threshold": 0}
        summary["methods"]["ibp"][part][key] = value
        path.write_text(json.dumps(summary))
    rows = Path("results/1/ibp.jsonl")
    rows.write_text(rows.read_text().replace('"radius": 0.02', '"radius": null', 1))
    out = cli("report", "results", "--out", "report").out
    header, _, *lines = out.splitlines()[1:5]
    assert key in header and "±" not in "".join(lines) and "**" not in text("report.md")
    assert out.count(f"For run, {key}=") == 2


def test_a_tables_claim_names_its_columns(cli, save_mlp, drawn, text):
    model = save_mlp("net.onnx", [(np.eye(2, 3), [0, 0])], (3,))
    Path("rows.csv").write_text("income,debt,age,y\n900,100,30,0\n")
    scale = ["--eps_scale", "income=437", "debt=211", "age=0"]
    cli("certify", model, "--data", "rows.csv", "--label", "y", "--method", "ibp", "--eps", 1, *scale)
    for said in (cli("report", "results", "--out", "report").out, text("report.md"), text("report.html")):
        assert all(words in said for words in ("income ±437", "debt ±211", "age fixed"))


def test_training_curves_under_different_claims_are_not_averaged(cli, write_run, drawn):
    for seed, arithmetic in enumerate(("float32", "tf32")):
        write_run(f"runs/version_{seed}", certified(seed + 1), **config(seed=seed))
        entry = {"settings": {"eps": 0.1, "arithmetic": arithmetic}, "radii": [0.1]}
        Path(f"runs/version_{seed}/certificates/exact.json").write_text(json.dumps(entry))
    cli("report", "runs")
    assert drawn("training").lines("exact: certified at ℓ∞ 0.1") == {"runs, seed 0": [0.1], "runs, seed 1": [0.2]}
