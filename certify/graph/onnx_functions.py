"""The nodes that an operator without a rule stands for: a file's own function, or the standard's definition."""

from typing import Any, NamedTuple

import onnx
import torch
from onnx import defs, helper
from torch import Tensor

from certlight.certify.errors import UnsupportedError
from certlight.certify.graph.onnx_nodes import Named, local_function, opset_of

# A runtime may have a kernel in place of a definition, and a certificate must cover that kernel's rounding. So the
# standard's definitions are followed only where that is known. Others, such as that of Attention, are not.
DEFINED = {
    "Celu",  # a kernel takes exp(x / α) − 1, as that of Elu does
    "CenterCropPad",  # it only copies
    "RMSNormalization",  # its one sum has no negative term, and the rest are factors, so their order does not matter
    "Softsign",  # a sum of two positive terms, and a quotient
    "Swish",  # a sigmoid and two products
}
# Under these names ONNX Runtime may run a kernel of its own, whatever function the file gives.
_RESERVED = ("ai.onnx", "com.microsoft", "com.ms.", "org.pytorch")


class Body(NamedTuple):
    """`proto` has the nodes and their opsets. The dicts give the caller's name for each of the body's."""

    proto: onnx.ModelProto
    inputs: dict[str, str]
    outputs: dict[str, str]


def is_local(node: onnx.NodeProto, proto: onnx.ModelProto) -> bool:
    """Whether it calls one of the file's own functions, which ONNX Runtime replaces by its nodes."""
    return bool(node.domain) and not node.domain.startswith(_RESERVED) and local_function(node, proto) is not None


def body_of(node: onnx.NodeProto, proto: onnx.ModelProto, operands: Named) -> Body:
    function = local_function(node, proto) if is_local(node, proto) else None
    if function:
        _check_opsets(function, proto)
    function = function or _definition(node, opset_of(proto), operands)
    attributes = {attribute.name: attribute for attribute in (*function.attribute_proto, *node.attribute)}
    inputs = {own: name for own, name in zip(function.input, node.input, strict=False) if name}
    outputs = {own: name for own, name in zip(function.output, node.output, strict=False) if name}
    left_out = set(function.input) - inputs.keys()
    nodes = [_bound(inner, attributes, left_out) for inner in function.node]
    graph = helper.make_graph(nodes, "body", [], [onnx.ValueInfoProto(name=name) for name in outputs])
    opsets = {entry.domain: entry for entry in (*proto.opset_import, *function.opset_import)}
    model = helper.make_model(
        graph, opset_imports=list(opsets.values()), ir_version=proto.ir_version, functions=proto.functions
    )
    return Body(model, inputs, outputs)


def _check_opsets(function: onnx.FunctionProto, proto: onnx.ModelProto) -> None:
    """ONNX Runtime reads a function's nodes in the file's opsets, where the standard says to take the function's."""
    own, outer = ({entry.domain: entry.version for entry in each.opset_import} for each in (function, proto))
    for node in function.node:
        domain = "" if node.domain == "ai.onnx" else node.domain
        opsets = {versions.get(name) for versions in (own, outer) for name in (domain, domain or "ai.onnx")}
        if len({_version_in(node.op_type, opset, domain) for opset in opsets if opset}) > 1:
            raise UnsupportedError(f"with a {node.op_type} of another opset than the file's; give both one opset")


def _version_in(operator: str, opset: int, domain: str) -> int | None:
    return defs.get_schema(operator, opset, domain).since_version if defs.has(operator, opset, domain) else None


def _definition(node: onnx.NodeProto, opset: int, operands: Named) -> onnx.FunctionProto:
    """With the defaults of its attributes."""
    if not defs.has(node.op_type, opset):
        raise UnsupportedError(f"in opset {opset}")
    if node.op_type == "Celu" and any(attribute.f <= 0 for attribute in node.attribute):
        raise UnsupportedError("with an alpha that is not positive")  # the definition is then another function
    schema = defs.get_schema(node.op_type, opset)
    if unknown := [attribute.name for attribute in node.attribute if attribute.name not in schema.attributes]:
        raise UnsupportedError(f"with the attribute {unknown[0]}")
    function = onnx.FunctionProto.FromString(_serialised(schema, node, opset, operands))
    function.attribute_proto.extend(
        each.default_value for each in schema.attributes.values() if each.default_value.name
    )
    return function


def _serialised(schema: Any, node: onnx.NodeProto, opset: int, operands: Named) -> bytes:
    """An old operator's definition may be written in a later opset than the file's."""
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    if not versions:
        raise UnsupportedError(f"in opset {opset}")
    version = max((each for each in versions if each <= opset), default=min(versions))
    if schema.has_function:
        return schema.get_function_with_opset_version(version)
    types = [_type_of(operands.get(name)).SerializeToString() for name in node.input]
    return schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)


def _type_of(operand: Tensor | None) -> onnx.TypeProto:
    if operand is None:
        return onnx.TypeProto()
    dtype = torch.empty(0, dtype=operand.dtype).numpy().dtype
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), tuple(operand.shape))


def _bound(node: onnx.NodeProto, attributes: dict[str, onnx.AttributeProto], left_out: set[str]) -> onnx.NodeProto:
    """A node of a body, with the caller's attributes, and without the inputs that the caller left out."""
    inputs = ["" if name in left_out else name for name in node.input]
    bound = helper.make_node(node.op_type, inputs, node.output, node.name, domain=node.domain, overload=node.overload)
    for attribute in node.attribute:
        if given := attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            bound.attribute.append(given)
            bound.attribute[-1].name = attribute.name
    return bound
