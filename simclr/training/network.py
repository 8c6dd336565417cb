"""Builds the network of a pretraining run, and gives it its initial weights."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from simclr.config.fields import if_auto
from simclr.config.schema import PretrainSettings
from simclr.io.console import notice
from simclr.io.errors import UserError
from simclr.model import ResNetSimCLR
from simclr.models.architecture import (
    CUSTOM,
    DEPTHS,
    SMALL,
    TORCHVISION,
    UNMIRRORED,
    Architecture,
    names_weights,
)
from simclr.models.backbones import needs_image_size, size_step
from simclr.models.blocks import freeze_all_but
from simclr.models.inspection import device_of, load_exactly
from simclr.models.small_resnet import DEFAULT_READOUT
from simclr.models.weights import Weights
from simclr.randomness import seeded
from simclr.training import auto
from simclr.training.custom_parts import CustomParts

_SMALL_STEM_MAX_SIDE = 64  # for a torchvision backbone
_MIDDLE_SCALE, _LAST_SCALE, _HEAD_SCALE = 3, 10, 30  # see _scale_for_adam


def build_network(
    settings: PretrainSettings,
    shape: tuple[int, int, int],
    source: Weights | None,
    custom: CustomParts,
    device: torch.device,
) -> ResNetSimCLR:
    """Builds a network for inputs [H, W, C], from scratch or from the weights `source`."""
    module = custom.model
    stated = {key: value for key, value in settings.model if value != "auto"}
    blocks = stated.pop("train_blocks")
    options = (_inherited_options(source) if source else {}) | stated
    if source and options["base_model"] != source.architecture.base_model:
        options["readout"] = stated.get("readout", "last")  # another backbone's may not exist here
    options["bands"] = shape[2]
    if stated.get("head_norm") and options.get("norm", "batch") != "batch":
        raise UserError("model.head_norm=true needs model.norm=batch. Drop one of the two.")
    if module is None:
        options = _with_backbone_options(options, settings, shape[:2], device)
    elif stated.get("readout", "last") != "last":
        raise UserError(f"model.readout is for {SMALL}, and the backbone is your own. Drop it.")
    else:
        options |= {"base_model": module, "image_size": shape[:2]}
    # A model from a hub is built from its stored config, not from its name.
    config, base = options.pop("config", None), options["base_model"]
    if (config or names_weights(base)) and source and base == source.architecture.base_model:
        keys = ("bands", "stem", "norm", "readout", "extra_layers")
        options["base_model"] = replace(source.architecture, **{key: options[key] for key in keys})
    with seeded(settings.seed):
        network = ResNetSimCLR(**options)

    if source:
        _load_weights(network, source)
    elif auto.is_small_under_adam(with_model_settings(settings, network)):
        _scale_for_adam(network, custom.has_nt_xent and settings.loss.use_cosine_similarity)
    if settings.loss.dense_weight and source and source.kind.has_public_base:
        # Its statistics are those of whole images, and its weights were trained to suit them.
        parts = network.backbone.named_modules()
        network.frozen_modules = [name for name, x in parts if isinstance(x, nn.BatchNorm2d)]
    if blocks == "all":
        return network
    if not source and module is None:
        raise UserError(
            "model.train_blocks would keep the other blocks at random weights. Set "
            "fine_tune_from, or drop it."
        )
    example = torch.zeros(2, shape[2], *shape[:2], device=device_of(network.backbone))
    network.frozen_modules += freeze_all_but(network.backbone, blocks, example)
    if source and source.preprocessing.bands and shape[2] > 3 and module is None:
        notice(
            "the first layer is trained as well as the last blocks, or it would ignore the bands "
            "that are new to it. That makes a step slower"
        )
        layers = (part for part in network.backbone.modules() if isinstance(part, nn.Conv2d))
        nn.ModuleList([x for x in layers if x.in_channels == shape[2]][:1]).requires_grad_()
    return network


def with_model_settings(settings: PretrainSettings, network: ResNetSimCLR) -> PretrainSettings:
    """The settings, with a `model` section that describes this network."""
    architecture, head = network.architecture, network.head_shape
    is_small = architecture.base_model == SMALL
    model = settings.model.updated(
        base_model=architecture.base_model,
        width=architecture.width or "auto",
        extra_layers=architecture.extra_layers if is_small else "auto",
        stem=architecture.stem if architecture.stem in ("imagenet", "small") else "auto",
        norm=architecture.norm,
        readout=architecture.readout if is_small or architecture.readout == DEPTHS else "auto",
        out_dim=head.out_dim,
        head_layers=head.layers,
        head_width=head.width,
        head_norm=head.norm,
    )
    return settings.updated(model=model)


@torch.no_grad()
def _scale_for_adam(network: ResNetSimCLR, has_cosine_loss: bool) -> None:
    """Slows down the later layers of resnet_small, by scaling up their initial weights.

    Adam moves all weights by about the same amount, and the norm after a layer undoes its scale.
    So a layer that starts ten times as large learns as if at a tenth of the learning rate.
    """
    _, *middle, last = (part for part in network.backbone.modules() if isinstance(part, nn.Conv2d))
    for layer in middle:
        layer.weight.mul_(_MIDDLE_SCALE)
    last.weight.mul_(_LAST_SCALE)
    # No norm follows the head's last layer, so only a cosine in the loss undoes its scale.
    if network.head_shape.norm and has_cosine_loss:
        for linear in (part for part in network.head if isinstance(part, nn.Linear)):
            for weight in linear.parameters():
                weight.mul_(_HEAD_SCALE)


def _with_backbone_options(
    options: dict[str, Any], settings: PretrainSettings, size: tuple[int, int], device: torch.device
) -> dict[str, Any]:
    """Adds the options of ResNetSimCLR that are neither stated nor inherited."""
    base = options.setdefault("base_model", "resnet18" if device.type == "cuda" else SMALL)
    side = max(size)
    if base == CUSTOM:
        raise UserError(
            "these weights are of a module of your own, and no file holds code. Give it again, as "
            "simclr.pretrain(model=module)."
        )
    if base == SMALL:
        stem = options.setdefault("stem", auto.small_stem(settings, side))
        # A given width also turns off the automatic extra layers, so that stored settings repeat.
        if "width" not in options:
            wanted = auto.extra_layers(settings, side, stem, device)
            extra = options.setdefault("extra_layers", wanted)
            options["width"] = auto.width(settings, side, stem, extra, device)
        if settings.model.readout == "auto":  # an average over mirror images is not inherited
            inherited = options.get("readout", DEFAULT_READOUT)
            options["readout"] = UNMIRRORED.get(inherited, inherited)
        return options
    if settings.model.width != "auto":
        raise UserError(f"model.width is for {SMALL}, and the backbone is {base}. Drop one.")
    options.setdefault("readout", "last")
    options["extra_layers"] = if_auto(settings.model.extra_layers, 0)
    has_small_stem = side <= _SMALL_STEM_MAX_SIDE and base in TORCHVISION
    options.setdefault("stem", "small" if has_small_stem else "imagenet")
    if needs_image_size(base):
        # Built for whole patches, the model refuses other sizes instead of ignoring their edge.
        step = size_step(Architecture(base)) or 1
        options.setdefault("image_size", tuple(max(step, each - each % step) for each in size))
    return options


def _inherited_options(source: Weights) -> dict[str, Any]:
    options = {key: value for key, value in asdict(source.architecture).items() if value}
    if head := source.head_shape:
        options |= {"out_dim": head.out_dim, "head_layers": head.layers}
        options |= {"head_width": head.width, "head_norm": head.norm}
    return options


def _load_weights(network: ResNetSimCLR, source: Weights) -> None:
    wanted = replace(network.architecture, readout=source.architecture.readout)
    if not wanted.is_custom and wanted != source.architecture:
        raise UserError(
            f"fine_tune_from: {source.origin} is {source.architecture}, but the settings ask for "
            f"{network.architecture}. Make the model settings agree, or leave them at auto."
        )
    load_exactly(network.backbone, source.backbone, f"{source.origin} does not fit its backbone")
    if not source.head_shape:
        notice(f"{source.origin} gives the backbone only, so the projection head starts afresh")
    elif source.head_shape != network.head_shape:
        raise UserError(
            f"fine_tune_from: the head of {source.origin} is {source.head_shape}, but the settings "
            f"ask for {network.head_shape}. Leave model.out_dim and model.head_* at auto, or, for "
            "a new head, start from a safetensors export, which holds the backbone alone."
        )
    else:
        load_exactly(network.head, source.head, f"{source.origin} does not fit its head")
