"""Leakage: the validation and test images that a score must leave out, and why."""

from typing import NamedTuple

import numpy as np

from simclr._console import notice, warn
from simclr._data.history import is_among
from simclr._errors import UserError


class Identities(NamedTuple):
    """What tells the images apart, and what a model has seen of them. Each has a value a row."""

    families: np.ndarray  # equal for copies and near-copies
    digests: np.ndarray  # [N, 2] of the file and of the pixels
    is_fitted: np.ndarray  # the model was trained on its label before this command


class Leaks(NamedTuple):
    """Rows that are left out."""

    valid: np.ndarray  # validation images that are trained on, or repeated
    copies: np.ndarray  # test images that are trained on
    near_copies: np.ndarray  # test images that are altered copies of such
    repeats: np.ndarray  # test images that come a second time

    @property
    def test(self) -> np.ndarray:
        return np.concatenate([self.copies, self.near_copies, self.repeats])


def find_leaks(images: Identities, train: np.ndarray, valid: np.ndarray, test: np.ndarray) -> Leaks:
    """Finds what repeats a learnt image. Validation images count, as they pick the settings."""
    families, learnt = images.families, np.union1d(train, np.flatnonzero(images.is_fitted))
    is_spent = np.isin(families[valid], families[learnt]) | _is_repeat(families[valid])
    learnt = np.union1d(learnt, valid)
    is_related = np.isin(families[test], families[learnt])
    is_copy = is_among(images.digests[test], images.digests[learnt])
    others = test[~is_related & ~is_copy]
    return Leaks(
        valid[is_spent],
        test[is_copy],
        test[is_related & ~is_copy],
        others[_is_repeat(families[others])],
    )


def announce(leaks: Leaks, test_images_left: int) -> None:
    """Says what is left out, and refuses a test split of which nothing remains."""
    learnt = "images that the model is trained on with their labels"
    if len(leaks.test) and not test_images_left:
        raise UserError(
            f"all {len(leaks.test):,} test images are copies of {learnt}, so a score would mean "
            "nothing. Give other images as the test split."
        )
    reasons = {
        f"byte for byte, or pixel for pixel, the same as {learnt}": leaks.copies,
        f"resized, saved again or otherwise altered from {learnt}": leaks.near_copies,
        "copies of another test image, which counts once": leaks.repeats,
    }
    for reason, rows in reasons.items():
        if len(rows):
            warn(f"{len(rows):,} test images are {reason}, so they are left out of the score")
    if len(leaks.valid):
        notice(f"{len(leaks.valid):,} validation images are left out, as trained on or repeated")


def _is_repeat(families: np.ndarray) -> np.ndarray:
    is_repeat = np.ones(len(families), bool)
    is_repeat[np.unique(families, return_index=True)[1]] = False
    return is_repeat
