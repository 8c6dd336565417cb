"""Recognises weights that other tools saved, from their keys and shapes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from simclr._config.layers import from_config
from simclr._config.loading import load_settings
from simclr._config.schema import PretrainSettings
from simclr._console import some
from simclr._data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from simclr._errors import UserError
from simclr._models.architecture import DENSENETS, RESNETS, SOLO_STEM, Architecture, HeadShape
from simclr._models.backbones import build_backbone
from simclr._models.weights import State, Weights, differences

# The positions of a ResNet's parts once it has been wrapped in a Sequential.
POSITIONS = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
_WRAPPERS = re.compile(r"(^|(?<=\.))(module|_orig_mod)\.")
_PREFIXES = ("backbone.", "model.backbone.", "encoder.", "encoder_q.", "features.", "model.", "")
_BLOCK = re.compile(r"(layer1|4)\.0\.conv[12]\.weight|features\.denseblock1\..*")
_SOLO_CIFAR = ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))


def read_foreign(content: Any, path: Path) -> Weights:
    state = _state_dict(content)
    prefix = next((p for p in _PREFIXES if any(map(_BLOCK.fullmatch, _under(p, state)))), None)
    if prefix is None:
        raise UserError(
            f"{path} holds no ResNet or DenseNet in a known layout (its keys: "
            f"{some(list(state)) or 'none'}). docs/evaluation.md lists the layouts."
        )
    inner = _under(prefix, state)
    backbone = {
        _by_name(key): tensor
        for key, tensor in inner.items()
        if not key.startswith(("fc.", "classifier."))
    }
    # torchvision's first DenseNet files have `norm.1` for `norm1`.
    backbone = {re.sub(r"(norm|conv)\.([12])\.", r"\1\2.", k): v for k, v in backbone.items()}
    is_solo = any(key.startswith("projector.") for key in state)
    architecture = _architecture(backbone, is_solo, path)

    is_legacy = prefix == "features."
    is_2021 = prefix == "backbone." and "fc.0.weight" in inner
    side = 224 if architecture.stem == "imagenet" else 32
    bands = architecture.bands
    preprocessing = Preprocessing((side, side, bands), (0.0,) * bands, (1.0,) * bands)
    head: State = {}
    if is_legacy:
        head = _two_layers(state, "l1.", "l2.")
        preprocessing = replace(preprocessing, input_shape=_classic_shape(path, bands))
    elif is_2021:
        head = _two_layers(inner, "fc.0.", "fc.2.")
        preprocessing = replace(preprocessing, input_shape=(96, 96, bands))
    elif bands == 3:
        mean, std = _SOLO_CIFAR if architecture.stem == SOLO_STEM else (IMAGENET_MEAN, IMAGENET_STD)
        crop = 0.875 if side == 224 else 1.0
        preprocessing = replace(preprocessing, mean=mean, std=std, center_crop=crop)
    shape = HeadShape(len(head["2.bias"]), 2, len(head["0.bias"]), norm=False) if head else None
    return Weights(architecture, preprocessing, backbone, shape, head, {}, str(path), assumed=True)


def _state_dict(content: Any) -> State:
    if not isinstance(content, Mapping):
        return {}
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content.get(key), Mapping):
            return _state_dict(content[key])
    return {_WRAPPERS.sub("", str(k)): v for k, v in content.items() if isinstance(v, Tensor)}


def _under(prefix: str, state: State) -> State:
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def _by_name(key: str) -> str:
    first, dot, rest = key.partition(".")
    return POSITIONS.get(first, first) + dot + rest


def _two_layers(state: State, first: str, second: str) -> State:
    names = {f"0.{kind}": first + kind for kind in ("weight", "bias")}
    names |= {f"2.{kind}": second + kind for kind in ("weight", "bias")}
    is_whole = all(name in state for name in names.values())
    return {ours: state[theirs] for ours, theirs in names.items()} if is_whole else {}


def _architecture(backbone: State, is_solo: bool, path: Path) -> Architecture:
    """The nearest known network. Loading then names whatever still differs."""
    is_dense = any("denseblock" in key for key in backbone)
    first_key = "features.conv0.weight" if is_dense else "conv1.weight"
    if (first := backbone.get(first_key)) is None or first.ndim != 4:
        raise UserError(f"{path} lacks the backbone key {first_key}. Give the whole weights.")
    stem = "imagenet" if first.shape[2] == 7 else SOLO_STEM if is_solo else "small"
    norm = "instance"
    if any(tensor.ndim == 1 for tensor in backbone.values()):
        norm = "batch" if any("running_" in key for key in backbone) else "group"

    def distance(candidate: Architecture) -> int:
        with torch.device("meta"):
            expected = build_backbone(candidate)[0].state_dict()
        return sum(map(len, differences(expected, backbone).values()))

    names = DENSENETS if is_dense else RESNETS
    candidates = [Architecture(name, first.shape[1], stem, norm) for name in names]
    exact = next((candidate for candidate in candidates if not distance(candidate)), None)
    return exact or min(candidates, key=distance)


def _classic_shape(path: Path, bands: int) -> tuple[int, int, int]:
    config = path.with_name("config.yaml")
    layer = from_config(config) if config.is_file() else {}
    stated = {key: entry for key, entry in layer.items() if key == "dataset.input_shape"}
    shape = load_settings(PretrainSettings, [stated]).dataset.input_shape
    return (224, 224, bands) if shape == "auto" else (shape[0], shape[1], bands)
