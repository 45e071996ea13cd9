"""Reads QuantizeLinear and DequantizeLinear, so that the graph covers both the file as written and its integer kernels.

ONNX Runtime's default session rewrites what lies between these nodes, and first removes steps that do nothing. So this
follows which dequantised tensors lead to each value, and allows for whatever a rewrite may change, or refuses.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from math import prod

import onnx
import torch
from torch import Tensor

from certlight.certify.errors import UnsupportedError
from certlight.certify.graph.comparison import compare, described, once
from certlight.certify.graph.onnx_grids import BYTES, Grid
from certlight.certify.graph.onnx_integer_kernels import LAYERS, WEIGHTS_ONLY, Sums, bias_error, sums_of
from certlight.certify.graph.onnx_nodes import Named, Runtime, attributes_of, by_rule
from certlight.certify.graph.ops.base import ROUNDOFF
from certlight.certify.graph.tracer import graph_of, untraced

_STANDARD = ("", "ai.onnx")
# Each of their results is one of their first operand's values, or 0.
_PICKING = {"Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"}
_PICKING |= {"Slice", "Split", "Gather", "DepthToSpace", "SpaceToDepth", "MaxPool", "Relu"}
_REMOVABLE = _PICKING | {"Clip", "Pad", "Cast", "CastLike"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Sum"}
# Their integer kernels work in float32 on whole numbers up to 255, or look up a table that was made so.
_IN_FLOATS = {"Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid"}
# The runtime has no integer kernels for these.
_AS_WRITTEN = {"Tanh", "Erf", "Gelu", "HardSigmoid", "HardSwish", "PRelu", "Elu", "ReduceMean", "BatchNormalization"}
_COVERED = _REMOVABLE | _ARITHMETIC | _IN_FLOATS | _AS_WRITTEN

_KERNEL_ERROR = 32 * 256 * ROUNDOFF  # of one in `_IN_FLOATS`, in steps of each operand and of its result
_MOST_STEPS = 2**30  # a kernel may round its result to 32 bits before it saturates it, and then ends at the wrong end
_SCALES = (2.0**-20, 2.0**20)  # the runtime drops a Clip whose limits are within 2⁻²³ of a grid's ends


@dataclass(frozen=True)
class _Origin:
    """How a tensor of floats comes from dequantised ones."""

    grids: tuple[Grid, ...] = ()  # of those that lead to it with no layer between
    grid: Grid | None = None  # on which it lies itself
    is_bare: bool = False  # the runtime may remove all steps since it was dequantised, or move them elsewhere
    error: float = 0.0  # that an integer kernel may have added, if it is quantised next
    largest: float = 0.0  # the magnitude that such a kernel's result may have before it saturates
    uncovered: str = ""  # a step that leads to it, and that cannot be certified if it is quantised next
    sums: tuple[Sums, ...] = ()  # of the integer kernel that gives it, which may still take in a bias


_PLAIN = _Origin()


@dataclass(frozen=True)
class _Integers:
    """A quantised tensor that depends on the input. It becomes part of the graph only when it is dequantised."""

    source: str
    grid: Grid
    steps: tuple[tuple[onnx.NodeProto, Named], ...]  # the nodes since the source, with their operands


@dataclass
class Quantisation:
    """What is known of the values of one graph, by their names."""

    proto: onnx.ModelProto
    _origins: dict[str, _Origin] = field(default_factory=dict)
    _integers: dict[str, _Integers] = field(default_factory=dict)
    _dequantised: dict[str, tuple[Tensor, Grid]] = field(default_factory=dict)  # by the integers' name

    def reads(self, node: onnx.NodeProto, varying: set[str]) -> bool:
        """Whether the node is one for `run`."""
        if node.op_type == "QuantizeLinear" and node.domain in _STANDARD:
            return not varying.isdisjoint(node.input)
        return node.op_type != "Shape" and not self._integers.keys().isdisjoint(node.input)

    def knows(self, node: onnx.NodeProto) -> bool:
        return not self._origins.keys().isdisjoint(node.input)

    def check_output(self, name: str) -> None:
        if name in self._integers:
            raise UnsupportedError("its output is quantised; end it with a DequantizeLinear")

    def run(self, node: onnx.NodeProto, operands: Named, varying: set[str]) -> Named:
        """Integers stand for the floats that they were made from, which have their shape."""
        first, (output, *_) = node.input[0], node.output
        if node.domain not in _STANDARD or not varying.isdisjoint(node.input[1:]):
            raise UnsupportedError("on quantised values; quantise with quant_format=QDQ")
        with untraced():
            integers = self._after(node, operands)
        if node.op_type != "DequantizeLinear":
            self._integers[output] = integers
            return {output: operands[first]}
        if first not in self._dequantised:
            self._dequantised[first] = self._rounded(operands[first], integers)
        values, grid = self._dequantised[first]
        self._origins[output] = _Origin((grid,), grid, is_bare=True)
        return {output: values}

    def _after(self, node: onnx.NodeProto, operands: Named) -> _Integers:
        first = node.input[0]
        if node.op_type == "QuantizeLinear" and first not in self._integers:
            grid = Grid.of(node, operands)
            if grid.dtype not in BYTES or not ((_SCALES[0] <= grid.scale) & (grid.scale <= _SCALES[1])).all():
                raise UnsupportedError("unless it gives int8 or uint8, with scales from 2⁻²⁰ to 2²⁰")
            return _Integers(first, grid, ((node, operands),))
        earlier = self._integers[first]
        grid = earlier.grid
        if node.op_type == "Clip" and not node.attribute:
            grid = grid.clipped(*(operands.get(name) for name in [*node.input, "", ""][1:3]))
        elif node.op_type == "DequantizeLinear":
            if not Grid.of(node, operands, grid.dtype).has_steps_of(grid):
                raise UnsupportedError("with another scale or zero point than the QuantizeLinear before it")
        elif node.op_type != "Identity" and not _casts_to(node, grid.dtype):
            raise UnsupportedError("on quantised values; quantise with quant_format=QDQ")
        return _Integers(earlier.source, grid, (*earlier.steps, (node, operands)))

    def _rounded(self, x: Tensor, integers: _Integers) -> tuple[Tensor, Grid]:
        origin, grid = self._origins.get(integers.source, _PLAIN), integers.grid
        if origin.uncovered:
            raise UnsupportedError(
                f"after {origin.uncovered}, which ONNX Runtime may replace by another function; "
                "leave that node's output in floats (nodes_to_exclude)"
            )
        with untraced():
            self._compare(x, integers)
            own = origin.grid if origin.grid and origin.grid.has_steps_of(grid) else None
        if own and grid.low <= own.low and own.high <= grid.high:
            return x, own
        if origin.is_bare and not all(each.has_steps_of(grid) for each in origin.grids):
            raise UnsupportedError(
                "on values that are quantised twice in a row, which ONNX Runtime merges; give both steps one scale"
            )
        if not origin.largest < _MOST_STEPS * float(grid.scale.min()):
            raise UnsupportedError("with so small a scale for its values that ONNX Runtime may overflow; raise it")
        if origin.error:
            x = _within(x, origin.error + _KERNEL_ERROR * float(grid.scale.max()))
        return grid.rounded(x), grid

    def _compare(self, x: Tensor, integers: _Integers) -> None:
        """With ONNX Runtime running each of the nodes alone."""

        def comparison() -> None:
            runtimes: dict[int, Runtime] = {}

            def source(values: Tensor) -> list[Tensor]:
                for place, (node, operands) in enumerate(integers.steps):
                    operands = operands | {node.input[0]: values}
                    if place not in runtimes:
                        runtimes[place] = Runtime(node, self.proto, operands, node.output)
                    values = runtimes[place](operands)[node.output[0]]
                return [values]

            compare(graph_of(lambda values: [integers.grid.rounded(values)], [x]), source, [x])

        steps = [
            (node.op_type, attributes_of(node), [name and described(operands[name], False) for name in node.input[1:]])
            for node, operands in integers.steps
        ]
        once(Grid, repr((described(x, True), steps, list(self.proto.opset_import))), comparison)

    def follow(self, node: onnx.NodeProto, operands: Named, outputs: Named, varying: set[str]) -> Named:
        """The `outputs` of any other node, with the error that an integer kernel may have in a bias."""
        if node.op_type == "Shape" or not (node.op_type == "DequantizeLinear" or self.knows(node)):
            return outputs
        with untraced():
            if node.op_type == "DequantizeLinear":
                origin, error = _of_constant(node, operands), 0.0
            elif node.op_type in LAYERS and not varying.isdisjoint(node.input):
                origin, error = self._of_layer(node, operands, varying)
            else:
                origin, error = self._of_step(node, operands, varying), self._of_added_bias(node, operands, varying)
        self._origins.update(dict.fromkeys(outputs, origin))
        return {name: _within(value, error) for name, value in outputs.items()} if error else outputs

    def _of_layer(self, node: onnx.NodeProto, operands: Named, varying: set[str]) -> tuple[_Origin, float]:
        x, weight, bias = (self._origins.get(name, _PLAIN) for name in [*node.input, ""][:3])
        if not weight.grids:
            if x.grids and node.input[0] not in varying:
                raise UnsupportedError("with quantised weights on the left; make them its second operand")
            # The runtime quantises the weights of a layer that lies between quantised tensors.
            return _Origin(uncovered=f"a {node.op_type} of quantised values and float weights" if x.grids else ""), 0.0
        if not varying.isdisjoint(node.input[1:]):
            raise UnsupportedError("on two quantised tensors that depend on the input; leave this node in floats")
        if node.op_type != "Conv" and not x.grid:
            raise UnsupportedError(f"with only its weights quantised, since {WEIGHTS_ONLY}")
        if not x.grids:
            return _PLAIN, 0.0
        if not weight.grid or (bias.grids and not bias.grid):
            raise UnsupportedError("on weights that are changed after DequantizeLinear; quantise them as they are used")
        sums = tuple(sums_of(node, grid, operands[node.input[1]], weight.grid) for grid in x.grids)
        given = operands.get([*node.input, ""][2])
        error = max(bias_error(each, given, bias.grid) for each in sums)
        largest = max(float((each.largest * each.unit).max()) for each in sums)
        largest += 0.0 if given is None else float(given.abs().max())
        return _Origin(largest=largest, sums=sums if given is None else ()), error

    def _of_added_bias(self, node: onnx.NodeProto, operands: Named, varying: set[str]) -> float:
        """The runtime takes a constant that is added to a layer for its bias."""
        sums = [each for name in node.input for each in self._origins.get(name, _PLAIN).sums]
        biases = [name for name in operands if name not in varying] if node.op_type in ("Add", "Sum") else []
        errors = (
            bias_error(each, operands[name], self._origins.get(name, _PLAIN).grid) for each in sums for name in biases
        )
        return max(errors, default=0.0)

    def _of_step(self, node: onnx.NodeProto, operands: Named, varying: set[str]) -> _Origin:
        origins = [self._origins.get(name, _PLAIN) for name in node.input]
        grids = tuple(dict.fromkeys(grid for origin in origins for grid in origin.grids))
        uncovered = next((origin.uncovered for origin in origins if origin.uncovered), "")
        if any(origin.is_bare for origin in origins) and not _is_covered(node):
            uncovered = f"a quantised {node.op_type}"
        error = sum(origin.error for origin in origins)
        largest = max(origin.largest for origin in origins)
        if node.op_type in _IN_FLOATS:
            constants = [value for name, value in operands.items() if name not in varying]
            largest = max(largest, _largest_result(node, origins, constants))
            error += _KERNEL_ERROR * sum(float(grid.scale.abs().max()) for grid in grids)
        stepped = _Origin(grids, self._grid_after(node, origins), error=error, largest=largest, uncovered=uncovered)
        if not _is_removable(node, {name: value for name, value in operands.items() if name not in varying}):
            return stepped
        sums = tuple(each for origin in origins for each in origin.sums)
        return replace(stepped, is_bare=any(origin.is_bare for origin in origins), sums=sums)

    def _grid_after(self, node: onnx.NodeProto, origins: list[_Origin]) -> Grid | None:
        grid = origins[0].grid
        if not grid:
            return None
        if node.op_type == "Concat" and grid.is_uniform:
            alike = [origin.grid for origin in origins if origin.grid and origin.grid.has_steps_of(grid)]
            low, high = min(each.low for each in alike), max(each.high for each in alike)
            return replace(grid, low=low, high=high) if len(alike) == len(origins) else None
        if node.op_type == "Transpose" and not grid.is_uniform:
            scale, zero = (
                by_rule(node, self.proto, {node.input[0]: each})[node.output[0]] for each in (grid.scale, grid.zero)
            )
            return replace(grid, scale=scale, zero=zero)
        return grid if node.op_type == "Identity" or (node.op_type in _PICKING and grid.is_uniform) else None


def _largest_result(node: onnx.NodeProto, origins: list[_Origin], constants: list[Tensor]) -> float:
    """Of a kernel in `_IN_FLOATS`. A constant counts too, since it may be taken into a layer as its bias."""
    operands = [256 * max((float(grid.scale.abs().max()) for grid in each.grids), default=0.0) for each in origins]
    if node.op_type == "Mul":
        return prod(operands)
    slope = max(1.0, abs(attributes_of(node).get("alpha", 1.0)))
    added = sum(float(each.abs().max()) for each in constants if each.numel())
    return slope * sum(operands) + added + max(each.largest for each in origins)


def _of_constant(node: onnx.NodeProto, operands: Named) -> _Origin:
    try:
        grid = Grid.of(node, operands, operands[node.input[0]].dtype)
    except UnsupportedError:  # its numbers can still be used, wherever no integer kernel reads them
        scale = operands[node.input[1]].float().abs().max()
        return _Origin((Grid(scale, torch.tensor(0), torch.int64, 0, 0),), is_bare=True)
    return _Origin((grid,), grid, is_bare=True)


def _casts_to(node: onnx.NodeProto, dtype: torch.dtype) -> bool:
    wanted = onnx.TensorProto.UINT8 if dtype == torch.uint8 else onnx.TensorProto.INT8
    return node.op_type == "Cast" and attributes_of(node).get("to") == wanted


def _is_covered(node: onnx.NodeProto) -> bool:
    if node.op_type == "AveragePool":  # the integer kernel lays out such windows in its own way
        attributes = attributes_of(node)
        return not attributes.get("ceil_mode") and set(attributes.get("dilations", [1])) == {1}
    return node.op_type in _COVERED


def _is_removable(node: onnx.NodeProto, constants: Named) -> bool:
    if node.op_type in ("Concat", "Sum") and len(node.input) == 1:
        return True
    if node.op_type in _ARITHMETIC:
        neutral = 1 if node.op_type in ("Mul", "Div") else 0
        return any(bool((value == neutral).all()) for value in constants.values())
    return node.op_type in _REMOVABLE


def _within(x: Tensor, error: float) -> Tensor:
    """`x` plus M − M. That is exactly 0, but the bounds charge each sum for rounding at the size of M.

    That charge is at least 32 roundoffs of M, which is the `error`. No pass may cancel the two, since that would also
    change what a float32 run gives.
    """
    large = float(torch.tensor(error / (32 * ROUNDOFF), dtype=torch.float32))
    return x + (x * 0 + large - large)
