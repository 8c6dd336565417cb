"""The rules behind pretraining's `auto` settings.

A short run learns most from many cheap steps, and a long one can afford a better network and larger
views. The rules use nominal speeds, not measured ones, so that one command always gives one plan.
"""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from simclr.config.fields import if_auto
from simclr.config.layers import flatten, from_python, load_settings
from simclr.config.schema import DEFAULT_STUDENT, PretrainSettings, ResolvedAugment
from simclr.data.image_set import ImageSet
from simclr.engine import planning
from simclr.io.console import notice
from simclr.io.errors import UserError
from simclr.model import ResNetSimCLR
from simclr.models.architecture import DEPTHS, SMALL, Architecture
from simclr.models.backbones import size_step
from simclr.models.input_size import flops_per_pixel
from simclr.models.weights import Weights
from simclr.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from simclr.training.inputs import EncoderSource

# The input

_MAX_CPU_SIDE, _MAX_CUDA_SIDE = 64, 224


def max_input_side(device: torch.device) -> int:
    return _MAX_CUDA_SIDE if device.type == "cuda" else _MAX_CPU_SIDE


# The size of resnet_small

_NOMINAL_SECONDS = 180  # assumed for a run whose length is in epochs or steps
_FP32_SPEED, _GPU_SPEEDS = 0.4, {"mps": 2, "cuda": 100}  # relative to two cores in bf16
# The stem keeps the full resolution up to the first side. Up to the second it does so only if the
# views are close-ups, which are small crops at full resolution.
_FULL_RESOLUTION_SIDE, _CLOSE_UP_SIDE = 40, 64
_WIDTH_AT_ONE_MINUTE, _MIN_WIDTH, _MAX_WIDTH = 52, 32, 192
_WIDTH_STEP = 16  # the size of a vector register: a width of 56 is no faster than 64
_EXTRA_LAYERS, _EXTRA_LAYERS_FROM_SECONDS, _MIN_WIDTH_WITH_EXTRA_LAYERS = 2, 600, 64


def small_stem(settings: PretrainSettings, side: int) -> str:
    is_auto = settings.augment.crop_scale == settings.augment.view_scale == "auto"
    has_close_ups = is_auto and "augment" not in settings.own_parts
    limit = _CLOSE_UP_SIDE if has_close_ups else _FULL_RESOLUTION_SIDE
    return "small" if side <= limit else "imagenet"


def extra_layers(settings: PretrainSettings, side: int, stem: str, device: torch.device) -> int:
    """Long and guided runs get a deeper network, but only under Muon, for which that was tuned."""
    needed = _EXTRA_LAYERS_FROM_SECONDS * _relative_cost(side, stem, _CLOSE_UP_SIDE)
    if settings.optimizer != "muon":
        return 0
    is_long = _compute_seconds(settings, device) >= needed
    return _EXTRA_LAYERS if is_long else int(settings.is_guided)


def width(
    settings: PretrainSettings, side: int, stem: str, extra: int, device: torch.device
) -> int:
    minutes = _budget(settings, side, stem, extra, device) / 60
    ideal = _WIDTH_STEP * round(_WIDTH_AT_ONE_MINUTE * minutes**0.2 / _WIDTH_STEP)
    least = _MIN_WIDTH_WITH_EXTRA_LAYERS if extra >= _EXTRA_LAYERS else _MIN_WIDTH
    return int(np.clip(ideal, least, _MAX_WIDTH))


def _compute_seconds(settings: PretrainSettings, device: torch.device) -> float:
    """The seconds that two cores in bf16 would need for the run's compute."""
    if not settings.max_minutes:
        return _NOMINAL_SECONDS
    cpu_speed = torch.get_num_threads() / 2 * (1 if settings.precision == "bf16" else _FP32_SPEED)
    return 60 * settings.max_minutes * _GPU_SPEEDS.get(device.type, cpu_speed)


def _relative_cost(side: int, stem: str, reference_side: int) -> float:
    """The cost of an image, relative to one of `reference_side` with the small stem."""
    first_map = side if stem == "small" else side / 2
    return max(1, first_map / reference_side) ** 2


def _budget(
    settings: PretrainSettings, side: int, stem: str, extra: int, device: torch.device
) -> float:
    """The seconds that would give the same number of steps at 32 px and without extra layers."""
    return _compute_seconds(settings, device) / _relative_cost(side, stem, 32) / (1 + extra)


