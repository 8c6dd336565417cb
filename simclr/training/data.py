"""Opens the images of a pretraining run, and holds some out for validation."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from simclr.augment.custom import Augment, size_of_views
from simclr.config.dataset import DatasetSettings
from simclr.config.schema import PretrainSettings
from simclr.data.auto_preprocessing import open_for_training, typical_image
from simclr.data.image_set import ImageSet
from simclr.data.splits import RecordedSplits, split_units, training_and_validation
from simclr.engine.resume import Fingerprints, LockedRunDir
from simclr.ingest.dispatch import source_name
from simclr.ingest.labels import with_label_sets
from simclr.ingest.saved_manifest import save_manifest
from simclr.io.console import notice
from simclr.io.errors import UserError
from simclr.io.fingerprints import fingerprint
from simclr.io.run_folder import RunFolder
from simclr.manifest import Manifest
from simclr.preprocessing import Preprocessing
from simclr.training.auto import max_input_side
from simclr.training.inputs import DataSource, EncoderSource

_MIN_IMAGES, _MIN_VALID_LABELS = 4, 30


@dataclass(frozen=True)
class PretrainingData:
    """A run's images, and the rows that it trains and validates on."""

    settings: DatasetSettings  # with a value for each `auto`
    images: ImageSet
    train: np.ndarray
    valid: np.ndarray

    def record(self, folder: RunFolder) -> None:
        record_splits(self.images, self.valid, folder, self.settings)

    def decoded_for(self, preprocessing: Preprocessing, given: DatasetSettings) -> Self:
        """The same images and splits, decoded to train an encoder that has this preprocessing."""
        unsplit = given.updated(test_size=0), 0, preprocessing, RecordedSplits(recorded_copies=[])
        opened = open_for_training(self.images.manifest, *unsplit)
        self.images.store.check_none_lost(opened.store)
        images = replace(self.images, store=opened.store, preprocessing=opened.preprocessing)
        return replace(self, settings=images.settings_used(given), images=images)

    def fingerprints(self, with_labels: bool) -> Fingerprints:
        parts = {"training images": self.train, "validation images": self.valid}
        found = {name: (len(rows), self.images.fingerprint(rows)) for name, rows in parts.items()}
        if with_labels:
            found["labels"] = len(self.train), fingerprint(self.images.labels[self.train])
        return found


def record_splits(
    images: ImageSet, valid: np.ndarray, folder: RunFolder, settings: DatasetSettings
) -> None:
    """Writes a run's dataset.csv, which images it holds out, and which it could not read."""
    save_manifest(images.resolved_manifest(), settings, folder.path)
    made_test, copies = images.names(images.splits.made_test), images.names_of_copies()
    folder.record_splits(made_test, images.names(valid), copies)
    folder.record_unreadable(images.unreadable())


def choose_data_source(
    given: DatasetSettings,
    run_dir: LockedRunDir[PretrainSettings],
    origin: EncoderSource | None,
    python_data: Any,
    test: Collection[str] | None,
) -> DataSource:
    """Chooses the run's data.

    A run that starts from another takes that run's data and split, unless others are given.
    """
    named = run_dir.request.named
    if run_dir.saved:
        recorded = run_dir.folder.recorded
        recorded_splits = RecordedSplits(recorded("test"), recorded_copies=recorded("copies"))
        return DataSource(
            given, python_data, recorded_splits=recorded_splits, resumed_from=run_dir.folder.path
        )
    if test is not None:
        return DataSource(given, python_data, recorded_splits=RecordedSplits(test), is_shown=True)
    stated = origin.weights.settings if origin else {}
    is_named = "dataset.source" in named
    if not origin or (is_named and stated.get("dataset.source", "") != given.source):
        return DataSource(given, python_data)
    if not stated:  # public or foreign weights
        notice(f"{origin.name} comes with no data, and --data names none, so the sample is used")
        return DataSource(given)
    if "dataset.valid_size" not in named:
        given = given.updated(valid_size=stated.get("dataset.valid_size", given.valid_size))
    return DataSource.choose(given, named, python_data, origin)


def open_data(
    source: DataSource,
    manifest: Manifest,
    inherited: Preprocessing | None,
    augment: Augment | None,
    device: torch.device,
    trains_on_labels: bool = False,
) -> PretrainingData:
    settings = source.settings
    largest_side = max_input_side(device)
    if augment is not None and settings.input_shape == "auto" and not inherited:
        settings = _sized_for(augment, manifest, settings, largest_side)
    manifest = _with_multilabel_split(manifest, source.recorded_splits)
    images = open_for_training(manifest, settings, largest_side, inherited, source.recorded_splits)
    source.show(images)
    pool = np.union1d(images.splits.train, images.splits.unlabeled)
    train, valid = training_and_validation(
        images.manifest, images.splits, pool, images.strata, settings, images.copies
    )
    if trains_on_labels and not len(images.splits.valid):
        train, valid = _with_scarce_labels(images, train, valid)
    if len(pool) < _MIN_IMAGES or len(train) < 2:
        raise UserError(
            f"too few images: {source_name(settings)} leaves {len(train)} to train on, "
            f"outside its validation and test splits. At least {_MIN_IMAGES} are needed, and "
            "hundreds to learn much. Add images."
        )
    return PretrainingData(images.settings_used(settings), images, train, valid)


def _with_scarce_labels(
    images: ImageSet, train: np.ndarray, valid: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the validation labels to training, if they are too few to judge anything by."""
    labelled = valid[images.labels[valid] >= 0]
    if len(labelled) >= max(_MIN_VALID_LABELS, 2 * len(images.classes)):
        return train, valid
    units = split_units(images.manifest, images.copies.families())
    is_returned = np.isin(units[valid], units[labelled])
    return np.union1d(train, valid[is_returned]), valid[~is_returned]


def _with_multilabel_split(manifest: Manifest, recorded: RecordedSplits) -> Manifest:
    """Marks multilabel data as labelled, so that it gets a test split.

    A resumed run that began without a test split must not get one now.
    """
    sets = manifest.label_sets
    made_none = recorded.recorded_test is not None and not (
        recorded.recorded_test or recorded.history
    )
    if not sets or sets.flaw or not sets.has_several or any(manifest.labels or ()) or made_none:
        return manifest
    return with_label_sets(manifest)


def _sized_for(
    augment: Augment, manifest: Manifest, settings: DatasetSettings, largest_side: int
) -> DatasetSettings:
    """Sets the input shape to that of the views which the user's augmentation makes."""
    typical = typical_image(manifest, settings.band_axis)
    side = min(*typical.size, largest_side)
    bands = typical.bands if settings.bands == "auto" else len(settings.bands)
    size = size_of_views(augment, (bands, side, side))
    return settings if size == (side, side) else settings.updated(input_shape=(*size, bands))
