"""Limits on more outputs than a dense row for each could hold: those rows would take 6.4 GB."""

import pytest
import torch

from certlight import Box, Within, verify
from tests.certify.proofs.folders import statuses

OUTPUTS = 20_000


@pytest.mark.parametrize(("room", "verdict"), [(0.01, "certified"), (-0.01, "falsified")])
def test_one_tight_limit_among_many(tmp_path, room, verdict):
    # Each output is k · |x|, which is greatest at the ends. Intervals allow twice as much.
    factors = torch.linspace(1, 2, OUTPUTS)

    def model(x):
        return (x.relu() + (-x).relu()) * factors

    high = 3 * factors
    high[12_345] = factors[12_345] + room
    limits = Within(-torch.inf, high[None])
    (record,) = verify(model, Box([[-1.0]], [[1.0]]), limits, attack=False, workers=1, proofs=tmp_path)
    assert (record.verdict, statuses(tmp_path)) == (verdict, ["holds"])
