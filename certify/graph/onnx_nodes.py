"""One node of an ONNX file: its rule with the attributes that it declares, and ONNX Runtime running it alone."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Literal, get_args, get_origin

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from certlight.certify.errors import UnsupportedError, first_line
from certlight.certify.graph.comparison import Operation, compare, described, flattened, once
from certlight.certify.graph.onnx_runtime import start_session
from certlight.certify.graph.rules import OPERATORS
from certlight.certify.graph.tracer import graph_of

Named = dict[str, Tensor]


def tensor_of(proto: onnx.TensorProto) -> Tensor:
    return torch.from_numpy(numpy_helper.to_array(proto).copy())


def _attribute(proto: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(proto)
    if isinstance(value, onnx.TensorProto):
        return tensor_of(value)
    return value.decode() if isinstance(value, bytes) else value


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: _attribute(attribute) for attribute in node.attribute}


def opset_of(proto: onnx.ModelProto) -> int:
    return max((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=1)


def local_function(node: onnx.NodeProto, proto: onnx.ModelProto) -> onnx.FunctionProto | None:
    """The file's own function of the node's name."""
    name = node.domain, node.op_type, node.overload
    return next((each for each in proto.functions if (each.domain, each.name, each.overload) == name), None)


@cache
def _signature(kind: str) -> inspect.Signature:
    return inspect.signature(OPERATORS[kind])


def _declared(node: onnx.NodeProto, opset: int) -> dict[str, Any]:
    """The keywords for the node's rule. What the rule does not declare is refused."""
    signature = _signature(node.op_type)
    known = {name: each.annotation for name, each in signature.parameters.items() if each.kind is each.KEYWORD_ONLY}
    context = {"opset": opset, "outputs": len(node.output)}
    keywords = attributes_of(node)
    if unknown := [name for name in keywords if name not in known or name in context]:
        raise UnsupportedError(f"with the attribute {unknown[0]}")
    keywords |= {name: value for name, value in context.items() if name in known}
    for name, value in keywords.items():
        is_word = isinstance(value, str) and known[name] is not str
        if (is_word or get_origin(known[name]) is Literal) and value not in get_args(known[name]):
            raise UnsupportedError(f"with {name} = {value!r}")
    try:
        signature.bind(*node.input, **keywords)
    except TypeError:
        raise UnsupportedError("with these inputs and attributes") from None
    return keywords


def by_rule(node: onnx.NodeProto, proto: onnx.ModelProto, operands: Named) -> Named:
    """The outputs that the node's rule gives. Labels and indices are not among them."""
    result = OPERATORS[node.op_type](*(operands.get(name) for name in node.input), **_declared(node, opset_of(proto)))
    named = zip(node.output, result if isinstance(result, tuple) else (result,), strict=False)
    return {name: output for name, output in named if name and output is not None}


class Runtime:
    """Runs the node alone, on operands of the types of these."""

    def __init__(self, node: onnx.NodeProto, proto: onnx.ModelProto, operands: Named, outputs: Iterable[str]) -> None:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.numpy().dtype), value.shape)
            for name, value in operands.items()
        ]
        self._outputs = [name for name in outputs if name]
        graph = helper.make_graph([node], "alone", inputs, [onnx.ValueInfoProto(name=name) for name in self._outputs])
        model = helper.make_model(graph, opset_imports=proto.opset_import, ir_version=proto.ir_version)
        if local_function(node, proto):
            model.functions.extend(proto.functions)
        with _running():
            self._session = start_session(model.SerializeToString())

    def __call__(self, operands: Named) -> Named:
        with _running():
            outputs = self._session.run(None, {name: value.numpy() for name, value in operands.items()})
            return dict(zip(self._outputs, map(torch.from_numpy, outputs), strict=True))


@contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no narrower class
        raise UnsupportedError(f"in a form that ONNX Runtime cannot run: {first_line(error)}") from None


def check(node: onnx.NodeProto, proto: onnx.ModelProto, operands: Named, outputs: Named, varying: set[str]) -> None:
    """Refuse unless the rule, which gave these `outputs`, agrees with ONNX Runtime, on probes for `varying` inputs."""
    inputs = [
        (list(node.input).index(name), name and described(operands[name], name in varying)) for name in node.input
    ]
    given = [name in outputs for name in node.output]
    attributes = [attribute.SerializeToString() for attribute in node.attribute]
    arguments = repr((node.op_type, opset_of(proto), inputs, given, attributes))
    rule = partial(by_rule, node, proto)
    once(
        OPERATORS[node.op_type], arguments, lambda: compare_with_runtime(node, proto, rule, operands, outputs, varying)
    )


def _same_constant(ours: Tensor, theirs: Tensor) -> bool:
    """But for the last few bits, in which two libraries' functions differ."""
    if not ours.is_floating_point():
        return ours.equal(theirs)
    return torch.allclose(ours, theirs, rtol=2.0**-20, atol=0, equal_nan=True)


def compare_with_runtime(
    node: onnx.NodeProto,
    proto: onnx.ModelProto,
    rule: Callable[[Named], Named],
    operands: Named,
    outputs: Named,
    varying: set[str],
) -> None:
    """As `check`, for any `rule` from the operands to these `outputs`."""
    runtime = Runtime(node, proto, operands, outputs)
    found = runtime(operands)
    if any((found[name].shape, found[name].dtype) != (ours.shape, ours.dtype) for name, ours in outputs.items()):
        raise UnsupportedError("in a form whose result has another shape or type in ONNX Runtime")
    names = [name for name in operands if name in varying]
    rows = None
    if not names:
        if all(_same_constant(ours, found[name]) for name, ours in outputs.items()):
            return
        if not all(ours.is_floating_point() for ours in outputs.values()) or not operands:
            raise UnsupportedError("in a form whose result differs in ONNX Runtime")
        names = [node.input[0]]  # so that a graph can tell how much rounding explains
        rows = flattened([operands[names[0]]])

    def with_fresh(run: Callable[[Named], Named]) -> Operation:
        return lambda *fresh: list(run(operands | dict(zip(names, fresh, strict=True))).values())

    like = [operands[name] for name in names]
    compare(graph_of(with_fresh(rule), like), with_fresh(runtime), like, rows)
