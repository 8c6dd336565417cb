"""Weighted cosine kNN. One search serves every k."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from feature_eval._probing.examples import Examples
from feature_eval._probing.protocol import Choice, Curves, Fitted
from feature_eval._shared.settings import KnnSettings
from feature_eval._tasks import Task
from simclr._data.image_set import in_batches
from simclr._monitor.knn import nearest

_QUERIES, _BANK_PIECE = 8192, 8192
_VOTERS = 256  # images whose neighbours' targets are gathered at once


class Voting:
    def __init__(
        self, train: Examples, task: Task, settings: KnnSettings, device: torch.device
    ) -> None:
        self._ks = sorted({min(k, len(train)) for k in settings.k})
        self.candidates: list[Choice] = [{"k": k} for k in self._ks]
        self.patience: int | None = None
        self.curves = Curves()
        self._train, self._task = train, task
        self._temperature, self._device = settings.temperature, device

    def trials(self, fitting: Examples, held_out: Examples) -> Iterator[Tensor]:
        similarities, places = self._search(fitting, held_out)
        targets = torch.from_numpy(fitting.targets)
        for k in self._ks:
            pieces = zip(
                similarities[:, :k].split(_VOTERS), places[:, :k].split(_VOTERS), strict=True
            )
            votes = [self._task.vote(near, targets[at], self._temperature) for near, at in pieces]
            yield torch.cat(votes)

    def fit(self, choice: Choice, test: Examples) -> Fitted:
        name, by_k, outputs = self._task.headline, {}, torch.empty(0)
        for k, trial in zip(self._ks, self.trials(self._train, test), strict=True):
            by_k[str(k)] = self._task.score(trial, test.targets)[name]
            outputs = trial if k == choice["k"] else outputs
        return Fitted(outputs, None, {f"{name}_by_k": by_k})

    def _search(self, bank: Examples, queries: Examples) -> tuple[Tensor, Tensor]:
        def pieces(examples: Examples, size: int) -> Iterator[Tensor]:
            for chosen in in_batches(np.arange(len(examples)), size):
                yield examples.subset(chosen).load(self._device)

        found = [
            nearest(piece, pieces(bank, _BANK_PIECE), self._ks[-1])
            for piece in pieces(queries, _QUERIES)
        ]
        similarities, places = (torch.cat(parts).cpu() for parts in zip(*found, strict=True))
        return similarities, places
