"""Novelty detection: how far an image lies from those that a classifier was fitted on."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval.core.eval_data import EvalData
from feature_eval.core.tasks.metrics import tolerance_factor
from simclr.data import sample
from simclr.engine import World
from simclr.features import FeatureStore
from simclr.pca import principal_axes

# With fewer labelled images, unlabelled ones are embedded for the detector.
ENOUGH_NOVELTY_ROWS = 300
_MAX_ROWS = 1500
_CENTRES, _AXES, _KMEANS_ROUNDS = 64, 64, 5
_MIN_CLUSTER_SIZE = 2  # so that no centre reveals the features of a single image
_SHRINKAGE = 0.003  # as a fraction of the total variance around the centres
# The threshold is a quantile of the distances of held-out images.
_FOLDS, _MIN_HELD_OUT, _ENOUGH_HELD_OUT = 4, 20, 600
_FAMILIAR_SHARE, _CONFIDENCE, _ENOUGH_FOR_A_QUANTILE = 0.98, 0.75, 100


@dataclass(frozen=True)
class Novelty:
    """The Mahalanobis distance from an image's features to the nearest of a few k-means centres."""

    centres: Tensor  # [K, D], whitened
    axes: Tensor  # [A, D], principal axes, scaled so that subtracting the projection whitens
    threshold: float = 1.0

    @classmethod
    def fit(cls, features: Tensor, units: np.ndarray, can_judge: np.ndarray) -> Self:
        """Fits the detector, and sets its threshold by cross-validation.

        Rows with equal `units` are held out together. Only rows with `can_judge` set the threshold.
        """
        points, numbers = F.normalize(features.float()), np.unique(units, return_inverse=True)[1]
        numbers = numbers if numbers.any() else np.arange(len(numbers))
        folds = np.random.default_rng(0).permutation(numbers.max() + 1)[numbers] % _FOLDS
        distances = torch.empty(0)
        for fold in np.unique(folds[can_judge]):
            if len(distances) < _ENOUGH_HELD_OUT:
                summary, held_out = cls._of(points[folds != fold]), (folds == fold) & can_judge
                distances = torch.cat([distances, summary._distances(points[held_out])])
        return replace(cls._of(points), threshold=_upper_limit(distances.numpy()))

    @classmethod
    def _of(cls, points: Tensor) -> Self:
        count = min(_CENTRES, max(1, len(points) // (2 * _MIN_CLUSTER_SIZE)))
        centres = points[np.random.default_rng(0).permutation(len(points))[:count]]
        for _ in range(_KMEANS_ROUNDS):
            members = F.one_hot(torch.cdist(points, centres).argmin(dim=1)).T.float()
            members = members[members.sum(dim=1) >= min(_MIN_CLUSTER_SIZE, len(points))]
            centres = members @ points / members.sum(dim=1, keepdim=True)
        residuals = points - centres[torch.cdist(points, centres).argmin(dim=1)]
        axes, variances = principal_axes(residuals, _AXES)
        floor = max(_SHRINKAGE * float(residuals.square().sum(dim=1).mean()), 1e-12)
        unplaced = cls(centres, (axes * (1 - (1 + variances / floor).rsqrt()).sqrt()).T.clone())
        return replace(unplaced, centres=unplaced._whitened(centres))

    def __call__(self, features: Tensor, confidences: Tensor) -> Tensor:
        """The novelty [N] of each image. It exceeds 1 only if the distance exceeds the threshold.

        Below 1, a low confidence raises it, since a new class often lies between the known ones.
        """
        ratio = self._distances(F.normalize(features.float())) / self.threshold
        return torch.where(ratio > 1, ratio, 1 - (1 - ratio) * confidences.float())

    def _whitened(self, points: Tensor) -> Tensor:
        return points - points @ self.axes.T @ self.axes

    def _distances(self, points: Tensor) -> Tensor:
        # Measured from the first centre, since nearly equal features would cancel in float32.
        points, centres = self._whitened(points) - self.centres[0], self.centres - self.centres[0]
        nearest = (centres.square().sum(dim=1) - 2 * points @ centres.T).amin(dim=1)
        return (points.square().sum(dim=1) + nearest).clamp(min=1e-12).sqrt()

    def to_content(self) -> dict[str, Any]:
        return {"novelty": dict(vars(self))}


def fit_novelty_detector(
    features: FeatureStore, data: EvalData, rows: np.ndarray, world: World
) -> Novelty | None:
    """Fits a detector on a sample of these rows, or none for regression. Every rank calls it."""
    if not data.task.classes:
        return None
    # Images whose labels trained the encoder cluster too tightly to set the threshold.
    if len(data.unseen(rows, rows[:0])) < min(len(rows), _MIN_HELD_OUT):
        rows = np.union1d(rows, data.test)
    unseen = sample(data.unseen(rows, rows[:0]), _MAX_ROWS)
    rows = np.union1d(unseen, sample(np.setdiff1d(rows, unseen), _MAX_ROWS - len(unseen)))
    features.prefetch(rows)
    units, can_judge = data.independent_units(rows), np.isin(rows, unseen) | (len(unseen) < 2)
    return world.on_rank_zero(
        lambda: Novelty.fit(data.examples(features, rows).load(), units, can_judge)
    )


def novelty_for_probe(features: FeatureStore, data: EvalData, world: World) -> Novelty | None:
    """Fits a detector on the training images, with some unlabelled ones if those are few."""
    extra = sample(
        data.unlabeled, min(max(0, ENOUGH_NOVELTY_ROWS - len(data.train)), len(data.test))
    )
    return fit_novelty_detector(features, data, np.union1d(data.train, extra), world)


def _upper_limit(distances: np.ndarray) -> float:
    """The _FAMILIAR_SHARE quantile. With few distances, a log-normal tolerance limit raises it."""
    count, logs = len(distances), np.log(distances)
    found = float(np.quantile(distances, _FAMILIAR_SHARE, method="weibull"))
    if count >= _ENOUGH_FOR_A_QUANTILE:
        return found
    factor = tolerance_factor(count, _FAMILIAR_SHARE, _CONFIDENCE)
    return max(found, float(np.exp(logs.mean() + factor * logs.std(ddof=1))))
