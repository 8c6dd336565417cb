"""Scores outputs against targets. Rates are in percent, and AUROC is from 0 to 1."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_Z_95 = 1.959964


def headline(classes: list[str]) -> str:
    return "top1" if classes else "r2"


def merit(outputs: Tensor, targets: np.ndarray, classes: list[str]) -> tuple[float, float]:
    """Higher is better: the accuracy, and then the loss to break a tie."""
    if not outputs.isfinite().all():
        return -math.inf, -math.inf
    if not classes:
        error = float(np.mean((outputs.double().numpy().ravel() - targets) ** 2))
        return -error, -error
    truth = torch.from_numpy(targets)
    top1 = 100 * int((outputs.argmax(dim=1) == truth).sum()) / len(truth)
    return top1, -float(F.cross_entropy(outputs, truth))


def score(outputs: Tensor, targets: np.ndarray, classes: list[str]) -> dict[str, Any]:
    """`outputs` are logits [N, classes], or values [N, 1] if there are no classes."""
    if classes:
        return _classification(outputs, targets, classes)
    errors = outputs.double().numpy().ravel() - targets
    squared, spread = float(np.mean(errors**2)), float(np.var(targets))
    r2 = 1 - squared / spread if spread else float(squared == 0)
    return {"mae": float(np.abs(errors).mean()), "rmse": squared**0.5, "r2": r2, "loss": squared}


def _classification(logits: Tensor, targets: np.ndarray, classes: list[str]) -> dict[str, Any]:
    from sklearn.metrics import precision_recall_fscore_support, roc_auc_score

    count, guesses = len(classes), logits.argmax(dim=1).numpy()
    top1, minus_loss = merit(logits, targets, classes)
    scores: dict[str, Any] = {"top1": top1, "top1_interval": wilson(top1 / 100, len(targets))}
    if count > 5:
        is_among = logits.topk(5).indices.numpy() == targets[:, None]
        scores["top5"] = 100 * float(is_among.any(axis=1).mean())
    confusion = np.bincount(targets * count + guesses, minlength=count**2).reshape(count, count)
    *rates, support = precision_recall_fscore_support(
        targets, guesses, labels=range(count), zero_division=0
    )
    named = dict(zip(("precision", "recall", "f1"), 100 * np.array(rates), strict=True))
    occurs = (support + confusion.sum(axis=0)) > 0
    scores["loss"] = -minus_loss
    scores["balanced_accuracy"] = float(named["recall"][support > 0].mean())
    if count == 2 and support.all():
        scores["auroc"] = float(roc_auc_score(targets, (logits[:, 1] - logits[:, 0]).numpy()))
    scores["macro"] = {name: float(rate[occurs].mean()) for name, rate in named.items()}
    scores["per_class"] = {
        label: {name: float(rate[at]) for name, rate in named.items()} | {"n": int(support[at])}
        for at, label in enumerate(classes)
    }
    return scores | {"classes": classes, "confusion": confusion.tolist()}


def wilson(share: float, count: int) -> list[float]:
    """The 95% interval, in percent. It covers the choice of test images, not of seeds."""
    pull = _Z_95**2 / count
    reach = _Z_95 * math.sqrt(share * (1 - share) / count + pull / (4 * count))
    return [100 * (share + pull / 2 + sign * reach) / (1 + pull) for sign in (-1, 1)]
