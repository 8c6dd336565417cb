"""Builds a backbone: a module that maps images [N, C, H, W] to features [N, D]."""

import difflib
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from simclr.io.errors import UserError, first_line, needs_extra
from simclr.models.architecture import DEPTHS, SMALL, SOLO_STEM, TORCHVISION, Architecture
from simclr.models.inspection import State
from simclr.models.small_resnet import READOUTS, SmallResNet

NORMS: dict[str, Callable[[int], nn.Module]] = {
    "batch": nn.BatchNorm2d,
    "group": lambda channels: nn.GroupNorm(math.gcd(32, channels), channels),
    "instance": nn.InstanceNorm2d,
}
# The supported types of transformers model, by the input sizes that they take.
_ANY_SIZE = ("bit", "convnext", "convnextv2", "dinov3_convnext", "mobilenet_v2", "regnet", "resnet")
_INTERPOLATING = ("dinov2", "dinov2_with_registers", "dinov3_vit")
VISION_TOWERS = {"clip": "clip_vision_model", "siglip": "siglip_vision_model"}
INTERPOLATING_ON_REQUEST = ("deit", "ijepa", "vit", "vit_mae", "vit_msn", *VISION_TOWERS.values())
# A Swin keeps the windows of the smallest image that it has seen, which alters later features.
_ONE_SIZE = ("swin", "swinv2")
MODEL_TYPES = _ANY_SIZE + _INTERPOLATING + INTERPOLATING_ON_REQUEST + _ONE_SIZE
POOLER = "add_pooling_layer"  # an argument of the model class, which is stored with its config


def build_backbone(architecture: Architecture) -> tuple[nn.Module, int]:
    """Returns a randomly initialised backbone and its number of features."""
    if architecture.is_custom:
        raise UserError(
            "these are the weights of a module of your own, and files do not store code. In "
            "Python, call simclr.load_encoder(run, model=module), and pass the result to a probe "
            "or to simclr.export.export_encoder."
        )
    if architecture.stem not in ("imagenet", "small", SOLO_STEM) or architecture.norm not in NORMS:
        raise UserError(
            f"cannot build {architecture}. The stem is imagenet or small, and the norm is "
            "batch, group or instance."
        )
    readouts = READOUTS if architecture.base_model == SMALL else ("last", DEPTHS)
    if architecture.readout not in readouts:
        raise UserError(
            f"{architecture} has no readout {architecture.readout}. Only {SMALL} has "
            f"{', '.join(READOUTS)} to choose from."
        )
    if architecture.extra_layers and architecture.base_model != SMALL:
        raise UserError(
            f"model.extra_layers is for {SMALL}, and the backbone is {architecture.base_model}. "
            "Drop one."
        )
    if architecture.base_model in TORCHVISION:
        return _from_torchvision(architecture)
    if architecture.base_model == SMALL:
        assert architecture.width
        shape = architecture.bands, architecture.width, architecture.stem, NORMS[architecture.norm]
        small = SmallResNet(*shape, architecture.readout, architecture.extra_layers)
        return small, small.num_features
    return _from_library(architecture)


def _from_torchvision(architecture: Architecture) -> tuple[nn.Module, int]:
    from torchvision.models import get_model

    model: Any = get_model(architecture.base_model)
    is_dense = architecture.base_model.startswith("densenet")
    stem = model.features if is_dense else model
    conv, pool, head = ("conv0", "pool0", "classifier") if is_dense else ("conv1", "maxpool", "fc")
    features = getattr(model, head).in_features
    setattr(model, head, nn.Identity())

    shapes = {"imagenet": (7, 2, 3), "small": (3, 1, 1), SOLO_STEM: (3, 1, 2)}
    channels = getattr(stem, conv).out_channels
    first = nn.Conv2d(architecture.bands, channels, *shapes[architecture.stem], bias=False)
    nn.init.kaiming_normal_(first.weight, mode="fan_in" if is_dense else "fan_out")
    setattr(stem, conv, first)
    if architecture.stem != "imagenet":
        setattr(stem, pool, nn.Identity())
    for name, part in list(model.named_modules()):
        if isinstance(part, nn.BatchNorm2d):
            model.set_submodule(name, NORMS[architecture.norm](part.num_features))
    return model, features


