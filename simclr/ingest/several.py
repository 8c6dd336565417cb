"""Merges several labelled sources into one, for example after rounds of labelling."""

import os
from dataclasses import replace

import numpy as np

from simclr.io.console import Note, pluralize
from simclr.io.errors import UserError
from simclr.manifest import Manifest, file_of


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


def _has_label(manifest: Manifest) -> np.ndarray:
    found = np.array([bool(label) for label in manifest.labels or [""] * len(manifest.names)])
    if manifest.targets is not None:
        found |= np.isfinite(manifest.targets)
    if manifest.label_sets:
        found |= (manifest.label_sets.marks >= 0).any(axis=1)
    return found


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
