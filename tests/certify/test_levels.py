"""A network that takes the levels 0 to 255, given uint8 samples."""

import pytest
import torch
from torch import nn

from certlight import (
    Ball,
    InputError,
    Label,
    Lighting,
    Patch,
    SameAs,
    SmoothedClassifier,
    Smoothing,
    Verifier,
    Within,
    bounds,
    verify,
)
from tests.certify.graph.zoo import Call

# One pixel decides: the class is 1 from level 128 on. Sorted by class, and most are dark.
LEVELS = torch.tensor([10] * 40 + [120] * 4 + [135] * 4 + [250] * 4, dtype=torch.uint8)
X, Y = LEVELS.view(-1, 1, 1, 1), (LEVELS > 127).long()


def network(before, white):
    """`white` is what the last layer gets for level 255."""
    last = nn.Linear(1, 2)
    last.weight.data, last.bias.data = torch.tensor([[0.0], [1 / white]]), torch.tensor([0.5, 0.0])
    return nn.Sequential(Call(before), nn.Flatten(), last)


NETWORKS = {"divides": network(lambda x: x.float() / 255, 1), "was trained on levels": network(torch.relu, 255)}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("certifier", [Verifier(0.1, method="ibp"), Smoothing(0.1, n=100)], ids=["ibp", "smoothing"])
def test_it_is_refused(certifier, name):
    with pytest.raises(InputError, match="--std 1/255"):
        certifier(NETWORKS[name], X, Y)


ENTRIES = {
    "bounds": lambda model: Verifier(0.1, method="ibp")(model, X),
    "votes": lambda model: SmoothedClassifier(model, 0.1).certify(X, n=100),
    "a ball": lambda model: verify(model, Ball(X.numpy(), 0.1), Within(-9, 9)),
    "lighting": lambda model: verify(model, Lighting(X, brightness=(-0.1, 0.1)), Label(Y)),
    "a patch": lambda model: verify(model, Patch(X, 1), Label(Y)),
    "a property": lambda model: verify(lambda x: model(x) < 9, Ball(X, 0.1)),
    "the second run": lambda model: verify(network(torch.relu, 1), Ball(X, 0.1), SameAs(model)),
}


@pytest.mark.parametrize("before", [lambda x: x.clamp(0, 255) / 255, lambda x: x - 120], ids=["divides", "shifts"])
@pytest.mark.parametrize("entry", ENTRIES)
def test_every_entry_refuses_first_steps_that_are_made_for_levels(entry, before):
    with pytest.raises(InputError, match="black and white"):
        ENTRIES[entry](network(before, 1))


def test_labels_tell_verify_too():
    with pytest.raises(InputError, match="without the division"):
        verify(NETWORKS["was trained on levels"], Ball(X, 0.1), Label(Y))


def test_the_ends_of_a_box_are_not_guessed_at():
    with pytest.raises(InputError, match="give floats"):
        bounds(NETWORKS["divides"], X, X)


@pytest.mark.parametrize("name", NETWORKS)
def test_the_remedy_gives_the_true_verdicts(name):
    records = Verifier(0.1, method="ibp", std=1 / 255)(NETWORKS[name], X, Y)
    assert [record.verdict == "certified" for record in records] == ((X / 255 - 0.5).abs() > 0.1).flatten().tolist()


def test_a_network_that_always_gives_one_class_is_taken():
    records = Verifier(0.1, method="ibp")(network(lambda x: -x, 1), X, Y)
    assert [record.verdict == "certified" for record in records] == (Y == 0).tolist()
