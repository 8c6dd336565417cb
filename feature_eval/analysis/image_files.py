"""Gives images paths that a list can hold. One within an archive or an array becomes a file."""

import io
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from simclr.data.image_set import ImageSet
from simclr.images.decoding import open_image
from simclr.ingest.unlabeled import file_of
from simclr.io.console import notice
from simclr.io.files import atomic

# A list is UTF-8, in which a backslash separates folders and a line is a row.
_UNLISTABLE = re.compile(r"[\ud800-\udfff\\\r\n]")
_SUFFIXES = {b"\xff\xd8": ".jpg", b"\x89P": ".png", b"RI": ".webp", b"GI": ".gif", b"BM": ".bmp"}


def copies_folder(out: Path) -> Path:
    return out.with_name(f"{out.stem}_images")


def as_files(images: ImageSet, rows: np.ndarray, folder: Path) -> list[str]:
    """An absolute path for each row, so that the list can be saved anywhere."""
    reader, files = images.manifest.reader, {}
    for row in sorted(rows.tolist()):  # some archives are slow to read out of order
        file = file_of(reader, row)
        if file is None or _UNLISTABLE.search(Path(file).as_posix()):
            content = _encoded(reader[row], images)
            stem = re.sub(r"\W+", "_", os.path.splitext(images.manifest.names[row])[0])[-50:]
            copy = folder / f"{row}_{stem}{_SUFFIXES.get(content[:2], '.tif')}"
            with atomic(copy) as draft:
                draft.write_bytes(content)
            file = str(copy)
        files[row] = os.path.abspath(file)
    if folder.exists():
        notice(f"a list cannot name these images where they are, so it names copies in {folder}")
    return [files[row] for row in rows.tolist()]


def _encoded(raw: Any, images: ImageSet) -> bytes:
    """A file's content, without loss, so that the copy is known for the same image."""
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
