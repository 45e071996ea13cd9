"""Columns of words in an ONNX file, as columns that hold each word's place in a list.

The nodes that turn words into numbers are run on every word that they know, and a table of the results takes their
place. That is the same function as long as each of those numbers depends on one column alone, which is checked.
"""

import copy
import json
from collections.abc import Iterator
from typing import Any
from uuid import uuid4

import numpy as np
import onnx
from onnx import helper, numpy_helper

from certlight.certify.errors import LimitError, UnsupportedError
from certlight.certify.graph.onnx_columns import holds_words
from certlight.certify.graph.onnx_order import needed_nodes
from certlight.certify.graph.onnx_runtime import start_session
from certlight.certify.limits import MAX_CATEGORIES

# Each number or word that these give comes from one that they take.
_COPIES = {"ArrayFeatureExtractor", "Cast", "Concat", "Gather", "Identity", "Reshape"}
_OF_ONE_COLUMN = {"LabelEncoder", "OneHotEncoder", "Where"}
_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_MOST_ENTRIES = 2**24  # of one table
_KEY = "certlight.categories"  # in the changed file's metadata


def with_places_for_words(proto: onnx.ModelProto, kind: int) -> onnx.ModelProto:
    """The file with floats of this `kind` in place of its words. A column that nothing looks up is dropped."""
    encoders = _Encoders(proto)
    categories = {name: words for name in encoders.inputs if (words := encoders.words_of(name))}
    others = [node for node in proto.graph.node if encoders.columns.keys().isdisjoint(node.output)]
    read = [*(name for node in others for name in node.input), *(output.name for output in proto.graph.output)]
    results = [name for name in dict.fromkeys(read) if name in encoders.columns]

    changed = copy.deepcopy(proto)
    graph = changed.graph
    del graph.node[:]
    for result in results:
        graph.node.extend(_looked_up(result, encoders, categories, kind))
    graph.node.extend(others)
    del graph.value_info[:]
    for column in list(filter(holds_words, graph.input)):
        column.type.tensor_type.elem_type = kind
        if column.name not in categories:
            graph.input.remove(column)
    changed.metadata_props.add(key=_KEY, value=json.dumps(categories))
    return changed


def category_names(proto: onnx.ModelProto) -> dict[str, list[str]] | None:
    """Of such a file: for each column of words, the list whose places it takes."""
    stored = (json.loads(each.value).items() for each in proto.metadata_props if each.key == _KEY)
    return {name: list(map(str, words)) for lists in stored for name, words in lists} or None


class _Encoders:
    """The nodes that read nothing but words and constants, on one row at a time.

    Attributes:
        inputs: The file's columns of words.
        columns: For each of those, and each value that the nodes make of them, the columns that it depends on.
    """

    def __init__(self, proto: onnx.ModelProto) -> None:
        inputs = [value for value in proto.graph.input if holds_words(value)]
        self.inputs = [value.name for value in inputs]
        nodes = list(_on_words(proto.graph, set(self.inputs)))
        self._lookups = [node for node in nodes if node.op_type in _OF_ONE_COLUMN]
        self._values = [node.output[0] for node in nodes]
        outputs = [onnx.ValueInfoProto(name=name) for name in self._values]
        graph = helper.make_graph(list(map(_tolerant, nodes)), "words", inputs, outputs, proto.graph.initializer)
        alone = helper.make_model(graph, opset_imports=proto.opset_import, ir_version=proto.ir_version)
        self._session = start_session(alone.SerializeToString()) if nodes else None

        # A word that the file cannot hold shows where each column goes.
        self._marks = {name: uuid4().hex for name in self.inputs}
        marked = self.on({})
        self.columns = {name: {name} for name in self.inputs}
        for node in nodes:
            if columns := set().union(*(self.columns.get(name, ()) for name in node.input)):
                if node.op_type in _OF_ONE_COLUMN and len(columns) > 1:
                    raise UnsupportedError(f"its operator {node.op_type} reads several columns of words at once")
                self.columns[node.output[0]] = self._shown_in(marked[node.output[0]]) or columns

    def _shown_in(self, value: np.ndarray) -> set[str] | None:
        """The columns whose marks it holds, if it holds nothing else."""
        held = set(value.flat)
        return {name for name, mark in self._marks.items() if mark in held} if held <= {*self._marks.values()} else None

    def on(self, words: dict[str, str]) -> dict[str, np.ndarray]:
        """All values, where the other columns hold their marks."""
        row = {name: np.array([[word]], dtype=object) for name, word in (self._marks | words).items()}
        return row | dict(zip(self._values, self._session.run(None, row) if self._session else (), strict=True))

    def words_of(self, column: str) -> list[str]:
        """Those that its lookups list, but for any on which the file stops with an error."""
        lookups = [node for node in self._lookups if self.columns.get(node.output[0]) == {column}]
        listed = (_attributes(node).get(key, ()) for node in lookups for key in ("cats_strings", "keys_strings"))
        words = sorted({word.decode() for each in listed for word in each})
        if len(words) > MAX_CATEGORIES:
            raise LimitError(f"its column {column!r} has over {MAX_CATEGORIES:,} different words")
        strict = [node.output[0] for node in lookups if _attributes(node).get("zeros") == 0]
        return [word for word in words if all(self.on({column: word})[name].any() for name in strict)]


