"""Draws the random choices behind each view, with torchvision's distributions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simclr.config.schema import ResolvedAugment
from simclr.preprocessing import Preprocessing

_CROP_ATTEMPTS = 10
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
_OVERLAP_GRID, _VIEW_GRID = (
    (torch.cartesian_prod(torch.arange(side), torch.arange(side)) + 0.5) / side for side in (3, 6)
)
SHARED_PLACES, OWN_PLACES = len(_OVERLAP_GRID), len(_VIEW_GRID)


class ViewParameters(NamedTuple):
    """The random choices for M views, with those of one image in consecutive rows."""

    box: Tensor  # [M, 4] top, left, height, width, in stored pixels
    flips: Tensor  # [M, 2] vertical, horizontal
    turns: Tensor  # [M] quarter turns, anticlockwise
    jitter: Tensor  # [M] whether the colours are jittered
    factors: Tensor  # [M, 3] brightness, contrast, saturation; 1 without jitter
    hue: Tensor  # [M, 1] shift in turns for RGB, else [M, C] change of each channel's gain
    order: Tensor  # [M, 4] the four colour operations, first to last
    grey: Tensor  # [M]
    sigma: Tensor  # [M] 0 without blur

    def rows(self, start: int, stop: int) -> "ViewParameters":
        return ViewParameters(*(values[start:stop] for values in self))

    def to(self, device: torch.device) -> "ViewParameters":
        non_blocking = device.type == "cuda"  # MPS would read the source after it is freed
        return ViewParameters(*(values.to(device, non_blocking=non_blocking) for values in self))


def draw_parameters(
    settings: ResolvedAugment,
    strength: float,
    sizes: np.ndarray,
    stored_shape: Sequence[int],
    key: Sequence[int],
    first_position: int = 0,
) -> ViewParameters:
    """Draws parameters for images of the original `sizes` [B, 2], decoded to [H, W, C].

    They depend only on `key` and on each image's position in the whole batch.
    """
    bands = stored_shape[2]
    hues = 1 if bands == 3 else bands
    widths = [2 * _CROP_ATTEMPTS + 2, 2, 1, 1, 3, hues, 4, 1, 2]
    bits = np.random.PCG64(list(key)).advance(first_position * settings.views * sum(widths))
    uniform = np.random.Generator(bits).random((len(sizes) * settings.views, sum(widths)))
    crop, flips, turns, jitter, factors, hue, order, grey, blur = np.split(
        uniform, np.cumsum(widths)[:-1], axis=1
    )

    sizes = np.repeat(sizes, settings.views, axis=0)
    jittered = jitter < settings.jitter_probability
    reach = strength * np.array([settings.brightness, settings.contrast, settings.saturation])
    hue_reach = min(0.5, strength * settings.hue) if bands > 1 else 0.0
    blurred = blur[:, 0] < settings.blur_probability
    columns = (
        _to_stored(_crop_boxes(settings, sizes, crop), sizes, stored_shape),
        flips < [settings.vertical_flip_probability, settings.flip_probability],
        (turns[:, 0] * 4 * settings.quarter_turns).astype(np.int64),
        jittered[:, 0],
        np.where(jittered, _between(np.maximum(0, 1 - reach), 1 + reach, factors), 1),
        _between(-hue_reach, hue_reach, hue) * jittered,
        order.argsort(axis=1),
        grey[:, 0] < settings.grey_probability,
        _between(*settings.blur_sigma, blur[:, 1]) * blurred,
    )
    return ViewParameters(*map(_tensor, columns))


def places_in_views(chosen: ViewParameters, views: int, stored_size: Sequence[int]) -> Tensor:
    """Pairs places in each view with the same places in its image: [N, views, places, 4].

    A place is a row and a column as fractions of the view, and then as fractions of the image.
    The first `SHARED_PLACES` are a grid over the overlap of an image's views. If those do not
    overlap, it spans the gap between them. The other `OWN_PLACES` are a grid over each view.
    """
    corner, extent = chosen.box.view(-1, views, 1, 4).chunk(2, dim=3)
    low, high = corner.amax(dim=1, keepdim=True), (corner + extent).amin(dim=1, keepdim=True)
    shared = (low + _OVERLAP_GRID * (high - low)).expand(-1, views, -1, -1)
    in_image = torch.cat([shared, corner + _VIEW_GRID * extent], dim=2)
    places = (in_image - corner) / extent
    places = torch.where(chosen.flips.view(-1, views, 1, 2), 1 - places, places)
    for turn in (1, 2, 3):
        turned = torch.stack([1 - places[..., 1], places[..., 0]], dim=3)
        places = torch.where(chosen.turns.view(-1, views, 1, 1) >= turn, turned, places)
    return torch.cat([places, in_image / torch.tensor(stored_size)], dim=3)


def center_boxes(sizes: np.ndarray, stored_size: Sequence[int], own: Preprocessing) -> Tensor:
    """The part of each image that evaluation sees, in stored pixels."""
    output = np.array(own.input_shape[:2])
    extent = output * (sizes / output).min(axis=1, keepdims=True) * own.center_crop
    if own.squash_above:
        shorter, longer = np.sort(sizes * output[::-1]).T[:, :, None]
        extent = np.where(longer > own.squash_above * shorter, sizes, extent)
    return _tensor(_to_stored(np.hstack([(sizes - extent) / 2, extent]), sizes, stored_size))


def _between(low: np.ndarray | float, high: np.ndarray | float, share: np.ndarray) -> np.ndarray:
    return low + (high - low) * share


def _tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32) if values.dtype.kind == "f" else values)


def _crop_boxes(settings: ResolvedAugment, sizes: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """The first of ten attempts that fits the image, or else a central crop."""
    scale, shape, corner = np.split(uniform, [_CROP_ATTEMPTS, 2 * _CROP_ATTEMPTS], axis=1)
    height, width = sizes.astype(np.float64).T[:, :, None]  # [M, 1] each
    narrowest, widest = settings.crop_ratio
    area = height * width * _between(*settings.crop_scale, scale)
    ratio = np.exp(_between(np.log(narrowest), np.log(widest), shape))
    heights, widths = np.sqrt(area / ratio).round(), np.sqrt(area * ratio).round()
    fits = (heights > 0) & (heights <= height) & (widths > 0) & (widths <= width)

    first = np.arange(len(sizes)), fits.argmax(axis=1)
    found = fits[first][:, None]
    central = np.hstack([np.minimum(height, width / narrowest), np.minimum(width, height * widest)])
    extent = np.where(found, np.stack([heights[first], widths[first]], axis=1), central.round())
    origin = np.where(found, np.floor(corner * (sizes - extent + 1)), (sizes - extent) // 2)
    return np.hstack([origin, extent])


def _to_stored(boxes: np.ndarray, sizes: np.ndarray, stored_size: Sequence[int]) -> np.ndarray:
    stored = np.array(stored_size[:2])
    extent = np.clip((boxes[:, 2:] * stored / sizes).round(), 1, stored)
    origin = np.clip((boxes[:, :2] * stored / sizes).round(), 0, stored - extent)
    return np.hstack([origin, extent])
