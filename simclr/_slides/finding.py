"""Finds the slides and scenes in a folder or a list, and gives each a name of its own."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from simclr._config.dataset import DatasetSettings
from simclr._console import notice, some
from simclr._data.sources.catalog import Catalog, is_image_path
from simclr._data.sources.cells import identity, is_no_number, tidy
from simclr._data.sources.folder import FileReader, catalog_of_files, list_files
from simclr._data.sources.grouping import set_groups
from simclr._data.sources.label_sets import cell_of
from simclr._data.sources.listing import read_listing
from simclr._data.sources.tree import read_tree
from simclr._errors import UserError
from simclr._files import read_text
from simclr._slides.folder import MARK, TileFolder
from simclr._slides.opening import SUFFIXES
from simclr._spreadsheet import as_text

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".tab", ".jsonl")
_LONGEST_NAME = 180  # in bytes, which leaves room for what drafts add


class Found(NamedTuple):
    path: str
    name: str
    cells: dict[str, str]  # what its tiles' rows take over, by column


def find(settings: DatasetSettings) -> list[Found]:
    catalog = _catalog(Path(str(settings.source)).expanduser(), settings)
    assert isinstance(catalog.reader, FileReader)
    set_groups(catalog, settings)
    columns = {} if settings.labels == "none" else _label_columns(catalog)
    columns["split"] = catalog.splits
    if any(count > 1 for group, count in Counter(catalog.groups or ()).items() if group):
        columns["patient"] = catalog.groups
    return [
        Found(
            catalog.reader.path(row),
            name,
            {column: cells[row] for column, cells in columns.items() if cells},
        )
        for row, name in enumerate(_own_names(catalog.names))
    ]


def _label_columns(catalog: Catalog) -> dict[str, list[str] | None]:
    numbers = [] if catalog.targets is None else catalog.targets.tolist()
    labels, sets = catalog.labels, catalog.label_sets
    if not labels and sets and not sets.flaw:
        labels = [
            cell_of(None if min(marks) < 0 else list(compress(sets.classes, marks)))
            for marks in sets.marks.tolist()
        ]
    if not labels and not numbers and catalog.label_hint:
        notice(f"the tiles get no labels. {catalog.label_hint}")
    targets = [repr(number) if number == number else "" for number in numbers]
    return {"label": labels, "target": targets}


def _catalog(source: Path, settings: DatasetSettings) -> Catalog:
    if not os.path.exists(source):
        raise UserError(f"{source} does not exist. Give --data a file, a folder or a list.")
    if not source.is_dir():
        if source.name.lower().endswith(LIST_SUFFIXES):
            return read_listing(source, settings, SUFFIXES)
        return catalog_of_files(source.parent, [source.name])
    files = list_files(source)
    cut = (TileFolder(Path(name).parent) for name in files if Path(name).name == MARK)
    written = {path for folder in cut for path in folder.own_paths}
    own = [name for name in files if written.isdisjoint((Path(name), *Path(name).parents))]
    if not any(is_image_path(name, SUFFIXES) for name in own):
        raise UserError(
            f"{source} holds no slides or scenes ({', '.join(SUFFIXES)}); it has "
            f"{some(files) or 'nothing'}. Name files of another type one by one, in a list."
        )
    return read_tree(
        own,
        partial(catalog_of_files, source),
        lambda name: read_text(source / name, settings.encoding),
        settings,
        SUFFIXES,
    )


def name_key(name: str) -> str:
    """Equal for names that a list's reader, or a file system, would take for one."""
    return identity(name).casefold()


def _own_names(paths: Sequence[str]) -> list[str]:
    """A file's stem. Where those clash, the nearest folders and the suffix tell them apart."""
    choices = [_names_for(path) for path in paths]
    while True:
        counts = Counter(name_key(names[0]) for names in choices)
        clashing = [row for row, names in enumerate(choices) if counts[name_key(names[0])] > 1]
        if not clashing:
            return [names[0] for names in choices]
        if not (open_ended := [row for row in clashing if len(choices[row]) > 1]):
            listed = some([paths[row] for row in clashing])
            raise UserError(f"the names of {listed} are too much alike. Rename one.")
        for row in open_ended:
            del choices[row][0]


def _names_for(path: str) -> list[str]:
    *folders, file = path.split("/")
    stem, suffix = os.path.splitext(file)
    names = ["_".join([*folders[start:], stem]) for start in range(len(folders), -1, -1)]
    return [_as_group(name) for name in (*names, f"{names[-1]}_{suffix[1:]}")]


def _as_group(name: str) -> str:
    """Safe as a file's name and as a cell, which must not pass for a formula or for no value."""
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]', "_", tidy(name))
    name = name.encode()[-_LONGEST_NAME:].decode(errors="ignore").strip(" .")
    return f"slide_{name}" if is_no_number(name) or as_text(name) != name else name
