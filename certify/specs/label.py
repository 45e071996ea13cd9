"""A class must win."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.certify.errors import InputError
from certlight.certify.samples import as_tensor
from certlight.certify.specs.base import Clauses, Specification


class Label(Specification):
    """Each sample's logit of class `y` exceeds every other. A tie is neither a certificate nor a counterexample.

    Args:
        y: One class number for each sample.
        against: The one rival class; by default all.
    """

    labels: Tensor

    def __init__(self, y: Any, against: int | None = None) -> None:
        self.labels, self.against = class_numbers(y), against

    def __len__(self) -> int:
        return len(self.labels)

    def described(self) -> dict[str, Any]:
        return {"against": self.against}

    def clauses(self, outputs: int) -> Clauses:
        check_labels(self.labels, outputs)
        if self.against is not None and not 0 <= self.against < outputs:
            raise InputError(f"the target is {self.against}, but the network has {outputs} classes, counted from 0")
        labels, others = self.labels[:, None], torch.arange(outputs - 1, device=self.labels.device)
        rivals = others + (others >= labels) if self.against is None else torch.full_like(labels, self.against)
        rows = (F.one_hot(labels, outputs) - F.one_hot(rivals, outputs)).double()[:, :, None]
        return Clauses(rows, torch.zeros_like(rows[..., 0]))


def class_numbers(y: Any) -> Tensor:
    y = as_tensor("y", y)
    if y.dim() != 1 or (len(y) and (y.is_floating_point() or y.long().min() < 0)):
        raise InputError("labels must be class numbers: one integer from 0 for each sample")
    return y.long()


def check_labels(y: Tensor, classes: int) -> None:
    if classes < 2 or int(y.max()) >= classes:
        raise InputError(
            f"the labels go up to {int(y.max())}, but the network has {classes} outputs; "
            "it needs one for each class, and at least 2"
        )
