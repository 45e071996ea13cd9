"""What a traced call may do with booleans and integers that depend on the input: make, compare and move them."""

from dataclasses import replace

import torch

from certlight.certify.errors import UnsupportedError
from certlight.certify.graph.builder import Value
from certlight.certify.graph.calls import WHOLE, Call
from certlight.certify.graph.graph import Node
from certlight.certify.graph.rules import GIVE_WHOLE_NUMBERS, RULES

# Each name stands for all the functions that share its rule. All their tensors are operands.
_ARITHMETIC = "where add sub rsub mul div __rdiv__ cat stack maximum minimum"


def check_operands(call: Call) -> None:
    """torch reads an integer tensor as a shape or an axis too, and a rule would not notice."""
    takes_them = call.rule in GIVE_WHOLE_NUMBERS or any(call.rule is RULES[name] for name in _ARITHMETIC.split())
    first = call.args[0] if call.args else None
    if not takes_them and any(each.whole and each is not first for each in call.leaves(Value)):
        raise UnsupportedError("with an integer argument that depends on the input")


def typed(results: list[Value], dtype: torch.dtype, call: Call, nodes: list[Node]) -> list[Value]:
    """The `results` of a call that added these `nodes`, marked with their type if it is whole.

    Arithmetic on integers wraps around and rounds in its own ways, so it is refused.
    """
    if dtype not in WHOLE:
        return [replace(value, whole=None) if value.whole else value for value in results]
    only_moves = all(op.affine and not op.roundoffs for op, _ in nodes)
    if call.rule not in GIVE_WHOLE_NUMBERS and not (only_moves and all(v.whole == dtype for v in call.leaves(Value))):
        raise UnsupportedError("with a result that is not a float32 or float64 tensor")
    return [replace(value, whole=dtype) for value in results]
