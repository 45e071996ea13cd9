"""How far float32 arithmetic, or a solver's tolerances, can move a network's outputs."""

import torch
from torch import Tensor

from certify.graph.graph import Graph
from certify.graph.values import Interval

FLOAT32_ERROR = 16 * 2.0**-24  # sixteen times the unit roundoff
FLOAT64_ERROR = 16 * 2.0**-53


def error_scale(graph: Graph, bounds: list[Interval]) -> Tensor:
    """The outputs' error per unit of relative error in each sum, anywhere within the bounds.

    A sum may be off in proportion to the size of its terms, however much they cancel. Errors of different neurons
    add in quadrature on their way through the weights. This is an estimate: the worst case grows exponentially with
    depth, and would prove nothing about ordinary networks.
    """
    variances = [bounds[0].magnitude.square()]
    for _, node in graph.steps():
        variances.append(node.op.variance([bounds[i] for i in node.inputs], [variances[i] for i in node.inputs]))
    # A unit that is off, or has no weight, hides an overflow from the estimate, but not from float32.
    safe = torch.stack([variance.flatten(1).amax(1) for variance in variances]).amax(0) < 1e76
    return torch.where(safe[:, None], variances[-1].sqrt(), torch.inf)
