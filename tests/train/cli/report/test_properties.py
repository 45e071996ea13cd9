"""What the report shows of `PropertyCertification`."""

import base64
import html
import json
import re
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from matplotlib.colors import to_hex
from pytorch_lightning.loggers import CSVLogger

from certlight import Ball, Box, PropertyCertification, Unaffected
from certlight.train.report import figures
from certlight.train.report.page import Report
from certlight.train.report.sources import read_sources


class Falling(pl.LightningModule):
    """f(x) is x₀ − 0.25 after the first epoch, and x₀ − 0.5 after the second."""

    def __init__(self):
        super().__init__()
        self.f = torch.nn.Linear(3, 1)
        self.f.weight.data, self.f.bias.data = torch.tensor([[1.0, 0, 0]]), torch.zeros(1)

    def forward(self, x):
        return self.f(x)

    def training_step(self, batch):
        return self.f.bias.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.25)


def stays_low(module):
    return lambda x: module(x) < 0.6


def write_check(run, epoch, *verdicts, name="property", inputs=2, **changes):
    """Unit cells along the diagonal."""
    cells = [
        {"verdict": verdict, "counterexample": None, "lower": [at] * inputs, "upper": [at + 1] * inputs}
        for at, verdict in enumerate(verdicts)
    ]
    path = Path(run, f"certificates/epoch_{epoch:03d}/{name}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps({"format": 1, "arithmetic": "real", "least_margin": None, "written": 0, "cells": cells} | changes)
    )
    return path


def report_of(*runs):
    report = Report(read_sources([Path(run) for run in runs]))
    return report, {plot.name: plot for plot in report.plots}


@pytest.mark.filterwarnings("ignore")
def test_a_run_of_ones_own_trainer_follows_the_closed_form(tmp_path):
    square = Box([[0.0, 7.0, 2.0]], [[1.0, 7.0, 4.0]])
    once = {"cells": 2, "every_n_epochs": 2}
    callbacks = [
        PropertyCertification(stays_low, square, cells=4),
        PropertyCertification(stays_low, Ball(torch.zeros(1, 3), 0.1), name="ball", **once),
        PropertyCertification(lambda _: Unaffected([0], tolerance=0.6), square, name="fair", **once),
    ]
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(max_epochs=2, callbacks=callbacks, logger=CSVLogger(tmp_path), accelerator="cpu", **quiet)
    trainer.fit(Falling(), range(1))

    report, plots = report_of(tmp_path)
    assert list(plots) == ["property_1", "property_2", "property_3", "cells_1", "cells_2"] and not report.sections
    verdicts = ["property: certified at epoch 1", "property_ball: certified", "property_fair: falsified"]
    assert all(words in line for words, line in zip(verdicts, report.property_verdicts, strict=True))
    shares, margins = (panel.lines[0].get_ydata() for panel in plots["property_1"].figure().axes)
    assert list(shares) == [0.5, 1] and margins[0] < 0 < margins[1]
    assert margins[1] == pytest.approx(float(trainer.callback_metrics["val/property/least_margin"]))

    first, last = plots["cells_1"].figure().axes
    assert (first.get_xlabel(), first.get_ylabel()) == ("input 0", "input 2")
    drawn = {
        (each.get_label().strip(), to_hex(each.get_facecolor()[0])): sorted(
            path.get_extents().bounds for path in each.get_paths()
        )
        for each in first.collections
    }
    assert drawn == {
        ("proved everywhere in the cell", to_hex("C0")): [(0, 2, 0.5, 1), (0, 3, 0.5, 1)],
        ("contains a counterexample", to_hex("C1")): [(0.5, 2, 0.5, 1), (0.5, 3, 0.5, 1)],
        ("open", to_hex("0.8")): [],
    }
    x, y = first.lines[0].get_data()
    assert len(x) == 2 and np.all(x > 0.849) and np.all((y >= 2) & (y <= 4))
    assert not len(last.lines[0].get_xdata())


def test_the_verdict_is_printed_and_on_the_page_as_text(cli, table, text, monkeypatch):
    monkeypatch.setattr(figures, "DPI", 30)
    run = "<b onclick=x>[red]$^$"
    write_check(run, 999, "certified", "certified", least_margin=0.5)
    write_check(run, 1000, "certified", "unknown")
    line = (
        f"{run}, property: unknown at epoch 1000, the last that was checked. "
        "Cells: 1 of 2 proved in real arithmetic, 0 with a counterexample, 1 open."
    )
    assert line in cli("report", run, "--out", "report").out.splitlines()
    page = text("report.html")
    assert line in html.unescape(page) and "<b onclick" not in page and r"\<b onclick" in text("report.md")
    assert b"contains a counterexample" in base64.b64decode(re.findall(r'src="[^,]*,([^"]*)', page)[1])
    assert [(row["metric"], row["value"]) for row in table("epochs")] == [
        ("proved_share", "1.0"),
        ("proved_share", "0.5"),
        ("least_margin", "0.5"),
    ]
    assert sorted(path.name for path in Path("report").glob("*.png")) == ["cells_1.png", "property_1.png"]
    Path("other/certificates").mkdir(parents=True)
    cli("report", "other", "--out", "report")
    assert not list(Path("report").glob("*.png"))


def test_runs_share_the_curves_and_only_two_inputs_get_cells(tmp_path):
    for inputs in (1, 2, 3):
        for epoch in range(10):
            write_check(tmp_path / f"run_{inputs}", epoch, "falsified", "unknown", inputs=inputs)
    report, plots = report_of(tmp_path)
    assert list(plots) == ["property_1", "cells_1"] and plots["cells_1"].title.endswith("run_2")
    assert all("falsified at epoch 9" in line for line in report.property_verdicts)
    assert len(plots["property_1"].figure().axes[0].lines) == 3
    titles = [panel.get_title() for panel in plots["cells_1"].figure().axes]
    assert titles == [f"epoch {epoch}\n0 of 2 proved" for epoch in (0, 3, 6, 9)]


def test_a_run_of_fit_keeps_its_other_sections(tmp_path, write_run):
    write_run(tmp_path, [["certified"]], model={}, trainer={"max_epochs": 2})
    write_check(tmp_path, 1, "certified")
    report, plots = report_of(tmp_path)
    assert {"training", "property_1", "cells_1"} <= plots.keys() and "incomplete" not in report.property_verdicts[0]


@pytest.mark.parametrize(
    "old, new, words",
    [
        ("}]}", "", "is damaged"),
        ('"cells": [', '"cells": [], "others": [', "is damaged"),
        ('"certified"', '"proved"', "is damaged"),
        ('"real"', "null", "is damaged"),
        ("[1, 1]", "[1]", "is damaged"),
        ("[1, 1]", "[1, null]", "is damaged"),
        ('"counterexample": null', '"counterexample": [0]', "is damaged"),
        ('"format": 1', '"format": 2', "upgrade certlight"),
    ],
)
def test_a_damaged_file_is_named_in_one_line(cli, old, new, words):
    path = write_check("run", 0, "certified")
    path.write_text(path.read_text().replace(old, new))
    error = cli("report", "run", status=2).err
    assert str(path) in error and words in error


@pytest.mark.usefixtures("unsaved")
def test_epochs_that_an_earlier_training_left_do_not_count(cli):
    write_check("run", 0, "falsified", written=20)
    write_check("run", 1, "certified", written=10)
    assert "falsified at epoch 0" in cli("report", "run").out
