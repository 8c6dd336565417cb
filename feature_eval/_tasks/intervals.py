"""95% intervals, for test images that are independent or that come in groups."""

import math
from typing import NamedTuple

import numpy as np


class Evidence(NamedTuple):
    """What some images are worth."""

    images: float  # independent ones that would say as much
    freedom: float  # the degrees of freedom of that estimate


def evidence_in_groups(marks: np.ndarray, groups: np.ndarray, full_marks: float) -> Evidence:
    """By the jackknife: each group is left out in turn, and the mean of the marks moves."""
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        return Evidence(1, 1)
    images, offsets = len(marks), marks - marks.mean()
    moves = np.bincount(members, offsets) / (1 - sizes / images)
    between = np.square(moves).sum() * (1 - 1 / len(sizes))
    typical_size = np.square(sizes).sum() / images
    # Until the marks show otherwise, the images of a group are taken to fare alike.
    doubt = full_marks**2
    inflation = (between + doubt * typical_size) / (np.square(offsets).sum() + doubt)
    return Evidence(images / max(1, inflation), max(1, images / typical_size - 1))


def reach(freedom: float) -> float:
    """Of an interval, in standard errors."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


def accuracy_interval(marks: np.ndarray, groups: np.ndarray | None) -> list[float]:
    """Wilson's, in percent. It covers the choice of test images or groups, not of seeds."""
    share = round(marks.sum() / 100) / len(marks)
    count, freedom = (
        Evidence(len(marks), math.inf) if groups is None else evidence_in_groups(marks, groups, 100)
    )
    pull = reach(freedom) ** 2 / count
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    ends = ((share + pull / 2 + side * half) / (1 + pull) for side in (-1, 1))
    return [min(100.0, max(0.0, round(100 * float(end), 12))) for end in ends]
