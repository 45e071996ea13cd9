"""What a recipe's exact callback takes, and leaves unknown, over the weights of all its epochs.

python -m benchmarks.tracking mnist_stable weights --data_dir data

The first call trains the recipe, and keeps each epoch's weights in the folder. Later calls only replay them, so two
versions of certlight meet the same networks. For another version, run this file with its checkout in PYTHONPATH.
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
import yaml
from torch import Tensor

import certlight
from certlight.train.cli.main import main as command

CONFIGS = Path(__file__).parents[1] / "configs"


def train(recipe: str, weights: Path, data_dir: str) -> None:
    keeper = {
        "class_path": "pytorch_lightning.callbacks.ModelCheckpoint",
        "init_args": {"dirpath": str(weights), "save_top_k": -1, "filename": "{epoch:02d}"},
    }
    with tempfile.TemporaryDirectory() as root:
        options = ["--trainer.default_root_dir", root, "--trainer.callbacks", json.dumps([keeper])]
        command(["fit", "--config", recipe, "--data.data_dir", data_dir, *options])


class Replay(pl.LightningModule):
    """In place of training, it loads the next epoch's weights. It prints each epoch's result."""

    def __init__(self, files: list[Path], network: dict[str, Any]) -> None:
        super().__init__()
        self.files = files
        self.network = certlight.CNN(**network)
        self.seconds = 0.0
        self.unknown = 0

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def training_step(self, batch: Any) -> None:
        weights = torch.load(self.files[self.current_epoch])["state_dict"]
        self.load_state_dict({name: weights[name] for name in self.state_dict()})

    def validation_step(self, batch: Any) -> None:
        pass

    def configure_optimizers(self) -> None:
        return None

    def on_train_epoch_end(self) -> None:
        lines = Path(self.trainer.log_dir, f"certificates/epoch_{self.current_epoch:03d}/exact.jsonl").read_text()
        records = [json.loads(line) for line in lines.splitlines()]
        verdicts = Counter(record["verdict"] for record in records)
        stages = Counter(record["decided_by"] for record in records if record.get("decided_by"))
        seconds = float(self.trainer.callback_metrics["val/exact/seconds"])
        self.seconds += seconds
        self.unknown += verdicts["unknown"]
        counts = ", ".join(f"{verdicts[name]} {name}" for name in ("certified", "falsified", "unknown"))
        print(f"epoch {self.current_epoch}: {seconds:.2f} s, {counts}; by {dict(stages.most_common())}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", help="one whose network is certlight.CNN")
    parser.add_argument("weights", type=Path, help="a folder")
    parser.add_argument("--data_dir", default="data")
    parser.add_argument("--callback", type=yaml.safe_load, default={}, help="other arguments, as in '{budget: 10}'")
    args = parser.parse_args()
    if not any(args.weights.glob("epoch=*.ckpt")):
        train(args.recipe, args.weights, args.data_dir)

    recipe = yaml.safe_load((CONFIGS / f"{args.recipe}.yaml").read_text())
    (exact,) = (each for each in recipe["trainer"]["callbacks"] if each["class_path"].endswith("ExactCertification"))
    data = certlight.ImageData(**recipe["data"], data_dir=args.data_dir)
    data.prepare_data()
    network = data.network_arguments() | recipe["model"]["network"].get("init_args", {})
    replay = Replay(sorted(args.weights.glob("epoch=*.ckpt")), network)
    with tempfile.TemporaryDirectory() as root:
        trainer = pl.Trainer(
            accelerator="cpu",
            default_root_dir=root,
            max_epochs=len(replay.files),
            limit_train_batches=1,
            limit_val_batches=1,
            callbacks=[certlight.ExactCertification(**exact["init_args"] | args.callback)],
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(replay, data)
    print(f"{len(replay.files)} epochs: {replay.seconds:.1f} s, {replay.unknown} unknown")


if __name__ == "__main__":
    main()
