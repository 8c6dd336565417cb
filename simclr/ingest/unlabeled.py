"""Appends the images of `dataset.unlabeled` to a manifest."""

import os
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from simclr.io.notes import Notes
from simclr.manifest import TEST, TRAIN, UNLABELED, VALID, Manifest


@dataclass(frozen=True)
class WithUnlabeled:
    """The data of a Python call whose unlabelled images are a Python object too."""

    data: Any  # None if `dataset.source` names it
    unlabeled: Any

    @property
    def has_only_unlabeled(self) -> bool:
        return self.data is None


def with_unlabeled(own: Manifest, other: Manifest, prefix: str, infer: bool) -> Manifest:
    """Appends `other` with `prefix` before its names. Duplicates are found later, once decoded."""
    notes, rows = Notes(), _outside_held_out(other)
    if left_out := len(other) - len(rows):
        notes.add(f"dataset.unlabeled: left out its own {left_out:,} test or validation images")
    groups, taken = _groups_as_in(own, other, infer, notes), set(own.names)
    names = (os.path.join(prefix, name) for name in other.names)
    extra = Manifest.of(
        other.reader,
        [f"{name} (unlabelled)" if name in taken else name for name in names],
        stamps=other.stamps,
        splits=[UNLABELED] * len(other),
        is_extra=np.ones(len(other), bool),
        groups=groups if any(groups) else None,
        positions=None if own.positions is None else other.positions,
        slides=own.slides and (other.slides or groups),
        patients=own.patients and (other.patients or groups),
        chosen_groups=own.chosen_groups and groups,
    )
    return own.concatenate(extra.take(rows)).with_notes([*other.notes, *notes])


def _outside_held_out(manifest: Manifest) -> list[int]:
    """Returns the rows that share no group with the source's validation and test images."""
    splits = manifest.splits or [TRAIN] * len(manifest.names)
    units = [group or row for row, group in enumerate(manifest.groups or [""] * len(splits))]
    held = {unit for unit, split in zip(units, splits, strict=True) if split in (VALID, TEST)}
    return [row for row, unit in enumerate(units) if unit not in held]


def _groups_as_in(own: Manifest, other: Manifest, infer: bool, notes: Notes) -> list[str]:
    """Renames the groups of `other` to those of `own` that share a patient, slide or folder."""
    groups = other.groups or [""] * len(other.names)
    if not own.groups:
        return groups
    if infer:
        for mine in filter(None, (own.patients, own.slides)):
            owner = dict(zip(mine, own.groups, strict=True)) | {name: name for name in own.groups}
            for names in filter(None, (other.groups, other.patients, other.slides)):
                groups = [(t and owner.get(t)) or g for t, g in zip(names, groups, strict=True)]
    if other.files(0):
        real, inside = cache(os.path.realpath), defaultdict(set)
        for row, group in enumerate(own.groups):
            for file in own.files(row)[:1]:
                inside[real(os.path.dirname(file))].add(group)
        owners = {folder: found.pop() for folder, found in inside.items() if len(found) == 1}
        known, groups = set(own.groups) - {""}, list(groups)
        for row, group in enumerate(groups):
            if group not in known and (files := other.files(row)):
                groups[row] = owners.get(real(os.path.dirname(files[0])), group)
    if unknown := groups.count(""):
        notes.warn(
            f"{unknown:,} images of dataset.unlabeled have no group, so they may be of the same "
            "slide or patient as a test image. If so, give them as a list with a column of groups"
        )
    return groups
