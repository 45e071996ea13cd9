"""Follows the booleans that a function makes of its input, as formulas over the differences that it compares."""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from certlight.certify.errors import LimitError, UnsupportedError
from certlight.certify.graph import tracer
from certlight.certify.graph.memory import memory_of
from certlight.certify.properties.formulas import FALSE, TRUE, Comparison, Formula, all_of, any_of, same_choice
from certlight.certify.properties.sharing import Sharing

MOST_CLASSES = 64  # of an argmax, which compares each with each


def _table(entries: dict[str, Any]) -> dict[str, Any]:
    return {name: value for names, value in entries.items() for name in names.split()}


def _equal(a: Formula, b: Formula) -> Formula:
    return all_of([any_of([~a, b]), any_of([a, ~b])])


_Relation = Callable[[Formula, Formula], Formula]  # of a and b, from a > b and from a ≥ b


def _mirrored(relation: _Relation) -> _Relation:
    """The same relation, from b > a and from b ≥ a."""
    return lambda above, at_least: relation(~at_least, ~above)


_RELATIONS = _table(
    {
        "gt greater __gt__": lambda above, at_least: above,
        "ge greater_equal __ge__": lambda above, at_least: at_least,
        "lt less __lt__": lambda above, at_least: ~at_least,
        "le less_equal __le__": lambda above, at_least: ~above,
        "eq __eq__": lambda above, at_least: all_of([at_least, ~above]),
        "ne not_equal __ne__": lambda above, at_least: any_of([~at_least, above]),
    }
)
_LOGIC = _table(
    {
        "logical_not bitwise_not __invert__": lambda a: ~a,
        "logical_and bitwise_and __and__ __rand__ __iand__": lambda a, b: all_of([a, b]),
        "logical_or bitwise_or __or__ __ror__ __ior__": lambda a, b: any_of([a, b]),
        "logical_xor bitwise_xor __xor__ __rxor__ ne not_equal __ne__": lambda a, b: ~_equal(a, b),
        "eq __eq__": _equal,
    }
)
_IS_NEGATED = {"eq": False, "__eq__": False, "ne": True, "not_equal": True, "__ne__": True}
_FROM_NUMPY = {"axis": "dim", "keepdims": "keepdim"}
_REDUCTIONS = {"all": all_of, "any": any_of}
_REARRANGING = {"__getitem__", "reshape", "view", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "t", "T"}
_REARRANGING |= {"cat", "concat", "concatenate", "stack", "expand", "contiguous", "clone", "detach"}
_REARRANGING |= {"slice", "select", "alias"}  # as autograd's kernels are named


class _Choice(NamedTuple):
    """The result of an argmax, or of an argmin of the negated scores."""

    scores: Tensor  # with the classes last


class _Followed(NamedTuple):
    tensor: Tensor
    version: int  # it rises with every change in place, also through a view
    meaning: Tensor | _Choice


