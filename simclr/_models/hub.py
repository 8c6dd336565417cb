"""Public models, named as `timm:NAME[@REVISION]` or `hf:NAME[@REVISION]`."""

import difflib
from pathlib import Path

import torch
from torch import nn

from simclr._data.preprocessing import Preprocessing
from simclr._errors import UserError
from simclr._models.architecture import HF_PREFIX, HUB_PREFIX, RESNETS, Architecture
from simclr._models.backbones import needs_image_size, timm_knowing
from simclr._models.fetching import fetching
from simclr._models.folders import read_library_folder
from simclr._models.state import state_of
from simclr._models.transformers_reading import read_transformers
from simclr._models.weights import Weights


def read_hub(ckpt: str) -> Weights:
    name, _, revision = ckpt.partition(":")[2].partition("@")
    if not ckpt.startswith(HF_PREFIX):
        return _read_timm(name, revision, ckpt)
    if not (name and (folder := Path(name).expanduser()).is_dir()):
        return read_transformers(name, ckpt, revision or None)
    if revision:  # transformers would take the folder, and ignore the revision
        raise UserError(f"{name} is a folder here, which has no revisions. Leave out @{revision}.")
    return read_library_folder(folder)


def _read_timm(name: str, revision: str, ckpt: str) -> Weights:
    timm = timm_knowing(name)
    family = name.partition(".")[0]
    published = [each for each in timm.list_pretrained() if each.partition(".")[0] == family]
    if not published or ("." in name and name not in published):
        close = difflib.get_close_matches(name, published or timm.list_pretrained(), 1, cutoff=0)
        raise UserError(f"timm has no weights called {name}. Did you mean {HUB_PREFIX}{close[0]}?")
    with fetching(ckpt), torch.random.fork_rng(devices=[]):
        overlay = {}
        if revision:
            overlay["hf_hub_id"] = f"{timm.models.get_pretrained_cfg(name).hf_hub_id}@{revision}"
        model = timm.create_model(name, True, pretrained_cfg_overlay=overlay, num_classes=0)
    preprocessing = timm_preprocessing(model)
    height, width, bands = preprocessing.input_shape
    # timm's plain ResNets are torchvision's, key for key.
    base_model = family if family in RESNETS else HUB_PREFIX + name
    image_size = (height, width) if needs_image_size(base_model) else None
    architecture = Architecture(base_model, bands, image_size=image_size)
    return Weights(architecture, preprocessing, state_of(model), origin=ckpt)


def timm_preprocessing(model: nn.Module) -> Preprocessing:
    from timm.data import resolve_data_config

    config = resolve_data_config(model=model)
    bands, height, width = config["input_size"]
    return Preprocessing(
        (height, width, bands),
        tuple(config["mean"]),
        tuple(config["std"]),
        center_crop=config["crop_pct"],  # above 1, the picture is padded
        resize_like="timm",
        crop_mode=config["crop_mode"],
        interpolation=config["interpolation"],
    )
