"""The true least margins of tiny networks, from one linear program for each activation pattern. Uses no certlight."""

import copy
from functools import cache

import numpy as np
import torch
from scipy.optimize import Bounds, milp
from torch import nn


class MaxMin(nn.Module):
    def forward(self, x):
        a, b = x.chunk(2, 1)
        return torch.cat([torch.maximum(a, b), torch.minimum(a, b)], 1)


class Residual(nn.Linear):
    def forward(self, x):
        return x + super().forward(x)


def _choices(layer, rows, shape):
    """For each output, a sign and the affine functions that it is the largest of; None for an affine layer."""
    if isinstance(layer, nn.ReLU | nn.LeakyReLU):
        return [(1, [row, getattr(layer, "negative_slope", 0) * row]) for row in rows]
    if isinstance(layer, MaxMin):
        return [(s, [s * a, s * b]) for s in (1, -1) for a, b in zip(*np.split(rows, 2), strict=True)]
    if isinstance(layer, nn.MaxPool2d):
        readers = layer(torch.eye(len(rows)).view(-1, *shape)).flatten(1).T
        return [(1, list(rows[reads.numpy() > 0])) for reads in readers]
    return None


def least_margins(model, x, label, eps, norm="inf"):
    """min(h_label − h_t) for each class t, over the ball's part within [0, 1]."""
    layers, centre = list(copy.deepcopy(model).double()), x.double().flatten().numpy()
    d = len(centre)
    # The variables are the steps up and the steps down from the centre.
    bounds = Bounds(0, np.minimum(eps, [*(1 - centre), *centre]))
    start = np.hstack([np.eye(d), -np.eye(d), centre[:, None]])
    ball = [np.append(-np.ones(2 * d), eps)] if norm == "1" else [np.append(np.zeros(2 * d), 1)]

    def least(row, positive):
        rows = np.array(positive)
        # With no integers this is `linprog`, which spends most of its time on checking its options.
        result = milp(row[:-1], constraints=(rows[:, :-1], -rows[:, -1], np.inf), bounds=bounds)
        return result.fun + row[-1] if result.status == 0 else np.inf

    def through(depth, rows, shape, positive):
        if depth == len(layers):
            return np.array([np.inf if t == label else least(rows[label] - r, positive) for t, r in enumerate(rows)])
        layer = layers[depth]
        bias = layer(torch.zeros(1, *shape, dtype=torch.float64))
        if (choices := _choices(layer, rows, shape)) is not None:
            return choose(depth, choices, [], bias.shape[1:], positive)
        matrix = (layer(torch.eye(len(rows), dtype=torch.float64).view(-1, *shape)) - bias).flatten(1).T.numpy()
        rows = matrix @ rows
        rows[:, -1] += bias.flatten().numpy()
        return through(depth + 1, rows, bias.shape[1:], positive)

    def choose(depth, choices, made, shape, positive):
        if len(made) == len(choices):
            return through(depth + 1, np.array(made), shape, positive)
        sign, candidates = choices[len(made)]
        results = []
        for best in candidates:
            more = [*positive, *(best - other for other in candidates)]
            # A pattern that holds only on a tie is covered by its neighbours.
            strict = np.array(more) - np.eye(2 * d + 1)[-1] * 1e-11 * np.array(more).any(1, keepdims=True)
            if least(np.zeros(2 * d + 1), strict) < np.inf:
                results.append(choose(depth, choices, [*made, sign * best], shape, more))
        return np.min(results, 0)

    with torch.no_grad():
        return through(0, start, x.shape, ball)


def _mlp(inputs, activation, width=4):
    layers = nn.Linear(inputs, width), activation(), nn.Linear(width, width), activation(), nn.Linear(width, 3)
    return (inputs,), layers


NETWORKS = {
    "narrow": lambda: _mlp(3, nn.ReLU, 6),
    "wide": lambda: _mlp(18, nn.ReLU),
    "leaky": lambda: _mlp(18, lambda: nn.LeakyReLU(0.2), 3),
    "maxmin": lambda: _mlp(18, MaxMin),
    "residual": lambda: ((18,), (nn.Linear(18, 3), nn.ReLU(), Residual(3, 3), nn.ReLU(), nn.Linear(3, 3))),
    "grouped": lambda: (
        (2, 4, 4),
        (nn.Conv2d(2, 2, (2, 3), (3, 1), dilation=(2, 1), groups=2), nn.ReLU(), nn.Flatten(), nn.Linear(4, 3)),
    ),
    "average": lambda: (
        (1, 5, 5),
        (nn.Conv2d(1, 1, 3, 2, 1), nn.AvgPool2d(3, 2, 1), nn.ReLU(), nn.Conv2d(1, 3, 2), nn.Flatten()),
    ),
    "overlap": lambda: ((1, 4, 5), (nn.Conv2d(1, 1, 3), nn.MaxPool2d(3, 2, 1), nn.Flatten(), nn.Linear(2, 3))),
}


@cache
def _case(kind, seed, eps, norm):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        shape, layers = NETWORKS[kind]()
        model, x = nn.Sequential(*layers).eval().requires_grad_(False), torch.rand(shape).mul(1.2).sub(0.1).clamp(0, 1)
    for parameter in model.parameters():
        parameter *= 2.5 if parameter.dim() > 1 else 0.5
    return model, x, least_margins(model, x, 0, eps, norm)


def case(kind, seed, eps, margin, norm="inf"):
    """A random network and an input, shifted so that class 0 has the given least margin. Also each class's margin."""
    model, x, margins = _case(kind, seed, eps, norm)
    model = copy.deepcopy(model)
    shift = np.where(np.isfinite(margins), margins - margin - [0, 0, 0.004], 0)
    last = [layer for layer in model if hasattr(layer, "bias")][-1]
    last.bias += torch.tensor(shift, dtype=torch.float32)
    return model, x[None], margins - shift
