"""FitEncoder: one of the encoders that a fit compares, with its features and its speed."""

import copy
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch

from feature_eval.core.eval_data import EvalData
from feature_eval.core.features import EncoderFeatures, FixedFeatures
from feature_eval.search.job import FitJob
from simclr.models import DEPTHS, SMALL, Architecture, JoinedWeights, Weights, build_backbone

_MIN_TIMED = 64  # a timing of fewer images would mostly measure overhead
_MIN_CHUNK = 16
_CHUNK_FRACTION = 0.7  # of the images that seem to fit in the time. The clock is then read again


class FitEncoder:
    """An encoder that the fit was given or has made. Its features are L2-normalised.

    Attributes:
        key: Its identity, in the journal too: an absolute path, a hub name or a candidate's name.
        name: What is shown to the user.
        fold_models: If it was trained on labels, copies that were each trained without some of
            those. They are evaluated in its place.
        max_labels: How many labelled images there is time to embed with it, if not all.
    """

    def __init__(
        self,
        key: str,
        weights: Weights,
        job: FitJob,
        fold_models: Sequence["FitEncoder"] = (),
        max_labels: int | None = None,
        name: str | None = None,
    ) -> None:
        self.key, self.name, self.weights = key, name or key, weights
        self.fold_models, self.max_labels = fold_models, max_labels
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

    def with_fold_models(self, fold_models: Sequence["FitEncoder"]) -> "FitEncoder":
        twin = copy.copy(self)
        twin.fold_models = fold_models
        return twin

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
        expected, began = count * self._timed_cost, time.monotonic()
        self.features.prefetch(rows)
        seconds = time.monotonic() - began
        if count >= _MIN_TIMED and seconds > expected / 2:  # otherwise they were cached
            self._measured_cost = seconds / count

    def features_of(self, rows: np.ndarray, width: int) -> FixedFeatures:
        self.embed(rows)
        values, places = self.features.locate(rows)
        return FixedFeatures([(rows, values[places, :width])], (width,))

    def exposure(self, data: EvalData) -> np.ndarray:
        """`EvalData.exposure` of the encoder and of each fold model, as [models, rows]."""
        return np.stack([data.exposure(each.weights.history) for each in (self, *self.fold_models)])


@cache
def _width_of(architecture: Architecture) -> int:
    with torch.random.fork_rng(devices=[]):
        return build_backbone(architecture)[1]


def cost_of(encoders: Sequence[FitEncoder]) -> float:
    return sum(encoder.cost for encoder in encoders)


def joined_features(encoders: Sequence[FitEncoder], rows: np.ndarray) -> FixedFeatures:
    for encoder in encoders:
        encoder.embed(rows)
    return FixedFeatures.joining([encoder.features for encoder in encoders], rows)


def embed_for(
    seconds: float, encoders: Sequence[FitEncoder], rows: np.ndarray, minimum: int
) -> int:
    """Embeds rows in order for this long, but at least `minimum`. Returns how many it embedded."""
    end, done = time.monotonic() + seconds, 0
    while done < len(rows):
        affordable = int(_CHUNK_FRACTION * (end - time.monotonic()) / cost_of(encoders))
        if done >= minimum and affordable < min(_MIN_CHUNK, len(rows) - done):
            break
        done = min(len(rows), max(minimum, done + affordable))
        for encoder in encoders:
            encoder.embed(np.sort(rows[:done]))
    return done