def _from_library(architecture: Architecture) -> tuple[nn.Module, int]:
    """Builds a model of timm or transformers."""
    name = architecture.name
    if architecture.is_timm:
        timm = import_timm(name)
    elif not architecture.config:
        raise UserError(
            f"{architecture.base_model} cannot be built without its config. Give it as "
            "fine_tune_from=hf:NAME, and leave model.base_model at auto."
        )
    if (architecture.stem, architecture.norm) != ("imagenet", "batch"):
        raise UserError(
            f"{architecture} has its own stem and norm. Leave model.stem and model.norm out."
        )
    if architecture.is_transformers and architecture.config:
        backbone = TransformersBackbone(architecture.config)
        return backbone, backbone.num_features
    options = timm_options(architecture)
    try:
        model = timm.create_model(name, num_classes=0, **options)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise UserError(f"timm cannot build {name}: {first_line(error)}. Pick another.") from error
    if "dynamic_img_size" in options:
        model.register_forward_pre_hook(lambda net, args: _check_patches(args[0], _patch_of(net)))
    return model, getattr(model, "head_hidden_size", None) or model.num_features


def timm_options(architecture: Architecture) -> dict[str, Any]:
    """The arguments with which timm builds this architecture."""
    options = json.loads(architecture.config or "{}") | {"in_chans": architecture.bands}
    if architecture.image_size:
        options["img_size"] = architecture.image_size
    if needs_image_size(architecture.base_model) and size_step(architecture):
        options["dynamic_img_size"] = True
    return options


def size_step(architecture: Architecture) -> int | None:
    """The number that an input's sides must be multiples of. None if only one size works."""
    if architecture.is_transformers and architecture.config:
        values = json.loads(architecture.config)
        if values["model_type"] in _ONE_SIZE:
            return None
        return 1 if values["model_type"] in _ANY_SIZE else max(sides_of(values["patch_size"]))
    if not needs_image_size(architecture.base_model):
        return 1
    patch = _timm_patch(architecture.name, architecture.config)
    # A model built for a size that its patches do not divide works at that size only.
    return patch if patch and not any(x % patch for x in architecture.image_size or ()) else None


@cache
def _timm_patch(name: str, config: str | None) -> int | None:
    """The patch size, or None if timm cannot interpolate this model's position embeddings."""
    options = json.loads(config or "{}")
    try:
        with torch.device("meta"):
            model = import_timm(name).create_model(name, dynamic_img_size=True, **options)
    except (TypeError, RuntimeError):  # no such option, or no support for the meta device
        return None
    return _patch_of(model) if getattr(model, "dynamic_img_size", False) else None


def _patch_of(model: Any) -> int:
    embedding = model.patch_embed  # a hybrid's ratio includes the strides of its convolutions
    return embedding.feat_ratio() if hasattr(embedding, "feat_ratio") else max(embedding.patch_size)


def import_timm(name: str) -> Any:
    """Imports timm, and refuses a name that it does not know."""
    built_in = [SMALL, *TORCHVISION]
    close = difflib.get_close_matches(name, built_in, n=1, cutoff=0.8)
    hint = f" (did you mean {close[0]}?)" if close and close[0] != name else ""
    with needs_extra("hub", f"the backbone {name}{hint}"):
        import timm
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, built_in + timm.list_models(), n=1)
        listed = ", ".join(built_in)
        hint = f"Did you mean {close[0]}?" if close else f"Use a timm name or {listed}."
        raise UserError(f"there is no backbone called {name}. {hint}")
    return timm


