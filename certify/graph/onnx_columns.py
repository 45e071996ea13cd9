"""A file with one input for each column of a table, as skl2onnx makes from a DataFrame, as a file with one input."""

import copy
import json
import re
from collections import Counter

import onnx
from onnx import TensorProto, helper

from certlight.certify.errors import InputError, UnsupportedError
from certlight.certify.graph.onnx_nodes import opset_of

_INPUT = "all columns"
_KEY = "certlight.columns"  # in the joined file's metadata, so that a copy of it still names them


def are_columns(inputs: list[onnx.ValueInfoProto]) -> bool:
    """Whether there are several, or one of words, and each has one entry for each row."""
    shapes = [[side.dim_value for side in value.type.tensor_type.shape.dim] for value in inputs]
    return (len(inputs) > 1 or any(map(holds_words, inputs))) and all(
        shape[1:] == [1] and shape[0] <= 1 for shape in shapes
    )


def holds_words(column: onnx.ValueInfoProto) -> bool:
    return column.type.tensor_type.elem_type == TensorProto.STRING


def with_columns_joined(proto: onnx.ModelProto, columns: list[onnx.ValueInfoProto]) -> onnx.ModelProto:
    names = [column.name for column in columns]
    rows = 1 if any(column.type.tensor_type.shape.dim[0].dim_value == 1 for column in columns) else None
    table = helper.make_tensor_value_info(_INPUT, number_type(columns), (rows, len(names)))
    joined = copy.deepcopy(proto)
    if all(entry.domain not in ("", "ai.onnx") for entry in joined.opset_import):
        joined.opset_import.append(helper.make_opsetid("", 13))
    split = helper.make_node("Split", [_INPUT], names, axis=1)
    if opset_of(joined) >= 18:
        split.attribute.append(helper.make_attribute("num_outputs", len(names)))
    joined.graph.node.insert(0, split)
    del joined.graph.input[:]
    joined.graph.input.extend([table, *(value for value in proto.graph.input if value.name not in names)])
    joined.metadata_props.add(key=_KEY, value=json.dumps(names))
    return joined


def number_type(columns: list[onnx.ValueInfoProto]) -> int:
    """A counterexample must be an input that the file takes, so no column may be rounded on its way in."""
    kinds = {column.name: column.type.tensor_type.elem_type for column in columns if not holds_words(column)}
    first = next(iter(kinds.values()), TensorProto.FLOAT)
    for name, kind in kinds.items():
        if kind != first or kind not in (TensorProto.FLOAT, TensorProto.DOUBLE):
            raise UnsupportedError(
                f"its column {name!r} is {helper.tensor_dtype_to_np_dtype(kind)}, but all numbers must be floats of "
                f"one type; export it with such rows, as from frame.astype({{{name!r}: 'float32'}})"
            )
    return first


def column_names(proto: onnx.ModelProto) -> list[str] | None:
    """Of a file whose columns were joined, in the order of its input."""
    return next((list(map(str, json.loads(each.value))) for each in proto.metadata_props if each.key == _KEY), None)


def in_header(names: list[str], header: list[str], table: str) -> list[str]:
    """The table's own name for each of the file's columns."""
    spellings: dict[str, list[str]] = {}
    for column in header:
        for spelling in {column, _as_identifier(column)}:
            spellings.setdefault(spelling, []).append(column)
    for name in names:
        if name not in spellings:
            raise InputError(
                f"the model takes the column {name!r}, but {table} has {', '.join(header)[:300]}; add or rename it"
            )
        if len(alike := spellings[name]) > 1:
            raise InputError(
                f"the model's column {name!r} could be {alike[0]!r} or {alike[1]!r} in {table}; "
                "rename one, and export the model again"
            )
    columns = [spellings[name][0] for name in names]
    if twice := [column for column, count in Counter(columns).items() if count > 1]:
        raise InputError(f"the column {twice[0]!r} of {table} fits two of the model's; rename one, and export it again")
    return columns


def _as_identifier(column: str) -> str:
    """As skl2onnx spells it."""
    name = re.sub(r"[^\w+]", "_", column)
    return f"_{name}" if re.match("[0-9]", name) else name
