"""Arrays and tables as people save them."""

import numpy as np
import pytest
import torch
from PIL import Image

from certlight import InputError
from certlight.datamodules import files
from certlight.datamodules.files import names
from certlight.datamodules.reading import NO_LABEL, Reading

X = np.random.default_rng(0).integers(0, 256, (6, 8, 8)).astype(np.uint8)
Y = np.arange(6) % 3


def read(*arguments):
    return {name: (x.load(), y) for name, (x, y) in files.read(*arguments).items()}


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": X, "labels": Y},
        {"arr_0": X, "arr_1": Y},
        {"x": X, "y": np.eye(3)[Y]},
        {"x": X.reshape(6, -1), "y": Y},
        {"x": X.reshape(6, -1).astype(np.int64), "y": Y},
        {"x": X.astype(np.int64), "y": Y},
        {"x": X[:2], "y": Y[:2], "x_test": X, "y_test": Y},
        {"x_train": X[:2], "y_train": Y[:2], "x_val": X, "y_val": Y},
        {
            f"{split}_{kind}": a[:n]
            for split, n in (("train", 2), ("val", 3), ("test", 6))
            for kind, a in (("images", X), ("labels", Y[:, None]))
        },
    ],
    ids=lambda arrays: ",".join(arrays),
)
def test_the_test_images_are_found(tmp_path, arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    splits = read(tmp_path / "data.npz")
    x, y = splits.get("test") or splits["all"]
    assert x.dtype == torch.uint8 and (x.numpy() == X[:, None]).all() and y.tolist() == Y.tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X // 255 | np.eye(8, dtype=np.uint8), "y": Y}, "only 0 and 1"),
        ({"x": X, "y": Y, "x_test": X}, "x_test; it needs"),
        ({"x": X / 100.0, "y": Y}, "--range"),
        ({"x": X, "y": Y / 2}, "--tolerance"),
    ],
)
def test_doubt_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "data.npz")


def test_rows_and_unlabelled_arrays_keep_their_numbers(tmp_path):
    rows = np.float32([[1e3, -2, 7], [0, 1, 255]])
    np.savez(tmp_path / "data.npz", rows)
    x, y = read(tmp_path / "data.npz")["all"]
    assert (x.numpy() == rows).all() and y.tolist() == [NO_LABEL] * 2


def test_images_of_several_sizes_are_resized(tmp_path):
    for side in (5, 9):
        Image.new("RGB", (side, side + 2), (10, 20, side)).save(tmp_path / f"{side}.png")
    x, y = read(tmp_path, Reading(resize=(4, 3)))["all"]
    assert x.shape == (2, 3, 4, 3) and x[:, 2].unique().tolist() == [5, 9] and (y == NO_LABEL).all()
    assert read(tmp_path / "5.png")["all"][0].shape == (1, 3, 7, 5)
    with pytest.raises(InputError, match="--resize"):
        read(tmp_path)


TABLE = "größe,the rate,kind\n1.5,-2,cat\n1e3,0.25,bee\n"
SAVED = {
    "plain": TABLE.encode(),
    "by Excel": TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "in Windows' encoding": TABLE.encode("cp1252"),
    "as Unicode text": TABLE.replace(",", "\t").encode("utf-16"),
    "with decimal commas": TABLE.replace(",", ";").replace(".", ",").encode(),
    "with semicolons": TABLE.replace(",", ";").encode(),
    "with Excel's hint": ("sep=;\n" + TABLE.replace(",", ";")).encode(),
    "with a minus sign": TABLE.replace("-", "−").encode(),
    "on an old Mac": TABLE.replace("\n", "\r").encode(),
    "by hand": ("\n" + TABLE.replace(",", " , ").replace("\n", " \n\n")).encode(),
    "with empty columns": TABLE.replace("\n", ",,\n").encode() + b",,,,",
    "by pandas": b',gr\xc3\xb6\xc3\x9fe,"the rate",kind\n0,1.5,-2,"cat"\n1,1e3,0.25,"bee"',
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_however_it_is_saved(tmp_path, way):
    (path := tmp_path / "rows.csv").write_bytes(SAVED[way])
    x, y = read(path, Reading("Kind"))["all"]
    assert x.tolist() == [[1.5, -2], [1000, 0.25]] and y.tolist() == [1, 0]
    assert names(path, Reading("kind")) == (["bee", "cat"], ["größe", "the rate"])


@pytest.mark.parametrize(
    ("text", "label", "message"),
    [
        (TABLE, None, "line 2: the column 'kind' holds 'cat'.*--label"),
        (TABLE, "class", "no column 'class'; its columns are größe"),
        (TABLE, "größe", "'cat'"),
        ("a,b\n1,\n", None, "line 2: the column 'b' holds ''"),
        ("a,b\n1,nan\n", None, "holds 'nan'"),
        ("a,b\n1,2,3\n", None, "line 2: its cells"),
        ("a,b\n1\n", None, "line 2: its cells"),
        ("a,a\n1,2\n", None, "two columns named 'a'"),
        ("1.5,2\n3,4\n", None, "no header"),
        ("a;b\n1.234,5;2,5\n", None, "not a number like 1234,5"),
        ("a,b\n1,0.5\n", "b", "--tolerance"),
        ("a;b\n52.000;7\n", None, "52.000 part thousands"),
        ("a,b\n1,cat\n2,Cat.\n", "b", "'Cat.' and 'cat' may be one class"),
        ("Sales\na,b\n1,2\n", None, "lines above the header"),
        ("a,b\n", None, "no rows"),
    ],
)
def test_a_table_that_is_not_clear(tmp_path, text, label, message):
    (tmp_path / "rows.csv").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read(tmp_path / "rows.csv", Reading(label))