def _on_words(graph: onnx.GraphProto, words: set[str]) -> Iterator[onnx.NodeProto]:
    """In order, with the nodes that make constants for them. No word may choose an index or a shape."""
    constants = {tensor.name for tensor in graph.initializer}
    for node in needed_nodes(graph):
        if node.domain not in _DOMAINS or node.op_type not in {"Constant", *_COPIES, *_OF_ONE_COLUMN}:
            continue
        choosing = () if node.op_type in ("Concat", "Where") else node.input[1:]
        if set(node.input) <= words | constants and words.isdisjoint(choosing):
            (constants if words.isdisjoint(node.input) else words).update(node.output)
            yield node


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _tolerant(node: onnx.NodeProto) -> onnx.NodeProto:
    """A OneHotEncoder then gives zeros for a word that it does not know, and no error."""
    node = copy.deepcopy(node)
    for attribute in node.attribute:
        if attribute.name == "zeros":
            attribute.i = 1
    return node


def _table(result: str, encoders: _Encoders, categories: dict[str, list[str]]) -> np.ndarray:
    """A row for each word. The `result` is the sum of one from each column, and no two columns share a place."""
    firsts = {name: words[0] for name, words in categories.items()}
    base = encoders.on(firsts)[result]
    if (
        base.dtype not in (np.float32, np.float64)
        or base.shape[:1] != (1,)
        or encoders.columns[result] - categories.keys()
    ):
        column = min(encoders.columns[result])
        raise UnsupportedError(f"its column {column!r} holds words, and no OneHotEncoder or OrdinalEncoder reads them")
    if base.size * sum(map(len, categories.values())) > _MOST_ENTRIES:
        raise LimitError("its columns of words have too many categories together")
    parts = [
        np.stack([encoders.on(firsts | {name: word})[result] for word in words]) for name, words in categories.items()
    ]
    moved = np.stack([(part != base).any(0) for part in parts])
    owner = moved.argmax(0)  # the first column also carries the numbers that none moves
    table = np.concatenate([np.where(owner == number, part, 0) for number, part in enumerate(parts)])
    if not np.isfinite(table).all():
        raise UnsupportedError(f"it turns a word of {min(encoders.columns[result])!r} into no finite number")
    return table


def _looked_up(result: str, encoders: _Encoders, categories: dict[str, list[str]], kind: int) -> list[onnx.NodeProto]:
    """The nodes that give this `result` from the words' places. At whole numbers, none of them rounds."""
    own = {name: words for name, words in categories.items() if name in encoders.columns[result]}
    table = _table(result, encoders, own)
    floats = helper.tensor_dtype_to_np_dtype(kind)
    nodes: list[onnx.NodeProto] = []

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"{result} from places {len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(values: np.ndarray) -> str:
        return add("Constant", value=numpy_helper.from_array(values))

    gaps = [add("Sub", name, constant(np.arange(len(words), dtype=floats))) for name, words in own.items()]
    one_hot = add("Relu", add("Sub", constant(np.ones(1, floats)), add("Abs", add("Concat", *gaps, axis=1))))
    one_hot = add("Cast", one_hot, to=helper.np_dtype_to_tensor_dtype(table.dtype))
    flat = add("MatMul", one_hot, constant(table.reshape(len(table), -1)))
    shape = constant(np.array([-1, *table.shape[2:]], dtype=np.int64))
    return [*nodes, helper.make_node("Reshape", [flat, shape], [result])]
