"""Chooses the preprocessing: from the settings, the weights, or else the images themselves."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from simclr._config.dataset import DatasetSettings
from simclr._config.fields import or_else
from simclr._console import warn
from simclr._data.decoding import DecodeSpec
from simclr._data.images import ImageSet, in_batches, open_images, sample
from simclr._data.measuring import stored_size_for, typical_image, value_range
from simclr._data.preprocessing import WHITE, Preprocessing
from simclr._data.sources.catalog import Catalog
from simclr._data.store import open_store
from simclr._data.views.pipeline import center_view
from simclr._errors import UserError

PREPROCESSING_KEYS = tuple(Preprocessing.__dataclass_fields__)
_RANGES = {1: "uint16_range", 2: "float_range"}
_VALUES_FOR_STATISTICS = 2**23


def with_settings(base: Preprocessing, settings: DatasetSettings) -> Preprocessing:
    """`base`, but for the values that the settings state."""
    stated: dict[str, Any] = {key: getattr(settings, key) for key in PREPROCESSING_KEYS}
    stated = {key: value for key, value in stated.items() if value != "auto"}
    if stated.get("input_shape", base.input_shape) != base.input_shape:
        base = replace(base, stored_size=None)  # it was chosen for the old input
    merged = replace(base, **stated)
    bands = merged.input_shape[2]
    per_band: dict[str, Any] = {}
    for key in ("mean", "std"):
        values = tuple(getattr(merged, key))
        per_band[key] = values[:1] * bands if len(set(values)) == 1 else values
        if len(per_band[key]) != bands:
            raise UserError(
                f"dataset.{key} has {len(values)} values for {bands} bands. Give 1 or {bands}."
            )
    return replace(merged, **per_band)


def open_for_training(
    catalog: Catalog,
    settings: DatasetSettings,
    largest_side: int,
    inherited: Preprocessing | None,
    recorded_test: Collection[str] | None = None,
) -> ImageSet:
    """Opens the images, and fills in whatever neither the settings nor `inherited` state."""
    typical = typical_image(catalog, settings.band_axis)
    side = min(*typical.size, largest_side)
    base = inherited or Preprocessing((side, side, typical.bands), (0.0,), (1.0,), background=WHITE)
    chosen = with_settings(base, settings)
    stored = or_else(settings.stored_size, stored_size_for(typical, chosen.input_shape[:2]))
    chosen = replace(chosen, stored_size=stored)
    store = open_store(catalog, DecodeSpec.of(chosen, settings.band_axis), settings)
    bands_are_free = settings.input_shape == "auto" and not inherited
    if bands_are_free and typical.bands == 1 and (store.facts["bands"] == 3).any():
        typical = typical._replace(bands=3)  # the sample missed the colour images
        chosen = with_settings(replace(chosen, input_shape=(side, side, 3)), settings)
        store = open_store(catalog, DecodeSpec.of(chosen, settings.band_axis), settings)

    for depth, key in _RANGES.items():
        is_default = getattr(chosen, key) == getattr(Preprocessing, key)
        measured = value_range(store.facts, depth)
        if measured and is_default and getattr(settings, key) == "auto":
            change: dict[str, Any] = {key: measured}
            chosen = replace(chosen, **change)
    images = open_images(catalog, chosen, settings, recorded_test, store)
    check_ranges(store.facts, chosen)
    rows = np.union1d(images.splits.train, images.splits.unlabeled)
    if not inherited and len(rows) and "auto" in (settings.mean, settings.std):
        mean, std = _band_statistics(images, rows)
        images.preprocessing = with_settings(replace(chosen, mean=mean, std=std), settings)
    return images


def check_ranges(facts: np.ndarray, preprocessing: Preprocessing) -> None:
    """Warns where the scale in use would leave these images black or far out of range."""
    for depth, key in _RANGES.items():
        found = facts[facts["depth"] == depth]
        if not len(found):
            continue
        low, high = getattr(preprocessing, key)
        least, most, width = found["low"].min(), found["high"].max(), high - low
        if most > high + width / 2 or least < low - width / 2 or 0 < most - low < width / 10:
            warn(
                f"these images hold values from {least:g} to {most:g}, but the scale in use takes "
                f"{low:g} as black and {high:g} as white. If that is wrong, set "
                f"dataset.{key}=LOW,HIGH."
            )


def _band_statistics(
    images: ImageSet, rows: np.ndarray
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    most = max(64, _VALUES_FOR_STATISTICS // int(np.prod(images.store.spec.shape)))
    chosen = sample(rows, most)
    moments = torch.zeros(2, images.preprocessing.input_shape[2], dtype=torch.float64)
    for _, pixels in images.batches(in_batches(chosen, 64)):
        views = center_view(pixels, images.preprocessing).double()
        moments += torch.stack([views, views**2]).mean(dim=(3, 4)).sum(dim=1) / len(chosen)
    mean, std = moments[0], (moments[1] - moments[0] ** 2).clamp(min=0).sqrt()
    std[std < 1e-6] = 1  # a constant band stays constant
    return tuple(float(f"{x:.5g}") for x in mean), tuple(float(f"{x:.5g}") for x in std)
