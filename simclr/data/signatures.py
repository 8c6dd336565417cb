"""Perceptual signatures of images, and a search for pairs that may be near-copies.

A signature is the low-frequency corner of the grey image's discrete cosine transform. Resizing and
JPEG barely change it, brightness only scales it, and a flip or rotation changes signs and order.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from simclr.images.spec import LUMA

FREQUENCIES = 16  # along each side of a signature
_SEARCHED = 12  # the search uses only these, because JPEG distorts the higher frequencies
_MAX_RATIO = 0.6  # the largest ratio of a copy's distance to that of the k-th nearest neighbour
_MIN_K, _MAX_K = 3, 24  # the bounds of that k
_TREES, _LEAF_SIZE = 4, 256  # of the random projection forest
_EXACT_SEARCH_SIZE = 4096  # up to this many images are all compared with each other


def signatures_of(values: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """Computes int8 signatures [N, F, F] of images [N, H, W, C]. A uniform image gives zeros.

    `coverage` [N, 2] is the fraction of the height and the width that each image fills.
    """
    count, height, width, channels = values.shape
    weights = torch.tensor(LUMA) if channels == 3 else torch.full((channels,), 1 / channels)
    spectra = torch.empty(count, FREQUENCIES, FREQUENCIES)
    kinds, kind_of = np.unique(coverage.astype(np.float32).view(np.complex64), return_inverse=True)
    for number, kind in enumerate(kinds.tolist()):
        indices = np.flatnonzero(kind_of == number)
        rows = torch.from_numpy(values[indices].astype(np.float32)).flatten(2)
        across = _cosines(width, kind.imag)[:, :, None] * weights
        spectra[indices] = _cosines(height, kind.real) @ (rows @ across.flatten(1).T)
    rounding, steps = 1e-4 * spectra[:, :1, :1].abs(), torch.arange(float(FREQUENCIES))
    # In photos, amplitude falls with frequency. This weights all frequencies equally.
    spectra *= torch.hypot(steps[:, None], steps)
    largest = spectra.abs().amax(dim=(1, 2), keepdim=True)
    return (spectra * (127 * (largest > rounding) / largest)).nan_to_num(0).round().char().numpy()


def _cosines(side: int, coverage: float) -> Tensor:
    """The DCT basis [F, side], over the part of a side that the image covers."""
    pixels, length = np.arange(side), side * coverage
    inside = (length - pixels).clip(0, 1)
    basis = np.cos(np.pi * np.arange(FREQUENCIES)[:, None] * (pixels + 0.5) / length) * inside
    basis[1:] -= basis[1:].sum(axis=1, keepdims=True) * inside / length  # ignore the mean
    return torch.from_numpy(basis).float()


def orientations(signatures: np.ndarray) -> Iterator[np.ndarray]:
    """Yields signatures [N, F * F] for all 8 flips and rotations. Flips negate odd frequencies."""
    same, flipped = (np.resize(np.array([1, odd], np.int8), signatures.shape[1]) for odd in (1, -1))
    sides, signs = (signatures, signatures.swapaxes(1, 2)), (same, flipped)
    for side, down, across in product(sides, signs, signs):
        yield (side * np.outer(down, across)).reshape(len(side), side.shape[1] ** 2)


def close_pairs(signatures: np.ndarray) -> np.ndarray:
    """Finds the index pairs [P, 2] of likely near-copies, closest first.

    No fixed distance identifies a copy: two solar cells are closer than a photo and its brightened
    copy. A ratio test does, because a look-alike has many other neighbours that are about as close.
    """
    if len(signatures) < 2:
        return np.empty((0, 2), np.int64)
    signatures = np.ascontiguousarray(signatures[:, :_SEARCHED, :_SEARCHED])
    pairs = _ratio_test(_without_orientation(signatures), max_family_size(len(signatures)))
    pairs = np.unique(np.sort(pairs, axis=1), axis=0)
    batches = np.array_split(pairs, 1 + len(pairs) // _EXACT_SEARCH_SIZE)
    apart = np.concatenate([_distances(*signatures[batch.T]) for batch in batches])
    return pairs[np.argsort(apart, kind="stable")[: (apart < _MAX_RATIO).sum()]]


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The distance between each pair of normalised signatures, in their closest orientation."""
    wanted = second.reshape(len(second), _SEARCHED**2).astype(np.float32)
    dots = np.max([(turned * wanted).sum(axis=1) for turned in orientations(first)], axis=0)
    lengths = np.linalg.norm(first, axis=(1, 2)) * np.linalg.norm(wanted, axis=1)
    return np.sqrt((2 - 2 * dots / lengths).clip(min=0))


def max_family_size(count: int) -> int:
    """The most versions of one picture that can be detected among `count` images."""
    return min(max(count // 6, _MIN_K), _MAX_K)


def _without_orientation(signatures: np.ndarray) -> Tensor:
    """Unit vectors that are the same for all eight flips and rotations of an image."""
    sizes = torch.from_numpy(signatures).abs()
    ordered = sizes.maximum(sizes.mT).tril() + sizes.minimum(sizes.mT).triu(1)
    return F.normalize(ordered.flatten(1).float())


def _ratio_test(points: Tensor, k: int) -> np.ndarray:
    """Pairs each point with the neighbours that are much closer than its k-th nearest."""
    distances, indices = _neighbours(points, k)
    # A single tree overestimates the k-th distance, so it can rule out most points cheaply.
    nearest, kth = distances.amin(dim=(1, 2)), distances.amax(dim=2).amin(dim=1)
    (rows,) = torch.where(nearest < _MAX_RATIO * kth)
    indices, order = indices[rows].flatten(1).sort(dim=1)
    distances = distances[rows].flatten(1).gather(1, order)
    distances[:, 1:].masked_fill_(indices[:, 1:] == indices[:, :-1], 2)  # found by several trees
    limit = _MAX_RATIO * distances.kthvalue(k, dim=1, keepdim=True).values.clamp(max=1)
    first, rank = torch.where(distances < limit)
    return torch.stack([rows[first], indices[first, rank]], dim=1).numpy()


def _neighbours(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Distances and indices [N, trees, count] of approximate nearest neighbours of unit vectors."""
    trees = _TREES if len(points) > _EXACT_SEARCH_SIZE else 1
    cosines = torch.full((len(points), trees, count), -1.0)
    indices = torch.full(cosines.shape, -1, dtype=torch.int32)
    every, random = torch.arange(len(points)), np.random.default_rng(0)
    for tree in range(trees):
        for leaf in _leaves(points, every, random) if trees > 1 else [every]:
            members, kept = points.index_select(0, leaf), min(count, len(leaf) - 1)
            found, at = (members @ members.T).fill_diagonal_(-1).topk(kept, sorted=False)
            cosines[leaf, tree, :kept], indices[leaf, tree, :kept] = found, leaf.int()[at]
    return cosines.mul_(-2).add_(2).clamp_(min=1e-6).sqrt_(), indices


def _leaves(points: Tensor, indices: Tensor, random: np.random.Generator) -> Iterator[Tensor]:
    """Yields a tree's leaves. Each split is at the median along the line between two points."""
    if len(indices) <= _LEAF_SIZE:
        yield indices
        return
    members = points.index_select(0, indices)
    first, second = random.choice(len(indices), 2, replace=False)
    order = (members @ (members[first] - members[second])).argsort(stable=True)
    del members
    for half in indices[order].chunk(2):
        yield from _leaves(points, half, random)
