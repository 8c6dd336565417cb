"""A transformers model as a backbone, built from its config alone."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from simclr.io.errors import UserError, needs_extra


class Family(NamedTuple):
    """How a type of transformers model pools its features, and which input sizes it takes."""

    # `optional pooler` is a trained layer that, if it is absent, the class token replaces.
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


def check_patches(height: int, width: int, patch: int) -> None:
    """Refuses a size that a transformer would silently crop."""
    if odd := [side for side in (height, width) if side % patch]:
        below = odd[0] // patch * patch
        nearest = f"{below} or {below + patch}" if below else patch
        raise UserError(
            f"patches of {patch} px do not divide a side of {odd[0]}; the nearest that works is "
            f"{nearest}"
        )


POOLER = "add_pooling_layer"  # an argument of the model class, which is stored with its config


def import_transformers() -> Any:
    with needs_extra("hub", "a transformers model"):
        import transformers
    return transformers


@contextmanager
def quietly() -> Iterator[None]:
    """A context without transformers' logs and bars. A download still shows the hub's own bar."""
    logging = import_transformers().logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)


def architecture_values(values: dict[str, Any]) -> dict[str, Any]:
    """The config values that define the network, including defaults, which the library may change.

    The keys common to all configs are left out: paths, labels, and references to remote code.
    """
    transformers = import_transformers()
    kind = transformers.CONFIG_MAPPING[values["model_type"]]
    own = kind().to_dict().keys() - transformers.PreTrainedConfig().to_dict().keys()
    stated = kind.from_dict(dict(values)).to_dict()
    return {key: stated[key] for key in sorted({"model_type", *own})}


def library_config(values: dict[str, Any]) -> Any:
    """The transformers config object for these values."""
    return import_transformers().AutoConfig.for_model(**architecture_values(values))


def sides_of(size: int | list[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


class TransformersBackbone(nn.Module):
    """A transformers model that maps images to features.

    Its state dict uses the keys of the library's saved files, which are more stable between
    versions than the names of its modules.
    """

    def __init__(self, config: str) -> None:
        super().__init__()
        values = json.loads(config)
        self.family = FAMILIES[values["model_type"]]
        options = {POOLER: values[POOLER]} if POOLER in values else {}
        with quietly():
            self.model = import_transformers().AutoModel.from_config(
                library_config(values), trust_remote_code=False, **options
            )
        for name, weight in self.model.named_parameters():
            if name.endswith("mask_token"):  # nothing is masked, so it gets no gradient
                weight.requires_grad_(False)
        self._parts = _parts_by_stored_name(self.model)
        self.register_state_dict_post_hook(_to_stored_names)
        self.register_load_state_dict_pre_hook(_to_module_names)

    @property
    def num_features(self) -> int:
        config = self.model.config
        if config.model_type == "mobilenet_v2":
            return self.model.conv_1x1.convolution.out_channels
        return config.hidden_sizes[-1] if self.family.sizes == "any" else config.hidden_size

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(images, **self._options(images))
        if self.family.pooling == "mean":
            return output.last_hidden_state.mean(dim=1)
        pooled = output.get("pooler_output")
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)

    def _options(self, images: Tensor) -> dict[str, Any]:
        config, sizes, (height, width) = self.model.config, self.family.sizes, images.shape[2:]
        options: dict[str, Any] = {}
        if sizes != "any" and (height, width) != (own := sides_of(config.image_size)):
            if sizes == "one":
                raise UserError(f"it takes {own[0]} x {own[1]} only")
            check_patches(height, width, max(sides_of(config.patch_size)))
            if sizes == "patches on request":
                options["interpolate_pos_encoding"] = True
        if config.model_type == "vit_mae":  # it shuffles the patches by this, or else at random
            order = torch.arange(height * width // config.patch_size**2, device=images.device)
            options["noise"] = order.float().expand(images.shape[0], -1)
        return options


def _parts_by_stored_name(model: nn.Module) -> dict[str, list[str]]:
    """Maps each key of a saved file to the module tensors that are concatenated in it."""
    from transformers.core_model_loading import revert_weight_conversion

    # Applying save_pretrained's conversion to the tensors' indices reveals the mapping.
    names = list(model.state_dict())
    numbers = {name: torch.tensor([number], device="cpu") for number, name in enumerate(names)}
    stored = revert_weight_conversion(model, numbers)
    in_order = sorted(stored, key=lambda name: stored[name].tolist())
    return {name: [names[number] for number in stored[name].tolist()] for name in in_order}


def _to_stored_names(
    backbone: TransformersBackbone, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    parts = {
        name: [state.pop(f"{prefix}model.{part}") for part in parts]
        for name, parts in backbone._parts.items()
    }
    for name, tensors in parts.items():
        state[prefix + name] = tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _to_module_names(
    backbone: TransformersBackbone, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    found = {name: state.pop(prefix + name) for name in backbone._parts if prefix + name in state}
    for name, tensor in found.items():
        parts = backbone._parts[name]
        pieces = [tensor] if len(parts) == 1 else tensor.chunk(len(parts))
        state.update(zip((f"{prefix}model.{part}" for part in parts), pieces, strict=True))
