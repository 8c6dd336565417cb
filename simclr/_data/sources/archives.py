"""Zip files, and tar shards in the WebDataset layout."""

import json
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from simclr._data.sources.catalog import (
    TRAIN,
    Catalog,
    is_clutter,
    is_image_path,
    labels_or_targets,
    member_stamps,
)
from simclr._data.sources.layout import read_layout, split_of_shard
from simclr._errors import UserError, first_line

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_LABEL_SUFFIXES = ("cls", "class", "label", "json")


class LastOpened:
    """Keeps the latest result of `opener`, but never across a fork or a pickle."""

    def __init__(self, opener: Callable[..., Any]) -> None:
        self._opener = opener
        self._key: object = None
        self._opened: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LastOpened, (self._opener,)

    def __call__(self, *arguments: Any) -> Any:
        if self._key != (os.getpid(), arguments):
            self._opened, self._key = self._opener(*arguments), (os.getpid(), arguments)
        return self._opened


class _ZipReader:
    def __init__(self, path: Path, members: list[str]) -> None:
        self._path, self._members, self._open = path, members, LastOpened(zipfile.ZipFile)

    def __getitem__(self, row: int) -> Any:
        return self._open(self._path).read(self._members[row])


class _TarReader:
    def __init__(self, shards: Sequence[Path], places: np.ndarray) -> None:
        self._shards, self._places, self._open = shards, places, LastOpened(tarfile.open)

    def __getitem__(self, row: int) -> Any:
        shard, offset, size = self._places[row].tolist()
        stream = self._open(self._shards[shard]).fileobj
        stream.seek(offset)
        return stream.read(size)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        EOFError,
        ValueError,
        zipfile.BadZipFile,
        tarfile.TarError,
        zlib.error,
    ) as error:
        raise UserError(
            f"cannot read {path}: {first_line(error)}. It may be cut short; copy it again."
        ) from error


def read_zip(path: Path) -> Catalog:
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = {_zip_name(member): member.filename for member in archive.infolist()}
    images = sorted(filter(is_image_path, members))
    layout = read_layout(images)
    names = [images[row] for row in layout.rows]
    reader = _ZipReader(path, [members[name] for name in names])
    stamps = member_stamps(path, len(names))
    return Catalog(reader, names, stamps, labels=layout.labels, splits=layout.splits)


def _zip_name(member: zipfile.ZipInfo) -> str:
    name = member.filename.replace("\\", "/").removeprefix("./")
    try:  # macOS writes UTF-8 without setting the flag that says so
        return name if member.flag_bits & 0x800 else name.encode("cp437").decode("utf-8")
    except UnicodeError:
        return name


def read_tars(shards: Sequence[Path], root: Path) -> Catalog:
    members, places, values, stamps = [], [], [], []
    for number, shard in enumerate(shards):
        with _reading(shard):
            images, labels = _index_shard(shard)
        members += list(images)
        places += [(number, *place) for place in images.values()]
        values += [labels.get(_sample_key(name)[0]) for name in images]
        stamps.append(member_stamps(shard, len(images)))

    layout = read_layout(members)
    rows = layout.rows
    shard_splits = [split_of_shard(shard, root) for shard in shards]
    splits = layout.splits
    if splits is None and any(shard_splits):
        splits = [shard_splits[places[row][0]] or TRAIN for row in rows]
    prefixes = [f"{shard.relative_to(root).as_posix()}/" * (len(shards) > 1) for shard in shards]
    catalog = Catalog(
        _TarReader(shards, np.array(places, np.int64)[rows]),
        [prefixes[places[row][0]] + members[row] for row in rows],
        np.concatenate(stamps)[rows],
        labels=layout.labels,
        splits=splits,
        sequential=any(shard.suffix.lower() != ".tar" for shard in shards),
    )
    if any(value is not None for value in values):
        catalog.labels, catalog.targets = labels_or_targets([values[row] for row in rows])
    return catalog


def _sample_key(name: str) -> tuple[str, str]:
    """WebDataset pairs files whose names agree up to the first dot."""
    folder, _, file = name.rpartition("/")
    stem, _, suffix = file.partition(".")
    return f"{folder}/{stem}", suffix.lower()


def _index_shard(shard: Path) -> tuple[dict[str, tuple[int, int]], dict[str, Any]]:
    images, labels = {}, dict[str, Any]()
    with tarfile.open(shard) as archive:
        for member in archive:
            name = member.name.removeprefix("./")
            key, suffix = _sample_key(name)
            if not member.isfile() or any(map(is_clutter, name.split("/"))):
                continue
            if is_image_path(name):
                images[name] = (member.offset_data, member.size)
            elif suffix in _LABEL_SUFFIXES and (file := archive.extractfile(member)):
                text = file.read().decode("utf-8").strip()
                if suffix != "json":
                    labels[key] = text
                elif isinstance(record := json.loads(text), dict):
                    labels.setdefault(key, record.get("label", record.get("class")))
        # tarfile takes a file that is cut inside a header for one that has ended.
        assert archive.fileobj
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(512) != bytes(512):
            raise EOFError("its end marker is missing")
    return images, labels
