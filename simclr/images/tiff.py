"""Reads TIFF files. The pages of a stack become channels, and are read one at a time."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, Any

import numpy as np
import tifffile

from simclr.images import raw_image
from simclr.images.pillow import open_with_pillow
from simclr.images.raw_image import RawImage, TooLargeError, from_array, upright, with_geotiff_tags
from simclr.images.spec import BandAxis

_MAX_VALUES = 16 * raw_image.MAX_PIXELS
_MAX_BYTES_AT_ONCE = 4 * 10**9
_MAX_ROW_CHANNELS = 16  # a page this narrow may be a row [W, C] of an array
_KINDS = tifffile.PHOTOMETRIC


@contextmanager
def open_tiff(file: IO[bytes], band_axis: BandAxis, use_metadata: bool) -> Iterator[RawImage]:
    with tifffile.TiffFile(file) as tiff:
        if not tiff.pages:
            raise ValueError("the TIFF file is cut short")
        stacks = _full_size_series(tiff)
        first = stacks[0].keyframe
        raw_image.check_size(first.imagelength, first.imagewidth)
        # An OME series may also name pages of other files.
        pages = [page for stack in stacks for page in stack if page and page.parent is tiff]
        for page in pages:
            if max(np.add(page.dataoffsets, page.databytecounts)) > tiff.filehandle.size:
                raise ValueError("the TIFF file is cut short")
        if len(stacks) == 1 and _is_one_array(stacks[0], band_axis):
            opened = _read_whole(stacks[0], band_axis)
        else:
            opened = _read_pages(file, pages, use_metadata)
        if use_metadata and opened.has_alpha:  # tifffile writes any fourth channel as alpha
            (block,) = opened.blocks
            if raw_image.is_data(raw_image.plane(block, opened.bands)):
                opened = opened.with_alpha_as_data()
        profile = first.tags.valueof("InterColorProfile")
        yield opened._replace(profile=profile, white=_stated_white(first))


def _stated_white(page: Any) -> int:
    """The maximum value of a 16-bit page that states fewer significant bits, or else 0."""
    if page.dtype != np.uint16:
        return 0
    stated = re.search(r'SignificantBits="(\d+)"', page.description)  # in OME-TIFF
    highest = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    # Some programs store the image's actual maximum in this tag, so only 2^n - 1 counts.
    tagged = highest.bit_length() if highest & (highest + 1) == 0 else 0
    bits = (page.bitspersample, int(stated[1]) if stated else 0, tagged)
    return min((2**count - 1 for count in bits if 8 <= count < 16), default=0)


def _full_size_series(tiff: Any) -> list[Any]:
    """The series at full size, without masks, thumbnails and a pyramid's lower levels."""
    found = [s for s in tiff.series if not (s.keyframe.is_reduced or s.keyframe.is_mask)]
    found = found or tiff.series[:1]
    sizes = [(s.keyframe.imagelength, s.keyframe.imagewidth) for s in found]
    full = max(sizes, key=math.prod)
    for size in sizes:
        if size != full and math.prod(size) > math.prod(full) / 3:
            raise ValueError(
                f"its pages are bands, but some are {size[1]} x {size[0]} pixels and some "
                f"{full[1]} x {full[0]}; save each as a file of its own"
            )
    found = [series for series, size in zip(found, sizes, strict=True) if size == full]
    if len(types := {str(series.dtype) for series in found}) > 1:
        raise ValueError(f"its pages are bands, but mix {' and '.join(sorted(types))}")
    return found


def _is_one_array(series: Any, band_axis: BandAxis) -> bool:
    """Whether a series must be read whole: its pages share one header, or are rows of an array."""
    is_row = series.keyframe.imagewidth <= _MAX_ROW_CHANNELS < series.keyframe.imagelength
    if series.axes.startswith("QQY") and is_row:
        raise ValueError(f"its shape is {series.shape}, which is not one image")
    if series.is_truncated:
        return True
    if series.ndim != 3 or series.keyframe.samplesperpixel > 1:
        return False
    return not raw_image.is_channels_first(series.shape, _band_axis_of(series, band_axis))


