"""The linear probe that a fine-tune starts from, and has to beat."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from feature_eval.core.eval_data import EvalData
from feature_eval.core.features import EncoderFeatures
from feature_eval.core.settings import FinetuneSettings, LinearSettings
from feature_eval.probing.protocol import Probe, run_probe
from simclr.data import ImageSet
from simclr.engine import World
from simclr.models import Weights

_IMAGES_FOR_MOMENTS = 2048


class StartingProbe:
    """Linear probes of the frozen encoder, fitted on first use. Every process must take part."""

    def __init__(
        self,
        weights: Weights,
        images: ImageSet,
        data: EvalData,
        settings: FinetuneSettings,
        world: World,
    ) -> None:
        weights = replace(weights, preprocessing=images.preprocessing)
        self._features = EncoderFeatures(weights, images, world, settings.dataset)
        self._data, self._world = data, world
        self._settings = LinearSettings(task=settings.task, seed=settings.seed)

    @cached_property
    def on_all_labels(self) -> Probe:
        """The probe that the command `linear` would give."""
        data = self._data
        if not np.isin(data.valid, self._features.images.splits.valid).all():  # we held it out
            data = data.with_validation(np.union1d(data.train, data.valid), data.valid[:0])
        # A probe needs some images to score. Without a test split, that score is not used.
        data = data if len(data.test) else replace(data, test=data.train)
        return run_probe(self._features, data, self._settings, self._world)

    @cached_property
    def without_validation(self) -> Probe:
        """A probe that is scored on the validation images, if any, and not fitted on them."""
        data = self._data
        if not len(data.valid):
            return self.on_all_labels
        decay = self.on_all_labels.result.details["selected"]["weight_decay"]
        data = replace(data, valid=data.valid[:0], test=data.valid)
        settings = self._settings.updated(weight_decays=[decay])
        return run_probe(self._features, data, settings, self._world)

    def moments(self) -> tuple[Tensor, Tensor]:
        """The variance and the mean of each feature."""
        self._features.prefetch(rows := self._data.at_most(self._data.train, _IMAGES_FOR_MOMENTS))
        sample = self._data.examples(self._features, rows)
        return self._world.on_rank_zero(lambda: torch.var_mean(sample.load(), dim=0))
