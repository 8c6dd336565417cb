"""The plan of a pretraining run: opens the data, builds the method, and resolves every `auto`."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from simclr.augment.custom import CustomViews
from simclr.augment.views import PairedViews, RandomViews
from simclr.config.fields import if_auto
from simclr.config.layers import flatten
from simclr.config.schema import DEFAULT_PUBLIC, PretrainSettings, ResolvedPretraining
from simclr.data.auto_preprocessing import typical_image
from simclr.data.history import History
from simclr.engine import planning
from simclr.engine.batches import Batches, Sampler
from simclr.engine.distributed import World
from simclr.engine.method import Method
from simclr.engine.optimizers import ADAM_BETAS, build_optimizer
from simclr.engine.resume import Fingerprints, LockedRunDir
from simclr.engine.training import Training, memory_format
from simclr.ingest.dispatch import source_name
from simclr.io.clock import now
from simclr.io.console import warn
from simclr.io.errors import UserError
from simclr.io.run_folder import RunFolder
from simclr.model import ResNetSimCLR
from simclr.models.architecture import SMALL, TIMM_PREFIX, is_hub_name, names_weights
from simclr.models.inspection import count_features, state_of
from simclr.models.weights import UNLISTED_LABELS, InitialWeights, Kind, Weights
from simclr.preprocessing import Pixels
from simclr.randomness import VIEWS
from simclr.training import auto
from simclr.training.custom_parts import CustomParts
from simclr.training.data import PretrainingData, choose_data_source, open_data
from simclr.training.guidance import Guidance, Host, choose_guidance, with_defaults
from simclr.training.inputs import EncoderSource
from simclr.training.network import build_network, with_model_settings
from simclr.training.teacher import TeacherTargets, read_teacher

_STOCK_WEIGHTS = "timm:resnet18.a1_in1k"
_HEAD_LR_FACTOR = 3  # with `model.train_blocks`, the head's learning rate relative to the blocks'


@dataclass(frozen=True)
class Plan:
    """A run's settings without any `auto`, and the parts that were built from them."""

    settings: ResolvedPretraining
    given: PretrainSettings  # before any `auto` was resolved
    guidance: Guidance
    network: ResNetSimCLR
    method: Method
    views: Sequence[RandomViews]
    uses_labels: bool
    lineage: dict[str, Any]  # the saved encoder's `history`, `kind` and `sources`
    initial: InitialWeights | None  # None for a run from scratch
    marks: dict[str, Any]  # what the saved settings must say of the weights that it learnt from

    @property
    def data(self) -> PretrainingData:
        return self.guidance.data

    def training(self, world: World, min_steps_between_evaluations: float) -> Training:
        """Adds the optimizer and the batches."""
        settings, images, lr = self.settings, self.data.images, self.settings.learning_rate
        images.store.keep_on(world.device)
        parts: list[tuple[nn.Module, float]] = [(self.method, lr)]
        if settings.model.train_blocks != "all":
            parts = [(self.network.backbone, lr), (self.method, _HEAD_LR_FACTOR * lr)]
        betas = auto.SMALL_ADAM_BETAS if auto.is_small_under_adam(settings) else ADAM_BETAS
        quotas, teacher = self.guidance.quotas, self.guidance.teacher
        sampler = Sampler(self.data.train, settings.batch_size, settings.seed, quotas=quotas)
        load = partial(images.load, device=world.device)
        # The monitor's views are not compiled, since their shapes and devices vary.
        views = [
            each.compiled() if settings.compile and isinstance(each, PairedViews) else each
            for each in self.views
        ]
        return Training(
            settings,
            self.method,
            build_optimizer(parts, settings, betas),
            Batches(sampler, load, self.labels(slice(None))),
            partial(_views_and_places if settings.loss.dense_weight else make_views, views),
            self._weights,
            self.fingerprints(),
            self._record_data,
            min_steps_between_evaluations,
            custom_network="model" in settings.own_parts,
            custom_method="method" in settings.own_parts,
            marks=self.marks,
            seconds_spent=teacher.seconds if teacher else 0,
        )

    def labels(self, rows: np.ndarray | slice) -> Tensor:
        """The classes of these rows, or -1 for each if the method does not declare their use."""
        labels = torch.tensor(self.data.images.labels[rows])
        return labels if self.uses_labels else labels.fill_(-1)

    @torch.no_grad()
    def mix_in_initial_weights(self) -> None:
        """Moves the backbone back towards its start, as in WiSE-FT (Wortsman et al., 2022)."""
        if self.initial and (share := self.settings.start_share):
            for key, tensor in self.network.backbone.state_dict().items():
                if tensor.is_floating_point():
                    tensor.lerp_(self.initial.changed[key].to(tensor), share)

    def fingerprints(self) -> Fingerprints:
        return self.data.fingerprints(self.uses_labels)

    def _record_data(self, folder: RunFolder) -> None:
        self.data.record(folder)
        if self.guidance.teacher:
            self.guidance.teacher.save(folder.path)

    def _weights(self) -> dict[str, Any]:
        network, preprocessing = self.network, self.data.images.preprocessing
        if preprocessing.resize_like:  # evaluation goes back to the library's own resizing
            preprocessing = replace(preprocessing, stored_size=None)
        backbone = state_of(network.backbone)
        return Weights(
            network.architecture,
            preprocessing,
            backbone,
            network.head_shape,
            state_of(network.head),
            **self.lineage,
            start=self.initial.against(backbone) if self.initial else None,
        ).to_content()


