"""Tunes IBP training for certified accuracy with Optuna, and stops the trials that fall behind. Needs `optuna`."""

import argparse
from functools import partial

import optuna
import pytorch_lightning as pl
import torch

import certlight

METRIC, EPS = "val/exact/certified_acc", 0.1


class Pruning(pl.Callback):
    def __init__(self, trial):
        self.trial = trial

    def on_train_epoch_end(self, trainer, module):
        self.trial.report(trainer.callback_metrics[METRIC].item(), trainer.current_epoch)
        if self.trial.should_prune():
            raise optuna.TrialPruned


def certified_accuracy(trial, data, epochs):
    torch.manual_seed(0)
    model = certlight.Classifier(
        certlight.MLP(hidden=[trial.suggest_categorical("width", [64, 128, 256])]),
        certlight.IBP(eps=trial.suggest_float("training_eps", EPS, 2 * EPS), ramp=[0, epochs / 3]),
        optimizer=partial(torch.optim.Adam, lr=trial.suggest_float("lr", 1e-3, 2e-2, log=True)),
    )
    # It certifies validation images, so the test images stay unseen.
    tracking = certlight.ExactCertification(eps=EPS, samples=500, method="crown", attack=False)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = pl.Trainer(max_epochs=epochs, devices=1, callbacks=[tracking, Pruning(trial)], **quiet)
    trainer.fit(model, data)
    return trainer.callback_metrics[METRIC].item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--epochs", type=int, default=6)
    args = parser.parse_args()

    pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=args.epochs // 3)
    study = optuna.create_study(direction="maximize", pruner=pruner, sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(partial(certified_accuracy, data=certlight.ImageData("digits"), epochs=args.epochs), args.trials)
    pruned = len(study.get_trials(states=[optuna.trial.TrialState.PRUNED]))
    print(f"certified: {study.best_value:.1%} with {study.best_params}; {pruned} of {args.trials} trials were pruned")
