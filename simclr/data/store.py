"""Decodes a source once into the image cache, and loads batches from it or by streaming.

A cache folder holds index.npz and the memory-mapped pixel file that it names. The index is replaced
last and under a lock, so a killed or concurrent build never leaves an inconsistent cache.
"""

import math
import os
import shutil
import tempfile
import uuid
import zipfile
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simclr.config.dataset import DatasetSettings
from simclr.config.fields import if_auto
from simclr.data.workers import FACTS, Chunk, chunk_rows, decode_chunks, decode_rows
from simclr.images.raw_image import BandError
from simclr.images.spec import DEPTHS, DecodeSpec
from simclr.io.cache import CacheEntry, acquire_lock, reporting_errors, temporary_file
from simclr.io.console import Note, Notes, Progress, some
from simclr.io.errors import UserError
from simclr.io.files import atomic, remove_drafts
from simclr.io.processes import usable_cores
from simclr.manifest import Manifest, hash64
from simclr.preprocessing import Pixels, Preprocessing

_DEVICE_SHARE = 0.25  # the fraction of a GPU's free memory that the whole data set may take
_Loaded = Generator[tuple[np.ndarray, Tensor], None, None]  # the rows and pixels of each batch
_VERSION = 6  # increase this whenever decoding gives different pixels
_DISK_SHARE = 0.8  # the fraction of the free disk space that decoded images may take
_WAITING = "waiting for another process that is decoding the same images"
_CHANGED = "its content differs; a Dataset must have no random transforms"


@dataclass
class Store:
    """The decoded images of a source, with facts about each, such as its size and digest."""

    manifest: Manifest
    spec: DecodeSpec
    workers: int
    facts: np.ndarray
    errors: dict[int, str]
    pixels: np.memmap | None  # None when streaming
    notes: tuple[Note, ...] = ()
    _resident: Tensor | None = field(default=None, init=False)

    def load(
        self, batches: Iterable[np.ndarray], preprocessing: Preprocessing, device: torch.device
    ) -> Generator[Pixels, None, None]:
        """Yields the pixels of each batch of rows. No batch may be empty."""
        if self._resident is not None and self._resident.device == device:
            loaded = ((rows, self._resident[_send(rows, device)]) for rows in batches)
        elif self.pixels is None:
            loaded = self._streamed(batches, device)
        else:
            pixels = np.asarray(self.pixels)
            loaded = ((rows, _stage(pixels.take(rows, axis=0), device)) for rows in batches)
            loaded = loaded if device.type == "cpu" else _prefetched(loaded)
        with closing(loaded):
            for rows, values in loaded:
                values = values.to(device, non_blocking=device.type == "cuda")
                facts = self.facts[rows]
                yield Pixels(values, _send(preprocessing.bounds(facts), device), facts["size"])

    def decoded_as(self, spec: DecodeSpec, settings: DatasetSettings) -> "Store":
        """The same images, as another encoder takes them."""
        if spec == self.spec:
            return self
        if spec.opens_like(self.spec) and not _is_cached(self.manifest, spec, settings):
            return replace(self, spec=spec, pixels=None)  # only the rows in use are ever decoded
        store = open_store(self.manifest, spec, settings)
        self.check_none_lost(store)
        return store

    def check_none_lost(self, later: "Store") -> None:
        """Raises a UserError if a later pass could not read an image that this one has read."""
        if lost := later.errors.keys() - self.errors.keys():
            raise self._lost(min(lost), later.errors[min(lost)])

    def _lost(self, row: int, reason: object) -> UserError:
        return UserError(
            f"{self.manifest.names[row]} changed or became unreadable while it was in use "
            f"({reason}). Put it back, or run this again without it."
        )

    def keep_on(self, device: torch.device) -> None:
        """Copies the whole data set to a GPU, if it has room."""
        if self.pixels is None or device.type != "cuda":
            return
        dtype = torch.uint8 if self.pixels.dtype == np.uint8 else torch.float32
        if self.pixels.size * dtype.itemsize < _DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]:
            self._resident = torch.empty(self.pixels.shape, dtype=dtype, device=device)
            step = chunk_rows(self.spec) * 16
            for start in range(0, len(self.pixels), step):
                chunk = np.array(self.pixels[start : start + step])
                self._resident[start : start + step] = _send(chunk, device)

    def _streamed(self, batches: Iterable[np.ndarray], device: torch.device) -> _Loaded:
        pending, step = deque[np.ndarray](), chunk_rows(self.spec)

        def chunked() -> Iterator[np.ndarray]:
            for rows in batches:
                pending.append(rows)
                yield from (rows[start : start + step] for start in range(0, len(rows), step))

        parts: list[np.ndarray] = []
        spec = replace(self.spec, digest_pixels=False)  # the first pass has done that
        chunks = decode_chunks(self.manifest.reader, spec, chunked(), self.workers)
        with closing(chunks):
            for chunk in chunks:
                changed = chunk.rows[chunk.facts["digest"] != self.facts["digest"][chunk.rows]]
                for row in changed.tolist():
                    raise self._lost(row, chunk.errors.get(row, _CHANGED))
                parts.append(chunk.values)
                if sum(map(len, parts)) == len(pending[0]):
                    yield pending.popleft(), _stage(np.concatenate(parts), device)
                    parts = []


