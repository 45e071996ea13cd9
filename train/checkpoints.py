"""The one loader of checkpoints and state dicts. Without `trust`, a file can neither import nor run foreign code."""

import inspect
import pickle
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from certify.errors import InputError, first_line
from datamodules.files import Split
from datamodules.sources import canonical, load_split, load_splits

FORMAT = 1
KEY = "certlight"
OWN_DATA = ("datamodules.ImageData", "datamodules.images.ImageData")
_TRUSTED: tuple[str, ...] = ("train.", "callbacks.", "datamodules.", "torch.nn.modules.", "torch.optim.")
_TRUSTED += ("pytorch_lightning.callbacks.", "pytorch_lightning.loggers.", "pytorch_lightning.strategies.")
_TEXT_KEYS = {"source", "data_dir", "default_root_dir", "save_dir", "monitor", "filename"}


@dataclass
class Checkpoint:
    """A network in eval mode, with what its file says of the run.

    Attributes:
        tracked: For each certification callback, its method, settings and radii.
        sigma, noise: What it was trained with.
        data: The run's data module: its `class_path` and `init_args`, and under `data` a name for it.
    """

    network: nn.Module
    tracked: list[dict[str, Any]] = field(default_factory=list)
    sigma: float | None = None
    noise: str | None = None
    data: dict[str, Any] | None = None
    trust: bool = False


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
    module = _network(path, saved, config.get("model", {}).get("network"), network, trust)
    _load_weights(path, module, saved)
    states = saved.get("callbacks")
    states = states.values() if isinstance(states, Mapping) else ()
    tracked = [state[KEY] for state in states if isinstance(state, Mapping) and KEY in state]
    if data := config.get("data"):
        data = data | {"data": data["init_args"]["source"] if data["class_path"] in OWN_DATA else data["class_path"]}
    return Checkpoint(module.eval(), tracked, run.get("sigma"), run.get("noise"), data, trust)


def load_test_data(checkpoint: Checkpoint, *, data: str | None = None, data_dir: str | None = None) -> Split:
    """The test split of `data`, which may be a data module's class path; by default the one that the run held out."""
    run = checkpoint.data
    if run and run["class_path"] in OWN_DATA and (not data or canonical(data) == run["data"]):
        options = run["init_args"]
        if not data_dir and Path(options["data_dir"]).is_dir():  # on another machine it is not
            data_dir = options["data_dir"]
        return load_splits(run["data"], data_dir=data_dir, val_size=options["val_size"], seed=options["seed"])["test"]
    if data and not names_class(data):
        return load_split(data, "test", data_dir=data_dir)
    if data:
        spec = _named_spec(data, run, checkpoint.trust)
    elif run:
        spec = _checked({key: run[key] for key in run.keys() - {"data"}}, checkpoint.trust)
    else:
        raise InputError("the checkpoint does not say what to certify it on; give --data NAME, FILE.npz or FOLDER")
    if data_dir:
        spec = spec | {"init_args": spec.get("init_args", {}) | {"data_dir": data_dir}}
    return _test_split(_build(spec))


def names_class(text: str) -> bool:
    """Whether `text` is a class path such as `package.Class`, or YAML for one, and not a file."""
    return text.lstrip().startswith("{") or bool(re.fullmatch(r"(\w+\.)+[A-Z]\w*[a-z0-9A-Z]", text) and _no_file(text))


def check_trusted(config: Any) -> None:
    """Refuse a checkpoint's settings if building from them could import anything but certlight's own parts."""
    for name in _foreign(config, ""):
        raise InputError(f"the checkpoint names {name}, which is not part of certlight; pass --trust if you trust it")


def _no_file(text: str) -> bool:
    return not text.lower().endswith(".npz") and not Path(text).exists()


