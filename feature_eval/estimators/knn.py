"""Weighted cosine kNN. One search serves every k."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.examples import Examples
from feature_eval.core.tasks.calibration import Calibration
from feature_eval.core.tasks.task import Task
from feature_eval.estimators.estimator import Estimator, Params
from simclr.data.image_set import in_batches
from simclr.neighbours import nearest

_CHUNK = 8192  # queries and training examples are compared in chunks of this many
_VOTERS = 256  # images whose neighbours' targets are gathered at once


class Knn(Estimator):
    """Lets the nearest training examples vote."""

    def __init__(
        self, train: Examples, task: Task, ks: list[int], temperature: float, device: torch.device
    ) -> None:
        super().__init__(train, task)
        self._ks = sorted({min(k, len(train)) for k in ks})
        self.grid = [{"k": k} for k in self._ks]
        self._temperature, self._device = temperature, device

    def fit(self, examples: Examples, params: Params) -> "Neighbours":
        search = lru_cache(maxsize=1)(partial(self._search, examples))
        return Neighbours(lambda queries, k: self._vote(examples, *search(queries), k), params["k"])

    def validate(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        found = self._search(fitting, held_out)
        return (self._vote(fitting, *found, k) for k in self._ks)

    def _vote(self, bank: Examples, similarities: Tensor, places: Tensor, k: int) -> Tensor:
        targets = torch.from_numpy(bank.targets)
        pieces = zip(similarities[:, :k].split(_VOTERS), places[:, :k].split(_VOTERS), strict=True)
        return torch.cat([self.task.vote(x, targets[at], self._temperature) for x, at in pieces])

    def _search(self, bank: Examples, queries: Examples) -> tuple[Tensor, Tensor]:
        def chunks(examples: Examples) -> Iterator[Tensor]:
            for chosen in in_batches(np.arange(len(examples)), _CHUNK):
                yield examples.subset(chosen).load(self._device)

        found = [nearest(chunk, chunks(bank), self._ks[-1]) for chunk in chunks(queries)]
        similarities, places = (torch.cat(parts).cpu() for parts in zip(*found, strict=True))
        return similarities, places


@dataclass(frozen=True)
class Neighbours:
    """A fitted kNN."""

    vote: Callable[[Examples, int], Tensor]  # maps queries and any k of the grid to outputs
    k: int
    calibration: Calibration = Calibration()

    def outputs(self, examples: Examples) -> Tensor:
        return self.calibration(self.vote(examples, self.k))

    def calibrated(self, calibration: Calibration) -> Self:
        return replace(self, calibration=calibration)
