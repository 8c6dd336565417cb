"""Plans a fine-tune: opens the labelled data, builds the network and resolves every `auto`."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import nn

from feature_eval.core.classifier import Classifier
from feature_eval.core.eval_data import EvalData
from feature_eval.core.head import Head
from feature_eval.core.inputs import LARGEST_SIDE, labels_for, open_inputs_to_train
from feature_eval.core.settings import FinetuneSettings, ResolvedFinetune
from feature_eval.core.tasks import TASKS
from feature_eval.core.tasks.task import TargetScale
from feature_eval.train.feeds import Feed, ImageFeed, TensorFeed
from feature_eval.train.finetune import recipe
from feature_eval.train.finetune.starting_probe import StartingProbe
from feature_eval.train.supervised import BackboneWithHead, Loss, Supervised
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
from simclr.ingest import source_name
from simclr.io.console import notice, print_notes, table
from simclr.io.errors import UserError
from simclr.io.fingerprints import fingerprint
from simclr.io.migrations import began_from_probe, stored_adapter_rank
from simclr.io.run_folder import RunFolder
from simclr.io.tensor_files import FORMAT
from simclr.models import InitialWeights, Weights, state_of
from simclr.training import DataSource, EncoderSource, record_splits


class CustomParts(NamedTuple):
    """The parts that a Python caller may supply."""

    model: nn.Module | None = None
    loss: Loss | None = None
    optimizer: torch.optim.Optimizer | None = None


class Plan:
    """Everything that a fine-tune decides before its first step.

    With the caller's own model, `encoder` and `probe` are None. With tensors, so is `images`.
    """

    def __init__(
        self,
        run_dir: LockedRunDir[FinetuneSettings],
        encoder: EncoderSource | None,
        source: DataSource,
        custom: CustomParts,
        world: World,
    ) -> None:
        self.encoder, self.custom, self._world = encoder, custom, world
        weights = encoder.weights if encoder else None
        settings = with_precision(run_dir.settings, world)
        self.is_from_probe = encoder is not None and not settings.from_scratch
        if run_dir.saved:
            self.is_from_probe = began_from_probe(run_dir.saved)
            settings = settings.updated(adapter_rank=stored_adapter_rank(run_dir.saved))

        # The data.
        self.images, self.feed, data = _open_data(settings, encoder, source, world)
        print_notes(data.notes)
        train, valid = self._train_and_validation(data, settings)
        self.data = data.with_validation(train, valid)
        fingerprints = {**self._fingerprints(valid), **fingerprint_of(encoder)}
        if settings.dataset.valid_size and len(self.data.valid) < 2:
            notice("there are too few labels to hold any out, so the last weights are kept")
            self.data = data.with_validation(train, valid[:0])

        # The augmentation. Without flips, the features must not be averaged over mirror images.
        side = max(self.images.preprocessing.input_shape[:2]) if self.images else 0
        settings = recipe.with_views(settings, weights, side)
        if self.images:
            settings = settings.updated(dataset=self.images.settings_used(settings.dataset))
        if isinstance(self.feed, ImageFeed) and settings.augmented:
            self.feed.augment_with(ResolvedAugment(**dict(settings.augment)), settings.dataset.s)
        if weights and not (settings.augmented and settings.augment.flip_probability):
            weights = replace(weights, architecture=weights.architecture.unmirrored())

        # The network and its optimizer.
        settings = recipe.with_optimizer(recipe.with_rank(settings, weights, len(train)), weights)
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
            custom_network=custom.model is not None,
        )
        self.probe = None
        if weights and self.images:
            self.probe = StartingProbe(weights, self.images, self.data, self.settings, world)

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
        (network, loss, _), data, device = self.custom, self.data, self._world.device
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
            return self.custom.optimizer or build_optimizer([(network, rate)], settings)
        trained = network.backbone if network.adapters is None else network.adapters
        parts = [(trained, rate), (network.head, settings.head_learning_rate)]
        optimizer = build_optimizer(parts, settings)
        is_small = recipe.is_small(self.encoder.weights)
        if self.is_from_probe and not settings.adapter_rank and not is_small:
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
        return replace(weights, preprocessing=self.images.preprocessing)

    def head(self) -> Head:
        head: Head = self.method.network.to_head(self.data.task, self.method.scale)
        seen = self.data.history_of(np.union1d(self.data.train, self.data.valid))
        return replace(head, history=seen)

    def load_head(self, head: Head | None) -> None:
        assert head
        self.method.network.load_head(head, self.method.scale)

    def describe(self, given: FinetuneSettings) -> str:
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
            *training_rows(settings, given, len(data.train), self._world),
        ]
        if self.custom.optimizer:
            rows = [(name, "your own" if name == "optimizer" else text) for name, text in rows]
        return f"Plan\n{table(rows)}"


def fingerprint_of(encoder: EncoderSource | None) -> Fingerprints:
    if not encoder:
        return {}
    return {"tensors in --ckpt": (len(encoder.weights.backbone), encoder.weights.digest())}


def _open_data(
    settings: FinetuneSettings, encoder: EncoderSource | None, source: DataSource, world: World
) -> tuple[ImageSet | None, Feed, EvalData]:
    if not encoder and source.python_data is not None:
        tensors = TensorFeed(source.python_data, settings, world.device)
        return None, tensors, tensors.data
    encoders, labels = [encoder] if encoder else [], labels_for(settings.task, source.settings)
    inputs = open_inputs_to_train(encoders, source, labels, world.device, LARGEST_SIDE, encoder)
    data = EvalData.open(inputs, TASKS[settings.task], purpose="train")
    return inputs.images, ImageFeed(inputs.images, world.device), data
