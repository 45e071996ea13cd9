"""The model and the samples that `certify` was pointed at, and the hashes that tell them from others."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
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
from certify.records import Record
from datamodules.files import class_names
from train.commands.parsing import choose_samples

CPU = torch.device("cpu")


@dataclass
class Inputs:
    """A network, with the chosen samples of a test split.

    Attributes:
        images: The chosen samples, as the data set holds them.
        x: The same, in the layout that the network takes.
        indices: Their positions in the split, ascending.
        model, data: What `summary.json` says of them.
        tracked, sigma, noise: What a checkpoint says of its run.
    """

    network: nn.Module
    images: Tensor
    x: Tensor
    y: Tensor
    indices: list[int]
    model: dict[str, Any]
    data: dict[str, Any]
    tracked: list[dict[str, Any]] = field(default_factory=list)
    sigma: float | None = None
    noise: str | None = None

    def image(self, index: int) -> np.ndarray:
        return pixels(self.images[self._rows[index]], CPU).numpy()

    def __post_init__(self) -> None:
        self._rows = {index: row for row, index in enumerate(self.indices)}
        self._order = torch.arange(self.images[0].numel()).view(self.images[:1].shape)
        if self.x is not self.images:
            self._order = self.network.fit_images(self._order)  # type: ignore[operator]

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
        back = self._order.flatten().argsort().numpy()
        for record in certifier.stream(self.network, self.x[rows], self.y[rows], indices):
            if record.counterexample is not None:
                record = replace(
                    record, counterexample=record.counterexample.ravel()[back].reshape(self.images[0].shape)
                )
            yield record

    def fingerprint(self, settings: dict[str, dict[str, Any]]) -> dict[str, str]:
        return {
            "weights": self.model["sha256"],
            "samples": self.data["sha256"],
            "settings": json.dumps(settings, sort_keys=True),
        }

    def default_folder(self, settings: dict[str, dict[str, Any]]) -> Path:
        """The same for the same command, whatever its time-out, so that it resumes; another for any other."""
        lasting = {method: {**values, "timeout": None} for method, values in settings.items()}
        digest = _sha256(json.dumps(self.fingerprint(lasting)))
        return Path("results") / f"{Path(self.model['name']).stem}-{digest[:8]}"


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def import_loader(path: Path) -> None:
    """The slow imports, which every rank can do while rank 0 loads."""
    import_module("certify.graph.onnx_model" if _is_onnx(path) else "train.checkpoints")


def load_inputs(args: Namespace, device: torch.device) -> Inputs:
    path, run = Path(args.model), {}
    network: nn.Module
    if _is_onnx(path):
        import onnx

        from certify.graph.onnx_model import load_onnx
        from datamodules.sources import load_split

        if args.network:
            raise InputError("--network is for a state dict or a checkpoint; an ONNX file holds its own network")
        if not args.data:
            raise InputError(f"{path} does not say what to certify it on; give --data NAME, FILE.npz or FOLDER")
        network = onnx_model = load_onnx(path)
        weights = _sha256(onnx.load(path, format="protobuf").SerializeToString())  # with any external weights
        (images, y), source = load_split(args.data, "test", data_dir=args.data_dir), args.data
    else:
        from train.checkpoints import load_checkpoint, load_test_data

        checkpoint = load_checkpoint(path, trust=args.trust, network=args.network)
        network, weights = checkpoint.network, _sha256(*_identity(checkpoint.network))
        images, y = load_test_data(checkpoint, data=args.data, data_dir=args.data_dir)
        source = args.data or (checkpoint.data or {}).get("data") or "the run's data"
        run = {"tracked": checkpoint.tracked, "sigma": checkpoint.sigma, "noise": checkpoint.noise}
    size = len(images)
    indices = choose_samples(size, args.samples, args.indices, args.seed or 0)
    if not indices:
        raise InputError(f"{source} has no test samples; give other --data")
    images, y = images[indices], y[indices]
    x = onnx_model.fit_images(images) if _is_onnx(path) else images
    data = {
        "name": str(source),
        "sha256": _sha256(json.dumps(indices), images, y.long()),
        "size": size,
        "samples": len(indices),
        "classes": class_names(source),
    }
    return Inputs(network.to(device), images, x, y, indices, {"name": str(path), "sha256": weights}, data, **run)


def _identity(network: nn.Module) -> Iterable[str | Tensor]:
    """The layers with their options, such as strides, and the weights."""
    yield re.sub(r"0x[0-9a-fA-F]+", "", repr(network))
    for name, tensor in (*network.named_parameters(), *network.named_buffers()):
        yield from (name, tensor)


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
