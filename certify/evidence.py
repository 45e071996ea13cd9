"""Puts into a result folder what the checker needs beside the proofs: the network and the samples."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from certlight.certify.devices import CPU
from certlight.certify.errors import InputError, first_line
from certlight.certify.graph.modules import device_of, evaluating, provable
from certlight.certify.graph.writing import written
from certlight.certify.lowering import lower
from certlight.certify.methods import kind_of
from certlight.certify.onnx_export import to_onnx
from certlight.certify.proofs.files import NO_LABEL
from certlight.certify.results.folder import ResultFolder
from certlight.certify.results.records import Record
from certlight.certify.samples import pixels, sha256
from certlight.certify.wrappers import prepared, resolution


def network_file(model: nn.Module, x: Tensor, method: str, settings: dict[str, Any], classifies: bool) -> bytes | None:
    """What a method's results speak of: the graph that bounds are worked out on, or for smoothing the model itself."""
    model = provable(model)
    if kind_of(method).smoothed:
        return _exported(model, pixels(x[:2], CPU))
    with evaluating(model):
        example = pixels(x[:2], device_of(model))
        model = prepared(model, example[:1], settings.get("mean"), settings.get("std"), classifies=classifies)
        return written(lower(model, example, torch.float64), resolution(model, "float32"))


def _exported(model: nn.Module, x: Tensor) -> bytes | None:
    try:
        return to_onnx(model if hasattr(model, "file") else deepcopy(model).cpu(), x)
    except (InputError, RuntimeError, AttributeError) as error:
        warnings.warn(f"the folder gets no network, so check --redraw needs --model: {first_line(error)}", stacklevel=1)
        return None


def npy(blocks: Iterable[Tensor], rows: int) -> Iterator[bytes]:
    """A NumPy file of so many `rows`, a block at a time."""
    for number, block in enumerate(blocks):
        if block.dtype == torch.bfloat16:
            raise InputError("proofs cannot hold samples in bfloat16; give them as float32")
        array = block.detach().cpu().contiguous().numpy()
        if not number:
            fields = np.lib.format.header_data_from_array_1_0(array) | {"shape": (rows, *array.shape[1:])}
            np.lib.format.write_array_header_1_0(header := BytesIO(), fields)
            yield header.getvalue()
        yield array.tobytes()


def keep_samples(folder: ResultFolder, indices: Sequence[int], x: Iterable[Tensor], y: Tensor, layout: Tensor) -> None:
    """`x` are blocks of samples. `layout` has the shape of the network's input, and each entry's place in a sample."""
    folder.keep("x.npy", npy(x, len(indices)))
    for name, array in (("indices", torch.tensor(list(indices))), ("y", y.long()), ("layout", layout)):
        folder.keep(f"{name}.npy", npy([array], len(array)))


class Call(NamedTuple):
    """What was asked from Python. `arrays` are the settings that have an entry for each sample."""

    method: str
    settings: dict[str, Any]
    facts: dict[str, Any]
    model: nn.Module
    x: Tensor
    y: Tensor | None
    indices: Sequence[int]
    arrays: dict[str, Tensor]
    classifies: bool


def into_folder(path: str | os.PathLike[str], call: Call, records: Iterable[Record]) -> Iterator[Record]:
    """Passes `records` on, and writes them to a result folder, in place of any that their method had there."""
    method, x, rows = call.method, call.x.cpu(), {index: row for row, index in enumerate(call.indices)}
    y = torch.full((len(x),), NO_LABEL) if call.y is None else call.y.long()
    weights = (tensor for tensor in call.model.state_dict().values() if isinstance(tensor, Tensor))
    model = {"name": type(call.model).__name__, "sha256": sha256(*weights)}
    digest = sha256(json.dumps(list(rows)), x, y)
    data = {"name": "arrays", "sha256": digest, "size": len(x), "samples": len(x), "classes": None}
    network = network_file(call.model, x, method, call.settings, call.classifies)
    with ResultFolder(Path(path).expanduser(), model, data, {method: call.settings}, option="proofs") as folder:
        folder.records[method].clear()
        keep_samples(folder, call.indices, [x], y, torch.arange(x[0].numel()).view(x.shape[1:]))
        for name, array in call.arrays.items():
            folder.keep(f"{method}.{name}.npy", npy([array], len(array)))
        folder.keep_network(method, network)
        folder.begin(method, call.facts)
        for record in records:
            folder.add(method, record, pixels(x[rows[record.index]], CPU).numpy())
            yield record
        folder.finish(method)
