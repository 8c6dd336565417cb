"""Average precision in percent, and what each image adds to it."""

import numpy as np


class _Ranking:
    """One class's images. Those with equal scores share a place, as in scikit-learn."""

    def __init__(self, scores: np.ndarray, truth: np.ndarray) -> None:
        self.places = np.unique(-scores, return_inverse=True)[1]
        self.is_positive = truth == 1
        self.positives = np.bincount(self.places, self.is_positive)  # at each place
        self.hits, self.seen = self.positives.cumsum(), np.bincount(self.places).cumsum()
        self.terms = self.positives * self.hits / self.seen

    def precision(self) -> float:
        return 100 * float(self.terms.sum() / self.hits[-1])

    def precision_without_each(self) -> np.ndarray:
        """The places before the image's keep their terms, and the others have seen one less."""
        count, seen = self.hits[-1], (self.seen - 1).clip(min=1)
        before = self.terms.cumsum() - self.terms
        lost_negative, lost_positive = (
            before + (self.positives * hits / seen)[::-1].cumsum()[::-1]
            for hits in (self.hits, self.hits - 1)
        )
        # Without its only positive a class has no precision, so that image moves nothing.
        others = (lost_positive - (self.hits - 1) / seen) / (count - 1) if count > 1 else None
        if_positive = self.terms.sum() if others is None else others[self.places]
        return 100 * np.where(self.is_positive, if_positive, lost_negative[self.places] / count)


def average_precisions(scores: np.ndarray, targets: np.ndarray) -> dict[int, float]:
    """By column, for the classes that some image has."""
    return {at: _Ranking(scores[:, at], targets[:, at]).precision() for at in _present(targets)}


def mean_average_precision(scores: np.ndarray, targets: np.ndarray) -> float:
    return float(np.mean([*average_precisions(scores, targets).values()] or [0]))


def precision_marks(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The jackknife's pseudo-values, moved so that their mean is the mean average precision."""
    columns, without = _present(targets), np.zeros(len(targets))
    for at in columns:
        without += _Ranking(scores[:, at], targets[:, at]).precision_without_each() / len(columns)
    moves = (len(targets) - 1) * (without.mean() - without)
    return np.asarray(mean_average_precision(scores, targets) + moves)


def _present(targets: np.ndarray) -> list[int]:
    return list(np.flatnonzero((targets == 1).any(axis=0)).tolist())
