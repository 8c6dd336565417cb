"""Whether one score is above another by more than chance, on the same test images."""

from typing import NamedTuple

import numpy as np

from feature_eval._tasks.intervals import Evidence, evidence_in_groups, reach


class Marks(NamedTuple):
    """What each test image adds to a score, in each draw of the labels."""

    rows: np.ndarray
    values: np.ndarray  # [draws, rows]; their mean is the score
    groups: np.ndarray | None = None  # of the rows


class Difference(NamedTuple):
    """With its 95% interval."""

    mean: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        """0 unless the interval excludes zero."""
        return (self.low > 0) - (self.high < 0)


def difference(ours: Marks, theirs: Marks, full_marks: float) -> Difference:
    """It covers the choice of the test images or groups, and of the labels that were drawn."""
    _, own, other = np.intersect1d(ours.rows, theirs.rows, return_indices=True)
    gaps = ours.values[:, own] - theirs.values[:, other]
    (draws, images), mean, by_image = gaps.shape, float(gaps.mean()), gaps.mean(axis=0)
    worth = Evidence(images, max(1, images - 1))
    if ours.groups is not None:
        worth = evidence_in_groups(by_image, ours.groups[own], full_marks)
    # One more image is taken to differ in full, or a few that agree would look like certainty.
    of_images = by_image.var() / worth.images + (full_marks / worth.images) ** 2
    of_draws = gaps.mean(axis=1).var(ddof=1) / draws if draws > 1 else 0.0
    variance = of_images + of_draws
    # Welch's degrees of freedom.
    freedom = variance**2 / (of_images**2 / worth.freedom + of_draws**2 / max(1, draws - 1))
    half = reach(freedom) * float(np.sqrt(variance))
    return Difference(mean, mean - half, mean + half)
