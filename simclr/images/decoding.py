"""Opens, decodes and resizes an image. The cache, streaming and `Encoder.embed` all use it."""

import hashlib
import io
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import islice
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from simclr.images import formats, raw_image
from simclr.images.dicom import open_dicom
from simclr.images.pillow import (
    from_pillow,
    open_with_pillow,
    read_header,
    unread_jpeg,
    values_in_srgb,
)
from simclr.images.raw_image import Block, RawImage, from_array, plane, planes
from simclr.images.spec import DEPTHS, LUMA, BandAxis, DecodeSpec
from simclr.images.values import LARGEST, ValueSummary, find_holes, has_zero_border
from simclr.io.files import open_regular

_STRIP_VALUES = 2**20  # alpha is composited in strips of this many values, to save memory
# If the resized image would be over this many times the crop's area, only the crop is resized.
_MAX_AREA_RATIO = 64
_MIN_DATA_WEIGHT = 1e-3  # an output pixel with less weight on valid input pixels is no-data


@contextmanager
def open_image(
    raw: Any, band_axis: BandAxis, at_least: int | None, use_metadata: bool = True
) -> Iterator[RawImage]:
    """Opens a path, an open file, bytes, a tuple of band files, a PIL image, an array or a tensor.

    A JPEG may be opened at a reduced size of `at_least` pixels a side or more, unless that is None.
    """
    raw = unread_jpeg(raw) or formats.file_content(raw)
    if isinstance(raw, tuple) and isinstance(raw[0], bytes):
        yield _open_band_files(raw, use_metadata)
    elif isinstance(raw, Image.Image):
        yield from_pillow(raw, raw.size, use_metadata)
    elif not isinstance(raw, bytes | str | os.PathLike):
        if hasattr(raw, "is_floating_point"):  # a torch tensor; NumPy has no bfloat16
            raw = (raw.float() if raw.is_floating_point() else raw).numpy(force=True)
        yield from_array(raw_image.channels_last(np.asarray(raw), band_axis))
    else:
        with io.BytesIO(raw) if isinstance(raw, bytes) else open_regular(raw) as file:
            head = file.read(formats.HEAD_BYTES)
            file.seek(0)
            if not head:
                raise ValueError("the file is empty")
            if formats.DICOM.match(head):  # checked first, as a DICOM file may also be a valid TIFF
                yield open_dicom(file)
            elif formats.TIFF.match(head):
                from simclr.images.tiff import open_tiff  # tifffile is slow to import

                with open_tiff(file, band_axis, use_metadata) as opened:
                    yield opened
            elif head[:4] == b"\x89PNG" and head[24:25] == b"\x10":
                yield _open_16_bit_png(file.read())
            else:
                yield open_with_pillow(file, at_least, use_metadata)


