"""Applies `dataset.bands` to pretrained weights, adding input channels where they are needed."""

import json
from dataclasses import replace
from statistics import fmean

import torch

from simclr.images.raw_image import listed
from simclr.io.errors import UserError
from simclr.models.backbones import build_backbone
from simclr.models.state_dict import State, differences
from simclr.models.weights import Weights


def adapt_to_bands(weights: Weights, selected: tuple[int, ...]) -> Weights:
    """Makes the encoder read these bands. Extra bands get zero filters in its first layer."""
    current, channels = weights.preprocessing.bands, weights.architecture.bands
    if len(selected) > channels >= 3 and not weights.architecture.is_custom:
        places = list(range(channels))
        # Bands that it already reads keep their filters, wherever they are in the new list.
        if current and len(set(current)) == channels and set(current) <= set(selected):
            places = [selected.index(band) for band in current]
        weights = weights.with_note(
            f"{weights.origin} takes the bands {listed([selected[at] for at in places])} as its "
            f"{'red, green and blue' if channels == 3 else 'original channels'}. The filters for "
            f"the other {len(selected) - channels} start at zero, so those bands have no effect "
            "until the encoder is trained"
        )
        weights = _with_more_channels(weights, places, len(selected))
    elif len(selected) != channels and {len(selected), channels} != {1, 3}:
        raise UserError(
            f"{weights.origin} takes {channels} bands, but dataset.bands names {len(selected)}. "
            f"Name {channels}, or leave it out."
        )
    preprocessing = replace(weights.preprocessing, bands=selected)
    is_unscaled = weights.is_unscaled or not current
    return replace(weights, preprocessing=preprocessing, is_unscaled=is_unscaled)


def members_for_bands(selected: tuple[int, ...], members: list[Weights]) -> list[bool]:
    """Which joined encoders `dataset.bands` applies to.

    These are the ones that can take so many bands, preferring those without a selection yet.
    """
    counts = [each.architecture.bands for each in members]
    fits = [count == len(selected) or count == 3 < len(selected) for count in counts]
    is_free = [
        fit and not each.preprocessing.bands for fit, each in zip(fits, members, strict=True)
    ]
    return next((found for found in (is_free, fits) if any(found)), [True] * len(members))


@torch.no_grad()
def _with_more_channels(weights: Weights, places: list[int], count: int) -> Weights:
    """Widens the input to `count` channels, of which the original ones are at `places`."""
    config, old = weights.architecture.config, weights.preprocessing
    if config and weights.architecture.is_transformers:
        config = json.dumps(json.loads(config) | {"num_channels": count}, sort_keys=True)
    architecture = replace(weights.architecture, bands=count, config=config)
    with torch.random.fork_rng(devices=[]):
        blank = build_backbone(architecture)[0].state_dict()
    state = State(weights.backbone)
    for key in differences(blank, state)["of another shape"]:
        if state[key].ndim < 2 or blank[key].shape[1] != count:
            raise UserError(
                f"{weights.architecture} has no separate filter for each band, so bands cannot be "
                f"added. Name {len(places)} in dataset.bands, or start from a ResNet or a ViT."
            )
        filters = torch.zeros_like(blank[key])
        filters[:, places] = state[key].to(filters)
        state[key] = filters

    def padded(values: tuple[float, ...]) -> tuple[float, ...]:
        known = dict(zip(places, values, strict=True))
        return tuple(known.get(band, round(fmean(values), 5)) for band in range(count))

    shape = (*old.input_shape[:2], count)
    preprocessing = replace(old, input_shape=shape, mean=padded(old.mean), std=padded(old.std))
    wide = replace(
        weights, architecture=architecture, preprocessing=preprocessing, backbone=state, start=None
    )
    before, after = (each.build()[0].eval() for each in (weights, wide))
    image = wide.example_for(after)[:1]
    expected = before(image[:, places])
    if (after(image) - expected).abs().max() <= 1e-3 * expected.abs().max():
        return wide
    return wide.with_note(
        f"{weights.architecture} standardises its filters, so adding bands changes its features "
        "even before training",
        is_warning=True,
    )
