"""FitEncoder: one of the encoders that a fit compares, with its features and their cost."""

import copy
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch

from feature_eval.core.eval_data import EvalData
from feature_eval.core.features import EncoderFeatures, FixedFeatures
from feature_eval.search.job import FitJob, absolute
from simclr.models.architecture import DEPTHS, SMALL, Architecture
from simclr.models.backbones import build_backbone
from simclr.models.weights import JoinedWeights, Weights

_FEWEST_TIMED = 64  # images, for a call's overhead not to count
_SMALLEST_PIECE = 16
_SHARE_A_PIECE = 0.7  # of the images that the time seems to allow, before it is looked at again


class FitEncoder:
    """A given or a made encoder, read at four depths. Its features have the length 1.

    One that was trained on labels has `stand_ins`, each of which was trained without some of them.
    """

    def __init__(
        self,
        name: str,
        weights: Weights,
        job: FitJob,
        stand_ins: Sequence["FitEncoder"] = (),
        most_labels: int | None = None,
    ) -> None:
        self.name, self.weights, self.stand_ins = name, weights, stand_ins
        # For the journal, since a resume may name a given encoder by another path.
        self.key = absolute(name) if name in [x.name for x in job.inputs.encoders] else name
        is_small, world = weights.architecture.base_model == SMALL, job.world
        if is_small:  # cheap enough to stay exact
            world = replace(world, frozen_precision="fp32")
        is_joined = isinstance(weights, JoinedWeights)
        self._has_depths = not (is_small or is_joined)
        read = weights.with_readout(DEPTHS) if self._has_depths else weights
        self.saved = read if is_joined else replace(read, origin=self.key)
        self.features = EncoderFeatures(
            Weights.joined([read]), job.inputs.images, world, job.inputs.source.settings
        )
        self.most_labels = most_labels  # that there is time to embed with it
        self._seen_cost = 0.0

    def judged_with(self, stand_ins: Sequence["FitEncoder"]) -> "FitEncoder":
        twin = copy.copy(self)
        twin.stand_ins = stand_ins
        return twin

    @property
    def width(self) -> int:
        return sum(self.features.widths)

    @property
    def readouts(self) -> dict[str, int]:
        """How many of the leading features each readout takes."""
        if not self._has_depths:
            return {"": self.width}
        last = replace(self.weights.architecture, readout="last")
        return {"": _width_of(last), "four depths": self.width}

    @property
    def side(self) -> int:
        return self.weights.preprocessing.input_shape[0]

    @property
    def cost(self) -> float:
        """The seconds that an image takes if it is not in the cache, with its decoding."""
        return max(self._seen_cost or self._timed_cost, 1e-6)

    @cached_property
    def _timed_cost(self) -> float:
        return self.features.seconds_an_image()

    def embed(self, rows: np.ndarray) -> None:
        if not (count := self.features.count_missing(rows)):
            return
        usual, began = count * self._timed_cost, time.monotonic()
        self.features.prefetch(rows)
        seconds = time.monotonic() - began
        if count >= _FEWEST_TIMED and seconds > usual / 2:  # else it was cached
            self._seen_cost = seconds / count

    def features_of(self, rows: np.ndarray, width: int) -> FixedFeatures:
        self.embed(rows)
        values, places = self.features.locate(rows)
        return FixedFeatures([(rows, values[places, :width])], (width,))

    def exposure(self, data: EvalData) -> np.ndarray:
        """[1 + stand-ins, rows]: 2 where each was trained on an image's label, 1 on a copy's."""
        return np.stack([data.exposure(each.weights.history) for each in (self, *self.stand_ins)])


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


def embed_for(seconds: float, encoders: Sequence[FitEncoder], rows: np.ndarray, fewest: int) -> int:
    """Embeds as many of the first rows as that time allows, and gives their number."""
    end, done = time.monotonic() + seconds, 0
    while done < len(rows):
        affordable = int(_SHARE_A_PIECE * (end - time.monotonic()) / cost_of(encoders))
        if done >= fewest and affordable < min(_SMALLEST_PIECE, len(rows) - done):
            break
        done = min(len(rows), max(fewest, done + affordable))
        for encoder in encoders:
            encoder.embed(np.sort(rows[:done]))
    return done
