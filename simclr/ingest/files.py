"""Lists the files of a folder, reads images that are ordinary files, and detects their changes."""

import glob
import os
import random
import re
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tarfile import TarError
from typing import IO, Any, TypeVar
from zipfile import BadZipFile

import numpy as np

from simclr.config.dataset import DatasetSettings
from simclr.images import HEAD_BYTES, is_image_file
from simclr.io.console import Notes, some
from simclr.io.errors import UserError, first_line
from simclr.io.files import OUTPUT_MARKER, read_bytes
from simclr.io.workbooks import WORKBOOK_SUFFIXES
from simclr.manifest import CombinedReader, Location, Manifest, SourceReader, hash64

# Pillow's still-image formats and DICOM, without suffixes such as .pcd that usually mean no image.
_EARLIER_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".avif", ".dcm", ".dicom"),
    *(".jfif", ".jpe", ".mpo", ".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".apng", ".dib"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".tga", ".pcx", ".dcx", ".qoi", ".psd", ".dds"),
    *(".sgi", ".rgb", ".rgba", ".ras", ".xbm", ".xpm", ".ico", ".icns", ".blp", ".pxr"),
)
IMAGE_SUFFIXES = (*_EARLIER_SUFFIXES, ".heic", ".heif", ".hif", ".ima")
SLIDE_SUFFIXES = (".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vsi", ".bif", ".isyntax", ".qptiff")
UNREADABLE_SUFFIXES = (
    *SLIDE_SUFFIXES,
    *(".nii", ".nii.gz", ".nrrd", ".mha", ".mhd"),
    *(".czi", ".nd2", ".lif", ".lsm", ".oib", ".ims", ".mrc", ".dm3", ".dm4", ".fits"),
    *(".jxl", ".exr", ".svg", ".ecw", ".sid", ".ntf", ".pef", ".srw", ".nrw"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
)
# Videos, and suffixes that are as often no image.
UNSUPPORTED_SUFFIXES = (
    *UNREADABLE_SUFFIXES,
    ".mp4",
    ".mov",
    ".avi",
    ".mkv",
    ".fit",
    ".hdr",
    ".raw",
)
_EVERY_SUFFIX = (*IMAGE_SUFFIXES, *UNREADABLE_SUFFIXES)
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
SHARD_SUFFIXES = (*TAR_SUFFIXES, ".parquet")
LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".tab", ".jsonl", *WORKBOOK_SUFFIXES)
# These files are not opened to see if they are images. The last are previews and stale copies.
_NO_IMAGES = (
    *(*UNSUPPORTED_SUFFIXES, *SHARD_SUFFIXES, *LIST_SUFFIXES, ".json", ".xml", ".yaml", ".cls"),
    *(".npy", ".npz", ".pt", ".mat", ".zip", ".pdf", ".html", ".wav", ".tfw", ".xmp", ".aae"),
    *(".ovr", ".msk", ".thm", ".bak", ".part", ".crdownload", "~"),
)
# Our pictures that need no marker, by the name of a file that is written beside them.
_PICTURE_BESIDE = {
    "environment.json": "views.png",
    "dataset.csv": "views.png",
    "results.json": "confusion.png",
}
_COPY_AGAIN = "It may be cut short; copy it again."
# A RuntimeError means a password, or an unknown compression.
_DAMAGED = (OSError, EOFError, ValueError, RuntimeError, BadZipFile, TarError, zlib.error)

Opener = Callable[[str], IO[bytes]]  # opens a file of a source by its relative path
T = TypeVar("T")


class EveryImage(DatasetSettings):
    """Settings under which a reader lists all images in order, without labels or splits."""


class EarlierRules(DatasetSettings):
    """The settings of a resumed run that began when files were known by their suffixes alone.

    Such a run also indexed Python objects as they were given, with their transforms.
    """


def image_suffixes(settings: DatasetSettings) -> tuple[str, ...]:
    if settings.suffixes == "auto":
        special = {EarlierRules: _EARLIER_SUFFIXES, EveryImage: _EVERY_SUFFIX}
        return special.get(type(settings), IMAGE_SUFFIXES)
    return tuple(f".{suffix.lower().lstrip('.')}" for suffix in settings.suffixes)


def is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden, or was created by the operating system."""
    system = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__")
    return name.startswith((".", "~$")) or name in system  # Excel locks a workbook with ~$NAME


def holds_image(name: str, open_file: Opener, suffixes: tuple[str, ...]) -> bool:
    """Decides by the suffix, or by the first bytes if all types are read and it says nothing."""
    if (lower := name.lower()).endswith(suffixes):
        return True
    if suffixes in (IMAGE_SUFFIXES, _EVERY_SUFFIX) and not lower.endswith(_NO_IMAGES):
        with suppress(*_DAMAGED), open_file(name) as file:
            return is_image_file(file.read(HEAD_BYTES))
    return False


def stem_of(name: str) -> str:
    """Removes a path's suffix. The last number of a DICOM UID is no suffix."""
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and suffix[:1].isalpha() and "/" not in suffix else name


