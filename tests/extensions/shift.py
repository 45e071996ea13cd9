"""A region: each sample, moved along one direction."""

import torch

from certlight.certify.graph.builder import Builder, Value
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.ops import Dense
from certlight.certify.regions.base import Region


class Shift(Region):
    """Its points are (t, x), for the inputs x + t · `direction` with |t| ≤ `reach`."""

    def __init__(self, x, direction, reach):
        centre, reach = torch.cat([x.new_zeros(len(x), 1), x], 1).double(), reach * torch.eye(1, 1 + x.shape[1])
        super().__init__(centre - reach, centre + reach, centre)
        self.direction = tuple(direction)  # as a tensor, it would need an entry for each sample

    def head(self):
        direction = self.centre.new_tensor(self.direction)
        weight = torch.cat([direction[:, None], torch.ones_like(direction).diag()], 1)
        builder = Builder((weight.shape[1],), weight.device, weight.dtype)
        builder.add(Dense, [Value(0, (1, weight.shape[1]))], (1, len(weight)), weight=weight)
        return Graph(tuple(builder.nodes))

    def inputs(self, points):
        return self.head()(points).float()
