"""Finds the test images that are near-copies of training images, from their features alone.

No similarity marks a copy for every encoder, and two tiles of open sea are more alike than a
photo and its crop. What marks one is a gap: it is far nearer than the images that come next.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from simclr._monitor.knn import nearest
from simclr._randomness import seeded

_GAP = 0.65  # a copy's distance is at most this share of the next image's
_CHANCE = 1e-7  # and so wide a gap is at most this likely among merely similar images
_MOST_COPIES = 6  # of one picture; more of them look like a class
_CROWD = 36  # neighbours that are looked at
_LEAST_DISTANCE = 1e-3  # below it lies rounding
_DIRECTIONS, _SAMPLE = 256, 4096  # for whitening
_CELL, _CELLS_SEARCHED, _COARSE_DIRECTIONS = 1024, 8, 32


class Rows(Protocol):
    @property
    def features(self) -> Tensor:
        """[all, D], perhaps memory-mapped."""

    @property
    def places(self) -> np.ndarray:
        """The rows of `features` that belong here."""


def near_copies(train: Rows, test: Rows) -> np.ndarray:
    """Whether each test image has a near-copy among the training images."""
    first_test, crowd = len(train.places), min(_CROWD, len(train.places) + len(test.places) - 1)
    most = min(_MOST_COPIES, crowd // 6)
    if not (most and first_test and len(test.places)):
        return np.zeros(len(test.places), bool)
    with seeded(0):
        # Other test images belong to the crowd, since a few training images leave gaps by chance.
        similarities, rows = _neighbours(_whitened([train, test]), first_test, crowd)
    logs = (2 - 2 * similarities).clamp(min=_LEAST_DISTANCE**2).log() / 2  # of the distances
    gaps = logs[:, 1 : most + 1] - logs[:, :most]
    # Among points that fill d dimensions, a ratio of distances below r has the chance r^d. The
    # crowd beyond each gap shows d. It is low for plain tiles, which differ in little but hue.
    spans = logs[:, -1:] - logs[:, :-1]
    dimensions = 1 / torch.stack([spans[:, gap + 1 :].mean(dim=1) for gap in range(most)], dim=1)
    is_wide = (gaps > -math.log(_GAP)) & (gaps * dimensions > -math.log(_CHANCE))
    has_passed_training_image = (rows[:, :most] < first_test).cumsum(dim=1) > 0
    return (is_wide & has_passed_training_image).any(dim=1).numpy()


def _whitened(parts: Sequence[Rows]) -> Tensor:
    """Unit vectors in which the details that tell images apart weigh as much as their class."""

    def load(part: Rows, places: np.ndarray) -> Tensor:
        return part.features[torch.from_numpy(places)].float()

    step = math.ceil(sum(len(part.places) for part in parts) / _SAMPLE)
    sample = torch.cat([load(part, part.places[::step]) for part in parts])
    deviation, mean = torch.std_mean(sample, dim=0)
    deviation = deviation.clamp(min=1e-3 * float(deviation.mean()) or 1.0)
    count = min(_DIRECTIONS, len(sample) // 4, sample.shape[1])
    _, spreads, directions = torch.svd_lowrank((sample - mean) / deviation, count, niter=1)
    floor = 1e-3 * float(spreads.square().mean()) or 1.0
    whitening = directions / (spreads.square() + floor).sqrt() / deviation[:, None]
    pieces = (
        load(part, part.places[start : start + _SAMPLE])
        for part in parts
        for start in range(0, len(part.places), _SAMPLE)
    )
    return torch.cat([F.normalize((piece - mean) @ whitening).half() for piece in pieces])


def _neighbours(points: Tensor, first_query: int, count: int) -> tuple[Tensor, Tensor]:
    """Similarities and rows [Q, count] of other points. Only the nearest cells are searched."""
    coarse, queries = points[:, :_COARSE_DIRECTIONS], points[first_query:]
    centres = coarse[torch.randperm(len(points))[: math.ceil(len(points) / _CELL)]]
    homes = nearest(coarse, [centres], 1)[1][:, 0]
    searched = nearest(coarse[first_query:], [centres], _CELLS_SEARCHED)[1]
    best = torch.full((len(queries), count), -1.0)
    rows = torch.full((len(queries), count), len(points))
    for cell in homes.unique():
        (members,), (asking, _) = torch.where(homes == cell), torch.where(searched == cell)
        similarities, places = nearest(queries[asking], [points[members]], count + 1)
        similarities[members[places] == first_query + asking[:, None]] = -1
        best[asking], kept = torch.cat([best[asking], similarities], dim=1).topk(count)
        rows[asking] = torch.cat([rows[asking], members[places]], dim=1).gather(1, kept)
    return best, rows
