"""Loads batches of decoded images onto a device, from the cache or by streaming."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from simclr.config.dataset import DatasetSettings
from simclr.config.fields import if_auto
from simclr.data.cache import Decoder, NoRoomError
from simclr.data.workers import chunk_rows, decode_chunks, streaming_workers
from simclr.images.spec import DecodeSpec
from simclr.io.console import Note
from simclr.io.errors import UserError
from simclr.io.notes import Notes
from simclr.io.processes import usable_cores
from simclr.manifest import Manifest
from simclr.preprocessing import Pixels, Preprocessing

_DEVICE_SHARE = 0.25  # the fraction of a GPU's free memory that the whole data set may take


@dataclass
class Store:
    """The decoded images of a source, with facts about each, such as its size and digest."""

    manifest: Manifest
    spec: DecodeSpec
    workers: int
    facts: np.ndarray
    errors: dict[int, str]
    pixels: np.ndarray | None  # None when streaming
    notes: tuple[Note, ...] = ()
    _resident: Tensor | None = field(default=None, init=False)

    def batches(
        self, batches: Iterable[np.ndarray], preprocessing: Preprocessing, device: torch.device
    ) -> Generator[tuple[np.ndarray, Pixels], None, None]:
        """Yields each batch of rows with its pixels. No batch may be empty."""
        if self._resident is not None and self._resident.device == device:
            resident = self._resident
            loaded = ((rows, resident[_send(rows, device)]) for rows in batches)
        else:
            loaded = self._sent(batches, device)
        with closing(loaded):
            for rows, values in loaded:
                facts = self.facts[rows]
                bounds = _send(preprocessing.bounds(facts), device)
                yield rows, Pixels(values, bounds, facts["size"])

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

    def _sent(
        self, batches: Iterable[np.ndarray], device: torch.device
    ) -> Generator[tuple[np.ndarray, Tensor], None, None]:
        if self.pixels is None:
            loaded = self._streamed(batches)
        else:
            pixels = np.asarray(self.pixels)
            loaded = ((rows, pixels.take(rows, axis=0)) for rows in batches)
        with closing(loaded):
            staged = ((rows, _stage(values, device)) for rows, values in loaded)
            ahead = device.type != "cpu" and self.pixels is not None
            for rows, values in _prefetched(staged) if ahead else staged:
                yield rows, values.to(device, non_blocking=device.type == "cuda")

    def _streamed(
        self, batches: Iterable[np.ndarray]
    ) -> Generator[tuple[np.ndarray, np.ndarray], None, None]:
        pending, step = deque[np.ndarray](), chunk_rows(self.spec)

        def chunked() -> Iterator[np.ndarray]:
            for rows in batches:
                pending.append(rows)
                yield from (rows[start : start + step] for start in range(0, len(rows), step))

        parts: list[np.ndarray] = []
        spec = replace(self.spec, digest_pixels=False)  # the first pass has done that
        chunks = decode_chunks(self.manifest.reader, spec, chunked(), self.workers, shared=True)
        with closing(chunks):
            for chunk in chunks:
                changed = chunk.rows[chunk.facts["digest"] != self.facts["digest"][chunk.rows]]
                if len(changed):
                    raise UserError(
                        f"{self.manifest.names[changed[0]]} changed or became unreadable while it "
                        "was in use. Put it back, and keep random transforms out of a Dataset."
                    )
                parts.append(chunk.values)
                if sum(map(len, parts)) == len(pending[0]):
                    yield pending.popleft(), np.concatenate(parts)
                    parts = []


def open_store(manifest: Manifest, spec: DecodeSpec, settings: DatasetSettings) -> Store:
    """Decodes a source into the cache. For streaming, it only collects each image's facts."""
    workers = if_auto(
        settings.num_workers, 0 if manifest.reader.in_memory else min(16, usable_cores())
    )
    source = str(settings.source)
    if manifest.own_count < len(manifest):
        source += f" {settings.unlabeled}"
    can_keep, notes = manifest.stamps is not None, Notes()

    def decoded(spec: DecodeSpec) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
        decoder = Decoder(manifest, spec, workers, settings.max_unreadable, notes)
        if can_keep and settings.cache:
            return decoder.cached(source, settings.cache_gb)
        return decoder.unstored()

    # Centre crops are used for one pass of one encoder, so they are rarely worth caching.
    if settings.cache and (not spec.center_crop or manifest.reader.sequential or not can_keep):
        try:
            pixels, facts, errors = decoded(spec)
            return Store(manifest, spec, workers, facts, errors, pixels, tuple(notes))
        except NoRoomError as error:
            remedy = "Point XDG_CACHE_HOME at a larger disk, or lower dataset.stored_size"
            if settings.cache is True:
                raise UserError(f"{error}. {remedy}, or set dataset.cache=false.") from error
            notes.add(f"streaming, since {error}. {remedy}, to train faster.")
    if manifest.reader.sequential:
        notes.warn("streaming from Parquet or compressed tar files is slow; keep the cache on")
    # Thumbnails give the same unreadable files, value ranges and signatures as the cache would.
    smallest = replace(spec.thumbnail(), shape=(1, 1, spec.shape[2]), facts_only=True)
    _, facts, errors = decoded(smallest)
    streaming = if_auto(settings.num_workers, streaming_workers(workers))
    return Store(manifest, spec, streaming, facts, errors, None, tuple(notes))


def _stage(values: np.ndarray, device: torch.device) -> Tensor:
    if values.dtype == np.uint16 and device.type != "cpu":  # few GPU kernels support uint16
        values = values.astype(np.float32)
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def _send(values: np.ndarray, device: torch.device) -> Tensor:
    return _stage(values, device).to(device, non_blocking=device.type == "cuda")


def _prefetched(items: Iterator[tuple[np.ndarray, Tensor]]) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Computes the next item in a thread while the caller uses the current one."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
