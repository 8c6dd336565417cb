"""Divides a manifest's rows into splits, and makes the splits that the source lacks.

A split that is made here never separates a group, such as a patient, or copies of one image.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.data.duplicates import first_occurrence, partition_by
from simclr.data.history import History, is_among
from simclr.io.console import Note, some
from simclr.io.errors import UserError
from simclr.manifest import LEFT_OUT, TEST, TRAIN, UNLABELED, VALID, Manifest, hash64

_LARGEST_LINKED = 1 / 3  # groups are not merged by copies beyond this fraction of all images


@dataclass
class Splits:
    """The sorted rows of each split. `train` includes what pretraining holds out for validation."""

    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    unlabeled: np.ndarray
    made_test: np.ndarray  # the part of `test` that was taken from the training images
    notes: tuple[Note, ...] = ()

    def named(self) -> dict[str, np.ndarray]:
        parts = {TRAIN: self.train, VALID: self.valid, TEST: self.test, UNLABELED: self.unlabeled}
        return {name: rows for name, rows in parts.items() if len(rows)}


class RecordedSplits(NamedTuple):
    """What an earlier run recorded about its splits, which new splits must respect."""

    recorded_test: Collection[str] | None = None
    history: History | None = None  # what the weights were trained on; None on a resume
    recorded_copies: Sequence[Sequence[str]] | None = None  # on a resume, the names of near-copies
    test_digests: np.ndarray | None = None  # identify the test images of an earlier fit


NO_RECORDED_SPLITS = RecordedSplits()


class Copies(NamedTuple):
    """Identifies the rows that show the same picture."""

    digests: np.ndarray  # [N, 2], the digests of each image's file and of its pixels
    families: Callable[[], np.ndarray]  # each row's first near-copy; slow, so it is computed lazily

    def are_of(self, rows: np.ndarray, originals: np.ndarray) -> np.ndarray:
        """Whether each row is a copy or near-copy of one of the originals."""
        is_related = np.isin(self.families()[rows], self.families()[originals])
        return is_related | is_among(self.digests[rows], self.digests[originals])


def divide(
    manifest: Manifest,
    readable: np.ndarray,
    strata: np.ndarray,
    settings: DatasetSettings,
    recorded_splits: RecordedSplits = NO_RECORDED_SPLITS,
    copies: Copies | None = None,
) -> Splits:
    """Sorts the readable rows into splits, and makes a test split if none has labels.

    `strata` is each row's class, 0 if it has only a numeric target, or -1 if it has neither.
    """
    readable, appended = np.split(readable, [np.searchsorted(readable, manifest.own_count)])
    given = np.array(manifest.splits or [TRAIN] * len(strata), dtype=object)[readable]
    train, valid, test = (readable[given == name] for name in (TRAIN, VALID, TEST))
    unlabeled = readable[given == UNLABELED]
    pool = np.union1d(train, unlabeled)
    _check_groups(manifest, {TRAIN: pool, VALID: valid, TEST: test})
    made = train[:0]
    if copies and recorded_splits.test_digests is not None:
        earlier = train[is_among(copies.digests[train], recorded_splits.test_digests)]
        made = _in_same_units(split_units(manifest, copies.families()), earlier, pool)
    if not (len(made) or (strata[test] >= 0).any()):
        made = _made_test(manifest, train, pool, strata, settings, recorded_splits, copies)
    test, unlabeled = np.union1d(test, made), np.setdiff1d(unlabeled, made)
    train = np.setdiff1d(train, made)
    if not len(appended):
        return Splits(train, valid, test, unlabeled, made)
    assert manifest.splits and copies
    # `dataset.unlabeled` adds only the images that are new, and unrelated to those held out.
    appended = appended[[manifest.splits[row] != LEFT_OUT for row in appended.tolist()]]
    new = appended[~copies.are_of(appended, readable)]
    added = np.setdiff1d(new, _appended_in_groups_of(manifest, copies, np.union1d(valid, test)))
    reasons = {
        "that the data has already": len(appended) - len(new),
        "in the groups of validation or test images": len(new) - len(added),
    }
    text = f"dataset.unlabeled adds {len(added):,} images"
    if left_out := " and ".join(f"{count:,} {why}" for why, count in reasons.items() if count):
        text += f", without {left_out}"
    return Splits(train, valid, test, np.union1d(unlabeled, added), made, (Note(text),))


def _appended_in_groups_of(manifest: Manifest, copies: Copies, held: np.ndarray) -> np.ndarray:
    """Returns the rows of `dataset.unlabeled` that share a group with the `held` rows.

    That source may name a group differently, so a copy of a held image also links the two.
    """
    appended = np.arange(manifest.own_count, len(manifest.names))
    known = np.union1d(held, appended[copies.are_of(appended, held)])
    return _in_same_units(_first_of_groups(manifest), known, appended)


def _made_test(
    manifest: Manifest,
    train: np.ndarray,
    pool: np.ndarray,
    strata: np.ndarray,
    settings: DatasetSettings,
    recorded_splits: RecordedSplits,
    copies: Copies | None,
) -> np.ndarray:
    """Returns the recorded test images, plus a new sample of each class that they lack."""
    names = set(recorded_splits.recorded_test or ())
    recorded = train[[manifest.names[row] in names for row in train]]
    labelled = train[strata[train] >= 0]
    kept = _in_same_units(_first_of_groups(manifest), recorded, pool)
    if (names and not recorded_splits.history) or not (settings.test_size and len(labelled)):
        return kept
    units = split_units(manifest, copies.families() if copies else None)
    if len(_in_same_units(units, recorded, train)) > 1.5 * len(recorded):
        # The recorded split was made without knowing these groups or copies, so it is discarded.
        names, recorded, kept = set(), train[:0], train[:0]
    is_seen = None
    if recorded_splits.history and copies:
        is_seen = is_among(copies.digests, recorded_splits.history.fitted_on)
        if names:  # without a recorded split, the choice must not depend on the encoder
            is_seen |= is_among(copies.digests, recorded_splits.history.pretrained_on)
    seed = f"{settings.split_seed}"
    chosen = hold_out(manifest, units, labelled, strata, settings.test_size, seed, is_seen=is_seen)
    chosen = chosen[~np.isin(strata[chosen], strata[recorded])]
    return np.union1d(kept, _in_same_units(units, chosen, pool))


def training_and_validation(
    manifest: Manifest,
    splits: Splits,
    pool: np.ndarray,
    strata: np.ndarray,
    settings: DatasetSettings,
    copies: Copies,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows for pretraining, and the source's validation split or else a new one."""
    if not settings.valid_size:
        return pool, pool[:0]
    if len(splits.valid):
        return pool, splits.valid
    seed = f"validation {settings.split_seed}"
    own, units = pool[pool < manifest.own_count], split_units(manifest, copies.families())
    valid = hold_out(manifest, units, own, strata, settings.valid_size, seed, at_least=2)
    has_extra = manifest.own_count < len(manifest)
    related = _appended_in_groups_of(manifest, copies, valid) if has_extra else valid
    return np.setdiff1d(pool, np.union1d(valid, related)), valid