def make_views(
    transforms: Sequence[RandomViews], pixels: Pixels, key: tuple[int, ...], position: int
) -> list[Tensor]:
    """A method's inputs: views [N, V, C, H, W] from each transform, drawn independently."""
    keys = [key, *((*key, number) for number in range(1, len(transforms)))]
    return [
        each.make(pixels, its_key, position).unflatten(0, (-1, each.count))
        for each, its_key in zip(transforms, keys, strict=True)
    ]


def _views_and_places(
    transforms: Sequence[Any], pixels: Pixels, key: tuple[int, ...], position: int
) -> list[Tensor]:
    places = transforms[0].places(pixels, key, position)
    return [*make_views(transforms, pixels, key, position), places]


def make_plan(
    run_dir: LockedRunDir[PretrainSettings],
    python_data: Any,
    custom: CustomParts,
    world: World,
    host: Host | None = None,
) -> Plan:
    """Plans a new run, or one that resumes."""
    custom.check(run_dir.settings)
    if not run_dir.saved:
        run_dir = replace(run_dir, settings=_with_named_weights(run_dir.settings))
    origin, weights, initial = _open_weights(run_dir, custom)

    # `given` keeps its `auto` values, `settings` loses them one by one, and `resolved` has none.
    given, device = run_dir.settings, world.device
    if origin:
        given = auto.with_inherited_settings(given, run_dir.request.named, origin)
    settings = planning.with_precision(given, world)
    settings = settings.updated(optimizer=if_auto(settings.optimizer, "adam"))
    teacher, began = None, now()
    if settings.teacher and not run_dir.saved:
        teacher = host.teacher if host else read_teacher(settings.teacher, settings.dataset)
    reading_seconds = now() - began

    # The data.
    source = choose_data_source(
        settings.dataset, run_dir, origin, python_data, host.test if host else None
    )
    if teacher and not source.recorded_splits.recorded_test:  # test on images that it has not seen
        history = teacher.history | (source.recorded_splits.history or History())
        source = replace(source, recorded_splits=source.recorded_splits._replace(history=history))
    manifest = source.manifest()
    stated = _stated_keys(run_dir, origin)
    if settings.loss.dense_weight and not run_dir.saved:
        typical = typical_image(manifest, settings.dataset.band_axis)
        defaults = auto.dense_defaults(settings, weights, typical.size, device)
        settings = with_defaults(settings.updated(dataset=source.settings), stated, defaults)
        source, stated = replace(source, settings=settings.dataset), stated | defaults.keys()
    weights = weights and source.sized(weights, manifest, device)
    inherited = weights.preprocessing if weights else None
    data = open_data(
        source, manifest, inherited, custom.augment, device, bool(settings.loss.label_weight)
    )

    # The teacher's targets and the labels, and the student and the views that suit them.
    data = host.restricted(data) if host else data
    guidance = replace(Guidance.of_labels(settings, data), host=host)
    if run_dir.saved and settings.teacher:
        run_dir.check_inputs(data.fingerprints(with_labels=False))
        guidance = replace(guidance, teacher=TeacherTargets.load(run_dir.folder.path))
    elif settings.is_guided and not run_dir.saved:
        settings, guidance, student = choose_guidance(
            settings, stated, guidance, teacher, source, world, now() - reading_seconds
        )
        if student:
            weights, initial = student, InitialWeights(student.origin, student.backbone)
    data = guidance.data
    preprocessing = data.images.preprocessing
    shape = preprocessing.input_shape

    # The network and its views.
    network = build_network(settings, shape, weights, custom, device)
    augment = auto.resolve_augment(settings, network.architecture, shape, device)
    views: RandomViews = PairedViews.from_settings(augment, settings.dataset.s, preprocessing)
    if custom.augment is not None:
        views = CustomViews(custom.augment, augment.views, preprocessing)
    for size in {views.size, shape[:2]}:  # refuses a size that the backbone cannot take
        count_features(network.backbone, network.architecture, size)
    network.to(device).to(memory_format=memory_format(device, custom.model is not None))

    # The batch size, the learning rate and the length.
    settings = with_model_settings(settings, network).updated(
        dataset=data.settings, augment=augment, start_share=auto.start_share(settings, weights)
    )
    example = torch.zeros(views.count, shape[2], *views.size)
    workload = auto.workload(settings, network, example, len(data.train), max(shape[:2]), device)
    resolved = planning.resolve(ResolvedPretraining, settings, workload, world)

    # The method.
    method = custom.build_method(network, resolved, guidance).to(device)
    if custom.method is not None:
        resolved = resolved.updated(method_name=type(method).__name__)
    transforms = list(method.view_transforms(views))
    uses_labels = method.uses_labels or resolved.loss.positives == "labels"
    uses_labels |= bool(len(guidance.labelled))
    parents = [each for each in (weights, teacher) if each]
    lineage = {
        "history": reduce(or_, (x.history for x in parents), _history_of(data, uses_labels)),
        "kind": weights.kind.after_training() if weights else Kind.TRAINED,
        "sources": reduce(or_, (each.sources for each in parents), dict[str, str]()),
    }
    is_unlisted = any(UNLISTED_LABELS in y.settings for x in parents for y in (x, *x.members()))
    marks = {UNLISTED_LABELS: True} if is_unlisted else {}
    if run_dir.saved:  # a checkpoint's settings do not show which values were `auto`
        given = run_dir.request.settings
    plan = Plan(
        resolved, given, guidance, network, method, transforms, uses_labels, lineage, initial, marks
    )
    _check_custom_parts(plan, custom, world)
    return plan


