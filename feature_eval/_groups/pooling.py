"""From the features of tiles to one output for each group."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from feature_eval._shared.heads import Head
from simclr._console import notice


def attended(outputs: Tensor, relevance: Tensor, owners: Tensor, count: int) -> Tensor:
    """The outputs [N, ...] of each of `count` groups, weighted by the softmax of `relevance`.

    A head is linear, so this is its output on the weighted mean of the group's features.
    """
    zeros = relevance.new_zeros(count, *relevance.shape[1:])
    index = owners.view(-1, *[1] * (relevance.ndim - 1)).expand_as(relevance)
    most = zeros.scatter_reduce(0, index, relevance.detach(), "amax", include_self=False)
    # Clamped, since a CPU is slow on denormals.
    weights = (relevance - most[owners]).clamp(min=-40).exp()
    sums = outputs.new_zeros(count, *outputs.shape[1:]).index_add(0, owners, weights * outputs)
    return sums / zeros.index_add(0, owners, weights)


class Votes(NamedTuple):
    """All that is kept of each tile, so that its features need not stay in memory."""

    head: Head
    outputs: Tensor  # [N, width]
    relevance: Tensor | None  # [N, 1], or None for a model of tiles

    @classmethod
    def of(cls, head: Head, batches: Iterable[Tensor]) -> "Votes":
        outputs, relevance = [], []
        for features in batches:
            outputs.append(head(features))
            if head.pooling is not None:
                relevance.append(features.double() @ head.pooling.double().T)
        return cls(head, torch.cat(outputs), torch.cat(relevance) if relevance else None)

    def pooled(self, members: Iterable[np.ndarray]) -> Tensor:
        """[groups, width], given each group's places among the tiles."""
        places = list(map(torch.from_numpy, members))
        if self.relevance is None:
            return torch.stack([self.head.task.average(self.outputs[each]) for each in places])
        order, owners = torch.cat(places), owners_of(map(len, places))
        outputs = self.outputs[order].double()
        return attended(outputs, self.relevance[order], owners, len(places)).float()

    def attention(self, members: Iterable[np.ndarray]) -> np.ndarray:
        """Each tile's weight in its group, where an even share is 1."""
        assert self.relevance is not None
        weights = np.empty(len(self.relevance))
        for places in members:
            weights[places] = len(places) * self.relevance[places, 0].softmax(dim=0).numpy()
        return weights


def owners_of(sizes: Iterable[int]) -> Tensor:
    """The number of each tile's group, where groups of these sizes follow one another."""
    return torch.repeat_interleave(torch.tensor(list(sizes)))


def note_other_level(head: Head, by_group: bool) -> None:
    if by_group and head.pooling is None:
        notice(
            f"{head.name} was fitted on single images, so a group gets the mean of its images' "
            "scores, in which a small lesion counts for little. feature_eval.linear with "
            "level=group fits a model for whole groups"
        )
    if not by_group and head.pooling is not None:
        notice(
            f"{head.name} was fitted on whole groups, and level=group labels those. Each image "
            "gets the score of a group that looked like it throughout. That shows where the "
            "evidence lies, and is not a calibrated probability"
        )