def _open_band_files(files: tuple[bytes, ...], use_metadata: bool) -> RawImage:
    """Stacks one file per band into an image, at the resolution of the finest band."""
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
    # Nearest-neighbour upsampling never blends a value with a no-data marker.
    whole = [band[rows * len(band) // height, columns * band.shape[1] // width] for band in bands]
    marker = next((each for each in markers if each is not None), None)
    return from_array(np.dstack(whole))._replace(nodata=marker, scales=scales, white=opened.white)


def _open_16_bit_png(raw: bytes) -> RawImage:
    """Uses imagecodecs, because Pillow keeps only the upper byte of 16-bit colour."""
    import imagecodecs

    header = read_header(io.BytesIO(raw))
    array = np.atleast_3d(imagecodecs.png_decode(raw))
    if b"eXIf" in raw:
        array = raw_image.upright(array, header.getexif().get(ExifTags.Base.Orientation, 1))
    # PNG requires values scaled to 16 bits, but some cameras only record the significant bits.
    at = raw.find(b"sBIT", 0, raw.find(b"IDAT"))
    white = 2 ** raw[at + 4] - 1 if at > 0 and 8 <= raw[at + 4] < 16 else 0
    opened = from_array(array, has_alpha=array.shape[2] in (2, 4))
    return opened._replace(profile=header.info.get("icc_profile"), white=white)


def decode(raw: Any, spec: DecodeSpec) -> tuple[np.ndarray, dict[str, Any]]:
    """Decodes anything that `open_image` accepts to the shape that `spec` asks for.

    Returns:
        The pixels [H, W, C] in the image's own depth and units, and facts about the original
        image, under the field names of `simclr.data.workers.FACTS`.
    """
    channels = spec.shape[2]
    # timm and transformers do not use a JPEG's draft mode, and it would blur no-data pixels.
    is_exact = bool(spec.resize and not spec.least_side)
    is_exact |= not isinstance(spec.nodata, str) and 0 <= spec.nodata <= 255
    side = round(max(spec.shape[:2]) / (spec.center_crop or 1))
    at_least = None if is_exact else max(spec.least_side, side)
    with open_image(raw, spec.band_axis, at_least, spec.use_metadata) as whole:
        opened = raw_image.select_channels(whole, spec.bands, channels)
        if not spec.use_metadata:
            opened = opened._replace(profile=None, white=0, scales={})
        resizer = _ChannelResizer(opened, spec)
        parts = [part for block in opened.blocks for part in resizer.resize(block)]
    values = parts[0] if len(parts) == 1 and parts[0].ndim == 3 else np.dstack(parts)
    summary = resizer.summary
    white = opened.white if summary.high <= opened.white else 0  # the file's bit depth may be wrong
    if opened.profile and values.dtype.kind == "u" and not (white or spec.presence):
        values = values_in_srgb(values, opened.profile)
    if values.shape[2] > channels:
        values = _rounded(values @ np.array(LUMA)[:, None], values.dtype)
    elif values.shape[2] < channels:
        values = values.repeat(channels, axis=2)
    depth = DEPTHS.index(values.dtype.type)
    return _pad(values, spec, depth), {
        "size": opened.size,
        "bands": opened.bands,
        "depth": depth,
        "low": summary.low if depth else 0,
        "high": summary.high if depth else 255,
        "pixels": int.from_bytes(resizer.digest.digest()[:8], "little"),
        "has_holes": resizer.has_holes,
        "likely_nodata": summary.likely_nodata,
        "doubtful_alpha": resizer.doubtful_alpha,
        "percentiles": summary.percentiles(),
        "has_zero_border": summary.has_zero_border,
        "white": white if depth == 1 else 0,
        "is_rescaled": bool(opened.scales),
        "microns": opened.microns,
        "coverage": opened.coverage,
    }


class _ChannelResizer:
    """Resizes an image one channel at a time, and collects statistics at its full size."""

    def __init__(self, opened: RawImage, spec: DecodeSpec) -> None:
        self._opened, self._spec = opened, spec
        stated = (opened.nodata, spec.nodata)
        self._markers = [float(x) for x in stated if x is not None and x not in ("auto", "none")]
        self.digest = hashlib.sha1(repr(opened.size).encode(), usedforsecurity=False)
        self.summary, self._channel = ValueSummary(), -1
        self.has_holes = self.doubtful_alpha = False

    def resize(self, block: Block) -> Iterator[np.ndarray]:
        opened, holes, alpha = self._opened, None, None
        is_8_bit = isinstance(block, Image.Image) or block.dtype == np.uint8
        if is_8_bit:
            # An 8-bit marker such as 0 is also a valid value, so all channels must hold it.
            holes = self._holes(islice(planes(block), opened.bands)) if self._markers else None
            if holes is None and not (opened.has_alpha or opened.scales or self._spec.presence):
                yield from self._resize_8_bit(block)
                return
        if opened.has_alpha:
            alpha = _as_supported_type(plane(block, opened.bands), None)
            self.doubtful_alpha = opened.is_tiff and not raw_image.is_mask(alpha)
        for channel, original in enumerate(planes(block)):
            is_alpha = alpha is not None and channel == opened.bands
            if self._markers and not (is_8_bit or is_alpha):
                holes = self._holes([original])
            values = _as_supported_type(original, holes)
            if self._spec.digest_pixels:
                self.digest.update(values.data)
            if is_alpha:
                return
            self._channel += 1
            if alpha is None:
                yield self._resize_channel(values, holes)
                continue
            background = self._spec.background
            for behind in background if opened.bands == 1 else [background[channel % 3]]:
                yield self._resize_channel(_composite(values, alpha, behind), holes)

    def _resize_8_bit(self, block: Block) -> Iterator[np.ndarray]:
        """The fast path for ordinary images: Pillow resizes all the channels together."""
        if isinstance(block, Image.Image) and block.size[::-1] == self._spec.shape[:2]:
            block = block if self._spec.resize else np.atleast_3d(np.asarray(block))  # copied once
        for values in planes(block) if self._spec.digest_pixels else ():
            self.digest.update(values.data)
        if isinstance(block, np.ndarray) and _keeps_size(block, self._spec):
            yield block
        elif isinstance(block, np.ndarray) and block.shape[2] == 3:
            yield np.asarray(_resize(Image.fromarray(block), self._spec))
        elif isinstance(block, Image.Image) and block.mode in ("L", "RGB"):
            yield np.asarray(_resize(block, self._spec))
        else:
            yield from (_resize_plane(values, self._spec) for values in planes(block))

    def _resize_channel(self, values: np.ndarray, holes: np.ndarray | None) -> np.ndarray:
        scale, offset = self._opened.scales.get(self._channel, (1.0, 0.0))
        if values.dtype != np.uint8 or self._opened.scales:
            may_guess = not self._markers and self._spec.nodata == "auto"
            border = values == 0 if may_guess and has_zero_border(values) else None
            self.summary.has_zero_border |= border is not None
            self.summary.add(values, holes if border is None else border, scale, offset)
            if self._spec.presence and border is not None:
                holes = border
        if self._opened.scales:
            with np.errstate(over="ignore"):  # only no-data markers overflow
                values = values.astype(np.float32) * np.float32(scale) + np.float32(offset)
        if holes is None:
            result = _resize_plane(values, self._spec)
            return np.ones_like(result) if self._spec.presence else result
        self.has_holes = True
        return _resize_masked(values, holes, self._spec)

    def _holes(self, channels: Iterable[np.ndarray]) -> np.ndarray | None:
        """The mask of pixels that are no-data in all these channels, or None if there are none."""
        found = reduce(np.logical_and, (find_holes(each, self._markers) for each in channels))
        return found if found.any() else None


def _as_supported_type(original: np.ndarray, holes: np.ndarray | None) -> np.ndarray:
    """Converts a channel to one of `DEPTHS`, and rejects NaN or infinity outside the holes."""
    if original.dtype.kind == "b":
        return original * np.uint8(255)
    if original.dtype.kind == "u" and original.dtype.itemsize <= 2:
        return original.astype(original.dtype.type, copy=False)  # in the native byte order
    with np.errstate(over="ignore"):
        values = original.astype(np.float32, copy=False)
    is_valid = np.isfinite(values) if holes is None else np.isfinite(values) | holes
    if not is_valid.all():
        value = float(original.flat[is_valid.argmin()])
        raise ValueError(
            f"it holds {'NaN' if np.isnan(value) else format(value, 'g')}; if that means no data, "
            f"set dataset.nodata={np.clip(value, -LARGEST, LARGEST):g}"
        )
    return values


def _composite(values: np.ndarray, alpha: np.ndarray, background: int) -> np.ndarray:
    """Blends a channel over a background level (0 to 255) by its alpha."""
    full, result = raw_image.opaque(values.dtype), np.empty_like(values)
    behind = np.float32(background) * np.float32(full / 255)
    step = max(1, _STRIP_VALUES // values.shape[1])
    for start in range(0, len(values), step):
        rows = slice(start, start + step)
        opacity = alpha[rows] / np.float32(full)
        result[rows] = _rounded(values[rows] * opacity + behind * (1 - opacity), values.dtype)
    return result


def _resize(image: Image.Image, spec: DecodeSpec, smooth: bool = False) -> Image.Image:
    """Resizes to `spec.shape`, or to less if the library pads. `smooth` forces bilinear."""
    height, width, _ = spec.shape
    shorter, longer = sorted((image.height * width, image.width * height))
    if spec.squash_above and longer > spec.squash_above * shorter:
        name = spec.resize.interpolation if spec.resize and not smooth else "bilinear"
        return image.resize((width, height), Image.Resampling[name.upper()])
    if spec.resize:
        return _resize_like_library(image, spec, smooth)
    box = None
    if spec.center_crop:
        scale = min(image.height / height, image.width / width) * spec.center_crop
        left = max(0.0, (image.width - width * scale) / 2)
        top = max(0.0, (image.height - height * scale) / 2)
        box = (left, top, image.width - left, image.height - top)
    return image.resize((width, height), Image.Resampling.BILINEAR, box)


def _keeps_size(array: np.ndarray, spec: DecodeSpec) -> bool:
    return array.shape[:2] == spec.shape[:2] and spec.center_crop in (None, 1)


def _resize_plane(plane: np.ndarray, spec: DecodeSpec, smooth: bool = False) -> np.ndarray:
    if _keeps_size(plane, spec):
        return plane
    image = Image.fromarray(plane if plane.dtype == np.uint8 else np.asarray(plane, np.float32))
    return _rounded(np.asarray(_resize(image, spec, smooth)), plane.dtype)


def _resize_masked(plane: np.ndarray, holes: np.ndarray, spec: DecodeSpec) -> np.ndarray:
    """Resizes a channel from its valid pixels only, and fills the holes with their mean."""
    blank = spec.blank[DEPTHS.index(plane.dtype.type)]
    fill = blank if holes.all() else float(plane[~holes].mean(dtype=np.float64))
    weights = _resize_plane((~holes).astype(np.float32), spec, smooth=True)
    is_data = weights > _MIN_DATA_WEIGHT
    if spec.presence:
        return is_data.astype(plane.dtype)
    sums = _resize_plane(np.where(holes, np.float32(0), plane), spec, smooth=True)
    return _rounded(np.divide(sums, weights, np.full_like(sums, fill), where=is_data), plane.dtype)


def _pad(values: np.ndarray, spec: DecodeSpec, depth: int) -> np.ndarray:
    """Centres the values in an array of `spec.shape`, filled with the library's padding colour."""
    (height, width, _), (own_height, own_width, _) = spec.shape, values.shape
    if (own_height, own_width) == (height, width):
        return values
    assert spec.resize
    colour = _rounded(np.array(spec.resize.padding[depth]), values.dtype)
    canvas = np.full(spec.shape, colour)
    top, left = (height - own_height) // 2, (width - own_width) // 2
    canvas[top : top + own_height, left : left + own_width] = values
    return canvas


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Converts to `dtype`, rounding and clipping if it is an integer type."""
    if dtype.kind != "f" and values.dtype != dtype:
        values = values.round().clip(0, np.iinfo(dtype).max)  # bicubic weights overshoot
    return values.astype(dtype, copy=False)


def _resize_like_library(image: Image.Image, spec: DecodeSpec, smooth: bool) -> Image.Image:
    """Resizes and crops as timm or transformers would."""
    assert spec.resize and spec.center_crop
    filter_ = Image.Resampling["BILINEAR" if smooth else spec.resize.interpolation.upper()]
    # transformers states both sizes, so dividing by their ratio must give the larger one back.
    slack, mode = 0 if spec.resize.library == "timm" else 1e-6, spec.resize.crop_mode
    height, width = (max(1, math.floor(side / spec.center_crop + slack)) for side in spec.shape[:2])
    if mode == "center" and height == width:
        short = min(image.size)
        height, width = int(height * image.height / short), int(width * image.width / short)
    elif mode != "squash":
        ratio = (max if mode == "border" else min)(image.height / height, image.width / width)
        height, width = max(1, round(image.height / ratio)), max(1, round(image.width / ratio))
    kept_height, kept_width = min(height, spec.shape[0]), min(width, spec.shape[1])
    to_whole = round if spec.resize.library == "timm" else math.floor
    top, left = to_whole((height - kept_height) / 2), to_whole((width - kept_width) / 2)
    box = (left, top, left + kept_width, top + kept_height)
    if height * width <= _MAX_AREA_RATIO * kept_height * kept_width:
        return image.resize((width, height), filter_).crop(box)
    x, y = image.width / width, image.height / height
    right, bottom = min(image.width, box[2] * x), min(image.height, box[3] * y)
    return image.resize((kept_width, kept_height), filter_, (left * x, top * y, right, bottom))
