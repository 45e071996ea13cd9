"""Denoised smoothing of a CIFAR-10 classifier that never saw noise, at ℓ2 0.25.

The classifier is a linear layer on DINOv2's features, fitted to clean training images, plus a share of the logits of a
second classifier if one is given. Records are appended to `--out`, and a second run takes up where the first stopped.
"""

import argparse
import json
from pathlib import Path
from time import process_time

import numpy as np
import timm
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

import certlight
from certlight.certify.results.intervals import confidence_interval, smoothed_intervals

SIGMA = RADIUS = 0.25
SIDE = 196
SECOND_SHARE = 0.1
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


class Probe(nn.Module):
    """It takes normalised images."""

    def __init__(self, second: nn.Module | None) -> None:
        super().__init__()
        self.backbone = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=SIDE)
        self.head = nn.Linear(self.backbone.num_features, 10)
        self.second = second
        self.eval().requires_grad_(False)

    def features(self, x: Tensor) -> Tensor:
        return self.backbone(F.interpolate(x, SIDE, mode="bicubic"))

    def forward(self, x: Tensor) -> Tensor:
        logits = self.head(self.features(x))
        return logits if self.second is None else logits + SECOND_SHARE * self.second(x)

    def fit(self, images: Tensor, labels: Tensor) -> None:
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in IMAGENET.values())
        features = torch.cat([self.features((part / 255 - mean) / std) for part in images.split(8)])
        fitted = LogisticRegression(C=0.001, max_iter=500).fit(features, labels)
        self.head.weight.copy_(torch.tensor(fitted.coef_))
        self.head.bias.copy_(torch.tensor(fitted.intercept_))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="CIFAR-10 in an .npz: x_train, y_train, x_test, y_test; uint8, NHWC")
    parser.add_argument("--second", type=Path, help="the weights of a classifier with ImageNet's normalisation")
    parser.add_argument("--network", help="its class or function, as for certify")
    parser.add_argument("--images", type=int, default=100, help="the first so many test images")
    parser.add_argument("--n", type=int, default=600, help="the most draws for an image")
    parser.add_argument("--out", type=Path, default=Path("results/denoised.jsonl"))
    args = parser.parse_args()
    with np.load(args.data) as file:
        x_train, x = (torch.tensor(file[name]).permute(0, 3, 1, 2) for name in ("x_train", "x_test"))
        y_train, y = (torch.tensor(file[name]) for name in ("y_train", "y_test"))

    classifier = Probe(certlight.load(args.second, network=args.network) if args.second else None)
    classifier.fit(x_train[:1000], y_train[:1000])
    smoothing = certlight.Smoothing(
        SIGMA, n0=8, n=args.n, radius=RADIUS, shared_noise=False, denoiser="google/ddpm-cifar10-32", **IMAGENET
    )
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("a+", buffering=1) as out:
        out.seek(0)
        todo = sorted(set(range(args.images)) - {json.loads(line)["index"] for line in out})
        began = process_time()
        for record in smoothing.stream(classifier, x[todo], y[todo], todo):
            print(json.dumps(record.to_row() | {"seconds": process_time() - began}), file=out)
            began = process_time()
        out.seek(0)
        records = [certlight.Record.from_row(json.loads(line)) for line in out]

    certified = sum(record.certified_at(RADIUS) for record in records)
    print(f"certified: {certified} of {len(records)}")
    print("95% interval for this test: {:.1%} to {:.1%}".format(*confidence_interval(certified, len(records))))
    print("for endless draws: {:.1%} to {:.1%}".format(*smoothed_intervals(smoothing.settings(), records, [RADIUS])[0]))
    print(f"draws for an image: {np.mean([record.draws for record in records]):.0f}")
    print(f"processor seconds for an image: {np.mean([record.seconds for record in records]):.1f}")


if __name__ == "__main__":
    main()
