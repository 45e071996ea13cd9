"""The one loader of checkpoints and state dicts. Without `trust`, a file can neither import nor run foreign code."""

import argparse
import inspect
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path, PosixPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from certlight.certify import migrations
from certlight.certify.errors import InputError, first_line
from certlight.certify.limits import check_sample
from certlight.datamodules.sources import lies_in
from certlight.train.classes import arguments_of, build, import_from_here, named_spec, resolve, typed_spec
from certlight.train.recipes import check_size
from certlight.train.trust import checked
from certlight.train.weights import AmbiguousError, MisfitError, load_weights, no_larger_than

FORMAT = 1
KEY = "certlight"
OWN_DATA = ("certlight.ImageData", "certlight.TableData")
_PARTS = ("trainer", "model", "data")
_OTHER_FORMATS = {
    ".nnet": "NNet",
    ".h5": "Keras",
    ".keras": "Keras",
    ".pb": "TensorFlow",
    ".tflite": "TensorFlow Lite",
    ".pt2": "torch.export",
    ".joblib": "joblib",
}


@dataclass
class Checkpoint:
    """A network in eval mode, with what its file says of the run.

    Attributes:
        tracked: For each certification callback, its method, settings and radii.
        sigma, noise: What it was trained with.
        data: The run's data module: its `class_path` and `init_args`, and under `data` a name for it.
        trained_on: What `ImageData` recorded of the training images.
        built_by: The `class_path` of the network's class or function, and its arguments.
        config: The settings of the `fit` that wrote it.
    """

    network: nn.Module
    tracked: list[dict[str, Any]] = field(default_factory=list)
    sigma: float | None = None
    noise: str | None = None
    data: dict[str, Any] | None = None
    trust: bool = False
    trained_on: dict[str, Any] = field(default_factory=dict)
    built_by: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)

    @property
    def is_regression(self) -> bool:
        return bool(self.data and self.data["class_path"] in OWN_DATA and self.data["init_args"].get("regression"))


def read(path: str | Path, trust: bool = False) -> Any:
    """What a file holds, with its tensors on the CPU, and the settings of a run as `fit` would store them today."""
    path = Path(path).expanduser()
    if not path.is_file():
        inside = next(path.rglob("*.ckpt"), None) if path.is_dir() else None
        example = f", such as {inside}" if inside else ""
        raise InputError(f"{path} is not a file; give a checkpoint{example}")
    _check_archive(path, trust)
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = _load(path, trust)
    except PermissionError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(_why_unreadable(path, error)) from None
    if isinstance(saved, Mapping):
        check_size(path, [saved.get(key) for key in (KEY, "hyper_parameters", "callbacks")])
        if KEY in saved:
            _migrate(path, saved[KEY])
    return saved


def _check_archive(path: Path, trust: bool) -> None:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        # torch stores tensors as they are, so a file that unpacks to far more than its size is not torch's.
        size = sum(member.file_size for member in archive.infolist())
        if size > 2**30 + 10 * path.stat().st_size:
            raise InputError(f"{path} would unpack to {size / 2**30:.0f} GiB; save it with torch.save, uncompressed")
        if not trust and any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise InputError(
                f"{path} is TorchScript, which is code; export the model to ONNX, save its state dict, or pass --trust "
                "if you trust the file"
            )


