"""What a source holds, before any image is decoded."""

import hashlib
import os
import random
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Protocol, TypeVar

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.ingest.labels import LabelSets
from simclr.io.console import Note, warn
from simclr.io.errors import UserError
from simclr.io.files import read_bytes
from simclr.io.migrations import FIRST_IMAGE_SUFFIXES

# Pillow's still images, but for suffixes that mostly mean something else, such as .pcd and .bw.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".avif", ".dcm", ".dicom"),
    *(".jfif", ".jpe", ".mpo", ".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".apng", ".dib"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".tga", ".pcx", ".dcx", ".qoi", ".psd", ".dds"),
    *(".sgi", ".rgb", ".rgba", ".ras", ".xbm", ".xpm", ".ico", ".icns", ".blp", ".pxr"),
)
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
TRAIN, VALID, TEST, UNLABELED = "train", "val", "test", "unlabeled"
LEFT_OUT = "left out"  # in the place of a split, for an image that may be in none

Opener = Callable[[str], IO[bytes]]  # opens one of a source's files by its name
T = TypeVar("T")


class Reader(Protocol):
    """Gives a file's bytes, a tuple of band files, an array or a PIL image.

    It must survive pickling and forks."""

    def __getitem__(self, row: int, /) -> Any: ...


@dataclass
class Manifest:
    """The images of a source, with their labels, splits and groups.

    A column is None if the source lacks it, and "" or NaN in a row that lacks it."""

    reader: Reader
    names: list[str]
    stamps: np.ndarray | None  # change when an image does; None if that cannot be known
    labels: list[str] | None = None
    targets: np.ndarray | None = None
    splits: list[str] | None = None
    groups: list[str] | None = None  # what no split may divide
    class_order: list[str] | None = None
    label_hint: str | None = None  # a sentence on where labels may be, if none were found
    in_memory: bool = False  # workers would gain nothing
    sequential: bool = False  # reading out of order is slow
    positions: np.ndarray | None = None  # [N, 2] x and y, as of a tile in its slide
    slides: list[str] | None = None  # what the positions lie in, if the groups are something else
    patients: list[str] | None = None  # their own names, since a group may link several
    chosen_groups: list[str] | None = None  # the column or the folders that a setting names
    group_columns: dict[str, list[str]] = field(default_factory=dict)  # as read, for `set_groups`
    may_hold_tags: bool = False  # a label may be several, between spaces, commas or semicolons
    label_sets: LabelSets | None = None
    is_multilabel: bool = False  # `label_sets` are the labels in use, as `with_label_sets` decides
    appended: int = 0  # so many of the last rows are those of `dataset.unlabeled`
    notes: tuple[Note, ...] = ()

    @classmethod
    def of(cls, reader: Reader, names: list[str], **columns: Any) -> "Manifest":
        return cls(reader, names, columns.pop("stamps", None), **columns)

    def with_columns(self, **columns: Any) -> "Manifest":
        return replace(self, **columns)

    def files(self, row: int) -> list[str]:
        assert isinstance(self.reader, FileReader)
        return self.reader.paths(row)

    @property
    def own_count(self) -> int:
        return len(self.names) - self.appended

    @property
    def labelled_count(self) -> int:
        """About how many images have a label. Without a column of classes, all of the source's."""
        return sum(map(bool, self.labels)) if self.labels else self.own_count

    @property
    def bags(self) -> list[str] | None:
        """What `level=group` pools: the slides, unless a setting names the groups."""
        return self.chosen_groups or self.slides or self.groups


def file_of(reader: Any, row: int) -> str | None:
    """The path of an image that is a file of its own."""
    if hasattr(reader, "place"):
        return file_of(*reader.place(row))
    if isinstance(reader, FileReader) and reader.names[row] not in reader.bands:
        return reader.path(row)
    return None


def image_suffixes(settings: DatasetSettings) -> tuple[str, ...]:
    if settings.suffixes != "auto":
        return tuple(settings.suffixes)
    return FIRST_IMAGE_SUFFIXES if settings.infer is None else IMAGE_SUFFIXES


def spread(items: Sequence[T], count: int = 200) -> list[T]:
    """A sample from all over `items`, which does not fall into step with a pattern in them."""
    return list(items) if len(items) <= count else random.Random(0).sample(items, count)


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
    """Reads images that are files under `root`."""

    root: str
    names: list[str]
    bands: dict[str, list[str]] = field(default_factory=dict)  # the files that a name stands for

    def paths(self, row: int) -> list[str]:
        name = self.names[row]
        return [os.path.join(self.root, file) for file in self.bands.get(name, (name,))]

    def path(self, row: int) -> str:
        """The image's file, or that of its first band."""
        name = self.names[row]
        return os.path.join(self.root, self.bands[name][0] if name in self.bands else name)

    def __getitem__(self, row: int) -> bytes | tuple[bytes, ...]:
        if self.names[row] in self.bands:
            return tuple(map(read_bytes, self.paths(row)))
        return read_bytes(self.path(row))


def list_files(root: Path) -> list[str]:
    """Lists the files under `root` as sorted relative paths.

    Links are followed, and no folder is entered twice."""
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


def manifest_of_files(
    root: Path, names: list[str], bands: dict[str, list[str]] | None = None
) -> Manifest:
    reader = FileReader(str(root), names, bands or {})
    if bands:
        stamps = (hash64(file_stamps(reader.paths(row)).tobytes()) for row in range(len(names)))
        return Manifest(reader, names, np.fromiter(stamps, np.uint64))
    return Manifest(reader, names, file_stamps(map(reader.path, range(len(names)))))
