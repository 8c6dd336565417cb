"""A scene's map as a GeoTIFF that lies exactly on the scene."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.windows import Window

from simclr._files import atomic
from simclr._slides.cells import NO_TILE, Cells
from simclr._slides.geography import georeference, using_gdal

_BLOCK = 256


def write_raster(
    path: Path,
    place: dict[str, Any],
    cells: Cells,
    scores: np.ndarray,
    classes: Sequence[str],
    is_multilabel: bool,
) -> None:
    bands = {"value": scores[:, 0]}
    if is_multilabel:
        bands = dict(zip(classes, scores.T, strict=True))
    elif classes:
        bands = {"class": scores.argmax(axis=1), "confidence": scores.max(axis=1)}
    values = np.array(list(bands.values()), np.float32)
    width, height = int(cells.xs[-1]) // cells.pixel, int(cells.ys[-1]) // cells.pixel
    # It compresses to little, and GDAL does not report a write that fails as it closes a file.
    with using_gdal(), rasterio.MemoryFile() as memory, atomic(path) as draft:
        with memory.open(
            driver="GTiff",
            count=len(bands),
            width=width,
            height=height,
            dtype="float32",
            nodata=np.nan,
            compress="deflate",
            tiled=True,
            **georeference(place, rasterio.Affine.scale(cells.pixel)),
        ) as raster:
            raster.descriptions = tuple(bands)
            raster.update_tags(1, **{f"class_{at}": name for at, name in enumerate(classes)})
            for top in range(0, height, _BLOCK):
                tiles = cells.tiles_in((width, height), slice(top, top + _BLOCK))
                strip = np.where(tiles == NO_TILE, np.float32(np.nan), values[:, tiles])
                raster.write(strip, window=Window(0, top, width, len(tiles)))
        draft.write_bytes(memory.getbuffer())
