"""Adapts pretrained weights to the bands, value range and size of some images."""

import json
import math
from dataclasses import replace
from statistics import fmean

import torch
from torch.utils.flop_counter import FlopCounterMode

from simclr.images.raw_image import listed
from simclr.io.console import notice, warn
from simclr.io.errors import UserError
from simclr.models.backbones import build_backbone, size_step
from simclr.models.inspection import example_for
from simclr.models.state_dict import State, differences
from simclr.models.weights import Weights


def adapt_to_bands(weights: Weights, chosen: tuple[int, ...]) -> Weights:
    """The weights set to read these bands, with new filters if there are more than they take."""
    own, count = weights.preprocessing.bands, weights.architecture.bands
    if len(chosen) > count >= 3 and not weights.architecture.is_custom:
        # Bands that it already reads keep their filters, wherever the new list has them.
        is_kept = own and len(set(own)) == count and set(own) <= set(chosen)
        places = [chosen.index(band) for band in own] if own and is_kept else list(range(count))
        notice(
            f"{weights.origin} takes the bands {listed([chosen[at] for at in places])} as its "
            f"{'red, green and blue' if count == 3 else 'own'}. The other {len(chosen) - count} "
            "get new filters of zero, so they count only once the encoder is trained"
        )
        weights = _widened(weights, places, len(chosen))
    elif len(chosen) != count and {len(chosen), count} != {1, 3}:
        raise UserError(
            f"{weights.origin} takes {count} bands, but dataset.bands names {len(chosen)}. Name "
            f"{count}, or leave it out."
        )
    preprocessing = replace(weights.preprocessing, bands=chosen)
    return replace(weights, preprocessing=preprocessing, is_unscaled=weights.is_unscaled or not own)


def members_for_bands(chosen: tuple[int, ...], members: list[Weights]) -> list[bool]:
    """Which of several joined encoders a choice of bands is meant for."""
    counts = [each.architecture.bands for each in members]
    fits = [count == len(chosen) or count == 3 < len(chosen) for count in counts]
    is_free = [
        fit and not each.preprocessing.bands for fit, each in zip(fits, members, strict=True)
    ]
    return next((found for found in (is_free, fits) if any(found)), [True] * len(members))


def _widened(weights: Weights, places: list[int], count: int) -> Weights:
    """The weights with `count` input bands, of which their own lie at `places`."""
    config, old = weights.architecture.config, weights.preprocessing
    if config and weights.architecture.is_transformers:
        config = json.dumps(json.loads(config) | {"num_channels": count}, sort_keys=True)
    architecture = replace(weights.architecture, bands=count, config=config)
    with torch.random.fork_rng(devices=[]):
        backbone = build_backbone(architecture)[0].eval()
    blank, state = backbone.state_dict(), State(weights.backbone)
    for key in differences(blank, state)["of another shape"]:
        if state[key].ndim < 2 or blank[key].shape[1] != count:
            raise UserError(
                f"{weights.architecture} has no filter for each band, so it cannot be given more. "
                f"Name {len(places)} as dataset.bands, or start from a ResNet or a ViT."
            )
        filters = torch.zeros_like(blank[key])
        filters[:, places] = state[key].to(filters)
        state[key] = filters

    def spread(values: tuple[float, ...]) -> tuple[float, ...]:
        own = dict(zip(places, values, strict=True))
        return tuple(own.get(band, round(fmean(values), 5)) for band in range(count))

    shape = (*old.input_shape[:2], count)
    preprocessing = replace(old, input_shape=shape, mean=spread(old.mean), std=spread(old.std))
    wide = replace(
        weights, architecture=architecture, preprocessing=preprocessing, backbone=state, start=None
    )
    _check_features(weights, wide, places)
    return wide


@torch.no_grad()
def _check_features(narrow: Weights, wide: Weights, places: list[int]) -> None:
    before, after = (each.build()[0].eval() for each in (narrow, wide))
    *size, count = wide.preprocessing.input_shape
    image = example_for(after, count, tuple(size))[:1]
    expected = before(image[:, places])
    if (after(image) - expected).abs().max() > 1e-3 * expected.abs().max():
        warn(
            f"{narrow.architecture} standardises its filters, so with more bands it does not "
            "start from the very features that it had"
        )


# Small images gain from being enlarged to twice their size, and little beyond that.
_ENLARGEMENT, _SMALLEST, _LARGEST = 2, 112, 224
_OPERATIONS_A_THREAD = 1.5e9  # for one image, on a CPU
_LEEWAY = 1.5  # for a model's own size
_FINEST_STEP = 8
_MOST_OPERATIONS_A_THREAD = 9e13  # for all images: half an hour on a CPU


def is_affordable(weights: Weights, images: int, device: torch.device) -> bool:
    """Whether a public encoder can embed so many images at its own size in a bearable time."""
    height, width, _ = weights.preprocessing.input_shape
    if device.type != "cpu" or not (step := size_step(weights.architecture)):
        return True
    operations = images * height * width * _operations_a_pixel(weights, step)
    return operations <= _MOST_OPERATIONS_A_THREAD * torch.get_num_threads()


def is_resizable(weights: Weights) -> bool:
    """Whether it is a public encoder for square images of any size."""
    if weights.parts or weights.preprocessing.stored_size or not weights.preprocessing.resize_like:
        return False
    height, width, _ = weights.preprocessing.input_shape
    return height == width and size_step(weights.architecture) is not None


def squashed(weights: Weights, side: float) -> Weights:
    """The weights, set to see the whole image at the nearest side below this one that they take."""
    step = max(size_step(weights.architecture) or 1, _FINEST_STEP)
    side, bands = max(step, int(side + 1e-6) // step * step), weights.architecture.bands
    whole = replace(weights.preprocessing, center_crop=1.0, crop_mode="squash")
    return replace(weights, preprocessing=replace(whole, input_shape=(side, side, bands)))


def sized_for(weights: Weights, image_size: tuple[int, int], device: torch.device) -> Weights:
    """A public encoder's weights, with an input size that suits these images and this device."""
    height, width, bands = weights.preprocessing.input_shape
    step = size_step(weights.architecture)
    if not step or height != width or height <= _SMALLEST:
        return weights
    side = min(height, _LARGEST, max(_SMALLEST, _ENLARGEMENT * min(image_size)))
    reason = "to suit these images"
    if device.type == "cpu" and side > _SMALLEST:
        budget = _OPERATIONS_A_THREAD * torch.get_num_threads() * (_LEEWAY if side == height else 1)
        affordable = math.sqrt(budget / _operations_a_pixel(weights, step))
        if affordable < side:
            side, reason = max(_SMALLEST, int(affordable)), "to suit this CPU"
    if side == height:
        return weights
    step = step if step > 1 else _FINEST_STEP
    side = max(step, side // step * step)
    notice(
        f"{weights.origin} gets these images at {side} px, not at its own {height}, {reason}. "
        "dataset.input_shape sets the size."
    )
    preprocessing = replace(weights.preprocessing, input_shape=(side, side, bands))
    return replace(weights, preprocessing=preprocessing)


@torch.no_grad()
def _operations_a_pixel(weights: Weights, step: int) -> float:
    side = max(step, _SMALLEST // step * step)
    backbone = weights.build()[0].eval().requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        backbone(torch.zeros(1, weights.architecture.bands, side, side))
    return max(1, counter.get_total_flops()) / side**2
