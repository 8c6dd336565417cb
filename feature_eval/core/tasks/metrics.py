"""The metrics of classifiers, in percent: accuracy, F1, average precision and others.

They equal scikit-learn's, which is imported only for AUROC because importing it is slow.
"""

from typing import Any

import numpy as np
from torch import Tensor

from feature_eval.core.tasks.calibration import calibration_error

_MAX_DENSE_CLASSES = 1000  # with more classes, the confusion matrix is stored sparsely


def classification_metrics(
    logits: Tensor, targets: np.ndarray, classes: list[str]
) -> dict[str, Any]:
    count, guesses, scores = len(classes), logits.argmax(dim=1).numpy(), dict[str, Any]()
    if count > 5:
        is_among = logits.topk(5).indices.numpy() == targets[:, None]
        scores["top5"] = 100 * float(is_among.any(axis=1).mean())
    hits, predicted, support = (
        np.bincount(each, minlength=count)
        for each in (targets[guesses == targets], guesses, targets)
    )
    scores["balanced_accuracy"] = 100 * float(np.mean(hits[support > 0] / support[support > 0]))
    if count == 2:
        scores |= mean_auroc((logits[:, 1] - logits[:, 0])[:, None], targets[:, None] == 1)
    confidences = logits.softmax(dim=1).amax(dim=1).double().numpy()
    scores["calibration_error"] = calibration_error(confidences, guesses == targets)
    by_class = _by_class(hits, predicted, support, classes)
    return scores | by_class | _confusion(targets * count + guesses, count)


def multilabel_metrics(logits: Tensor, targets: np.ndarray, classes: list[str]) -> dict[str, Any]:
    """F1 and the per-class metrics. A class is predicted if its probability is above 0.5."""
    is_predicted, is_true = logits.float().numpy() > 0, targets == 1
    hits, predicted, support = (
        each.sum(axis=0) for each in (is_predicted & is_true, is_predicted, is_true)
    )
    by_class = _by_class(hits, predicted, support, classes)
    precisions = average_precisions(logits.float().numpy(), targets)
    for at, rates in enumerate(by_class["per_class"].values()):
        rates["average_precision"] = precisions.get(at)
    probabilities = logits.double().sigmoid().numpy()
    return {
        "f1": by_class["macro"]["f1"],
        "micro_f1": 200 * float(hits.sum() / max(1, predicted.sum() + support.sum())),
        "calibration_error": calibration_error(probabilities.ravel(), is_true.ravel()),
    } | by_class


def mean_auroc(scores: Tensor, is_true: np.ndarray) -> dict[str, float]:
    """The mean AUROC, from 0 to 1, of the columns that have both positives and negatives."""
    from sklearn.metrics import roc_auc_score

    columns = np.flatnonzero(is_true.any(axis=0) & ~is_true.all(axis=0))
    each = [roc_auc_score(is_true[:, at], scores[:, at].numpy()) for at in columns]
    return {"auroc": float(np.mean(each))} if each else {}


def _by_class(
    hits: np.ndarray, predicted: np.ndarray, support: np.ndarray, classes: list[str]
) -> dict[str, Any]:
    """Precision, recall and F1. The macro mean covers classes that occur or are predicted."""
    wholes = {"precision": predicted, "recall": support, "f1": (predicted + support) / 2}
    rates = {name: 100 * hits / whole.clip(min=1) for name, whole in wholes.items()}
    occurs = predicted + support > 0
    return {
        "macro": {name: float(rate.sum() / max(1, occurs.sum())) for name, rate in rates.items()},
        "per_class": {
            label: {name: float(rate[at]) for name, rate in rates.items()} | {"n": int(support[at])}
            for at, label in enumerate(classes)
        },
        "classes": classes,
    }


def _confusion(cells: np.ndarray, count: int) -> dict[str, list[list[int]]]:
    if count <= _MAX_DENSE_CLASSES:
        return {"confusion": np.bincount(cells, minlength=count**2).reshape(count, count).tolist()}
    filled, images = np.unique(cells, return_counts=True)
    return {"confusion_cells": np.column_stack([*np.divmod(filled, count), images]).tolist()}


class _Ranking:
    """The images ranked by one class's score. Ties share a rank, as in scikit-learn."""

    def __init__(self, scores: np.ndarray, truth: np.ndarray) -> None:
        self.ranks = np.unique(-scores, return_inverse=True)[1]
        self.is_positive = truth == 1
        self.positives = np.bincount(self.ranks, self.is_positive)  # at each rank
        self.hits, self.seen = self.positives.cumsum(), np.bincount(self.ranks).cumsum()
        self.terms = self.positives * self.hits / self.seen

    def precision(self) -> float:
        return 100 * float(self.terms.sum() / self.hits[-1])

    def precision_without_each(self) -> np.ndarray:
        """The average precision with each image left out in turn, computed in one pass."""
        count, seen = self.hits[-1], (self.seen - 1).clip(min=1)
        before = self.terms.cumsum() - self.terms
        lost_negative, lost_positive = (
            before + (self.positives * hits / seen)[::-1].cumsum()[::-1]
            for hits in (self.hits, self.hits - 1)
        )
        # Average precision is undefined without the only positive, so it is left unchanged.
        others = (lost_positive - (self.hits - 1) / seen) / (count - 1) if count > 1 else None
        if_positive = self.terms.sum() if others is None else others[self.ranks]
        return 100 * np.where(self.is_positive, if_positive, lost_negative[self.ranks] / count)


def average_precisions(scores: np.ndarray, targets: np.ndarray) -> dict[int, float]:
    """The average precision by column, for the classes that some image has."""
    return {at: _Ranking(scores[:, at], targets[:, at]).precision() for at in _present(targets)}


def mean_average_precision(scores: np.ndarray, targets: np.ndarray) -> float:
    return float(np.mean([*average_precisions(scores, targets).values()] or [0]))


def per_sample_precision(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Jackknife pseudo-values, shifted so that their mean is the mean average precision."""
    columns, without = _present(targets), np.zeros(len(targets))
    for at in columns:
        without += _Ranking(scores[:, at], targets[:, at]).precision_without_each() / len(columns)
    moves = (len(targets) - 1) * (without.mean() - without)
    return np.asarray(mean_average_precision(scores, targets) + moves)


def _present(targets: np.ndarray) -> list[int]:
    return list(np.flatnonzero((targets == 1).any(axis=0)).tolist())
