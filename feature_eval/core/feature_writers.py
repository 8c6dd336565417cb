"""Writes the feature files of `extract`, one for each split."""

import filecmp
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from feature_eval.core.feature_files import place_columns
from feature_eval.core.features import EncoderFeatures
from feature_eval.core.leakage import Identities
from feature_eval.core.output import check_out
from feature_eval.core.tasks.task import Task
from simclr.io.console import Progress, warn
from simclr.io.files import atomic, refuse_existing, write_csv
from simclr.io.fingerprints import fingerprint
from simclr.io.tensor_files import FORMAT, save_tensors
from simclr.training.inputs import EncoderSource

Contents = dict[str, dict[str, Any]]  # what the .pt file of each split holds
Writers = dict[Path, Callable[[Path, Contents], None]]  # each can write its file to any path


def embed_splits(
    features: EncoderFeatures,
    encoder: EncoderSource,
    splits: Mapping[str, np.ndarray],
    task: Task,
    targets: np.ndarray,
) -> Contents:
    """Each split's features and targets, with what a later probe needs to detect leaks."""
    images, weights, manifest = features.images, encoder.weights, features.images.manifest
    identities = Identities.of(images.families, images.contents(), images.sketches)
    arrays = {
        "targets": targets,
        "positions": manifest.positions,
        "digests": identities.digests[:, 0],
        "pixel_digests": identities.digests[:, 1],
        "families": identities.digests[identities.families, 0],
        "sketches": identities.sketches,
        "fitted": identities.seen_by(weights.history).model_saw_label,
        "pretrained": encoder.pretrained_on(images),
    }
    lists = {"paths": manifest.names, "groups": manifest.groups, "bags": manifest.bags}
    # The channel axis describes the image files, so it must not change the encoder's fingerprint.
    preprocessing = replace(weights.preprocessing, band_axis="auto")
    shared = {
        "classes": task.classes,
        "widths": list(features.widths),
        "encoder": fingerprint(weights.digest(), preprocessing),
        "source": images.fingerprint(np.arange(len(targets))),
    }
    contents: Contents = {
        split: {
            "features": features.embed(rows),
            **{key: None if x is None else torch.from_numpy(x[rows]) for key, x in arrays.items()},
            **{key: [x[row] for row in rows] if x else None for key, x in lists.items()},
            **shared,
        }
        for split, rows in splits.items()
    }
    if "test" in contents and (fitted := int(contents["test"]["fitted"].sum())):
        warn(f"{encoder.name} was trained on the labels of {fitted:,} of these test images")
    return contents


def split_writers(form: str, folder: Path, splits: Iterable[str], task: Task) -> Writers:
    """The writers of a .pt file for each split, or of a .npy and a .csv file."""

    def write(split: str, suffix: str, path: Path, contents: Contents) -> None:
        content = contents[split]
        if suffix == "pt":
            save_tensors(FORMAT | content, path)
        elif suffix == "npy":
            with atomic(path) as draft, draft.open("wb") as file:
                np.save(file, content["features"].numpy())
        else:
            _write_list(task, content, path)

    suffixes = ("npy", "csv") if form == "npy" else ("pt",)
    return {folder / f"{split}.{x}": partial(write, split, x) for split in splits for x in suffixes}


def _write_list(task: Task, content: dict[str, Any], path: Path) -> None:
    positions = None if content["positions"] is None else content["positions"].numpy()
    columns = {"path": content["paths"], task.column: task.cells(content["targets"].numpy())}
    columns |= place_columns(content["groups"], positions)
    if content["bags"] != content["groups"]:
        columns["bag"] = content["bags"]
    write_csv(path, list(columns), zip(*columns.values(), strict=True))


def refuse_finished(folder: Path, writers: Writers) -> None:
    """Refuses a folder that has all of the files. One with only some is an interrupted run's."""
    is_finished = all(map(Path.exists, writers))
    check_out(folder, [str(path.relative_to(folder)) for path in writers if is_finished])


def write_files(writers: Writers, contents: Contents) -> None:
    """Writes the missing files, after checking that the existing ones have the same content."""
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
