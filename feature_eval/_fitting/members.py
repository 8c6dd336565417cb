"""The encoders that a fit has to choose from, and the candidates that they make."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from feature_eval._probing.examples import Examples
from feature_eval._probing.protocol import Features
from feature_eval._shared.features import Extractor
from feature_eval._shared.heads import Head
from feature_eval._shared.labels import Labels
from simclr._config.dataset import DatasetSettings
from simclr._data.image_set import ImageSet
from simclr._engine.distributed import World
from simclr._models.architecture import SMALL
from simclr._models.weights import Weights

ADAPTED, OWN = "adapted", "own"


class Member:
    """Its features have the length 1, as those of an encoder in a join do."""

    def __init__(
        self, name: str, weights: Weights, images: ImageSet, world: World, settings: DatasetSettings
    ) -> None:
        self.name, self.weights, self.seconds = name, weights, 0.0
        if weights.architecture.base_model == SMALL:  # cheap enough to stay exact
            world = replace(world, frozen_precision="fp32")
        self._extract = Extractor(Weights.joined([weights]), images, world, settings)
        self.width = sum(self._extract.widths)
        self.seconds_an_image = self._extract.seconds_an_image
        self._known: dict[int, Tensor] = {}  # by row, since the cache on disk may be off

    def __call__(self, rows: np.ndarray) -> Tensor:
        began, new = time.monotonic(), np.setdiff1d(rows, list(self._known))
        self._known.update(zip(new.tolist(), self._extract(new).clone(), strict=True))
        self.seconds += time.monotonic() - began
        return torch.stack([self._known[row] for row in rows.tolist()])


@dataclass(frozen=True)
class Candidate:
    members: tuple[Member, ...]
    is_spread: bool = False

    @property
    def name(self) -> str:
        return " + ".join(member.name for member in self.members) + ", spread" * self.is_spread


def candidates_of(
    public: Sequence[Member], adapted: Member | None, own: Member | None
) -> list[Candidate]:
    """Each alone, the adapted one beside its start, and ours beside any of those."""
    teams: list[tuple[Member, ...]] = [(member,) for member in public]
    if adapted:
        teams += [(adapted,), (adapted, public[0])]
    if own:
        teams += [(*team, own) for team in [(), *teams]]
    return [Candidate(team) for team in teams]


def features_of(members: Sequence[Member], rows: np.ndarray, labels: Labels) -> Features:
    """Of any of these rows, which are sorted."""
    values = torch.cat([member(rows) for member in members], dim=1)
    widths = tuple(member.width for member in members)
    return lambda some: Examples(values, np.searchsorted(rows, some), labels.targets[some], widths)


def combined(
    heads: Sequence[tuple[Candidate, Head, float]], members: Sequence[Member], labels: Labels
) -> Head:
    """A weighted sum of linear heads is one linear head, on all the members side by side."""
    starts = dict(zip(members, accumulate((m.width for m in members), initial=0), strict=False))
    weight = torch.zeros(labels.task.width, sum(member.width for member in members))
    for candidate, head, share in heads:
        parts = head.weight.split([member.width for member in candidate.members], dim=1)
        for member, part in zip(candidate.members, parts, strict=True):
            weight[:, starts[member] : starts[member] + member.width] += share * part
    bias = torch.stack([share * head.bias for _, head, share in heads]).sum(dim=0)
    return Head.of(labels.task, weight, bias, labels.digests_of(labels.train))
