"""Finds the slides and scenes in a folder or a list, names each, and opens it."""

import os
import re
import struct
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import tifffile

from simclr.config.dataset import DatasetSettings
from simclr.ingest.annotations import read_listing
from simclr.ingest.groups import set_groups
from simclr.ingest.labels import cell_of, identity, is_no_number, tidy
from simclr.ingest.tree import read_folder
from simclr.io.console import notice, some
from simclr.io.errors import UserError, first_line, needs_extra
from simclr.io.files import escape_formula, open_regular
from simclr.manifest import (
    FileReader,
    Manifest,
    is_image_path,
    list_files,
    manifest_of_files,
)
from simclr.slides.large_image import LargeImage, LeftOutError
from simclr.slides.settings import TileSettings
from simclr.slides.tile_folder import MARK, TileFolder

_SLIDES = (".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide", ".czi", ".avs")
_OTHER_SLIDES = (".qptiff", ".vsi", ".isyntax")  # found, so that those not read are named
_TIFFS = (".tif", ".tiff", ".btf")
SUFFIXES = (*_SLIDES, *_OTHER_SLIDES, *_TIFFS, ".jp2", ".vrt", ".img", ".ntf")
_PLACE_TAGS = (33550, 33922, 34264, 34735, 42113, 50844)  # GeoTIFF's, GDAL's no-data value, RPC


def open_large_image(paths: Sequence[str], settings: TileSettings) -> LargeImage:
    """Opens a slide or a scene. Several files are the bands of one scene."""
    path, *others = paths
    if not others and (_is_slide(path) if settings.kind == "auto" else settings.kind == "slide"):
        with needs_extra("slides", f"the slide {path}"):
            from simclr.slides.slide import Slide
        return Slide(path, settings)
    with needs_extra("geo", f"the scene {path}"):
        from simclr.slides.scene import Scene
    return Scene(paths, settings)


def _is_slide(path: str) -> bool:
    """Whether a file is a slide, as a tiled 8-bit colour TIFF with no place on Earth is."""
    if not path.lower().endswith(_TIFFS):
        # A DICOM slide is many files, so it is cut only where one of them is named.
        return path.lower().endswith((*_SLIDES, *_OTHER_SLIDES, ".dcm"))
    try:
        with open_regular(path) as file, tifffile.TiffFile(file) as tiff:
            page = tiff.pages.first
            is_colour = page.bitspersample == 8 and page.samplesperpixel in (3, 4)
            return page.is_tiled and is_colour and not any(tag in page.tags for tag in _PLACE_TAGS)
    except (ValueError, IndexError, struct.error) as error:
        raise LeftOutError(
            f"it is not a whole TIFF file ({first_line(error)}). Copy it again"
        ) from error


LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".tab", ".jsonl")
_LONGEST_NAME = 180  # in bytes, which leaves room for what drafts add


class SourceFile(NamedTuple):
    """A slide or scene that the source names."""

    paths: list[str]  # one, or else one for each band
    name: str
    cells: dict[str, str]  # what its tiles' rows take over, by column

    @property
    def path(self) -> str:
        return self.paths[0]


def find(settings: DatasetSettings) -> list[SourceFile]:
    """The slides and scenes of the source, with their labels, splits and patients."""
    manifest = _manifest(Path(str(settings.source)).expanduser(), settings)
    assert isinstance(manifest.reader, FileReader)
    set_groups(manifest, settings)
    columns = {} if settings.labels == "none" else _label_columns(manifest)
    columns["split"] = manifest.splits
    names = _own_names(manifest.names)
    if manifest.groups != names:
        columns["patient"] = manifest.groups
    return [
        SourceFile(
            manifest.reader.paths(row),
            name,
            {column: cells[row] for column, cells in columns.items() if cells},
        )
        for row, name in enumerate(names)
    ]


def _label_columns(manifest: Manifest) -> dict[str, list[str] | None]:
    numbers = [] if manifest.targets is None else manifest.targets.tolist()
    labels, sets = manifest.labels, manifest.label_sets
    if not labels and sets and not sets.flaw:
        labels = [
            cell_of(None if min(marks) < 0 else list(compress(sets.classes, marks)))
            for marks in sets.marks.tolist()
        ]
    if not labels and not numbers and manifest.label_hint:
        notice(f"the tiles get no labels. {manifest.label_hint}")
    targets = [repr(number) if number == number else "" for number in numbers]
    return {"label": labels, "target": targets}


def _manifest(source: Path, settings: DatasetSettings) -> Manifest:
    if not os.path.exists(source):
        raise UserError(f"{source} does not exist. Give --data a file, a folder or a list.")
    if not source.is_dir():
        if source.name.lower().endswith(LIST_SUFFIXES):
            return read_listing(source, settings, SUFFIXES)
        return manifest_of_files(source.parent, [source.name])
    files = list_files(source)
    cut = (TileFolder(Path(name).parent) for name in files if Path(name).name == MARK)
    written = {path for folder in cut for path in folder.own_paths}
    own = [name for name in files if written.isdisjoint((Path(name), *Path(name).parents))]
    if not any(is_image_path(name, SUFFIXES) for name in own):
        raise UserError(
            f"{source} holds no slides or scenes ({', '.join(SUFFIXES)}); it has "
            f"{some(files) or 'nothing'}. Name files of another type one by one, in a list."
        )
    return read_folder(source, own, settings, SUFFIXES)


def name_key(name: str) -> str:
    """A key that is equal for names that a list's reader or a file system takes for one."""
    return identity(name).casefold()


def _own_names(paths: Sequence[str]) -> list[str]:
    """Each file's stem, or more of its path where stems clash."""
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
    """The name, made safe for a file and for a cell, where it may pass for a formula or a gap."""
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]', "_", tidy(name))
    name = name.encode()[-_LONGEST_NAME:].decode(errors="ignore").strip(" .")
    return f"slide_{name}" if is_no_number(name) or escape_formula(name) != name else name
