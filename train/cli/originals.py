"""For `check`: whether a folder speaks of given files, and whether its votes come again. This is not the checker."""

from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jsonargparse import Namespace
from torch import Tensor, nn

from certlight.certify import earlier_hashes
from certlight.certify.certifier import FIRST_SAMPLES
from certlight.certify.claim import Claim, Function
from certlight.certify.devices import CPU, best_device
from certlight.certify.errors import InputError
from certlight.certify.evidence import graph_file, model_file
from certlight.certify.graph.modules import device_of, dtype_of, evaluating, provable
from certlight.certify.graph.twins import with_twins
from certlight.certify.identity import fingerprint
from certlight.certify.lowering import compare_at, lower
from certlight.certify.methods import kind_of
from certlight.certify.network import Network
from certlight.certify.onnx_model import load_onnx
from certlight.certify.onnx_queried import QueriedFiles
from certlight.certify.proofs import FailsError, NoEvidenceError
from certlight.certify.proofs.claims import Judge
from certlight.certify.proofs.files import MAX_NETWORK, NO_LABEL, Files, sha256_of
from certlight.certify.proofs.folder import Audit, guarded
from certlight.certify.proofs.network import same_file, same_function
from certlight.certify.regions.ball import Ball
from certlight.certify.regions.rows import moved
from certlight.certify.results.folder import ANSWER
from certlight.certify.samples import pixels
from certlight.certify.search.queries import for_query
from certlight.certify.smoothing.denoised import check_denoiser
from certlight.certify.smoothing.redraw import redraw
from certlight.certify.specs.signatures import LEGEND
from certlight.certify.specs.vnnlib import read_query
from certlight.certify.wrappers import for_samples, read
from certlight.train.checkpoints import Checkpoint, load_model
from certlight.train.cli.data import Source, load_samples
from certlight.train.cli.layouts import layout_for
from certlight.train.cli.tally import Tally


