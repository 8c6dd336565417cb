"""Chooses the network and the size of its views for a run, and gives it its first weights.

A short run learns most from many cheap steps, and a long one can afford a better network.
Speeds are nominal, not measured, so that one command always builds one network."""

import math
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from simclr.config.fields import if_auto
from simclr.config.schema import PretrainSettings
from simclr.io.console import notice
from simclr.io.errors import UserError
from simclr.model import ResNetSimCLR
from simclr.models.architecture import CUSTOM, SMALL, TORCHVISION, Architecture
from simclr.models.backbones import needs_image_size, size_step
from simclr.models.blocks import freeze_all_but
from simclr.models.inspection import device_of
from simclr.models.small_resnet import USUAL_READOUT
from simclr.models.state_dict import load_exactly
from simclr.models.weights import Weights
from simclr.randomness import seeded

_SMALL_STEM_UP_TO, _CLOSE_UPS_UP_TO = 40, 64
_USUAL_SECONDS = 180  # stands in for a length in epochs or steps
_FP32_SPEED, _GPU_SPEEDS = 0.4, {"mps": 2, "cuda": 100}  # beside two cores with bf16
_WIDTH_AT_A_MINUTE, _NARROWEST, _WIDEST = 52, 32, 192
_EXTRA_LAYERS, _EXTRA_FROM_SECONDS, _NARROWEST_DEEP = 2, 600, 64
_WIDTH_STEP = 16  # of a vector register: width 56 is no quicker than 64
_VIEW_SCALES = {120: 0.5, 1200: 0.625, np.inf: 0.75}  # up to each budget
_CLOSER_BY, _CROPS = 0.125, (0.2, 1.0)
_SMALLEST_VIEW, _FEWEST_PATCHES = 16, 4  # along a side


def small_stem_for(settings: PretrainSettings, side: int) -> str:
    """The small network's stem. Close-up views make the full resolution affordable."""
    augment = settings.augment
    is_ours = augment.crop_scale == augment.view_scale == "auto"
    may_close_up = is_ours and "augment" not in settings.own_parts
    limit = _CLOSE_UPS_UP_TO if may_close_up else _SMALL_STEM_UP_TO
    return "small" if side <= limit else "imagenet"


def _nominal_seconds(settings: PretrainSettings, device: torch.device) -> float:
    """The run's compute, in seconds on two cores with bf16."""
    if not settings.max_minutes:
        return _USUAL_SECONDS
    cpu_speed = torch.get_num_threads() / 2 * (1 if settings.precision == "bf16" else _FP32_SPEED)
    return 60 * settings.max_minutes * _GPU_SPEEDS.get(device.type, cpu_speed)


def _cost_beside(usual_side: int, side: int, stem: str) -> float:
    """How many times as much work an image is as one of the usual side, under the small stem."""
    first_map = side if stem == "small" else side / 2
    return max(1, first_map / usual_side) ** 2


def extra_layers_for(settings: PretrainSettings, side: int, stem: str, device: torch.device) -> int:
    """The small network's extra layers. They are tuned for Muon alone."""
    needed = _EXTRA_FROM_SECONDS * _cost_beside(_CLOSE_UPS_UP_TO, side, stem)
    is_long = _nominal_seconds(settings, device) >= needed
    return _EXTRA_LAYERS if is_long and settings.optimizer == "muon" else 0


def budget_of(
    settings: PretrainSettings, side: int, stem: str, extra_layers: int, device: torch.device
) -> float:
    """The nominal seconds that would give as many steps at 32 px, with no extra layer."""
    return _nominal_seconds(settings, device) / _cost_beside(32, side, stem) / (1 + extra_layers)


def width_for(budget: float, extra_layers: int) -> int:
    width = _WIDTH_STEP * round(_WIDTH_AT_A_MINUTE * (budget / 60) ** 0.2 / _WIDTH_STEP)
    return int(np.clip(width, _NARROWEST_DEEP if extra_layers else _NARROWEST, _WIDEST))


