"""Opens and decodes an image of any format, for the cache, streaming and `Encoder.embed`."""

import hashlib
import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from simclr.images import nodata
from simclr.images.color_profiles import values_in_srgb
from simclr.images.dicom import is_dicom, open_dicom
from simclr.images.raw_image import (
    Block,
    RawImage,
    bands_last,
    from_array,
    from_pillow,
    is_mask,
    opaque,
    open_with_pillow,
    plane,
    planes,
    read_header,
    upright,
    with_bands,
)
from simclr.images.resizing import (
    keeps_size,
    padded,
    resized,
    resized_around,
    resized_plane,
    rounded,
)
from simclr.images.spec import DEPTHS, BandAxis, DecodeSpec
from simclr.images.value_summary import ValueSummary
from simclr.io.files import open_regular

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def raw_image(reader: Any, row: int) -> Any:  # SHIM
    from simclr.data.workers import read_undecoded

    return read_undecoded(reader, row)


@contextmanager
def open_image(
    raw: Any, band_axis: BandAxis, at_least: int | None, use_metadata: bool = True
) -> Iterator[RawImage]:
    """Opens a file, its bytes, the bytes of a file for each band, a Pillow image or an array.

    JPEGs may come back reduced, to no less than `at_least` pixels a side. None forbids that.
    """
    if isinstance(raw, tuple) and isinstance(raw[0], bytes):
        yield _open_band_files(raw, use_metadata)
        return
    if isinstance(raw, Image.Image):
        yield from_pillow(raw, raw.size, use_metadata)
        return
    if not isinstance(raw, bytes | str | os.PathLike):
        if hasattr(raw, "is_floating_point"):  # a torch tensor
            raw = (raw.float() if raw.is_floating_point() else raw).numpy(force=True)
        yield from_array(bands_last(np.asarray(raw), band_axis))
        return
    with io.BytesIO(raw) if isinstance(raw, bytes) else open_regular(raw) as file:
        head = file.read(132)
        file.seek(0)
        if not head:
            raise ValueError("the file is empty")
        if is_dicom(head):  # whose first bytes may also make it a TIFF
            yield open_dicom(file)
        elif head[:4] in _TIFF_MAGIC:
            from simclr.images.tiff import open_tiff  # tifffile is slow to import

            with open_tiff(file, band_axis, use_metadata) as opened:
                yield opened
        elif head[:4] == b"\x89PNG" and head[24:25] == b"\x10":
            yield _open_deep_png(file.read())
        else:
            yield open_with_pillow(file, at_least, use_metadata)


