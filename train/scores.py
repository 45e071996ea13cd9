"""What validation and testing measure without any attack: a classifier's accuracy, or a regression's errors."""

from torch import Tensor, nn
from torchmetrics import CatMetric, MeanMetric


class Accuracy(nn.Module):
    """Logged as `acc`.

    Attributes:
        collapse: From the latest `take`: the class that nearly all samples got, and their share, unless the labels
            are as lopsided.
    """

    def __init__(self) -> None:
        super().__init__()
        self._predictions = CatMetric()
        self._labels = CatMetric()
        self.collapse: tuple[int, float] | None = None

    def update(self, logits: Tensor, y: Tensor) -> None:
        self._predictions.update(logits.argmax(1))
        self._labels.update(y)

    def take(self) -> dict[str, Tensor]:
        """Over all ranks' batches since the last call."""
        predictions = self._predictions.compute().long().view(-1)
        labels = self._labels.compute().long().view(-1)
        self._predictions.reset()
        self._labels.reset()
        counts = predictions.bincount()
        has_collapsed = counts.max() >= 0.98 * len(labels) and labels.bincount().max() < 0.9 * len(labels)
        self.collapse = (int(counts.argmax()), float(counts.max() / len(labels))) if has_collapsed else None
        return {"acc": (predictions == labels).float().mean()}


class Errors(nn.Module):
    """Logged as `rmse` and `mae`, in the targets' units and over all outputs."""

    collapse = None

    def __init__(self) -> None:
        super().__init__()
        self._squared = MeanMetric(nan_strategy="disable")
        self._absolute = MeanMetric(nan_strategy="disable")

    def update(self, outputs: Tensor, y: Tensor) -> None:
        errors = outputs.float() - y.reshape_as(outputs).float()
        self._squared.update(errors.square())
        self._absolute.update(errors.abs())

    def take(self) -> dict[str, Tensor]:
        scores = {"rmse": self._squared.compute().sqrt(), "mae": self._absolute.compute()}
        self._squared.reset()
        self._absolute.reset()
        return scores
