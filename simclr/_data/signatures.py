"""Perceptual signatures of images, and a search for those that are unusually close.

A signature is the lowest frequencies of the grey image's cosine transform. Resizing and JPEG leave
those alone, brightness only scales them, and a flip or a turn changes their signs and order.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

FREQUENCIES = 16  # along each side
LUMA = (0.299, 0.587, 0.114)
_SEARCHED = 12  # of those; the higher ones suffer more from JPEG
_GAP = 0.6  # a copy's distance is at most this share of the distance to the crowd
_FEWEST_COPIES, MOST_COPIES = 3, 24  # more versions of one picture than this are a crowd
_TREES, _LEAF, _ONE_LEAF = 4, 384, 4096


def signatures_of(values: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """int8 [N, F, F] from images [N, H, W, C]. A plain image has zeros.

    `coverage` [N, 2] is the share of the height and the width that the image itself takes up.
    """
    bands = values.shape[3]
    weights = torch.tensor(LUMA) if bands == 3 else torch.full((bands,), 1 / bands)
    grey = torch.from_numpy(values).float() @ weights
    grey = grey - grey[:, :1, :1]  # exactly 0 for a plain image, which its mean would not give
    grey -= grey.mean(dim=(1, 2), keepdim=True)
    down, across = (_cosines(grey.shape[1 + axis], coverage[:, axis]) for axis in (0, 1))
    steps = torch.arange(float(FREQUENCIES))
    # In photos, amplitude falls with frequency. This gives each an equal say.
    spectra = down @ grey @ across.mT * torch.hypot(steps[:, None], steps)
    spectra /= spectra.abs().amax(dim=(1, 2), keepdim=True)
    return (127 * spectra.nan_to_num(0)).round().to(torch.int8).numpy()


def _cosines(side: int, coverage: np.ndarray) -> Tensor:
    """The transform's basis [N, F, side], over the part of each side that the image covers."""
    shares, place = np.unique(coverage, return_inverse=True)
    length, pixels = side * torch.from_numpy(shares)[:, None, None], torch.arange(side)
    angles = torch.arange(FREQUENCIES)[:, None] * torch.pi * (pixels + 0.5) / length
    return (angles.cos() * (length - pixels).clamp(0, 1))[place]


def close_pairs(signatures: np.ndarray) -> np.ndarray:
    """[P, 2] places of signatures that are far closer to each other than to the crowd.

    No one distance marks a copy: two solar cells are closer than a photo and its brightened copy.
    But a look-alike has many more that are about as close. The closest pairs come first.
    """
    if len(signatures) < 2:
        return np.empty((0, 2), np.int64)
    crowd = most_copies(len(signatures))
    distances, places = _nearest(_without_orientation(signatures), crowd)
    # Without a crowd, unrelated images would be about 1 away.
    reach = _GAP * distances[:, -1:].clamp(max=1)
    first, rank = torch.where(distances < reach)
    pairs = torch.stack([first, places[first, rank]], dim=1).sort(dim=1).values.numpy()
    pairs, once = np.unique(pairs, axis=0, return_index=True)
    return pairs[np.argsort(distances[first, rank].numpy()[once], kind="stable")]


def most_copies(count: int) -> int:
    """How many versions of one picture can be told from a crowd, among so many images."""
    return min(max(count // 6, _FEWEST_COPIES), MOST_COPIES)


def _without_orientation(signatures: np.ndarray) -> Tensor:
    """Unit vectors that are the same for all eight flips and turns of an image."""
    sizes = torch.from_numpy(signatures[:, :_SEARCHED, :_SEARCHED].copy()).abs()
    is_lower = torch.ones(_SEARCHED, _SEARCHED, dtype=torch.bool).tril()
    ordered = torch.where(is_lower, sizes.maximum(sizes.mT), sizes.minimum(sizes.mT))
    return F.normalize(ordered.flatten(1).float())


def _nearest(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Distances and places [N, count] of each unit vector's neighbours, by a random forest."""
    trees = _TREES if len(points) > _ONE_LEAF else 1
    cosines = torch.full((len(points), trees, count), -1.0)
    places = torch.full(cosines.shape, -1)
    random = np.random.default_rng(0)
    for tree in range(trees):
        every = torch.arange(len(points))
        for leaf in _leaves(points, every, random) if trees > 1 else [every]:
            members, kept = points[leaf], min(count, len(leaf) - 1)
            found, at = (members @ members.T).fill_diagonal_(-1).topk(kept, sorted=False)
            cosines[leaf, tree, :kept], places[leaf, tree, :kept] = found, leaf[at]
    places, order = places.flatten(1).sort(dim=1)
    cosines = cosines.flatten(1).gather(1, order)
    cosines[:, 1:].masked_fill_(places[:, 1:] == places[:, :-1], -1)  # found by several trees
    cosines, order = cosines.topk(count)
    return (2 - 2 * cosines).clamp(min=1e-6).sqrt(), places.gather(1, order)


def _leaves(points: Tensor, places: Tensor, random: np.random.Generator) -> Iterator[Tensor]:
    """Halves the points again and again, along the line between two of them."""
    if len(places) <= _LEAF:
        yield places
        return
    members = points.index_select(0, places)
    first, second = random.choice(len(places), 2, replace=False)
    order = (members @ (members[first] - members[second])).argsort(stable=True)
    del members
    for half in places[order].chunk(2):
        yield from _leaves(points, half, random)
