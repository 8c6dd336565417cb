"""Settles every `auto`, and builds the parts of a run."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from simclr._config.fields import or_else
from simclr._config.schema import PretrainSettings
from simclr._config.settled import USUAL_CROPS, SettledAugment, SettledPretraining
from simclr._console import warn
from simclr._data.history import History
from simclr._data.sources.opening import source_name
from simclr._data.views.own import OwnViews
from simclr._data.views.pipeline import RandomViews, ViewMaker
from simclr._engine import planning
from simclr._engine.batches import Batches, Feed, Order
from simclr._engine.devices import layout_for
from simclr._engine.planning import Workload
from simclr._engine.recorder import LeftOut
from simclr._engine.run import Training
from simclr._engine.step import Step
from simclr._engine.world import World
from simclr._errors import UserError
from simclr._fingerprints import fingerprint
from simclr._method import SimCLR
from simclr._models.architecture import SMALL, Architecture
from simclr._models.backbones import size_step
from simclr._models.network import ResNetSimCLR, count_features
from simclr._models.state import state_of
from simclr._models.weights import Start, Weights
from simclr._optim.factory import build_optimizer
from simclr._optim.schedule import Schedule
from simclr._origin import Source
from simclr._pretraining import sizing
from simclr._pretraining.data import CPU_SIDE, Data, open_data
from simclr._pretraining.network import build_network, with_model
from simclr._pretraining.own import OwnParts
from simclr._pretraining.replaying import Replaying, plan_replay
from simclr._runs.resuming import Fingerprints

_BLUR_FROM = 96
_HEAD_BOOST = 3  # over the rate of the last blocks
# Images that `epochs: auto` trains on with a CPU: about three minutes of the default run.
_CPU_IMAGES = {"bf16": 160_000, "other": 70_000}
_GPU_EPOCHS, _MOST_EPOCHS = 100, 200


@dataclass(frozen=True)
class Plan:
    settings: SettledPretraining
    data: Data
    network: ResNetSimCLR
    method: SimCLR
    views: RandomViews
    history: History
    first: Start | None
    replaying: Replaying | None

    def training(self, world: World, fewest_steps_between: float) -> Training[Any]:
        settings, images = self.settings, self.data.images
        images.store.keep_on(world.device)
        order = Order(self.data.train, settings.batch_size, settings.seed)
        network, rate = self.network, settings.learning_rate
        parts: list[tuple[nn.Module, float]] = [(network, rate)]
        if settings.model.train_blocks != "all":
            parts = [(network.backbone, rate), (network.head, _HEAD_BOOST * rate)]
        optimizer = build_optimizer(parts, settings)
        made_test, valid = images.names(images.splits.made_test), images.names(self.data.valid)
        fresh = Batches(
            order, partial(images.load, device=world.device), torch.tensor(images.labels)
        )
        schedule, cadence = planning.timing(settings, order.steps_per_epoch, fewest_steps_between)
        steps: tuple[Feed[Any], Step[Any], Schedule] = (
            self.replaying.parts(fresh, self.views, schedule, optimizer, settings, world)
            if self.replaying
            else (fresh, Step(self.method, self.views, optimizer, settings, world), schedule)
        )
        return Training(
            settings,
            *steps,
            cadence,
            self.fingerprints(),
            LeftOut(made_test, valid, images.unreadable()),
            self._weights,
        )

    def _weights(self) -> dict[str, Any]:
        network, preprocessing = self.network, self.data.images.preprocessing
        if preprocessing.resize_like:  # evaluation goes back to the library's own resizing
            preprocessing = replace(preprocessing, stored_size=None)
        backbone = state_of(network.backbone)
        return Weights(
            network._architecture,
            preprocessing,
            backbone,
            network._head_shape,
            state_of(network.head),
            history=self.history,
            start=self.first.against(backbone) if self.first else None,
        ).to_content()

    def fingerprints(self) -> Fingerprints:
        data = self.data
        parts = {"training images": data.train, "validation images": data.valid}
        found = {name: (len(rows), data.images.fingerprint(rows)) for name, rows in parts.items()}
        if self.method.uses_labels:
            found["labels"] = len(data.train), fingerprint(data.images.labels[data.train])
        return found


def make_plan(
    given: PretrainSettings,
    start: Weights | None,
    first: Start | None,
    source: Source,
    own: OwnParts,
    world: World,
) -> Plan:
    """`start` has the weights to go on from. On a resume, they are not the run's `first`."""
    device, given = world.device, planning.with_precision(given, world)
    catalog = source.catalog()
    start = start and source.sized(start, catalog, device)
    data = open_data(source, catalog, start.preprocessing if start else None, own.augment, device)
    preprocessing = data.images.preprocessing
    shape = preprocessing.input_shape

    network = build_network(given, shape, start, own.model, device)
    architecture = network._architecture
    augment = _settled_augment(given, architecture, shape, device)
    views: RandomViews = ViewMaker(augment, given.dataset.s, preprocessing)
    if own.augment is not None:
        views = OwnViews(own.augment, augment.views, preprocessing)
    for size in {views.size, shape[:2]}:
        count_features(network.backbone, architecture, size)
    method = SimCLR(network, augment.views, given.loss, own.loss).to(device)
    network.to(memory_format=layout_for(device, method.is_callers))

    given = with_model(given, network).updated(dataset=data.settings, augment=augment)
    given = planning.with_optimizer(given, suits_muon=architecture.base_model == SMALL)
    example = torch.zeros(views.count, shape[2], *views.size)
    work = _workload(given, network, example, len(data.train), max(shape[:2]), device)
    settings = planning.settle(SettledPretraining, given, work, world)
    own.check_loss(settings.batch_size, network._head_shape.out_dim, world)
    if isinstance(views, OwnViews):
        _check_repeatable(views, data, settings, world)
    elif settings.compile:
        views = ViewMaker(augment, given.dataset.s, preprocessing, compiled=True)
    history = (start.history if start else History()) | _seen_in(data, method.uses_labels, own)
    replaying = plan_replay(settings, method, network, views, world)
    settings = settings.updated(replay_passes=replaying.passes if replaying else 1)
    return Plan(settings, data, network, method, views, history, first, replaying)


