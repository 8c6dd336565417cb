"""All export formats except ONNX. Each writer saves the export, and returns it loaded again."""

import json
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from simclr.io.console import notice
from simclr.io.errors import UserError
from simclr.io.files import write_json
from simclr.io.tensor_files import load_tensors, write_tensors
from simclr.models.architecture import DENSENETS, RESNETS, TIMM_PREFIX, TORCHVISION, Architecture
from simclr.models.backbones import import_timm, timm_options
from simclr.models.encoder import Encoder
from simclr.models.export_files import METADATA_KEY, public_description, sidecar_of
from simclr.models.foreign.key_mapping import POSITIONS
from simclr.models.foreign.reader import read_foreign
from simclr.models.hub import CONFIG, DESCRIPTION, TENSORS, processor_for, read_library_folder
from simclr.models.loading import read_weights
from simclr.models.state_dict import State, state_of
from simclr.models.transformers_backbone import POOLER, quietly, sides_of
from simclr.models.weights import Weights

Reloaded = Callable[[Tensor], Tensor]  # from a normalised batch to its features


def _torchvision(weights: Weights, draft: Path) -> Reloaded:
    from torchvision.models import get_model

    architecture = weights.architecture
    _refuse_unless(
        f"{architecture} is not a stock torchvision model",
        {
            "model.base_model=resnet18": architecture.base_model in TORCHVISION,
            "model.stem=imagenet": architecture.stem == "imagenet",
            "model.norm=batch": architecture.norm == "batch",
            "three channels in dataset.input_shape": architecture.bands == 3,
        },
    )
    _write_with_sidecar(_plain_state(weights), weights, draft)
    stock = get_model(architecture.base_model)
    setattr(stock, "classifier" if architecture.base_model in DENSENETS else "fc", nn.Identity())
    stock.load_state_dict(load_tensors(draft))
    return stock.eval()


def _safetensors(weights: Weights, draft: Path) -> Reloaded:
    from safetensors.torch import save

    description = public_description(weights)
    metadata = {key: json.dumps(description[key]) for key in ("architecture", "preprocessing")}
    draft.write_bytes(
        save(_plain_state(weights), metadata | {METADATA_KEY: json.dumps(description)})
    )
    return Encoder(replace(read_weights(draft), module=weights.module))


def _legacy(weights: Weights, draft: Path) -> Reloaded:
    """The model.pth of sthalles/SimCLR (2020): a Sequential ResNet and two linear layers."""
    architecture, preprocessing = weights.architecture, weights.preprocessing
    _refuse_unless(
        "the legacy layout cannot hold this encoder",
        {
            "model.base_model=resnet18": architecture.base_model in RESNETS,
            "model.stem=imagenet": architecture.stem == "imagenet",
            "model.norm=batch": architecture.norm != "group",
            "model.head_layers=2": getattr(weights.head_shape, "layers", 0) == 2,
            # Zero padding keeps a mean from being folded into the first layer exactly.
            "dataset.mean=0": not any(preprocessing.mean),
            "dataset.std=1": set(preprocessing.std) == {1},
            "three channels in dataset.input_shape": architecture.bands == 3,
        },
        also="--config classic sets these. ",
    )
    positions, state = {name: position for position, name in POSITIONS.items()}, OrderedDict()
    for key, tensor in _plain_state(weights).items():
        part, _, rest = key.partition(".")
        state[f"features.{positions[part]}.{rest}"] = tensor
    _write_with_sidecar(state | _two_plain_layers(weights.head), weights, draft)
    return Encoder(replace(read_foreign(load_tensors(draft), draft), preprocessing=preprocessing))


def _two_plain_layers(head: State) -> State:
    weight, last = head["0.weight"], "2" if "2.weight" in head else "3"
    if "1.running_mean" in head:  # fold the BatchNorm into the linear layer before it
        gain = head["1.weight"] / (head["1.running_var"] + 1e-5).sqrt()
        weight, bias = weight * gain[:, None], head["1.bias"] - head["1.running_mean"] * gain
    else:
        bias = head["0.bias"]
    second = {"l2.weight": head[f"{last}.weight"], "l2.bias": head[f"{last}.bias"]}
    return {"l1.weight": weight, "l1.bias": bias, **second}


