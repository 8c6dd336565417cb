"""Reads splits and classes from relative paths."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from simclr._console import notice, some, warn
from simclr._data.sources.catalog import SPLIT_NAMES, TRAIN, UNLABELED, VALID


class Layout(NamedTuple):
    rows: list[int]  # the paths that belong to the data set
    labels: list[str] | None
    splits: list[str] | None


def read_layout(names: Sequence[str]) -> Layout:
    folders = [name.rpartition("/")[0] for name in names]
    parts = {folder: folder.split("/") if folder else [] for folder in folders}
    # A folder that wraps everything, as in most archives, is not a class.
    wrappers = len(os.path.commonprefix([path for path in parts.values() if path]))
    undoubled = _without_doubled_splits(parts)
    places = {folder: _split_and_label(path, wrappers) for folder, path in undoubled.items()}
    found = {split for split, _ in places.values()} - {""}
    in_splits = [path for folder, path in parts.items() if places[folder][0]]
    has_other_classes = any(label and not split for split, label in places.values())
    if (
        found in ({TRAIN}, {VALID})
        and has_other_classes
        and len(in_splits) == 1
        and len(in_splits[0]) == wrappers + 1
    ):
        notice(f"the folder {in_splits[0][-1]} lies among class folders, so it counts as a class")
        places = {folder: ("", "".join(path[wrappers:][:1])) for folder, path in parts.items()}
        found = set()

    rows = [row for row, folder in enumerate(folders) if places[folder][0] or TRAIN not in found]
    if len(rows) < len(names):
        strays = [
            name for name, folder in zip(names, folders, strict=True) if not places[folder][0]
        ]
        warn(f"left out {len(strays):,} images that lie in no split folder: {some(strays)}")
    labels = [places[folders[row]][1] for row in rows]
    splits = [places[folders[row]][0] or TRAIN for row in rows]
    has_classes = len(set(labels) - {""}) > 1
    return Layout(rows, labels if has_classes else None, splits if found else None)


def _without_doubled_splits(parts: dict[str, list[str]]) -> dict[str, list[str]]:
    """Some data sets unpack to train/train/cat. Beside other folders, the inner one is a class."""
    children = defaultdict(set)
    for path in parts.values():
        for depth, part in enumerate(path):
            children[tuple(path[:depth])].add(part.lower())

    def is_double(path: list[str], depth: int) -> bool:
        outer = path[depth - 1].lower() if depth else ""
        return outer in SPLIT_NAMES and children[tuple(path[:depth])] == {outer}

    return {
        folder: [part for depth, part in enumerate(path) if not is_double(path, depth)]
        for folder, path in parts.items()
    }


def _split_and_label(path: list[str], wrappers: int) -> tuple[str, str]:
    for depth, part in enumerate(path):
        if split := SPLIT_NAMES.get(part.lower()):
            below = path[depth + 1 :]
            label = next(iter(below or path[wrappers:depth][-1:]), "")
            return split, "" if split == UNLABELED else label
    return "", next(iter(path[wrappers:]), "")


def split_of_shard(path: Path, root: Path) -> str:
    """The split that a name such as `train-0001.tar` or `test/0.parquet` gives, or ""."""
    words = re.split(r"[^a-z]+", path.relative_to(root).as_posix().lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), "")
