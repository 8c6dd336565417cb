"""Folders that transformers reads. Those of timm's models are timm's own, which it wraps."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from simclr._console import notice
from simclr._errors import UserError
from simclr._files import write_json
from simclr._models.architecture import HUB_PREFIX, RESNETS, Architecture
from simclr._models.backbones import timm_knowing, timm_options
from simclr._models.folders import DESCRIPTION, TENSORS, read_library_folder
from simclr._models.processors import processor_for
from simclr._models.state import state_of
from simclr._models.transformers_backbone import quietly, sides_of
from simclr._models.transformers_reading import CONFIG
from simclr._models.weights import Weights


def write_library_folder(weights: Weights, folder: Path) -> nn.Module:
    """Gives the backbone as its library reads it from there."""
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
    weights = _for_its_input_size(weights) if architecture.is_transformers else weights
    description = replace(weights, head_shape=None).description()
    write_json(folder / DESCRIPTION, description)
    library = "transformers" if architecture.is_transformers else "timm"
    is_square = preprocessing.input_shape[0] == preprocessing.input_shape[1]
    is_exact = preprocessing.resize_like == library and not preprocessing.stored_size
    if not (is_exact and (is_square or library == "timm" or preprocessing.crop_mode == "squash")):
        notice(
            f"{library} resizes images in its own way, so its features of a picture are close to "
            f"simclr's, not equal. As --ckpt, the folder gives the same ones, from {DESCRIPTION}."
        )
    return (_write_transformers if library == "transformers" else _write_timm)(weights, folder)


def _write_transformers(weights: Weights, folder: Path) -> nn.Module:
    backbone: Any = weights.build()[0]
    with quietly():
        backbone.model.save_pretrained(folder)
        processor_for(weights.preprocessing).save_pretrained(folder)
    return read_library_folder(folder).build()[0]


def _for_its_input_size(weights: Weights) -> Weights:
    """With positions already interpolated, where the library would have to be asked for that."""
    assert weights.architecture.config
    values, (height, width, _) = (
        json.loads(weights.architecture.config),
        weights.preprocessing.input_shape,
    )
    backbone: Any = weights.build()[0]
    must_ask = backbone.family.sizes == "patches on request"
    if not must_ask or sides_of(values["image_size"]) == (height, width):
        return weights
    if height != width:  # the library takes stored positions to be a square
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


def _write_timm(weights: Weights, folder: Path) -> nn.Module:
    from safetensors.torch import save_file

    architecture, preprocessing = weights.architecture, weights.preprocessing
    name = architecture.base_model.removeprefix(HUB_PREFIX)
    timm, (backbone, features) = timm_knowing(name), weights.build()
    height, width, bands = preprocessing.input_shape
    stated = {
        "input_size": (bands, height, width),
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
