import csv
import os
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest

from certlight.train.report import figures
from certlight.train.report.sources import read_sources

NASTY = "=1+1<img src=x onerror=alert(1)>$\\frac{$|_a"
LOG = "idx\tlabel\tpredict\tradius\tcorrect\ttime\n" + "".join(
    f"{row}\t0:00:01.5\n" for row in ("0\t1\t1\t0.9\t1", "1\t1\t1\t0.3\t1", "2\t1\t0\t2.0\t0", "3\t1\t-1\t0.0\t0")
)


class Page(HTMLParser):
    def __init__(self, path="report/report.html"):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def table(name):
    return list(csv.DictReader(Path(f"report/{name}.csv").read_text(encoding="utf-8-sig").splitlines()))


def latex():
    return Path("report/groups.tex").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def small_pictures(monkeypatch):
    monkeypatch.setattr(figures, "DPI", 30)


def test_the_page_stands_alone_and_its_tables_follow_the_true_distances(cli, linear):
    cli(*linear.command, "--eps", 0.01, 0.05, "--sigma", 0.1, "--n", 500, "--out", "out")
    out = cli("report", "out", "--out", "report").out
    assert out.startswith("exact: the network on 40 test samples of data.npz\n") and "ℓ∞, ε = 0.01, 0.05;" in out
    assert "the smoothed classifier, ℓ2, gaussian noise, σ = 0.1, n = 500, α = 0.001, largest radius" in out
    exact = [row for row in table("accuracy") if row["method"] == "exact"]
    assert [row["radius"] for row in exact] == ["0.01", "0.05"]
    for row in exact:
        hits = int((linear.linf[~linear.wrong] > float(row["radius"])).sum())
        assert float(row["certified"]) == float(row["upper"]) == hits / 40 and row["clean"] == "0.9"
        assert [float(row["low_95"]), float(row["high_95"])] == pytest.approx(binomtest(hits, 40).proportion_ci())
        assert f"| {hits / 40:.2%} |" in Path("report/report.md").read_text(encoding="utf-8")
    assert sum(int(row["samples"]) for row in table("stages")) == 40
    pictures = sorted(Path("report").glob("*.png"))
    assert [path.stem for path in pictures] == ["classes", "counterexamples_1", "eps", "radius", "stages"]
    for path in pictures:
        assert path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    assert all(np.asarray(Image.open(path)).std() > 0 for path in pictures)
    links = [value for _, attributes in Page().tags for key, value in attributes.items() if key in ("src", "href")]
    assert len(links) == 5 and all(link.startswith("data:image/png") for link in links)


def test_each_threat_gets_its_own_panel_and_row(cli, linear, drawn):
    cli(*linear.command, "--eps", 0.02, "--out", "all/box")
    cli(*linear.command, "--method", "lipschitz", "--out", "all/box")
    cli(*linear.command, "--brightness", -0.05, 0.05, "--out", "all/light")
    cli("report", "all", "--out", "report")
    threats = {(row["name"], row["method"]): row["threat"] for row in table("accuracy")}
    assert list(threats.values()) == ["ℓ∞", "ℓ2", "brightness and contrast"]
    panels = {axes.get_xlabel(): [line.get_label().strip() for line in axes.lines] for axes in drawn["eps"].panels}
    assert panels == {"ℓ∞ ε": ["box, exact"], "ℓ2 ε": ["box, lipschitz"]}
    robust = np.abs(linear.linf * np.abs(linear.w).sum() / linear.w.sum()) > 0.05
    assert drawn["lighting"].panels[0].patches[0].get_width() == pytest.approx(100 * (robust & ~linear.wrong).mean())
    assert "brightness b from -0.05 to 0.05" in drawn["lighting"].caption


def test_runs_are_compared_epoch_by_epoch_with_the_band_of_unknowns(cli, drawn, write_run):
    write_run(Path("runs/a/version_0"), [["unknown", "falsified"], ["certified", "unknown"]], trainer={"max_epochs": 2})
    write_run(Path("runs/b/version_0"), [["certified", "certified"]], trainer={"max_epochs": 5})
    cli("report", "runs", "--out", "report")
    epochs = {(row["name"][0], row["metric"], int(row["epoch"])): float(row["value"]) for row in table("epochs")}
    for metric, values in {"certified_acc": [0, 0.5], "upper_acc": [0.5, 1], "acc": [0.8, 0.9]}.items():
        assert [epochs["a", metric, epoch] for epoch in (0, 1)] == values
    assert epochs["a", "unstable_relus", 0] == 0.5 and epochs["a", "solver_seconds", 0] == 1
    assert drawn["training"].lines("exact: certified at ℓ∞ 0.1") == {"a/version_0": [0, 0.5], "b/version_0": [1]}
    assert len(drawn["costs"].panels) == 3
    assert [row["status"] for row in table("runs")] == ["complete", "incomplete: 1 of 5 epochs"]
    cli("report", "runs/a", "--out", "report")
    (panel,) = drawn["training"].panels
    assert {(0, 0.5), (1, 1)} < set(map(tuple, panel.collections[0].get_paths()[0].vertices))
    # The whole split's 80% would lie under the band.
    assert drawn["training"].lines("The network itself")["correct, on the same samples"] == [1, 1]