def without_outputs(names: list[str], hidden: Iterable[str], notes: Notes) -> list[str]:
    """Leaves out what our own commands wrote, by the markers among the `hidden` files.

    A marker lies in an output folder, or beside an output file as `.NAME.simclr-output`.
    """
    folders, files, signs = set[str](), set[str](), (OUTPUT_MARKER, *_PICTURE_BESIDE)
    for name in (name for name in (*names, *hidden) if name.endswith(signs)):
        folder = name.removesuffix(file := name.rpartition("/")[2])
        if file == OUTPUT_MARKER:
            folders.add(folder)
        files.add(folder + _PICTURE_BESIDE.get(file, file[1:].removesuffix(OUTPUT_MARKER)))
    starts = tuple(folders - {""})  # an output folder that is itself the source is read
    ours = {name for name in names if name in files or name.startswith(starts)}
    if len(ours) in (0, len(names)):
        return names
    notes.add(f"skipped the output of earlier commands: {some(sorted(ours))}")
    return [name for name in names if name not in ours]


def spread(items: Sequence[T], count: int = 200) -> list[T]:
    """Returns a reproducible random sample, which cannot align with a period in `items`."""
    return list(items) if len(items) <= count else random.Random(0).sample(items, count)


def _file_stamp(path: str) -> int:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return hash64(f"{path} is missing")
    # The change time catches a file replaced by a tool that keeps modification times.
    return hash64(f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")


def with_stamps(manifest: Manifest) -> Manifest:
    """Records the present state of each image, which lets the cache detect later changes."""
    reader, container_stamp, is_file = manifest.reader, cache(_file_stamp), cache(os.path.isfile)
    if not (len(reader) and reader.locate(0).members):  # Python objects can change unnoticed
        return manifest

    def stamp(row: int) -> int:
        container, members = reader.locate(row)
        if not container:
            stamps = list(map(_file_stamp, members))
            return stamps[0] if len(stamps) == 1 else hash64(str(stamps))
        if is_file(container):
            return hash64(f"{container_stamp(container)} {members}")
        return hash64(reader[row].tobytes())  # torchvision does not say which files it read

    return manifest.with_columns(stamps=np.fromiter(map(stamp, range(len(reader))), np.uint64))


@dataclass
class FileReader(SourceReader):
    """Reads images that are files under `root`."""

    root: str
    names: list[str]
    bands: dict[str, list[str]] = field(default_factory=dict)  # the band files of an image name

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, row: int) -> bytes | tuple[bytes, ...]:
        files = tuple(map(read_bytes, self.locate(row).members))
        return files if self.names[row] in self.bands else files[0]

    def locate(self, row: int) -> Location:
        name = self.names[row]
        return Location("", [os.path.join(self.root, x) for x in self.bands.get(name, (name,))])


class RefusingReader(CombinedReader):
    """Fails on raw photos and slides, which start as TIFF and would be read as their thumbnail."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__([manifest.reader])
        self._names = manifest.names

    def __getitem__(self, row: int) -> Any:
        if self._names[row].lower().endswith(UNREADABLE_SUFFIXES):
            raise OSError("its type cannot be read; convert it to PNG, JPEG or TIFF")
        return super().__getitem__(row)


def manifest_of_files(root: Path, names: list[str]) -> Manifest:
    """Returns a manifest of the given files, without inferring anything from their paths."""
    return with_stamps(Manifest.of(FileReader(str(root), names), names))


def list_files(root: Path, notes: Notes | None = None, with_outputs: bool = False) -> list[str]:
    """Lists the files under `root` as sorted relative paths, by default without our own output.

    Symbolic links are followed, and no folder is entered twice. Skipped entries go in `notes`.
    """
    names, seen, notes = [], set(), Notes() if notes is None else notes
    queue, links, hidden = deque([""]), deque[str](), list[str]()
    while queue or links:
        prefix = (queue or links).popleft()  # real folders first, so they keep their names
        folder = root / prefix
        with reading(folder, "Check its permissions."):
            real = folder.resolve()
            if real in seen or real in root.resolve().parents:
                notes.warn(f"skipped {folder}, a link to a folder that is already included")
                continue
            seen.add(real)
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        for entry in entries:
            if is_clutter(entry.name):
                hidden.append(prefix + entry.name)
                continue
            linked = entry.is_symlink()
            if os.path.isdir(entry) if linked else entry.is_dir():
                (links if linked else queue).append(f"{prefix}{entry.name}/")
            # A broken link is kept, so that it is later reported as unreadable.
            elif (linked and not os.path.exists(entry)) or entry.is_file():
                names.append(prefix + entry.name)
            else:
                notes.warn(f"skipped {entry.path}, which is not a regular file")
    return sorted(names) if with_outputs else without_outputs(sorted(names), hidden, notes)


class LastOpened(threading.local):
    """Caches each thread's latest result of `opener`, until a fork or pickling."""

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


@contextmanager
def reading(path: Path | str, remedy: str = _COPY_AGAIN, *more: type[Exception]) -> Iterator[None]:
    """Turns the errors of a damaged file, and any `more`, into a UserError."""
    errors: tuple[type[Exception], ...] = (*_DAMAGED, *more)
    try:
        yield
    except UserError:
        raise
    except errors as error:
        raise UserError(f"cannot read {path}: {first_line(error)}. {remedy}") from error


def matching_shards(pattern: str) -> list[Path]:
    """Expands `shard-*.tar` and `shard-{000..009}.tar`."""
    if not pattern.lower().endswith(SHARD_SUFFIXES):
        return []
    if span := re.search(r"\{(\d{1,6})\.\.(\d{1,6})\}", pattern):
        numbers = range(int(span[1]), int(span[2]) + 1)
        return [Path(pattern.replace(span[0], str(n).zfill(len(span[1])))) for n in numbers]
    return sorted(map(Path, glob.glob(pattern)))
