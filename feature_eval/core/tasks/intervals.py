"""95% intervals of a score, and of the gap between two scores on the same test images."""

import math
from typing import NamedTuple

import numpy as np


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


class _SampleSize(NamedTuple):
    effective: float  # the number of independent images that would give the same variance
    freedom: float  # the degrees of freedom of that estimate


def accuracy_interval(scores: np.ndarray, groups: np.ndarray | None) -> list[float]:
    """Wilson's interval in percent. It covers the choice of test images or groups, not of seeds."""
    share = round(scores.sum() / 100) / len(scores)
    count, freedom = (len(scores), math.inf) if groups is None else _in_groups(scores, groups, 100)
    pull = _t_quantile(freedom) ** 2 / count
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
    size = _SampleSize(images, max(1, images - 1))
    if ours.groups is not None:
        size = _in_groups(by_image, ours.groups[own], best)
    # Assume one more image on which the two differ fully, so that few images never give certainty.
    of_images = by_image.var() / size.effective + (best / size.effective) ** 2
    of_draws = gaps.mean(axis=1).var(ddof=1) / draws if draws > 1 else 0.0
    variance = of_images + of_draws
    # Welch's degrees of freedom.
    freedom = variance**2 / (of_images**2 / size.freedom + of_draws**2 / max(1, draws - 1))
    half = _t_quantile(freedom) * float(np.sqrt(variance))
    return Gap(mean, max(mean - half, worst - best), min(mean + half, best - worst))


def _in_groups(scores: np.ndarray, groups: np.ndarray, best: float) -> _SampleSize:
    """The effective sample size of grouped images, by a leave-one-group-out jackknife."""
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        return _SampleSize(1, 1)
    images, offsets = len(scores), scores - scores.mean()
    moves = np.bincount(members, offsets) / (1 - sizes / images)
    between = np.square(moves).sum() * (1 - 1 / len(sizes))
    typical_size = np.square(sizes).sum() / images
    # The prior assumes that the images of a group are perfectly correlated.
    prior = best**2
    inflation = (between + prior * typical_size) / (np.square(offsets).sum() + prior)
    return _SampleSize(images / max(1, inflation), max(1, images / typical_size - 1))


def tolerance_factor(count: int, share: float, confidence: float) -> float:
    """The k for which `share` of a normal population lies below a sample's mean + k * std."""
    from scipy.stats import nct, norm

    return float(nct.ppf(confidence, count - 1, norm.ppf(share) * count**0.5) / count**0.5)


def _t_quantile(freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))
