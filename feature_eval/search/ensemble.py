"""Ensemble: the weighted mean of the best trials' heads, which is one linear head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import Self

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.head import Head
from feature_eval.core.tasks.calibration import Calibration
from feature_eval.search.encoder import FitEncoder
from feature_eval.search.job import FitJob
from feature_eval.search.trial import Trial

_LEAST_WEIGHT = 0.2  # beside the best's. A smaller one is not worth a further encoder's time
_FLOOR = 0.5  # of the loss of guessing
_ENOUGH_TO_DROP_THE_FIRST = 100  # images or groups. With fewer, that more often does harm
_ADDITIONS, _ADDED_WEIGHT = 3, 0.5


@dataclass(frozen=True)
class Ensemble:
    """Trials with weights that sum to 1, the weightiest first."""

    weights: dict[Trial, float]
    calibration: Calibration
    outputs: Tensor  # calibrated, on the held-out labels
    loss: float

    @classmethod
    def of(cls, trials: Sequence[Trial], data: EvalData, folds: Folds) -> Self:
        """Takes those that cannot be told from the best, then any that clearly mend its errors."""
        units = len(np.unique(data.independent_units(folds.held_out)))
        targets = data.targets[folds.held_out]
        # A loss near zero is as uncertain as any: it lacks the few errors that would make it up.
        floor = _FLOOR * _loss_of_guessing(data, targets)
        shares = weights_for([trial.loss + floor for trial in trials], units)
        kept = {trial: share for trial, share in zip(trials, shares, strict=True) if share}
        best = cls._mixing(kept, data, targets)
        for _ in range(_ADDITIONS):
            now = best.weights
            mixes = (now | {trial: now.get(trial, 0) + _ADDED_WEIGHT} for trial in trials)
            other = min((cls._mixing(mix, data, targets) for mix in mixes), key=lambda x: x.loss)
            if not other.loss < best.loss * (1 - 2 / units):
                break
            best = other
        spared = trials[0].encoder if units < _ENOUGH_TO_DROP_THE_FIRST else None
        doubted = [encoder for encoder in best.encoders[:0:-1] if encoder is not spared]
        return best._without_needless(doubted, data, targets)

    def _without_needless(
        self, encoders: list[FitEncoder], data: EvalData, targets: np.ndarray
    ) -> Self:
        """Drops each of these encoders that the others do as well without."""
        best = self
        for encoder in encoders:
            others = {x: weight for x, weight in best.weights.items() if x.encoder is not encoder}
            best = min(self._mixing(others, data, targets), best, key=lambda each: each.loss)
        return best

    @classmethod
    def _mixing(cls, weights: dict[Trial, float], data: EvalData, targets: np.ndarray) -> Self:
        ranked = sorted(weights, key=lambda trial: (-weights[trial], trial.loss))
        weights = {trial: weights[trial] / sum(weights.values()) for trial in ranked}
        outputs = torch.stack([weight * x.outputs for x, weight in weights.items()]).sum(dim=0)
        calibration = data.task.calibration(outputs, targets) if len(ranked) > 1 else Calibration()
        outputs = calibration(outputs)
        loss = data.task.selection_metrics(outputs, targets)["loss"]
        return cls(weights, calibration, outputs, loss)

    @property
    def encoders(self) -> list[FitEncoder]:
        return list(dict.fromkeys(trial.encoder for trial in self.weights))

    def head_with(self, more: np.ndarray, job: FitJob) -> Head:
        """One head on the encoders' features side by side, also fitted on `more` labelled rows."""
        widths = [encoder.width for encoder in self.encoders]
        starts = dict(zip(self.encoders, accumulate(widths, initial=0), strict=False))
        heads = [trial.head_with(more, job) for trial in self.weights]
        weight = torch.zeros(heads[0].task.width, sum(widths))
        bias = torch.zeros_like(heads[0].bias)
        for (trial, share), head in zip(self.weights.items(), heads, strict=True):
            weight.narrow(1, starts[trial.encoder], head.weight.shape[1]).add_(share * head.weight)
            bias += share * head.bias
        history = reduce(or_, (head.history for head in heads))
        joined = replace(heads[0], weight=weight, bias=bias, history=history)
        return joined.calibrated(self.calibration)


def _loss_of_guessing(data: EvalData, targets: np.ndarray) -> float:
    guess = data.task.guess(torch.from_numpy(targets))
    return data.task.selection_metrics(guess.expand(len(targets), -1), targets)["loss"]


def weights_for(losses: Sequence[float], units: int) -> list[float]:
    """Shares that sum to 1. The noise of a loss falls with the root of the images or groups."""
    positive = np.nan_to_num(losses, nan=np.inf) + np.finfo(float).tiny
    weights = (positive.min() / positive) ** np.sqrt(units)
    weights[weights < _LEAST_WEIGHT] = 0
    return list((weights / weights.sum()).tolist())
