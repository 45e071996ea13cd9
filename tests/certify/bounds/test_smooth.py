"""The smooth operations against sampled points, against the libraries that run them, and against a fine grid."""

from contextlib import closing

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import certlight
from certlight.certify.graph.functions import FUNCTIONS
from certlight.certify.graph.onnx_runtime import start_session
from certlight.certify.graph.ops import Curve, MatMul, Product, Softmax, Tuning
from certlight.certify.graph.values import Form, Interval
from certlight.certify.onnx_export import to_onnx
from certlight.certify.proofs import curves
from certlight.certify.search import race
from certlight.certify.search.plan import DEFAULT
from certlight.certify.solvers.pool import Pool
from tests.certify.graph import zoo
from tests.certify.proofs.folders import certify, statuses, steps_of

CURVES = [*((name, 1.0) for name in FUNCTIONS), *(("Pow", p) for p in (2.0, 3.0, 4.0, -1.0, -2.0, 0.5, -0.5, 1.3))]


def ranges(*shape, seed=0, widest=4):
    """Tiny, huge, and across the bends, which all lie within ±4."""
    rng = np.random.default_rng(seed)
    centre = rng.normal(size=shape) * 10.0 ** rng.choice([-8, 0, 0, 0.5, 0.5, 1.5, widest], shape)
    radius = 10.0 ** rng.uniform(-3, 1, shape) * rng.choice([0, 1e-12, 1, 1, 1, 1, 10.0**widest], shape)
    return Interval(torch.tensor(centre - radius), torch.tensor(centre + radius))


def inside(x, count):
    share = torch.rand(count, *x.lower.shape[1:], dtype=torch.float64, generator=torch.Generator().manual_seed(count))
    return torch.lerp(*x, (1.2 * share - 0.1).clamp(0, 1)).clamp(*x)


@pytest.mark.parametrize(("name", "exponent"), CURVES)
def test_lines_and_intervals_hold_and_are_tight(name, exponent):
    op, x = Curve(in_shape=(600,), shape=(600,), name=name, exponent=exponent), ranges(1, 600)
    envelope, y, points = op.relax(x), op.interval(x), inside(x, 500)
    values, usable = op.forward(points), (y.magnitude < 2.0**100)[0]
    rounded = 2.0**-48 * op.size(x)
    assert usable.sum() > 100 and ((y.lower - rounded <= values) & (values <= y.upper + rounded))[:, usable].all()

    theirs = curves.Curve((600,), curves.power(exponent) if name == "Pow" else curves.FUNCTIONS[name], 32)
    with np.errstate(all="ignore"):
        checkers = [theirs._lines(curves.Interval(*(end.numpy().T for end in x)), cell) for cell in (1, 4, 7)]
    everywhere = [envelope.left, envelope.middle, envelope.right, *(torch.tensor(each).mT for each in checkers)]
    for below, above in everywhere:
        holds = (below[0] * points + below[1] <= values + rounded) & (values - rounded <= above[0] * points + above[1])
        assert holds[:, usable].all()

    # On a short range the lines are of second order, where an interval is of first.
    short = Interval(torch.full((1, 600), 0.5, dtype=torch.float64), torch.full((1, 600), 0.501, dtype=torch.float64))
    (slope, offset) = op.relax(short).middle.diff(dim=0)[0]
    assert (slope * 0.5005 + offset).max() < 2e-5


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (Product(in_shape=(30,), shape=(30,)), [(30,), (30,)]),
        (MatMul(in_shape=(2, 3, 2), shape=(2, 3, 4)), [(2, 3, 2), (2, 2, 4)]),
        (Softmax(in_shape=(12, 3), shape=(12, 3)), [(12, 3)]),
        (Curve(in_shape=(30,), shape=(30,), name="Gelu"), [(30,)]),
    ],
)
@torch.no_grad()
def test_each_outputs_planes_hold_for_any_alpha(op, shapes, seed):
    x = [ranges(1, *shape, seed=10 * seed + i, widest=seed) for i, shape in enumerate(shapes)]
    points, eye = [inside(each, 2000 + i)[:2000] for i, each in enumerate(x)], torch.eye(np.prod(op.shape)).double()
    values, y, rounded = op.forward(*points), op.interval(*x), 2.0**-46 * op.size(*x)
    assert ((y.lower - rounded <= values) & (values <= y.upper + rounded)).all()
    form = Form(torch.cat([eye, -eye]).view(-1, *op.shape), op.shape)
    for tuning in (None, Tuning(torch.rand(form.coefficients.shape, generator=torch.Generator().manual_seed(seed)))):
        forms, constant = op.substitute(form, op.relax(*x), tuning)
        planes = constant + sum(p.flatten(1) @ f.coefficients.flatten(1).T for p, f in zip(points, forms, strict=True))
        assert (planes <= torch.cat([values + rounded, rounded - values], 1).flatten(1)).all()


