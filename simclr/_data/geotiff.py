"""What the tags of a map add to a TIFF: a no-data value, and bands that only look like alpha."""

from collections.abc import Callable
from typing import Any

import numpy as np

from simclr._data.opened import Opened, plane

_GDAL_NODATA = 42113
# Pixel scale, tie points, transformation, geo keys, GDAL's metadata, RPC coefficients.
_MAP_TAGS = (33550, 33922, 34264, 34735, 42112, 50844, _GDAL_NODATA)
_MASK_SHARE = 0.9  # the rest allows for a mask's soft edge


def with_map_tags(opened: Opened, tag: Callable[[int], Any]) -> Opened:
    """`tag` gives the value of a TIFF tag, or None."""
    opened = opened._replace(is_tiff=True)
    if text := str(tag(_GDAL_NODATA) or "").strip("\0 "):
        opened = opened._replace(nodata=float(text.replace(",", ".")))
    # GDAL calls any fourth 8-bit band alpha, unless it is told otherwise.
    if opened.has_alpha and any(tag(code) is not None for code in _MAP_TAGS):
        (block,) = opened.blocks
        if not is_mask(plane(block, opened.bands)):
            return opened._replace(bands=opened.bands + 1, has_alpha=False)
    return opened


def is_mask(alpha: np.ndarray) -> bool:
    """Whether nearly all of it is fully clear or fully opaque."""
    extreme = np.count_nonzero(alpha == 0) + np.count_nonzero(alpha == opaque(alpha.dtype))
    return bool(extreme >= _MASK_SHARE * alpha.size)


def opaque(dtype: np.dtype) -> int:
    return int(np.iinfo(dtype).max) if dtype.kind == "u" and dtype.itemsize <= 2 else 1
