"""Builds a backbone: a module that maps images [N, C, H, W] to features [N, D]."""

import difflib
import json
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from simclr.io.errors import UserError, first_line, needs_extra
from simclr.models.architecture import (
    DENSENETS,
    DEPTHS,
    SMALL,
    SOLO_STEM,
    TIMM_PREFIX,
    TORCHVISION,
    Architecture,
)
from simclr.models.small_resnet import READOUTS, SmallResNet
from simclr.models.transformers_backbone import (
    FAMILIES,
    TransformersBackbone,
    check_patches,
    sides_of,
)

NORMS: dict[str, Callable[[int], nn.Module]] = {
    "batch": nn.BatchNorm2d,
    "group": lambda channels: nn.GroupNorm(math.gcd(32, channels), channels),
    "instance": nn.InstanceNorm2d,
}


def build_backbone(architecture: Architecture) -> tuple[nn.Module, int]:
    """Returns a randomly initialised backbone and its number of features."""
    if architecture.is_custom:
        raise UserError(
            "these are the weights of a module of your own, and files do not store code. In "
            "Python, call simclr.load_encoder(run, model=module), and pass the result to a probe "
            "or to simclr.export.export_encoder."
        )
    if architecture.stem not in ("imagenet", "small", SOLO_STEM) or architecture.norm not in NORMS:
        raise UserError(
            f"cannot build {architecture}. The stem is imagenet or small, and the norm is "
            "batch, group or instance."
        )
    readouts = READOUTS if architecture.base_model == SMALL else ("last", DEPTHS)
    if architecture.readout not in readouts:
        raise UserError(
            f"{architecture} has no readout {architecture.readout}. Only {SMALL} has "
            f"{', '.join(READOUTS)} to choose from."
        )
    if architecture.extra_layers and architecture.base_model != SMALL:
        raise UserError(
            f"model.extra_layers is for {SMALL}, and the backbone is {architecture.base_model}. "
            "Drop one."
        )
    if architecture.is_timm:
        return _from_timm(architecture)
    if architecture.is_transformers:
        return _from_transformers(architecture)
    if architecture.base_model == SMALL:
        assert architecture.width
        shape = architecture.bands, architecture.width, architecture.stem, NORMS[architecture.norm]
        small = SmallResNet(*shape, architecture.readout, architecture.extra_layers)
        return small, small.num_features
    return _from_torchvision(architecture)


def _from_torchvision(architecture: Architecture) -> tuple[nn.Module, int]:
    from torchvision.models import get_model

    model: Any = get_model(architecture.base_model)
    is_dense = architecture.base_model in DENSENETS
    stem, conv, pool, head = (
        (model.features, "conv0", "pool0", "classifier")
        if is_dense
        else (model, "conv1", "maxpool", "fc")
    )
    features = getattr(model, head).in_features
    setattr(model, head, nn.Identity())

    shapes = {"imagenet": (7, 2, 3), "small": (3, 1, 1), SOLO_STEM: (3, 1, 2)}
    channels = getattr(stem, conv).out_channels
    first = nn.Conv2d(architecture.bands, channels, *shapes[architecture.stem], bias=False)
    nn.init.kaiming_normal_(first.weight, mode="fan_in" if is_dense else "fan_out")
    setattr(stem, conv, first)
    if architecture.stem != "imagenet":
        setattr(stem, pool, nn.Identity())
    for name, part in list(model.named_modules()):
        if isinstance(part, nn.BatchNorm2d):
            model.set_submodule(name, NORMS[architecture.norm](part.num_features))
    return model, features


def _from_timm(architecture: Architecture) -> tuple[nn.Module, int]:
    name = architecture.base_model.removeprefix(TIMM_PREFIX)
    timm = import_timm(name)
    _refuse_other_parts(architecture)
    options = timm_options(architecture)
    try:
        model = timm.create_model(name, num_classes=0, **options)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise UserError(f"timm cannot build {name}: {first_line(error)}. Pick another.") from error
    if "dynamic_img_size" in options:
        model.register_forward_pre_hook(_check_timm_patches)
    return model, getattr(model, "head_hidden_size", None) or model.num_features


