"""Settles every `auto`, builds the parts of a run, and prints what it chose."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from simclr.augment.custom import CustomViews
from simclr.augment.views import RandomViews, ViewMaker
from simclr.config.fields import if_auto
from simclr.config.schema import USUAL_CROPS, PretrainSettings, ResolvedAugment, ResolvedPretraining
from simclr.data.history import History
from simclr.data.image_set import ImageSet
from simclr.engine import planning
from simclr.engine.batches import Batches, Feed, Sampler
from simclr.engine.distributed import World
from simclr.engine.optimizers import ADAM_BETAS, build_optimizer
from simclr.engine.planning import Workload, because, training_rows
from simclr.engine.recorder import HeldOut
from simclr.engine.resume import Fingerprints
from simclr.engine.run import Training
from simclr.engine.schedule import Schedule
from simclr.engine.step import Step
from simclr.ingest.dispatch import source_name
from simclr.io.console import table, warn
from simclr.io.errors import UserError
from simclr.io.fingerprints import fingerprint
from simclr.method import SimCLR
from simclr.model import ResNetSimCLR
from simclr.models.architecture import SMALL, Architecture
from simclr.models.backbones import size_step
from simclr.models.inspection import count_features
from simclr.models.state_dict import state_of
from simclr.models.weights import InitialWeights, Weights
from simclr.training.custom_parts import CustomParts
from simclr.training.data import CPU_SIDE, Data, open_data
from simclr.training.inputs import DataSource
from simclr.training.network import (
    budget_of,
    build_network,
    crop_scale_for,
    is_tuned_for_adam,
    view_scale_for,
    view_scale_for_patches,
    with_model,
)
from simclr.training.replay_plan import Replaying, plan_replay

_BLUR_FROM = 96
_SMALL_BOOST, _SMALL_ADAM_BOOST = 5, 15  # the small network's rate, over a stock ResNet's
_SMALL_BETAS = (0.7, 0.95)  # a run of some hundred steps needs a short memory
_START_SHARE = 0.4
_HEAD_BOOST = 3  # over the rate of the last blocks
# Without CUDA, `epochs: auto` trains on so many images: a few minutes of the small network.
_CPU_IMAGES, _BF16_IMAGES, _MPS_IMAGES, _MOST_EPOCHS = 70_000, 160_000, 300_000, 200
# With CUDA it takes the paper's 100 epochs, within these steps.
_CUDA_EPOCHS, _MOST_CUDA_EPOCHS, _CUDA_STEPS = 100, 1000, (2_000, 20_000)


@dataclass(frozen=True)
class Plan:
    """A run's settings without any `auto`, and the parts that were built from them."""

    settings: ResolvedPretraining
    data: Data
    network: ResNetSimCLR
    method: SimCLR
    views: RandomViews
    history: History
    first: InitialWeights | None
    replaying: Replaying | None

    def training(self, world: World, fewest_steps_between: float) -> Training[Any]:
        settings, images = self.settings, self.data.images
        images.store.keep_on(world.device)
        order = Sampler(self.data.train, settings.batch_size, settings.seed)
        network, rate = self.network, settings.learning_rate
        parts: list[tuple[nn.Module, float]] = [(network, rate)]
        if settings.model.train_blocks != "all":
            parts = [(network.backbone, rate), (network.head, _HEAD_BOOST * rate)]
        betas = _SMALL_BETAS if is_tuned_for_adam(settings, network) else ADAM_BETAS
        optimizer = build_optimizer(parts, settings, betas)
        made_test, valid = images.names(images.splits.made_test), images.names(self.data.valid)
        fresh = Batches(
            order, partial(images.load, device=world.device), torch.tensor(images.labels)
        )
        schedule, eval_schedule = planning.timing(
            settings, order.steps_per_epoch, fewest_steps_between
        )
        views = self.views  # the monitor's stay eager, since its shapes and devices vary
        if settings.compile and isinstance(views, ViewMaker):
            views = ViewMaker(views.settings, views.strength, views.preprocessing, compiled=True)
        steps: tuple[Feed[Any], Step[Any], Schedule] = (
            self.replaying.parts(fresh, views, schedule, optimizer, settings, world)
            if self.replaying
            else (fresh, Step(self.method, views, optimizer, settings, world), schedule)
        )
        return Training(
            settings,
            *steps,
            eval_schedule,
            self.fingerprints(),
            HeldOut(made_test, valid, images.unreadable(), images.names_of_copies()),
            self._weights,
        )

    @torch.no_grad()
    def mix_in_start(self) -> None:
        """Moves the backbone back towards its start, as in WiSE-FT (Wortsman et al., 2022)."""
        if self.first and (share := self.settings.start_share):
            for key, tensor in self.network.backbone.state_dict().items():
                if tensor.is_floating_point():
                    tensor.lerp_(self.first.changed[key].to(tensor), share)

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
    first: InitialWeights | None,
    source: DataSource,
    own: CustomParts,
    world: World,
) -> Plan:
    """Opens the data, builds the network, and settles each `auto`.

    `start` has the weights to go on from. On a resume, they are not the run's `first`.
    """
    device, given = world.device, planning.with_precision(given, world)
    given = given.updated(optimizer=if_auto(given.optimizer, "adam"))
    manifest = source.manifest()
    start = start and source.sized(start, manifest, device)
    data = open_data(source, manifest, start.preprocessing if start else None, own.augment, device)
    preprocessing = data.images.preprocessing
    shape = preprocessing.input_shape

    network = build_network(given, shape, start, own.model, device)
    architecture = network._architecture
    augment = _settled_augment(given, architecture, shape, device)
    views: RandomViews = ViewMaker(augment, given.dataset.s, preprocessing)
    if own.augment is not None:
        views = CustomViews(own.augment, augment.views, preprocessing)
    for size in {views.size, shape[:2]}:
        count_features(network.backbone, architecture, size)
    method = SimCLR(network, augment.views, given.loss, own.loss).to(device)
    network.to(memory_format=method.memory_format(device))

    given = with_model(given, network).updated(dataset=data.settings, augment=augment)
    given = given.updated(start_share=if_auto(given.start_share, _start_share(given, start)))
    example = torch.zeros(views.count, shape[2], *views.size)
    work = _workload(given, network, example, len(data.train), max(shape[:2]), device)
    settings = planning.settle(ResolvedPretraining, given, work, world)
    own.check_loss(settings.batch_size, network._head_shape.out_dim, world)
    if isinstance(views, CustomViews):
        _check_repeatable(views, data, settings, world)
    history = (start.history if start else History()) | _seen_in(data, method.uses_labels, own)
    replaying = plan_replay(settings, method, network, views, world)
    settings = settings.updated(replay_passes=replaying.passes if replaying else 1)
    return Plan(settings, data, network, method, views, history, first, replaying)


