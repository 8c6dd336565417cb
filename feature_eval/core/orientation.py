"""Detects whether images have an upright orientation, as photos do and satellite tiles do not."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from simclr.data import ImageSet, in_batches, sample
from simclr.io.console import notice

_HOW_THEY_LOOK = {"satellite": "have no up and down", "photos": "may have an up and a down"}
_SAMPLE_SIZE, _STRIPS = 1000, 8
# The accuracy of telling top from bottom is about 0.5 for tiles, and at least 0.63 for photos.
_MAX_TILE_ACCURACY, _STANDARD_ERRORS = 0.6, 1.5


def resolve_views(images: ImageSet, setting: str) -> str:
    """Resolves `views=auto` to `satellite` or `photos`."""
    if setting != "auto":
        return setting
    rows = np.union1d(images.splits.train, images.splits.unlabeled)
    found = "satellite" if lacks_orientation(images, rows) else "photos"
    notice(f"views={found}, since these images {_HOW_THEY_LOOK[found]}")
    return found


def lacks_orientation(images: ImageSet, rows: np.ndarray) -> bool:
    """Whether a leave-one-out classifier clearly fails to tell an image's top from its bottom."""
    batches = images.plain(in_batches(sample(rows, _SAMPLE_SIZE), 100))
    strips = torch.cat([_by_strip(batch) for batch in batches])
    asymmetry = (strips - strips.flip(2)).flatten(1)
    asymmetry = F.normalize(asymmetry / asymmetry.square().mean(dim=0).sqrt().clamp(min=1e-9))
    agrees = torch.linalg.vecdot(asymmetry.sum(dim=0) - asymmetry, asymmetry) > 0
    margin = _STANDARD_ERRORS * 0.5 / len(agrees) ** 0.5
    return float(agrees.float().mean()) + margin < _MAX_TILE_ACCURACY


def _by_strip(images: Tensor) -> Tensor:
    """The colour, the contrast and the roughness of each horizontal strip, from top to bottom."""
    roughness = (images - images.roll(1, dims=3)).abs().mean(dim=3)
    rows = torch.cat([images.mean(dim=3), images.std(dim=3, correction=0), roughness], dim=1)
    return F.adaptive_avg_pool1d(rows, _STRIPS)