def hold_out(
    manifest: Manifest,
    units: np.ndarray,
    rows: np.ndarray,
    strata: np.ndarray,
    share: float,
    seed: str,
    at_least: int = 1,
    is_seen: np.ndarray | None = None,
) -> np.ndarray:
    """Selects about `share` of each stratum in whole `split_units`, never a stratum's last.

    Units are ranked by a hash of their name, so adding images changes few choices. Units with an
    image that the model has seen (`is_seen`) are chosen last.
    """
    if not share:
        return rows[:0]
    groups, unit_of = manifest.groups, units[rows].tolist()
    names = [(groups and groups[row]) or manifest.names[row] for row in rows.tolist()]
    # A unit takes its shortest name, since a copy added later tends to have a longer one.
    name_of = dict(sorted(zip(unit_of, names, strict=True), key=lambda pair: -len(pair[1])))
    keys = np.fromiter((hash64(f"{seed} {name_of[unit]}") for unit in unit_of), np.uint64)
    _, unit, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    unit_strata = np.empty(len(sizes), np.int64)
    unit_strata[unit] = strata[rows]
    if groups:  # a group counts towards its most common class
        pairs, counts = np.unique(np.stack([unit, strata[rows]]), axis=1, return_counts=True)
        by_count = np.argsort(counts, kind="stable")
        unit_strata[pairs[0, by_count]] = pairs[1, by_count]

    chosen = np.zeros(len(sizes), bool)
    comes_last = np.zeros(len(sizes), bool)
    if is_seen is not None:
        comes_last[unit[is_seen[rows]]] = True
    by_stratum = np.lexsort((comes_last, unit_strata))
    for ranked in np.split(by_stratum, np.flatnonzero(np.diff(unit_strata[by_stratum])) + 1):
        middles = np.cumsum(sizes[ranked]) - sizes[ranked] / 2
        count = int((middles <= share * sizes[ranked].sum()).sum())
        chosen[ranked[: min(max(count, 1), len(ranked) - 1)]] = True
    if not chosen.any() or sizes[chosen].sum() < at_least:
        others = np.flatnonzero(~chosen)
        chosen[others[: max(0, min(at_least - int(chosen.sum()), len(others) - 2))]] = True
    return np.asarray(rows[chosen[unit]])


