"""The LightningModule: a network, an objective and regularizers."""

import time
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import OptimizerCallable
from pytorch_lightning.utilities import rank_zero_warn
from torch import Tensor, nn

from certlight.callbacks.base import Certification
from certlight.callbacks.packages import check_strategy
from certlight.callbacks.smoothing import SmoothingCertification
from certlight.certify.errors import InputError, RunError, first_line
from certlight.certify.graph.modules import broken_weights, eval_mode
from certlight.certify.samples import check_range, inputs_and_labels, scaled
from certlight.certify.settings import Settings
from certlight.train.checkpoints import FORMAT, KEY
from certlight.train.compiled import CompiledLosses
from certlight.train.objectives import Gaussian, Objective, Standard
from certlight.train.regularizers import L1, ReluStability, sparsity
from certlight.train.schedules import Cosine, Decay
from certlight.train.scores import Accuracy, Errors
from certlight.train.step import Epsilon, Step, Term


class Classifier(pl.LightningModule):
    """Trains a network on the weighted sum of an objective and regularizers.

    Args:
        network: Turns images in [0, 1] into logits. Any `nn.Module`, by class path.
        objective: The main term of the loss; by default cross-entropy on the clean images. With `Regression`, the
            network estimates numbers.
        regularizers: Further terms of the loss, and pruning. A second objective may stand here too.
        optimizer: Builds the optimizer from the parameters; by default Adam.
        decay: The learning rate's schedule; by default a cosine. It ends when a callback adds a scheduler of its own.
        compile: Compile the terms of the loss as one graph: true, or a mode of `torch.compile` such as reduce-overhead.
    """

    def __init__(
        self,
        network: nn.Module,
        objective: Objective | None = None,
        regularizers: list[Term] | None = None,
        optimizer: OptimizerCallable = torch.optim.Adam,
        decay: Decay | None = None,
        compile: bool | str = False,
    ) -> None:
        super().__init__()
        self.network = network
        self.optimizer = optimizer
        self.decay = decay or Cosine()
        self.terms = [term for term in (objective or Standard(), *(regularizers or ())) if term.weight]
        self._objectives = [term for term in self.terms if isinstance(term, Objective)]
        if not self._objectives:
            raise InputError(
                "every objective has weight 0, so nothing would be learnt; choose Standard for clean images"
            )
        self.classifies = self._objectives[0].classifies
        if any(each.classifies != self.classifies for each in self._objectives):
            raise InputError("one objective is for classes and another for a regression; keep one kind")
        names = [term.name for term in self.terms]
        # In the logs, a name that occurs again gets the term's position.
        self._term_names = [f"{name}_{i}" if name in names[:i] else name for i, name in enumerate(names)]
        for term in self.terms:
            term.initialise(network)
        self._compiled = CompiledLosses(self.terms, "default" if compile is True else compile) if compile else None
        self.config: dict[str, Any] | None = None  # what the command line built this run from
        self._seed = torch.initial_seed()
        self._domain = Settings()
        self._checked_a_batch = False
        self._warned_of_collapse = False
        self._scores = Accuracy() if self.classifies else Errors()

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def setup(self, stage: str) -> None:
        check_strategy(self.trainer)
        self.adopt_domain(getattr(self.trainer, "datamodule", None))
        noise = self._training_noise()
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, SmoothingCertification) and (warning := callback.mismatch(**noise)):
                rank_zero_warn(warning)
        self.check_callbacks(self.trainer.callbacks)  # type: ignore[attr-defined]

    def check_callbacks(self, callbacks: list[Any]) -> None:
        """A regression's outputs could pass for logits."""
        for callback in () if self.classifies else callbacks:
            if isinstance(callback, Certification) and any(each.classifies for each in callback.certifiers):
                raise InputError(f"a regression has no class for {type(callback).__name__} to track; give --tolerance")

    def adopt_domain(self, datamodule: Any) -> None:
        """Take `range` and `eps_scale` from a data module that has them, and check each ε against those."""
        self._domain = Settings(**getattr(datamodule, "certlight_domain", {}))
        if self._domain.limits is None or self._domain.eps_scale is not None:
            return
        low, high = self._domain.limits
        for term in self.terms:
            if (eps := _eps_of(term)) and eps.full > high - low:
                raise InputError(
                    f"eps is in the inputs' units, from 0 to {high - low:g}, such as 0.1 or 2/255; got {eps.full}"
                )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = self.optimizer(self.parameters())
        for group in optimizer.param_groups:
            group["initial_lr"] = group["lr"]
        return optimizer

    def on_fit_start(self) -> None:
        epochs = self.trainer.max_epochs or -1
        for term in self.terms:
            if (eps := _eps_of(term)) and 0 < epochs < eps.ramp.end:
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
        schedules: dict[str, Any] = {"train/lr": self._set_learning_rate(epoch)}
        losses = {}
        total = torch.zeros((), device=self.device)
        each = self._compiled(step) if self._compiled else [term.loss(step) for term in self.terms]
        for name, term, loss in zip(self._term_names, self.terms, each, strict=True):
            if loss is not None:
                losses[f"train/{name}"] = loss
                total = total + term.weight * loss
            elif isinstance(term, Objective):
                raise InputError(f"{type(term).__name__}.loss gave None; return the loss")
            if eps := _eps_of(term):
                schedules[f"train/{name}_eps"] = eps(epoch)
        options: dict[str, Any] = {"on_step": False, "on_epoch": True, "sync_dist": True, "batch_size": len(step.y)}
        self.log_dict(losses | {"train/loss": total}, **options)
        if self.trainer.is_last_batch:  # their values at the epoch's end, and not their means
            self.log_dict(schedules, **options)
        return total

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._finish_terms()

    def on_train_epoch_end(self) -> None:
        # Reading the metrics syncs them over the ranks. Rank 0's progress bar has read them already, so the other ranks
        # must do so before any other collective call, or the run hangs.
        _ = self.trainer.callback_metrics
        self._finish_terms()
        self.log("train/seconds", time.perf_counter() - self._began, sync_dist=True)  # validation included

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if dataloader_idx == 0:
            x, y = self._unpack(batch)
            self._scores.update(self(x), y)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else self._unpack(batch)[0])

    def on_validation_epoch_end(self) -> None:
        for name, score in self._scores.take().items():
            self.log(f"val/{name}", score, prog_bar=name != "mae", sync_dist=True)
        self.log("val/sparsity", sparsity(self.network), sync_dist=True)
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking and not self._warned_of_collapse:
            self._warn_of_collapse()

    def on_test_epoch_end(self) -> None:
        for name, score in self._scores.take().items():
            self.log(f"test/{name}", score, sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._check_finite()
        checkpoint[KEY] = {"format": FORMAT, "config": self.config, **self._training_noise()}

    def _training_noise(self) -> dict[str, Any]:
        """The σ and the kind of noise that the network is trained under, if any."""
        noise = next((term.noise for term in self.terms if isinstance(term, Gaussian)), None)
        return {"sigma": noise.sigma, "noise": noise.name} if noise else {}

    def _check_finite(self) -> None:
        """Stop if training has diverged. The weights tell, and not the loss: a gradient scaler skips a NaN step."""
        if self.trainer.strategy.reduce_boolean_decision(broken_weights(self.network) is not None, all=False):
            raise RunError(
                f"the weights stopped being finite in epoch {self.current_epoch}, and no checkpoint holds them; "
                "lower the learning rate, or set --trainer.gradient_clip_val"
            )

    def _start_epoch(self) -> None:
        """Reseed torch, so that each rank draws its own noise, and a resumed run draws what an unbroken one would."""
        entropy = (self._seed, self.global_step, self.global_rank)
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        self._began = time.perf_counter()

    def _set_learning_rate(self, epoch: float) -> float:
        """Apply `decay`, until a callback such as `StochasticWeightAveraging` adds a scheduler of its own."""
        groups = self.trainer.optimizers[0].param_groups
        if not self.trainer.lr_scheduler_configs:
            factor = self.decay(epoch, self._share_done(epoch))
            for group in groups:
                group["lr"] = group["initial_lr"] * factor
        return groups[0]["lr"]

    def _share_done(self, epoch: float) -> float:
        """How much of the run has passed, by whichever of `max_epochs` and `max_steps` comes first."""
        max_epochs = self.trainer.max_epochs or -1  # -1 stands for no limit
        max_steps = self.trainer.max_steps
        by_epochs = epoch / max_epochs if max_epochs > 0 else 0
        by_steps = self.global_step / max_steps if max_steps > 0 else 0
        return max(by_epochs, by_steps)

    def _finish_terms(self) -> None:
        """Let the terms change the network, as pruning does, before it is validated or saved."""
        self._check_finite()
        for term in self.terms:
            term.finish(self.network, lambda tensor: self.trainer.strategy.reduce(tensor, reduce_op="sum"))

    def _unpack(self, batch: Any) -> tuple[Tensor, Tensor]:
        x, y = inputs_and_labels(batch, "loader's")
        x = scaled(x).to(self.dtype)
        if not self._checked_a_batch:
            self._check_batch(x, y)
        return x, y.long() if self.classifies else y

    def _check_batch(self, x: Tensor, y: Tensor) -> None:
        check_range(x, self._domain.limits)
        if self.classifies and (y.shape != (len(x),) or y.is_floating_point()):
            raise InputError(
                f"a batch has {y.dtype} labels of shape {tuple(y.shape)}; give one integer for each image, or for a "
                "regression the objective Regression"
            )
        try:
            # Autocast would keep the weights that it casts here, which have no gradient, for the rest of the step.
            with torch.no_grad(), torch.autocast(x.device.type, enabled=False), eval_mode(self.network):
                logits = self(x[:1])
        except RuntimeError as error:
            raise InputError(
                f"the network does not take images of shape {tuple(x.shape[1:])} ({first_line(error)}); set its shape"
            ) from None
        if not self.trainer.predicting:  # for which rows need no labels
            self._objectives[0].check_labels(y, logits.shape[-1])
        self._checked_a_batch = True

    def _warn_of_collapse(self) -> None:
        if self._scores.collapse:
            favourite, share = self._scores.collapse
            self._warned_of_collapse = True
            rank_zero_warn(
                f"the network has collapsed: after epoch {self.current_epoch} it gives class {favourite} to "
                f"{share:.0%} of the validation images, which is easy to certify and of no use. "
                f"Likely cause: {' or '.join(self._causes_of_collapse())}"
            )

    def _causes_of_collapse(self) -> list[str]:
        causes = []
        if self.global_step < 100:
            causes.append(f"{self.global_step} steps are too few")
        for term in self.terms:
            if isinstance(term, L1 | ReluStability):
                causes.append(f"the weight of {type(term).__name__}, {term.weight:g}, is too high")
            elif _eps_of(term):
                causes.append(f"{type(term).__name__}'s eps rises too fast or too far (lengthen its ramp)")
        return causes or ["the learning rate is too high"]


def _eps_of(term: Term) -> Epsilon | None:
    """The schedule of the term's ℓ∞ radius, if it has one."""
    eps = getattr(term, "eps", None)
    return eps if isinstance(eps, Epsilon) else None
