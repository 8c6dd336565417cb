"""Picks the reader for a source."""

import glob
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from simclr.config.dataset import DatasetSettings
from simclr.config.layers import FROM_PYTHON
from simclr.images import dicom
from simclr.ingest.annotations import read_listing
from simclr.ingest.archives import read_tars, read_zip
from simclr.ingest.arrays import read_array_file, read_python_data
from simclr.ingest.builtin import NAMED, read_bundled, read_named
from simclr.ingest.groups import leave_out_shared_groups, set_groups
from simclr.ingest.labels import clear_placeholders
from simclr.ingest.parquet import read_parquet
from simclr.ingest.several import with_more_labels
from simclr.ingest.tables import MissingColumnError
from simclr.ingest.tree import (
    CUT_SLIDES,
    SLIDE_SUFFIXES,
    hint_at_tables,
    name_other_images,
    read_folder,
)
from simclr.ingest.unlabeled import WithUnlabeled, file_of, with_unlabeled
from simclr.io.console import notice, some
from simclr.io.errors import UserError
from simclr.manifest import (
    IMAGE_SUFFIXES,
    TAR_SUFFIXES,
    UNLABELED,
    FileReader,
    Manifest,
    image_suffixes,
    list_files,
    manifest_of_files,
)

_LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".tab", ".jsonl")
_TILING, _TILES = "tiling.json", "tiles.csv"  # in a folder that simclr.tile wrote
_SHARD_SUFFIXES = (*TAR_SUFFIXES, ".parquet")


def with_absolute_paths(settings: DatasetSettings) -> DatasetSettings:
    """The settings with absolute paths, so that a run can be evaluated from anywhere."""
    paths = {key: getattr(settings, key) for key in ("source", "unlabeled", "root", "classes")}
    for key in ("source", "unlabeled"):
        if paths[key] == FROM_PYTHON or _is_named(paths[key]):
            del paths[key]
    return settings.updated(
        **{key: _absolute(path) for key, path in paths.items() if path},
        more_sources=[
            name if _is_named(name) else _absolute(name) for name in settings.more_sources
        ],
    )


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def source_name(settings: DatasetSettings) -> str:
    names = {None: "the bundled Fashion-MNIST sample", FROM_PYTHON: "data from Python"}
    return " and ".join([names.get(settings.source, str(settings.source)), *settings.more_sources])


def open_manifest(settings: DatasetSettings, python_data: Any = None) -> Manifest:
    """Opens the sources, followed by the images of `dataset.unlabeled`."""
    if not isinstance(python_data, WithUnlabeled):
        python_data = WithUnlabeled(python_data, None)
    manifest = _open_one(settings.updated(unlabeled=None), python_data.data)
    for source in settings.more_sources:
        manifest = with_more_labels(
            manifest, _open_further(settings.updated(source=source), None), source
        )
    if not (name := settings.unlabeled):
        return manifest
    if name == FROM_PYTHON and python_data.unlabeled is None:
        notice("this run took further unlabelled images from Python; they are not here")
        return manifest
    own = {"labels": "none", "classes": None, "label_column": None, "target_column": None}
    try:
        other = _open_further(settings.updated(source=name, **own), python_data.unlabeled)
    except UserError as error:
        raise UserError(
            f"dataset.unlabeled: {error} To go without these images, set dataset.unlabeled=null."
        ) from error
    prefix = UNLABELED if name == FROM_PYTHON else name
    return with_unlabeled(manifest, other, prefix, bool(settings.infer))


def _open_further(settings: DatasetSettings, python_data: Any) -> Manifest:
    """Opens a further source, without those of the first's columns and root that do not fit."""
    try:
        manifest = _open_one(settings, python_data)
    except MissingColumnError as error:
        return _open_further(settings.updated(**{error.key: None}), python_data)
    if not settings.root or not isinstance(reader := manifest.reader, FileReader):
        return manifest
    is_found = any(os.path.exists(reader.path(row)) for row in range(len(manifest.names)))
    return manifest if is_found else _open_one(settings.updated(root=None), python_data)


def _open_one(settings: DatasetSettings, python_data: Any) -> Manifest:
    source = settings.source
    if python_data is not None:
        manifest = read_python_data(python_data)
    elif source is None:
        manifest = read_bundled()
    elif source == FROM_PYTHON:
        raise UserError("this run took its images from Python. Give them again, or use --data.")
    elif _is_named(source):
        manifest = read_named(source.lower(), settings.root)
    else:
        manifest = _read_path(Path(source), settings)
    if not manifest.names:
        raise UserError(f"{source_name(settings)} holds no images. Check --data.")
    if settings.labels == "none":
        manifest.labels = manifest.targets = manifest.label_sets = manifest.label_hint = None
    if settings.infer and settings.layout != "classes":
        clear_placeholders(manifest, settings)
    if settings.infer and settings.groups != "none" and (ids := _dicom_patients(manifest)):
        manifest.group_columns["DICOM patient id"] = ids
    set_groups(manifest, settings)
    leave_out_shared_groups(manifest, settings)
    return manifest


