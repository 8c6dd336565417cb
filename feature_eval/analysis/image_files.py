"""Finds a path for each image, and copies images out of archives and arrays to give them one."""

import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from simclr.data import ImageSet
from simclr.images import open_image
from simclr.io.console import notice
from simclr.io.files import atomic
from simclr.manifest import file_of

# What a path in a CSV list cannot contain: invalid UTF-8, a backslash or a line break.
_UNLISTABLE = re.compile(r"[\ud800-\udfff\\\r\n]")
_SUFFIXES = {b"\xff\xd8": ".jpg", b"\x89P": ".png", b"RI": ".webp", b"GI": ".gif", b"BM": ".bmp"}


def as_files(images: ImageSet, rows: Sequence[int], folder: Path) -> list[str]:
    """Returns an absolute path for each row. Images without one are copied into `folder`."""
    reader, files = images.manifest.reader, {}
    for row in sorted(rows):  # some archives are slow to read out of order
        file = file_of(reader, row)
        if file is None or _UNLISTABLE.search(Path(file).as_posix()):
            content = _encode(reader[row], images)
            stem = re.sub(r"\W+", "_", os.path.splitext(images.manifest.names[row])[0])[-50:]
            copy = folder / f"{row}_{stem}{_SUFFIXES.get(content[:2], '.tif')}"
            with atomic(copy) as draft:
                draft.write_bytes(content)
            file = str(copy)
        files[row] = os.path.abspath(file)
    if folder.exists():
        notice(f"some images have no path that a list can hold, so they were copied to {folder}")
    return [files[row] for row in rows]


def _encode(raw: Any, images: ImageSet) -> bytes:
    """Encodes an image losslessly, so that the copy is recognised as the same image."""
    if isinstance(raw, bytes):
        return raw
    import tifffile

    with open_image(raw, images.preprocessing.band_axis, None) as opened:
        (block,), file = opened.blocks, io.BytesIO()
    if isinstance(block, np.ndarray) and block.shape[2] == 1:
        block = block[:, :, 0]
    if isinstance(block, Image.Image):
        block.save(file, "png")
    elif block.dtype == np.uint8 and block.shape[2:] in ((), (3,)):
        Image.fromarray(block).save(file, "png")
    else:
        layout = "contig" if block.ndim == 3 else None
        tifffile.imwrite(file, block, photometric="minisblack", planarconfig=layout)
    return file.getvalue()
