"""Writes an export, loads it again, and keeps it only if its features match the source's."""

import json
import os
import shutil
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from simclr.exporters import detectron2
from simclr.exporters.onnx_graph import write_onnx
from simclr.io.console import notice, say
from simclr.io.errors import TrainingError, UserError
from simclr.io.files import refuse_existing, unwritable, write_json
from simclr.io.tensor_files import load_tensors, write_tensors
from simclr.models import backbones, hub
from simclr.models.architecture import DENSENETS, DEPTHS, RESNETS, TORCHVISION, Architecture
from simclr.models.encoder import Encoder
from simclr.models.foreign import POSITIONS, read_foreign
from simclr.models.inspection import State, state_of
from simclr.models.loading import read_weights
from simclr.models.weights import METADATA_KEY, Weights, public_description
from simclr.preprocessing import Preprocessing

_TOLERANCE = 1e-4  # relative to the largest feature
Reloaded = Callable[[Tensor], Tensor]  # from a normalised batch to its features


@torch.no_grad()
def write_export(
    weights: Weights,
    form: str,
    path: Path,
    head: nn.Module | None = None,
    metadata: Mapping[str, str] | None = None,
    rewrite: Callable[[Path], str] | None = None,
) -> None:
    """Writes an export, checks it, and prints how to use it.

    ONNX also takes a `head`, which maps features to a dict of further outputs, and `metadata`.
    `rewrite` may change the file after the check, and returns a comparison to print.
    """
    if form not in (*WRITERS, "onnx"):
        raise UserError(f"there is no format called {form}. Use {', '.join(WRITERS)} or onnx.")
    refuse_existing(path)
    if weights.architecture.readout == DEPTHS and form not in ("onnx", "safetensors"):
        notice(
            f"the {form} format has no multi-layer readout, so it gives the last layer's features"
        )
        weights = weights.with_readout("last")
    encoder = Encoder(weights)  # this also refuses an input size that the network cannot take
    generator, errors = torch.Generator().manual_seed(0), []
    with _draft_beside(path) as draft:
        if form == "onnx":
            pairs = write_onnx(weights, draft, head, metadata or {})
        else:
            reloaded = WRITERS[form](weights, draft)
            height, width, channels = weights.preprocessing.input_shape
            batches = (torch.randn(n, channels, height, width, generator=generator) for n in (1, 3))
            pairs = ((reloaded(images), encoder(images)) for images in batches)
        for found, expected in pairs:
            errors.append(float((found - expected).abs().max()))
            if not errors[-1] <= _TOLERANCE * max(1.0, float(expected.abs().max())):
                raise TrainingError(
                    f"the {form} export's features differ from the source's by {errors[-1]:.2g}, "
                    "so it was not kept. Try --format safetensors."
                )
        compared = f"Loaded again, it gives the source's features to within {max(errors):.1g}."
        compared = rewrite(draft) if rewrite else compared
        written = [path.with_name(file.name) for file in sorted(draft.parent.iterdir())]
    say(f"Wrote {' and '.join(map(str, written))}.")
    say(compared)
    for name, licence in weights.licences.items():
        say(f"It contains or was taught by {name} (licence: {licence}).")
    if form == "detectron2":
        lines = detectron2.config_lines(encoder.backbone, weights.preprocessing, path.resolve())
        say(f"Add these lines to detectron2's config:\n{lines}")
    else:
        _describe_input(weights.preprocessing, form)
    if len(weights.history.fitted_on):
        notice(
            "an export does not list the images that it was trained on, so they cannot be excluded "
            f"from its test scores. To measure accuracy, evaluate {weights.origin} itself"
        )


def _describe_input(preprocessing: Preprocessing, form: str) -> None:
    if form != "onnx":
        say(
            "It takes normalised images: scale the pixels to [0, 1], subtract the mean and divide "
            f"by the std. It was saved for {preprocessing}."
        )
        return
    say(
        "Give it `images` as they are decoded: float32 [N, C, H, W] in [0, 1], at any height and "
        "width. It resizes, crops and normalises them itself."
    )
    if preprocessing.bands:
        say(f"Give it all bands. It selects {', '.join(map(str, preprocessing.bands))}.")
    for kind, key in (("16-bit", "uint16_range"), ("floating-point", "float_range")):
        low, high = getattr(preprocessing, key)
        if (low, high) != getattr(Preprocessing, key):
            say(f"Scale {kind} images so that {low:g} is 0 and {high:g} is 1, and clip nothing.")
    if preprocessing.nodata not in ("auto", "none"):
        say("Fill pixels without data first, with the mean of the rest of their band.")


