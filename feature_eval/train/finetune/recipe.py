"""A fine-tune's defaults for each kind of backbone: optimizer, learning rates, crops and length."""

import math

import numpy as np
import torch
from torch import nn

from feature_eval.core.eval_data import EvalData
from feature_eval.core.settings import FinetuneSettings, LightAugmentSettings, ResolvedFinetune
from feature_eval.core.views import unsafe_for_labels
from feature_eval.train.supervised import is_small
from simclr.config.fields import if_auto
from simclr.config.schema import ResolvedAugment
from simclr.data import ImageSet
from simclr.engine import default_learning_rate, resolve_optimizer
from simclr.models import DEFAULT_ADAPTER_RANK, Weights
from simclr.training import Views

BATCH, ADAPTER_BATCH = 64, 16
_MIN_LABELS_FOR_ALL_WEIGHTS = 5000  # with fewer, a public encoder is trained through adapters
_LIGHT_VIEWS = {"flip_probability": 0.5, "crop_scale": (0.6, 1.0)}
_MAX_UNCROPPED_SIDE = 40  # pixels. A crop of a smaller image is blurred when it is enlarged
_EPOCHS, _MIN_STEPS, _MAX_EPOCHS = 10, 300, 200
_STAGES, _LAYER_DECAY = 6, 0.6  # the learning rate falls by this factor from stage to stage
_VALIDATION_FRACTION = 0.03  # the most of a run's computation that validation may take


def with_optimizer(
    settings: FinetuneSettings, weights: Weights | None, labels: int
) -> FinetuneSettings:
    """Resolves `adapter_rank` and `optimizer`. A given optimizer or rate trains all weights."""
    is_public = weights and weights.kind.has_public_base and not settings.from_scratch
    is_auto = settings.learning_rate == settings.head_learning_rate == settings.optimizer == "auto"
    has_few_labels = labels < _MIN_LABELS_FOR_ALL_WEIGHTS
    rank = DEFAULT_ADAPTER_RANK if is_public and is_auto and has_few_labels else 0
    rank = if_auto(settings.adapter_rank, rank)
    suits_muon = is_small(weights) and settings.head_learning_rate == "auto" and not rank
    return resolve_optimizer(settings.updated(adapter_rank=rank), suits_muon)


def default_learning_rates(
    settings: FinetuneSettings, weights: Weights | None
) -> tuple[float, float]:
    """The backbone's learning rate, and the head's as a multiple of it."""
    if weights is None or settings.from_scratch:
        return default_learning_rate(settings, 5 if is_small(weights) else 1), 1
    if settings.adapter_rank:
        return default_learning_rate(settings, 2), 0.1
    if is_small(weights):
        return default_learning_rate(settings, 1), 1
    # BatchNorm absorbs much of a change in the weights, and a transformer has none.
    has_batch_norm = any(key.endswith("running_mean") for key in weights.backbone)
    return default_learning_rate(settings, 0.2 if has_batch_norm else 0.03), 10


def with_views(
    settings: FinetuneSettings, weights: Weights | None, images: ImageSet | None, data: EvalData
) -> FinetuneSettings:
    """Resolves `augmented` and the section `augment`, without what may change a label."""

    def resolve(given: LightAugmentSettings, avoid: list[str]) -> ResolvedAugment:
        chosen = _LIGHT_VIEWS | Views("", avoid).overrides
        values = {key: if_auto(getattr(given, key), value) for key, value in chosen.items()}
        return ResolvedAugment.of(given.updated(**values))

    given = settings.augment
    is_changed = resolve(given, []) != resolve(LightAugmentSettings(), [])
    # Crops and flips may change a regression target.
    augmented = if_auto(settings.augmented, settings.task != "regression" or is_changed)
    side = max(images.preprocessing.input_shape[:2]) if images else 0
    is_tiny = is_small(weights) and not settings.from_scratch and side <= _MAX_UNCROPPED_SIDE
    avoid = ["crop"] if is_tiny else []
    stated = {"mirror": given.flip_probability, "crop": given.crop_scale}
    wanted = [name for name, value in stated.items() if value == "auto" and name not in avoid]
    if images and augmented and wanted:
        avoid += unsafe_for_labels(images, data, wanted)
    return settings.updated(augmented=augmented, augment=dict(resolve(given, avoid)))


def default_epochs(steps_per_epoch: int) -> int:
    return int(np.clip(math.ceil(_MIN_STEPS / steps_per_epoch), _EPOCHS, _MAX_EPOCHS))


def min_steps_between_validations(settings: ResolvedFinetune, validation_images: int) -> float:
    area = if_auto(settings.augment.view_scale, 1.0) ** 2
    step = 3 * settings.batch_size * area  # forward and backward
    return validation_images / step / _VALIDATION_FRACTION


def slow_early_layers(optimizer: torch.optim.Optimizer, backbone: nn.Module) -> None:
    """Applies layer-wise learning rate decay. The first group, which is logged, keeps its rate."""
    weights = list(backbone.parameters())[::-1]
    stage_of = {weight: _STAGES * place // len(weights) for place, weight in enumerate(weights)}
    optimizer.param_groups = [
        group | {"params": members, "lr": group["lr"] * _LAYER_DECAY**stage}
        for stage in range(_STAGES)
        for group in optimizer.param_groups
        if (members := [each for each in group["params"] if stage_of.get(each, 0) == stage])
    ]
