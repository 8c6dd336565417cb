"""The command `extract`: each split's features, as files."""

import filecmp
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from feature_eval.core.bag_files import bag_writers
from feature_eval.core.call import Call
from feature_eval.core.feature_files import Contents, Writers, split_writers
from feature_eval.core.features import EncoderFeatures, inference_world
from feature_eval.core.inputs import (
    choose_source,
    labels_for,
    open_encoder,
    open_inputs,
    restoring_modules,
)
from feature_eval.core.leakage import Identities
from feature_eval.core.output import check_out
from feature_eval.core.settings import ExtractSettings
from feature_eval.core.tasks import TASKS
from feature_eval.core.tasks.regression import Regression
from simclr.data.image_set import ImageSet
from simclr.io.console import Progress, say, warn
from simclr.io.files import refuse_existing, unused_path
from simclr.io.fingerprints import fingerprint
from simclr.training.inputs import EncoderSource


def extract(call: Call) -> Contents:
    """Writes every image, with what a later probe needs to leave leaks out of its score."""
    settings = call.settings(ExtractSettings)
    encoder = open_encoder(call, call.ckpts[0], settings.dataset)
    source = choose_source(call, settings.dataset, [encoder])
    # A source without splits stays whole, unless the run itself set a part of it aside.
    if not source.recorded_splits.recorded_test and "dataset.test_size" not in call.layer:
        source = source.unsplit()
    with (
        restoring_modules(call.ckpts),
        inference_world(settings.device, settings.precision) as world,
    ):
        labels = labels_for(settings.task, source.settings)
        # Bands that are new to an encoder get a range, which the files' fingerprint covers.
        has_new_bands = any(each.is_unscaled for each in encoder.weights.members())
        inputs = open_inputs([encoder], source, labels, world.device, may_adapt_input=has_new_bands)
        (encoder,), images, splits = inputs.encoders, inputs.images, inputs.images.splits.named()
        if not images.manifest.splits and len(splits) == 1:
            splits = {"all": images.splits.train}
        has_only_numbers = not images.classes and np.isfinite(images.targets).any()
        task, targets = (Regression if has_only_numbers else TASKS[settings.task]).from_images(
            images
        )

        folder = call.out or unused_path(encoder.default_out("extract"))
        if settings.format in ("pt", "npy"):
            writers = split_writers(settings.format, folder, splits, task)
        else:
            writers = bag_writers(settings.format, folder, images.manifest, splits, task, targets)
        world.on_rank_zero(lambda: _check_out(folder, list(writers)))

        store = EncoderFeatures(encoder.weights, images, world, settings.dataset)
        # Where a file keeps its bands is no part of what the encoder does with them.
        preprocessing = replace(encoder.weights.preprocessing, band_axis="auto")
        about = {
            "classes": task.classes,
            "widths": list(store.widths),
            "encoder": fingerprint(encoder.weights.digest(), preprocessing),
            "source": images.fingerprint(np.arange(len(targets))),
        }
        identities = Identities.of(images.families, images.contents(), images.sketches)
        identities = identities.seen_by(encoder.weights.history)
        contents = {
            split: {
                "features": store.embed(rows),
                **_columns(images, identities, rows, targets, encoder),
                **about,
            }
            for split, rows in splits.items()
        }
        if "test" in contents and (fitted := int(contents["test"]["fitted"].sum())):
            warn(f"{encoder.name} was trained on the labels of {fitted:,} of these test images")
        world.on_rank_zero(lambda: _write(writers, contents))
    for split, content in contents.items():
        count, width = content["features"].shape
        where = folder / f"{split}.{settings.format}"
        say(f"{where if where in writers else f'{folder} ({split})'}: {count:,} x {width:,}")
    return contents


def _columns(
    images: ImageSet,
    identities: Identities,
    rows: np.ndarray,
    targets: np.ndarray,
    encoder: EncoderSource,
) -> dict[str, Any]:
    groups, bags, positions = (
        images.manifest.groups,
        images.manifest.bags,
        images.manifest.positions,
    )
    contents, is_seen = images.contents(rows), encoder.pretrained_on(images)
    return {
        "targets": torch.from_numpy(targets[rows]),
        "paths": images.names(rows),
        "groups": [groups[row] for row in rows] if groups else None,
        "bags": [bags[row] for row in rows] if bags else None,
        "positions": None if positions is None else torch.from_numpy(positions[rows]),
        "digests": torch.tensor(contents[:, 0]),
        "pixel_digests": torch.tensor(contents[:, 1]),
        "families": torch.from_numpy(identities.digests[identities.families[rows], 0]),
        "sketches": torch.from_numpy(identities.sketches[rows]),
        "fitted": torch.from_numpy(identities.model_saw_label[rows]),
        "pretrained": None if is_seen is None else torch.from_numpy(is_seen[rows]),
    }


def _check_out(folder: Path, paths: list[Path]) -> None:
    """Refuses a folder that has all the files. Some may be there from a run that was killed."""
    is_whole = all(map(Path.exists, paths))
    check_out(folder, [str(path.relative_to(folder)) for path in paths if is_whole])


def _write(writers: Writers, contents: Contents) -> None:
    """Writes the files that are missing, once those that are there prove to be the same."""
    found = set(filter(Path.exists, writers))
    with Progress("writing", len(writers)) as progress:
        for path in sorted(writers, key=lambda path: path not in found):
            if path in found:
                with tempfile.TemporaryDirectory() as scratch:
                    writers[path](again := Path(scratch, path.name), contents)
                    if not filecmp.cmp(path, again, shallow=False):
                        refuse_existing(path)
            else:
                writers[path](path, contents)
            progress.advance(1)
