"""Pretrained timm models, named as `timm:NAME` or `timm:NAME@REVISION`."""

from torch import nn

from simclr._data.preprocessing import Preprocessing
from simclr._errors import UserError, first_line
from simclr._models.architecture import HUB_PREFIX, RESNETS, Architecture
from simclr._models.backbones import takes_one_size, timm_knowing
from simclr._models.weights import Weights, state_of


def read_hub(ckpt: str) -> Weights:
    name, _, revision = ckpt.removeprefix(HUB_PREFIX).partition("@")
    timm = timm_knowing(name)
    try:
        overlay = {}
        if revision:
            overlay["hf_hub_id"] = f"{timm.models.get_pretrained_cfg(name).hf_hub_id}@{revision}"
        model = timm.create_model(name, True, pretrained_cfg_overlay=overlay, num_classes=0)
    except Exception as error:  # the hub client has many errors of its own
        raise UserError(
            f"cannot fetch {ckpt}: {first_line(error)}. Check the name, the revision and the "
            "network; HF_HOME may point at an earlier download."
        ) from error
    preprocessing, family = timm_preprocessing(model), name.partition(".")[0]
    height, width, bands = preprocessing.input_shape
    # timm's plain ResNets are torchvision's, key for key.
    base_model = family if family in RESNETS else HUB_PREFIX + name
    image_size = (height, width) if takes_one_size(base_model) else None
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
