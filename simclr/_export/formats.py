"""Each writer saves an export, and returns it loaded again, as a function of images in [0, 1]."""

import json
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from simclr._errors import UserError
from simclr._export.folders import write_library_folder
from simclr._export.graphs import write_onnx
from simclr._models.architecture import DENSENETS, RESNETS, TORCHVISION
from simclr._models.descriptions import METADATA_KEY
from simclr._models.encoder import Encoder
from simclr._models.foreign import POSITIONS, read_foreign
from simclr._models.loading import read_weights
from simclr._models.state import State, state_of
from simclr._models.weights import Weights
from simclr._tensor_files import load_tensors, write_tensors

Reloaded = Callable[[Tensor], Tensor]


def _torchvision(weights: Weights, draft: Path) -> Reloaded:
    from torchvision.models import get_model

    architecture = weights.architecture
    _refuse_unless(
        f"{architecture} has no stock twin in torchvision",
        {
            "model.base_model=resnet18": architecture.base_model in TORCHVISION,
            "model.stem=imagenet": architecture.stem == "imagenet",
            "model.norm=batch": architecture.norm == "batch",
            "three bands in dataset.input_shape": architecture.bands == 3,
        },
    )
    write_tensors(_plain_state(weights), draft)
    stock = get_model(architecture.base_model)
    setattr(stock, "classifier" if architecture.base_model in DENSENETS else "fc", nn.Identity())
    stock.load_state_dict(load_tensors(draft))
    return _after_normalising(stock.eval(), weights)


def _safetensors(weights: Weights, draft: Path) -> Reloaded:
    from safetensors.torch import save

    description = replace(weights, head_shape=None).description()
    metadata = {key: json.dumps(description[key]) for key in ("architecture", "preprocessing")}
    draft.write_bytes(
        save(_plain_state(weights), metadata | {METADATA_KEY: json.dumps(description)})
    )
    reloaded = replace(read_weights(draft), module=weights.module)
    return _after_normalising(Encoder(reloaded), reloaded)


def _legacy(weights: Weights, draft: Path) -> Reloaded:
    architecture, preprocessing, head = (
        weights.architecture,
        weights.preprocessing,
        weights.head_shape,
    )
    _refuse_unless(
        "the legacy layout cannot hold this encoder",
        {
            "model.base_model=resnet18": architecture.base_model in RESNETS,
            "model.stem=imagenet": architecture.stem == "imagenet",
            "model.norm=batch": architecture.norm != "group",
            "model.head_layers=2": head is not None and head.layers == 2,
            # Zero padding keeps a mean from being folded into the first layer exactly.
            "dataset.mean=0": not any(preprocessing.mean),
            "dataset.std=1": set(preprocessing.std) == {1},
            "three bands in dataset.input_shape": architecture.bands == 3,
        },
        also="--config classic sets these. ",
    )
    positions, state = {name: position for position, name in POSITIONS.items()}, OrderedDict()
    for key, tensor in _plain_state(weights).items():
        part, _, rest = key.partition(".")
        state[f"features.{positions[part]}.{rest}"] = tensor
    write_tensors(state | _two_plain_layers(weights.head), draft)
    return Encoder(replace(read_foreign(load_tensors(draft), draft), preprocessing=preprocessing))


def _two_plain_layers(head: State) -> State:
    weight, last = head["0.weight"], "2" if "2.weight" in head else "3"
    if "1.running_mean" in head:  # in eval mode, BatchNorm is part of the layer before it
        gain = head["1.weight"] / (head["1.running_var"] + 1e-5).sqrt()
        weight, bias = weight * gain[:, None], head["1.bias"] - head["1.running_mean"] * gain
    else:
        bias = head["0.bias"]
    second = {"l2.weight": head[f"{last}.weight"], "l2.bias": head[f"{last}.bias"]}
    return {"l1.weight": weight, "l1.bias": bias, **second}


def _transformers(weights: Weights, draft: Path) -> Reloaded:
    return _after_normalising(write_library_folder(weights, draft).eval(), weights)


def _plain_state(weights: Weights) -> State:
    """Contiguous, and in the order in which the network defines them."""
    state = state_of(weights.build()[0])
    return {key: value.clone(memory_format=torch.contiguous_format) for key, value in state.items()}


def _after_normalising(model: nn.Module, weights: Weights) -> Reloaded:
    return lambda images: model(weights.preprocessing.normalise_(images.clone()))


def _refuse_unless(problem: str, conditions: dict[str, bool], also: str = "") -> None:
    if needed := [setting for setting, holds in conditions.items() if not holds]:
        raise UserError(
            f"{problem}. Pretrain with {', '.join(needed)} to make one that fits. {also}"
            "--format safetensors and onnx take any encoder."
        )


WRITERS: dict[str, Callable[[Weights, Path], Reloaded]] = {
    "torchvision": _torchvision,
    "safetensors": _safetensors,
    "legacy": _legacy,
    "onnx": write_onnx,
    "transformers": _transformers,
}
