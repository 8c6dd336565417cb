"""Resolves the preprocessing from the settings, the weights, or else the images themselves."""

import math
from collections import Counter
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from simclr.augment.views import center_view
from simclr.config.dataset import DatasetSettings
from simclr.config.fields import if_auto
from simclr.data.image_set import ImageSet, in_batches, open_images, sample
from simclr.data.ranges import check_images, check_zero_borders, fit_value_ranges, trained_on
from simclr.data.splits import NO_RECORDED_SPLITS, RecordedSplits
from simclr.data.store import open_store
from simclr.data.workers import chunk_rows, decode_chunks, read_undecoded, workers_for
from simclr.images.decoding import open_image
from simclr.images.raw_image import TooLargeError
from simclr.images.spec import BandAxis, NoData
from simclr.io.console import Note, Notes
from simclr.io.errors import UserError
from simclr.manifest import Manifest
from simclr.preprocessing import RANGES, SEEN, Pixels, Preprocessing

# The fields of a Preprocessing that are also settings.
PREPROCESSING_KEYS = tuple(
    key for key in Preprocessing.__dataclass_fields__ if key in DatasetSettings.model_fields
)
_MOST_SHRINKING = 8  # downscaling by more than this factor gets a note
_DRAFT_SIDE = 256  # from here on, a JPEG's draft mode barely changes a small input
_SAMPLE_SIZE = 48  # the number of images from which the typical image is found
_STATISTICS_VALUES = 2**23  # about this many pixel values are sampled for the mean and deviation


def with_settings(base: Preprocessing, settings: DatasetSettings) -> Preprocessing:
    """Overrides `base` with every preprocessing setting that is not `auto`."""
    stated: dict[str, Any] = {key: getattr(settings, key) for key in PREPROCESSING_KEYS}
    stated = {key: value for key, value in stated.items() if value != "auto"}
    stated |= {SEEN[depth]: () for depth, key in RANGES.items() if key in stated}
    if "center_crop" in stated:
        stated["squash_above"] = None
    if "bands" in stated:
        stated["bands"] = tuple(stated["bands"])
    if stated.get("input_shape", base.input_shape) != base.input_shape:
        base = replace(base, stored_size=None)  # it was chosen for the old input
    merged = replace(base, **stated)
    bands = merged.input_shape[2]
    for key in ("mean", "std"):
        values = tuple(getattr(merged, key))
        stated[key] = values[:1] * bands if len(set(values)) == 1 else values
        if len(stated[key]) != bands:
            raise UserError(
                f"dataset.{key} has {len(values)} values for {bands} bands. Give 1 or {bands}."
            )
    return replace(base, **stated)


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
    bands = typical.bands if settings.bands == "auto" else len(settings.bands)
    side = min(*typical.size, largest_side)
    fresh = Preprocessing((side, side, bands), (0.0,), (1.0,), nodata=typical.nodata)
    fresh = replace(fresh, squash_above=1.0, draft_side=_DRAFT_SIDE)
    chosen = with_settings(inherited or fresh, settings)
    stored = if_auto(settings.stored_size, _stored_size(typical.size, max(chosen.input_shape[:2])))
    chosen = replace(chosen, stored_size=stored, center_crop=min(1.0, chosen.center_crop))
    store = open_store(manifest, chosen.decode_spec(), settings)
    channels_are_free = settings.input_shape == "auto" and not inherited
    if channels_are_free and bands == 1 and (store.facts["bands"] == 3).any():
        # The sample missed the colour images.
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
        check_zero_borders(store.facts)
        stated = with_settings(_with_statistics(images, rows), settings)
        images.preprocessing = replace(chosen, mean=stated.mean, std=stated.std)
    return images


def _stored_size(size: tuple[int, int], input_side: int) -> tuple[int, int]:
    """Chooses the size to decode to: larger than the input if possible, so crops keep detail."""
    wanted = min(1.5 * input_side, input_side + 32)
    scale = min(1.0, wanted / min(size), 2 * wanted / max(size))
    height, width = (max(min(side, input_side), round(side * scale)) for side in size)
    return height, width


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


