"""`export MODEL.ckpt`: the network as ONNX, and chosen samples as VNN-LIB queries."""

import csv
import io
import sys
from pathlib import Path
from typing import Any

from certify.errors import InputError
from train.commands import importing
from train.commands.parsing import Parser, count, number

TIMEOUT = 300  # instances.csv must name one


def _parser() -> Parser:
    parser = Parser(
        prog="certlight export",
        description="Write the network as ONNX. With --samples or --indices, also write a VNN-LIB query for each.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint, a state dict, or an ONNX file that needs queries")
    add("--out", metavar="DIR", help="a folder, or the path of the .onnx file [results/export]")
    add("--samples", type=count, metavar="N", help="queries for a seeded random subset of the test split")
    add("--indices", help="queries for these positions in the test split: 0:500 or 3,17,40:50")
    add("--eps", type=number, help="the queries' ℓ∞ radius in pixel units, such as 0.1 or 2/255 [the run's]")
    add("--seed", type=int, default=0, help="for --samples")
    add("--data", help="digits, mnist, fashion_mnist, cifar10, an .npz file or an image folder [the run's]")
    add("--data_dir", metavar="DIR", help="where a named data set lies")
    add("--network", metavar="CLASS", help="the class path of a state dict's network, or of your own LightningModule")
    add("--trust", action="store_true", help="let the checkpoint import and run code that is not certlight's")
    add("--overwrite", action="store_true", help="replace files of an earlier export that differ")
    return parser


def _tracked_eps(tracked: list[dict[str, Any]]) -> float:
    for settings in (entry["settings"] for entry in tracked if entry["method"] != "lipschitz"):
        if (eps := settings.get("eps")) is not None and str(settings.get("norm", "inf")) == "inf":
            return float(max(eps) if isinstance(eps, list) else eps)
    raise InputError("the model does not say which ℓ∞ radius the queries should have; give --eps 0.1")


def _write(files: dict[Path, bytes], overwrite: bool) -> None:
    changed = {path: data for path, data in files.items() if not path.exists() or path.read_bytes() != data}
    for path in changed:
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists, and differs from this export; give another --out, or --overwrite")
    for path, data in changed.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.partial")
        partial.write_bytes(data)
        partial.replace(path)


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    queries = args.samples is not None or args.indices is not None
    if args.eps is not None and not queries:
        raise InputError("--eps is for the queries; choose their samples with --samples 100 or --indices 0:100")
    if args.eps is not None and args.eps > 1:
        raise InputError(f"--eps {args.eps:g} exceeds the pixels' range of 1; write it like 0.1 or 2/255")
    args.model, args.samples = str(Path(args.model).expanduser()), args.samples if queries else 4
    out = Path(args.out or "results/export").expanduser()
    network = out if out.suffix.lower() == ".onnx" else out / f"{Path(args.model).stem}.onnx"

    with importing():
        from certify.certifier import pixels
        from certify.graph.lowering import replay
        from certify.graph.onnx_export import to_onnx
        from certify.vnnlib import robustness_query
        from train.commands.inputs import CPU, load_inputs

    inputs = load_inputs(args, CPU)
    eps = _tracked_eps(inputs.run.tracked) if queries and args.eps is None else args.eps
    x = pixels(inputs.x, CPU)
    files = {network: to_onnx(inputs.network, x)}
    if queries:
        inputs.check_classes(None)
        classes, listing = replay(inputs.network, x[:1]).numel(), io.StringIO()
        for index, image, label in zip(inputs.indices, x, inputs.y.tolist(), strict=True):
            name = f"vnnlib/sample_{index}_eps_{eps:g}.vnnlib"
            files[network.parent / name] = robustness_query(image, label, eps, classes).encode()
            csv.writer(listing, lineterminator="\n").writerow([network.name, name, TIMEOUT])
        files[network.parent / "instances.csv"] = listing.getvalue().encode()
    _write(files, args.overwrite)
    print(network)
    if queries:
        print(network.parent / "instances.csv")
    if any(entry["method"] in ("smoothing", "predict") for entry in inputs.run.tracked):
        print("note: this is the network itself, and not the smoothed classifier made from it", file=sys.stderr)
