"""What L1, ReLU stability and pruning each do for the exact verification of Xiao et al.'s small CNN.

python -m benchmarks.ablation --data_dir data

Trained networks stay in --out, so a second run only certifies.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
import yaml

from certlight import Verifier
from certlight.train.checkpoints import load_checkpoint
from certlight.train.cli.main import main as command
from certlight.train.cli.parsing import choose_samples
from certlight.train.held_out import load_test_data
from certlight.train.regularizers import weighted_layers

PARTS = {"PGD": 0, "+ L1": 1, "+ stability": 2, "+ pruning": 4}  # how many of the regularizers each has


def recipe(parts: int, epochs: int) -> dict[str, Any]:
    def entry(name: str, **arguments: Any) -> dict[str, Any]:
        return {"class_path": name, "init_args": arguments}

    regularizers = [
        entry("certlight.L1", weight=2e-5),
        entry("certlight.ReluStability", weight=4e-4, eps=0.1, ramp=[0, 1], samples=32),
        entry("certlight.WeightPruning", threshold=1e-3),
        entry("certlight.ReluPruning", epoch=epochs - 2, share=0.98),
    ]
    model = {
        "network": entry("certlight.CNN"),
        "objective": entry("certlight.PGD", eps=0.1, ramp=[0, 1], steps=2, step_size=1.0),
        "regularizers": regularizers[:parts],
        "optimizer": entry("torch.optim.Adam", lr=2e-3),
    }
    return {"data": {"source": "mnist", "batch_size": 128}, "model": model, "trainer": {"max_epochs": epochs}}


def train(parts: int, args: argparse.Namespace) -> Path:
    root = args.out / f"parts_{parts}_epochs_{args.epochs}"
    if not (path := root / "network.ckpt").exists():
        shutil.rmtree(root / "ablation", ignore_errors=True)  # a run that was cut off
        root.mkdir(parents=True, exist_ok=True)
        (config := root / "ablation.yaml").write_text(yaml.safe_dump(recipe(parts, args.epochs)))
        command(["fit", f"--config={config}", f"--trainer.default_root_dir={root}", f"--data.data_dir={args.data_dir}"])
        shutil.copy(root / "ablation/version_0/checkpoints/last.ckpt", path)
    return path


def measure(path: Path, args: argparse.Namespace) -> dict[str, float]:
    checkpoint = load_checkpoint(path)
    network, (x, y, *_) = checkpoint.network, load_test_data(checkpoint, data_dir=args.data_dir)
    with torch.no_grad():
        clean = (torch.cat([network(batch / 255) for batch in x.split(500)]).argmax(1) == y).float().mean().item()
    rows = choose_samples(len(x), args.samples, None, seed=0)
    with Verifier(0.1, search="milp", timeout=args.timeout) as verifier:
        records = verifier(network, x[rows], y[rows])
    solved = [record for record in records if record.decided_by == "milp" or record.verdict == "unknown"]
    return {
        "Clean accuracy (%)": 100 * clean,
        "Unstable ReLUs": np.mean([record.unstable_relus for record in records if record.unstable_relus is not None]),
        "Non-zero weights": sum(int(layer.weight.count_nonzero()) for layer in weighted_layers(network)),
        "Reach the MILP (%)": 100 * len(solved) / len(records),
        "MILP time (s)": sum(record.seconds for record in solved),
        "Unknown (%)": 100 * np.mean([record.verdict == "unknown" for record in records]),
        "Certified (%)": 100 * np.mean([record.verdict == "certified" for record in records]),
    }


def plot(table: dict[str, dict[str, float]], title: str, path: Path) -> None:
    columns = [column for column in table["PGD"] if not column.startswith("Reach")]
    figure, axes = plt.subplots(2, 3, figsize=(9, 4.2), sharey=True, layout="constrained")
    for axis, column in zip(axes.flat, columns, strict=True):
        values = [row[column] for row in table.values()]
        axis.bar_label(axis.barh(list(table), values, color="#3b6ea5"), [shown(value) for value in values], padding=3)
        axis.set(title=column, xticks=[], xlim=(0, 1.3 * max(*values, 1)))
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    axes[0, 0].invert_yaxis()
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=100)


def shown(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--samples", type=int, default=100, help="0 only trains")
    parser.add_argument("--timeout", type=float, default=2)
    parser.add_argument("--data_dir", default="data")
    parser.add_argument("--out", type=Path, default=Path("results/ablation"))
    args = parser.parse_args()
    paths = {name: train(parts, args) for name, parts in PARTS.items()}
    if not args.samples:
        return
    table = {name: measure(path, args) for name, path in paths.items()}
    print("| |", " | ".join(table["PGD"]), "|\n" + "|---" * (1 + len(table["PGD"])) + "|")
    for name, row in table.items():
        print(f"| {name} |", " | ".join(map(shown, row.values())), "|")
    title = (
        f"The small CNN after {args.epochs} epochs: ℓ∞ 0.1, {args.samples} MNIST test images, {args.timeout:g} s each"
    )
    plot(table, title, args.out / "ablation.png")


if __name__ == "__main__":
    main()