def _dicom_patients(manifest: Manifest) -> list[str] | None:
    """The patient's id in each DICOM file. None if the source has no such file."""
    names, reader = manifest.names, manifest.reader
    rows = [row for row, name in enumerate(names) if name.lower().endswith(dicom.SUFFIXES)]
    ids = {row: dicom.patient_id(file_of(reader, row) or reader[row]) for row in rows}
    return [ids.get(row, "") for row in range(len(names))] if ids else None


def _is_named(source: str | None) -> bool:
    return source is not None and source.lower() in NAMED and not os.path.exists(source)


def _read_path(path: Path, settings: DatasetSettings) -> Manifest:
    if os.path.isdir(path):
        return _read_directory(path, settings)
    if not os.path.exists(path):
        if shards := _matching_shards(str(path)):
            root = Path(os.path.commonpath([shard.parent for shard in shards]))
            return _read_shards(shards, root, settings)
        raise UserError(
            f"{path} does not exist. Give --data a folder, a file, or one of: {', '.join(NAMED)}."
        )
    _refuse_special(path)
    name = path.name.lower()
    if name.endswith(_SHARD_SUFFIXES):
        return _read_shards([path], path.parent, settings)
    if name.endswith(".zip"):
        return read_zip(path, settings)
    if name.endswith((".npy", ".npz")):
        manifest = read_array_file(path)
        return manifest if settings.infer else replace(manifest, group_columns={})
    if name.endswith(IMAGE_SUFFIXES):
        return manifest_of_files(path.parent, [path.name])
    if name.endswith(_LIST_SUFFIXES) or not path.suffix:
        return read_listing(path, settings)
    if name.endswith(SLIDE_SUFFIXES):
        raise UserError(f"{path} is a whole slide. {CUT_SLIDES}, and give its folder as --data.")
    raise UserError(
        f"cannot take images from a {path.suffix} file such as {path}. Give a folder, or a "
        ".csv, .tsv, .txt, .jsonl, .npy, .npz, .zip, .tar or .parquet file."
    )


def _refuse_special(path: Path) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{path} is not a regular file. If it is a pipe, save its content first.")


def _read_directory(root: Path, settings: DatasetSettings) -> Manifest:
    if (root / _TILING).is_file():
        if not (root / _TILES).is_file():
            raise UserError(f"the tiling in {root} is unfinished. Run python -m simclr.tile again.")
        return read_listing(root / _TILES, settings.updated(root=None))
    files, suffixes = list_files(root), image_suffixes(settings)
    others = [name for name in files if not name.lower().endswith(suffixes)]
    shards = [root / name for name in others if name.lower().endswith(_SHARD_SUFFIXES)]
    if len(files) - len(others) <= len(shards):  # a picture or two may illustrate a data set
        name_other_images(others)
        if shards:
            return _read_shards(shards, root, settings)
        held = f"only {some(files)}" if files else "nothing"
        raise UserError(
            f"{root} holds no images ({some(suffixes, 10)}); it has {held}. "
            "Give --data the folder of images, or the list, array or archive itself."
        )
    manifest = read_folder(root, files, settings, suffixes)
    if not manifest.labels and not manifest.label_hint:  # as train.csv lies beside train/
        manifest.label_hint = hint_at_tables(
            sorted(glob.glob(f"{glob.escape(str(root.parent))}/*.*"))
        )
    return manifest


def _read_shards(shards: list[Path], root: Path, settings: DatasetSettings) -> Manifest:
    for shard in shards:
        _refuse_special(shard)
    tables = [shard for shard in shards if shard.suffix.lower() == ".parquet"]
    tars = [shard for shard in shards if shard.suffix.lower() != ".parquet"]
    # Beside tar shards, Parquet files hold only their metadata.
    return read_tars(tars, root, settings) if tars else read_parquet(tables, root, settings)


def _matching_shards(pattern: str) -> list[Path]:
    """Expands `shard-*.tar` and `shard-{000..009}.tar`."""
    if not pattern.lower().endswith(_SHARD_SUFFIXES):
        return []
    if span := re.search(r"\{(\d{1,6})\.\.(\d{1,6})\}", pattern):
        numbers = range(int(span[1]), int(span[2]) + 1)
        return [Path(pattern.replace(span[0], str(n).zfill(len(span[1])))) for n in numbers]
    return sorted(map(Path, glob.glob(pattern)))