@pytest.mark.parametrize(("name", "exponent"), CURVES)
def test_torch_and_onnx_runtime_are_as_accurate_as_is_assumed(name, exponent):
    op, x = Curve(in_shape=(20_000,), shape=(20_000,), name=name, exponent=exponent), ranges(1, 20_000).upper.float()
    run = nn.Softplus() if name == "Softplus" else zoo.Call(op.forward)
    point = Interval(x.double(), x.double())
    size = op.size(point)
    allowed, usable = op.float32_error(size, point, point), size < 2.0**100
    session = start_session(to_onnx(zoo.Call(lambda x: run(x).clamp(-1e38, 1e38)), torch.ones(1, 20_000)))
    for found in (run(x), torch.tensor(session.run(None, {"input": x.numpy()})[0])):
        assert ((found - op.forward(x.double())).abs() <= allowed / 2)[usable].all()


@pytest.fixture(scope="module")
def pool():
    with closing(Pool(1)) as shared:
        yield shared


def two_inputs(name):
    torch.manual_seed(0)
    layer = zoo.SMOOTH[name]()
    body = nn.Sequential(nn.Linear(2, zoo.SIZE), nn.Unflatten(1, zoo.SHAPE), layer, nn.Flatten()).eval()
    body.append(nn.Linear(body(torch.zeros(1, 2)).shape[1], 2))
    return body.requires_grad_(False)


@pytest.mark.parametrize("name", [name for name in zoo.SMOOTH if name != "transformer"])  # it has only these parts
def test_two_inputs_are_decided_on_both_sides_of_their_minimum(name, pool, tmp_path):
    model, x = two_inputs(name), torch.full((1, 2), 0.5)
    margins = -model(torch.cartesian_prod(*[torch.linspace(0, 1, 81)] * 2)).diff().flatten()
    step = max(2e-3, 0.01 * float(margins.max() - margins.min()))
    for shift, verdicts in ((step - margins.min(), {"certified"}), (-2 * step, {"falsified", "misclassified"})):
        model[-1].bias[0] += shift
        (record,) = certify(folder := tmp_path / min(verdicts), pool, model, x, 0.5, [0], arithmetic="real", timeout=30)
        assert record.verdict in verdicts and statuses(folder) == ["holds"]


@pytest.mark.parametrize("activation", [nn.Tanh(), nn.GELU(), zoo.Call(lambda x: x * x.roll(1, 1).relu())])
def test_many_inputs_are_branched_on_neurons(activation, pool, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 6), activation, nn.Linear(6, 2)).requires_grad_(False)
    model[0].bias.copy_(-model[0].weight.sum(1) / 2)
    x = torch.full((1, 20), 0.5)
    model[-1].bias[0] += 9
    (bounded,) = certify(None, pool, model, x, 0.5, [0], method="crown", objective="margin", attack=True)
    model[-1].bias[0] -= 0.9 * bounded.margin_lower + 0.1 * bounded.margin_upper
    (record,) = certify(tmp_path, pool, model, x, 0.5, [0], DEFAULT.with_knobs(most_axes=0))
    assert (record.verdict, record.decided_by) == ("certified", "branching") and statuses(tmp_path) == ["holds"]
    assert any(len(step.get("on", ())) for step in steps_of(tmp_path))


