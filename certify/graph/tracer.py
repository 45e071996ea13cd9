"""Records the torch functions that a network calls on its input.

Watching the calls, and not the modules, sees through hooks, pruning, parametrisations and subclasses. A tensor that
the tracer did not see being made counts as a constant, so whatever could make one from the input must be refused.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from certlight.certify.errors import UnsupportedError
from certlight.certify.graph import whole_numbers
from certlight.certify.graph.builder import Builder, Value
from certlight.certify.graph.calls import FLOATS, WHOLE, Call, check_results, parts
from certlight.certify.graph.comparison import Operation, compare, described, flattened, once, unflattened
from certlight.certify.graph.constants import WEIGHT_NORM, Constants
from certlight.certify.graph.decomposing import Decomposer, decompose
from certlight.certify.graph.decompositions import assign, may_decompose
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.kernels import KernelWatch
from certlight.certify.graph.memory import memory_of, run_without_overlap
from certlight.certify.graph.modules import run_graph
from certlight.certify.graph.rules import ONLY_ON_THE_INPUT, RULES, load_rules

# These learn nothing about the values of their first argument,
_METADATA = {"shape", "size", "dim", "ndim", "ndimension", "numel", "__len__", "device", "dtype", "is_cuda", "is_cpu"}
_METADATA |= {"is_contiguous", "is_floating_point", "is_complex", "requires_grad", "is_nested", "layout", "stride"}
_METADATA |= {"new_tensor", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"}
_METADATA |= {"is_meta", "is_sparse", "empty_like", "new_empty"}
# and these nothing about those of the others.
_TEMPLATES = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_TORCH_MODULES = {None, "torch", "torch._C", "torch._C._nn", "torch._tensor", "torch.functional", "torch.nn.functional"}
_TORCH_MODULES |= {"torch._C._linalg", "torch._C._special", "torch._ops.aten", run_graph.__module__}


class Refusal(UnsupportedError):
    """`what` names the call that has no rule, and `place` the layer that makes it."""

    what = ""
    place = ""


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", repr(function))
    return str(function.__self__.__name__ if name == "__get__" else name)


def is_about_no_values(function: Any) -> bool:
    """Whether it asks only for a tensor's shape, type or device, or makes a constant that has those."""
    return name_of(function) in _METADATA


def _place() -> str:
    """The innermost module that is running, and its name in the outermost."""
    selves = (info.frame.f_locals.get("self") for info in inspect.stack(0) if info.function == "forward")
    modules = [module for module in selves if isinstance(module, nn.Module) and not hasattr(module, "unnamed")]
    if not modules:
        return "the network"
    name = next((name for name, module in modules[-1].named_modules() if module is modules[0]), "")
    return f"layer {name!r} ({type(modules[0]).__name__})" if name else type(modules[0]).__name__


def _refusal(what: str) -> Refusal:
    place = _place()
    refusal = Refusal(f"{place} uses {what}, which the bounds do not support; replace it, or certify by smoothing")
    refusal.what = what
    refusal.place = place
    return refusal


def _subclasses(tensors: list[Tensor]) -> set[type]:
    return {type(tensor) for tensor in tensors} - {Tensor, nn.Parameter}


def _ends_of_slices(leaves: list[Any]) -> list[Any]:
    return [end for leaf in leaves if isinstance(leaf, slice) for end in (leaf.start, leaf.stop, leaf.step)]


