"""The image cache: sources decoded once into memory-mapped files, kept under a size limit.

A cache folder holds index.npz and the file of pixels that it names. The index is replaced
last and under a lock, so a killed or concurrent build never leaves a wrong cache.

The entries that were used longest ago are dropped first. An entry is a file or folder directly
inside images, features or baselines, and its modification time is its last use. A process that has
one open keeps a file in `holds` locked, which the system unlocks however the process ends. Holds
are taken, and entries dropped, under one lock."""

import math
import os
import shutil
import tempfile
import uuid
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple, Self

import numpy as np
import platformdirs
from filelock import BaseFileLock, FileLock, Timeout

from simclr.data.workers import FACTS, chunk_rows, decode_chunks, workers_for
from simclr.images.raw_image import BandError
from simclr.io.console import Progress, notice, some
from simclr.io.errors import UserError, first_line
from simclr.io.files import atomic, remove_drafts
from simclr.manifest import Manifest, hash64
from simclr.preprocessing import DEPTHS, DecodeSpec

_LIMITED = ("images", "families", "features", "baselines")
_SECONDS_TO_TIDY = 2


def cache_folder(name: str) -> Path:
    """A folder within the cache, whose top only the owner can enter: it holds copies of images."""
    root = platformdirs.user_cache_path("simclr", appauthor=False)
    if moved := os.environ.get("XDG_CACHE_HOME"):  # platformdirs ignores it on Windows
        root = Path(moved) / "simclr"
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        if root.stat().st_mode & 0o077:
            root.chmod(0o700)
    except OSError as error:
        raise unusable(root, error) from error
    return root / name


class CacheEntry:
    """A file or folder in the cache, which is kept while it is entered. Leaving trims the cache."""

    def __init__(self, kind: str, name: str, limit_gb: float) -> None:
        assert kind in _LIMITED
        self.path, self.limit = cache_folder(kind) / name, round(limit_gb * 1e9)
        self._root, self._held = self.path.parent.parent, ExitStack()

    def __enter__(self) -> Self:
        with self._explained():
            for folder in (self.path.parent, self._root / "holds"):
                folder.mkdir(parents=True, exist_ok=True)
            file = self._root / "holds" / f"{self.path.name}.{uuid.uuid4().hex}"
            hold = FileLock(file, thread_local=False)
            with FileLock(self._root / "lock"):
                hold.acquire()
            self._held.callback(self._release, hold, os.getpid())
            self._mark_used()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def make_room(self, size: int, replacing: int = 0) -> None:
        """Drops others, so that `size` bytes fit. What could never fit costs them nothing."""
        with self._explained(), FileLock(self._root / "lock"):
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
        # The collector may call this while the lock is taken. The next use then tidies up.
        with suppress(OSError):
            hold.release()
            self._mark_used()
            if self._root.is_dir():
                with FileLock(self._root / "lock", timeout=_SECONDS_TO_TIDY):
                    _trim(self._root, self.limit, 0)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise unusable(self._root, error) from error


def unusable(folder: Path, error: OSError) -> UserError:
    return UserError(
        f"cannot keep the cache in {folder}: {error.strerror or first_line(error)}. Point "
        "XDG_CACHE_HOME at a writable disk with room, or set dataset.cache=false."
    )


class _Use(NamedTuple):
    time: int
    size: int
    path: Path


def _trim(root: Path, limit: int, coming: int) -> None:
    held, uses = _held_names(root), sorted(_uses(root))
    # What is over the limit by itself goes as soon as it is free, and displaces nothing.
    total = coming + sum(use.size for use in uses if use.size <= limit)
    for use in uses:
        # The draft of a file has that file's name within its own.
        if (total > limit or use.size > limit) and not any(name in use.path.name for name in held):
            with suppress(OSError):  # Windows keeps a file that is still mapped
                shutil.rmtree(use.path) if use.path.is_dir() else use.path.unlink()
                total -= use.size if use.size <= limit else 0


def _held_names(root: Path) -> set[str]:
    """The entries that some process has open. It clears the holds that have ended."""
    names = set()
    for file in (root / "holds").iterdir():
        try:
            with FileLock(file, timeout=0):
                pass
            file.unlink(missing_ok=True)
        except Timeout:
            names.add(file.stem)
    return names


def _uses(root: Path) -> Iterator[_Use]:
    for kind in _LIMITED:
        for path in (root / kind).glob("*"):
            with suppress(FileNotFoundError):  # its writer has just renamed or removed a file
                files = path.iterdir() if path.is_dir() else [path]
                yield _Use(path.stat().st_mtime_ns, sum(f.stat().st_size for f in files), path)


