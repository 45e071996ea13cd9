"""A fuzzer of regions that can be listed: whole numbers, categories and tokens, before networks that may jump.

The truth is the model itself on every member. Limits and ties are drawn close to what the members give, on either side.
"""

import random
from collections import Counter
from itertools import product
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from torch import nn

from certlight import Box, Label, OneHot, Tokens, Within, check, verify
from tests.certify.fuzzer import STYLES
from tests.certify.graph.zoo import Call

SAMPLES = 6
ACTIVATIONS = [
    *[torch.relu] * 4,
    torch.tanh,
    torch.atan,
    lambda x: x.tanh().tan(),
    torch.floor,
    torch.round,
    torch.sign,
    lambda x: torch.where(x > 0.3, x, -1.0),
    lambda x: torch.fake_quantize_per_tensor_affine(x, 0.25, 3, 0, 15),
    lambda x: x + x.argmax(1, keepdim=True).to(x),
    lambda x: x * (x.argmin(1, keepdim=True) != torch.arange(x.shape[1])),
]


def network(inputs):
    layers = []
    for width in (random.randint(2, 6) for _ in range(random.randint(1, 2))):
        layers += [nn.Linear(inputs, width), Call(random.choice(ACTIVATIONS))]
        inputs = width
    model = nn.Sequential(*layers, nn.Linear(inputs, 2)).requires_grad_(False)
    for layer in model[::2]:
        layer.weight.mul_(3)
        if random.random() < 0.2:  # then many values lie right on a jump, or tie
            layer.weight.round_(), layer.bias.round_()
        elif random.random() < 0.3:
            random.choice(STYLES)(layer.weight)
    return model


def listed(lower, upper):
    """The points of each box whose sides are whole or fixed."""
    return [
        torch.tensor(list(product(*([a + k for k in range(int(b - a) + 1)] for a, b in zip(*ends, strict=True)))))
        for ends in zip(lower.tolist(), upper.tolist(), strict=True)
    ]


# Each gives the model and the region to verify, each sample's members, and the function of those that is meant.


def whole_numbers():
    inputs = random.randint(1, 4)
    lower = torch.randint(-4, 3, (SAMPLES, inputs)).float() + random.choice([0, 0, 1000])
    upper = lower + torch.randint(0, 4, lower.shape)
    middle = float(lower.mean().round())
    model = nn.Sequential(Call(lambda x: x - middle), *network(inputs))
    room = random.choice([0, 0.9])
    return model, Box(lower - room, upper + room, whole=range(inputs)), listed(lower, upper), model


def categories():
    sizes = [*random.sample([0, 0, 2, 3, 4, 7], 2), random.randint(1, 5)]
    is_category = torch.tensor(sizes) > 0
    lower = torch.where(is_category, 0, torch.randn(SAMPLES, 3))
    upper = torch.where(is_category, torch.tensor(sizes) - 1, lower)
    fixed = is_category & (torch.rand(SAMPLES, 3) < 0.3)
    lower = torch.where(fixed, upper, lower)
    model = network(sum(size or 1 for size in sizes))

    def meant(x):
        columns = (F.one_hot(x[:, i].long(), size).to(x) if size else x[:, [i]] for i, size in enumerate(sizes))
        return model(torch.cat(list(columns), 1))

    region = Box(lower, upper, whole=is_category.nonzero().flatten().tolist())
    return nn.Sequential(OneHot(sizes), *model), region, listed(lower, upper), meant


class Reader(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.words, self.pads = nn.Embedding(9, 2).requires_grad_(False), random.random() < 0.5
        self.rest = network(2 * length)

    def __getitem__(self, place):
        return self.rest[place]

    def forward(self, ids):
        x = self.words(ids)
        return self.rest((x * (ids != 0).to(x)[..., None] if self.pads else x).flatten(1))


def tokens():
    length = random.randint(1, 4)
    choices = [[random.sample(range(9), random.randint(1, 3)) for _ in range(length)] for _ in range(SAMPLES)]
    model = Reader(length)
    return model, Tokens(choices), [torch.tensor(list(product(*sets))) for sets in choices], model


def outputs(function, members):
    """One at a time, as a counterexample is run."""
    return torch.cat([function(member[None]) for member in members]).double()


def limits(model, members, meant):
    """A specification, and for a sample's outputs the least of its margins."""
    values = [outputs(meant, each) for each in members]
    low, high = (torch.stack([end(each, 0) for each in values]) for end in (torch.amin, torch.amax))
    sizes = high - low + high.abs() / 10 + 1e-3
    rooms = sizes * 10 ** (5 * torch.rand(1, SAMPLES, 1) - 6) * torch.where(torch.rand(2, SAMPLES, 2) < 0.15, -1, 1)
    low, high = torch.stack([low - rooms[0], high + rooms[1]]).sort(0).values
    return Within(low, high), lambda sample, y: torch.minimum(y - low[sample], high[sample] - y).min()


def labels(model, members, meant):
    """One sample's least margin is brought close to zero."""
    margins = -outputs(meant, random.choice(members)).diff()
    model[-1].bias[0] -= margins.min() + (margins.abs().max() + 1e-3) * random.choice([-1e-3, -1e-6, 0, 1e-6, 1e-3])
    return Label([0] * SAMPLES), lambda sample, y: (-y.diff()).min()


REGIONS = [whole_numbers, categories, tokens]


@torch.no_grad()
def fuzz(seed):
    """Counts by region and verdict, and a line for each fault."""
    random.seed(seed)
    torch.manual_seed(seed)
    kind = random.choice(REGIONS)
    model, region, members, meant = kind()
    specification, margin = random.choice([limits, labels])(model, members, meant)
    options = {"attack": random.random() < 0.2, "method": random.choice(["exact"] * 4 + ["crown", "ibp"])}
    with TemporaryDirectory() as folder:
        records = verify(model.eval(), region, specification, timeout=1, workers=1, proofs=folder, **options)
        audit = check(folder)
    tally, faults = Counter(), list(audit.faults)
    for sample, (record, outcome) in enumerate(zip(records, audit.outcomes, strict=True)):
        tally[kind.__name__, "timeout" if record.reason == "timeout" else record.verdict] += 1
        if record.verdict == "certified" and margin(sample, outputs(meant, members[sample])) <= 0:
            faults.append("false certificate")
        if record.verdict == "falsified":
            found = torch.from_numpy(record.counterexample).to(members[sample])[None]
            if not (members[sample] == found).all(1).any() or margin(sample, outputs(meant, found)) >= 0:
                faults.append("false counterexample")
        # A counterexample that only rounding bears out has no evidence.
        if outcome.status == "fails" or (record.verdict == "certified" and outcome.status != "holds"):
            faults.append(f"unconfirmed: {record.verdict}, {outcome.reason}")
    return tally, [f"{fault}: {kind.__name__}, seed {seed}" for fault in faults]
