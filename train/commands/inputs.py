"""The model and the samples that `certify` was pointed at, and the hashes that tell them from others."""

import hashlib
import inspect
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jsonargparse import Namespace
from torch import Tensor, nn

from certify.certifier import Certifier, at_least_float32, check_labels, device_of, dtype_of, evaluating, pixels
from certify.errors import InputError
from certify.exact.pool import fair_share
from certify.records import NEW_SETTINGS, Record
from train.checkpoints import Checkpoint, load_checkpoint
from train.classes import import_from_here
from train.commands.parsing import choose_samples
from train.held_out import label_names, load_test_data

CPU = torch.device("cpu")
_LIBRARIES = {"torch", "pytorch_lightning", "lightning_fabric", "deel", "train", *sys.stdlib_module_names}


class Inputs:
    """A network, with the chosen samples of a test split.

    Attributes:
        run: What the model's file says of its training.
        x: The samples, in the layout that the network takes.
        indices: Their positions in the split, ascending.
        model, data: What `summary.json` says of them.
    """

    def __init__(
        self,
        run: Checkpoint,
        images: Tensor,
        y: Tensor,
        indices: list[int],
        model: dict[str, Any],
        data: dict[str, Any],
    ) -> None:
        self.run, self.network, self.indices, self.model, self.data = run, run.network, indices, model, data
        fit = getattr(self.network, "fit_images", lambda images: images)  # an ONNX file may want another layout
        self.x, self.y, self._images = fit(images), y, images
        self._rows = {index: row for row, index in enumerate(indices)}
        places = torch.arange(images[0].numel()).view(images[:1].shape)
        self._back = fit(places).flatten().argsort().view(images[0].shape).numpy()

    def image(self, index: int) -> np.ndarray:
        return pixels(self._images[self._rows[index]], CPU).numpy()

    def check_classes(self, target: int | None) -> None:
        """The certifiers check this too, but only once the result folder exists."""
        network = at_least_float32(self.network)
        with evaluating(network):
            classes = network(pixels(self.x[:1], device_of(network)).to(dtype_of(network))).numel()
        check_labels(self.y, classes)
        if target is not None and target >= classes:
            raise InputError(f"--target is {target}, but the network has {classes} classes, counted from 0")

    def stream(self, certifier: Certifier, indices: list[int]) -> Iterator[Record]:
        """Records for some of the samples, with counterexamples in the data set's layout."""
        rows = [self._rows[index] for index in indices] if indices != self.indices else slice(None)
        for record in certifier.stream(self.network, self.x[rows], self.y[rows], indices):
            found = record.counterexample
            yield record if found is None else replace(record, counterexample=found.ravel()[self._back])

    def fingerprint(self, settings: dict[str, dict[str, Any]]) -> dict[str, str]:
        return {
            "weights": self.model["sha256"],
            "samples": self.data["sha256"],
            "settings": json.dumps(settings, sort_keys=True),
        }

    def default_folder(self, settings: dict[str, dict[str, Any]]) -> Path:
        """The same for the same command, whatever its time-out, so that it resumes; another for any other."""
        lasting = {method: {**_as_in_format_1(values), "timeout": None} for method, values in settings.items()}
        digest = _sha256(json.dumps(self.fingerprint(lasting)))
        return Path("results") / f"{Path(self.model['name']).stem}-{digest[:8]}"


def _as_in_format_1(settings: dict[str, Any]) -> dict[str, Any]:
    """Without the newer settings that have their defaults, so that a command still finds the folder that it had."""
    return {key: value for key, value in settings.items() if (key, value) not in NEW_SETTINGS.items()}


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def import_loader(path: Path) -> None:
    """The slow imports, which every rank can do while rank 0 loads."""
    if _is_onnx(path):
        import_module("certify.graph.onnx_model")


def _load_model(args: Namespace) -> tuple[Checkpoint, str]:
    """The model, and the hash of its layers and weights."""
    path = Path(args.model)
    if not _is_onnx(path):
        checkpoint = load_checkpoint(path, trust=args.trust, network=args.network)
        return checkpoint, _sha256(*_identity(checkpoint.network))
    import onnx

    from certify.graph.onnx_model import load_onnx

    if args.network:
        raise InputError("--network is for a state dict or a checkpoint; an ONNX file holds its own network")
    if not args.data:
        raise InputError(f"{path} does not say what to certify it on; give --data NAME, FILE.npz or FOLDER")
    import_from_here()
    # Hashed as loaded, and not as a file, so that external weights count.
    return Checkpoint(load_onnx(path)), _sha256(onnx.load(path, format="protobuf").SerializeToString())


def load_inputs(args: Namespace, device: torch.device) -> Inputs:
    checkpoint, weights = _load_model(args)
    images, y = load_test_data(checkpoint, data=args.data, data_dir=args.data_dir)
    source = args.data or (checkpoint.data or {})["data"]
    size = len(images)
    indices = choose_samples(size, args.samples, args.indices, args.seed or 0)
    if not indices:
        raise InputError(f"{source} has no test samples; give other --data")
    images, y = images[indices], y[indices]
    data = {
        "name": source,
        "sha256": _sha256(json.dumps(indices), images, y.long()),
        "size": size,
        "samples": len(indices),
        "classes": label_names(checkpoint, source),
    }
    model = {"name": args.model, "sha256": weights, "options_sha256": _sha256(*_options(checkpoint))}
    checkpoint.network.to(device)
    return Inputs(checkpoint, images, y, indices, model, data)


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
    """What `_identity` misses: the class's arguments, options that a layer does not print, and functions as attributes.

    This is a hash of its own, so that folders of format 1, which lack it, still open.
    """
    yield json.dumps(checkpoint.arguments, sort_keys=True, default=_printed)
    for module in checkpoint.network.modules():
        for name, value in sorted(vars(module).items()):
            plain = isinstance(value, int | float | str | tuple | None) and not name.startswith("_")
            if (plain and name != "training") or inspect.isroutine(value) or isinstance(value, partial):
                yield from (name, _printed(value))


def _printed(value: object) -> str:
    return re.sub(r"0x[0-9a-fA-F]+", "", repr(value))


def _sha256(*parts: str | bytes | Tensor) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(f"{part.dtype}{tuple(part.shape)}".encode())
            digest.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(part.encode() if isinstance(part, str) else part)
    return digest.hexdigest()


@contextmanager
def claim_device(local_rank: int, local_size: int) -> Iterator[torch.device]:
    """This rank's GPU if the machine has any, and its share of the cores."""
    device, threads = CPU, torch.get_num_threads()
    if gpus := torch.cuda.device_count():
        if local_size > gpus:
            raise InputError(
                f"{local_size} processes were asked for, but this machine has {gpus} GPU(s); ask for fewer, "
                "or set CUDA_VISIBLE_DEVICES= to use the CPU"
            )
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    if local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(fair_share())
    try:
        yield device
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
