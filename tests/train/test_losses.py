"""Objectives, regularizers, networks and schedules, against closed forms and sampled points."""

import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from certlight import CCIBP, SABR, InputError, SmoothMix, Verifier
from certlight.certify.graph.ops import Conv
from certlight.certify.graph.values import Interval
from certlight.certify.lowering import lower
from certlight.train.networks import CNN, CNN7, MLP, LeNet, PrunableReLU, ResNet
from certlight.train.objectives import IBP, MTLIBP, PGD, Consistency, CrownIBP, Gaussian, SmoothAdv, Standard
from certlight.train.regularizers import L1, ReluPruning, ReluStability, WeightPruning, sparsity, tight_bounds
from certlight.train.schedules import Cosine, Milestones, Ramp
from certlight.train.step import Step

SHAPE = [1, 8, 8]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batch(count=16, classes=3):
    return torch.rand(count, *SHAPE) * 0.4 + 0.3, torch.randint(classes, (count,))


def small_cnn(**options):
    return CNN((3, 4), hidden=(10,), shape=SHAPE, classes=3, **options)


def linear_step():
    """Two classes and no ReLU, with each sample's margin and its gradient."""
    step = Step(MLP((), shape=SHAPE, classes=2), *batch(classes=2), epoch=99)
    layer, sign = step.network.layers[-1], 1 - 2 * step.y
    slope = (layer.weight[0] - layer.weight[1]).detach()
    return step, sign * (step.x.flatten(1) @ slope + layer.bias[0] - layer.bias[1]), sign[:, None] * slope


@pytest.mark.parametrize(
    "objective",
    [PGD(0.1), IBP(0.1), MTLIBP(0.1, 0.3), CrownIBP(0.1), CCIBP(0.1, 0.3), SABR(0.1, 0.3)],
    ids=lambda objective: objective.name,
)
def test_robust_losses_are_the_worst_case_of_a_linear_model(objective):
    step, margin, slope = linear_step()
    torch.testing.assert_close(objective.loss(step), F.softplus(0.1 * slope.abs().sum(1) - margin).mean())


def test_losses_are_ordered_from_clean_to_intervals():
    network, (x, y) = small_cnn(), batch()
    options = {"ramp": (0, 2), "warmup": 0}
    objectives = Standard(), PGD(0.2, (0, 2)), MTLIBP(0.2, 0.1, steps=8, **options), CrownIBP(0.2, **options)
    losses = [objective.loss(Step(network, x, y, epoch=1)).item() for objective in (*objectives, IBP(0.2, **options))]
    assert all(a < b for a, b in pairwise(losses))


@pytest.mark.parametrize("kind", [MTLIBP, CCIBP, SABR])
def test_an_expressive_loss_rises_from_the_attacks_to_that_of_intervals(kind):
    network, (x, y) = small_cnn(), batch()

    def loss(objective):
        torch.manual_seed(1)
        return objective.loss(Step(network, x, y, epoch=99)).item()

    losses = [loss(kind(0.2, alpha, steps=8)) for alpha in (0, 0.3, 0.6, 1)]
    assert all(a < b for a, b in pairwise(losses))
    assert [losses[0], losses[-1]] == pytest.approx([loss(PGD(0.2)), loss(IBP(0.2))], rel=1e-5)


def test_sabr_refuses_a_region():
    with pytest.raises(InputError, match="no region"):
        SABR(alpha=0.5, region={"patch": 2})


def test_smoothmix_on_a_linear_model(monkeypatch):
    step, margin, slope = linear_step()
    monkeypatch.setattr(torch, "rand", lambda *size, **_: torch.full(size, 0.5))  # λ = ¼
    loss = SmoothMix(1e-7, eta=3, steps=2, step_size=0.25).loss(step)
    target = torch.distributions.Bernoulli(0.75 * margin.sigmoid() + 0.25 / 2)
    mixed = torch.distributions.Bernoulli(logits=margin - 0.25 * 0.5 * slope.norm(dim=1))
    expected = F.softplus(-margin) + 3 * (margin > 0) * torch.distributions.kl_divergence(target, mixed)
    torch.testing.assert_close(loss, expected.mean())


