"""The two inputs of a command: the encoder that `--ckpt` names, and the data that it works on."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from simclr.config.dataset import DatasetSettings
from simclr.config.layers import FROM_PYTHON
from simclr.data.auto_preprocessing import loss_notes, sample_facts, typical_image
from simclr.data.history import is_among
from simclr.data.image_set import ImageSet, open_images, overview
from simclr.data.ranges import check_images, fit_value_ranges, with_tile_scale
from simclr.data.splits import NO_RECORDED_SPLITS, RecordedSplits
from simclr.ingest.dispatch import open_manifest, resume_manifest, source_name, with_absolute_paths
from simclr.io.console import Note, print_notes
from simclr.io.errors import UserError
from simclr.io.run_folder import RUNS, RunFolder
from simclr.manifest import Manifest
from simclr.models.encoder import Encoder
from simclr.models.input_size import choose_input_size, seeing_long_images
from simclr.models.loading import adjusted, read_weights
from simclr.models.weights import JoinedWeights, Weights
from simclr.preprocessing import Preprocessing

# The dataset settings that decide how a test split is drawn, and how a source is read.
_SPLIT_KEYS = ("test_size", "split_seed")
_SOURCE_KEYS = (
    *("source", "root", "labels", "classes", "max_unreadable", "layout", "encoding"),
    *("groups", "more_sources", "unlabeled", "infer", "suffixes", "label_separator"),
    *(f"{role}_column" for role in ("path", "label", "target", "split", "group")),
)


@dataclass(frozen=True)
class EncoderSource:
    """The weights that `--ckpt` names, and the run that they come from, if any."""

    name: str
    weights: Weights
    run: RunFolder | None

    @classmethod
    def open(cls, ckpt: str | Encoder, settings: DatasetSettings) -> "EncoderSource":
        """Reads an encoder for a command, and prints its notes."""
        weights = adjusted(read_weights(ckpt), settings)
        print_notes(weights.notes)
        # Joined encoders belong to the run whose settings they took.
        owners = [weights, *(x for x in weights.members() if x.settings == weights.settings)]
        files = [Path(each.origin) for each in owners if os.path.exists(each.origin)]
        run = RunFolder.around(files[0]) if files else None
        return cls(ckpt if isinstance(ckpt, str) else weights.origin, weights, run)

    def single(self) -> Weights:
        """Returns the weights for training, which joined encoders do not support."""
        if isinstance(self.weights, JoinedWeights):
            raise UserError(
                f"{self.name} is several encoders, and only one can be trained. Pick one."
            )
        return self.weights

    def pretrained_on(self, images: ImageSet) -> np.ndarray | None:
        """Whether each image was used in pretraining, or None if the weights do not record it."""
        if len(digests := self.weights.history.pretrained_on):
            return is_among(images.contents(), digests)
        return None

    def default_out(self, name: str) -> Path:
        return (self.run.path if self.run else RUNS) / "eval" / name


@dataclass(frozen=True)
class DataSource:
    """The images that a command works on, with the settings that read and split them.

    `measured` and `sized` print the notes that they add to the weights.
    """

    settings: DatasetSettings
    python_data: Any = None
    is_own: bool = False  # the encoder was trained on this source
    recorded_splits: RecordedSplits = NO_RECORDED_SPLITS
    is_shown: bool = False  # its overview has already been printed
    keeps_own_size: bool = False  # a public encoder is being scored: shrink it only if necessary
    resumed_from: Path | None = None  # the run folder whose saved manifest is read

    @classmethod
    def choose(
        cls, given: DatasetSettings, named: Collection[str], python_data: Any, origin: EncoderSource
    ) -> "DataSource":
        """Takes the source and split of the encoder's run, except for the `named` settings."""
        given, own = with_absolute_paths(given), origin.weights.settings
        is_given = "dataset.source" in named
        if not is_given and "dataset.source" not in own:
            raise UserError(f"{origin.name} comes with no data. Give the images as --data.")
        is_own = "dataset.source" in own and (not is_given or given.source == own["dataset.source"])
        keys = [*_SOURCE_KEYS] if is_own else []
        # Other data may be a moved copy of the run's, so it is split in the same way.
        if is_own or own.get("dataset.test_size"):
            keys += _SPLIT_KEYS
        taken = [key for key in keys if f"dataset.{key}" in own and f"dataset.{key}" not in named]
        if own.get("dataset.infer") is None:  # the first release's rules serve only its resumes
            taken = [key for key in taken if key != "infer"]
        settings = given.updated(**{key: own[f"dataset.{key}"] for key in taken})
        is_own = is_own and settings.source != FROM_PYTHON  # all Python objects share that name
        is_same_split = is_own and all(
            getattr(settings, key) == own[f"dataset.{key}"] for key in _SPLIT_KEYS
        )
        recorded = origin.run.recorded("test") if origin.run and is_same_split else None
        return cls(settings, python_data, is_own, RecordedSplits(recorded, origin.weights.history))

    def unsplit(self) -> "DataSource":
        """This source without `dataset.unlabeled`, and without drawing a test split."""
        settings = self.settings.updated(test_size=0, unlabeled=None)
        return replace(self, settings=settings, recorded_splits=NO_RECORDED_SPLITS)

    def manifest(self) -> Manifest:
        if self.resumed_from:
            return resume_manifest(self.resumed_from, self.settings, self.python_data)
        return open_manifest(self.settings, self.python_data)

    def uncropped(self, weights: Weights) -> Weights:
        """Applies `seeing_long_images` to each member."""
        return weights.mapped(partial(seeing_long_images, settings=self.settings))

    def measured(self, weights: Weights, manifest: Manifest) -> Weights:
        """Fits the `uncropped` weights' value ranges, and their tile scale, to these images."""
        return _changed(self.uncropped(weights), partial(_measured, manifest=manifest))

    def sized(
        self,
        weights: Weights,
        manifest: Manifest,
        device: torch.device,
        fitting: bool = False,
        head_shape: tuple[int, int, int] | None = None,
        head_crops: bool = False,
    ) -> Weights:
        """Applies `choose_input_size` to each member, and prints what it chose.

        With `fitting`, something is about to be fitted to these images, so the weights are also
        `measured`. They are `uncropped`, unless a saved head was fitted on crops (`head_crops`).
        """
        weights = weights if head_crops else self.uncropped(weights)
        weights = _changed(weights, partial(_measured, manifest=manifest)) if fitting else weights
        if not any(member.is_public for member in weights.members()):
            return weights
        choose = partial(
            choose_input_size,
            settings=self.settings,
            image_size=cache(lambda: typical_image(manifest, self.settings.band_axis).size),
            device=device,
            head_shape=head_shape if weights.is_public else None,
            images_to_score=manifest.labelled_count if self.keeps_own_size else None,
        )
        return _changed(weights, choose)

    def images(self, manifest: Manifest, preprocessing: Preprocessing) -> ImageSet:
        images = open_images(manifest, preprocessing, self.settings, self.recorded_splits)
        check_images(images.store.facts, preprocessing)
        notes = loss_notes(images.store.facts, preprocessing)
        return replace(images, notes=(*images.notes, *notes))

    def other_split_notes(self, images: ImageSet, origin: EncoderSource) -> list[Note]:
        """A note if the encoder's run read this source, but held out other test images."""
        source, made = self.settings.source, images.splits.made_test
        is_its_source = origin.weights.settings.get("dataset.source", "") == source != FROM_PYTHON
        is_seen = origin.pretrained_on(images)
        if not (is_its_source and origin.run) or (is_seen is not None and not is_seen[made].any()):
            return []
        if set(images.names(made)) <= set(origin.run.recorded("test") or ()):
            return []
        text = (
            f"{origin.name} did not set this test split aside, so it may have trained on those "
            "images. Scores may be a little high."
        )
        return [Note(text)]

    def show(self, images: ImageSet) -> None:
        """Prints the notes on reading the images, and how many each class and split has."""
        print_notes(images.notes)
        if not self.is_shown:
            print_notes([overview(images, source_name(self.settings))])

    def recorded_in(self, weights: Weights) -> Weights:
        """Adds this source to the weights' settings, as the default data of a saved model."""
        stated = self.settings.model_dump(mode="json", include={*_SPLIT_KEYS, *_SOURCE_KEYS})
        ours = {f"dataset.{key}": value for key, value in stated.items()}
        noted = weights.mapped(lambda each: replace(each, settings=each.settings | ours))
        return replace(noted.with_fixed_size(), settings=weights.settings | ours)


def _changed(weights: Weights, change: Callable[[Weights], Weights]) -> Weights:
    """Applies a change to each member, and prints the notes that it adds."""
    changed = weights.mapped(change)
    print_notes(note for note in changed.notes if note not in weights.notes)
    return changed


def _measured(weights: Weights, manifest: Manifest) -> Weights:
    facts = sample_facts(manifest, weights.preprocessing)
    preprocessing, notes = fit_value_ranges(weights.preprocessing, facts)
    if not (preprocessing.microns and preprocessing.check_scale):
        preprocessing = with_tile_scale(preprocessing, facts)
    all_notes = (*weights.notes, *notes)
    return replace(weights, preprocessing=preprocessing, notes=all_notes, is_unscaled=False)
