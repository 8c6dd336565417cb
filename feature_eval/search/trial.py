"""What a fit compares: encoders, and trials of a head on each."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, Self

import numpy as np
from torch import Tensor

from feature_eval.core.eval_data import EvalData, Folds
from feature_eval.core.head import Head
from feature_eval.core.settings import LinearSettings
from feature_eval.core.tasks.kinds import Classification
from feature_eval.estimators.estimator import CrossFitted, MakeEstimator
from feature_eval.estimators.selection import Fitted, choose_estimator, select_and_fit
from feature_eval.search.job import FitJob
from simclr.features import EncoderFeatures, FixedFeatures
from simclr.models import DEPTHS, SMALL, JoinedWeights, Weights

_DRAFT_SCALE = 2  # a large JPEG is decoded at no less than this multiple of the input size
_FOR_CLASSIFICATION = LinearSettings(solver="lda")
_WITH_PROPAGATION = LinearSettings(solver="lda", weight_decays=[1], unlabeled="spread")
_FOR_OTHER_TASKS = LinearSettings(weight_decays=[10, 1, 0.1, 0.01, 1e-3, 1e-4])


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
        self.name, job, precision = self.name or self.key, self.job, self.job.world.frozen_precision
        self.weights = weights = self.weights.mapped(partial(_as_stored, precision=precision))
        is_joined = isinstance(weights, JoinedWeights)
        self._is_multi_layer = not (is_joined or weights.architecture.base_model == SMALL)
        read = weights.with_readout(DEPTHS) if self._is_multi_layer else weights
        self.saved = read if is_joined else replace(read, origin=self.key)
        self.features = EncoderFeatures(
            Weights.joined([read]), job.inputs.images, job.world, job.inputs.source.settings
        )

    @property
    def width(self) -> int:
        return sum(self.features.widths)

    @cached_property
    def readouts(self) -> dict[str, int]:
        """The number of leading features in each readout. The usual one has an empty name."""
        if not self._is_multi_layer:
            return {"": self.width}
        return {"": self.weights.with_readout("last").build()[1], "multi-layer": self.width}

    @property
    def side(self) -> int:
        return self.weights.preprocessing.input_shape[0]

    @property
    def cost(self) -> float:
        """The seconds needed to decode and embed an image that is not cached."""
        return self.features.speed.scaled()

    def cost_at(self, side: float) -> float:
        return self.features.speed.scaled((side / self.side) ** 2)

    def features_of(self, rows: np.ndarray, width: int) -> FixedFeatures:
        values, places = self.features.locate(rows)
        return FixedFeatures([(rows, values[places, :width])], (width,))

    def for_next_round(self) -> dict[str, Any]:
        """What `EarlierFit.members` needs to know of this encoder."""
        paths = [os.path.relpath(each.weights.origin, self.job.out) for each in self.fold_models]
        return {"saw_labels": bool(len(self.weights.history.fitted_on)), "stand_ins": paths}

    def exposure(self, data: EvalData) -> np.ndarray:
        """`EvalData.exposure` of the encoder and of each fold model, as [models, rows]."""
        return np.stack([data.exposure(each.weights.history) for each in (self, *self.fold_models)])


def _as_stored(weights: Weights, precision: str) -> Weights:
    """Rounds the matrices that bf16 would round anyway, and lets large JPEGs decode quickly."""
    preprocessing, state = weights.preprocessing, dict(weights.backbone)
    if preprocessing.resize_like:
        side = _DRAFT_SCALE * max(preprocessing.input_shape[:2])
        preprocessing = replace(preprocessing, draft_side=side)
    for key, tensor in state.items():
        if precision == "bf16" and key.endswith("weight") and tensor.ndim in (2, 4):
            state[key] = tensor.bfloat16()
    return replace(weights, preprocessing=preprocessing, backbone=state)


def cost_of(encoders: Sequence[FitEncoder]) -> float:
    return sum(encoder.cost for encoder in encoders)


def megabytes_of(encoders: Sequence[FitEncoder]) -> float:
    """Tensors that several encoders share count once, as they are stored once."""
    tensors = (tensor for each in encoders for tensor in each.weights.backbone.values())
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values()) / 1e6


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

    @classmethod
    def of(cls, encoder: FitEncoder, readout: str, data: EvalData, folds: Folds) -> Self:
        features, estimator = _prepared(encoder, readout, data)
        if encoder.fold_models:  # each held-out row goes to a model that did not see its label
            rows, models = _rows(data), (encoder, *encoder.fold_models)
            theirs = [x.features_of(rows, *features.widths).locate(rows)[0] for x in models]
            chosen = encoder.exposure(data)[:, rows].argmin(axis=0)
            estimator = partial(CrossFitted, make=estimator, features=theirs, judges=chosen)
        task = data.task
        pairs = [(np.intersect1d(fitting, data.train), held) for fitting, held in folds.pairs]
        fitted = select_and_fit(estimator, features, data, folds._replace(pairs=pairs))
        outputs, targets = fitted.held_out_outputs, data.targets[folds.held_out]
        assert outputs is not None
        loss = task.selection_metrics(outputs, targets)["loss"]
        score = float(task.per_sample_scores(outputs, targets).mean())
        return cls(encoder, readout, data, fitted, outputs, loss, score)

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

    def continued_as(self, encoder: FitEncoder) -> "Trial":
        """This trial for an encoder that was trained further. The validation stays this one's."""
        trial = replace(self, encoder=encoder)
        return replace(trial, fitted=replace(self.fitted, model=trial.head_with(self.data.train)))

    def head_with(self, more: np.ndarray) -> Head:
        """The head fitted again with `more` labelled rows, keeping its settings and calibration."""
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