@contextmanager
def _draft_beside(path: Path) -> Iterator[Path]:
    """Yields a path in a hidden folder. On success, that folder's files move next to `path`."""
    folder = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        folder.mkdir(parents=True)
        yield folder / path.name
        for file in filter(Path.is_file, folder.rglob("*")):
            file.chmod(folder.stat().st_mode & 0o666)  # safetensors makes its files private
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
        # The main file moves last, so that it never exists without the files that it needs.
        drafts = sorted(folder.iterdir(), key=lambda draft: draft.name == path.name)
        for draft in drafts:
            refuse_existing(path.with_name(draft.name))
        for draft in drafts:
            draft.rename(path.with_name(draft.name))
    except OSError as error:
        raise unwritable(path, error) from error
    except SafetensorError as error:  # how it reports a full disk
        raise unwritable(path, OSError(str(error))) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _torchvision(weights: Weights, draft: Path) -> Reloaded:
    stock = _stock_model(weights.architecture, TORCHVISION)
    _write_with_sidecar(_plain_state(weights.build()[0]), weights, draft)
    stock.load_state_dict(load_tensors(draft))
    return stock


def _detectron2(weights: Weights, draft: Path) -> Reloaded:
    stock = _stock_model(weights.architecture, RESNETS)
    if draft.suffix != ".pkl":
        raise UserError("detectron2 knows this format by its suffix. End --out with .pkl.")
    stock.load_state_dict(detectron2.write_pickle(_plain_state(weights.build()[0]), draft))
    write_json(draft.with_suffix(".json"), public_description(weights))
    return stock


def _stock_model(architecture: Architecture, names: tuple[str, ...]) -> nn.Module:
    """torchvision's own network without its classifier, if it is one of `names`."""
    from torchvision.models import get_model

    conditions = {
        "model.base_model=resnet18": architecture.base_model in names,
        "model.stem=imagenet": architecture.stem == "imagenet",
        "model.norm=batch": architecture.norm == "batch",
        "three channels in dataset.input_shape": architecture.bands == 3,
    }
    problem = f"{architecture} is not a stock torchvision model that this format takes"
    _refuse_unless(conditions, problem, recipe="backbone")
    stock = get_model(architecture.base_model)
    setattr(stock, "classifier" if architecture.base_model in DENSENETS else "fc", nn.Identity())
    return stock.eval()


def _safetensors(weights: Weights, draft: Path) -> Reloaded:
    description = public_description(weights)
    plain = "architecture", "preprocessing", "sources"
    metadata = {key: json.dumps(description[key]) for key in plain}
    metadata[METADATA_KEY] = json.dumps(description)
    save_file(_plain_state(weights.build()[0]), draft, metadata)
    return Encoder(replace(read_weights(draft), module=weights.module))


def _legacy(weights: Weights, draft: Path) -> Reloaded:
    """The model.pth of sthalles/SimCLR (2020): a Sequential ResNet and two linear layers."""
    architecture, preprocessing = weights.architecture, weights.preprocessing
    conditions = {
        "model.base_model=resnet18": architecture.base_model in RESNETS,
        "model.stem=imagenet": architecture.stem == "imagenet",
        "model.norm=batch": architecture.norm != "group",
        "model.head_layers=2": getattr(weights.head_shape, "layers", 0) == 2,
        # Zero padding keeps a mean from being folded into the first layer exactly.
        "dataset.mean=0": not any(preprocessing.mean),
        "dataset.std=1": set(preprocessing.std) == {1},
        "three channels in dataset.input_shape": architecture.bands == 3,
    }
    problem = "the legacy layout cannot hold this encoder"
    _refuse_unless(conditions, problem, recipe="classic")
    positions, state = {name: position for position, name in POSITIONS.items()}, OrderedDict()
    for key, tensor in _plain_state(weights.build()[0]).items():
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
    if "transformers" not in architecture.stock_formats:
        raise UserError(
            f"neither transformers nor timm can build {architecture}. Pretrain with "
            "fine_tune_from=hf:NAME or timm:NAME to make one that fits. --format safetensors and "
            "onnx take any encoder."
        )
    if architecture.is_transformers:
        weights = _with_library_defaults(weights)
    write_json(folder / hub.DESCRIPTION, public_description(weights))
    library = "transformers" if architecture.is_transformers else "timm"
    is_square = preprocessing.input_shape[0] == preprocessing.input_shape[1]
    is_exact = preprocessing.resize_like == library and not preprocessing.stored_size
    is_exact &= not preprocessing.squash_above  # the libraries treat long images like any other
    if not (is_exact and (is_square or library == "timm" or preprocessing.crop_mode == "squash")):
        notice(
            f"{library} resizes images differently, so its features will be close to simclr's but "
            f"not equal. Given as --ckpt, the folder gives equal ones, thanks to {hub.DESCRIPTION}."
        )
    if library == "timm":
        return _write_timm(weights, folder).eval()
    backbone: Any = weights.build()[0]
    with backbones.quietly():
        backbone.model.save_pretrained(folder)
        hub.processor_for(preprocessing).save_pretrained(folder)
    return hub.read_library_folder(folder).build()[0].eval()


