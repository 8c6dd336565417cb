"""Finds groups that no column states, such as the slices of a subject or the frames of a clip.

Names suggest groups, and thumbnails decide, so the result is the same for every encoder:

1. Split each name into tokens. A *stem* is its first few: `clip03` in `clip03_frame10.jpg`.
2. Sample pairs of images with one stem. The first image's *peers* are others of its class, and the
   pair's *rank* is the share of them that are closer to it than its partner is: 0.5 by chance.
3. If the mean rank is low, link each stem's images within a class, then maybe across classes and
   splits. Try folders as stems first, then ever longer starts of the names, then their ends.
4. Link runs of consecutive numbers, up to where the picture changes.

A partition of the images is an array of each one's *representative*: a fixed member of its set.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.data.duplicates import cached_rows, comparison_images, first_occurrence, partition_by
from simclr.data.store import Store
from simclr.io.console import Notes, some
from simclr.io.errors import UserError
from simclr.manifest import LEFT_OUT, TEST, TRAIN, VALID, Manifest, hash64

# A token is a hash, a number or a word.
_TOKEN = re.compile(r"(?<![^\W_])[0-9a-f]{8,}(?![^\W_])|\d+|[^\W\d_]+")
_NOUNS = {"patient", "subject", "participant", "person", "donor", "case", "slide", "video"}
_SIDE = 8  # of a thumbnail, in pixels
_PAIRS, _PEERS = 100, 16  # how many are sampled
_BATCH_SIZE = 256  # pairs compared at once
_MAX_STEM_TOKENS = 12
_TOKENS_FROM_ID = (2, 3, 4)  # from an ID to the name's end; random letters and digits give more
_ALIKE, _CLEAR = 0.37, 0.2  # the mean ranks below which pairs are alike, and clearly so
_RANK_MARGIN = 0.1  # by which held-out pairs may rank worse than training pairs
_CLOSE = 0.75  # consecutive images are linked below this fraction of the peers' median distance
_RUN_COLOUR_WEIGHT = 0.3  # low, because consecutive images can match in colour by chance
_ENERGY_FLOOR, _COLOUR_FLOOR = 100, 10  # keep flat images and equal colours from dominating
# The largest share of its class that a group may hold. A few words are more often subclasses.
_NUMBERED_SHARE, _NAMED_SHARE = 0.75, 0.4
_LARGE_SHARE = 1 / 3  # larger groups are tested apart from the rest
_SMALL_SHARE = 0.01  # numbered groups this small cost nothing, so they need no proof
_BLOCKS = 16  # a class that is one long sequence is cut into this many
_STEM_MATCHES, _RUN_MATCHES = 8, 4  # how many training images a held-out one is compared with
# An image's peers agree with it in the first array, and differ from it in the second.
_Peers = tuple[np.ndarray, np.ndarray]


class _Stems(NamedTuple):
    """The stems of one length. Each array has an entry for every image."""

    overall: np.ndarray  # the partition by stem
    in_class: np.ndarray  # the partition by stem and class
    share: np.ndarray  # of the image's class that has its stem, or 0 if no other image does
    is_trusted: np.ndarray  # whether the name alone is proof, as `patient12` is


def related_names(store: Store, strata: np.ndarray, settings: DatasetSettings) -> list[list[str]]:
    """Lists the image names in each group. The first is a training image's, if it has any."""
    manifest = store.manifest
    given = np.array(manifest.splits or [TRAIN] * len(manifest))
    may_be_related = np.asarray(manifest.columns.get("may_be_related", False))
    rows = np.flatnonzero(may_be_related & (store.facts["bands"] > 0) & (given != LEFT_OUT))
    if not len(rows):
        return []
    splits = np.select([given == VALID, given == TEST], [1, 2], default=0)
    strata = np.where(splits, -1, strata)  # held-out labels must not influence the groups
    key = "related", hash64("\0".join(manifest.names)), rows, strata, splits
    find = partial(_find, store, rows, strata, splits)
    representatives = cached_rows(store, settings, find, *key)
    members = defaultdict(list)
    for row in np.flatnonzero(representatives != np.arange(len(representatives))).tolist():
        members[representatives[row]].append(manifest.names[row])
    return [[manifest.names[first], *names] for first, names in members.items()]


