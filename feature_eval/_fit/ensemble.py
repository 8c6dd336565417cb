"""Cross-validates a head on each set of encoders, and averages the best into one classifier."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feature_eval._data import EvalData, Folds
from feature_eval._features import FixedFeatures
from feature_eval._fit.candidates import FitEncoder, count_to_spread_over, seconds_an_image
from feature_eval._fit.job import FitJob
from feature_eval._head import Head
from feature_eval._selection import Fitted, choose_estimator, select_and_fit
from feature_eval._settings import LinearSettings
from simclr._console import notice
from simclr._data.image_set import in_batches
from simclr._errors import UserError

Encoders = tuple[FitEncoder, ...]  # whose features lie side by side
_PLAIN = LinearSettings(weight_decays=[10, 1, 0.1, 0.01, 1e-3, 1e-4])
_SPREAD = LinearSettings(weight_decays=[0.1], unlabeled="spread")
_REPEATS, _REPEATED_UP_TO = 3, 500  # cross-validations, and labels
_FINALISTS = 3  # that also get spread labels
_LEAST_WEIGHT = 0.2  # beside the best's. A smaller one is not worth a further encoder's time
_ENDING_SHARE = 0.05  # the share of the budget for the finalists' heads, and for the report
_DEADLINE_CHECKS = 40


@dataclass(frozen=True)
class Trial:
    """A head on some encoders, and how it did on held-out labels. A row of `candidates`."""

    encoders: Encoders
    is_spread: bool
    fitted: Fitted
    outputs: Tensor  # on the held-out labels
    loss: float
    score: float
    seconds: float  # of fitting its heads
    weight: float = 0.0  # in the classifier

    @property
    def name(self) -> str:
        return " + ".join(each.name for each in self.encoders) + ", spread" * self.is_spread

    def to_json(self) -> dict[str, Any]:
        """Its figures in results.json. The seconds count shared encoders in full."""
        seconds = round(self.seconds + sum(each.seconds for each in self.encoders), 1)
        scores = {"validation": self.score, "loss": self.loss, "weight": self.weight}
        return {"name": self.name, **scores, "seconds": seconds}


@dataclass(frozen=True)
class Ensemble:
    """One calibrated head on the encoders that got any weight."""

    encoders: Encoders
    head: Head
    trials: list[Trial]  # the weightiest first
    selected_on: str


def folds_for(data: EvalData, seed: int) -> Folds:
    """The folds that every trial meets."""
    folds = data.folds(seed, _REPEATS if len(data.train) <= _REPEATED_UP_TO else 1)
    if not folds.pairs:
        raise UserError(
            "fit must hold some labels out to compare models, and outside the test split no "
            "class has two, or all lie in one group. Label more images, or use "
            "feature_eval.linear with one encoder."
        )
    return folds


def select_ensemble(job: FitJob, encoders: Sequence[FitEncoder], data: EvalData) -> Ensemble:
    """Tries each set of encoders, spreads the labels for the best few, and weighs all trials."""
    folds = folds_for(data, job.settings.seed)
    # One that began from a given encoder goes first, since its start's features come with its own.
    encoders = sorted(encoders, key=lambda each: not each.is_from_public)
    for encoder in encoders:
        encoder.embed(np.union1d(data.train, data.valid))
    labelled = replace(data, unlabeled=data.unlabeled[:0])
    trials = [_trial(each, labelled, folds, job) for each in encoder_sets(encoders)]
    trials.sort(key=lambda trial: trial.loss)

    finalists = trials[:_FINALISTS]
    unlabeled = _embed_while_time_lasts(job, _used_by(finalists, encoders), encoders, data)
    if len(unlabeled):
        notice(f"spreading the labels over {len(unlabeled):,} images without one")
        spread = replace(data, unlabeled=unlabeled)
        trials += [_trial(trial.encoders, spread, folds, job) for trial in finalists]

    units = len(np.unique(data.independent_units(folds.held_out)))
    weights = weights_for([trial.loss for trial in trials], units)
    trials = [replace(x, weight=weight) for x, weight in zip(trials, weights, strict=True)]
    trials.sort(key=lambda trial: (-trial.weight, trial.loss))
    kept = [trial for trial in trials if trial.weight]
    used = _used_by(kept, encoders)
    outputs = torch.stack([trial.weight * trial.outputs for trial in kept]).sum(dim=0)
    calibration = data.task.calibration(outputs, data.targets[folds.held_out])
    return Ensemble(used, _averaged(kept, used).calibrated(calibration), trials, folds.description)


def encoder_sets(encoders: Sequence[FitEncoder]) -> list[Encoders]:
    """Each alone, an adapted one beside its start, and one from nothing beside any of those."""
    sets: list[Encoders] = [(each,) for each in encoders if each.is_given]
    for encoder in encoders:
        if encoder.is_from_public:
            sets += [(encoder,), (encoder, *sets[0])]
    for encoder in encoders:
        if not (encoder.is_given or encoder.is_from_public):
            sets += [(*others, encoder) for others in [(), *sets]]
    return sets


def weights_for(losses: Sequence[float], units: int) -> list[float]:
    """Shares that sum to 1. The noise of a loss falls with the root of the images or groups."""
    positive = np.array(losses) + np.finfo(float).tiny
    weights = (positive.min() / positive) ** np.sqrt(units)
    weights[weights < _LEAST_WEIGHT] = 0
    return list((weights / weights.sum()).tolist())


def joined_features(encoders: Encoders, rows: np.ndarray) -> FixedFeatures:
    for encoder in encoders:
        encoder.embed(rows)
    return FixedFeatures.joining([encoder.features for encoder in encoders], rows)


def _trial(encoders: Encoders, data: EvalData, folds: Folds, job: FitJob) -> Trial:
    features = joined_features(
        encoders, reduce(np.union1d, (data.train, data.valid, data.unlabeled))
    )
    began, is_spread = time.monotonic(), len(data.unlabeled) > 0
    estimator = choose_estimator(_SPREAD if is_spread else _PLAIN, features, data, job.world.device)
    fitted = select_and_fit(estimator, features, data, folds)
    outputs, targets = fitted.held_out_outputs, data.targets[folds.held_out]
    assert outputs is not None
    loss = data.task.selection_metrics(outputs, targets)["loss"]
    score = float(data.task.per_sample_scores(outputs, targets).mean())
    return Trial(encoders, is_spread, fitted, outputs, loss, score, time.monotonic() - began)


def _used_by(trials: Sequence[Trial], encoders: Sequence[FitEncoder]) -> Encoders:
    return tuple(each for each in encoders if any(each in trial.encoders for trial in trials))


def _embed_while_time_lasts(
    job: FitJob, needed: Encoders, encoders: Sequence[FitEncoder], data: EvalData
) -> np.ndarray:
    """Embeds unlabelled images in the time that the later steps leave, and gives their rows."""
    rows = np.random.default_rng(0).permutation(data.unlabeled)[: count_to_spread_over(data)]

    def embed() -> int:
        start = next((x for x in encoders if x.is_given), None)
        free = start if encoders[0].is_from_public else None  # it comes with the adapted one
        testing = seconds_an_image([x for x in encoders if x is not free]) * len(data.test)
        done, took = 0, 0.0
        for piece in in_batches(rows, max(128, len(rows) // _DEADLINE_CHECKS)):
            if (before := job.seconds_left) - took / 2 < testing + _ENDING_SHARE * job.budget:
                break
            for encoder in needed:
                encoder.embed(np.sort(piece))
            done, took = done + len(piece), before - job.seconds_left
        return done

    count = job.journal.get_or_record("unlabelled images", embed)
    return np.sort(rows[: count if count >= len(data.train) else 0])


def _averaged(trials: Sequence[Trial], encoders: Encoders) -> Head:
    """The weighted sum of linear heads, which is one linear head on all their encoders."""
    widths = {encoder: sum(encoder.features.widths) for encoder in encoders}
    starts = dict(zip(encoders, accumulate(widths.values(), initial=0), strict=False))
    first = trials[0].fitted.head
    weight = torch.zeros(first.task.width, sum(widths.values()))
    for trial in trials:
        parts = trial.fitted.head.weight.split([widths[each] for each in trial.encoders], dim=1)
        for encoder, part in zip(trial.encoders, parts, strict=True):
            weight[:, starts[encoder] : starts[encoder] + widths[encoder]] += trial.weight * part
    bias = torch.stack([trial.weight * trial.fitted.head.bias for trial in trials]).sum(dim=0)
    return replace(first, weight=weight, bias=bias)
