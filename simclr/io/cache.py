"""The cache directory, which stays under a size limit by evicting the least recently used entries.

An entry is a file or folder directly inside one of the `_EVICTABLE` folders, and its modification
time is its last use. A process that uses an entry locks a file in `holds`, which the system unlocks
however the process ends. Holds are taken, and entries evicted, under one lock.
"""

import os
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Self

import numpy as np
import platformdirs
from filelock import BaseFileLock, FileLock, Timeout

from simclr.io.console import notice
from simclr.io.errors import UserError, first_line

_EVICTABLE = ("images", "families", "features", "baselines")
_TRIM_TIMEOUT_SECONDS = 2
_IDLE_HOLDER_SECONDS = 60
_HOLD_SECONDS = 30 * 86400  # without flock, nothing else ends a hold that another host has left


def cache_folder(name: str) -> Path:
    """Returns a folder in the cache. Only the owner can enter the cache, as it holds images."""
    root = platformdirs.user_cache_path("simclr", appauthor=False)
    if moved := os.environ.get("XDG_CACHE_HOME"):  # platformdirs ignores it on Windows
        root = Path(moved) / "simclr"
    with reporting_errors(root):
        root.mkdir(0o700, parents=True, exist_ok=True)
        if root.stat().st_mode & 0o077:
            root.chmod(0o700)
    return root / name


class CacheEntry:
    """A file or folder in the cache, which is not evicted inside its `with` block."""

    def __init__(self, kind: str, name: str, limit_gb: float) -> None:
        assert kind in _EVICTABLE
        self.path, self.limit = cache_folder(kind) / name, round(limit_gb * 1e9)
        self._root, self._held = self.path.parent.parent, ExitStack()

    def __enter__(self) -> Self:
        with reporting_errors(self._root):
            for folder in (self.path.parent, self._root / "holds"):
                folder.mkdir(parents=True, exist_ok=True)
            file = self._root / "holds" / f"{self.path.name}.{uuid.uuid4().hex}"
            hold = FileLock(file, thread_local=False)
            with acquire_lock(self._root):
                hold.acquire()
            self._held.callback(self._release, hold, os.getpid())
            self._mark_used()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def make_room(self, size: int, replacing: int = 0) -> None:
        """Evicts other entries so that `size` bytes fit, unless `size` alone exceeds the limit."""
        with reporting_errors(self._root), acquire_lock(self._root):
            _trim(self._root, self.limit, max(0, size - replacing) if size <= self.limit else 0)

    def hold_for(self, mapped: np.memmap) -> None:
        """Keeps the entry for as long as this array, or any view or tensor of it, lives."""
        weakref.finalize(mapped.base, self._held.pop_all().close)

    def _mark_used(self) -> None:
        with suppress(FileNotFoundError):  # it has yet to be written
            os.utime(self.path)

    def _release(self, hold: BaseFileLock, owner: int) -> None:
        if os.getpid() != owner:
            return
        # The garbage collector may call this while the lock is held. The next use then trims.
        with suppress(OSError):
            hold.release()
            self._mark_used()
            if self._root.is_dir():
                with FileLock(self._root / "lock", timeout=_TRIM_TIMEOUT_SECONDS):
                    _trim(self._root, self.limit, 0)


def acquire_lock(folder: Path, notice_text: str = "") -> AbstractContextManager[object]:
    """Locks a folder of the cache, and waits for as long as the lock's holder changes that folder.

    Without flock, as on some Lustre mounts, a job that is killed on another host keeps its lock for
    ever. Taking it from a holder that was merely paused costs at most some decoding.
    """
    lock, seen = FileLock(folder / "lock"), None
    with suppress(Timeout):
        return lock.acquire(timeout=1)
    if notice_text:
        notice(notice_text)  # progress, and not a note: it must appear before the wait
    while True:
        with suppress(OSError):  # the holder has just removed a file, or Windows keeps the lock
            last, seen = seen, {x: x.stat().st_mtime for x in folder.iterdir() if x.name != "lock"}
            if seen == last:
                (folder / "lock").unlink()
        with suppress(Timeout):
            return lock.acquire(timeout=_IDLE_HOLDER_SECONDS)


@contextmanager
def temporary_file() -> Iterator[IO[bytes]]:
    """Yields a nameless file in the temporary folder, and reports a full disk as a UserError."""
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        raise UserError(
            f"cannot write to the temporary folder {tempfile.tempdir or ''}: {error.strerror}. "
            "Free some space or point TMPDIR at a larger disk, then run this again."
        ) from error


def scratch_matrix(rows: int, width: int) -> np.ndarray:
    """A float32 matrix of zeros in a temporary file, which is deleted with the last view of it."""
    size = 4 * rows * width
    with temporary_file() as file:
        # The space is reserved first, as a mapped write to a full disk kills the process.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.writelines(bytes(4 * width) for _ in range(rows))
            file.flush()
        return np.memmap(file, np.float32, "r+", shape=(rows, width))


@contextmanager
def reporting_errors(folder: Path) -> Iterator[None]:
    """Reports a failure to use a folder of the cache as a UserError."""
    try:
        yield
    except OSError as error:
        raise unusable(folder, error) from error


def unusable(folder: Path, error: OSError) -> UserError:
    return UserError(
        f"cannot keep the cache in {folder}: {error.strerror or first_line(error)}. Point "
        "XDG_CACHE_HOME at a writable disk with room, or set dataset.cache=false."
    )


def _trim(root: Path, limit: int, coming: int) -> None:
    held, uses = _held_names(root), sorted(_uses(root))
    # An entry that exceeds the limit by itself is evicted once it is free, and evicts no other.
    total = coming + sum(size for _, size, _ in uses if size <= limit)
    for _, size, path in uses:
        # The name of a partly written file contains the name of its entry.
        if (total > limit or size > limit) and not any(name in path.name for name in held):
            with suppress(OSError):  # Windows keeps a file that is still mapped
                shutil.rmtree(path) if path.is_dir() else path.unlink()
                total -= size if size <= limit else 0


def _held_names(root: Path) -> set[str]:
    """Returns the entries that some process has open, and deletes the holds that have ended."""
    names = set()
    for file in (root / "holds").iterdir():
        try:
            with FileLock(file, timeout=0):
                pass
            file.unlink(missing_ok=True)
        except Timeout:
            with suppress(FileNotFoundError):
                if time.time() - file.stat().st_mtime < _HOLD_SECONDS:
                    names.add(file.stem)
    return names


def _uses(root: Path) -> Iterator[tuple[int, int, Path]]:
    """Yields each entry's time of last use, its size in bytes and its path."""
    for kind in _EVICTABLE:
        for path in (root / kind).glob("*"):
            with suppress(FileNotFoundError):  # its writer has just renamed or removed a file
                files = path.iterdir() if path.is_dir() else [path]
                yield path.stat().st_mtime_ns, sum(f.stat().st_size for f in files), path
