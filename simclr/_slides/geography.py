"""Where a scene lies on Earth, in a form that JSON holds, and the same for a part of it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import rasterio
from rasterio.control import GroundControlPoint
from rasterio.errors import NotGeoreferencedWarning

_CACHE_BYTES = 2**27  # GDAL would take a twentieth of the machine's memory


@contextmanager
def using_gdal() -> Iterator[None]:
    """For the main thread. A scene with no georeference gets one notice, not one for each tile."""
    with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES), warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        yield


def place_of(scene: Any) -> dict[str, Any]:
    """Radar and raw scenes have control points in place of a transform."""
    points, points_crs = scene.gcps if scene.transform.is_identity else ([], None)
    crs = points_crs or scene.crs
    return {
        "crs": crs.to_wkt() if crs else None,
        "transform": list(scene.transform[:6]),
        "points": [[point.row, point.col, point.x, point.y, point.z] for point in points],
    }


def georeference(place: dict[str, Any], to_scene: rasterio.Affine) -> dict[str, Any]:
    """What rasterio needs to write a raster whose pixels `to_scene` maps to the scene's."""
    if not place["points"]:
        return {"crs": place["crs"], "transform": rasterio.Affine(*place["transform"]) @ to_scene}
    points = [
        GroundControlPoint(*(~to_scene @ (column, row))[::-1], *ground)
        for row, column, *ground in place["points"]
    ]
    return {"crs": place["crs"] or rasterio.CRS(), "gcps": points}
