"""Evaluates encoders, and builds classifiers on them. `__all__` is the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feature_eval.api import distill_classifier, fine_tune, fit_classifier  # SHIM
    from feature_eval.core.classifier import Classifier, load_classifier
    from feature_eval.extract import extract_features
    from feature_eval.knn import knn_probe
    from feature_eval.linear import linear_probe

__all__ = [
    "Classifier",
    "distill_classifier",
    "extract_features",
    "fine_tune",
    "fit_classifier",
    "knn_probe",
    "linear_probe",
    "load_classifier",
]

_MODULES = {
    "Classifier": "core.classifier",
    "distill_classifier": "api",
    "extract_features": "extract",
    "fine_tune": "api",
    "fit_classifier": "api",
    "knn_probe": "knn",
    "linear_probe": "linear",
    "load_classifier": "core.classifier",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help does not wait for torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'feature_eval' has no attribute {name!r}")
    return getattr(import_module(f"feature_eval.{_MODULES[name]}"), name)
