"""The kinds of transformers model that serve as backbones, and how each is used."""

from typing import Literal, NamedTuple


class Family(NamedTuple):
    # `optional pooler` is a trained layer that some checkpoints lack; the class token then serves.
    pooling: Literal["pooler", "optional pooler", "class token", "mean"]
    # With `patches on request`, the library interpolates the positions only if it is asked to.
    sizes: Literal["any", "patches", "patches on request", "one"]


FAMILIES = {
    "bit": Family("pooler", "any"),
    "clip_vision_model": Family("pooler", "patches on request"),
    "convnext": Family("pooler", "any"),
    "convnextv2": Family("pooler", "any"),
    "deit": Family("optional pooler", "patches on request"),
    "dinov2": Family("pooler", "patches"),
    "dinov2_with_registers": Family("pooler", "patches"),
    "dinov3_convnext": Family("pooler", "any"),
    "dinov3_vit": Family("pooler", "patches"),
    "ijepa": Family("mean", "patches on request"),
    "mobilenet_v2": Family("pooler", "any"),
    "regnet": Family("pooler", "any"),
    "resnet": Family("pooler", "any"),
    "siglip_vision_model": Family("pooler", "patches on request"),
    # A Swin keeps the windows of the smallest image that it has seen, which alters later features.
    "swin": Family("pooler", "one"),
    "swinv2": Family("pooler", "one"),
    "vit": Family("optional pooler", "patches on request"),
    "vit_mae": Family("class token", "patches on request"),
    "vit_msn": Family("class token", "patches on request"),
}
VISION_TOWERS = {"clip": "clip_vision_model", "siglip": "siglip_vision_model"}
