"""Images that fit in memory, batched as tensors."""

from functools import cached_property
from typing import Any

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from certlight.certify.errors import InputError
from certlight.datamodules.files import names
from certlight.datamodules.reading import NO_LABEL, Reading, Split, height_and_width
from certlight.datamodules.sources import DATA_DIR, NAMES, canonical, digest, load_splits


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
    ) -> None:
        super().__init__()
        for name, value, least in (("batch_size", batch_size, 1), ("val_size", val_size, 1), ("shift", shift, 0)):
            if value is not None and value < least:
                raise InputError(f"{name} must be at least {least}, not {value}")
        if not 0 <= seed < 2**32:
            raise InputError(f"the data's seed must be a whole number from 0 to 2**32 - 1, not {seed}")
        self.source, self.data_dir, self.val_size, self.seed = source, data_dir, val_size, seed
        self.batch_size, self.shift, self.flip = batch_size, shift, flip
        self.reading = Reading(resize=height_and_width(resize))
        self._order_seed = torch.initial_seed() % 2**32  # the run's seed, which every rank shares

    @cached_property
    def splits(self) -> dict[str, Split]:
        splits = load_splits(
            self.source, data_dir=self.data_dir, val_size=self.val_size, seed=self.seed, reading=self.reading
        )
        if (splits["train"][1] == NO_LABEL).any():
            raise InputError(f"{self.source} has no labels to train on; for a table, name their column with --label")
        return splits

    def network_arguments(self) -> dict[str, Any]:
        """What the shipped networks need to know of the data."""
        return {"shape": self.shape, "classes": self.classes}

    @property
    def shape(self) -> list[int]:
        return list(self.splits["train"][0].shape[1:])

    @property
    def classes(self) -> int:
        return 1 + max(int(y.max()) for _, y in self.splits.values())

    @cached_property
    def _trained_on(self) -> dict[str, Any]:
        classes, columns = (None, None) if canonical(self.source) in NAMES else names(self.source, self.reading)
        seen = {"sha256": digest(self.splits["train"]), "channels": self.shape[0], "classes": classes}
        return seen | ({"columns": columns} if columns else {})

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must know to keep its test split apart, and to number another folder's classes."""
        return self._trained_on

    def train_dataloader(self) -> DataLoader:
        rank, ranks = self._place()
        if self.batch_size % ranks:
            raise InputError(
                f"batch_size {self.batch_size} is shared among {ranks} devices; make it a multiple of that"
            )
        images = _Tensors(*self.splits["train"])
        sampler: DistributedSampler = DistributedSampler(images, ranks, rank, seed=self._order_seed)
        size = self.batch_size // ranks
        # A short last batch is a noisy step, and batch norm fails on one of a single image.
        return _loader(images, size, sampler, drop_last=len(sampler) > size)

    def val_dataloader(self) -> DataLoader:
        return self._in_order("val")

    def test_dataloader(self) -> DataLoader:
        return self._in_order("test")

    def predict_dataloader(self) -> DataLoader:
        return self._in_order("test")

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if self.trainer and self.trainer.training and (self.shift or self.flip):
            return augment(batch[0], self.shift, self.flip), batch[1]
        return batch

    def _place(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _in_order(self, split: str) -> DataLoader:
        images, (rank, ranks) = _Tensors(*self.splits[split]), self._place()
        sampler: DistributedSampler = DistributedSampler(images, ranks, rank, shuffle=False)
        if len(images) >= ranks:  # no padding, so that each image counts once
            sampler.total_size, sampler.num_samples = len(images), len(range(rank, len(images), ranks))
        return _loader(images, max(self.batch_size, 250), sampler)


class _Tensors(Dataset):
    """Hands out a whole batch with one indexing operation."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: int | Tensor) -> Split:
        x = self.x[rows]
        return x / 255 if x.dtype == torch.uint8 else x, self.y[rows]

    def __getitems__(self, rows: list[int]) -> Split:
        return self[torch.tensor(rows)]


def _loader(images: _Tensors, size: int, sampler: DistributedSampler, drop_last: bool = False) -> DataLoader:
    # With a generator of its own, a loader leaves the training's random stream alone.
    return DataLoader(
        images, batch_size=size, sampler=sampler, collate_fn=tuple, drop_last=drop_last, generator=torch.Generator()
    )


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
