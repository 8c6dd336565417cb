"""Nearest neighbours by cosine similarity, in bounded memory."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

_QUERIES, _CANDIDATES = 1024, 8192  # the size of one tile of the similarity matrix


def nearest(queries: Tensor, bank: Iterable[Tensor], k: int) -> tuple[Tensor, Tensor]:
    """The similarities and positions [Q, k] of the nearest rows of a bank, given in chunks."""
    tiles = F.normalize(queries.float()).split(_QUERIES)
    best = [(tile[:, :0], tile[:, :0].long()) for tile in tiles]
    seen = 0
    for candidates in (part for piece in bank for part in piece.split(_CANDIDATES)):
        candidates = F.normalize(candidates.to(queries.device, torch.float32))
        for number, (tile, (kept, places)) in enumerate(zip(tiles, best, strict=True)):
            found = (tile @ candidates.T).topk(min(k, len(candidates)))
            merged = torch.cat([kept, found.values], dim=1)
            top = merged.topk(min(k, merged.shape[1]))
            places = torch.cat([places, found.indices + seen], dim=1)
            best[number] = top.values, places.gather(1, top.indices)
        seen += len(candidates)
    return torch.cat([kept for kept, _ in best]), torch.cat([places for _, places in best])


def votes(similarities: Tensor, labels: Tensor, classes: int, temperature: float) -> Tensor:
    """Each class's share [Q, classes] of a weighted vote of neighbours with `labels` [Q, k]."""
    weights = (similarities / temperature).softmax(dim=1)
    return weights.new_zeros(len(weights), classes).scatter_add_(1, labels, weights)
