"""Finds groups that no column states, such as the slices of a subject or the frames of a clip.

Names suggest which images belong together, and pixels decide. A way of grouping is accepted if,
in a sample of pairs, an image is far more like its partner than like others of its class. The
thumbnails for that are decoded here, so the result is the same for every encoder.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import partial

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.data.duplicates import cached_rows, comparison_images, first_occurrence
from simclr.data.store import Store
from simclr.io.console import Notes, some
from simclr.io.errors import UserError
from simclr.manifest import LEFT_OUT, TEST, TRAIN, VALID, Manifest, hash64

_TOKEN = re.compile(
    r"(?<![^\W_])[0-9a-f]{8,}(?![^\W_])|\d+|[^\W\d_]+"
)  # a hash, a number or a word
_NOUNS = {"patient", "subject", "participant", "person", "donor", "case", "slide", "video"}
_SIDE, _PAIRS, _PEERS = 8, 100, 16  # the thumbnails' side, and how many pairs and peers are sampled
_DEEPEST = 12  # the most tokens in a stem
# A pair's rank is the share of the peers that are closer than the partner: 0.5 by chance.
_ALIKE, _CLEAR = 0.37, 0.2  # the mean ranks below which pairs are alike, and clearly so
_CLOSE = 0.75  # consecutive images are linked below this fraction of the peers' median distance
# The largest share of its class that a group may hold. A few words are more often subclasses.
_NUMBERED_SHARE, _NAMED_SHARE = 0.75, 0.4
_SMALL_SHARE = 0.01  # numbered groups this small cost nothing, so they need no proof
_BLOCKS = 16  # a class that is one long sequence is cut into this many
# An image's peers agree with it in the first array, and differ from it in the second.
_Peers = tuple[np.ndarray, np.ndarray]


def related_names(store: Store, strata: np.ndarray, settings: DatasetSettings) -> list[list[str]]:
    """Lists the image names in each group. The first is a training image's, if it has any."""
    manifest = store.manifest
    given = np.array(manifest.splits or [TRAIN] * len(manifest))
    is_free = np.asarray(manifest.columns.get("may_be_related", False)) & (store.facts["bands"] > 0)
    if not len(rows := np.flatnonzero(is_free & (given != LEFT_OUT))):
        return []
    splits = (given == VALID) + 2 * (given == TEST)
    strata = np.where(splits, -1, strata)  # held-out labels must not influence the groups
    key = "related", hash64("\0".join(manifest.names)), rows, strata, splits
    leaders = cached_rows(store, settings, partial(_find, store, rows, strata, splits), *key)
    members = defaultdict(list)
    for row in np.flatnonzero(leaders != np.arange(len(leaders))).tolist():
        members[leaders[row]].append(manifest.names[row])
    return [[manifest.names[leader], *names] for leader, names in members.items()]


def with_related(
    manifest: Manifest, related: Sequence[Sequence[str]], settings: DatasetSettings, notes: Notes
) -> Manifest:
    """Names each group after its first image, and leaves out its images in later splits."""
    manifest, remedy = manifest.with_columns(may_be_related=None), "set dataset.groups=none"
    if not (group_of := {name: names[0] for names in related for name in names}):
        return manifest
    notes.add(
        f"{len(group_of):,} images form {len(related):,} groups by their names and looks, such as "
        f"{some(related[0], 2)}, so each stays in one split. If they are independent, {remedy}"
    )
    split_of = dict(zip(manifest.names, manifest.splits or (), strict=False))
    for split in (VALID, TEST):
        held = [name for name, own in split_of.items() if own == split]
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
    """Returns, for each row of the store, the row that stands for its group."""
    rows = rows[np.argsort(store.facts["digest"][rows], kind="stable")]  # a reproducible shuffle
    search = _Search(store, rows, strata[rows], splits[rows])
    folders = [(posixpath.basename(folder),) for folder in search.folders]
    search.link_stems(folders)
    search.link_stems(search.tokens, may_trust=True)
    search.link_stems([own[::-1] for own in search.tokens])
    search.link_sequences()
    leaders = np.arange(len(strata))
    leaders[rows] = rows[search.leaders]
    return leaders


