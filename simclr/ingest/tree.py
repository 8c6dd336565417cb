"""A tree of files, in a folder or a zip file: its layout, and the metadata files within it."""

import os
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from simclr.config.dataset import DatasetSettings
from simclr.ingest.annotations import annotate
from simclr.ingest.bands import joined_bands, with_joined_bands
from simclr.ingest.companions import without_companions
from simclr.ingest.finder import Finder
from simclr.ingest.given_splits import split_lists, split_tables, splits_of_lists
from simclr.ingest.layout import read_layout
from simclr.ingest.rows import Rows, read_rows
from simclr.ingest.split_names import parse_name
from simclr.ingest.tables import MissingColumnError
from simclr.io.console import notice, some, warn
from simclr.io.errors import UserError
from simclr.io.files import decode_text, open_regular
from simclr.manifest import TEST, VALID, Manifest, Opener, manifest_of_files

_METADATA = ("metadata.csv", "metadata.jsonl")
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt", ".json", ".xlsx")
CUT_SLIDES = "Cut slides into tiles with python -m simclr.tile"
SLIDE_SUFFIXES = (".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vsi", ".bif", ".isyntax", ".qptiff")
_OTHER_IMAGE_SUFFIXES = (
    *SLIDE_SUFFIXES,
    *(".ima", ".nii", ".nii.gz", ".nrrd", ".mha", ".mhd"),
    *(".czi", ".nd2", ".lif", ".lsm", ".oib", ".ims", ".mrc", ".dm3", ".dm4", ".fits", ".fit"),
    *(".heic", ".heif", ".jxl", ".exr", ".hdr", ".svg", ".btf", ".ecw", ".sid", ".ntf"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".raw"),
    *(".mp4", ".mov", ".avi", ".mkv"),
)


def read_folder(
    root: Path, files: Sequence[str], settings: DatasetSettings, suffixes: tuple[str, ...]
) -> Manifest:
    """Reads the `files` that `list_files` found under `root`."""
    manifest_of = partial(manifest_of_files, root)
    return read_tree(files, manifest_of, lambda name: open_regular(root / name), settings, suffixes)


def read_tree(
    files: Sequence[str],
    manifest_of: Callable[[list[str], dict[str, list[str]]], Manifest],
    open_file: Opener,
    settings: DatasetSettings,
    suffixes: tuple[str, ...],
) -> Manifest:
    """Reads the images, labels and splits among `files`, which are sorted relative paths."""
    every = images = [name for name in files if name.lower().endswith(suffixes)]
    others, bands = sorted(set(files).difference(images)), {}
    name_other_images(others)
    if settings.infer:
        images = without_companions(images, open_file)
        if bands := joined_bands(images, open_file):
            every = images = with_joined_bands(images, bands)
    layout = read_layout(images, settings)
    manifest = manifest_of([images[row] for row in layout.rows], bands)
    _, manifest.labels, manifest.splits, manifest.group_columns = layout

    def text_of(name: str) -> str:
        try:
            with open_file(name) as file:
                return decode_text(file.read(), name, settings.encoding)
        except OSError as error:
            raise UserError(f"cannot read {name}: {error.strerror}. Check the file.") from error

    usual = (*_METADATA, "_classes.csv") if settings.infer and not layout.labels else _METADATA
    tables = [name for name in others if os.path.basename(name).lower() in usual]
    if tables and settings.labels != "folders":
        with _passed_over_by("dataset.labels=folders passes over metadata."):
            parts = _metadata_rows(every, tables, text_of, settings, suffixes)
            manifest = _with_rows(manifest, parts, settings)
    if settings.infer and settings.layout != "classes":
        with _passed_over_by("dataset.layout=classes passes over lists of splits."):
            manifest = _with_split_lists(manifest, others, text_of, settings, suffixes)
    if not manifest.labels and not manifest.label_hint:
        manifest.label_hint = hint_at_tables(others)
    return manifest


