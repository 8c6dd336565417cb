"""Metrics of the quality of embeddings that need no labels."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

_MAX_ANCHORS = 512


def contrast_measures(z: Tensor, cosine: bool) -> dict[str, Tensor]:
    """Contrastive accuracy, and the mean similarities of positives and of negatives.

    `z` holds projections [N, V, D]. The accuracy of a large batch is that of its first images."""
    images, views, _ = z.shape
    unit = F.normalize(z.float(), dim=2)
    compared = (unit if cosine else z.float()).flatten(0, 1)
    logits = (compared[:_MAX_ANCHORS] @ compared.T).fill_diagonal_(-math.inf)
    owners = torch.arange(len(logits), device=z.device) // views
    # The squared length of a sum of unit vectors is the sum of all their similarities.
    within, overall = unit.sum(dim=1).square().sum(), unit.sum(dim=(0, 1)).square().sum()
    return {
        "contrastive_top1": 100 * (logits.argmax(dim=1) // views == owners).float().mean(),
        "positive_similarity": (within - unit.square().sum()) / (images * views * (views - 1)),
        "negative_similarity": (overall - within) / (images * (images - 1) * views**2),
    }


def effective_rank(features: Tensor) -> float:
    """RankMe: the exponential of the entropy of the singular values."""
    values = torch.linalg.svdvals(features.float())
    shares = values / values.sum().clamp(min=1e-30)
    return float(torch.special.entr(shares).sum().exp())


def alignment(z_a: Tensor, z_b: Tensor) -> float:
    """The mean squared distance between two views of an image, on the unit sphere."""
    return float((F.normalize(z_a) - F.normalize(z_b)).square().sum(dim=1).mean())


def uniformity(z: Tensor) -> float:
    """The log of the mean Gaussian potential between images: 0 if all coincide, -4 at best."""
    potentials = -2 * torch.pdist(F.normalize(z)).square()
    return float(potentials.logsumexp(dim=0)) - math.log(len(potentials))
