"""Decodes a source once into a memory-mapped file in the cache.

A cache folder holds index.npz and the pixel file that it names. The index is replaced last and
under a lock, so a killed or concurrent build never leaves an inconsistent cache.
"""

import math
import os
import shutil
import tempfile
import uuid
import zipfile
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from simclr.data.workers import FACTS, chunk_rows, decode_chunks, workers_for
from simclr.images.raw_image import BandError
from simclr.images.spec import DEPTHS, DecodeSpec
from simclr.io.cache import CacheEntry, unusable
from simclr.io.console import Progress, notice, some
from simclr.io.errors import UserError
from simclr.io.files import atomic, remove_drafts
from simclr.io.notes import Notes
from simclr.manifest import Manifest, hash64

_VERSION = 5  # increase this whenever decoding gives different pixels
_DISK_SHARE = 0.8  # the fraction of the free disk space that decoded images may take


class Decoding(NamedTuple):
    """A decoded source: its pixels, facts about each image, and the error of each failed row."""

    pixels: np.memmap  # [N, H, W, C]
    facts: np.ndarray
    errors: dict[int, str]


class NoRoomError(UserError):
    """The decoded images do not fit on the disk."""


class NothingReadableError(UserError):
    """A source with no readable image, where the settings allow any share to be unreadable."""


class _DeeperImageError(Exception):
    """An image needs a wider dtype, so the pixel file must be written again."""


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
    notes: Notes = field(default_factory=Notes)

    def unstored(self) -> Decoding:
        """Decodes into a temporary file, for when caching is off or changes are undetectable."""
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
            # This is progress, not a note: it must appear before the wait.
            notice("waiting for another process that is decoding the same images")
            lock.acquire()
        try:
            stored = self._load(entry.path)
            remove_drafts(entry.path)
            _remove_pixels_except(entry.path, stored.pixels.filename if stored else None)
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
            _remove_pixels_except(folder, kept)
        return decoding

    def _write(self, file: IO[bytes], entry: CacheEntry | None, stored: _Stored | None) -> Decoding:
        shape, depth = (len(self.manifest.names), *self.spec.shape), 0
        folder = entry.path if entry else tempfile.gettempdir()
        while True:
            file.seek(0)
            file.truncate()
            needed = math.prod(shape) * np.dtype(DEPTHS[depth]).itemsize
            if entry:  # the old pixels count towards the limit, but are about to be deleted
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
                self.notes.add(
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
        chunked = [fresh[start : start + step] for start in range(0, len(fresh), step)]
        chunks = decode_chunks(self.manifest.reader, self.spec, chunked, workers, shared=False)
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
        """Returns each image's row in the stored pixels, or -1 if it must be decoded."""
        if stored is None:
            return np.full(len(self.manifest.names), -1)
        assert self.manifest.stamps is not None
        order = np.argsort(stored.stamps)
        rows = order[np.searchsorted(stored.stamps[order], self.manifest.stamps) % len(order)]
        usable = (stored.stamps[rows] == self.manifest.stamps) & (stored.facts["bands"][rows] > 0)
        return np.where(usable, rows, -1)

    def note_errors(self, found: dict[int, Exception], errors: dict[int, str]) -> None:
        """Adds the `found` errors to `errors`, and refuses a source that has too many."""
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
                "Repair or remove them, check dataset.root if they come from a list, or raise "
                f"dataset.max_unreadable from {self.max_unreadable:g}."
            )


def _remove_pixels_except(folder: Path, kept: str | Path | None) -> None:
    for path in folder.glob("*.pixels"):
        if kept is None or path.name != Path(kept).name:
            # Windows keeps a file that any process has mapped. The next use removes it.
            with suppress(PermissionError):
                path.unlink()