def with_related(
    manifest: Manifest, related: Sequence[Sequence[str]], settings: DatasetSettings, notes: Notes
) -> Manifest:
    """Names each group after its first image, and leaves out its images in later splits."""
    manifest = manifest.with_columns(may_be_related=None)
    remedy = "set dataset.groups=none"
    group_of = {name: names[0] for names in related for name in names}
    if not group_of:
        return manifest
    notes.add(
        f"{len(group_of):,} images form {len(related):,} groups by their names and looks, such as "
        f"{some(related[0], 2)}, so each stays in one split. If they are independent, {remedy}"
    )
    split_of = dict(zip(manifest.names, manifest.splits or (), strict=False))
    for split in (VALID, TEST):
        held = [name for name, its_split in split_of.items() if its_split == split]
        if shared := [x for x in held if split_of.get(group_of.get(x, x), split) != split]:
            cause = (
                f"{len(shared):,} of the {len(held):,} {split} images share a group with training "
                f"images, as {shared[0]} does with {group_of[shared[0]]}, which inflates scores"
            )
            if 2 * len(shared) > len(held) and settings.test_size:
                raise UserError(
                    f"{cause}. Move each group into one split, or give the images without splits. "
                    f"If they are independent, {remedy}."
                )
            notes.warn(f"{cause}. They are left out of {split}. If they are independent, {remedy}")
            split_of |= dict.fromkeys(shared, LEFT_OUT)
    groups = list(map(group_of.get, manifest.names, manifest.groups or [""] * len(manifest)))
    splits = manifest.splits and list(map(split_of.get, manifest.names, manifest.splits))
    return manifest.with_columns(groups=groups, splits=splits)


