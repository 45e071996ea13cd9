"""`nn.TransformerEncoderLayer` is one fused kernel, except while it is traced. Where the two differ, it is refused.

The kernel takes any entry of a mask but 0 for −∞, has a plain ReLU or GELU, and never calls the layer's parts.
"""

import traceback
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from certlight.certify.errors import UnsupportedError

Layer = nn.TransformerEncoderLayer
_PARTS: dict[str, type] = {"self_attn": nn.MultiheadAttention, "linear1": nn.Linear, "linear2": nn.Linear}
_PARTS |= {"norm1": nn.LayerNorm, "norm2": nn.LayerNorm}
_PARTS |= {"dropout": nn.Dropout, "dropout1": nn.Dropout, "dropout2": nn.Dropout}
_REMEDY = "call torch.backends.mha.set_fastpath_enabled(False), here and wherever the network runs"


def _may_fuse(layer: Layer) -> bool:
    batch_first = getattr(layer.self_attn, "batch_first", False)
    return bool(torch.backends.mha.get_fastpath_enabled() and batch_first and layer.activation_relu_or_gelu)


def _keeps(module: Any, kind: type, method: str = "forward") -> bool:
    return getattr(getattr(module, method, None), "__func__", None) is getattr(kind, method)


def _is_stock(layer: Layer) -> bool:
    function, kind = (F.relu, nn.ReLU) if layer.activation_relu_or_gelu == 1 else (F.gelu, nn.GELU)
    as_module = _keeps(layer.activation, kind) and getattr(layer.activation, "approximate", "none") == "none"
    blocks = all(_keeps(layer, Layer, name) for name in ("_sa_block", "_ff_block"))
    parts = all(_keeps(getattr(layer, name), part) or _is_no_dropout(layer, name) for name, part in _PARTS.items())
    return (layer.activation is function or as_module) and blocks and parts


def _is_no_dropout(layer: Layer, name: str) -> bool:
    return _PARTS[name] is nn.Dropout and _keeps(getattr(layer, name), nn.Identity)


def check_parts(module: nn.Module) -> None:
    if isinstance(module, Layer) and _may_fuse(module) and not _is_stock(module):
        raise UnsupportedError(
            f"torch's fused encoder layer ignores a {type(module).__name__}'s changed parts or activation; {_REMEDY}"
        )


def check_no_fused_caller() -> None:
    """For attention with a mask."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is Layer.forward.__code__ and _may_fuse(frame.f_locals["self"]):
            raise UnsupportedError(f"with a mask that torch's fused encoder layer reads as boolean ({_REMEDY})")
