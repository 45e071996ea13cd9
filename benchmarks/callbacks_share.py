"""The share of a recipe's wall time that its certification callbacks take.

python -m benchmarks.callbacks_share runs/mnist_stable/version_0     the whole of a finished run
python -m benchmarks.callbacks_share mnist_stable --data_dir data    its first epochs, run now
"""

import argparse
import csv
import tempfile
from pathlib import Path

from certlight.train.cli.main import main as certlight


def report(run: Path) -> None:
    rows = list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))

    def by_epoch(*names: str) -> list[float]:
        seconds = [0.0] * (int(rows[-1]["epoch"]) + 1)
        for row in rows:
            seconds[int(row["epoch"])] += sum(float(row[name] or 0) for name in names)
        return seconds

    timers = [name for name in rows[0] if name.startswith("val/") and name.endswith("/seconds")]
    epochs, callbacks = by_epoch("train/seconds"), by_epoch(*timers)
    print("by epoch:", *(f"{part / whole:.0%}" for part, whole in zip(callbacks, epochs, strict=True) if whole))
    print(f"{len(epochs)} epochs, {sum(epochs):.0f} s, of which callbacks {sum(callbacks) / sum(epochs):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="a run's folder, or a recipe")
    parser.add_argument("--epochs", default="2")
    parser.add_argument("--data_dir", default="data")
    args = parser.parse_args()
    if Path(args.run).is_dir():
        return report(Path(args.run))
    with tempfile.TemporaryDirectory() as root:
        options = ["--trainer.max_epochs", args.epochs, "--trainer.default_root_dir", root]
        certlight(["fit", "--config", args.run, "--data.data_dir", args.data_dir, *options])
        return report(next(Path(root).glob("*/version_0")))


if __name__ == "__main__":
    main()
