"""Writes the files of `extract`: one for each split, or one for each slide."""

import csv
import filecmp
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from feature_eval.core import groups
from feature_eval.core.claim import Output
from feature_eval.core.feature_files import place_columns
from feature_eval.core.groups import Members
from feature_eval.core.leakage import Identities
from feature_eval.core.tasks.kinds import Classification
from feature_eval.core.tasks.task import Task
from simclr.features import EncoderFeatures
from simclr.io.console import Progress, warn
from simclr.io.errors import UserError, needs_extra
from simclr.io.files import atomic, refuse_existing, write_csv
from simclr.io.fingerprints import fingerprint
from simclr.io.tensor_files import FORMAT, save_tensors
from simclr.manifest import Manifest, file_of
from simclr.training import EncoderSource

Contents = dict[str, dict[str, Any]]  # what the .pt file of each split holds
Writers = dict[Path, Callable[[Path, Contents], None]]  # each can write its file to any path
_UNSAFE = re.compile(r"[^\w .()+-]|\A[ .+-]|[ .]\Z")
_WINDOWS_DEVICE = re.compile(r"\A(?=(con|prn|aux|nul|com\d|lpt\d)(\.|\Z))", re.IGNORECASE)
_MAX_NAME_BYTES = 200


def embed_splits(
    features: EncoderFeatures,
    encoder: EncoderSource,
    splits: Members,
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

    def write(path: Path, contents: Contents) -> None:
        content = contents[path.stem]
        if path.suffix == ".pt":
            save_tensors(FORMAT | content, path)
        elif path.suffix == ".npy":
            with atomic(path) as draft, draft.open("wb") as file:
                np.save(file, content["features"].numpy())
        else:
            targets = task.cells(content["targets"].numpy())
            columns = {"path": content["paths"], task.column: targets}
            columns |= place_columns(content["groups"], content["positions"])
            if content["bags"] != content["groups"]:
                columns["bag"] = content["bags"]
            write_csv(path, list(columns), zip(*columns.values(), strict=True))

    suffixes = ("npy", "csv") if form == "npy" else ("pt",)
    return {folder / f"{split}.{suffix}": write for split in splits for suffix in suffixes}


def write_files(writers: Writers, contents: Contents, output: Output) -> None:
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
                writers[path](output.add(path), contents)
            progress.advance(1)
    output.finish()


class _Bag(NamedTuple):
    """The tiles of one slide."""

    stem: str  # of its files
    split: str
    rows: np.ndarray  # its tiles' rows in the manifest
    places: np.ndarray  # their indices in the split's features


def bag_writers(
    form: str, folder: Path, manifest: Manifest, splits: Members, task: Task, targets: np.ndarray
) -> Writers:
    """The writers for `format=dsmil` or `h5`. Lists come last, so they name no missing file."""
    purpose, slides = f"format={form}", manifest.slides or manifest.groups
    parts = {split: groups.members_of(slides, rows, purpose) for split, rows in splits.items()}
    groups.check_undivided(parts)
    members = {name: rows for part in parts.values() for name, rows in part.items()}
    # A slide's folder is shortened to its last part, if that part is unique.
    ends = {name: name.rpartition("/")[2] for name in members}
    counts = Counter(ends.values())
    stems = iter(file_names(end if counts[end] == 1 else name for name, end in ends.items()))
    bags = [
        _Bag(next(stems), split, rows, np.searchsorted(splits[split], rows))
        for split, part in parts.items()
        for rows in part.values()
    ]
    set_name, list_name = file_names([folder.resolve().name, "slide_list"])
    if form == "dsmil":
        if not isinstance(task, Classification):
            raise UserError(f"{purpose} takes one class a slide, not {task}. Use format=h5.")
        groups.check_one_label_each(members, task, targets, purpose)
        writers = _dsmil_writers(folder / f"{set_name}.csv", bags, task, targets)
    else:
        _check_positions(members, manifest.positions)
        writers = _h5_writers(folder, bags, manifest)
    lines = []
    for bag in bags:
        label, *others = groups.labels_within(task, targets[bag.rows])
        columns = filter(None, (manifest.patients, manifest.groups, slides))
        case = next(name for names in columns if (name := names[bag.rows[0]]))
        lines.append([case, bag.stem, "" if others else label, bag.split])
    header = ["case_id", "slide_id", task.column, "split"]
    return writers | {folder / f"{list_name}.csv": lambda path, _: write_csv(path, header, lines)}


def file_names(names: Iterable[str]) -> list[str]:
    """File names that are valid on any system, and distinct even if case is ignored."""
    short = (x.encode("utf-8", "replace")[:_MAX_NAME_BYTES].decode(errors="ignore") for x in names)
    safe = [_WINDOWS_DEVICE.sub("_", _UNSAFE.sub("_", name)) or "_" for name in short]
    reserved, taken, found = set(map(str.casefold, safe)), set[str](), []
    for name in safe:
        candidate, number = name, 1
        while candidate.casefold() in taken or (number > 1 and candidate.casefold() in reserved):
            number += 1
            candidate = f"{name}-{number}"
        taken.add(candidate.casefold())
        found.append(candidate)
    return found


def _dsmil_writers(listing: Path, bags: list[_Bag], task: Task, targets: np.ndarray) -> Writers:
    """A table of features for each slide in its class's folder, and a list of those tables."""
    folders = file_names([*task.classes, "unlabeled"])  # the label -1 indexes the last one
    writers: Writers = {}
    lines: list[tuple[object, object]] = [(0, "label")]
    for bag in bags:
        label = int(targets[bag.rows[0]])
        path = listing.parent / folders[label] / f"{bag.stem}.csv"
        writers[path] = partial(_write_bag, bag)
        if label >= 0:
            lines.append((path.resolve(), label))

    def write_list(path: Path, _: Contents) -> None:
        with atomic(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(lines)

    return writers | {listing: write_list}


def _write_bag(bag: _Bag, path: Path, contents: Contents) -> None:
    """Writes a slide's features as a .pt file or as a table."""
    features = contents[bag.split]["features"][bag.places]
    with atomic(path) as draft, draft.open("wb") as file:
        if path.suffix == ".pt":
            torch.save(features, file)
        else:
            header = ",".join(map(str, range(features.shape[1])))
            np.savetxt(file, features.numpy(), "%.4f", ",", header=header, comments="")


def _check_positions(members: Members, positions: np.ndarray | None) -> None:
    for name, rows in members.items():
        if positions is None or np.isnan(positions[rows]).any():
            raise UserError(
                f"format=h5 holds each tile's position, and {name} lacks them. Give the "
                "tiles.csv that simclr.tile wrote, or another list with the columns x and y."
            )
        if len(np.unique(positions[rows], axis=0)) < len(rows):
            raise UserError(
                f"two tiles of {name} have one position, so it is not one slide. Give the "
                "list a column called group, with each tile's slide."
            )


def _h5_writers(folder: Path, bags: list[_Bag], manifest: Manifest) -> Writers:
    """TRIDENT reads the folder itself, and CLAM its pt_files and h5_files."""
    with needs_extra("slides", "format=h5"):
        import h5py
    from simclr.slides import tile_side  # that package imports matplotlib, which is slow

    def write(bag: _Bag, path: Path, contents: Contents) -> None:
        coords = contents[bag.split]["positions"].numpy()[bag.places]
        with atomic(path) as draft, h5py.File(draft, "w") as file:
            file["features"] = contents[bag.split]["features"].numpy()[bag.places]
            file["coords"] = coords if (coords % 1).any() else coords.astype(np.int64)
            if (tile := file_of(manifest.reader, bag.rows[0])) and (side := tile_side(tile)):
                file["coords"].attrs["patch_size_level0"] = side

    def link(bag: _Bag, path: Path, contents: Contents) -> None:
        try:
            path.parent.mkdir(exist_ok=True)
            path.hardlink_to(folder / path.name)
        except OSError:  # some file systems have no links
            write(bag, path, contents)

    kinds = {"{}.h5": write, "h5_files/{}.h5": link, "pt_files/{}.pt": _write_bag}
    return {folder / x.format(bag.stem): partial(kinds[x], bag) for x in kinds for bag in bags}
