"""Puts the images of a second source after a manifest's own, without labels."""

import os
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from simclr.io.console import notice, warn
from simclr.manifest import TEST, TRAIN, UNLABELED, VALID, FileReader, Manifest, Reader


@dataclass(frozen=True)
class WithUnlabeled:
    """Stands for the data of a Python call whose unlabelled images are an object too."""

    data: Any  # None if `dataset.source` names it
    unlabeled: Any

    @property
    def has_only_unlabeled(self) -> bool:
        return self.data is None


@dataclass
class BothReader:
    """Reads the rows of one source, followed by some of another."""

    first: Reader
    count: int
    second: Reader
    rows: np.ndarray  # of the second

    def place(self, row: int) -> tuple[Reader, int]:
        if row < self.count:
            return self.first, row
        return self.second, int(self.rows[row - self.count])

    def __getitem__(self, row: int) -> Any:
        reader, own_row = self.place(row)
        return reader[own_row]


def file_of(reader: Reader, row: int) -> str | None:
    """The path of an image that is a file of its own."""
    if isinstance(reader, BothReader):
        return file_of(*reader.place(row))
    if isinstance(reader, FileReader) and reader.names[row] not in reader.bands:
        return reader.path(row)
    return None


def with_unlabeled(own: Manifest, other: Manifest, prefix: str, infer: bool) -> Manifest:
    """Appends `other`, with `prefix` before its names. Copies are found later, once decoded."""
    count, rows = len(own.names), _outside_held_out(other)
    if left_out := len(other.names) - len(rows):
        notice(f"dataset.unlabeled: left out the {left_out:,} images of its own test or validation")
    taken, blanks = set(own.names), [""] * len(rows)
    names = [os.path.join(prefix, other.names[row]) for row in rows]
    their_groups, groups = _groups_as_in(own, other, infer), None
    if own.groups or any(their_groups):
        groups = (own.groups or [""] * count) + [their_groups[row] for row in rows]
    stamps = None
    if own.stamps is not None and other.stamps is not None:
        stamps = np.concatenate([own.stamps, other.stamps[rows]])

    def padded(values: np.ndarray, blank: float) -> np.ndarray:
        return np.concatenate(
            [values, np.full((len(rows), *values.shape[1:]), blank, values.dtype)]
        )

    positions = None if own.positions is None else padded(own.positions, np.nan)
    if positions is not None and other.positions is not None:
        positions[count:] = other.positions[rows]
    sets = own.label_sets
    return replace(
        own,
        reader=BothReader(own.reader, count, other.reader, np.array(rows, np.int64)),
        names=own.names + [f"{name} (unlabelled)" if name in taken else name for name in names],
        stamps=stamps,
        labels=own.labels and own.labels + blanks,
        targets=None if own.targets is None else padded(own.targets, np.nan),
        label_sets=replace(sets, marks=padded(sets.marks, -1)) if sets else None,
        splits=(own.splits or [TRAIN] * count) + [UNLABELED] * len(rows),
        groups=groups,
        positions=positions,
        slides=own.slides and own.slides + [(other.slides or their_groups)[row] for row in rows],
        patients=own.patients
        and own.patients + [(other.patients or their_groups)[r] for r in rows],
        chosen_groups=own.chosen_groups and own.chosen_groups + [their_groups[row] for row in rows],
        appended=len(rows),
        in_memory=own.in_memory and other.in_memory,
        sequential=own.sequential or other.sequential,
    )


def _outside_held_out(manifest: Manifest) -> list[int]:
    splits = manifest.splits or [TRAIN] * len(manifest.names)
    units = [group or row for row, group in enumerate(manifest.groups or [""] * len(splits))]
    held = {unit for unit, split in zip(units, splits, strict=True) if split in (VALID, TEST)}
    return [row for row, unit in enumerate(units) if unit not in held]


def _groups_as_in(own: Manifest, other: Manifest, infer: bool) -> list[str]:
    """The other's groups by our names. A shared patient, slide or folder makes two groups one."""
    groups = other.groups or [""] * len(other.names)
    if not own.groups:
        return groups
    if infer:
        for mine in filter(None, (own.patients, own.slides)):
            owner = dict(zip(mine, own.groups, strict=True)) | {name: name for name in own.groups}
            for names in filter(None, (other.groups, other.patients, other.slides)):
                groups = [(t and owner.get(t)) or g for t, g in zip(names, groups, strict=True)]
    if isinstance(own.reader, FileReader) and isinstance(other.reader, FileReader):
        real, ours, theirs = cache(os.path.realpath), own.reader, other.reader
        inside = defaultdict(set)
        for row, group in enumerate(own.groups):
            inside[real(os.path.dirname(ours.path(row)))].add(group)
        owners = {folder: found.pop() for folder, found in inside.items() if len(found) == 1}
        known = set(own.groups) - {""}
        groups = [
            group if group in known else owners.get(real(os.path.dirname(theirs.path(row))), group)
            for row, group in enumerate(groups)
        ]
    if unknown := groups.count(""):
        warn(
            f"{unknown:,} images of dataset.unlabeled have no group, so they may be of the same "
            "slide or patient as a test image. If so, give them as a list with a column of groups"
        )
    return groups
