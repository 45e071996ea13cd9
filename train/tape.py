"""Records how a trace computes tensors from a network's weights, so that those steps can be repeated without it."""

from collections.abc import Callable, Mapping, Sequence
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from certlight.certify.graph.calls import Call
from certlight.certify.graph.tracer import is_about_no_values, name_of

# These learn only the type and the shape of their other arguments.
_TEMPLATES = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
# These change nothing if they keep the shape, the type and the device.
_CONVERSIONS = {"to", "to_dense", "view", "reshape", "expand"}
# The shapes of their results depend on values, or they copy in a way that fx cannot write out.
_UNREPEATABLE = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "__deepcopy__"}
# What autograd knows of a tensor says nothing about its values.
_BOOKKEEPING = {"_version", "grad_fn", "is_leaf", "is_inference", "untyped_storage", "data_ptr", "__hash__"}


class _Entry(NamedTuple):
    """A tensor that comes from the weights, as it was when the tape saw it made."""

    tensor: Tensor  # held, so that its id is not reused
    node: fx.Node
    version: int
    grad_fn: object


class Tape(TorchFunctionMode):
    """Enter it around a trace. It sees the calls of both the network and the tracer's rules.

    Attributes:
        constants: The tensors from outside that were read, and that are no weights.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.constants: list[Tensor] = []
        self._graph = fx.Graph()
        self._root = nn.Module()
        self._entries: dict[int, _Entry] = {}  # by id, as are the next two: all that comes from the weights
        self._activations: dict[int, Tensor] = {}  # all that comes from the input
        self._seen: dict[int, Tensor] = {}  # all that was met, so that a tensor from outside is noted once
        self._is_complete = True
        for i, weight in enumerate(weights.values()):
            self._note(weight, self._graph.placeholder(f"weight_{i}"))

    def ignore(self, x: Tensor) -> None:
        """Leave out all that is computed from `x`, the network's input."""
        self._activations[id(x)] = x

    def function(self, wanted: Sequence[dict[str, Tensor]]) -> Callable[..., list[dict[str, Any]]] | None:
        """From the weights to the `wanted` tensors, or None if something happened to them that was not recorded."""
        self._graph.output([{name: self._node_of(tensor) for name, tensor in each.items()} for each in wanted])
        if not self._is_complete:
            return None
        self._graph.eliminate_dead_code()
        return fx.GraphModule(self._root, self._graph)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, None, args, kwargs or {})
        name = name_of(func)
        if name in _BOOKKEEPING:
            return func(*args, **call.kwargs)
        if name in _TEMPLATES:
            read = [args[0]]
        else:
            read = call.leaves(Tensor)[1:] if is_about_no_values(func) else call.leaves(Tensor)
        self._note_constants(read)
        versions = [_version(tensor) for tensor in read]
        from_input = any(id(tensor) in self._activations for tensor in read)
        from_weights = any(id(tensor) in self._entries for tensor in read)
        result = func(*args, **call.kwargs)
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        self._seen |= {id(tensor): tensor for tensor in made}
        if from_input:
            self._activations |= {id(tensor): tensor for tensor in made}
        elif from_weights and (not made or versions != [_version(tensor) for tensor in read]):
            self._is_complete = False  # Python has read a value, or a tensor was changed in place
        elif from_weights and self._is_unrepeatable(name, read):
            self._is_complete = False
        elif from_weights:
            self._record(call, result)
        return result

    def _is_unrepeatable(self, name: str, read: list[Tensor]) -> bool:
        masks = [each for each in read if each.dtype == torch.bool and id(each) in self._entries]
        picks_by_mask = name == "__getitem__" or (name == "where" and len(read) == 1)
        return name in _UNREPEATABLE or (picks_by_mask and bool(masks))

    def _note_constants(self, read: list[Tensor]) -> None:
        for tensor in read:
            if id(tensor) not in self._seen:
                self._seen[id(tensor)] = tensor
                if not tensor.is_inference():
                    self.constants.append(tensor)

    def _record(self, call: Call, result: Any) -> None:
        name = name_of(call.function)
        first = call.args[0] if call.args else None
        if name in _CONVERSIONS and _is_alike(result, first):  # the tracer copies and reshapes each weight
            node = self._node_of(first)
        elif name in _TEMPLATES:
            node = self._graph.call_method("to", (self._node_of(first), result.device, result.dtype))
            node = self._graph.call_method("expand" if name == "expand_as" else "reshape", (node, tuple(result.shape)))
        else:
            node = self._call(call.map_tensors(self._node_of).map(_plain))
        if isinstance(result, Tensor):
            self._note_result(result, node)
        else:
            for i, part in enumerate(result):
                self._note_result(part, self._graph.call_function(getitem, (node, i)))

    def _call(self, call: Call) -> fx.Node:
        name = name_of(call.function)
        if call.function.__name__ == "__get__":
            return self._graph.call_function(getattr, (call.args[0], name))
        if getattr(Tensor, name, None) is call.function or getattr(torch._C.TensorBase, name, None) is call.function:
            return self._graph.call_method(name, tuple(call.args), call.kwargs)
        return self._graph.call_function(call.function, tuple(call.args), call.kwargs)

    def _note_result(self, tensor: Any, node: fx.Node) -> None:
        if not isinstance(tensor, Tensor):
            self._is_complete = False
        elif id(tensor) not in self._entries:  # some calls return their argument
            self._note(tensor, node if torch.is_grad_enabled() else self._graph.call_method("detach", (node,)))

    def _note(self, tensor: Tensor, node: fx.Node) -> None:
        self._entries[id(tensor)] = _Entry(tensor, node, tensor._version, tensor.grad_fn)
        self._seen[id(tensor)] = tensor

    def _node_of(self, tensor: Any) -> fx.Node:
        """The node that gives this tensor: a recorded one, or a new constant.

        A gradient that the tape does not know of comes from an `autograd.Function` or a foreign parameter, and leaves
        the tape incomplete.
        """
        if entry := self._entries.get(id(tensor)):
            self._is_complete &= entry.version == tensor._version and entry.grad_fn is tensor.grad_fn
            return entry.node
        self._is_complete &= not tensor.requires_grad
        name = f"constant_{len(self._root._buffers)}"
        self._root.register_buffer(name, tensor.detach())
        return self._graph.get_attr(name)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _is_alike(a: Any, b: Any) -> bool:
    return (a.shape, a.dtype, a.device, a.layout) == (b.shape, b.dtype, b.device, b.layout)


def _plain(argument: Any) -> Any:
    """fx writes arguments out as Python code, which NumPy's numbers are not."""
    return argument.item() if hasattr(argument, "item") and not isinstance(argument, fx.Node) else argument
