"""The rates of a classifier, in percent."""

from typing import Any

import numpy as np
from torch import Tensor

from feature_eval._tasks.calibration import calibration_error

_MOST_IN_A_MATRIX = 1000


def rates_of(logits: Tensor, targets: np.ndarray, classes: list[str]) -> dict[str, Any]:
    from sklearn.metrics import precision_recall_fscore_support, roc_auc_score

    count, guesses, scores = len(classes), logits.argmax(dim=1).numpy(), dict[str, Any]()
    if count > 5:
        is_among = logits.topk(5).indices.numpy() == targets[:, None]
        scores["top5"] = 100 * float(is_among.any(axis=1).mean())
    *rates, support = precision_recall_fscore_support(
        targets, guesses, labels=range(count), zero_division=0
    )
    named = dict(zip(("precision", "recall", "f1"), 100 * np.array(rates), strict=True))
    occurs = (support + np.bincount(guesses, minlength=count)) > 0
    scores["balanced_accuracy"] = float(named["recall"][support > 0].mean())
    if count == 2 and support.all():
        scores["auroc"] = float(roc_auc_score(targets, (logits[:, 1] - logits[:, 0]).numpy()))
    confidences = logits.softmax(dim=1).amax(dim=1).double().numpy()
    scores["calibration_error"] = calibration_error(confidences, guesses == targets)
    scores["macro"] = {name: float(rate[occurs].mean()) for name, rate in named.items()}
    scores["per_class"] = {
        label: {name: float(rate[at]) for name, rate in named.items()} | {"n": int(support[at])}
        for at, label in enumerate(classes)
    }
    return scores | {"classes": classes} | _confusion(targets * count + guesses, count)


def _confusion(cells: np.ndarray, count: int) -> dict[str, list[list[int]]]:
    if count <= _MOST_IN_A_MATRIX:
        return {"confusion": np.bincount(cells, minlength=count**2).reshape(count, count).tolist()}
    filled, images = np.unique(cells, return_counts=True)
    return {"confusion_cells": np.column_stack([*np.divmod(filled, count), images]).tolist()}
