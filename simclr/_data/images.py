"""A source, decoded, labelled and split: what pretraining and evaluation both start from."""

import hashlib
from collections.abc import Collection, Generator, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from simclr._config.fields import or_else
from simclr._config.schema import DatasetSettings
from simclr._console import notice, some, warn
from simclr._data.classes import number_classes
from simclr._data.decoding import DecodeSpec
from simclr._data.measuring import stored_size_for, typical_image, value_range
from simclr._data.preprocessing import WHITE, Pixels, Preprocessing
from simclr._data.sources.catalog import Catalog
from simclr._data.splits import Splits, divide
from simclr._data.store import Store, open_store
from simclr._data.views.pipeline import center_view
from simclr._errors import UserError

PREPROCESSING_KEYS = tuple(Preprocessing.__dataclass_fields__)
_RANGES = {1: "uint16_range", 2: "float_range"}
_VALUES_FOR_STATISTICS = 2**23
CPU = torch.device("cpu")


@dataclass
class ImageSet:
    catalog: Catalog
    store: Store
    preprocessing: Preprocessing
    classes: list[str]
    labels: np.ndarray  # -1 without a class
    targets: np.ndarray  # NaN without a number
    strata: np.ndarray  # -1 with neither
    splits: Splits

    def batches(
        self, batches: Iterable[np.ndarray], device: torch.device = CPU
    ) -> Generator[tuple[np.ndarray, Pixels], None, None]:
        return self.store.batches(batches, self.preprocessing, device)

    def pixels(self, rows: np.ndarray, device: torch.device = CPU) -> Pixels:
        return [pixels for _, pixels in self.batches([rows], device)][0]

    def names(self, rows: np.ndarray) -> list[str]:
        return [self.catalog.names[row] for row in rows.tolist()]

    def unreadable(self) -> list[str]:
        return [
            f"{self.catalog.names[row]}\t{why}" for row, why in sorted(self.store.errors.items())
        ]

    def settings_used(self, settings: DatasetSettings) -> DatasetSettings:
        """With what was measured or chosen in the place of each `auto`."""
        return settings.updated(
            **asdict(self.preprocessing),
            cache=self.store.pixels is not None,
            num_workers=self.store.workers,
        )

    def fingerprint(self, rows: np.ndarray) -> str:
        """Follows the images' content and order, not where or when they were saved."""
        digests = self.store.facts["digest"][rows]
        return hashlib.blake2b(digests.tobytes(), digest_size=16).hexdigest()


def in_batches(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def sample(rows: np.ndarray, most: int, seed: int = 0) -> np.ndarray:
    """A sorted random choice, since rows tend to come class by class."""
    return np.sort(np.random.default_rng(seed).permutation(rows)[:most])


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


def open_images(
    catalog: Catalog,
    preprocessing: Preprocessing,
    settings: DatasetSettings,
    recorded_test: Collection[str] | None = None,
    store: Store | None = None,
) -> ImageSet:
    store = store or open_store(catalog, DecodeSpec.of(preprocessing, settings.band_axis), settings)
    if store.errors:
        listed = [f"{catalog.names[row]} ({why})" for row, why in sorted(store.errors.items())]
        warn(f"left out {len(listed):,} unreadable images: {some(listed, 10)}")
    if preprocessing.input_shape[2] == 1 and (store.facts["bands"] == 3).any():
        notice("the encoder takes one band, so colour images are turned grey")
    readable = np.flatnonzero(store.facts["bands"] > 0)
    classes, labels = number_classes(catalog, readable, settings.classes)
    targets = np.full(len(labels), np.nan) if catalog.targets is None else catalog.targets
    strata = labels if classes else np.where(np.isnan(targets), -1, 0)
    if 2 * len(classes) > (labels >= 0).sum():  # values that happen to be whole numbers
        strata = strata.clip(max=0)
    splits = divide(catalog, readable, strata, settings, recorded_test)
    return ImageSet(catalog, store, preprocessing, classes, labels, targets, strata, splits)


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