def test_the_attack_stays_in_the_box_and_leaves_no_trace():
    step = Step(small_cnn(batch_norm=True), torch.rand(16, *SHAPE).round(), batch()[1])
    before = {name: value.clone() for name, value in step.network.state_dict().items()}
    x = PGD(0.3).attack(step)
    assert x.min() >= 0 and x.max() <= 1 and (x - step.x).abs().max() == pytest.approx(0.3)
    assert step.network.training and all(parameter.grad is None for parameter in step.network.parameters())
    torch.testing.assert_close(step.network.state_dict(), before)


def test_noise_is_fresh_unclipped_and_of_the_right_size():
    step, objective = Step(small_cnn(), torch.zeros(200, *SHAPE), batch(200)[1]), Gaussian(0.5)
    objective.loss(step)
    first = step.inputs
    objective.loss(step)
    assert first.std() == pytest.approx(0.5, rel=0.03) and first.min() < -1 and not torch.equal(first, step.inputs)


def test_consistency_is_the_papers_formula():
    step = Step(small_cnn(), *batch())
    step.network.layers[-1].weight.data *= 50
    loss = Consistency(0.5, lam=5, eta=0.5, m=3).loss(step)
    each = [torch.distributions.Categorical(logits=part) for part in step.network(step.inputs).chunk(3)]
    mean = torch.distributions.Categorical(sum(copy.probs for copy in each) / 3)
    terms = [-copy.log_prob(step.y) + 5 * torch.distributions.kl_divergence(mean, copy) for copy in each]
    torch.testing.assert_close(loss, (sum(terms) / 3 + 0.5 * mean.entropy()).mean())


def test_smoothadv_moves_against_a_linear_models_margin():
    step, _, slope = linear_step()
    SmoothAdv(1e-7, eps=0.25, m=1).loss(step)
    torch.testing.assert_close((step.inputs - step.x).flatten(1), -0.25 * F.normalize(slope))


def test_the_training_graph_is_the_network_with_batch_statistics_in_value_and_gradient():
    network, (x, y) = small_cnn(batch_norm=True, mean=[0.5], std=[0.2]), batch()
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours, theirs = IBP(0.0, warmup=0).loss(Step(network, x, y)), F.cross_entropy(network(x), y)
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(loss, list(network.parameters())) for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_batch_norm_can_go_by_the_first_samples():
    network, (x, y) = small_cnn(batch_norm=True), batch()
    step = Step(network, x, y)
    logits = step.outputs(0.0, statistics=x[:5]).lower
    torch.testing.assert_close(logits[:5], network(x[:5]), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(IBP(0.0, warmup=0, norm_samples=5).loss(step), F.cross_entropy(logits, y))
    assert len(logits) == len(step.inputs) == len(x)


@pytest.mark.parametrize("build", [lambda: small_cnn(batch_norm=True), lambda: ResNet(8, shape=SHAPE, classes=3)])
def test_training_bounds_are_the_verifiers(build):
    from certlight.certify.bounds.intervals import interval_bounds

    network, (x, y) = build(), batch()
    network(x)
    ours = Step(network.eval(), x, y).bounds(0.05)[-1]
    theirs = interval_bounds(lower(network, x), Interval.around(x, 0.05))[-1]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_the_ibp_initialisation_keeps_the_width_from_layer_to_layer():
    network = MLP((300, 300, 300), shape=SHAPE)
    IBP(0.1).initialise(network)
    for layer in network.layers[1:-1:2]:
        assert layer.weight.abs().sum(1).mean().item() / 2 == pytest.approx(1, rel=0.03)  # half of the ReLUs are on


def test_it_halves_the_weights_that_follow_a_residual_sum():
    network = ResNet(14, shape=SHAPE, mean=[0.5])
    IBP(0.1).initialise(network)
    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d)}
    gains = {name: layer.weight.abs().flatten(1).sum(1).mean().item() for name, layer in layers.items()}
    after_a_sum = {name for name in layers if name.endswith(("branch.0", "shortcut.0"))} - {"layers.2.branch.0"}
    assert len(after_a_sum) == 7
    assert gains == pytest.approx({name: 1 if name in after_a_sum else 2 for name in layers}, rel=0.2)


