"""ONNX files as modules."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper
from torch import Tensor

from certify.errors import InputError, UnsupportedError, first_line
from certify.graph.builder import sample_shape
from certify.graph.lowering import GraphModule, lower
from certify.graph.onnx_ops import OPERATORS
from certify.graph.tracer import Refusal, trace

_DTYPES = {onnx.TensorProto.FLOAT: torch.float32, onnx.TensorProto.DOUBLE: torch.float64}
_UNFOLDABLE = ("Random", "Bernoulli", "Multinomial", "Sequence", "SplitToSequence", "Optional")


def start_session(serialised: bytes) -> Any:
    """ONNX Runtime on one core, computing each operator as it is written."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(serialised, options, ["CPUExecutionProvider"])


class OnnxModel(GraphModule):
    """An ONNX network that takes batches of any size, of inputs shaped `input_shape`.

    ONNX Runtime stays the judge of what the file means: it checks the graph, and replays counterexamples.
    """

    def __init__(self, proto: onnx.ModelProto) -> None:
        constants = {t.name: _tensor(t) for t in proto.graph.initializer}
        inputs = [value for value in proto.graph.input if value.name not in constants]
        if len(inputs) != 1 or len(proto.graph.output) != 1:
            raise UnsupportedError(
                f"it has {len(inputs)} inputs and {len(proto.graph.output)} outputs, not one of each"
            )
        name, kind = inputs[0].name, inputs[0].type.tensor_type
        size = [dim.dim_value for dim in kind.shape.dim]
        if kind.elem_type not in _DTYPES or not size or not all(size[1:]) or (size[0] > 1 and len(size) > 1):
            raise UnsupportedError(
                "its input must be float32 or float64, of fixed size, in batches of 1 or of any size"
            )
        size[0] = size[0] or 1
        shape, dtype = sample_shape(tuple(size)), _DTYPES[kind.elem_type]
        example = torch.zeros(1, *shape, dtype=dtype)
        with torch.no_grad():
            graph = trace(lambda x: _run(proto, constants, name, x.reshape(size)), example, torch.float64)
        super().__init__(graph)
        self.input_shape, self._input, self.serialised = shape, (name, size, dtype), proto.SerializeToString()
        self._session: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_session": None}

    def original(self, x: Tensor) -> Tensor:
        if self._session is None:
            self._session = start_session(self.serialised)
        name, size, dtype = self._input
        (output,) = self._session.run(None, {name: x.to("cpu", dtype).reshape(size).numpy()})
        return torch.from_numpy(output).to(x.device)

    def fit_images(self, x: Tensor) -> Tensor:
        """Images (N, C, H, W) in this network's layout: channels first, channels last, or flat."""

        def long_sides(shape: Any) -> list[int]:
            return [n for n in shape if n > 1]

        wanted = long_sides(self.input_shape)
        if wanted in (long_sides(x.shape[1:]), [prod(x.shape[1:])]):
            return x.reshape(-1, *self.input_shape)
        if x.dim() == 4 and wanted == long_sides(x.permute(0, 2, 3, 1).shape[1:]):
            return x.permute(0, 2, 3, 1).reshape(-1, *self.input_shape)
        raise InputError(
            f"the network takes inputs of shape {self.input_shape}, but the images are {tuple(x.shape[1:])}"
        )


def _tensor(proto: onnx.TensorProto) -> Tensor:
    return torch.from_numpy(numpy_helper.to_array(proto).copy())


def _attribute(proto: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(proto)
    if isinstance(value, onnx.TensorProto):
        return _tensor(value)
    return value.decode() if isinstance(value, bytes) else value


def _fold(node: onnx.NodeProto, proto: onnx.ModelProto, values: dict[str, Tensor]) -> tuple[Tensor, ...]:
    """Any operator on constants, such as the arithmetic on shapes that exporters leave in."""
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(node, opsets={entry.domain: entry.version for entry in proto.opset_import})
    outputs = evaluator.run(None, {name: values[name].numpy() for name in node.input if name})
    return tuple(torch.from_numpy(np.array(output)) for output in outputs)


def _needed(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    names, nodes = {graph.output[0].name}, []
    for node in reversed(graph.node):
        if names.intersection(node.output):
            names.update(name for name in node.input if name)
            nodes.append(node)
    return nodes[::-1]


def _run(proto: onnx.ModelProto, constants: dict[str, Tensor], first: str, x: Tensor) -> Tensor:
    values, varying = constants | {first: x}, {first}
    for node in _needed(proto.graph):
        kind, constant = node.op_type, varying.isdisjoint(node.input)
        what = f"operator {kind}" + (f" (node {node.name!r})" if node.name else "")
        # A subgraph can read the input without naming it.
        foldable = constant and not kind.startswith(_UNFOLDABLE) and not any(a.HasField("g") for a in node.attribute)
        if node.domain not in ("", "ai.onnx") or not (kind in OPERATORS or foldable):
            hint = "export the network without it, ending in logits" if "Softmax" in kind else "replace it"
            raise UnsupportedError(f"{what} is not supported; {hint}")
        if missing := set(node.input) - values.keys() - {""}:
            raise UnsupportedError(f"{what} reads {missing.pop()!r}, which no earlier node gives in a supported way")
        try:
            if kind in OPERATORS:
                attributes = {a.name: _attribute(a) for a in node.attribute} | {"outputs": len(node.output)}
                outputs = OPERATORS[kind](attributes, *(values[name] if name else None for name in node.input))
            else:
                outputs = _fold(node, proto, values)
        except UnsupportedError as error:
            detail = f": it needs {error.what}" if isinstance(error, Refusal) else f" {error}"
            raise UnsupportedError(f"{what} is not supported{detail}") from None
        values.update(zip(node.output, outputs if isinstance(outputs, tuple) else (outputs,), strict=False))
        if not constant and kind != "Shape":
            varying.update(node.output)
    return values[proto.graph.output[0].name]


def load_onnx(path: str | Path) -> OnnxModel:
    """Read an ONNX classifier as an `nn.Module` that every certifier takes."""
    try:
        model = OnnxModel(onnx.load(path, format="protobuf")).eval()
        lower(model, torch.zeros(1, *model.input_shape))
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
    except Exception as error:  # protobuf, onnx and its runtime share no narrower class
        raise InputError(f"{path} cannot be read as an ONNX model: {first_line(error)}") from error
    return model
