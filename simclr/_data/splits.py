"""Divides a catalog's rows into splits, making those that the source lacks."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simclr._config.dataset import DatasetSettings
from simclr._console import notice, some
from simclr._data.history import History, is_among
from simclr._data.sources.catalog import TEST, TRAIN, UNLABELED, VALID, Catalog, hash64
from simclr._errors import UserError


@dataclass
class Splits:
    """Sorted rows. `train` still has the images that pretraining holds out for validation."""

    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    unlabeled: np.ndarray
    made_test: np.ndarray  # the part of `test` that was taken from the training images

    def named(self) -> dict[str, np.ndarray]:
        parts = {TRAIN: self.train, VALID: self.valid, TEST: self.test, UNLABELED: self.unlabeled}
        return {name: rows for name, rows in parts.items() if len(rows)}


class Past(NamedTuple):
    """What an earlier run has settled."""

    recorded_test: Collection[str] | None = None
    history: History | None = None  # of its weights; None on a resume, which changes nothing


NO_PAST = Past()


def divide(
    catalog: Catalog,
    readable: np.ndarray,
    strata: np.ndarray,
    settings: DatasetSettings,
    past: Past = NO_PAST,
    contents: np.ndarray | None = None,
) -> Splits:
    """`strata` is each row's class, 0 if it has only a numeric target, or -1 if it has neither."""
    readable, appended = np.split(readable, [np.searchsorted(readable, catalog.own_count)])
    given = np.array(catalog.splits or [TRAIN] * len(strata), dtype=object)[readable]
    train, valid, test, unlabeled = (
        readable[given == name] for name in (TRAIN, VALID, TEST, UNLABELED)
    )
    _check_groups(catalog, {TRAIN: np.union1d(train, unlabeled), VALID: valid, TEST: test})
    made = train[:0]
    if not (strata[test] >= 0).any():
        made = _made_test(catalog, train, strata, settings, past, contents)
        made = with_their_groups(catalog, made, np.union1d(train, unlabeled))
    test, unlabeled = np.union1d(test, made), np.setdiff1d(unlabeled, made)
    if len(appended):
        assert contents is not None
        admitted = _admitted(catalog, contents, readable, appended, np.union1d(valid, test))
        unlabeled = np.union1d(unlabeled, admitted)
    return Splits(np.setdiff1d(train, made), valid, test, unlabeled, made)


def _admitted(
    catalog: Catalog, contents: np.ndarray, own: np.ndarray, appended: np.ndarray, held: np.ndarray
) -> np.ndarray:
    """The appended rows that are new, and have nothing to do with those that are `held` out."""
    new = appended[~is_among(contents[appended], contents[own])]
    admitted = np.setdiff1d(new, _appended_in_groups_of(catalog, contents, held))
    reasons = {
        "that the data has already": len(appended) - len(new),
        "in the groups of validation or test images": len(new) - len(admitted),
    }
    left_out = " and ".join(f"{count:,} {why}" for why, count in reasons.items() if count)
    notice(f"dataset.unlabeled adds {len(admitted):,} images{left_out and f', without {left_out}'}")
    return admitted


def _appended_in_groups_of(catalog: Catalog, contents: np.ndarray, held: np.ndarray) -> np.ndarray:
    """The second source may have another name for a group, which a copy of an image gives away."""
    appended = np.arange(catalog.own_count, len(catalog.names))
    copies = appended[is_among(contents[appended], contents[held])]
    related = with_their_groups(catalog, np.union1d(held, copies), appended)
    return np.intersect1d(related, appended)


def _made_test(
    catalog: Catalog,
    train: np.ndarray,
    strata: np.ndarray,
    settings: DatasetSettings,
    past: Past,
    contents: np.ndarray | None,
) -> np.ndarray:
    """The recorded images, and for each class that has none, a share that is as fresh as can be."""
    names = set(past.recorded_test or ())
    recorded = train[[catalog.names[row] in names for row in train]]
    if names and not past.history:
        return recorded
    is_spent = None
    if past.history and contents is not None:
        is_spent = is_among(contents, past.history.fitted_on)
        if names:  # otherwise, all encoders get one split of the same data
            is_spent |= is_among(contents, past.history.pretrained_on)
    labelled, seed = train[strata[train] >= 0], f"{settings.split_seed}"
    chosen = hold_out(catalog, labelled, strata, settings.test_size, seed, is_spent=is_spent)
    return np.union1d(recorded, chosen[~np.isin(strata[chosen], strata[recorded])])


