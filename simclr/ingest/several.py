"""Reads several labelled sources as one, as after rounds of labelling."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from simclr.ingest.unlabeled import BothReader, file_of
from simclr.io.console import notice, pluralize
from simclr.io.errors import UserError
from simclr.manifest import TRAIN, Manifest


def with_more_labels(own: Manifest, other: Manifest, source: str) -> Manifest:
    """Appends `other`. A file that both list counts once, with the later label if there is one."""
    _check_alike(own, other, source)
    count, files = len(own.names), [_real_path(other, row) for row in range(len(other.names))]
    known = {_real_path(own, row): row for row in range(count)}
    known.pop(None, None)
    added = [row for row, file in enumerate(files) if file not in known]
    had_label, has_label = _has_label(own), _has_label(other)
    again = {known[x]: row for row, x in enumerate(files) if x in known and has_label[row]}
    if again:
        notice(f"{source} labels {pluralize(len(again), 'image')} that an earlier source lists too")
    # Each row of the result, as a row of the two manifests one after the other.
    rows = np.array([*range(count), *(count + row for row in added)])
    labelled = rows.copy()
    labelled[list(again)] = [count + row for row in again.values()]
    placed = np.where(np.pad(had_label, (0, len(added))), rows, labelled)  # a split is kept

    def texts(name: str, chosen: np.ndarray, blank: str = "") -> list[str] | None:
        ours, theirs = getattr(own, name), getattr(other, name)
        both = (ours or [blank] * count) + (theirs or [blank] * len(files))
        return [both[row] for row in chosen.tolist()] if ours or theirs else None

    def numbers(name: str, chosen: np.ndarray) -> Any:
        parts = [getattr(each, name) for each in (own, other)]
        if (like := parts[parts[0] is None]) is None:
            return None
        blanks = (np.full((len(each.names), *like.shape[1:]), np.nan) for each in (own, other))
        return np.concatenate([b if x is None else x for x, b in zip(parts, blanks, strict=True)])[
            chosen
        ]

    sets = own.label_sets
    if sets and other.label_sets:
        sets = replace(sets, marks=np.concatenate([sets.marks, other.label_sets.marks])[labelled])
    has_stamps = own.stamps is not None and other.stamps is not None
    return Manifest(
        BothReader(own.reader, count, other.reader, np.array(added, np.int64)),
        own.names
        + [file_of(other.reader, x) or os.path.join(source, other.names[x]) for x in added],
        numbers("stamps", rows) if has_stamps else None,
        texts("labels", labelled),
        numbers("targets", labelled),
        texts("splits", placed, TRAIN),
        texts("groups", rows),
        own.class_order if own.class_order == other.class_order else None,
        in_memory=own.in_memory and other.in_memory,
        sequential=own.sequential or other.sequential,
        positions=numbers("positions", rows),
        slides=texts("slides", rows),
        patients=texts("patients", rows),
        chosen_groups=texts("chosen_groups", rows),
        may_hold_tags=own.may_hold_tags or other.may_hold_tags,
        label_sets=sets,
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
