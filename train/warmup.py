"""The start of training with intervals, after Shi et al. (2021): weights and penalties that keep bounds narrow."""

import math
import operator
from copy import deepcopy

import torch
from torch import Tensor, fx, nn

from certlight.certify.graph.values import Interval
from certlight.train.regularizers import weighted_layers
from certlight.train.step import Around, Step

_TOLERANCE = 0.5  # the paper's τ
_SAMPLES = 16  # enough for means over whole layers; on all of a batch, the penalty would double a step's time


def ibp_initialise(network: nn.Module) -> None:
    """Draw weights with which intervals keep their width from layer to layer. The last layer keeps its weights."""
    for layer in weighted_layers(network)[:-1]:
        fan_in = layer.weight[0].numel()
        nn.init.normal_(layer.weight, std=math.sqrt(2 * math.pi) / fan_in)
    with torch.no_grad():
        for layer in _after_residual_sums(network):
            layer.weight /= 2  # the widths of a sum's two terms add up


class _LayerTracer(fx.Tracer):
    """Records each layer as one call, even if it is of the user's own class."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, nn.Linear | nn.Conv2d) or not any(m.children())


def _after_residual_sums(network: nn.Module) -> list[nn.Linear | nn.Conv2d]:
    """The layers that follow a residual sum and its activation, as `layer` does in layer(relu(a + b))."""
    try:
        calls = _LayerTracer().trace(deepcopy(network)).nodes
    except Exception:  # a forward pass that looks at its tensors cannot be followed without data
        return []
    sums = {call for call in calls if call.target in (operator.add, torch.add) and len(call.all_input_nodes) == 2}
    readers = {
        network.get_submodule(reader.target)
        for total in sums
        for activation in total.users
        for reader in activation.users
        if reader.op == "call_module"
    }
    return [layer for layer in weighted_layers(network) if layer in readers]


def warmup_penalty(step: Step, eps: Around, statistics: Tensor | None) -> Tensor:
    """The paper's two regularizers, for bound tightness and for ReLU balance, averaged over the layers of ReLUs."""
    # These few are bounded anew, since the gradient of a slice would take the whole batch out of channels-last.
    few = step.box(eps).take(slice(_SAMPLES))
    input_width = _width([*step.layer_inputs(few, statistics=statistics), few][0])
    layers = step.hidden(few, statistics=statistics)
    penalty = input_width.new_zeros(())
    for layer in layers:
        penalty = penalty + _looseness(layer, input_width) + _imbalance(layer)
    return penalty / (_TOLERANCE * max(len(layers), 1))


def _width(x: Interval) -> Tensor:
    return (x.upper - x.lower).mean()


def _looseness(x: Interval, input_width: Tensor) -> Tensor:
    """Positive if these bounds are over 1 / τ times as wide as the input's."""
    return (_TOLERANCE - input_width / _width(x).clamp(min=1e-12)).relu()


def _imbalance(x: Interval) -> Tensor:
    """Positive if the active and the inactive ReLUs differ by over 1 / τ times, in their sums or their variances."""
    centre = (x.lower + x.upper) / 2
    deviation = (centre - centre.mean()).square()
    active = (x.lower > 0).to(centre.dtype)
    inactive = (x.upper < 0).to(centre.dtype)
    sums = (centre * active).sum(), -(centre * inactive).sum()
    variances = (deviation * active).sum(), (deviation * inactive).sum()
    ratios = torch.stack([_smaller_over_larger(*sums), _smaller_over_larger(*variances)])
    return torch.where(ratios > 0, _TOLERANCE - ratios, 0).relu().sum()  # a ratio is 0 if one kind is absent


def _smaller_over_larger(a: Tensor, b: Tensor) -> Tensor:
    return torch.minimum(a, b) / torch.maximum(a, b).clamp(min=1e-12)