class _Tracer(TorchFunctionMode):
    takes_graphs = True

    def __init__(self, x: Tensor, dtype: torch.dtype, guarded: bool) -> None:
        super().__init__()
        self.builder = Builder(tuple(x.shape[1:]), x.device, dtype)
        self.guarded = guarded
        self.gradients = torch.is_grad_enabled()
        # A graph in float32 is for training, and proves nothing.
        self.constants = Constants(self.builder, graph_of) if dtype == torch.float64 else None
        # Holding a tensor keeps its id and its memory from being reused. Positions, as of a maximum, have no value.
        self.traced: dict[int, tuple[Tensor, int, Value | None]] = {}
        self.memories: set[int] = set()
        self.decomposer = Decomposer()
        self.refusal: Refusal | None = None
        self.busy = False
        self.track(x, Value(0, tuple(x.shape)))

    def track(self, tensor: Tensor, value: Value | None) -> None:
        self.traced[id(tensor)] = (tensor, tensor._version, value)
        self.memories.add(memory_of(tensor) or -1)

    def varies(self, tensor: Any) -> bool:
        return id(tensor) in self.traced

    def value(self, argument: Any) -> Any:
        if id(argument) not in self.traced:
            return argument
        tensor, version, value = self.traced[id(argument)]
        if tensor._version != version:
            raise UnsupportedError("on a tensor that was changed in place through a view")
        if value is None:
            raise UnsupportedError("on an index that depends on the input")
        return value

    def refuse(self, what: str) -> NoReturn:
        self.refusal = self.refusal or _refusal(what)
        raise self.refusal from None

    @contextmanager
    def _working(self, busy: bool = True) -> Iterator[None]:
        was_busy = self.busy
        self.busy = busy
        try:
            yield
        finally:
            self.busy = was_busy

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if self.busy:
            return func(*args, **kwargs)
        own = getattr(func, "__module__", None) in _TORCH_MODULES
        read = args[:1] if own and name in _TEMPLATES else (args[1:] if own and name in _METADATA else args, kwargs)
        leaves = tree_leaves(read)
        if any(id(end) in self.traced for end in _ends_of_slices(leaves)):
            self.refuse(f"{name} on a slice that depends on the input")
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        constants = [tensor for tensor in tensors if id(tensor) not in self.traced]
        if any(memory_of(tensor) in self.memories for tensor in constants):
            self.refuse(f"{name} on an alias of a tensor that depends on the input")
        rule = RULES.get(name) or RULES.get(name.removesuffix("_"))
        if name == "where" and any(tensor.dtype == torch.bool for tensor in constants):
            rule = None  # a constant condition only moves values
        if len(constants) == len(tensors):
            with self._working() if name in _METADATA or name in _TEMPLATES else nullcontext():
                is_known = (rule and rule not in ONLY_ON_THE_INPUT) or name == WEIGHT_NORM
                if own and is_known and self._follows(constants):
                    result = self._compute_constant(Call(func, rule, args, kwargs))
                else:
                    result = func(*args, **kwargs)
            if own and "out" not in kwargs:
                self.decomposer.note_constant(name, result)
            return result
        if not own or not (rule or name == "__setitem__" or may_decompose(func, name)):
            self.refuse(name)
        if strange := _subclasses(constants):
            self.refuse(f"{name} on a {strange.pop().__name__}")  # a subclass may give the function any meaning
        try:
            with self._working():
                if name == "__setitem__":
                    return self.decomposer.assign(self, args, kwargs)
                call = Call(func, rule, args, kwargs)
                return self._record(call) if rule else decompose(self, call, name)
        except UnsupportedError as error:
            self.refuse(f"{name} {error}".strip())

    def _follows(self, constants: list[Tensor]) -> bool:
        """Whether to remember a call on these. What passes gradients on must stay as it is."""
        if not self.constants or _subclasses(constants) or any(t.layout != torch.strided for t in constants):
            return False
        return not (self.gradients and any(tensor.requires_grad for tensor in constants))

    def _compute_constant(self, call: Call) -> Any:
        assert self.constants
        with self._working():
            snapshot = self.constants.snapshot(call)
        result = call.function(*call.args, **call.kwargs)
        self.constants.remember(snapshot, parts(result))
        return result

    def _record(self, call: Call) -> Any:
        symbolic = call.map(self.value)
        if name_of(call.function) not in _TEMPLATES:
            whole_numbers.check_operands(symbolic)
        target = call.args[0] if call.args else call.kwargs.get("input")
        result = run_without_overlap(call)
        results = parts(result)
        check_results(results, (*FLOATS, *WHOLE))
        if result is target and id(result) not in self.traced:
            raise UnsupportedError("in place on a constant")
        self.builder.running_in = results[0].dtype
        size = tuple(results[0].shape)
        nodes_before = len(self.builder.nodes)
        with untraced() if self.guarded else nullcontext():
            made = self.constants.lower(symbolic, size) if self.constants else symbolic.lower(self.builder, size)
            if not all(isinstance(v, Value) and v.size == t.shape for v, t in zip(made, results, strict=False)):
                raise UnsupportedError("with these arguments")
            made = whole_numbers.typed(made, results[0].dtype, symbolic, self.builder.nodes[nodes_before:])
        if call.function is not run_graph:
            self.compare(call, range(len(made)))
        for i, tensor in enumerate(results):
            self.track(tensor, made[i] if i < len(made) else None)
        return result

    @contextmanager
    def following_steps(self) -> Iterator[None]:
        """Of a call that is being recorded. They are compared and refused as that one call."""
        guarded, refusal = self.guarded, self.refusal
        self.guarded = False
        try:
            with self._working(False), self:
                yield
        except Refusal as step:
            raise UnsupportedError(step.what.partition(" ")[2]) from None
        finally:
            self.guarded, self.refusal = guarded, refusal

    def operands(self, call: Call) -> list[Tensor]:
        return list({id(tensor): tensor for tensor in call.leaves(Tensor) if id(tensor) in self.traced}.values())

    def compare(self, call: Call, results: Sequence[int]) -> None:
        if self.guarded:
            with untraced():
                self._compare(call, results)

    def _compare(self, call: Call, results: Sequence[int]) -> None:
        """The call's graph against the call itself. The CPU's kernels are those whose rounding is known."""
        operands = self.operands(call)

        def source(*fresh: Tensor) -> list[Tensor]:
            again = call.replacing(operands, fresh).map_tensors(Tensor.cpu)
            if call.function is assign:
                again = replace(again, args=(again.args[0].clone(), *again.args[1:]))
            found = again.run()
            return [found[i] for i in results]

        place = {id(tensor): i for i, tensor in enumerate(operands)}
        words = call.map_tensors(lambda tensor: (place.get(id(tensor)), described(tensor, id(tensor) in place)))
        arguments = repr((name_of(call.function), words.args, words.kwargs))
        once(call.rule or call.function, arguments, lambda: compare(graph_of(source, operands), source, operands))


