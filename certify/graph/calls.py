"""A call of a torch function, which can be run again or lowered with other arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certlight.certify.errors import UnsupportedError
from certlight.certify.graph.builder import Builder, Value
from certlight.certify.graph.rules import Rule
from certlight.certify.graph.values import Shape

FLOATS = (torch.float32, torch.float64)  # the types whose rounding is bounded
WHOLE = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def parts(result: Any) -> list[Any]:
    return [part for part in result if part is not None] if isinstance(result, tuple | list) else [result]


def check_results(results: list[Any], types: Sequence[torch.dtype]) -> None:
    if not results or not isinstance(results[0], Tensor) or results[0].dtype not in types:
        raise UnsupportedError("with a result that is not a float32 or float64 tensor")
    if not all(tensor.numel() for tensor in results):
        raise UnsupportedError("with an empty result")


def _mapped(change: Callable[[Any], Any], argument: Any) -> Any:
    """torch's functions take tensors only alone or in sequences. Its own `tree_map` takes several times as long."""
    if isinstance(argument, list | tuple):
        changed = [_mapped(change, part) for part in argument]
        return changed if isinstance(argument, list) else tuple(changed)
    return change(argument)


@dataclass(frozen=True, eq=False)
class Call:
    function: Callable[..., Any]
    rule: Rule | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def leaves(self, kind: Any) -> list[Any]:
        """The arguments of this kind, also those inside lists."""
        leaves: list[Any] = []
        self.map(leaves.append)
        return [leaf for leaf in leaves if isinstance(leaf, kind)]

    def map(self, change: Callable[[Any], Any]) -> Call:
        args = _mapped(change, self.args)
        return Call(self.function, self.rule, args, {key: _mapped(change, each) for key, each in self.kwargs.items()})

    def map_tensors(self, change: Callable[[Tensor], Any]) -> Call:
        return self.map(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf)

    def replacing(self, old: Sequence[Any], new: Sequence[Any]) -> Call:
        by_identity = dict(zip(map(id, old), new, strict=True))
        return self.map(lambda leaf: by_identity.get(id(leaf), leaf))

    def run(self) -> list[Any]:
        return parts(self.function(*self.args, **self.kwargs))

    def lower(self, builder: Builder, size: Shape) -> list[Value]:
        """Its results, but for any indices. `size` is that of the first."""
        assert self.rule
        named = {_NUMPY_NAMES.get(key, key): value for key, value in self.kwargs.items()}
        try:
            made = self.rule(builder, size, *self.args, **named)
        except UnsupportedError:
            raise
        except (TypeError, AttributeError, IndexError, ValueError, RuntimeError):
            # torch took them, so they are a form that the rule lacks, or depend on the input where it needs a number.
            raise UnsupportedError("with these arguments") from None
        return made if isinstance(made, list) else [made]
