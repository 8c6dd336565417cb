"""Reads a tree of files, in a folder or a zip file, with the metadata files inside it."""

import os
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from simclr.config.dataset import DatasetSettings
from simclr.ingest.annotations import annotate
from simclr.ingest.companions import joined_bands, with_joined_bands, without_companions
from simclr.ingest.files import (
    SLIDE_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    EveryImage,
    FileReader,
    Opener,
    holds_image,
    image_suffixes,
)
from simclr.ingest.layout import with_layout
from simclr.ingest.rows import Finder, Rows, merge_rows, read_rows
from simclr.ingest.splits import parse_name, split_lists, split_tables, splits_of_lists
from simclr.ingest.tables import MissingColumnError
from simclr.io.console import Note, Notes, some
from simclr.io.errors import UserError
from simclr.io.files import open_regular
from simclr.io.workbooks import Sheets, sheets_of
from simclr.manifest import TEST, VALID, Manifest, SourceReader

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.xlsx")
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx", ".txt", ".json")
_LABEL_FILE = re.compile("label|class|annot|truth|meta|train")
CUT_SLIDES = "Cut slides into tiles with python -m simclr.tile"


def read_folder(root: Path, files: Sequence[str], settings: DatasetSettings) -> Manifest:
    """Reads the `files` that `list_files` found under `root`."""
    reader_of = partial(FileReader, str(root))
    return read_tree(files, reader_of, lambda name: open_regular(root / name), settings)


def read_tree(
    files: Sequence[str],
    reader_of: Callable[[list[str], dict[str, list[str]]], SourceReader],
    open_file: Opener,
    settings: DatasetSettings,
) -> Manifest:
    """Finds the images, labels and splits among `files`, which are sorted relative paths.

    `reader_of` makes a reader from image names and the band files of each name.
    """
    suffixes = image_suffixes(settings)
    images = [name for name in files if holds_image(name, open_file, suffixes)]
    others, tables = sorted(set(files).difference(images)), _Tables(open_file, settings, suffixes)
    manifest = Manifest.of(reader_of(images, {}), images).with_notes(unsupported_images(others))
    if settings.infer:
        if not isinstance(settings, EveryImage):
            manifest = without_companions(manifest, open_file)
        if bands := joined_bands(manifest.names, open_file, tables.notes):
            images = with_joined_bands(manifest.names, bands)
            manifest = Manifest.of(reader_of(images, bands), images).with_notes(manifest.notes)
    if isinstance(settings, EveryImage):
        return manifest.with_notes(tables.notes)
    manifest = with_layout(manifest, settings)

    usual = (*_METADATA, "_classes.csv") if settings.infer and not manifest.labels else _METADATA
    if settings.labels != "folders":
        with _adding_remedy("Set dataset.labels=folders to ignore metadata files."):
            metadata = [name for name in others if os.path.basename(name).lower() in usual]
            manifest = tables.with_metadata(manifest, metadata, images)
    if settings.infer and settings.layout != "classes":
        with _adding_remedy("Set dataset.layout=classes to ignore split lists."):
            manifest = tables.with_split_lists(manifest, others)
    if not manifest.labels and not manifest.label_hint:
        manifest = replace(manifest, label_hint=hint_at_tables(others))
    return manifest.with_notes(tables.notes)


