"""ONNX files as modules. ONNX Runtime is the judge of what a file means."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from certlight.certify import onnx_outputs, onnx_words
from certlight.certify.errors import InputError, LimitError, UnsupportedError, first_line
from certlight.certify.graph import onnx_columns, onnx_reader, onnx_sizes
from certlight.certify.graph.builder import sample_shape
from certlight.certify.graph.modules import GraphModule, Opaque, device_of
from certlight.certify.graph.onnx_runtime import start_session
from certlight.certify.graph.tracer import trace
from certlight.certify.limits import check_sample, read_at_most
from certlight.certify.lowering import lower
from certlight.certify.outputs import LOGITS, DeclaresOutputs, Output
from certlight.certify.samples import sha256
from certlight.certify.wrappers import declare_input_type

_DTYPES: dict[int, torch.dtype] = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.DOUBLE: torch.float64,
    onnx.TensorProto.FLOAT16: torch.float16,
}


def inputs_of(proto: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Old files list their weights among the inputs."""
    constants = {tensor.name for tensor in proto.graph.initializer}
    return [value for value in proto.graph.input if value.name not in constants]


class OnnxFile:
    """Runs a file on any number of samples, whatever batch it was written for.

    Attributes:
        batch: How many samples it takes at a time; 0 for any number.
        size: The shape in which it takes one sample, with 0 for a side that is free.
    """

    def __init__(self, proto: onnx.ModelProto, name: str, batched: bool = True) -> None:
        inputs = inputs_of(proto)
        if len(inputs) != 1:
            names = ", ".join(value.name for value in inputs)
            raise UnsupportedError(f"it has {len(inputs)} inputs ({names}); export it with one tensor as its input")
        self.proto, self.name, self.input, kind = proto, name, inputs[0].name, inputs[0].type.tensor_type
        size = [max(dim.dim_value, 0) for dim in kind.shape.dim]  # some exporters write −1 for a free side
        if kind.elem_type not in _DTYPES or not size:
            raise UnsupportedError("its input must be floats of a known rank; export it from before any cast to floats")
        self.dtype, self.batch = _DTYPES[kind.elem_type], size[0] if batched and len(size) > 1 else 1
        self.size = [1, *size[1:]] if batched and len(size) > 1 else [size[0] or 1, *size[1:]]
        self._batched = batched
        check_sample("its input", [side or 1 for side in self.size])

    @property
    def output_names(self) -> list[str]:
        return [output.name for output in self.proto.graph.output]

    def changed_to(self, proto: onnx.ModelProto) -> OnnxFile:
        """Another file with the same input."""
        return OnnxFile(proto, self.name, self._batched)

    def on_zeros(self) -> list[Any]:
        return self.outputs(torch.zeros(1, *(side or 32 for side in sample_shape(tuple(self.size)))))

    @cached_property
    def declared_outputs(self) -> list[Output]:
        """A run tells their shapes and types, and nothing else."""
        batch = self.batch or 1

        def shapes(values: list[str]) -> list[tuple[int, ...]]:
            return [array.shape for array in self.changed_to(onnx_outputs.ending_at(self.proto, *values)).on_zeros()]

        outputs = []
        for name, array in zip(self.output_names, map(_as_array, self.on_zeros()), strict=True):
            shape = array.shape if batch == 1 else (1, *array.shape[1:])
            outputs.append(onnx_outputs.declared(self.proto, name, shape, array.dtype.kind != "f", batch, shapes))
        scores = onnx_outputs.scores_beside_label(self.proto)
        two = [output for output in outputs if output.key == scores and output.shape == (1, 2)]
        return outputs + [onnx_outputs.of_second_class(self.proto, output) for output in two]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "session"}

    @cached_property
    def session(self) -> Any:
        """As users start it. Some of its rewrites compute another function, which the comparisons must see."""
        return start_session(self.proto.SerializeToString(), as_written=False)

    def outputs(self, x: Tensor) -> list[Any]:
        """All of them, for as many samples as it takes at a time, or fewer."""
        sides = [side or x.shape[i] for i, side in enumerate(self.size)] if 0 in self.size else self.size
        x = x.to("cpu", self.dtype).reshape(-1, *sides[1:])
        filler = x.new_full((max(0, self.batch - len(x)), *sides[1:]), 0.7)  # zeros could hide that rows are mixed
        return self.session.run(None, {self.input: torch.cat([x, filler]).numpy()})

    def __call__(self, x: Tensor) -> Tensor:
        """The first output, with one row a sample."""
        rows = []
        for part in x.split(self.batch or len(x)):
            output = torch.from_numpy(_as_array(self.outputs(part)[0]))
            rows.append(output.reshape(self.batch or len(part), -1)[: len(part)])
        return torch.cat(rows).to(x.device)

    def singly(self, x: Tensor) -> Tensor:
        """The same with each sample in a run of its own, so that none can bear on another."""
        if self.batch > 1 or 0 in self.size:
            return torch.cat([self(sample) for sample in x.split(1)])
        samples = x.detach().to("cpu", self.dtype).reshape(len(x), *self.size).contiguous().numpy()
        rows = [_as_array(self.session.run(None, {self.input: sample})[0]).ravel() for sample in samples]
        return torch.from_numpy(np.stack(rows)).to(x.device)


