"""A tree of files, in a folder or a zip file: its layout, and the metadata files within it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from simclr._config.dataset import DatasetSettings
from simclr._console import notice, some, warn
from simclr._data.sources.annotations import annotate
from simclr._data.sources.catalog import IMAGE_SUFFIXES, Catalog, is_image_path
from simclr._data.sources.layout import read_layout
from simclr._data.sources.rows import Finder, Rows, read_rows
from simclr._errors import UserError

_METADATA = ("metadata.csv", "metadata.jsonl")
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt", ".json", ".xlsx")
CUT_SLIDES = "Cut slides into tiles with python -m simclr.tile"
SLIDE_SUFFIXES = (".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vsi", ".bif", ".isyntax", ".qptiff")
_OTHER_IMAGE_SUFFIXES = (
    *SLIDE_SUFFIXES,
    *(".dcm", ".dicom", ".ima", ".nii", ".nii.gz", ".nrrd", ".mha", ".mhd"),
    *(".czi", ".nd2", ".lif", ".lsm", ".oib", ".ims", ".mrc", ".dm3", ".dm4", ".fits", ".fit"),
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".j2k", ".jpx", ".jpe", ".exr", ".hdr", ".psd"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".pcx", ".svg", ".btf", ".ecw", ".sid", ".ntf"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".raw"),
    *(".mp4", ".mov", ".avi", ".mkv"),
)


def read_tree(
    files: Sequence[str],
    catalog_of: Callable[[list[str]], Catalog],
    text_of: Callable[[str], str],
    settings: DatasetSettings,
    suffixes: tuple[str, ...] = IMAGE_SUFFIXES,
) -> Catalog:
    """`files` are sorted relative paths."""
    images = [name for name in files if is_image_path(name, suffixes)]
    layout = read_layout(images, settings)
    catalog = catalog_of([images[row] for row in layout.rows])
    catalog.labels, catalog.splits = layout.labels, layout.splits
    tables = [name for name in files if os.path.basename(name).lower() in _METADATA]
    if tables and settings.labels != "folders":
        try:
            catalog = _with_metadata(catalog, images, tables, text_of, settings, suffixes)
        except UserError as error:
            error.args = (f"{error} dataset.labels=folders passes over metadata.",)
            raise
    if not catalog.labels and not catalog.label_hint:
        catalog.label_hint = hint_at_tables(files)
    return catalog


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


def _with_metadata(
    catalog: Catalog,
    images: list[str],
    tables: list[str],
    text_of: Callable[[str], str],
    settings: DatasetSettings,
    suffixes: tuple[str, ...],
) -> Catalog:
    known, by_folder = set(images), defaultdict[str, list[str]](list)
    for image in images:
        folder, slash, file = image.rpartition("/")
        by_folder[folder + slash].append(file)

    def rows_of(table: str) -> Rows | None:
        start = table.removesuffix(os.path.basename(table))
        finder = Finder(
            lambda name: start + name in known,
            lambda folder: by_folder.get(start + folder, []),
            suffixes,
        )
        rows = read_rows(text_of(table), table, finder, settings)
        names = [start + name for name in rows.names] if rows else []
        if missing := [name for name in names if name not in known]:
            warn(f"{table} lists {len(missing):,} images that are not there: {some(missing)}")
        elif not names:
            notice(f"passed over {table}, which names none of the images")
        return rows._replace(names=names) if rows and len(missing) < len(names) else None

    if not (parts := list(filter(None, map(rows_of, tables)))):
        return catalog
    rows = _in_order(parts, catalog.names)
    if "split" in rows.by_role and catalog.splits:  # a folder speaks for an empty cell
        cells = zip(rows.by_role["split"], catalog.splits, strict=True)
        rows.by_role["split"] = [cell or split for cell, split in cells]
    read = annotate(replace(catalog, labels=None), rows, settings)
    if catalog.splits and read.splits != catalog.splits:
        notice(f"the splits are those of {rows.table}, which differ from those of the folders")
    if not any(read.labels or ()) or (catalog.labels and _divide_alike(catalog, read)):
        read.labels = catalog.labels
        return read
    if catalog.labels:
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


def _divide_alike(folders: Catalog, table: Catalog) -> bool:
    """Whether the table only has other names, such as numbers, for the folders' classes."""
    pairs = {pair for pair in zip(folders.labels or (), table.labels or (), strict=True) if pair[1]}
    return len(pairs) == len({own for own, _ in pairs} - {""}) == len({its for _, its in pairs})
