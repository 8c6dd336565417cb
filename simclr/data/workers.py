"""Decodes images in chunks, either in DataLoader workers or in the calling process."""

import hashlib
import os
import shutil
import warnings
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from simclr.data.signatures import FREQUENCIES, signatures_of
from simclr.images.decoding import decode
from simclr.images.formats import file_content
from simclr.images.raw_image import BandError, TooLargeError
from simclr.images.spec import DEPTHS, DecodeSpec
from simclr.io.errors import MissingExtraError, UserError, first_line
from simclr.io.files import open_regular
from simclr.io.processes import main_hidden, prepare_worker
from simclr.manifest import Reader, file_of, hash64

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
_CHUNKS_AHEAD = 4  # prefetched by each worker
_CHUNK_BYTES = 4 * 2**20
_SHARED_MEMORY = "/dev/shm"
_TOO_LITTLE_MEMORY = (
    f"there is too little shared memory in {_SHARED_MEMORY} for the workers. Give the container "
    "more (docker run --shm-size=2g), or lower dataset.num_workers; 0 needs none."
)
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
    return path if path and os.path.getsize(path) > _LARGE_FILE else file_content(reader[row])


def workers_for(count: int, most: int) -> int:
    """How many workers, up to `most`, to start for `count` images."""
    return most if count > _FEW_IMAGES else 0


def chunk_rows(spec: DecodeSpec) -> int:
    """How many images a chunk holds."""
    return int(np.clip(_CHUNK_BYTES // np.prod(spec.shape), 1, 256))


@dataclass
class _Chunks(Dataset[Chunk]):
    reader: Reader
    spec: DecodeSpec
    shared: bool

    def __reduce__(self) -> tuple[Any, ...]:
        """Uses cloudpickle, because a spawned worker cannot import the caller's script."""
        try:
            return _unpickled, (cloudpickle.dumps((self.reader, self.spec, self.shared)),)
        except Exception as error:  # pickling can raise any exception
            raise UserError(
                f"the data cannot be sent to the processes that decode it: {first_line(error)}. "
                "Set dataset.num_workers=0."
            ) from error

    def __getitem__(self, rows: np.ndarray) -> Chunk:
        facts, errors = np.zeros(len(rows), FACTS), dict[int, Exception]()
        spec = self.spec.thumbnail() if self.spec.facts_only else self.spec
        images = [np.zeros(spec.shape, np.uint8)] * len(rows)
        for position, row in enumerate(rows.tolist()):
            try:
                raw = read_undecoded(self.reader, row)
                images[position], found = decode(raw, spec)
                facts[position] = (_digest(raw), *_decoder_fields(found), 0)
            except (TooLargeError, BandError, MissingExtraError) as error:
                errors[row] = error
            except Exception as error:  # a damaged file can raise any exception
                errors[row] = ValueError(getattr(error, "strerror", None) or first_line(error))
        values = np.stack(images, dtype=DEPTHS[facts["depth"].max(initial=0)])
        if spec.has_signatures and spec.digest_pixels:
            coverage = np.where(facts["coverage"] > 0, facts["coverage"], 1)  # 0 if it failed
            facts["signature"] = signatures_of(values, coverage)
        if self.spec.facts_only:
            values = values[:, :1, :1].copy()
        # A tensor reaches the training process through shared memory, without a copy.
        return Chunk(rows, torch.from_numpy(values) if self.shared else values, facts, errors)


def _unpickled(content: bytes) -> _Chunks:
    return _Chunks(*cloudpickle.loads(content))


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


def decode_chunks(
    reader: Reader, spec: DecodeSpec, chunks: Batches, workers: int = 0, shared: bool = False
) -> Generator[Chunk, None, None]:
    """Decodes each array of rows in `chunks`, in order.

    With `workers=0` it is thread-safe. `shared` sends the workers' pixels through shared memory.
    """
    if not workers:
        yield from map(_Chunks(reader, spec, False).__getitem__, chunks)
        return
    if shared and workers > limit_workers(workers):
        raise UserError(_TOO_LITTLE_MEMORY)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            _Chunks(reader, spec, shared),
            batch_size=None,
            sampler=chunks,
            collate_fn=Chunk._make,  # the default would turn every array into a tensor
            num_workers=workers,
            prefetch_factor=_CHUNKS_AHEAD,
            worker_init_fn=prepare_worker,
            generator=torch.Generator(),  # leaves the global random state alone
        )
        with main_hidden():
            results = iter(loader)
    try:
        for chunk in results:
            yield chunk._replace(values=np.asarray(chunk.values))
    except RuntimeError as error:
        if "shared memory" not in str(error):
            raise
        raise UserError(_TOO_LITTLE_MEMORY) from error
    finally:
        del results  # stops the workers now, even if a traceback keeps this frame


def decode_rows(
    reader: Reader, spec: DecodeSpec, rows: np.ndarray, most_workers: int = 0
) -> Generator[Chunk, None, None]:
    """Decodes rows in order, in chunks that are small enough to keep every worker busy."""
    workers, step = workers_for(len(rows), most_workers), chunk_rows(spec)
    if workers:
        step = min(step, max(1, len(rows) // (4 * workers)))
    chunks = (rows[start : start + step] for start in range(0, len(rows), step))
    return decode_chunks(reader, spec, chunks, workers)


def limit_workers(wanted: int) -> int:
    """Limits a number of workers to what fits in shared memory, which is 64 MB in Docker."""
    if not os.path.isdir(_SHARED_MEMORY):
        return wanted
    each = (_CHUNKS_AHEAD + 1) * _CHUNK_BYTES
    return min(wanted, shutil.disk_usage(_SHARED_MEMORY).free // each)
