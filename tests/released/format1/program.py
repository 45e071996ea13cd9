"""A program that uses the first release's names. It prints what it finds, as JSON."""

import json

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F

import certify
from callbacks import ExactCertification, LipschitzCertification, SmoothingCertification
from certify import InputError, Lipschitz, Predict, Record, SmoothedClassifier, Smoothing, Verifier, load_onnx
from certify.errors import UnsupportedError
from datamodules import ImageData
from train.checkpoints import load_checkpoint
from train.lipschitz import LipschitzNet, Margin
from train.main import main
from train.module import Classifier
from train.networks import CNN, MLP
from train.objectives import IBP, PGD, Objective
from train.regularizers import L1, ReluStability
from train.schedules import Cosine

CHECKPOINT = "runs/recipe/version_0/checkpoints/last.ckpt"


class Plain(Objective):
    def loss(self, step):
        return F.cross_entropy(step.forward(step.x), step.y)


network, data = load_checkpoint(CHECKPOINT).network, np.load("data.npz")
x, y = torch.tensor(data["x_test"])[:, None], torch.tensor(data["y_test"]).long()
main(["export", CHECKPOINT, "--data", "data.npz", "--out", "net.onnx"])
with Verifier(0.18, method="exact", norm="inf", search="milp", solver="cbc", timeout=30, workers=1, seed=0) as verifier:
    found = {"torch": verifier(network, x, y), "onnx": list(verifier.stream(load_onnx("net.onnx"), x, y, range(12)))}
found["lighting"] = Verifier(brightness=(-0.4, 0.4), contrast=(0.5, 1.5), workers=1)(network, x, y)
found["lipschitz"] = Lipschitz(eps=0.2)(network, x, y)
found["smoothing"] = Smoothing(0.25, n0=50, n=200, alpha=0.001, two_sided=False, precision="32")(network, x, y)
found["predict"] = Predict(sigma=0.25, n=100)(network, x, y)
assert all(isinstance(record, Record) for records in found.values() for record in records)
assert issubclass(UnsupportedError, InputError) and certify.Verifier is Verifier and CNN and LipschitzNet and Margin
result = {name: [r.verdict for r in sorted(records, key=lambda r: r.index)] for name, records in found.items()}
result["classes"] = SmoothedClassifier(network, 0.25, seed=0).predict(x, n=100)
result["constant"] = round(Lipschitz.constant(network, x), 3)

terms = [PGD(0.05), IBP(0.05, weight=0.1), L1(1e-4), ReluStability(1e-4, 0.1)]
callbacks = [
    ExactCertification(0.1, samples=4, budget=5, search=None, solver=None, timeout=None, workers=1),
    SmoothingCertification(0.25, radii=[0.25], samples=4, n=200, sequential=False, predict_n=50),
    LipschitzCertification(0.2, samples=4, every_n_epochs=1),
]
trainer = pl.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_progress_bar=False, callbacks=callbacks)
trainer.fit(Classifier(MLP([8], shape=[1, 4, 4], classes=3), Plain(), terms, decay=Cosine()), ImageData("data.npz"))
result["metrics"] = sorted(trainer.callback_metrics)
print(json.dumps(result))
