"""Reads timm and transformers models, from the Hugging Face hub or a folder, running no code."""

import difflib
import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast
from urllib.error import URLError

import torch
from PIL import Image
from torch import nn

from simclr.images.spec import CropMode, Interpolation
from simclr.io.clock import waiting
from simclr.io.errors import UserError, first_line, needs_extra
from simclr.io.files import read_text
from simclr.models import backbones
from simclr.models.architecture import HF_PREFIX, RESNETS, TIMM_PREFIX, Architecture
from simclr.models.backbones import POOLER, import_timm, import_transformers, quietly, sides_of
from simclr.models.downloads import CARD, UNKNOWN, HubFiles, HubUnreachableError, stated_licence
from simclr.models.inspection import refuse_differences, state_of
from simclr.models.weights import Kind, Weights, read_description, read_tensor_file
from simclr.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing

CONFIG, DESCRIPTION, TENSORS = "config.json", "simclr.json", "model.safetensors"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_PICKLE, _INDEX = "pytorch_model.bin", ".index.json"  # an index lists the shards of large weights
_DEFAULT_SIDE = 224
# Image processors that only resize, crop, rescale and normalise.
_PLAIN = ("Beit", "Bit", "CLIP", "ConvNext", "DINOv3ViT", "DeiT", "MobileNetV2", "Siglip", "ViT")
_NORMALISATIONS = {  # of the model types that never use ImageNet's
    "clip": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "siglip": ((0.5,) * 3,) * 2,
}
_CONVNEXT_SQUASHES_FROM = 384
_OPTIONAL_POOLER = ("deit", "vit")  # without a trained pooler, these give their class token
# Arguments of timm.create_model that this package sets itself.
_OUR_TIMM_ARGUMENTS = {"num_classes", "in_chans", "img_size", "dynamic_img_size"}


@contextmanager
def _fetching(ckpt: str) -> Iterator[None]:
    """Keeps the random state, and turns an error of the hub or of a library into a UserError."""
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except UserError:
        raise
    except Exception as error:  # the libraries have many errors of their own
        raise _explained(error, ckpt) from error


def _explained(error: BaseException, ckpt: str) -> UserError:
    with needs_extra("hub", ckpt):
        from huggingface_hub import errors

    # The libraries wrap the hub client's errors, so all causes are searched, specific ones first.
    messages = {
        errors.GatedRepoError: (
            f"{ckpt} is gated. Accept its terms on its page at huggingface.co, then log in with "
            "`hf auth login` or set HF_TOKEN."
        ),
        errors.RevisionNotFoundError: (
            f"{ckpt} names a revision, or is pinned to one, that the hub does not have. After an "
            "@, give one of the model's branches, tags or commits."
        ),
        (errors.RepositoryNotFoundError, errors.HFValidationError): (
            f"the hub has no model called {ckpt}. Check the spelling, as in "
            "hf:facebook/dinov2-small. For a private model, set HF_TOKEN."
        ),
    }
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    for kinds, message in messages.items():
        if any(isinstance(cause, kinds) for cause in causes):
            return UserError(message)
    failures = errors.HTTPError, errors.FileMetadataError, ConnectionError, TimeoutError, URLError
    if failure := next((cause for cause in causes if isinstance(cause, failures)), None):
        return HubUnreachableError(
            f"the hub is out of reach, or did not give {ckpt} ({first_line(failure)}). Check the "
            "network, HF_HUB_OFFLINE and HF_TOKEN, or point HF_HOME at an earlier download."
        )
    if "loading state_dict" in str(error):
        return UserError(
            f"the weights of {ckpt} do not fit the network that its {CONFIG} describes. Build it "
            "in Python as its page shows, and give that module as `model` or as `ckpt`."
        )
    return UserError(
        f"cannot load {ckpt}: {first_line(error)}. Fetch or copy it again, or use another."
    )


def _preprocessing_of(processor: Any, channels: int, origin: str) -> Preprocessing:
    """Translates a transformers image processor into our preprocessing."""
    kind = type(processor).__name__.partition("ImageProcessor")[0]
    is_plain = kind in _PLAIN and processor.do_resize and not getattr(processor, "do_pad", False)
    geometry = _geometry(processor, kind) if is_plain else None
    stated = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    # The library scales bytes, and we scale values in [0, 1].
    scale = round(255 * processor.rescale_factor, 6) if processor.do_rescale else 255
    per_channel = (x if isinstance(x, list | tuple) else [x] * channels for x in stated)
    mean, std = (tuple(x / scale for x in each) for each in per_channel)
    if geometry is None or (len(mean), len(std)) != (channels, channels):
        raise UserError(
            f"the {type(processor).__name__} of {origin} does more than resize {channels}-channel "
            "images to one size, so its features cannot be reproduced. Give a copy of the folder "
            "without its preprocessor_config.json, and set dataset.input_shape, "
            "dataset.center_crop, dataset.mean and dataset.std."
        )
    (height, width), fraction, crop_mode = geometry
    return Preprocessing(
        (height, width, channels),
        mean,
        std,
        center_crop=fraction,
        resize_like="transformers",
        crop_mode=crop_mode,
        interpolation=cast(Interpolation, Image.Resampling(processor.resample).name.lower()),
    )


