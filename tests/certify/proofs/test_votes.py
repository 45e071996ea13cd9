import pytest
import torch
from scipy import stats
from torch import nn

import certlight
from certlight.certify.proofs.votes import highest_share
from tests.certify.proofs.folders import edit_records, statuses


@pytest.mark.parametrize("alpha", [1e-9, 0.001, 0.7])
@pytest.mark.parametrize(("k", "n"), [(0, 10), (3, 10), (9, 10), (0, 10**5), (7, 10**5), (49_000, 10**5), (500, 10**9)])
def test_clopper_and_pearsons_bound(k, n, alpha):
    assert highest_share(k, n, alpha) == pytest.approx(stats.beta.isf(alpha, k + 1, n - k), rel=1e-6)


@pytest.mark.parametrize(
    "certifier",
    [
        *(certlight.Smoothing(0.25, n=500, noise=noise) for noise in ("gaussian", "discrete", "laplace", "uniform")),
        certlight.Smoothing(0.25, n=500, two_sided=True),
        certlight.Smoothing(0.25, n=5000, radius=[0.05, 0.2, 0.4]),
        certlight.Predict(0.25, n=200),
    ],
)
def test_a_radius_follows_from_the_votes_and_no_larger_one(certifier, tmp_path):
    model, x = nn.Linear(2, 3).requires_grad_(False), torch.tensor([[255, 0], [170, 90], [128, 128], [0, 200]])
    model.weight.copy_(torch.eye(3, 2)), model.bias.zero_()
    records = certifier(model, x.to(torch.uint8), [0, 0, 0, 0], proofs=tmp_path)
    assert statuses(tmp_path) == ["holds", "holds", "no claim", "holds"] and certlight.check(tmp_path).holds

    edit_records(tmp_path, lambda rows: rows[2].update(radius=99.0), certifier.method)
    assert statuses(tmp_path)[2] == "fails"

    def inflate(rows):
        rows[2].update(prediction=0, verdict=records[0].verdict, radius=records[0].radius and 0.0)
        for row in (rows[0], rows[1], rows[3]) if records[0].radius else ():
            row["radius"] *= 3 if certifier.radius else 1 + 1e-6

    edit_records(tmp_path, inflate, certifier.method)
    assert statuses(tmp_path).count("fails") == (4 if records[0].radius else 1)