def _seen_in(data: Data, uses_labels: bool, own: OwnParts) -> History:
    images = data.images
    labelled = data.train[(images.labels[data.train] >= 0) & uses_labels]
    if uses_labels and own.loss is not None:
        raise UserError("your own loss sees no labels. Drop it, or loss.positives=labels.")
    if uses_labels and not len(labelled):
        raise UserError(
            f"loss.positives=labels needs classes, and {source_name(data.settings)} has none among "
            "its training images. Label some, or drop the setting."
        )
    return History(images.contents(labelled), images.contents(data.train))


def _settled_augment(
    settings: PretrainSettings,
    architecture: Architecture,
    shape: tuple[int, int, int],
    device: torch.device,
) -> SettledAugment:
    augment, (height, width, _) = settings.augment, shape
    if augment.quarter_turns and height != width:
        raise UserError(
            f"augment.quarter_turns needs a square input, and dataset.input_shape is {height} x "
            f"{width}. Change one of the two."
        )
    side, scale, crops = max(height, width), 1.0, USUAL_CROPS
    if architecture.base_model == SMALL:
        budget = sizing.budget_of(settings, side, architecture.stem, device)
        scale = sizing.view_scale_for(settings, budget, side, architecture.stem)
        crops = sizing.crop_scale_for(or_else(augment.view_scale, scale))
    elif settings.model.train_blocks != "all" and device.type == "cpu" and height == width:
        scale = sizing.view_scale_for_patches(side, size_step(architecture))
    blur = 0.5 if min(height, width) >= _BLUR_FROM else 0.0
    return SettledAugment.of(augment, scale, blur, crops)


def _workload(
    settings: PretrainSettings,
    network: ResNetSimCLR,
    example: torch.Tensor,
    images: int,
    side: int,
    device: torch.device,
) -> Workload:
    is_small = network._architecture.base_model == SMALL
    boost = (5 if is_small else 1) * (0.2 if settings.fine_tune_from else 1)
    batch, epochs = 512 if side <= CPU_SIDE else 256, _GPU_EPOCHS
    if device.type == "cpu":
        affordable = _CPU_IMAGES.get(settings.precision, _CPU_IMAGES["other"])
        batch, epochs = 128, int(np.clip(round(affordable / images), 1, _MOST_EPOCHS))
    rate = planning.usual_rate(settings, boost)
    return Workload(network, example, images, batch, rate, lambda _: epochs)


def _check_repeatable(
    views: OwnViews, data: Data, settings: SettledPretraining, world: World
) -> None:
    if views.is_repeatable(data.images.pixels(data.train[:4])):
        return
    problem = "augment draws from a generator other than torch's, Python's or NumPy's global one"
    if settings.micro_batch_size * world.size < settings.batch_size:
        raise UserError(
            f"{problem}, and micro-batches must make each view twice. Use one of those, or raise "
            "micro_batch_size to the batch size."
        )
    warn(f"{problem}, so this run cannot be repeated or resumed exactly")
