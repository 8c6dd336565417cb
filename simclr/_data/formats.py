"""Opens an image of any supported format at its own depth, upright, with all its bands."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image

from simclr._data.opened import BandAxis, Opened, bands_last, check_size, from_array, upright
from simclr._data.pillow import from_pillow, open_with_pillow
from simclr._data.sources.appending import file_of
from simclr._data.sources.catalog import Reader
from simclr._files import open_regular

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_LARGE_FILE = 2**25


def raw_image(reader: Reader, row: int) -> Any:
    """What the reader gives, but the path of a large file, which need not be in memory whole."""
    path = file_of(reader, row)
    return path if path and os.path.getsize(path) > _LARGE_FILE else reader[row]


@contextmanager
def open_image(raw: Any, band_axis: BandAxis, at_least: int | None) -> Iterator[Opened]:
    """JPEGs may come back reduced, to no less than `at_least` pixels a side. None forbids that."""
    if isinstance(raw, Image.Image):
        yield from_pillow(raw, raw.size)
        return
    if not isinstance(raw, bytes | str | os.PathLike):
        if isinstance(raw, torch.Tensor):
            raw = (raw.float() if raw.is_floating_point() else raw).numpy(force=True)
        yield from_array(bands_last(np.asarray(raw), band_axis))
        return
    with io.BytesIO(raw) if isinstance(raw, bytes) else open_regular(raw) as file:
        head = file.read(25)
        file.seek(0)
        if not head:
            raise ValueError("the file is empty")
        if head[:4] in _TIFF_MAGIC:
            from simclr._data.tiff import open_tiff  # tifffile is slow to import

            with open_tiff(file, band_axis) as opened:
                yield opened
        elif head[:4] == b"\x89PNG" and head[24:] == b"\x10":
            yield _open_deep_png(file.read())
        else:
            yield open_with_pillow(file, at_least)


def _open_deep_png(raw: bytes) -> Opened:
    """Pillow would keep only the upper byte of 16-bit colour."""
    import imagecodecs

    check_size(int.from_bytes(raw[20:24], "big"), int.from_bytes(raw[16:20], "big"))
    array = np.atleast_3d(imagecodecs.png_decode(raw))
    if b"eXIf" in raw:
        exif = Image.open(io.BytesIO(raw)).getexif()
        array = upright(array, exif.get(ExifTags.Base.Orientation, 1))
    return from_array(array, has_alpha=array.shape[2] in (2, 4))
