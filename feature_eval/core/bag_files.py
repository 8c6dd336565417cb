"""Writes a file of features for each slide, for dsmil-wsi, CLAM and TRIDENT."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from feature_eval.core.feature_writers import Contents, Writers
from feature_eval.core.groups import (
    check_one_label_each,
    check_undivided,
    labels_within,
    members_of,
)
from feature_eval.core.tasks.classification import Classification
from feature_eval.core.tasks.task import Task
from simclr.io.errors import UserError, needs_extra
from simclr.io.files import atomic, write_csv
from simclr.manifest import Manifest, file_of
from simclr.slides.tile_folder import tile_side

_LIST, _UNLABELLED = "slide_list", "unlabeled"
_UNSAFE = re.compile(r"[^\w .()+-]|\A[ .+-]|[ .]\Z")
_WINDOWS_DEVICE = re.compile(r"\A(?=(con|prn|aux|nul|com\d|lpt\d)(\.|\Z))", re.IGNORECASE)
_MAX_NAME_BYTES = 200


@dataclass(frozen=True)
class _Bag:
    group: str
    stem: str
    split: str
    rows: np.ndarray  # its tiles' rows in the manifest
    places: np.ndarray  # their indices in the split's features

    def features(self, contents: Contents) -> np.ndarray:
        return np.asarray(contents[self.split]["features"].numpy()[self.places])


def bag_writers(
    form: str,
    folder: Path,
    manifest: Manifest,
    splits: Mapping[str, np.ndarray],
    task: Task,
    targets: np.ndarray,
) -> Writers:
    """The writers for `format=dsmil` or `h5`. Lists come last, so they name no missing file."""
    purpose = f"format={form}"
    slides = manifest.slides or manifest.groups
    parts = {split: members_of(slides, rows, purpose) for split, rows in splits.items()}
    check_undivided(parts)
    members = {name: rows for part in parts.values() for name, rows in part.items()}
    stems = dict(zip(members, file_names(_short(members)), strict=True))
    bags = [
        _Bag(name, stems[name], split, rows, np.searchsorted(splits[split], rows))
        for split, part in parts.items()
        for name, rows in part.items()
    ]
    set_name, list_name = file_names([folder.resolve().name, _LIST])
    if form == "dsmil":
        if not isinstance(task, Classification):
            raise UserError(f"{purpose} takes one class a slide, not {task}. Use format=h5.")
        check_one_label_each(members, task, targets, purpose)
        writers = _dsmil_writers(folder, set_name, bags, task, targets)
    else:
        writers = _h5_writers(folder, bags, manifest)
    lines = []
    for bag in bags:
        label, *others = labels_within(task, targets[bag.rows])
        columns = filter(None, (manifest.patients, manifest.groups, slides))
        case = next(name for names in columns if (name := names[bag.rows[0]]))
        lines.append([case, bag.stem, "" if others else label, bag.split])
    header = ["case_id", "slide_id", task.column, "split"]
    return writers | {folder / f"{list_name}.csv": lambda path, _: write_csv(path, header, lines)}


def file_names(names: Iterable[str]) -> list[str]:
    """File names that are valid on any system, and distinct even if case is ignored."""
    safe = [_safe(name) for name in names]
    reserved, taken, found = set(map(str.casefold, safe)), set[str](), []
    for name in safe:
        candidate, number = name, 1
        while candidate.casefold() in taken or (number > 1 and candidate.casefold() in reserved):
            number += 1
            candidate = f"{name}-{number}"
        taken.add(candidate.casefold())
        found.append(candidate)
    return found


def _safe(name: str) -> str:
    cut = name.encode("utf-8", "replace")[:_MAX_NAME_BYTES].decode("utf-8", "ignore")
    return _WINDOWS_DEVICE.sub("_", _UNSAFE.sub("_", cut)) or "_"


def _short(groups: Iterable[str]) -> list[str]:
    """Shortens a folder's name to its last part, if that part is unique."""
    ends = {group: group.rpartition("/")[2] for group in groups}
    counts = Counter(ends.values())
    return [end if counts[end] == 1 else group for group, end in ends.items()]


def _dsmil_writers(
    folder: Path, set_name: str, bags: list[_Bag], task: Task, targets: np.ndarray
) -> Writers:
    folders = file_names([*task.classes, _UNLABELLED])  # the label -1 indexes the last one
    labels = [int(targets[bag.rows[0]]) for bag in bags]
    paths = [
        folder / folders[label] / f"{bag.stem}.csv" for bag, label in zip(bags, labels, strict=True)
    ]
    lines = [
        (path.resolve(), label) for path, label in zip(paths, labels, strict=True) if label >= 0
    ]

    def write_list(path: Path, _: Contents) -> None:
        with atomic(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([(0, "label"), *lines])

    writers = _each(_write_table, paths, bags)
    return writers | {folder / f"{set_name}.csv": write_list}


def _each(
    write: Callable[[_Bag, Path, Contents], None], paths: list[Path], bags: list[_Bag]
) -> Writers:
    return {path: partial(write, bag) for path, bag in zip(paths, bags, strict=True)}


def _write_table(bag: _Bag, path: Path, contents: Contents) -> None:
    features = bag.features(contents)
    header = ",".join(map(str, range(features.shape[1])))
    with atomic(path) as draft:
        np.savetxt(draft, features, "%.4f", ",", header=header, comments="")


def _h5_writers(folder: Path, bags: list[_Bag], manifest: Manifest) -> Writers:
    """TRIDENT reads the folder itself, and CLAM its pt_files and h5_files."""
    with needs_extra("slides", "format=h5"):
        import h5py
    positions = manifest.positions
    for bag in bags:
        if positions is None or np.isnan(positions[bag.rows]).any():
            raise UserError(
                f"format=h5 holds each tile's position, and {bag.group} lacks them. Give the "
                "tiles.csv that simclr.tile wrote, or another list with the columns x and y."
            )
        if len(np.unique(positions[bag.rows], axis=0)) < len(bag.rows):
            raise UserError(
                f"two tiles of {bag.group} have one position, so it is not one slide. Give the "
                "list a column called group, with each tile's slide."
            )

    def write(bag: _Bag, path: Path, contents: Contents) -> None:
        coords = contents[bag.split]["positions"].numpy()[bag.places]
        with atomic(path) as draft, h5py.File(draft, "w") as file:
            file["features"] = bag.features(contents)
            file["coords"] = coords if (coords % 1).any() else coords.astype(np.int64)
            if (tile := file_of(manifest.reader, bag.rows[0])) and (side := tile_side(tile)):
                file["coords"].attrs["patch_size_level0"] = side

    def link(bag: _Bag, path: Path, contents: Contents) -> None:
        try:
            path.parent.mkdir(exist_ok=True)
            path.hardlink_to(folder / path.name)
        except OSError:  # some file systems have no links
            write(bag, path, contents)

    writers = _each(write, [folder / f"{bag.stem}.h5" for bag in bags], bags)
    writers |= _each(link, [folder / "h5_files" / f"{bag.stem}.h5" for bag in bags], bags)
    return writers | _each(
        _write_tensor, [folder / "pt_files" / f"{x.stem}.pt" for x in bags], bags
    )


def _write_tensor(bag: _Bag, path: Path, contents: Contents) -> None:
    with atomic(path) as draft, draft.open("wb") as file:
        torch.save(torch.from_numpy(bag.features(contents)), file)