def open_store(manifest: Manifest, spec: DecodeSpec, settings: DatasetSettings) -> Store:
    """Decodes a source into the cache. For streaming, it only collects each image's facts."""
    reader, notes = manifest.reader, Notes()
    workers = if_auto(settings.num_workers, 0 if reader.in_memory else min(16, usable_cores()))
    decoder = Decoder(manifest, spec, workers, settings.max_unreadable, notes)
    if _is_cached(manifest, spec, settings):
        try:
            return replace(decoder.decode(settings), notes=tuple(notes))
        except NoRoomError as error:
            if settings.cache is True:
                raise UserError(f"{error} Or set dataset.cache=false.") from error
            notes.add(f"streaming, since {error}")
    if reader.sequential:
        notes.warn("streaming from Parquet or compressed tar files is slow; keep the cache on")
    # Thumbnails give the same unreadable files, value ranges and signatures as the cache would.
    decoder.spec = replace(spec.thumbnail(), shape=(1, 1, spec.shape[2]), facts_only=True)
    store = decoder.decode(settings)
    return replace(store, spec=spec, pixels=None, notes=tuple(notes))


def _is_cached(manifest: Manifest, spec: DecodeSpec, settings: DatasetSettings) -> bool:
    """Centre crops are used for one pass of one encoder, so they are rarely worth caching."""
    is_hard_to_stream = manifest.reader.sequential or manifest.stamps is None
    return settings.may_cache and (not spec.center_crop or is_hard_to_stream)


def _stage(values: np.ndarray, device: torch.device) -> Tensor:
    if values.dtype == np.uint16 and device.type != "cpu":  # few GPU kernels support uint16
        values = values.astype(np.float32)
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def _send(values: np.ndarray, device: torch.device) -> Tensor:
    return _stage(values, device).to(device, non_blocking=device.type == "cuda")


