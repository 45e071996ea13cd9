"""The methods' settings. Every module in this folder adds its methods, and none of ours imports torch."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from certlight.certify.settings import Settings


@cache
def methods() -> dict[str, type[Settings]]:
    """By name, in the order in which they run."""
    found: dict[str, type[Settings]] = {}
    for module in iter_modules(__path__):
        for kind in vars(import_module(f"{__name__}.{module.name}")).values():
            if isinstance(kind, type) and issubclass(kind, Settings):
                found |= dict.fromkeys(vars(kind).get("names", ()), kind)
    return found


def kind_of(method: str) -> type[Settings]:
    """For results that a later version wrote, the plain base class."""
    return methods().get(method, Settings)
