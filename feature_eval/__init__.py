"""Evaluates encoders, and builds classifiers on them. `__all__` is the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feature_eval.core.classifier import Classifier, load_classifier
    from feature_eval.distill import distill_classifier
    from feature_eval.extract import extract_features
    from feature_eval.finetune import fine_tune
    from feature_eval.fit import fit_classifier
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
    "distill_classifier": "distill",
    "extract_features": "extract",
    "fine_tune": "finetune",
    "fit_classifier": "fit",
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
