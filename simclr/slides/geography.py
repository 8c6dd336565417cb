"""Reads a scene's georeference, and writes GeoTIFF maps that align with the scene."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.control import GroundControlPoint
from rasterio.errors import NotGeoreferencedWarning
from rasterio.windows import Window

from simclr.io.files import atomic
from simclr.slides.grid import NO_TILE, Cells

_CACHE_BYTES = 2**27  # GDAL's default is 5% of the machine's memory


@contextmanager
def using_gdal() -> Iterator[None]:
    """Limits GDAL's cache and silences its georeference warnings. Call it in the main thread."""
    with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES), warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        yield


def place_of(scene: Any) -> dict[str, Any]:
    """A scene's CRS, and its transform or (for radar and raw scenes) ground control points."""
    points, points_crs = scene.gcps if scene.transform.is_identity else ([], None)
    crs = points_crs or scene.crs
    return {
        "crs": crs.to_wkt() if crs else None,
        "transform": list(scene.transform[:6]),
        "points": [[point.row, point.col, point.x, point.y, point.z] for point in points],
    }


def georeference(place: dict[str, Any], to_scene: rasterio.Affine) -> dict[str, Any]:
    """The rasterio options that place a raster, given the map from its pixels to the scene's."""
    if not place["points"]:
        return {"crs": place["crs"], "transform": rasterio.Affine(*place["transform"]) @ to_scene}
    points = [
        GroundControlPoint(*(~to_scene @ (column, row))[::-1], *ground)
        for row, column, *ground in place["points"]
    ]
    return {"crs": place["crs"] or rasterio.CRS(), "gcps": points}


_BLOCK = 256  # rows written at once


def write_raster(
    path: Path,
    place: dict[str, Any],
    cells: Cells,
    scores: np.ndarray,
    classes: Sequence[str],
    is_multilabel: bool,
) -> None:
    """Writes the tiles' scores as a GeoTIFF that aligns exactly with the scene."""
    bands = {"value": scores[:, 0]}
    if is_multilabel:
        bands = dict(zip(classes, scores.T, strict=True))
    elif classes:
        bands = {"class": scores.argmax(axis=1), "confidence": scores.max(axis=1)}
    values = np.array(list(bands.values()), np.float32)
    width, height = int(cells.xs[-1]) // cells.pixel, int(cells.ys[-1]) // cells.pixel
    # The file is built in memory, because GDAL does not report a write that fails on closing.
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