class Typical(NamedTuple):
    """The size, channel count and no-data value of a source's typical image."""

    size: tuple[int, int]
    bands: int
    nodata: NoData  # the no-data tag if all files have the same, and otherwise `auto`


def typical_image(manifest: Manifest, band_axis: BandAxis) -> Typical:
    """Finds the median size and the most common channel count in a sample."""
    sizes, bands, tags = [], Counter[int](), set[NoData]()
    for row in _sampled_rows(manifest, len(manifest.names)).tolist():
        try:
            with open_image(read_undecoded(manifest.reader, row), band_axis, at_least=1) as opened:
                sizes.append(opened.size)
                bands[opened.bands] += 1
                tag = opened.nodata
                if tag is None or math.isinf(tag):
                    tags.add("auto")
                else:
                    tags.add("nan" if math.isnan(tag) else tag)
            del opened  # avoids holding two large images at once
        except TooLargeError as error:
            raise UserError(f"{manifest.names[row]}: {error}") from error
        except Exception:  # unreadable images are reported when all are decoded
            continue
    height, width = np.median(sizes or [(32, 32)], axis=0).round().astype(int).tolist()
    common = bands.most_common(1)[0][0] if bands else 3
    nodata = tags.pop() if len(tags) == 1 else "auto"
    return Typical((height, width), 3 if common == 1 and bands[3] else common, nodata)


def sample_facts(manifest: Manifest, preprocessing: Preprocessing) -> np.ndarray:
    """Decodes a sample of the source's own images, and returns their facts."""
    shape = (1, 1, preprocessing.input_shape[2])
    spec = replace(preprocessing, input_shape=shape, stored_size=shape[:2]).decode_spec()
    rows = _sampled_rows(manifest, manifest.own_count)
    (chunk,) = decode_chunks(manifest.reader, spec, [rows])
    return chunk.facts


def _sampled_rows(manifest: Manifest, count: int) -> np.ndarray:
    count = min(count, 20 * _SAMPLE_SIZE) if manifest.reader.sequential else count
    return np.unique(np.linspace(0, count - 1, _SAMPLE_SIZE).astype(int))


def _with_statistics(images: ImageSet, rows: np.ndarray) -> Preprocessing:
    """Measures each channel's mean and standard deviation, ignoring no-data and zero borders."""
    store, preprocessing = images.store, images.preprocessing
    chosen = sample(rows, max(64, _STATISTICS_VALUES // int(np.prod(store.spec.shape))))
    batches = in_batches(chosen, min(64, chunk_rows(store.spec)))
    # The store keeps filled pixels, so only decoding again shows where the holes were.
    has_holes = store.facts["has_holes"] | store.facts["has_zero_border"]
    holed = [batch for batch in batches if has_holes[batch].any()]
    spec = replace(store.spec, presence=True)
    workers = workers_for(sum(map(len, holed)), store.workers)
    sums = torch.zeros(3, preprocessing.input_shape[2], dtype=torch.float64)
    with closing(decode_chunks(store.manifest.reader, spec, holed, workers)) as masks:
        for batch, pixels in zip(batches, images.load(batches), strict=True):
            views = center_view(pixels, preprocessing).double()
            weights = torch.ones_like(views)
            if has_holes[batch].any():
                unit = torch.tensor([0.0, 1.0]).expand(len(batch), 2)
                presence = Pixels(torch.from_numpy(next(masks).values), unit, pixels.sizes)
                weights *= center_view(presence, preprocessing) > 0.99
            sums += torch.stack([(weights * views**n).sum(dim=(0, 2, 3)) for n in range(3)])
    mean, square = sums[1:] / sums[0].clamp(min=1)
    std = (square - mean**2).clamp(min=0).sqrt()
    std[std < 1e-6] = 1  # a constant channel stays constant
    means, stds = (tuple(float(f"{x:.5g}") for x in values) for values in (mean, std))
    return replace(preprocessing, mean=means, std=stds)