def _library_folder(weights: Weights, folder: Path) -> Reloaded:
    """A folder for `AutoModel.from_pretrained`. A timm model is saved in timm's own format."""
    architecture, preprocessing = weights.architecture, weights.preprocessing
    is_stock = architecture.base_model in RESNETS and architecture == Architecture(
        architecture.base_model, architecture.bands
    )
    if not (architecture.is_transformers or architecture.is_timm or is_stock):
        raise UserError(
            f"neither transformers nor timm can build {architecture}. Pretrain with "
            "fine_tune_from=hf:NAME or timm:NAME to make one that fits. --format safetensors and "
            "onnx take any encoder."
        )
    if architecture.is_transformers:
        weights = _with_pooler(_for_its_input_size(weights))
    write_json(folder / DESCRIPTION, public_description(weights))
    library = "transformers" if architecture.is_transformers else "timm"
    is_square = preprocessing.input_shape[0] == preprocessing.input_shape[1]
    is_exact = preprocessing.resize_like == library and not preprocessing.stored_size
    if not (is_exact and (is_square or library == "timm" or preprocessing.crop_mode == "squash")):
        notice(
            f"{library} resizes images differently, so its features will be close to simclr's but "
            f"not equal. Given as --ckpt, the folder gives equal ones, thanks to {DESCRIPTION}."
        )
    write = _write_transformers if library == "transformers" else _write_timm
    return write(weights, folder).eval()


def _write_transformers(weights: Weights, folder: Path) -> nn.Module:
    backbone: Any = weights.build()[0]
    with quietly():
        backbone.model.save_pretrained(folder)
        processor_for(weights.preprocessing).save_pretrained(folder)
    return read_library_folder(folder).build()[0]


def _for_its_input_size(weights: Weights) -> Weights:
    """Resizes a ViT's position embeddings, if the library does not do so by default."""
    values = json.loads(weights.architecture.config or "{}")
    height, width, _ = weights.preprocessing.input_shape
    backbone: Any = weights.build()[0]
    must_ask = backbone.family.sizes == "patches on request"
    if not must_ask or sides_of(values["image_size"]) == (height, width):
        return weights
    if height != width:  # the library assumes that stored positions form a square
        notice("the input is not square, so call the model with interpolate_pos_encoding=True")
        return weights
    no_tokens = torch.empty(1, 0, backbone.num_features)
    positions = backbone.model.embeddings.interpolate_pos_encoding(no_tokens, height, width)
    state = state_of(backbone)
    (key,) = (key for key in state if "position_embedding" in key)
    state[key] = positions.detach().reshape(*state[key].shape[:-2], *positions.shape[-2:])
    config = json.dumps(values | {"image_size": height}, sort_keys=True)
    return replace(
        weights, architecture=replace(weights.architecture, config=config), backbone=state
    )


def _with_pooler(weights: Weights) -> Weights:
    """Adds an identity pooler to a ViT that has none, or `AutoModel` would add a random one."""
    values = json.loads(weights.architecture.config or "{}")
    if values.get(POOLER, True):
        return weights
    width = values["hidden_size"]
    values |= {POOLER: True, "pooler_act": "linear", "pooler_output_size": width}
    identity = {"pooler.dense.weight": torch.eye(width), "pooler.dense.bias": torch.zeros(width)}
    architecture = replace(weights.architecture, config=json.dumps(values, sort_keys=True))
    return replace(weights, architecture=architecture, backbone=weights.backbone | identity)


def _write_timm(weights: Weights, folder: Path) -> nn.Module:
    from safetensors.torch import save_file

    architecture, preprocessing = weights.architecture, weights.preprocessing
    name = architecture.base_model.removeprefix(TIMM_PREFIX)
    timm, (backbone, features) = import_timm(name), weights.build()
    height, width, channels = preprocessing.input_shape
    stated = {
        "input_size": (channels, height, width),
        "mean": preprocessing.mean,
        "std": preprocessing.std,
        "crop_pct": preprocessing.center_crop,
        "crop_mode": preprocessing.crop_mode,
        "interpolation": preprocessing.interpolation,
        "num_classes": 0,
    }
    write_json(
        folder / CONFIG,
        {
            "architecture": name.partition(".")[0],
            "num_classes": 0,
            "num_features": features,
            "model_args": timm_options(architecture),
            "pretrained_cfg": stated,
        },
    )
    state = {key: tensor.contiguous() for key, tensor in state_of(backbone).items()}
    save_file(state, folder / TENSORS, {"format": "pt"})
    return timm.create_model(f"local-dir:{folder}", pretrained=True)


def _plain_state(weights: Weights) -> State:
    """The backbone's tensors, contiguous and in the order in which the network defines them."""
    state = state_of(weights.build()[0])
    return {key: value.clone(memory_format=torch.contiguous_format) for key, value in state.items()}


def _write_with_sidecar(state: State, weights: Weights, draft: Path) -> None:
    if sidecar_of(draft) == draft:
        raise UserError(
            f"{draft.name} is the name of the export's own description. End --out with .pth."
        )
    write_tensors(state, draft)
    write_json(sidecar_of(draft), public_description(weights))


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
    "transformers": _library_folder,
}