def _geometry(processor: Any, kind: str) -> tuple[tuple[int, int], float, CropMode] | None:
    """The final size, the fraction that the crop keeps, and the crop mode."""
    size, crop = processor.size, processor.crop_size if processor.do_center_crop else None
    if kind == "ConvNext" and (side := size.shortest_edge) and not crop:
        if side >= _CONVNEXT_SQUASHES_FROM:
            return (side, side), 1.0, "squash"
        return (side, side), side / int(side / processor.crop_pct), "center"
    if size.height and size.width:
        crop = crop or size
        if crop.height * size.width == crop.width * size.height:
            return (crop.height, crop.width), crop.height / size.height, "squash"
    elif size.shortest_edge and not size.longest_edge and crop and crop.height == crop.width:
        return (crop.height, crop.width), crop.height / size.shortest_edge, "center"
    return None


def library_crop_mode(preprocessing: Preprocessing) -> CropMode:
    """The crop mode of timm or transformers that comes closest to this preprocessing."""
    return "squash" if preprocessing.squash_above == 1 else preprocessing.crop_mode


def processor_for(preprocessing: Preprocessing) -> Any:
    """The transformers image processor that comes closest to this preprocessing."""
    height, width, channels = preprocessing.input_shape
    rows, columns = (int(side / preprocessing.center_crop + 1e-6) for side in (height, width))
    keeps_aspect = library_crop_mode(preprocessing) == "center" and height == width
    return import_transformers().BitImageProcessor(
        size={"shortest_edge": rows} if keeps_aspect else {"height": rows, "width": columns},
        crop_size={"height": height, "width": width},
        resample=Image.Resampling[preprocessing.interpolation.upper()],
        image_mean=list(preprocessing.mean),
        image_std=list(preprocessing.std),
        do_convert_rgb=channels == 3,
    )