@pytest.mark.parametrize("std", [1.0, 0.25])
def test_the_warmup_compares_widths_with_the_normalised_inputs(std):
    network = MLP((2,), shape=[1, 1, 1], classes=2, std=[std])
    network.layers[2].weight.data, network.layers[2].bias.data = torch.tensor([[8.0], [-8.0]]), torch.zeros(2)
    x, y = torch.full((3, 1, 1, 1), 0.5), torch.zeros(3).long()  # one ReLU is on and one is off, in balance
    with_it, without = (IBP(0.01, (0, 2), warmup).loss(Step(network, x, y, 1)) for warmup in (1, 0))
    assert (with_it - without).item() == pytest.approx((1 - Ramp((0, 2))(1)) * (0.5 - 1 / 8) / 0.5, rel=1e-3)


def test_the_warmup_punishes_growing_bounds_and_fades():
    network, (x, y) = MLP((30, 30), shape=SHAPE, classes=3), batch()

    def penalty(epoch):
        with_it, without = (IBP(0.01, (0, 2), warmup).loss(Step(network, x, y, epoch)) for warmup in (1, 0))
        return (with_it - without).item()

    before = penalty(1)
    network.layers[3].weight.data *= 20
    assert penalty(1) > before >= 0 and penalty(2) == 0


def test_l1_counts_a_convolution_as_its_matrix_and_skips_the_last_layer():
    network = nn.Sequential(nn.Conv2d(1, 2, 3, stride=2, bias=False), nn.Flatten(), nn.Linear(18, 3))
    step = Step(network, *batch())
    matrix = torch.autograd.functional.jacobian(network[0], step.x[:1])
    torch.testing.assert_close(L1(1).loss(step), matrix.abs().sum())
    torch.testing.assert_close(L1(1, per_position=False).loss(step), network[0].weight.abs().sum())
    torch.testing.assert_close(L1(1, last_layer=True).loss(step), matrix.abs().sum() + network[2].weight.abs().sum())


def test_stability_on_paper():
    network = MLP((2, 1), shape=[1, 1, 1], classes=2)
    # a = x + 1 and b = x + 2 are always on, and c = a − b + 1.1 is 0.1, which plain intervals widen to [−0.1, 0.3].
    values = [[1.0], [1.0]], [1.0, 2.0], [[1.0, -1.0]], [1.1]
    for parameter, value in zip(network.parameters(), values, strict=False):
        parameter.data = torch.tensor(value)
    step = Step(network, torch.full((3, 1, 1, 1), 0.5), torch.zeros(3).long())
    first = math.tanh(1 + 1.4 * 1.6) + math.tanh(1 + 2.4 * 2.6)
    assert ReluStability(1, 0.1).loss(step).item() == pytest.approx(-first - math.tanh(1 - 0.03))
    assert ReluStability(1, 0.1, tight=True, samples=2).loss(step).item() == pytest.approx(-first - math.tanh(1.01))


def test_tight_bounds_hold_and_lie_within_intervals():
    step = Step(small_cnn(), *batch(4))
    box = Interval.around(step.x, 0.05)
    tight, loose = tight_bounds(step.graph(), box), step.bounds(0.05)
    for _ in range(50):
        point = torch.lerp(*box, torch.rand_like(step.x).round())
        values = step.graph().propagate(point, lambda node, inputs: node.op.forward(*inputs))
        assert all(((b.lower <= v + 1e-6) & (v <= b.upper + 1e-6)).all() for b, v in zip(tight, values, strict=True))
    gains = [(wide.upper - wide.lower) - (b.upper - b.lower) for b, wide in zip(tight, loose, strict=True)]
    assert min(gain.min() for gain in gains) > -1e-6 and gains[-1].min() > 0
    assert torch.autograd.grad(tight[-1].upper.sum(), step.network.layers[0].weight)[0].any()