class Originals:
    """The model and the data that the user holds, to compare a folder with."""

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self._model = args.model and Path(args.model).expanduser()
        if self._model and not self._model.is_file():
            raise InputError(f"{args.model} is not a file; give the path of a .ckpt or an .onnx file")
        is_query = (Path(args.folder).expanduser() / ANSWER).exists()
        self._run = None
        if self._model and not is_query:  # a query's file may have several inputs, and is read as the query sees it
            self._run = load_model(self._model, trust=args.trust, network=args.network)
        self._shortfall = 0.0  # of the radii that redrawn votes prove

    def add_to(self, audit: Audit, files: Files) -> list[str]:
        """Notes in `audit` what does not agree, and returns a sentence for each thing that does."""
        args = self._args
        confirmed = []
        checks = (
            (args.model, self._model_faults, f"The folder speaks of the model {args.model}."),
            (args.data, self._data_faults, f"The folder speaks of {args.data}."),
            (args.redraw, self._redrawn_faults, "The votes come again from the seed, and prove the records."),
        )
        for wanted, faults_of, sentence in checks:
            try:
                with guarded(InputError, OSError):
                    faults = list(faults_of(files)) if wanted else []
            except (FailsError, NoEvidenceError) as error:
                faults = [str(error)]
            audit.faults += faults
            if wanted and not faults:
                confirmed.append(sentence)
        if self._shortfall:
            most = f"{self._shortfall * 1.1:.2g}"  # never rounded down
            confirmed.append(f"A few votes turned, so some radii are confirmed only if {most} is taken off them.")
        return confirmed

    def _model_faults(self, files: Files) -> Iterator[str]:
        listed = files.index["model"]
        name = self._args.model
        if files.is_query and "networks" in listed:
            raise InputError(
                f"--model cannot confirm an answer about several files; compare their hashes with those in {ANSWER}"
            )
        _refuse_built_networks(files, "--model")
        if "file_sha256" in listed and listed["file_sha256"] != sha256_of(self._model):
            yield f"{name} is not the file that the folder lists"
            return
        model = self._run.network if self._run else self._queried_model(files)
        for method in ["exact"] if files.is_query else files.index["methods"]:
            path = files.folder / "proofs" / f"{method}.onnx"
            stored = files.read(f"proofs/{path.name}", MAX_NETWORK) if files.has_proofs and path.exists() else None
            if stored and not kind_of(method).smoothed:
                try:
                    if not _lowers_to(model, files, method, stored):
                        yield f"the network of {method} is not what {name} lowers to here"
                except InputError as error:
                    yield f"{name} cannot be read as {method} read it ({error}); certify it again"
            elif stored:
                if model_file(model, _as_inputs(files, [0])) != stored:
                    yield f"the network of {method} is not what {name} exports to here"
            elif listed["sha256"] not in _hashes_of(model):
                yield f"{name} does not have the weights and the code that the folder lists"
            if kind_of(method).smoothed and files.has_proofs:
                yield from _voting_faults(model, files, method)

    def _queried_model(self, files: Files) -> nn.Module:
        if not files.read("query.vnnlib").startswith(LEGEND.encode()):
            return QueriedFiles(self._model).model(None)
        if not self._args.data:
            raise InputError("--model cannot confirm this answer without the query's declarations; give --data too")
        signature = read_query(Path(self._args.data).expanduser()).signature
        named = {network.name: self._model for network in signature.networks} if signature else None
        return QueriedFiles(named or self._model).model(signature)

    def _data_faults(self, files: Files) -> Iterator[str]:
        name = self._args.data
        path = Path(name).expanduser()
        if files.is_query:
            query = read_query(path)
            arithmetic = "float32" if query.signature and query.signature.in_float32 else "real"
            if query.text.encode() != files.read("query.vnnlib") or files.index["arithmetic"] != arithmetic:
                yield f"the query is not {name}"
            return
        _refuse_built_networks(files, "--data")
        listed = files.index["data"]
        if path.is_file() and listed.get("file_sha256", digest := sha256_of(path)) != digest:
            yield f"{name} is not the file that the folder lists"
            return
        methods = files.index["methods"]
        reading = dict(listed.get("reading", {}))
        records = [record for method in methods for record in files.records(method)]
        indices = list(files.samples[0]) if files.has_proofs else sorted({record["index"] for record in records})
        if not any("tolerance" in entry["settings"] for entry in methods.values()):
            reading.pop("regression", None)  # which would hide the labels
        source = Source(name, self._args.data_dir, **reading, as_released=files.index["format"] < 3)
        run = self._run or Checkpoint(nn.Identity())
        hint = "" if self._run else "; if the model bears on how they are read, give --model too"
        try:
            chosen = load_samples(run, source, lambda size: indices if 0 <= min(indices) <= max(indices) < size else [])
        except InputError as error:
            raise InputError(f"{error}{hint}") from None
        labels = dict(zip(indices, chosen.test.y.tolist(), strict=True))
        labelled = all(
            record["label"] is None or labels.get(record["index"]) in (record["label"], NO_LABEL) for record in records
        )
        if not labelled or any(chosen.described[key] != listed[key] for key in ("sha256", "size", "samples")):
            yield f"the samples or their labels are not those of {name}{hint}"
        elif any(listed.get(key) not in (None, chosen.described.get(key)) for key in ("columns", "classes")):
            yield f"the names of the columns or of the classes are not those of {name}"
        elif listed.get("categories") != chosen.described.get("categories"):
            yield f"the categories are not those of {name}"

    def _redrawn_faults(self, files: Files) -> Iterator[str]:
        if not (methods := [name for name in files.index.get("methods", ()) if kind_of(name).smoothed]):
            raise InputError("--redraw is for smoothing and predict, and the folder holds neither")
        for method in methods:
            check_denoiser(files.index["methods"][method]["settings"])
            model = self._run.network if self._run else load_onnx(files.evidence(f"{method}.onnx"))
            if not self._run:
                yield from _voting_faults(model, files, method)
            with Tally(f"{method} again", len(files.records(method)), ()) as tally:
                failed, shortfall = redraw(files, method, model.to(best_device()), tally.add)
            self._shortfall = max(self._shortfall, shortfall)
            if failed:
                yield (
                    f"{method}: other votes came for {len(failed)} samples, such as {failed[0]}, and do not prove "
                    "their records; the noise is the same only on the same kind of device, and 16 bits need --model"
                )


