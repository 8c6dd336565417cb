"""Opens the labelled data, builds the network and settles every `auto`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from feature_eval._finetuning import recipe
from feature_eval._finetuning.feeds import Feed, ImageFeed, TensorFeed
from feature_eval._finetuning.method import Loss, Supervised
from feature_eval._finetuning.network import Classifier
from feature_eval._finetuning.probe import Probe
from feature_eval._finetuning.settings import (
    FinetuneSettings,
    LightAugmentSettings,
    SettledFinetune,
)
from feature_eval._shared.fairness import without_fitted
from feature_eval._shared.heads import Head
from feature_eval._shared.labels import Labels
from feature_eval._shared.opening import LARGEST_SIDE
from feature_eval._tasks import TASKS, Units
from simclr._config.fields import or_else
from simclr._config.schema import SettledAugment
from simclr._console import notice, table
from simclr._data.auto_preprocessing import open_for_training
from simclr._data.history import History
from simclr._data.image_set import ImageSet
from simclr._data.sources.dispatch import source_name
from simclr._data.splits import hold_out
from simclr._engine import planning
from simclr._engine.batches import Batches, Order
from simclr._engine.devices import layout_for
from simclr._engine.distributed import World
from simclr._engine.recorder import Claim, LeftOut
from simclr._engine.run import Training
from simclr._engine.step import Step
from simclr._errors import UserError
from simclr._fingerprints import fingerprint
from simclr._inputs import DataSource, EncoderSource
from simclr._models.state_dict import state_of
from simclr._models.weights import Start
from simclr._optim.optimizers import build_optimizer
from simclr._runs.resume import Fingerprints
from simclr._tensor_files import FORMAT

_FROM_PROBE = "from_probe"  # in a checkpoint; those of the first release began with a random head


class CustomParts(NamedTuple):
    """What a Python caller brings."""

    model: nn.Module | None = None
    loss: Loss | None = None
    optimizer: torch.optim.Optimizer | None = None


@dataclass(frozen=True)
class Plan:
    settings: SettledFinetune
    origin: EncoderSource | None
    own: CustomParts
    images: ImageSet | None
    feed: Feed[Any]
    labels: Labels  # with `train` and `valid` as this run uses them
    method: Supervised
    fingerprints: Fingerprints
    probe: Probe | None  # None for a caller's model
    is_from_probe: bool

    @property
    def classifier(self) -> Classifier:
        assert isinstance(self.method.network, Classifier)
        return self.method.network

    def head(self) -> Head:
        labels = self.labels
        seen = labels.digests_of(np.union1d(labels.train, labels.valid))
        return Head.of(labels.task, *self.classifier.plain_head(self.method.units), seen)

    def take_head(self, head: Head | None) -> None:
        assert head
        self.classifier.take_head(head, self.method.units)

    def training(self, world: World) -> Training[Any]:
        settings, feed, labels, order = self.settings, self.feed, self.labels, self._order()
        if self.images:
            self.images.store.keep_on(world.device)
        made_test, valid = (
            [feed.catalog.names[row] for row in rows]
            for rows in (feed.splits.made_test, labels.valid)
        )
        between = recipe.fewest_steps_between_validations(settings, len(valid))
        return Training(
            settings,
            Batches(order, feed.load, labels.task.as_tensor(labels.targets, self.method.units)),
            Step(self.method, feed.views, self._optimizer(), settings, world),
            *planning.timing(settings, order.steps_per_epoch, between),
            self.fingerprints,
            LeftOut(made_test, valid, self.images.unreadable() if self.images else []),
            self._weights,
        )

    def _order(self) -> Order:
        rows, chances = self.labels.train, None
        if self.settings.balanced:
            strata = self.labels.strata[rows]
            chances = 1 / (np.bincount(strata)[strata] * len(np.unique(strata)))
        return Order(rows, self.settings.batch_size, self.settings.seed, chances)

    def _optimizer(self) -> torch.optim.Optimizer:
        settings, network, rate = self.settings, self.method.network, self.settings.learning_rate
        if not isinstance(network, Classifier):
            return self.own.optimizer or build_optimizer([(network, rate)], settings)
        parts = [(network.backbone, rate), (network.head, settings.head_learning_rate)]
        optimizer = build_optimizer(parts, settings)
        if self.origin and self.is_from_probe and not recipe.is_small(self.origin.weights):
            recipe.slow_early_layers(optimizer, network.backbone)
        return optimizer

    def _weights(self) -> dict[str, Any]:
        network, classes = self.method.network, self.labels.task.classes
        if not (self.origin and self.images and isinstance(network, Classifier)):
            return FORMAT | {"state_dict": state_of(network), "classes": classes}
        history = History() if self.settings.from_scratch else self.origin.weights.history
        start = Start(self.origin.name, self.origin.weights.backbone)
        backbone = state_of(network.backbone)
        encoder = replace(
            self.origin.weights,
            backbone=backbone,
            start=None if self.settings.from_scratch else start.against(backbone),
            preprocessing=self.images.preprocessing,
            head_shape=None,
            head={},
            history=history | History(self.labels.digests_of(self.labels.train)),
        )
        return encoder.to_content() | self.head().to_content() | {_FROM_PROBE: self.is_from_probe}

    def describe(self, given: FinetuneSettings, world: World) -> str:
        settings, labels = self.settings, self.labels
        made = " (made from the training images)" * bool(len(self.feed.splits.made_test))
        counts = f"{len(labels.train):,} training, {len(labels.valid):,} validation"
        model = "your own module"
        if self.origin:
            start = "scratch" if settings.from_scratch else self.origin.name
            model = f"{self.origin.weights.architecture}, from {start}"
            head = "its linear probe as the head," if self.is_from_probe else "a new head"
            model += f"; {head} at rate {settings.head_learning_rate:.3g}"
        rows = [
            ("data", f"{source_name(settings.dataset)}: {labels.task}"),
            ("splits", f"{counts}, {len(labels.test):,} test{made}"),
            *([("input", str(self.images.preprocessing))] if self.images else []),
            ("model", model),
            *planning.training_rows(settings, given, len(labels.train), world),
        ]
        if self.own.optimizer:
            rows = [(name, "your own" if name == "optimizer" else text) for name, text in rows]
        return f"Plan\n{table(rows)}"


def _fingerprints(labels: Labels, feed: Feed[Any]) -> Fingerprints:
    parts = {"training": labels.train, "validation": labels.valid, "test": labels.test}
    return {
        f"{name} images": (len(rows), fingerprint(feed.fingerprint(rows), labels.targets[rows]))
        for name, rows in parts.items()
    }


def fingerprint_of(origin: EncoderSource | None) -> Fingerprints:
    if not origin:
        return {}
    return {"tensors in --ckpt": (len(origin.weights.backbone), origin.weights.digest())}


def make_plan(
    claim: Claim[FinetuneSettings],
    origin: EncoderSource | None,
    source: DataSource,
    own: CustomParts,
    world: World,
) -> Plan:
    weights = origin.weights if origin else None
    settings = recipe.with_optimizer(planning.with_precision(claim.settings, world), weights)
    is_from_probe = origin is not None and not settings.from_scratch
    if claim.saved:
        is_from_probe = claim.saved.get(_FROM_PROBE, False)
    images, feed, labels = _open_data(settings, origin, source, world)
    labels.check(needs_test=False)
    labels = _within_budget(labels, feed, settings)
    fingerprints = {**_fingerprints(labels, feed), **fingerprint_of(origin)}
    labels = without_fitted(labels, (origin.weights.history if origin else History()).fitted_on)
    if settings.dataset.valid_size and len(labels.valid) < 2:
        notice("there are too few labels to hold any out, so the last weights are kept")
        labels.valid = labels.valid[:0]
    side = max(images.preprocessing.input_shape[:2]) if images else 0
    settings = _with_views(settings, recipe.usual_crops(settings, weights, side))
    if images:
        settings = settings.updated(dataset=images.settings_used(settings.dataset))
    if isinstance(feed, ImageFeed) and settings.augmented:
        feed.augment_by(SettledAugment(**dict(settings.augment)), settings.dataset.s)
    if origin and not (settings.augmented and settings.augment.flip_probability):
        weights = replace(origin.weights, architecture=origin.weights.architecture.unmirrored())
        origin = replace(origin, weights=weights)
    method = _method(settings, origin, own, labels, world.device)

    rate, head_boost = recipe.usual_rates(settings, weights)
    head_rate = or_else(settings.learning_rate, rate) * head_boost
    settings = settings.updated(head_learning_rate=or_else(settings.head_learning_rate, head_rate))
    (example,) = feed.plain([labels.train[:1]])
    count = len(labels.train)
    work = planning.Workload(
        method.network, example, count, recipe.BATCH, rate, recipe.usual_epochs
    )
    settled = planning.settle(SettledFinetune, settings, work, world)
    probe = Probe(weights, images, labels, settled, world) if weights and images else None
    parts = images, feed, labels, method, fingerprints
    return Plan(settled, origin, own, *parts, probe, is_from_probe)


def _with_views(settings: FinetuneSettings, crops: tuple[float, float]) -> FinetuneSettings:
    settle = partial(
        SettledAugment.of, view_scale=1.0, blur_probability=0.0, crop_scale=recipe.LIGHT_CROPS
    )
    is_changed = settle(settings.augment) != settle(LightAugmentSettings())
    augmented = or_else(settings.augmented, TASKS[settings.task].is_augmented or is_changed)
    augment = settle(settings.augment, crop_scale=crops)
    return settings.updated(augmented=augmented, augment=dict(augment))


def _open_data(
    settings: FinetuneSettings, origin: EncoderSource | None, source: DataSource, world: World
) -> tuple[ImageSet | None, Feed[Any], Labels]:
    if not origin and source.python_data is not None:
        tensors = TensorFeed(source.python_data, settings, world.device)
        return None, tensors, tensors.labels
    kind = TASKS[settings.task]
    catalog = kind.prepared(source.catalog())
    inherited = (
        source.sized(origin.single(), catalog, world.device).preprocessing if origin else None
    )
    images = open_for_training(catalog, settings.dataset, LARGEST_SIDE, inherited, source.past)
    source.show(images)
    labels = Labels.of(images, kind, source, origin)
    return images, ImageFeed(images, world.device), labels


def _within_budget(labels: Labels, feed: Feed[Any], settings: FinetuneSettings) -> Labels:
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
    if len(valid) < 2:
        valid = valid[:0]
    train = np.setdiff1d(drawn, valid)
    if len(train) < 2:
        raise UserError(f"{len(train)} labelled images are left to train on. Allow at least 2.")
    return replace(labels, train=train, valid=valid)


def _method(
    settings: FinetuneSettings,
    origin: EncoderSource | None,
    own: CustomParts,
    labels: Labels,
    device: torch.device,
) -> Supervised:
    task, network = labels.task, own.model
    if network is None:
        assert origin
        network = Classifier(origin.weights, task.width, settings.from_scratch, settings.seed)
        network.to(memory_format=layout_for(device, is_custom=False))
    # The caller's own model or loss sees the targets as they are.
    is_ours = own.model is None and own.loss is None
    units = task.units(labels.targets[labels.train]) if is_ours else Units()
    return Supervised(network, own.model is not None, task, units, own.loss).to(device)
