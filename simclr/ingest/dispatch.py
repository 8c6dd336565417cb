"""Builds a Manifest from the data settings: picks a reader, and runs the inference steps."""

import glob
import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.config.layers import FROM_PYTHON
from simclr.images import dicom
from simclr.ingest import tree
from simclr.ingest.archives import read_tars, read_zip
from simclr.ingest.arrays import (
    NAMED,
    JoinedReader,
    Part,
    collection_of,
    image_and_label,
    is_image,
    is_tabular,
    manifest_of_parts,
    python_parts,
    read_array_file,
    read_bundled,
    read_named,
)
from simclr.ingest.dataset_csv import is_dataset_csv, read_dataset_csv
from simclr.ingest.files import (
    IMAGE_SUFFIXES,
    LIST_SUFFIXES,
    SHARD_SUFFIXES,
    SLIDE_SUFFIXES,
    EarlierRules,
    EveryImage,
    FileReader,
    RefusingReader,
    holds_image,
    image_suffixes,
    list_files,
    matching_shards,
    with_stamps,
)
from simclr.ingest.frames import read_frames
from simclr.ingest.groups import id_columns, with_groups, with_id_columns, without_shared_groups
from simclr.ingest.labels import with_class_names, without_placeholders
from simclr.ingest.listing import read_listing
from simclr.ingest.merging import WithUnlabeled, with_more_labels, with_unlabeled
from simclr.ingest.parquet import read_parquet
from simclr.ingest.saved_manifest import has_earlier_rules, recorded_manifest
from simclr.ingest.tables import MissingColumnError
from simclr.ingest.untransformed import refuse_normalised
from simclr.io.console import Note, Notes, some
from simclr.io.errors import UserError
from simclr.io.files import open_regular
from simclr.manifest import UNLABELED, Manifest, file_of

_TILING, _TILES = "tiling.json", "tiles.csv"  # in a folder that simclr.tile wrote
_PLACES = ("groups", "patients", "slides", "chosen_groups", "positions")
_NO_LABELS = {"labels": "none", "classes": None, "label_column": None, "target_column": None}


def with_absolute_paths(settings: DatasetSettings) -> DatasetSettings:
    """Makes the paths in the settings absolute, so that they work from any directory."""
    paths = {key: getattr(settings, key) for key in ("source", "unlabeled", "root", "classes")}
    for key in ("source", "unlabeled"):
        if paths[key] == FROM_PYTHON or _is_named(paths[key]):
            del paths[key]
    return settings.updated(
        **{key: _absolute(path) for key, path in paths.items() if path},
        more_sources=[x if _is_named(x) else _absolute(x) for x in settings.more_sources],
    )


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def source_name(settings: DatasetSettings) -> str:
    """Describes the data for messages."""
    names = {None: "the bundled Fashion-MNIST sample", FROM_PYTHON: "data from Python"}
    return " and ".join([names.get(settings.source, str(settings.source)), *settings.more_sources])


def open_manifest(settings: DatasetSettings, python_data: Any = None) -> Manifest:
    """Reads the sources into one manifest, followed by the images of `dataset.unlabeled`."""
    if not isinstance(python_data, WithUnlabeled):
        python_data = WithUnlabeled(python_data, None)
    manifest = _open_one(settings.updated(unlabeled=None), python_data.data)
    for source in settings.more_sources:
        other = _open_further(settings.updated(source=source), None)
        manifest = with_more_labels(manifest, other, source)
    if not (name := settings.unlabeled):
        return manifest
    if name == FROM_PYTHON and python_data.unlabeled is None:
        text = "this run also took unlabelled images from Python, which are not available here"
        return manifest.with_notes([Note(text)])
    try:
        other = _open_further(settings.updated(source=name, **_NO_LABELS), python_data.unlabeled)
    except UserError as error:
        raise UserError(
            f"dataset.unlabeled: {error} To go without these images, set dataset.unlabeled=null."
        ) from error
    prefix = UNLABELED if name == FROM_PYTHON else name
    return with_unlabeled(manifest, other, prefix, settings.infer)


def resume_manifest(run: Path, settings: DatasetSettings, python_data: Any = None) -> Manifest:
    """Returns the manifest of a resumed run from its own dataset.csv, without inferring again.

    The sources are read again if they have changed, if they are Python objects, or if the run has
    no such table. In every case, the caller must compare the data with the run's fingerprints.
    """
    notes = Notes()
    manifest = recorded_manifest(run, settings, notes) if python_data is None else None
    if manifest is None:
        settings = EarlierRules(**dict(settings)) if has_earlier_rules(run) else settings
        return open_manifest(settings, python_data).with_notes(notes)
    return with_stamps(manifest)


