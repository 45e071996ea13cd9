"""Runs an ONNX graph as torch calls, for the tracer, and compares each node with ONNX Runtime."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import onnx
import torch
from onnx import TensorProto, numpy_helper
from torch import Tensor

from certlight.certify.errors import UnsupportedError, first_line
from certlight.certify.graph import onnx_sizes
from certlight.certify.graph.onnx_functions import DEFINED, body_of, is_local
from certlight.certify.graph.onnx_integer_kernels import check_default_session
from certlight.certify.graph.onnx_nodes import Named, Runtime, by_rule, check, compare_with_runtime, tensor_of
from certlight.certify.graph.onnx_order import needed_nodes
from certlight.certify.graph.onnx_quantised import Quantisation
from certlight.certify.graph.rules import OPERATORS, load_rules
from certlight.certify.graph.rules.onnx_operators import FOLDED
from certlight.certify.graph.tracer import Refusal, untraced

_UNFOLDABLE = ("Random", "Bernoulli", "Multinomial", "Sequence", "SplitToSequence", "Optional")
_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_NARROW = ("BFLOAT16", "FLOAT8", "FLOAT6", "FLOAT4", "INT4", "UINT4", "INT2", "UINT2")  # NumPy has no such types


def run(proto: onnx.ModelProto, first: str, x: Tensor, batch: int) -> Tensor:
    """The output for one sample `x` at the input named `first`, though the file may take a `batch` of them."""
    load_rules()
    values = {first: x} | dict(_weights(proto.graph))
    _Reader(proto, batch).run(values, {first})
    check_default_session(proto)
    output = values[proto.graph.output[0].name]
    # A graph gives floats, so a file that gives a class is left to ONNX Runtime.
    if not output.is_floating_point() and {"ArgMax", "ArgMin"} & {node.op_type for node in needed_nodes(proto.graph)}:
        raise UnsupportedError("its output is a class, which has no bounds; choose the scores, or certify by smoothing")
    return output


def _weights(graph: onnx.GraphProto) -> Iterator[tuple[str, Tensor]]:
    """Float32 holds every number of a narrow type, and a cast is the one reader that cannot tell the difference."""
    others = (node for node in graph.node if node.op_type != "Cast" or node.domain not in _DOMAINS)
    not_only_cast = {name for node in others for name in node.input}
    for tensor in graph.initializer:
        kind = TensorProto.DataType.Name(tensor.data_type)
        if not kind.startswith((*_NARROW, "STRING")):
            yield tensor.name, tensor_of(tensor)
        elif kind != "STRING" and tensor.name not in not_only_cast:
            yield tensor.name, torch.from_numpy(numpy_helper.to_array(tensor).astype(np.float32))


@dataclass(frozen=True)
class _Reader:
    """Of a file, or of a function's body. Unless it `compares`, its nodes have been compared already."""

    proto: onnx.ModelProto
    batch: int
    compares: bool = True
    is_body: bool = False

    def run(self, values: Named, varying: set[str]) -> None:
        """Adds the nodes' outputs to `values`, and to `varying` if they depend on the input."""
        quantisation = Quantisation(self.proto)
        for node in needed_nodes(self.proto.graph):
            what = f"operator {node.op_type}" + (f" (node {node.name!r})" if node.name else "")
            is_quantised = quantisation.reads(node, varying)
            if not (is_quantised or _folds(node, varying) or _has_rule(node) or _has_body(node, self.proto)):
                raise UnsupportedError(f"{what} is not supported by the bounds; replace it, or certify by smoothing")
            if missing := set(node.input) - values.keys() - {""}:
                raise UnsupportedError(
                    f"{what} reads {missing.pop()!r}, which no earlier node gives in a supported way or type"
                )
            onnx_sizes.check_node(node, self.proto, values, varying)
            operands = {name: values[name] for name in node.input if name}
            with _refusing(what):
                if self.is_body and node.op_type in ("QuantizeLinear", "DequantizeLinear"):
                    raise UnsupportedError("within a function; replace the functions by their nodes (onnx.inliner)")
                if is_local(node, self.proto) and quantisation.knows(node):
                    raise UnsupportedError("on quantised values; replace the functions by their nodes (onnx.inliner)")
                if is_quantised:
                    values |= quantisation.run(node, operands, varying)
                    varying.update(node.output)
                else:
                    outputs, changing = self._outputs(node, operands, varying)
                    values |= quantisation.follow(node, operands, outputs, varying)
                    varying |= changing
        for output in self.proto.graph.output:
            quantisation.check_output(output.name)

    def _outputs(self, node: onnx.NodeProto, operands: Named, varying: set[str]) -> tuple[Named, set[str]]:
        """With those of them that vary."""
        if _folds(node, varying):  # such as the arithmetic on shapes that exporters leave in
            return Runtime(node, self.proto, operands, node.output)(operands), set()
        read = varying.intersection(_read(node))
        if _has_rule(node):
            return self._by_rule(node, operands, read), set(node.output if read else ())
        return self._by_body(node, operands, read)

    def _by_rule(self, node: onnx.NodeProto, operands: Named, varying: set[str]) -> Named:
        if node.op_type == "Reshape" and varying and len(node.input) == 2:
            operands[node.input[1]] = _for_one_sample(operands[node.input[1]], self.batch)
        try:
            outputs = by_rule(node, self.proto, operands)
        except UnsupportedError:
            raise
        except (TypeError, IndexError, ValueError, RuntimeError) as error:
            raise UnsupportedError(f"with these operands ({first_line(error)})") from None
        if self.compares and node.op_type != "Constant":
            with untraced():
                check(node, self.proto, operands, outputs, varying)
        return outputs

    def _by_body(self, node: onnx.NodeProto, operands: Named, varying: set[str]) -> tuple[Named, set[str]]:
        """The outputs, and which of them vary. Each node of the body is compared, and then the whole with `node`."""
        body = body_of(node, self.proto, operands)

        def outputs_of(given: Named, compares: bool) -> tuple[Named, set[str]]:
            values = {own: given[name] for own, name in body.inputs.items()}
            changing = {own for own, name in body.inputs.items() if name in varying}
            replace(self, proto=body.proto, compares=compares, is_body=True).run(values, changing)
            outputs = {name: values[own] for own, name in body.outputs.items() if own in values}
            return outputs, {name for own, name in body.outputs.items() if own in changing}

        try:
            outputs, changing = outputs_of(operands, self.compares)
        except UnsupportedError as error:
            raise type(error)(f"since in its body {error}") from None
        compared = [name for name in outputs if name in changing]

        def rule(given: Named) -> Named:
            found, _ = outputs_of(given, compares=False)
            return {name: found[name] for name in compared}

        if self.compares and compared:
            with untraced():
                ours = {name: outputs[name] for name in compared}
                compare_with_runtime(node, self.proto, rule, operands, ours, varying)
        return outputs, changing