def _start_share(settings: PretrainSettings, start: Weights | None) -> float:
    """A public encoder knows photos, and forgets as it adapts. On tiles it has little to lose."""
    is_adapting = start and start.preprocessing.resize_like and settings.model.train_blocks != "all"
    return _START_SHARE if is_adapting and not settings.augment.vertical_flip_probability else 0.0


def _seen_in(data: Data, uses_labels: bool, own: CustomParts) -> History:
    images = data.images
    labelled = data.train[(images.labels[data.train] >= 0) & uses_labels]
    if uses_labels and own.loss is not None:
        raise UserError("your own loss sees no labels. Drop it, or loss.positives=labels.")
    if uses_labels and not len(labelled):
        raise UserError(
            f"loss.positives=labels needs classes, and {source_name(data.settings)} has none among "
            "its training images. Label some, or drop the setting."
        )
    sketches = images.sketches[labelled] if uses_labels else History().fitted_sketches
    return History(images.contents(labelled), images.contents(data.train), sketches)


def _settled_augment(
    settings: PretrainSettings,
    architecture: Architecture,
    shape: tuple[int, int, int],
    device: torch.device,
) -> ResolvedAugment:
    augment, (height, width, _) = settings.augment, shape
    if augment.quarter_turns and height != width:
        raise UserError(
            f"augment.quarter_turns needs a square input, and dataset.input_shape is {height} x "
            f"{width}. Change one of the two."
        )
    side, scale, crops = max(height, width), 1.0, USUAL_CROPS
    if architecture.base_model == SMALL:
        budget = budget_of(settings, side, architecture.stem, architecture.extra_layers, device)
        scale = view_scale_for(settings, budget, side, architecture.stem)
        crops = crop_scale_for(if_auto(augment.view_scale, scale))
    elif settings.model.train_blocks != "all" and device.type == "cpu" and height == width:
        scale = view_scale_for_patches(side, size_step(architecture))
    blur = 0.5 if min(height, width) >= _BLUR_FROM else 0.0
    return ResolvedAugment.of(augment, scale, blur, crops)


