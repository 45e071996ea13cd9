"""Losses on the moves of a table's row, against the enumeration of all rows that they allow."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from certlight import CCIBP, IBP, MLP, MTLIBP, PGD, SABR, CrownIBP, InputError, OneHot, ReluStability, Step, Verifier

AGE = {"by": 1.5, "whole": True, "least": 18}
JOB = {"any": True, "least": 0, "most": 2, "whole": True}
CHANGE = [AGE, JOB, 0, "5%", {"by": 2, "most": 1}]
X = torch.tensor([[18.0, 0, 7, -40, 0], [30, 2, 1, 0, 5]])
Y = torch.tensor([0, 1])
# For each row and input, the values at which the worst case can lie. The very last input is past its limit.
VALUES = [[(18, 19), (0, 1, 2), (7,), (-42, -38), (-2, 1)], [(29, 30, 31), (0, 1, 2), (1,), (0,), (3, 5)]]


def worst_loss(network):
    losses = []
    for values, label in zip(VALUES, Y, strict=True):
        rows = torch.tensor(list(product(*values))).float()
        losses.append(F.cross_entropy(network(rows), label.expand(len(rows)), reduction="none").max())
    return torch.stack(losses).mean()


@pytest.mark.parametrize("kind", [PGD, IBP, CrownIBP, MTLIBP, CCIBP, SABR])
def test_a_loss_is_the_worst_case_of_a_linear_model(kind):
    torch.manual_seed(0)
    network = nn.Linear(5, 2)
    objective = kind(change=CHANGE, **{"alpha": 0.3} if issubclass(kind, MTLIBP) else {})
    loss = objective(network, X, Y, range=None, eps_scale=[9.0] * 5)  # the moves are in the inputs' own units
    torch.testing.assert_close(loss, worst_loss(network))


def test_bounds_cover_every_category_and_stay_within_one_hot_columns():
    torch.manual_seed(0)
    network = MLP([6], shape=[5], classes=2, categories=[0, 3, 0, 0, 0], std=[10.0])
    assert IBP(change=CHANGE)(network, X, Y, range=None) >= worst_loss(network)
    step = Step(nn.Sequential(OneHot([9]), nn.Linear(9, 2)), torch.tensor([[4.0]]), Y[:1])
    (columns,) = step.layer_inputs((torch.tensor([[0.0]]), torch.tensor([[8.0]])))
    assert columns.lower.tolist() == [[0] * 9] and columns.upper.tolist() == [[1] * 9]


@pytest.mark.parametrize("epoch", [1.5, 2])
def test_the_attack_gives_rows_that_can_exist(epoch):
    torch.manual_seed(0)
    network = MLP([6], shape=[5], classes=2, categories=[0, 3, 0, 0, 0])
    step = Step(network, X[:1].repeat(50, 1), Y[:1].repeat(50), epoch, Verifier(0.1, range=None))
    age, job, fixed, share, amount = PGD(change=CHANGE, ramp=(0, 2), steps=2).attack(step).T
    assert set(age.tolist()) <= {18, 19} and set(job.tolist()) == ({0, 1, 2} if epoch == 2 else {0, 1})
    assert (fixed == 7).all() and (share + 40).abs().max() <= 2 and amount.min() >= -2 and amount.max() <= 1


def test_stability_takes_the_moves():
    network, x = MLP([6], shape=[2], classes=2), torch.rand(2, 2)
    by_radius = ReluStability(1, 0.5)(network, x, Y, range=None, eps_scale=[0.0, 4.0])
    torch.testing.assert_close(ReluStability(1, change=[0, 2])(network, x, Y, range=None), by_radius)


def test_bad_moves_are_refused():
    with pytest.raises(InputError, match="either eps"):
        IBP(0.1, change=CHANGE)
    with pytest.raises(InputError, match="either eps"):
        MTLIBP(alpha=0.5, attack_eps=0.1, change=CHANGE)
    with pytest.raises(InputError, match="an entry of change"):
        PGD(change=["much"])
    with pytest.raises(InputError, match="2 entries, but a sample has 5"):
        IBP(change=[1, 1])(nn.Linear(5, 2), X, Y, range=None)
