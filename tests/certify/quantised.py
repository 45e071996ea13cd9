"""A fuzzer of ONNX files with QuantizeLinear and DequantizeLinear, in the forms that ONNX Runtime rewrites.

The truth is the runtime, both in its default session and with the file as written. Bounds at a point are far narrower
than a step, so they miss any rewrite that moves a value to another level.
"""

import random
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from certlight import Box, InputError, Within, bounds, check, load_onnx, verify

CHANNELS, SIDE = 3, 4


class File:
    """Each method adds nodes, and returns the name of their result."""

    def __init__(self, seed=0, signed=False):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants, self.signed = [], [], signed

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, kind, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(kind, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def quantised(self, x, scale, zero=128, **axis):
        grid = np.float32(scale), np.int8(np.subtract(zero, 128)) if self.signed else np.uint8(zero)
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *grid, **axis), *grid, **axis)

    def dequantised(self, integers, scale, zero=0, axis=0):
        scale = np.float32(scale)
        return self.node("DequantizeLinear", integers, scale, np.full(scale.shape, zero, integers.dtype), axis=axis)

    def save(self, path, shape, opset=19):
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
        graph = helper.make_graph(self.nodes, "net", [x], [onnx.ValueInfoProto(name=self.nodes[-1].output[0])])
        graph.initializer.extend(self.constants)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9), path)
        return path


def runs(path, x):
    """The outputs of the default session, and those of the file as written."""
    found = []
    for level in ("ORT_ENABLE_ALL", "ORT_DISABLE_ALL"):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(path, options)
        found.append([session.run(None, {"x": row[None]})[0].ravel() for row in x.numpy()])
    return torch.tensor(np.array(found)).double()


def draw_grid(file):
    """Scales with simple ratios put many values right on a jump."""
    scale = file.random.choice([0.01, 0.02, 0.03, 2**-5, file.random.uniform(0.005, 0.05)])
    return scale, file.random.choice([0, 128, file.random.randrange(256)])


def weights(file, shape, axis):
    """With their scales. Signed ones sometimes have all 8 bits, and may then saturate."""
    channels = file.random.choice([(), (shape[axis],)])
    scale = np.float32(file.numbers.uniform(1, 2, channels) / 64 / np.sqrt(np.prod(shape) / shape[axis]))
    if not file.signed and file.random.random() < 0.4:
        return file.dequantised(file.numbers.integers(0, 256, shape, np.uint8), scale / 2, 120, axis), scale / 2
    most = file.random.choice([64] * 9 + [127])
    return file.dequantised(file.numbers.integers(-most, most + 1, shape, np.int8), scale, 0, axis), scale


def bias(file, count, unit):
    values = file.numbers.normal(0, 0.3, count).astype(np.float32)
    if file.random.random() < 0.5:
        return values
    return file.dequantised((values / unit).astype(np.int32), unit * np.float32(file.random.choice([1] * 19 + [1.005])))


