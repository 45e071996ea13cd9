"""What `Step` gives a loss of the user's own, and differentiable bounds, against formulas written out by hand."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

import certlight
from certlight import CNN, IBP, MLP, InputError, Ramp, Step


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batch(*shape, classes=3):
    return torch.rand(6, *shape), torch.arange(6) % classes


def two_layers():
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))


def through(weight, bias, lower, upper):
    """The least and the most of an affine layer on a box, from the signs of its weights."""
    positive, negative = weight.relu().mT, -(-weight).relu().mT
    return lower @ positive + upper @ negative + bias, upper @ positive + lower @ negative + bias


def gradients(loss, network):
    return torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)


def test_bounds_and_margins_are_those_of_interval_arithmetic():
    network, (x, y) = two_layers(), batch(4)
    first, _, last = network
    hidden = through(first.weight, first.bias, (x - 0.1).clamp(min=0), (x + 0.1).clamp(max=1))
    after = [end.relu() for end in hidden]
    margins = [
        through(last.weight[label] - last.weight, last.bias[label] - last.bias, lower, upper)[0]
        for label, lower, upper in zip(y, *after, strict=True)
    ]
    step = Step(network, x, y)
    torch.testing.assert_close([tuple(each) for each in step.hidden(0.1)], [hidden])
    torch.testing.assert_close(tuple(step.layer_inputs(0.1)[1]), tuple(after))
    torch.testing.assert_close(tuple(step.outputs(0.1)), through(last.weight, last.bias, *after))
    torch.testing.assert_close(step.margins(0.1), torch.stack(margins))
    torch.testing.assert_close(step.margins(tuple(step.box(0.1))), torch.stack(margins))
    with pytest.raises(InputError, match="ibp or crown"):
        step.margins(0.1, "exact")


@pytest.mark.parametrize("method", ["ibp", "crown"])
@pytest.mark.parametrize("end", [nn.Identity(), nn.ReLU()], ids=["dense", "relu"])
def test_margins_hold_at_every_corner_and_are_0_at_the_label(method, end):
    network, (x, y) = two_layers().append(end), batch(4)
    step = Step(network, x, y)
    margins = step.margins(0.2, method)
    assert not margins[range(6), y].any()
    for corner in torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 4):
        logits = network(torch.lerp(*step.box(0.2), corner))
        assert (margins <= logits[range(6), y][:, None] - logits + 1e-6).all()
    logits = network(x)
    torch.testing.assert_close(step.margins(0.0, method), logits[range(6), y][:, None] - logits)


@pytest.mark.parametrize("method", ["ibp", "crown"])
def test_margins_take_products_in_proportion_to_the_classes(method):
    def products(classes):
        step = Step(MLP([8], shape=[4], classes=classes), *batch(4))
        with FlopCounterMode(display=False) as counter:
            step.margins(0.1, method)
        return counter.get_total_flops()

    assert 5 * products(100) < products(1000) <= 10 * products(100)


def test_the_attack_raises_a_loss_of_ones_own():
    network, (x, y) = nn.Linear(4, 1), batch(4)
    step = Step(network, x, y)
    attacked = step.attack(0.1, loss=lambda outputs: outputs.sum())
    torch.testing.assert_close(attacked, (x + 0.1 * network.weight.sign()).clamp(0, 1))


def test_no_bound_depends_on_the_passes_that_ran_before():
    network, (x, y) = CNN([2], [3], [1], [4], batch_norm=True, shape=[1, 4, 4], classes=3), batch(1, 4, 4)
    other = torch.rand_like(x)

    def without_gradients(step):
        with torch.no_grad():
            step.forward(x)
            step.margins(0.1)

    def in_eval_mode(step):
        step.network.eval()
        step.forward(x)
        step.margins(0.1)
        step.network.train()

    found = []
    for before in (Step.box, Step.forward, without_gradients, in_eval_mode):
        step = Step(deepcopy(network), x, y)
        before(step, other) if before in (Step.box, Step.forward) else before(step)
        loss = F.cross_entropy(-step.margins(0.1), y)
        found.append((loss, gradients(loss, step.network)))
    torch.testing.assert_close(found[1:], found[:1] * 3)
    torch.testing.assert_close(step.outputs(0.0).lower, network(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("bounds_first", [False, True])
def test_bounds_and_a_forward_share_one_pass(bounds_first):
    network, (x, y) = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)), batch(4)
    step, other = Step(network, x, y), torch.rand_like(x)
    calls = [lambda: step.forward(other), lambda: step.margins(0.1, statistics=other)]
    for call in reversed(calls) if bounds_first else calls:
        call()
    assert network[0].num_batches_tracked == 1
    torch.testing.assert_close(network[0].running_mean, 0.1 * other.mean(0))


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return (8 * weight).round() / 8

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def assigned(layer):
    weight = torch.zeros(3, 4)
    weight[1:] = layer.weight[1:]
    return weight


def normalised_without_gradient(layer):
    with torch.no_grad():
        size = layer.weight.norm()
    return layer.weight / size


class Computed(nn.Linear):
    """A layer whose weight is a function of the layer. It counts its runs on one input, as traces are."""

    def __init__(self, weight_of):
        super().__init__(4, 3)
        self.weight_of = weight_of
        self.factor = 1.0
        self.register_buffer("order", torch.arange(4))
        self.traces = []

    def forward(self, x):
        self.traces += [1] * (len(x) == 1)
        return F.linear(x[:, self.order], self.factor * self.weight_of(self), self.bias)


def assert_bounds_are_the_network(network, x, y):
    ours, theirs = Step(network, x, y).outputs(0.0).lower, network(x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(gradients(F.cross_entropy(each, y), network) for each in (ours, theirs)))


@pytest.mark.parametrize(
    ("weight_of", "is_traced_once"),
    [
        (lambda layer: layer.weight, True),
        (lambda layer: torch.cat(layer.weight.T.chunk(2)[::-1]).T - layer.weight.detach().mean(), True),
        (normalised_without_gradient, True),
        (lambda layer: Rounded.apply(layer.weight), False),
        (lambda layer: layer.weight / layer.weight.max().item(), False),
        (assigned, False),
        (lambda layer: layer.weight * len(layer.weight[layer.weight > 0]), False),
    ],
)
def test_one_trace_follows_the_weights_where_it_can(weight_of, is_traced_once):
    network, (x, y) = Computed(weight_of), batch(4)
    for _ in range(3):
        assert_bounds_are_the_network(network, x, y)
        network.reset_parameters()
    assert (len(network.traces) == 1) == is_traced_once


def test_a_changed_network_is_traced_again():
    layer, (x, y) = Computed(lambda layer: layer.weight), batch(4)
    network = nn.Sequential(layer, nn.ReLU(), nn.Linear(3, 3))
    changes = [
        lambda: setattr(layer, "factor", 2.0),
        lambda: layer.order.copy_(torch.tensor([3, 1, 1, 0])),
        lambda: layer.order.data.copy_(torch.tensor([2, 2, 0, 1])),
        lambda: setattr(layer, "factor", np.float64(0.5)),
        lambda: setattr(layer, "factor", np.float64(1.5)),
        lambda: network.__setitem__(1, nn.Tanh()),
        lambda: network.register_forward_hook(lambda _, __, output: 3 * output),
        lambda: prune.random_unstructured(layer, "weight", 0.5),
        lambda: prune.random_unstructured(layer, "weight", 0.5),
        lambda: parametrizations.weight_norm(network[2]),
    ]
    assert_bounds_are_the_network(network, x, y)
    for change in changes:
        change()
        assert_bounds_are_the_network(network, x, y)


def test_weights_of_16_bits_are_trained_on_bounds():
    network, (x, y) = two_layers().bfloat16(), batch(4)
    loss = IBP(0.1)(network, x.bfloat16(), y)
    assert all(each.any() for each in gradients(loss, network))
    torch.testing.assert_close(loss, IBP(0.1)(network.float(), x.bfloat16().float(), y))


@pytest.mark.parametrize("term", [certlight.CrownIBP(0.01, (0, 2)), certlight.ReluStability(1, 0.01, tight=True)])
def test_a_transformer_is_bounded_under_autocast(term):
    network, (x, y) = certlight.ViT(2, 4, hidden=4, head=[4, 4], shape=[1, 4, 4], classes=3), batch(1, 4, 4)
    with torch.autocast("cpu"):
        mixed = term(network, x, y, epoch=1)
    torch.testing.assert_close(mixed, term(network, x, y, epoch=1), rtol=0.05, atol=0)
    assert all(each.isfinite().all() for each in gradients(mixed, network))


@pytest.mark.parametrize("epochs", [(1, 3), (2, 2)])
def test_a_ramp_takes_a_tensor(epochs):
    positions = torch.arange(0, 4, 0.125)
    assert Ramp(epochs)(positions).tolist() == pytest.approx([Ramp(epochs)(each) for each in positions.tolist()])


@pytest.mark.parametrize("method", ["ibp", "crown"])
def test_differentiable_bounds_have_the_slopes_of_the_proved_ones(method):
    network = two_layers().extend([nn.ReLU(), nn.Linear(3, 2)])
    lower = torch.rand(3, 4).requires_grad_()
    upper = lower.detach() + 0.5
    ours = certlight.bounds(network, lower, upper, method, differentiable=True)

    precise, corner = deepcopy(network).double(), lower.detach().double()

    def proved():
        return certlight.bounds(precise, corner, upper, method, arithmetic="real")

    torch.testing.assert_close(tuple(end.double() for end in ours), proved(), atol=1e-5, rtol=1e-5)
    (ours[1] - ours[0]).sum().backward()
    for tensor, gradient in ((corner, lower.grad), *((precise[i].weight, network[i].weight.grad) for i in (0, 2))):
        direction, widths = 1e-6 * torch.randn_like(tensor), []
        for move in (direction, -2 * direction):
            tensor.data += move
            low, high = proved()
            widths.append(float((high - low).sum()))
        tensor.data += direction
        assert (widths[0] - widths[1]) / 2 == pytest.approx(float((gradient * direction).sum()), rel=1e-3)


def test_differentiable_bounds_take_a_function_and_claim_no_arithmetic():
    layer = nn.Linear(2, 1)
    low, high = certlight.bounds(lambda x: 2 * layer(x), [[0, 0]], [[1, 3]], "ibp", differentiable=True)
    torch.testing.assert_close(gradients((high - low).sum(), layer)[0], torch.tensor([2, 6]) * layer.weight.sign())
    for options in ({"method": "exact"}, {"arithmetic": "float32"}):
        with pytest.raises(InputError, match="differentiable bounds take"):
            certlight.bounds(layer, [[0, 0]], [[1, 3]], differentiable=True, **options)


@pytest.mark.parametrize(
    ("outputs", "eps", "cause"),
    [
        (2, torch.full((3,), 0.1), "for samples or for inputs"),
        (2, -0.1, "from 0 up"),
        (2, [torch.zeros(3, 3), torch.ones(3, 3)], "not a list"),
        (1, 0.1, "only one"),
    ],
)
def test_what_has_no_one_meaning_is_refused(outputs, eps, cause):
    with pytest.raises(InputError, match=cause):
        Step(nn.Linear(3, outputs), torch.rand(3, 3), torch.zeros(3, dtype=torch.long)).margins(eps)
