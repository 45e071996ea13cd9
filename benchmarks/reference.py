"""Where the benchmarks find reference data, and how they print. docs/exact.md names the data's sources."""

import argparse
import csv
import os
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from certlight import load_onnx
from certlight.certify.onnx_model import OnnxModel

NETWORKS = {
    "WK17a": "mipverify/WK17a.onnx",
    "RSL18a": "mipverify/RSL18a.onnx",
    "256x2": "vnncomp2021/mnistfc/mnist-net_256x2.onnx",
    "256x4": "vnncomp2021/mnistfc/mnist-net_256x4.onnx",
}


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    data = os.environ.get("CERTLIGHT_DATA")
    parser.add_argument("--data", type=Path, default=data, required=not data, help="holds mipverify/ and vnncomp2021/")
    parser.add_argument("--data_dir", default="data", help="where MNIST lies, or is downloaded to")
    return parser


def network_and_mnist(name: str, args: argparse.Namespace) -> tuple[OnnxModel, Tensor, Tensor]:
    from torchvision.datasets import MNIST

    network, test = load_onnx(args.data / NETWORKS[name]), MNIST(args.data_dir, train=False, download=True)
    return network, network.fit_images(test.data[:, None]), test.targets


def mipverify_rows(data: Path) -> list[dict[str, str]]:
    return list(csv.DictReader((data / "mipverify/WK17a_eps0.1.csv").read_text().splitlines()))


def print_header(*columns: str) -> None:
    print_row(columns)
    print("|---" * len(columns) + "|")


def print_row(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
