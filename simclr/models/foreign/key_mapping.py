"""Renames a checkpoint's keys to ours, and identifies the architecture."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from simclr.io.console import some
from simclr.io.errors import UserError
from simclr.models.architecture import DENSENETS, RESNETS, SMALL, SOLO_STEM, Architecture
from simclr.models.backbones import build_backbone
from simclr.models.foreign.candidates import Candidate
from simclr.models.state_dict import State, differences

# The positions of a ResNet's parts once it has been wrapped in a Sequential.
POSITIONS = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
# Module names that belong to a backbone, even to one that is not supported.
_BODY = re.compile(r"(conv|bn|norm|layer|act|p?relu)\d*|\w*pool\d*|features|stem|gate|expansion")
_HEAD = re.compile(r"fc|.*(head|proj|pred|classif|linear|mlp|neck|decod|proto|queue|bank).*")
_GENERATOR = "lightly's ResNetGenerator, or a CIFAR ResNet like it"


def recognise(found: Candidate, content: Any, path: Path) -> tuple[Architecture, State, list[str]]:
    """Returns the architecture, its tensors, and the names of the heads that were ignored."""
    has_shortcuts = any(".shortcut." in key for key in found.tensors)
    parts, heads = _without_heads(_named(found, has_shortcuts, path), found, path)
    backbone = _from_generator(parts) if has_shortcuts else parts

    first = found.tensors.get(found.first_layer)
    if first is None or first.ndim != 4:
        raise UserError(
            f"{path} lacks the backbone key {found.prefix}{found.first_layer}. Give the whole "
            "weights of a network that docs/encoders.md lists."
        )
    width, channels, side, _ = first.shape
    stem = "imagenet" if side == 7 else SOLO_STEM if _is_solo_learn(found, content) else "small"
    norm = "instance"
    if any(key.endswith((".bias", ".running_mean")) for key in backbone):
        norm = "batch" if any("running_" in key for key in backbone) else "group"
    if found.kind == "small":
        extra = sum(key.startswith("layer3.") and t.ndim == 4 for key, t in backbone.items())
        options = [Architecture(SMALL, channels, stem, norm, width, extra_layers=extra)]
    else:
        names = RESNETS if found.kind in ("resnet", "sequence") else DENSENETS
        options = [Architecture(name, channels, stem, norm) for name in names]

    architecture, is_exact = _nearest(options, backbone)
    if has_shortcuts and not is_exact:
        raise UserError(
            f"{path} looks like {_GENERATOR}, but is not a whole one of width 1 and depth 18 to "
            "152. Give one of those, or extract its features where it was made."
        )
    _check_stated(content, architecture, path)
    return architecture, backbone, heads


def _named(found: Candidate, has_shortcuts: bool, path: Path) -> State:
    if found.kind == "sequence":
        return _by_position(found.tensors, has_shortcuts, path)
    if found.kind in ("densenet", "dense_features"):
        front = "features." if found.kind == "dense_features" else ""
        # torchvision's first DenseNet files have `norm.1` for `norm1`.
        return {
            front + re.sub(r"(norm|conv)\.([12])\.", r"\1\2.", key): tensor
            for key, tensor in found.tensors.items()
        }
    return found.tensors


def _by_position(tensors: State, has_shortcuts: bool, path: Path) -> State:
    """Names the tensors of a ResNet that was saved as a Sequential.

    The gap between the stem and the first stage shows how many layers without tensors it has.
    """
    blocks = filter(None, (re.match(r"(\d+)\.0\.conv[12]\.", key) for key in tensors))
    start = min(int(block[1]) for block in blocks)
    first = tensors.get("0.weight")
    is_small = first is not None and first.shape[2:] == (3, 3)
    if start != 4 and not (start == 3 and is_small):
        what = _GENERATOR if has_shortcuts else "a ResNet"
        why = (
            "Made from the network's children, it lacks the ReLU after the first layer"
            if has_shortcuts and start <= 3
            else f"Its stem has {start} layers, and not a convolution, a norm, a ReLU and a pool"
        )
        raise UserError(
            f"{path} holds {what}, as a Sequential. {why}, so no supported backbone matches it. "
            "Extract its features where it was made, and give them as --train-features."
        )
    names = {"0": "conv1", "1": "bn1"} | {str(start + n): f"layer{n + 1}" for n in range(4)}
    names |= {str(position): f"act{position}" for position in range(2, start)}
    split = ((key.partition("."), tensor) for key, tensor in tensors.items())
    return {names.get(part, part) + dot + rest: tensor for (part, dot, rest), tensor in split}


def _without_heads(tensors: State, found: Candidate, path: Path) -> tuple[State, list[str]]:
    part_of = {key: key.partition(".")[0] for key in tensors}
    body = {key: tensor for key, tensor in tensors.items() if _BODY.fullmatch(part_of[key])}
    heads = {key: part for key, part in part_of.items() if key not in body}
    if unknown := [k for k in heads if tensors[k].ndim == 4 and not _HEAD.fullmatch(heads[k])]:
        raise UserError(
            f"{path} has convolutions that no supported backbone has ({some(unknown)} in "
            f"{found}), so its features may differ. If they belong to a head, save the weights "
            "without them."
        )
    return body, list(dict.fromkeys(heads.values()))


def _from_generator(parts: State) -> State:
    state = {key.replace(".shortcut.", ".downsample."): tensor for key, tensor in parts.items()}
    for key, tensor in state.items():
        norm, _, name = key.rpartition(".")
        channels = state.get(f"{norm}.weight", tensor).numel()
        # lightly's SplitBatchNorm keeps statistics for each split, and evaluates with their mean.
        if name.startswith("running_") and channels and tensor.numel() % channels == 0:
            state[key] = tensor.reshape(-1, channels).mean(dim=0)
    return state


def _is_solo_learn(found: Candidate, content: Any) -> bool:
    """Whether solo-learn wrote the checkpoint.

    solo-learn always trains a linear `classifier` too, in a parameter group of that name.
    """
    siblings = found.siblings
    parts = {key.partition(".")[0] for key in siblings}
    match content:
        case {"optimizer_states": [{"param_groups": [_, *_] as groups}, *_]}:
            is_like_it = any(
                isinstance(g, Mapping) and g.get("name") == "classifier" for g in groups
            )
        case _:
            is_like_it = bool(parts & {"projector", "momentum_backbone", "momentum_encoder"})
    return (
        is_like_it
        and found.kind == "resnet"
        and found.name.removeprefix("momentum_") in ("backbone", "encoder")
        and {"classifier.weight", "classifier.bias"} <= siblings.keys()
    )


def _nearest(options: Iterable[Architecture], backbone: State) -> tuple[Architecture, bool]:
    """The architecture whose tensors are closest to these, and whether they fit it exactly."""
    distances = {}
    for option in options:
        distances[option] = sum(map(len, differences(_shapes_of(option), backbone).values()))
        if not distances[option]:
            return option, True
    return min(distances, key=distances.__getitem__), False


@cache
def _shapes_of(architecture: Architecture) -> State:
    with torch.device("meta"):
        return build_backbone(architecture)[0].state_dict()


def _check_stated(content: Any, architecture: Architecture, path: Path) -> None:
    """Refuses a network with torchvision's tensors if its metadata shows different layers."""
    match content:
        case {"arch": str(name)} if name.startswith(("resnetaa", "resnetblur")):
            difference = f"is timm's {name}, which smooths before each stride"
        case {"hyper_parameters": {"maxpool1": bool(pools)}} if pools != (
            architecture.stem == "imagenet"
        ):
            difference = f"has maxpool1={pools}, and here only a 7x7 stem has a max-pool"
        case _:
            return
    raise UserError(
        f"{path} has the tensors of a {architecture.base_model}, but {difference}. Extract its "
        "features where it was made, and give them as --train-features."
    )
