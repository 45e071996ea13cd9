"""A function that takes derivatives, written out as the kernels that it runs, which the tracer can follow.

torch's own `make_fx` does the same, but imports the compiler, which takes longer than most proofs.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from certlight.certify.errors import InputError, UnsupportedError, first_line
from certlight.certify.graph.calls import Call
from certlight.certify.graph.kernels import Recorder, as_kernels
from certlight.certify.graph.memory import memory_of
from certlight.certify.graph.modules import run_graph
from certlight.certify.graph.tracer import is_about_no_values, name_of

_ABOUT_AUTOGRAD = {"grad_fn", "is_leaf", "output_nr", "_version", "is_sparse", "__hash__"}
_WITHOUT_KERNELS = {"apply_", "map_", "map2_"}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _are_tensors(values: Any) -> bool:
    return all(isinstance(leaf, Tensor | None) for leaf in tree_leaves(values))


def _refusal(what: str) -> UnsupportedError:
    return UnsupportedError(f"a function that takes derivatives cannot use {what}; compute on tensors alone")


class Differentiation(TorchFunctionMode):
    """Notices `torch.autograd` and `torch.func`."""

    is_used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad or any(map(torch._C._functorch.is_functorch_wrapped_tensor, _tensors(args))):
            self.is_used = True
        return func(*args, **kwargs or {})


class _Witness:
    """Keeps the first error. A function that catches one would go on as no real run of it does."""

    error: Exception | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error
            raise


class _WithinTorch(TorchFunctionMode):
    """Refuses calls that move values with no kernel. The record would freeze those at the example's."""

    takes_graphs = True

    def __init__(self, witness: _Witness) -> None:
        super().__init__()
        self._witness = witness

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        with self._witness.watching():
            _refuse_unseen_moves(func, args, kwargs)
            with self._also_going_backward() if func is torch.autograd.grad else nullcontext():
                result = func(*args, **kwargs)
            may_leave = is_about_no_values(func) or name in _ABOUT_AUTOGRAD
            if _tensors((args, kwargs)) and not _are_tensors(result) and not may_leave:
                raise _refusal(name)
        return result

    def _also_going_backward(self) -> AbstractContextManager[Any]:
        """A mode is off within the call that it handles, and a user's own `backward` runs within that of `grad`."""
        engine = torch.autograd._engine_run_backward

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            with self:
                return engine(*args, **kwargs)

        return patch.object(torch.autograd, "_engine_run_backward", run_backward)


def _refuse_unseen_moves(func: Any, args: Any, kwargs: Any) -> None:
    name = name_of(func)
    lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
    if name in _WITHOUT_KERNELS or (name in _FROM_LISTS and _tensors(lists)):
        raise _refusal(name)
    if func is run_graph:
        raise UnsupportedError("a function that takes derivatives cannot call an ONNX model; give it in torch")
    if name == "__set__" and func.__self__.__name__ == "data":
        raise UnsupportedError("a function that takes derivatives cannot assign to .data; use a second model")


class _Checked(Recorder):
    """Refuses what would reach the input's values past the record."""

    def __init__(self, examples: list[Tensor], witness: _Witness) -> None:
        super().__init__(examples)
        self._witness = witness
        self._made = set(map(id, examples))
        self._varying = set(map(memory_of, examples))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction(), self._witness.watching():
            varying = [each for each in _tensors((args, kwargs)) if memory_of(each) in self._varying]
            if any(id(each) not in self._made for each in varying):
                raise _refusal("an alias of a tensor that depends on the input")
            result = super().__torch_dispatch__(func, types, args, kwargs)
            if varying and not _are_tensors(result):
                raise _refusal("a tensor that depends on the input as a Python number")
            self._made.update(map(id, _tensors(result)))
            if varying:
                self._varying.update(filter(None, map(memory_of, _tensors(result))))
        return result


def written_out(function: Callable[[Tensor], Any], example: Tensor) -> Callable[[Tensor], Any]:
    """For inputs shaped like `example`. It reads the weights that `function` read, and sees later changes to them."""
    witness = _Witness()

    def watched(x: Tensor) -> Any:
        with torch.enable_grad(), _WithinTorch(witness):
            return function(x)

    with suppress(Exception), witness.watching():
        run = as_kernels(Call(watched, None, (example,), {}), [example], partial(_Checked, witness=witness))
    if isinstance(witness.error, InputError):
        raise witness.error
    if witness.error:
        raise UnsupportedError(f"the function's derivatives cannot be written out: {first_line(witness.error)}")
    return lambda x: run([x])
