"""The metrics of classifiers, in percent, and the 95% intervals of scores and of their gaps.

The metrics equal scikit-learn's, which is imported only for AUROC because importing it is slow.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit
from torch import Tensor

_CALIBRATION_BINS = 15
_MAX_DENSE_CLASSES = 1000  # with more classes, the confusion matrix is stored sparsely


def classification_metrics(
    logits: Tensor, targets: np.ndarray, classes: list[str]
) -> dict[str, Any]:
    count, guesses, scores = len(classes), logits.argmax(dim=1).numpy(), dict[str, Any]()
    if count > 5:
        is_among = logits.topk(5).indices.numpy() == targets[:, None]
        scores["top5"] = 100 * float(is_among.any(axis=1).mean())
    hits = np.bincount(targets[guesses == targets], minlength=count)
    predicted, support = (np.bincount(each, minlength=count) for each in (guesses, targets))
    scores["balanced_accuracy"] = 100 * float(np.mean(hits[support > 0] / support[support > 0]))
    if count == 2:
        scores |= mean_auroc((logits[:, 1] - logits[:, 0])[:, None], targets[:, None] == 1)
    confidences = logits.softmax(dim=1).amax(dim=1).double().numpy()
    scores["calibration_error"] = calibration_error(confidences, guesses == targets)
    scores |= _by_class(hits, predicted, support, classes)
    cells = targets * count + guesses
    if count <= _MAX_DENSE_CLASSES:
        matrix = np.bincount(cells, minlength=count**2).reshape(count, count)
        return scores | {"confusion": matrix.tolist()}
    filled, images = np.unique(cells, return_counts=True)
    return scores | {"confusion_cells": np.c_[filled // count, filled % count, images].tolist()}


def multilabel_metrics(logits: Tensor, targets: np.ndarray, classes: list[str]) -> dict[str, Any]:
    """F1 and the per-class metrics. A class is predicted if its probability is above 0.5."""
    is_predicted, is_true = logits.float().numpy() > 0, targets == 1
    hits = (is_predicted & is_true).sum(axis=0)
    predicted, support = is_predicted.sum(axis=0), is_true.sum(axis=0)
    by_class = _by_class(hits, predicted, support, classes)
    precisions = {at: ranking.precision for at, ranking in _rankings(logits, targets)}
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


def calibration_error(confidences: np.ndarray, is_right: np.ndarray) -> float:
    """The mean gap in percent between confidence and accuracy, in bins of equal width."""
    bins = np.minimum(np.nan_to_num(confidences) * _CALIBRATION_BINS, _CALIBRATION_BINS - 1)
    gaps = np.bincount(bins.astype(np.int64), confidences - is_right)
    return 100 * float(np.abs(gaps).sum()) / len(bins)


class _Ranking:
    """The images ranked by one class's score. Ties share a rank, as in scikit-learn."""

    def __init__(self, scores: np.ndarray, truth: np.ndarray) -> None:
        self.ranks = np.unique(-scores, return_inverse=True)[1]
        self.is_positive = truth == 1
        self.positives = np.bincount(self.ranks, self.is_positive)  # at each rank
        self.hits, self.seen = self.positives.cumsum(), np.bincount(self.ranks).cumsum()
        self.terms = self.positives * self.hits / self.seen
        self.precision = 100 * float(self.terms.sum() / self.hits[-1])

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


def _rankings(logits: Tensor, targets: np.ndarray) -> Iterator[tuple[int, _Ranking]]:
    """Each class that some image has, with its ranking."""
    for at in np.flatnonzero((targets == 1).any(axis=0)).tolist():
        yield at, _Ranking(logits[:, at].float().numpy(), targets[:, at])


def mean_average_precision(logits: Tensor, targets: np.ndarray) -> float:
    return float(np.mean([ranking.precision for _, ranking in _rankings(logits, targets)] or [0]))


def per_sample_precision(logits: Tensor, targets: np.ndarray) -> np.ndarray:
    """Jackknife pseudo-values, shifted so that their mean is the mean average precision."""
    count, without = (targets == 1).any(axis=0).sum(), np.zeros(len(targets))
    for _, ranking in _rankings(logits, targets):
        without += ranking.precision_without_each() / count
    moves = (len(targets) - 1) * (without.mean() - without)
    return np.asarray(mean_average_precision(logits, targets) + moves)


class PerSampleScores(NamedTuple):
    """Each test image's contribution to a score, for each draw of the labels."""

    rows: np.ndarray
    values: np.ndarray  # [draws, rows]; their mean is the score
    groups: np.ndarray | None = None  # of the rows, unless the images are independent


class Gap(NamedTuple):
    """One score minus another, with its 95% interval."""

    mean: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        """1 or -1, or 0 if the interval holds zero."""
        return (self.low > 0) - (self.high < 0)


def accuracy_interval(scores: np.ndarray, groups: np.ndarray | None) -> list[float]:
    """Wilson's interval in percent. It covers the choice of test images or groups, not of seeds."""
    share = round(scores.sum() / 100) / len(scores)
    count, freedom = (len(scores), math.inf) if groups is None else _in_groups(scores, groups, 100)
    pull = float(stdtrit(freedom, 0.975)) ** 2 / count
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    ends = ((share + pull / 2 + side * half) / (1 + pull) for side in (-1, 1))
    return [min(100.0, max(0.0, round(100 * float(end), 12))) for end in ends]


def paired_gap(
    ours: PerSampleScores, theirs: PerSampleScores, best: float = 100, worst: float = 0
) -> Gap:
    """Compares two scores that lie between `worst` and `best`, on the rows that they share.

    The interval covers the choice of the test images or groups, and of the labels that were drawn.
    """
    _, own, other = np.intersect1d(ours.rows, theirs.rows, return_indices=True)
    gaps = ours.values[:, own] - theirs.values[:, other]
    (draws, images), mean, by_image = gaps.shape, float(gaps.mean()), gaps.mean(axis=0)
    count, freedom = float(images), max(1.0, images - 1)
    if ours.groups is not None:
        count, freedom = _in_groups(by_image, ours.groups[own], best)
    # Assume one more image on which the two differ fully, so that few images never give certainty.
    of_images = by_image.var() / count + (best / count) ** 2
    of_draws = gaps.mean(axis=1).var(ddof=1) / draws if draws > 1 else 0.0
    variance = of_images + of_draws
    # Welch's degrees of freedom.
    freedom = variance**2 / (of_images**2 / freedom + of_draws**2 / max(1, draws - 1))
    half = float(stdtrit(freedom, 0.975)) * float(np.sqrt(variance))
    return Gap(mean, max(mean - half, worst - best), min(mean + half, best - worst))


def _in_groups(scores: np.ndarray, groups: np.ndarray, best: float) -> tuple[float, float]:
    """The effective sample size and its degrees of freedom, by a leave-one-group-out jackknife."""
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        return 1, 1
    images, offsets = len(scores), scores - scores.mean()
    moves = np.bincount(members, offsets) / (1 - sizes / images)
    between = np.square(moves).sum() * (1 - 1 / len(sizes))
    typical_size = np.square(sizes).sum() / images
    # The prior assumes that the images of a group are perfectly correlated.
    prior = best**2
    inflation = (between + prior * typical_size) / (np.square(offsets).sum() + prior)
    return images / max(1, inflation), max(1, images / typical_size - 1)


def tolerance_factor(count: int, share: float, confidence: float) -> float:
    """The k for which `share` of a normal population lies below a sample's mean + k * std."""
    from scipy.stats import nct, norm

    return float(nct.ppf(confidence, count - 1, norm.ppf(share) * count**0.5) / count**0.5)