def _prefetched(items: _Loaded) -> _Loaded:
    """Computes the next item in a thread while the caller uses the current one."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


class NoRoomError(UserError):
    """The decoded images do not fit on the disk."""


class NothingReadableError(UserError):
    """A source with no readable image, where the settings allow any share to be unreadable."""


class _Cached(NamedTuple):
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

    def decode(self, settings: DatasetSettings) -> Store:
        """Uses the cache, or a temporary file if caching is off or changes are undetectable."""
        if self.manifest.stamps is None or not settings.cache:
            with temporary_file() as file:
                return self._write(file, None, None)
        source = str(settings.source)
        if self.manifest.own_count < len(self.manifest):
            source += f" {settings.unlabeled}"
        name = f"{hash64(f'{_VERSION} {source} {self.spec}'):016x}"
        with CacheEntry("images", name, settings.cache_gb) as entry, reporting_errors(entry.path):
            entry.path.mkdir(exist_ok=True)
            with acquire_lock(entry.path, _WAITING):
                store = self._update(entry, self.manifest.stamps)
            assert store.pixels is not None
            entry.hold_for(store.pixels)
        return store

    def _update(self, entry: CacheEntry, stamps: np.ndarray) -> Store:
        """Opens the cached images if they are current, and otherwise replaces them."""
        old = self._load(entry.path)
        kept = old.pixels.filename if old else None
        remove_drafts(entry.path)
        _remove_pixels_except(entry.path, kept)
        if old and np.array_equal(old.stamps, stamps):
            # Failures are tried again, since a network drive may have come back.
            failed, errors = np.flatnonzero(old.facts["bands"] == 0), dict[int, str]()
            for chunk in decode_chunks(self.manifest.reader, self.spec, failed[:, None]):
                self.note_errors(chunk.errors, errors)
            if len(errors) == len(failed):
                return Store(self.manifest, self.spec, self.workers, old.facts, errors, old.pixels)
        path = entry.path / f"{uuid.uuid4().hex}.pixels"
        try:
            with path.open("wb+") as file:
                store = self._write(file, entry, old)
                os.fsync(file.fileno())
            depth = store.facts["depth"].max()
            with atomic(entry.path / "index.npz") as draft, draft.open("wb") as index:
                np.savez(index, facts=store.facts, stamps=stamps, depth=depth, pixels=path.name)
            kept = str(path)
        finally:
            _remove_pixels_except(entry.path, kept)
        return store

    def _load(self, folder: Path) -> _Cached | None:
        try:
            with np.load(folder / "index.npz") as index:
                facts, stamps = index["facts"], index["stamps"]
                shape, dtype = (len(facts), *self.spec.shape), DEPTHS[int(index["depth"])]
                pixels = np.memmap(folder / str(index["pixels"]), dtype, "r", shape=shape)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None  # absent or damaged: decoding again is the remedy for both
        return _Cached(pixels, facts, stamps)

    def _write(
        self, file: IO[bytes], entry: CacheEntry | None, old: _Cached | None, depth: int = 0
    ) -> Store:
        """Writes all pixels at this depth, and starts again if an image needs a wider dtype."""
        count, dtype = len(self.manifest), np.dtype(DEPTHS[depth])
        row_bytes = math.prod(self.spec.shape) * dtype.itemsize
        needed, folder = count * row_bytes, entry.path if entry else tempfile.gettempdir()
        file.truncate(0)
        if entry:  # the old pixels count towards the limit, but are about to be deleted
            entry.make_room(needed, replacing=old.pixels.nbytes if old else 0)
        if needed > _DISK_SHARE * (free := shutil.disk_usage(folder).free):
            raise NoRoomError(
                f"the decoded images need {needed / 1e9:.1f} GB, and {folder} has "
                f"{free / 1e9:.1f} GB free. Point {'XDG_CACHE_HOME' if entry else 'TMPDIR'} at a "
                "larger disk, or lower dataset.stored_size."
            )
        facts, errors = np.zeros(count, FACTS), dict[int, str]()
        with Progress("decoding", count) as progress, closing(self._chunks(old)) as chunks:
            for rows, values, new_facts, new_errors in chunks:
                self.note_errors(new_errors, errors)
                facts[rows] = new_facts
                if new_facts["depth"].max() > depth:
                    break
                # Plain writes, as a mapped write to a full disk kills the process.
                for run in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(rows) != 1) + 1):
                    file.seek(int(rows[run[0]]) * row_bytes)
                    file.write(values[run].astype(dtype, copy=False).tobytes())
                progress.advance(len(rows))
        if (deepest := int(facts["depth"].max())) > depth:
            return self._write(file, entry, old, deepest)
        file.flush()
        if entry and needed > entry.limit:
            self.notes.add(
                f"the decoded images take {needed / 1e9:.3g} GB, more than dataset.cache_gb="
                f"{entry.limit / 1e9:g}, so they are kept only until this ends. Raise it to "
                "decode them just once, or set dataset.cache=false to stream them."
            )
        pixels = np.memmap(file, dtype, "r", shape=(count, *self.spec.shape))
        return Store(self.manifest, self.spec, self.workers, facts, errors, pixels)

    def _chunks(self, old: _Cached | None) -> Generator[Chunk, None, None]:
        """Yields every row. Those that have not changed are copied from the `old` cache."""
        reader, stamps, step = self.manifest.reader, self.manifest.stamps, chunk_rows(self.spec)
        if old is None or stamps is None:
            yield from decode_rows(reader, self.spec, np.arange(len(reader)), self.workers)
            return
        order = np.argsort(old.stamps)
        old_rows = order[np.searchsorted(old.stamps[order], stamps) % len(order)]
        is_same = (old.stamps[old_rows] == stamps) & (old.facts["bands"][old_rows] > 0)
        yield from decode_rows(reader, self.spec, np.flatnonzero(~is_same), self.workers)
        unchanged = np.flatnonzero(is_same)
        for start in range(0, len(unchanged), step):
            rows = unchanged[start : start + step]
            yield Chunk(rows, old.pixels[old_rows[rows]], old.facts[old_rows[rows]], {})

    def note_errors(self, found: dict[int, Exception], errors: dict[int, str]) -> None:
        """Adds the `found` errors to `errors`, and refuses a source that has too many."""
        names = self.manifest.names
        for row, error in found.items():
            if isinstance(error, UserError):
                raise UserError(f"{names[row]}: {error}")
            errors[row] = error.args[0] if isinstance(error, BandError) else str(error)
        are_too_many = len(errors) > self.max_unreadable * len(names)
        if not are_too_many and len(errors) < len(names):
            return
        problem = f"at least {len(errors):,} of {len(names):,} images cannot be read"
        if found and all(isinstance(error, BandError) for error in found.values()):
            raise UserError(f"{problem}, such as {names[min(found)]}: {found[min(found)]}.")
        examples = some([f"{names[row]} ({reason})" for row, reason in errors.items()])
        if not are_too_many:
            raise NothingReadableError(f"no image can be read: {examples}.")
        raise UserError(
            f"{problem}: {examples}. Repair or remove them, check dataset.root if they come from a "
            f"list, or raise dataset.max_unreadable from {self.max_unreadable:g}."
        )


def _remove_pixels_except(folder: Path, kept: str | Path | None) -> None:
    for path in folder.glob("*.pixels"):
        if kept is None or path.name != Path(kept).name:
            # Windows keeps a file that any process has mapped. The next use removes it.
            with suppress(PermissionError):
                path.unlink()
