"""Ensembles of a fit's encoders, and the choice among them by their loss and their size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, combinations
from operator import or_
from typing import Self

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.head import Head
from feature_eval.core.tasks.calibration import Calibration
from feature_eval.core.tasks.kinds import Classification
from feature_eval.estimators.selection import each_once
from feature_eval.search.trial import FitEncoder, Trial, megabytes_of

_MAX_ENCODERS = 3
_MIN_WEIGHT = 0.2  # relative to an encoder's best trial
_FLOOR = 0.5  # this fraction of a constant prediction's loss is added to each trial's loss
_ERROR_LOSS = 2.5  # the cross-entropy of a typical wrong prediction
_MAX_SACRIFICE, _MAX_MORE_ERRORS = 0.03, 2  # of the best possible score, or in labels if larger
_SAME_SIZE = 1.3  # a model that is not smaller or faster by this factor saves nothing of note
_BLOCKS = 200  # the held-out images are dealt into this many blocks, whose spread gives the error


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Trials with weights that sum to 1, in order of decreasing weight."""

    weights: dict[Trial, float]
    calibration: Calibration
    outputs: Tensor  # calibrated, on the held-out labels
    score: float
    loss: float
    block_losses: np.ndarray  # each block's part of the loss
    error_loss: float  # what one more wrong class would add to the loss
    max_sacrifice: float  # the most by which its score may be below that of a model that it ties

    @classmethod
    def of(
        cls, weights: dict[Trial, float], data: EvalData, folds: Folds, units: np.ndarray
    ) -> Self:
        """`units` numbers the independent held-out images or groups, from 0."""
        task, targets, once = data.task, data.targets[folds.held_out], each_once(folds)
        ranked = sorted(weights, key=lambda trial: (-weights[trial], trial.loss))
        weights = {trial: weights[trial] / sum(weights.values()) for trial in ranked}
        outputs = torch.stack([weight * x.outputs for x, weight in weights.items()]).sum(dim=0)
        calibration = Calibration()
        if len(ranked) > 1:
            calibration = task.calibration(outputs[once], targets[once])
        outputs, blocks = calibration(outputs), units % _BLOCKS
        inputs, truth = task.loss_inputs(outputs), torch.from_numpy(targets)
        masks = (blocks == block for block in np.unique(blocks))
        losses = np.array([float(task.loss(inputs[x], truth[x])) * x.mean() for x in masks])
        score = float(task.per_sample_scores(outputs, targets).mean())
        loss = float(np.nan_to_num(losses.sum(), nan=np.inf))
        error_loss = _ERROR_LOSS / len(once) if isinstance(task, Classification) else 0
        sacrifice = task.best_score * max(_MAX_SACRIFICE, _MAX_MORE_ERRORS / len(once))
        return cls(weights, calibration, outputs, score, loss, losses, error_loss, sacrifice)

    @property
    def encoders(self) -> list[FitEncoder]:
        return list(dict.fromkeys(trial.encoder for trial in self.weights))

    @property
    def name(self) -> str:
        return " + ".join(each.name for each in self.encoders)

    def ties_with(self, best: "Ensemble") -> bool:
        """Whether its loss is within two standard errors of the other's, and its score is close."""
        excess = self.block_losses - best.block_losses
        # A few labels may show no error at all, so each side gets one more (Agresti and Caffo).
        variance = excess.var() * len(excess) + 2 * self.error_loss**2
        is_close = round(best.score - self.score - self.max_sacrifice, 9) <= 0
        return bool(is_close and excess.sum() <= 2 * np.sqrt(variance))

    def head_with(self, more: np.ndarray) -> Head:
        """One head on the concatenated features, refitted with `more` labelled rows."""
        widths = [encoder.width for encoder in self.encoders]
        starts = dict(zip(self.encoders, accumulate(widths, initial=0), strict=False))
        heads = [x.head_with(more) if len(more) else x.fitted.head for x in self.weights]
        weight = torch.zeros(heads[0].task.width, sum(widths))
        bias = torch.zeros_like(heads[0].bias)
        for (trial, share), head in zip(self.weights.items(), heads, strict=True):
            weight.narrow(1, starts[trial.encoder], head.weight.shape[1]).add_(share * head.weight)
            bias += share * head.bias
        history = reduce(or_, (head.history for head in heads))
        joined = replace(heads[0], weight=weight, bias=bias, history=history)
        return joined.calibrated(self.calibration)


def ensembles_of(trials: Sequence[Trial], data: EvalData, folds: Folds) -> list[Ensemble]:
    """Each combination of a few encoders in equal parts, the lowest loss first."""
    units = np.unique(data.independent_units(folds.held_out), return_inverse=True)[1]
    targets = data.targets[folds.held_out]
    # Without a floor, a few lucky predictions would make one loss many times smaller.
    constant = data.task.guess(torch.from_numpy(targets)).expand(len(targets), -1)
    floor = _FLOOR * data.task.selection_metrics(constant, targets)["loss"]
    parts = []
    for encoder in dict.fromkeys(trial.encoder for trial in trials):
        its = [trial for trial in trials if trial.encoder is encoder]
        shares = weights_for([trial.loss + floor for trial in its], units.max() + 1)
        parts.append({trial: share for trial, share in zip(its, shares, strict=True) if share})
    chosen = (x for count in range(_MAX_ENCODERS) for x in combinations(parts, count + 1))
    ensembles = (Ensemble.of(reduce(or_, x), data, folds, units) for x in chosen)
    return sorted(ensembles, key=lambda x: x.loss)


def smallest_of_the_best(ensembles: Sequence[Ensemble]) -> Ensemble:
    """The smallest of those that tie with the first, or a better one of about the same size."""

    def size(ensemble: Ensemble) -> tuple[float, float]:
        work = sum(megabytes_of([x]) * x.side**2 for x in ensemble.encoders)
        return megabytes_of(ensemble.encoders), work

    ties = [ensembles[0], *(x for x in ensembles if x.ties_with(ensembles[0]))]
    limits = _SAME_SIZE * np.array(min(map(size, ties)))
    return next(x for x in ties if (size(x) <= limits).all())


def weights_for(losses: Sequence[float], units: int) -> list[float]:
    """Weights that sum to 1. With more held-out images or groups, the best loss gets more."""
    positive = np.nan_to_num(losses, nan=np.inf) + np.finfo(float).tiny
    weights = (positive.min() / positive) ** np.sqrt(units)
    weights[weights < _MIN_WEIGHT] = 0
    return list((weights / weights.sum()).tolist())
