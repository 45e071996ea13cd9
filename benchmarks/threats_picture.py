"""Draws docs/images/threats.png: an ℓ∞-certified model under a rotation and a patch, beside those trained for them.

python -m benchmarks.threats_picture ROTATION.ckpt PATCH.ckpt

The first model is Wong and Kolter's CNN. For each threat the picture has the first test images at which that model is
certified at ℓ∞ 0.1 and broken by the threat, and the table counts all three models' verdicts.
"""

from collections import Counter
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import certlight
from benchmarks.reference import network_and_mnist, parser, print_header, print_row

THREATS = {"ℓ∞ 0.1": {"eps": 0.1}, "rotation ±30°": {"rotate": (-30, 30)}, "patch 2 × 2": {"patch": 2}}
SHOWN = 3


def main() -> None:
    options = parser(__doc__)
    options.add_argument("checkpoints", nargs=2, type=Path)
    options.add_argument("--count", type=int, default=20)
    options.add_argument("--out", type=Path, default=Path("docs/images/threats.png"))
    args = options.parse_args()
    ball_model, x, y = network_and_mnist("WK17a", args)
    x, y, records = x[: args.count], y[: args.count], {}
    for threat, settings in THREATS.items():
        with certlight.Verifier(**settings) as verifier:
            records[threat] = verifier(ball_model, x, y)

    print_header("Threat", "ℓ∞ model", "Model trained for it")
    figure, rows = plt.subplots(2, 2 * SHOWN, figsize=(11, 5.6), layout="constrained")
    for panels, threat, checkpoint in zip(rows, list(THREATS)[1:], args.checkpoints, strict=True):
        trained = certlight.load(checkpoint)
        with certlight.Verifier(**THREATS[threat]) as verifier:
            own = verifier(trained, x, y)
        print_row([threat, *(dict(Counter(record.verdict for record in each)) for each in (records[threat], own))])
        broken = [
            r for r in records[threat] if r.verdict == "falsified" and records["ℓ∞ 0.1"][r.index].verdict == "certified"
        ]
        for (before, after), record in zip(panels.reshape(-1, 2), broken, strict=False):
            says = int(trained(torch.from_numpy(record.counterexample)[None]).argmax())
            made_by = ", ".join(f"{name} {value:.3g}" for name, value in record.counterexample_parameters.items())
            before.imshow(x[record.index, 0], cmap="gray")
            before.set_title(f"test image {record.index}: a {record.label}", size=9)
            before.set_xlabel("ℓ∞ model:\ncertified at 0.1", size=9)
            after.imshow(record.counterexample[0], cmap="gray", vmin=0, vmax=1)
            after.set_title(made_by, size=9)
            after.set_xlabel(
                f"ℓ∞ model: {record.counterexample_class}\ntrained model: {says}\n({own[record.index].verdict})", size=9
            )
        panels[0].set_ylabel(threat)
    plt.setp(rows, xticks=[], yticks=[])
    figure.savefig(args.out, dpi=90)


if __name__ == "__main__":
    main()