def convolution(file, x, scale):
    group = file.random.choice([1, 1, CHANNELS])
    weight, unit = weights(file, (CHANNELS, CHANNELS // group, 3, 3), 0)
    return file.node("Conv", x, weight, bias(file, CHANNELS, unit * np.float32(scale)), pads=[1] * 4, group=group)


def dense(file, x, scale):
    kind = file.random.choice(["Gemm", "transposed", "MatMul", "MatMul and Add"])
    shape, axis = ((5, CHANNELS * SIDE**2), 0) if kind == "transposed" else ((CHANNELS * SIDE**2, 5), 1)
    weight, unit = weights(file, shape, axis)
    if kind in ("Gemm", "transposed"):
        return file.node("Gemm", x, weight, bias(file, 5, unit * np.float32(scale)), transB=1 - axis)
    product = file.node("MatMul", x, weight)
    return product if kind == "MatMul" else file.node("Add", product, bias(file, 5, unit * np.float32(scale)))


def other(file, x):
    if file.random.random() < 0.3:
        integers = file.numbers.integers(0, 100, (CHANNELS, 1, 1), np.int8 if file.signed else np.uint8)
        return file.dequantised(integers, draw_grid(file)[0], 50)
    return file.quantised(file.node("Tanh", x), *draw_grid(file))


def step(file, x, scale):
    """It keeps the shape."""
    node, choice = file.node, file.random.choice
    window = {"kernel_shape": [3, 3], "pads": [1] * 4}
    steps = [
        *[lambda: convolution(file, x, scale)] * 3,
        lambda: node("Relu", convolution(file, x, scale)),
        lambda: node("Clip", convolution(file, x, scale), np.float32(0), np.float32(255 * 0.01)),
        lambda: node("MaxPool", node("Relu", convolution(file, x, scale)), **window),
        lambda: node("Conv", x, file.numbers.normal(size=(CHANNELS, CHANNELS, 1, 1)).astype(np.float32)),
        lambda: node(choice(["Add", "Add", "Mul", "Sub"]), x, other(file, x)),
        lambda: node("Add", x, file.quantised(node("GlobalAveragePool", x), *draw_grid(file))),
        lambda: node("AveragePool", x, count_include_pad=choice([0, 1]), **window),
        lambda: node(choice(["Sigmoid", "LeakyRelu", "HardSwish", "Softmax", "Relu", "Identity", "Abs"]), x),
        lambda: node("Mul", x, np.float32(choice([1, 0.5]))),
        lambda: node("Transpose", x, perm=[0, 1, 3, 2]),
        lambda: node("MaxPool", x, **window),
        lambda: halved(file, node("Concat", x, file.quantised(node("Tanh", x), *draw_grid(file)), axis=1)),
    ]
    return choice(steps)()


def halved(file, x):
    ends = ([each] for each in (0, 2 * CHANNELS, 1, 2))
    return file.node("Sigmoid", file.node("Slice", file.quantised(x, *draw_grid(file)), *ends))


def draw_file(seed, path):
    file = File(seed, signed=seed % 3 == 0)
    x = file.quantised("x", *(grid := draw_grid(file)))
    for _ in range(file.random.randint(0, 2)):
        y = step(file, x, grid[0])
        grid = grid if file.random.random() < 0.5 else draw_grid(file)
        x = file.quantised(y, *grid)
    if file.random.random() < 0.6:
        flat = file.node("Flatten", x) if file.random.random() < 0.5 else file.node("Reshape", x, [1, -1])
        y = dense(file, file.quantised(flat, *grid) if file.random.random() < 0.5 else flat, grid[0])
        if file.random.random() < 0.7:
            file.quantised(y, *draw_grid(file))
    return file.save(path, (1, CHANNELS, SIDE, SIDE), file.random.choice([13, 19, 21]))


def limited(model, path, centre, seed, folder):
    """The verdict on limits close to what the runtime gives around the `centre`, and whether that contradicts it."""
    corners = centre + 0.02 * (2 * torch.rand(50, *centre.shape[1:]).round() - 1)
    seen = runs(path, corners).flatten(0, 1)
    room = (-1e-4, 0.1, 0.5)[seed // 3 % 3]
    limits = Within(seen.amin(0, keepdim=True) - 1, seen.amax(0, keepdim=True) + room)
    box = Box(centre - 0.02, centre + 0.02)
    (record,) = verify(model, box, limits, attack=False, search="branching", timeout=0.3, proofs=folder)
    if record.verdict != "certified":
        return record.verdict, []
    return "certified", ["false certificate"] * (room < 0) + ["unconfirmed"] * (not check(folder).holds)


def fuzz(seed, points=200, verifies=True):
    """Counts by outcome, and a line for each fault."""
    torch.manual_seed(seed)
    x = torch.randn(points, CHANNELS, SIDE, SIDE) * 2 * torch.rand(points, 1, 1, 1)
    with TemporaryDirectory() as folder:
        path = draw_file(seed, Path(folder, "net.onnx"))
        try:
            model = load_onnx(path)
            low, high = bounds(model, x, x, "ibp", arithmetic="float32")
        except InputError as error:  # the comparisons are only the last guard
            is_late = "differ" in str(error)
            return Counter([("quantised", "refused")]), [f"refused late: quantised, seed {seed}: {error}"] * is_late
        found = runs(path, x)
        faults = ["false bound"] * bool(((found < low) | (found > high)).any())
        outcome = "enclosed"
        if verifies:
            outcome, more = limited(model, path, x[:1], seed, Path(folder, "proofs"))
            faults += more
    return Counter([("quantised", outcome)]), [f"{fault}: quantised, seed {seed}" for fault in faults]