def _has_rule(node: onnx.NodeProto) -> bool:
    return node.domain in _DOMAINS and node.op_type in OPERATORS


def _has_body(node: onnx.NodeProto, proto: onnx.ModelProto) -> bool:
    return (node.domain in _DOMAINS and node.op_type in DEFINED) or is_local(node, proto)


def _folds(node: onnx.NodeProto, varying: set[str]) -> bool:
    """Whether ONNX Runtime computes it once, from constants. A subgraph can read the input without naming it."""
    is_constant = varying.isdisjoint(node.input) and not any(each.HasField("g") for each in node.attribute)
    may_fold = node.domain in _DOMAINS and not node.op_type.startswith(_UNFOLDABLE)
    return is_constant and may_fold and (node.op_type in FOLDED or not _has_rule(node))


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        detail = f": it needs {error.what}" if isinstance(error, Refusal) else f" {error}"
        raise UnsupportedError(f"{what} is not supported{detail}") from None


def _read(node: onnx.NodeProto) -> list[str]:
    """The inputs whose values matter, and not only their shape or type."""
    counts = {"Shape": 0, "CastLike": 1} if node.domain in _DOMAINS else {}
    return list(node.input[: counts.get(node.op_type)])


def _for_one_sample(shape: Tensor, batch: int) -> Tensor:
    sides = shape.tolist()
    return shape.new_tensor([1, *sides[1:]]) if sides[:1] == [batch] else shape
