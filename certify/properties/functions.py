"""A user's function of a batch, as a module that can be lowered."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from textwrap import shorten
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from certlight.certify.errors import InputError, LimitError, UnsupportedError
from certlight.certify.graph.modules import device_of, dtype_of, eval_mode, trying
from certlight.certify.properties.comparisons import Comparisons
from certlight.certify.properties.derivatives import Differentiation, written_out
from certlight.certify.properties.formulas import Clauses, Formula
from certlight.certify.properties.sharing import Sharing

UserFunction = Callable[[Tensor], Any]


class _Forms(NamedTuple):
    """Of one function. In a tuple, so that one that is a module does not become a child."""

    own: UserFunction
    followed: UserFunction  # the same, or the kernels that it runs for one input


class Closure(nn.Module):
    """The function's numbers. The modules that it calls are this one's children, so they share its mode and device."""

    unnamed = True  # the tracer's refusals name the user's layers, and not this one
    input_type: Tensor  # empty; it tells the device and the type of the inputs

    def __init__(self, function: UserFunction, example: Tensor) -> None:
        """`example` is a batch of one input."""
        super().__init__()
        if not callable(function):
            raise InputError(f"the model is a {type(function).__name__}; give a torch.nn.Module, or a function")
        self.training = False
        with Differentiation() as differentiation:
            called, example = _called_by(function, example)
        self.called = nn.ModuleList(called)
        self.called.training = False
        self.register_buffer("input_type", example.new_empty(0))
        self.takes_derivatives = differentiation.is_used
        followed = function
        if self.takes_derivatives:
            with eval_mode(self):
                followed = written_out(function, example)
        self._forms = _Forms(function, followed)

    def forward(self, x: Tensor) -> Tensor:
        with Sharing(x):
            return self._forms.followed(x)


class Property(Closure):
    """Its outputs are the differences between the two sides of each comparison in a function that gives booleans."""

    def forward(self, x: Tensor) -> Tensor:
        return self._read(x)[0]

    def _read(self, x: Tensor) -> tuple[Tensor, Formula]:
        # A call meets `Comparisons` first, then `Sharing`, and last the tracer, if one is running.
        with Sharing(x) as sharing, Comparisons(sharing) as comparisons:
            result = self._forms.followed(x)
        formula = comparisons.formula_of(result)
        first, *others = comparisons.differences or [x.reshape(1, -1)[:, :1]]  # a graph needs an output
        return torch.cat([first, *others], 1) if others else first, formula

    def clauses(self, inputs: Tensor) -> Clauses:
        """What must hold of the outputs. At each of some `inputs`, that is compared with the function as it is."""
        with trying(inputs):
            try:
                readings = [self._read(x[None].clone()) for x in inputs]
            except UnsupportedError as error:
                hint = " (autograd may have done that, for the derivative of a call such as clamp or norm)"
                raise UnsupportedError(f"{error}{hint * self.takes_derivatives}") from None
            with torch.enable_grad():
                answers = [bool(self._forms.own(x[None].clone()).all()) for x in inputs]
        try:
            clauses = readings[0][1].if_true()
        except RecursionError:
            raise LimitError("the property is nested too deeply; stack its comparisons, and use all or any") from None
        for (differences, formula), answer in zip(readings, answers, strict=True):
            values = differences.flatten().tolist()
            is_number = all(abs(value) < torch.inf for value in values)
            if formula.if_true() != clauses or (is_number and _hold(clauses, values) != answer):
                raise UnsupportedError("the property's answer is not that of its comparisons; keep no state in it")
        return clauses


def _hold(clauses: Clauses, differences: list[float]) -> bool:
    signed = ([(each.sign * differences[each.difference], each.strict) for each in clause] for clause in clauses)
    return all(any(value > 0 or (value == 0 and not strict) for value, strict in clause) for clause in signed)


def described(function: UserFunction) -> str:
    """Its source on one line, or else its name."""
    try:
        return shorten(inspect.getsource(function), 400)
    except (OSError, TypeError):
        return getattr(function, "__qualname__", type(function).__name__)


class _MisplacedError(Exception):
    """The first module with weights takes its inputs on another device, or in another type."""


def _called_by(function: UserFunction, example: Tensor) -> tuple[list[nn.Module], Tensor]:
    """The outermost modules that a run calls, and the example as they take it."""
    example = example.float()
    try:
        return _run(function, example), example
    except _MisplacedError as error:
        example = example.to(*error.args)
    except InputError:
        with suppress(InputError, _MisplacedError):  # with no model to tell the type, its constants may be float64
            return _run(function, example.double()), example.double()
        raise
    try:
        return _run(function, example), example
    except _MisplacedError:
        raise InputError("the function's models differ in device or in type; move them all to one") from None


def _run(function: UserFunction, example: Tensor) -> list[nn.Module]:
    called: list[nn.Module] = []
    with ExitStack() as stack:

        def meet(module: nn.Module, _: Any = None) -> None:
            if any(module is known for outer in called for known in outer.modules()):
                return
            called.append(module)
            stack.enter_context(eval_mode(module))  # or batch norm would learn from this run
            weights = [each for each in (*module.parameters(), *module.buffers()) if each.is_floating_point()]
            if any(each.element_size() < 4 or each.device.type == "mps" for each in weights):
                raise InputError("a function's models must be in float32 or float64, and on a CPU or on CUDA")
            if weights and (device_of(module), dtype_of(module)) != (example.device, example.dtype):
                raise _MisplacedError(device_of(module), dtype_of(module))

        if isinstance(owner := getattr(function, "__self__", None), nn.Module):
            meet(owner)
        stack.callback(register_module_forward_pre_hook(meet).remove)
        stack.enter_context(torch.random.fork_rng([example.device] if example.is_cuda else []))
        with torch.inference_mode(False), torch.enable_grad(), trying(example):
            function(example.clone())
    return called