def _stated_keys(run_dir: LockedRunDir[PretrainSettings], origin: EncoderSource | None) -> set[str]:
    """The keys whose values come from the user, or from the run in `fine_tune_from`."""
    values = flatten(run_dir.settings)
    named = {key for key in run_dir.request.named if values.get(key) != "auto"}
    return named.union(origin.weights.settings if origin else ())


def _with_named_weights(settings: PretrainSettings) -> PretrainSettings:
    """Resolves `auto` in `teacher` and `fine_tune_from`, which `model.base_model` may name."""
    name, is_own = settings.model.base_model, "model" in settings.own_parts
    if settings.teacher == "auto":
        has_public_start = settings.fine_tune_from == "auto" and not is_own
        settings = settings.updated(teacher=DEFAULT_PUBLIC if has_public_start else None)
    if settings.fine_tune_from == "auto" and not is_own:
        if name in ("auto", auto.STOCK_BACKBONE):
            name = _STOCK_WEIGHTS
        if name == SMALL:
            raise UserError(f"{SMALL} has no published weights. Set fine_tune_from=null.")
    elif settings.fine_tune_from == "auto":  # a caller's module brings its own weights
        return settings.updated(fine_tune_from=None)
    elif settings.fine_tune_from or is_own or not names_weights(name):
        return settings
    ckpt = name if is_hub_name(name) or Path(name).exists() else TIMM_PREFIX + name
    return settings.updated(fine_tune_from=ckpt, model=settings.model.updated(base_model="auto"))


def _open_weights(
    run_dir: LockedRunDir[PretrainSettings], custom: CustomParts
) -> tuple[EncoderSource | None, Weights | None, InitialWeights | None]:
    """Gives the encoder in `fine_tune_from`, the weights to load, and those from before step 1.

    The last two differ only on a resume. A run from scratch has none of the three.
    """
    settings = run_dir.settings
    if run_dir.saved:
        weights = Weights.from_content(run_dir.saved, str(run_dir.folder.path))
        initial = weights.start and InitialWeights(weights.start.name, weights.at_start().backbone)
        return None, weights, initial
    if settings.fine_tune_from:
        try:
            origin = EncoderSource.open(settings.fine_tune_from, settings.dataset)
        except UserError as error:
            raise UserError(f"fine_tune_from: {error}") from error
        return origin, origin.single(), InitialWeights(origin.name, origin.single().backbone)
    if custom.model is not None:  # it may come with trained weights
        name = type(custom.model).__name__
        return None, None, InitialWeights(name, copy.deepcopy(state_of(custom.model)))
    return None, None, None


def _history_of(data: PretrainingData, uses_labels: bool) -> History:
    """The images that this run will see, and those whose labels it will see."""
    images = data.images
    if not uses_labels:
        return History(pretrained_on=images.contents(data.train))
    if not len(labelled := data.train[images.labels[data.train] >= 0]):
        raise UserError(
            f"loss.positives=labels, or a method that uses labels, needs classes, and "
            f"{source_name(data.settings)} has none among its training images. Label some, or set "
            "loss.positives=views."
        )
    return History(
        images.contents(labelled), images.contents(data.train), images.sketches[labelled]
    )


def _check_custom_parts(plan: Plan, custom: CustomParts, world: World) -> None:
    settings = plan.settings
    if plan.uses_labels and custom.loss is not None:
        raise UserError("your own loss sees no labels. Drop it, or set loss.positives=views.")

    def views_of(count: int) -> list[Tensor]:
        pixels = plan.data.images.pixels(plan.data.train[:count], world.device)
        return make_views(plan.views, pixels, (settings.seed, VIEWS), 0)

    if custom.method is not None or custom.loss is not None:
        custom.check_method(
            plan.method, views_of(settings.micro_batch_size), settings.batch_size, world
        )
    if custom.augment is None or all(map(torch.equal, views_of(4), views_of(4))):
        return
    problem = "augment draws from a generator other than torch's, Python's or NumPy's global one"
    if settings.micro_batch_size < math.ceil(settings.batch_size / world.size):
        raise UserError(
            f"{problem}, and micro-batches must make each view twice. Use one of those, or raise "
            "micro_batch_size to the batch size."
        )
    warn(f"{problem}, so this run cannot be repeated or resumed exactly")
