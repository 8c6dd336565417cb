"""Evaluates encoders, and builds classifiers on them. `__all__` is the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feature_eval.core.classifier import Classifier as Classifier
    from feature_eval.core.classifier import load_classifier as load_classifier
    from feature_eval.distill import distill_classifier as distill_classifier
    from feature_eval.extract import extract_features as extract_features
    from feature_eval.finetune import fine_tune as fine_tune
    from feature_eval.fit import fit_classifier as fit_classifier
    from feature_eval.knn import knn_probe as knn_probe
    from feature_eval.linear import linear_probe as linear_probe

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
__all__ = list(_MODULES)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help does not wait for torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'feature_eval' has no attribute {name!r}")
    return getattr(import_module(f"feature_eval.{_MODULES[name]}"), name)