def needs_image_size(base_model: str) -> bool:
    """Whether it is a timm model whose weights depend on the size that it is built for."""
    if not Architecture(base_model).is_timm:
        return False
    name = Architecture(base_model).name
    config = import_timm(name).models.get_pretrained_cfg(name.partition(".")[0])
    return bool(config and config.fixed_input_size)


def _check_patches(images: Tensor, patch: int) -> None:
    """Refuses a size that a transformer would silently crop."""
    if odd := [side for side in images.shape[2:] if side % patch]:
        below = odd[0] // patch * patch
        nearest = f"{below} or {below + patch}" if below else patch
        raise UserError(
            f"patches of {patch} px do not divide a side of {odd[0]}; the nearest that works is "
            f"{nearest}"
        )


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
        self.kind = values["model_type"]
        options = {POOLER: values[POOLER]} if POOLER in values else {}
        with quietly():
            build = import_transformers().AutoModel.from_config
            self.model = build(library_config(values), trust_remote_code=False, **options)
        for name, weight in self.model.named_parameters():
            if name.endswith("mask_token"):  # nothing is masked, so it gets no gradient
                weight.requires_grad_(False)
        self._parts = _parts_by_stored_name(self.model)
        self.register_state_dict_post_hook(_to_stored_names)
        self.register_load_state_dict_pre_hook(_to_module_names)

    @property
    def num_features(self) -> int:
        if self.kind == "mobilenet_v2":
            return self.model.conv_1x1.convolution.out_channels
        config = self.model.config
        return config.hidden_sizes[-1] if self.kind in _ANY_SIZE else config.hidden_size

    def forward(self, images: Tensor) -> Tensor:
        config, (height, width) = self.model.config, images.shape[2:]
        options: dict[str, Any] = {}
        if self.kind not in _ANY_SIZE and (height, width) != (own := sides_of(config.image_size)):
            if self.kind in _ONE_SIZE:
                raise UserError(f"it takes {own[0]} x {own[1]} only")
            _check_patches(images, max(sides_of(config.patch_size)))
            if self.kind in INTERPOLATING_ON_REQUEST:
                options["interpolate_pos_encoding"] = True
        if self.kind == "vit_mae":  # it shuffles the patches by this, or else at random
            order = torch.arange(height * width // config.patch_size**2, device=images.device)
            options["noise"] = order.float().expand(images.shape[0], -1)
        output = self.model(images, **options)
        if self.kind == "ijepa":  # it has no class token
            return output.last_hidden_state.mean(dim=1)
        pooled = output.get("pooler_output")
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)


def _parts_by_stored_name(model: nn.Module) -> dict[str, list[str]]:
    """Maps each key of a saved file to the module tensors that are concatenated in it."""
    from transformers.core_model_loading import revert_weight_conversion

    # Applying save_pretrained's conversion to the tensors' indices reveals the mapping.
    names = list(model.state_dict())
    numbers = {name: torch.tensor([number], device="cpu") for number, name in enumerate(names)}
    stored = revert_weight_conversion(model, numbers)
    in_order = sorted(stored, key=lambda name: stored[name].tolist())
    return {name: [names[number] for number in stored[name].tolist()] for name in in_order}


def _to_stored_names(backbone: TransformersBackbone, state: State, prefix: str, *_: Any) -> None:
    own = {key: state.pop(key) for key in list(state) if key.startswith(f"{prefix}model.")}
    for name, parts in backbone._parts.items():
        tensors = [own[f"{prefix}model.{part}"] for part in parts]
        state[prefix + name] = tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _to_module_names(backbone: TransformersBackbone, state: State, prefix: str, *_: Any) -> None:
    found = {name: state.pop(prefix + name) for name in backbone._parts if prefix + name in state}
    for name, tensor in found.items():
        parts = backbone._parts[name]
        pieces = [tensor] if len(parts) == 1 else tensor.chunk(len(parts))
        state.update(zip((f"{prefix}model.{part}" for part in parts), pieces, strict=True))
