"""Trial: a head on one readout of one encoder, and its score on held-out labels."""

import time
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self

import numpy as np
from torch import Tensor

from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.features import FixedFeatures
from feature_eval.core.head import Head
from feature_eval.core.settings import LinearSettings
from feature_eval.core.tasks.kinds import Classification
from feature_eval.estimators.estimator import CrossFitted, MakeEstimator
from feature_eval.estimators.selection import Fitted, choose_estimator, select_and_fit
from feature_eval.search.encoder import FitEncoder
from feature_eval.search.job import FitJob

_FOR_CLASSIFICATION = LinearSettings(solver="lda")
_WITH_PROPAGATION = LinearSettings(solver="lda", weight_decays=[1], unlabeled="spread")
_FOR_OTHER_TASKS = LinearSettings(weight_decays=[10, 1, 0.1, 0.01, 1e-3, 1e-4])


@dataclass(frozen=True, eq=False)
class Trial:
    """A row of the table of candidates. It uses label propagation if `data` has unlabelled rows."""

    encoder: FitEncoder
    readout: str
    data: EvalData
    fitted: Fitted
    loss: float
    score: float
    seconds: float

    @classmethod
    def of(
        cls, encoder: FitEncoder, readout: str, data: EvalData, folds: Folds, job: FitJob
    ) -> Self:
        features, estimator = _prepared(encoder, readout, data, job)
        if encoder.fold_models:  # each held-out row goes to a model that did not see its label
            rows, models = _rows(data), (encoder, *encoder.fold_models)
            theirs = [x.features_of(rows, *features.widths).locate(rows)[0] for x in models]
            chosen = encoder.exposure(data)[:, rows].argmin(axis=0)
            estimator = partial(CrossFitted, make=estimator, features=theirs, judges=chosen)
        began, task = time.monotonic(), data.task
        pairs = [(np.intersect1d(fitting, data.train), held) for fitting, held in folds.pairs]
        fitted = select_and_fit(estimator, features, data, folds._replace(pairs=pairs))
        outputs, targets = fitted.held_out_outputs, data.targets[folds.held_out]
        assert outputs is not None
        loss = task.selection_metrics(outputs, targets)["loss"]
        score = float(task.per_sample_scores(outputs, targets).mean())
        return cls(encoder, readout, data, fitted, loss, score, time.monotonic() - began)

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

    @property
    def outputs(self) -> Tensor:
        """The calibrated outputs for the held-out labels."""
        assert self.fitted.held_out_outputs is not None
        return self.fitted.held_out_outputs

    def features_of(self, rows: np.ndarray) -> FixedFeatures:
        return self.encoder.features_of(rows, self.encoder.readouts[self.readout])

    def head_with(self, more: np.ndarray, job: FitJob) -> Head:
        """The head refitted with `more` labelled rows, keeping its settings and calibration."""
        if not len(more):
            return self.fitted.head
        data = replace(self.data, train=np.union1d(self.data.train, more))
        features, estimator = _prepared(self.encoder, self.readout, data, job)
        train = data.examples(features, data.train)
        head = estimator(train).fit(train, self.fitted.params)
        assert isinstance(head, Head)
        head = replace(head, history=data.history_of(data.train))
        return head.calibrated(self.fitted.calibration)


def _rows(data: EvalData) -> np.ndarray:
    return reduce(np.union1d, (data.train, data.valid, data.unlabeled))


def _prepared(
    encoder: FitEncoder, readout: str, data: EvalData, job: FitJob
) -> tuple[FixedFeatures, MakeEstimator]:
    features = encoder.features_of(_rows(data), encoder.readouts[readout])
    plain = _FOR_CLASSIFICATION if isinstance(data.task, Classification) else _FOR_OTHER_TASKS
    settings = _WITH_PROPAGATION if len(data.unlabeled) else plain
    return features, choose_estimator(settings, features, data, job.world.device)