class _Guard(KernelWatch):
    """Sits below the tracer, where TorchScript and compiled extensions pass too, and refuses what it missed."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            if not self.tracer.busy:
                name, leaves = func.overloadpacket.__name__, tree_leaves((args, kwargs))
                if torch.Tag.nondeterministic_seeded in func.tags:
                    self.tracer.refuse(f"random numbers ({name}) in eval mode")
                if any(isinstance(leaf, Tensor) and memory_of(leaf) in self.tracer.memories for leaf in leaves):
                    self.tracer.refuse(f"{name} out of Python's sight, as in TorchScript or an extension")
            return func(*args, **(kwargs or {}))


@contextmanager
def _unvalidated() -> Iterator[None]:
    """A distribution reads its parameters' values, but only to raise an error. That changes no output."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


def trace(
    forward: Callable[[Tensor], Tensor], x: Tensor, dtype: torch.dtype | None = None, *, guarded: bool = False
) -> Graph:
    """The graph of `forward` on inputs like `x`. Gradients flow from it to the live parameters, if they are on.

    Only a `guarded` trace compares each call with its rule, and refuses work that Python does not see.
    """
    load_rules()
    gradients = torch.is_grad_enabled()
    # Inference tensors do not count their changes in place.
    with torch.inference_mode(False), torch.set_grad_enabled(gradients), torch.autocast(x.device.type, enabled=False):
        example = x[:1].detach().clone()
        tracer = _Tracer(example, dtype or x.dtype, guarded)
        try:
            # A module under torch.compile would have the tracer compiled along with it.
            eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
            with eager, _unvalidated(), tracer, _Guard(tracer) if guarded else nullcontext():
                output = forward(example)
        except UnsupportedError:
            raise
        except Exception:
            if not tracer.refusal:
                raise
    if tracer.refusal:  # the network caught it, or wrapped it in another error
        raise tracer.refusal
    if id(output) not in tracer.traced:
        raise UnsupportedError(
            "the network must return one tensor of logits, computed from its input by torch functions"
        )
    try:
        return tracer.builder.finish(tracer.value(output))
    except UnsupportedError as error:
        raise UnsupportedError(f"the network's output rests {error}; return logits made without that") from None


def graph_of(operation: Operation, like: Sequence[Tensor]) -> Graph:
    """The graph of an operation alone, on the CPU, from operands shaped `like` these in one row to its results."""
    example = torch.ones(1, sum(tensor.numel() for tensor in like), dtype=torch.float64, device="cpu")
    with torch.no_grad():
        return trace(lambda row: flattened(operation(*unflattened(row, like))), example)


@contextmanager
def untraced() -> Iterator[None]:
    """For work of our own while a trace is running."""
    with ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(_pop_mode_temporarily())
        with _disable_current_modes():
            yield
