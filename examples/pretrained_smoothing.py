"""Randomized smoothing of a pretrained ImageNet classifier from timm, on one photograph.

The network never saw noise in training, so only a small σ leaves it of use. `--random_weights` needs no download.
"""

import argparse

import timm
from matplotlib import cbook
from PIL import Image
from torchvision.transforms.v2 import functional

import certlight

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", default=cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    parser.add_argument("--n", type=int, default=300, help="noisy copies")
    parser.add_argument("--random_weights", action="store_true")
    args = parser.parse_args()

    model = timm.create_model("resnet18.a1_in1k", pretrained=not args.random_weights)
    expected = model.pretrained_cfg
    photograph = functional.to_image(Image.open(args.image).convert("RGB"))
    x = functional.center_crop(functional.resize(photograph, [235]), [224])[None]

    smoothing = certlight.Smoothing(0.05, n0=10, n=args.n, mean=expected["mean"], std=expected["std"])
    (record,) = smoothing(model, x)  # with no label, the smoothed classifier's own answer is certified
    print(f"{record.verdict}: class {record.prediction} within an ℓ2 distance of {record.radius}")
