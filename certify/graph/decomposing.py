"""Traces a call that has no rule, by tracing its decomposition on copies of its operands."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from certlight.certify.errors import UnsupportedError
from certlight.certify.graph.builder import Builder, Value
from certlight.certify.graph.calls import FLOATS, Call, check_results, parts
from certlight.certify.graph.decompositions import assign, decomposition
from certlight.certify.graph.memory import memory_of, run_without_overlap
from certlight.certify.graph.recurrent import CELLS

# The input may be assigned to a constant that one of these has just made. Any other may outlive the call.
_NEW = {"zeros", "ones", "full", "eye", "clone", "repeat", "tensor"}
_NEW |= {"new_tensor", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"}


class Tracer(Protocol):
    builder: Builder

    def varies(self, tensor: Any) -> bool: ...

    def value(self, argument: Any) -> Any: ...

    def track(self, tensor: Tensor, value: Value | None) -> None: ...

    def operands(self, call: Call) -> list[Tensor]: ...

    def compare(self, call: Call, results: Sequence[int]) -> None: ...

    def following_steps(self) -> AbstractContextManager[None]: ...


class Decomposer:
    def __init__(self) -> None:
        self._new = WeakIdKeyDictionary()  # the constants that may be assigned to

    def note_constant(self, name: str, constant: Any) -> None:
        """One that torch's function of this name has made."""
        if name in _NEW:
            self._new[constant] = True

    def assign(self, tracer: Tracer, args: Any, kwargs: dict[str, Any]) -> None:
        target = args[0]
        # A tensor that NumPy can see is not resizable.
        if not tracer.varies(target) and not (target in self._new and target.untyped_storage().resizable()):
            raise UnsupportedError("on a constant that is not new (start from torch.zeros or a clone)")
        decompose(tracer, Call(assign, None, args, kwargs), "assign")


def decompose(tracer: Tracer, call: Call, name: str) -> Any:
    """The network gets the call's own results, so that they share memory as they do in any other run."""
    call.map(tracer.value)  # refuses every operand that has none
    operands = tracer.operands(call)
    if any(tracer.value(operand).whole for operand in operands) and not name.startswith("masked_fill"):
        raise UnsupportedError("on booleans or integers that depend on the input")
    first_node = len(tracer.builder.nodes)
    stand_ins = _stand_ins(tracer, call, operands)
    if name in CELLS:
        tracer.builder.mark_recurrent(first_node)
    varying = [i for i, part in enumerate(stand_ins) if tracer.varies(part)]
    check_results([stand_ins[i] for i in varying], FLOATS)
    made = {i: tracer.value(stand_ins[i]) for i in varying}
    tracer.compare(call, varying)
    return _run_as(tracer, call, made)


def _stand_ins(tracer: Tracer, call: Call, operands: list[Tensor]) -> list[Any]:
    """The results of the call's decomposition."""
    try:
        steps = decomposition(call, operands)
        with tracer.following_steps():
            return parts(steps([operand.clone() for operand in operands]))
    except UnsupportedError:
        raise
    except (TypeError, IndexError, ValueError, RuntimeError):
        raise UnsupportedError("with these arguments") from None


def _run_as(tracer: Tracer, call: Call, made: dict[int, Value]) -> Any:
    """Runs the call itself, and gives its results the values that were `made` for their places."""
    given = {memory_of(tensor) for tensor in call.leaves(Tensor) if not tracer.varies(tensor)}
    result = run_without_overlap(call)
    for i, tensor in enumerate(parts(result)):
        if i not in made:
            if not isinstance(tensor, Tensor) or memory_of(tensor) not in given:  # but for a view of a constant
                raise UnsupportedError("with these arguments")
        elif tensor.dtype not in FLOATS or tensor.shape != made[i].size:
            raise UnsupportedError("with these arguments")
        elif call.function is not assign and memory_of(tensor) in given:
            raise UnsupportedError("in place on a constant")
        else:
            tracer.track(tensor, made[i])
    return result
