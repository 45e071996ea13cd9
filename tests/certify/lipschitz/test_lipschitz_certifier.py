"""Constants against Jacobians, and radii against true distances."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from certlight import InputError
from certlight.certify.lipschitz.certifier import Lipschitz
from certlight.certify.lipschitz.constants import Constants
from certlight.certify.lowering import lower

X = torch.rand(40, 2, 6, 6, generator=torch.Generator().manual_seed(0))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def max_min(x):
    a, b = x.chunk(2, 1)
    return torch.cat([torch.maximum(a, b), torch.minimum(a, b)], 1)


AFFINE = {
    "dense": lambda: nn.Linear(6, 4),
    "dense, batch norm": lambda: nn.Sequential(nn.Flatten(), nn.Linear(72, 9), nn.BatchNorm1d(9)),
    "conv": lambda: nn.Conv2d(2, 4, 3, 2, 2, 2, 2),
    "conv, batch norm": lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)),
    "conv, scale by pixel": lambda: Apply(lambda x, conv: conv(x) * torch.arange(4.0), nn.Conv2d(2, 3, 3)),
    "reflected conv": lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"),
    "normalisation": lambda: Apply(lambda x: (x - 0.4) / torch.tensor([0.2, -0.1]).view(2, 1, 1)),
    "average": lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "mean": lambda: Apply(lambda x: x.mean((2, 3))),
    "copies": lambda: Apply(lambda x: F.pad(x, (2, 2, 1, 1), "replicate")),
    "doubled": lambda: Apply(lambda x: x + x),
    "affine residual": lambda: Apply(lambda x, conv: x - 2 * conv(x), nn.Conv2d(2, 2, 3, padding=1)),
}
LAYERS = AFFINE | {
    "relu": nn.ReLU,
    "leaky relu": lambda: nn.LeakyReLU(0.3),
    "max-min": lambda: Apply(max_min),
    "max-pool": lambda: nn.MaxPool2d(2),
    "overlapping max-pool": lambda: nn.MaxPool2d(3, 1, 1),
    "residual": lambda: Apply(lambda x, conv: x + conv(x.relu()), nn.Conv2d(2, 2, 3, padding=1)),
    "shared by batch norm": lambda: Apply(
        lambda x, conv, norm: norm(z := conv(x)) + z, nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2)
    ),
}


def randomised(*layers):
    model = nn.Sequential(*layers).eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.weight.data.normal_()
            module.running_mean.normal_()
            module.running_var.uniform_(0.01, 1)
    return model


def classifier(*layers):
    body = randomised(*layers, nn.Flatten())
    return body.append(nn.Linear(body(X).shape[1], 4))


def jacobians(model, x):
    return torch.func.vmap(torch.func.jacrev(lambda image: model(image[None])[0]))(x).flatten(2).detach()


def two_classes(weight, bias):
    layer = nn.Linear(len(weight[0]), 2)
    layer.weight.data, layer.bias.data = torch.tensor(weight), torch.tensor(bias)
    return layer


@pytest.mark.parametrize("name", LAYERS)
def test_no_slope_exceeds_the_constant(name):
    torch.manual_seed(0)
    # The leaky ReLU is the identity, but keeps the layer from being multiplied out with the last one.
    model = randomised(LAYERS[name](), nn.LeakyReLU(1.0), nn.Flatten())
    constant = Lipschitz.constant(model, X)
    seen = float(torch.linalg.matrix_norm(jacobians(model.double(), 2 * X[:10].double() - 1), 2).max())
    assert seen <= constant <= 2.1 * seen
    if "batch norm" in name and name in AFFINE:
        assert constant == pytest.approx(seen)


@pytest.mark.parametrize("seed", range(5))
def test_no_margin_of_a_deep_network_is_steeper_than_its_constant(seed):
    torch.manual_seed(seed)
    names = ["normalisation", "residual", "max-min", "overlapping max-pool", "shared by batch norm", "leaky relu"]
    model = classifier(*(LAYERS[name]() for name in names[seed:]))
    slopes = Constants(lower(model, X, torch.float64), X.device).margins
    rows = jacobians(model.double(), X.double())
    assert ((rows[:, :, None] - rows[:, None]).norm(dim=-1) <= slopes).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", AFFINE)
def test_a_linear_models_radius_is_its_true_distance(name, device):
    torch.manual_seed(0)
    model = classifier(AFFINE[name]())
    y = model(X).argmax(1)
    records, rounded = (Lipschitz(arithmetic=kind)(model.to(device), X, y) for kind in ("real", "float32"))
    rows = jacobians(model.cpu().double(), X[:1].double())[0]
    logits = model(X.double()).detach()
    distances = ((logits.amax(1, keepdim=True) - logits) / (rows[y, None] - rows).norm(dim=-1)).nan_to_num(math.inf)
    distances = distances.amin(1).clamp(max=math.sqrt(72))
    radii = torch.tensor([record.radius for record in records], dtype=torch.float64)
    assert (radii <= distances).all()
    assert radii.tolist() == pytest.approx(distances.tolist(), abs=1e-7)
    assert all(
        0 <= real.radius - record.radius < 1e-4 * (1 + real.radius)
        for real, record in zip(records, rounded, strict=True)
    )


def test_the_last_layer_counts_by_its_row_differences():
    model = nn.Sequential(nn.ReLU(), two_classes([[100.0, 3.0, 0.0], [100.0, 0.0, 4.0]], [0.0, 0.0]))
    (record,) = Lipschitz(0.25, arithmetic="real")(model, torch.tensor([[0.5, 1.0, 0.25]]), torch.tensor([0]))
    assert 0.399 < record.radius < 2 / 5
    assert record.margin_lower == pytest.approx(2 - 0.25 * 5)
    assert (record.verdict, record.decided_by) == ("certified", "lipschitz")


def test_verdicts_follow_eps_and_radii_do_not():
    model, x = two_classes([[0.0], [1.0]], [0.5, 0.0]), torch.tensor([[0.9], [0.6], [0.5], [0.1]])
    y = torch.tensor([1, 1, 0, 1])
    free, asked = Lipschitz()(model, x, y), Lipschitz([0.3, 0.05])(model, x, y)
    assert [r.verdict for r in free] == ["certified", "certified", "unknown", "misclassified"]
    assert [r.verdict for r in asked] == ["certified", "unknown", "unknown", "misclassified"]
    assert [r.radius for r in free] == [r.radius for r in asked]
    assert [r.radius for r in free] == [pytest.approx(0.4, abs=1e-5), pytest.approx(0.1, abs=1e-5), None, None]
    assert "smaller radius" in asked[1].reason


def test_equal_rows_cover_every_image():
    model = two_classes([[1.0] * 4, [1.0] * 4], [1.0, 0.0])
    assert Lipschitz()(model, torch.zeros(1, 4), torch.tensor([0]))[0].radius == 2


@pytest.mark.parametrize("weight", [1e17, 3e38, math.nan])
def test_nothing_is_certified_where_float32_may_decide(weight):
    hidden = two_classes([[1.0], [1.0]], [0.0, 0.0])
    model = nn.Sequential(hidden, two_classes([[weight, -weight], [0.0, 0.0]], [1.0, 0.0]))
    (record,) = Lipschitz()(model, torch.tensor([[0.7]]), torch.tensor([0]))
    assert record.verdict != "certified"
    assert record.radius is None
    json.dumps(record.to_row(), allow_nan=False)


def test_rounding_is_covered_and_does_not_explode_with_depth():
    torch.manual_seed(0)
    dense = [nn.Linear(72, 72) for _ in range(12)]
    for layer in dense:
        nn.init.orthogonal_(layer.weight)
    model = classifier(nn.Flatten(), *(part for layer in dense for part in (layer, nn.ReLU())))
    graph = lower(model, X, torch.float64)
    values, y = graph.propagate(X.double(), lambda node, x: node.op.forward(*x)), torch.zeros(40, dtype=torch.long)
    allowed = Constants(graph, X.device).rounding(values, y, torch.zeros(40).double(), "float32")
    error = model(X) - values[-1]
    assert ((error - error[:, :1]).abs() <= allowed).all()
    assert allowed.max() < 1e-3


@pytest.mark.parametrize("eps", [None, 1.58, [1.0, 2.0]])
def test_settings_rebuild_the_certifier(eps):
    rebuilt = Lipschitz(**Lipschitz(eps, arithmetic="real").settings())
    assert json.loads(json.dumps(rebuilt.settings())) == {"eps": eps, "arithmetic": "real"}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Lipschitz(-1), "eps"),
        (lambda: Lipschitz(math.nan), "eps"),
        (lambda: Lipschitz()(classifier(nn.Softshrink()), X), "Softshrink"),
        (lambda: Lipschitz()(classifier(), X, torch.full((40,), 4)), "4 outputs"),
    ],
)
def test_bad_input(action, message):
    with pytest.raises(InputError, match=message):
        action()


def test_a_step_has_no_bound_and_the_records_say_so():
    model = nn.Sequential(nn.Flatten(), nn.Linear(72, 4), Apply(torch.sign), nn.Linear(4, 2))
    assert {record.reason for record in Lipschitz()(model, X[:3])} == {"the Lipschitz bound is infinite"}