@dataclass(frozen=True)
class _Repository:
    """A model's folder. For a model on the hub, `files` fills it."""

    source: Path
    origin: str  # as the user named it
    files: HubFiles | None = None
    keep_pooler: bool = False  # even if it looks untrained

    def read(self) -> Weights:
        """Reads the model with the library that its config is for."""
        with _fetching(self.origin):
            stated = json.loads(read_text(self.source / CONFIG))
            if "architecture" in stated:
                weights = self._read_timm(stated)
            else:
                with quietly():
                    weights = self._read_transformers(_vision_values(stated, self.origin))
        if self.files:
            return replace(weights, sources={self.origin: self.files.licence()})
        # Exports show this name. Only a folder with a model card is taken to have a public one.
        card, licence = self.source / CARD, UNKNOWN
        name = self.source.absolute().name if card.is_file() else f"a {weights.architecture}"
        with suppress(Exception):  # a model loads even if its card cannot be parsed
            licence = stated_licence(card)
        return replace(weights, sources={name: licence})

    def _read_timm(self, stated: dict[str, Any]) -> Weights:
        family, arguments = stated["architecture"], stated.get("model_args") or {}
        timm, name = import_timm(family), f"local-dir:{self.source}"
        if self.files:
            _timm_file(self.files, stated.get("pretrained_cfg", stated).get("hf_hub_filename"))
        # Load the checkpoint's classifier too, or timm would ignore weights that do not fit.
        try:
            model = timm.create_model(name, pretrained=True)
        except RuntimeError as error:
            if "blocks.0.ls1.gamma" not in str(error).partition("Unexpected key")[2]:
                raise
            arguments = arguments | {"init_values": 1.0}  # UNI's config omits its LayerScale
            model = timm.create_model(name, pretrained=True, init_values=1.0)
        model.reset_classifier(0)
        kept = {key: value for key, value in arguments.items() if key not in _OUR_TIMM_ARGUMENTS}
        return _timm_weights(model, family, kept, self.origin)

    def _read_transformers(self, values: dict[str, Any]) -> Weights:
        model, channels = self._load_model(values), values.get("num_channels", 3)
        if values["model_type"] in _OPTIONAL_POOLER:
            values[POOLER] = model.pooler is not None
        if is_stated := self._has_processor():
            processor = import_transformers().AutoImageProcessor.from_pretrained(
                self.source, trust_remote_code=False
            )
            preprocessing = _preprocessing_of(processor, channels, self.origin)
        else:
            size = sides_of(values.get("image_size", _DEFAULT_SIDE))
            kind = values["model_type"].removesuffix("_vision_model")
            usual = _NORMALISATIONS.get(kind, (IMAGENET_MEAN, IMAGENET_STD))
            mean, std = usual if channels == 3 else ((0.5,) * channels,) * 2
            preprocessing = Preprocessing((*size, channels), mean, std, resize_like="transformers")
        config = json.dumps(values, sort_keys=True)
        with torch.device("meta"):
            backbone = backbones.TransformersBackbone(config)
        backbone.model = model
        architecture = Architecture(HF_PREFIX + values["model_type"], channels, config=config)
        weights = Weights(architecture, preprocessing, state_of(backbone), origin=self.origin)
        return replace(weights, kind=Kind.PUBLIC, is_preprocessing_assumed=not is_stated)

    def _load_model(self, values: dict[str, Any]) -> Any:
        """Loads a transformers model, and refuses weights that do not fit it."""
        names = TENSORS, TENSORS + _INDEX, _PICKLE, _PICKLE + _INDEX
        if self.files and (file := self.files.require(*names)).name.endswith(_INDEX):
            for shard in sorted(set(json.loads(read_text(file))["weight_map"].values())):
                self.files.require(shard)
        model, report = import_transformers().AutoModel.from_pretrained(
            self.source,
            config=backbones.library_config(values),
            dtype=torch.float32,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # they are refused below, by name
            output_loading_info=True,
        )
        missing = {key for key in report["missing_keys"] if not key.endswith("_tracked")}
        if values["model_type"] in _OPTIONAL_POOLER:
            pooler = set(model.pooler.state_dict(prefix="pooler."))
            # The library gives a checkpoint that lacks a pooler a random one, with a bias of zero,
            # and saves that too. Any training moves the bias.
            if pooler <= missing or not (self.keep_pooler or model.pooler.dense.bias.any()):
                model.pooler, missing = None, missing - pooler
        faults = {
            "missing": sorted(missing),
            "unexpected": sorted(k for k in report["unexpected_keys"] if _belongs_in(model, k)),
            "of another shape": sorted(key for key, *_ in report["mismatched_keys"]),
        }
        refuse_differences(faults, f"the weights of {self.origin} do not fit its {CONFIG}")
        return model

    def _has_processor(self) -> bool:
        if not self.files:
            return any((self.source / name).is_file() for name in _PROCESSOR_FILES)
        try:
            with _fetching(self.origin):
                return bool(self.files.find(*_PROCESSOR_FILES))
        except HubUnreachableError as error:
            raise HubUnreachableError(
                f"{self.origin} was downloaded without {_PROCESSOR_FILES[0]}, and the hub is out "
                "of reach, so its preprocessing is not known. Load it once with a connection. If "
                f"it has no such file, give its folder: {self.source}"
            ) from error


def _vision_values(stated: dict[str, Any], origin: str) -> dict[str, Any]:
    """The config of the image encoder. Refuses a model type that is not supported."""
    kind, supported = stated.get("model_type"), [*backbones.MODEL_TYPES, *backbones.VISION_TOWERS]
    if "quantization_config" in stated:
        raise UserError(f"{origin} is quantised. Give the model that it was made from.")
    if kind not in supported:
        fault = "is not an image encoder that simclr knows"
        if "auto_map" in stated:
            fault = "needs code of its own, and no remote code is run"
        raise UserError(
            f"{origin} (model type {kind}) {fault}. Use a model of one of these types: "
            f"{', '.join(sorted(supported))}; or {TIMM_PREFIX}NAME."
        )
    if kind in backbones.VISION_TOWERS:
        stated = stated.get("vision_config", {}) | {"model_type": backbones.VISION_TOWERS[kind]}
    unmasked = {"mask_ratio": 0.0} if kind == "vit_mae" else {}
    return backbones.architecture_values(stated | unmasked)


def _belongs_in(model: Any, key: str) -> bool:
    """Whether a weight belongs to the encoder, and not to a head, a decoder or a text tower."""
    inner = key.removeprefix(f"{model.base_model_prefix}.").removeprefix("vision_model.")
    parts = {name.partition(".")[0] for name, _ in model.named_parameters()}
    is_unused = key.endswith(("mask_token", "position_ids", "relative_position_index"))
    return any(each.partition(".")[0] in parts for each in (key, inner)) and not is_unused


