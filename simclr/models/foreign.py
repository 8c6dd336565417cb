"""Reads another tool's checkpoint: finds its backbone, and identifies it by its keys and shapes."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from simclr.config.layers import from_config, load_settings
from simclr.config.schema import PretrainSettings
from simclr.io.console import Note, some
from simclr.io.errors import UserError
from simclr.models.architecture import DENSENETS, RESNETS, SMALL, SOLO_STEM, Architecture, HeadShape
from simclr.models.backbones import build_backbone
from simclr.models.downloads import UNKNOWN
from simclr.models.inspection import State, differences, under
from simclr.models.weights import Weights
from simclr.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing

_SOLO_CIFAR = ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))
_ASSUMED_STEM = {
    "imagenet": "a max-pool after the 7x7 stem",
    "small": "a 3x3 stem with stride 1, padding 1 and no max-pool",
    SOLO_STEM: "solo-learn's 3x3 stem with padding 2 and no max-pool, as the file has its layout",
}
_ASSUMED_NORM = {
    "group": "group norm of up to 32 groups, as there are no running statistics",
    "instance": "instance norm, as the norms have no tensors",
}
# For each kind of backbone, a key that identifies it after any prefix, and its first layer.
_LAYOUTS = {
    "resnet": (r"layer1\.0\.conv[12]\.weight", "conv1.weight"),
    "sequence": (r"\d+\.0\.conv[12]\.weight", "0.weight"),
    "densenet": (r"features\.denseblock1\..+", "features.conv0.weight"),
    "dense_features": (r"(?<!\bfeatures\.)denseblock1\..+", "conv0.weight"),
    "small": (r"gate", "stem.0.weight"),
}
_WRAPPERS = re.compile(r"(^|(?<=\.))(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")
_MAIN_CONTAINERS = ("state_dict", "model_state_dict", "model")
# The usual names of the network that a tool evaluates, in order of preference.
_MAIN_NAMES = ("backbone", "model.backbone", "encoder", "encoder_q", "features", "model", "")
_TEACHER_WORDS = {"teacher", "momentum", "ema", "swa", "target", "key", "k"}
# The positions of a ResNet's parts once it has been wrapped in a Sequential.
POSITIONS = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
# Module names that belong to a backbone, even to one that is not supported.
_BODY = re.compile(r"(conv|bn|norm|layer|act|p?relu)\d*|\w*pool\d*|features|stem|gate|expansion")
_HEAD = re.compile(r"fc|.*(head|proj|pred|classif|linear|mlp|neck|decod|proto|queue|bank).*")
_GENERATOR = "lightly's ResNetGenerator, or a CIFAR ResNet like it"


@dataclass(eq=False)
class Candidate:
    """A place in a checkpoint where a backbone's keys are."""

    kind: str  # a key of _LAYOUTS
    prefix: str
    container: str  # the keys that lead to the state dict, joined by dots
    state: State  # the whole of that state dict
    tensors: State  # those under the prefix, without it
    is_main: bool  # it has the name that tools usually give the network that they evaluate

    def __str__(self) -> str:
        return f"{self.container}{self.prefix}*"

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".").rpartition(".")[2]

    @property
    def siblings(self) -> State:
        """The other tensors of the module that holds the backbone."""
        parent = self.prefix.removesuffix(f"{self.name}.")
        return under(parent, {k: v for k, v in self.state.items() if not k.startswith(self.prefix)})

    @property
    def first_layer(self) -> Tensor | None:
        """The filters of the first convolution, if it has them."""
        filters = self.tensors.get(_LAYOUTS[self.kind][1])
        return filters if filters is not None and filters.ndim == 4 else None


def read_foreign(content: Any, path: Path) -> Weights:
    """Reads another tool's checkpoint, with the preprocessing that such a tool usually has."""
    found, notes = _find_backbone(content, path)
    architecture, backbone, other_parts = _recognise(found, content, path)
    classic_head = _two_layers(found.siblings, "l1.", "l2.")
    # The classic layout is that of sthalles/SimCLR (2020).
    is_classic = found.name == "features" and bool(found.prefix == "features." or classic_head)
    is_certain = is_classic and classic_head and architecture.stem == "imagenet"
    if not is_certain and (assumed := "; ".join(_assumptions(found, architecture, other_parts))):
        notes += [Note(f"the tensors of {path} do not determine its network. Assumed: {assumed}.")]

    side, channels = 224 if architecture.stem == "imagenet" else 32, architecture.bands
    preprocessing = Preprocessing((side, side, channels), (0.0,) * channels, (1.0,) * channels)
    is_alone = all(key.startswith("fc.") for key in found.siblings)
    is_dsmil = found.name == "feature_extractor" and found.kind == "resnet" and is_alone
    head: State = {}
    if is_classic:
        head = classic_head
        preprocessing = replace(preprocessing, input_shape=_classic_shape(path, channels))
    elif found.prefix == "backbone." and "fc.0.weight" in found.tensors:  # sthalles, 2021
        head = _two_layers(found.tensors, "fc.0.", "fc.2.")
        preprocessing = replace(preprocessing, input_shape=(96, 96, channels))
    elif channels == 3 and not is_dsmil:
        mean, std = _SOLO_CIFAR if architecture.stem == SOLO_STEM else (IMAGENET_MEAN, IMAGENET_STD)
        crop = 0.875 if side == 224 else 1.0
        preprocessing = replace(preprocessing, mean=mean, std=std, center_crop=crop)
    shape = HeadShape(len(head["2.bias"]), 2, len(head["0.bias"]), norm=False) if head else None
    weights = Weights(architecture, preprocessing, backbone, shape, head, origin=str(path))
    sources = {f"another tool's {architecture.base_model}": UNKNOWN}
    return replace(weights, sources=sources, notes=tuple(notes), is_preprocessing_assumed=True)


