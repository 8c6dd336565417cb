"""The rates of a classifier, in percent."""

from typing import Any

import numpy as np
from torch import Tensor

from feature_eval._tasks.calibration import calibration_error
from feature_eval._tasks.ranking import average_precisions

_MOST_IN_A_MATRIX = 1000


def rates_of(logits: Tensor, targets: np.ndarray, classes: list[str]) -> dict[str, Any]:
    count, guesses, scores = len(classes), logits.argmax(dim=1).numpy(), dict[str, Any]()
    if count > 5:
        is_among = logits.topk(5).indices.numpy() == targets[:, None]
        scores["top5"] = 100 * float(is_among.any(axis=1).mean())
    hits, said, support = (
        np.bincount(each, minlength=count)
        for each in (targets[guesses == targets], guesses, targets)
    )
    scores["balanced_accuracy"] = 100 * float(np.mean(hits[support > 0] / support[support > 0]))
    if count == 2:
        scores |= auroc_of((logits[:, 1] - logits[:, 0])[:, None], targets[:, None] == 1)
    confidences = logits.softmax(dim=1).amax(dim=1).double().numpy()
    scores["calibration_error"] = calibration_error(confidences, guesses == targets)
    by_class = _by_class(hits, said, support, classes)
    return scores | by_class | _confusion(targets * count + guesses, count)


def rates_of_sets(logits: Tensor, targets: np.ndarray, classes: list[str]) -> dict[str, Any]:
    """A class is said where it is likelier than not."""
    is_said, is_true = logits.float().numpy() > 0, targets == 1
    hits, said, support = (each.sum(axis=0) for each in (is_said & is_true, is_said, is_true))
    by_class = _by_class(hits, said, support, classes)
    precisions = average_precisions(logits.float().numpy(), targets)
    for at, rates in enumerate(by_class["per_class"].values()):
        rates["average_precision"] = precisions.get(at)
    chances = logits.double().sigmoid().numpy()
    return {
        "f1": by_class["macro"]["f1"],
        "micro_f1": 200 * float(hits.sum() / max(1, said.sum() + support.sum())),
        "calibration_error": calibration_error(chances.ravel(), is_true.ravel()),
    } | by_class


def auroc_of(scores: Tensor, is_true: np.ndarray) -> dict[str, float]:
    """From 0 to 1: the mean over the columns that hold both a yes and a no, if there are any."""
    from sklearn.metrics import roc_auc_score

    columns = np.flatnonzero(is_true.any(axis=0) & ~is_true.all(axis=0))
    each = [roc_auc_score(is_true[:, at], scores[:, at].numpy()) for at in columns]
    return {"auroc": float(np.mean(each))} if each else {}


def _by_class(
    hits: np.ndarray, said: np.ndarray, support: np.ndarray, classes: list[str]
) -> dict[str, Any]:
    """The macro mean is over the classes that are true, or are said, of some image."""
    wholes = {"precision": said, "recall": support, "f1": (said + support) / 2}
    rates = {name: 100 * hits / whole.clip(min=1) for name, whole in wholes.items()}
    occurs = said + support > 0
    return {
        "macro": {name: float(rate.sum() / max(1, occurs.sum())) for name, rate in rates.items()},
        "per_class": {
            label: {name: float(rate[at]) for name, rate in rates.items()} | {"n": int(support[at])}
            for at, label in enumerate(classes)
        },
        "classes": classes,
    }


def _confusion(cells: np.ndarray, count: int) -> dict[str, list[list[int]]]:
    if count <= _MOST_IN_A_MATRIX:
        return {"confusion": np.bincount(cells, minlength=count**2).reshape(count, count).tolist()}
    filled, images = np.unique(cells, return_counts=True)
    return {"confusion_cells": np.column_stack([*np.divmod(filled, count), images]).tolist()}