def training_and_validation(
    catalog: Catalog,
    splits: Splits,
    pool: np.ndarray,
    strata: np.ndarray,
    settings: DatasetSettings,
    contents: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The source's own validation split, or else `valid_size` of its own part of the pool."""
    if not settings.valid_size:
        return pool, pool[:0]
    if len(splits.valid):
        return pool, splits.valid
    seed = f"validation {settings.split_seed}"
    own = pool[pool < catalog.own_count]
    valid = hold_out(catalog, own, strata, settings.valid_size, seed, at_least=2)
    related = _appended_in_groups_of(catalog, contents, valid) if catalog.appended else valid
    return np.setdiff1d(pool, np.union1d(valid, related)), valid


def hold_out(
    catalog: Catalog,
    rows: np.ndarray,
    strata: np.ndarray,
    share: float,
    seed: str,
    at_least: int = 1,
    is_spent: np.ndarray | None = None,
) -> np.ndarray:
    """About `share` of each stratum, in whole groups, and never the last of a stratum.

    Groups are ranked by a hash of their name, so new images move few of the old ones. Those with
    an image that `is_spent` come last.
    """
    if not share:
        return rows[:0]
    groups = catalog.groups
    keys = (f"{seed} {(groups and groups[row]) or catalog.names[row]}" for row in rows.tolist())
    _, unit, sizes = np.unique(
        np.fromiter(map(hash64, keys), np.uint64), return_inverse=True, return_counts=True
    )
    unit_strata = np.empty(len(sizes), np.int64)
    unit_strata[unit] = strata[rows]
    if groups:  # a group counts towards its most common class
        pairs, counts = np.unique(np.stack([unit, strata[rows]]), axis=1, return_counts=True)
        by_count = np.argsort(counts, kind="stable")
        unit_strata[pairs[0, by_count]] = pairs[1, by_count]

    chosen = np.zeros(len(sizes), bool)
    comes_last = np.zeros(len(sizes), bool)
    if is_spent is not None:
        comes_last[unit[is_spent[rows]]] = True
    by_stratum = np.lexsort((comes_last, unit_strata))
    for units in np.split(by_stratum, np.flatnonzero(np.diff(unit_strata[by_stratum])) + 1):
        middles = np.cumsum(sizes[units]) - sizes[units] / 2
        count = int((middles <= share * sizes[units].sum()).sum())
        chosen[units[: min(max(count, 1), len(units) - 1)]] = True
    if not chosen.any() or sizes[chosen].sum() < at_least:
        spare = np.flatnonzero(~chosen)
        chosen[spare[: max(0, min(at_least - int(chosen.sum()), len(spare) - 2))]] = True
    return np.asarray(rows[chosen[unit]])


def with_their_groups(catalog: Catalog, rows: np.ndarray, pool: np.ndarray) -> np.ndarray:
    if not (groups := catalog.groups):
        return rows
    taken = {groups[row] for row in rows} - {""}
    return np.union1d(rows, pool[[groups[row] in taken for row in pool]])


def _check_groups(catalog: Catalog, parts: dict[str, np.ndarray]) -> None:
    if not catalog.groups:
        return
    homes = defaultdict(set)
    for name, rows in parts.items():
        for row in rows.tolist():
            homes[catalog.groups[row]].add(name)
    if straddling := [
        f"{group} ({' and '.join(sorted(names))})"
        for group, names in homes.items()
        if group and len(names) > 1
    ]:
        raise UserError(
            f"these groups lie in more than one split, which would inflate scores: "
            f"{some(straddling)}. Move each into one split, or drop the split column."
        )
