"""What a fit compares: encoders, trials of a head on each, and ensembles of those trials."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial, reduce
from itertools import accumulate
from operator import or_
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.head import Head
from feature_eval.core.settings import LinearSettings
from feature_eval.core.tasks.calibration import Calibration
from feature_eval.core.tasks.kinds import Classification
from feature_eval.estimators.estimator import CrossFitted, MakeEstimator
from feature_eval.estimators.selection import Fitted, choose_estimator, each_once, select_and_fit
from feature_eval.search.job import FitJob
from simclr.features import EncoderFeatures, FixedFeatures
from simclr.io.clock import now
from simclr.models import DEPTHS, SMALL, Architecture, JoinedWeights, Weights, build_backbone

_MIN_TIMED = 64  # a timing of fewer images would mostly measure overhead
_MIN_CHUNK = 16
_CHUNK_FRACTION = 0.7  # of the images that seem to fit in the time. The clock is then read again
_FOR_CLASSIFICATION = LinearSettings(solver="lda")
_WITH_PROPAGATION = LinearSettings(solver="lda", weight_decays=[1], unlabeled="spread")
_FOR_OTHER_TASKS = LinearSettings(weight_decays=[10, 1, 0.1, 0.01, 1e-3, 1e-4])
_MIN_WEIGHT = 0.2  # relative to the best trial. Less is not worth running another encoder
_FLOOR = 0.5  # this fraction of a constant prediction's loss is added to each trial's loss
_MIN_UNITS_TO_DROP_BASELINE = 100  # with fewer held-out images or groups, it is never pruned
_ADDITIONS, _ADDED_WEIGHT = 3, 0.5  # the steps of greedy ensemble selection


@dataclass(eq=False)
class FitEncoder:
    """An encoder that the fit was given or has made. Its features are L2-normalised.

    If it was trained on labels, `fold_models` are copies that were each trained without some of
    those. They are evaluated in its place.
    """

    key: str  # its identity in the journal: an absolute path, a hub name or a candidate's name
    weights: Weights
    job: FitJob
    fold_models: Sequence["FitEncoder"] = ()
    max_labels: int | None = None  # how many labelled images there is time to embed, if not all
    name: str = ""  # what is shown to the user, if not the key

    def __post_init__(self) -> None:
        self.name, weights, job = self.name or self.key, self.weights, self.job
        is_small, world = weights.architecture.base_model == SMALL, job.world
        if is_small:  # it is fast enough in full precision
            world = replace(world, frozen_precision="fp32")
        is_joined = isinstance(weights, JoinedWeights)
        self._is_multi_layer = not (is_small or is_joined)
        read = weights.with_readout(DEPTHS) if self._is_multi_layer else weights
        self.saved = read if is_joined else replace(read, origin=self.key)
        self.features = EncoderFeatures(
            Weights.joined([read]), job.inputs.images, world, job.inputs.source.settings
        )
        self._measured_cost = 0.0

    @property
    def width(self) -> int:
        return sum(self.features.widths)

    @property
    def readouts(self) -> dict[str, int]:
        """The number of leading features in each readout. The usual one has an empty name."""
        if not self._is_multi_layer:
            return {"": self.width}
        last = replace(self.weights.architecture, readout="last")
        return {"": _width_of(last), "multi-layer": self.width}

    @property
    def side(self) -> int:
        return self.weights.preprocessing.input_shape[0]

    @property
    def cost(self) -> float:
        """The seconds needed to decode and embed an image that is not cached."""
        return max(self._measured_cost or self._timed_cost, 1e-6)

    @cached_property
    def _timed_cost(self) -> float:
        return self.features.seconds_per_image()

    def affordable_side(self, seconds: float, images: float) -> float:
        """The input size at which this many images would take this long to embed."""
        return self.side * math.sqrt(seconds / (images * self.cost))

    def embed(self, rows: np.ndarray) -> None:
        if not (count := self.features.count_missing(rows)):
            return
        expected, began = count * self._timed_cost, now()
        self.features.prefetch(rows)
        seconds = now() - began
        if count >= _MIN_TIMED and seconds > expected / 2:  # otherwise they were cached
            self._measured_cost = seconds / count

    def features_of(self, rows: np.ndarray, width: int) -> FixedFeatures:
        self.embed(rows)
        values, places = self.features.locate(rows)
        return FixedFeatures([(rows, values[places, :width])], (width,))

    def for_next_round(self) -> dict[str, Any]:
        """What `EarlierFit.members` needs to know of this encoder."""
        paths = [os.path.relpath(each.weights.origin, self.job.out) for each in self.fold_models]
        return {"saw_labels": bool(len(self.weights.history.fitted_on)), "stand_ins": paths}

    def exposure(self, data: EvalData) -> np.ndarray:
        """`EvalData.exposure` of the encoder and of each fold model, as [models, rows]."""
        return np.stack([data.exposure(each.weights.history) for each in (self, *self.fold_models)])


@cache
def _width_of(architecture: Architecture) -> int:
    with torch.random.fork_rng(devices=[]):
        return build_backbone(architecture)[1]


def cost_of(encoders: Sequence[FitEncoder]) -> float:
    return sum(encoder.cost for encoder in encoders)


def embed_for(
    seconds: float, encoders: Sequence[FitEncoder], rows: np.ndarray, minimum: int
) -> int:
    """Embeds rows in order for this long, but at least `minimum`. Returns how many it embedded."""
    end, done = now() + seconds, 0
    while done < len(rows):
        affordable = int(_CHUNK_FRACTION * (end - now()) / cost_of(encoders))
        if done >= minimum and affordable < min(_MIN_CHUNK, len(rows) - done):
            break
        done = min(len(rows), max(minimum, done + affordable))
        for encoder in encoders:
            encoder.embed(np.sort(rows[:done]))
    return done


@dataclass(frozen=True, eq=False)
class Trial:
    """A row of the table of candidates. It uses label propagation if `data` has unlabelled rows."""

    encoder: FitEncoder
    readout: str
    data: EvalData
    fitted: Fitted
    outputs: Tensor  # calibrated, on the held-out labels
    loss: float
    score: float
    seconds: float

    @classmethod
    def of(cls, encoder: FitEncoder, readout: str, data: EvalData, folds: Folds) -> Self:
        features, estimator = _prepared(encoder, readout, data)
        if encoder.fold_models:  # each held-out row goes to a model that did not see its label
            rows, models = _rows(data), (encoder, *encoder.fold_models)
            theirs = [x.features_of(rows, *features.widths).locate(rows)[0] for x in models]
            chosen = encoder.exposure(data)[:, rows].argmin(axis=0)
            estimator = partial(CrossFitted, make=estimator, features=theirs, judges=chosen)
        began, task = now(), data.task
        pairs = [(np.intersect1d(fitting, data.train), held) for fitting, held in folds.pairs]
        fitted = select_and_fit(estimator, features, data, folds._replace(pairs=pairs))
        outputs, targets = fitted.held_out_outputs, data.targets[folds.held_out]
        assert outputs is not None
        loss = task.selection_metrics(outputs, targets)["loss"]
        score = float(task.per_sample_scores(outputs, targets).mean())
        return cls(encoder, readout, data, fitted, outputs, loss, score, now() - began)

    @property
    def name(self) -> str:
        propagation = "label propagation" if self.is_propagated else ""
        return ", ".join(filter(None, [self.encoder.name, self.readout, propagation]))

    @property
    def key(self) -> tuple[str, str, bool]:
        return self.encoder.key, self.readout, self.is_propagated

    @property
    def is_propagated(self) -> bool:
        return len(self.data.unlabeled) > 0

    def features_of(self, rows: np.ndarray) -> FixedFeatures:
        return self.encoder.features_of(rows, self.encoder.readouts[self.readout])

    def head_with(self, more: np.ndarray) -> Head:
        """The head refitted with `more` labelled rows, keeping its settings and calibration."""
        if not len(more):
            return self.fitted.head
        data = replace(self.data, train=np.union1d(self.data.train, more))
        features, estimator = _prepared(self.encoder, self.readout, data)
        train = data.examples(features, data.train)
        head = estimator(train).fit(train, self.fitted.params)
        assert isinstance(head, Head)
        head = replace(head, history=data.history_of(data.train))
        return head.calibrated(self.fitted.calibration)


def _rows(data: EvalData) -> np.ndarray:
    return reduce(np.union1d, (data.train, data.valid, data.unlabeled))


def _prepared(
    encoder: FitEncoder, readout: str, data: EvalData
) -> tuple[FixedFeatures, MakeEstimator]:
    features = encoder.features_of(_rows(data), encoder.readouts[readout])
    plain = _FOR_CLASSIFICATION if isinstance(data.task, Classification) else _FOR_OTHER_TASKS
    settings = _WITH_PROPAGATION if len(data.unlabeled) else plain
    return features, choose_estimator(settings, features, data, encoder.job.world.device)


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
        best = cls._mixing(kept, data, folds)
        for _ in range(_ADDITIONS):
            old = best.weights
            mixes = (old | {trial: old.get(trial, 0) + _ADDED_WEIGHT} for trial in trials)
            other = min((cls._mixing(mix, data, folds) for mix in mixes), key=lambda x: x.loss)
            if not other.loss < best.loss * (1 - 2 / units):
                break
            best = other
        baseline = trials[0].encoder if units < _MIN_UNITS_TO_DROP_BASELINE else None
        # Prune each encoder without which the loss is no higher, from the smallest weight upwards.
        for encoder in [each for each in best.encoders[:0:-1] if each is not baseline]:
            others = {x: weight for x, weight in best.weights.items() if x.encoder is not encoder}
            best = min(cls._mixing(others, data, folds), best, key=lambda each: each.loss)
        return best

    @classmethod
    def _mixing(cls, weights: dict[Trial, float], data: EvalData, folds: Folds) -> Self:
        targets, once, calibration = data.targets[folds.held_out], each_once(folds), Calibration()
        ranked = sorted(weights, key=lambda trial: (-weights[trial], trial.loss))
        weights = {trial: weights[trial] / sum(weights.values()) for trial in ranked}
        outputs = torch.stack([weight * x.outputs for x, weight in weights.items()]).sum(dim=0)
        if len(ranked) > 1:
            calibration = data.task.calibration(outputs[once], targets[once])
        outputs = calibration(outputs)
        loss = data.task.selection_metrics(outputs, targets)["loss"]
        return cls(weights, calibration, outputs, loss)

    @property
    def encoders(self) -> list[FitEncoder]:
        return list(dict.fromkeys(trial.encoder for trial in self.weights))

    def head_with(self, more: np.ndarray) -> Head:
        """One head on the concatenated features, refitted with `more` labelled rows."""
        widths = [encoder.width for encoder in self.encoders]
        starts = dict(zip(self.encoders, accumulate(widths, initial=0), strict=False))
        heads = [trial.head_with(more) for trial in self.weights]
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
