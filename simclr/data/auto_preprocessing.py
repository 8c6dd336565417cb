"""Resolves the preprocessing from the settings, the weights, or else the images themselves."""

from dataclasses import replace
from typing import Any

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.config.fields import if_auto
from simclr.data.image_set import ImageSet, open_images
from simclr.data.ranges import check_images, fit_value_ranges, refuse_distant_zeros, trained_on
from simclr.data.splits import NO_RECORDED_SPLITS, RecordedSplits
from simclr.data.statistics import (
    band_statistics,
    stored_size_for,
    typical_image,
)
from simclr.data.store import open_store
from simclr.io.console import Note
from simclr.io.errors import UserError
from simclr.io.notes import Notes
from simclr.manifest import Manifest
from simclr.preprocessing import RANGES, SEEN, Preprocessing

# The fields of a Preprocessing that are also settings.
PREPROCESSING_KEYS = tuple(
    key for key in Preprocessing.__dataclass_fields__ if key in DatasetSettings.model_fields
)
_MOST_SHRINKING = 8  # downscaling by more than this factor gets a note


def with_settings(base: Preprocessing, settings: DatasetSettings) -> Preprocessing:
    """Overrides `base` with every preprocessing setting that is not `auto`."""
    stated: dict[str, Any] = {key: getattr(settings, key) for key in PREPROCESSING_KEYS}
    stated = {key: value for key, value in stated.items() if value != "auto"}
    stated |= {SEEN[depth]: () for depth, key in RANGES.items() if key in stated}
    if "bands" in stated:
        stated["bands"] = tuple(stated["bands"])
    if stated.get("input_shape", base.input_shape) != base.input_shape:
        base = replace(base, stored_size=None)  # it was chosen for the old input
    merged = replace(base, **stated)
    bands = merged.input_shape[2]
    per_channel: dict[str, Any] = {}
    for key in ("mean", "std"):
        values = tuple(getattr(merged, key))
        per_channel[key] = values[:1] * bands if len(set(values)) == 1 else values
        if len(per_channel[key]) != bands:
            raise UserError(
                f"dataset.{key} has {len(values)} values for {bands} bands. Give 1 or {bands}."
            )
    return replace(merged, **per_channel)


def open_for_training(
    manifest: Manifest,
    settings: DatasetSettings,
    largest_side: int,
    inherited: Preprocessing | None,
    recorded_splits: RecordedSplits = NO_RECORDED_SPLITS,
) -> ImageSet:
    """Opens the images, and measures whatever neither the settings nor `inherited` determine."""
    band_axis = if_auto(settings.band_axis, inherited.band_axis if inherited else "auto")
    typical = typical_image(manifest, band_axis)
    if settings.bands != "auto":
        typical = typical._replace(bands=len(settings.bands))
    side = min(*typical.size, largest_side)
    base = inherited or Preprocessing(
        (side, side, typical.bands), (0.0,), (1.0,), nodata=typical.nodata
    )
    chosen = with_settings(base, settings)
    stored = if_auto(settings.stored_size, stored_size_for(typical, chosen.input_shape[:2]))
    chosen = replace(chosen, stored_size=stored, center_crop=min(1.0, chosen.center_crop))
    store = open_store(manifest, chosen.decode_spec(), settings)
    channels_are_free = settings.input_shape == "auto" and not inherited
    if channels_are_free and typical.bands == 1 and (store.facts["bands"] == 3).any():
        typical = typical._replace(bands=3)  # the sample missed the colour images
        chosen = with_settings(replace(chosen, input_shape=(side, side, 3)), settings)
        store = open_store(manifest, chosen.decode_spec(), settings)

    # Training adapts the weights to these tiles, so any inherited scale no longer applies.
    chosen = replace(chosen, microns=None)
    chosen, range_notes = fit_value_ranges(chosen, store.facts, from_scratch=not inherited)
    check_images(store.facts, chosen)
    chosen = trained_on(chosen, store.facts)
    images = open_images(manifest, chosen, settings, recorded_splits, store)
    images.notes += (*range_notes, *loss_notes(store.facts, chosen))
    rows = np.union1d(images.splits.train, images.splits.unlabeled)
    if not inherited and len(rows) and "auto" in (settings.mean, settings.std):
        refuse_distant_zeros(store.facts)
        mean, std = band_statistics(images, rows)
        stated = with_settings(replace(chosen, mean=mean, std=std), settings)
        images.preprocessing = replace(chosen, mean=stated.mean, std=stated.std)
    return images


def loss_notes(facts: np.ndarray, preprocessing: Preprocessing) -> list[Note]:
    """Returns notes on what preprocessing discards: detail by downscaling, or an alpha band."""
    notes = Notes()
    sizes, (height, width, channels) = facts["size"], preprocessing.input_shape
    factors = (sizes / (height, width)).min(axis=1) * preprocessing.center_crop
    if preprocessing.stored_size:  # an elongated image is squeezed to fit it
        factors = np.maximum(factors, (sizes / preprocessing.stored_size).max(axis=1))
    if count := (factors > _MOST_SHRINKING).sum():
        largest = sizes[factors.argmax()]
        notes.add(
            f"{count:,} of {len(facts):,} images are shrunk more than {_MOST_SHRINKING} times, "
            f"such as from {largest[0]} x {largest[1]} to {height} x {width}. If fine detail "
            "matters, cut them into tiles or raise dataset.input_shape."
        )
    if count := facts["doubtful_alpha"].sum():
        notes.add(
            f"the last band of {count:,} TIFF images is marked as alpha, and was taken as "
            "transparency. If it is data, such as near infrared, pretrain with "
            f"dataset.input_shape={height},{width},{channels + 1}."
        )
    return notes
