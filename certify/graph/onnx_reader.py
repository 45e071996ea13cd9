"""Runs an ONNX graph as torch calls, for the tracer, and finds the logits among its values."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from certlight.certify.errors import UnsupportedError
from certlight.certify.graph import onnx_sizes
from certlight.certify.graph.rules import OPERATORS
from certlight.certify.graph.tracer import Refusal

_UNFOLDABLE = ("Random", "Bernoulli", "Multinomial", "Sequence", "SplitToSequence", "Optional")
_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_PASSING = ("Identity", "Flatten", "Reshape", "Squeeze", "Normalizer", "ZipMap")
_SQUASHES = ("Softmax", "LogSoftmax", "Sigmoid")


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


def run(proto: onnx.ModelProto, first: str, x: Tensor, batch: int) -> Tensor:
    """The output for one sample `x` at the input named `first`, though the file may take a `batch` of them."""
    values, varying = {first: x}, {first}
    opset = max((entry.version for entry in proto.opset_import if entry.domain in _DOMAINS[:2]), default=1)
    values |= {t.name: _tensor(t) for t in proto.graph.initializer if t.data_type != onnx.TensorProto.STRING}
    for node in _needed(proto.graph):
        kind, constant = node.op_type, varying.isdisjoint(node.input)
        what = f"operator {kind}" + (f" (node {node.name!r})" if node.name else "")
        # A subgraph can read the input without naming it.
        foldable = constant and not kind.startswith(_UNFOLDABLE) and not any(a.HasField("g") for a in node.attribute)
        if node.domain not in _DOMAINS or not (kind in OPERATORS or foldable):
            raise UnsupportedError(f"{what} is not supported by the bounds; replace it, or certify by smoothing")
        if missing := set(node.input) - values.keys() - {""}:
            raise UnsupportedError(f"{what} reads {missing.pop()!r}, which no earlier node gives in a supported way")
        onnx_sizes.check_node(node, proto, values, varying)
        try:
            if kind in OPERATORS:
                attributes = {a.name: _attribute(a) for a in node.attribute} | {"outputs": len(node.output)}
                attributes |= {"batch": 1 if constant else batch, "opset": opset}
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


def logits_only(proto: onnx.ModelProto) -> tuple[onnx.ModelProto, str] | None:
    """The file up to a classifier's last step, and that step's operator, if it keeps the order of the classes."""
    found = {node.output[0]: node for output in proto.graph.output for node in _final_squash(proto.graph, output.name)}
    if len(found) != 1:
        return None
    (node,) = found.values()
    if node.op_type in _SQUASHES:
        return ending_at(proto, node.input[0]), node.op_type
    cut = ending_at(proto, node.output[1])
    for attribute in (a for a in cut.graph.node[-1].attribute if a.name == "post_transform"):
        attribute.s = b"NONE"
    return cut, node.op_type


def _final_squash(graph: onnx.GraphProto, name: str) -> Iterator[onnx.NodeProto]:
    """Goes back through what keeps the order of the classes."""
    for node in (node for node in graph.node if name in node.output):
        to = next((attribute.i for attribute in node.attribute if attribute.name == "to"), None)
        if node.op_type == "LinearClassifier" or node.op_type in _SQUASHES:
            yield node
        elif node.op_type in _PASSING or to in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE):
            yield from _final_squash(graph, node.input[0])
        elif node.op_type == "Concat" and len(node.input) == 2:  # scikit-learn's (1 − p, p)
            first, p = node.input
            if any(other.op_type == "Sub" and (other.output[0], other.input[1]) == (first, p) for other in graph.node):
                yield from _final_squash(graph, p)


def ending_at(proto: onnx.ModelProto, value: str) -> onnx.ModelProto:
    """A copy that has this `value` as its only output."""
    cut = copy.deepcopy(proto)
    del cut.graph.output[:]
    cut.graph.output.append(onnx.ValueInfoProto(name=value))
    nodes = _needed(cut.graph)
    del cut.graph.node[:]
    cut.graph.node.extend(nodes)
    return cut


def class_names(proto: onnx.ModelProto) -> list[str] | None:
    """Those that a classifier from scikit-learn lists, in the order of its logits."""
    lists = [numpy_helper.to_array(tensor).tolist() for tensor in proto.graph.initializer if tensor.name == "classes"]
    lists += [_attribute(a) for node in proto.graph.node for a in node.attribute if a.name.startswith("classlabels")]
    return [name.decode() if isinstance(name, bytes) else str(name) for name in lists[0]] if lists else None