def _assumptions(found: Candidate, architecture: Architecture, heads: list[str]) -> Iterator[str]:
    if found.kind != "small":  # the tensors of resnet_small determine all of it
        yield from (_ASSUMED_STEM[architecture.stem], "torchvision's strides and activations")
        if architecture.norm in _ASSUMED_NORM:
            yield _ASSUMED_NORM[architecture.norm]
    if found.kind == "dense_features":
        yield "a ReLU before the mean"
    if heads:
        yield f"features that do not depend on {some(heads, 6)}"


def _two_layers(state: State, first: str, second: str) -> State:
    names = {f"0.{kind}": first + kind for kind in ("weight", "bias")}
    names |= {f"2.{kind}": second + kind for kind in ("weight", "bias")}
    is_whole = all(name in state for name in names.values())
    return {ours: state[theirs] for ours, theirs in names.items()} if is_whole else {}


def _classic_shape(path: Path, channels: int) -> tuple[int, int, int]:
    config = path.with_name("config.yaml")
    layer = from_config(config) if config.is_file() else {}
    stated = {key: entry for key, entry in layer.items() if key == "dataset.input_shape"}
    shape = load_settings(PretrainSettings, [stated]).dataset.input_shape
    return (224, 224, channels) if shape == "auto" else (shape[0], shape[1], channels)


def _find_backbone(content: Any, path: Path) -> tuple[Candidate, list[Note]]:
    """Finds the backbone in a checkpoint. If there are several, a note says which was taken."""
    states = list(_state_dicts(content))
    main, seen = content, set()  # the innermost state dict under the usual keys
    while isinstance(main, Mapping) and id(main) not in seen:
        seen.add(id(main))
        main = next((main[k] for k in _MAIN_CONTAINERS if isinstance(main.get(k), Mapping)), main)
    found = [
        candidate
        for container, mapping in states
        for candidate in _candidates(container, _unwrapped(mapping), mapping is main)
    ]
    if not found:
        keys = [container + key for container, mapping in states for key in _unwrapped(mapping)]
        raise UserError(
            f"{path} holds no ResNet, DenseNet or resnet_small (its keys: {some(keys) or 'none'}). "
            "docs/encoders.md lists the networks. Give another kind as timm:NAME."
        )
    chosen, reason = _choose(found, path)
    others = [candidate for candidate in found if candidate is not chosen]
    text = (
        f"{path} holds several networks. Taking {chosen}, {reason}, and not {some(others)}. "
        "To use another, save its state dict alone."
    )
    return chosen, [Note(text)] if others else []