def _find(store: Store, rows: np.ndarray, strata: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Returns, for each row of the store, the representative of its group."""
    rows = rows[np.argsort(store.facts["digest"][rows], kind="stable")]  # a reproducible shuffle
    search = _Search(store, rows, strata[rows], splits[rows])
    search.link_stems([(posixpath.basename(folder),) for folder in search.folders])
    search.link_stems(search.tokens, may_trust=True)
    search.link_stems([name[::-1] for name in search.tokens])
    search.link_sequences()
    representatives = np.arange(len(strata))
    representatives[rows] = rows[search.groups]
    return representatives


class _Search:
    """Builds `groups`, a partition of the shuffled rows, which it refers to by their position."""

    def __init__(self, store: Store, rows: np.ndarray, strata: np.ndarray, splits: np.ndarray):
        self._store, self._rows = store, rows
        self._is_held = splits > 0
        self._has_label = strata >= 0
        paths = [store.manifest.names[row].rpartition("/") for row in rows.tolist()]
        names = (re.sub(r"\.[a-z]\w{1,3}$", "", name.lower()) for _, _, name in paths)
        self.folders = [folder for folder, _, _ in paths]
        self.tokens = [tuple(_TOKEN.findall(name)) for name in names]
        self._folder = partition_by(self.folders)
        # Without a label, an image's folder stands for its class.
        labels = np.where(self._has_label, strata, len(strata) + self._folder)
        self._class = _intersect(splits, labels)
        self._thumbnails = np.zeros((len(rows), _SIDE, _SIDE, 3), np.float16)
        self._is_decoded = np.zeros(len(rows), bool)
        self.groups = np.arange(len(rows))

    def link_stems(self, tokens: Sequence[tuple[str, ...]], may_trust: bool = False) -> None:
        """Tries the first token of the names as their group, then the first two, and so on."""
        lengths = np.array(list(map(len, tokens)))
        stem = np.zeros(len(tokens), np.int64)
        has_number = after_noun = np.zeros(len(tokens), bool)
        for depth in range(min(lengths.max(), _MAX_STEM_TOKENS)):
            words = [name[depth] if depth < len(name) else "" for name in tokens]
            stem = _intersect(stem, partition_by(words))
            in_class = _intersect(stem, self._class)
            share = np.where(_sizes(in_class) > 1, _sizes(in_class) / _sizes(self._class), 0)
            is_number = np.array([not word.isalpha() for word in words])
            has_number = has_number | is_number
            max_share = np.select([has_number, self._has_label], [_NUMBERED_SHARE, _NAMED_SHARE])
            is_candidate = (share <= max_share) | self._is_held
            is_candidate &= (lengths > depth) & (_sizes(self.groups) == 1) & (_sizes(stem) > 1)
            longest = np.zeros_like(lengths)
            np.maximum.at(longest, stem, lengths)
            is_rare_id = np.isin(longest[stem] - depth, _TOKENS_FROM_ID) & (share <= _SMALL_SHARE)
            stems = _Stems(stem, in_class, share, may_trust & is_number & (after_noun | is_rare_id))
            after_noun = np.array([word in _NOUNS for word in words])
            next_token = partition_by(name[depth + 1 : depth + 2] for name in tokens)
            # Names of different forms may share a folder, so each form is tried on its own.
            forms = 2 * longest[stem] + is_number
            for form in np.unique(forms[is_candidate]):
                self._try_stems(np.flatnonzero(is_candidate & (forms == form)), stems, next_token)

    def _try_stems(self, rows: np.ndarray, stems: _Stems, next_token: np.ndarray) -> None:
        """Links rows of one stem within a class, then across classes, then across splits."""
        is_held = self._is_held[rows]
        held, train = rows[is_held], rows[~is_held]
        # Pairs differ in the next token, so that they say nothing about a longer stem.
        longer = _intersect(_intersect(stems.in_class[rows], self._folder[rows]), next_token[rows])
        branches = rows[np.unique(longer[~is_held])]
        ranks, any_trusted = self._link_within_classes(train, branches, stems)
        representatives = train[stems.in_class[train] == train]
        pairs = _neighbours(representatives, stems.overall)[:_PAIRS]
        if any_trusted or _is_below(self._ranks(pairs, (self._class, stems.in_class)), _CLEAR):
            self.groups[train] = train[first_occurrence(stems.overall[train])]
        if ranks:
            self._link_held_stems(held, representatives, stems, float(np.mean(ranks)))

    def _link_within_classes(
        self, train: np.ndarray, branches: np.ndarray, stems: _Stems
    ) -> tuple[list[float], bool]:
        """Tests pairs of `branches`. Returns the accepted ranks, and whether names were trusted."""
        accepted: list[float] = []
        any_trusted = False
        is_large = stems.share[branches] > _LARGE_SHARE
        for part in (branches[~is_large], branches[is_large]):
            pairs = _neighbours(part, stems.in_class)[:_PAIRS]
            ranks = self._ranks(pairs, (self._class, stems.in_class))
            is_trusted = bool(2 * stems.is_trusted[pairs].sum() > pairs.size)
            any_trusted |= is_trusted
            # Large groups cost more, so they need more proof, unless small ones have given it.
            limit = _ALIKE - stems.share[pairs[:, 0]] / 2
            if is_trusted or _is_below(ranks, limit) or (accepted and (ranks - _ALIKE).sum() < 0):
                members = train[np.isin(stems.in_class[train], stems.in_class[part])]
                self.groups[members] = stems.in_class[members]
                accepted.extend(ranks)
        return accepted, any_trusted

    def _link_held_stems(
        self, held: np.ndarray, train: np.ndarray, stems: _Stems, train_rank: float
    ) -> None:
        """Groups held-out rows by stem, and joins them to `train` rows if they look alike."""
        self.groups[held] = stems.in_class[held]
        stem = stems.overall
        train = train[np.argsort(stem[train], kind="stable")]
        start, end = (np.searchsorted(stem[train], stem[held], side) for side in ("left", "right"))
        held, start, end = (x[end > start] for x in (held, start, end))
        near = train[np.minimum(start[:, None] + np.arange(_STEM_MATCHES), end[:, None] - 1)]
        if self._resemble_training(held, near, (self._class, stems.in_class), train_rank):
            self.groups[held] = self.groups[train[start]]

    def link_sequences(self) -> None:
        """Links images, or groups of them, that follow each other by number and look alike."""
        keys = ["/".join(x.zfill(20) if x.isdigit() else x for x in name) for name in self.tokens]
        prefix = partition_by(key.partition("0")[0] for key in keys)  # padded numbers start with 0
        series = _intersect(_intersect(self._class, self._folder), prefix)
        numbered = (row for row in np.unique(self.groups).tolist() if "0" in keys[row])
        rows = np.array(sorted(numbered, key=keys.__getitem__), np.int64)
        is_held = self._is_held[rows]
        held, train = rows[is_held], rows[~is_held]
        pairs = _neighbours(train, series)
        positions = np.arange(len(keys))
        peers = np.where(self.groups == positions, series, -1), positions
        ranks = self._ranks(pairs[:_PAIRS], peers)
        if not _is_below(ranks, _ALIKE):
            return
        runs = self._runs(train[np.argsort(series[train], kind="stable")], pairs, peers)
        offsets = np.arange(_RUN_MATCHES) - _RUN_MATCHES // 2
        near = train.take(np.cumsum(~is_held)[is_held, None] + offsets, mode="clip")
        if self._resemble_training(held, near, peers, float(ranks.mean())):
            pairs = np.stack([near.ravel(), held.repeat(_RUN_MATCHES)], axis=1)
            close = pairs[self._are_close(pairs, peers)]
            runs[close[:, 1]] = runs[close[:, 0]]
        self.groups = runs[self.groups]

    def _runs(self, ordered: np.ndarray, pairs: np.ndarray, peers: _Peers) -> np.ndarray:
        """Partitions the rows into runs of close pairs, and cuts very long runs into blocks."""
        follows = np.isin(ordered, pairs[self._are_close(pairs, peers), 1])
        run = first_occurrence(np.cumsum(~follows))
        class_size = _sizes(self._class[ordered])
        block = (np.arange(len(ordered)) - run) * _BLOCKS // class_size
        is_long = _sizes(run) > _NUMBERED_SHARE * class_size
        runs = np.arange(len(self.groups))
        runs[ordered] = ordered[_intersect(run, np.where(is_long, block, 0))]
        return runs

    def _resemble_training(
        self, held: np.ndarray, near: np.ndarray, peers: _Peers, train_rank: float
    ) -> bool:
        """Whether held-out images match one of their `near` rows, as numbering may just restart."""
        sample = np.argsort(held)[:_PAIRS]
        pairs = np.stack(np.broadcast_arrays(near, held[:, None]), axis=2)[sample]
        best = self._ranks(pairs.reshape(-1, 2), peers).reshape(pairs.shape[:2]).min(axis=1)
        tries = np.array([len(set(rows)) for rows in pairs[:, :, 0].tolist()])
        ranks = 1 - (1 - best) ** tries  # corrects for taking the best of several
        limit = np.minimum(1 + _RANK_MARGIN - (1 - train_rank) ** tries, _ALIKE)
        return bool((ranks - limit).sum() < 0) if train_rank < _CLEAR else _is_below(ranks, limit)

    def _ranks(self, pairs: np.ndarray, peers: _Peers) -> np.ndarray:
        to_partner, to_peers = self._distances(pairs, peers, colour_weight=1)
        closer = (to_peers < to_partner).sum(axis=1) + (to_peers == to_partner).sum(axis=1) / 2
        return np.asarray((closer + 0.5) / (np.isfinite(to_peers).sum(axis=1) + 1))

    def _are_close(self, pairs: np.ndarray, peers: _Peers) -> np.ndarray:
        to_partner, to_peers = self._distances(pairs, peers, _RUN_COLOUR_WEIGHT)
        is_far = to_partner < _CLOSE * to_peers
        return np.asarray(2 * is_far.sum(axis=1) > np.isfinite(to_peers).sum(axis=1))

    def _distances(
        self, pairs: np.ndarray, peers: _Peers, colour_weight: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """From each pair's first image to its second [P, 1] and peers [P, _PEERS], NaN for none."""
        same, different = peers
        first = pairs[:, :1]
        order = np.argsort(same, kind="stable")
        start = np.searchsorted(same[order], same[first])
        others = order.take(start + np.arange(_PEERS), mode="wrap")
        is_peer = (same[others] == same[first]) & (different[others] != different[first])
        is_peer &= (others != pairs[:, 1:]) & (np.arange(_PEERS) < len(order))
        rows = np.c_[pairs, np.where(is_peer, others, first)]
        self._decode(rows)
        batches = (self._thumbnails[x] for x in np.array_split(rows, 1 + len(rows) // _BATCH_SIZE))
        found = np.concatenate([_distances_from_first(x, colour_weight) for x in batches])
        return found[:, :1], np.where(is_peer, found[:, 1:], np.nan)

    def _decode(self, rows: np.ndarray) -> None:
        new = np.unique(rows[~self._is_decoded[rows]])
        if len(new):
            new = new[np.argsort(self._rows[new])]
            chunks = comparison_images(self._store, self._rows[new], _SIDE)
            self._thumbnails[new] = np.concatenate(list(chunks))
            self._is_decoded[new] = True


def _distances_from_first(images: np.ndarray, colour_weight: float) -> np.ndarray:
    """Compares the first of each set [n, m, S, S, 3] with the rest, in its best flip or turn."""
    images = images.astype(np.float32)
    means = images.mean(axis=(2, 3), keepdims=True)
    colour = np.linalg.norm((means[:, 1:] - means[:, :1])[:, :, 0, 0], axis=2)
    images -= means
    images /= np.sqrt(np.square(images).sum(axis=(2, 3, 4), keepdims=True) + _ENERGY_FLOOR)
    sides = images[:, 0], images[:, 0, ::-1]
    turns = np.stack([np.rot90(side, n, (1, 2)) for side in sides for n in range(4)], axis=4)
    flat = images.reshape(*images.shape[:2], 3 * _SIDE**2)[:, 1:]
    cosines = (flat @ turns.reshape(len(turns), 3 * _SIDE**2, 8)).max(axis=2)
    return np.asarray(np.sqrt((1 - cosines).clip(0)) * (colour + _COLOUR_FLOOR) ** colour_weight)


def _is_below(ranks: np.ndarray, limit: np.ndarray | float) -> bool:
    """Whether the mean rank is below the limit, and 3 standard errors below chance."""
    return bool((ranks - limit).sum() < 0 and ranks.mean() < 0.5 - 3 / np.sqrt(12 * len(ranks)))


def _neighbours(rows: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """Pairs [P, 2] each row with the next of its set, sorted by the first."""
    rows = rows[np.argsort(sets[rows], kind="stable")]
    pairs = np.stack([rows[:-1], rows[1:]], axis=1)[np.diff(sets[rows]) == 0]
    return np.asarray(pairs[np.argsort(pairs[:, 0])])


def _intersect(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each row, the first row that agrees with it in both arrays."""
    return first_occurrence(first.astype(np.int64) << 32 | second)


def _sizes(sets: np.ndarray) -> np.ndarray:
    return np.asarray(np.bincount(sets)[sets])