def test_input_splits_go_on_when_the_relus_are_all_split(pool, monkeypatch):
    monkeypatch.setattr(race.Race, "_whose_turn", lambda self, inputs, relus: relus)
    model = zoo.Call(lambda x: torch.cat([0.251 + 0 * x, (x - 0.1).relu() * (1.1 - x)], 1))
    assert certify(None, pool, model, torch.tensor([[0.5]]), 0.5, [0])[0].verdict == "certified"


@pytest.mark.parametrize("function", [torch.log, torch.sqrt, torch.reciprocal, lambda x: (300 * x).exp()])
def test_nothing_is_certified_where_a_function_may_be_undefined(function):
    model = zoo.Call(lambda x: torch.cat([function(x).sigmoid() + 2, 0 * x], 1))
    boxes = certlight.Box([[-0.5], [0.01]], [[0.7], [0.1]])
    records = certlight.verify(model, boxes, certlight.Label([0, 0]))
    assert [record.verdict for record in records] == ["unknown", "certified"]


@pytest.mark.parametrize("term", [certlight.IBP(0.02), certlight.CrownIBP(0.02)])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_a_vit_is_trained_on_its_bounds(term, layer_norm):
    torch.manual_seed(0)
    network = certlight.ViT(2, 4, hidden=6, layer_norm=layer_norm, shape=[1, 4, 4], classes=3)
    x, y = torch.rand(5, 1, 4, 4), torch.arange(5) % 3
    loss = term(network, x, y)
    loss.backward()
    assert loss > nn.functional.cross_entropy(network(x), y)
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in network.parameters())


def test_a_lipschitz_constant_where_there_is_one():
    x = torch.zeros(1, 3)
    constants = [certlight.Lipschitz.constant(zoo.Call(f), x) for f in (torch.sigmoid, nn.GELU(), torch.square)]
    assert constants == pytest.approx([0.25, 1.129, np.inf], rel=1e-6)
    attention = zoo.Call(lambda x: F.scaled_dot_product_attention(x, x, x).flatten(1))
    assert certlight.Lipschitz(eps=0.01)(attention, torch.rand(1, 3, 2))[0].verdict == "unknown"
    for function in (each for each in FUNCTIONS.values() if each.steepest < np.inf):
        points = torch.linspace(-9, 9, 20_001, dtype=torch.float64, requires_grad=True)
        (slopes,) = torch.autograd.grad(function.value(points).sum(), points)
        assert slopes.abs().max() <= function.steepest and torch.allclose(slopes, function.slope(points))


def test_tan_has_bounds_only_between_its_poles():
    lower = torch.tensor([[-1.5], [1.6], [1.5], [-1.0], [0.1]])
    upper = torch.tensor([[1.5], [4.7], [1.6], [5.0], [6.4]])
    low, high = certlight.bounds(zoo.Call(torch.tan), lower, upper)
    assert torch.allclose(torch.cat([low[:2], high[:2]]), torch.cat([lower[:2], upper[:2]]).double().tan(), rtol=1e-4)
    assert low[2:].isinf().all() and high[2:].isinf().all()


@pytest.mark.parametrize("length", [lambda x: x.norm(dim=1), lambda x: (x[:, 0] ** 2 + x[:, 1].square()).sqrt()])
def test_a_length_is_bounded_around_zero(length, tmp_path):
    def model(x):
        return (length(x) - x[:, 0] / 2)[:, None]  # from 0 at the origin to √2 + ½ at two corners

    box = certlight.Box([[-1.0, -1]] * 3, [[1.0, 1]] * 3)
    limits = certlight.Within([-0.01, 0.01, -0.01], [1.92, 1.92, 1.91])
    records = certlight.verify(model, box, limits, attack=False, workers=1, proofs=tmp_path)
    assert [record.verdict for record in records] == ["certified", "falsified", "falsified"]
    assert statuses(tmp_path) == ["holds"] * 3


def test_a_root_of_what_may_be_negative_has_no_bounds():
    _, high = certlight.bounds(lambda x: (x.square() - 1e-3).sqrt(), [[-1.0]], [[1.0]])
    assert high.isinf().all()
