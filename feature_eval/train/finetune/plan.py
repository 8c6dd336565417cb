"""A fine-tune's Plan: opens the labelled data, builds the network and settles every `auto`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from feature_eval.core.classifier import Classifier
from feature_eval.core.eval_data import EvalData
from feature_eval.core.head import Head
from feature_eval.core.inputs import LARGEST_SIDE, labels_for, open_inputs_to_train
from feature_eval.core.settings import FinetuneSettings, LightAugmentSettings, ResolvedFinetune
from feature_eval.core.tasks import TASKS
from feature_eval.core.tasks.task import TargetScale
from feature_eval.train.finetune import recipe
from feature_eval.train.finetune.feeds import Feed, ImageFeed, TensorFeed
from feature_eval.train.finetune.starting_probe import StartingProbe
from feature_eval.train.supervised import BackboneWithHead, Loss, Supervised
from simclr.config.fields import if_auto
from simclr.config.schema import ResolvedAugment
from simclr.data.history import History
from simclr.data.image_set import ImageSet
from simclr.data.splits import hold_out, split_units
from simclr.engine import planning
from simclr.engine.batches import Batches, Sampler
from simclr.engine.distributed import World
from simclr.engine.optimizers import build_optimizer
from simclr.engine.resume import Fingerprints, LockedRunDir
from simclr.engine.training import Training, memory_format
from simclr.ingest.dispatch import source_name
from simclr.io.console import notice, print_notes, table
from simclr.io.errors import UserError
from simclr.io.fingerprints import fingerprint
from simclr.io.migrations import began_from_probe, stored_adapter_rank
from simclr.io.run_folder import RunFolder
from simclr.io.tensor_files import FORMAT
from simclr.models.state_dict import state_of
from simclr.models.weights import InitialWeights, Weights
from simclr.training.data import record_splits
from simclr.training.inputs import DataSource, EncoderSource


class CustomParts(NamedTuple):
    """What a Python caller brings."""

    model: nn.Module | None = None
    loss: Loss | None = None
    optimizer: torch.optim.Optimizer | None = None


@dataclass(frozen=True)
class Plan:
    """All that a fine-tune has settled before its first step."""

    settings: ResolvedFinetune
    encoder: EncoderSource | None
    custom: CustomParts
    images: ImageSet | None
    feed: Feed[Any]
    data: EvalData  # with `train` and `valid` as this run uses them
    method: Supervised
    fingerprints: Fingerprints
    probe: StartingProbe | None  # None for a caller's model
    is_from_probe: bool

    @property
    def network(self) -> BackboneWithHead:
        assert isinstance(self.method.network, BackboneWithHead)
        return self.method.network

    def head(self) -> Head:
        seen = self.data.history_of(np.union1d(self.data.train, self.data.valid))
        return replace(self.network.to_head(self.data.task, self.method.scale), history=seen)

    def load_head(self, head: Head | None) -> None:
        assert head
        self.network.load_head(head, self.method.scale)

    def training(self, world: World) -> Training:
        settings, feed, data, order = self.settings, self.feed, self.data, self._order()
        if self.images:
            self.images.store.keep_on(world.device)

        def record(folder: RunFolder) -> None:
            if self.images:
                record_splits(self.images, data.valid, folder)
            else:
                names = np.array(feed.manifest.names)
                folder.record_splits(
                    names[feed.splits.made_test].tolist(), names[data.valid].tolist()
                )

        return Training(
            settings,
            self.method,
            self._optimizer(),
            Batches(order, feed.load, data.task.as_tensor(data.targets, self.method.scale)),
            feed.views,
            self._weights,
            self.fingerprints,
            record,
            recipe.fewest_steps_between_validations(settings, len(data.valid)),
            custom_network=self.custom.model is not None,
        )

    def _order(self) -> Sampler:
        rows, chances = self.data.train, None
        if self.settings.balanced:
            strata = self.data.task.strata(self.data.targets)[rows]
            chances = 1 / (np.bincount(strata)[strata] * len(np.unique(strata)))
        return Sampler(rows, self.settings.batch_size, self.settings.seed, chances)

    def _optimizer(self) -> torch.optim.Optimizer:
        settings, network, rate = self.settings, self.method.network, self.settings.learning_rate
        if not isinstance(network, BackboneWithHead):
            return self.custom.optimizer or build_optimizer([(network, rate)], settings)
        trained = network.backbone if network.adapters is None else network.adapters
        parts = [(trained, rate), (network.head, settings.head_learning_rate)]
        optimizer = build_optimizer(parts, settings)
        is_whole = self.is_from_probe and not settings.adapter_rank
        if self.encoder and is_whole and not recipe.is_small(self.encoder.weights):
            recipe.slow_early_layers(optimizer, network.backbone)
        return optimizer

    def _weights(self) -> dict[str, Any]:
        network, classes = self.method.network, self.data.task.classes
        if not self.encoder:
            return FORMAT | {"state_dict": state_of(network), "classes": classes}
        content = Classifier(self.encoder_weights(), self.head()).to_content()
        return content | {"from_probe": self.is_from_probe}

    def encoder_weights(self) -> Weights:
        """The backbone as it is now."""
        assert self.encoder and self.images
        history = History() if self.settings.from_scratch else self.encoder.weights.history
        start = InitialWeights(self.encoder.name, self.encoder.weights.backbone)
        backbone = self.network.backbone_state()
        return replace(
            self.encoder.weights,
            backbone=backbone,
            kind=self.encoder.weights.kind.after_training(),
            start=None if self.settings.from_scratch else start.against(backbone),
            preprocessing=self.images.preprocessing,
            head_shape=None,
            head={},
            history=history | self.data.history_of(self.data.train),
        )

    def describe(self, given: FinetuneSettings, world: World) -> str:
        settings, data = self.settings, self.data
        made = " (made from the training images)" * bool(len(self.feed.splits.made_test))
        counts = f"{len(data.train):,} training, {len(data.valid):,} validation"
        model = "your own module"
        if self.encoder:
            start = "scratch" if settings.from_scratch else self.encoder.name
            model = f"{self.encoder.weights.architecture}, from {start}"
            model += f", through adapters of rank {settings.adapter_rank}" * bool(
                settings.adapter_rank
            )
            head = "its linear probe as the head," if self.is_from_probe else "a new head"
            model += f"; {head} at rate {settings.head_learning_rate:.3g}"
        rows = [
            ("data", f"{source_name(settings.dataset)}: {data.task}"),
            ("splits", f"{counts}, {len(data.test):,} test{made}"),
            *([("input", str(self.images.preprocessing))] if self.images else []),
            ("model", model),
            *planning.training_rows(settings, given, len(data.train), world),
        ]
        if self.custom.optimizer:
            rows = [(name, "your own" if name == "optimizer" else text) for name, text in rows]
        return f"Plan\n{table(rows)}"


def _fingerprints(data: EvalData, valid: np.ndarray, feed: Feed[Any]) -> Fingerprints:
    """Digests of the splits as they were before any leaks were left out."""
    test = np.union1d(data.test, data.leaks.test) if data.leaks else data.test
    return {
        f"{name} images": (len(rows), fingerprint(feed.fingerprint(rows), data.targets[rows]))
        for name, rows in {"training": data.train, "validation": valid, "test": test}.items()
    }


def fingerprint_of(encoder: EncoderSource | None) -> Fingerprints:
    if not encoder:
        return {}
    return {"tensors in --ckpt": (len(encoder.weights.backbone), encoder.weights.digest())}


def make_plan(
    run_dir: LockedRunDir[FinetuneSettings],
    encoder: EncoderSource | None,
    source: DataSource,
    custom: CustomParts,
    world: World,
) -> Plan:
    weights = encoder.weights if encoder else None
    settings = planning.with_precision(run_dir.settings, world)
    is_from_probe = encoder is not None and not settings.from_scratch
    if run_dir.saved:
        is_from_probe = began_from_probe(run_dir.saved)
        settings = settings.updated(adapter_rank=stored_adapter_rank(run_dir.saved))
    images, feed, data = _open_data(settings, encoder, source, world)
    train, valid = _train_and_validation(data, feed, images, settings)
    settings = recipe.with_optimizer(recipe.with_rank(settings, weights, len(train)), weights)
    data = data.with_validation(train, valid)
    fingerprints = {**_fingerprints(data, valid, feed), **fingerprint_of(encoder)}
    if settings.dataset.valid_size and len(data.valid) < 2:
        notice("there are too few labels to hold any out, so the last weights are kept")
        data = data.with_validation(train, valid[:0])
    side = max(images.preprocessing.input_shape[:2]) if images else 0
    settings = _with_views(settings, recipe.usual_crops(settings, weights, side))
    if images:
        settings = settings.updated(dataset=images.settings_used(settings.dataset))
    if isinstance(feed, ImageFeed) and settings.augmented:
        feed.augment_by(ResolvedAugment(**dict(settings.augment)), settings.dataset.s)
    if encoder and not (settings.augmented and settings.augment.flip_probability):
        weights = replace(encoder.weights, architecture=encoder.weights.architecture.unmirrored())
        encoder = replace(encoder, weights=weights)
    method = _method(settings, encoder, custom, data, world.device)

    rate, head_boost = recipe.usual_rates(settings, weights)
    head_rate = if_auto(settings.learning_rate, rate) * head_boost
    settings = settings.updated(head_learning_rate=if_auto(settings.head_learning_rate, head_rate))
    (example,) = feed.plain([data.train[:1]])
    count = len(data.train)
    work = planning.Workload(
        method.network, example, count, recipe.usual_batch(settings), rate, recipe.usual_epochs
    )
    settled = planning.resolve(ResolvedFinetune, settings, work, world)
    probe = StartingProbe(weights, images, data, settled, world) if weights and images else None
    parts = images, feed, data, method, fingerprints
    return Plan(settled, encoder, custom, *parts, probe, is_from_probe)


def _with_views(settings: FinetuneSettings, crops: tuple[float, float]) -> FinetuneSettings:
    settle = partial(ResolvedAugment.of, crop_scale=recipe.LIGHT_CROPS)
    is_changed = settle(settings.augment) != settle(LightAugmentSettings())
    # Crops and flips may change a number.
    augmented = if_auto(settings.augmented, settings.task != "regression" or is_changed)
    augment = settle(settings.augment, crop_scale=crops)
    return settings.updated(augmented=augmented, augment=dict(augment))


def _open_data(
    settings: FinetuneSettings, encoder: EncoderSource | None, source: DataSource, world: World
) -> tuple[ImageSet | None, Feed[Any], EvalData]:
    if not encoder and source.python_data is not None:
        tensors = TensorFeed(source.python_data, settings, world.device)
        return None, tensors, tensors.data
    encoders, labels = [encoder] if encoder else [], labels_for(settings.task, source.settings)
    inputs = open_inputs_to_train(encoders, source, labels, world.device, LARGEST_SIDE, encoder)
    data = EvalData.open(inputs, TASKS[settings.task], purpose="train")
    print_notes(data.notes)
    return inputs.images, ImageFeed(inputs.images, world.device), data


def _train_and_validation(
    data: EvalData, feed: Feed[Any], images: ImageSet | None, settings: FinetuneSettings
) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train and to validate on. With part of the labels, both come out of that part."""
    drawn = data.at_most(data.draws(settings)[0].train, settings.max_samples, settings.seed)
    valid = np.union1d(data.valid, data.leaks.valid) if data.leaks else data.valid
    share = settings.dataset.valid_size
    if not (share and len(valid)) or settings.has_budget:
        strata, seed = data.task.strata(data.targets), f"validation {settings.dataset.split_seed}"
        units = split_units(feed.manifest, images.copies.families() if images else None)
        valid = hold_out(feed.manifest, units, drawn, strata, share, seed, at_least=0)
    if len(valid) < 2:
        valid = valid[:0]
    train = np.setdiff1d(drawn, valid)
    if len(train) < 2:
        raise UserError(f"{len(train)} labelled images are left to train on. Allow at least 2.")
    return train, valid


def _method(
    settings: FinetuneSettings,
    encoder: EncoderSource | None,
    custom: CustomParts,
    data: EvalData,
    device: torch.device,
) -> Supervised:
    task, network = data.task, custom.model
    if network is None:
        assert encoder
        network = BackboneWithHead(
            encoder.weights,
            task.width,
            settings.from_scratch,
            if_auto(settings.adapter_rank, 0),
            settings.seed,
        )
    # The caller's own model or loss sees the targets as they are.
    is_ours = custom.model is None and custom.loss is None
    scale = task.target_scale(data.targets[data.train]) if is_ours else TargetScale()
    method = Supervised(network, task, scale, custom.loss).to(device)
    if custom.model is None:
        network.to(memory_format=memory_format(device, custom_network=False))
    return method
