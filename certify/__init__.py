"""The verifiers. Names load on first use, so that solver workers and reports never import torch."""

from importlib import import_module
from typing import Any

_HOMES = {
    "InputError": "errors",
    "Record": "records",
    "Verifier": "exact.verifier",
    "load_onnx": "graph.onnx_model",
    "Lipschitz": "lipschitz.certifier",
    "Smoothing": "smoothing.certifiers",
    "Predict": "smoothing.certifiers",
    "SmoothedClassifier": "smoothing.classifier",
}
__all__ = ["InputError", "Lipschitz", "Predict", "Record", "SmoothedClassifier", "Smoothing", "Verifier", "load_onnx"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
