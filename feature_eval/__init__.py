"""Evaluation of encoders. The names in `__all__` are the public API; all else is private."""

from feature_eval.api import (
    distill_classifier,
    extract_features,
    fine_tune,
    fit_classifier,
    knn_probe,
    linear_probe,
    load_classifier,
)

__all__ = [
    "distill_classifier",
    "extract_features",
    "fine_tune",
    "fit_classifier",
    "knn_probe",
    "linear_probe",
    "load_classifier",
]
