"""Tables with no header, in the forms of UCI's Adult and German credit."""

import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import certlight
from certlight.datamodules.files import open_file
from certlight.datamodules.reading import Reading

JOBS, SEXES = ["?", "Sales", "Tech-support"], ["Female", "Male"]
HEADER = ["age", "job", "sex", "income"]


def test_from_fit_to_protected_against_enumeration(cli, rows):
    x = np.stack([np.random.default_rng(high).integers(high, size=140) for high in (50, 3, 2)], 1)
    lines = [f"{a}, {JOBS[j]}, {SEXES[s]}, {'>50K' if a + 20 * s > 35 else '<=50K'}" for a, j, s in x.tolist()]
    Path("adult.data").write_text("\n".join(lines[20:]) + "\n\n")
    Path("adult.test").write_text("|1x3 Cross validator\n" + "".join(f"{line}.\n" for line in lines[:20]) + "\n")
    quick = "--model.network.hidden [4] --trainer.max_epochs 3 --model.optimizer.lr 0.1 --trainer.callbacks []"
    with patch.dict(os.environ):  # Lightning leaves its seed there
        cli("fit", "--data", "adult.data", "--header", *HEADER, "--label", "income", *quick.split())
    checkpoint = next(Path().rglob("last.ckpt"))
    cli("certify", checkpoint, "--data", "adult.test", "--protected", "sex", "--workers", 1, "--out", "out")
    both = torch.tensor([[[a, j, sex] for a, j, _ in x[:20].tolist()] for sex in (0, 1)]).float()
    first, second = (certlight.load(checkpoint)(each).argmax(1) for each in both)
    assert 0 < (first == second).sum() < 20
    verdicts = np.where(first == second, "certified", "falsified").tolist()
    assert [row["verdict"] for row in rows("out/exact.jsonl")] == verdicts


def read(path, text, header):
    path.write_text(text)
    return open_file(path, Reading("c", raw=True, header=header, categorical=["a"]))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("german.data", "A12 6.5 no\nA11 48 yes\n"),
        ("aligned.data", "  A12    6.5  no \r\n  A11   48    yes \r\n"),
        ("adult.test", "|1x3 Cross, validator\nA12, 6.5, no.\n| a remark\nA11, 48, yes.\n\n"),
        ("rows.csv", "A12;6,5;no\nA11;48;yes\n"),
    ],
)
def test_forms_of_rows(tmp_path, name, text):
    contents = read(tmp_path / name, text, ["a", "b", "c"])
    x, y = contents.test
    assert (x.load().tolist(), y.tolist()) == ([[1, 6.5], [0, 48]], [0, 1])
    assert (contents.categories, contents.classes) == ({"a": ["A11", "A12"]}, ["no", "yes"])


@pytest.mark.parametrize(
    ("name", "text", "header", "message"),
    [
        ("rows.data", "A12 6 no\n", None, "name all columns of .* with --header"),
        ("rows.data", "A12 6 7 no\n", "abc", "line 1: it has 4 cells, and --header has 3"),
        ("rows.data", "A12 6 no\nA11 yes\n", "abc", "line 2: its cells do not match"),
        ("rows.data", "A12, 6 no\n", "abc", "line 1: it has 2 cells"),
        ("rows.csv", "B,a,c\n6,A12,no\n", "abc", "has a header of its own"),
    ],
)
def test_refusals(tmp_path, name, text, header, message):
    with pytest.raises(certlight.InputError, match=message):
        read(tmp_path / name, text, header and list(header))
