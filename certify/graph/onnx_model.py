"""ONNX files as modules."""

from math import prod
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from onnx import numpy_helper
from torch import Tensor

from certify.errors import InputError, UnsupportedError, first_line
from certify.graph.builder import sample_shape
from certify.graph.lowering import GraphModule, lower, trace
from certify.graph.onnx_ops import OPERATORS

_DTYPES = {onnx.TensorProto.FLOAT: torch.float32, onnx.TensorProto.DOUBLE: torch.float64}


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
            graph = trace(lambda x: _run(proto.graph, constants | {name: x.reshape(size)}), example, torch.float64)
        super().__init__(graph)
        self.input_shape, self._input, self._proto = shape, (name, size, dtype), proto.SerializeToString()
        self._session: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_session": None}

    def original(self, x: Tensor) -> Tensor:
        if self._session is None:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 4
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            self._session = onnxruntime.InferenceSession(self._proto, options, ["CPUExecutionProvider"])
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


def _run(graph: onnx.GraphProto, values: dict[str, Tensor]) -> Tensor:
    for node in graph.node:
        what = f"operator {node.op_type}" + (f" (node {node.name!r})" if node.name else "")
        if node.op_type not in OPERATORS or node.domain not in ("", "ai.onnx"):
            hint = "; export the network without it, ending in logits" if "Softmax" in node.op_type else ""
            raise UnsupportedError(f"{what} is not supported{hint}")
        attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
        try:
            inputs = [values[name] if name else None for name in node.input]
            values[node.output[0]] = OPERATORS[node.op_type](attributes, *inputs)
        except UnsupportedError as error:
            detail = str(error).removeprefix("the network uses ").partition(", for which")[0]
            raise UnsupportedError(f"{what} is not supported: {detail}") from None
    return values[graph.output[0].name]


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