def read_library_folder(folder: Path) -> Weights:
    """Reads a transformers or timm folder, and the description in it if it is our export."""
    origin, description = str(folder), read_description(folder / DESCRIPTION)
    if not description and (folder / DESCRIPTION).exists():
        raise UserError(f"{folder / DESCRIPTION} is damaged. Copy it again, or remove it.")
    if description and not description["architecture"]["base_model"].startswith(HF_PREFIX):
        tensors = {"backbone": read_tensor_file(folder / TENSORS), "head": {}}
        return Weights.from_content(description | tensors, origin)
    found = _Repository(folder, origin, keep_pooler=bool(description)).read()  # as it was exported
    if not description:
        return found
    described = found.described_by(description)
    # Our preprocessing has more detail, so it is used unless the library's file was since edited.
    ours, channels = described.preprocessing, found.architecture.bands
    written = _preprocessing_of(processor_for(ours), channels, origin)
    is_current = found.is_preprocessing_assumed or written == found.preprocessing
    return described if is_current else replace(described, preprocessing=found.preprocessing)


def read_hub(ckpt: str) -> Weights:
    """Reads `timm:NAME`, or a repository: `hf:`, `timm:hf-hub:` or `timm:local-dir:` and a name."""
    name, _, revision = ckpt.partition(":")[2].partition("@")
    if ckpt.startswith(TIMM_PREFIX):
        if not name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
            return _read_timm(name, revision, ckpt)
        name = name.partition(":")[2]
    if not (name and (folder := Path(name).expanduser()).is_dir()):
        with _fetching(ckpt):
            files = HubFiles(name, revision, ckpt)
            return _Repository(files.require(CONFIG).parent, ckpt, files).read()
    if revision:  # the libraries would take the folder, and ignore the revision
        raise UserError(f"{name} is a folder here, which has no revisions. Leave out @{revision}.")
    return read_library_folder(folder)


def _read_timm(name: str, revision: str, ckpt: str) -> Weights:
    timm = import_timm(name)
    family = name.partition(".")[0]
    published = [each for each in timm.list_pretrained() if each.partition(".")[0] == family]
    if not published or ("." in name and name not in published):
        close = difflib.get_close_matches(name, published or timm.list_pretrained(), 1, cutoff=0)
        raise UserError(f"timm has no weights called {name}. Did you mean {TIMM_PREFIX}{close[0]}?")
    config, overlay = timm.models.get_pretrained_cfg(name), {}
    with _fetching(ckpt):
        files = config.hf_hub_id and HubFiles(config.hf_hub_id, revision, ckpt)
        if files:
            file = _timm_file(files, config.hf_hub_filename)
            overlay = {"file": str(file), "custom_load": config.custom_load == "hf"}
        with nullcontext() if files else waiting():  # timm fetches a few models from elsewhere
            model = timm.create_model(name, True, pretrained_cfg_overlay=overlay, num_classes=0)
    sources = {ckpt: files.licence() if files else UNKNOWN}
    return replace(_timm_weights(model, name, {}, ckpt), sources=sources)


def _timm_file(files: HubFiles, name: str | None) -> Path:
    """Downloads a timm model's weights, as safetensors if the repository has them so."""
    name = name or _PICKLE
    return files.require(name.replace("pytorch_", "").replace(".bin", ".safetensors"), name)


def _timm_weights(model: nn.Module, name: str, arguments: dict[str, Any], origin: str) -> Weights:
    preprocessing, family = timm_preprocessing(model), name.partition(".")[0]
    height, width, channels = preprocessing.input_shape
    # timm's plain ResNets are torchvision's, key for key.
    base_model = family if family in RESNETS and not arguments else TIMM_PREFIX + name
    image_size = (height, width) if backbones.needs_image_size(base_model) else None
    config = json.dumps(arguments, sort_keys=True) if arguments else None
    architecture = Architecture(base_model, channels, image_size=image_size, config=config)
    return Weights(architecture, preprocessing, state_of(model), origin=origin, kind=Kind.PUBLIC)


def timm_preprocessing(model: nn.Module) -> Preprocessing:
    """The preprocessing that a timm model states."""
    from timm.data import resolve_data_config

    config = resolve_data_config(model=model)
    channels, height, width = config["input_size"]
    return Preprocessing(
        (height, width, channels),
        tuple(config["mean"]),
        tuple(config["std"]),
        center_crop=config["crop_pct"],  # above 1, the image is padded
        resize_like="timm",
        crop_mode=config["crop_mode"],
        interpolation=config["interpolation"],
    )
