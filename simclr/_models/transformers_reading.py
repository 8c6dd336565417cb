"""Reads a transformers model, from the hub or from a folder. None of its code is run."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from simclr._console import some
from simclr._data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from simclr._errors import UserError
from simclr._files import read_text
from simclr._models.architecture import HF_PREFIX, HUB_PREFIX, Architecture
from simclr._models.families import FAMILIES, VISION_TOWERS
from simclr._models.fetching import fetching
from simclr._models.processors import preprocessing_of
from simclr._models.state import state_of
from simclr._models.transformers_backbone import (
    POOLER,
    TransformersBackbone,
    import_transformers,
    library_config,
    quietly,
    shaping_values,
    sides_of,
)
from simclr._models.weights import Weights

CONFIG = "config.json"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_USUAL_SIDE = 224


def read_transformers(source: str | Path, origin: str, revision: str | None = None) -> Weights:
    """`source` is a folder, or a name on the hub."""
    with quietly(), fetching(origin):
        values = _vision_values(json.loads(read_text(_file(source, CONFIG, revision))), origin)
        model, values = _load_model(source, revision, values, origin)
        bands = values.get("num_channels", 3)
        if is_stated := _has_processor(source, revision):
            from transformers import AutoImageProcessor

            processor = AutoImageProcessor.from_pretrained(
                source, revision=revision, trust_remote_code=False
            )
            preprocessing = preprocessing_of(processor, bands, origin)
        else:
            size = sides_of(values.get("image_size", _USUAL_SIDE))
            mean, std = (IMAGENET_MEAN, IMAGENET_STD) if bands == 3 else ((0.5,) * bands,) * 2
            preprocessing = Preprocessing((*size, bands), mean, std, resize_like="transformers")
    config = json.dumps(values, sort_keys=True)
    with torch.device("meta"):
        backbone = TransformersBackbone(config)
    backbone.model = model
    architecture = Architecture(HF_PREFIX + values["model_type"], bands, config=config)
    return Weights(
        architecture, preprocessing, state_of(backbone), origin=origin, assumed=not is_stated
    )


def _file(source: str | Path, name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    if isinstance(source, Path):
        return source / name
    return Path(hf_hub_download(source, name, revision=revision))


def _has_processor(source: str | Path, revision: str | None) -> bool:
    from huggingface_hub.errors import RemoteEntryNotFoundError

    for name in _PROCESSOR_FILES:
        # A hub that is out of reach must not pass for a model that states nothing.
        with suppress(RemoteEntryNotFoundError):
            if _file(source, name, revision).is_file():
                return True
    return False


def _vision_values(stated: dict[str, Any], origin: str) -> dict[str, Any]:
    """The config of the image encoder, once it is sure to be of a known family."""
    kind = stated.get("model_type")
    if "pretrained_cfg" in stated:
        raise UserError(
            f"{origin} is one of timm's models. Give it by name, as "
            f"{HUB_PREFIX}{stated.get('architecture', 'NAME')}.TAG."
        )
    if "quantization_config" in stated:
        raise UserError(f"{origin} is quantised. Give the model that it was made from.")
    if kind in VISION_TOWERS:
        stated = stated.get("vision_config", {}) | {"model_type": VISION_TOWERS[kind]}
    elif kind not in FAMILIES:
        fault = (
            "needs code of its own, and no remote code is run"
            if "auto_map" in stated
            else "is not an image encoder that simclr knows"
        )
        raise UserError(
            f"{origin} (model type {kind}) {fault}. Use a model of one of these types: "
            f"{', '.join(sorted([*FAMILIES, *VISION_TOWERS]))}; or {HUB_PREFIX}NAME."
        )
    return shaping_values(stated | ({"mask_ratio": 0.0} if kind == "vit_mae" else {}))


def _load_model(
    source: str | Path, revision: str | None, values: dict[str, Any], origin: str
) -> tuple[nn.Module, dict[str, Any]]:
    """The model with none but the checkpoint's weights, and the values that build it again."""
    with torch.random.fork_rng(devices=[]):
        model, report = import_transformers().AutoModel.from_pretrained(
            source,
            revision=revision,
            config=library_config(values),
            dtype=torch.float32,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # they are refused below, by name
            output_loading_info=True,
        )
    missing = {key for key in report["missing_keys"] if not key.endswith("_tracked")}
    if FAMILIES[values["model_type"]].pooling == "optional pooler":
        pooler = set(model.pooler.state_dict(prefix="pooler."))
        values = values | {POOLER: not pooler <= missing}
        if not values[POOLER]:
            model.pooler, missing = None, missing - pooler
    faults = {
        "missing": sorted(missing),
        "unexpected": sorted(key for key in report["unexpected_keys"] if _belongs_in(model, key)),
        "of another shape": sorted(key for key, *_ in report["mismatched_keys"]),
    }
    if found := [f"{kind}: {some(keys)}" for kind, keys in faults.items() if keys]:
        raise UserError(
            f"the weights of {origin} do not fit its {CONFIG} ({'; '.join(found)}). Give the "
            "whole weights of one network."
        )
    return model, values


def _belongs_in(model: Any, key: str) -> bool:
    """Whether a weight is of the encoder, and not of a head, a decoder or a text tower."""
    inner = key.removeprefix(f"{model.base_model_prefix}.").removeprefix("vision_model.")
    parts = {name.partition(".")[0] for name, _ in model.named_parameters()}
    is_unused = key.endswith(("mask_token", "position_ids", "relative_position_index"))
    return any(each.partition(".")[0] in parts for each in (key, inner)) and not is_unused
