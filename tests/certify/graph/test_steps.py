"""Functions that jump, against the model itself on grids and against closed forms. The attack is off."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import certlight
from certlight import Box, InputError, SameAs, Within, bounds, load_onnx, verify
from tests.certify.graph.zoo import Call
from tests.certify.proofs.folders import mlp, statuses

OPTIONS = {"attack": False, "workers": 1, "timeout": 20}
SCALES, ZEROS = torch.tensor([0.3, 0.07]), torch.tensor([1, -2], dtype=torch.int32)
STEPS = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round": torch.round,
    "trunc": torch.trunc,
    "sign": torch.sign,
    "above": lambda x: (x > 0.5).float(),
    "at least": lambda x: x * (x >= 1),
    "below the other": lambda x: (x < x.flip(1)).to(x) + (x >= 0.5).double(),
    "equal": lambda x: (x == 1).float() - (x != 0).float(),
    "logic": lambda x: (((x > 0) & ~(x > 1)) | (x < -2)).float(),
    "where": lambda x: torch.where(x > 0.25, x.square(), -1.0),
    "long": lambda x: x.long().float(),
    "whole numbers compared": lambda x: (x.round().int() == 1).flip(1).float(),
    "bool": lambda x: x.relu().bool().float(),
    "argmax": lambda x: torch.cat([x, 1 - x, x.relu() - 0.25], 1).view(-1, 3, 2).argmax(1).float(),
    "argmin": lambda x: x * (torch.cat([x, x / 2, x.flip(1) + 1], 1).argmin(1, keepdim=True) == 1),
    "of constants": lambda x: x + (torch.arange(2.0) / 2).round() + torch.where(torch.ones(2) > 0, 1.0, 2.0),
    "quantised": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.25, 2, 0, 7),
    "quantised by channel": lambda x: torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS, 1, -8, 7),
}


@pytest.mark.parametrize("name", STEPS)
def test_bounds_hold_at_every_jump_and_meet_between(name):
    model = Call(lambda x: STEPS[name](x) - 0.7 * x)
    lower = torch.tensor([[-3.0, 0], [0.5, 1], [-1.5, -0.5], [0, 0.125], [1, 2.5], [1.31, -0.41]])
    upper = lower + torch.tensor([6, 0.5, 1, 0, 0, 0.001])[:, None]
    shares = torch.cartesian_prod(*[torch.linspace(0, 1, 49, dtype=torch.float64)] * 2)
    points = torch.lerp(lower[:, None].double(), upper[:, None].double(), shares).float()
    values = model(points.flatten(0, 1)).view(len(lower), -1, 2)
    for method, arithmetic in (("ibp", "real"), ("crown", "real"), ("alpha_crown", "float32")):
        low, high = bounds(model, lower, upper, method, arithmetic=arithmetic)
        slack = 1e-6 if arithmetic == "real" else 0
        assert (low - slack <= values.amin(1)).all() and (values.amax(1) <= high + slack).all()
        assert (high - low)[-1].max() < 0.01


@pytest.mark.parametrize("name", ["floor", "sign", "where", "quantised", "argmax"])
def test_both_sides_of_the_greatest_value(tmp_path, name):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(2, 2), Call(lambda x: STEPS[name](2 * x) + x), nn.Linear(2, 1))
    values = model(torch.cartesian_prod(*[torch.linspace(-1, 1, 400)] * 2)).detach()
    for shift, expected in ((0.02, "certified"), (-0.02, "falsified")):
        limits = Within([[-100.0]], values.max().view(1, 1) + shift)
        (record,) = verify(model, Box([[-1.0, -1]], [[1.0, 1]]), limits, proofs=tmp_path / expected, **OPTIONS)
        assert (record.verdict, statuses(tmp_path / expected)) == (expected, ["holds"])


@pytest.mark.parametrize(("limit", "holds"), [(0.32, True), (0.28, False)])
def test_a_floor_is_split_where_the_inputs_are_many(tmp_path, limit, holds):
    # With p from 0.6 to 1.4, floor(p) − 0.7 p is greatest at p = 1. Any one line is 0.02 above that, or more.
    def model(x):
        p = x.mean(1, keepdim=True)
        return p.floor() - 0.7 * p

    box = Box(torch.full((1, 70), 0.6), torch.full((1, 70), 1.4))
    (record,) = verify(model, box, Within([[-0.72]], [[limit]]), proofs=tmp_path, search="branching", **OPTIONS)
    assert (record.verdict == "certified") == holds and (not holds or statuses(tmp_path) == ["holds"])


def test_a_cast_that_may_wrap_around_gives_no_bounds():
    model = Call(lambda x: x.to(torch.uint8).float())
    low, high = bounds(model, [[1.5], [200.0], [-3.0]], [[2.5], [300.0], [2.0]])
    assert [low[0].item(), high[0].item()] == pytest.approx([1, 2], abs=1e-3) and low[1:].isinf().all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.to(torch.int8) * 100).float(),
        lambda x: ((x > 0) + (x > 1)).float(),
        lambda x: (x.int() & x.int().flip(1)).float(),
        lambda x: (x.byte() < 300).float(),
        lambda x: (x.long() <= torch.ones(2, dtype=torch.half)).float(),
        lambda x: x.unsqueeze((x[0, 0] > 0).long()).flatten(1),
        lambda x: x.view(torch.int32).float(),
        lambda x: x.int().view(torch.float32),
        lambda x: x[x > 0].sum().view(1, 1),
        lambda x: x[:, x[0].clamp(0, 1).long()],
        lambda x: x.round(decimals=1),
        lambda x: x.gather(1, x.argmax(1, keepdim=True)),
        lambda x: torch.where(x > 0, x, -torch.inf),
        lambda x: x if (x[0, 0] > 0) else -x,
    ],
)
def test_other_uses_of_whole_numbers_are_refused(function):
    with pytest.raises(InputError):
        bounds(Call(function), [[0.5, 0.5]], [[1.0, 1.0]])


def test_a_quantised_network_is_held_to_its_original(tmp_path):
    model = mlp(4, 16, 1, 0, 0)
    quantised = copy.deepcopy(model)
    quantised.insert(2, Call(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.05, 0, 0, 255)))
    box = Box(-torch.ones(1, 4), torch.ones(1, 4))
    worst = 0.025 * float(model[-1].weight.abs().sum(1).max())
    (record,) = verify(model, box, SameAs(quantised, 1.5 * worst), proofs=tmp_path, **OPTIONS)
    assert (record.verdict, statuses(tmp_path)) == ("certified", ["holds"])
    assert verify(model, box, SameAs(quantised, worst / 5), **OPTIONS)[0].verdict == "falsified"


def test_a_cast_to_float32_may_move_an_input_over_a_jump():
    model = nn.Sequential(Call(lambda x: x.float().floor().double()), nn.Linear(1, 1, bias=False).double())
    model[1].weight.data.fill_(1)
    ends = torch.tensor([[0.2], [1 - 1e-9]], dtype=torch.float64)
    assert bounds(model, ends[:1], ends[1:])[1] >= model(ends).max() == 1


def test_a_cast_to_float32_is_charged_where_nothing_else_rounds():
    model = Call(lambda x, _: x.float().relu(), (1,)).double()
    ends = torch.tensor([[0.2], [1 - 1e-9]], dtype=torch.float64)
    assert bounds(model, ends[:1], ends[1:])[1].item() >= model(ends).max().item() == 1


def test_a_least_value_is_not_taken_from_the_wrong_side_of_a_jump():
    (least,) = certlight.minimize(lambda x: -x.round(), Box([[0.0]], [[0.5]]), timeout=1)
    assert least.lower <= 0 == least.upper


def test_a_computed_constant_keeps_its_type_in_a_comparison():
    layer = nn.Linear(40, 1).requires_grad_(False)
    layer.weight.fill_(0.1), layer.bias.fill_(0)
    model = Call(lambda x: (x > layer(torch.ones(1, 40)).to(torch.float32)).float())
    assert torch.cat(bounds(model, [[2.0], [4.1]], [[3.9], [5.0]]), 1).tolist() == [
        pytest.approx([k, k], abs=1e-4) for k in (0, 1)
    ]


def test_a_file_of_steps(tmp_path):
    node = helper.make_node
    nodes = [node(kind, ["x"], [kind]) for kind in ("Sign", "Floor", "Ceil", "Round")]
    nodes += [node("Greater", ["x", "half"], ["a"]), node("LessOrEqual", ["x", "two"], ["b"])]
    nodes += [node("Not", ["a"], ["c"]), node("And", ["c", "b"], ["d"]), node("Cast", ["d"], ["e"], to=1)]
    nodes += [node("Where", ["a", "Floor", "Ceil"], ["f"]), node("Sum", ["Sign", "Round", "e", "f"], ["y"])]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 1])] for name in "xy"]
    constants = [numpy_helper.from_array(np.float32(value), name) for name, value in (("half", 0.5), ("two", 2))]
    graph = helper.make_graph(nodes, "g", *ends, constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 16)], ir_version=8), tmp_path / "m.onnx")
    x = [[-1.7], [0.2], [0.7], [2.6]]
    low, high = certlight.bounds(load_onnx(tmp_path / "m.onnx"), x, x)
    assert low.flatten().tolist() == pytest.approx([-3, 3, 2, 6], abs=1e-3) == high.flatten().tolist()


@pytest.mark.parametrize(("kind", "length"), [("ArgMax", 1), ("ArgMax", 6), ("ArgMin", 3)])
@pytest.mark.parametrize("last", [0, 1])
def test_the_place_of_an_extreme_in_a_file_breaks_ties_as_the_runtime_does(save, kind, last, length):
    place = helper.make_node(kind, ["x"], ["place"], axis=-2, keepdims=last, select_last_index=last)
    model = load_onnx(save([place, helper.make_node("Cast", ["place"], ["y"], to=1)], (1, length, 2)))
    x = torch.randint(-1, 2, (60, length, 2), generator=torch.Generator().manual_seed(0)).float()
    found, (low, high) = model.original(x), bounds(model, x, x, "ibp")
    assert (model(x).round() == found).all() and ((low <= found) & (found <= high)).all()
    apart = x + torch.arange(length)[:, None] / 10
    assert bounds(model, apart, apart + 0.01, "ibp")[1].round().equal(model.original(apart).double())


def test_a_file_that_ends_in_argmax_still_gives_its_class(save):
    path = save([helper.make_node("ArgMax", ["x"], ["y"], axis=1)], (1, 3))
    proto = onnx.load(path)
    proto.graph.output[0].type.tensor_type.elem_type = TensorProto.INT64
    onnx.save(proto, path)
    model, x = load_onnx(path), torch.tensor([[0.1, 0.9, 0.5]])
    assert model(x).dtype == torch.int64
    records = [certlight.Verifier(eps)(model, x, torch.tensor([1]))[0] for eps in (0.19, 0.21)]
    assert [record.verdict for record in records] == ["certified", "falsified"]


def test_a_network_that_chooses_an_expert_by_argmax(tmp_path):
    def model(x):
        chosen = x.argmax(1, keepdim=True) == torch.arange(3)
        return (chosen * (x - x.mean(1, keepdim=True))).sum(1, keepdim=True)

    box = Box([[0.0, 0, 0]], [[1.0, 1, 0.2]])  # the largest less the mean is greatest at (1, 0, 0)
    for limit, expected in ((2 / 3 + 0.02, "certified"), (2 / 3 - 0.02, "falsified")):
        (record,) = verify(model, box, Within(-1, limit), proofs=tmp_path / expected, **OPTIONS)
        assert (record.verdict, statuses(tmp_path / expected)) == (expected, ["holds"])
