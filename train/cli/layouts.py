"""Brings samples from the layout in which they are read to the one that a network takes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from certlight.certify.errors import InputError
from certlight.certify.graph.modules import device_of, dtype_of, evaluating, provable, trying
from certlight.certify.samples import pixels

Arrangement = Callable[[Tensor], Tensor]

_LAYOUTS: list[Arrangement] = [
    lambda x: x,
    lambda x: x.squeeze(1),  # as a sequence has it
    lambda x: x.flatten(1),
    lambda x: x.movedim(1, -1),
    lambda x: x.unsqueeze(1),  # these two are for images that were read as they are
    lambda x: x.movedim(-1, 1),
]


def layout_for(network: nn.Module, x: Tensor) -> Arrangement:
    """An ONNX file states its own. For a module it is the first in which a sample gives one row of outputs."""
    if hasattr(network, "fit_images"):
        return network.fit_images  # type: ignore[return-value]
    network = provable(network)
    with evaluating(network), torch.random.fork_rng([]):
        for layout in _LAYOUTS if x.dim() > 2 else ():
            sample = layout(pixels(x[:1], device_of(network))).to(dtype_of(network), copy=True)
            try:
                with trying(sample):
                    output = network(sample)
            except InputError:
                continue
            if not isinstance(output, Tensor) or output.numel() == max(output.shape, default=1):
                return layout
    return _LAYOUTS[0]
