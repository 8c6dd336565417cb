"""The ImageSet: a decoded, labelled and split source, used by both pretraining and evaluation."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from simclr.augment.views import eval_view
from simclr.config.dataset import DatasetSettings
from simclr.data.duplicates import families_from_names, families_of, signatures_in
from simclr.data.history import sketches_of
from simclr.data.ranges import check_images
from simclr.data.related import related_names, with_related
from simclr.data.splits import NO_RECORDED_SPLITS, Copies, RecordedSplits, Splits, divide
from simclr.data.store import Store, open_store
from simclr.data.workers import Batches
from simclr.io.console import Note, Notes, some, table
from simclr.io.errors import UserError
from simclr.labels import identity, in_class_order, read_class_list
from simclr.manifest import LEFT_OUT, TEST, TRAIN, Manifest
from simclr.preprocessing import Pixels, Preprocessing

CPU = torch.device("cpu")
_MOST_CLASSES = 12  # the overview sums any further classes in one row


@dataclass
class ImageSet:
    """The images of a source with their labels, splits and copies. Arrays have a value per row."""

    manifest: Manifest
    store: Store
    preprocessing: Preprocessing
    classes: list[str]
    labels: np.ndarray  # class indices; -1 without a class
    targets: np.ndarray  # regression targets; NaN without one
    strata: np.ndarray  # what splits are stratified by; -1 with neither
    splits: Splits
    copies: Copies  # as used for splitting; on a resume, those that the run recorded
    find_families: Callable[[], np.ndarray]  # the near-copy search; lazy and cached
    related: Sequence[Sequence[str]] = ()  # the names in each group that names and pixels gave
    notes: tuple[Note, ...] = ()  # the manifest's, and those of decoding and splitting

    @property
    def families(self) -> np.ndarray:
        """For each row, the first row that is a copy or near-copy of it."""
        return self.find_families()

    @property
    def typical_side(self) -> int:
        """The median of the readable images' shorter sides, in pixels."""
        facts = self.store.facts
        return int(np.median(facts["size"][facts["bands"] > 0].min(axis=1)))

    @cached_property
    def sketches(self) -> np.ndarray:
        """A compact signature per row, with which a model recognises near-copies in other data."""
        signatures = signatures_in(self.store, np.arange(len(self.families)))
        return sketches_of(self.contents()[:, 0], signatures, self.families)

    def load(self, batches: Batches, device: torch.device = CPU) -> Generator[Pixels, None, None]:
        """Yields the pixels of each batch of rows."""
        return self.store.load(batches, self.preprocessing, device)

    def plain(self, batches: Batches, device: torch.device = CPU) -> Generator[Tensor, None, None]:
        """Yields the encoder's inputs for each batch of rows, without augmentation."""
        with closing(self.load(batches, device)) as loaded:
            yield from (eval_view(pixels, self.preprocessing) for pixels in loaded)

    def pixels(self, rows: np.ndarray, device: torch.device = CPU) -> Pixels:
        (pixels,) = self.load([rows], device)
        return pixels

    def seen_as(self, preprocessing: Preprocessing, settings: DatasetSettings) -> "ImageSet":
        """Returns the same images, labels and splits with another encoder's preprocessing."""
        store = self.store.decoded_as(preprocessing.decode_spec(), settings)
        check_images(store.facts, preprocessing)
        notes = tuple(dict.fromkeys([*self.notes, *store.notes]))
        return replace(self, store=store, preprocessing=preprocessing, notes=notes)

    def names(self, rows: np.ndarray) -> list[str]:
        return [self.manifest.names[row] for row in rows.tolist()]

    def resolved_manifest(self) -> Manifest:
        """Returns the manifest with the final class names and splits, as dataset.csv stores it."""
        manifest = self.manifest
        splits = np.array(manifest.splits or [TRAIN] * len(manifest), dtype=object)
        is_readable = self.store.facts["bands"] > 0  # the others keep the split of their source
        splits[is_readable] = LEFT_OUT
        for name, rows in self.splits.named().items():
            splits[rows] = name
        if not (self.classes and manifest.labels):
            return manifest.with_columns(splits=splits.tolist())
        # The label -1 is not a class, but it is still a value for regression.
        pairs = zip(self.labels.tolist(), manifest.labels, strict=True)
        labels = [self.classes[i] if i >= 0 else raw if raw == "-1" else "" for i, raw in pairs]
        manifest = manifest.with_columns(labels=labels, splits=splits.tolist())
        return replace(manifest, class_order=self.classes)

    def names_of_copies(self) -> list[list[str]]:
        """Lists the names in each set of near-copies, which a run records in order to resume.

        The `related` groups follow, each marked by an empty first name.
        """
        families, members = self.copies.families(), defaultdict(list)
        for row in np.flatnonzero(np.bincount(families)[families] > 1).tolist():
            members[families[row]].append(self.manifest.names[row])
        return [*members.values(), *(["", *names] for names in self.related)]

    def unreadable(self) -> list[str]:
        errors = sorted(self.store.errors.items())
        return [f"{self.manifest.names[row]}\t{why}" for row, why in errors]

    def settings_used(self, settings: DatasetSettings) -> DatasetSettings:
        """Returns the settings with each `auto` resolved to the value in use."""
        used = asdict(self.preprocessing) | {"bands": self.preprocessing.bands or "auto"}
        if used.get("squash_above"):  # a stated crop would also apply to long images
            used["center_crop"] = "auto"
        return settings.updated(
            **{key: value for key, value in used.items() if key in dict(settings)},
            cache=self.store.pixels is not None,
            num_workers=self.store.workers,
        )

    def contents(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Returns [n, 2] digests: of each image's file, and of its pixels."""
        return self.copies.digests[rows]

    def shuffled(self, rows: np.ndarray) -> np.ndarray:
        """Shuffles rows in an order that depends only on the images, so all commands agree."""
        return rows[np.argsort(self.contents(rows)[:, 0], kind="stable")]

    def fingerprint(self, rows: np.ndarray) -> str:
        """Returns a digest of the images' content and order, independent of their location."""
        digests = self.store.facts["digest"][rows]
        return hashlib.blake2b(digests.tobytes(), digest_size=16).hexdigest()


def in_batches(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def sample(rows: np.ndarray, most: int, seed: int = 0) -> np.ndarray:
    """Samples at most `most` rows at random, and returns them sorted."""
    return np.sort(np.random.default_rng(seed).permutation(rows)[:most])


def open_images(
    manifest: Manifest,
    preprocessing: Preprocessing,
    settings: DatasetSettings,
    recorded_splits: RecordedSplits = NO_RECORDED_SPLITS,
    store: Store | None = None,
) -> ImageSet:
    """Decodes a manifest's images, numbers their classes and divides them into splits."""
    store = store or open_store(manifest, preprocessing.decode_spec(), settings)
    notes = Notes([*manifest.notes, *store.notes])
    if store.errors:
        listed = [f"{manifest.names[row]} ({why})" for row, why in sorted(store.errors.items())]
        notes.warn(f"left out {len(listed):,} unreadable images: {some(listed, 10)}")
    if preprocessing.input_shape[2] == 1 and (store.facts["bands"] == 3).any():
        notes.add("the encoder takes one channel, so colour images are converted to grey")
    readable = np.flatnonzero(store.facts["bands"] > 0)
    classes, labels = number_classes(manifest, readable, notes, settings.classes, settings.encoding)
    targets = np.full(len(labels), np.nan) if manifest.targets is None else manifest.targets
    strata = labels if classes else np.where(np.isnan(targets), -1, 0)
    if 2 * len(classes) > (labels >= 0).sum():  # probably whole-number targets, not classes
        strata = strata.clip(max=0)
    if manifest.is_multilabel and (sets := manifest.label_sets):
        strata = sets.strata()
        if settings.classes:
            order = _listed(set(sets.classes), settings.classes, settings.encoding, notes)
            manifest = manifest.with_columns(label_sets=sets.as_classes(*order))
    families = known = cache(partial(families_of, store, settings))
    if (recorded := recorded_splits.recorded_copies) is None:
        related: Sequence[Sequence[str]] = related_names(store, strata, settings)
    else:
        related = [names[1:] for names in recorded if not names[0]]
        known = cache(partial(families_from_names, manifest.names, [x for x in recorded if x[0]]))
    manifest = with_related(manifest, related, settings, notes)
    digests = np.stack([store.facts["digest"], store.facts["pixels"]], axis=1).astype(np.int64)
    copies = Copies(digests, known)
    splits = divide(manifest, readable, strata, settings, recorded_splits, copies)
    images = ImageSet(
        manifest, store, preprocessing, classes, labels, targets, strata, splits, copies, families
    )
    return replace(images, related=related, notes=(*notes, *splits.notes))


def overview(images: ImageSet, source: str) -> Note:
    """Returns a note with a table of how many images each class has in each split."""
    splits, classes = images.splits.named(), images.classes
    if images.manifest.is_multilabel and (sets := images.manifest.label_sets):
        has, classes = np.c_[images.strata < 0, sets.marks == 1], list(sets.classes)
        if (has_none := (sets.marks == 0).all(axis=1)).any():
            has, classes = np.c_[has, has_none], [*classes, "none of these"]
        columns = [has[rows].sum(axis=0) for rows in splits.values()]
    else:
        labels = images.labels + 1
        columns = [np.bincount(labels[at], minlength=len(classes) + 1) for at in splits.values()]
    counts = np.array(columns).T  # the first row counts the images without a class
    lines = list(zip(classes[:_MOST_CLASSES], counts[1:], strict=False))
    if rest := len(classes[_MOST_CLASSES:]):
        lines.append((f"{rest:,} more classes", counts[-rest:].sum(axis=0)))
    numbered = np.array([np.isfinite(images.targets[rows]).sum() for rows in splits.values()])
    if not classes and numbered.any():
        lines.append(("with a number", numbered))
        counts[0] -= numbered
    if counts[0].any():
        lines.append(("no label", counts[0]))
    test = f"{TEST} (made)" if len(images.splits.made_test) else TEST
    header = ["", *(test if name == TEST else name for name in splits)]
    cells = ([name, *(f"{count:,}" for count in row)] for name, row in lines)
    return Note(f"read {source} as\n{table([header, *cells])}")


def number_classes(
    manifest: Manifest,
    readable: np.ndarray,
    notes: Notes,
    class_file: str | None,
    encoding: str | None = None,
) -> tuple[list[str], np.ndarray]:
    """Returns the class names, and each row's class index, which is -1 without a label."""
    labels = manifest.labels or [""] * len(manifest.names)
    present = {labels[row] for row in readable.tolist()} - {""}
    others = present - {"-1"}
    if "-1" in present and others != {"1"} and all(name.isdecimal() for name in others):
        notes.add(f"{labels.count('-1'):,} images have the label -1, which counts as none")
        present = others
    if not present:
        return [], np.full(len(labels), -1)
    classes = manifest.class_order or in_class_order(present)
    positions = {name: position for position, name in enumerate(classes)}
    if class_file:
        classes, positions = _listed(present, class_file, encoding, notes)
    return classes, np.fromiter((positions.get(label, -1) for label in labels), np.int64)


def _listed(
    names: set[str], class_file: str, encoding: str | None, notes: Notes
) -> tuple[list[str], dict[str, int]]:
    """Reads a class list, and finds each name in it: exactly, or else by an unclaimed spelling."""
    classes = read_class_list(Path(class_file), encoding, notes)
    exact = {name: position for position, name in enumerate(classes)}
    spelt = {identity(name): position for name, position in exact.items() if name not in names}
    positions = {name: exact[name] for name in names & exact.keys()}
    for name in sorted(names - exact.keys()):
        if identity(name) in spelt:
            positions[name] = spelt.pop(identity(name))
    if not positions and all(name.isdecimal() for name in names):  # labels are line indices
        positions = {name: int(name) for name in names if int(name) < len(classes)}
    if missing := sorted(names - positions.keys()):
        raise UserError(f"{class_file} lacks the classes {some(missing)}. Add a line for each.")
    return classes, positions
