import csv
import os
from pathlib import Path

import numpy as np
import pytest

from certlight import InputError, Record
from certlight.certify.results.cohen_log import read_log, write_log

RECORDS = [
    Record(index=0, label=7, prediction=7, verdict="certified", radius=0.4999999, seconds=1.25),
    Record(index=20, label=2, prediction=None, verdict="abstained", seconds=3723),
    Record(index=40, label=1, prediction=0, verdict="misclassified", radius=0.29, seconds=90_000),
]
LOG = "idx\tlabel\tpredict\tradius\tcorrect\ttime\n0\t7\t7\t1.91\t1\t0:00:01.5\n1\t2\t-1\t0.0\t0\t15.4\n"


def test_a_written_log_has_the_fields_columns_and_rounds_down(tmp_path):
    write_log(tmp_path / "log.tsv", reversed(RECORDS))
    with (tmp_path / "log.tsv").open() as file:
        assert list(csv.reader(file, delimiter="\t")) == [
            ["idx", "label", "predict", "radius", "correct", "time"],
            ["0", "7", "7", "0.499999", "1", "0:00:01.250000"],
            ["20", "2", "-1", "0.000000", "0", "1:02:03.000000"],
            ["40", "1", "0", "0.290000", "0", "25:00:00.000000"],
        ]
    found = [(r.index, r.prediction, r.verdict, r.radius, r.seconds) for r in read_log(tmp_path / "log.tsv")]
    assert found == [
        (0, 7, "certified", 0.499999, 1.25),
        (20, None, "abstained", None, 3723),
        (40, 0, "misclassified", 0.29, 90_000),
    ]


@pytest.mark.parametrize("text", [LOG, "\ufeff" + LOG.replace("\n", "\r\n"), LOG + "\n\t\t\t\t\t\n", LOG.strip()])
def test_logs_as_people_save_them(tmp_path, text):
    (tmp_path / "log").write_bytes(text.encode())
    assert [(r.radius, r.seconds) for r in read_log(tmp_path / "log")] == [(1.91, 1.5), (None, 15.4)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a CERTIFY log"),
        (LOG.replace("\t", ",").encode(), "between tabs"),
        (LOG.encode("utf-16"), "UTF-8"),
        (LOG.replace("1.91", "1,91").encode(), "line 2.*1,91"),
        (LOG.replace("1.91", "nan").encode(), "line 2.*not finite"),
        ((LOG + "2\t3\t3\t1.").encode(), "line 4.*6 columns"),
        ((LOG + "0\t7\t7\t1\t1\t1\n").encode(), "line 4.*twice"),
    ],
)
def test_a_broken_log_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "log").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_log(tmp_path / "log")


@pytest.mark.skipif("CERTLIGHT_DATA" not in os.environ, reason="needs the reference data")
def test_a_published_log_gives_its_known_figures():
    records = read_log(Path(os.environ["CERTLIGHT_DATA"], "smoothing_logs", "mnist_lenet_gaussian_0.50.tsv"))
    assert [sum(r.certified_at(radius) for r in records) for radius in (0.5, 1.0, 1.5)] == [9689, 8987, 6780]
    assert np.mean([r.radius if r.verdict == "certified" else 0 for r in records]) == pytest.approx(1.559, abs=5e-4)