def view_scale_for(settings: PretrainSettings, budget: float, side: int, stem: str) -> float:
    """The small network's view scale. A view's side is a multiple of 4, for two poolings."""
    scale = next(scale for limit, scale in _VIEW_SCALES.items() if budget <= limit)
    if stem == "small" and side > _SMALL_STEM_UP_TO and settings.augment.crop_scale == "auto":
        scale -= _CLOSER_BY
    return round(min(1, max(_SMALLEST_VIEW, 4 * math.ceil(side * scale / 4)) / side), 4)


def crop_scale_for(view_scale: float) -> tuple[float, float]:
    """The crop areas that a view shrinks by half at most, to keep the detail of evaluation."""
    least, most = (round(share * min(1, 2 * view_scale) ** 2, 4) for share in _CROPS)
    return least, most


def view_scale_for_patches(side: int, patch: int | None) -> float:
    """A transformer's view scale: half the side adapts as well, at under a third of the cost."""
    if patch is None or patch == 1:
        return 1.0
    return min(1.0, max(_FEWEST_PATCHES, side // (2 * patch)) * patch / side)


_STOCK_SMALL_STEM_UP_TO = 64
_MIDDLE_SCALE, _LAST_SCALE, _HEAD_SCALE = 3, 10, 30  # of the small network's first weights


def build_network(
    settings: PretrainSettings,
    shape: tuple[int, int, int],
    source: Weights | None,
    module: nn.Module | None,
    device: torch.device,
) -> ResNetSimCLR:
    stated = {key: value for key, value in settings.model if value != "auto"}
    blocks = stated.pop("train_blocks")
    options = (_inherited(source) if source else {}) | stated
    if module is None:
        options = _with_backbone(options, settings, shape[:2], device)
    else:
        options |= {"base_model": module, "image_size": shape[:2]}
    options["bands"] = shape[2]
    config, base = options.pop("config", None), options["base_model"]
    if config and source and base == source.architecture.base_model:
        parts = {key: options[key] for key in ("bands", "stem", "norm", "readout")}
        parts["extra_layers"] = options.get("extra_layers", 0)
        options["base_model"] = replace(source.architecture, **parts)
    with seeded(settings.seed):
        network = ResNetSimCLR(**options)
    if not source and is_tuned_for_adam(settings, network):
        _scale_for_adam(network, settings)
    if source:
        _take_weights(network, source)
    if blocks != "all":
        if not source and module is None:
            raise UserError(
                "model.train_blocks would keep the other blocks at random weights. Set "
                "fine_tune_from, or drop it."
            )
        example = torch.zeros(2, shape[2], *shape[:2], device=device_of(network.backbone))
        network._frozen = freeze_all_but(network.backbone, blocks, example)
        if source and source.preprocessing.bands and shape[2] > 3 and module is None:
            notice(
                "the first layer is trained as well as the last blocks, or bands that are new to "
                "it would go unseen. That makes a step slower"
            )
            _first_layer(network).requires_grad_()
    return network


def is_tuned_for_adam(settings: PretrainSettings, network: ResNetSimCLR) -> bool:
    """Whether Adam trains the whole small network, for which it has its own rate and betas."""
    is_small = network._architecture.base_model == SMALL
    return is_small and settings.optimizer == "adam" and settings.model.train_blocks == "all"


@torch.no_grad()
def _scale_for_adam(network: ResNetSimCLR, settings: PretrainSettings) -> None:
    """Gives each layer its own pace, by the scale of its first weights.

    Adam moves all weights by about the same amount, and the norm after a layer undoes its scale.
    So a layer that starts ten times as large learns as if at a tenth of the rate.
    """
    _, *middle, last = (part for part in network.backbone.modules() if isinstance(part, nn.Conv2d))
    for layer in middle:
        layer.weight.mul_(_MIDDLE_SCALE)
    last.weight.mul_(_LAST_SCALE)
    # Only the cosine undoes the scale of the head's last layer.
    is_cosine = settings.loss.use_cosine_similarity and "loss" not in settings.own_parts
    for part in network.head:
        if isinstance(part, nn.Linear) and network._head_shape.norm and is_cosine:
            for weight in part.parameters():
                weight.mul_(_HEAD_SCALE)


def _first_layer(network: ResNetSimCLR) -> nn.Module:
    convolutions = (part for part in network.backbone.modules() if isinstance(part, nn.Conv2d))
    bands = network._architecture.bands
    return nn.ModuleList(islice((part for part in convolutions if part.in_channels == bands), 1))


def _with_backbone(
    options: dict[str, Any], settings: PretrainSettings, size: tuple[int, int], device: torch.device
) -> dict[str, Any]:
    base = options.setdefault("base_model", "resnet18" if device.type == "cuda" else SMALL)
    if base == CUSTOM:
        raise UserError(
            "these weights are of a module of your own, and no file holds code. Give it again, as "
            "simclr.pretrain(model=module)."
        )
    if base == SMALL:
        stem = options.setdefault("stem", small_stem_for(settings, max(size)))
        # A width that is stated or inherited names the whole network, so stored settings repeat.
        if "width" not in options:
            wanted = extra_layers_for(settings, max(size), stem, device)
            extra = options.setdefault("extra_layers", wanted)
            options["width"] = width_for(budget_of(settings, max(size), stem, extra, device), extra)
        readout = options.setdefault("readout", USUAL_READOUT)
        if settings.model.readout == "auto" and not settings.augment.flip_probability:
            options["readout"] = Architecture(SMALL, readout=readout).unmirrored().readout
    elif settings.model.width != "auto":
        raise UserError(f"model.width is for {SMALL}, and the backbone is {base}. Drop one.")
    else:  # nothing is inherited from a small network
        options["readout"] = if_auto(settings.model.readout, "last")
        options["extra_layers"] = if_auto(settings.model.extra_layers, 0)
    is_small = max(size) <= _STOCK_SMALL_STEM_UP_TO and base in TORCHVISION
    options.setdefault("stem", "small" if is_small else "imagenet")
    if needs_image_size(base):
        # Made for whole patches, it refuses a size with a remainder, and does not drop that.
        step = size_step(Architecture(base)) or 1
        options.setdefault("image_size", tuple(max(step, side - side % step) for side in size))
    return options


def with_model(settings: PretrainSettings, network: ResNetSimCLR) -> PretrainSettings:
    architecture, head = network._architecture, network._head_shape
    model = settings.model.updated(
        base_model=architecture.base_model,
        width=architecture.width or "auto",
        extra_layers=architecture.extra_layers if architecture.base_model == SMALL else "auto",
        stem=architecture.stem if architecture.stem in ("imagenet", "small") else "auto",
        norm=architecture.norm,
        readout=architecture.readout if architecture.base_model == SMALL else "auto",
        out_dim=head.out_dim,
        head_layers=head.layers,
        head_width=head.width,
        head_norm=head.norm,
    )
    is_first_trained = any(weight.requires_grad for weight in _first_layer(network).parameters())
    if model.train_blocks == "all" or architecture.bands <= 3 or not is_first_trained:
        return settings.updated(model=model)
    if settings.replay_passes not in ("auto", 1):
        raise UserError(
            "the first layer is trained, so nothing can be replayed. Drop replay_passes."
        )
    return settings.updated(model=model, replay_passes=1)


def _inherited(source: Weights) -> dict[str, Any]:
    options = {key: value for key, value in asdict(source.architecture).items() if value}
    if head := source.head_shape:
        options |= {"out_dim": head.out_dim, "head_layers": head.layers}
        options |= {"head_width": head.width, "head_norm": head.norm}
    return options


def _take_weights(network: ResNetSimCLR, source: Weights) -> None:
    wanted = replace(network._architecture, readout=source.architecture.readout)
    if not wanted.is_custom and wanted != source.architecture:
        raise UserError(
            f"fine_tune_from: {source.origin} is {source.architecture}, but the settings ask for "
            f"{network._architecture}. Make the model settings agree, or leave them at auto."
        )
    load_exactly(network.backbone, source.backbone, f"{source.origin} does not fit its backbone")
    if not source.head_shape:
        notice(f"{source.origin} gives the backbone only, so the projection head starts afresh")
    elif source.head_shape != network._head_shape:
        raise UserError(
            f"fine_tune_from: the head of {source.origin} is {source.head_shape}, but the settings "
            f"ask for {network._head_shape}. Leave model.out_dim and model.head_* at auto, or, for "
            "a new head, start from a safetensors export, which holds the backbone alone."
        )
    else:
        load_exactly(network.head, source.head, f"{source.origin} does not fit its head")
