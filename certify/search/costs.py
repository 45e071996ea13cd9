"""What the ways of searching would cost, from counts alone. They only decide what is tried first."""

import torch
from torch import Tensor

from certlight.certify.graph.graph import Graph
from certlight.certify.graph.values import Interval

MOST_AXES = 64  # free inputs that can be split, or carried forward. Both need memory for each.
_SAVING = 24  # a pass forward must be so much cheaper, since it spares only some of the passes backward
_SECONDS_AN_ENTRY = 2e-6, 1e-8  # of a program: to hand it to the solver, and then for each binary in the first LP


def _forward_rows(inputs: int) -> int:
    return inputs + 3  # beside the slopes: the centre, the error and the rounding


def forward_pays(inputs: int, undecided: float) -> bool:
    """Whether bounds carried forward cost little beside a backward pass for each end of each `undecided` neuron."""
    return inputs <= MOST_AXES and _SAVING * _forward_rows(inputs) <= undecided


def backward_pays(inputs: int, undecided: float) -> bool:
    """Whether those backward passes cost less than to quarter each input, and carry bounds forward in all cells."""
    return inputs > MOST_AXES or undecided <= 4**inputs * _forward_rows(inputs) or not forward_pays(inputs, undecided)


def milp_seconds(graph: Graph, bounds: list[Interval]) -> Tensor:
    """For each sample, roughly what its first LP takes. An open choice has a row with the variables that reach it."""
    reach = {0: (bounds[0].upper > bounds[0].lower).float()}
    variables = reach[0].flatten(1).sum(1)
    entries, binaries = torch.zeros_like(variables), torch.zeros_like(variables)
    for i, (op, inputs) in graph.steps():
        before = [reach[j] for j in inputs]
        if not op.affine:
            undecided = op.undecided(bounds[inputs[0]])
            entries += (before[0] * undecided).flatten(1).sum(1)
            binaries += undecided.flatten(1).sum(1)
            before = [before[0].masked_fill(undecided, 1)]
        counts = op.links.forward(*before)
        reach[i] = counts.clamp(max=(variables + binaries).view(-1, *[1] * len(op.shape)))
    return entries * (_SECONDS_AN_ENTRY[0] + _SECONDS_AN_ENTRY[1] * binaries)
