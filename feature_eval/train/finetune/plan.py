"""Plans a fine-tune: opens the labelled data, builds the network and resolves every `auto`."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from feature_eval.core.classifier import Classifier
from feature_eval.core.eval_data import EvalData
from feature_eval.core.head import Head
from feature_eval.core.inputs import LARGEST_SIDE, labels_for, open_inputs_to_train
from feature_eval.core.settings import FinetuneSettings, LinearSettings, ResolvedFinetune
from feature_eval.core.tasks import TASKS
from feature_eval.core.tasks.task import TargetScale
from feature_eval.probing.protocol import Probe, run_probe
from feature_eval.train.feeds import Feed, ImageFeed, TensorFeed, takes_tensors
from feature_eval.train.finetune import recipe
from feature_eval.train.supervised import BackboneWithHead, Loss, Supervised, is_small
from feature_eval.train.training import Defaults, TrainingSet, build_training
from simclr.config.fields import if_auto
from simclr.config.schema import ResolvedAugment
from simclr.data import History, ImageSet, hold_out, split_units
from simclr.engine import (
    Fingerprints,
    LockedRunDir,
    World,
    build_optimizer,
    memory_format,
    training_rows,
    with_precision,
)
from simclr.features import EncoderFeatures
from simclr.ingest import source_name
from simclr.io.console import notice, print_notes, table
from simclr.io.errors import UserError
from simclr.io.fingerprints import fingerprint
from simclr.io.migrations import began_from_probe, stored_adapter_rank
from simclr.io.run_folder import RunFolder
from simclr.io.tensor_files import FORMAT
from simclr.models import InitialWeights, Weights, state_of
from simclr.training import DataSource, EncoderSource, record_splits

_IMAGES_FOR_MOMENTS = 2048


class Given(NamedTuple):
    """What a fine-tune starts from. Only a Python caller can supply the last three."""

    encoder: EncoderSource | None
    source: DataSource
    model: nn.Module | None
    loss: Loss | None
    optimizer: torch.optim.Optimizer | None


class Plan:
    """Everything that a fine-tune decides before its first step.

    With the caller's own model, `encoder` and `probe` are None. With tensors, so is `images`.
    """

    def __init__(self, run_dir: LockedRunDir[FinetuneSettings], given: Given, world: World) -> None:
        encoder = self.encoder = given.encoder
        self.given, self.world = given, world
        weights = encoder.weights if encoder else None
        settings = with_precision(run_dir.settings, world)
        self.is_from_probe = encoder is not None and not settings.from_scratch
        if run_dir.saved:
            self.is_from_probe = began_from_probe(run_dir.saved)
            settings = settings.updated(adapter_rank=stored_adapter_rank(run_dir.saved))

        # The data.
        self.images, self.feed, data = _open_data(settings, given, world)
        print_notes(data.notes)
        train, valid = self._train_and_validation(data, settings)
        self.data = data.with_validation(train, valid)
        fingerprints = {**self._fingerprints(valid), **fingerprint_of(encoder)}
        if settings.dataset.valid_size and len(self.data.valid) < 2:
            notice("there are too few labels to hold any out, so the last weights are kept")
            train = np.union1d(train, np.intersect1d(valid, data.train))
            self.data = data.with_validation(train, valid[:0])

        # The augmentation. Without flips, the features must not be averaged over mirror images.
        settings = world.on_rank_zero(
            lambda: recipe.with_views(settings, weights, self.images, self.data)
        )
        if self.images:
            settings = settings.updated(dataset=self.images.settings_used(settings.dataset))
        if isinstance(self.feed, ImageFeed) and settings.augmented:
            self.feed.augment_with(ResolvedAugment(**dict(settings.augment)), settings.dataset.s)
        if weights and not (settings.augmented and settings.augment.flip_probability):
            weights = replace(weights, architecture=weights.architecture.unmirrored())

        # The network and its optimizer.
        settings = recipe.with_optimizer(settings, weights, len(train))
        rate, head_factor = recipe.default_learning_rates(settings, weights)
        head_rate = if_auto(settings.learning_rate, rate) * head_factor
        head_rate = if_auto(settings.head_learning_rate, head_rate)
        self._start, self.method = weights, self._build_method(settings, weights)
        batch = recipe.ADAPTER_BATCH if settings.adapter_rank else recipe.BATCH
        targets = data.task.as_tensor(data.targets, self.method.scale)
        probabilities = self._balanced_probabilities() if settings.balanced else None
        training = build_training(
            ResolvedFinetune,
            settings.updated(head_learning_rate=head_rate),
            Defaults(batch, rate, recipe.default_epochs),
            self.method,
            TrainingSet(self.feed, train, targets, fingerprints, probabilities),
            self._snapshot,
            world,
            self._optimizer,
        )
        self.settings = cast(ResolvedFinetune, training.settings)
        interval = recipe.min_steps_between_validations(self.settings, len(self.data.valid))
        self.training = replace(
            training,
            record_data=self._record_splits,
            min_steps_between_evaluations=interval,
            custom_network=given.model is not None,
        )
        self.probe = None
        if weights and self.images:
            frozen = replace(weights, preprocessing=self.images.preprocessing)
            features = EncoderFeatures(frozen, self.images, world, settings.dataset)
            self.probe = StartingProbe(features, self.data, settings)

    def _train_and_validation(
        self, data: EvalData, settings: FinetuneSettings
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows to train and to validate on. Under a label budget, both count towards it."""
        drawn = data.at_most(data.draws(settings)[0].train, settings.max_samples, settings.seed)
        valid = np.union1d(data.valid, data.leaks.valid) if data.leaks else data.valid
        fraction, manifest = settings.dataset.valid_size, self.feed.manifest
        if not (fraction and len(valid)) or settings.has_budget:
            strata = data.task.strata(data.targets)
            seed = f"validation {settings.dataset.split_seed}"
            units = split_units(manifest, self.images.copies.families() if self.images else None)
            valid = hold_out(manifest, units, drawn, strata, fraction, seed, at_least=0)
        if len(valid) < 2:
            valid = valid[:0]
        train = np.setdiff1d(drawn, valid)
        if len(train) < 2:
            raise UserError(f"{len(train)} labelled images are left to train on. Allow at least 2.")
        return train, valid

    def _fingerprints(self, valid: np.ndarray) -> Fingerprints:
        """Digests of the splits as they were before any leaked images were removed."""
        data, digest = self.data, self.feed.fingerprint
        test = np.union1d(data.test, data.leaks.test) if data.leaks else data.test
        return {
            f"{name} images": (len(rows), fingerprint(digest(rows), data.targets[rows]))
            for name, rows in {"training": data.train, "validation": valid, "test": test}.items()
        }

    def _balanced_probabilities(self) -> np.ndarray:
        strata = self.data.task.strata(self.data.targets)[self.data.train]
        return np.asarray(1 / (np.bincount(strata)[strata] * len(np.unique(strata))))

    def _build_method(self, settings: FinetuneSettings, weights: Weights | None) -> Supervised:
        network, loss = self.given.model, self.given.loss
        data, device = self.data, self.world.device
        scale = TargetScale()  # the caller's own model or loss gets unscaled targets
        if network is None:
            assert weights
            rank, scratch = if_auto(settings.adapter_rank, 0), settings.from_scratch
            network = BackboneWithHead(
                weights, data.task.width, settings.seed, from_scratch=scratch, rank=rank
            )
            network.to(memory_format=memory_format(device, custom_network=False))
            if loss is None:
                scale = data.task.target_scale(data.targets[data.train])
        return Supervised(network, data.task, scale, loss).to(device)

    def _optimizer(self, settings: ResolvedFinetune) -> torch.optim.Optimizer:
        network, rate = self.method.network, settings.learning_rate
        if not self.encoder:
            return self.given.optimizer or build_optimizer([(network, rate)], settings)
        trained = network.backbone if network.adapters is None else network.adapters
        parts = [(trained, rate), (network.head, settings.head_learning_rate)]
        optimizer = build_optimizer(parts, settings)
        if self.is_from_probe and not settings.adapter_rank and not is_small(self.encoder.weights):
            recipe.slow_early_layers(optimizer, network.backbone)
        return optimizer

    def _record_splits(self, folder: RunFolder) -> None:
        if self.images:
            record_splits(self.images, self.data.valid, folder, self.settings.dataset)
        else:
            names, test = np.array(self.feed.manifest.names), self.feed.splits.made_test
            folder.record_splits(names[test].tolist(), names[self.data.valid].tolist())

    def _snapshot(self) -> dict[str, Any]:
        network, classes = self.method.network, self.data.task.classes
        if not self.encoder:
            return FORMAT | {"state_dict": state_of(network), "classes": classes}
        content = Classifier(self.encoder_weights(), self.head()).to_content()
        return content | {"from_probe": self.is_from_probe}

    def encoder_weights(self) -> Weights:
        """The backbone in its current state."""
        assert self.encoder and self._start and self.images
        start, is_new = self._start, self.settings.from_scratch
        history = (History() if is_new else start.history) | self.data.history_of(self.data.train)
        weights: Weights = self.method.network.to_weights(start, history)
        if not is_new:
            initial = InitialWeights(self.encoder.name, start.backbone)
            weights = replace(weights, start=initial.against(weights.backbone))
        sources = {} if is_new else start.sources
        return replace(weights, preprocessing=self.images.preprocessing, sources=sources)

    def head(self) -> Head:
        head: Head = self.method.network.to_head(self.data.task, self.method.scale)
        seen = self.data.history_of(np.union1d(self.data.train, self.data.valid))
        return replace(head, history=seen)

    def load_head(self, head: Head | None) -> None:
        assert head
        self.method.network.load_head(head, self.method.scale)

    def describe(self, asked: FinetuneSettings) -> str:
        settings, data = self.settings, self.data
        splits = f"{len(data.train):,} training, {len(data.valid):,} validation, "
        splits += f"{len(data.test):,} test"
        if len(self.feed.splits.made_test):
            splits += " (made from the training images)"
        model = "your own module"
        if self.encoder:
            start = "scratch" if settings.from_scratch else self.encoder.name
            model = f"{self.encoder.weights.architecture}, from {start}"
            if settings.adapter_rank:
                model += f", through adapters of rank {settings.adapter_rank}"
            head = "its linear probe as the head," if self.is_from_probe else "a new head"
            model += f"; {head} at learning rate {settings.head_learning_rate:.3g}"
        rows = [
            ("data", f"{source_name(settings.dataset)}: {data.task}"),
            ("splits", splits),
            *([("input", str(self.images.preprocessing))] if self.images else []),
            ("model", model),
            *training_rows(settings, asked, len(data.train), self.world),
        ]
        if self.given.optimizer:
            rows = [(name, "your own" if name == "optimizer" else text) for name, text in rows]
        return f"Plan\n{table(rows)}"


def fingerprint_of(encoder: EncoderSource | None) -> Fingerprints:
    if not encoder:
        return {}
    return {"tensors in --ckpt": (len(encoder.weights.backbone), encoder.weights.digest())}


def _open_data(
    settings: FinetuneSettings, given: Given, world: World
) -> tuple[ImageSet | None, Feed, EvalData]:
    encoder, source = given.encoder, given.source
    if not encoder and takes_tensors(source.python_data):
        tensors = TensorFeed(source.python_data, settings, world.device)
        return None, tensors, tensors.data
    encoders, labels = [encoder] if encoder else [], labels_for(settings.task, source.settings)
    inputs = open_inputs_to_train(encoders, source, labels, world.device, LARGEST_SIDE, encoder)
    data = EvalData.open(inputs, TASKS[settings.task], purpose="train")
    return inputs.images, ImageFeed(inputs.images, world.device), data


class StartingProbe:
    """Linear probes of the frozen encoder, fitted on first use. Every process must take part."""

    def __init__(
        self, features: EncoderFeatures, data: EvalData, settings: FinetuneSettings
    ) -> None:
        self._features, self._data, self._world = features, data, features.world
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
