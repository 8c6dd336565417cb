"""Measures which flips, turns, crops and colour changes suit a set of images."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from simclr.data.image_set import ImageSet, in_batches, sample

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
_TURNED = {"vertical_flip_probability": 0.5, "quarter_turns": True}
# With labels or a teacher to say what matters, hue need not be hidden as much as in plain SimCLR.
_COLOUR = {"augment.hue": 0.1, "augment.saturation": 0.4, "augment.grey_probability": 0.05}
_STRONG_JITTER, _MILD_JITTER = 0.6, 0.3
# Images that seem upright are turned all the same, if that explains this fraction of the variance
# by this many standard errors. Blood cells, which are lit unevenly, gain 0.15, and photos 0.06.
_FOR_TURNS = (0.1, 3.0)
_LIGHTING_ERRORS = 1.5


class Views(NamedTuple):
    """A kind of image, such as `photos` or `satellite`, and the augmentations to leave out."""

    kind: str
    avoid: Sequence[str] = ()

    @property
    def augmentations(self) -> list[str]:
        """The names of the augmentations that this kind of image gets, unless they are avoided."""
        return ["mirror", "crop"] if self.kind == "photos" else [*_WITHOUT]

    @property
    def overrides(self) -> dict[str, Any]:
        """The settings of the section `augment` that leave those augmentations out."""
        return {key: value for name in self.avoid for key, value in _WITHOUT[name].items()}


class Evidence:
    """Thumbnails of some images with their targets, which a quick head learns to predict.

    Training with an augmentation makes a network blind to it. So an augmentation is judged by the
    held-out error of a head whose features are blind to it.
    """

    def __init__(
        self,
        images: ImageSet,
        rows: np.ndarray,
        targets: np.ndarray,
        strata: np.ndarray,
        units: np.ndarray,
    ) -> None:
        """Samples the `strata` evenly. Rows with equal `units` are held out together."""
        weights, count = 1 / np.bincount(strata)[strata], min(len(rows), _SAMPLE_SIZE)
        places = np.random.default_rng(0).choice(len(rows), count, False, weights / weights.sum())
        places = places[np.argsort(rows[places])]
        batches = images.plain(in_batches(rows[places], 100))
        self.images = images
        self.pixels = torch.cat([F.adaptive_avg_pool2d(batch, _SIDE) for batch in batches])
        self.features = _random_features(self.pixels)
        targets = targets[places].reshape(count, -1)
        self._truth = torch.from_numpy(targets - targets.mean(axis=0)).double()
        self._same_unit = torch.from_numpy(units[places, None] == units[places]).double()
        self._plain = self.outputs(self.features)

    def outputs(self, features: Tensor) -> Tensor:
        """The outputs of ridge regression for each image, fitted without its unit."""
        scaled = (features - features.mean(dim=0)) / (features.std(dim=0) + 1e-6)
        scaled[:, : 2 * _FILTERS] *= 3  # so that the whole image weighs as much as the cells
        scaled = scaled.double()
        inverse = (scaled @ scaled.T / scaled.shape[1] + 1 + torch.eye(len(scaled))).inverse()
        return self._truth - torch.linalg.solve(inverse * self._same_unit, inverse @ self._truth)

    def has_learnt(self, outputs: Tensor) -> bool:
        products = (outputs * self._truth).sum(dim=1)
        return bool(products.mean() > _FOR_FLIPS[1] * self._standard_error(products))

    def gain(self, outputs: Tensor) -> tuple[float, float]:
        """The fraction of the variance explained beyond the plain features, and its error."""
        gains = -self._rise(outputs).mean(dim=1) / self._truth.square().mean()
        return float(gains.mean()), float(self._standard_error(gains - gains.mean()))

    def _rise(self, outputs: Tensor) -> Tensor:
        """How much larger each squared error is than with the plain features."""
        return (outputs - self._truth).square() - (self._plain - self._truth).square()

    def is_worse(self, outputs: Tensor, fraction: float, errors: float) -> bool:
        """Whether the error of any one target has clearly risen."""
        rise = self._rise(outputs)
        least = torch.maximum(
            fraction * self._truth.var(dim=0), errors * self._standard_error(rise)
        )
        return bool((rise.mean(dim=0) > least).any())

    def _standard_error(self, values: Tensor) -> Tensor:
        return (values * (self._same_unit @ values)).sum(dim=0).sqrt() / len(values)


def choose_views(evidence: Evidence, rows: np.ndarray, has_labels: bool) -> dict[str, Any]:
    """The pretraining settings, by dotted key, that suit the training images in `rows`."""
    height, width, _ = evidence.images.preprocessing.input_shape
    is_upright = not (lacks_orientation(evidence.images, rows) or _gains_from_turns(evidence))
    views = Views("photos" if is_upright else "satellite")
    avoid = unsafe_augmentations(evidence, views.augmentations)
    if is_upright and not has_labels:
        avoid.append("mirror")  # most teachers are blind to mirroring, so they cannot vouch for it
    if height != width:
        avoid.append("turn")
    augment = ({} if is_upright else _TURNED) | views._replace(avoid=avoid).overrides
    strength = _MILD_JITTER if _needs_lighting(evidence) else _STRONG_JITTER
    return _COLOUR | {"dataset.s": strength} | {f"augment.{key}": x for key, x in augment.items()}


def _gains_from_turns(evidence: Evidence) -> bool:
    """Whether the targets are far easier to predict from features that no flip or turn changes."""
    sides = evidence.pixels, evidence.pixels.flip(3)
    features = [_random_features(x.rot90(turns, (2, 3))) for x in sides for turns in range(4)]
    gain, error = evidence.gain(evidence.outputs(torch.stack(features).sum(dim=0)))
    return gain > max(_FOR_TURNS[0], _FOR_TURNS[1] * error)


def _needs_lighting(evidence: Evidence) -> bool:
    """Whether the targets are clearly harder to predict without brightness and contrast.

    In doubt they are not, since mild jitter can cost far more accuracy than strong jitter.
    """
    deviation, mean = torch.std_mean(evidence.pixels, dim=(1, 2, 3), keepdim=True)
    features = _random_features((evidence.pixels - mean) / (deviation + 1e-6))
    gain, error = evidence.gain(evidence.outputs(features))
    return gain < -_LIGHTING_ERRORS * error


def unsafe_augmentations(evidence: Evidence, wanted: Sequence[str]) -> list[str]:
    """Those of the `wanted` augmentations that may change a target.

    The blind features are the mean over flips or turns, or those of the centre alone.
    """
    features, variants, unsafe = evidence.features, [evidence.pixels], list[str]()
    # Each is tried on top of those before it, since two flips together turn a 6 into a 9.
    for name in [each for each in wanted if each != "crop"]:
        more = [x.mT if name == "turn" else x.flip(3 if name == "mirror" else 2) for x in variants]
        summed = features + sum(map(_random_features, more))
        outputs = evidence.outputs(summed)
        # If the head learns nothing, it cannot vouch for a flip, and leaving one out costs little.
        is_safe = evidence.has_learnt(outputs) and not evidence.is_worse(outputs, *_FOR_FLIPS)
        if is_safe and not (name == "turn" and unsafe):
            features, variants = summed, variants + more
        else:
            unsafe.append(name)
    centres = _random_features(evidence.pixels[..., _EDGE:-_EDGE, _EDGE:-_EDGE])
    if "crop" in wanted and evidence.is_worse(evidence.outputs(centres), *_FOR_CROPS):
        unsafe.append("crop")
    return unsafe


def _random_features(images: Tensor) -> Tensor:
    """The pooled responses of random filters, over the whole image and over a grid of cells."""
    shape, generator = (_FILTERS, images.shape[1], 6, 6), torch.Generator().manual_seed(0)
    filters = torch.randn(shape, generator=generator)
    maps = F.conv2d(images, filters - filters.mean(dim=(2, 3), keepdim=True), None, 2, 2).relu_()
    cells = [F.adaptive_avg_pool2d(x, 4).flatten(1) for x in (maps, images)]
    return torch.cat([maps.mean(dim=(2, 3)), maps.amax(dim=(2, 3)), *cells], dim=1)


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
