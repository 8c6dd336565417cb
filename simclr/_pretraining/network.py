"""Chooses the network for a run, and gives it its first weights."""

from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import torch
from torch import nn

from simclr._config.schema import PretrainSettings
from simclr._console import notice
from simclr._errors import UserError
from simclr._models.architecture import OWN, SMALL, TORCHVISION, Architecture
from simclr._models.backbones import needs_image_size, size_step
from simclr._models.blocks import freeze_all_but
from simclr._models.network import ResNetSimCLR, device_of
from simclr._models.state import load_exactly
from simclr._models.weights import Weights
from simclr._pretraining import sizing
from simclr._randomness import seeded

_STOCK_SMALL_STEM_UP_TO = 64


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
    if config and module is None and Architecture(base).is_transformers:
        stem, norm = options["stem"], options["norm"]
        options["base_model"] = Architecture(
            base, shape[2], stem, norm, config=config, readout=options["readout"]
        )
    with seeded(settings.seed):
        network = ResNetSimCLR(**options)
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


def _first_layer(network: ResNetSimCLR) -> nn.Module:
    convolutions = (part for part in network.backbone.modules() if isinstance(part, nn.Conv2d))
    bands = network._architecture.bands
    return nn.ModuleList(islice((part for part in convolutions if part.in_channels == bands), 1))


def _with_backbone(
    options: dict[str, Any], settings: PretrainSettings, size: tuple[int, int], device: torch.device
) -> dict[str, Any]:
    base = options.setdefault("base_model", SMALL if device.type == "cpu" else "resnet18")
    if base == OWN:
        raise UserError(
            "these weights are of a module of your own, and no file holds code. Give it again, as "
            "simclr.pretrain(model=module)."
        )
    if base == SMALL:
        stem = options.setdefault("stem", sizing.small_stem_for(settings, max(size)))
        budget = sizing.budget_of(settings, max(size), stem, device)
        options.setdefault("width", sizing.width_for(budget))
        readout = options.setdefault("readout", "mirrored")
        if settings.model.readout == "auto" and not settings.augment.flip_probability:
            options["readout"] = Architecture(SMALL, readout=readout).unmirrored().readout
    elif settings.model.width != "auto":
        raise UserError(f"model.width is for {SMALL}, and the backbone is {base}. Drop one.")
    elif settings.model.readout == "auto":
        options["readout"] = "last"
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
    if not wanted.is_own and wanted != source.architecture:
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
