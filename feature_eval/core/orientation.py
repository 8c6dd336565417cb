"""Measures which flips, turns and crops suit a set of images and keep their labels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval.core.eval_data import EvalData
from feature_eval.core.settings import ViewSettings
from simclr.config.fields import if_auto
from simclr.data import ImageSet, in_batches, sample
from simclr.io.console import notice

_HOW_THEY_LOOK = {"satellite": "have no up and down", "photos": "may have an up and a down"}
_SAMPLE_SIZE, _STRIPS = 1000, 8
# The accuracy of telling top from bottom is about 0.5 for tiles, and at least 0.63 for photos.
_MAX_TILE_ACCURACY, _STANDARD_ERRORS = 0.6, 1.5
_SIDE, _EDGE = 32, 4  # in pixels: a thumbnail, and what a crop cuts off each of its sides
_FILTERS = 48
# A rise in a target's squared error counts from this fraction of its variance, and from this many
# standard errors. Crops need more evidence, since SimCLR learns much less without them.
_FOR_FLIPS, _FOR_CROPS = (0.1, 2.0), (0.25, 3.0)
_WITHOUT: dict[str, dict[str, Any]] = {
    "mirror": {"flip_probability": 0.0},
    "flip": {"vertical_flip_probability": 0.0},
    "turn": {"quarter_turns": False},
    "crop": {"crop_scale": (1.0, 1.0)},
}


class Views(NamedTuple):
    """The settings `views` and `avoid`, with `auto` resolved."""

    kind: str
    avoid: Sequence[str] = ()

    @property
    def overrides(self) -> dict[str, Any]:
        """The settings of the section `augment` that leave those augmentations out."""
        return {key: value for name in self.avoid for key, value in _WITHOUT[name].items()}


def resolve_views(images: ImageSet, data: EvalData, settings: ViewSettings) -> Views:
    if settings.views != "auto":
        return Views(settings.views, if_auto(settings.avoid, []))
    rows = np.union1d(images.splits.train, images.splits.unlabeled)
    found = "satellite" if lacks_orientation(images, rows) else "photos"
    notice(f"views={found}, since these images {_HOW_THEY_LOOK[found]}")
    if settings.avoid != "auto":
        return Views(found, settings.avoid)
    wanted = [*_WITHOUT] if found == "satellite" else ["mirror", "crop"]
    return Views(found, unsafe_augmentations(images, data, wanted))


def unsafe_augmentations(images: ImageSet, data: EvalData, wanted: Sequence[str]) -> list[str]:
    """Those of the `wanted` augmentations that may change a training label.

    Training with an augmentation makes a network blind to it. So each is judged by a quick head on
    features that are blind to it: their mean over flips or turns, or those of the centre alone.
    """
    strata = data.task.strata(data.targets[data.train])
    weights, count = 1 / np.bincount(strata)[strata], min(len(strata), _SAMPLE_SIZE)
    rows = np.random.default_rng(0).choice(data.train, count, False, weights / weights.sum())
    batches = images.plain(in_batches(rows := np.sort(rows), 100))
    pixels = torch.cat([F.adaptive_avg_pool2d(batch, _SIDE) for batch in batches])
    targets = data.targets[rows]
    if data.task.name == "classification":
        targets = targets[:, None] == np.unique(targets)
    truth = torch.from_numpy(targets.reshape(count, -1) - targets.mean(axis=0)).double()
    units = torch.from_numpy(data.independent_units(rows))
    same_unit = (units[:, None] == units).double()

    def error(values: Tensor) -> Tensor:
        return (values * (same_unit @ values)).sum(dim=0).sqrt() / count

    def is_worse(outputs: Tensor, fraction: float, errors: float) -> bool:
        rise = (outputs - truth).square() - (plain - truth).square()
        least = torch.maximum(fraction * truth.var(dim=0), errors * error(rise))
        return bool((rise.mean(dim=0) > least).any())

    features, variants = _random_features(pixels), [pixels]
    plain, unsafe = _held_out_outputs(features, truth, same_unit), list[str]()
    # Each is tried on top of those before it, since two flips together turn a 6 into a 9.
    for name in [each for each in wanted if each != "crop"]:
        more = [x.mT if name == "turn" else x.flip(3 if name == "mirror" else 2) for x in variants]
        summed = features + sum(map(_random_features, more))
        outputs = _held_out_outputs(summed, truth, same_unit)
        # If the head learns nothing, it cannot vouch for a flip, and leaving one out costs little.
        products = (outputs * truth).sum(dim=1)
        has_learnt = products.mean() > _FOR_FLIPS[1] * error(products)
        if not has_learnt or is_worse(outputs, *_FOR_FLIPS) or (name == "turn" and unsafe):
            unsafe.append(name)
        else:
            features, variants = summed, variants + more
    centres = _random_features(pixels[..., _EDGE:-_EDGE, _EDGE:-_EDGE])
    if "crop" in wanted and is_worse(_held_out_outputs(centres, truth, same_unit), *_FOR_CROPS):
        unsafe.append("crop")
    if unsafe:
        notice(f"training does not {' or '.join(unsafe)} these images, as that may change a label")
    return unsafe


def _random_features(images: Tensor) -> Tensor:
    """The pooled responses of random filters, over the whole image and over a grid of cells."""
    shape, generator = (_FILTERS, images.shape[1], 6, 6), torch.Generator().manual_seed(0)
    filters = torch.randn(shape, generator=generator)
    maps = F.conv2d(images, filters - filters.mean(dim=(2, 3), keepdim=True), None, 2, 2).relu_()
    cells = [F.adaptive_avg_pool2d(x, 4).flatten(1) for x in (maps, images)]
    return torch.cat([maps.mean(dim=(2, 3)), maps.amax(dim=(2, 3)), *cells], dim=1)


def _held_out_outputs(features: Tensor, targets: Tensor, same_unit: Tensor) -> Tensor:
    """The outputs of ridge regression for each image, fitted without its group."""
    scaled = ((features - features.mean(dim=0)) / (features.std(dim=0) + 1e-6)).double()
    scaled[:, : 2 * _FILTERS] *= 3  # so that the whole image weighs as much as the cells
    inverse = (scaled @ scaled.T / scaled.shape[1] + 1 + torch.eye(len(scaled))).inverse()
    return targets - torch.linalg.solve(inverse * same_unit, inverse @ targets)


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
