"""The hashes by which a result folder tells one model from another."""

import inspect
import json
import re
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from certlight.certify.samples import sha256
from certlight.train.checkpoints import Checkpoint, is_onnx
from certlight.train.classes import resolve

_LIBRARIES = {
    "torch",
    "pytorch_lightning",
    "lightning",
    "lightning_fabric",
    "deel",
    "certlight",
    *sys.stdlib_module_names,
}


def describe_model(path: str, checkpoint: Checkpoint) -> dict[str, Any]:
    if is_onnx(path):  # hashed as loaded, and not as a file, so that external weights count
        from certlight.certify.onnx_model import read_proto

        return {"name": path, "sha256": sha256(read_proto(path).SerializeToString())}
    return {
        "name": path,
        "sha256": sha256(*_identity(checkpoint.network)),
        "options_sha256": sha256(*_options(checkpoint)),
    }


def _identity(network: nn.Module) -> Iterable[str | Tensor]:
    """The layers with their options, such as strides, and the weights; of a user's class also code and attributes."""
    yield _printed(network)
    for name, tensor in (*network.named_parameters(), *network.named_buffers()):
        yield from (name, tensor)
    common = vars(nn.Module()).keys()
    for module in network.modules():
        classes = [kind for kind in type(module).__mro__ if kind.__module__.split(".")[0] not in _LIBRARIES]
        yield from (inspect.getsource(sys.modules[kind.__module__]) for kind in classes)
        for name, value in vars(module).items() if classes else ():
            if name not in common and isinstance(value, int | float | str | list | tuple | dict | np.ndarray | Tensor):
                yield from (name, value if isinstance(value, Tensor) else _printed(value))


def _options(checkpoint: Checkpoint) -> Iterable[str]:
    """What `_identity` misses: how the network was built, options that layers do not print, and their functions.

    This is a hash of its own, so that folders of format 1, which lack it, still open.
    """
    spec = checkpoint.built_by
    yield json.dumps({**spec.get("init_args", {}), **spec.get("dict_kwargs", {})}, sort_keys=True, default=_printed)
    if spec and (home := resolve(spec["class_path"]).__module__).split(".")[0] not in _LIBRARIES:
        yield inspect.getsource(sys.modules[home])
    for module in checkpoint.network.modules():
        for name, value in sorted(vars(module).items()):
            plain = isinstance(value, int | float | str | tuple | None) and not name.startswith("_")
            if (plain and name != "training") or inspect.isroutine(value) or isinstance(value, partial):
                yield from (name, _printed(value))


def _printed(value: object) -> str:
    return re.sub(r"0x[0-9a-fA-F]+", "", repr(value))
