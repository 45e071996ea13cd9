"""The one place where ONNX Runtime is imported and started."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, as the library starts

import onnx
import onnxruntime


def start_session(serialised: bytes, as_written: bool = True, rewritten: Path | None = None) -> Any:
    """ONNX Runtime on one core, reporting to nobody. Unless `as_written`, it may merge operators, as by default."""
    onnxruntime.disable_telemetry_events()  # for a program that imported it before we did
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if rewritten:
        options.optimized_model_filepath = str(rewritten)
    return onnxruntime.InferenceSession(serialised, options, ["CPUExecutionProvider"])


def default_kernels(serialised: bytes) -> list[str]:
    """The operators that the default session runs for a file."""
    with TemporaryDirectory() as folder:
        start_session(serialised, as_written=False, rewritten=(path := Path(folder, "rewritten.onnx")))
        return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]