def list_images(
    data: Any, settings: DatasetSettings | None = None, with_places: bool = False
) -> Manifest:
    """Lists every image of a source by position, to predict or embed it.

    `data` is a path or any Python object that holds images. None stands for `dataset.source`.
    No rule about labels, splits, masks or copies applies. `with_places` adds the groups and
    positions that training would find.
    """
    settings = settings or DatasetSettings()
    if isinstance(data, str | os.PathLike):
        settings, data = settings.updated(source=os.path.expanduser(data)), None
    plain = settings.updated(**_NO_LABELS, layout="classes", split_column=None)
    manifest = _read(EveryImage(**dict(plain)), data)
    manifest = replace(manifest, reader=RefusingReader(manifest))
    for rules in (settings, plain) if with_places else ():
        try:
            return with_stamps(_placed(manifest, _open_one(rules, data)))
        except UserError:  # it matters only if the user has asked for groups
            if rules is plain and (settings.groups == "folder" or settings.group_column):
                raise
    return with_stamps(manifest) if with_places else manifest


def _placed(manifest: Manifest, inferred: Manifest) -> Manifest:
    """Copies the groups and positions of the images that `inferred` has too."""
    row_of = {name: row for row, name in enumerate(inferred.names)}
    rows = [row_of.get(name, len(inferred)) for name in manifest.names]
    columns = inferred.concatenate(Manifest.of(JoinedReader([[None]]), [""])).take(rows).columns
    return manifest.with_columns(**{name: columns.get(name) for name in _PLACES})


def _open_further(settings: DatasetSettings, python_data: Any) -> Manifest:
    """Opens a further source, ignoring column and root settings that only fit the first one."""
    try:
        manifest = _open_one(settings, python_data)
    except MissingColumnError as error:
        return _open_further(settings.updated(**{error.key: None}), python_data)
    if not settings.root or not manifest.files(0):
        return manifest
    is_found = any(os.path.exists(x) for row in range(len(manifest)) for x in manifest.files(row))
    return manifest if is_found else _open_one(settings.updated(root=None), python_data)


def _read(settings: DatasetSettings, python_data: Any) -> Manifest:
    source = settings.source
    if python_data is not None:
        return _read_python_data(python_data, settings)
    if source is None:
        manifest = read_bundled()
    elif source == FROM_PYTHON:
        raise UserError("this run took its images from Python. Give them again, or use --data.")
    elif _is_named(source):
        manifest = read_named(source.lower(), settings.root)
    elif is_dataset_csv(Path(source)):
        manifest = read_dataset_csv(Path(source), settings)
    else:
        manifest = _read_path(Path(source), settings)
    if not manifest.names:
        raise UserError(f"{source_name(settings)} holds no images. Check --data.")
    return manifest


def _read_python_data(data: Any, settings: DatasetSettings) -> Manifest:
    notes, is_earlier = Notes(), isinstance(settings, EarlierRules)
    if isinstance(settings, EveryImage):
        parts = [Part("", collection_of(x, notes, True)) for x in _without_labels(data)]
        if any(is_tabular(part.images) for part in parts):
            return read_frames(parts, settings)
        reader = manifest_of_parts(parts, "the data").reader
        # Only lists are searched for paths, since a Dataset would load each of its images.
        items = (x.images if isinstance(x.images, list) else range(len(x.images)) for x in parts)
        firsts = enumerate(image_and_label(item)[0] for item in chain(*items))
        names = [str(x if isinstance(x, str | os.PathLike) else row) for row, x in firsts]
        return Manifest.of(reader, names).with_notes(notes)
    parts, classes = python_parts(data, notes, not is_earlier)
    if is_earlier or not any(is_tabular(part.images) for part in parts):
        manifest = with_class_names(manifest_of_parts(parts, "the data"), classes)
    else:
        known = np.array([*classes, ""])  # a Dataset beside a table gives indices into these
        for at, part in enumerate(parts):
            if classes and part.labels is not None and not is_tabular(part.images):
                parts[at] = part._replace(labels=known[part.labels])
        manifest = read_frames(parts, settings)
    if not manifest.names:
        raise UserError("the data from Python holds no images.")
    return manifest.with_notes(notes)


def _without_labels(data: Any) -> list[Any]:
    """Returns the images of each split. A tuple of two images is not an (images, labels) pair."""
    if isinstance(data, Mapping):
        return [images for part in data.values() for images in _without_labels(part)]
    is_pair = isinstance(data, tuple) and len(data) == 2 and not all(map(is_image, data))
    return [data[0] if is_pair and not isinstance(data[0], tuple) else data]