def _refuse_built_networks(files: Files, option: str) -> None:
    """The network of such a folder was built around the model, by a call that the folder cannot repeat."""
    if any(entry["settings"].keys() & {"clauses", "tokens"} for entry in files.index.get("methods", {}).values()):
        raise InputError(f"{option} cannot confirm a folder about a property, two runs or tokens; leave it out")


def _voting_faults(model: nn.Module, files: Files, method: str) -> Iterator[str]:
    """Votes are cast as the settings say, so the claim must name the output and the threshold that those give."""
    entry = files.index["methods"][method]
    if "function" not in entry:
        return
    x = _first_inputs(files)
    with evaluating(model := for_samples(provable(model), x)):
        x = pixels(x, device_of(model), dtype_of(model))
        _, function = read(model, x, Function.of(entry["settings"]), classifies=True, as_it_is=True)
    if entry["function"] != function.recorded():
        yield f"the claim of {method} names another output or threshold than the network votes with"


def _hashes_of(model: nn.Module) -> list[str | None]:
    earlier = earlier_hashes.of_weights(model), earlier_hashes.of_network(model, {}, None)
    return [fingerprint(model), *(hashes.get("sha256") for hashes in earlier)]


def _lowers_to(model: Any, files: Files, method: str, stored: bytes) -> bool:
    """Lowering compares each operation with the model. The whole is compared too, at points of the allowed sets."""
    judge = Judge(files, method)
    entry = {} if files.is_query else files.index["methods"][method]
    settings = judge.settings
    if files.is_query:
        model, example = for_query(model, prod(judge.network.layers[0].shape))
        classifies = False
    else:
        _, x, _, places = files.samples
        order = files.index["data"].get("reading", {}).get("layout")
        arrange = layout_for(model, torch.tensor(x[:1]), order)
        if not np.array_equal(arrange(torch.arange(places.size).view(x[:1].shape))[0], places):
            return False
        example = _first_inputs(files)
        classifies = "against" in settings if "region" in settings else "tolerance" not in settings
    with evaluating(model := provable(model)):
        example = pixels(example, CPU, dtype_of(model))
        model, function = read(model, example, Function.of(settings), classifies=classifies)
        network = Network(model, lower(model, example[:2], torch.float64))
        compare_at(model, network.graph, _allowed_points(files, method, example))
    if entry.get("function", function.recorded()) != function.recorded():
        return False
    # Earlier releases charged other roundings, which the checker has read from the stored network.
    if not files.covers_merging:
        return same_function(graph_file(network), stored)
    graphs = network.graph, with_twins(network.graph)
    return any(same_file(stored, graph_file(network._replace(graph=graph))) for graph in graphs)


def _allowed_points(files: Files, method: str, samples: Tensor) -> Tensor:
    """The samples, and for boxes and balls a corner of each. For a query, corners and centres of its first boxes."""
    if files.is_query:
        cases = read_query(files.path("query.vnnlib")).cases[:8]
        low, high = (torch.tensor(np.stack([case[side] for case in cases])) for side in (0, 1))
        return torch.cat([low, high, (low + high) / 2]).view(-1, *samples.shape[1:])
    region = Claim.of(method, files.index["methods"][method]).region
    if region.own == "Box":
        low, high = (torch.tensor(files.array(f"{method}.{end}")[: len(samples)]) for end in ("lower", "upper"))
    elif region.moves:
        low, high = moved(samples, region.moves, region.range).box
    elif region.norm == "inf" and region.eps and not region.is_ceiling:
        low, high = Ball(samples, max(region.eps), range=region.range, eps_scale=region.eps_scale).box
    else:
        return samples
    upward = torch.rand(low.shape, generator=torch.Generator().manual_seed(0)) < 0.5
    return torch.cat([samples.double(), torch.where(upward, high, low)])


def _first_inputs(files: Files) -> Tensor:
    """Those on which the claim was stated."""
    return _as_inputs(files, list(range(min(FIRST_SAMPLES, len(files.samples[1])))))


def _as_inputs(files: Files, rows: list[int]) -> Tensor:
    _, x, _, layout = files.samples
    return torch.tensor(x[rows].reshape(len(rows), -1)[:, layout]).contiguous()
