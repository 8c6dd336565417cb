"""Opens the labelled data, builds the network and settles every `auto`."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from feature_eval._finetuning.feeds import Feed, ImageFeed, TensorFeed
from feature_eval._finetuning.network import Classifier
from feature_eval._finetuning.objective import Loss, Supervised
from feature_eval._shared.features import key_of
from feature_eval._shared.heads import Head
from feature_eval._shared.labels import Labels, for_task
from feature_eval._shared.origin import Origin, Source
from feature_eval._shared.settings import FinetuneSettings, LightAugmentSettings
from simclr._config.fields import or_else, resolved
from simclr._console import notice, table
from simclr._data.choosing import open_for_training
from simclr._data.images import ImageSet
from simclr._data.sources.opening import source_name
from simclr._data.splits import hold_out
from simclr._engine import planning
from simclr._engine.order import Order
from simclr._engine.world import World
from simclr._errors import UserError
from simclr._models.architecture import SMALL
from simclr._models.weights import state_of
from simclr._optim.factory import build_optimizer
from simclr._tensor_files import FORMAT

_EPOCHS, _FEWEST_STEPS, _MOST_EPOCHS = 10, 300, 200
_BATCH, _LARGEST_SIDE = 64, 224


class OwnParts(NamedTuple):
    """What a Python caller brings."""

    model: nn.Module | None = None
    loss: Loss | None = None
    optimizer: torch.optim.Optimizer | None = None


@dataclass
class Plan:
    settings: FinetuneSettings
    origin: Origin | None
    own: OwnParts
    images: ImageSet | None
    feed: Feed
    labels: Labels  # with `train` and `valid` as this run uses them
    network: nn.Module

    @property
    def target_scale(self) -> tuple[float, float]:
        """The caller's own model or loss sees the targets as they are."""
        if self.labels.classes or self.own.model is not None or self.own.loss is not None:
            return 0.0, 1.0
        targets = self.labels.targets[self.labels.train]
        return float(targets.mean()), float(targets.std()) or 1.0

    def objective(self) -> Supervised:
        return Supervised(self.feed, self.labels, self.own.loss, *self.target_scale)

    def order(self) -> Order:
        rows, chances = self.labels.train, None
        if self.settings.balanced:
            targets = self.labels.targets[rows]
            chances = 1 / (np.bincount(targets)[targets] * len(np.unique(targets)))
        return Order(rows, resolved(self.settings.batch_size), self.settings.seed, chances)

    def optimizer(self) -> torch.optim.Optimizer:
        rate, head_rate = map(
            resolved, (self.settings.learning_rate, self.settings.head_learning_rate)
        )
        if not isinstance(network := self.network, Classifier):
            return self.own.optimizer or build_optimizer([(network, rate)], self.settings)
        return build_optimizer([(network.backbone, rate), (network.head, head_rate)], self.settings)

    def weights(self) -> dict[str, Any]:
        if not (self.origin and self.images and isinstance(self.network, Classifier)):
            return FORMAT | {"state_dict": state_of(self.network), "classes": self.labels.classes}
        weight, bias = self.network.plain_head()
        shift, unit = self.target_scale
        seen = self.labels.digests_of(np.union1d(self.labels.train, self.labels.valid))
        head = Head(weight * unit, bias * unit + shift, self.labels.classes, seen)
        encoder = replace(
            self.origin.weights,
            backbone=state_of(self.network.backbone),
            preprocessing=self.images.preprocessing,
            head_shape=None,
            head={},
        )
        return encoder.to_content() | head.to_content()

    def fingerprints(self) -> dict[str, tuple[int, str]]:
        labels = self.labels
        parts = {"training": labels.train, "validation": labels.valid, "test": labels.test}
        found = {
            f"{name} images": (len(rows), key_of(self.feed.fingerprint(rows), labels.targets[rows]))
            for name, rows in parts.items()
        }
        if self.origin:
            weights = self.origin.weights
            found["tensors in --ckpt"] = len(weights.backbone), weights.digest()
        return found

    def describe(self, given: FinetuneSettings, world: World) -> str:
        settings, labels = self.settings, self.labels
        task = f"{len(labels.classes):,} classes" if labels.classes else "regression"
        made = " (made from the training images)" * bool(len(self.feed.splits.made_test))
        counts = f"{len(labels.train):,} training, {len(labels.valid):,} validation"
        model = "your own module"
        if self.origin:
            start = "scratch" if settings.from_scratch else self.origin.name
            model = f"{self.origin.weights.architecture}, from {start}"
            model += f"; a new head at rate {settings.head_learning_rate:.3g}"
        rows = [
            ("data", f"{source_name(settings.dataset)}: {task}"),
            ("splits", f"{counts}, {len(labels.test):,} test{made}"),
            *([("input", str(self.images.preprocessing))] if self.images else []),
            ("model", model),
            *planning.training_rows(settings, given, len(labels.train), world),
        ]
        if self.own.optimizer:
            rows = [(name, "your own" if name == "optimizer" else text) for name, text in rows]
        return f"Plan\n{table(rows)}"


