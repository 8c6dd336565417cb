"""NT-Xent: each view must pick the other views of its image out of the whole batch."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from simclr.io.errors import UserError

# The largest number of similarities held at once. A CPU is fastest when they fit in its cache.
_CPU_TILE, _GPU_TILE = 2**22, 2**26
_NEGLIGIBLE_LOGIT = -60.0  # smaller terms change nothing, and denormals are slow on a CPU


class NTXentLoss(nn.Module):
    """SimCLR's normalised temperature-scaled cross-entropy loss, computed in float32.

    Call it with the projections `[N, D]` of two or more views, in which row i belongs to image i.
    It returns the mean loss as a scalar.

    Args:
        temperature: The similarities are divided by this.
        use_cosine_similarity: Whether the projections are normalised before their dot product.

    Example:
        >>> loss = simclr.NTXentLoss(temperature=0.5)(z_a, z_b)
    """

    def __init__(self, temperature: float = 0.5, use_cosine_similarity: bool = True) -> None:
        super().__init__()
        if not 0 < temperature < math.inf:
            raise UserError(f"the temperature is {temperature}, but must be above 0.")
        self.temperature, self.use_cosine_similarity = temperature, use_cosine_similarity

    def forward(self, z_a: Tensor, z_b: Tensor, *more_views: Tensor) -> Tensor:
        views = (z_a, z_b, *more_views)
        if z_a.ndim != 2 or not len(z_a) or any(z.shape != z_a.shape for z in views):
            shapes = " and ".join(str(list(z.shape)) for z in views)
            raise UserError(f"the views have the shapes {shapes}. Give each as [N, D].")
        with torch.autocast(z_a.device.type, enabled=False):
            return nt_xent(torch.stack(views, dim=1), self.temperature, self.use_cosine_similarity)


def nt_xent(
    z: Tensor,
    temperature: float,
    cosine: bool,
    own: slice = slice(None),
    labels: Tensor | None = None,
) -> Tensor:
    """The mean NT-Xent loss of the rows `own`, given the projections [N, V, D] of V views.

    For a view i with the positives P(i), and similarities s divided by the temperature:

        loss(i) = log(sum over k != i of exp s(i, k))  -  mean over p in P(i) of s(i, p)
                  `------------ repulsion -----------'    `------- attraction -------'

    The positives are the image's other views. With `labels` [N], they are all other views of the
    image's class; -1 is no class.
    """
    z = z.to(torch.promote_types(z.dtype, torch.float32))
    z = F.normalize(z, dim=2) if cosine else z
    views, anchors = z.shape[1], z[own] / temperature  # [n, V, D]
    if labels is None:
        siblings = z[own].sum(dim=1, keepdim=True) - z[own]
        attraction = (anchors * siblings).sum() / (views - 1)
    else:
        attraction = (anchors * _mean_of_classmates(z, labels)[own]).sum()

    anchors, everything, first = anchors.flatten(0, 1), z.flatten(0, 1), (own.start or 0) * views
    tile = _CPU_TILE if z.device.type == "cpu" else _GPU_TILE
    if len(anchors) * len(everything) <= tile:
        repulsion = _logits(anchors, everything, first).logsumexp(dim=1).sum()
    else:
        rows = max(1, tile // len(everything))
        repulsion = _TiledRepulsion.apply(anchors, everything, first, rows)
    return (repulsion - attraction) / len(anchors)


def chance_level(images: int, views: int) -> float:
    """The loss of a network that cannot tell images apart."""
    return math.log(images * views - 1)


def _mean_of_classmates(z: Tensor, labels: Tensor) -> Tensor:
    """For each view, the mean of the other views of its class: [N, V, D], in linear memory."""
    classes = torch.where(labels >= 0, labels, -1 - torch.arange(len(z), device=z.device))
    slots = torch.searchsorted(classes.sort().values, classes)  # `unique` has no fixed shape
    sums = torch.zeros_like(z[:, 0]).index_add(0, slots, z.sum(dim=1))
    counts = z.new_zeros(len(z)).index_add(0, slots, z.new_full((len(z),), z.shape[1]))
    return (sums[slots, None] - z) / (counts[slots, None, None] - 1)


def _logits(anchors: Tensor, everything: Tensor, first: int) -> Tensor:
    logits = anchors @ everything.T
    logits.diagonal(first).fill_(-math.inf)  # no view is its own negative
    return logits


class _TiledRepulsion(torch.autograd.Function):
    """The repulsion term of a large batch, computed a few rows at a time to save memory.

    The result is one number, so each tile's gradient can be computed in the forward pass.
    """

    @staticmethod
    def forward(ctx: Any, anchors: Tensor, everything: Tensor, first: int, rows: int) -> Tensor:
        terms = anchors.new_empty(len(anchors), 1)
        to_anchors, to_everything = torch.empty_like(anchors), torch.zeros_like(everything)
        for start in range(0, len(anchors), rows):
            tile = slice(start, start + rows)
            logits = _logits(anchors[tile], everything, first + start)
            peak = logits.amax(dim=1, keepdim=True)
            weights = logits.sub_(peak).clamp_min_(_NEGLIGIBLE_LOGIT).exp_()
            total = weights.sum(dim=1, keepdim=True)
            terms[tile] = peak + total.log()
            if any(ctx.needs_input_grad):
                to_anchors[tile] = weights @ everything / total
                to_everything.addmm_(weights.T, anchors[tile] / total)
            del logits, weights  # so that the next tile reuses their memory
        ctx.save_for_backward(to_anchors, to_everything)
        return terms.sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        to_anchors, to_everything = ctx.saved_tensors
        return gradient * to_anchors, gradient * to_everything, None, None
