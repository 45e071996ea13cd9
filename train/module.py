"""The LightningModule: a network, an objective and regularizers."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import OptimizerCallable
from pytorch_lightning.utilities import rank_zero_warn
from torch import Tensor, nn
from torchmetrics import CatMetric

from certlight.callbacks.packages import check_strategy
from certlight.callbacks.smoothing import SmoothingCertification
from certlight.certify.errors import InputError, RunError, first_line
from certlight.certify.graph.modules import broken_weights, eval_mode
from certlight.certify.samples import check_range, inputs_and_labels, scaled
from certlight.certify.settings import Settings
from certlight.certify.specs.label import check_labels
from certlight.train.checkpoints import FORMAT, KEY
from certlight.train.objectives import Gaussian, Objective, Standard
from certlight.train.regularizers import L1, ReluStability, sparsity
from certlight.train.schedules import Cosine, Decay
from certlight.train.step import Epsilon, Step, Term


class Classifier(pl.LightningModule):
    """Trains a network on the weighted sum of an objective and regularizers.

    Args:
        network: Turns images in [0, 1] into logits. Any `nn.Module`, by class path.
        objective: By default cross-entropy on the clean images.
        regularizers: Further terms of the loss, and pruning. A second objective may stand here too.
        optimizer: By default Adam.
        decay: The learning rate's schedule; by default a cosine.
    """

    def __init__(
        self,
        network: nn.Module,
        objective: Objective | None = None,
        regularizers: list[Term] | None = None,
        optimizer: OptimizerCallable = torch.optim.Adam,
        decay: Decay | None = None,
    ) -> None:
        super().__init__()
        self.network, self.optimizer, self.decay = network, optimizer, decay or Cosine()
        self.terms = [term for term in (objective or Standard(), *(regularizers or ())) if term.weight]
        if not any(isinstance(term, Objective) for term in self.terms):
            raise InputError(
                "every objective has weight 0, so nothing would be learnt; choose Standard for clean images"
            )
        names = [term.name for term in self.terms]
        self._names = [f"{name}_{i}" if name in names[:i] else name for i, name in enumerate(names)]
        for term in self.terms:
            term.initialise(network)
        self.config: dict[str, Any] | None = None  # what the command line built this run from
        self._seed, self._checked, self._warned = torch.initial_seed(), False, False
        self._predictions, self._labels, self._domain = CatMetric(), CatMetric(), Settings()

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def setup(self, stage: str) -> None:
        check_strategy(self.trainer)
        self.adopt_domain(getattr(self.trainer, "datamodule", None))
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, SmoothingCertification) and (warning := callback.mismatch(**self._noise())):
                rank_zero_warn(warning)

    def adopt_domain(self, datamodule: Any) -> None:
        """Take `range` and `eps_scale` from a data module that has them, and check each ε against those."""
        self._domain = domain = Settings(**getattr(datamodule, "certlight_domain", {}))
        most = domain.limits[1] - domain.limits[0] if domain.limits and domain.eps_scale is None else math.inf
        for term in self.terms:
            if isinstance(eps := getattr(term, "eps", None), Epsilon) and eps.full > most:
                raise InputError(
                    f"eps is in the inputs' units, from 0 to {most:g}, such as 0.1 or 2/255; got {eps.full}"
                )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = self.optimizer(self.parameters())
        for group in optimizer.param_groups:
            group["initial_lr"] = group["lr"]
        return optimizer

    def on_fit_start(self) -> None:
        epochs = self.trainer.max_epochs or -1
        for term in self.terms:
            if isinstance(eps := getattr(term, "eps", None), Epsilon) and 0 < epochs < eps.ramp.end:
                rank_zero_warn(
                    f"{type(term).__name__}'s eps will reach only {eps(epochs):.2g} of {eps.full:.2g}, since its ramp "
                    f"ends at epoch {eps.ramp.end:g} and max_epochs is {epochs}; shorten the ramp, or train for longer"
                )

    def on_train_start(self) -> None:
        self._start_epoch()  # a run that resumes within an epoch skips the next hook

    def on_train_epoch_start(self) -> None:
        self._start_epoch()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        epoch = self.current_epoch + batch_idx / self.trainer.num_training_batches
        step = Step(self.network, *self._unpack(batch), epoch, self._domain)
        losses, reached = {}, {"train/lr": self._set_rate(epoch)}
        total = torch.zeros((), device=self.device)
        for name, term in zip(self._names, self.terms, strict=True):
            if (loss := term.loss(step)) is not None:
                losses[f"train/{name}"], total = loss, total + term.weight * loss
            if isinstance(eps := getattr(term, "eps", None), Epsilon):
                reached[f"train/{name}_eps"] = eps(epoch)
        options: dict[str, Any] = {"on_step": False, "on_epoch": True, "sync_dist": True, "batch_size": len(step.y)}
        self.log_dict(losses | {"train/loss": total}, **options)
        if self.trainer.is_last_batch:
            self.log_dict(reached, **options)
        return total

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._finish()

    def on_train_epoch_end(self) -> None:
        # Reading them is a collective, which rank 0's progress bar has begun. The others must join it before any other.
        _ = self.trainer.callback_metrics
        self._finish()
        self.log("train/seconds", time.perf_counter() - self._began, sync_dist=True)  # with its validation

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if dataloader_idx == 0:
            x, y = self._unpack(batch)
            self._predictions.update(self(x).argmax(1))
            self._labels.update(y)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else self._unpack(batch)[0])

    def on_validation_epoch_end(self) -> None:
        predictions, labels = self._collect()
        self.log("val/acc", (predictions == labels).float().mean(), prog_bar=True, sync_dist=True)
        self.log("val/sparsity", sparsity(self.network), sync_dist=True)
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking and not self._warned:
            self._warn_of_collapse(predictions, labels)

    def on_test_epoch_end(self) -> None:
        predictions, labels = self._collect()
        self.log("test/acc", (predictions == labels).float().mean(), sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._check_finite()
        checkpoint[KEY] = {"format": FORMAT, "config": self.config, **self._noise()}

    def _noise(self) -> dict[str, Any]:
        noise = next((term.noise for term in self.terms if isinstance(term, Gaussian)), None)
        return {"sigma": noise.sigma, "noise": noise.name} if noise else {}

    def _check_finite(self) -> None:
        """A loss that is NaN shows in the weights, unless a gradient scaler has skipped its step."""
        if self.trainer.strategy.reduce_boolean_decision(broken_weights(self.network) is not None, all=False):
            raise RunError(
                f"the weights stopped being finite in epoch {self.current_epoch}, and no checkpoint holds them; "
                "lower the learning rate, or set --trainer.gradient_clip_val"
            )

    def _start_epoch(self) -> None:
        """Ranks share the run's seed, but must not share their noise. And a resumed run draws what it would have."""
        entropy = (self._seed, self.global_step, self.global_rank)
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        self._began = time.perf_counter()

    def _set_rate(self, epoch: float) -> float:
        epochs, steps = self.trainer.max_epochs or -1, self.trainer.max_steps  # -1 stands for no limit
        factor = self.decay(epoch, max(epoch / epochs, self.global_step / steps if steps else 0, 0))
        groups = self.trainer.optimizers[0].param_groups
        for group in groups:
            group["lr"] = group["initial_lr"] * factor
        return groups[0]["lr"]

    def _finish(self) -> None:
        self._check_finite()
        for term in self.terms:
            term.finish(self.network, lambda tensor: self.trainer.strategy.reduce(tensor, reduce_op="sum"))

    def _collect(self) -> tuple[Tensor, Tensor]:
        found = self._predictions.compute().long().view(-1), self._labels.compute().long().view(-1)
        self._predictions.reset()
        self._labels.reset()
        return found

    def _unpack(self, batch: Any) -> tuple[Tensor, Tensor]:
        x, y = inputs_and_labels(batch, "loader's")
        x = scaled(x).to(self.dtype)
        if not self._checked:
            self._check(x, y)
        return x, y.long()

    def _check(self, x: Tensor, y: Tensor) -> None:
        check_range(x, self._domain.limits)
        if y.shape != (len(x),) or y.is_floating_point():
            raise InputError(f"a batch has {y.dtype} labels of shape {tuple(y.shape)}; give one integer for each image")
        try:
            # Autocast would keep the weights that it casts here, which have no gradient, for the rest of the step.
            with torch.no_grad(), torch.autocast(x.device.type, enabled=False), eval_mode(self.network):
                logits = self(x[:1])
        except RuntimeError as error:
            raise InputError(
                f"the network does not take images of shape {tuple(x.shape[1:])} ({first_line(error)}); set its shape"
            ) from None
        check_labels(y, logits.shape[-1])
        self._checked = True

    def _warn_of_collapse(self, predictions: Tensor, labels: Tensor) -> None:
        counts = predictions.bincount()
        if counts.max() >= 0.98 * len(labels) and labels.bincount().max() < 0.9 * len(labels):
            self._warned = True
            rank_zero_warn(
                f"the network has collapsed: after epoch {self.current_epoch} it gives class {int(counts.argmax())} to "
                f"{counts.max() / len(labels):.0%} of the validation images, which is easy to certify and of no use. "
                f"Likely cause: {' or '.join(self._suspects())}"
            )

    def _suspects(self) -> Sequence[str]:
        suspects = []
        for term in self.terms:
            if isinstance(term, L1 | ReluStability):
                suspects.append(f"the weight of {type(term).__name__}, {term.weight:g}, is too high")
            elif isinstance(getattr(term, "eps", None), Epsilon):
                suspects.append(f"{type(term).__name__}'s eps rises too fast or too far (lengthen its ramp)")
        young = [f"{self.global_step} steps are too few"] if self.global_step < 100 else []
        return young + suspects or ["the learning rate is too high"]