def _state_dicts(content: Any) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Yields every nested mapping with its path, once each, since a pickle may have cycles."""
    queue, seen = deque([("", content)]), set()
    while queue:
        container, item = queue.popleft()
        if id(item) in seen or not isinstance(item, Mapping | list | tuple):
            continue
        seen.add(id(item))
        if isinstance(item, Mapping):
            yield container, item
        entries = item.items() if isinstance(item, Mapping) else enumerate(item)
        queue.extend((f"{container}{key}.", value) for key, value in entries)


def _unwrapped(mapping: Mapping[Any, Any]) -> State:
    state = {str(key): value for key, value in mapping.items() if isinstance(value, Tensor)}
    plain = {_WRAPPERS.sub("", key): tensor for key, tensor in state.items()}
    # Keep the wrappers' prefixes if they are all that tells two networks apart.
    return plain if len(plain) == len(state) else state


def _candidates(container: str, state: State, in_main: bool) -> Iterator[Candidate]:
    kinds = {
        match[1]: kind
        for kind, (marker, _) in _LAYOUTS.items()
        for match in map(re.compile(rf"(|.*?\.){marker}").fullmatch, state)
        if match and (kind != "small" or f"{match[1]}expansion.0.weight" in state)
    }
    for prefix, kind in kinds.items():
        nested = tuple(other for other in kinds if other != prefix and other.startswith(prefix))
        own = {key: tensor for key, tensor in state.items() if not key.startswith(nested)}
        is_main = in_main and prefix[:-1] in _MAIN_NAMES and not nested
        tensors = under(prefix, own)
        # A ResNet at `0.0.` also gives the marker of a Sequential at the top.
        if any(re.fullmatch(_LAYOUTS[kind][0], key) for key in tensors):
            yield Candidate(kind, prefix, container, state, tensors, is_main)


def _choose(found: list[Candidate], path: Path) -> tuple[Candidate, str]:
    whole = [each for each in found if _is_whole(each, found)]
    if not whole:
        return found[0], "the first"  # loading it will report the missing keys
    if len(whole) == 1:
        return whole[0], "the only whole backbone"
    if mains := [each for each in whole if each.is_main]:
        return min(mains, key=lambda each: _MAIN_NAMES.index(each.prefix[:-1])), "the main one"
    most = max(map(_teacher_words, whole))
    first, *rest = (each for each in whole if _teacher_words(each) == most)
    if not all(_same(first.tensors, other.tensors) for other in rest):
        raise UserError(
            f"{path} holds several backbones ({some([first, *rest])}), and their names do not "
            "show which to take. Save the state dict of the one you want in a file of its own."
        )
    return first, "the teacher" if len(rest) + 1 < len(whole) else "as they are equal"


def _is_whole(candidate: Candidate, found: list[Candidate]) -> bool:
    """Whether it is a complete encoder, and not a decoder with the same key names."""
    first, block = candidate.first_layer, candidate.tensors.get("layer1.0.conv1.weight")
    if first is None or (block is not None and block.shape[1:2] != first.shape[:1]):
        return False
    # A moving average of only the parameters lacks the BatchNorm statistics of its original.
    means = (key for other in found for key in other.tensors if key.endswith("running_mean"))
    needs_them = any(key.replace("running_mean", "bias") in candidate.tensors for key in means)
    return not needs_them or any("running_" in key for key in candidate.tensors)


def _teacher_words(candidate: Candidate) -> int:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(candidate))
    return sum(word.lower() in _TEACHER_WORDS for word in words)


def _same(one: State, other: State) -> bool:
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def _recognise(found: Candidate, content: Any, path: Path) -> tuple[Architecture, State, list[str]]:
    """Returns the architecture, its tensors, and the names of the heads that were ignored."""
    has_shortcuts = any(".shortcut." in key for key in found.tensors)
    parts, heads = _body_and_heads(found, has_shortcuts, path)
    backbone = _from_generator(parts) if has_shortcuts else parts
    if (first := found.first_layer) is None:
        raise UserError(
            f"{path} lacks the backbone key {found.prefix}{_LAYOUTS[found.kind][1]}. Give the "
            "whole weights of a network that docs/encoders.md lists."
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


def _body_and_heads(found: Candidate, has_shortcuts: bool, path: Path) -> tuple[State, list[str]]:
    """Returns the backbone's tensors under torchvision's names, and the names of other parts."""
    tensors = found.tensors
    if found.kind == "sequence":
        tensors = _by_position(tensors, has_shortcuts, path)
    elif found.kind in ("densenet", "dense_features"):
        front = "features." if found.kind == "dense_features" else ""
        old_name = re.compile(r"(norm|conv)\.([12])\.")  # torchvision once wrote norm1 as norm.1
        tensors = {front + old_name.sub(r"\1\2.", key): x for key, x in tensors.items()}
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
        why = f"Its stem has {start} layers, and not a convolution, a norm, a ReLU and a pool"
        if has_shortcuts and start <= 3:
            why = "Made from the network's children, it lacks the ReLU after the first layer"
        raise UserError(
            f"{path} holds {what}, as a Sequential. {why}, so no supported backbone matches it. "
            "Extract its features where it was made, and give them as --train-features."
        )
    names = {"0": "conv1", "1": "bn1"} | {str(start + n): f"layer{n + 1}" for n in range(4)}
    names |= {str(position): f"act{position}" for position in range(2, start)}
    split = ((key.partition("."), tensor) for key, tensor in tensors.items())
    return {names.get(part, part) + dot + rest: tensor for (part, dot, rest), tensor in split}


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
    """Whether solo-learn wrote it, which always trains a `classifier` in a group of that name."""
    siblings = found.siblings
    parts = {key.partition(".")[0] for key in siblings}
    match content:
        case {"optimizer_states": [{"param_groups": [_, *_] as groups}, *_]}:
            is_like_it = "classifier" in (g.get("name") for g in groups if isinstance(g, Mapping))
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
        with torch.device("meta"):
            expected = build_backbone(option)[0].state_dict()
        distances[option] = sum(map(len, differences(expected, backbone).values()))
        if not distances[option]:
            return option, True
    return min(distances, key=distances.__getitem__), False


def _check_stated(content: Any, architecture: Architecture, path: Path) -> None:
    """Refuses a network with torchvision's tensors if its metadata shows different layers."""
    has_pool = architecture.stem == "imagenet"
    match content:
        case {"arch": str(name)} if name.startswith(("resnetaa", "resnetblur")):
            difference = f"is timm's {name}, which smooths before each stride"
        case {"hyper_parameters": {"maxpool1": bool(pools)}} if pools != has_pool:
            difference = f"has maxpool1={pools}, and here only a 7x7 stem has a max-pool"
        case _:
            return
    raise UserError(
        f"{path} has the tensors of a {architecture.base_model}, but {difference}. Extract its "
        "features where it was made, and give them as --train-features."
    )
