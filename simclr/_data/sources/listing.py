"""A CSV, TSV, JSON Lines or plain list of image paths, with optional columns."""

import os
from pathlib import Path

from simclr._config.dataset import DatasetSettings
from simclr._data.sources.annotating import annotate
from simclr._data.sources.catalog import IMAGE_SUFFIXES, Catalog
from simclr._data.sources.folder import catalog_of_files
from simclr._data.sources.rows import Finder, read_rows
from simclr._errors import UserError
from simclr._files import read_text


def read_listing(
    path: Path, settings: DatasetSettings, suffixes: tuple[str, ...] = IMAGE_SUFFIXES
) -> Catalog:
    root = Path(settings.root).expanduser() if settings.root else path.parent

    def list_folder(folder: str) -> list[str]:
        try:
            return os.listdir(os.path.join(root, folder))
        except (OSError, ValueError):  # any cell is tried as a path
            return []

    finder = Finder(lambda name: os.path.isfile(os.path.join(root, name)), list_folder, suffixes)
    rows = read_rows(read_text(path, settings.encoding), str(path), finder, settings)
    if rows is None or not rows.names:
        raise UserError(
            f"{path} lists no images in {root}. Each row needs a file's path or id. "
            "Set dataset.root to the folder that they start from."
        )
    return annotate(catalog_of_files(root, rows.names), rows, settings)
