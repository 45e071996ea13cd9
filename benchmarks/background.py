"""How long exact certification holds training up, in the foreground and in the background. For Linux.

python -m benchmarks.background --data_dir data

Training is pinned to one core, and every process that it starts to another. Both runs train the same weights, and give
the solvers the same seconds for each epoch.
"""

import argparse
import os
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytorch_lightning as pl
import torch

import certlight
from benchmarks.reference import print_header, print_row
from certlight.certify.results.folder import read_records


class Timed(certlight.ExactCertification):
    """Adds up the seconds that training spends in its hooks."""

    stalled = last_wait = 0.0

    def _timed(self, hook, *args):
        began = time.perf_counter()
        getattr(super(), hook)(*args)
        return time.perf_counter() - began

    def on_validation_batch_end(self, *args):
        self.stalled += self._timed("on_validation_batch_end", *args)

    def on_validation_epoch_end(self, *args):
        self.stalled += self._timed("on_validation_epoch_end", *args)

    def on_train_batch_end(self, *args):
        self.stalled += self._timed("on_train_batch_end", *args)

    def on_train_end(self, *args):
        self.last_wait = self._timed("on_train_end", *args)


class Robust(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = certlight.CNN(shape=[1, 28, 28], classes=10)
        self.terms = certlight.PGD(eps=0.1, steps=2, step_size=1.0), certlight.ReluStability(4e-4, eps=0.1, samples=32)

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch):
        return sum(term(self.network, *batch) for term in self.terms)

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 2e-3)


def keep_children_on(core: int) -> None:
    while True:
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error, OSError):
                for thread in child.threads():
                    os.sched_setaffinity(thread.id, {core})
        time.sleep(0.2)


def measure(background: bool, args: argparse.Namespace) -> list[object]:
    pl.seed_everything(0, verbose=False)
    callback = Timed(eps=0.1, samples=100, budget=args.budget, workers=1, background=background)
    data = certlight.ImageData("mnist", data_dir=args.data_dir, batch_size=128)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    with tempfile.TemporaryDirectory() as root:
        trainer = pl.Trainer(
            accelerator="cpu", max_epochs=args.epochs, callbacks=callback, default_root_dir=root, **quiet
        )
        began = time.perf_counter()
        trainer.fit(Robust(), data)
        training = time.perf_counter() - began - callback.last_wait
        verdicts = [record.verdict for path in Path(root).rglob("exact.jsonl") for record in read_records(path)]
    times = f"{training:.0f}", f"{callback.stalled / training:.1%}", f"{callback.last_wait:.1f}"
    return [
        "background" if background else "foreground",
        *times,
        verdicts.count("certified"),
        verdicts.count("unknown"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data_dir", default="data")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--budget", type=float, default=10)
    args = parser.parse_args()
    first, second, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {first})
    torch.set_num_threads(1)
    threading.Thread(target=keep_children_on, args=(second,), daemon=True).start()
    rows = [measure(background, args) for background in (False, True)]
    print_header("Certifying in the", "Training (s)", "Of that stalled", "Wait at the end (s)", "Certified", "Unknown")
    for row in rows:
        print_row(row)


if __name__ == "__main__":
    main()
