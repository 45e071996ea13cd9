"""The certifiers. They know nothing of Lightning."""

from typing import Any

import certlight

__all__ = ["InputError", "Lipschitz", "Predict", "Record", "SmoothedClassifier", "Smoothing", "Verifier", "load_onnx"]


def __getattr__(name: str) -> Any:
    """The first release had these names here."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(certlight, name)
