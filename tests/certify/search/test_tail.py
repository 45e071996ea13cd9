"""CROWN through the last layers alone, against enumeration and the model's own runs."""

import pytest
import torch
from torch import nn

from certlight import Verifier
from certlight.certify.search.memory import Memory
from certlight.certify.search.plan import DEFAULT
from tests.certify.search.enumeration import case

EPS = 0.3


def bound(model, x, *steps, **options):
    verifier = Verifier(EPS, method="crown", **options)._with(DEFAULT.only("intervals", *steps))
    return verifier._remembering(Memory())(model, x, [0])[0]


@pytest.mark.parametrize(("kind", "seed"), [("wide", 0), ("wide", 1), ("wide", 2), ("leaky", 0), ("maxmin", 0)])
def test_it_lies_between_intervals_and_the_truth(kind, seed):
    model, x, _ = case(kind, seed, EPS, -0.002)
    assert bound(model, x).margin_lower < bound(model, x, "crown on the last layers").margin_lower <= -0.002 + 1e-6


@pytest.mark.parametrize("cancels_at", [0, 2])
def test_rounding_is_charged_before_the_tail_and_in_it(cancels_at):
    """The margin is 1 in real numbers, and −1 in float32, where 2²⁶ swallows the 2."""
    model = nn.Sequential(nn.Linear(40, 2), nn.ReLU(), nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
    model.requires_grad_(False).eval()
    for layer in model[::2]:
        layer.weight.copy_(torch.eye(*layer.weight.shape))
        layer.bias.zero_()
    model[0].weight.zero_()
    model[0].bias[0] = 2
    if cancels_at == 0:
        model[0].weight[0, 0] = model[0].weight[1, 0] = 2.0**26
    else:
        model[2].bias += 2.0**26
    model[4].weight.copy_(torch.tensor([[1.0, -1.0], [0.0, 0.0]]))
    model[4].bias[1] = 1
    x = torch.ones(1, 40)
    assert model(x).argmax() == 1 and model.double()(x.double()).argmax() == 0
    assert bound(model.float(), x, "crown on the last layers", arithmetic="float32").margin_lower <= -1
