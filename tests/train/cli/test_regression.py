import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import certlight

SHORT = ["--trainer.max_epochs", 6, "--model.objective.ramp", "[0, 2]", "--trainer.check_val_every_n_epoch", 6]
SHORT += ["--data.batch_size", 32]
LAST = "runs/regression/version_0/checkpoints/last.ckpt"


@pytest.fixture
def houses(cli):
    """Prices in whole numbers, which rise by 1,000 for each square metre, and by 40,000 in the north."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"area": rng.uniform(40, 200, 400).round(1), "side": rng.choice(["north", "south"], 400)})
    table["price"] = (100_000 + 1000 * table.area + 40_000 * (table.side == "north")).round().astype(int)
    table.to_csv("houses.csv", index=False)
    return table


def estimates(path, area, side):
    rows = torch.tensor(np.stack([area, np.broadcast_to(side == "south", np.shape(area))], 1), dtype=torch.float32)
    return certlight.load(path)(rows).detach().numpy().ravel()


@pytest.mark.usefixtures("unsaved")
def test_a_regression_is_trained_tracked_and_certified(cli, houses):
    printed = cli("fit", "--data", "houses.csv", "--label", "price", "--tolerance", 8000, *SHORT).out
    scores = dict(line.split()[:2] for line in printed.splitlines())
    assert float(scores["val/mae"]) <= float(scores["val/rmse"]) < 0.2 * houses.price.std()
    assert float(scores["val/exact/certified_acc"]) > 0.9 and "best" not in scores
    assert np.abs(estimates(LAST, houses.area, houses.side) - houses.price).mean() < 0.2 * houses.price.std()

    # ε is a tenth of the area's deviation, about 4.6 square metres.
    assert "within 8000 of its value" in " ".join(cli("certify", LAST, "--proofs", "--out", "wide").out.split())
    cli("check", "wide", "--model", LAST, "--data", "houses.csv", "--workers", 1)
    cli("certify", LAST, "--tolerance", 500, "--out", "narrow")
    verdicts = pd.read_json("narrow/exact.jsonl", lines=True).verdict
    assert len(verdicts) == 40 and (verdicts == "falsified").all()

    new = houses.head(2).drop(columns="price")
    new.to_csv("new.csv", index=False)
    predicted = cli("predict", "--ckpt_path", LAST, "--data", "new.csv").out.split()
    np.testing.assert_allclose(np.float64(predicted), estimates(LAST, new.area, new.side), rtol=1e-5)
    for question in (
        ["--protected", "side"],
        ["--protected", "side", "--everywhere"],
        ["--method", "smoothing", "--sigma", 1],
    ):
        assert "is a regression" in cli("certify", LAST, *question, status=2).err
    cli("fit", "--ckpt_path", LAST, "--trainer.max_epochs", 7)
    cli("report", "runs", "wide")


def test_the_loss_holds_a_named_move_to_the_tolerance(cli, houses):
    """The side is worth 40,000, and the network may let it count for only 5,000."""
    options = ["--tolerance", 5000, "--change", "side=any", "--model.objective.alpha", 3]
    cli("fit", "--data", "houses.csv", "--label", "price", *options, *SHORT)
    gap = estimates(LAST, houses.area, "north") - estimates(LAST, houses.area, "south")
    assert np.median(np.abs(gap)) < 5000
    assert "side to any of its 2 categories" in " ".join(cli("certify", LAST).out.split())


def test_a_classifier_takes_the_same_moves_in_its_loss_and_its_callback(cli, houses, drawn):
    houses.assign(price=houses.price > 240_000).to_csv("dear.csv", index=False)
    moves = ["--change", "area=5%", "side=any", "--limits", "area=50:"]
    cli("fit", "--data", "dear.csv", "--label", "price", *moves, "--trainer.max_epochs", 1, *SHORT[2:4])
    config = yaml.safe_load(Path("runs/table/version_0/config.yaml").read_text())
    expected = [{"percent": 5, "least": 50}, {"any": True, "least": 0, "most": 1, "whole": True}]
    assert config["model"]["objective"]["init_args"]["change"] == expected
    (tracked,) = Path("runs/table/version_0").rglob("exact.json")
    assert json.loads(tracked.read_text())["settings"]["change"] == expected
    cli("report", "runs", "--out", "report")
    assert "side to any of its 2 categories" in Path("report/report.md").read_text()


def test_labels_that_may_be_amounts_are_not_taken_for_classes(cli, houses):
    fit = ["fit", "--data", "houses.csv", "--label", "price", "--trainer.fast_dev_run", "true"]
    assert "--tolerance" in cli(*fit, status=2).err
    houses.assign(price=houses.index % 30).to_csv("houses.csv", index=False)
    assert "may be classes or amounts" in cli(*fit, status=2).err
    assert "taken as" not in cli(*fit, "--data.regression", "false").err
    houses.assign(price=houses.index % 5).to_csv("houses.csv", index=False)
    assert "taken as 5 classes" in cli(*fit).err
    assert "give --tolerance" in cli(*fit, "--config", "regression", status=2).err
    assert "takes no --tolerance" in cli(*fit, "--config", "table", "--tolerance", 1, status=2).err
    houses.assign(price=["?", *houses.price[1:]]).to_csv("houses.csv", index=False)
    assert "line 2" in cli(*fit, "--tolerance", 1, status=2).err


def test_a_point_in_the_targets_is_not_taken_for_a_decimal_mark_beside_commas(cli):
    Path("t.tsv").write_text("area\tprice\n" + "".join(f"{row % 7},5\t{row + 1}.250\n" for row in range(30)))
    assert "holds both" in cli("fit", "--data", "t.tsv", "--label", "price", "--tolerance", 1, status=2).err


def test_arrays_may_have_several_targets(cli):
    x = np.random.default_rng(0).normal(size=(300, 2))
    y = x @ [[1, 0], [2, 50]] + [0, 1000]
    np.savez("rows.npz", x=x, y=y)
    cli("fit", "--data", "rows.npz", "--tolerance", 20, *SHORT)
    errors = certlight.load(LAST)(torch.tensor(x).float()).detach().numpy() - y
    assert (np.abs(errors).mean(0) < 0.2 * y.std(0)).all()


def test_the_loss_on_a_linear_network_has_its_closed_form():
    network = torch.nn.Linear(2, 2, bias=False).requires_grad_(False)
    network.weight.copy_(torch.tensor([[3.0, -4.0], [0.5, 0.5]]))
    x = torch.tensor([[1.0, 1.0]])
    loss = certlight.Regression(eps=0.1, tolerance=0.2, alpha=2, target_std=[10, 1])
    error = ((-1 - 1) / 10) ** 2 / 2 + (1 - 4) ** 2 / 2
    moves = (0.7 - 0.2) / 10 / 2  # the second output moves by 0.1, which is within the tolerance
    assert loss(network, x, torch.tensor([[1.0, 4.0]]), range=None) == pytest.approx(error + 2 * moves)
    with pytest.raises(certlight.InputError, match="a float for each output"):
        certlight.Regression(eps=0.1)(network, x, torch.tensor([1]))