def _open_band_files(files: tuple[bytes, ...], use_metadata: bool) -> RawImage:
    """One image from a file for each band. Coarser bands are enlarged to the finest."""
    bands: list[np.ndarray] = []
    scales, markers = {}, []
    for file in files:
        with open_image(file, "auto", None, use_metadata) as opened:
            if opened.bands > 1:
                raise ValueError(f"a file that is named as one of its bands holds {opened.bands}")
            if opened.scales:
                scales[len(bands)] = opened.scales[0]
            bands.append(plane(next(iter(opened.blocks)), 0))
            markers.append(opened.nodata)
    height, width = max((band.shape for band in bands), key=math.prod)
    rows, columns = np.ogrid[:height, :width]
    # Pixels are repeated, so that no value is blended with a hole.
    whole = [band[rows * len(band) // height, columns * band.shape[1] // width] for band in bands]
    marker = next((each for each in markers if each is not None), None)
    return from_array(np.dstack(whole))._replace(nodata=marker, scales=scales, white=opened.white)


def _open_deep_png(raw: bytes) -> RawImage:
    """Opens a 16-bit PNG, of whose colours Pillow would keep only the upper byte."""
    import imagecodecs

    header = read_header(io.BytesIO(raw))
    array = np.atleast_3d(imagecodecs.png_decode(raw))
    if b"eXIf" in raw:
        array = upright(array, header.getexif().get(ExifTags.Base.Orientation, 1))
    # The standard has values stretched to 16 bits, but some cameras only state how many count.
    at = raw.find(b"sBIT", 0, raw.find(b"IDAT"))
    white = 2 ** raw[at + 4] - 1 if at > 0 and 8 <= raw[at + 4] < 16 else 0
    opened = from_array(array, has_alpha=array.shape[2] in (2, 4))
    return opened._replace(profile=header.info.get("icc_profile"), white=white)


_STRIP_VALUES = 2**20


class Decoded(NamedTuple):
    """A decoded image: its values, then the fields of `workers.FACTS` that follow `digest`."""

    values: np.ndarray  # [H, W, C], in the image's own depth and units
    size: tuple[int, int]
    bands: int
    depth: int
    low: float
    high: float
    pixels: int
    has_holes: bool
    likely_nodata: float
    doubtful_alpha: bool
    percentiles: tuple[float, ...]
    has_zero_border: bool
    white: int
    is_rescaled: bool
    microns: float
    coverage: tuple[float, float]


def decode(raw: Any, spec: DecodeSpec) -> Decoded:
    """An image at the size and with the bands that `spec` asks for, and what is known of it."""
    bands = spec.shape[2]
    with open_image(raw, spec.band_axis, _least_side(spec), spec.use_metadata) as whole:
        opened = with_bands(whole, spec.bands, bands)
        if not spec.use_metadata:
            opened = opened._replace(profile=None, white=0, scales={})
        resizer = _BandResizer(opened, spec)
        parts = [part for block in opened.blocks for part in resizer.resized(block)]
    values = parts[0] if len(parts) == 1 and parts[0].ndim == 3 else np.dstack(parts)
    summary = resizer.summary
    white = opened.white if summary.high <= opened.white else 0  # or else the file is mistaken
    if opened.profile and values.dtype.kind == "u" and not (white or spec.presence):
        values = values_in_srgb(values, opened.profile)
    if values.shape[2] > bands:
        values = rounded(values @ np.array([[0.299], [0.587], [0.114]]), values.dtype)
    elif values.shape[2] < bands:
        values = values.repeat(bands, axis=2)
    depth = DEPTHS.index(values.dtype.type)
    return Decoded(
        padded(values, spec, depth),
        opened.size,
        opened.bands,
        depth,
        *((summary.low, summary.high) if depth else (0.0, 255.0)),
        int.from_bytes(resizer.digest.digest()[:8], "little"),
        resizer.has_holes,
        summary.likely_nodata,
        resizer.doubtful_alpha,
        summary.percentiles(),
        summary.has_zero_border,
        white if depth == 1 else 0,
        bool(opened.scales),
        opened.microns,
        opened.coverage,
    )


def _least_side(spec: DecodeSpec) -> int | None:
    """How far a JPEG may be reduced as it opens. No model library does that, and it blurs holes."""
    if spec.resize or (not isinstance(spec.nodata, str) and 0 <= spec.nodata <= 255):
        return None
    return max(spec.least_side, round(max(spec.shape[:2]) / (spec.center_crop or 1)))


class _BandResizer:
    """Resizes an image band by band, and notes what each held at full size."""

    def __init__(self, opened: RawImage, spec: DecodeSpec) -> None:
        self._opened, self._spec = opened, spec
        stated = (opened.nodata, spec.nodata)
        self._markers = [float(x) for x in stated if x is not None and x not in ("auto", "none")]
        self.digest = hashlib.sha1(repr(opened.size).encode(), usedforsecurity=False)
        self.summary, self._band = ValueSummary(), -1
        self.has_holes = self.doubtful_alpha = False

    def resized(self, block: Block) -> Iterator[np.ndarray]:
        is_bytes = isinstance(block, Image.Image) or block.dtype == np.uint8
        # In 8 bits the marker is also a colour's darkest or brightest, so all bands must hold it.
        shared = self._holes_in_all_bands(block) if is_bytes and self._markers else None
        is_plain = not (self._opened.has_alpha or self._opened.scales or self._spec.presence)
        if is_bytes and shared is None and is_plain:
            yield from self._resized_bytes(block)
            return
        alpha = self._alpha_of(block) if self._opened.has_alpha else None
        for band, own in enumerate(planes(block)):
            values = _in_a_depth(own)
            if self._spec.digest_pixels:
                self.digest.update(values.data)
            if alpha is not None and band == self._opened.bands:
                return
            self._band += 1
            holes = shared if is_bytes else self._holes(own)
            if values.dtype.kind == "f":
                _check_finite(own, values, holes)
            if alpha is None:
                yield self._resized_band(values, holes)
                continue
            background = self._spec.background
            for behind in background if self._opened.bands == 1 else [background[band % 3]]:
                yield self._resized_band(_laid_over(values, alpha, behind), holes)

    def _resized_bytes(self, block: Block) -> Iterator[np.ndarray]:
        """Resizes the usual 8-bit picture, which Pillow does faster with its bands together."""
        if isinstance(block, Image.Image) and block.size[::-1] == self._spec.shape[:2]:
            block = block if self._spec.resize else np.atleast_3d(np.asarray(block))  # copied once
        for values in planes(block) if self._spec.digest_pixels else ():
            self.digest.update(values.data)
        if isinstance(block, np.ndarray) and keeps_size(block, self._spec):
            yield block
        elif isinstance(block, np.ndarray) and block.shape[2] == 3:
            yield np.asarray(resized(Image.fromarray(block), self._spec))
        elif isinstance(block, Image.Image) and block.mode in ("L", "RGB"):
            yield np.asarray(resized(block, self._spec))
        else:
            yield from (resized_plane(values, self._spec) for values in planes(block))

    def _resized_band(self, values: np.ndarray, holes: np.ndarray | None) -> np.ndarray:
        scale, offset = self._opened.scales.get(self._band, (1.0, 0.0))
        if values.dtype != np.uint8 or self._opened.scales:
            may_guess = not self._markers and self._spec.nodata == "auto"
            border = values == 0 if may_guess and nodata.has_zero_border(values) else None
            self.summary.has_zero_border |= border is not None
            self.summary.add(values, holes if border is None else border, scale, offset)
            if self._spec.presence and border is not None:
                holes = border
        if self._opened.scales:
            with np.errstate(over="ignore"):  # only holes overflow
                values = values.astype(np.float32) * np.float32(scale) + np.float32(offset)
        if holes is None:
            result = resized_plane(values, self._spec)
            return np.ones_like(result) if self._spec.presence else result
        self.has_holes, data = True, values[~holes]
        blank = self._spec.blank[DEPTHS.index(values.dtype.type)]
        fill = float(data.mean(dtype=np.float64)) if data.size else blank
        del data
        return resized_around(values, holes, fill, self._spec)

    def _holes(self, values: np.ndarray) -> np.ndarray | None:
        found = nodata.holes(values, self._markers) if self._markers else None
        return found if found is not None and found.any() else None

    def _holes_in_all_bands(self, block: Block) -> np.ndarray | None:
        bands = islice(planes(block), self._opened.bands)
        found = reduce(np.logical_and, (nodata.holes(band, self._markers) for band in bands))
        return found if found.any() else None

    def _alpha_of(self, block: Block) -> np.ndarray:
        own = plane(block, self._opened.bands)
        alpha = _in_a_depth(own)
        if alpha.dtype.kind == "f":
            _check_finite(own, alpha, None)
        self.doubtful_alpha = self._opened.is_tiff and not is_mask(alpha)
        return alpha


def _in_a_depth(values: np.ndarray) -> np.ndarray:
    if values.dtype in DEPTHS:
        return values
    if values.dtype.kind == "b":
        return values * np.uint8(255)
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:  # in the other byte order
        return values.astype(np.uint16)
    with np.errstate(over="ignore"):  # what overflows is a hole, or else is refused
        return values.astype(np.float32)


def _check_finite(own: np.ndarray, values: np.ndarray, holes: np.ndarray | None) -> None:
    fine = np.isfinite(values) if holes is None else np.isfinite(values) | holes
    if not fine.all():
        raise nodata.not_finite(float(own.flat[fine.argmin()]))


def _laid_over(values: np.ndarray, alpha: np.ndarray, background: int) -> np.ndarray:
    full, result = opaque(values.dtype), np.empty_like(values)
    behind = np.float32(background) * np.float32(full / 255)
    step = max(1, _STRIP_VALUES // values.shape[1])
    for start in range(0, len(values), step):
        rows = slice(start, start + step)
        opacity = alpha[rows] / np.float32(full)
        result[rows] = rounded(values[rows] * opacity + behind * (1 - opacity), values.dtype)
    return result