class _Search:
    """Groups shuffled rows. Each set of rows is identified by the position of its first."""

    def __init__(
        self, store: Store, rows: np.ndarray, strata: np.ndarray, splits: np.ndarray
    ) -> None:
        self._store, self._rows, self._is_held = store, rows, splits > 0
        paths = [store.manifest.names[row].rpartition("/") for row in rows.tolist()]
        stems = (re.sub(r"\.[a-z]\w{1,3}$", "", name.lower()) for _, _, name in paths)
        self.folders = [folder for folder, _, _ in paths]
        self.tokens = [tuple(_TOKEN.findall(stem)) for stem in stems]
        self._folder, self._has_label = _firsts(self.folders), strata >= 0
        # Without a label, an image's folder stands for its class.
        self._class = _joint(splits, np.where(self._has_label, strata, len(strata) + self._folder))
        self._thumbnails = np.zeros((len(rows), _SIDE, _SIDE, 3), np.float16)
        self._is_decoded = np.zeros(len(rows), bool)
        self.leaders = np.arange(len(rows))

    def link_stems(self, tokens: Sequence[tuple[str, ...]], may_trust: bool = False) -> None:
        """Tries the first token of the names as their group, then the first two, and so on."""
        lengths, stem = np.array(list(map(len, tokens))), np.zeros(len(tokens), np.int64)
        has_number = after_noun = np.zeros(len(tokens), bool)
        for depth in range(min(lengths.max(), _DEEPEST)):
            words = [own[depth] if depth < len(own) else "" for own in tokens]
            stem = _joint(stem, _firsts(words))
            is_number = np.array([not word.isalpha() for word in words])
            has_number, cell = has_number | is_number, _joint(stem, self._class)
            share = (_sizes(cell) > 1) * _sizes(cell) / _sizes(self._class)
            largest = np.where(has_number, _NUMBERED_SHARE, _NAMED_SHARE * self._has_label)
            is_free = (share <= largest) | self._is_held
            is_free &= (lengths > depth) & (_sizes(self.leaders) == 1) & (_sizes(stem) > 1)
            longest = np.zeros_like(lengths)
            np.maximum.at(longest, stem, lengths)
            is_id = is_number & np.isin(longest[stem] - depth, (2, 3, 4))  # unlike random letters
            is_trusted = may_trust & (after_noun & is_number | is_id & (share <= _SMALL_SHARE))
            after_noun = np.array([word in _NOUNS for word in words])
            following = _firsts(own[depth + 1 : depth + 2] for own in tokens)
            # Names of different forms may share a folder, so each form is tried on its own.
            form = 2 * longest[stem] + is_number
            for each in np.unique(form[is_free]):
                rows = np.flatnonzero(is_free & (form == each))
                # Pairs differ in the next token, so that they say nothing about a longer stem.
                ends = _joint(_joint(cell[rows], self._folder[rows]), following[rows])
                branches = rows[np.unique(ends[~self._is_held[rows]])]
                self._try_stems(rows, branches, stem, cell, share, is_trusted)

    def _try_stems(
        self,
        rows: np.ndarray,
        branches: np.ndarray,
        stem: np.ndarray,
        cell: np.ndarray,
        share: np.ndarray,
        is_trusted: np.ndarray,
    ) -> None:
        """Links rows of one stem within a class (a cell), across classes and across splits."""
        held, train = rows[self._is_held[rows]], rows[~self._is_held[rows]]
        ranks, peers, is_sure = list[float](), (self._class, cell), False
        for part in (share[branches] <= 1 / 3, share[branches] > 1 / 3):
            pairs = _neighbours(branches[part], cell)[:_PAIRS]
            found, limit = self._ranks(pairs, peers), _ALIKE - share[pairs[:, 0]] / 2
            is_sure |= (trusts := bool(2 * is_trusted[pairs].sum() > pairs.size))
            # Large groups cost more, so they need more proof, unless small ones have given it.
            if trusts or _is_below(found, limit) or (ranks and (found - _ALIKE).sum() < 0):
                members = train[np.isin(cell[train], cell[branches[part]])]
                self.leaders[members], ranks = cell[members], [*ranks, *found]
        cells = train[cell[train] == train]
        if is_sure or _is_below(self._ranks(_neighbours(cells, stem)[:_PAIRS], peers), _CLEAR):
            self.leaders[train] = train[first_occurrence(stem[train])]
        if not ranks:
            return
        self.leaders[held] = cell[held]
        cells = cells[np.argsort(stem[cells], kind="stable")]
        start, end = (np.searchsorted(stem[cells], stem[held], side) for side in ("left", "right"))
        held, start, end = (x[end > start] for x in (held, start, end))
        near = cells[np.minimum(start[:, None] + np.arange(8), end[:, None] - 1)]
        if self._recurs(held, near, peers, float(np.mean(ranks))):
            self.leaders[held] = self.leaders[cells[start]]

    def link_sequences(self) -> None:
        """Links images, or groups of them, that follow each other by number and look alike."""
        keys = ["/".join(x.zfill(20) if x.isdigit() else x for x in own) for own in self.tokens]
        prefix = _firsts(key.partition("0")[0] for key in keys)
        numbered = (row for row in np.unique(self.leaders).tolist() if "0" in keys[row])
        rows = np.array(sorted(numbered, key=keys.__getitem__), np.int64)
        train, series = (
            rows[~self._is_held[rows]],
            _joint(_joint(self._class, self._folder), prefix),
        )
        pairs, own = _neighbours(train, series), np.arange(len(keys))
        peers = np.where(self.leaders == own, series, -1), own
        ranks = self._ranks(pairs[:_PAIRS], peers)
        if not _is_below(ranks, _ALIKE):
            return
        ordered = train[np.argsort(series[train], kind="stable")]
        follows = np.isin(ordered, pairs[self._are_close(pairs, peers), 1])
        run, place = first_occurrence(np.cumsum(~follows)), np.arange(len(ordered))
        total = _sizes(self._class[ordered])
        block = (place - run) * _BLOCKS // total * (_sizes(run) > _NUMBERED_SHARE * total)
        own[ordered] = ordered[_joint(run, block)]
        held, before = rows[self._is_held[rows]], np.cumsum(~self._is_held[rows])
        near = train.take(before[self._is_held[rows], None] + np.arange(-2, 2), mode="clip")
        if self._recurs(held, near, peers, float(ranks.mean())):
            pairs = np.stack([near.ravel(), held.repeat(4)], axis=1)
            close = pairs[self._are_close(pairs, peers)]
            own[close[:, 1]] = own[close[:, 0]]
        self.leaders = own[self.leaders]

    def _recurs(self, held: np.ndarray, near: np.ndarray, peers: _Peers, usual: float) -> bool:
        """Whether held-out images are as like one of the rows `near` each as training images are.

        Numbering may restart in each split, so names alone prove nothing.
        """
        pairs = np.stack(np.broadcast_arrays(near, held[:, None]), axis=2)[
            np.argsort(held)[:_PAIRS]
        ]
        best = self._ranks(pairs.reshape(-1, 2), peers).reshape(pairs.shape[:2]).min(axis=1)
        tries = np.array([len(set(rows)) for rows in pairs[:, :, 0].tolist()])
        ranks, limit = 1 - (1 - best) ** tries, np.minimum(1.1 - (1 - usual) ** tries, _ALIKE)
        return bool((ranks - limit).sum() < 0) if usual < _CLEAR else _is_below(ranks, limit)

    def _ranks(self, pairs: np.ndarray, peers: _Peers) -> np.ndarray:
        own, others = self._distances(pairs, peers, tint=1)
        closer = (others < own[:, None]).sum(axis=1) + (others == own[:, None]).sum(axis=1) / 2
        return np.asarray((closer + 0.5) / (np.isfinite(others).sum(axis=1) + 1))

    def _are_close(self, pairs: np.ndarray, peers: _Peers) -> np.ndarray:
        own, others = self._distances(pairs, peers, tint=0.3)  # colours can match by chance
        is_far = own[:, None] < _CLOSE * others
        return np.asarray(2 * is_far.sum(axis=1) > np.isfinite(others).sum(axis=1))

    def _distances(
        self, pairs: np.ndarray, peers: _Peers, tint: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """From each pair's first image to its second, and to its peers, with NaN for none."""
        (among, unit), first = peers, pairs[:, :1]
        order = np.argsort(among, kind="stable")
        others = order.take(
            np.searchsorted(among[order], among[first]) + np.arange(_PEERS), mode="wrap"
        )
        is_peer = (among[others] == among[first]) & (unit[others] != unit[first])
        is_peer &= (others != pairs[:, 1:]) & (np.arange(_PEERS) < len(order))
        rows = np.c_[pairs, np.where(is_peer, others, first)]
        if len(new := np.unique(rows[~self._is_decoded[rows]])):
            new = new[np.argsort(self._rows[new])]
            chunks = comparison_images(self._store, self._rows[new], _SIDE)
            self._thumbnails[new], self._is_decoded[new] = np.concatenate(list(chunks)), True
        batches = np.array_split(rows, 1 + len(rows) // 256)
        found = np.concatenate([_apart(self._thumbnails[batch], tint) for batch in batches])
        return found[:, 0], np.where(is_peer, found[:, 1:], np.nan)


def _apart(images: np.ndarray, tint: float) -> np.ndarray:
    """How far the first of each set [n, m, S, S, 3] is from the others. `tint` weights colour."""
    images = images.astype(np.float32)
    means = images.mean(axis=(2, 3), keepdims=True)
    colour = np.linalg.norm((means[:, 1:] - means[:, :1])[:, :, 0, 0], axis=2)
    images -= means
    images /= np.sqrt(np.square(images).sum(axis=(2, 3, 4), keepdims=True) + 100)
    sides = images[:, 0], images[:, 0, ::-1]
    turns = np.stack([np.rot90(side, n, (1, 2)) for side in sides for n in range(4)], axis=4)
    flat = images.reshape(*images.shape[:2], 3 * _SIDE**2)[:, 1:]
    cosines = (flat @ turns.reshape(len(turns), 3 * _SIDE**2, 8)).max(axis=2)
    return np.asarray(np.sqrt((1 - cosines).clip(0)) * (colour + 10) ** tint)


def _is_below(ranks: np.ndarray, limit: np.ndarray | float) -> bool:
    """Whether the mean rank is below the limit, and 3 standard errors below chance."""
    return bool((ranks - limit).sum() < 0 and ranks.mean() < 0.5 - 3 / np.sqrt(12 * len(ranks)))


def _neighbours(rows: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """Pairs [P, 2] each row with the next of its set, sorted by the first."""
    rows = rows[np.argsort(sets[rows], kind="stable")]
    pairs = np.stack([rows[:-1], rows[1:]], axis=1)[np.diff(sets[rows]) == 0]
    return np.asarray(pairs[np.argsort(pairs[:, 0])])


def _firsts(keys: Iterable[Hashable]) -> np.ndarray:
    first: dict[Hashable, int] = {}
    return np.array([first.setdefault(key, row) for row, key in enumerate(keys)])


def _joint(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each row, the first row that agrees with it in both arrays."""
    return first_occurrence(first.astype(np.int64) << 32 | second)


def _sizes(sets: np.ndarray) -> np.ndarray:
    return np.asarray(np.bincount(sets)[sets])
