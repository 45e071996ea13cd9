"""LSTM, GRU and RNN, step by step, with the arguments of torch's functions. ONNX's layers use the same cells.

A fused kernel may add up a gate's two products and two biases in any order. torch's own decompositions make two sums
of them, which would not cover that. Here each gate is one sum, in which the first bias is the weight of an input of 1.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.certify.errors import UnsupportedError

State = tuple[Tensor, ...]  # the output comes first
Step = Callable[[Tensor, State], State]  # its input ends in a 1
Cell = Callable[[Tensor, Tensor, Tensor | None], Step]  # from the input's weights, and the state's weights and bias


def _sum_of_both(on_input: Tensor, on_state: Tensor, bias: Tensor | None) -> Callable[[Tensor, Tensor], Tensor]:
    weight = torch.cat([on_input, on_state], 1)
    return lambda x, h: F.linear(torch.cat([x, h], -1), weight, bias)


def _plain(activation: Callable[[Tensor], Tensor], on_input: Tensor, on_state: Tensor, bias: Tensor | None) -> Step:
    total = _sum_of_both(on_input, on_state, bias)
    return lambda x, state: (activation(total(x, state[0])),)


def _lstm(on_input: Tensor, on_state: Tensor, bias: Tensor | None) -> Step:
    gates = _sum_of_both(on_input, on_state, bias)

    def step(x: Tensor, state: State) -> State:
        write, keep, new, show = gates(x, state[0]).chunk(4, -1)
        memory = keep.sigmoid() * state[1] + write.sigmoid() * new.tanh()
        return show.sigmoid() * memory.tanh(), memory

    return step


def _blended(keep: Tensor, h: Tensor, new: Tensor) -> State:
    """This form is charged enough to cover the other that kernels use, new + keep · (h − new)."""
    return ((1 - keep) * new + keep * h,)


def _gru(on_input: Tensor, on_state: Tensor, bias: Tensor | None) -> Step:
    width = on_state.shape[1]
    gates_on_input, new_on_input = on_input.split([2 * width, width])
    sums = _sum_of_both(F.pad(gates_on_input, (0, 0, 0, width)), on_state, bias)
    # A kernel may start the sum of the input's terms from the state's share.
    new = _sum_of_both(new_on_input, torch.eye(width).to(on_input), None)

    def step(x: Tensor, state: State) -> State:
        (h,) = state
        gates, from_state = sums(x, h).split([2 * width, width], -1)
        reset, keep = gates.sigmoid().chunk(2, -1)
        return _blended(keep, h, new(x, reset * from_state).tanh())

    return step


def gru_that_resets_first(on_input: Tensor, on_state: Tensor, bias: Tensor | None) -> Step:
    """ONNX's default, which resets the state before the state's weights apply."""
    gates, new = (
        _sum_of_both(on_input[rows], on_state[rows], None if bias is None else bias[rows])
        for rows in (slice(2 * on_state.shape[1]), slice(2 * on_state.shape[1], None))
    )

    def step(x: Tensor, state: State) -> State:
        (h,) = state
        reset, keep = gates(x, h).sigmoid().chunk(2, -1)
        return _blended(keep, h, new(x, reset * h).tanh())

    return step


def step_of(cell: Cell, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None) -> Step:
    return cell(F.pad(w_ih, (0, 1)) if b_ih is None else torch.cat([w_ih, b_ih[:, None]], 1), w_hh, b_hh)


def with_one(x: Tensor) -> Tensor:
    return F.pad(x, (0, 1), value=1.0)


def one_step(cell: Cell, input: Tensor, hx: Any, *weights: Any) -> State:
    return step_of(cell, *weights)(with_one(input), (hx,) if isinstance(hx, Tensor) else tuple(hx))


def sweep(
    step: Step, inputs: Sequence[Tensor], state: State, backward: bool, projection: Tensor | None = None
) -> tuple[list[Tensor], State]:
    """The output for each of the inputs, in their order, and the last state."""
    order = -1 if backward else 1
    outputs = []
    for x in inputs[::order]:
        state = step(x, state)
        if projection is not None:
            state = (F.linear(state[0], projection), *state[1:])
        outputs.append(state[0])
    return outputs[::order], state


def all_steps(
    cell: Cell,
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> State:
    if not isinstance(has_biases, bool):
        raise UnsupportedError("on a packed sequence")
    if train and dropout and num_layers > 1:
        raise UnsupportedError("with dropout that is on")
    starts = list(zip(*(part.unbind() for part in ([hx] if isinstance(hx, Tensor) else hx)), strict=True))
    each, unprojected = len(params) // len(starts), 4 if has_biases else 2
    time = 1 if batch_first else 0
    # Steps stay apart between layers, since a stack costs a node for each of them.
    inputs: Sequence[Tensor] = with_one(input).unbind(time)
    ends: list[State] = []
    for layer in range(num_layers):
        directions = []
        for backward in (False, True) if bidirectional else (False,):
            weights = params[len(ends) * each :][:each]
            projection = weights[-1] if each > unprojected else None
            hidden, end = sweep(step_of(cell, *weights[:unprojected]), inputs, starts[len(ends)], backward, projection)
            directions.append(hidden)
            ends.append(end)
        outputs = [torch.cat(both, -1) for both in zip(*directions, strict=True)]
        if layer + 1 < num_layers:
            inputs = [with_one(output) for output in outputs]
    return torch.stack(outputs, time), *(torch.stack(part) for part in zip(*ends, strict=True))


CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": partial(_plain, torch.tanh),
    "rnn_relu": partial(_plain, torch.relu),
}