def make_plan(
    settings: FinetuneSettings, origin: Origin | None, source: Source, own: OwnParts, world: World
) -> Plan:
    settings = planning.with_precision(settings, world)
    is_wanted = settings.task == "classification" or settings.augment != LightAugmentSettings()
    settings = settings.updated(
        augmented=or_else(settings.augmented, is_wanted),
        augment=settings.augment.updated(
            view_scale=or_else(settings.augment.view_scale, 1.0),
            blur_probability=or_else(settings.augment.blur_probability, 0.0),
        ),
    )
    images, feed, labels = _open_data(settings, origin, source, world)
    labels.check(needs_test=False)
    labels = _within_budget(labels, feed, settings)
    if images:
        settings = settings.updated(dataset=images.settings_used(settings.dataset))
    network = _new_network(settings, origin, labels) if own.model is None else own.model
    network.to(world.device)

    count = len(labels.train)
    settings = planning.with_batch(settings, _BATCH, count, world)
    settings = _with_rates(settings, origin)
    needed = math.ceil(_FEWEST_STEPS / (count // resolved(settings.batch_size)))
    settings = planning.with_length(
        settings, int(np.clip(needed, _EPOCHS, _MOST_EPOCHS)), count, world
    )
    (example,) = feed.plain([labels.train[:1]])
    settings = planning.with_micro_batch(settings, network, example[0], 1, world)
    return Plan(settings, origin, own, images, feed, labels, network)


def _open_data(
    settings: FinetuneSettings, origin: Origin | None, source: Source, world: World
) -> tuple[ImageSet | None, Feed, Labels]:
    if not origin and source.python_data is not None:
        tensors = TensorFeed(source.python_data, settings, world.device)
        return None, tensors, tensors.labels
    catalog = for_task(source.catalog(), settings.task)
    inherited = origin.weights.preprocessing if origin else None
    images = open_for_training(
        catalog, settings.dataset, _LARGEST_SIDE, inherited, source.recorded_test
    )
    if origin:
        source.note_seen_test(images, origin)
    labels = Labels.of(images, settings.task, source_name(settings.dataset))
    return images, ImageFeed(images, settings, world.device), labels


def _within_budget(labels: Labels, feed: Feed, settings: FinetuneSettings) -> Labels:
    """With part of the labels, validation comes out of that part."""
    drawn = labels.at_most(
        labels.draw(settings, (settings.seed, 0)), settings.max_samples, settings.seed
    )
    share = settings.dataset.valid_size
    if share and len(labels.valid) and not settings.has_budget:
        valid = labels.valid
    else:
        seed = f"validation {settings.dataset.split_seed}"
        valid = hold_out(feed.catalog, drawn, labels.strata, share, seed, at_least=0)
    if share and len(valid) < 2:
        notice("there are too few labels to hold any out, so the last weights are kept")
        valid = valid[:0]
    train = np.setdiff1d(drawn, valid)
    if len(train) < 2:
        raise UserError(f"{len(train)} labelled images are left to train on. Allow at least 2.")
    return replace(labels, train=train, valid=valid)


def _new_network(settings: FinetuneSettings, origin: Origin | None, labels: Labels) -> nn.Module:
    assert origin
    outputs = len(labels.classes) or 1
    network = Classifier(origin.weights, outputs, settings.from_scratch, settings.seed)
    return network.to(memory_format=torch.channels_last)


def _with_rates(settings: FinetuneSettings, origin: Origin | None) -> FinetuneSettings:
    """Trained weights move at a fifth of the rate of new ones, and their new head faster."""
    is_small = origin is not None and origin.weights.architecture.base_model == SMALL
    is_trained = origin is not None and not settings.from_scratch
    settings = planning.with_rates(settings, (5 if is_small else 1) * (0.2 if is_trained else 1))
    head_boost = 1 if not is_trained else 3 if is_small else 10
    head_rate = resolved(settings.learning_rate) * head_boost
    return settings.updated(head_learning_rate=or_else(settings.head_learning_rate, head_rate))
