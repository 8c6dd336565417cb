"""What suits each kind of backbone: its optimizer, rates, views and length."""

import math

import numpy as np
import torch
from torch import nn

from feature_eval.core.settings import FinetuneSettings, ResolvedFinetune
from simclr.config.fields import if_auto
from simclr.engine import planning
from simclr.models.adapters import USUAL_RANK
from simclr.models.architecture import SMALL
from simclr.models.weights import Weights

_BATCH, _ADAPTER_BATCH = 64, 16
_WHOLE_FROM = 5000  # labels
LIGHT_CROPS = (0.6, 1.0)
_UNCROPPED_UP_TO = 40  # px
_EPOCHS, _FEWEST_STEPS, _MOST_EPOCHS = 10, 300, 200
_STAGES, _SLOWER_BY_STAGE = 6, 0.6
_VALIDATION_SHARE = 0.03  # of the work


def is_small(weights: Weights | None) -> bool:
    return weights is not None and weights.architecture.base_model == SMALL


def with_rank(settings: FinetuneSettings, weights: Weights | None, labels: int) -> FinetuneSettings:
    """Settles `adapter_rank`. A rate or an optimizer that is set is meant for all weights."""
    is_public = weights and weights.kind.has_public_base and not settings.from_scratch
    is_open = settings.learning_rate == settings.head_learning_rate == settings.optimizer == "auto"
    usual = USUAL_RANK if is_public and is_open and labels < _WHOLE_FROM else 0
    return settings.updated(adapter_rank=if_auto(settings.adapter_rank, usual))


def usual_batch(settings: FinetuneSettings) -> int:
    return _ADAPTER_BATCH if settings.adapter_rank else _BATCH


def with_optimizer(settings: FinetuneSettings, weights: Weights | None) -> FinetuneSettings:
    suits_muon = (
        is_small(weights)
        and settings.head_learning_rate == "auto"
        and not if_auto(settings.adapter_rank, 0)
    )
    return planning.with_optimizer(settings, suits_muon)


def usual_rates(settings: FinetuneSettings, weights: Weights | None) -> tuple[float, float]:
    """The backbone's rate, and how much faster the head goes."""
    if weights is None or settings.from_scratch:
        return planning.default_learning_rate(settings, 5 if is_small(weights) else 1), 1
    if settings.adapter_rank:
        return planning.default_learning_rate(settings, 2), 0.1
    if is_small(weights):
        return planning.default_learning_rate(settings, 1), 1
    # BatchNorm absorbs much of a change in the weights, and a transformer has none.
    has_batch_norm = any(key.endswith("running_mean") for key in weights.backbone)
    return planning.default_learning_rate(settings, 0.2 if has_batch_norm else 0.03), 10


def usual_crops(
    settings: FinetuneSettings, weights: Weights | None, side: int
) -> tuple[float, float]:
    """The range of crop areas. An enlarged crop of a tiny image is blurred, so that stays whole."""
    is_whole = is_small(weights) and not settings.from_scratch and side <= _UNCROPPED_UP_TO
    return (1.0, 1.0) if is_whole else LIGHT_CROPS


def usual_epochs(steps_per_epoch: int) -> int:
    return int(np.clip(math.ceil(_FEWEST_STEPS / steps_per_epoch), _EPOCHS, _MOST_EPOCHS))


def fewest_steps_between_validations(settings: ResolvedFinetune, validation_images: int) -> float:
    area = if_auto(settings.augment.view_scale, 1.0) ** 2
    step = 3 * settings.batch_size * area  # forward and backward
    return validation_images / step / _VALIDATION_SHARE


def slow_early_layers(optimizer: torch.optim.Optimizer, backbone: nn.Module) -> None:
    """Lowers the rates towards the input. The first group keeps the full rate, and is logged."""
    weights = list(backbone.parameters())[::-1]
    stage_of = {weight: _STAGES * place // len(weights) for place, weight in enumerate(weights)}
    optimizer.param_groups = [
        group | {"params": members, "lr": group["lr"] * _SLOWER_BY_STAGE**stage}
        for stage in range(_STAGES)
        for group in optimizer.param_groups
        if (members := [each for each in group["params"] if stage_of.get(each, 0) == stage])
    ]