def _foreign(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _foreign(item, name)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _foreign(item, key)
    elif key == "class_path":
        # The name is checked before the import, and the class after it: a module also holds what it imported.
        home = str(value).replace("torch.nn.", "torch.nn.modules.")
        if not home.startswith(_TRUSTED) or not _resolve(value).__module__.startswith(_TRUSTED):
            yield str(value)
    elif (
        isinstance(value, str)
        and key not in _TEXT_KEYS
        and not (re.fullmatch(r"[\w-]{0,99}", value) and not Path(value).is_file())
    ):
        yield value  # the parser also takes a bare string for a class, or for a file of further settings


def _checked(spec: Any, trust: bool) -> dict[str, Any]:
    if not trust:
        check_trusted(spec)
    return spec


def import_from_here() -> None:
    """A user's classes lie in the working folder, which an installed command does not search."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def _resolve(class_path: str) -> type:
    module, _, name = str(class_path).rpartition(".")
    try:
        found = getattr(import_module(module or "train.networks"), name)
    except (ImportError, AttributeError) as error:
        raise InputError(f"{class_path} cannot be imported ({first_line(error)}); check it, and PYTHONPATH") from None
    if not isinstance(found, type):
        raise InputError(f"{class_path} is not a class; give a path such as my_module.MyNetwork")
    return found


def _build(spec: Any) -> Any:
    if isinstance(spec, list):
        return [_build(item) for item in spec]
    if not isinstance(spec, Mapping) or "class_path" not in spec:
        return spec
    kind, arguments = _resolve(spec["class_path"]), {**spec.get("init_args", {}), **spec.get("dict_kwargs", {})}
    try:
        return kind(**{name: _build(value) for name, value in arguments.items()})
    except TypeError as error:
        example = f"{{class_path: {spec['class_path']}, init_args: {{NAME: VALUE}}}}"
        raise InputError(f"{kind.__name__} cannot be built ({first_line(error)}); name it as '{example}'") from None


def _named_spec(text: str, recorded: dict[str, Any] | None, trust: bool) -> dict[str, Any]:
    """The class that the user names, with the arguments that the file records for it unless the user gives some."""
    try:
        spec = yaml.safe_load(text) if text.lstrip().startswith("{") else {"class_path": text}
        kind = _resolve(spec["class_path"])
    except (yaml.YAMLError, KeyError):
        raise InputError(f"{text} is not understood; write '{{class_path: a.B, init_args: {{NAME: VALUE}}}}'") from None
    if len(spec) > 1 or not recorded or recorded["class_path"].rpartition(".")[2] != kind.__name__:
        return spec
    arguments = {**recorded.get("init_args", {}), **recorded.get("dict_kwargs", {})}
    if not trust:  # `_build` imports nothing but class paths
        check_trusted([value for value in arguments.values() if not isinstance(value, str)])
    return spec | {"init_args": arguments}


def _network(path: str | Path, saved: Mapping, recorded: Any, named: str | None, trust: bool) -> nn.Module:
    # A user's LightningModule keeps its arguments here, and its class too if LightningCLI built it.
    hparams = dict(saved.get("hyper_parameters") or {})
    arguments = {name: value for name, value in hparams.items() if not name.startswith("_")}
    if not recorded and "_class_path" in hparams:
        recorded = {"class_path": hparams["_class_path"], "init_args": arguments}
    if named:
        if not recorded and arguments and not named.lstrip().startswith("{"):
            taken = inspect.signature(_resolve(named)).parameters
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
                arguments = {name: value for name, value in arguments.items() if name in taken}
            recorded = {"class_path": named, "init_args": arguments}
        spec = _named_spec(named, recorded, trust)
    elif recorded:
        spec = _checked(recorded, trust)
    else:
        raise InputError(f"{path} does not name its network; give the class, as in --network my_module.MyNetwork")
    if not issubclass(_resolve(spec["class_path"]), nn.Module):
        raise InputError(f"{spec['class_path']} is not a torch.nn.Module; give a network's class")
    with torch.random.fork_rng([]):
        return _build(spec)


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


def _test_split(datamodule: Any) -> Split:
    from pytorch_lightning import LightningDataModule
    from pytorch_lightning.utilities import CombinedLoader
    from pytorch_lightning.utilities.model_helpers import is_overridden

    if not isinstance(datamodule, LightningDataModule) or not is_overridden("test_dataloader", datamodule):
        raise InputError(
            f"{type(datamodule).__name__} is no LightningDataModule with a test_dataloader; give other --data"
        )
    batches = []
    with torch.random.fork_rng([]):  # the same samples in the same order, even if it splits or shuffles at random
        torch.default_generator.manual_seed(0)
        datamodule.prepare_data()
        datamodule.setup("test")
        for batch in CombinedLoader(datamodule.test_dataloader()).flattened[0]:
            match datamodule.on_after_batch_transfer(datamodule.on_before_batch_transfer(batch, 0), 0):
                case [Tensor() as x, Tensor() as y, *_] | {"image": Tensor() as x, "label": Tensor() as y}:
                    batches.append((x, y))
                case _:
                    raise InputError("a test batch must be tensors (images, labels), or have the keys image and label")
    datamodule.teardown("test")
    if not batches:
        raise InputError(f"{type(datamodule).__name__} has no test samples; give other --data")
    return torch.cat([x for x, _ in batches]), torch.cat([y for _, y in batches])