def _band_axis_of(series: Any, band_axis: BandAxis) -> BandAxis:
    """Finds the channel axis of a series.

    tifffile writes an [H, W, C] array as H pages. Other programs' pages are always channels.
    """
    axis = series.axes[0]  # I is a plain sequence of pages, and Q an unnamed axis
    if axis == "I" and band_axis == "auto":
        return "auto" if series.keyframe.software.startswith("tifffile") else "first"
    return band_axis if axis in "IQY" else "first"


def _read_whole(series: Any, band_axis: BandAxis) -> RawImage:
    page = series.keyframe
    _check_bytes(series.nbytes)
    array = series.asarray()
    if array.ndim == 3 and page.samplesperpixel == 1:
        array = raw_image.channels_last(array, _band_axis_of(series, band_axis))
    else:
        array = _flatten_to_channels(array, series.axes)
    array = upright(_with_black_at_zero(array, page), page.tags.valueof("Orientation", 1))
    return with_geotiff_tags(from_array(array), page.tags.valueof)


def _read_pages(file: IO[bytes], pages: list[Any], use_metadata: bool) -> RawImage:
    key = pages[0].keyframe
    if (count := len(pages) * key.size) > _MAX_VALUES:
        raise TooLargeError(
            f"its {len(pages):,} pages hold {count:,} values, over the limit of {_MAX_VALUES:,}"
        )
    orientation = key.tags.valueof("Orientation", 1)  # later pages may omit this tag
    first = _open_page(file, pages[0], orientation, use_metadata)
    if len(pages) == 1:
        return first
    # A stack may mix grey and colour pages, so their channels are counted one by one.
    first_bands = first.bands + first.has_alpha
    bands = sum(
        first_bands if _needs_pillow(page.keyframe) else page.keyframe.samplesperpixel
        for page in pages
    )
    raw_image.check_array((*first.size, bands), key.dtype)
    later = (_open_page(file, page, orientation, use_metadata).blocks for page in pages[1:])
    blocks = chain(first.blocks, chain.from_iterable(later))
    return first._replace(blocks=blocks, bands=bands, has_alpha=False)


def _open_page(file: IO[bytes], page: Any, orientation: int, use_metadata: bool) -> RawImage:
    key = page.keyframe
    if _needs_pillow(key):
        return open_with_pillow(file, None, use_metadata, page.index)
    _check_bytes(key.nbytes)
    array = _flatten_to_channels(page.asarray(), key.axes)
    has_alpha = key.extrasamples in ((1,), (2,)) and array.shape[2] in (2, 4)
    array = upright(_with_black_at_zero(array, key), orientation)
    return with_geotiff_tags(from_array(array, has_alpha), key.tags.valueof)


def _flatten_to_channels(array: np.ndarray, axes: str) -> np.ndarray:
    array = np.moveaxis(array, [axes.index("Y"), axes.index("X")], [0, 1])
    return array.reshape(*array.shape[:2], -1)


def _needs_pillow(page: Any) -> bool:
    """Whether it is a palette, CMYK, YCbCr or bilevel page, which Pillow converts."""
    is_plain = page.photometric in (_KINDS.MINISBLACK, _KINDS.RGB)
    return page.bitspersample < 8 or (page.bitspersample == 8 and not is_plain)


def _with_black_at_zero(array: np.ndarray, page: Any) -> np.ndarray:
    if page.photometric == _KINDS.MINISWHITE and array.dtype.kind == "u":
        np.subtract(2**page.bitspersample - 1, array, out=array)
    elif page.photometric not in (_KINDS.MINISBLACK, _KINDS.RGB):
        raise ValueError(f"it has {page.bitspersample} bits in an unsupported colour model")
    return array


def _check_bytes(count: int) -> None:
    if count > _MAX_BYTES_AT_ONCE:
        size, limit = f"{count / 1e9:.1f} GB", f"{_MAX_BYTES_AT_ONCE / 1e9:g} GB"
        raise TooLargeError(f"it takes {size} to open, over the limit of {limit}")
