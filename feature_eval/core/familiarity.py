"""SHIM: these are in feature_eval.core.novelty."""

from feature_eval.core.novelty import ENOUGH_ROWS, fit_novelty_detector

__all__ = ["ENOUGH_ROWS", "fit_novelty_detector"]
