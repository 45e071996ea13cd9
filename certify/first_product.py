"""What reaches a model's first layer of weights, after any scaling and normalisation before it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from certlight.certify.graph.tracer import name_of

_PRODUCTS = {"linear", "conv1d", "conv2d", "conv3d", "matmul", "__matmul__", "mm", "lstm", "gru"}


class Product(NamedTuple):
    """A call of a dense layer, a convolution or the like, with its input."""

    name: str
    input: Tensor


class Products(TorchFunctionMode):
    """Tells `note` of each product, before it runs."""

    def __init__(self, note: Callable[[Product], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := name_of(func)) in _PRODUCTS and args and isinstance(args[0], Tensor):
            self._note(Product(name, args[0].detach()))
        return func(*args, **kwargs or {})


class _FoundError(Exception):
    """Spares the rest of the model's run."""


def first_product(model: Callable[[Tensor], Any], x: Tensor) -> Product | None:
    """In a run on `x`, with its input in float32. None if torch does not run the model's layers, as in TorchScript."""
    found = []

    def stop(product: Product) -> None:
        found.append(product._replace(input=product.input.float().clone()))
        raise _FoundError

    with suppress(_FoundError), Products(stop):
        model(x.clone())
    return found[0] if found else None
