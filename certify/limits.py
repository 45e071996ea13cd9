"""The sizes past which input is refused, before it can take memory or time without end. Imports no torch."""

import gzip
from collections.abc import Sequence
from math import prod
from pathlib import Path

from certlight.certify.errors import LimitError

MAX_INPUTS = 2**24  # numbers in one sample
MAX_TENSOR = 2**28  # numbers in any tensor that an ONNX file computes for one sample
MAX_OUTPUTS = 2**12  # of a network that gets deterministic certificates: each is compared with each
MAX_CLASSES = 100_000  # to train on
MAX_CATEGORIES = 1_000  # of one column


def check_sample(what: str, shape: Sequence[int], remedy: str = "shrink it (--resize)") -> None:
    if prod(shape) > MAX_INPUTS:
        raise LimitError(f"{what} has the shape {tuple(shape)}, past the limit of {MAX_INPUTS:,} numbers; {remedy}")


def check_outputs(outputs: int) -> None:
    if outputs > MAX_OUTPUTS:
        raise LimitError(
            f"the network has {outputs:,} outputs, past the limit of {MAX_OUTPUTS:,} for bounds; certify by smoothing"
        )


def check_comparisons(count: int) -> None:
    if count > MAX_OUTPUTS:
        raise LimitError(f"the property has {count:,} comparisons, past the limit of {MAX_OUTPUTS:,}; ask it in parts")


def read_at_most(path: Path, limit: int) -> bytes:
    """A file's content, unpacked if it is gzipped."""
    with path.open("rb") as file:
        content = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        if file.seekable():  # measured first, so that a refusal takes no memory
            content.seek(limit)
            too_long = bool(content.read(1))
            content.seek(0)
            data = b"" if too_long else content.read()
        else:
            too_long = len(data := content.read(limit + 1)) > limit
    if too_long:
        raise LimitError(f"it holds over {limit // 2**20:,} MiB, which is the limit; check that it is the right file")
    return data
