"""Keeps a score to the images that were never fitted on."""

from dataclasses import replace

import numpy as np

from feature_eval._shared.labels import Labels
from feature_eval._shared.near_copies import Rows, near_copies
from simclr._console import notice, warn
from simclr._data.history import is_among
from simclr._errors import UserError


def without_fitted(labels: Labels, fitted_on: np.ndarray, is_fitting: bool = True) -> Labels:
    """`fitted_on` has the digests that the weights and any head came with.

    `is_fitting` adds the training images, and the validation images that pick the settings.
    """
    contents = labels.contents
    if contents is None:
        return labels
    trained_on = np.union1d(fitted_on, contents[labels.train]) if is_fitting else fitted_on
    valid = labels.valid[~is_among(contents[labels.valid], trained_on)]
    trained_on = np.union1d(trained_on, contents[labels.valid]) if is_fitting else trained_on
    test = labels.test[~is_among(contents[labels.test], trained_on)]
    copies = len(labels.test) - len(test)
    if copies and not len(test):
        raise UserError(
            f"all {copies:,} test images are the same as images that the model is trained on with "
            "their labels, so a score would mean nothing. Give other images as the test split."
        )
    if copies:
        warn(
            f"{copies:,} test images are byte for byte, or pixel for pixel, the same as images "
            "that the model is trained on with their labels, so they are left out of the score"
        )
    if spent := len(labels.valid) - len(valid):
        notice(f"{spent:,} validation images are left out, since the model is trained on them")
    known = int(is_among(contents[labels.train], fitted_on).sum())
    held_out = contents[np.union1d(labels.valid, labels.test)]
    spare = labels.spare[~is_among(contents[labels.spare], np.unique(held_out))]
    return replace(labels, valid=valid, test=test, spare=spare, copies=copies, known=known)


def with_near_copies(labels: Labels, train: Rows, test: Rows) -> Labels:
    """From the features of the images that are trained on, and of `labels.test`.

    They are counted and not left out, since an encoder's judgement must not choose its own test.
    """
    if labels.unit != "images":
        return labels
    return replace(labels, near_copies=int(near_copies(train, test).sum()))