class Comparisons(TorchFunctionMode):
    """The modes below see only each comparison's `differences`. The function gets its booleans as usual.

    A boolean tensor that depends on the input is known by a tensor of places in a list of formulas.
    """

    def __init__(self, sharing: Sharing) -> None:
        super().__init__()
        self.differences: list[Tensor] = []  # each is one row
        self._sharing = sharing
        self._starts: dict[int, int] = {}  # by its number in `sharing`, where a tensor lies among the differences
        self._formulas = [FALSE, TRUE]
        self._followed: dict[int, _Followed] = {}  # by id
        self._memories: set[int] = set()  # where those lie

    def formula_of(self, result: Any) -> Formula:
        """That all of `result` is true."""
        if not isinstance(result, Tensor) or result.dtype != torch.bool:
            kind = f"a tensor of {result.dtype}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise UnsupportedError(f"a property must return booleans, such as y > 0, but this one returns {kind}")
        with tracer.untraced():
            return all_of(self._formulas[place] for place in self._places(result).flatten().tolist())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = tracer.name_of(func)
        leaves = tree_leaves((args, kwargs))
        self._refuse_earlier_views(leaves)
        follows = any(id(leaf) in self._followed for leaf in leaves)
        begins = (name in _RELATIONS or name in ("argmax", "argmin")) and any(map(self._sharing.varies, leaves))
        if not (follows or begins) or tracer.is_about_no_values(func):
            return func(*args, **kwargs)
        if "out" in kwargs or (name in _RELATIONS and len(args) != 2):
            raise _refusal(f"{name} with these arguments")
        kwargs = {_FROM_NUMPY.get(key, key): value for key, value in kwargs.items()}
        meaning = self._derived(name, func, args, kwargs) if follows else self._begun(name, args, kwargs)
        with tracer.untraced():
            result = func(*args, **kwargs)
            self._followed[id(result)] = _Followed(result, result._version, meaning)
            self._memories.add(memory_of(result))
        return result

    def _refuse_earlier_views(self, values: list[Any]) -> None:
        """A view that was taken before an `&=` shows its result, and would pass for a constant."""
        others = [each for each in values if isinstance(each, Tensor) and id(each) not in self._followed]
        with tracer.untraced():
            if any((memory := memory_of(each)) and memory in self._memories for each in others):
                raise _refusal("booleans that were changed through a view")

    def _meaning(self, value: Any) -> Tensor | _Choice | None:
        if id(value) not in self._followed:
            return None
        with tracer.untraced():
            if value._version != self._followed[id(value)].version:
                raise _refusal("booleans that were changed through a view")
        return self._followed[id(value)].meaning

    def _begun(self, name: str, args: Any, kwargs: Any) -> Tensor | _Choice:
        if name in _RELATIONS:
            return self._compared(_RELATIONS[name], *args)
        choice = _choice(*args, **kwargs)
        return choice if name == "argmax" else _Choice(-choice.scores)

    def _derived(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor:
        if any(isinstance(self._meaning(leaf), _Choice) for leaf in tree_leaves((args, kwargs))):
            if name not in _IS_NEGATED:
                raise _refusal(f"{name} on an argmax, which can only be compared by == and !=")
            return self._chosen_alike(args[0], args[1], negated=_IS_NEGATED[name])
        with tracer.untraced():
            if name in _LOGIC and not kwargs:
                if name.startswith("__i") and name != "__invert__" and args[0]._is_view():
                    raise _refusal(f"{name} on a part of a tensor")
                return self._each(_LOGIC[name], *map(self._places, args))
            if name in _REDUCTIONS:
                return self._reduced(_REDUCTIONS[name], self._places(args[0]), *args[1:], **kwargs)
            if name in _REARRANGING:
                if any(id(leaf) in self._followed for leaf in tree_leaves((args[1:], kwargs))):
                    raise _refusal("a comparison's result as an index")
                rest = tree_map(lambda leaf: leaf.cpu() if isinstance(leaf, Tensor) else leaf, args[1:])
                return func(tree_map(self._places, args[0]), *rest, **kwargs)
        if name == "__bool__":
            raise _refusal("a comparison's result in an if, and, or or not")
        raise _refusal(f"{name} on booleans")

    def _places(self, booleans: Any) -> Tensor:
        if isinstance(places := self._meaning(booleans), Tensor):
            return places
        constant = torch.as_tensor(booleans)
        if constant.dtype != torch.bool or self._sharing.varies(booleans):
            raise _refusal("booleans together with numbers")
        self._refuse_earlier_views([constant])
        return constant.cpu().long()

    def _kept(self, formulas: list[Formula], shape: torch.Size) -> Tensor:
        self._formulas += formulas
        return torch.arange(len(self._formulas) - len(formulas), len(self._formulas), device="cpu").view(shape)

    def _each(self, combine: Callable[..., Formula], *operands: Tensor) -> Tensor:
        operands = torch.broadcast_tensors(*operands)
        rows = zip(*(each.flatten().tolist() for each in operands), strict=True)
        return self._kept([combine(*(self._formulas[place] for place in row)) for row in rows], operands[0].shape)

    def _reduced(
        self, combine: Callable[..., Formula], places: Tensor, dim: Any = None, keepdim: bool = False
    ) -> Tensor:
        dims = list(range(places.dim())) if dim is None else [dim] if isinstance(dim, int) else list(dim)
        shape = (places > 0).all(dims, keepdim).shape
        groups = places.movedim(dims, list(range(-len(dims), 0))).reshape(shape.numel(), -1).tolist()
        return self._kept([combine([self._formulas[place] for place in group]) for group in groups], shape)

    def _compared(self, relation: _Relation, left: Any, right: Any) -> Tensor:
        """The sides are put in one order, so that a < b and b > a are known to be the same."""
        sharing = self._sharing
        if not sharing.varies(right):
            return self._with_constant(relation, left, right)
        if not sharing.varies(left):
            return self._with_constant(_mirrored(relation), right, left)
        if sharing.number(left) > sharing.number(right):
            return self._compared(_mirrored(relation), right, left)
        difference = left - right
        signs = self._signs(difference)  # also of equal sides, so that the bounds rule out a NaN
        if sharing.number(left) == sharing.number(right):
            signs = [(FALSE, TRUE)] * len(signs)
        return self._kept([relation(*each) for each in signs], difference.shape)

    def _with_constant(self, relation: _Relation, left: Tensor, constant: Any) -> Tensor:
        finite, infinities = _without_infinities(constant)
        difference = left - finite
        settled = {1.0: (FALSE, FALSE), -1.0: (TRUE, TRUE)}  # by the sign of an infinite constant
        pairs = zip(_flat(infinities, difference.shape), self._signs(difference), strict=True)
        return self._kept([relation(*settled.get(infinity, signs)) for infinity, signs in pairs], difference.shape)

    def _signs(self, difference: Tensor) -> list[tuple[Formula, Formula]]:
        """For each number of it: that it is above 0, and that it is at least 0."""
        start = self._start_of(difference)
        places = range(start, start + difference.numel())
        return [(Formula.of(Comparison(i, 1, True)), Formula.of(Comparison(i, 1, False))) for i in places]

    def _start_of(self, difference: Tensor) -> int:
        if (number := self._sharing.number(difference)) not in self._starts:
            self._starts[number] = sum(each.numel() for each in self.differences)
            self.differences.append(difference.reshape(1, -1))
        return self._starts[number]

    def _chosen_alike(self, left: Any, right: Any, negated: bool) -> Tensor:
        if not isinstance(self._meaning(left), _Choice):
            left, right = right, left
        own, other = self._meaning(left), self._meaning(right)
        assert isinstance(own, _Choice)
        own_wins = self._wins(own.scores)
        other_wins = self._wins(other.scores) if isinstance(other, _Choice) else None
        with tracer.untraced():
            right = torch.as_tensor(right).cpu()
            if right.is_floating_point() or right.dtype == torch.bool:
                raise _refusal("an argmax together with anything but class numbers")
            rows, others = torch.broadcast_tensors(_numbered(left), _numbered(right) if other_wins else right)
            formulas = []
            for row, each in zip(rows.flatten().tolist(), others.flatten().tolist(), strict=True):
                wins = own_wins[row]
                if other_wins:
                    formulas.append(same_choice(wins, other_wins[each]))
                else:
                    formulas.append(wins[each] if 0 <= each < len(wins) else FALSE)
            return self._kept([~each if negated else each for each in formulas], rows.shape)

    def _wins(self, scores: Tensor) -> list[list[Formula]]:
        """For each row of scores and each class, that argmax gives that class. The first of equals wins."""
        classes = scores.shape[-1]
        if not 2 <= classes <= MOST_CLASSES:
            raise LimitError(f"a property's argmax takes 2 to {MOST_CLASSES} classes, not {classes}")
        pairs = list(combinations(range(classes), 2))
        earlier, later = (list(side) for side in zip(*pairs, strict=True))
        rows = scores.reshape(-1, classes)
        start = self._start_of(rows[:, earlier] - rows[:, later])
        found = []
        for row in range(len(rows)):
            needs: list[list[Formula]] = [[] for _ in range(classes)]
            for place, (i, k) in enumerate(pairs, start + row * len(pairs)):
                needs[i].append(stays_ahead := Formula.of(Comparison(place, 1, strict=False)))
                needs[k].append(~stays_ahead)
            found.append([all_of(each) for each in needs])
        return found


def _numbered(tensor: Tensor) -> Tensor:
    return torch.arange(tensor.numel(), device="cpu").view(tensor.shape)


def _choice(input: Tensor, dim: int | None = None, keepdim: bool = False) -> _Choice:
    return _Choice(input.flatten().clone() if dim is None else input.movedim(dim, -1).clone())


def _without_infinities(constant: Any) -> tuple[Any, Tensor | None]:
    """The constant with 0 for ±∞, and the signs of those if it has any. No bound could hold their differences."""
    with tracer.untraced():
        values = torch.as_tensor(constant, dtype=None if isinstance(constant, Tensor) else torch.float64)
        if values.isnan().any():
            raise _refusal("a comparison with NaN")
        if not values.isinf().any():
            return constant, None
        finite = values.nan_to_num(0, 0, 0) if isinstance(constant, Tensor) else 0.0
        return finite, (values.isinf() * values.sign()).cpu()


def _flat(values: Tensor | None, shape: torch.Size) -> list[float]:
    with tracer.untraced():
        return [0.0] * shape.numel() if values is None else values.expand(shape).flatten().tolist()


def _refusal(what: str) -> UnsupportedError:
    return UnsupportedError(f"the property uses {what}; join comparisons only by &, |, ~, all and any")