def timm_options(architecture: Architecture) -> dict[str, Any]:
    """The arguments with which timm builds this architecture."""
    options = json.loads(architecture.config or "{}") | {"in_chans": architecture.bands}
    if architecture.image_size:
        options["img_size"] = architecture.image_size
    if needs_image_size(architecture.base_model) and size_step(architecture):
        options["dynamic_img_size"] = True
    return options


def _check_timm_patches(model: Any, inputs: tuple[Tensor, ...]) -> None:
    check_patches(inputs[0].shape[2], inputs[0].shape[3], _patch_of(model))


def _from_transformers(architecture: Architecture) -> tuple[nn.Module, int]:
    if not architecture.config:
        raise UserError(
            f"{architecture.base_model} cannot be built without its config. Give it as "
            "fine_tune_from=hf:NAME, and leave model.base_model at auto."
        )
    _refuse_other_parts(architecture)
    backbone = TransformersBackbone(architecture.config)
    return backbone, backbone.num_features


def _refuse_other_parts(architecture: Architecture) -> None:
    if (architecture.stem, architecture.norm) != ("imagenet", "batch"):
        raise UserError(
            f"{architecture} has its own stem and norm. Leave model.stem and model.norm out."
        )


def size_step(architecture: Architecture) -> int | None:
    """The number that an input's sides must be multiples of. None if only one size works."""
    if architecture.is_transformers and architecture.config:
        values = json.loads(architecture.config)
        sizes = FAMILIES[values["model_type"]].sizes
        if sizes == "one":
            return None
        return 1 if sizes == "any" else max(sides_of(values["patch_size"]))
    if not needs_image_size(architecture.base_model):
        return 1
    patch = _timm_patch(architecture.base_model.removeprefix(TIMM_PREFIX), architecture.config)
    # A model built for a size that its patches do not divide works at that size only.
    return patch if patch and not any(x % patch for x in architecture.image_size or ()) else None


@cache
def _timm_patch(name: str, config: str | None) -> int | None:
    """The patch size, or None if timm cannot interpolate this model's position embeddings."""
    options = json.loads(config or "{}")
    try:
        with torch.device("meta"):
            model = import_timm(name).create_model(name, dynamic_img_size=True, **options)
    except (TypeError, RuntimeError):  # no such option, or no support for the meta device
        return None
    return _patch_of(model) if getattr(model, "dynamic_img_size", False) else None


def _patch_of(model: Any) -> int:
    embedding = model.patch_embed  # a hybrid's ratio includes the strides of its convolutions
    return embedding.feat_ratio() if hasattr(embedding, "feat_ratio") else max(embedding.patch_size)


def import_timm(name: str) -> Any:
    """Imports timm, and refuses a name that it does not know."""
    built_in = [SMALL, *TORCHVISION]
    close = difflib.get_close_matches(name, built_in, n=1, cutoff=0.8)
    hint = f" (did you mean {close[0]}?)" if close and close[0] != name else ""
    with needs_extra("hub", f"the backbone {name}{hint}"):
        import timm
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, built_in + timm.list_models(), n=1)
        raise UserError(
            f"there is no backbone called {name}. Did you mean {close[0]}?"
            if close
            else f"there is no backbone called {name}. Use a timm name or {', '.join(built_in)}."
        )
    return timm


def needs_image_size(base_model: str) -> bool:
    """Whether it is a timm model whose weights depend on the size that it is built for."""
    if not Architecture(base_model).is_timm:
        return False
    name = base_model.removeprefix(TIMM_PREFIX)
    config = import_timm(name).models.get_pretrained_cfg(name.partition(".")[0])
    return bool(config and config.fixed_input_size)
