"""Builds a backbone: a module that maps images [N, C, H, W] to features [N, D]."""

import difflib
import math
from collections.abc import Callable
from typing import Any

from torch import nn

from simclr._errors import UserError, first_line, needs_extra
from simclr._models.architecture import (
    DENSENETS,
    HUB_PREFIX,
    SMALL,
    SOLO_STEM,
    TORCHVISION,
    Architecture,
)
from simclr._models.small import SmallResNet

NORMS: dict[str, Callable[[int], nn.Module]] = {
    "batch": nn.BatchNorm2d,
    "group": lambda channels: nn.GroupNorm(math.gcd(32, channels), channels),
    "instance": nn.InstanceNorm2d,
}


def build_backbone(architecture: Architecture) -> tuple[nn.Module, int]:
    """The module, and the number of its features."""
    if architecture.stem not in ("imagenet", "small", SOLO_STEM) or architecture.norm not in NORMS:
        raise UserError(
            f"cannot build {architecture}. The stem is imagenet or small, and the norm is "
            "batch, group or instance."
        )
    if architecture.is_timm:
        return _from_timm(architecture)
    if architecture.base_model == SMALL:
        assert architecture.width
        small = SmallResNet(
            architecture.bands, architecture.width, architecture.stem, NORMS[architecture.norm]
        )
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
    name = architecture.base_model.removeprefix(HUB_PREFIX)
    timm = timm_knowing(name)
    if (architecture.stem, architecture.norm) != ("imagenet", "batch"):
        raise UserError(f"{name} has its own stem and norm. Leave model.stem and model.norm out.")
    options = {"img_size": architecture.image_size} if architecture.image_size else {}
    try:
        model = timm.create_model(name, num_classes=0, in_chans=architecture.bands, **options)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise UserError(f"timm cannot build {name}: {first_line(error)}. Pick another.") from error
    return model, getattr(model, "head_hidden_size", None) or model.num_features


def timm_knowing(name: str) -> Any:
    """The timm module, once it is sure to have a model of this name."""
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


def takes_one_size(base_model: str) -> bool:
    if not Architecture(base_model).is_timm:
        return False
    name = base_model.removeprefix(HUB_PREFIX)
    config = timm_knowing(name).models.get_pretrained_cfg(name.partition(".")[0])
    return bool(config and config.fixed_input_size)