def _as_array(output: Any) -> np.ndarray:
    """ZipMap gives a dict for each sample."""
    is_zipped = isinstance(output, list) and all(isinstance(row, dict) for row in output)
    return np.array([list(row.values()) for row in output], dtype=np.float32) if is_zipped else np.asarray(output)


class _Loaded(nn.Module, DeclaresOutputs):
    """A network from a file, which takes batches of any size of inputs shaped `input_shape`.

    Attributes:
        file: What it runs.
        whole: The file with all of its outputs, of which `file` may hold only one.
    """

    file: OnnxFile
    whole: OnnxFile

    def _hold(self, file: OnnxFile) -> None:
        self.file = self.whole = file
        self._parts: dict[tuple[str | int, bool], OnnxModel | OpaqueOnnxModel] = {}
        declare_input_type(self, file.dtype)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return sample_shape(tuple(self.file.size))

    @cached_property
    def class_names(self) -> list[str] | None:
        return onnx_outputs.class_names(self.whole.proto)

    @cached_property
    def column_names(self) -> list[str] | None:
        """Those of a file that has an input for each column of a table, in the order in which this takes them."""
        return onnx_columns.column_names(self.whole.proto)

    @cached_property
    def category_names(self) -> dict[str, list[str]] | None:
        """For each of those columns that holds words, the list in which this takes a word's place."""
        return onnx_words.category_names(self.whole.proto) if self.column_names else None

    def as_a_query_sees_it(self, inputs: int) -> OnnxModel | OpaqueOnnxModel:
        """With all outputs, in the file's order. A fixed batch is one sample if it has so many `inputs`."""
        proto, name, batch = self.whole.proto, self.whole.name, self.whole.batch
        is_one_sample = batch > 1 and inputs == batch * prod(self.input_shape)
        if len(proto.graph.output) == 1 and not is_one_sample:
            return self  # type: ignore[return-value]
        if len(proto.graph.output) > 1:
            proto = onnx_outputs.with_outputs_joined(proto)
        return _module(OnnxFile(proto, name, batched=not is_one_sample)).to(device_of(self))

    def content(self) -> bytes:
        return self.whole.proto.SerializeToString()

    def declared_outputs(self) -> list[Output]:
        return self.whole.declared_outputs

    def part(self, output: Output, before_steps: bool) -> nn.Module:
        if not before_steps and [output.key] == self.file.output_names and not output.is_whole:
            return self
        if (output.key, before_steps) not in self._parts:
            self._parts[output.key, before_steps] = self._cut(output, before_steps)
        return self._parts[output.key, before_steps].to(device_of(self))

    def _cut(self, output: Output, before_steps: bool) -> OnnxModel | OpaqueOnnxModel:
        if before_steps:
            return _module(self.whole.changed_to(onnx_outputs.ending_at_source(self.whole.proto, output)))
        file = self.whole.changed_to(onnx_outputs.ending_at_output(self.whole.proto, output))
        return _OnnxClasses(file, self.class_names) if output.is_whole else _module(file)

    def fit_images(self, x: Tensor) -> Tensor:
        """Images (N, C, H, W) in this network's layout: channels first, channels last, or flat."""

        def long_sides(shape: Any) -> list[int]:
            return [n for n in shape if n > 1]

        if 0 in self.input_shape:  # the sides are free, so only the channels can tell the layout
            return x.permute(0, 2, 3, 1) if x.dim() == 4 and self.input_shape[-1] and not self.input_shape[0] else x
        wanted = long_sides(self.input_shape)
        if wanted in (long_sides(x.shape[1:]), [prod(x.shape[1:])]):
            return x.reshape(-1, *self.input_shape)
        if x.dim() == 4 and wanted == long_sides(x.permute(0, 2, 3, 1).shape[1:]):
            return x.permute(0, 2, 3, 1).reshape(-1, *self.input_shape)
        raise InputError(
            f"the network takes inputs of shape {self.input_shape}, but the samples are {tuple(x.shape[1:])}"
        )


class OnnxModel(GraphModule, _Loaded):
    """One whose operators all have bounds. ONNX Runtime checks its graph, and replays counterexamples."""

    def __init__(self, file: OnnxFile) -> None:
        if 0 in file.size or file.dtype == torch.float16:
            raise UnsupportedError(
                f"bounds need an input of float32 or float64 with fixed sides, and it is {file.dtype} of shape "
                f"{tuple(side or 'any' for side in file.size)}; export it so, or certify by smoothing"
            )
        if len(outputs := file.proto.graph.output) != 1:
            names = ", ".join(output.name for output in outputs)
            raise UnsupportedError(f"it has {len(outputs)} outputs ({names}); choose one with --output")
        example = torch.zeros(1, *sample_shape(tuple(file.size)), dtype=file.dtype)

        def forward(x: Tensor) -> Tensor:
            return onnx_reader.run(file.proto, file.input, x.reshape(file.size), file.batch or 1)

        with torch.no_grad():
            super().__init__(trace(forward, example, torch.float64))
        self._hold(file)

    def original(self, x: Tensor) -> Tensor:
        return self.file.singly(x)

    @cached_property
    def identity(self) -> str:
        return sha256(self.file.proto.SerializeToString())


