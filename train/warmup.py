"""The start of training with intervals, after Shi et al. (2021): weights and penalties that keep bounds narrow."""

import math
import operator
from copy import deepcopy

import torch
from torch import Tensor, fx, nn

from certlight.certify.bounds.intervals import interval_bounds
from certlight.certify.graph.values import Interval
from certlight.train.regularizers import weighted_layers
from certlight.train.step import Step

_TOLERANCE = 0.5  # τ
_SAMPLES = 16  # enough for means over whole layers; on all of a batch, the penalty would double a step's time


def keep_widths(network: nn.Module) -> None:
    """Draw weights with which intervals keep their width from layer to layer. The last layer is not drawn again."""
    for layer in weighted_layers(network)[:-1]:
        nn.init.normal_(layer.weight, std=math.sqrt(2 * math.pi) / layer.weight[0].numel())
    with torch.no_grad():
        for layer in _after_residual_sums(network):
            layer.weight /= 2  # a sum's interval is as wide as both of its terms'


class _LayerTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, nn.Linear | nn.Conv2d) or not any(m.children())


def _after_residual_sums(network: nn.Module) -> list[nn.Linear | nn.Conv2d]:
    """The layers that read the activation of a sum."""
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


def warmup_penalty(step: Step, box: Interval) -> Tensor:
    """Punishes a layer whose bounds are over twice as wide as the input's, or whose ReLUs are mostly on, or off."""
    # These few are bounded anew, since the gradient of a slice would take the whole batch out of channels-last.
    with step.float32():
        bounds = interval_bounds(step.graph, box.take(slice(_SAMPLES)))
    # The input is what the first weights read, after any normalisation.
    first = next((node.inputs[0] for node in step.graph.nodes if node.op.mixes), 0)
    input_width, layers = _width(bounds[first]), [bounds[node] for node in step.relu_inputs()]
    penalty = input_width.new_zeros(())
    for layer in layers:
        looseness = (_TOLERANCE - input_width / _width(layer).clamp(min=1e-12)).relu()
        penalty = penalty + looseness + _imbalance(layer)
    return penalty / (_TOLERANCE * max(len(layers), 1))


def _width(x: Interval) -> Tensor:
    return (x.upper - x.lower).mean()


def _imbalance(x: Interval) -> Tensor:
    """Between the ReLUs that are surely on and those that are surely off, in their sums and in their spreads."""
    centre = (x.lower + x.upper) / 2
    spread = (centre - centre.mean()).square()
    on, off = (x.lower > 0).to(centre.dtype), (x.upper < 0).to(centre.dtype)
    pairs = ((centre * on).sum(), -(centre * off).sum()), ((spread * on).sum(), (spread * off).sum())
    ratios = torch.stack([torch.minimum(a, b) / torch.maximum(a, b).clamp(min=1e-12) for a, b in pairs])
    return torch.where(ratios > 0, _TOLERANCE - ratios, 0).relu().sum()
