"""Leakage: the validation and test images that a score must leave out, and why."""

from typing import NamedTuple

import numpy as np

from simclr.data.duplicates import first_with_same
from simclr.data.history import History, is_among
from simclr.data.sketches import resembles
from simclr.io.console import notice, pluralize, warn
from simclr.io.errors import UserError


class Identities(NamedTuple):
    """What tells the images apart, and what a model has seen of them. Each has a value a row."""

    families: np.ndarray  # equal for copies and near-copies
    digests: np.ndarray  # [N, 2] of the file and of the pixels
    is_fitted: np.ndarray  # the model was trained on its label before this command
    sketches: np.ndarray  # [N, WORDS]; zeros, which match nothing, where they are not known
    resembles_fitted: np.ndarray  # it is a near-copy of such an image, which the data lacks

    @classmethod
    def of(cls, families: np.ndarray, digests: np.ndarray, sketches: np.ndarray) -> "Identities":
        """Those of images that no model has seen."""
        nothing = np.zeros(len(families), bool)
        return cls(families, digests, nothing, sketches, nothing)

    def unseen(self) -> "Identities":
        return Identities.of(self.families, self.digests, self.sketches)

    def seen_by(self, history: History) -> "Identities":
        """Also marks what a model with this history was fitted on."""
        is_near = resembles(self.sketches, history.fitted_sketches)
        return self._replace(
            is_fitted=self.is_fitted | is_among(self.digests, history.fitted_on),
            resembles_fitted=self.resembles_fitted | is_near,
        )

    @property
    def model_saw_label(self) -> np.ndarray:
        """Whether the model was fitted on each image, or on a copy of it."""
        return np.isin(self.families, self.families[self.is_fitted | self.resembles_fitted])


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
    is_spent = np.isin(families[valid], families[learnt]) | images.model_saw_label[valid]
    is_spent |= is_repeat(families[valid])
    learnt = np.union1d(learnt, valid)
    is_related = np.isin(families[test], families[learnt]) | images.model_saw_label[test]
    is_copy = is_among(images.digests[test], images.digests[learnt])
    others = test[~is_related & ~is_copy]
    return Leaks(
        valid[is_spent],
        test[is_copy],
        test[is_related & ~is_copy],
        others[is_repeat(families[others])],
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
        "the same as another test image, which counts once": leaks.repeats,
    }
    for reason, rows in reasons.items():
        if len(rows):
            warn(f"the score leaves out {pluralize(len(rows), 'test image')}: {reason}")
    if len(leaks.valid):
        notice(
            f"left out {pluralize(len(leaks.valid), 'validation image')}, as trained on or repeated"
        )


def is_repeat(families: np.ndarray) -> np.ndarray:
    """Whether an earlier row is of the same family."""
    return np.asarray(first_with_same(families) != np.arange(len(families)))
