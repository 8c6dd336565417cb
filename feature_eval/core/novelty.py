"""Novelty: how unlike an image is to those that a classifier has seen."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval.core.pca import principal_axes

MOST_ROWS = 1500  # that a summary is made from
_CENTRES, _AXES, _ROUNDS = 64, 64, 5
_FEWEST_MEMBERS = 2  # so that no centre is the features of one image
_SHRINKAGE = 0.003  # of the whole variance about the centres
_FOLDS, _ENOUGH_TO_JUDGE, _ENOUGH_FOR_A_QUANTILE = 4, 600, 100
_FAMILIAR_SHARE, _CONFIDENCE = 0.98, 0.75


@dataclass(frozen=True)
class Novelty:
    """A Mahalanobis distance to the nearest of a few centres. Its size is bounded."""

    centres: Tensor  # [K, D], whitened
    axes: Tensor  # [A, D], each as long as the root of the share that whitening takes off it
    threshold: float = 1.0

    @classmethod
    def fit(cls, features: Tensor, units: np.ndarray, can_judge: np.ndarray) -> Self:
        """Summarises the features. The threshold comes from rows that are held out of a summary.

        Rows of one of the `units` are held out together. Only those that `can_judge` count.
        """
        points, numbers = F.normalize(features.float()), np.unique(units, return_inverse=True)[1]
        numbers = numbers if numbers.any() else np.arange(len(numbers))
        folds = np.random.default_rng(0).permutation(numbers.max() + 1)[numbers] % _FOLDS
        distances = torch.empty(0)
        for fold in np.unique(folds[can_judge]):
            if len(distances) < _ENOUGH_TO_JUDGE:
                summary, held_out = cls._of(points[folds != fold]), (folds == fold) & can_judge
                distances = torch.cat([distances, summary._distances(points[held_out])])
        return replace(cls._of(points), threshold=_upper_limit(distances.numpy()))

    @classmethod
    def _of(cls, points: Tensor) -> Self:
        count = min(_CENTRES, max(1, len(points) // (2 * _FEWEST_MEMBERS)))
        centres = points[np.random.default_rng(0).permutation(len(points))[:count]]
        for _ in range(_ROUNDS):  # of k-means
            members = F.one_hot(torch.cdist(points, centres).argmin(dim=1)).T.float()
            members = members[members.sum(dim=1) >= min(_FEWEST_MEMBERS, len(points))]
            centres = members @ points / members.sum(dim=1, keepdim=True)
        residuals = points - centres[torch.cdist(points, centres).argmin(dim=1)]
        axes, variances = principal_axes(residuals, _AXES)
        floor = max(_SHRINKAGE * float(residuals.square().sum(dim=1).mean()), 1e-12)
        unplaced = cls(centres, (axes * (1 - (1 + variances / floor).rsqrt()).sqrt()).T.clone())
        return replace(unplaced, centres=unplaced._whitened(centres))

    def __call__(self, features: Tensor, confidences: Tensor) -> Tensor:
        """[N]. Above 1 an image is unfamiliar, which its distance alone decides.

        Below that, doubt counts too, since a new class often lies between the known ones.
        """
        ratio = self._distances(F.normalize(features.float())) / self.threshold
        return torch.where(ratio > 1, ratio, 1 - (1 - ratio) * confidences.float())

    def _whitened(self, points: Tensor) -> Tensor:
        return points - points @ self.axes.T @ self.axes

    def _distances(self, points: Tensor) -> Tensor:
        # About a centre, since nearly equal features would otherwise cancel in float32.
        points, centres = self._whitened(points) - self.centres[0], self.centres - self.centres[0]
        nearest = (centres.square().sum(dim=1) - 2 * points @ centres.T).amin(dim=1)
        return (points.square().sum(dim=1) + nearest).clamp(min=1e-12).sqrt()

    def to_content(self) -> dict[str, Any]:
        """Its part of a model.pt."""
        return {"novelty": dict(vars(self))}

    @classmethod
    def from_content(cls, content: Mapping[str, Any]) -> Self | None:
        return cls(**content["novelty"]) if "novelty" in content else None


def _upper_limit(distances: np.ndarray) -> float:
    """What nearly all ordinary images stay below. Too few to show it get a margin for that."""
    from scipy.stats import nct, norm

    count, logs = len(distances), np.log(distances)
    found = float(np.quantile(distances, _FAMILIAR_SHARE, method="weibull"))
    if count >= _ENOUGH_FOR_A_QUANTILE:
        return found
    factor = nct.ppf(_CONFIDENCE, count - 1, norm.ppf(_FAMILIAR_SHARE) * count**0.5) / count**0.5
    return max(found, float(np.exp(logs.mean() + factor * logs.std(ddof=1))))
