"""The linear probe that a fine-tune starts from, and has to beat."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from feature_eval._finetuning.settings import FinetuneSettings
from feature_eval._probing.examples import Examples
from feature_eval._probing.protocol import Outcome
from feature_eval._probing.subject import Subject
from feature_eval._shared.fairness import with_near_copies
from feature_eval._shared.features import Extractor
from feature_eval._shared.labels import Labels
from feature_eval._shared.settings import LinearSettings
from simclr._data.image_set import ImageSet
from simclr._engine.distributed import World
from simclr._models.weights import Weights

_IMAGES_FOR_MOMENTS = 2048


class Probe:
    """Of the frozen encoder. Nothing is fitted until it is asked for, and every process asks."""

    def __init__(
        self,
        weights: Weights,
        images: ImageSet,
        labels: Labels,
        settings: FinetuneSettings,
        world: World,
    ) -> None:
        weights = replace(weights, preprocessing=images.preprocessing)
        self._labels, self._world = labels, world
        self._settings = LinearSettings(
            task=settings.task, seed=settings.seed, dataset=settings.dataset
        )
        if not np.isin(labels.valid, images.splits.valid).all():  # held out of the training labels
            labels = replace(
                labels, train=np.union1d(labels.train, labels.valid), valid=labels.valid[:0]
            )
        # A probe needs some images to score. Without a test split, that score is not used.
        scored = labels.test if len(labels.test) else labels.train
        self._subject = Subject(weights, images, replace(labels, test=scored, near_copies=0), world)

    @cached_property
    def on_all_labels(self) -> Outcome:
        """What the linear command gives."""
        return self._subject.probe(self._settings, {})

    @cached_property
    def start(self) -> Outcome:
        """Not fitted on the validation images, and scored on them if there are any."""
        labels = self._labels
        if not len(labels.valid):
            return self.on_all_labels
        decay = self.on_all_labels.results["selected"]["weight_decay"]
        judged = replace(labels, valid=labels.valid[:0], test=labels.valid, near_copies=0)
        subject = replace(self._subject, labels=judged)
        return subject.probe(self._settings.updated(weight_decays=[decay]), {})

    def moments(self) -> tuple[Tensor, Tensor]:
        """The variance and the mean of each feature."""
        labels = self._labels
        sample = self._examples(labels.at_most(labels.train, _IMAGES_FOR_MOMENTS, 0))
        return self._world.lead(lambda: torch.var_mean(sample.features, dim=0))

    def near_copies(self) -> int | None:
        labels = replace(self._subject.labels, test=self._labels.test)
        train, test = self._examples(labels.train), self._examples(labels.test)
        return self._world.lead(lambda: with_near_copies(labels, train, test).near_copies)

    def _examples(self, rows: np.ndarray) -> Examples:
        subject = self._subject
        extract = Extractor(subject.weights, subject.images, self._world, self._settings.dataset)
        return Examples(extract(rows), np.arange(len(rows)), self._labels.targets[rows])
