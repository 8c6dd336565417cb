"""Decodes images in chunks: in the calling thread, in other threads, or in forked processes."""

import hashlib
import io
import multiprocessing
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from simclr.data.signatures import FREQUENCIES, signatures_of
from simclr.images.decoding import decode
from simclr.images.formats import file_content
from simclr.images.pillow import read_header, unread_jpeg
from simclr.images.raw_image import BandError, TooLargeError
from simclr.images.spec import DEPTHS, DecodeSpec
from simclr.io.errors import MissingExtraError, first_line
from simclr.io.files import open_regular
from simclr.io.processes import prepare_worker
from simclr.manifest import Reader, SourceReader, file_of, hash64

# The "facts": what decoding learns about each original image.
FACTS = np.dtype(
    [
        ("digest", "u8"),  # a hash of the undecoded file or array; saved runs store these
        ("size", "i4", 2),  # height and width
        ("bands", "i2"),  # the number of channels before any conversion, or 0 if decoding failed
        ("depth", "i1"),  # an index into DEPTHS
        ("low", "f4"),  # the minimum of the valid pixels; above `high` if there are none
        ("high", "f4"),  # their maximum, ignoring hot pixels
        # A hash of the opened pixels, which is the same in every lossless format. For a JPEG
        # opened in draft mode it depends on the decoded size.
        ("pixels", "u8"),
        ("has_holes", "?"),  # no-data pixels were filled
        ("likely_nodata", "f4"),  # a value that looks like an undeclared no-data marker, or 0
        ("doubtful_alpha", "?"),  # a TIFF's last channel was used as alpha, but looks like data
        ("percentiles", "f4", 3),  # the 1st, 50th and 99th, for 16-bit and float images
        ("has_zero_border", "?"),  # such a border is excluded from statistics, but is not filled
        ("white", "u2"),  # the maximum value that the file's significant bits allow, or 0
        ("is_rescaled", "?"),  # the file's scale and offset were applied
        ("microns", "f4"),  # per pixel for a tile of a slide, or else 0
        ("coverage", "f4", 2),  # the fraction of the decoded height and width that the image fills
        ("signature", "i1", (FREQUENCIES, FREQUENCIES)),  # zeros unless the spec has signatures
    ]
)
_decoder_fields = itemgetter(*list(FACTS.fields or ())[1:-1])  # all but the digest and signature
Batches = Iterable[np.ndarray]  # each is an array of rows
_FEW_IMAGES = 64  # this many are decoded faster than workers start
_CHUNKS_AHEAD = 2  # for each thread
_CHUNK_VALUES = 4 * 2**20
_DATASET_LOCK = threading.Lock()
_LARGE_FILE = 2**25  # a file of more bytes is decoded from disk, not read into memory first


class Chunk(NamedTuple):
    """Decoded rows of a manifest, with their facts and the errors of the rows that failed."""

    rows: np.ndarray
    values: Any  # [n, H, W, C] in the widest dtype among them
    facts: np.ndarray
    errors: dict[int, Exception]


def read_undecoded(reader: Reader, row: int) -> Any:
    """Returns a row's image as the reader gives it, or its path if the file is large."""
    path = file_of(reader, row)
    if path and os.path.getsize(path) > _LARGE_FILE:
        return path
    # The digest loads the pixels, after which the caller's own image would be decoded differently.
    content = unread_jpeg(raw := reader[row])
    return read_header(io.BytesIO(content)) if content else file_content(raw)


def workers_for(count: int, most: int) -> int:
    """How many workers, up to `most`, to start for `count` images."""
    return most if count > _FEW_IMAGES else 0


