"""Chooses the size at which an encoder sees its images."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch.utils.flop_counter import FlopCounterMode

from simclr.config.dataset import DatasetSettings
from simclr.data.auto_preprocessing import with_settings
from simclr.models.backbones import size_step
from simclr.models.weights import Weights
from simclr.preprocessing import LONG_ASPECT

# Small images gain from being enlarged to twice their size, and little beyond that.
_UPSCALING, _MIN_SIDE, _MAX_SIDE = 2, 112, 224
_MIN_STEP = 8  # chosen sides are multiples of this, or of the patch size
# Compute budgets for each CPU thread. The total one takes about half an hour.
_IMAGE_FLOPS, _TOTAL_FLOPS = 1.5e9, 9e13
_PUBLISHED_SIZE_ALLOWANCE = 1.5  # the published size is kept up to this multiple of _IMAGE_FLOPS


def choose_input_size(
    weights: Weights,
    settings: DatasetSettings,
    image_size: Callable[[], tuple[int, int]],
    device: torch.device,
    head_shape: tuple[int, int, int] | None = None,
    images_to_score: int | None = None,
) -> Weights:
    """Sets the input size of a single encoder. The first rule that applies decides.

    1. `dataset.input_shape`, or the size of a trained or saved encoder, is kept.
    2. If a saved head was fitted on this encoder, its `head_shape` is used.
    3. A probe keeps the published size, unless its `images_to_score` would take a CPU too long.
    4. Otherwise the side is twice the short side of `image_size()`, between 112 px and the
       published size or 224 px. On a CPU it is then reduced towards 112 px to save time.
    """
    if settings.input_shape != "auto" or not weights.is_public:
        return weights
    if head_shape:
        return _at_size(weights, head_shape[:2], settings)
    height, width, channels = weights.preprocessing.input_shape
    step = size_step(weights.architecture)
    if not step or height != width or height <= _MIN_SIDE:
        return weights
    if images_to_score is not None and device.type != "cpu":
        return weights

    side, reason = min(height, _MAX_SIDE, max(_MIN_SIDE, _UPSCALING * min(image_size()))), "images"
    if device.type == "cpu" and (side > _MIN_SIDE or images_to_score is not None):
        cost = flops_per_pixel(weights) / torch.get_num_threads()
        if images_to_score is not None and images_to_score * height * width * cost <= _TOTAL_FLOPS:
            return weights
        budget = _IMAGE_FLOPS * (_PUBLISHED_SIZE_ALLOWANCE if side == height else 1)
        if side > _MIN_SIDE and (affordable := math.sqrt(budget / cost)) < side:
            side, reason = max(_MIN_SIDE, int(affordable)), "CPU"
    if side == height:
        return weights
    side = _rounded_down(side, step if step > 1 else _MIN_STEP)
    preprocessing = replace(weights.preprocessing, input_shape=(side, side, channels))
    return replace(weights, preprocessing=preprocessing).with_note(
        f"{weights.origin} gets these images at {side} px, not at its own {height}, to suit the "
        f"{reason}. Set dataset.input_shape to choose the size."
    )


def seeing_long_images(weights: Weights, settings: DatasetSettings) -> Weights:
    """Keeps a public or foreign encoder from cropping long images, unless a crop is stated."""
    is_settled = weights.is_size_fixed or weights.kind.is_trained_here
    if is_settled or weights.preprocessing.squash_above or settings.center_crop != "auto":
        return weights
    return replace(weights, preprocessing=replace(weights.preprocessing, squash_above=LONG_ASPECT))


def at_size(weights: Weights, size: tuple[int, int], settings: DatasetSettings) -> Weights:
    """Fixes the input of each member at this height and width."""
    return weights.mapped(lambda x: _at_size(seeing_long_images(x, settings), size, settings))


def _at_size(weights: Weights, size: tuple[int, int], settings: DatasetSettings) -> Weights:
    stated = settings.updated(input_shape=(*size, weights.architecture.bands), bands="auto")
    preprocessing = with_settings(weights.preprocessing, stated)
    return replace(weights, preprocessing=preprocessing, is_size_fixed=True)


def is_resizable(weights: Weights) -> bool:
    """Whether it is based on a public model, and takes square images of any size."""
    height, width, _ = weights.preprocessing.input_shape
    if not weights.kind.has_public_base or weights.preprocessing.stored_size or height != width:
        return False
    return size_step(weights.architecture) is not None


def squashed(weights: Weights, side: float) -> Weights:
    """Resizes whole images, without cropping, to the largest valid square up to this side."""
    step = max(size_step(weights.architecture) or 1, _MIN_STEP)
    side, channels = _rounded_down(int(side + 1e-6), step), weights.architecture.bands
    whole = replace(weights.preprocessing, center_crop=1.0, crop_mode="squash")
    return replace(weights, preprocessing=replace(whole, input_shape=(side, side, channels)))


def _rounded_down(side: int, step: int) -> int:
    return max(step, side // step * step)


@torch.no_grad()
def flops_per_pixel(weights: Weights) -> float:
    side = _rounded_down(_MIN_SIDE, size_step(weights.architecture) or 1)
    backbone = weights.build()[0].eval().requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        backbone(torch.zeros(1, weights.architecture.bands, side, side))
    return max(1, counter.get_total_flops()) / side**2