@contextmanager
def _adding_remedy(remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        error.args = (f"{error} {remedy}",)
        raise


def unsupported_images(files: Iterable[str]) -> list[Note]:
    """Returns a warning about image files that are skipped because of their type, if any."""
    others = [name for name in files if name.lower().endswith(UNSUPPORTED_SUFFIXES)]
    if not others:
        return []
    kinds = Counter(next(filter(name.lower().endswith, UNSUPPORTED_SUFFIXES)) for name in others)
    counts = ", ".join(f"{count:,} {suffix}" for suffix, count in kinds.most_common())
    remedy = CUT_SLIDES if kinds.keys() & SLIDE_SUFFIXES else "Convert them to PNG, JPEG or TIFF"
    text = f"skipped files of unsupported types ({counts}): {some(others)}. {remedy}"
    return [Note(text, is_warning=True)]


def hint_at_tables(files: Iterable[str]) -> str | None:
    """Returns a hint that names the files most likely to hold labels."""

    def is_named_so(name: str) -> bool:
        return bool(_LABEL_FILE.search(os.path.basename(name).lower()))

    tables = [name for name in files if name.lower().endswith(_TABLE_SUFFIXES)]
    tables = [x for x in tables if x.lower().endswith(_TABLE_SUFFIXES[:4]) or is_named_so(x)]
    if not tables:
        return None
    tables.sort(key=lambda name: (not name.lower().endswith(".csv"), not is_named_so(name)))
    return (
        f"They may be in {some(tables)}: give such a list as --data, and the folder that its "
        "paths start from as dataset.root."
    )


@dataclass
class _Tables:
    """Applies the metadata files and split lists that lie among the images of a tree."""

    open_file: Opener
    settings: DatasetSettings
    suffixes: tuple[str, ...]
    notes: Notes = field(default_factory=Notes)

    def with_metadata(self, manifest: Manifest, tables: list[str], images: list[str]) -> Manifest:
        """Applies metadata files. Their labels replace the folders', unless they are equivalent."""
        if not (tables and (parts := self._read_metadata(tables, images))):
            return manifest
        rows = merge_rows(parts, manifest.names)
        if "split" in rows.by_role and manifest.splits:  # an empty cell takes its folder's split
            cells = zip(rows.by_role["split"], manifest.splits, strict=True)
            rows.by_role["split"] = [cell or split for cell, split in cells]
        read = annotate(manifest.with_columns(labels=None), rows, self.settings)
        if manifest.splits and read.splits != manifest.splits:
            self.notes.add(f"the splits are those of {rows.table}, which differ from the folders'")
        if not any(read.labels or ()) or (manifest.labels and _divide_alike(manifest, read)):
            return replace(read.with_columns(labels=manifest.labels), may_hold_tags=False)
        if manifest.labels:
            self.notes.add(
                f"the classes are those of {rows.table}, not the folders. To use the folders, "
                "set dataset.labels=folders"
            )
        if unlisted := [name for name, at in zip(read.names, rows.lines, strict=True) if not at]:
            count = len(unlisted)
            self.notes.add(f"{count:,} images have no row in {rows.table}: {some(unlisted)}")
        return read

    def _read_metadata(self, tables: list[str], images: list[str]) -> list[Rows]:
        """Reads metadata files, whose paths start from their own folder."""
        parts, known = [], set(images)
        for table in tables:
            start = table.removesuffix(os.path.basename(table))
            # Sorted paths with a common prefix are contiguous.
            below = images[bisect_left(images, start) : bisect_left(images, start + "\U0010ffff")]
            finder = Finder.among([name.removeprefix(start) for name in below], self.suffixes)
            rows = read_rows(self._sheets(table), table, finder, self.settings, self.notes)
            names = [start + name for name in rows.names] if rows else []
            if missing := [name for name in names if name not in known]:
                self.notes.warn(f"{table} lists {len(missing):,} missing images: {some(missing)}")
            elif not names:
                self.notes.add(f"skipped {table}, which names none of the images")
            if rows and len(missing) < len(names):
                parts.append(rows._replace(names=names))
        return parts

    def with_split_lists(self, manifest: Manifest, files: list[str]) -> Manifest:
        """Applies the splits of lists such as `train.txt`, and their labels if there are none yet.

        Validation and test folders take precedence over the lists.
        """
        has_labels = manifest.has_labels
        labelled = self.settings.updated(split_column=None)
        bare = labelled.updated(labels="none", label_column=None, target_column=None)
        if has_labels:  # the columns that the settings name belong to a metadata file
            bare = bare.updated(path_column=None, group_column=None)

        def read(tables: list[str], settings: DatasetSettings) -> list[Rows]:
            parts = []
            for table in tables:
                is_test = parse_name(Path(table).stem).split_word == TEST
                images, own = manifest.names, manifest.splits or []
                if TEST in own:  # train/ and test/ often reuse file names
                    images = [x for x, s in zip(images, own, strict=True) if (s == TEST) == is_test]
                try:
                    parts += self._read_list(table, images, settings)
                except MissingColumnError:
                    if not is_test:
                        raise
                    parts += self._read_list(table, images, bare)  # competitions hide test labels
            return parts

        candidates, splits = list(split_lists(files, manifest.names)), manifest.splits
        if {VALID, TEST}.isdisjoint(splits or ()):
            for tables in candidates:
                parts = read(tables, bare)
                listed = {part.table: part.names for part in parts}
                if splits := splits_of_lists(listed, manifest.names, self.notes):
                    manifest = annotate(manifest, merge_rows(parts, manifest.names), bare)
                    candidates = [tables]
                    break
            else:
                return self._with_split_table(manifest, split_tables(files), bare)
        if not has_labels and labelled.labels == "auto":
            try:
                for tables in candidates:
                    if parts := read(tables, labelled):
                        manifest = annotate(manifest, merge_rows(parts, manifest.names), labelled)
                        break
            except UserError as error:  # pretraining needs no labels, so it must not fail here
                manifest = replace(manifest, label_hint=str(error))
        return manifest.with_columns(splits=splits)

    def _with_split_table(
        self, manifest: Manifest, tables: list[str], settings: DatasetSettings
    ) -> Manifest:
        """Applies the split column of a table such as `splits.csv`, if there is exactly one."""
        if len(tables) == 1 and (parts := self._read_list(tables[0], manifest.names, settings)):
            manifest = annotate(manifest, merge_rows(parts, manifest.names), settings)
        if tables and not manifest.splits and settings.test_size:
            for table in tables:
                lines = "".join(self._sheets(table).values()).splitlines()
                if abs(len(lines) - len(manifest)) <= 2:
                    raise UserError(
                        f"{table} has a line for each image, but no readable paths and splits. To "
                        "keep this split, give --data a list with the columns path and split."
                    )
            self.notes.add(f"skipped {some(tables)}, which is not a list of paths and splits")
        return manifest

    def _read_list(self, table: str, images: list[str], settings: DatasetSettings) -> list[Rows]:
        """Returns the table's rows in a list, which is empty if it names none of the images."""
        finder, sheets = Finder.among(images, self.suffixes), self._sheets(table)
        is_named = any(map(finder.is_named_in, sheets.values()))
        rows = is_named and read_rows(sheets, table, finder, settings, self.notes)
        return [rows] if rows else []

    def _sheets(self, name: str) -> Sheets:
        try:
            with self.open_file(name) as file:
                return sheets_of(file.read(), name, self.settings.encoding, self.notes)
        except OSError as error:
            raise UserError(f"cannot read {name}: {error.strerror}. Check the file.") from error


def _divide_alike(folders: Manifest, table: Manifest) -> bool:
    """Whether the table's classes are the folders' classes under other names, such as numbers."""
    pairs = {pair for pair in zip(folders.labels or (), table.labels or (), strict=True) if pair[1]}
    return len(pairs) == len({own for own, _ in pairs} - {""}) == len({its for _, its in pairs})