@contextmanager
def _passed_over_by(remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        error.args = (f"{error} {remedy}",)
        raise


def name_other_images(files: Iterable[str]) -> None:
    """Warns of images that are passed over for their type."""
    others = [name for name in files if name.lower().endswith(_OTHER_IMAGE_SUFFIXES)]
    if not others:
        return
    kinds = Counter(next(filter(name.lower().endswith, _OTHER_IMAGE_SUFFIXES)) for name in others)
    counts = ", ".join(f"{count:,} {suffix}" for suffix, count in kinds.most_common())
    remedy = CUT_SLIDES if kinds.keys() & SLIDE_SUFFIXES else "Convert them to PNG, JPEG or TIFF"
    warn(f"passed over files of a type that is not read ({counts}): {some(others)}. {remedy}")


def hint_at_tables(files: Iterable[str]) -> str | None:
    """Names the files that are likeliest to hold labels."""

    def is_named_so(name: str) -> bool:
        return bool(
            re.search(r"label|class|annot|truth|meta|train", os.path.basename(name).lower())
        )

    tables = [
        name
        for name in files
        if name.lower().endswith(_TABLE_SUFFIXES[:3])
        or (name.lower().endswith(_TABLE_SUFFIXES) and is_named_so(name))
    ]
    if not tables:
        return None
    tables.sort(key=lambda name: (not name.lower().endswith(".csv"), not is_named_so(name)))
    return (
        f"They may be in {some(tables)}: give such a list as --data, and the folder that its "
        "paths start from as dataset.root."
    )


def _with_split_lists(
    manifest: Manifest,
    others: list[str],
    text_of: Callable[[str], str],
    settings: DatasetSettings,
    suffixes: tuple[str, ...],
) -> Manifest:
    """The manifest with the splits of lists such as `train.txt`, and their labels if it has none.

    Folders that give a validation or a test split come first."""
    has_labels = bool(manifest.labels or manifest.label_sets) or manifest.targets is not None
    own = settings.updated(split_column=None)
    bare = own.updated(labels="none", label_column=None, target_column=None)
    if has_labels:  # so the columns that the settings name are those of the metadata
        bare = bare.updated(path_column=None, group_column=None)

    def read(tables: list[str], how: DatasetSettings) -> list[Rows]:
        parts = []
        for table in tables:
            is_test = parse_name(Path(table).stem).split_word == TEST
            finder, text = Finder.among(_images_of(manifest, is_test), suffixes), text_of(table)
            if finder.is_named_in(text):
                try:
                    rows = read_rows(text, table, finder, how)
                except MissingColumnError:
                    if not is_test:
                        raise
                    rows = read_rows(text, table, finder, bare)  # a competition withholds labels
                parts += [rows] if rows else []
        return parts

    candidates, splits = list(split_lists(others, manifest.names)), manifest.splits
    if {VALID, TEST}.isdisjoint(splits or ()):
        for tables in candidates:
            parts = read(tables, bare)
            if splits := splits_of_lists(
                {part.table: part.names for part in parts}, manifest.names
            ):
                manifest = annotate(manifest, _in_order(parts, manifest.names), bare)
                candidates = [tables]
                break
        else:
            return _with_split_table(manifest, split_tables(others), text_of, bare, suffixes)
    if not has_labels and settings.labels == "auto":
        try:
            for tables in candidates:
                if parts := read(tables, own):
                    manifest = annotate(replace(manifest), _in_order(parts, manifest.names), own)
                    break
        except UserError as error:  # pretraining does without labels
            manifest.label_hint = str(error)
    return replace(manifest, splits=splits)


def _images_of(manifest: Manifest, is_test: bool) -> list[str]:
    """The images that a list may mean, since train/ and test/ often number theirs alike."""
    if not manifest.splits or TEST not in manifest.splits:
        return manifest.names
    pairs = zip(manifest.names, manifest.splits, strict=True)
    return [name for name, split in pairs if (split == TEST) == is_test]


def _with_split_table(
    manifest: Manifest,
    tables: list[str],
    text_of: Callable[[str], str],
    settings: DatasetSettings,
    suffixes: tuple[str, ...],
) -> Manifest:
    """The manifest with the splits of the one table that has a column of them."""
    if len(tables) == 1:
        finder, text = Finder.among(manifest.names, suffixes), text_of(tables[0])
        if finder.is_named_in(text) and (rows := read_rows(text, tables[0], finder, settings)):
            manifest = annotate(manifest, _in_order([rows], manifest.names), settings)
    if not manifest.splits and settings.test_size:
        for table in tables:
            if abs(len(text_of(table).splitlines()) - len(manifest.names)) <= 2:
                raise UserError(
                    f"{table} has a line for each image, but no path and split that can be read. "
                    "To keep this split, give --data a list with the columns path and split."
                )
        if tables:
            notice(f"no split is read from {some(tables)}, which is no list of paths and splits")
    return manifest


def _metadata_rows(
    images: list[str],
    tables: list[str],
    text_of: Callable[[str], str],
    settings: DatasetSettings,
    suffixes: tuple[str, ...],
) -> list[Rows]:
    """The rows of those metadata files that name images, by their paths in the whole tree."""
    parts, known = [], set(images)
    for table in tables:
        start = table.removesuffix(os.path.basename(table))
        # Sorted paths that start alike lie together.
        below = images[bisect_left(images, start) : bisect_left(images, start + "\U0010ffff")]
        finder = Finder.among([name.removeprefix(start) for name in below], suffixes)
        rows = read_rows(text_of(table), table, finder, settings)
        names = [start + name for name in rows.names] if rows else []
        if missing := [name for name in names if name not in known]:
            warn(f"{table} lists {len(missing):,} images that are not there: {some(missing)}")
        elif not names:
            notice(f"passed over {table}, which names none of the images")
        if rows and len(missing) < len(names):
            parts.append(rows._replace(names=names))
    return parts


def _with_rows(manifest: Manifest, parts: list[Rows], settings: DatasetSettings) -> Manifest:
    """The manifest with what its metadata files say."""
    if not parts:
        return manifest
    rows = _in_order(parts, manifest.names)
    if "split" in rows.by_role and manifest.splits:  # a folder speaks for an empty cell
        cells = zip(rows.by_role["split"], manifest.splits, strict=True)
        rows.by_role["split"] = [cell or split for cell, split in cells]
    read = annotate(replace(manifest, labels=None), rows, settings)
    if manifest.splits and read.splits != manifest.splits:
        notice(f"the splits are those of {rows.table}, which differ from those of the folders")
    if not any(read.labels or ()) or (manifest.labels and _divide_alike(manifest, read)):
        read.labels, read.may_hold_tags = manifest.labels, False
        return read
    if manifest.labels:
        notice(
            f"the classes are those of {rows.table}, not the folders. For the folders, "
            "set dataset.labels=folders"
        )
    if unlisted := [name for name, line in zip(read.names, rows.lines, strict=True) if not line]:
        notice(f"{len(unlisted):,} images have no row in {rows.table}: {some(unlisted)}")
    return read


def _in_order(parts: list[Rows], names: list[str]) -> Rows:
    """One table with a row for each name. That of an unlisted image is empty, on line 0."""
    places: dict[str, tuple[Rows, int]] = {}
    for part in parts:
        for row, name in enumerate(part.names):
            first, at = places.setdefault(name, (part, row))
            roles = first.by_role.keys() & part.by_role.keys()
            if any(first.by_role[role][at] != part.by_role[role][row] for role in roles):
                raise UserError(f"{first.table} and {part.table} disagree about {name}. Keep one.")
    found = [places.get(name) for name in names]

    def joined(columns_of: Callable[[Rows], dict[str, list[str]]]) -> dict[str, list[str]]:
        def cell(key: str, part: Rows, row: int) -> str:
            return columns_of(part)[key][row] if key in columns_of(part) else ""

        keys = dict.fromkeys(key for part in parts for key in columns_of(part))
        return {key: [cell(key, *place) if place else "" for place in found] for key in keys}

    return Rows(
        some([part.table for part in parts]),
        names,
        joined(lambda part: part.by_role),
        joined(lambda part: part.spare),
        [place[0].lines[place[1]] if place else 0 for place in found],
        parts[0].delimiter,
    )


def _divide_alike(folders: Manifest, table: Manifest) -> bool:
    """Whether the table only has other names, such as numbers, for the folders' classes."""
    pairs = {pair for pair in zip(folders.labels or (), table.labels or (), strict=True) if pair[1]}
    return len(pairs) == len({own for own, _ in pairs} - {""}) == len({its for _, its in pairs})
