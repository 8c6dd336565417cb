"""Recognises image files by their first bytes, whatever they are called."""

import os
import re
from typing import Any

from simclr.io.files import open_regular

HEAD_BYTES = 512
TIFF = re.compile(rb"II[*+]\0|MM\0[*+]")
HEIF = re.compile(rb"....ftyp(he[iv][cxms]|m[is]f1)", re.DOTALL)
# Without its preamble, a DICOM file starts with a tag of group 2 or 8, and soon names a DICOM UID.
DICOM = re.compile(rb".{128}DICM|[\x02\x08]\0.\0.*1\.2\.840\.10008\.", re.DOTALL)
# The SOP classes of DICOMDIR, waveforms, presentation states, raw data, reports, documents and
# radiotherapy plans.
_NO_PIXELS = re.compile(rb"\.10008\.(1\.3\.10|5\.1\.4\.1\.1\.(9|11|66|88|104|481\.[3-9]))(?!\d)")
_OTHERS = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0{4}|....ftypavi[fs]|\0\0\0\x0cjP  "
    rb"|\xff\x4f\xff\x51|P[56]\s+(#.*\n)?\d+\s+\d+\s",
    re.DOTALL,
)


def head_of(source: str | os.PathLike[str] | bytes) -> bytes:
    """The first bytes of a file, given its path or content. Empty if it cannot be read."""
    if isinstance(source, bytes):
        return source[:HEAD_BYTES]
    try:
        with open_regular(source) as file:
            return file.read(HEAD_BYTES)
    except OSError:
        return b""


def is_image_file(source: str | os.PathLike[str] | bytes) -> bool:
    """Whether a file, given as its path or at least its first `HEAD_BYTES`, holds an image."""
    if DICOM.match(head := head_of(source)):
        return not _NO_PIXELS.search(head)
    return any(pattern.match(head) for pattern in (TIFF, HEIF, _OTHERS))


def file_content(image: Any) -> Any:
    """Returns the whole content of an open binary file, and any other kind of image as it is."""
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if not hasattr(image, "read"):
        return image
    if not (hasattr(image, "seekable") and image.seekable()):
        return image.read()
    position = image.tell()
    image.seek(0)
    content = image.read()
    image.seek(position)
    return content
