"""Data sets, always with pixels in [0, 1]. `ImageData` loads on first use, so that reading data needs no Lightning."""

from importlib import import_module
from typing import Any

__all__ = ["ImageData"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.images"), name)
