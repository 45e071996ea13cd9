"""ONNX's RNN, GRU and LSTM, as the cells of torch's layers.

ONNX Runtime's tanh and sigmoid are rational functions here, which the tests find within half of a curve's allowance.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from certlight.certify.errors import UnsupportedError
from certlight.certify.graph.recurrent import CELLS, Cell, Step, gru_that_resets_first, step_of, sweep, with_one
from certlight.certify.graph.rules.onnx_operators import Flag, add_folded

Direction = Literal["forward", "reverse", "bidirectional"]

# For each of torch's gates, its place among ONNX's.
_GRU_GATES = [1, 0, 2]
_LSTM_GATES = [0, 2, 3, 1]


def _steps(
    cells: list[Cell], gates: list[int], of_input: Tensor, of_state: Tensor, biases: Tensor | None
) -> list[Step]:
    """One for each direction."""
    rows = torch.arange(of_input.shape[1]).view(len(gates), -1)[gates].flatten()
    parts = [of_input, of_state, *([] if biases is None else biases.chunk(2, 1))]
    return [step_of(cells[way], *(part[way][rows] for part in parts)) for way in range(len(of_input))]


def _unrolled(
    x: Tensor, lengths: Tensor | None, steps: list[Step], starts: list[Tensor | None], size: int, direction: Direction
) -> tuple[Tensor, ...]:
    """The hidden values of every step, and then each part of the last state."""
    if lengths is not None and (lengths != len(x)).any():
        raise UnsupportedError("on sequences that end early")
    inputs = with_one(x).unbind()
    sequences = []
    ends = []
    for way, step in enumerate(steps):
        state = tuple(x.new_zeros(x.shape[1], size) if start is None else start[way] for start in starts)
        hidden, end = sweep(step, inputs, state, backward=way > 0 or direction == "reverse")
        sequences.append(torch.stack(hidden))
        ends.append(end)
    return torch.stack(sequences, 1), *(torch.stack(parts) for parts in zip(*ends, strict=True))


def _check_activations(given: Sequence[bytes], usual: list[bytes], directions: int) -> None:
    if given and [name.lower() for name in given] != usual * directions:
        raise UnsupportedError("with other activations than the usual ones")


def _plain_cell(activation: bytes) -> Cell:
    if activation.lower() not in (b"tanh", b"relu"):
        raise UnsupportedError("with an activation other than Tanh and Relu")
    return CELLS[f"rnn_{activation.lower().decode()}"]


def rnn(
    x: Tensor,
    of_input: Tensor,
    of_state: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    start: Tensor | None = None,
    /,
    *,
    hidden_size: int,
    activations: Sequence[bytes] = (b"Tanh", b"Tanh"),
    direction: Direction = "forward",
    layout: Literal[0] = 0,
) -> tuple[Tensor, ...]:
    steps = _steps([_plain_cell(name) for name in activations[: len(of_input)]], [0], of_input, of_state, biases)
    return _unrolled(x, lengths, steps, [start], hidden_size, direction)


def gru(
    x: Tensor,
    of_input: Tensor,
    of_state: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    start: Tensor | None = None,
    /,
    *,
    hidden_size: int,
    activations: Sequence[bytes] = (),
    direction: Direction = "forward",
    layout: Literal[0] = 0,
    linear_before_reset: Flag = 0,
) -> tuple[Tensor, ...]:
    _check_activations(activations, [b"sigmoid", b"tanh"], len(of_input))
    cell = CELLS["gru"] if linear_before_reset else gru_that_resets_first
    steps = _steps([cell] * 2, _GRU_GATES, of_input, of_state, biases)
    return _unrolled(x, lengths, steps, [start], hidden_size, direction)


def lstm(
    x: Tensor,
    of_input: Tensor,
    of_state: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    start: Tensor | None = None,
    start_memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    /,
    *,
    hidden_size: int,
    activations: Sequence[bytes] = (),
    direction: Direction = "forward",
    input_forget: Literal[0] = 0,
    layout: Literal[0] = 0,
) -> tuple[Tensor, ...]:
    if peepholes is not None and peepholes.any():
        raise UnsupportedError("with peepholes")
    _check_activations(activations, [b"sigmoid", b"tanh", b"tanh"], len(of_input))
    steps = _steps([CELLS["lstm"]] * 2, _LSTM_GATES, of_input, of_state, biases)
    return _unrolled(x, lengths, steps, [start, start_memory], hidden_size, direction)


add_folded(RNN=rnn, GRU=gru, LSTM=lstm)
