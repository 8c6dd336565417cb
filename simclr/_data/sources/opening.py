"""Picks the reader for a source."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from simclr._config.dataset import DatasetSettings
from simclr._config.layers import FROM_PYTHON
from simclr._console import some
from simclr._data.sources.archives import TAR_SUFFIXES, read_tars, read_zip
from simclr._data.sources.arrays import read_array_file, read_python_data
from simclr._data.sources.catalog import IMAGE_SUFFIXES, Catalog, is_image_path
from simclr._data.sources.folder import catalog_of_files, list_files, read_folder
from simclr._data.sources.listing import read_listing
from simclr._data.sources.named import NAMED, read_bundled, read_named
from simclr._data.sources.parquet import read_parquet
from simclr._errors import UserError

_LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".tab")
_SHARD_SUFFIXES = (*TAR_SUFFIXES, ".parquet")


def with_absolute_paths(settings: DatasetSettings) -> DatasetSettings:
    """So that a run can be evaluated from any working directory."""
    paths = {key: getattr(settings, key) for key in ("source", "root", "classes")}
    if settings.source == FROM_PYTHON or _is_named(settings.source):
        del paths["source"]
    return settings.updated(
        **{key: os.path.abspath(os.path.expanduser(path)) for key, path in paths.items() if path}
    )


def source_name(settings: DatasetSettings) -> str:
    names = {None: "the bundled Fashion-MNIST sample", FROM_PYTHON: "data from Python"}
    return names.get(settings.source, str(settings.source))


def open_catalog(settings: DatasetSettings, python_data: Any = None) -> Catalog:
    source = settings.source
    if python_data is not None:
        catalog = read_python_data(python_data)
    elif source is None:
        catalog = read_bundled()
    elif source == FROM_PYTHON:
        raise UserError("this run took its images from Python. Give them again, or use --data.")
    elif _is_named(source):
        catalog = read_named(source.lower(), settings.root)
    else:
        catalog = _read_path(Path(source), settings)
    if not catalog.names:
        raise UserError(f"{source_name(settings)} holds no images. Check --data.")
    if settings.labels == "none":
        catalog.labels = catalog.targets = None
    return catalog


def _is_named(source: str | None) -> bool:
    return source is not None and source.lower() in NAMED and not os.path.exists(source)


def _read_path(path: Path, settings: DatasetSettings) -> Catalog:
    if path.is_dir():
        return _read_directory(path, settings)
    if not path.exists():
        if shards := _matching_shards(str(path)):
            root = Path(os.path.commonpath([shard.parent for shard in shards]))
            return _read_shards(shards, root, settings)
        raise UserError(
            f"{path} does not exist. Give --data a folder, a file, or one of: {', '.join(NAMED)}."
        )
    name = path.name.lower()
    if name.endswith(_SHARD_SUFFIXES):
        return _read_shards([path], path.parent, settings)
    if name.endswith(".zip"):
        return read_zip(path)
    if name.endswith((".npy", ".npz")):
        return read_array_file(path)
    if name.endswith(IMAGE_SUFFIXES):
        return catalog_of_files(path.parent, [path.name], None, None)
    if name.endswith(_LIST_SUFFIXES) or not path.suffix:
        return read_listing(path, settings)
    raise UserError(
        f"cannot take images from a {path.suffix} file such as {path}. Give a folder, or a "
        ".csv, .tsv, .txt, .npy, .npz, .zip, .tar or .parquet file."
    )


def _read_directory(root: Path, settings: DatasetSettings) -> Catalog:
    files = list_files(root)
    images = list(filter(is_image_path, files))
    shards = [root / name for name in files if name.lower().endswith(_SHARD_SUFFIXES)]
    if shards and len(images) <= len(shards):  # a picture or two may illustrate a data set
        return _read_shards(shards, root, settings)
    if not images:
        held = f"only {some(files)}" if files else "nothing"
        raise UserError(
            f"{root} holds no images ({', '.join(IMAGE_SUFFIXES)}); it has {held}. "
            "Give --data the folder of images, or the list, array or archive itself."
        )
    return read_folder(root, images)


def _read_shards(shards: list[Path], root: Path, settings: DatasetSettings) -> Catalog:
    tables = [shard for shard in shards if shard.suffix.lower() == ".parquet"]
    tars = [shard for shard in shards if shard not in tables]
    # Beside tar shards, Parquet files hold only their metadata.
    return read_tars(tars, root) if tars else read_parquet(tables, root, settings)


def _matching_shards(pattern: str) -> list[Path]:
    """Expands `shard-*.tar` and `shard-{000..009}.tar`."""
    if not pattern.lower().endswith(_SHARD_SUFFIXES):
        return []
    if span := re.search(r"\{(\d{1,6})\.\.(\d{1,6})\}", pattern):
        numbers = range(int(span[1]), int(span[2]) + 1)
        return [Path(pattern.replace(span[0], str(n).zfill(len(span[1])))) for n in numbers]
    return sorted(map(Path, glob.glob(pattern)))
