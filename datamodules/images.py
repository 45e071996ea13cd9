"""Images, batched as tensors."""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from certlight.certify.errors import InputError
from certlight.certify.limits import MAX_CLASSES
from certlight.datamodules import lazy
from certlight.datamodules.contents import Contents, Split
from certlight.datamodules.fingerprints import Seen, fingerprints
from certlight.datamodules.lazy import Lazy
from certlight.datamodules.reading import NO_LABEL, ChannelOrder, Reading, Transparency, check_size, height_and_width
from certlight.datamodules.sources import DATA_DIR, canonical, open_source
from certlight.datamodules.splits import draw_splits, has_same_training_split, record_of


class ImageData(pl.LightningDataModule):
    """A named data set or your own files, in seeded train, validation and test splits, with pixels in [0, 1].

    Args:
        source: digits (5,000 MNIST images that need no download), mnist, fashion_mnist, cifar10, an .npz file, or a
            folder with a subfolder for each class.
        data_dir: Where a named data set lies, or is downloaded to.
        batch_size: Images in one step, over all devices together, so that a recipe means the same on any number.
        val_size: Training images to hold out for validation; by default a tenth, and at most 5,000.
        shift: Move each training image by up to so many pixels each way, filling with black.
        flip: Mirror half of the training images.
        seed: Chooses the splits.
        resize: The side, or the height and the width, that all images are brought to.
        workers: Processes that read batches, for a split that is too large to be kept in memory.
        class_names: A folder's classes, in the order of the outputs; by default a checkpoint's, or else sorted.
        pixel_max: The number that stands for white in an array; by default 255 for uint8, and 1 for floats.
        data_layout: Where an array has its channels, if its shape does not say.
        transparency: The background for transparent parts of images, or drop for the colours under them.
    """

    def __init__(
        self,
        source: str = "digits",
        data_dir: str = DATA_DIR,
        batch_size: int = 64,
        val_size: int | None = None,
        shift: int = 0,
        flip: bool = False,
        seed: int = 0,
        resize: int | list[int] | None = None,
        workers: int | None = None,
        class_names: list[str] | None = None,
        pixel_max: float | None = None,
        data_layout: ChannelOrder | None = None,
        transparency: Transparency | None = None,
    ) -> None:
        super().__init__()
        _check_count("batch_size", batch_size, least=1)
        _check_count("val_size", 1 if val_size is None else val_size, least=1)
        _check_count("shift", shift, least=0)
        _check_count("workers", workers or 0, least=0)
        if not (isinstance(seed, int | np.integer) and 0 <= seed < 2**32):
            raise InputError(f"the data's seed must be a whole number from 0 to 2**32 - 1, not {seed!r}")
        self.source = source
        self.data_dir = data_dir
        self.batch_size = batch_size
        self.val_size = val_size
        self.shift = shift
        self.flip = flip
        self.seed = seed
        self.workers = workers
        self.reading = Reading(
            images=True,
            resize=height_and_width(resize),
            classes=class_names,
            pixel_max=pixel_max,
            data_layout=data_layout,
            transparency=transparency,
        )
        self.only_evaluated = False  # the commands that do not train set this
        self._earlier: Mapping[str, Any] = {}  # the state of the run that the weights come from
        self._order_seed = torch.initial_seed() % 2**32  # the run's seed, which every rank shares

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Follow the run that wrote a checkpoint.

        Columns and classes are matched to its names, and the samples that it was trained on stay out of the
        validation and test splits, whatever the seed. That run's own data and seed give its own splits.
        """
        if state_dict.get("sha256") == self._earlier.get("sha256"):
            return
        self._earlier = state_dict
        for name in list(vars(self)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(self, name)

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must know to recognise its samples, and to match other data's columns and classes."""
        return self._state

    @cached_property
    def _state(self) -> dict[str, Any]:
        splits = dict(self.opened)
        for name, (x, y) in vars(self).get("splits", {}).items():
            if name != "test" and isinstance(x, Tensor):  # not read twice; the test split's hash needs the file's order
                splits[name] = Lazy.of(x), y
        earlier = Seen.in_state(self._earlier)
        state = record_of(splits, earlier)
        state["size"] = sum(len(y) for _, y in self._contents.splits.values())
        state["channels"] = self.shape[0]
        state["classes"] = self._contents.classes
        if self._contents.columns:
            state["columns"] = self._contents.columns
        if self._released_contents:
            state["as_released"] = True
        if earlier:
            # `certify` must then read every sample to draw the splits again, which the seed alone gives otherwise.
            seeded = draw_splits(self.source, self._contents, self.val_size, self.seed)
            same = [torch.equal(x.positions, self.opened[name][0].positions) for name, (x, _) in seeded.items()]
            state["kept_apart"] = not all(same)
        return state

    @cached_property
    def _released_contents(self) -> Contents | None:
        """The data as an earlier release read it, if it is that of a run which that release began."""
        is_released = self._earlier.get("as_released") or (self._earlier and "size" not in self._earlier)
        if is_released and not self.reading.raw:
            with suppress(InputError):
                reading = replace(self.reading.remembering(self._earlier), as_released=True)
                contents = open_source(self.source, self.data_dir, reading)
                if has_same_training_split(draw_splits(self.source, contents, self.val_size, self.seed), self._earlier):
                    return contents
        return None

    @cached_property
    def _contents(self) -> Contents:
        return self._released_contents or open_source(
            self.source, self.data_dir, self.reading.remembering(self._earlier)
        )

    @cached_property
    def opened(self) -> dict[str, Split]:
        """The splits, of which only the labels are read yet."""
        earlier = Seen.in_state(self._earlier)
        splits = draw_splits(canonical(self.source), self._contents, self.val_size, self.seed, earlier)
        if splits["train"][1].is_floating_point():  # a regression's targets
            return splits
        if (splits["train"][1] == NO_LABEL).any():
            raise InputError(f"{self.source} has no labels to train on; for a table, name their column with --label")
        _check_classes(self.source, torch.cat([y for _, y in splits.values()]).unique())
        return splits

    @cached_property
    def splits(self) -> dict[str, tuple[Tensor | Lazy, Tensor]]:
        """Their samples are tensors, unless they are too large to be kept in memory."""
        return {name: (self._kept(x), y) for name, (x, y) in self.opened.items()}

    def _kept(self, x: Lazy) -> Tensor | Lazy:
        if x.in_order_only:
            check_size(self.source, x.nbytes)
        return x.load() if x.nbytes <= lazy.IN_MEMORY or x.in_order_only else x

    def network_arguments(self) -> dict[str, Any]:
        """What the shipped networks need to know of the data."""
        return {"shape": self.shape, "classes": self.classes}

    @property
    def shape(self) -> list[int]:
        return list(self.opened["train"][0].shape[1:])

    @property
    def classes(self) -> int:
        if self.reading.targets:
            return self.opened["train"][1].shape[1]
        if self.reading.classes and self._contents.classes:
            return len(self.reading.classes)
        return 1 + max(int(y.max()) for _, y in self.opened.values())

    def setup(self, stage: str) -> None:
        if stage == "predict" and self._is_all_for_testing:
            return
        if "fingerprints" in self._earlier and self._state["kept_apart"]:
            self._note("whatever the seed, samples that the weights were trained on stay out of the held-out splits")

    def _note(self, text: str) -> None:
        if self.trainer and self.trainer.is_global_zero:
            print(f"note: {text}", file=sys.stderr)

    def train_dataloader(self) -> DataLoader:
        samples = _Samples(*self.splits["train"])
        self.state_dict()  # reads every sample, so that a bad file is named now, and not after an epoch
        rank, ranks = self._place()
        sampler = _Shares(samples, rank, ranks, self.batch_size, self._order_seed)
        return self._loader(samples, sampler.share, sampler)

    def val_dataloader(self) -> DataLoader:
        return self._in_order(*self.splits["val"])

    def test_dataloader(self) -> DataLoader:
        if not self._is_all_for_testing:
            return self._in_order(*self.splits["test"])
        x, y = self._contents.test
        if seen := Seen.in_state(self._earlier):
            rows = torch.from_numpy(np.flatnonzero(seen.may_test(fingerprints(x.blocks()))))
            x, y = x.select(rows), y[rows]
        return self._in_order(self._kept(x), y)

    def predict_dataloader(self) -> DataLoader:
        if not self._is_all_for_testing:
            return self._in_order(*self.splits["test"])
        x, y = self._contents.test
        return self._in_order(self._kept(x), y)

    @property
    def _is_all_for_testing(self) -> bool:
        """Other data than the run's is not split, if nothing is trained on it."""
        return self.only_evaluated and self._is_other_data and "test" not in self._contents.splits

    @property
    def _is_other_data(self) -> bool:
        """Whether the weights come from a run with another training split."""
        if not self._earlier:
            return False
        size = sum(len(y) for _, y in self._contents.splits.values())
        y = self._contents.test[1]
        if size != self._earlier.get("size", size) or (not y.is_floating_point() and (y == NO_LABEL).all()):
            return True  # and it may be too small to split
        return self._state["sha256"] != self._earlier.get("sha256")

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if self.trainer and self.trainer.training and (self.shift or self.flip):
            return augment(batch[0], self.shift, self.flip), batch[1]
        return batch

    def _place(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _in_order(self, x: Tensor | Lazy, y: Tensor) -> DataLoader:
        if "fingerprints" not in self._earlier and self._is_other_data:
            warnings.warn(
                "the checkpoint is of an earlier release, and its data is not at hand as it was, so the validation "
                "and test splits may hold samples that it was trained on",
                stacklevel=2,
            )
        samples = _Samples(x, y)
        rank, ranks = self._place()
        sampler: DistributedSampler = DistributedSampler(samples, ranks, rank, shuffle=False)
        if len(samples) >= ranks:  # no padding, so that each image counts once
            sampler.total_size = len(samples)
            sampler.num_samples = len(range(rank, len(samples), ranks))
        # Without gradients a larger batch fits, unless the images are large.
        large_batch = min(250, 2**20 // prod(x.shape[1:]))
        return self._loader(samples, max(self.batch_size // ranks, large_batch, 1), sampler)

    def _loader(self, samples: "_Samples", size: int, sampler: DistributedSampler) -> DataLoader:
        return DataLoader(
            samples,
            batch_size=size,
            sampler=sampler,
            collate_fn=tuple,
            num_workers=0 if isinstance(samples.x, Tensor) else self.workers or 0,
            generator=torch.Generator(),  # with one of its own, a loader leaves the training's random stream alone
        )


def _check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, int | np.integer):
        raise InputError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise InputError(f"{name} must be at least {least}, not {value}")


def _check_classes(source: str, present: Tensor) -> None:
    """The network gets an output for every number up to the largest label."""
    if (largest := int(present[-1])) >= min(MAX_CLASSES, max(1000, 2 * len(present))):
        raise InputError(
            f"{source} has the label {largest}, among {len(present)} distinct ones; mend it if it is a stray, or else "
            f"number the classes from 0 without gaps, up to {MAX_CLASSES:,}. For a regression, give --tolerance"
        )


class _Samples(Dataset):
    """Hands out a whole batch with one indexing operation."""

    def __init__(self, x: Tensor | Lazy, y: Tensor) -> None:
        self.x = x
        self.y = y

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        x, y = self.__getitems__([row])
        return x[0], y[0]

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        index = torch.tensor(rows)
        x = self.x[index]
        return x / 255 if x.dtype == torch.uint8 else x, self.y[index]


class _Shares(DistributedSampler):
    """One rank's share of each batch. The batches are the same on any number of ranks, whose shares may differ by one.

    A short last batch is dropped: it is a noisy step, and batch norm fails on a single image.
    """

    def __init__(self, samples: _Samples, rank: int, ranks: int, batch_size: int, seed: int) -> None:
        super().__init__(samples, 1, 0, seed=seed)
        self._size = max(min(batch_size, len(samples)), ranks)  # every rank needs a sample
        self._own = slice(rank, None, ranks)
        self._batches = max(1, len(samples) // self._size)
        self.share = len(range(self._size)[self._own])

    def __len__(self) -> int:
        return self._batches * self.share

    def __iter__(self) -> Iterator[int]:
        batches = np.resize(list(super().__iter__()), (self._batches, self._size))
        return iter(batches[:, self._own].ravel().tolist())


def augment(x: Tensor, shift: int, flip: bool) -> Tensor:
    """Each image moved and mirrored by its own draw. torchvision's transforms draw once for a whole batch."""
    count, _, height, width = x.shape
    if flip:
        x = torch.where(torch.rand(count, 1, 1, 1, device=x.device) < 0.5, x.flip(3), x)
    if shift:
        windows = F.pad(x, [shift] * 4).unfold(2, height, 1).unfold(3, width, 1)
        top, left = torch.randint(2 * shift + 1, (2, count), device=x.device)
        x = windows[torch.arange(count, device=x.device), :, top, left]
    return x
