"""Merges further sources into a manifest: labelled ones, and that of `dataset.unlabeled`."""

import os
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from simclr.io.console import Note, Notes, pluralize
from simclr.io.errors import UserError
from simclr.manifest import TEST, UNLABELED, VALID, Manifest, file_of


def with_more_labels(own: Manifest, other: Manifest, source: str) -> Manifest:
    """Appends `other`. A file that both list appears once, with the later label if it has one.

    An image that already had a label keeps its split.
    """
    _check_alike(own, other, source)
    count, files = len(own.names), [_real_path(other, row) for row in range(len(other.names))]
    known = {_real_path(own, row): row for row in range(count)}
    known.pop(None, None)
    added = [row for row, file in enumerate(files) if file not in known]
    had_label, has_label = _has_label(own), _has_label(other)
    again = {known[x]: row for row, x in enumerate(files) if x in known and has_label[row]}
    names = [file_of(other.reader, x) or os.path.join(source, n) for x, n in enumerate(other.names)]
    both = own.concatenate(other.with_columns(names=names))
    if again:
        text = f"{source} labels {pluralize(len(again), 'image')} that an earlier source lists too"
        both = both.with_notes([Note(text)])

    # The rows of `both` from which the result takes its images, its labels and its splits.
    rows = np.array([*range(count), *(count + row for row in added)])
    label_rows = rows.copy()
    label_rows[list(again)] = [count + row for row in again.values()]
    split_rows = np.where(np.pad(had_label, (0, len(added))), rows, label_rows)
    relabelled = both.take(label_rows)
    merged = both.take(rows).with_columns(
        labels=relabelled.labels,
        targets=relabelled.targets,
        label_sets=relabelled.label_sets,
        splits=both.take(split_rows).splits,
    )
    if merged.is_extra is not None:  # a dataset.csv may bring such rows, and they must come last
        is_extra = merged.is_extra & ~_has_label(merged)
        merged = merged.with_columns(is_extra=is_extra).take(np.argsort(is_extra, kind="stable"))
    return replace(
        merged,
        class_order=own.class_order if own.class_order == other.class_order else None,
        label_hint=None,
        may_hold_tags=own.may_hold_tags or other.may_hold_tags,
    )


def _real_path(manifest: Manifest, row: int) -> str | None:
    file = file_of(manifest.reader, row)
    return file and os.path.realpath(file)


def _check_alike(own: Manifest, other: Manifest, source: str) -> None:
    if not _has_label(other).any():
        raise UserError(
            f"{source} has no labels. Fill them in, or give its images as --unlabeled instead."
        )
    ours, theirs = (each.label_sets and each.label_sets.classes for each in (own, other))
    if ours != theirs:
        raise UserError(
            f"{source} does not have the first source's columns of classes, so they cannot be read "
            "as one. Give both the same columns."
        )


def _has_label(manifest: Manifest) -> np.ndarray:
    found = np.array([bool(label) for label in manifest.labels or [""] * len(manifest.names)])
    if manifest.targets is not None:
        found |= np.isfinite(manifest.targets)
    if manifest.label_sets:
        found |= (manifest.label_sets.marks >= 0).any(axis=1)
    return found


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
    # Its own validation and test images are left out, with all that share a group with them.
    units = [group or row for row, group in enumerate(other.groups or [""] * len(other))]
    held = {units[row] for row, split in enumerate(other.splits or ()) if split in (VALID, TEST)}
    notes, rows = Notes(), [row for row, unit in enumerate(units) if unit not in held]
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