def _load(path: Path, trust: bool) -> Any:
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    if trust:
        pickle_module = SimpleNamespace(__name__="pickle", load=pickle.load, Unpickler=migrations.Unpickler)
        return torch.load(path, map_location="cpu", weights_only=False, pickle_module=pickle_module)
    # On leaving, torch removes all that it was given, so it gets only what the user has not allowed already.
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([each for each in _plain_data() if each not in allowed]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _why_unreadable(path: Path, error: Exception) -> str:
    if name := _OTHER_FORMATS.get(path.suffix.lower()):
        return f"{path} is named as a file of {name}, a format that is not supported; convert the model to ONNX"
    if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
        return f"{path} would run the code of {found[1]}; pass --trust if you trust the file"
    if isinstance(error, ImportError | AttributeError):
        return f"{path} needs code that is not here ({first_line(error)}); set PYTHONPATH"
    return f"{path} is cut off, or is not a checkpoint; copy or save it again"


def _migrate(path: Path, run: Any) -> None:
    found = run.get("format") if isinstance(run, dict) else None
    if found != FORMAT:
        raise InputError(f"{path} has format {found}, and this is {FORMAT}; upgrade certlight")
    if config := run.get("config"):
        if not isinstance(config, dict) or not all(isinstance(config.get(part, {}), dict) for part in _PARTS):
            raise InputError(f"the settings in {path} are damaged; copy or save it again")
        run["config"] = migrations.current_config(config)


def usable_here(data: dict[str, Any]) -> dict[str, Any]:
    """Our data module's arguments, without a `data_dir` that lacks the data: we would download to it."""
    return {key: value for key, value in data.items() if key != "data_dir" or lies_in(data["source"], value)}


def _plain_data() -> list[Any]:
    """What training scripts often save beside the weights. Loading these runs no code of the file's choice."""
    scalar: Any = np.float32(0).__reduce__()[0]
    array: Any = np.zeros(1).__reduce__()[0]
    numpy_1 = [(function, f"numpy.core.multiarray.{function.__name__}") for function in (scalar, array)]
    dtypes = [type(np.dtype(code)) for code in "?bBhHiIlLefd"]
    return [argparse.Namespace, SimpleNamespace, PosixPath, np.dtype, np.ndarray, scalar, array, *numpy_1, *dtypes]


def trained_on(saved: Mapping) -> dict[str, Any]:
    """What our data module recorded. Lightning keeps that under its class's name."""
    return saved.get("ImageData") or saved.get("TableData") or {}


def is_onnx(path: str | Path) -> bool:
    return str(path).lower().endswith((".onnx", ".onnx.gz"))


def load(
    path: str | Path, *, network: str | nn.Module | None = None, weights: str | None = None, trust: bool = False
) -> nn.Module:
    """The network in a checkpoint, a state dict, a safetensors file or an ONNX file, in eval mode.

    Args:
        path: The file.
        network: What the weights go into, if the file does not name one of certlight's own networks: a module, or the
            path of a class or of a function that builds one, or YAML with that `class_path` and its `init_args`.
        weights: Where the weights lie, if the file holds others beside them: a key such as `ema`, a prefix of their
            names, or both, as in `state_dict.net`.
        trust: Let the file import and run any code.
    """
    return load_model(path, network=network, weights=weights, trust=trust).network


def load_model(
    path: str | Path, *, trust: bool = False, network: str | nn.Module | None = None, weights: str | None = None
) -> Checkpoint:
    """As `load`, with what the file says of its run."""
    if not is_onnx(path):
        return load_checkpoint(path, trust=trust, network=network, weights=weights)
    if network is not None or weights is not None:
        raise InputError("--network is for a state dict or a checkpoint; an ONNX file holds its own network")
    from certlight.certify.onnx_model import load_onnx

    import_from_here()
    return Checkpoint(load_onnx(Path(path).expanduser()))


def load_checkpoint(
    path: str | Path, *, trust: bool = False, network: str | nn.Module | None = None, weights: str | None = None
) -> Checkpoint:
    """As `load_model`, for any file but ONNX. Naming a `network` trusts that class alone."""
    import_from_here()
    saved = read(path, trust)
    if isinstance(saved, nn.Module):
        return Checkpoint(saved.eval())
    if not isinstance(saved, Mapping):
        raise InputError(f"{path} holds a {type(saved).__name__}; give a checkpoint or a state dict")
    run = saved.get(KEY, {})
    config = run.get("config") or {}
    spec: dict[str, Any] = {}
    if not isinstance(network, nn.Module):
        spec = _network_spec(path, saved, network, trust)
        weights = spec.pop("weights", weights)
        # What only the file asks for must not take more memory than its weights could fill.
        with torch.random.fork_rng([]), nullcontext() if trust or network else no_larger_than(path):
            network = build(spec)
        if not isinstance(network, nn.Module):
            raise InputError(f"{spec['class_path']} does not give a torch.nn.Module; name a network's class")
    try:
        load_weights(path, network, saved, weights)
    except MisfitError as error:
        raise InputError(f"{error}; check --network") from None
    except AmbiguousError as error:
        raise InputError(
            f"{error}; name the whole model's class, or choose with --network '{{class_path: CLASS, weights: "
            f"{error.place}}}', or weights= in Python"
        ) from None
    return Checkpoint(
        network.eval(),
        tracked=_tracked(saved),
        sigma=run.get("sigma"),
        noise=run.get("noise"),
        data=_named_data(config.get("data")),
        trust=trust,
        trained_on=trained_on(saved),
        built_by=spec,
        config=config,
    )


def _tracked(saved: Mapping) -> list[dict[str, Any]]:
    states = saved.get("callbacks")
    if not isinstance(states, Mapping):
        return []
    return [state[KEY] for state in states.values() if isinstance(state, Mapping) and KEY in state]


def _named_data(spec: dict[str, Any] | None) -> dict[str, Any] | None:
    if not spec:
        return None
    name = spec["init_args"]["source"] if spec["class_path"] in OWN_DATA else spec["class_path"]
    return spec | {"data": name}


def _network_spec(path: str | Path, saved: Mapping, named: str | None, trust: bool) -> dict[str, Any]:
    """The class to build and its arguments: what the user names, completed by what the file records."""
    recorded = _recorded_network(saved, named)
    if named:
        spec = named_spec(named, recorded, trust)
    elif recorded:
        spec = checked(recorded, trust)
        check_shape(path, spec)
    else:
        raise InputError(f"{path} does not name its network; give the class, as in --network my_module.MyNetwork")
    kind = resolve(spec["class_path"])
    if isinstance(kind, type) and not issubclass(kind, nn.Module):
        raise InputError(f"{spec['class_path']} is not a torch.nn.Module; give a network's class")
    return dict(spec)


def check_shape(path: str | Path, network: Mapping[str, Any]) -> None:
    """Our networks run on one input of their `shape` while they are built."""
    shape = arguments_of(network).get("shape")
    if isinstance(shape, list) and all(isinstance(side, int) for side in shape):
        check_sample(f"the input that {path} names", shape, "pass --trust if you trust the file")


def _recorded_network(saved: Mapping, named: str | None) -> dict[str, Any] | None:
    config = saved.get(KEY, {}).get("config") or {}
    if network := config.get("model", {}).get("network"):
        return network
    # A user's LightningModule keeps its arguments here, and its class too if LightningCLI built it.
    hparams = saved.get("hyper_parameters") or {}
    hparams = vars(hparams) if isinstance(hparams, argparse.Namespace) else dict(hparams)
    arguments = {name: value for name, value in hparams.items() if not name.startswith("_")}
    if "_class_path" in hparams:
        return {"class_path": hparams["_class_path"], "init_args": arguments}
    if not named or not arguments:
        return None
    class_path = typed_spec(named)["class_path"]
    parameters = inspect.signature(resolve(class_path)).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    return {"class_path": class_path, "init_args": arguments}