def split_units(manifest: Manifest, families: np.ndarray | None) -> np.ndarray:
    """Numbers the units that a split keeps whole: rows linked by a group or by being copies."""
    groups = _first_of_groups(manifest)
    if families is None:
        return groups
    own = manifest.own_count  # `dataset.unlabeled` must not influence how the data is split
    return np.concatenate([linked(groups[:own], families[:own]), groups[own:]])


def linked(groups: np.ndarray, families: np.ndarray) -> np.ndarray:
    """Merges groups that share a copy. Both arrays give the first row of each row's set.

    A blank tile in every slide would merge everything and leave nothing to split. Such groups stay
    separate, and copies that then cross a split are left out of its score.
    """
    rows = np.arange(len(groups))
    if (groups == rows).all():
        return families
    if (groups[families] == groups).all():
        return groups
    from scipy.sparse import coo_array, csgraph  # slow to import

    links = coo_array((np.ones(len(rows)), (groups, groups[families])), shape=(len(rows),) * 2)
    component = csgraph.connected_components(links, directed=False)[1][groups]
    is_giant = np.bincount(component)[component] > _LARGEST_LINKED * len(rows)
    return np.where(is_giant, groups, first_occurrence(component))


def _first_of_groups(manifest: Manifest) -> np.ndarray:
    """Returns the first row of each row's group. An image without a group is its own group."""
    if not manifest.groups:
        return np.arange(len(manifest.names))
    return partition_by(name or row for row, name in enumerate(manifest.groups))


def _in_same_units(units: np.ndarray, rows: np.ndarray, pool: np.ndarray) -> np.ndarray:
    return pool[np.isin(units[pool], units[rows])]


def _check_groups(manifest: Manifest, parts: dict[str, np.ndarray]) -> None:
    if not manifest.groups:
        return
    splits_of = defaultdict(set)
    for name, rows in parts.items():
        for row in rows.tolist():
            splits_of[manifest.groups[row]].add(name)
    if shared := [group for group, names in splits_of.items() if group and len(names) > 1]:
        listed = [f"{group} ({' and '.join(sorted(splits_of[group]))})" for group in shared]
        raise UserError(
            f"these groups lie in more than one split, which would inflate scores: {some(listed)}. "
            "Move each into one split, or drop the split column."
        )
