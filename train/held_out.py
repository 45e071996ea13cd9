"""The test split that a model is certified on."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from certify.errors import InputError
from datamodules.files import Split, class_names
from datamodules.sources import NAMES, canonical, load_split, load_splits
from train.checkpoints import OWN_DATA, Checkpoint
from train.classes import build, checked, named_spec, names_class


def load_test_data(checkpoint: Checkpoint, *, data: str | None = None, data_dir: str | None = None) -> Split:
    """The test split of `data`, which may be a data module's class path; by default the one that the run held out."""
    run, seen = checkpoint.data, checkpoint.trained_on
    if run and run["class_path"] in OWN_DATA and (not data or canonical(data) == run["data"]):
        options = run["init_args"]
        if not data_dir and Path(options["data_dir"]).is_dir():  # on another machine it is not
            data_dir = options["data_dir"]
        same = {"val_size": options["val_size"], "seed": options["seed"], "trained_on": seen.get("sha256")}
        return _as_trained(load_splits(run["data"], data_dir=data_dir, **same)["test"], run["data"], seen)
    if data and not names_class(data):
        return _as_trained(load_split(data, "test", data_dir=data_dir), data, seen)
    if data:
        spec = named_spec(data, run, checkpoint.trust)
    elif run:
        spec = checked({key: run[key] for key in run.keys() - {"data"}}, checkpoint.trust)
    else:
        raise InputError("the checkpoint does not say what to certify it on; give --data NAME, FILE.npz or FOLDER")
    if data_dir:
        spec = spec | {"init_args": spec.get("init_args", {}) | {"data_dir": data_dir}}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's, about its own code
        return _test_split(build(spec))


def label_names(checkpoint: Checkpoint, source: str) -> list[str] | None:
    """The names of the labels that `load_test_data` gives for an image folder."""
    own = None if names_class(source) or canonical(source) in NAMES else class_names(source)
    return own and (checkpoint.trained_on.get("classes") or own)


def _as_trained(split: Split, source: str, seen: dict[str, Any]) -> Split:
    """An image folder with the run's labels and channels, though it may lack a class, or hold only grey images."""
    (x, y), known = split, seen.get("classes")
    if canonical(source) in NAMES or not (names := class_names(source)):
        return split
    if known:
        if strange := [names[label] for label in y.unique().tolist() if names[label] not in known]:
            raise InputError(f"the run had no class {strange[0]!r}, only {', '.join(known)[:200]}; rename or remove it")
        y = torch.tensor([known.index(name) if name in known else -1 for name in names])[y]
    return x.repeat(1, 3, 1, 1) if (x.shape[1], seen.get("channels")) == (1, 3) else x, y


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
