"""A fuzzer of questions: formulas, two runs, monotonicity, derivatives and least values, on networks of two inputs.

The truth is the network itself, in float64 on a grid. Limits are drawn close to what the grid shows, on either side.
"""

import copy
import random
from collections import Counter
from tempfile import TemporaryDirectory

import torch
from torch import nn

from certlight import Box, Monotone, SameAs, Unaffected, check, minimize, verify
from tests.certify.graph.zoo import Call

SIDE = 41  # points of the grid, along each input
ACTIVATIONS = [nn.ReLU, nn.ReLU, nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.Sigmoid, nn.Softplus]
STEPS = [torch.floor, torch.ceil, torch.round, torch.trunc, torch.sign, lambda x: x.long().to(x)]
STEPS += [lambda x: torch.fake_quantize_per_tensor_affine(x, 0.25, 3, 0, 15)]


class Draw:
    def __init__(self, seed):
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        width, activation = self.random.randint(2, 5), self.random.choice(ACTIVATIONS)
        hidden = [layer for _ in range(self.random.randint(0, 1)) for layer in (nn.Linear(width, width), activation())]
        self.model = nn.Sequential(nn.Linear(2, width), activation(), *hidden, nn.Linear(width, 1))
        self.model.requires_grad_(False)
        self.model[0].weight.mul_(3), self.model[-1].weight.mul_(10 ** self.random.uniform(-2, 2))
        lower = torch.randn(1, 2)
        self.box = Box(lower, lower + 0.1 + 2 * torch.rand(1, 2))
        steps = torch.linspace(0, 1, SIDE, dtype=torch.float64)
        self.grid = torch.lerp(*self.box.box, torch.cartesian_prod(steps, steps))

    @property
    def exact(self):
        return copy.deepcopy(self.model).double()

    def near(self, values):
        """A limit just above or below the largest of the `values`."""
        spread = float(values.max() - values.min() + values.abs().max() / 10) + 1e-3
        return float(values.max()) + spread * self.random.choice([-1, 1]) * 10 ** self.random.uniform(-2.5, -1)


def slopes(model, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]


# Each gives the arguments of `verify`, whether the grid refutes it, and the test of a counterexample.


def stepped(draw):
    """A formula about a network with a function that jumps."""
    step = draw.random.choice(STEPS)
    draw.model.insert(1, Call(lambda x: step(x) + x / 4))
    return formula(draw)


def formula(draw):
    level = float(draw.grid.sum(1).quantile(draw.random.uniform(0.1, 0.9)))
    limit = draw.near(draw.exact(draw.grid[draw.grid.sum(1) <= level]))

    def holds(x, model=draw.model):
        return ~((x.sum(1) <= level) & (model(x)[:, 0] >= limit))

    return (holds, draw.box), not holds(draw.grid, draw.exact).all(), lambda x: not holds(x.float())


def derivative(draw):
    limit = draw.near((slopes(draw.exact, draw.grid) * draw.grid).sum(1).detach())

    def holds(x, model=draw.model):
        return (slopes(model, x) * x).sum(1) < limit

    return (holds, draw.box), not holds(draw.grid, draw.exact).all(), lambda x: not holds(x.float())


def same_as(draw):
    other = copy.deepcopy(draw.model)
    for weight in other.parameters():
        weight.mul_(1 + 10 ** draw.random.uniform(-3, -1) * torch.randn_like(weight))
    gaps = (copy.deepcopy(other).double()(draw.grid) - draw.exact(draw.grid)).abs()
    limit = abs(draw.near(gaps))
    arguments = draw.model, draw.box, SameAs(other, limit)
    return arguments, gaps.max() > limit, lambda x: (other(x.float()) - draw.model(x.float())).abs() > limit


def unaffected(draw):
    values = draw.exact(draw.grid).view(SIDE, SIDE)
    gaps = values.amax(1) - values.amin(1)
    limit = abs(draw.near(gaps))

    def refutes(x):
        return (draw.model(x[:, [0, 2]].float()) - draw.model(x[:, :2].float())).abs() > limit

    return (draw.model, draw.box, Unaffected([1], limit)), gaps.max() > limit, refutes


class Tilted(nn.Module):
    def __init__(self, model, tilt):
        super().__init__()
        self.model, self.tilt = model, tilt

    def forward(self, x):
        return self.model(x) + self.tilt * x[:, 1:]


def monotone(draw):
    sign = draw.random.choice([1, -1])
    if draw.random.random() < 0.3:  # by construction, or but for one weight
        for layer in draw.model[::2]:
            layer.weight.abs_()
        draw.model[-1].weight.mul_(sign)
        draw.model[0].weight[0, 1] *= draw.random.choice([1, -0.3])
    else:
        draw.model = Tilted(draw.model, sign * draw.near(-sign * slopes(draw.exact, draw.grid)[:, 1].detach()))
    rises = sign * draw.exact(draw.grid).view(SIDE, SIDE).diff(dim=1)

    def refutes(x):
        return x[0, 2] > x[0, 1] and sign * (draw.model(x[:, [0, 2]].float()) - draw.model(x[:, :2].float())) < 0

    return (draw.model, draw.box, Monotone(1, sign > 0)), rises.min() < -1e-11, refutes


def least_value(draw, options):
    (least,) = minimize(draw.model, draw.box, gap=1e-3, **options)
    faults = ["false bound"] * (least.lower > draw.exact(draw.grid).min())
    faults += ["false value"] * (abs(float(draw.exact(least.point[None])) - least.upper) > 1e-9)
    return "timeout" if least.reason else "found", faults


def verdict(question, draw, options):
    arguments, is_false, refutes = question(draw)
    (record,) = verify(*arguments, **options)
    if record.verdict == "falsified":
        x = torch.from_numpy(record.counterexample)[None]
        inside = (draw.box.lower <= x[:, :2]).all() and (x[:, :2] <= draw.box.upper).all()
        return "falsified", [] if inside and refutes(x) else ["false counterexample"]
    if record.verdict == "certified":
        return "certified", ["false certificate"] if is_false else []
    return "timeout" if record.reason == "timeout" else "unknown", []


QUESTIONS = [formula, stepped, derivative, same_as, unaffected, monotone, least_value]


def fuzz(seed):
    """Counts by question and verdict, and a line for each fault."""
    draw, question = Draw(seed), QUESTIONS[seed // 3 % len(QUESTIONS)]
    with TemporaryDirectory() as folder:
        options = {"attack": draw.random.random() < 0.3, "search": "branching", "timeout": 3, "proofs": folder}
        found, faults = least_value(draw, options) if question is least_value else verdict(question, draw, options)
        audit = check(folder)
    # A counterexample that only rounding bears out has no evidence.
    if "fails" in {outcome.status for outcome in audit.outcomes} or (
        found in ("certified", "found") and not audit.holds
    ):
        faults.append("unconfirmed")
    return Counter([(question.__name__, found)]), [f"{fault}: {question.__name__}, seed {seed}" for fault in faults]
