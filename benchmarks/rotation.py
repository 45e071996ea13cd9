"""The whole `certify` process on CGT's MNIST network for ±30° (Yang et al. 2023), beside their own code.

python -m benchmarks.rotation 'CGT/networks/mnist/cgt_rotate-30^30^0.5.pt' --peer 'CMD {weights} {count}'

The network is in the repository uiuc-arc/CGT. The peer's last line is as their certify.py prints it: the file, the
correct images, the certified ones and its own seconds, parted by commas. Unknown options go to `certify`.
"""

import argparse
import shlex
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.exact_speed import SCRIPT, timed
from benchmarks.reference import print_header, print_row
from certlight.certify.onnx_export import to_onnx
from certlight.certify.results.folder import read_records


class Network(nn.Module):
    def __init__(self, weights: Path) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 4, 2, 1), nn.Conv2d(32, 64, 4, 2, 1)
        self.fc1, self.fc2 = nn.Linear(3136, 200), nn.Linear(200, 10)
        state = torch.load(weights, map_location="cpu")
        self.mean, self.std = (float(state.pop(f"normalize.{name}")) for name in ("mean", "std"))
        self.load_state_dict(state)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv2(self.conv1((x - self.mean) / self.std).relu()).relu()
        return self.fc2(self.fc1(x.flatten(1)).relu())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights", type=Path)
    parser.add_argument("--count", default="1000")
    parser.add_argument("--data_dir", default="data", help="where MNIST lies, or is downloaded to")
    parser.add_argument("--peer")
    args, rest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        (onnx := Path(folder, "cgt.onnx")).write_bytes(to_onnx(Network(args.weights), torch.zeros(1, 1, 28, 28)))
        command = [sys.executable, str(SCRIPT), "certify", str(onnx), "--data", "mnist", "--data_dir", args.data_dir]
        _, seconds = timed(
            [*command, "--rotate", "-30", "30", "--indices", f"0:{args.count}", "--out", f"{folder}/out", *rest]
        )
        counts = Counter(record.verdict for record in read_records(Path(folder, "out/exact.jsonl")))
    print_header("Tool", "Certified", "Broken or misclassified", "Open", "Seconds", "Relative time")
    broken = counts["falsified"] + counts["misclassified"]
    print_row(["certlight", counts["certified"], broken, counts["unknown"], f"{seconds:.1f}", 1])
    if args.peer:
        output, theirs = timed([word.format(**vars(args)) for word in shlex.split(args.peer)])
        correct, certified = map(int, output.splitlines()[-1].split(",")[-3:-1])
        print_row(
            [
                "peer",
                certified,
                int(args.count) - correct,
                correct - certified,
                f"{theirs:.1f}",
                f"{theirs / seconds:.1f}",
            ]
        )


if __name__ == "__main__":
    main()
