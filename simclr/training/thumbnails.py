"""Turns images of any bit depth and number of channels into RGB thumbnails."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from simclr.augment.views import RandomViews, center_view
from simclr.data.image_set import ImageSet, in_batches, sample
from simclr.preprocessing import Preprocessing
from simclr.randomness import FIXED_VIEWS

_SENTINEL_2_BANDS, _SENTINEL_2_RGB = (12, 13), [3, 2, 1]
_DIM = 0.6  # 16-bit and float images are brightened if their highlights are below this
_GAP = 2


def as_rgb(views: Tensor, preprocessing: Preprocessing) -> Tensor:
    """The three channels to show of views [N, C, h, w]."""
    bands = views.shape[1]
    is_sentinel = bands in _SENTINEL_2_BANDS and not preprocessing.bands
    return views[:, _SENTINEL_2_RGB if is_sentinel else [b % bands for b in range(3)]].float().cpu()


def _gain(images: ImageSet) -> float:
    """The factor by which all thumbnails of a data set are brightened. It is 1 for 8 bits."""
    if not images.store.facts["depth"].any():
        return 1.0
    splits = images.splits
    rows = np.union1d(splits.train, splits.unlabeled)
    pixels = images.pixels(sample(rows if len(rows) else np.union1d(splits.valid, splits.test), 32))
    shown = as_rgb(center_view(pixels, images.preprocessing), images.preprocessing)
    highlight = float(np.quantile(shown, 0.995))
    return 1 / highlight if 0 < highlight < _DIM else 1.0


def _to_rgb(views: Tensor, side: int, images: ImageSet) -> Tensor:
    """Views [N, C, h, w] in [0, 1] as bytes [N, 3, side, side]."""
    rgb = _gain(images) * as_rgb(views, images.preprocessing)
    height, width = (max(1, round(side * size / max(rgb.shape[2:]))) for size in rgb.shape[2:])
    rgb = F.interpolate(rgb, (height, width), mode="bilinear", antialias=True)
    rgb = F.pad(rgb, [0, side - width, 0, side - height], value=1)
    return (255 * rgb.clamp(0, 1)).round().byte()


def make_thumbnails(images: ImageSet, rows: np.ndarray, side: int) -> Tensor:
    pieces = []
    for pixels in images.load(in_batches(rows, 64)):
        views = center_view(pixels, images.preprocessing)
        shrink = min(1.0, side / max(views.shape[2:]))  # early, to bound the memory
        size = [max(1, round(shrink * length)) for length in views.shape[2:]]
        pieces.append(F.interpolate(views, size, mode="bilinear", antialias=True))
    return _to_rgb(torch.cat(pieces), side, images)


def grid(tiles: Tensor, columns: int) -> np.ndarray:
    """Bytes [N, 3, s, s] as one picture [H, W, 3], row by row."""
    framed = F.pad(tiles, [_GAP] * 4, value=255).unflatten(0, (-1, columns))
    return framed.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1).numpy()


def view_grid(images: ImageSet, rows: np.ndarray, views: RandomViews, seed: int) -> np.ndarray:
    """A picture with a column for each image: the image, and under it up to four of its views."""
    pixels = images.pixels(sample(rows, 12, seed))
    made = images.preprocessing.denormalise(views.make(pixels, (seed, FIXED_VIEWS)))
    whole = center_view(pixels, images.preprocessing)
    made = F.interpolate(made, whole.shape[2:], mode="bilinear").unflatten(0, (len(whole), -1))
    lines = torch.cat([whole[None], made.transpose(0, 1)[:4]])
    return grid(_to_rgb(lines.flatten(0, 1), 96, images), columns=len(whole))