def test_weight_pruning_zeroes_exactly_the_small_weights():
    network = small_cnn()
    before = torch.cat([p.detach().flatten() for p in network.parameters() if p.ndim > 1])
    WeightPruning(0.1).finish(network, lambda tensor: tensor)
    after = torch.cat([p.flatten() for p in network.parameters() if p.ndim > 1])
    assert torch.equal(after, before * (before.abs() >= 0.1))
    assert sparsity(network) == pytest.approx((before.abs() < 0.1).float().mean())


def test_pruned_relus_are_saved_and_are_what_gets_certified():
    network = MLP((3,), shape=[1, 1, 1], classes=2)
    values = [[1.0]] * 3, [-0.05, -0.5, -0.95], [[1.0, 0, 0], [0, 0, 0]], [0.0, -0.02]
    for parameter, value in zip(network.parameters(), values, strict=True):
        parameter.data = torch.tensor(value)
    x, pruning = torch.linspace(0, 1, 100).view(-1, 1, 1, 1), ReluPruning(epoch=1, share=0.9)
    for epoch, state in ((0.5, [0, 0, 0]), (1.5, [1, 0, -1])):
        pruning.loss(Step(network, x, torch.zeros(100), epoch))
        pruning.finish(network, lambda tensor: tensor)
        assert network.layers[2].state.tolist() == state
    loaded = MLP((3,), shape=[1, 1, 1], classes=2)
    loaded.load_state_dict(network.state_dict())
    assert loaded.layers[2](torch.tensor([[-1.0, -1, -1], [1, 1, 1]])).tolist() == [[-1, 0, 0], [1, 1, 0]]
    # With the ReLU the margin is at least 0.02 everywhere. With the identity it is x − 0.03.
    with Verifier(0.05, method="crown") as verifier:
        near, far = verifier(loaded, torch.tensor([0.06, 0.09]).view(-1, 1, 1, 1), torch.tensor([0, 0]))
    assert (near.verdict, far.verdict) == ("falsified", "certified")
    with pytest.raises(InputError, match=PrunableReLU.__name__):
        pruning.initialise(nn.Linear(1, 1))


def test_networks_have_the_published_sizes():
    def size(network):
        return sum(parameter.numel() for parameter in network.parameters())

    assert sum(layer.state.numel() for layer in CNN().modules() if isinstance(layer, PrunableReLU)) == 4804
    assert size(LeNet()) == 431_080
    assert round(size(ResNet(110, shape=[3, 32, 32])) / 1e6, 1) == 1.7
    assert CNN7(shape=[3, 8, 8], classes=5)(torch.rand(2, 3, 8, 8)).shape == (2, 5)
    with pytest.raises(InputError, match="does not fit images"):
        LeNet(shape=SHAPE)


def test_schedules():
    values = torch.tensor([Ramp((2, 6))(step / 100) for step in range(800)])
    assert not values[:201].any() and (values[600:] == 1).all()
    assert values.diff().min() >= 0 and values.diff().diff()[:590].abs().max() < 1e-4  # no corner before the end
    assert Ramp((0, 0))(0) == 1
    assert [Cosine(0.1, 0.5)(0, done) for done in (0, 0.1, 0.5, 0.75, 1)] == pytest.approx([0.1, 1, 1, 0.5, 0])
    assert [Milestones((2, 4), 0.2)(epoch, 0) for epoch in (1.9, 2, 4)] == pytest.approx([1, 0.2, 0.04])


@pytest.mark.parametrize("term", [IBP(0.1), CrownIBP(0.1), ReluStability(1.0, eps=0.1, tight=True)])
def test_bounds_follow_the_trainers_precision(term, monkeypatch):
    seen, apply = set(), Conv.apply

    def watched(*args):
        sums = apply(*args)
        seen.add((torch.backends.mkldnn.conv.fp32_precision, sums.dtype))
        return sums

    network, (x, y) = small_cnn(batch_norm=True), batch()
    full = term(network, x, y, epoch=10)
    monkeypatch.setattr(Conv, "apply", watched)
    with torch.backends.flags(fp32_precision="tf32"), torch.autocast("cpu"):
        mixed = term(network, x, y, epoch=10)
    mixed.backward()
    assert seen == {("tf32", torch.bfloat16)}
    torch.testing.assert_close(mixed, full, rtol=0.05, atol=0)
