"""Keeps a score to the images that were never fitted on."""

from dataclasses import replace

import numpy as np

from feature_eval._shared.labels import Labels
from simclr._interface.commands import UserError, notice, warn
from simclr._interface.data import is_among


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
    return replace(labels, valid=valid, test=test, copies=copies, known=known)
