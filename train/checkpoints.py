"""The one loader of checkpoints and state dicts. Without `trust`, a file can neither import nor run foreign code."""

import inspect
import pickle
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from certify.errors import InputError, first_line
from train.classes import build, checked, import_from_here, named_spec, resolve

FORMAT = 1
KEY = "certlight"
SEEN = "ImageData"  # Lightning keeps a data module's state under its class's name
OWN_DATA = ("datamodules.ImageData", "datamodules.images.ImageData")


@dataclass
class Checkpoint:
    """A network in eval mode, with what its file says of the run.

    Attributes:
        tracked: For each certification callback, its method, settings and radii.
        sigma, noise: What it was trained with.
        data: The run's data module: its `class_path` and `init_args`, and under `data` a name for it.
        trained_on: What `ImageData` recorded of the training images.
        arguments: What the network's class was given.
    """

    network: nn.Module
    tracked: list[dict[str, Any]] = field(default_factory=list)
    sigma: float | None = None
    noise: str | None = None
    data: dict[str, Any] | None = None
    trust: bool = False
    trained_on: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)


def read(path: str | Path, trust: bool = False) -> Any:
    """What a file holds, with its tensors on the CPU."""
    path = Path(path).expanduser()
    if not path.is_file():
        inside = next(path.rglob("*.ckpt"), None) if path.is_dir() else None
        raise InputError(f"{path} is not a file; give a checkpoint" + (f", such as {inside}" if inside else ""))
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(path, map_location="cpu", weights_only=not trust)
    except PermissionError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(f"{path} would run the code of {found[1]}; pass --trust if you trust the file") from None
        if isinstance(error, ImportError | AttributeError):
            raise InputError(f"{path} needs code that is not here ({first_line(error)}); set PYTHONPATH") from None
        raise InputError(f"{path} is cut off, or is not a checkpoint; copy or save it again") from None
    if isinstance(saved, Mapping) and KEY in saved and saved[KEY].get("format") != FORMAT:
        raise InputError(f"{path} has format {saved[KEY].get('format')}, and this is {FORMAT}; upgrade certlight")
    return saved


def load_checkpoint(path: str | Path, *, trust: bool = False, network: str | None = None) -> Checkpoint:
    """Load a checkpoint of `fit`, one of any LightningModule, or a plain state dict.

    Args:
        path: The file.
        trust: Let the file import and run any code.
        network: The class to load the weights into, if the file names none, or names a foreign one: a class path, or
            YAML with `class_path` and `init_args`. Naming a class trusts that class alone.
    """
    import_from_here()
    saved = read(path, trust)
    if isinstance(saved, nn.Module):
        return Checkpoint(saved.eval())
    if not isinstance(saved, Mapping):
        raise InputError(f"{path} holds a {type(saved).__name__}; give a checkpoint or a state dict")
    run = saved.get(KEY, {})
    config = run.get("config") or {}
    spec = _network(path, saved, config.get("model", {}).get("network"), network, trust)
    with torch.random.fork_rng([]):
        module = build(spec)
    _load_weights(path, module, saved)
    states = saved.get("callbacks")
    states = states.values() if isinstance(states, Mapping) else ()
    tracked = [state[KEY] for state in states if isinstance(state, Mapping) and KEY in state]
    if data := config.get("data"):
        data = data | {"data": data["init_args"]["source"] if data["class_path"] in OWN_DATA else data["class_path"]}
    training = run.get("sigma"), run.get("noise"), data, trust, saved.get(SEEN, {})
    return Checkpoint(module.eval(), tracked, *training, {**spec.get("init_args", {}), **spec.get("dict_kwargs", {})})


def _network(path: str | Path, saved: Mapping, recorded: Any, named: str | None, trust: bool) -> dict[str, Any]:
    # A user's LightningModule keeps its arguments here, and its class too if LightningCLI built it.
    hparams = dict(saved.get("hyper_parameters") or {})
    arguments = {name: value for name, value in hparams.items() if not name.startswith("_")}
    if not recorded and "_class_path" in hparams:
        recorded = {"class_path": hparams["_class_path"], "init_args": arguments}
    if named:
        if not recorded and arguments and not named.lstrip().startswith("{"):
            taken = inspect.signature(resolve(named)).parameters
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
                arguments = {name: value for name, value in arguments.items() if name in taken}
            recorded = {"class_path": named, "init_args": arguments}
        spec = named_spec(named, recorded, trust)
    elif recorded:
        spec = checked(recorded, trust)
    else:
        raise InputError(f"{path} does not name its network; give the class, as in --network my_module.MyNetwork")
    if not issubclass(resolve(spec["class_path"]), nn.Module):
        raise InputError(f"{spec['class_path']} is not a torch.nn.Module; give a network's class")
    return spec


def _load_weights(path: str | Path, module: nn.Module, saved: Mapping) -> None:
    state = next((saved[key] for key in ("state_dict", "model_state_dict", "model") if key in saved), saved)
    if not isinstance(state, Mapping) or not any(isinstance(value, Tensor) for value in state.values()):
        raise InputError(f"{path} holds no weights; give a checkpoint or a state dict")
    state = {key.replace("_orig_mod.", ""): value for key, value in state.items()}  # left by torch.compile
    wanted = list(module.state_dict())
    if wanted and wanted[0] not in state:
        # The network may have been an attribute of a LightningModule, or wrapped for several devices.
        prefixes = [key.removesuffix(wanted[0]) for key in state if key.endswith(f".{wanted[0]}")]
        prefixes = [prefix for prefix in prefixes if all(prefix + key in state for key in wanted)]
        if len(prefixes) > 1:
            raise InputError(
                f"{path} holds several such networks ({', '.join(prefixes)}); name the whole module's class"
            )
        if prefixes:
            state = {
                key.removeprefix(prefixes[0]): value for key, value in state.items() if key.startswith(prefixes[0])
            }
    if any(isinstance(value, Tensor) and value.dtype == torch.float64 for value in state.values()):
        own = module.state_dict()
        if any(key in own and own[key].dtype != value.dtype == torch.float64 for key, value in state.items()):
            module.double()  # rounding the weights would make it another network
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        reason = " ".join(str(error).split("\n")[1:2]).strip()[:200]
        raise InputError(f"{path} does not fit {type(module).__name__} ({reason}); check --network") from None
