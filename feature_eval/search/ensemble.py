"""Ensemble: the weighted mean of the best trials' heads, which is itself a linear head."""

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

_MIN_WEIGHT = 0.2  # relative to the best trial. Less is not worth running another encoder
_FLOOR = 0.5  # this fraction of a constant prediction's loss is added to each trial's loss
_MIN_UNITS_TO_DROP_BASELINE = 100  # with fewer held-out images or groups, it is never pruned
_ADDITIONS, _ADDED_WEIGHT = 3, 0.5  # the steps of greedy ensemble selection


@dataclass(frozen=True)
class Ensemble:
    """Trials with weights that sum to 1, in order of decreasing weight."""

    weights: dict[Trial, float]
    calibration: Calibration
    outputs: Tensor  # calibrated, on the held-out labels
    loss: float

    @classmethod
    def of(cls, trials: Sequence[Trial], data: EvalData, folds: Folds) -> Self:
        """Averages the trials that tie with the best, then adds any that clearly lower the loss."""
        units = len(np.unique(data.independent_units(folds.held_out)))
        targets = data.targets[folds.held_out]
        # Without a floor, a few lucky predictions would make one loss many times smaller.
        constant = data.task.guess(torch.from_numpy(targets)).expand(len(targets), -1)
        floor = _FLOOR * data.task.selection_metrics(constant, targets)["loss"]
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
        baseline = trials[0].encoder if units < _MIN_UNITS_TO_DROP_BASELINE else None
        # Prune each encoder without which the loss is no higher, from the smallest weight upwards.
        for encoder in [each for each in best.encoders[:0:-1] if each is not baseline]:
            others = {x: weight for x, weight in best.weights.items() if x.encoder is not encoder}
            best = min(cls._mixing(others, data, targets), best, key=lambda each: each.loss)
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
        """One head on the concatenated features, refitted with `more` labelled rows."""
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


def weights_for(losses: Sequence[float], units: int) -> list[float]:
    """Weights that sum to 1. With more held-out images or groups, the best loss gets more."""
    positive = np.nan_to_num(losses, nan=np.inf) + np.finfo(float).tiny
    weights = (positive.min() / positive) ** np.sqrt(units)
    weights[weights < _MIN_WEIGHT] = 0
    return list((weights / weights.sum()).tolist())