def _workload(
    settings: PretrainSettings,
    network: ResNetSimCLR,
    example: torch.Tensor,
    images: int,
    side: int,
    device: torch.device,
) -> Workload:
    is_small = network._architecture.base_model == SMALL
    boost: float = _SMALL_BOOST if is_small else 1
    if is_tuned_for_adam(settings, network):
        boost = _SMALL_ADAM_BOOST
    if settings.fine_tune_from:
        boost *= 0.2
    batch = 128 if device.type != "cuda" else 512 if side <= CPU_SIDE else 256
    epochs = partial(default_epochs, images, device, settings.precision)
    return Workload(network, example, images, batch, planning.usual_rate(settings, boost), epochs)


def default_epochs(images: int, device: torch.device, precision: str, per_epoch: int) -> float:
    """The length for `epochs: auto`. On a large data set it is part of an epoch."""
    if device.type != "cuda":
        return min(_default_images(device, precision) / images, _MOST_EPOCHS)
    steps = np.clip(_CUDA_EPOCHS * per_epoch, *_CUDA_STEPS)
    return min(float(steps) / per_epoch, _MOST_CUDA_EPOCHS)


def _default_images(device: torch.device, precision: str) -> int:
    on_cpu = _BF16_IMAGES if precision == "bf16" else _CPU_IMAGES
    return on_cpu if device.type == "cpu" else _MPS_IMAGES


def _length_rule(device: torch.device, precision: str) -> str:
    if device.type == "cuda":
        return "{} epochs, or about {:,} to {:,} steps".format(_CUDA_EPOCHS, *_CUDA_STEPS)
    return f"up to about {_default_images(device, precision):,} images; max_minutes sets a time"


def _check_repeatable(
    views: CustomViews, data: Data, settings: ResolvedPretraining, world: World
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


def describe(plan: Plan, given: PretrainSettings, world: World) -> str:
    length = _length_rule(world.device, plan.settings.precision)
    rows = [
        *_data_rows(plan, given),
        ("views", _views(plan, given)),
        ("model", _model(plan, given, world)),
        ("head", str(plan.network._head_shape)),
        *training_rows(plan.settings, given, len(plan.data.train), world, length),
    ]
    return f"Plan\n{table(rows)}"


def _data_rows(plan: Plan, given: PretrainSettings) -> list[tuple[str, str]]:
    data, images = plan.data, plan.data.images
    classes = f"{len(images.classes):,} classes" if images.classes else "no classes"
    place = "streamed" if images.store.pixels is None else "decoded once"
    splits = f"{len(data.train):,} training, {len(data.valid):,} validation"
    if count := len(images.splits.test):
        made = "made from the training images, " * bool(len(images.splits.made_test))
        splits += f", {count:,} test ({made}left out)"
    reason = "for those weights" if plan.settings.fine_tune_from else "from the images and device"
    chosen = because(given.dataset.input_shape, reason)
    return [
        ("data", f"{source_name(data.settings)}: {classes}, {place}"),
        ("splits", splits),
        ("input", f"{images.preprocessing}{_scales(images)}{chosen}"),
    ]


def _scales(images: ImageSet) -> str:
    depths, preprocessing = set(images.store.facts["depth"].tolist()), images.preprocessing
    ranges = {1: ("16-bit", preprocessing.uint16_range), 2: ("float", preprocessing.float_range)}
    return "".join(
        f"; {name} values from {low:g} to {high:g}"
        for depth, (name, (low, high)) in ranges.items()
        if depth in depths
    )


def _views(plan: Plan, given: PretrainSettings) -> str:
    own, (height, width) = plan.settings.own_parts, plan.views.size
    loss = "your own loss" if "loss" in own else f"temperature {plan.settings.loss.temperature}"
    loss += ", with a class's images as positives" * plan.method.uses_labels
    views = f"{plan.views.count} of {height} x {width}"
    if plan.replaying:
        views += f", each trained on about {plan.replaying.passes} times"
    if "augment" in own:
        return f"{views} by your own augment, {loss}"
    return f"{views}, {loss}{because(given.augment.view_scale, 'suits this backbone and length')}"


def _model(plan: Plan, given: PretrainSettings, world: World) -> str:
    settings, weights = plan.settings, list(plan.network.backbone.parameters())
    text = f"{plan.network._architecture}, {sum(w.numel() for w in weights) / 1e6:.1f}M weights"
    if settings.model.train_blocks != "all":
        text += f", {sum(w.numel() for w in weights if w.requires_grad) / 1e6:.1f}M of them trained"
    reason = "a stock ResNet for CUDA" if world.device.type == "cuda" else "sized for this device"
    if settings.fine_tune_from:
        text, reason = f"{text}; from {settings.fine_tune_from}", "as in those weights"
    if settings.start_share:
        text += f", which makes up {settings.start_share:.0%} of the result"
    return text if plan.method.is_custom else text + because(given.model.base_model, reason)