_VERSION = 5  # raise it whenever decoding gives other pixels
_DISK_SHARE = 0.8


class Decoding(NamedTuple):
    """A decoded source: its pixels, what is known of each image, and why some rows failed."""

    pixels: np.memmap  # [N, H, W, C]
    facts: np.ndarray
    errors: dict[int, str]


class NoRoomError(UserError):
    """The decoded images do not fit on the disk."""


class NothingReadableError(UserError):
    """A source with no readable image, where the settings allow any share to be unreadable."""


class _DeeperImageError(Exception):
    """The file of pixels must be started again with a wider type."""


class _Stored(NamedTuple):
    pixels: np.memmap
    facts: np.ndarray
    stamps: np.ndarray


@dataclass
class Decoder:
    """Decodes a whole source into a file, reusing the rows that have not changed."""

    manifest: Manifest
    spec: DecodeSpec
    workers: int
    max_unreadable: float

    def unstored(self) -> Decoding:
        """Decodes into a temporary file, when changes cannot be noticed or nothing may be kept."""
        with tempfile.TemporaryFile() as file:
            return self._write(file, None, None)

    def cached(self, source: str, limit_gb: float) -> Decoding:
        name = f"{hash64(f'{_VERSION} {source} {self.spec}'):016x}"
        with CacheEntry("images", name, limit_gb) as entry:
            try:
                decoding = self._current(entry)
            except OSError as error:
                raise unusable(entry.path, error) from error
            entry.hold_for(decoding.pixels)
        return decoding

    def _current(self, entry: CacheEntry) -> Decoding:
        entry.path.mkdir(exist_ok=True)
        lock = FileLock(entry.path / "lock")
        try:
            lock.acquire(timeout=1)
        except Timeout:
            notice("waiting for another process that is decoding the same images")
            lock.acquire()
        try:
            stored = self._load(entry.path)
            remove_drafts(entry.path)
            _remove_pixels_but(entry.path, stored.pixels.filename if stored else None)
            return (stored and self._if_current(stored)) or self._build(entry, stored)
        finally:
            lock.release()

    def _load(self, folder: Path) -> _Stored | None:
        try:
            with np.load(folder / "index.npz") as index:
                facts, stamps = index["facts"], index["stamps"]
                shape, dtype = (len(facts), *self.spec.shape), DEPTHS[int(index["depth"])]
                pixels = np.memmap(folder / str(index["pixels"]), dtype, "r", shape=shape)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None  # absent or damaged: decoding again is the remedy for both
        return _Stored(pixels, facts, stamps)

    def _if_current(self, stored: _Stored) -> Decoding | None:
        assert self.manifest.stamps is not None
        if not np.array_equal(stored.stamps, self.manifest.stamps):
            return None
        # Failures are tried again, since a network drive may have come back.
        failed, errors = np.flatnonzero(stored.facts["bands"] == 0), dict[int, str]()
        for chunk in decode_chunks(self.manifest.reader, self.spec, failed[:, None], 0, False):
            self.note_errors(chunk.errors, errors)
        return Decoding(stored.pixels, stored.facts, errors) if len(errors) == len(failed) else None

    def _build(self, entry: CacheEntry, stored: _Stored | None) -> Decoding:
        folder = entry.path
        kept: str | Path | None = stored.pixels.filename if stored else None
        path = folder / f"{uuid.uuid4().hex}.pixels"
        try:
            with path.open("wb+") as file:
                decoding = self._write(file, entry, stored)
                os.fsync(file.fileno())
            depth = DEPTHS.index(decoding.pixels.dtype.type)
            assert self.manifest.stamps is not None
            with atomic(folder / "index.npz") as draft, draft.open("wb") as index:
                stamps = self.manifest.stamps
                np.savez(index, facts=decoding.facts, stamps=stamps, depth=depth, pixels=path.name)
            kept = path
        finally:
            _remove_pixels_but(folder, kept)
        return decoding

    def _write(self, file: IO[bytes], entry: CacheEntry | None, stored: _Stored | None) -> Decoding:
        shape, depth = (len(self.manifest.names), *self.spec.shape), 0
        folder = entry.path if entry else tempfile.gettempdir()
        while True:
            file.seek(0)
            file.truncate()
            needed = math.prod(shape) * np.dtype(DEPTHS[depth]).itemsize
            if entry:  # the old pixels, which are counted, are about to go
                entry.make_room(needed, replacing=stored.pixels.nbytes if stored else 0)
            if needed > _DISK_SHARE * (free := shutil.disk_usage(folder).free):
                raise NoRoomError(
                    f"the decoded images need {needed / 1e9:.1f} GB, and {folder} has "
                    f"{free / 1e9:.1f} GB free"
                )
            try:
                facts, errors = self._write_rows(file, depth, stored)
            except _DeeperImageError as deeper:
                depth = deeper.args[0]
                continue
            file.flush()
            if entry and needed > entry.limit:
                notice(
                    f"the decoded images take {needed / 1e9:.3g} GB, more than dataset.cache_gb="
                    f"{entry.limit / 1e9:g}, so they are kept only until this ends. Raise it to "
                    "decode them just once, or set dataset.cache=false to stream them."
                )
            return Decoding(np.memmap(file, DEPTHS[depth], "r", shape=shape), facts, errors)

    def _write_rows(
        self, file: IO[bytes], depth: int, stored: _Stored | None
    ) -> tuple[np.ndarray, dict[int, str]]:
        count, step = len(self.manifest.names), chunk_rows(self.spec)
        facts, errors = np.zeros(count, FACTS), dict[int, str]()
        row_bytes = math.prod(self.spec.shape) * np.dtype(DEPTHS[depth]).itemsize

        def write(rows: np.ndarray, values: np.ndarray, found: np.ndarray) -> None:
            if (deepest := int(found["depth"].max())) > depth:
                raise _DeeperImageError(deepest)
            facts[rows] = found
            # Plain writes, as a mapped write to a full disk kills the process.
            for run in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(rows) != 1) + 1):
                file.seek(int(rows[run[0]]) * row_bytes)
                file.write(values[run].astype(DEPTHS[depth], copy=False).tobytes())

        old_rows = self._unchanged_rows(stored)
        reused, fresh = np.flatnonzero(old_rows >= 0), np.flatnonzero(old_rows < 0)
        workers = workers_for(len(fresh), self.workers)
        step = min(step, max(1, len(fresh) // (4 * workers))) if workers else step
        pieces = [fresh[start : start + step] for start in range(0, len(fresh), step)]
        chunks = decode_chunks(self.manifest.reader, self.spec, pieces, workers, shared=False)
        with Progress("decoding", count) as progress, closing(chunks):
            for chunk in chunks:
                self.note_errors(chunk.errors, errors)
                write(chunk.rows, chunk.values, chunk.facts)
                progress.advance(len(chunk.rows))
            for start in range(0, len(reused), step):
                assert stored
                rows = reused[start : start + step]
                write(rows, stored.pixels[old_rows[rows]], stored.facts[old_rows[rows]])
                progress.advance(len(rows))
        return facts, errors

    def _unchanged_rows(self, stored: _Stored | None) -> np.ndarray:
        """Each image's row in the stored pixels, or -1."""
        if stored is None:
            return np.full(len(self.manifest.names), -1)
        assert self.manifest.stamps is not None
        order = np.argsort(stored.stamps)
        rows = order[np.searchsorted(stored.stamps[order], self.manifest.stamps) % len(order)]
        usable = (stored.stamps[rows] == self.manifest.stamps) & (stored.facts["bands"][rows] > 0)
        return np.where(usable, rows, -1)

    def note_errors(self, found: dict[int, Exception], errors: dict[int, str]) -> None:
        """Adds what was `found` to `errors`, and refuses a source with too many."""
        names = self.manifest.names
        for row, error in found.items():
            if isinstance(error, UserError):
                raise UserError(f"{names[row]}: {error}")
            errors[row] = error.args[0] if isinstance(error, BandError) else str(error)
        are_too_many = len(errors) > self.max_unreadable * len(names)
        if are_too_many or len(errors) == len(names):
            if found and all(isinstance(error, BandError) for error in found.values()):
                row = min(found)
                raise UserError(
                    f"at least {len(errors):,} of {len(names):,} images cannot be read, such as "
                    f"{names[row]}: {found[row]}."
                )
            examples = some([f"{names[row]} ({reason})" for row, reason in errors.items()])
            if not are_too_many:
                raise NothingReadableError(f"no image can be read: {examples}.")
            raise UserError(
                f"at least {len(errors):,} of {len(names):,} images cannot be read: {examples}. "
                "Mend or remove them, check dataset.root if they come from a list, or raise "
                f"dataset.max_unreadable from {self.max_unreadable:g}."
            )


def _remove_pixels_but(folder: Path, kept: str | Path | None) -> None:
    for path in folder.glob("*.pixels"):
        if kept is None or path.name != Path(kept).name:
            # Windows keeps a file that any process has mapped. The next use removes it.
            with suppress(PermissionError):
                path.unlink()