def _with_library_defaults(weights: Weights) -> Weights:
    """Changes a ViT so that `AutoModel` gives its features without any further arguments."""
    values, state = json.loads(weights.architecture.config or "{}"), dict(weights.backbone)
    height, width, _ = weights.preprocessing.input_shape
    must_ask = values["model_type"] in backbones.INTERPOLATING_ON_REQUEST
    must_interpolate = must_ask and backbones.sides_of(values["image_size"]) != (height, width)
    if must_interpolate and height != width:  # the library assumes a square of stored positions
        notice("the input is not square, so call the model with interpolate_pos_encoding=True")
    elif must_interpolate:
        backbone: Any = weights.build()[0]
        no_tokens = torch.empty(1, 0, backbone.num_features)
        positions = backbone.model.embeddings.interpolate_pos_encoding(no_tokens, height, width)
        (key,) = (key for key in state if "position_embedding" in key)
        state[key] = positions.detach().reshape(*state[key].shape[:-2], *positions.shape[-2:])
        values["image_size"] = height
    if not values.get(backbones.POOLER, True):  # add an identity, or the library adds a random one
        size = values["hidden_size"]
        values |= {backbones.POOLER: True, "pooler_act": "linear", "pooler_output_size": size}
        state |= {"pooler.dense.weight": torch.eye(size), "pooler.dense.bias": torch.zeros(size)}
    architecture = replace(weights.architecture, config=json.dumps(values, sort_keys=True))
    return replace(weights, architecture=architecture, backbone=state)


def _write_timm(weights: Weights, folder: Path) -> nn.Module:
    architecture, preprocessing = weights.architecture, weights.preprocessing
    timm, (backbone, features) = backbones.import_timm(architecture.name), weights.build()
    height, width, channels = preprocessing.input_shape
    stated = {
        "input_size": (channels, height, width),
        "mean": preprocessing.mean,
        "std": preprocessing.std,
        "crop_pct": preprocessing.center_crop,
        "crop_mode": hub.library_crop_mode(preprocessing),
        "interpolation": preprocessing.interpolation,
        "num_classes": 0,
    }
    config = {"architecture": architecture.name.partition(".")[0], "num_classes": 0}
    config |= {"num_features": features, "model_args": backbones.timm_options(architecture)}
    write_json(folder / hub.CONFIG, config | {"pretrained_cfg": stated})
    save_file(_plain_state(backbone), folder / hub.TENSORS, {"format": "pt"})
    return timm.create_model(f"local-dir:{folder}", pretrained=True)


def _plain_state(backbone: nn.Module) -> State:
    """The backbone's tensors, contiguous and in the order in which the network defines them."""
    state = state_of(backbone)
    return {key: value.clone(memory_format=torch.contiguous_format) for key, value in state.items()}


def _write_with_sidecar(state: State, weights: Weights, draft: Path) -> None:
    if draft.suffix == ".json":
        raise UserError(
            f"{draft.name} is the name of the export's own description. End --out with .pth."
        )
    write_tensors(state, draft)
    write_json(draft.with_suffix(".json"), public_description(weights))


def _refuse_unless(conditions: dict[str, bool], problem: str, recipe: str) -> None:
    if needed := [setting for setting, holds in conditions.items() if not holds]:
        raise UserError(
            f"{problem}. Pretrain with {', '.join(needed)} to make one that fits. "
            f"--config {recipe} sets these. --format safetensors and onnx take any encoder."
        )


# Each writer saves its export, and returns it loaded again.
WRITERS: dict[str, Callable[[Weights, Path], Reloaded]] = {
    "torchvision": _torchvision,
    "detectron2": _detectron2,
    "safetensors": _safetensors,
    "legacy": _legacy,
    "transformers": _library_folder,
}
