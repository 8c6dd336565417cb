"""Perceptual signatures of images, and a search for those that are unusually close.

A signature is the lowest frequencies of the grey image's cosine transform. Resizing and JPEG leave
those alone, brightness only scales them, and a flip or a turn changes their signs and order.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

FREQUENCIES = 16  # along each side
LUMA = (0.299, 0.587, 0.114)
_SEARCHED = 12  # of those; the higher ones suffer more from JPEG
_GAP = 0.6  # a copy's distance is at most this share of the distance to the crowd
_FEWEST_COPIES, MOST_COPIES = 3, 24  # more versions of one picture than this are a crowd
_TREES, _LEAF, _ONE_LEAF = 4, 256, 4096


def signatures_of(values: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """int8 [N, F, F] from images [N, H, W, C]. A plain image has zeros.

    `coverage` [N, 2] is the share of the height and the width that the image itself takes up.
    """
    count, height, width, bands = values.shape
    weights = torch.tensor(LUMA) if bands == 3 else torch.full((bands,), 1 / bands)
    spectra = torch.empty(count, FREQUENCIES, FREQUENCIES)
    kinds, kind_of = np.unique(coverage.astype(np.float32).view(np.complex64), return_inverse=True)
    for number, kind in enumerate(kinds.tolist()):
        places = np.flatnonzero(kind_of == number)
        rows = torch.from_numpy(values[places].astype(np.float32)).flatten(2)
        across = _cosines(width, kind.imag)[:, :, None] * weights
        spectra[places] = _cosines(height, kind.real) @ (rows @ across.flatten(1).T)
    rounding, steps = 1e-4 * spectra[:, :1, :1].abs(), torch.arange(float(FREQUENCIES))
    # In photos, amplitude falls with frequency. This gives each an equal say.
    spectra *= torch.hypot(steps[:, None], steps)
    largest = spectra.abs().amax(dim=(1, 2), keepdim=True)
    return (spectra * (127 * (largest > rounding) / largest)).nan_to_num(0).round().char().numpy()


def _cosines(side: int, coverage: float) -> Tensor:
    """The transform's basis [F, side], over the part of a side that the image covers."""
    pixels, length = np.arange(side), side * coverage
    inside = (length - pixels).clip(0, 1)
    basis = np.cos(np.pi * np.arange(FREQUENCIES)[:, None] * (pixels + 0.5) / length) * inside
    basis[1:] -= basis[1:].sum(axis=1, keepdims=True) * inside / length  # blind to brightness
    return torch.from_numpy(basis).float()


def orientations(signatures: np.ndarray) -> Iterator[np.ndarray]:
    """Signatures [N, F * F] of the eight flips and turns. A flip negates the odd frequencies."""
    same, flipped = (np.resize(np.array([1, odd], np.int8), signatures.shape[1]) for odd in (1, -1))
    for side, down, across in product(
        (signatures, signatures.swapaxes(1, 2)), *[(same, flipped)] * 2
    ):
        yield (side * np.outer(down, across)).reshape(len(side), side.shape[1] ** 2)


def close_pairs(signatures: np.ndarray) -> np.ndarray:
    """[P, 2] places of signatures that are far closer to each other than to the crowd.

    No one distance marks a copy: two solar cells are closer than a photo and its brightened copy.
    But a look-alike has many more that are about as close. The closest pairs come first.
    """
    if len(signatures) < 2:
        return np.empty((0, 2), np.int64)
    signatures = np.ascontiguousarray(signatures[:, :_SEARCHED, :_SEARCHED])
    pairs = _nearer_than_crowd(_without_orientation(signatures), most_copies(len(signatures)))
    pairs = np.unique(np.sort(pairs, axis=1), axis=0)
    pieces = np.array_split(pairs, 1 + len(pairs) // _ONE_LEAF)
    apart = np.concatenate([_distances(*signatures[piece.T]) for piece in pieces])
    return pairs[np.argsort(apart, kind="stable")[: (apart < _GAP).sum()]]


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The distance between each two signatures as unit vectors, in the orientation that is best."""
    wanted = second.reshape(len(second), _SEARCHED**2).astype(np.float32)
    dots = np.max([(turned * wanted).sum(axis=1) for turned in orientations(first)], axis=0)
    lengths = np.linalg.norm(first, axis=(1, 2)) * np.linalg.norm(wanted, axis=1)
    return np.sqrt((2 - 2 * dots / lengths).clip(min=0))


def most_copies(count: int) -> int:
    """How many versions of one picture can be told from a crowd, among so many images."""
    return min(max(count // 6, _FEWEST_COPIES), MOST_COPIES)


def _without_orientation(signatures: np.ndarray) -> Tensor:
    """Unit vectors that are the same for all eight flips and turns of an image."""
    sizes = torch.from_numpy(signatures).abs()
    is_lower = torch.ones(_SEARCHED, _SEARCHED, dtype=torch.bool).tril()
    ordered = torch.where(is_lower, sizes.maximum(sizes.mT), sizes.minimum(sizes.mT))
    return F.normalize(ordered.flatten(1).float())


def _nearer_than_crowd(points: Tensor, crowd: int) -> np.ndarray:
    """[P, 2] places of each point and those that are far nearer to it than its `crowd`-th."""
    distances, places = _neighbours(points, crowd)
    # Any one tree overstates the distance to the crowd, and so rules most points out cheaply.
    (rows,) = torch.where(distances.amin(dim=(1, 2)) < _GAP * distances.amax(dim=2).amin(dim=1))
    places, order = places[rows].flatten(1).sort(dim=1)
    distances = distances[rows].flatten(1).gather(1, order)
    distances[:, 1:].masked_fill_(places[:, 1:] == places[:, :-1], 2)  # found by several trees
    reach = _GAP * distances.kthvalue(crowd, dim=1, keepdim=True).values.clamp(max=1)
    first, rank = torch.where(distances < reach)
    return torch.stack([rows[first], places[first, rank]], dim=1).numpy()


def _neighbours(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Distances and places [N, trees, count] of the unit vectors' neighbours in a random forest."""
    trees = _TREES if len(points) > _ONE_LEAF else 1
    cosines = torch.full((len(points), trees, count), -1.0)
    places = torch.full(cosines.shape, -1, dtype=torch.int32)
    every, random = torch.arange(len(points)), np.random.default_rng(0)
    for tree in range(trees):
        for leaf in _leaves(points, every, random) if trees > 1 else [every]:
            members, kept = points.index_select(0, leaf), min(count, len(leaf) - 1)
            found, at = (members @ members.T).fill_diagonal_(-1).topk(kept, sorted=False)
            cosines[leaf, tree, :kept], places[leaf, tree, :kept] = found, leaf.int()[at]
    return cosines.mul_(-2).add_(2).clamp_(min=1e-6).sqrt_(), places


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
