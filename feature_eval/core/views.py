"""Chooses the flips, turns and crops with which a command trains on labelled images."""

import numpy as np

from feature_eval.core.eval_data import EvalData
from feature_eval.core.settings import ViewSettings
from simclr.config.fields import if_auto
from simclr.data import ImageSet
from simclr.io.console import notice
from simclr.training import Evidence, Views, lacks_orientation, unsafe_augmentations

_HOW_THEY_LOOK = {"satellite": "have no up and down", "photos": "may have an up and a down"}


def resolve_views(images: ImageSet, data: EvalData, settings: ViewSettings) -> Views:
    if settings.views != "auto":
        return Views(settings.views, if_auto(settings.avoid, []))
    rows = np.union1d(images.splits.train, images.splits.unlabeled)
    found = Views("satellite" if lacks_orientation(images, rows) else "photos")
    notice(f"views={found.kind}, since these images {_HOW_THEY_LOOK[found.kind]}")
    if settings.avoid != "auto":
        return found._replace(avoid=settings.avoid)
    return found._replace(avoid=unsafe_for_labels(images, data, found.augmentations))


def unsafe_for_labels(images: ImageSet, data: EvalData, wanted: list[str]) -> list[str]:
    """Those of the `wanted` augmentations that may change a training label."""
    targets = data.targets[data.train]
    strata, units = data.task.strata(targets), data.independent_units(data.train)
    if data.task.name == "classification":
        targets = targets[:, None] == np.unique(targets)
    unsafe = unsafe_augmentations(Evidence(images, data.train, targets, strata, units), wanted)
    if unsafe:
        notice(f"training does not {' or '.join(unsafe)} these images, as that may change a label")
    return unsafe