def test_no_panel_is_empty(cli, drawn, write_run):
    write_run(Path("run"), [["certified"]], sparsity=0)  # nor is any ReLU unstable
    cli("report", "run")
    assert [panel.get_title() for panel in drawn["costs"].panels] == ["Seconds of search"]
    assert all(panel.has_data() for figure in drawn.values() for panel in figure.panels)


def test_an_incomplete_result_is_marked_and_claims_no_more_than_it_has(cli, linear, drawn):
    cli(*linear.command, "--eps", 0.001, "--out", "out")
    lines = Path("out/exact.jsonl").read_text().splitlines(keepends=True)
    Path("out/exact.jsonl").write_text("".join(lines[:10]) + lines[10][:20])
    assert "incomplete: 10 of 40" in cli("report", "out", "--out", "report").out
    (row,) = table("accuracy")
    certified = sum('"certified"' in line for line in lines[:10])
    assert float(row["certified"]) == certified / 40 and float(row["upper"]) == (certified + 30) / 40
    assert not row["low_95"] and ("p", {"class": "incomplete"}) in Page().tags
    assert "incomplete: 10 of 40" in drawn["eps"].caption
    Path("out/exact.jsonl").unlink()
    assert "incomplete: 0 of 40" in cli("report", "out", "--out", "report").out


def test_a_log_of_cohen_et_al_counts_only_correct_rows(cli, drawn):
    Path("sigma_0.50").write_text(LOG)
    out = " ".join(cli("report", "sigma_0.50", "--out", "report").out.split())
    assert "the log does not record σ" in out and "abstained 25.00%" in out and "mean radius 0.3" in out
    assert "ℓ2 0.5 25.00% 0.63% to 80.59%" in out
    found = {float(row["radius"]): row for row in table("accuracy")}
    assert [float(found[radius]["certified"]) for radius in (0, 0.25, 0.5, 1)] == [0.5, 0.5, 0.25, 0]
    assert float(found[0]["mean_radius"]) == pytest.approx(0.3) and found[0]["abstained"] == "0.25"
    radii, shares = drawn["radius"].panels[0].lines[0].get_data()
    assert (shares == ((radii <= 0.3) * 1 + (radii <= 0.9)) / 4).all()


def test_our_own_log_reports_as_its_folder_does(cli, linear, drawn):
    cli(*linear.command, "--sigma", 0.1, "--n", 500, "--out", "out")
    folder, log = read_sources([Path("out"), Path("out/smoothing.tsv")]).results
    for ours, logged in zip(folder.records, log.records, strict=True):
        assert ours.verdict == logged.verdict and 0 <= (ours.radius or 0) - (logged.radius or 0) < 1e-6


@pytest.mark.skipif("CERTLIGHT_DATA" not in os.environ, reason="needs the reference data")
def test_the_published_log_gives_its_known_figures(cli, drawn):
    cli("report", Path(os.environ["CERTLIGHT_DATA"], "smoothing_logs"), "--out", "report")
    found = {float(row["radius"]): row for row in table("accuracy")}
    assert [float(found[radius]["certified"]) for radius in (0.5, 1, 1.5)] == [0.9689, 0.8987, 0.678]
    assert float(found[0]["mean_radius"]) == pytest.approx(1.559, abs=5e-4)


def test_names_stay_text(cli, linear):
    names = (NASTY, "[bold]猫")
    for index, (x, y) in enumerate(zip(linear.x, linear.y, strict=True)):
        Path("images", names[int(y)]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(255 * x.transpose(1, 2, 0))).save(Path("images", names[int(y)], f"{index}.png"))
    cli("certify", linear.model, "--data", "images", "--eps", 0.3, "--samples", 4, "--out", NASTY)
    assert NASTY in cli("report", NASTY, "--out", "report").out
    page = Page()
    assert NASTY in page.text and not any("onerror" in attributes for _, attributes in page.tags)
    assert any(f"taken for {NASTY}" in attributes.get("alt", "") for _, attributes in page.tags)
    assert {row["name"] for row in table("accuracy")} == {"'" + NASTY}
    assert "=1+1\\textless{}img src=x onerror=alert(1)\\textgreater{}\\$\\textbackslash{}frac\\{\\$" in latex()
    assert "\\<img" in Path("report/report.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("path", "content", "cause"),
    [
        ("nowhere", None, "does not exist"),
        ("folder/notes.txt", "", "holds no run"),
        ("log.tsv", LOG.replace("\t", ","), "between tabs"),
        ("log.tsv", LOG.partition("\n")[0], "no rows"),
        ("folder/summary.json", "[1", "damaged"),
        ("folder/summary.json", '{"format": 1, "model": {}, "data": {}, "methods": {}}', "damaged"),
        ("folder/metrics.csv", "epoch,val/acc\nx,y\n", "damaged"),
    ],
)
def test_bad_input_gets_one_line_and_no_report(cli, path, content, cause):
    if content is not None:
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(content)
    assert cause in cli("report", Path(path).parts[0], status=2).err
    assert not Path("results").exists()
