"""`export MODEL.ckpt`: the network as ONNX, and chosen samples as VNN-LIB queries."""

import csv
import io
import sys
from pathlib import Path
from typing import Any

from certlight.certify.errors import InputError
from certlight.certify.methods import kind_of
from certlight.train.cli import importing
from certlight.train.cli.options import add_model_and_data
from certlight.train.cli.parsing import Parser, number

_OTHER_INPUTS = {"range", "eps_scale", "tolerance"}
TIMEOUT = 300  # instances.csv must name one


def _parser() -> Parser:
    parser = Parser(
        prog="certlight export",
        description="Write the network as ONNX. With --samples or --indices, also write a VNN-LIB query for each.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint, a state dict, or an ONNX file that needs queries")
    add("--out", metavar="DIR", help="a folder, or the path of the .onnx file [results/export]")
    add("--eps", type=number, help="the queries' ℓ∞ radius in pixel units, such as 0.1 or 2/255 [the run's]")
    add("--seed", type=int, default=0, help="for --samples")
    add("--overwrite", action="store_true", help="replace files of an earlier export that differ")
    add_model_and_data(parser)
    return parser


def _tracked_eps(tracked: list[dict[str, Any]]) -> float:
    for settings in (entry["settings"] for entry in tracked if kind_of(entry["method"]).staged):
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
        from certlight.certify.devices import CPU
        from certlight.certify.graph.modules import first_run
        from certlight.certify.onnx_export import to_onnx
        from certlight.certify.samples import pixels
        from certlight.certify.specs.label import check_labels
        from certlight.certify.specs.vnnlib import robustness_query
        from certlight.train.cli.inputs import load_inputs

    inputs = load_inputs(args, {})
    eps = _tracked_eps(inputs.run.tracked) if queries and args.eps is None else args.eps
    x = pixels(inputs.x.load(), CPU)
    files = {network: to_onnx(inputs.network, x)}
    if queries:
        if inputs.y is None or inputs.defaults or any(_OTHER_INPUTS & e["settings"].keys() for e in inputs.run.tracked):
            raise InputError("queries are written only for labelled images in [0, 1], with no mean, std or eps_scale")
        classes, listing = first_run(inputs.network, x[:1]).numel(), io.StringIO()
        check_labels(inputs.y, classes)
        for index, image, label in zip(inputs.indices, x, inputs.y.tolist(), strict=True):
            name = f"vnnlib/sample_{index}_eps_{eps:g}.vnnlib"
            files[network.parent / name] = robustness_query(image, label, eps, classes).encode()
            csv.writer(listing, lineterminator="\n").writerow([network.name, name, TIMEOUT])
        files[network.parent / "instances.csv"] = listing.getvalue().encode()
    _write(files, args.overwrite)
    print(network)
    if queries:
        print(network.parent / "instances.csv")
    if any(kind_of(entry["method"]).smoothed for entry in inputs.run.tracked):
        print("note: this is the network itself, and not the smoothed classifier made from it", file=sys.stderr)
    if inputs.defaults.keys() & {"mean", "std"}:
        print("note: the run normalised its inputs outside the network, so this file expects them so", file=sys.stderr)
