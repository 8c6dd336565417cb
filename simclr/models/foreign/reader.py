"""Reads another tool's checkpoint, and assumes the preprocessing that such files do not state."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from simclr.config.layers import from_config, load_settings
from simclr.config.schema import PretrainSettings
from simclr.io.console import Note, some
from simclr.models.architecture import SOLO_STEM, Architecture, HeadShape
from simclr.models.foreign.candidates import Candidate, find_backbone
from simclr.models.foreign.key_mapping import recognise
from simclr.models.state_dict import State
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


def read_foreign(content: Any, path: Path) -> Weights:
    """Reads another tool's checkpoint, with the preprocessing that such a tool usually has."""
    found, notes = find_backbone(content, path)
    architecture, backbone, other_parts = recognise(found, content, path)
    classic_head = _two_layers(found.siblings, "l1.", "l2.")
    # The classic layout is that of sthalles/SimCLR (2020).
    is_classic = found.name == "features" and bool(found.prefix == "features." or classic_head)
    if not (is_classic and classic_head and architecture.stem == "imagenet"):
        notes += _assumptions(found, architecture, other_parts, path)

    side, channels = 224 if architecture.stem == "imagenet" else 32, architecture.bands
    preprocessing = Preprocessing((side, side, channels), (0.0,) * channels, (1.0,) * channels)
    head: State = {}
    if is_classic:
        head = classic_head
        preprocessing = replace(preprocessing, input_shape=_classic_shape(path, channels))
    elif found.prefix == "backbone." and "fc.0.weight" in found.tensors:  # sthalles, 2021
        head = _two_layers(found.tensors, "fc.0.", "fc.2.")
        preprocessing = replace(preprocessing, input_shape=(96, 96, channels))
    elif channels == 3 and not _is_dsmil_embedder(found):
        mean, std = _SOLO_CIFAR if architecture.stem == SOLO_STEM else (IMAGENET_MEAN, IMAGENET_STD)
        crop = 0.875 if side == 224 else 1.0
        preprocessing = replace(preprocessing, mean=mean, std=std, center_crop=crop)
    shape = HeadShape(len(head["2.bias"]), 2, len(head["0.bias"]), norm=False) if head else None
    weights = Weights(architecture, preprocessing, backbone, shape, head, origin=str(path))
    return replace(weights, notes=tuple(notes), is_preprocessing_assumed=True)


def _assumptions(
    found: Candidate, architecture: Architecture, other_parts: list[str], path: Path
) -> list[Note]:
    assumed = []
    if found.kind != "small":  # the tensors of resnet_small determine all of it
        assumed += [_ASSUMED_STEM[architecture.stem], "torchvision's strides and activations"]
        if architecture.norm in _ASSUMED_NORM:
            assumed.append(_ASSUMED_NORM[architecture.norm])
    if found.kind == "dense_features":
        assumed.append("a ReLU before the mean")
    if other_parts:
        assumed.append(f"features that do not depend on {some(other_parts, 6)}")
    text = f"the tensors of {path} do not determine its network. Assumed: {'; '.join(assumed)}."
    return [Note(text)] if assumed else []


def _is_dsmil_embedder(found: Candidate) -> bool:
    is_alone = all(key.startswith("fc.") for key in found.siblings)
    return found.name == "feature_extractor" and found.kind == "resnet" and is_alone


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
