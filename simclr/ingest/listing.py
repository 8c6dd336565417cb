"""Reads a source that is a list of image files: CSV, TSV, JSON Lines or one path per line."""

import os
import re
from pathlib import Path
from typing import IO

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.ingest.annotations import annotate
from simclr.ingest.companions import band_sets, joined_bands, second_copies
from simclr.ingest.files import IMAGE_SUFFIXES, EveryImage, FileReader, holds_image, list_files
from simclr.ingest.rows import Finder, first_cells, merge_rows, read_rows
from simclr.ingest.splits import splits_of_paths
from simclr.io.console import Notes
from simclr.io.errors import UserError
from simclr.io.files import open_regular
from simclr.io.workbooks import Sheets, read_sheets
from simclr.manifest import Manifest


def read_listing(
    path: Path,
    settings: DatasetSettings,
    suffixes: tuple[str, ...] = IMAGE_SUFFIXES,
    sheets: Sheets | None = None,
) -> Manifest:
    """Reads a list of images, whose paths start from `dataset.root` or from the list's folder.

    `sheets` is the content of a list that is no file.
    """
    root = Path(settings.root).expanduser() if settings.root else path.parent
    notes = Notes()
    texts, bands = sheets or read_sheets(path, settings.encoding, notes), dict[str, list[str]]()

    def open_file(name: str) -> IO[bytes]:
        return open_regular(root / name)

    def with_band_sets(files: list[str]) -> list[str]:
        """Adds the names of images that have one file per band, since an id may refer to one."""
        images = [file for file in files if settings.infer and file.lower().endswith(suffixes)]
        sets = band_sets(images)
        bands.update(sets)
        return [*files, *sets]

    def list_folder(folder: str) -> list[str]:
        try:
            files = with_band_sets([folder + x for x in os.listdir(os.path.join(root, folder))])
        except (OSError, ValueError):  # every cell is tried as a path, so many are invalid
            return []
        return [file.removeprefix(folder) for file in files if file.startswith(folder)]

    def list_all() -> list[str]:
        # A second source inherits the first one's root, where unrelated files may share its names.
        cells = first_cells("".join(texts.values())) if settings.is_unlabeled_source else ()
        is_beside = any(os.path.isfile(path.parent / cell) for cell in cells)
        if not settings.infer or not root.is_dir() or is_beside:
            return []
        files = [x for x in list_files(root, notes, True) if holds_image(x, open_file, suffixes)]
        copies = second_copies(files, open_file)
        return with_band_sets([file for file in files if file not in copies])

    finder = Finder(
        lambda name: os.path.isfile(os.path.join(root, name)), list_folder, list_all, suffixes
    )
    rows = read_rows(texts, str(path), finder, settings, notes)
    if rows is None or not rows.names:
        raise UserError(
            f"{path} lists no images in {root}. Each row needs a file's path or id. "
            "Set dataset.root to the folder that they start from."
        )
    named = [name for name in rows.names if name in bands and not (root / name).exists()]
    files = [file for name in named for file in bands[name]] or rows.names
    sets = joined_bands(files, open_file, notes) if settings.infer else {}
    if named:
        sets = {name: bands[name] for name in named}
    elif sets:
        image_of = {file: name for name, files in sets.items() for file in files}
        names = [image_of.get(name, name) for name in rows.names]
        remedy = "They are read as its bands. If they are two images, set dataset.infer=false."
        rows = merge_rows([rows._replace(names=names)], list(dict.fromkeys(names)), remedy)
    manifest = Manifest.of(FileReader(str(root), rows.names, sets), rows.names)
    if isinstance(settings, EveryImage):
        return manifest.with_columns(lines=np.array(rows.lines)).with_notes(notes)
    manifest = annotate(manifest, rows, settings)
    if settings.infer and settings.layout != "classes" and not manifest.splits:
        manifest = manifest.with_columns(splits=splits_of_paths(rows.names, notes))
        test = path.with_name(re.sub("train(ing|_?val)?", "test", path.name))
        if not manifest.splits and settings.test_size and test != path and test.is_file():
            notes.add(f"{test} is not read. To test on it, give the data set's folder as --data")
    return manifest.with_notes(notes)
