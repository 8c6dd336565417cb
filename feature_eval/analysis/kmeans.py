"""Chooses the images whose labels would teach the most: typical ones of clusters that lack any."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval.core.head import Head
from feature_eval.core.pca import principal_axes
from simclr.data.image_set import sample
from simclr.neighbours import nearest
from simclr.randomness import seeded

_DIRECTIONS, _ROWS_AT_ONCE = 64, 4096
_DRAWS, _ROUNDS = 16, 10
_TINY = 1e-9  # so that an image which is no use is still drawn once there are no others


def pick_by_kmeans(
    features: Tensor, is_labelled: np.ndarray, head: Head | None, count: int, seed: int
) -> np.ndarray:
    """Gives the places of the images to label, those that stand for the most uncertainty first.

    This is k-means in which each image weighs as much as the head doubts it, and each labelled
    image is a centre that cannot move.
    """
    places = np.flatnonzero(~is_labelled)
    with seeded(seed):
        points = _reduced(features, seed)
        points, labelled = points[places], points[np.flatnonzero(is_labelled)]
        uncertainty = _uncertainty(features, head)[places]
        covered = torch.full((len(points),), -1.0)  # the similarity to the nearest labelled image
        if len(labelled):
            covered = nearest(points, [labelled], 1)[0][:, 0]
        centres = _kmeans_plus_plus(points, uncertainty, covered, count)
    for _ in range(_ROUNDS):
        similarities, owners = (each[:, 0] for each in nearest(points, [centres], 1))
        weights = uncertainty * (similarities > covered)
        centres = F.normalize((_TINY * centres).index_add(0, owners, points * weights[:, None]))
    worth = torch.zeros(count).index_add(0, owners, weights)
    return places[_nearest_to_each(centres[worth.argsort(descending=True, stable=True)], points)]


def _reduced(features: Tensor, seed: int) -> Tensor:
    """Unit vectors along the main directions of the standardised features."""
    some = features[sample(np.arange(len(features)), _ROWS_AT_ONCE, seed)].float()
    deviation, mean = torch.std_mean(some, dim=0, correction=0)
    deviation = deviation.clamp(min=1e-3 * float(deviation.mean()) or 1.0)
    directions, _ = principal_axes((some - mean) / deviation, _DIRECTIONS)
    pieces = features.split(_ROWS_AT_ONCE)
    points = torch.cat([(piece - mean) / deviation @ directions for piece in pieces])
    # A class that has most images lies near the mean, and angles about that would scatter it.
    return F.normalize(F.pad(points, (0, 1), value=float(points.norm(dim=1).mean())))


def _uncertainty(features: Tensor, head: Head | None) -> Tensor:
    """The variance of the label, as the head sees it. One that regresses doubts all alike."""
    if not (head and head.task.classes):
        return torch.ones(len(features))
    chances = (head.task.activate(head(piece)).float() for piece in features.split(_ROWS_AT_ONCE))
    return torch.cat([(each * (1 - each)).sum(dim=1) for each in chances]) + _TINY


def _kmeans_plus_plus(points: Tensor, weights: Tensor, covered: Tensor, count: int) -> Tensor:
    """First centres, as k-means++ draws them. The best of several draws finds small clusters."""
    centres = []
    for _ in range(count):
        chances = weights * (1 - covered).clamp(min=_TINY)
        drawn = points[torch.multinomial(chances, _DRAWS, replacement=True)]
        outcomes = (drawn @ points.T).clamp_(min=covered)
        best = int((outcomes @ weights).argmax())
        centres.append(drawn[best])
        covered = outcomes[best]
    return torch.stack(centres)


def _nearest_to_each(centres: Tensor, points: Tensor) -> list[int]:
    """The point nearest to each centre. None is taken twice."""
    taken: list[int] = []
    is_taken = torch.zeros(len(points), dtype=torch.bool)
    for centre in centres:
        taken.append(int((points @ centre).masked_fill(is_taken, -2).argmax()))
        is_taken[taken[-1]] = True
    return taken
