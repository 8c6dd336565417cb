"""What a source holds, before any image is decoded."""

import hashlib
import os
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from simclr._console import warn
from simclr._data.sources.labels import LabelSets
from simclr._errors import UserError
from simclr._files import read_bytes

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif")
TRAIN, VALID, TEST, UNLABELED = "train", "val", "test", "unlabeled"


class Reader(Protocol):
    """Gives a file's bytes, an array or a PIL image. It must survive pickling and forks."""

    def __getitem__(self, row: int, /) -> Any: ...


@dataclass
class Catalog:
    """A column is None if the source lacks it, and "" or NaN in a row that lacks it."""

    reader: Reader
    names: list[str]
    stamps: np.ndarray | None  # change when an image does; None if that cannot be known
    labels: list[str] | None = None
    targets: np.ndarray | None = None
    splits: list[str] | None = None
    groups: list[str] | None = None
    class_order: list[str] | None = None
    label_hint: str | None = None  # a sentence on where labels may be, if none were found
    in_memory: bool = False  # workers would gain nothing
    sequential: bool = False  # reading out of order is slow
    positions: np.ndarray | None = None  # [N, 2] x and y, as of a tile in its slide
    slides: list[str] | None = None  # what the positions lie in, if the groups are something else
    label_sets: LabelSets | None = None
    is_multilabel: bool = False  # `label_sets` are the labels in use, as `with_label_sets` decides
    appended: int = 0  # so many of the last rows are those of `dataset.unlabeled`

    @property
    def own_count(self) -> int:
        return len(self.names) - self.appended


def hash64(content: bytes | str) -> int:
    if isinstance(content, str):
        content = content.encode("utf-8", "surrogateescape")
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def file_stamp(path: str | os.PathLike[str]) -> int:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return hash64(f"{path} is missing")
    # The change time catches a file replaced by a tool that keeps modification times.
    return hash64(f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")


def file_stamps(paths: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(file_stamp, paths), np.uint64)


def member_stamps(container: str | os.PathLike[str], count: int) -> np.ndarray:
    return np.uint64(file_stamp(container)) + np.arange(count, dtype=np.uint64)


def is_clutter(name: str) -> bool:
    """Hidden files and folders, and what operating systems leave lying about."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__")


def is_image_path(path: str, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> bool:
    return path.lower().endswith(suffixes) and not any(map(is_clutter, path.split("/")))


def labels_or_targets(values: list[Any]) -> tuple[list[str] | None, np.ndarray | None]:
    """Sorts a column of typed values into classes or, if any has a fraction, numbers."""
    values = [None if value != value else value for value in values]
    if any(isinstance(value, float) and not value.is_integer() for value in values):
        return None, np.array(values, dtype=np.float64)
    whole = (int(value) if isinstance(value, float) else value for value in values)
    return ["" if value is None else str(value) for value in whole], None


@dataclass
class FileReader:
    root: str
    names: list[str]

    def path(self, row: int) -> str:
        return os.path.join(self.root, self.names[row])

    def __getitem__(self, row: int) -> bytes:
        return read_bytes(self.path(row))


def list_files(root: Path) -> list[str]:
    """Sorted relative paths. Links are followed, and no folder is entered twice."""
    names, seen = [], set()
    queue, links = deque([""]), deque[str]()
    while queue or links:
        prefix = (queue or links).popleft()  # real folders first, so they keep their names
        folder = root / prefix
        try:
            real = folder.resolve()
            if real in seen or real in root.resolve().parents:
                warn(f"passed over {folder}, a link to a folder that is already included")
                continue
            seen.add(real)
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            raise UserError(f"cannot list {folder}: {error.strerror}. Check its access.") from error
        for entry in entries:
            if is_clutter(entry.name):
                continue
            linked = entry.is_symlink()
            if os.path.isdir(entry) if linked else entry.is_dir():
                (links if linked else queue).append(f"{prefix}{entry.name}/")
            # A broken link is kept, to be named as unreadable.
            elif (linked and not os.path.exists(entry)) or entry.is_file():
                names.append(prefix + entry.name)
            else:
                warn(f"passed over {entry.path}, which is not a regular file")
    return sorted(names)


def catalog_of_files(root: Path, names: list[str]) -> Catalog:
    reader = FileReader(str(root), names)
    return Catalog(reader, names, file_stamps(map(reader.path, range(len(names)))))
