"""Images and tables. Only the data modules need Lightning, so they are imported on first use."""

from typing import Any

import certlight

__all__ = ["ImageData"]


def __getattr__(name: str) -> Any:
    """The first release had this name here."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(certlight, name)
