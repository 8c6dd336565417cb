"""Principal component analysis."""

import torch
from torch import Tensor
from torch.nn import functional as F


def principal_axes(centred: Tensor, most: int | None = None) -> tuple[Tensor, Tensor]:
    """The principal axes [D, K] of centred rows [N, D] and their variances, the largest last."""
    count, is_wide = len(centred), len(centred) < centred.shape[1]
    # With fewer rows than columns, the Gram matrix is smaller than the covariance matrix.
    products = centred @ centred.T if is_wide else centred.T @ centred
    variances, axes = torch.linalg.eigh((products / count).cpu())
    if is_wide:
        kept = variances >= 1e-5 * variances[-1]
        variances, axes = variances[kept], F.normalize(centred.T.cpu() @ axes[:, kept], dim=0)
    largest = slice(-most if most else None, None)
    return axes[:, largest].to(centred.device), variances[largest].clamp(min=0).to(centred.device)