# The views

_VIEW_SCALES = {120: 0.5, 1200: 0.625, math.inf: 0.75}  # by the largest budget, in seconds
_CLOSE_UP_REDUCTION = 0.125  # of the view scale
_SMALL_NETWORK_CROPS = (0.2, 1.0)
_MIN_VIEW_SIDE, _MIN_PATCHES_PER_SIDE = 16, 4


def resolve_augment(
    settings: PretrainSettings,
    architecture: Architecture,
    shape: tuple[int, int, int],
    device: torch.device,
) -> ResolvedAugment:
    """On a CPU, views smaller than the input give more steps in the same time."""
    augment, (height, width, _) = settings.augment, shape
    if augment.quarter_turns and height != width:
        raise UserError(
            f"augment.quarter_turns needs a square input, and dataset.input_shape is {height} x "
            f"{width}. Change one of the two."
        )
    if architecture.base_model == SMALL:
        scale = _small_network_view_scale(settings, architecture, max(height, width), device)
        # A crop is shrunk by half at most, so that views keep the detail that evaluation sees.
        area = min(1, 2 * if_auto(augment.view_scale, scale)) ** 2
        least, most = (round(share * area, 4) for share in _SMALL_NETWORK_CROPS)
        return ResolvedAugment.of(augment, min(height, width), scale, (least, most))
    scale = 1.0
    is_adapting = settings.model.train_blocks != "all" and device.type == "cpu" and height == width
    if is_adapting and (patch := size_step(architecture) or 1) > 1:
        # A transformer adapts as well on half the side, at under a third of the cost.
        scale = min(1.0, max(_MIN_PATCHES_PER_SIDE, height // (2 * patch)) * patch / height)
    return ResolvedAugment.of(augment, min(height, width), scale)


def _small_network_view_scale(
    settings: PretrainSettings, architecture: Architecture, side: int, device: torch.device
) -> float:
    stem = architecture.stem
    budget = _budget(settings, side, stem, architecture.extra_layers, device)
    scale = next(scale for limit, scale in _VIEW_SCALES.items() if budget <= limit)
    if stem == "small" and side > _FULL_RESOLUTION_SIDE and settings.augment.crop_scale == "auto":
        scale -= _CLOSE_UP_REDUCTION
    view_side = max(_MIN_VIEW_SIDE, 4 * math.ceil(side * scale / 4))  # it is pooled by 2 twice
    return round(min(1, view_side / side), 4)


# The optimizer and the length

SMALL_ADAM_BETAS = (0.7, 0.95)  # a run of a few hundred steps needs a short memory
# The learning rate, relative to that of a stock ResNet from scratch.
_SMALL_LR_FACTOR, _SMALL_ADAM_LR_FACTOR, _PRETRAINED_LR_FACTOR = 5, 15, 0.2
# Without CUDA, `epochs: auto` trains on this many images, which takes a few minutes.
_FP32_IMAGES, _BF16_IMAGES, _MPS_IMAGES, _MAX_EPOCHS = 70_000, 160_000, 300_000, 200
# With CUDA it trains for the paper's 100 epochs, within these limits.
_CUDA_EPOCHS, _MAX_CUDA_EPOCHS, _CUDA_STEPS = 100, 1000, (2_000, 20_000)
_START_SHARE = 0.4


def is_small_under_adam(settings: PretrainSettings) -> bool:
    """Whether Adam trains all of resnet_small, which has its own learning rate and betas."""
    model = settings.model
    return (model.base_model, model.train_blocks, settings.optimizer) == (SMALL, "all", "adam")


def workload(
    settings: PretrainSettings,
    network: ResNetSimCLR,
    example: torch.Tensor,
    images: int,
    side: int,
    device: torch.device,
) -> planning.Workload:
    """The default batch size, learning rate and length."""
    factor: float = _SMALL_LR_FACTOR if settings.model.base_model == SMALL else 1
    if is_small_under_adam(settings):
        factor = _SMALL_ADAM_LR_FACTOR
    if settings.fine_tune_from:
        factor *= _PRETRAINED_LR_FACTOR
    batch = 128 if device.type != "cuda" else 512 if side <= _MAX_CPU_SIDE else 256
    lr = planning.default_learning_rate(settings, factor)
    epochs = partial(default_epochs, images, device, settings.precision)
    return planning.Workload(network, example, images, batch, lr, epochs)


def default_epochs(images: int, device: torch.device, precision: str, per_epoch: int) -> float:
    """The length for `epochs: auto`. On a large data set it is part of an epoch."""
    if device.type != "cuda":
        return min(_default_images(device, precision) / images, _MAX_EPOCHS)
    steps = np.clip(_CUDA_EPOCHS * per_epoch, *_CUDA_STEPS)
    return min(float(steps) / per_epoch, _MAX_CUDA_EPOCHS)


def describe_default_length(device: torch.device, precision: str) -> str:
    if device.type == "cuda":
        return "{} epochs, or about {:,} to {:,} steps".format(_CUDA_EPOCHS, *_CUDA_STEPS)
    return f"up to about {_default_images(device, precision):,} images; max_minutes sets a time"


def _default_images(device: torch.device, precision: str) -> int:
    on_cpu = _BF16_IMAGES if precision == "bf16" else _FP32_IMAGES
    return on_cpu if device.type == "cpu" else _MPS_IMAGES


def start_share(settings: PretrainSettings, weights: Weights | None) -> float:
    """A public encoder forgets what it knew of photos as it adapts, so its start is mixed back in.

    On tiles, whose views are flipped vertically, it has little to forget.
    """
    is_public = weights and weights.kind.has_public_base
    is_adapting = is_public and settings.model.train_blocks != "all"
    is_photos = not settings.augment.vertical_flip_probability
    return if_auto(settings.start_share, _START_SHARE if is_adapting and is_photos else 0.0)


# A teacher and labels

TEACHER_FRACTION = 0.3  # of `max_minutes`, for computing the teacher's features
_TEACHER_IMAGES = {"cpu": 5_000, "mps": 10_000, "cuda": 200_000}  # without a time limit
_MAX_TEACHER_IMAGES = 1_000_000
_FLOPS = 3e11  # a second, on two cores in bf16
_MIN_TEACHER_SIDE, _UPSCALING = 112, 2  # enlarging an image beyond twice its size gains little
_STUDENT_SIDES = {240: 128, 1800: 160, math.inf: 224}  # by the largest budget, in seconds
_STUDENT_BLOCKS = 8  # are trained on a CPU. The earlier ones are slow, and suit any image


def max_teacher_images(settings: PretrainSettings, device: torch.device) -> int:
    most = _MAX_TEACHER_IMAGES if settings.max_minutes else _TEACHER_IMAGES[device.type]
    return if_auto(settings.teacher_images, most)


def teacher_side(
    settings: PretrainSettings,
    teachers: Sequence[Weights],
    images: ImageSet,
    count: int,
    device: torch.device,
) -> int:
    """The largest side at which the teachers have time for `count` images, within their own."""
    own = min(each.preprocessing.input_shape[0] for each in teachers)
    flops = TEACHER_FRACTION * _compute_seconds(settings, device) * _FLOPS / count
    affordable = math.sqrt(flops / sum(map(flops_per_pixel, teachers)))
    return int(min(own, max(_MIN_TEACHER_SIDE, min(affordable, _UPSCALING * images.typical_side))))


def student_side(settings: PretrainSettings, images: ImageSet, device: torch.device) -> int:
    budget = _compute_seconds(settings, device)
    affordable = next(side for limit, side in _STUDENT_SIDES.items() if budget <= limit)
    return min(affordable, max(min(_STUDENT_SIDES.values()), _UPSCALING * images.typical_side))


def guided_defaults(
    settings: PretrainSettings, has_pretrained_student: bool, device: torch.device
) -> dict[str, Any]:
    """The settings that suit the network of a run with a teacher or labels, by dotted key."""
    is_cuda = device.type == "cuda"
    batch = {} if is_cuda else {"batch_size": 64}
    if has_pretrained_student:
        return batch | {
            "fine_tune_from": DEFAULT_STUDENT,
            "learning_rate": 7e-4,
            "start_share": 0,
            "model.train_blocks": "all" if is_cuda else _STUDENT_BLOCKS,
            "model.readout": DEPTHS,
            "augment.view_scale": 1 if is_cuda else 0.75,
            "augment.crop_scale": (0.4, 1),
            "augment.blur_probability": 0,
        }
    if settings.fine_tune_from or "model" in settings.own_parts:
        return {}
    is_small = settings.model.base_model == SMALL or (
        settings.model.base_model == "auto" and not is_cuda
    )
    small = batch | {"augment.views": 4, "loss.teacher_weight": 1}
    return _muon_if_free(settings) | (small if is_small else {})


def _muon_if_free(settings: PretrainSettings) -> dict[str, Any]:
    """A learning rate or a weight decay that is set alone is meant for Adam."""
    is_free = settings.learning_rate == settings.weight_decay == "auto"
    return {"optimizer": "muon"} if is_free and not settings.coupled_weight_decay else {}


# A backbone for detection and segmentation

STOCK_BACKBONE = "resnet18"
_DENSE_SIDES = {"cpu": (64, 224), "mps": (64, 224), "cuda": (64, 448)}  # the least and the most
_MIN_DENSE_VIEW_SIDE, _STRIDE = 64, 32


def dense_defaults(
    settings: PretrainSettings, start: Weights | None, size: tuple[int, int], device: torch.device
) -> dict[str, Any]:
    """The settings for dense tasks on images of this size, by dotted key.

    Views are crops at nearly the images' own scale, and keep most of the colour and brightness,
    which often tell a surface's class.
    """
    is_cuda, is_pretrained = device.type == "cuda", bool(start) or "model" in settings.own_parts
    # From scratch, a CPU needs many cheap steps. The crops must be large enough to overlap.
    fraction, crops = (1 / 2, (0.2, 0.42)) if is_cuda or is_pretrained else (1 / 3, (0.1, 0.3))
    defaults: dict[str, Any] = {
        "dataset.s": 0.1,
        "augment.hue": 0,
        "augment.saturation": 0,
        "augment.crop_scale": crops,
        "augment.grey_probability": 0,
        "augment.blur_probability": 0,
        "batch_size": 16 if is_pretrained and not is_cuda else 128,
        "loss.teacher_weight": 200,  # a cosine distance has far smaller gradients than NT-Xent
    }
    side = int(np.clip(_STRIDE * round(min(size) / _STRIDE), *_DENSE_SIDES[device.type]))
    name = if_auto(settings.model.base_model, STOCK_BACKBONE)
    architecture = start.architecture if start else Architecture(name)
    if size_step(architecture) == 1:
        bands = settings.dataset.bands
        channels = architecture.bands if start or bands == "auto" else len(bands)
        if settings.dataset.input_shape != "auto":
            side, channels = min(settings.dataset.input_shape[:2]), settings.dataset.input_shape[2]
        view_side = max(_MIN_DENSE_VIEW_SIDE, _STRIDE * round(fraction * side / _STRIDE))
        defaults["dataset.input_shape"] = side, side, channels
        defaults["augment.view_scale"] = min(1, view_side / side)
        if not start and channels == 3:  # what other tools assume
            defaults |= {"dataset.mean": IMAGENET_MEAN, "dataset.std": IMAGENET_STD}
    if not is_pretrained:
        defaults |= {"model.base_model": name, "model.stem": "imagenet"} | _muon_if_free(settings)
    return defaults


# fine_tune_from=RUN

_OPTIMIZER_KEYS = (
    *("optimizer", "learning_rate", "learning_rate_scaling", "momentum"),
    *("weight_decay", "coupled_weight_decay"),
)
_OTHER_INHERITED_KEYS = ("dataset.s", "batch_size", "clip_grad_norm", "model.train_blocks")


def with_inherited_settings(
    given: PretrainSettings, named: Collection[str], origin: EncoderSource
) -> PretrainSettings:
    """Takes the views, loss and optimizer of an earlier run, except for the keys in `named`."""
    stored = origin.weights.settings
    if "loss.temperature" not in stored:  # these weights do not come from a pretraining run
        return given
    keys = [*_OTHER_INHERITED_KEYS, *(key for key in stored if key.startswith("augment."))]
    if "loss" not in given.own_parts:
        keys += ["teacher", *(key for key in stored if key.startswith("loss."))]
    # One optimizer's learning rate and weight decay would not suit another.
    optimizer = "adam" if given.coupled_weight_decay else given.optimizer
    if optimizer in ("auto", stored.get("optimizer")):
        keys += _OPTIMIZER_KEYS
    inherited = {key: stored[key] for key in keys if key in stored and key not in named}
    notice(f"the views, loss and optimizer are those of {origin.name}, unless you set others")
    return load_settings(PretrainSettings, [from_python(flatten(given) | inherited)])