def chunk_rows(spec: DecodeSpec) -> int:
    """How many images a chunk holds."""
    return int(np.clip(_CHUNK_VALUES // np.prod(spec.shape), 1, 256))


def _decode_chunk(
    read: Callable[[int], Any], spec: DecodeSpec, stop: threading.Event, rows: np.ndarray
) -> Chunk:
    spec = spec.thumbnail() if spec.facts_only else spec
    facts, errors = np.zeros(len(rows), FACTS), dict[int, Exception]()
    images = [np.zeros(spec.shape, np.uint8)] * len(rows)
    for position, row in enumerate(rows.tolist()):
        if stop.is_set():
            break
        try:
            images[position], found = decode(raw := read(row), spec)
            facts[position] = (_digest(raw), *_decoder_fields(found), 0)
        except (TooLargeError, BandError, MissingExtraError) as error:
            errors[row] = error
        except Exception as error:  # a damaged file can raise any exception
            errors[row] = ValueError(getattr(error, "strerror", None) or first_line(error))
    return Chunk(rows, np.stack(images, dtype=DEPTHS[facts["depth"].max(initial=0)]), facts, errors)


def _digest(raw: Any) -> int:
    if isinstance(raw, str | os.PathLike):
        with open_regular(raw) as file:
            digest = hashlib.file_digest(file, lambda: hashlib.blake2b(digest_size=8))
        return int.from_bytes(digest.digest(), "little")  # equal to hash64 of its bytes
    if isinstance(raw, tuple):
        raw = b"".join(raw)
    if isinstance(raw, torch.Tensor):
        raw = raw.float().numpy(force=True)
    if isinstance(raw, Image.Image | np.ndarray):
        raw = raw.tobytes()
    return hash64(raw)


def _with_signatures(spec: DecodeSpec, chunk: Chunk) -> Chunk:
    if spec.digest_pixels and (spec.has_signatures or spec.facts_only):
        coverage = chunk.facts["coverage"]  # 0 if decoding failed
        chunk.facts["signature"] = signatures_of(chunk.values, coverage + (coverage == 0))
    return chunk._replace(values=chunk.values[:, :1, :1].copy()) if spec.facts_only else chunk


def decode_chunks(
    reader: Reader, spec: DecodeSpec, chunks: Batches, workers: int = 0
) -> Generator[Chunk, None, None]:
    """Decodes each array of rows in `chunks`, in order, in that many threads or in the caller's."""
    read = partial(_read_in_thread if workers else read_undecoded, reader)
    work = partial(_decode_chunk, read, spec, stop := threading.Event())
    if not workers:
        yield from (_with_signatures(spec, work(rows)) for rows in chunks)
        return
    with ThreadPoolExecutor(workers) as pool, ExitStack() as stack:
        stack.callback(stop.set)
        coming = (pool.submit(work, rows) for rows in chunks)  # they may be endless
        pending = deque(islice(coming, _CHUNKS_AHEAD * workers))
        while pending:
            pending.extend(islice(coming, 1))
            # The signatures are computed here, as torch would start more threads in each thread.
            yield _with_signatures(spec, pending.popleft().result())


def _read_in_thread(reader: Reader, row: int) -> Any:
    """Reads a row. A user's Dataset may not be thread-safe, so threads take turns at those."""
    is_stored = isinstance(reader, SourceReader) and reader.locate(row).members
    with nullcontext() if is_stored else _DATASET_LOCK:
        return read_undecoded(reader, row)


def decode_rows(
    reader: Reader, spec: DecodeSpec, rows: np.ndarray, most_workers: int = 0
) -> Generator[Chunk, None, None]:
    """Decodes rows in order, in chunks that are small enough to keep every worker busy.

    The GIL holds threads back on small images, so processes are used where they can be forked. A
    spawned process would first spend seconds importing torch.
    """
    workers, step = workers_for(len(rows), most_workers), chunk_rows(spec)
    if workers:
        step = min(step, max(1, len(rows) // (4 * workers)))
    chunks = [rows[start : start + step] for start in range(0, len(rows), step)]
    if not workers or multiprocessing.get_start_method() != "fork":
        yield from decode_chunks(reader, spec, chunks, workers)
        return

    def decoded(some: Any) -> Chunk:
        return next(decode_chunks(reader, spec, [some]))

    batches: Any = chunks  # a list serves as a Dataset
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        results = iter(
            DataLoader(
                batches,
                batch_size=None,
                collate_fn=decoded,
                num_workers=workers,
                worker_init_fn=prepare_worker,
                generator=torch.Generator(),  # leaves the global random state alone
            )
        )
    try:
        yield from results  # arrays come through a pipe, and need no shared memory
    finally:
        del results  # stops the workers now, even if a traceback keeps this frame