class OpaqueOnnxModel(Opaque, _Loaded):
    """One that only ONNX Runtime can run, on the CPU. That is enough for smoothing."""

    def __init__(self, file: OnnxFile, refusal: str) -> None:
        super().__init__()
        self._hold(file)
        self.refusal = f"{file.name}: {refusal}"

    def forward(self, x: Tensor) -> Tensor:
        if len(self.file.output_names) != 1:
            raise UnsupportedError(self.refusal)
        outputs = self.file(x)
        return outputs.to(x.dtype) if outputs.element_size() < 4 else outputs


class _OnnxClasses(OpaqueOnnxModel):
    """One whose output is whole numbers, or the names of its classes, which it gives as their positions."""

    def __init__(self, file: OnnxFile, names: list[str] | None) -> None:
        super().__init__(file, "its output is not floats, so it has no bounds; choose another, or certify by smoothing")
        self._positions = names and {name: position for position, name in enumerate(names)}

    def forward(self, x: Tensor) -> Tensor:
        if not self._positions:
            return self.file(x)
        parts = x.split(self.file.batch or len(x))
        labels = [str(label) for part in parts for label in np.ravel(self.file.outputs(part)[0])[: len(part)].tolist()]
        if unlisted := set(labels) - self._positions.keys():
            raise UnsupportedError(f"{self.file.name} gives the class {min(unlisted)[:40]}, which it does not list")
        return torch.tensor([self._positions[label] for label in labels], device=x.device)


def _module(file: OnnxFile) -> OnnxModel | OpaqueOnnxModel:
    """A first side above 1 is taken for a fixed batch, unless the file mixes its rows, as it does a column's."""
    readings = [file, *([OnnxFile(file.proto, file.name, batched=False)] if file.batch > 1 else [])]
    refusals: list[Exception] = []
    for reading in readings:
        try:
            model = OnnxModel(reading).eval()
            lower(model, torch.zeros(1, *model.input_shape))
            return model
        except LimitError:
            raise
        except (InputError, RuntimeError) as error:
            refusals.append(error)
    try:
        outputs = file.on_zeros()
    except Exception as error:  # its runtime's errors share no narrower class
        if 0 not in file.size or "session" not in vars(file):  # a free side may only have been guessed wrongly
            raise UnsupportedError(f"{first_line(refusals[0])}; nor can ONNX Runtime run it") from error
    else:
        file = readings[-1] if file.batch > 1 and len(outputs[0]) != file.batch else file
    return OpaqueOnnxModel(file, first_line(refusals[0])).eval()


def read_proto(path: str | Path) -> onnx.ModelProto:
    if Path(path).suffix.lower() == ".gz":
        proto = onnx.load_model_from_string(read_at_most(Path(path), 2**31))  # protobuf reads no more
        onnx.load_external_data_for_model(proto, str(Path(path).absolute().parent))
        return proto
    return onnx.load(path, format="protobuf")


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Whatever goes wrong is refused under the file's name."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
    except Exception as error:  # protobuf, onnx and its runtime share no narrower class
        raise InputError(f"{path} cannot be read as an ONNX model: {first_line(error)}") from error


def read_checked(path: str | Path) -> onnx.ModelProto:
    if Path(path).suffix.lower() == ".nnet":
        raise InputError(f"{path} is in the NNet format, which is not supported; convert it to ONNX")
    with reading(path):
        onnx_sizes.check_file(proto := read_proto(path))
    return proto


def model_of(proto: onnx.ModelProto, name: str) -> OnnxModel | OpaqueOnnxModel:
    whole = OnnxFile(proto, name)
    logits = [output for output in whole.output_names if output.lower() in LOGITS]
    called = logits[0] if len(logits) == 1 else onnx_outputs.scores_beside_label(proto)
    if len(whole.output_names) == 1 or not called:
        return _module(whole)
    model = _module(whole.changed_to(onnx_outputs.ending_at_numbers(proto, called)))
    model.whole = model.file.changed_to(proto)
    _ = model.whole.session  # so that a file is refused now if the runtime refuses what was cut off
    return model


def load_onnx(path: str | Path) -> OnnxModel | OpaqueOnnxModel:
    """Read an ONNX file, plain or gzipped, as an `nn.Module`.

    Smoothing takes any file that ONNX Runtime runs. The other methods name what they lack, if anything, when called.
    """
    proto = read_checked(path)
    with reading(path):
        if onnx_columns.are_columns(inputs := inputs_of(proto)):
            if any(map(onnx_columns.holds_words, inputs)):
                proto = onnx_words.with_places_for_words(proto, onnx_columns.number_type(inputs))
            proto = onnx_columns.with_columns_joined(proto, inputs_of(proto))
        return model_of(proto, str(path))
