"""Tells photos, which have an up and a down, from tiles, which can be turned at will."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from simclr.data.image_set import ImageSet, in_batches, sample
from simclr.io.console import notice

_HOW_THEY_LOOK = {"satellite": "have no up and down", "photos": "may have an up and a down"}
_LOOKED_AT, _STRIPS = 1000, 8
# Satellite and tissue tiles give about 0.5, and photos from 0.63 up.
_CHANCE_AND_A_BIT, _CAUTION = 0.6, 1.5  # in standard errors


def views_for(images: ImageSet, setting: str) -> str:
    """The recipe whose views suit these images, or `photos`."""
    if setting != "auto":
        return setting
    rows = np.union1d(images.splits.train, images.splits.unlabeled)
    found = "satellite" if can_be_turned(images, rows) else "photos"
    notice(f"views={found}, since these images {_HOW_THEY_LOOK[found]}")
    return found


def can_be_turned(images: ImageSet, rows: np.ndarray) -> bool:
    """Whether the other images clearly fail to tell each one's top from its bottom."""
    batches = images.plain(in_batches(sample(rows, _LOOKED_AT), 100))
    strips = torch.cat([_by_strip(batch) for batch in batches])
    leanings = (strips - strips.flip(2)).flatten(1)
    leanings = F.normalize(leanings / leanings.square().mean(dim=0).sqrt().clamp(min=1e-9))
    agrees = torch.linalg.vecdot(leanings.sum(dim=0) - leanings, leanings) > 0
    return float(agrees.float().mean()) + _CAUTION * 0.5 / len(agrees) ** 0.5 < _CHANCE_AND_A_BIT


def _by_strip(images: Tensor) -> Tensor:
    """The colour, the contrast and the roughness of each strip, from top to bottom."""
    roughness = (images - images.roll(1, dims=3)).abs().mean(dim=3)
    rows = torch.cat([images.mean(dim=3), images.std(dim=3, correction=0), roughness], dim=1)
    return F.adaptive_avg_pool1d(rows, _STRIPS)