def _open_one(settings: DatasetSettings, python_data: Any) -> Manifest:
    """Reads one source, and then applies each inference step to its table."""
    manifest = _read(settings, python_data)
    if is_stated := python_data is None and is_dataset_csv(Path(settings.source or "")):
        settings = settings.updated(infer=False)  # nothing is inferred from a dataset.csv
    is_open = settings.float_range == "auto" and not isinstance(settings, EarlierRules)
    if manifest.reader.in_memory and is_open:
        refuse_normalised(manifest)
    if settings.labels == "none":
        manifest = manifest.with_columns(labels=None, targets=None, label_sets=None)
        manifest = replace(manifest, label_hint=None)
    manifest = without_placeholders(manifest, settings)
    manifest = with_groups(_with_dicom_patients(manifest, settings), settings)
    if not is_stated:
        manifest = without_shared_groups(manifest, settings)
    return with_stamps(with_id_columns(manifest, dict.fromkeys(id_columns(manifest))))


def _with_dicom_patients(manifest: Manifest, settings: DatasetSettings) -> Manifest:
    """Adds the patient id in each DICOM file's header as a possible group column."""
    reader, known = manifest.reader, tuple(set(IMAGE_SUFFIXES) - {*dicom.SUFFIXES, ".ima"})
    if not settings.infer or settings.groups == "none" or reader.in_memory:
        return manifest
    rows = [row for row, name in enumerate(manifest.names) if not name.lower().endswith(known)]
    if rows and reader.locate(rows[0]).container.endswith(".parquet"):
        return manifest
    sources = (file_of(reader, row) or reader[row] for row in rows)
    found = dict(zip(rows, dicom.patient_ids(sources), strict=True))
    ids = [found.get(row, "") for row in range(len(manifest))]
    return with_id_columns(manifest, {"DICOM patient id": ids if any(ids) else None})


def _is_named(source: str | None) -> bool:
    return source is not None and source.lower() in NAMED and not os.path.exists(source)


def _read_path(path: Path, settings: DatasetSettings) -> Manifest:
    if os.path.isdir(path):
        return _read_directory(path, settings)
    if not os.path.exists(path):
        if shards := matching_shards(str(path)):
            root = Path(os.path.commonpath([shard.parent for shard in shards]))
            return _read_shards(shards, root, settings)
        raise UserError(
            f"{path} does not exist. Give --data a folder, a file, or one of: {', '.join(NAMED)}."
        )
    _refuse_special(path)
    name = path.name.lower()
    if name.endswith(SHARD_SUFFIXES):
        return _read_shards([path], path.parent, settings)
    if name.endswith(".zip"):
        return read_zip(path, settings)
    if name.endswith((".npy", ".npz")):
        return read_array_file(path, with_groups=settings.infer)
    if holds_image(str(path), open_regular, IMAGE_SUFFIXES):
        return Manifest.of(FileReader(str(path.parent), [path.name]), [path.name])
    if name.endswith(LIST_SUFFIXES) or not path.suffix:
        return read_listing(path, settings)
    if name.endswith(SLIDE_SUFFIXES):
        raise UserError(
            f"{path} is a whole slide. {tree.CUT_SLIDES}, and give its folder as --data."
        )
    raise UserError(
        f"cannot take images from a {path.suffix} file such as {path}. Give a folder, or a "
        ".csv, .xlsx, .tsv, .txt, .jsonl, .npy, .npz, .zip, .tar or .parquet file."
    )


def _refuse_special(path: Path) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{path} is not a regular file. If it is a pipe, save its content first.")


def _read_directory(root: Path, settings: DatasetSettings) -> Manifest:
    if (root / _TILING).is_file():
        if not (root / _TILES).is_file():
            raise UserError(f"the tiling in {root} is unfinished. Run python -m simclr.tile again.")
        return read_listing(root / _TILES, settings.updated(root=None))
    notes = Notes()
    files, suffixes = list_files(root, notes), image_suffixes(settings)
    shards = [root / name for name in files if name.lower().endswith(SHARD_SUFFIXES)]
    images = (x for x in files if holds_image(str(root / x), open_regular, suffixes))
    if not any(islice(images, len(shards), None)):  # a picture or two may illustrate a data set
        notes += tree.unsupported_images(files)
        if shards:
            return _read_shards(shards, root, settings).with_notes(notes)
        skipped = "".join(f" The reader {note.text}." for note in notes)
        held = f"only {some(files)}" if files else "nothing"
        raise UserError(
            f"{root} holds no images ({some(suffixes, 10)}); it has {held}.{skipped} "
            "Give --data the folder of images, or the list, array or archive itself."
        )
    manifest = tree.read_folder(root, files, settings).with_notes(notes)
    if manifest.labels or manifest.label_hint:
        return manifest
    beside = sorted(glob.glob(f"{glob.escape(str(root.parent))}/*.*"))  # train.csv beside train/
    return replace(manifest, label_hint=tree.hint_at_tables(beside))


def _read_shards(shards: list[Path], root: Path, settings: DatasetSettings) -> Manifest:
    for shard in shards:
        _refuse_special(shard)
    tars = [shard for shard in shards if shard.suffix.lower() != ".parquet"]
    # Beside tar shards, Parquet files hold only their metadata.
    return read_tars(tars, root, settings) if tars else read_parquet(shards, root, settings)
