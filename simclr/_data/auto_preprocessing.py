"""Chooses the preprocessing: from the settings, the weights, or else the images themselves."""

from dataclasses import replace
from typing import Any

import numpy as np

from simclr._config.dataset import DatasetSettings
from simclr._config.fields import or_else
from simclr._console import notice, warn
from simclr._data.image_set import ImageSet, open_images
from simclr._data.preprocessing import DecodeSpec, Preprocessing
from simclr._data.sources.catalog import Catalog
from simclr._data.splits import NO_PAST, Past
from simclr._data.statistics import (
    band_statistics,
    likely_nodata,
    stored_size_for,
    typical_image,
    value_range,
)
from simclr._data.store import open_store
from simclr._errors import UserError

# The fields that settings can state.
PREPROCESSING_KEYS = tuple(
    key for key in Preprocessing.__dataclass_fields__ if key in DatasetSettings.model_fields
)
RANGES = {1: "uint16_range", 2: "float_range"}
_MOST_SHRINKING = 8


def with_settings(base: Preprocessing, settings: DatasetSettings) -> Preprocessing:
    """`base`, but for the values that the settings state."""
    stated: dict[str, Any] = {key: getattr(settings, key) for key in PREPROCESSING_KEYS}
    stated = {key: value for key, value in stated.items() if value != "auto"}
    if "bands" in stated:
        stated["bands"] = tuple(stated["bands"])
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
    past: Past = NO_PAST,
) -> ImageSet:
    """Opens the images, and fills in whatever neither the settings nor `inherited` state."""
    band_axis = or_else(settings.band_axis, inherited.band_axis if inherited else "auto")
    typical = typical_image(catalog, band_axis)
    if settings.bands != "auto":
        typical = typical._replace(bands=len(settings.bands))
    side = min(*typical.size, largest_side)
    base = inherited or Preprocessing(
        (side, side, typical.bands), (0.0,), (1.0,), nodata=typical.nodata
    )
    chosen = with_settings(base, settings)
    stored = or_else(settings.stored_size, stored_size_for(typical, chosen.input_shape[:2]))
    chosen = replace(chosen, stored_size=stored, center_crop=min(1.0, chosen.center_crop))
    store = open_store(catalog, DecodeSpec.of(chosen), settings)
    bands_are_free = settings.input_shape == "auto" and not inherited
    if bands_are_free and typical.bands == 1 and (store.facts["bands"] == 3).any():
        typical = typical._replace(bands=3)  # the sample missed the colour images
        chosen = with_settings(replace(chosen, input_shape=(side, side, 3)), settings)
        store = open_store(catalog, DecodeSpec.of(chosen), settings)

    for depth, key in RANGES.items():
        is_default = getattr(chosen, key) == getattr(Preprocessing, key)
        measured = value_range(store.facts, depth)
        if measured and is_default and getattr(settings, key) == "auto":
            _refuse_likely_nodata(store.facts[store.facts["depth"] == depth], key)
            change: dict[str, Any] = {key: measured}
            chosen = replace(chosen, **change)
    images = open_images(catalog, chosen, settings, past, store)
    check_ranges(store.facts, chosen)
    rows = np.union1d(images.splits.train, images.splits.unlabeled)
    if not inherited and len(rows) and "auto" in (settings.mean, settings.std):
        mean, std = band_statistics(images, rows)
        images.preprocessing = with_settings(replace(chosen, mean=mean, std=std), settings)
    return images


def _refuse_likely_nodata(facts: np.ndarray, key: str) -> None:
    """It would set the scale, and leave all the data one shade."""
    marker = likely_nodata(facts)
    if marker is None:
        return
    if not 0 < marker <= np.iinfo(np.uint16).max:
        raise UserError(
            f"{_holding(marker)} If it is data, state the scale as dataset.{key}=LOW,HIGH."
        )
    warn(f"{_holding(marker)} If it is a sensor's limit, all is well.")


def _holding(marker: float) -> str:
    return (
        f"these images hold {marker:g}, far from their other values. If it means no data, set "
        f"dataset.nodata={marker:g}."
    )


def check_ranges(facts: np.ndarray, preprocessing: Preprocessing) -> None:
    """Says where the preprocessing loses much of these images: by its scale, size or bands."""
    for depth, key in RANGES.items():
        found = facts[facts["depth"] == depth]
        if not len(found):
            continue
        low, high = getattr(preprocessing, key)
        least, most, width = float(found["low"].min()), float(found["high"].max()), high - low
        # Picked bands are scaled for the usual image, which a cloud or a glint far outshines.
        usual = float(np.median(found["high"])) if preprocessing.bands else most
        if (marker := likely_nodata(found)) and not low <= marker <= high:
            warn(_holding(marker))
        elif usual > high + width / 2 or least < low - width / 2 or 0 < usual - low < width / 10:
            warn(
                f"these images hold values from {least:g} to {most:g}, but the scale in use takes "
                f"{low:g} as black and {high:g} as white. If that is wrong, set "
                f"dataset.{key}=LOW,HIGH."
            )
    _note_shrinking(facts, preprocessing)
    if count := facts["doubtful_alpha"].sum():
        height, width, bands = preprocessing.input_shape
        notice(
            f"the last band of {count:,} TIFF images is marked as alpha, and was taken as "
            "transparency. If it is data, such as near infrared, pretrain with "
            f"dataset.input_shape={height},{width},{bands + 1}."
        )


def _note_shrinking(facts: np.ndarray, preprocessing: Preprocessing) -> None:
    sizes, (height, width, _) = facts["size"], preprocessing.input_shape
    factors = (sizes / (height, width)).min(axis=1) * preprocessing.center_crop
    if preprocessing.stored_size:  # which squeezes a long image
        factors = np.maximum(factors, (sizes / preprocessing.stored_size).max(axis=1))
    if count := (factors > _MOST_SHRINKING).sum():
        largest = sizes[factors.argmax()]
        notice(
            f"{count:,} of {len(facts):,} images are shrunk more than {_MOST_SHRINKING} times, "
            f"such as from {largest[0]} x {largest[1]} to {height} x {width}. If fine detail "
            "matters, cut them into tiles or raise dataset.input_shape."
        )
