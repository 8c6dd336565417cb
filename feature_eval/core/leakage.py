"""Finds the validation and test images that a model has already seen, or that repeat."""

from typing import NamedTuple

import numpy as np

from simclr.data import History, first_occurrence, is_among, resembles
from simclr.io.console import Note, pluralize


class Identities(NamedTuple):
    """For each image, what identifies its content, and whether a model has seen its label."""

    families: np.ndarray  # equal for duplicates and near-duplicates
    digests: np.ndarray  # [N, 2]: hashes of the file and of the pixels
    is_fitted: np.ndarray  # the model was trained on this image's label before this command
    sketches: np.ndarray  # [N, WORDS] perceptual hashes; zeros, which match nothing, if unknown
    resembles_fitted: np.ndarray  # the model was trained on the label of a near-duplicate

    @classmethod
    def of(cls, families: np.ndarray, digests: np.ndarray, sketches: np.ndarray) -> "Identities":
        """The identities of images that no model has seen."""
        nothing = np.zeros(len(families), bool)
        return cls(families, digests, nothing, sketches, nothing)

    def seen_by(self, history: History) -> "Identities":
        """Also marks the images whose labels a model with this history was trained on."""
        is_near = resembles(self.sketches, history.fitted_sketches)
        return self._replace(
            is_fitted=self.is_fitted | is_among(self.digests, history.fitted_on),
            resembles_fitted=self.resembles_fitted | is_near,
        )

    @property
    def model_saw_label(self) -> np.ndarray:
        """Whether the model was trained on the label of each image, or of a duplicate of it."""
        return np.isin(self.families, self.families[self.is_fitted | self.resembles_fitted])


class Leaks(NamedTuple):
    """The rows that must be left out of the validation and test splits."""

    valid: np.ndarray  # validation images that are trained on, or repeated
    copies: np.ndarray  # test images that are trained on
    near_copies: np.ndarray  # test images that are altered copies of training images
    repeats: np.ndarray  # test images that duplicate an earlier test image

    @property
    def test(self) -> np.ndarray:
        return np.concatenate([self.copies, self.near_copies, self.repeats])

    def notes(self) -> list[Note]:
        """Says how many images are left out, and why."""
        trained = "images that the model is trained on with their labels"
        reasons = {
            f"byte for byte, or pixel for pixel, the same as {trained}": self.copies,
            f"resized, saved again or otherwise altered from {trained}": self.near_copies,
            "the same as another test image, which counts once": self.repeats,
        }
        notes = [
            Note(f"the score leaves out {pluralize(len(rows), 'test image')}: {reason}", True)
            for reason, rows in reasons.items()
            if len(rows)
        ]
        if len(self.valid):
            count = pluralize(len(self.valid), "validation image")
            notes.append(Note(f"left out {count}, as trained on or repeated"))
        return notes


def find_leaks(images: Identities, train: np.ndarray, valid: np.ndarray, test: np.ndarray) -> Leaks:
    """Finds the held-out images that duplicate a training image, or each other.

    For the test split, validation images count as trained on, since they select hyperparameters.
    """
    families, trained = images.families, np.union1d(train, np.flatnonzero(images.is_fitted))
    is_leaked = np.isin(families[valid], families[trained]) | images.model_saw_label[valid]
    is_leaked |= is_repeat(families[valid])
    trained = np.union1d(trained, valid)
    is_related = np.isin(families[test], families[trained]) | images.model_saw_label[test]
    is_copy = is_among(images.digests[test], images.digests[trained])
    others = test[~is_related & ~is_copy]
    repeats = others[is_repeat(families[others])]
    return Leaks(valid[is_leaked], test[is_copy], test[is_related & ~is_copy], repeats)


def is_repeat(families: np.ndarray) -> np.ndarray:
    """Whether each row duplicates an earlier one."""
    return np.asarray(first_occurrence(families) != np.arange(len(families)))
