"""Finds the slides and scenes in a folder or list, gives each a unique name, and opens them."""

import math
import os
import re
import struct
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tifffile

from simclr.config.dataset import DatasetSettings
from simclr.config.fields import if_auto
from simclr.images.raw_image import GEO_TAGS
from simclr.ingest.files import LIST_SUFFIXES, image_suffixes, list_files, manifest_of_files
from simclr.ingest.groups import with_groups
from simclr.ingest.listing import read_listing
from simclr.ingest.tree import read_folder
from simclr.io.console import Notes, some
from simclr.io.errors import UserError, first_line, needs_extra
from simclr.io.files import escape_formula, open_regular
from simclr.labels import identity, is_no_number, tidy
from simclr.manifest import Manifest
from simclr.slides.large_image import LargeImage, LeftOutError
from simclr.slides.settings import TileSettings
from simclr.slides.tile_folder import STATE_FILE, TileFolder

_SLIDES = (".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide", ".czi", ".avs")
_OTHER_SLIDES = (".qptiff", ".vsi", ".isyntax")  # OpenSlide may fail on these, which is reported
_TIFFS = (".tif", ".tiff", ".btf")
SUFFIXES = (*_SLIDES, *_OTHER_SLIDES, *_TIFFS, ".jp2", ".vrt", ".img", ".ntf")
_MAX_NAME_BYTES = 180  # leaves room for the affixes of temporary files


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
    """Decides by the extension. A TIFF is a slide if it is tiled 8-bit colour without geotags."""
    if not path.lower().endswith(_TIFFS):
        # A DICOM slide is many files, so it is only cut if the user names one of them.
        return path.lower().endswith((*_SLIDES, *_OTHER_SLIDES, ".dcm"))
    try:
        with open_regular(path) as file, tifffile.TiffFile(file) as tiff:
            page = tiff.pages.first
            is_colour = page.bitspersample == 8 and page.samplesperpixel in (3, 4)
            return page.is_tiled and is_colour and not any(tag in page.tags for tag in GEO_TAGS)
    except (ValueError, IndexError, struct.error) as error:
        raise LeftOutError(
            f"it is not a whole TIFF file ({first_line(error)}). Copy it again"
        ) from error


class SourceFile(NamedTuple):
    """A slide or scene to cut."""

    paths: list[str]  # one file, or one for each band
    name: str
    cells: dict[str, str]  # by column, the values that its tiles inherit in tiles.csv

    @property
    def path(self) -> str:
        return self.paths[0]


def find_sources(settings: DatasetSettings) -> tuple[list[SourceFile], Notes]:
    """Lists the slides and scenes in `dataset.source`, with their labels, splits and patients."""
    notes = Notes()
    manifest = with_groups(_read_source(settings, notes), settings)
    notes.extend(manifest.notes)
    columns: dict[str, list[str] | None] = {}
    if settings.labels != "none":
        sets, targets = manifest.label_sets, manifest.targets
        numbers = [] if targets is None else targets.tolist()
        columns["label"] = manifest.labels or (sets.cells() if sets and not sets.flaw else None)
        columns["target"] = ["" if math.isnan(x) else repr(x) for x in numbers]
    if columns and not any(columns.values()) and manifest.label_hint:
        notes.add(f"the tiles get no labels. {manifest.label_hint}")
    names, columns["split"] = _unique_names(manifest.names), manifest.splits
    if manifest.groups != names:
        columns["patient"] = manifest.groups
    sources = []
    for row, name in enumerate(names):
        cells = {column: values[row] for column, values in columns.items() if values}
        sources.append(SourceFile(manifest.files(row), name, cells))
    return sources, notes


def _read_source(settings: DatasetSettings, notes: Notes) -> Manifest:
    source = Path(str(settings.source)).expanduser()
    if not os.path.exists(source):
        raise UserError(f"{source} does not exist. Give --data a file, a folder or a list.")
    settings = settings.updated(suffixes=if_auto(settings.suffixes, list(SUFFIXES)))
    suffixes = image_suffixes(settings)
    if not source.is_dir():
        if source.name.lower().endswith(LIST_SUFFIXES):
            return read_listing(source, settings, suffixes)
        return manifest_of_files(source.parent, [source.name])
    files = list_files(source, notes)
    # Skip the output of earlier runs inside the source folder.
    cut = (TileFolder(Path(name).parent) for name in files if Path(name).name == STATE_FILE)
    written = {path for folder in cut for path in (*folder.outputs, folder.state_file)}
    own = [name for name in files if written.isdisjoint((Path(name), *Path(name).parents))]
    if not any(name.lower().endswith(suffixes) for name in own):
        raise UserError(
            f"{source} holds no slides or scenes ({', '.join(suffixes)}); it has "
            f"{some(files) or 'nothing'}. Name files of another type one by one, in a list."
        )
    return read_folder(source, own, settings)


def _unique_names(paths: Sequence[str]) -> list[str]:
    """Names each file by its stem, adding parent folders where stems clash."""
    choices = [_candidate_names(path) for path in paths]
    while True:
        # Names clash if a list reader or a case-insensitive file system would confuse them.
        keys = [identity(names[0]).casefold() for names in choices]
        counts = Counter(keys)
        clashing = [row for row, key in enumerate(keys) if counts[key] > 1]
        if not clashing:
            return [names[0] for names in choices]
        if not (open_ended := [row for row in clashing if len(choices[row]) > 1]):
            listed = some([paths[row] for row in clashing])
            raise UserError(f"the names of {listed} are too much alike. Rename one.")
        for row in open_ended:
            del choices[row][0]


def _candidate_names(path: str) -> list[str]:
    *folders, file = path.split("/")
    stem, suffix = os.path.splitext(file)
    names = ["_".join([*folders[start:], stem]) for start in range(len(folders), -1, -1)]
    return [_safe_name(name) for name in (*names, f"{names[-1]}_{suffix[1:]}")]


def _safe_name(name: str) -> str:
    """Makes a name valid for a file, and keeps a CSV cell from reading as a formula or as NaN."""
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]', "_", tidy(name))
    name = name.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore").strip(" .")
    return f"slide_{name}" if is_no_number(name) or escape_formula(name) != name else name
